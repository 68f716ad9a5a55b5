/* Moving tensors, each by the fastest safe route. The caller's current GPU is left as it was. */
#ifndef HW_CUDA_COPY_H
#define HW_CUDA_COPY_H

#include "cuda/tensor.h"

/* A tensor on some GPU, a tensor in a file, or an array on the host. It owns nothing. */
typedef struct {
    hw_tensor *tensor; /* if set, the rest is unused */
    hw_dtype dtype;
    int dimensions;
    int64_t shape[HW_MAX_DIMENSIONS];
    hw_file *file; /* if set, the bytes are at `file_offset`, and `layout` has only their size */
    int64_t file_offset;
    hw_layout layout;
} hw_source;

size_t hw_source_size(const hw_source *source);

/* A new tensor on that GPU. The source has been read when this returns, and may change or go. */
hw_tensor *hw_copy_to_gpu(const hw_source *source, int index, hw_error *error);
/* A tensor on that GPU with the source's shape and type, for hw_copy_from_files to fill. */
hw_tensor *hw_allocate_like(const hw_source *source, int index, hw_error *error);
/* Fills tensors on one GPU, each from the range at its own index in the request. */
bool hw_copy_from_files(hw_tensor *const *tensors, hw_read_request request, hw_error *error);
bool hw_copy_to_host(const hw_tensor *tensor, void *host, hw_error *error);

#endif

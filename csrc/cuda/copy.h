/* Copies tensors, choosing the fastest safe route. No call changes the caller's current GPU. */
#ifndef HW_CUDA_COPY_H
#define HW_CUDA_COPY_H

#include "cuda/tensor.h"

/* The source of a copy: a tensor on a GPU, a tensor in a file, or an array on the host. This struct
 * owns none of what it points to. */
typedef struct {
    hw_tensor *tensor; /* if set, the other fields are unused */
    hw_dtype dtype;
    int dimensions;
    int64_t shape[HW_MAX_DIMENSIONS];
    hw_file *file; /* if set, the bytes are at `file_offset`, and `layout` has only their size */
    int64_t file_offset;
    hw_layout layout;
} hw_source;

size_t hw_source_size(const hw_source *source);

/* Returns a new tensor on GPU `index`. The source has been read by the time this returns, so the
 * caller may then change or free it. */
hw_tensor *hw_copy_to_gpu(const hw_source *source, int index, hw_error *error);
/* Returns an unfilled tensor on GPU `index` with the source's shape and dtype, for
 * hw_copy_from_files to fill. */
hw_tensor *hw_allocate_like(const hw_source *source, int index, hw_error *error);
/* Fills `tensors[i]` from `request.ranges[i]`. All the tensors must be on the same GPU. */
bool hw_copy_from_files(hw_tensor *const *tensors, hw_read_request request, hw_error *error);
bool hw_copy_to_host(const hw_tensor *tensor, void *host, hw_error *error);

#endif

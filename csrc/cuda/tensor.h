/* Contiguous GPU memory with a shape and a dtype. Its reference count does not depend on Python,
 * because a DLPack consumer may release it on any thread, or after the interpreter has shut
 * down. */
#ifndef HW_CUDA_TENSOR_H
#define HW_CUDA_TENSOR_H

#include "cuda/device.h"
#include "cuda/dlpack.h"

typedef struct {
    char name[32]; /* two dtypes are equal if their names are equal */
    size_t size;
    hw_dl_type dlpack; /* `bits` is 0 if DLPack has no such type */
} hw_dtype;

typedef struct {
    hw_dtype dtype;
    int dimensions;
    const int64_t *shape;
} hw_spec;

/* Memory that another library owns. */
typedef struct {
    void *data;
    bool read_only;
    void (*release)(void *owner);
    void *owner;
} hw_external_memory;

typedef struct {
    hw_atomic references;
    void *wrapper; /* the Python object for this tensor, or NULL */
    hw_device *gpu;
    char *data; /* NULL if empty */
    size_t size;
    hw_fence filled;  /* the data is valid once this fence is complete */
    hw_atomic shared; /* another library has the address, and may have writes queued */
    hw_block *block;
    hw_external_memory external;
    hw_spec spec;
    int64_t shape[];
} hw_tensor;

size_t hw_spec_size(const hw_spec *spec);

/* Returns an uninitialised tensor with one reference. The GPU must be current. */
hw_tensor *hw_tensor_allocate(hw_device *gpu, const hw_spec *spec, hw_error *error);
/* Wraps another library's memory in a tensor. That library must already have made the GPU's
 * `stream` wait for its writes. If this fails, the caller must still release `external`. */
hw_tensor *hw_tensor_from_external(int index, const hw_spec *spec, hw_external_memory external,
                                   hw_error *error);

static inline hw_tensor *hw_tensor_retain(hw_tensor *tensor) {
    hw_atomic_add(&tensor->references, 1);
    return tensor;
}

/* Returns true if this was the last reference. The caller must then call hw_tensor_destroy. */
static inline bool hw_tensor_drop_reference(hw_tensor *tensor) {
    return hw_atomic_add(&tensor->references, -1) == 0;
}

/* Makes no CUDA call, but may run another library's deleter, so the caller must not hold a lock. */
void hw_tensor_destroy(hw_tensor *tensor);
/* Drops a reference, and destroys the tensor if it was the last. Accepts NULL. */
void hw_tensor_release(hw_tensor *tensor);

/* Makes `stream` wait until the data is valid. If `stream` is NULL, the calling thread waits. */
bool hw_tensor_wait_until_filled(const hw_tensor *tensor, hw_stream stream, hw_error *error);

#endif

/* The GPU architectures that torch has kernels for, from the bytes of its libtorch_python. */
#ifndef HW_DECODE_TORCH_ARCHS_H
#define HW_DECODE_TORCH_ARCHS_H

#include "base/status.h"
#include "base/text.h"

#define HW_MAX_ARCH_LIST 1024

typedef struct {
    /* Returns how many bytes it read: fewer than `size` only at the end or on failure. */
    size_t (*read)(void *context, uint64_t offset, char *buffer, size_t size);
    void *context;
} hw_binary_file;

/* Writes what torch._C._cuda_getArchFlags() returns, such as "sm_80 sm_90 compute_90" or "gfx90a
 * gfx942". False if the file has no such string, or several that could be it. */
bool hw_decode_torch_archs(const hw_binary_file *file, char list[HW_MAX_ARCH_LIST]);

#endif

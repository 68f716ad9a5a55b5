/* The binary layout of DLPack 1.x and of its unversioned predecessor. */
#ifndef HW_CUDA_DLPACK_H
#define HW_CUDA_DLPACK_H

#include <stdint.h>

enum {
    HW_DL_MAJOR = 1,
    HW_DL_MINOR = 1, /* the first version with float8 */

    HW_DL_CPU = 1,
    HW_DL_CUDA = 2,
    HW_DL_PINNED = 3,
    HW_DL_MANAGED = 13,

    HW_DL_READ_ONLY = 1,
    HW_DL_COPIED = 2,
};

typedef struct {
    uint8_t code, bits;
    uint16_t lanes;
} hw_dl_type;

typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t dimensions;
    hw_dl_type type;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL for C order before version 1.2 */
    uint64_t byte_offset;
} hw_dl_tensor;

typedef struct hw_dl_legacy {
    hw_dl_tensor tensor;
    void *context;
    void (*deleter)(struct hw_dl_legacy *self);
} hw_dl_legacy;

typedef struct hw_dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct hw_dl_versioned *self);
    uint64_t flags;
    hw_dl_tensor tensor;
} hw_dl_versioned;

#endif

/* Describes a strided array's memory, and copies any range of its bytes out in C order. */
#ifndef HW_CUDA_LAYOUT_H
#define HW_CUDA_LAYOUT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HW_MAX_DIMENSIONS 64 /* NumPy's limit */

/* A run is `run` adjacent bytes. Along axis i there are `counts[i]` of them, `steps[i]` bytes from
 * each other. Contiguous memory is a single run with no axes. */
typedef struct {
    const char *data;
    size_t size, run;
    int axes; /* innermost first */
    size_t counts[HW_MAX_DIMENSIONS];
    int64_t steps[HW_MAX_DIMENSIONS];
} hw_layout;

/* `strides` are in bytes, and the caller has checked that the size does not overflow. */
void hw_layout_init(hw_layout *layout, const void *data, size_t item_size, int dimensions,
                    const int64_t *shape, const int64_t *strides);
void hw_layout_init_flat(hw_layout *layout, const void *data, size_t size);
/* Copies bytes `offset` to `offset + size` of the array, as if it were contiguous. */
void hw_layout_gather(const hw_layout *layout, size_t offset, size_t size, char *out);

#endif

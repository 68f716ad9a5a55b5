/* Operands for a multiply-add kernel, and the sums that it must give. */
#ifndef HW_PROBE_PRODUCT_H
#define HW_PROBE_PRODUCT_H

#include "probe/multiplier.h"

/* Two and four of AMX's tiles, which are more than any other kernel has in its registers. */
#define HW_OPERAND_BYTES 2048
#define HW_SUMS_BYTES 4096
/* With up to this many steps, every sum is a whole number below 2^24, so float32 does not round. */
#define HW_MAX_STEPS 8192

typedef struct {
    _Alignas(64) unsigned char left[HW_OPERAND_BYTES];
    unsigned char right[HW_OPERAND_BYTES], expected[HW_SUMS_BYTES];
    const hw_multiply_kernel *kernel;
    size_t steps, sums_bytes;
    double operations; /* in one call of the kernel; a multiply-add counts as two */
} hw_product;

/* Chooses the operands, and works out the sums after `steps` steps with scalar integers. */
void hw_product_prepare(hw_product *product, const hw_multiplier *multiplier, size_t steps);
/* Runs the kernel once, and returns whether every one of its sums is exactly right. */
bool hw_product_run(const hw_product *product);

#endif

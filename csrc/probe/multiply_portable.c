#include "probe/multiply_loop.h"

#define MULTIPLY_ADD(sum, a, b) ((sum) + (a) * (b))

HW_MULTIPLY_KERNEL(hw_multiply_portable, , float, float, 3, MULTIPLY_ADD);

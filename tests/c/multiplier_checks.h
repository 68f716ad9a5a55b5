/* Checks one multiply-add kernel. It needs no OS, so that amx/main.c can use it too. */
#ifndef MULTIPLIER_CHECKS_H
#define MULTIPLIER_CHECKS_H

#include <string.h>

#include "base/status.h"
#include "check.h"
#include "probe/product.h"

static hw_product product;

/* Multiply-adds per instruction, from Intel's and Arm's manuals. */
static const struct {
    const char *name;
    hw_number_format format;
    int multiply_adds;
} documented[] = {
    {"portable C", HW_FLOAT32, 1},
    {"SSE2", HW_FLOAT32, 4},
    {"AVX", HW_FLOAT32, 8},
    {"AVX2 FMA", HW_FLOAT32, 8},
    {"AVX-512 FMA", HW_FLOAT32, 16},
    {"AVX-512 BF16", HW_BFLOAT16, 32},
    {"AVX2", HW_INT8, 32},
    {"AVX-512 BW", HW_INT8, 64},
    {"AVX-VNNI", HW_INT8, 32},
    {"AVX-512 VNNI", HW_INT8, 64},
    {"AMX", HW_BFLOAT16, 16 * 16 * 32},
    {"AMX", HW_INT8, 16 * 16 * 64},
    {"NEON FMLA", HW_FLOAT32, 4},
    {"NEON BFMMLA", HW_BFLOAT16, 2 * 2 * 4},
    {"NEON SDOT", HW_INT8, 16},
    {"NEON I8MM", HW_INT8, 2 * 2 * 8},
};

static double operations_per_step(const hw_multiplier *multiplier) {
    size_t instructions = multiplier->kernel->left_registers * multiplier->kernel->right_registers;
    for (size_t i = 0; i < HW_COUNT(documented); i++) {
        if (documented[i].format == multiplier->format &&
            strcmp(documented[i].name, multiplier->name) == 0)
            return 2.0 * documented[i].multiply_adds * (double)instructions;
    }
    return 0;
}

/* Sets each lane of an operand to zero in turn, which must spoil the result. */
static bool every_lane_matters(unsigned char *operand, size_t size) {
    bool matters = true;
    for (size_t at = 0; at < size; at += 4) {
        unsigned char saved[4];
        memcpy(saved, operand + at, 4);
        memset(operand + at, 0, 4);
        matters = matters && !hw_product_run(&product);
        memcpy(operand + at, saved, 4);
    }
    return matters;
}

static void check_kernel(const hw_multiplier *multiplier) {
    const hw_multiply_kernel *kernel = multiplier->kernel;
    const size_t steps[] = {HW_MAX_STEPS, 7, 1};
    printf("kernel %s\n", multiplier->name);
    for (size_t i = 0; i < HW_COUNT(steps); i++) {
        hw_product_prepare(&product, multiplier, steps[i]);
        CHECK(hw_product_run(&product));
        CHECK(product.operations == operations_per_step(multiplier) * (double)steps[i]);
    }
    CHECK(every_lane_matters(product.left, kernel->left_registers * kernel->register_bytes));
    CHECK(every_lane_matters(product.right, kernel->right_registers * kernel->register_bytes));
}

#endif

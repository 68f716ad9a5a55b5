#include "probe/product.h"

#include <stdint.h>
#include <string.h>

#define LANE_BYTES ((size_t)4)
#define TILE_LANES ((size_t)16)

static size_t element_bytes(hw_number_format format) {
    return format == HW_FLOAT32 ? 4 : format == HW_BFLOAT16 ? 2 : 1;
}

/* The element that starts at a byte of the operands, where `right` follows `left`. It is a
 * pseudorandom number from 1 to 7: exact in every format, and never zero, so that every product
 * shows in its sum. */
static uint8_t element_at(size_t offset) {
    uint32_t mixed = (uint32_t)(offset + 1) * UINT32_C(2654435761);
    mixed = (mixed ^ mixed >> 15) * UINT32_C(2654435761);
    return (uint8_t)(1 + (mixed >> 16) % 7);
}

static void store_element(unsigned char *to, hw_number_format format, int32_t value) {
    float real = (float)value;
    uint32_t bits;
    memcpy(&bits, &real, sizeof bits);
    uint16_t upper_half = (uint16_t)(bits >> 16);
    if (format == HW_FLOAT32)
        memcpy(to, &bits, sizeof bits);
    else if (format == HW_BFLOAT16)
        memcpy(to, &upper_half, sizeof upper_half);
    else
        *to = (unsigned char)value;
}

/* The lanes of the two registers that one lane of their sum depends on. The left ones are
 * consecutive, and the right ones are `right_stride` apart. */
typedef struct {
    size_t count, left, right, right_stride;
} lane_sources;

static lane_sources sources_of(hw_pairing pairing, size_t lane) {
    if (pairing == HW_HALVES)
        return (lane_sources){2, lane / 2 * 2, lane % 2 * 2, 1};
    if (pairing == HW_TILES)
        return (lane_sources){TILE_LANES, lane / TILE_LANES * TILE_LANES, lane % TILE_LANES,
                              TILE_LANES};
    return (lane_sources){1, lane, lane, 1};
}

/* Appends the expected sum of two registers. The operations are counted here, so that the rate
 * covers only work that is verified. */
static void expect_sum(hw_product *product, hw_number_format format, const uint8_t *left,
                       const uint8_t *right) {
    size_t size = element_bytes(format), multiply_adds = 0;
    for (size_t lane = 0; lane < product->kernel->register_bytes / LANE_BYTES; lane++) {
        lane_sources from = sources_of(product->kernel->pairing, lane);
        int32_t sum = 0;
        for (size_t k = 0; k < from.count; k++) {
            const uint8_t *a = left + (from.left + k) * LANE_BYTES;
            const uint8_t *b = right + (from.right + k * from.right_stride) * LANE_BYTES;
            for (size_t at = 0; at < LANE_BYTES; at += size, multiply_adds++)
                sum += a[at] * b[at];
        }
        sum *= (int32_t)product->steps;
        unsigned char *to = product->expected + product->sums_bytes;
        if (format == HW_INT8)
            memcpy(to, &sum, sizeof sum);
        else
            store_element(to, HW_FLOAT32, sum);
        product->sums_bytes += LANE_BYTES;
    }
    product->operations += 2.0 * (double)(multiply_adds * product->steps);
}

void hw_product_prepare(hw_product *product, const hw_multiplier *multiplier, size_t steps) {
    const hw_multiply_kernel *kernel = multiplier->kernel;
    hw_number_format format = multiplier->format;
    *product = (hw_product){.kernel = kernel, .steps = steps};
    uint8_t left[HW_OPERAND_BYTES] = {0}, right[HW_OPERAND_BYTES] = {0};
    for (size_t at = 0; at < HW_OPERAND_BYTES; at += element_bytes(format)) {
        left[at] = element_at(at);
        right[at] = element_at(HW_OPERAND_BYTES + at);
        store_element(product->left + at, format, left[at]);
        store_element(product->right + at, format, right[at]);
    }
    for (size_t i = 0; i < kernel->left_registers; i++) {
        for (size_t j = 0; j < kernel->right_registers; j++)
            expect_sum(product, format, left + i * kernel->register_bytes,
                       right + j * kernel->register_bytes);
    }
}

bool hw_product_run(const hw_product *product) {
    /* The sums are cleared, so that those of an earlier call cannot pass for this one's. */
    _Alignas(64) unsigned char sums[HW_SUMS_BYTES];
    memset(sums, 0, product->sums_bytes);
    product->kernel->multiply(product->left, product->right, product->steps, sums);
    return memcmp(sums, product->expected, product->sums_bytes) == 0;
}

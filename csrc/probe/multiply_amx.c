/* AMX has eight tile registers. Four hold sums, which covers the latency of 52 cycles at one
 * instruction in 16, and the other four hold the operands. */
#include "probe/kernel.h"
#include "probe/multiplier.h"

#if defined(HW_X86_64) && !defined(HW_WITHOUT_AMX)
#include <immintrin.h>

#define ROWS 16
#define ROW_BYTES 64
#define TILE_BYTES ((size_t)ROWS * ROW_BYTES)

/* The operand of LDTILECFG. It is a constant because some versions of GCC believe that the
 * instruction reads only its first 8 bytes, and would drop the stores to the rest of a variable. */
static const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} full_tiles = {
    .palette = 1,
    .row_bytes = {ROW_BYTES, ROW_BYTES, ROW_BYTES, ROW_BYTES, ROW_BYTES, ROW_BYTES, ROW_BYTES,
                  ROW_BYTES},
    .rows = {ROWS, ROWS, ROWS, ROWS, ROWS, ROWS, ROWS, ROWS},
};

#if defined(__GNUC__) && !defined(__clang__)
/* GCC's intrinsics pass the stride as a long, which on Windows is too short for an address. */
#define MOVE(text, address)                                                                        \
    __asm__ volatile(text : : "r"(address), "r"((size_t)ROW_BYTES) : "memory")
#define LOAD(tile, from) MOVE("tileloadd (%0,%1,1), %%tmm" #tile, from)
#define STORE(tile, to) MOVE("tilestored %%tmm" #tile ", (%0,%1,1)", to)
#else
#define LOAD(tile, from) _tile_loadd(tile, from, ROW_BYTES)
#define STORE(tile, to) _tile_stored(tile, to, ROW_BYTES)
#endif

/* Loading the configuration also zeroes every tile. */
#define AMX_KERNEL(name, isa, multiply_add)                                                        \
    HW_TARGET(isa)                                                                                 \
    static void name##_loop(const void *left, const void *right, size_t steps, void *sums) {       \
        _tile_loadconfig(&full_tiles);                                                             \
        LOAD(4, left);                                                                             \
        LOAD(5, (const char *)left + TILE_BYTES);                                                  \
        LOAD(6, right);                                                                            \
        LOAD(7, (const char *)right + TILE_BYTES);                                                 \
        do {                                                                                       \
            multiply_add(0, 4, 6);                                                                 \
            multiply_add(1, 4, 7);                                                                 \
            multiply_add(2, 5, 6);                                                                 \
            multiply_add(3, 5, 7);                                                                 \
        } while (--steps > 0);                                                                     \
        STORE(0, sums);                                                                            \
        STORE(1, (char *)sums + TILE_BYTES);                                                       \
        STORE(2, (char *)sums + 2 * TILE_BYTES);                                                   \
        STORE(3, (char *)sums + 3 * TILE_BYTES);                                                   \
        _tile_release();                                                                           \
    }                                                                                              \
    const hw_multiply_kernel name = {name##_loop, HW_TILES, TILE_BYTES, 2, 2}

AMX_KERNEL(hw_multiply_amx_bf16, "amx-tile,amx-bf16", _tile_dpbf16ps);
AMX_KERNEL(hw_multiply_amx_int8, "amx-tile,amx-int8", _tile_dpbssd);
#else
const hw_multiply_kernel hw_multiply_amx_bf16 = {0}, hw_multiply_amx_int8 = {0};
#endif

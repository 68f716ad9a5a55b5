/* Streaming-read kernels, one per instruction set. */
#ifndef HW_PROBE_KERNEL_H
#define HW_PROBE_KERNEL_H

#include <stddef.h>
#include <stdint.h>

#include "decode/features.h"
#include "os/platform.h"

#define HW_READ_BLOCK ((size_t)256)

/* Reads `size` bytes `passes` times and returns the sum of the 64-bit words read, which lets the
 * caller check that none was skipped. Blocks are read `stride` apart, then again one block
 * further on: a stride of one block is one sequential stream, and one of size / N interleaves N.
 * `data`, `size` and `stride` are multiples of HW_READ_BLOCK.
 *
 * Each pass reloads `data` from a volatile copy. Otherwise the compiler could read the buffer only
 * once and multiply the sum. */
typedef uint64_t hw_read_function(const char *data, size_t size, size_t stride, size_t passes);

typedef struct {
    const char *name;
    const char *feature; /* the CPU feature that it needs, or NULL for none */
    hw_read_function *read;
} hw_kernel;

/* Lists the kernels that a CPU with `features` can run, widest vectors first. Returns NULL past the
 * last one. There is always a kernel at index 0. */
const hw_kernel *hw_kernel_at(const hw_features *features, size_t index);

hw_read_function hw_read_avx512, hw_read_avx2, hw_read_sse2, hw_read_neon, hw_read_portable;

/* MSVC needs no target attribute to compile intrinsics. clang-cl does, and it lacks __GNUC__. */
#if defined(__GNUC__) || defined(__clang__)
#define HW_TARGET(isa) __attribute__((target(isa)))
#else
#define HW_TARGET(isa)
#endif

#endif

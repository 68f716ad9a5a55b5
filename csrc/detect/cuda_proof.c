#include <string.h>

#include "detect/gpus.h"
#include "detect/health.h"
#include "detect/health_abi.h"
#include "os/platform.h"
#include "os/process.h"

#define PROOF_BYTES ((size_t)1 << 20)
#define CUDA_OUT_OF_MEMORY 2

typedef struct {
    HW_CUDA_PROOF_FUNCTIONS(HW_DECLARE_FUNCTION)
} proof_api;

#define STEP(name, ...)                                                                            \
    do {                                                                                           \
        int code = api->name ? api->name(__VA_ARGS__) : HW_NO_LIBRARY;                             \
        if (code != 0)                                                                             \
            return (hw_cuda_proof){#name, code, false};                                            \
    } while (0)

static hw_cuda_proof round_trip(const proof_api *api, int ordinal, const void *written,
                                void *read) {
    int device;
    hw_cuda_context context;
    unsigned long long memory;
    STEP(cuInit, 0);
    STEP(cuDeviceGet, &device, ordinal);
    /* The primary context is the one that torch makes. */
    STEP(cuDevicePrimaryCtxRetain, &context, device);
    STEP(cuCtxSetCurrent, context);
    STEP(cuMemAlloc_v2, &memory, PROOF_BYTES);
    STEP(cuMemcpyHtoD_v2, memory, written, PROOF_BYTES);
    STEP(cuMemcpyDtoH_v2, read, memory, PROOF_BYTES);
    return (hw_cuda_proof){NULL, 0, memcmp(written, read, PROOF_BYTES) == 0};
}

hw_cuda_proof hw_cuda_prove(int ordinal) {
    proof_api functions = {0}, *api = &functions;
    char reason[256];
    const char *name = HW_OS == HW_WINDOWS ? "nvcuda.dll" : "libcuda.so.1";
    void *library = hw_library_open(name, reason, sizeof reason);
    if (library) {
        HW_CUDA_PROOF_FUNCTIONS(HW_LOAD_FUNCTION)
    }
    uint64_t *words = hw_pages_allocate(2 * PROOF_BYTES, false);
    if (!words)
        return (hw_cuda_proof){"malloc", CUDA_OUT_OF_MEMORY, false};
    /* All the words differ from each other, and from what an earlier check left in the same
     * memory. */
    size_t count = PROOF_BYTES / sizeof *words;
    uint64_t seed = (uint64_t)hw_process_id() << 32;
    for (size_t i = 0; i < count; i++)
        words[i] = (seed + i + 1) * UINT64_C(0x9E3779B97F4A7C15);
    hw_cuda_proof proof = round_trip(api, ordinal, words, words + count);
    hw_pages_free(words, 2 * PROOF_BYTES);
    return proof;
}

const char *hw_cuda_card_fault(int code) {
    switch (code) {
        HW_CUDA_CARD_FAULTS(HW_RETURN_WORD) /* NOLINT(bugprone-branch-clone) */
    default:
        return NULL;
    }
}

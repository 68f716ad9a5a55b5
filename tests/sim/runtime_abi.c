/* Compiles only if hwcfg's declarations of the CUDA Runtime agree with NVIDIA's headers. */
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "cuda/api.h"

#define SAME(ours, theirs) _Static_assert((long long)(ours) == (long long)(theirs), #theirs);

SAME(HW_CUDA_INVALID_VALUE, cudaErrorInvalidValue)
SAME(HW_CUDA_OUT_OF_MEMORY, cudaErrorMemoryAllocation)
SAME(HW_CUDA_NOT_INITIALIZED, cudaErrorInitializationError)
SAME(HW_CUDA_STUB_LIBRARY, CUDA_ERROR_STUB_LIBRARY)
SAME(HW_CUDA_INSUFFICIENT_DRIVER, cudaErrorInsufficientDriver)
SAME(HW_CUDA_NO_DEVICE, cudaErrorNoDevice)
SAME(HW_CUDA_NOT_READY, cudaErrorNotReady)
SAME(HW_CUDA_CAPTURE_RELAXED, cudaStreamCaptureModeRelaxed)
SAME(HW_CUDA_NOT_CAPTURING, cudaStreamCaptureStatusNone)
SAME(HW_CUDA_HOST_TO_DEVICE, cudaMemcpyHostToDevice)
SAME(HW_CUDA_DEVICE_TO_HOST, cudaMemcpyDeviceToHost)
SAME(HW_CUDA_DEVICE_TO_DEVICE, cudaMemcpyDeviceToDevice)
SAME(HW_CUDA_STREAM_NON_BLOCKING, cudaStreamNonBlocking)
SAME(HW_CUDA_EVENT_NO_TIMING, cudaEventDisableTiming)
SAME(HW_CUDA_MEMORY_PINNED, cudaMemoryTypeHost)

SAME(offsetof(hw_pointer_attributes, type), offsetof(struct cudaPointerAttributes, type))
_Static_assert(sizeof(hw_pointer_attributes) >= sizeof(struct cudaPointerAttributes), "too small");

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments make up a type. */
#define SAME_SIGNATURE(result, name, parameters)                                                   \
    _Static_assert(_Generic(&(name), result(*) parameters: 1, default: 0), #name);
/* NOLINTEND(bugprone-macro-parentheses) */

HW_CUDA_RUNTIME_FUNCTIONS(SAME_SIGNATURE)
HW_CUDA_CONTEXT_FUNCTIONS(SAME_SIGNATURE)

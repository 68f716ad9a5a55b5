/* The part of the CUDA API that hwcfg calls, declared here so that the build needs no CUDA toolkit.
 * Each function takes the same arguments in CUDA 12 and 13. tests/sim/runtime_abi.c checks this
 * file against NVIDIA's headers. */
#ifndef HW_CUDA_API_H
#define HW_CUDA_API_H

#include <stddef.h>

typedef unsigned hw_cuda_result;
typedef struct CUctx_st *hw_context;
typedef struct CUstream_st *hw_stream;
typedef struct CUevent_st *hw_event;
struct cudaPointerAttributes;

enum {
    HW_CUDA_INVALID_VALUE = 1,
    HW_CUDA_OUT_OF_MEMORY = 2,
    HW_CUDA_NOT_INITIALIZED = 3,
    HW_CUDA_STUB_LIBRARY = 34,
    HW_CUDA_INSUFFICIENT_DRIVER = 35,
    HW_CUDA_NO_DEVICE = 100,
    HW_CUDA_NOT_READY = 600,

    HW_CUDA_HOST_TO_DEVICE = 1,
    HW_CUDA_DEVICE_TO_HOST = 2,
    HW_CUDA_DEVICE_TO_DEVICE = 3,

    HW_CUDA_STREAM_NON_BLOCKING = 1,
    HW_CUDA_EVENT_NO_TIMING = 2,
    HW_CUDA_MEMORY_PINNED = 1,
    HW_CUDA_CAPTURE_RELAXED = 2,
    HW_CUDA_NOT_CAPTURING = 0,
};

/* cudaPointerAttributes, which grew in CUDA 13. Only its first field is read. */
typedef struct {
    unsigned type;
    void *rest[31];
} hw_pointer_attributes;

// clang-format off
#define HW_CUDA_RUNTIME_FUNCTIONS(X)                                                            \
    X(const char *, cudaGetErrorString, (hw_cuda_result))                                       \
    X(hw_cuda_result, cudaGetLastError, (void))                                                 \
    X(hw_cuda_result, cudaRuntimeGetVersion, (int *))                                           \
    X(hw_cuda_result, cudaGetDeviceCount, (int *))                                              \
    X(hw_cuda_result, cudaDeviceSynchronize, (void))                                            \
    X(hw_cuda_result, cudaDeviceCanAccessPeer, (int *, int, int))                               \
    X(hw_cuda_result, cudaDeviceEnablePeerAccess, (int, unsigned))                              \
    X(hw_cuda_result, cudaMemGetInfo, (size_t *, size_t *))                                     \
    X(hw_cuda_result, cudaMalloc, (void **, size_t))                                            \
    X(hw_cuda_result, cudaFree, (void *))                                                       \
    X(hw_cuda_result, cudaHostAlloc, (void **, size_t, unsigned))                               \
    X(hw_cuda_result, cudaFreeHost, (void *))                                                   \
    X(hw_cuda_result, cudaPointerGetAttributes, (struct cudaPointerAttributes *, const void *)) \
    X(hw_cuda_result, cudaMemcpyAsync, (void *, const void *, size_t, unsigned, hw_stream))     \
    X(hw_cuda_result, cudaMemcpyPeerAsync, (void *, int, const void *, int, size_t, hw_stream)) \
    X(hw_cuda_result, cudaStreamCreateWithFlags, (hw_stream *, unsigned))                       \
    X(hw_cuda_result, cudaStreamSynchronize, (hw_stream))                                       \
    X(hw_cuda_result, cudaStreamWaitEvent, (hw_stream, hw_event, unsigned))                     \
    X(hw_cuda_result, cudaEventCreateWithFlags, (hw_event *, unsigned))                         \
    X(hw_cuda_result, cudaStreamIsCapturing, (hw_stream, unsigned *))                           \
    X(hw_cuda_result, cudaThreadExchangeStreamCaptureMode, (unsigned *))                        \
    X(hw_cuda_result, cudaEventQuery, (hw_event))                                               \
    X(hw_cuda_result, cudaEventDestroy, (hw_event))                                             \
    X(hw_cuda_result, cudaEventRecord, (hw_event, hw_stream))                                   \
    X(hw_cuda_result, cudaEventSynchronize, (hw_event))

/* These come from the driver API, because the runtime API cannot save and restore a thread's
 * context. */
#define HW_CUDA_CONTEXT_FUNCTIONS(X)                                  \
    X(hw_cuda_result, cuDriverGetVersion, (int *))                   \
    X(hw_cuda_result, cuDeviceGet, (int *, int))                     \
    X(hw_cuda_result, cuDevicePrimaryCtxRetain, (hw_context *, int)) \
    X(hw_cuda_result, cuCtxGetCurrent, (hw_context *))               \
    X(hw_cuda_result, cuCtxSetCurrent, (hw_context))
// clang-format on

typedef struct {
// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator
#define HW_CUDA_MEMBER(result, name, parameters) result(*name) parameters;
    HW_CUDA_RUNTIME_FUNCTIONS(HW_CUDA_MEMBER)
    HW_CUDA_CONTEXT_FUNCTIONS(HW_CUDA_MEMBER)
#undef HW_CUDA_MEMBER
} hw_cuda_api;

#endif

/* The rules of stream capture, from the notes on cudaThreadExchangeStreamCaptureMode and on the
 * errors 900 to 908 in NVIDIA's headers. One capture runs at a time, and it records no graph. */
#include "sim/runtime/runtime.h"

#include <pthread.h>

static struct {
    cudaStream_t stream; /* NULL between captures */
    enum cudaStreamCaptureMode mode;
    pthread_t thread;
    int device;
    bool invalidated;
} capture;

static _Thread_local enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static cudaError_t invalidate_if(bool illegal, cudaError_t error) {
    if (!capture.stream || !illegal)
        return cudaSuccess;
    capture.invalidated = true;
    return error;
}

cudaError_t sim_refuse_unsafe_call(void) {
    bool illegal = capture.stream && pthread_equal(capture.thread, pthread_self())
                       ? capture.mode != cudaStreamCaptureModeRelaxed &&
                             thread_mode != cudaStreamCaptureModeRelaxed
                       : capture.mode == cudaStreamCaptureModeGlobal &&
                             thread_mode == cudaStreamCaptureModeGlobal;
    return invalidate_if(illegal, cudaErrorStreamCaptureUnsupported);
}

cudaError_t sim_refuse_device_wait(void) {
    return invalidate_if(capture.device == sim_current_device(), cudaErrorStreamCaptureUnsupported);
}

cudaError_t sim_refuse_if_captured(cudaStream_t stream, cudaError_t error) {
    return invalidate_if(stream == capture.stream, error);
}

static cudaError_t exchange(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return cudaSuccess;
}

/* Like the real function, this creates a context for a thread that has none. */
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    SIM_RUN(true, exchange(mode));
}

static cudaError_t begin(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (capture.stream)
        return sim_violate("a second capture, which is not simulated");
    capture.stream = stream;
    capture.mode = mode;
    capture.thread = pthread_self();
    capture.device = sim_current_device();
    capture.invalidated = false;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    SIM_RUN(true, begin(stream, mode));
}

static cudaError_t end(cudaStream_t stream, cudaGraph_t *graph) {
    if (stream != capture.stream)
        return cudaErrorIllegalState;
    capture.stream = NULL;
    *graph = NULL;
    return capture.invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
    SIM_RUN(true, end(stream, pGraph));
}

static cudaError_t report(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = !stream || stream != capture.stream ? cudaStreamCaptureStatusNone
              : capture.invalidated               ? cudaStreamCaptureStatusInvalidated
                                                  : cudaStreamCaptureStatusActive;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  enum cudaStreamCaptureStatus *pCaptureStatus) {
    SIM_RUN(true, report(stream, pCaptureStatus));
}

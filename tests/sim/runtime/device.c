/* The simulated runtime's initialization, current device and error reporting. */
#include "sim/runtime/runtime.h"

#include <pthread.h>

#ifndef SIM_RUNTIME_VERSION
#define SIM_RUNTIME_VERSION CUDART_VERSION
#endif

#define LEAST_STACK ((size_t)1 << 20)

long long sim_totals[SIM_KINDS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const char *violation;
static bool peers[SIM_MAX_DEVICES][SIM_MAX_DEVICES];
static _Thread_local cudaError_t last_error;
/* This is separate from the thread's context, so restoring the context does not undo
 * cudaSetDevice. */
static _Thread_local int chosen_device;

static cudaError_t make_current(int device) {
    CUcontext context = NULL;
    CUresult result = cuDevicePrimaryCtxRetain(&context, device);
    return (cudaError_t)(result ? result : cuCtxSetCurrent(context));
}

/* Records a violation if the calling thread's stack is small, because the real libraries assume the
 * default size. The main thread is skipped, because its stack can grow. */
static void check_stack(void) {
    static _Thread_local bool checked;
    pthread_attr_t attributes;
    size_t size = 0;
    if (checked || gettid() == getpid() || pthread_getattr_np(pthread_self(), &attributes) != 0)
        return;
    checked = true;
    pthread_attr_getstacksize(&attributes, &size);
    pthread_attr_destroy(&attributes);
    if (size < LEAST_STACK)
        sim_violate("a call from a thread with a small stack");
}

cudaError_t sim_begin(const char *function, bool needs_context) {
    cudaError_t result = (cudaError_t)sim_call(function);
    if (!result && !sim_driver_device(0))
        result = (cudaError_t)cuInit(0);
    if (!result && needs_context && sim_current_device() < 0)
        result = make_current(chosen_device);
    pthread_mutex_lock(&lock);
    check_stack();
    return result;
}

cudaError_t sim_end(cudaError_t result) {
    pthread_mutex_unlock(&lock);
    if (result)
        last_error = result;
    return result;
}

cudaError_t sim_violate(const char *what) {
    if (!violation)
        violation = what;
    return cudaErrorInvalidValue;
}

const char *sim_take_violation(void) {
    pthread_mutex_lock(&lock);
    const char *first = violation;
    violation = NULL;
    pthread_mutex_unlock(&lock);
    return first;
}

long long sim_ledger(int kind) {
    pthread_mutex_lock(&lock);
    long long total = sim_totals[kind];
    pthread_mutex_unlock(&lock);
    return total;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorInitializationError:
        return "initialization error";
    case cudaErrorNoDevice:
        return "no CUDA-capable device is detected";
    default:
        return "simulated failure";
    }
}

/* From CUDA 12.0 on, this does not start CUDA. */
cudaError_t cudaRuntimeGetVersion(int *runtimeVersion) {
    *runtimeVersion = SIM_RUNTIME_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    SIM_RUN(false, (cudaError_t)cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int *device) {
    *device = sim_current_device() < 0 ? chosen_device : sim_current_device();
    SIM_RUN(false, cudaSuccess);
}

static cudaError_t choose(int device) {
    cudaError_t result = make_current(device);
    if (!result)
        chosen_device = device;
    return result;
}

cudaError_t cudaSetDevice(int device) {
    SIM_RUN(false, choose(device));
}

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice) {
    *canAccessPeer = device != peerDevice;
    SIM_RUN(false, sim_driver_device(device) && sim_driver_device(peerDevice)
                       ? cudaSuccess
                       : cudaErrorInvalidDevice);
}

static cudaError_t enable_peer(int peer, unsigned flags) {
    if (flags || !sim_driver_device(peer) || peer == sim_current_device())
        return sim_violate("peer access to a device that cannot be a peer");
    if (peers[sim_current_device()][peer])
        return cudaErrorPeerAccessAlreadyEnabled;
    peers[sim_current_device()][peer] = true;
    return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned int flags) {
    SIM_RUN(true, enable_peer(peerDevice, flags));
}

/* The simulated driver's primary contexts, and the hooks that let tests count, block or fail
 * calls. */
#include "sim/context.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#define MAX_FUNCTIONS 64

struct CUctx_st {
    atomic_bool exists;
};

static struct CUctx_st contexts[SIM_MAX_DEVICES];
static _Thread_local CUcontext current;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t hold_changed = PTHREAD_COND_INITIALIZER;
static struct {
    const char *function;
    long count;
} calls[MAX_FUNCTIONS];
static long countdown;
static int failure_code, held_calls;
static const char *failed_call;
static char held[64];

static int row_of(const char *function) {
    int row = 0;
    while (calls[row].function && strcmp(calls[row].function, function) != 0)
        row++;
    return row;
}

int sim_call(const char *function) {
    int code = sim_enter(function);
    pthread_mutex_lock(&lock);
    int row = row_of(function);
    calls[row].function = function;
    calls[row].count++;
    if (--countdown == 0) {
        code = failure_code;
        failed_call = function;
    }
    held_calls++;
    while (strcmp(held, function) == 0)
        pthread_cond_wait(&hold_changed, &lock);
    held_calls--;
    pthread_mutex_unlock(&lock);
    return code;
}

long sim_call_count(const char *function) {
    pthread_mutex_lock(&lock);
    long count = calls[row_of(function)].count;
    pthread_mutex_unlock(&lock);
    return count;
}

void sim_fail_call(long nth, int code) {
    pthread_mutex_lock(&lock);
    countdown = nth;
    failure_code = code;
    failed_call = NULL;
    pthread_mutex_unlock(&lock);
}

const char *sim_failed_call(void) {
    pthread_mutex_lock(&lock);
    const char *function = failed_call;
    pthread_mutex_unlock(&lock);
    return function;
}

void sim_hold(const char *function) {
    pthread_mutex_lock(&lock);
    snprintf(held, sizeof held, "%s", function);
    pthread_cond_broadcast(&hold_changed);
    pthread_mutex_unlock(&lock);
}

int sim_held_calls(void) {
    pthread_mutex_lock(&lock);
    int count = held_calls;
    pthread_mutex_unlock(&lock);
    return count;
}

int sim_current_device(void) {
    return current ? (int)(current - contexts) : -1;
}

int sim_has_context(int device) {
    return contexts[device].exists;
}

static CUresult enter(const char *function) {
    int code = sim_call(function);
    if (code)
        return (CUresult)code;
    return sim_driver_device(0) ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    CUresult result = enter(__func__);
    if (result)
        return result;
    if (!sim_driver_device(dev))
        return CUDA_ERROR_INVALID_DEVICE;
    contexts[dev].exists = true;
    *pctx = &contexts[dev];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned int *flags, int *active) {
    CUresult result = enter(__func__);
    if (result)
        return result;
    if (!sim_driver_device(dev))
        return CUDA_ERROR_INVALID_DEVICE;
    *flags = 0;
    *active = contexts[dev].exists;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *pctx) {
    CUresult result = enter(__func__);
    if (!result)
        *pctx = current;
    return result;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
    CUresult result = enter(__func__);
    if (!result)
        current = ctx;
    return result;
}

/* The simulated runtime's streams and events. Queued work runs as late as CUDA's rules allow. */
#include "sim/runtime/runtime.h"

#include <stdint.h>

#define MAX_STREAMS 1024

/* The point at which a stream has completed `count` operations. */
typedef struct {
    cudaStream_t stream;
    long count;
} point;

/* A queued operation, which is either a copy or a wait. */
typedef struct operation {
    struct operation *next;
    char *to;
    const char *from;
    size_t size;
    point after;
} operation;

struct CUstream_st {
    int device;
    cudaStream_t alias; /* cudaStreamLegacy or cudaStreamPerThread, if this is a default stream */
    operation *first, *last;
    long queued, done;
};

struct CUevent_st {
    int device;
    point recorded;
};

static struct CUstream_st streams[MAX_STREAMS];
static int stream_count;

static cudaStream_t add_stream(cudaStream_t alias) {
    if (stream_count == MAX_STREAMS)
        abort();
    streams[stream_count] = (struct CUstream_st){.device = sim_current_device(), .alias = alias};
    return &streams[stream_count++];
}

/* Maps the handle of a default stream to that stream on the current device. */
static cudaStream_t resolve(cudaStream_t handle) {
    if ((uintptr_t)handle > (uintptr_t)cudaStreamPerThread)
        return handle;
    cudaStream_t alias = handle ? handle : cudaStreamLegacy;
    for (int i = 0; i < stream_count; i++)
        if (streams[i].alias == alias && streams[i].device == sim_current_device())
            return &streams[i];
    return add_stream(alias);
}

static point end_of(cudaStream_t stream) {
    return (point){stream, stream->queued};
}

static cudaError_t enqueue(cudaStream_t stream, operation wanted) {
    operation *added = malloc(sizeof *added);
    if (!added)
        abort();
    *added = wanted;
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added;
    stream->queued++;
    return cudaSuccess;
}

static cudaError_t reach(point p) {
    while (p.stream && p.stream->done < p.count) {
        operation *next = p.stream->first;
        reach(next->after);
        sim_move(next->to, next->from, next->size);
        p.stream->first = next->next;
        p.stream->done++;
        free(next);
    }
    return cudaSuccess;
}

bool sim_queued_work_touches(const void *start, size_t size) {
    for (int i = 0; i < stream_count; i++)
        for (const operation *o = streams[i].first; o; o = o->next)
            if ((uintptr_t)o->to - (uintptr_t)start < size ||
                (uintptr_t)o->from - (uintptr_t)start < size)
                return true;
    return false;
}

static cudaError_t create_stream(cudaStream_t *stream, unsigned flags) {
    if (flags != cudaStreamNonBlocking)
        return sim_violate("a stream that blocks, and is blocked by, the default stream");
    *stream = add_stream(NULL);
    sim_totals[SIM_STREAMS]++;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned int flags) {
    SIM_RUN(true, create_stream(pStream, flags));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    SIM_RUN_UNLESS(sim_refuse_unsafe_call(), reach(end_of(resolve(stream))));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
    SIM_RUN_UNLESS(sim_refuse_if_captured(stream, cudaErrorStreamCaptureIsolation),
                   flags ? cudaErrorNotSupported
                         : enqueue(resolve(stream), (operation){.after = event->recorded}));
}

static cudaError_t finish_device(void) {
    for (int i = stream_count - 1; i >= 0; i--)
        if (streams[i].device == sim_current_device())
            reach(end_of(&streams[i]));
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    SIM_RUN_UNLESS(sim_refuse_device_wait(), finish_device());
}

static cudaError_t create_event(cudaEvent_t *event) {
    *event = calloc(1, sizeof **event);
    if (!*event)
        abort();
    (*event)->device = sim_current_device();
    sim_totals[SIM_EVENTS]++;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned int flags) {
    SIM_RUN(true, flags & cudaEventInterprocess ? cudaErrorNotSupported : create_event(event));
}

static cudaError_t destroy_event(cudaEvent_t event) {
    free(event);
    sim_totals[SIM_EVENTS]--;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    SIM_RUN(true, destroy_event(event));
}

static cudaError_t record(cudaEvent_t event, cudaStream_t stream) {
    if (event->device != stream->device)
        return sim_violate("an event recorded on another device's stream");
    event->recorded = end_of(stream);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    SIM_RUN(true, record(event, resolve(stream)));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    SIM_RUN_UNLESS(sim_refuse_unsafe_call(), reach(event->recorded));
}

static cudaError_t query(point p) {
    return p.stream && p.stream->done < p.count ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    SIM_RUN_UNLESS(sim_refuse_unsafe_call(), query(event->recorded));
}

static cudaError_t copy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                        cudaStream_t stream) {
    if (size == 0)
        return cudaSuccess;
    int source = sim_place_of(from, size), target = sim_place_of(to, size);
    bool from_device = kind != cudaMemcpyHostToDevice, to_device = kind != cudaMemcpyDeviceToHost;
    if (from_device ? source != stream->device : source >= 0)
        return sim_violate("a copy's source is not where its direction and stream say");
    if (to_device ? target != stream->device : target >= 0)
        return sim_violate("a copy's destination is not where its direction and stream say");
    if (source == SIM_STRADDLING || target == SIM_STRADDLING)
        return cudaErrorInvalidValue;
    return enqueue(stream, (operation){.to = to, .from = from, .size = size});
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    SIM_RUN(true, copy(dst, src, count, kind, resolve(stream)));
}

cudaError_t cudaMemcpyPeerAsync(void *dst, int dstDevice, const void *src, int srcDevice,
                                size_t count, cudaStream_t stream) {
    SIM_RUN(true,
            sim_place_of(dst, count) != dstDevice || sim_place_of(src, count) != srcDevice
                ? sim_violate("a peer copy's memory is not on the devices named")
                : enqueue(resolve(stream), (operation){.to = dst, .from = src, .size = count}));
}

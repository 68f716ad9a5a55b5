/* The simulated runtime's device memory and pinned memory, and the ledger of their allocations. */
#include "sim/runtime/runtime.h"

#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>

#define POISON 0xA5
/* A granule filled with one repeated byte uses no host memory, so simulated tensors can be huge. */
#define GRANULE ((size_t)64 << 10)
#define STORED (-1)

typedef struct block {
    struct block *next;
    char *address;
    size_t size;
    int place;
    bool registered; /* pinned memory that the caller owns */
    char *contents;
    short *fill; /* for each granule, the byte that fills it, or STORED */
} block;

static block *blocks;
static size_t used[SIM_MAX_DEVICES];
static _Atomic long long limit = -1;

void sim_limit_memory(long long bytes) {
    limit = bytes;
}

static block *block_at(const void *address) {
    for (block *b = blocks; b; b = b->next)
        if ((uintptr_t)address - (uintptr_t)b->address < b->size)
            return b;
    return NULL;
}

int sim_place_of(const void *start, size_t size) {
    const block *first = block_at(start);
    if (!first)
        return SIM_PAGEABLE;
    return first == block_at((const char *)start + size - 1) ? first->place : SIM_STRADDLING;
}

static char *map(size_t size, int protection) {
    char *pages = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED)
        abort();
    return pages;
}

static block *add(char *address, size_t size, int place) {
    block *b = malloc(sizeof *b);
    if (!b)
        abort();
    *b = (block){.next = blocks, .address = address, .size = size, .place = place};
    sim_totals[place == SIM_PINNED ? SIM_PINNED_BLOCKS : SIM_DEVICE_BLOCKS]++;
    blocks = b;
    return b;
}

static cudaError_t discard(void *address, bool pinned, bool registered) {
    block **link = &blocks;
    while (*link && (*link)->address != address)
        link = &(*link)->next;
    block *b = *link;
    if (!b || (b->place == SIM_PINNED) != pinned || b->registered != registered)
        return address ? sim_violate("freeing what was not allocated") : cudaSuccess;
    if (sim_queued_work_touches(b->address, b->size))
        return sim_violate("freeing memory that queued work still uses");
    *link = b->next;
    sim_totals[pinned ? SIM_PINNED_BLOCKS : SIM_DEVICE_BLOCKS]--;
    if (!pinned) {
        sim_totals[SIM_DEVICE_BYTES] -= (long long)b->size;
        used[b->place] -= b->size;
        munmap(b->contents, b->size);
    }
    if (!registered)
        munmap(b->address, b->size);
    free(b->fill);
    free(b);
    return cudaSuccess;
}

static size_t free_bytes(int device) {
    const sim_device *d = sim_driver_device(device);
    size_t room = limit >= 0 ? (size_t)limit : d->total - d->reserved - d->used;
    return room > used[device] ? room - used[device] : 0;
}

static cudaError_t allocate(void **address, size_t size) {
    int device = sim_current_device();
    *address = NULL;
    if (size == 0 || size > free_bytes(device))
        return size ? cudaErrorMemoryAllocation : cudaSuccess;
    block *b = add(map(size, PROT_NONE), size, device);
    size_t granules = size / GRANULE + 1;
    b->contents = map(size, PROT_READ | PROT_WRITE);
    b->fill = malloc(granules * sizeof *b->fill);
    if (!b->fill)
        abort();
    for (size_t i = 0; i < granules; i++)
        b->fill[i] = POISON;
    used[device] += size;
    sim_totals[SIM_DEVICE_BYTES] += (long long)size;
    *address = b->address;
    return cudaSuccess;
}

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static void write_within_granule(block *b, size_t offset, const char *from, size_t size) {
    size_t start = offset / GRANULE * GRANULE;
    short *fill = &b->fill[offset / GRANULE];
    if (size == GRANULE && memcmp(from, from + 1, size - 1) == 0) {
        *fill = (unsigned char)*from;
        return;
    }
    if (*fill != STORED)
        memset(b->contents + start, *fill, smaller(GRANULE, b->size - start));
    *fill = STORED;
    memcpy(b->contents + offset, from, size);
}

static block *device_block_at(const void *address) {
    block *b = block_at(address);
    return b && b->place >= 0 ? b : NULL;
}

void sim_move(char *to, const char *from, size_t size) {
    static char repeated[GRANULE];
    block *source = device_block_at(from), *target = device_block_at(to);
    for (size_t step = 0; size > 0; to += step, from += step, size -= step) {
        size_t read_at = source ? (size_t)(from - source->address) : 0;
        size_t write_at = target ? (size_t)(to - target->address) : 0;
        step =
            smaller(size, GRANULE - (read_at % GRANULE > write_at % GRANULE ? read_at : write_at) %
                                        GRANULE);
        const char *bytes = source ? source->contents + read_at : from;
        if (source && source->fill[read_at / GRANULE] != STORED)
            bytes = memset(repeated, source->fill[read_at / GRANULE], step);
        if (target)
            write_within_granule(target, write_at, bytes, step);
        else
            memcpy(to, bytes, step);
    }
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    SIM_RUN_UNLESS(sim_refuse_unsafe_call(), allocate(devPtr, size));
}

cudaError_t cudaFree(void *devPtr) {
    /* cudaFree may synchronize the device, so it is illegal during a graph capture. */
    SIM_RUN_UNLESS(sim_refuse_device_wait(), discard(devPtr, false, false));
}

static cudaError_t allocate_pinned(void **address, size_t size) {
    *address = add(map(size, PROT_READ | PROT_WRITE), size, SIM_PINNED)->address;
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned int flags) {
    SIM_RUN_UNLESS(sim_refuse_unsafe_call(), flags > cudaHostAllocPortable
                                                 ? cudaErrorNotSupported
                                                 : allocate_pinned(pHost, size));
}

cudaError_t cudaFreeHost(void *ptr) {
    SIM_RUN_UNLESS(sim_refuse_device_wait(), discard(ptr, true, false));
}

static cudaError_t pin(void *address, size_t size) {
    add(address, size, SIM_PINNED)->registered = true;
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned int flags) {
    SIM_RUN(true, flags > cudaHostRegisterPortable ? cudaErrorNotSupported : pin(ptr, size));
}

cudaError_t cudaHostUnregister(void *ptr) {
    SIM_RUN(true, discard(ptr, true, true));
}

static cudaError_t measure(size_t *free, size_t *total) {
    const sim_device *d = sim_driver_device(sim_current_device());
    *free = free_bytes(sim_current_device());
    *total = d->total - d->reserved;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    SIM_RUN(true, measure(free, total));
}

static cudaError_t describe(struct cudaPointerAttributes *attributes, const void *address) {
    int place = sim_place_of(address, 1);
    memset(attributes, 0, sizeof *attributes);
    attributes->device = place;
    attributes->type = place >= 0            ? cudaMemoryTypeDevice
                       : place == SIM_PINNED ? cudaMemoryTypeHost
                                             : cudaMemoryTypeUnregistered;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr) {
    SIM_RUN(true, describe(attributes, ptr));
}

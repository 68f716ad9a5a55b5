/* A stress test for ThreadSanitizer: threads call the cache's get, put, prefetch and clear at
 * random on the simulated runtime. Every second weight comes from a file.
 *
 * Usage: stress_cache RUNTIME_LIBRARY SEED SCRATCH_FILE */
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "cuda/weight_cache.h"
#include "io/host_read.h"

#define THREADS 6
#define KEYS 12
#define STEPS 500
#define LARGEST (KEYS * INT64_C(20000))

typedef struct {
    hw_thread thread;
    uint64_t random;
    int wrong, queued, reaped;
    char seen[LARGEST];
} worker;

static hw_weight_cache *cache;
static char weights[KEYS][LARGEST];
static hw_source sources[KEYS];

static unsigned draw(worker *self, unsigned bound) {
    self->random = self->random * UINT64_C(6364136223846793005) + 1;
    return (unsigned)(self->random >> 33) % bound;
}

static void verify(worker *self, hw_tensor *tensor, unsigned index) {
    hw_error error;
    self->wrong += !tensor || tensor->size != sources[index].layout.size ||
                   !hw_copy_to_host(tensor, self->seen, &error) ||
                   memcmp(self->seen, weights[index], tensor->size) != 0;
    hw_tensor_release(tensor);
}

static void step(worker *self) {
    unsigned index = draw(self, KEYS), action = draw(self, 100);
    hw_key key = {weights[index], 1, index % 5};
    hw_error error;
    bool queued = false;
    if (action < 30) {
        hw_tensor *tensor = hw_weight_cache_get(cache, key);
        if (tensor)
            verify(self, tensor, index);
    } else if (action < 65) {
        verify(self, hw_weight_cache_load(cache, key, &sources[index], action < 40, &error), index);
    } else if (action < 98) {
        self->wrong +=
            !hw_weight_cache_prefetch(cache, key, &sources[index], self, &queued, &error);
        self->queued += queued;
    } else {
        hw_weight_cache_clear(cache);
        self->wrong += !hw_device_trim(0, &error);
    }
    self->reaped += hw_weight_cache_take_finished(cache) != NULL;
    self->wrong += hw_weight_cache_statistics(cache).bytes > INT64_C(3) * LARGEST;
}

static void work(void *argument) {
    for (int i = 0; i < STEPS; i++)
        step(argument);
}

/* Saves the weights, and reads them back on several threads. */
static hw_file *save_weights(const char *path) {
    static char read_back[KEYS][LARGEST];
    FILE *out = fopen(path, "wb");
    if (!out)
        return NULL;
    CHECK(fwrite(weights, sizeof weights, 1, out) == 1);
    CHECK(fclose(out) == 0);
    hw_error error;
    hw_file *file = hw_file_open(path, true, &error);
    if (!file)
        return NULL;
    hw_file_range ranges[KEYS];
    for (int i = 0; i < KEYS; i++)
        ranges[i] = (hw_file_range){file, i * LARGEST, LARGEST, read_back[i]};
    hw_progress progress = {0};
    CHECK(hw_read_to_host((hw_read_request){ranges, KEYS, &progress}, THREADS, &error));
    CHECK(memcmp(read_back, weights, sizeof weights) == 0);
    return file;
}

int main(int count, char **arguments) {
    hw_error error;
    if (count != 4 || !hw_runtime_open(arguments[1], &error))
        return 2;
    hw_device_configure((hw_device_settings){{3, 2, 32 * HW_KIB}, 0});
    for (size_t index = 0; index < KEYS; index++) {
        size_t size = (size_t)LARGEST / KEYS * (index + 1);
        for (size_t i = 0; i < size; i++)
            weights[index][i] = (char)((index + i * i) % 127);
        sources[index].dtype.size = size;
        hw_layout_init_flat(&sources[index].layout, weights[index], size);
    }
    hw_file *file = save_weights(arguments[3]);
    if (!file)
        return 2;
    for (int index = 1; index < KEYS; index += 2) {
        sources[index].file = file;
        sources[index].file_offset = index * LARGEST;
        sources[index].layout.data = NULL;
    }
    cache = hw_weight_cache_create(0, (size_t)3 * LARGEST);

    static worker workers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i].random = strtoull(arguments[2], NULL, 10) * THREADS + (uint64_t)i;
        CHECK(hw_thread_start(&workers[i].thread, work, &workers[i]) == HW_OK);
    }
    int unreturned = 0;
    for (int i = 0; i < THREADS; i++) {
        hw_thread_join(&workers[i].thread);
        CHECK(workers[i].wrong == 0);
        unreturned += workers[i].queued - workers[i].reaped;
    }
    hw_weight_cache_stop(cache);
    while (hw_weight_cache_take_finished(cache))
        unreturned--;
    hw_weight_cache_stats stats = hw_weight_cache_statistics(cache);
    CHECK(unreturned == 0 && stats.pending == 0 && stats.prefetch_failures == 0);
    CHECK(stats.hits > 0 && stats.evictions > 0);
    hw_weight_cache_destroy(cache);
    hw_file_close(file);
    CHECK(hw_device_trim(0, &error) && hw_device_get(0, &error)->pool.slab_bytes == 0);
    return check_result();
}

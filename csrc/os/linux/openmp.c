/* Under OMP_PROC_BIND an OpenMP runtime pins the main thread to its first place, GNU's as soon as
 * it is loaded. The thread's affinity then hides the process's, which only the runtime remembers.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "os/host.h"
#include "os/process.h"

/* Wheels bring their own copies, under names such as libgomp-a34b3233.so.1. */
typedef struct {
    char paths[8][1024];
    size_t count;
} runtime_list;

typedef struct {
    int (*count)(void);
    int (*size_of)(int place);
    void (*cpus_of)(int place, int *cpus);
} place_functions;

static bool binding_is_asked_for(void) {
    return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") ||
           getenv("KMP_AFFINITY");
}

static int note_runtime(struct dl_phdr_info *library, size_t size, void *context) {
    (void)size;
    runtime_list *found = context;
    const char *path = library->dlpi_name;
    bool is_openmp = strstr(path, "libgomp") || strstr(path, "libomp") || strstr(path, "libiomp");
    if (is_openmp &&
        hw_text_copy(hw_text_of(path), found->paths[found->count], sizeof *found->paths))
        found->count++;
    return found->count == HW_COUNT(found->paths);
}

static void add_place(const place_functions *places, int place, hw_idset *cpus) {
    int size = places->size_of(place);
    int *members = size > 0 ? calloc((size_t)size, sizeof *members) : NULL;
    if (!members)
        return;
    places->cpus_of(place, members);
    for (int i = 0; i < size; i++)
        hw_idset_add(cpus, members[i]);
    free(members);
}

static void add_places_of(void *runtime, const hw_idset *pinned_to, hw_idset *cpus) {
    place_functions places = {
        (int (*)(void))hw_library_function(runtime, "omp_get_num_places"),
        (int (*)(int))hw_library_function(runtime, "omp_get_place_num_procs"),
        (void (*)(int, int *))hw_library_function(runtime, "omp_get_place_proc_ids"),
    };
    /* LLVM's and Intel's runtimes initialize on the first call, and pin nothing before it. */
    int (*known_threads)(void *) =
        (int (*)(void *))hw_library_function(runtime, "__kmpc_global_num_threads");
    if (!places.count || !places.size_of || !places.cpus_of ||
        (known_threads && known_threads(NULL) == 0))
        return;
    int count = places.count();
    hw_idset first = {0};
    if (count > 0)
        add_place(&places, 0, &first);
    /* Any other affinity was set by someone else, and is kept. */
    if (memcmp(&first, pinned_to, sizeof first) == 0)
        for (int place = 1; place < count; place++)
            add_place(&places, place, cpus);
}

void hw_os_add_openmp_places(hw_idset *cpus) {
    cpu_set_t before[HW_MAX_IDS / CPU_SETSIZE];
    if (!binding_is_asked_for() || sched_getaffinity(0, sizeof before, before) != 0)
        return;
    runtime_list found = {.count = 0};
    dl_iterate_phdr(note_runtime, &found);
    const hw_idset pinned_to = *cpus;
    for (size_t i = 0; i < found.count; i++) {
        void *runtime = hw_library_loaded(found.paths[i]);
        if (runtime) {
            add_places_of(runtime, &pinned_to, cpus);
            dlclose(runtime);
        }
    }
    /* LLVM's runtime also pins each thread the first time that it calls the runtime. */
    hw_idset after;
    if (hw_os_affinity(&after) && memcmp(&after, &pinned_to, sizeof after) != 0)
        sched_setaffinity(0, sizeof before, before);
}

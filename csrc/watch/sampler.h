/* Takes samples of a running job: its processes, its cgroups and host, and its disks. */
#ifndef HW_WATCH_SAMPLER_H
#define HW_WATCH_SAMPLER_H

#include "decode/surroundings.h"
#include "watch/disks.h"
#include "watch/ration.h"
#include "watch/tree.h"

/* Times other than `start_ns` count from `start_ns`. A zeroed sampler can be freed. */
typedef struct {
    hw_root root, kept_root;
    hw_tree tree;
    hw_surroundings surroundings;
    hw_disks disks;
    hw_system_sample system;
    int64_t start_ns, sampled_ns, total_wait_ns;
    /* The cgroups and mounts are those of the job's largest process, which has this id. */
    int64_t largest_id, located_ns, mounts_read_ns;
    hw_kept membership_file;
    char membership[2048];
    hw_ration thread_ration, page_ration, file_ration;
    /* Rationed work goes round the processes, and resumes at these positions. */
    int next_for_threads, next_for_pages, next_for_files;
    /* Whether the last sample gave a reason to look through /dev/shm. */
    bool shared_memory_changed;
} hw_sampler;

/* Starts the clock, and notes the cgroups' counters before the job can raise them. It keeps no file
 * open, so the process may fork and close its descriptors afterwards. */
void hw_sampler_begin(hw_sampler *sampler);
/* Starts following process `pid`, once `tree.signs` is set. `supervisor_pid` is 0 for a job that
 * was already running. Returns HW_ABSENT if the process is gone, and HW_DENIED if it is another
 * user's; in both cases the sampler can still be used. */
hw_status hw_sampler_follow(hw_sampler *sampler, int64_t pid, int64_t supervisor_pid);
int64_t hw_sampler_now_ns(const hw_sampler *sampler);

typedef enum { HW_WOKE_ON_TIME, HW_WOKE_FOR_DEATH, HW_WOKE_FOR_INPUT, HW_WOKE_FOR_SIGNAL } hw_wake;

/* Waits until `until_ns`, noting each process that ends meanwhile. */
hw_wake hw_sampler_wait(hw_sampler *sampler, int64_t until_ns);
/* Updates `system`, the processes and the disks. */
void hw_sampler_sample(hw_sampler *sampler);
/* Calls hw_disks_find_shortages if that is worth its cost after the last sample. */
void hw_sampler_find_shortages(hw_sampler *sampler, hw_shortage_visitor *found, void *context);
void hw_sampler_free(hw_sampler *sampler);

#endif

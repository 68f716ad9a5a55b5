#include "watch/sampler.h"

#include <stdio.h>
#include <string.h>

#include "os/files.h"
#include "os/process.h"
#include "watch/kept_root.h"

/* A job sets itself up in its first seconds: it joins cgroups, mounts disks and starts its ranks.
 */
#define SETUP_NS (3 * HW_SECOND)
#define LAUNCH_NS (20 * HW_SECOND)
#define LAUNCH_INTERVAL_NS (200 * HW_MS)
#define LIMITS_INTERVAL_NS (10 * HW_SECOND)
#define PRESSURE_INTERVAL_NS (4 * HW_SECOND)
#define MOUNTS_INTERVAL_NS (60 * HW_SECOND)
#define AFFINITY_INTERVAL_NS (10 * HW_SECOND)
#define BUSY_MS 50
#define THREADS_INTERVAL_NS (3 * HW_SECOND)
/* A fork's pages are walked again once memory and its faults have both grown by this much. Each
 * walk that finds little doubles the faults that the next one needs. */
#define WALK_AFTER_BYTES (INT64_C(16) << 20)
#define MAX_DOUBLINGS 8
/* Likewise, each search of a process's open files doubles the writes that the next one needs. */
#define DISK_SEARCH_AFTER_BYTES (INT64_C(1) << 20)

int64_t hw_sampler_now_ns(const hw_sampler *sampler) {
    return hw_clock_ns() - sampler->start_ns;
}

void hw_sampler_begin(hw_sampler *sampler) {
    sampler->start_ns = hw_clock_ns();
    hw_os_open_root(&sampler->root, NULL);
    hw_surroundings_locate(&sampler->surroundings, &sampler->root, "self");
    hw_surroundings_read(&sampler->surroundings, &sampler->root, true, &sampler->system);
    sampler->system.cpus = sampler->largest_id = HW_UNKNOWN;
    /* Together these may take 0.08% of a core. Walking the pages of 1 GiB takes about 8 ms. */
    sampler->thread_ration = hw_ration_of(10 * HW_MS, 100000);
    sampler->file_ration = hw_ration_of(10 * HW_MS, 100000);
    sampler->page_ration = hw_ration_of(400 * HW_MS, 600000);
}

hw_status hw_sampler_follow(hw_sampler *sampler, int64_t pid, int64_t supervisor_pid) {
    hw_tree *tree = &sampler->tree;
    hw_os_allow_many_files();
    if (!hw_open_kept_root(&sampler->kept_root) || !hw_os_open_waiter(&tree->waiter))
        return HW_FAILED;
    tree->root = &sampler->root;
    if (!hw_tree_start(tree, pid, supervisor_pid))
        return HW_ABSENT;
    return tree->at[0]->may_inspect ? HW_OK : HW_DENIED;
}

/* Whether `interval_ns` has passed on the sampler's clock since the previous sample. */
static bool is_due(const hw_sampler *sampler, int64_t interval_ns) {
    return sampler->tree.now_ns / interval_ns != sampler->sampled_ns / interval_ns;
}

hw_wake hw_sampler_wait(hw_sampler *sampler, int64_t until_ns) {
    hw_tree *tree = &sampler->tree;
    for (;;) {
        int64_t now_ns = hw_sampler_now_ns(sampler), left_ns = until_ns - now_ns;
        /* A rank that dies at once must be found before its launcher reaps it. */
        bool is_launching = tree->supervisor && now_ns < LAUNCH_NS && left_ns > LAUNCH_INTERVAL_NS;
        void *token = NULL;
        hw_status status = hw_os_wait(&tree->waiter,
                                      is_launching  ? LAUNCH_INTERVAL_NS
                                      : left_ns > 0 ? left_ns
                                                    : 0,
                                      &token);
        tree->now_ns = hw_sampler_now_ns(sampler);
        if (status == HW_INTERRUPTED)
            return HW_WOKE_FOR_SIGNAL;
        if (status == HW_TIMED_OUT && !is_launching)
            return HW_WOKE_ON_TIME;
        if (status == HW_TIMED_OUT) {
            hw_tree_discover(tree);
            continue;
        }
        hw_process *process = token;
        if (!process)
            return HW_WOKE_FOR_INPUT;
        hw_tree_end(tree, process);
        if (tree->saw_death)
            return HW_WOKE_FOR_DEATH;
    }
}

static hw_process *largest_process(const hw_sampler *sampler) {
    hw_process *largest = NULL;
    int64_t most = -1;
    for (int i = 0; i < sampler->tree.count; i++) {
        hw_process *process = sampler->tree.at[i];
        /* The present choice is favoured, so that ranks of equal size do not take turns. */
        int64_t size =
            process->sample.own_kib * (process->sample.id == sampler->largest_id ? 2 : 1);
        if (!process->has_ended && !process->stat.exiting && size > most) {
            largest = process;
            most = size;
        }
    }
    return largest;
}

/* Returns true if the process is in other cgroups than those that are followed. */
static bool has_moved(hw_sampler *sampler, hw_process *process) {
    char path[64], now[sizeof sampler->membership];
    snprintf(path, sizeof path, "proc/%d/cgroup", (int)process->pid);
    if (hw_os_read_kept(&sampler->root, &sampler->membership_file, path) != HW_OK)
        return false;
    hw_text_copy((hw_text){sampler->root.buffer, sampler->root.size}, now, sizeof now);
    hw_process_stat stat;
    /* cgroup v1 shows a process that is exiting as being in the root cgroup. */
    if (strcmp(now, sampler->membership) == 0 ||
        !hw_process_read_stat(process, &sampler->root, &stat) || stat.exiting)
        return false;
    memcpy(sampler->membership, now, strlen(now) + 1);
    return true;
}

static void read_surroundings(hw_sampler *sampler, hw_process *largest, bool is_setting_up) {
    hw_surroundings *around = &sampler->surroundings;
    if (is_setting_up || is_due(sampler, LIMITS_INTERVAL_NS))
        hw_surroundings_read_limits(around, &sampler->kept_root);
    bool is_thorough = sampler->tree.saw_death || is_due(sampler, PRESSURE_INTERVAL_NS);
    hw_surroundings_read(around, &sampler->kept_root, is_thorough, &sampler->system);
    if (!largest || !has_moved(sampler, largest))
        return;
    char pid[24];
    snprintf(pid, sizeof pid, "%d", (int)largest->pid);
    hw_surroundings_locate(around, &sampler->root, pid);
    hw_kept_root_forget(&sampler->kept_root);
    hw_surroundings_read(around, &sampler->kept_root, true, &sampler->system);
}

static void read_disks(hw_sampler *sampler, const hw_process *largest, bool is_new) {
    hw_disks *disks = &sampler->disks;
    bool is_wanted = is_new || sampler->tree.now_ns - sampler->mounts_read_ns > MOUNTS_INTERVAL_NS;
    if (largest && is_wanted) {
        int64_t since = hw_thread_cpu_ns();
        hw_disks_add_mounts(disks, &sampler->root, largest->pid);
        hw_ration_charge(&sampler->file_ration, since);
        sampler->mounts_read_ns = sampler->tree.now_ns;
    }
    int64_t free_inodes = disks->at[0].space.free_inodes;
    hw_disks_read(disks, sampler->system.written_bytes, sampler->tree.saw_death);
    /* Only a file that stays is of interest, and listing many files takes long. */
    sampler->shared_memory_changed =
        sampler->tree.saw_death ||
        (disks->at[0].space.free_inodes != free_inodes && sampler->file_ration.credit_ns > 0);
}

/* Offers the living processes to `work` in turn, from position `*next`, until the ration is spent.
 * `is_wanted` must be cheap. */
static void do_rationed(hw_sampler *sampler, hw_ration *ration, int *next,
                        bool (*is_wanted)(const hw_sampler *, const hw_process *),
                        void (*work)(hw_sampler *, hw_process *)) {
    hw_tree *tree = &sampler->tree;
    for (int left = tree->count; left > 0 && ration->credit_ns > 0; left--) {
        *next = (*next + 1) % tree->count;
        hw_process *process = tree->at[*next];
        if (process->has_ended || process->stat.exiting || !is_wanted(sampler, process))
            continue;
        int64_t since = hw_thread_cpu_ns();
        work(sampler, process);
        hw_ration_charge(ration, since);
    }
}

static bool wants_threads(const hw_sampler *sampler, const hw_process *process) {
    int64_t since_ns = process->threads_read_ns ? process->threads_read_ns : process->seen_ns;
    /* An idle process is looked at too, since any of its threads may have started a child. */
    bool is_busy = process->new_cpu_ms >= BUSY_MS || process->was_kept_waiting;
    int64_t interval_ns = THREADS_INTERVAL_NS * (is_busy || !process->threads_read_ns ? 1 : 20);
    return process->stat.threads > 1 &&
           (process->threads_wait_ns < 0 || sampler->tree.now_ns - since_ns >= interval_ns);
}

static void read_threads(hw_sampler *sampler, hw_process *process) {
    hw_process_read_threads(process, &sampler->root, sampler->tree.now_ns, hw_tree_add_children,
                            &sampler->tree);
}

static int64_t memory_in_use(const hw_sampler *sampler) {
    const hw_system_sample *system = &sampler->system;
    return system->group_bytes >= 0 ? system->group_bytes : system->host_bytes;
}

/* Copying a page costs a fault and takes memory, so without both there is nothing to find. Once
 * half of the ration is spent, a walk must be able to show twice as many copies as the last. */
static bool wants_pages(const hw_sampler *sampler, const hw_process *process) {
    int64_t wanted_bytes = WALK_AFTER_BYTES << process->fruitless_walks;
    const hw_ration *ration = &sampler->page_ration;
    if (ration->credit_ns < ration->most_ns / 2 && process->sample.copied_kib * 1024 > wanted_bytes)
        wanted_bytes = process->sample.copied_kib * 1024;
    int64_t faults = process->stat.faults - process->walked_at_faults;
    return process->inherited_bytes >= WALK_AFTER_BYTES &&
           faults >= wanted_bytes / (int64_t)hw_page_size() &&
           memory_in_use(sampler) - process->walked_at_bytes >= WALK_AFTER_BYTES;
}

static void walk_pages(hw_sampler *sampler, hw_process *process) {
    int64_t before_kib = process->sample.copied_kib;
    hw_process_walk_pages(process, &sampler->root);
    /* A worker also faults on the memory of each new batch, all the time. */
    if (process->sample.copied_kib - before_kib >= WALK_AFTER_BYTES / 1024 / 4)
        process->fruitless_walks = 0;
    else if (process->fruitless_walks < MAX_DOUBLINGS)
        process->fruitless_walks++;
    process->walked_at_bytes = memory_in_use(sampler);
    process->walked_at_faults = process->stat.faults;
}

static bool has_written_much(const hw_process *process) {
    int64_t written = process->sample.written_bytes - process->written_at_disk_search;
    return !process->is_worker && process->new_written_bytes > 0 &&
           written >= DISK_SEARCH_AFTER_BYTES << process->disk_searches;
}

static bool wants_files(const hw_sampler *sampler, const hw_process *process) {
    (void)sampler;
    return has_written_much(process) || (process->is_active && process->must_list_files);
}

static void read_files(hw_sampler *sampler, hw_process *process) {
    if (process->must_list_files)
        hw_process_list_open_files(process, &sampler->root);
    if (has_written_much(process)) {
        /* Most of what a process writes goes to pipes, or to a disk that is known already. */
        hw_disks_add_open_files(&sampler->disks, &sampler->root, process->pid);
        process->disk_searches += process->disk_searches < MAX_DOUBLINGS;
        process->written_at_disk_search = process->sample.written_bytes;
    }
}

/* A launcher keeps all the CPUs while its ranks are bound to a few, so idle processes count only if
 * no process is busy. */
static void count_cpus(hw_sampler *sampler) {
    hw_idset busy = {0}, idle = {0};
    for (int i = 0; i < sampler->tree.count; i++) {
        hw_process *process = sampler->tree.at[i];
        int64_t cpu_ms = process->sample.cpu_ms - process->cpu_ms_at_affinity;
        hw_idset *cpus = cpu_ms * HW_MS >= AFFINITY_INTERVAL_NS / 20 ? &busy : &idle;
        process->cpu_ms_at_affinity = process->sample.cpu_ms;
        if (process->has_ended)
            continue;
        hw_os_add_affinity(process->pid, cpus);
        if (process->thread_cpus && cpus == &busy)
            hw_idset_unite(cpus, process->thread_cpus);
    }
    int count = hw_idset_count(hw_idset_next(&busy, 0) >= 0 ? &busy : &idle);
    if (count > 0)
        sampler->system.cpus = count;
}

static void add_running_totals(hw_sampler *sampler) {
    const hw_tree *tree = &sampler->tree;
    hw_system_sample *system = &sampler->system;
    int64_t child_ticks = tree->supervisor ? tree->supervisor->new_child_ticks : 0;
    for (int i = 0; i < tree->count; i++) {
        hw_process *process = tree->at[i];
        child_ticks += process->new_child_ticks;
        system->cpu_ms += process->new_cpu_ms;
        sampler->total_wait_ns += process->new_wait_ns;
        system->read_bytes += process->new_read_bytes;
        system->written_bytes += process->new_written_bytes;
    }
    if (tree->supervisor)
        system->written_bytes += tree->supervisor->new_written_bytes;
    system->cpu_ms += child_ticks * hw_os_tick_ns() / HW_MS;
    system->wait_ms = sampler->total_wait_ns / HW_MS;
}

static void add_up_memory_and_files(hw_sampler *sampler) {
    hw_system_sample *system = &sampler->system;
    system->job_bytes = system->mapped_bytes = system->open_files_percent = 0;
    for (int i = 0; i < sampler->tree.count; i++) {
        const hw_process *process = sampler->tree.at[i];
        const hw_process_sample *sample = &process->sample;
        if (process->has_ended)
            continue;
        system->job_bytes += sample->own_kib * 1024;
        system->mapped_bytes += process->mapped_bytes;
        int64_t percent =
            sample->open_files_limit ? 100 * sample->open_files / sample->open_files_limit : 0;
        if (percent > system->open_files_percent)
            system->open_files_percent = percent;
    }
}

void hw_sampler_sample(hw_sampler *sampler) {
    hw_tree *tree = &sampler->tree;
    hw_tree_forget_ended(tree);
    tree->now_ns = hw_sampler_now_ns(sampler);
    int64_t elapsed_ns = tree->now_ns - sampler->sampled_ns;
    hw_ration_refill(&sampler->thread_ration, elapsed_ns);
    hw_ration_refill(&sampler->file_ration, elapsed_ns);
    hw_ration_refill(&sampler->page_ration, elapsed_ns);

    hw_tree_update(tree, elapsed_ns);
    add_running_totals(sampler);
    hw_process *largest = largest_process(sampler);
    bool is_setting_up = sampler->sampled_ns < SETUP_NS;
    bool is_other = largest && (largest->sample.id != sampler->largest_id || largest->needs_report);
    if (is_other) {
        hw_os_close_kept(&sampler->membership_file);
        sampler->largest_id = largest->sample.id;
    }
    read_surroundings(sampler, largest, is_setting_up);
    do_rationed(sampler, &sampler->thread_ration, &sampler->next_for_threads, wants_threads,
                read_threads);
    do_rationed(sampler, &sampler->page_ration, &sampler->next_for_pages, wants_pages, walk_pages);
    read_disks(sampler, largest,
               !sampler->disks.count || (is_other && sampler->file_ration.credit_ns > 0));
    do_rationed(sampler, &sampler->file_ration, &sampler->next_for_files, wants_files, read_files);
    if (is_setting_up || is_due(sampler, AFFINITY_INTERVAL_NS))
        count_cpus(sampler);
    add_up_memory_and_files(sampler);

    tree->saw_death = false;
    sampler->sampled_ns = tree->now_ns;
}

void hw_sampler_find_shortages(hw_sampler *sampler, hw_shortage_visitor *found, void *context) {
    if (!sampler->shared_memory_changed)
        return;
    int64_t since = hw_thread_cpu_ns();
    hw_disks_find_shortages(&sampler->disks, &sampler->root, found, context);
    hw_ration_charge(&sampler->file_ration, since);
}

void hw_sampler_free(hw_sampler *sampler) {
    hw_tree_free(&sampler->tree);
    hw_surroundings_free(&sampler->surroundings);
    hw_disks_free(&sampler->disks);
    hw_os_close_kept(&sampler->membership_file);
    hw_root_close(&sampler->kept_root);
    hw_root_close(&sampler->root);
}

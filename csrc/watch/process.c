#include "watch/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "os/process.h"
#include "watch/ration.h"

#define NOTABLE_BYTES (INT64_C(512) << 10)
/* A process is busy if it ran, or waited to, for this share of an interval. */
#define BUSY_PERCENT 5
/* Once a process is seen to wait for data, that is looked for in this many of the next samples. */
#define WAIT_SAMPLES 16

static int64_t at_least_0(int64_t value) {
    return value > 0 ? value : 0;
}

/* Stores a counter's new value, and returns how much it rose. */
static int64_t rise(int64_t *last, int64_t value) {
    int64_t difference = at_least_0(value - *last);
    *last = value;
    return difference;
}

/* Returns the part of a rise that was not counted before, in a child that has ended since. */
static int64_t uncounted(int64_t amount, int64_t *counted) {
    int64_t known = amount < *counted ? amount : *counted;
    *counted -= known;
    return amount - known;
}

hw_text hw_process_read(hw_process *process, hw_root *root, hw_process_file which) {
    static const char *const names[] = {"stat", "schedstat", "statm", "io", "children", "wchan"};
    hw_kept *file = &process->files[which];
    char path[64];
    int pid = (int)process->pid;
    path[0] = '\0';
    if (!file->is_open && which == HW_CHILDREN_FILE)
        snprintf(path, sizeof path, "proc/%d/task/%d/%s", pid, pid, names[which]);
    else if (!file->is_open)
        snprintf(path, sizeof path, "proc/%d/%s", pid, names[which]);
    root->status = hw_os_read_kept(root, file, path);
    return root->status == HW_OK ? (hw_text){root->buffer, root->size} : HW_NO_TEXT;
}

bool hw_process_read_stat(hw_process *process, hw_root *root, hw_process_stat *stat) {
    *stat = process->stat;
    /* A read can also fail for lack of memory or descriptors, which says nothing about the job. */
    if (!hw_decode_stat(hw_process_read(process, root, HW_STAT_FILE), stat))
        return root->status != HW_ABSENT && process->stat.state;
    /* A file that was not kept open may belong to a new process with the same PID. */
    return !process->stat.state || stat->start_ticks == process->stat.start_ticks;
}

static void read_memory(hw_process *process, hw_root *root) {
    int64_t anonymous, mapped, page = (int64_t)hw_page_size();
    if (hw_decode_statm(hw_process_read(process, root, HW_STATM_FILE), &anonymous, &mapped)) {
        process->anonymous_bytes = anonymous * page;
        process->mapped_bytes = mapped * page;
    }
}

static void read_io(hw_process *process, hw_root *root) {
    int64_t read, written;
    if (!hw_decode_io(hw_process_read(process, root, HW_IO_FILE), &read, &written))
        return;
    process->new_read_bytes =
        uncounted(rise(&process->read_bytes, read), &process->counted_read_bytes);
    process->new_written_bytes =
        uncounted(rise(&process->written_bytes, written), &process->counted_written_bytes);
    process->sample.read_bytes += process->new_read_bytes;
    process->sample.written_bytes += process->new_written_bytes;
}

static void set_open_files(hw_process *process, int64_t count) {
    if (count < 0 || count == process->sample.open_files)
        return;
    /* A program may change its own limit at any time. */
    process->sample.open_files = count;
    process->sample.open_files_limit = at_least_0(hw_os_open_file_limit(process->pid));
}

hw_process *hw_process_open(hw_root *root, int64_t pid, int64_t watched_since) {
    hw_process *process = calloc(1, sizeof *process);
    if (!process)
        return NULL;
    process->pid = pid;
    process->parent_id = process->rank = process->rank_source = HW_UNKNOWN;
    hw_process_stat stat;
    if (!hw_process_read_stat(process, root, &stat)) {
        hw_process_free(process);
        return NULL;
    }
    process->stat = stat;
    process->needs_report = true;
    read_memory(process, root);
    if (stat.start_ticks < watched_since) {
        hw_decode_schedstat(hw_process_read(process, root, HW_SCHEDSTAT_FILE), &process->run_ns,
                            &process->wait_ns);
        hw_decode_io(hw_process_read(process, root, HW_IO_FILE), &process->read_bytes,
                     &process->written_bytes);
        process->threads_wait_ns = HW_UNKNOWN;
    } else {
        process->stat.ticks = process->stat.child_ticks = process->stat.faults = 0;
    }
    return process;
}

void hw_process_free(hw_process *process) {
    hw_os_close_kept(&process->pidfd);
    for (size_t i = 0; i < HW_COUNT(process->files); i++)
        hw_os_close_kept(&process->files[i]);
    free(process->thread_cpus);
    free(process);
}

static void read_main_thread(hw_process *process, hw_root *root) {
    int64_t run, wait;
    if (!hw_decode_schedstat(hw_process_read(process, root, HW_SCHEDSTAT_FILE), &run, &wait))
        return;
    int64_t new_run = rise(&process->run_ns, run);
    process->new_wait_ns = rise(&process->wait_ns, wait);
    process->total_main_ns += new_run + process->new_wait_ns;
    /* Without the scheduler's statistics, both numbers are always 0. */
    process->has_run |= new_run > 0 || run == 0;
}

static void apply_stat(hw_process *process, hw_root *root, const hw_process_stat *stat) {
    const hw_process_stat *last = &process->stat;
    int64_t new_faults = at_least_0(stat->faults - last->faults);
    process->new_cpu_ms = at_least_0(stat->ticks - last->ticks) * hw_os_tick_ns() / HW_MS;
    process->new_child_ticks =
        uncounted(at_least_0(stat->child_ticks - last->child_ticks), &process->counted_ticks);
    process->sample.cpu_ms += process->new_cpu_ms;
    process->sample.faults += new_faults;
    process->has_run |= process->new_cpu_ms > 0 || new_faults > 0;
    process->needs_report |= stat->forked != last->forked || strcmp(stat->name, last->name) != 0;
    /* A dying process shows no memory, and what it held is the evidence of why it died. */
    int64_t change = (stat->resident_pages - process->pages_at_statm) * (int64_t)hw_page_size();
    if (!stat->exiting &&
        (change >= NOTABLE_BYTES || change <= -NOTABLE_BYTES || process->needs_report)) {
        read_memory(process, root);
        process->pages_at_statm = stat->resident_pages;
    }
    if (!stat->forked)
        process->inherited_bytes = process->sample.copied_kib = 0;
    process->stat = *stat;
}

/* A state is only seen once in a sample, so the whole interval is put down to it. Over many samples
 * that gives the share of the time. */
static void count_waits(hw_process *process, hw_root *root, int64_t elapsed_ms, bool is_due) {
    hw_process_sample *sample = &process->sample;
    bool may_wait = process->stat.state == 'S' && (process->is_worker || process->rank >= 0);
    if (process->stat.state == 'D') {
        sample->disk_wait_ms += elapsed_ms;
    } else if (may_wait && (is_due || process->wait_samples > 0)) {
        process->wait_samples -= process->wait_samples > 0;
        if (hw_waits_for_data(hw_process_read(process, root, HW_WCHAN_FILE))) {
            sample->other_wait_ms += elapsed_ms;
            process->wait_samples = WAIT_SAMPLES;
        }
    }
    if (process->new_cpu_ms > 0 && process->stat.threads > 1)
        process->new_wait_ns += process->threads_wait_rate * elapsed_ms;
    process->total_wait_ns += process->new_wait_ns;
    sample->wait_ms = process->total_wait_ns / HW_MS;
    /* Without the scheduler's statistics, the time of all threads is the best upper bound. */
    sample->main_thread_ms = process->run_ns ? process->total_main_ns / HW_MS : sample->cpu_ms;
}

static void set_own_memory(hw_process *process) {
    process->sample.anonymous_kib = process->anonymous_bytes >> 10;
    int64_t added = at_least_0(process->anonymous_bytes - process->inherited_bytes) >> 10;
    process->sample.own_kib = added + process->sample.copied_kib;
}

static void read_open_files(hw_process *process) {
    int64_t count = hw_os_open_file_count(process->pid);
    process->must_list_files = count < 0;
    process->opens_more_files = count > process->sample.open_files;
    set_open_files(process, count);
}

/* Each file costs about the same, and nearly all of a sample's time. So only `stat` is always read,
 * and the others when they are due or when it points at them. */
bool hw_process_update(hw_process *process, hw_root *root, int64_t elapsed_ns, bool is_due) {
    process->new_cpu_ms = process->new_wait_ns = process->new_child_ticks = 0;
    process->new_read_bytes = process->new_written_bytes = 0;
    process->is_active = false;
    hw_process_stat stat;
    if (process->has_ended || !hw_process_read_stat(process, root, &stat))
        return false;
    apply_stat(process, root, &stat);
    int64_t busy_ns = elapsed_ns / 100 * BUSY_PERCENT;
    bool is_busy = process->new_cpu_ms * HW_MS > busy_ns;
    bool may_train =
        !process->is_worker && (is_busy || process->rank >= 0 || process->sample.id == 0);
    is_due |= process->needs_report;
    if (is_due || may_train || is_busy || process->was_kept_waiting) {
        read_main_thread(process, root);
        process->was_kept_waiting = process->new_wait_ns > busy_ns;
    }
    const hw_process_sample *sample = &process->sample;
    bool has_many_files =
        sample->open_files_limit && sample->open_files >= sample->open_files_limit / 4;
    if ((is_due || may_train || has_many_files) && (process->has_run || process->needs_report)) {
        process->is_active = !stat.exiting;
        process->has_run = false;
    }
    if (process->is_active)
        read_io(process, root);
    if (process->is_active && (is_due || has_many_files || process->opens_more_files))
        read_open_files(process);
    count_waits(process, root, elapsed_ns / HW_MS, is_due);
    set_own_memory(process);
    process->sample.state = (unsigned char)stat.state;
    return true;
}

static void count_entry(void *context, hw_text name) {
    (void)name;
    ++*(int64_t *)context;
}

void hw_process_list_open_files(hw_process *process, hw_root *root) {
    int64_t count = 0;
    if (hw_root_list(root, count_entry, &count, "proc/%d/fd", (int)process->pid) && count > 0)
        set_open_files(process, count);
}

void hw_process_walk_pages(hw_process *process, hw_root *root) {
    int64_t anonymous, private_bytes;
    hw_text text = hw_root_read(root, "proc/%d/smaps_rollup", (int)process->pid);
    if (!hw_decode_smaps_rollup(text, &anonymous, &private_bytes))
        return;
    int64_t copied = at_least_0(private_bytes - at_least_0(anonymous - process->inherited_bytes));
    /* A page also turns private when the parent writes to it. The fork's own copies each cost it a
     * fault. */
    int64_t pages = copied / (int64_t)hw_page_size();
    if (pages > process->stat.faults)
        copied = process->stat.faults * (int64_t)hw_page_size();
    process->sample.copied_kib = copied >> 10;
    set_own_memory(process);
}

typedef struct {
    hw_process *process;
    hw_root *root;
    int64_t wait_ns;
    hw_children_visitor *found;
    void *context;
} thread_scan;

static void read_thread(void *context, hw_text name) {
    thread_scan *scan = context;
    int pid = (int)scan->process->pid, thread = (int)hw_text_number(name);
    if (thread <= 0 || thread == pid)
        return;
    int64_t run, wait;
    hw_text text = hw_root_read_start(scan->root, 256, "proc/%d/task/%d/schedstat", pid, thread);
    if (hw_decode_schedstat(text, &run, &wait) && wait < HW_MAX_COUNTER - scan->wait_ns)
        scan->wait_ns += wait;
    if (scan->process->thread_cpus)
        hw_os_add_affinity(thread, scan->process->thread_cpus);
    scan->found(scan->context, scan->process,
                hw_root_read(scan->root, "proc/%d/task/%d/children", pid, thread));
}

void hw_process_read_threads(hw_process *process, hw_root *root, int64_t now_ns,
                             hw_children_visitor *found, void *context) {
    free(process->thread_cpus);
    process->thread_cpus = calloc(1, sizeof *process->thread_cpus);
    thread_scan scan = {process, root, 0, found, context};
    hw_root_list(root, read_thread, &scan, "proc/%d/task", (int)process->pid);
    int64_t since_ns = process->threads_read_ns ? process->threads_read_ns : process->seen_ns;
    int64_t elapsed_ms = (now_ns - since_ns) / HW_MS;
    /* Threads that have ended take their waits with them, so this errs on the low side. */
    bool comparable = process->threads_wait_ns >= 0 && elapsed_ms >= 1000;
    process->threads_wait_rate =
        comparable ? at_least_0(scan.wait_ns - process->threads_wait_ns) / elapsed_ms : 0;
    process->threads_wait_ns = scan.wait_ns;
    process->threads_read_ns = now_ns;
}

#include "watch/tree.h"

#include <stdlib.h>
#include <string.h>

#include "os/process.h"
#include "watch/ration.h"

/* The processes take turns to have their details read. A young one has them read in each sample. */
#define SAMPLES_PER_DETAILS 8
#define SAMPLES_PER_SEARCH 16
#define ENVIRONMENT_TRIES 16
#define YOUNG_NS (3 * HW_SECOND)

static hw_process **slot_of(hw_tree *tree, int64_t pid) {
    return &tree->slots[(size_t)pid % HW_COUNT(tree->slots)];
}

static bool is_known(hw_tree *tree, int64_t pid) {
    for (const hw_process *process = *slot_of(tree, pid); process; process = process->next_in_slot)
        if (process->pid == pid)
            return true;
    return false;
}

static void read_program(hw_process *process, hw_root *root) {
    hw_text path = hw_root_read_link(root, "proc/%d/exe", (int)process->pid), name;
    /* The kernel makes the same check for this link as for the exit status. */
    process->may_inspect = root->status != HW_DENIED;
    while (hw_text_split(&path, '/', &name))
        hw_text_copy(name, process->program, sizeof process->program);
}

/* Only the rank is taken from the environment. A fork has its parent's. */
static void identify(hw_tree *tree, hw_process *process) {
    const hw_role_signs *signs = &tree->signs;
    process->is_worker = strcmp(process->stat.name, signs->worker_name) == 0;
    read_program(process, tree->root);
    hw_text environment = HW_NO_TEXT;
    if (!process->stat.forked || !process->parent)
        environment = hw_root_read(tree->root, "proc/%d/environ", (int)process->pid);
    /* In the middle of exec() a process has its new name, but no environment yet. */
    bool is_missing = environment.size == 0 && !process->stat.forked;
    process->empty_environments = is_missing ? process->empty_environments + 1 : 0;
    if (environment.size == 0 && process->parent && process->rank < 0) {
        process->rank = process->parent->rank;
        process->rank_source = process->parent->rank_source;
    }
    for (int i = 0; i < signs->rank_variable_count && environment.size > 0; i++) {
        const char *required = signs->rank_variables[i][1];
        int64_t rank = hw_environ_number(environment, signs->rank_variables[i][0]);
        if (rank >= 0 && (!required[0] || hw_environ_number(environment, required) >= 0)) {
            process->needs_report |= rank != process->rank || i != process->rank_source;
            process->rank = rank;
            process->rank_source = i;
            return;
        }
    }
}

static bool is_zombie(const hw_process_stat *stat) {
    /* The main thread is a zombie too while the others are still running. */
    return stat->state == 'Z' && stat->threads <= 1;
}

static hw_process *add(hw_tree *tree, hw_process *parent, int64_t pid) {
    if (tree->count == HW_MAX_PROCESSES) {
        tree->overflowed = true;
        return NULL;
    }
    hw_process *process = hw_process_open(tree->root, pid, tree->attached_ticks);
    if (!process)
        return NULL;
    /* A shell that ran `exec hwcfg` leaves its earlier children to the supervisor. */
    if (process->stat.start_ticks < tree->first_start_ticks) {
        hw_process_free(process);
        return NULL;
    }
    process->sample.id = tree->next_id++;
    process->seen_ns = tree->now_ns;
    process->parent = parent;
    if (parent && parent != tree->supervisor) {
        process->parent_id = parent->sample.id;
        if (process->stat.forked)
            process->inherited_bytes = process->anonymous_bytes < parent->anonymous_bytes
                                           ? process->anonymous_bytes
                                           : parent->anonymous_bytes;
    }
    process->next_in_slot = *slot_of(tree, pid);
    tree->at[tree->count++] = *slot_of(tree, pid) = process;
    identify(tree, process);
    tree->may_miss_exits |=
        hw_os_wait_for_process(&tree->waiter, pid, process, &process->pidfd) == HW_FAILED;
    return process;
}

bool hw_tree_start(hw_tree *tree, int64_t pid, int64_t supervisor_pid) {
    if (supervisor_pid > 0)
        tree->supervisor = hw_process_open(tree->root, supervisor_pid, INT64_MAX);
    else
        tree->attached_ticks = hw_os_ticks_since_boot();
    const hw_process *first = add(tree, tree->supervisor, pid);
    if (first)
        tree->first_start_ticks = first->stat.start_ticks;
    tree->next_id = 1;
    return first != NULL;
}

void hw_tree_free(hw_tree *tree) {
    for (int i = 0; i < tree->count; i++)
        hw_process_free(tree->at[i]);
    if (tree->supervisor)
        hw_process_free(tree->supervisor);
    hw_os_close_kept(&tree->waiter);
    hw_os_close_kept(&tree->loadavg);
}

void hw_tree_add_children(void *context, hw_process *parent, hw_text pids) {
    hw_tree *tree = context;
    /* Adding a process reads other files into the buffer that holds `pids`. */
    char *copy = NULL;
    for (hw_text word; hw_text_word(&pids, &word);) {
        int64_t pid = hw_text_number(word);
        if (pid <= 0 || is_known(tree, pid) || pid == hw_process_id())
            continue;
        if (!copy) {
            copy = malloc(pids.size + 1);
            if (!copy)
                return;
            hw_text_copy(pids, copy, pids.size + 1);
            pids.data = copy;
        }
        add(tree, parent, pid);
    }
    free(copy);
}

/* The last word of /proc/loadavg is the PID that the kernel gave out last. A process is listed as a
 * child a moment after that, so the search goes on for one more sample. LXCFS and gVisor make the
 * file up, which is why a search is also due now and then. */
static void note_new_pids(hw_tree *tree) {
    hw_text last = HW_NO_TEXT;
    if (hw_os_read_kept(tree->root, &tree->loadavg, "proc/loadavg") == HW_OK)
        for (hw_text rest = {tree->root->buffer, tree->root->size}, word;
             hw_text_word(&rest, &word);)
            last = word;
    int64_t pid = hw_text_number(last);
    if (pid <= 0 || pid != tree->last_pid)
        tree->new_pid_at = tree->updates;
    tree->last_pid = pid;
}

static void find_children(hw_tree *tree, hw_process *process) {
    process->children_read_at = tree->updates;
    hw_tree_add_children(tree, process, hw_process_read(process, tree->root, HW_CHILDREN_FILE));
}

void hw_tree_discover(hw_tree *tree) {
    if (tree->supervisor)
        find_children(tree, tree->supervisor);
    for (int i = 0; i < tree->count; i++)
        if (!tree->at[i]->has_ended && !tree->at[i]->is_worker)
            find_children(tree, tree->at[i]);
}

void hw_tree_update(hw_tree *tree, int64_t elapsed_ns) {
    tree->updates++;
    note_new_pids(tree);
    if (tree->supervisor) {
        /* Its children's CPU time includes that of the job's last moments. */
        bool is_due = tree->saw_death || tree->updates % SAMPLES_PER_DETAILS == 0;
        if (is_due || tree->updates - tree->new_pid_at <= 1)
            find_children(tree, tree->supervisor);
        hw_process_update(tree->supervisor, tree->root, elapsed_ns, false);
    }
    for (int i = 0; i < tree->count; i++) {
        hw_process *process = tree->at[i];
        int64_t age_ns = tree->now_ns - process->seen_ns;
        bool is_due = tree->saw_death || age_ns < YOUNG_NS ||
                      (tree->updates + process->sample.id) % SAMPLES_PER_DETAILS == 0;
        bool exists = hw_process_update(process, tree->root,
                                        age_ns < elapsed_ns ? age_ns : elapsed_ns, is_due);
        if (!exists || is_zombie(&process->stat)) {
            hw_tree_end(tree, process);
            continue;
        }
        bool is_unsure =
            process->empty_environments > 0 && process->empty_environments < ENVIRONMENT_TRIES;
        if ((process->needs_report || is_unsure) && age_ns > 0 && !process->stat.exiting)
            identify(tree, process);
        bool may_have_forked = process->children_read_at <= tree->new_pid_at ||
                               tree->updates - process->children_read_at >= SAMPLES_PER_SEARCH;
        if (process->is_active && may_have_forked)
            find_children(tree, process);
    }
}

void hw_tree_end(hw_tree *tree, hw_process *process) {
    if (process->has_ended)
        return;
    hw_process_stat stat;
    bool exists = hw_process_read_stat(process, tree->root, &stat);
    process->exit_status = exists && stat.state == 'Z' && process->may_inspect
                               ? stat.exit_status
                               : hw_os_reaped_status(&process->pidfd);
    if (exists && strcmp(stat.name, process->stat.name) != 0) {
        memcpy(process->stat.name, stat.name, sizeof stat.name);
        process->needs_report = true;
    }
    bool has_signal = process->exit_status > 0 && (process->exit_status & 0x7F);
    tree->saw_death |= has_signal || process->is_worker || process->sample.id == 0 ||
                       (process->rank >= 0 && process->exit_status > 0);
    process->has_ended = true;
    process->exit_ns = tree->now_ns;
    hw_os_close_kept(&process->pidfd);
    /* Whoever reaps it takes over its counters, of which this much is counted already. */
    hw_process *heir =
        process->parent && !process->parent->has_ended ? process->parent : tree->supervisor;
    if (heir) {
        heir->counted_ticks +=
            process->stat.ticks + process->stat.child_ticks + process->counted_ticks;
        heir->counted_read_bytes += process->read_bytes + process->counted_read_bytes;
        heir->counted_written_bytes += process->written_bytes + process->counted_written_bytes;
    }
}

static void remove_from_slot(hw_tree *tree, const hw_process *process) {
    hw_process **link = slot_of(tree, process->pid);
    while (*link != process)
        link = &(*link)->next_in_slot;
    *link = process->next_in_slot;
}

void hw_tree_forget_ended(hw_tree *tree) {
    for (int i = 0; i < tree->count; i++)
        if (tree->at[i]->parent && tree->at[i]->parent->has_ended)
            tree->at[i]->parent = tree->supervisor;
    int kept = 0;
    for (int i = 0; i < tree->count; i++) {
        hw_process *process = tree->at[i];
        hw_process_stat stat;
        /* A zombie is still listed among its parent's children, and would be found again. */
        if (process->is_exit_reported && !hw_process_read_stat(process, tree->root, &stat)) {
            remove_from_slot(tree, process);
            hw_process_free(process);
        } else {
            tree->at[kept++] = process;
        }
    }
    tree->count = kept;
}

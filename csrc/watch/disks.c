#include "watch/disks.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "decode/mounts.h"
#include "watch/ration.h"

#define MIB (INT64_C(1) << 20)
#define SHARED_MEMORY "/dev/shm"
/* Some slots are left for the disks that only an open file reveals. */
#define MAX_LISTED_DISKS 32
#define IDLE_INTERVAL_NS (10 * HW_SECOND)

typedef char job_path[HW_MAX_PATH + 64];

static void set_job_path(job_path out, const hw_disks *disks, const char *path) {
    snprintf(out, sizeof(job_path), "%s%s", disks->view.prefix, path);
}

static int64_t device_of(const hw_disks *disks, const char *path) {
    job_path full;
    hw_file_facts facts;
    set_job_path(full, disks, path);
    return hw_os_file_facts(full, &facts) ? facts.device : HW_UNKNOWN;
}

static hw_disk *append(hw_disks *disks, const char *mount_point, int64_t device) {
    size_t size = strlen(mount_point) + 1;
    char *copy = malloc(size);
    if (!copy)
        return NULL;
    memcpy(copy, mount_point, size);
    disks->at[disks->count] = (hw_disk){.mount_point = copy, .device = device};
    return &disks->at[disks->count++];
}

/* Returns the disk that holds the folder, and adds it if it is new. It shortens `folder`. */
static hw_disk *find_or_add(hw_disks *disks, char *folder) {
    int64_t device = device_of(disks, folder);
    for (int i = 0; i < disks->count && device >= 0; i++)
        if (disks->at[i].device == device)
            return &disks->at[i];
    if (device < 0 || disks->count == HW_MAX_DISKS)
        return NULL;
    for (char *slash; (slash = strrchr(folder, '/')) != NULL;) {
        *slash = '\0';
        if (device_of(disks, folder[0] ? folder : "/") != device) {
            *slash = '/';
            break;
        }
    }
    return append(disks, folder[0] ? folder : "/", device);
}

static void watch(hw_disk *disk, bool is_written) {
    if (!disk)
        return;
    disk->needs_report |= !disk->is_watched || (is_written && !disk->is_written);
    disk->is_watched = true;
    disk->is_written |= is_written;
}

/* Network disks are left out, because merely asking about a stale one can hang. */
static bool is_local_and_writable(const hw_mount *mount) {
    static const char *const types[] = {"ext4", "ext3", "xfs",   "btrfs",
                                        "zfs",  "f2fs", "tmpfs", "overlay"};
    static const char *const system_folders[] = {"/sys/", "/proc/", "/dev/", "/run/", "/var/lib/"};
    for (size_t i = 0; i < HW_COUNT(system_folders); i++) {
        hw_text point = mount->point;
        if (hw_text_skip(&point, system_folders[i]))
            return false;
    }
    for (size_t i = 0; i < HW_COUNT(types); i++)
        if (hw_text_equals(mount->type, types[i]))
            return !hw_text_has_item(mount->options, ',', "ro");
    return false;
}

void hw_disks_add_mounts(hw_disks *disks, hw_root *root, int64_t pid) {
    char path[HW_MAX_PATH];
    hw_os_open_view(&disks->view, pid);
    if (disks->count == 0)
        watch(append(disks, SHARED_MEMORY, HW_UNKNOWN), false);
    if (disks->count == 0)
        return;
    /* Where /dev/shm is only a folder on the root disk, that disk needs an entry of its own. */
    int64_t device = device_of(disks, SHARED_MEMORY);
    disks->at[0].device = device == device_of(disks, "/") ? HW_UNKNOWN : device;
    if (hw_text_copy(hw_root_read_link(root, "proc/%d/cwd", (int)pid), path, sizeof path) &&
        path[0] == '/')
        watch(find_or_add(disks, path), false);
    hw_text table = hw_root_read(root, "proc/%d/mountinfo", (int)pid);
    for (hw_mount mount; disks->count < MAX_LISTED_DISKS && hw_mounts_next(&table, &mount);)
        if (is_local_and_writable(&mount) && hw_mounts_path(mount.point, path, sizeof path - 1)) {
            if (!path[0])
                memcpy(path, "/", 2);
            find_or_add(disks, path);
        }
}

typedef struct {
    hw_disks *disks;
    hw_root *root;
    int64_t pid;
    hw_shortage_visitor *found;
    void *context;
} listing;

static void add_open_file(void *context, hw_text name) {
    const listing *list = context;
    int descriptor = (int)hw_text_number(name);
    char path[HW_MAX_PATH];
    hw_text target = hw_root_read_link(list->root, "proc/%d/fd/%d", (int)list->pid, descriptor);
    if (!hw_text_copy(target, path, sizeof path) || path[0] != '/' ||
        hw_text_skip(&target, "/memfd:") || hw_text_skip(&target, "/dev/") ||
        !hw_os_is_open_for_writing(list->pid, descriptor))
        return;
    char *slash = strrchr(path, '/');
    slash[slash == path] = '\0';
    watch(find_or_add(list->disks, path), true);
}

void hw_disks_add_open_files(hw_disks *disks, hw_root *root, int64_t pid) {
    listing list = {.disks = disks, .root = root, .pid = pid};
    hw_root_list(root, add_open_file, &list, "proc/%d/fd", (int)pid);
}

static void read_disk(const hw_disks *disks, hw_disk *disk, int64_t written_bytes) {
    job_path path;
    set_job_path(path, disks, disk->mount_point);
    hw_space space;
    int64_t start_ns = hw_clock_ns();
    bool was_readable = disk->is_readable;
    disk->is_readable = hw_os_space(path, &space);
    disk->read_ns = hw_clock_ns();
    /* A network disk asks its server, so the slower the answer, the more rarely it is asked. */
    int64_t pause_ns = 2000 * (disk->read_ns - start_ns);
    disk->next_read_ns = start_ns + (pause_ns < IDLE_INTERVAL_NS ? pause_ns : IDLE_INTERVAL_NS);
    if (!disk->is_readable)
        return;
    /* A checkpoint can be opened and closed between two samples. Its disk is the one that lost
     * about as much space as the job wrote. */
    int64_t lost = was_readable ? disk->space.free_bytes - space.free_bytes : 0;
    int64_t written = written_bytes - disk->written_bytes;
    bool has_changed = was_readable && (lost != 0 || space.free_inodes != disk->space.free_inodes);
    /* A writer may delete the file that did not fit, so that the disk never looks full. */
    bool may_have_overflowed =
        has_changed && written >= MIB && written >= disk->space.free_bytes / 10 * 9;
    if ((lost >= MIB && lost >= written / 4 && lost / 2 <= written) ||
        (may_have_overflowed && written / 2 <= disk->space.free_bytes))
        watch(disk, true);
    else if (lost >= MIB && space.free_bytes < MIB)
        watch(disk, false);
    disk->space = space;
    disk->written_bytes = written_bytes;
}

void hw_disks_read(hw_disks *disks, int64_t written_bytes, bool death) {
    int64_t now_ns = hw_clock_ns();
    for (int i = 0; i < disks->count; i++) {
        hw_disk *disk = &disks->at[i];
        /* Shared memory fills through mappings, which count as no writes. */
        bool may_fill =
            i == 0 || written_bytes - disk->written_bytes >= (disk->is_written ? 1 : MIB);
        bool is_stale = now_ns - disk->read_ns >= IDLE_INTERVAL_NS * (disk->is_watched ? 1 : 6);
        if (death || !disk->read_ns || is_stale ||
            (may_fill && (i == 0 || now_ns >= disk->next_read_ns)))
            read_disk(disks, disk, written_bytes);
    }
}

void hw_disks_free(hw_disks *disks) {
    for (int i = 0; i < disks->count; i++)
        free(disks->at[i].mount_point);
    hw_os_close_view(&disks->view);
}

/* torch sets the size of /dev/shm/torch_PID_..., allocates its pages, and then removes its name. If
 * the pages do not fit, it raises an error and the file stays. */
static void check_shared_file(void *context, hw_text name) {
    const listing *list = context;
    hw_text rest = name;
    uint64_t pid;
    if (!hw_text_skip(&rest, "torch_") || !hw_text_digits(&rest, 10, &pid) || pid > INT32_MAX)
        return;
    char file[512];
    job_path path;
    hw_file_facts facts;
    snprintf(file, sizeof file, SHARED_MEMORY "/%.*s", (int)name.size, name.data);
    set_job_path(path, list->disks, file);
    if (hw_os_file_facts(path, &facts) && facts.allocated == 0 && facts.size > 0)
        list->found(list->context, (int64_t)pid, facts.size, facts.modified);
}

void hw_disks_find_shortages(hw_disks *disks, hw_root *root, hw_shortage_visitor *found,
                             void *context) {
    listing list = {.disks = disks, .root = root, .found = found, .context = context};
    job_path path;
    set_job_path(path, disks, SHARED_MEMORY);
    hw_root_list(root, check_shared_file, &list, "%s", path + 1);
}

#define _GNU_SOURCE
#include "os/inspect.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "os/linux/pidfd.h"

/* Older headers lack these. The number of pidfd_open is the same on every architecture. */
#define PIDFD_OPEN 434
#define PIDFD_HAS_EXIT_STATUS 8
typedef struct {
    uint64_t mask, cgroup;
    uint32_t ids[11];
    int32_t exit_status;
} pidfd_facts;
#define PIDFD_GET_FACTS _IOWR(0xFF, 11, pidfd_facts)

/* The descriptors that are left for reading files, the record and Python's imports. */
#define SPARE_DESCRIPTORS 16
#define FEW_DESCRIPTORS 1024
/* A list such as `children` arrives a page at a time, so only a shorter read is surely the last. */
#define LAST_READ_BYTES 2048
#define READ_BYTES ((size_t)8192)

static int64_t files_below, pidfds_below;

void hw_os_allow_many_files(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return;
    struct rlimit raised = {limit.rlim_max, limit.rlim_max};
    if (setrlimit(RLIMIT_NOFILE, &raised) == 0)
        limit = raised;
    int64_t most = limit.rlim_cur > INT32_MAX ? INT32_MAX : (int64_t)limit.rlim_cur;
    pidfds_below = most - SPARE_DESCRIPTORS;
    files_below = most >= FEW_DESCRIPTORS ? most / 2 : 0;
}

static hw_status read_all(hw_root *root, int descriptor) {
    for (root->size = 0;;) {
        hw_status status = hw_root_reserve(root, READ_BYTES);
        if (status != HW_OK)
            return status;
        ssize_t count = pread(descriptor, root->buffer + root->size, READ_BYTES, (off_t)root->size);
        if (count < 0)
            return errno == ESRCH || errno == ENODEV ? HW_ABSENT : HW_FAILED;
        root->size += (size_t)count;
        if (count < LAST_READ_BYTES)
            return HW_OK;
    }
}

hw_status hw_os_read_kept(hw_root *root, hw_kept *file, const char *path) {
    if (!file->is_open) {
        char absolute[HW_MAX_PATH + 1];
        snprintf(absolute, sizeof absolute, "/%s", path);
        file->descriptor = open(absolute, O_RDONLY | O_CLOEXEC);
        if (file->descriptor < 0)
            return errno == ENOENT || errno == ESRCH ? HW_ABSENT : HW_FAILED;
        file->is_open = true;
    }
    hw_status status = read_all(root, file->descriptor);
    if (file->descriptor >= files_below)
        hw_os_close_kept(file);
    return status;
}

void hw_os_close_kept(hw_kept *file) {
    if (file->is_open)
        close(file->descriptor);
    file->is_open = false;
}

bool hw_os_open_waiter(hw_kept *waiter) {
    waiter->descriptor = epoll_create1(EPOLL_CLOEXEC);
    return waiter->is_open = waiter->descriptor >= 0;
}

int hw_open_pidfd(int pid) {
    return (int)syscall(PIDFD_OPEN, pid, 0);
}

hw_status hw_os_wait_for_process(const hw_kept *waiter, int64_t pid, void *token, hw_kept *pidfd) {
    pidfd->descriptor = hw_open_pidfd((int)pid);
    if (pidfd->descriptor < 0)
        return errno == ESRCH || errno == EINVAL || errno == ENOENT ? HW_ABSENT : HW_FAILED;
    pidfd->is_open = true;
    struct epoll_event event = {.events = EPOLLIN | EPOLLONESHOT, .data.ptr = token};
    if (pidfd->descriptor >= pidfds_below ||
        epoll_ctl(waiter->descriptor, EPOLL_CTL_ADD, pidfd->descriptor, &event) != 0)
        hw_os_close_kept(pidfd);
    return pidfd->is_open ? HW_OK : HW_FAILED;
}

void hw_os_wait_for_input(const hw_kept *waiter, int descriptor, bool wanted) {
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = NULL};
    epoll_ctl(waiter->descriptor, wanted ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, descriptor, &event);
}

hw_status hw_os_wait(const hw_kept *waiter, int64_t timeout_ns, void **token) {
    struct epoll_event event;
    int count = epoll_wait(waiter->descriptor, &event, 1, (int)((timeout_ns + 999999) / 1000000));
    if (count <= 0)
        return count == 0 ? HW_TIMED_OUT : HW_INTERRUPTED;
    *token = event.data.ptr;
    return HW_OK;
}

int64_t hw_os_reaped_status(const hw_kept *pidfd) {
    pidfd_facts facts = {.mask = PIDFD_HAS_EXIT_STATUS};
    bool known = pidfd->is_open && ioctl(pidfd->descriptor, PIDFD_GET_FACTS, &facts) == 0 &&
                 (facts.mask & PIDFD_HAS_EXIT_STATUS);
    return known ? facts.exit_status : HW_UNKNOWN;
}

int64_t hw_os_tick_ns(void) {
    return 1000000000 / sysconf(_SC_CLK_TCK);
}

int64_t hw_os_ticks_since_boot(void) {
    struct timespec now = {0};
    clock_gettime(CLOCK_BOOTTIME, &now);
    return ((int64_t)now.tv_sec * 1000000000 + now.tv_nsec) / hw_os_tick_ns();
}

void hw_os_add_affinity(int64_t thread, hw_idset *cpus) {
    /* The kernel writes only as many words as it has CPUs for, and returns their size. */
    uint64_t words[HW_COUNT(cpus->words)];
    long size = syscall(SYS_sched_getaffinity, (pid_t)thread, sizeof words, words);
    for (long i = 0; i < size / (long)sizeof *words; i++)
        cpus->words[i] |= words[i]; /* NOLINT(clang-analyzer-core.uninitialized.Assign) */
}

int64_t hw_os_open_file_count(int64_t pid) {
    char path[64];
    struct stat facts;
    snprintf(path, sizeof path, "/proc/%d/fd", (int)pid);
    return stat(path, &facts) == 0 && facts.st_size > 0 ? facts.st_size : HW_UNKNOWN;
}

int64_t hw_os_open_file_limit(int64_t pid) {
    struct rlimit limit;
    bool known = prlimit((pid_t)pid, RLIMIT_NOFILE, NULL, &limit) == 0;
    return known && limit.rlim_cur <= INT32_MAX ? (int64_t)limit.rlim_cur : HW_UNKNOWN;
}

/* The permissions of the link itself show how the file was opened. */
bool hw_os_is_open_for_writing(int64_t pid, int64_t descriptor) {
    char path[64];
    struct stat facts;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)pid, (int)descriptor);
    return lstat(path, &facts) == 0 && (facts.st_mode & S_IWUSR);
}

static hw_kept open_in_process(int64_t pid, const char *name, int flags) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", (int)pid, name);
    int descriptor = open(path, flags | O_CLOEXEC);
    return (hw_kept){descriptor, descriptor >= 0};
}

void hw_os_open_view(hw_view *view, int64_t pid) {
    hw_view opened = {.mounts = open_in_process(pid, "ns/mnt", O_RDONLY),
                      .folder = open_in_process(pid, "root", O_PATH)};
    hw_os_close_view(opened.folder.is_open ? view : &opened);
    if (!opened.folder.is_open)
        return;
    *view = opened;
    snprintf(view->prefix, sizeof view->prefix, "/proc/self/fd/%d", view->folder.descriptor);
}

void hw_os_close_view(hw_view *view) {
    hw_os_close_kept(&view->folder);
    hw_os_close_kept(&view->mounts);
    view->prefix[0] = '\0';
}

bool hw_os_file_facts(const char *path, hw_file_facts *facts) {
    struct stat found;
    if (stat(path, &found) != 0)
        return false;
    *facts = (hw_file_facts){(int64_t)found.st_dev, found.st_size, found.st_blocks * 512,
                             found.st_mtime};
    return true;
}

bool hw_os_space(const char *path, hw_space *space) {
    struct statvfs found;
    /* Object stores mounted through FUSE claim sizes too large to be real. */
    if (statvfs(path, &found) != 0 || (found.f_flag & ST_RDONLY) || found.f_blocks == 0 ||
        found.f_frsize == 0 || found.f_blocks > INT64_MAX / found.f_frsize ||
        found.f_bavail > found.f_blocks)
        return false;
    space->total_bytes = (int64_t)(found.f_blocks * found.f_frsize);
    space->free_bytes = (int64_t)(found.f_bavail * found.f_frsize);
    bool counts_inodes = found.f_files > 0 && found.f_favail <= INT64_MAX;
    space->free_inodes = counts_inodes ? (int64_t)found.f_favail : HW_UNKNOWN;
    return true;
}

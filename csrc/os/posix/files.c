#define _GNU_SOURCE
#include "os/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

/* O_NONBLOCK, so that a FIFO in a folder cannot hang the reader. */
#define READ_FLAGS (O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)
#define SHORT_FILE_BYTES 2048

typedef struct {
    int descriptor;
    bool kernel_confines;
    char path[PATH_MAX];
} root_folder;

static hw_status status_of(int error) {
    if (error == ENOENT || error == ENOTDIR)
        return HW_ABSENT;
    return error == EACCES || error == EPERM || error == EROFS ? HW_DENIED : HW_FAILED;
}

/* openat2 with RESOLVE_BENEATH, from Linux 5.6. Older headers lack both names. */
static int open_beneath(int folder, const char *path) {
#if defined(__linux__) && !defined(__mips__) && !defined(__alpha__)
    const uint64_t flags_mode_resolve[3] = {READ_FLAGS, 0, 0x08};
    return (int)syscall(437, folder, path, flags_mode_resolve, sizeof flags_mode_resolve);
#else
    (void)folder;
    (void)path;
    errno = ENOSYS;
    return -1;
#endif
}

static int open_resolved(const root_folder *folder, const char *path) {
    char joined[PATH_MAX + HW_MAX_PATH], resolved[PATH_MAX];
    snprintf(joined, sizeof joined, "%s/%s", folder->path, path);
    if (!realpath(joined, resolved))
        return -1;
    hw_text rest = hw_text_of(resolved);
    if (hw_text_skip(&rest, folder->path) && (rest.size == 0 || rest.data[0] == '/'))
        return open(resolved, READ_FLAGS);
    errno = ENOENT;
    return -1;
}

static int open_path(const hw_root *root, const char *path) {
    const root_folder *folder = root->backend;
    if (!folder) {
        char absolute[HW_MAX_PATH + 1];
        snprintf(absolute, sizeof absolute, "/%s", path);
        return open(absolute, READ_FLAGS);
    }
    if (folder->kernel_confines) {
        int descriptor = open_beneath(folder->descriptor, path);
        /* The kernel refuses every absolute link, even one that stays inside. */
        if (descriptor >= 0 || (errno != EXDEV && errno != EAGAIN))
            return descriptor;
    }
    return open_resolved(folder, path);
}

static hw_status read_open_file(hw_root *root, int descriptor, size_t enough) {
    size_t stated_size = 0;
    if (!root->live) {
        struct stat facts;
        if (fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode))
            return HW_INVALID;
        if (facts.st_size > (off_t)HW_MAX_FILE_BYTES)
            return HW_TOO_LARGE;
        stated_size = (size_t)facts.st_size;
    }
    while (root->size < enough) {
        hw_status status = hw_root_reserve(root, 1);
        if (status != HW_OK)
            return status;
        size_t room = root->capacity - root->size, wanted = enough - root->size;
        ssize_t count = read(descriptor, root->buffer + root->size, room < wanted ? room : wanted);
        if (count < 0 && errno == EINTR)
            continue;
        if (count < 0)
            return status_of(errno);
        root->size += (size_t)count;
        if (count == 0 || root->size == stated_size)
            break;
    }
    return HW_OK;
}

/* One read returns all of a short sysfs file. Detection reads thousands, so this saves time. */
static bool read_at_once(hw_root *root, int descriptor) {
    if (hw_root_reserve(root, SHORT_FILE_BYTES) != HW_OK)
        return false;
    ssize_t count = pread(descriptor, root->buffer, SHORT_FILE_BYTES, 0);
    root->size = count >= 0 && count < SHORT_FILE_BYTES ? (size_t)count : 0;
    return root->size > 0;
}

static hw_status read_file(hw_root *root, const char *path, size_t enough) {
    int descriptor = open_path(root, path);
    if (descriptor < 0)
        return status_of(errno);
    bool whole = strncmp(path, "sys/", strlen("sys/")) == 0 && read_at_once(root, descriptor);
    hw_status status = whole ? HW_OK : read_open_file(root, descriptor, enough);
    close(descriptor);
    return status;
}

static hw_status list_folder(hw_root *root, const char *path, hw_entry_visitor *visit,
                             void *context) {
    int descriptor = open_path(root, path);
    if (descriptor < 0)
        return status_of(errno);
    DIR *folder = fdopendir(descriptor);
    if (!folder) {
        close(descriptor);
        return HW_ABSENT;
    }
    for (const struct dirent *entry; (entry = readdir(folder)) != NULL;)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            visit(context, hw_text_of(entry->d_name));
    closedir(folder);
    return HW_OK;
}

/* The link's folder is opened like any other, so it too must lie inside the root. */
static hw_status read_link(hw_root *root, const char *path) {
    const char *slash = strrchr(path, '/');
    if (!slash || hw_root_reserve(root, HW_MAX_PATH) != HW_OK)
        return slash ? HW_NO_MEMORY : HW_INVALID;
    char folder[HW_MAX_PATH];
    hw_text_copy((hw_text){path, (size_t)(slash - path)}, folder, sizeof folder);
    int descriptor = open_path(root, folder);
    if (descriptor < 0)
        return status_of(errno);
    ssize_t size = readlinkat(descriptor, slash + 1, root->buffer, HW_MAX_PATH);
    hw_status status = size < 0 ? status_of(errno) : size == HW_MAX_PATH ? HW_TOO_LARGE : HW_OK;
    close(descriptor);
    root->size = status == HW_OK ? (size_t)size : 0;
    return status;
}

static void release_folder(hw_root *root) {
    root_folder *folder = root->backend;
    close(folder->descriptor);
    free(folder);
}

hw_status hw_os_open_root(hw_root *root, const char *folder) {
    *root = (hw_root){
        .read = read_file, .list = list_folder, .read_link = read_link, .live = folder == NULL};
    if (!folder)
        return HW_OK;
    root_folder *opened = malloc(sizeof *opened);
    if (!opened)
        return HW_NO_MEMORY;
    opened->descriptor =
        realpath(folder, opened->path) ? open(opened->path, READ_FLAGS | O_DIRECTORY) : -1;
    if (opened->descriptor < 0) {
        hw_status status = status_of(errno);
        free(opened);
        return status;
    }
    if (strcmp(opened->path, "/") == 0)
        opened->path[0] = '\0';
    int trial = open_beneath(opened->descriptor, ".");
    opened->kernel_confines = trial >= 0;
    if (trial >= 0)
        close(trial);
    root->backend = opened;
    root->release = release_folder;
    return HW_OK;
}

bool hw_os_exists(const char *path) {
    struct stat status;
    return stat(path, &status) == 0;
}

hw_text hw_os_read_start(const char *path, char *buffer, size_t capacity) {
    int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0)
        return HW_NO_TEXT;
    ssize_t count = read(file, buffer, capacity);
    close(file);
    return (hw_text){buffer, count > 0 ? (size_t)count : 0};
}

hw_status hw_os_device_access(const char *path) {
    return access(path, R_OK | W_OK) == 0 ? HW_OK : status_of(errno);
}

#define _GNU_SOURCE
#include "os/posix/direct_file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/sizes.h"
#include "os/process.h"

#define SAMPLED_PAGES 64
#define LARGEST_READ (1024 * HW_MIB) /* macOS refuses 2 GiB */

static int open_for_reading(const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    if (descriptor >= 0)
        fcntl(descriptor, F_SETFL, 0); /* O_NONBLOCK was only to open a pipe without waiting */
    return descriptor;
}

/* The path may have come to name another file since the first open. */
static int open_direct(const char *path, int buffered, const struct stat *first) {
    int direct = open_for_reading(path);
    if (direct < 0)
        return -1;
    struct stat second;
    if (fstat(direct, &second) == 0 && second.st_dev == first->st_dev &&
        second.st_ino == first->st_ino && hw_posix_bypass_cache(direct, buffered))
        return direct;
    close(direct);
    return -1;
}

/* Returns how many pages from `first` on are cached, or -1. The mapping is never touched, so a file
 * that shrinks cannot raise SIGBUS. */
static int count_cached_pages(int descriptor, size_t first, size_t pages) {
    size_t page = hw_page_size();
    void *map = mmap(NULL, pages * page, PROT_READ, MAP_SHARED, descriptor, (off_t)(first * page));
    if (map == MAP_FAILED)
        return -1;
    unsigned char states[SAMPLED_PAGES];
    int cached = mincore(map, pages * page, (void *)states) == 0 ? 0 : -1;
    for (size_t i = 0; cached >= 0 && i < pages; i++)
        cached += states[i] & 1;
    munmap(map, pages * page);
    return cached;
}

int hw_os_file_open(hw_os_file *file, const char *path, bool direct) {
    int buffered = open_for_reading(path);
    if (buffered < 0)
        return errno;
    *file = (hw_os_file){.buffered = buffered, .direct = HW_NO_HANDLE};
    struct stat status;
    if (direct && fstat(buffered, &status) == 0 && S_ISREG(status.st_mode)) {
        /* To a user who may not write the file, Linux reports every page as cached, even one well
         * past the end. */
        size_t past_the_end = ((size_t)status.st_size + 1024 * HW_MIB) / hw_page_size();
        file->mincore_works = count_cached_pages(buffered, past_the_end, 1) == 0;
        if (file->mincore_works || hw_posix_probe_cache(buffered, status.st_size, 1) >= 0)
            file->direct = open_direct(path, buffered, &status);
    }
    return 0;
}

void hw_os_file_close(const hw_os_file *file) {
    close((int)file->buffered);
    if (file->direct != HW_NO_HANDLE)
        close((int)file->direct);
}

int hw_os_file_stat(const hw_os_file *file, hw_os_file_status *status) {
    struct stat now;
    if (fstat((int)file->buffered, &now) != 0)
        return errno;
#ifdef __APPLE__
    struct timespec modified = now.st_mtimespec;
#else
    struct timespec modified = now.st_mtim;
#endif
    uint64_t ns = (uint64_t)modified.tv_sec * 1000000000 + (uint64_t)modified.tv_nsec;
    *status = (hw_os_file_status){S_ISREG(now.st_mode), now.st_size, (int64_t)ns,
                                  (uint64_t)now.st_dev, now.st_ino};
    return 0;
}

int hw_os_file_read(intptr_t handle, int64_t offset, size_t size, char *to, size_t *count) {
    ssize_t result = 0;
    do
        result = pread((int)handle, to, hw_smaller(size, LARGEST_READ), offset);
    while (result < 0 && errno == EINTR);
    *count = result < 0 ? 0 : (size_t)result;
    return result < 0 ? errno : 0;
}

bool hw_os_file_is_cached(const hw_os_file *file, int64_t offset, size_t size) {
    if (!file->mincore_works)
        return hw_posix_probe_cache((int)file->buffered, offset, size) != 0;
    size_t page = hw_page_size(), all = hw_larger(size / page, 1);
    size_t sampled = hw_smaller(all, SAMPLED_PAGES);
    size_t first = (size_t)offset / page + (all - sampled) / 2;
    int cached = count_cached_pages((int)file->buffered, first, sampled);
    return cached < 0 || 2 * cached > (int)sampled;
}

#include "io/file.h"

#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

static bool fail_with_errno(hw_error *error, const char *path, int code) {
    *error = (hw_error){.kind = HW_ERROR_IO, .path = path, .code = code};
    return false;
}

static bool fail_bad_file(hw_error *error, const char *path, const char *fault) {
    error->path = path;
    return hw_fail(error, HW_ERROR_BAD_FILE, "%s", fault);
}

hw_file *hw_file_open(const char *path, bool direct, hw_error *error) {
    size_t length = strlen(path);
    hw_file *file = calloc(1, sizeof *file + length + 1);
    if (!file) {
        hw_fail_host_full(error);
        return NULL;
    }
    memcpy(file->path, path, length + 1);
    file->direct = direct;
    int code = hw_os_file_open(&file->handles, path, direct);
    if (code == 0) {
        code = hw_os_file_stat(&file->handles, &file->opened);
        if (code == 0 && file->opened.regular) {
            hw_os_file_expose_writes(&file->handles);
            return file;
        }
        hw_os_file_close(&file->handles);
    }
    free(file);
    if (code)
        fail_with_errno(error, path, code);
    else
        fail_bad_file(error, path, "not a regular file");
    return NULL;
}

void hw_file_release(hw_file *file) {
    if (!file->released)
        hw_os_file_close(&file->handles);
    file->released = true;
}

void hw_file_close(hw_file *file) {
    hw_file_release(file);
    free(file);
}

static bool is_unchanged(const hw_file_use *use, hw_error *error) {
    const hw_file *file = use->file;
    hw_os_file_status now;
    int code = hw_os_file_stat(&use->handles, &now);
    if (code)
        return fail_with_errno(error, file->path, code);
    if (file->released && (now.device != file->opened.device || now.inode != file->opened.inode))
        return fail_bad_file(error, file->path, "the file was replaced after it was opened");
    return (now.size == file->opened.size && now.modified == file->opened.modified) ||
           fail_bad_file(error, file->path, "the file changed after it was opened");
}

bool hw_file_begin(hw_file *file, hw_file_use *use, hw_error *error) {
    *use = (hw_file_use){file, file->handles};
    if (!file->released)
        return true;
    int code = hw_os_file_open(&use->handles, file->path, file->direct);
    if (code)
        return fail_with_errno(error, file->path, code);
    if (is_unchanged(use, error))
        return true;
    hw_file_end(use);
    return false;
}

void hw_file_end(const hw_file_use *use) {
    if (use->file->released)
        hw_os_file_close(&use->handles);
}

bool hw_file_prefers_direct(const hw_file_use *use, int64_t offset, size_t size) {
    return use->handles.direct != HW_NO_HANDLE && !hw_atomic_load(&use->file->direct_failed) &&
           !hw_os_file_is_cached(&use->handles, offset, size);
}

bool hw_file_read(const hw_file_use *use, bool direct, int64_t offset, size_t size, char *to,
                  hw_error *error) {
    hw_file *file = use->file;
    size_t left = offset < file->opened.size ? (size_t)(file->opened.size - offset) : 0;
    size_t wanted = hw_smaller(size, left), done = 0;
    /* Some file systems allow opening a file for direct I/O, and then fail the read. The loop below
     * reads whatever is left through the page cache, and reports any real error. */
    if (direct && hw_os_file_read(use->handles.direct, offset, size, to, &done) != 0)
        hw_atomic_store(&file->direct_failed, 1);
    for (size_t count = 0; done < wanted; done += count) {
        int code = hw_os_file_read(use->handles.buffered, offset + (int64_t)done, wanted - done,
                                   to + done, &count);
        if (code)
            return fail_with_errno(error, file->path, code);
        if (count == 0)
            return fail_bad_file(error, file->path, "the file shrank after it was opened");
    }
    return true;
}

bool hw_file_check_unchanged(hw_file *file, hw_error *error) {
    hw_file_use use;
    if (!hw_file_begin(file, &use, error))
        return false;
    bool unchanged = is_unchanged(&use, error);
    hw_file_end(&use);
    return unchanged;
}

#include "os/direct_file.h"

#include <errno.h>

#include "base/root.h"
#include "base/sizes.h"
#include "os/windows/win32.h"

#define SHARE_ALL (FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE)
#define LARGEST_READ (1024 * HW_MIB)

static int to_errno(DWORD error) {
    switch (error) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_INVALID_NAME:
        return ENOENT;
    case ERROR_ACCESS_DENIED:
    case ERROR_SHARING_VIOLATION:
    case ERROR_LOCK_VIOLATION:
        return EACCES;
    default:
        return EIO;
    }
}

/* The handle is overlapped, because Windows runs one read at a time on any other kind. Windows does
 * not report which pages are in its file cache, so every read goes through that cache. */
int hw_os_file_open(hw_os_file *file, const char *path, bool direct) {
    (void)direct;
    wchar_t wide[HW_MAX_PATH];
    if (!hw_widen(path, wide, HW_COUNT(wide)))
        return ENAMETOOLONG;
    HANDLE buffered =
        CreateFileW(wide, GENERIC_READ, SHARE_ALL, NULL, OPEN_EXISTING, FILE_FLAG_OVERLAPPED, NULL);
    if (buffered == INVALID_HANDLE_VALUE)
        return to_errno(GetLastError());
    *file = (hw_os_file){.buffered = (intptr_t)buffered, .direct = HW_NO_HANDLE};
    return 0;
}

void hw_os_file_close(const hw_os_file *file) {
    CloseHandle((HANDLE)file->buffered);
}

static int64_t joined(DWORD high, DWORD low) {
    return (int64_t)((uint64_t)high << 32 | low);
}

int hw_os_file_stat(const hw_os_file *file, hw_os_file_status *status) {
    *status = (hw_os_file_status){.regular = GetFileType((HANDLE)file->buffered) == FILE_TYPE_DISK};
    if (!status->regular)
        return 0;
    BY_HANDLE_FILE_INFORMATION now;
    if (!GetFileInformationByHandle((HANDLE)file->buffered, &now))
        return to_errno(GetLastError());
    status->size = joined(now.nFileSizeHigh, now.nFileSizeLow);
    status->modified =
        joined(now.ftLastWriteTime.dwHighDateTime, now.ftLastWriteTime.dwLowDateTime);
    status->device = now.dwVolumeSerialNumber;
    status->inode = (uint64_t)joined(now.nFileIndexHigh, now.nFileIndexLow);
    return 0;
}

/* Windows does not update a file's timestamp for a write through a mapping. */
void hw_os_file_expose_writes(const hw_os_file *file) {
    (void)file;
}

int hw_os_file_read(intptr_t handle, int64_t offset, size_t size, char *to, size_t *count) {
    *count = 0;
    OVERLAPPED request = {.hEvent = CreateEventW(NULL, TRUE, FALSE, NULL)};
    if (!request.hEvent)
        return ENOMEM;
    request.Offset = (DWORD)offset;
    request.OffsetHigh = (DWORD)(offset >> 32);
    DWORD wanted = (DWORD)hw_smaller(size, LARGEST_READ), done = 0;
    bool ok = (ReadFile((HANDLE)handle, to, wanted, NULL, &request) ||
               GetLastError() == ERROR_IO_PENDING) &&
              GetOverlappedResult((HANDLE)handle, &request, &done, TRUE);
    DWORD error = GetLastError();
    CloseHandle(request.hEvent);
    *count = done;
    return ok || error == ERROR_HANDLE_EOF ? 0 : to_errno(error);
}

bool hw_os_file_is_cached(const hw_os_file *file, int64_t offset, size_t size) {
    (void)file;
    (void)offset;
    (void)size;
    return true;
}

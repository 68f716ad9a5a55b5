#include "os/files.h"

#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "os/windows/win32.h"

/* The folder's final path, which starts with \\?\, so no name below it is taken for a device. */
typedef struct {
    wchar_t path[HW_MAX_PATH];
    size_t length;
} root_folder;

static HANDLE open_any(const wchar_t *path) {
    return CreateFileW(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                       NULL, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, NULL);
}

static bool final_path(HANDLE handle, wchar_t path[HW_MAX_PATH]) {
    DWORD length = GetFinalPathNameByHandleW(handle, path, HW_MAX_PATH, 0);
    return length > 0 && length < HW_MAX_PATH;
}

/* Leaves the final path in `full`. The running machine has none of Linux's files. */
static hw_status open_below(const hw_root *root, const char *path, HANDLE *handle,
                            wchar_t full[HW_MAX_PATH]) {
    const root_folder *folder = root->backend;
    if (!folder)
        return HW_ABSENT;
    wmemcpy(full, folder->path, folder->length);
    full[folder->length] = L'/';
    if (!hw_widen(path, full + folder->length + 1, HW_MAX_PATH - folder->length - 1))
        return HW_INVALID;
    for (wchar_t *slash = wcschr(full, L'/'); slash; slash = wcschr(slash, L'/'))
        *slash = L'\\';
    *handle = open_any(full);
    if (*handle == INVALID_HANDLE_VALUE)
        return GetLastError() == ERROR_ACCESS_DENIED ? HW_DENIED : HW_ABSENT;
    if (final_path(*handle, full) && wcsncmp(full, folder->path, folder->length) == 0 &&
        full[folder->length] == L'\\')
        return HW_OK;
    CloseHandle(*handle);
    return HW_ABSENT;
}

static hw_status read_open_file(hw_root *root, HANDLE file, size_t enough) {
    LARGE_INTEGER size;
    if (!GetFileSizeEx(file, &size))
        return HW_INVALID;
    if (size.QuadPart > (LONGLONG)HW_MAX_FILE_BYTES)
        return HW_TOO_LARGE;
    size_t wanted = (size_t)size.QuadPart < enough ? (size_t)size.QuadPart : enough;
    hw_status status = hw_root_reserve(root, wanted);
    DWORD count = 0;
    if (status == HW_OK && !ReadFile(file, root->buffer, (DWORD)wanted, &count, NULL))
        status = HW_INVALID;
    root->size = count;
    return status;
}

static hw_status read_file(hw_root *root, const char *path, size_t enough) {
    wchar_t full[HW_MAX_PATH];
    HANDLE file;
    hw_status status = open_below(root, path, &file, full);
    if (status != HW_OK)
        return status;
    status = read_open_file(root, file, enough);
    CloseHandle(file);
    return status;
}

static hw_status list_folder(hw_root *root, const char *path, hw_entry_visitor *visit,
                             void *context) {
    wchar_t pattern[HW_MAX_PATH + 2];
    HANDLE folder;
    hw_status status = open_below(root, path, &folder, pattern);
    if (status != HW_OK)
        return status;
    CloseHandle(folder);
    wmemcpy(pattern + wcslen(pattern), L"\\*", 3);
    WIN32_FIND_DATAW entry;
    HANDLE search = FindFirstFileW(pattern, &entry);
    if (search == INVALID_HANDLE_VALUE)
        return HW_ABSENT;
    do {
        char name[3 * MAX_PATH];
        if (hw_narrow(entry.cFileName, name, sizeof name) && strcmp(name, ".") != 0 &&
            strcmp(name, "..") != 0)
            visit(context, hw_text_of(name));
    } while (FindNextFileW(search, &entry));
    FindClose(search);
    return HW_OK;
}

static void release_folder(hw_root *root) {
    free(root->backend);
}

/* No links are read: every link that detection follows is named after a PCI address, and Windows
 * forbids the colons in those. */
hw_status hw_os_open_root(hw_root *root, const char *folder) {
    *root = (hw_root){.read = read_file, .list = list_folder, .live = folder == NULL};
    if (!folder)
        return HW_OK;
    root_folder *opened = malloc(sizeof *opened);
    if (!opened)
        return HW_NO_MEMORY;
    HANDLE handle =
        hw_widen(folder, opened->path, HW_MAX_PATH) ? open_any(opened->path) : INVALID_HANDLE_VALUE;
    bool found = handle != INVALID_HANDLE_VALUE && final_path(handle, opened->path);
    if (handle != INVALID_HANDLE_VALUE)
        CloseHandle(handle);
    if (!found) {
        free(opened);
        return HW_ABSENT;
    }
    opened->length = wcslen(opened->path);
    opened->length -= opened->path[opened->length - 1] == L'\\'; /* the top of a drive */
    root->backend = opened;
    root->release = release_folder;
    return HW_OK;
}

bool hw_os_exists(const char *path) {
    wchar_t wide[HW_MAX_PATH];
    return hw_widen(path, wide, HW_MAX_PATH) && GetFileAttributesW(wide) != INVALID_FILE_ATTRIBUTES;
}

hw_text hw_os_read_start(const char *path, char *buffer, size_t capacity) {
    wchar_t wide[HW_MAX_PATH];
    HANDLE file = hw_widen(path, wide, HW_MAX_PATH) ? open_any(wide) : INVALID_HANDLE_VALUE;
    if (file == INVALID_HANDLE_VALUE)
        return HW_NO_TEXT;
    DWORD count = 0;
    if (!ReadFile(file, buffer, (DWORD)capacity, &count, NULL))
        count = 0;
    CloseHandle(file);
    return (hw_text){buffer, count};
}

hw_status hw_os_device_access(const char *path) {
    (void)path;
    return HW_ABSENT;
}

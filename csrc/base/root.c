#include "base/root.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Parts of a path come from file contents, so absolute paths and ".." are rejected. */
static bool format_path(hw_root *root, char *path, const char *format, va_list arguments) {
    int size = vsnprintf(path, HW_MAX_PATH, format, arguments);
    bool valid = size >= 0 && size < HW_MAX_PATH && path[0] != '/' &&
                 !hw_text_has_item(hw_text_of(path), '/', "..");
    root->status = valid ? HW_OK : HW_INVALID;
    return valid;
}

static hw_text read_file(hw_root *root, size_t enough, const char *format, va_list arguments) {
    char path[HW_MAX_PATH];
    root->size = 0;
    if (format_path(root, path, format, arguments))
        root->status = root->read(root, path, enough);
    if (root->status != HW_OK)
        return HW_NO_TEXT;
    hw_text text = {root->buffer ? root->buffer : "", root->size};
    hw_text_skip(&text, HW_BYTE_ORDER_MARK);
    return text;
}

static bool list_folder(hw_root *root, hw_entry_visitor *visit, void *context, const char *format,
                        va_list arguments) {
    char path[HW_MAX_PATH];
    if (format_path(root, path, format, arguments))
        root->status = root->list(root, path, visit, context);
    return root->status == HW_OK;
}

hw_text hw_root_read(hw_root *root, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    hw_text text = read_file(root, SIZE_MAX, format, arguments);
    va_end(arguments);
    return text;
}

hw_text hw_root_read_start(hw_root *root, size_t enough, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    hw_text text = read_file(root, enough, format, arguments);
    va_end(arguments);
    return text;
}

int64_t hw_root_number(hw_root *root, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    hw_text text = read_file(root, SIZE_MAX, format, arguments);
    va_end(arguments);
    return hw_text_number(text);
}

hw_text hw_root_read_link(hw_root *root, const char *format, ...) {
    char path[HW_MAX_PATH];
    va_list arguments;
    va_start(arguments, format);
    root->size = 0;
    if (format_path(root, path, format, arguments))
        root->status = root->read_link ? root->read_link(root, path) : HW_ABSENT;
    va_end(arguments);
    return root->status == HW_OK ? (hw_text){root->buffer, root->size} : HW_NO_TEXT;
}

bool hw_root_list(hw_root *root, hw_entry_visitor *visit, void *context, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    bool listed = list_folder(root, visit, context, format, arguments);
    va_end(arguments);
    return listed;
}

typedef struct {
    const char *prefix;
    hw_idset *ids;
} numbered_entries;

static void add_numbered(void *context, hw_text name) {
    const numbered_entries *entries = context;
    if (hw_text_skip(&name, entries->prefix))
        hw_idset_add(entries->ids, hw_text_number(name));
}

bool hw_root_numbered(hw_root *root, hw_idset *ids, const char *prefix, const char *format, ...) {
    numbered_entries entries = {prefix, ids};
    memset(ids, 0, sizeof *ids);
    va_list arguments;
    va_start(arguments, format);
    list_folder(root, add_numbered, &entries, format, arguments);
    va_end(arguments);
    return hw_idset_next(ids, 0) >= 0;
}

void hw_root_close(hw_root *root) {
    if (root->release)
        root->release(root);
    free(root->buffer);
    memset(root, 0, sizeof *root);
}

hw_status hw_root_reserve(hw_root *root, size_t extra) {
    if (extra > HW_MAX_FILE_BYTES - root->size)
        return HW_TOO_LARGE;
    size_t capacity = root->capacity ? root->capacity : 8192;
    while (capacity < root->size + extra)
        capacity *= 2;
    if (capacity > root->capacity) {
        char *buffer = realloc(root->buffer, capacity);
        if (!buffer)
            return HW_NO_MEMORY;
        root->buffer = buffer;
        root->capacity = capacity;
    }
    return HW_OK;
}

hw_status hw_root_fill(hw_root *root, hw_text contents) {
    root->size = 0;
    hw_status status = hw_root_reserve(root, contents.size);
    if (status == HW_OK && contents.size > 0) {
        memcpy(root->buffer, contents.data, contents.size);
        root->size = contents.size;
    }
    return status;
}

#include "watch/kept_root.h"

#include <stdlib.h>
#include <string.h>

#include "os/inspect.h"

/* Enough for limits at every level of a deep hierarchy of cgroups. */
#define MAX_FILES 128

typedef struct {
    char *path;
    hw_kept file;
    bool absent;
} kept_file;

typedef struct {
    kept_file at[MAX_FILES];
    int count, next;
} kept_files;

/* Each sample reads the files in the same order, so the search starts after the last match. */
static kept_file *find_or_add(kept_files *files, const char *path) {
    for (int i = 0; i < files->count; i++) {
        int index = (files->next + i) % files->count;
        if (strcmp(files->at[index].path, path) == 0) {
            files->next = index + 1;
            return &files->at[index];
        }
    }
    size_t size = strlen(path) + 1;
    char *copy = files->count < MAX_FILES ? malloc(size) : NULL;
    if (!copy)
        return NULL;
    memcpy(copy, path, size);
    files->at[files->count] = (kept_file){.path = copy};
    return &files->at[files->count++];
}

static hw_status read_file(hw_root *root, const char *path, size_t enough) {
    (void)enough;
    kept_file *kept = find_or_add(root->backend, path);
    if (!kept)
        return HW_NO_MEMORY;
    hw_status status = kept->absent ? HW_ABSENT : hw_os_read_kept(root, &kept->file, path);
    kept->absent = status == HW_ABSENT;
    return status;
}

void hw_kept_root_forget(hw_root *root) {
    kept_files *files = root->backend;
    for (int i = 0; i < files->count; i++) {
        hw_os_close_kept(&files->at[i].file);
        free(files->at[i].path);
    }
    files->count = files->next = 0;
}

static void release(hw_root *root) {
    hw_kept_root_forget(root);
    free(root->backend);
}

bool hw_open_kept_root(hw_root *root) {
    kept_files *files = calloc(1, sizeof *files);
    if (files)
        *root = (hw_root){.read = read_file, .release = release, .backend = files, .live = true};
    return files != NULL;
}

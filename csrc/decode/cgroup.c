#include "decode/cgroup.h"

#include <stdio.h>
#include <string.h>

#include "decode/mounts.h"

typedef struct {
    const char *controller;
    /* The cgroup's path without a trailing slash, so the root cgroup is "". */
    char path[HW_MAX_PATH];
    bool in_v1, in_v2;
} membership;

typedef struct {
    char folder[HW_MAX_PATH];
    /* The length of the mount point at the start of `folder`, and the length of the part of the
     * cgroup's path that lies above the mount's root. */
    size_t point_size, hidden_size;
    bool v2;
} location;

static bool set_path(membership *group, hw_text path) {
    path = hw_text_trim(path);
    if (path.size == 0 || path.data[0] != '/')
        return false;
    path.size -= path.data[path.size - 1] == '/';
    return hw_text_copy(path, group->path, sizeof group->path);
}

/* Lines are "4:cpu,cpuacct:/a/b" or "0::/a/b". A controller that is bound to cgroup v1 is not
 * available in v2. */
static bool find_membership(hw_root *root, const char *process, membership *group) {
    hw_text lines = hw_root_read(root, "proc/%s/cgroup", process), line, number, controllers;
    while (!group->in_v1 && hw_text_split(&lines, '\n', &line)) {
        if (!hw_text_split(&line, ':', &number) || !hw_text_split(&line, ':', &controllers))
            continue;
        if (hw_text_has_item(controllers, ',', group->controller)) {
            group->in_v1 = set_path(group, line);
            group->in_v2 = false;
        } else if (controllers.size == 0) {
            group->in_v2 = set_path(group, line);
        }
    }
    if (!group->in_v1 && !group->in_v2 && strcmp(group->controller, "cpuset") == 0)
        group->in_v1 = group->in_v2 =
            set_path(group, hw_root_read(root, "proc/%s/cpuset", process));
    return group->in_v1 || group->in_v2;
}

static bool mount_has_controller(const hw_mount *mount, const membership *group) {
    if (hw_text_equals(mount->type, "cgroup2"))
        return group->in_v2;
    if (hw_text_equals(mount->type, "cgroup"))
        return group->in_v1 && hw_text_has_item(mount->options, ',', group->controller);
    return group->in_v1 && hw_text_equals(mount->type, group->controller); /* "cpuset" */
}

static bool locate(const hw_mount *mount, const membership *group, location *found) {
    char mount_root[HW_MAX_PATH];
    if (!hw_mounts_path(mount->root, mount_root, sizeof mount_root) ||
        !hw_mounts_path(mount->point, found->folder, sizeof found->folder) ||
        found->folder[0] != '/')
        return false;
    /* The root of a cgroup namespace has the path "", whatever the mount's root is called. */
    hw_text below = hw_text_of(group->path);
    if (below.size > 0 &&
        (!hw_text_skip(&below, mount_root) || (below.size > 0 && below.data[0] != '/') ||
         hw_text_has_item(below, '/', "..")))
        return false;
    found->point_size = strlen(found->folder);
    found->hidden_size = strlen(mount_root);
    found->v2 = hw_text_equals(mount->type, "cgroup2");
    return hw_text_copy(below, found->folder + found->point_size,
                        sizeof found->folder - found->point_size);
}

static bool same_mount_point(const location *a, const location *b) {
    return a->point_size == b->point_size && memcmp(a->folder, b->folder, a->point_size) == 0;
}

/* Chooses the mount that exposes the most ancestor cgroups, unless a later mount at the same mount
 * point hides it. */
static bool choose_location(hw_text table, const membership *group, location *best) {
    bool any = false;
    location candidate;
    for (hw_mount mount; hw_mounts_next(&table, &mount);) {
        if (!mount_has_controller(&mount, group) || !locate(&mount, group, &candidate))
            continue;
        if (!any || candidate.hidden_size < best->hidden_size ||
            same_mount_point(&candidate, best) || (best->v2 && !candidate.v2))
            *best = candidate;
        any = true;
    }
    return any;
}

void hw_cgroup_walk(hw_root *root, const char *controller, hw_cgroup_callback *callback,
                    void *context) {
    hw_cgroup_walk_process(root, "self", controller, callback, context);
}

void hw_cgroup_walk_process(hw_root *root, const char *process, const char *controller,
                            hw_cgroup_callback *callback, void *context) {
    membership group = {.controller = controller};
    if (!find_membership(root, process, &group))
        return;
    hw_text table = hw_mounts_read(root);
    char default_mounts[160];
    if (table.size == 0) {
        snprintf(default_mounts, sizeof default_mounts,
                 "- /sys/fs/cgroup cgroup2 rw\n- /sys/fs/cgroup/%s cgroup %s", controller,
                 controller);
        table = hw_text_of(default_mounts);
    }
    location at;
    if (!choose_location(table, &group, &at))
        return;
    for (char *end = at.folder + strlen(at.folder); end && end >= at.folder + at.point_size;
         end = strrchr(at.folder, '/')) {
        *end = '\0';
        if (!callback(root, at.folder + 1, at.v2, context))
            return;
    }
}

#include "decode/virtualization.h"

#include <stdio.h>

typedef struct {
    const char *pattern, *name;
} named_pattern;

static const char *first_match(hw_text text, const named_pattern *patterns, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (hw_text_contains(text, patterns[i].pattern))
            return patterns[i].name;
    return NULL;
}

const char *hw_hypervisor_of_identity(hw_text identity) {
    /* The DMI strings that systemd's src/basic/virt.c also uses (checked 2026-12). */
    static const named_pattern patterns[] = {
        {".metal", NULL}, /* EC2's and Google's bare-metal hosts name the cloud too */
        {"-metal", NULL},
        {"KVM", "KVM"},
        {"QEMU", "QEMU"},
        {"VMware", "VMware"},
        {"VirtualBox", "VirtualBox"},
        {"Xen", "Xen"},
        {"Parallels", "Parallels"},
        {"Apple Virtualization", "Apple Virtualization"},
        {"Microsoft Corporation Virtual Machine", "Hyper-V"},
        {"Amazon EC2", "Amazon Nitro"},
        {"Google Compute Engine", "KVM"},
    };
    return first_match(identity, patterns, HW_COUNT(patterns));
}

void hw_linux_identity(hw_root *root, char *identity, size_t capacity) {
    char vendor[96], product[96];
    hw_text_copy(hw_text_trim(hw_root_read(root, "sys/class/dmi/id/sys_vendor")), vendor,
                 sizeof vendor);
    hw_text_copy(hw_text_trim(hw_root_read(root, "sys/class/dmi/id/product_name")), product,
                 sizeof product);
    snprintf(identity, capacity, "%s%s%s", vendor, vendor[0] && product[0] ? " " : "", product);
}

const char *hw_linux_hypervisor(hw_root *root) {
    if (hw_text_contains(hw_root_read(root, "proc/sys/kernel/osrelease"), "microsoft-standard"))
        return "WSL2";
    if (hw_text_contains(hw_root_read(root, "sys/hypervisor/type"), "xen"))
        return "Xen";
    return NULL;
}

const char *hw_linux_container(hw_root *root) {
    static const named_pattern folders[] = {
        {"run/secrets/kubernetes.io", "Kubernetes"},
        {"var/run/secrets/kubernetes.io", "Kubernetes"},
        {".singularity.d", "Apptainer"},
    };
    static const named_pattern files[] = {{"run/.containerenv", "Podman"},
                                          {".dockerenv", "Docker"}};
    static const named_pattern words[] = {
        {"kubepods", "Kubernetes"}, {"libpod-", "Podman"}, {"/docker/", "Docker"},
        {"/docker-", "Docker"},     {"/lxc", "LXC"},
    };
    static const named_pattern managers[] = {
        {"docker", "Docker"},
        {"podman", "Podman"},
        {"lxc", "LXC"},
        {"nspawn", "systemd-nspawn"},
    };
    hw_idset none;
    for (size_t i = 0; i < HW_COUNT(folders); i++) {
        hw_root_numbered(root, &none, "", "%s", folders[i].pattern);
        if (root->status == HW_OK)
            return folders[i].name;
    }
    const char *name = first_match(hw_root_read(root, "proc/self/cgroup"), words, HW_COUNT(words));
    for (size_t i = 0; !name && i < HW_COUNT(files); i++)
        if (hw_root_read(root, "%s", files[i].pattern).data)
            name = files[i].name;
    if (!name)
        name =
            first_match(hw_root_read(root, "run/systemd/container"), managers, HW_COUNT(managers));
    return name;
}

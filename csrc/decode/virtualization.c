#include "decode/virtualization.h"

#include <stdio.h>

typedef struct {
    const char *mark, *name;
} sign;

static const char *first_sign(hw_text text, const sign *signs, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (hw_text_contains(text, signs[i].mark))
            return signs[i].name;
    return NULL;
}

const char *hw_hypervisor_of_identity(hw_text identity) {
    /* The DMI strings that systemd's src/basic/virt.c goes by too (checked 2026-12). */
    static const sign signs[] = {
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
    return first_sign(identity, signs, HW_COUNT(signs));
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
    static const sign folders[] = {
        {"run/secrets/kubernetes.io", "Kubernetes"},
        {"var/run/secrets/kubernetes.io", "Kubernetes"},
        {".singularity.d", "Apptainer"},
    };
    static const sign files[] = {{"run/.containerenv", "Podman"}, {".dockerenv", "Docker"}};
    static const sign words[] = {
        {"kubepods", "Kubernetes"}, {"libpod-", "Podman"}, {"/docker/", "Docker"},
        {"/docker-", "Docker"},     {"/lxc", "LXC"},
    };
    static const sign managers[] = {
        {"docker", "Docker"},
        {"podman", "Podman"},
        {"lxc", "LXC"},
        {"nspawn", "systemd-nspawn"},
    };
    hw_idset none;
    for (size_t i = 0; i < HW_COUNT(folders); i++) {
        hw_root_numbered(root, &none, "", "%s", folders[i].mark);
        if (root->status == HW_OK)
            return folders[i].name;
    }
    const char *name = first_sign(hw_root_read(root, "proc/self/cgroup"), words, HW_COUNT(words));
    for (size_t i = 0; !name && i < HW_COUNT(files); i++)
        if (hw_root_read(root, "%s", files[i].mark).data)
            name = files[i].name;
    if (!name)
        name =
            first_sign(hw_root_read(root, "run/systemd/container"), managers, HW_COUNT(managers));
    return name;
}

#include <stdio.h>

#include "decode/kfd.h"
#include "detect/gpus.h"
#include "os/files.h"

void hw_amd_list(hw_root *root, hw_gpu_list *list) {
    hw_decode_kfd(root, list);
    if (!root->live || list->count == 0)
        return;
    /* A container sees the host's sysfs whether or not it was given the devices. */
    hw_status compute = hw_os_device_access("/dev/kfd");
    for (hw_gpu *gpu = list->at; gpu < list->at + list->count; gpu++) {
        if (!gpu->error)
            gpu->error = (int)compute;
        if (!gpu->error && gpu->number != HW_UNKNOWN) {
            char path[40];
            snprintf(path, sizeof path, "/dev/dri/renderD%d", (int)gpu->number);
            gpu->error = (int)hw_os_device_access(path);
        }
    }
}

hw_gpu_fault hw_amd_fault(int status) {
    if (status == HW_OK)
        return HW_FAULT_NONE;
    return status == HW_ABSENT ? HW_FAULT_NO_DEVICE : HW_FAULT_FORBIDDEN;
}

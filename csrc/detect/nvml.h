/* NVML, loaded on first use. Any of its calls can hang, so the user's process makes them through
 * detect/watchdog.h. */
#ifndef HW_DETECT_NVML_H
#define HW_DETECT_NVML_H

#include "detect/gpus.h"
#include "detect/nvidia_abi.h"

/* Writes the name of the `attempt`th place to look for the library; false past the last. */
bool hw_nvml_candidate(int attempt, char name[HW_MAX_PATH]);
/* Starts NVML in this process, from the library already in use if there is one, else from this one.
 * Returns 0, NVML's code or HW_NO_LIBRARY. It stays started, since restarting it is slow. */
int hw_nvml_start(const char *name);

/* The rest need hw_nvml_start to have succeeded in this process. */

/* Every card, each followed by its MIG slices. Returns 0 or NVML's code. */
int hw_nvml_list(hw_root *root, hw_gpu_list *list);
hw_gpu_state hw_nvml_state(unsigned index);
/* The library, for hw_library_function, or NULL if NVML is not started. */
void *hw_nvml_library(void);
/* The card that nvidia-smi numbers `index`. Returns 0 or NVML's code. */
int hw_nvml_card(unsigned index, hw_nvml_device *device);

hw_gpu_fault hw_nvml_fault(int code);

#endif

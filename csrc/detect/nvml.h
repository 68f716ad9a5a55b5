/* NVML, loaded on first use. Any of its calls can hang, so the user's process makes them through
 * detect/watchdog.h. */
#ifndef HW_DETECT_NVML_H
#define HW_DETECT_NVML_H

#include "detect/gpus.h"
#include "detect/nvidia_abi.h"

/* Writes the name or path of library candidate number `attempt`. Returns false after the last. */
bool hw_nvml_candidate(int attempt, char name[HW_MAX_PATH]);
/* Initialises NVML in this process, from the library already loaded if there is one, or else from
 * `name`. Returns 0, NVML's error code or HW_NO_LIBRARY. NVML is never shut down, because
 * initialising it again is slow. */
int hw_nvml_start(const char *name);

/* The rest need hw_nvml_start to have succeeded in this process. */

/* Lists every card, each followed by its MIG slices. Returns 0 or NVML's error code. */
int hw_nvml_list(hw_root *root, hw_gpu_list *list);
hw_gpu_state hw_nvml_state(unsigned index);
/* The library, for hw_library_function, or NULL if NVML is not started. */
void *hw_nvml_library(void);
/* Gets the handle of the card with this index in nvidia-smi. Returns 0 or NVML's error code. */
int hw_nvml_card(unsigned index, hw_nvml_device *device);

hw_gpu_fault hw_nvml_fault(int code);

#endif

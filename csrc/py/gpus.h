/* Helpers for the functions of hwcfg._core that call a GPU driver in the user's process. */
#ifndef HW_PY_GPUS_H
#define HW_PY_GPUS_H

#include <Python.h>

#include "detect/gpus.h"

/* Like hw_py_with_root, for work that can hang. On this machine (`source` is None) it runs on a
 * thread, over a copy of the `size` bytes at `data`, and is given HWCFG_GPU_TIMEOUT seconds.
 * Returns HW_OK, HW_TIMED_OUT with `data` untouched, or HW_FAILED with an exception set, as after
 * Ctrl-C. */
hw_status hw_py_ask_driver(PyObject *source, void (*work)(hw_root *root, void *data), void *data,
                           size_t size);

/* Returns the fault's name in HW_GPU_FAULTS, or None for HW_FAULT_NONE. */
PyObject *hw_py_fault_name(hw_gpu_fault fault);

#endif

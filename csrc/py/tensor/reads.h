/* Reading many ranges of files at once, while another thread watches a Progress. */
#ifndef HW_PY_TENSOR_READS_H
#define HW_PY_TENSOR_READS_H

#include "py/tensor/state.h"

extern PyType_Spec hw_py_progress_type;

/* read_to_host(ranges, threads, progress) and read_to_gpu(ranges, progress). `ranges` is a tuple of
 * (file, offset, destination), and each destination is filled: a contiguous array, or a CudaTensor
 * on the same GPU as the others. */
PyObject *hw_py_read_to_host(PyObject *module, PyObject *args);
PyObject *hw_py_read_to_gpu(PyObject *module, PyObject *args);

#endif

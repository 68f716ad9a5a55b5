/* CudaTensor.__dlpack__ */
#ifndef HW_PY_TENSOR_DLPACK_EXPORT_H
#define HW_PY_TENSOR_DLPACK_EXPORT_H

#include "py/tensor/state.h"

PyObject *hw_py_export_dlpack(PyObject *self, PyObject *args, PyObject *keywords);

#endif

/* Exports tensors as DLPack capsules. */
#ifndef HW_PY_TENSOR_DLPACK_EXPORT_H
#define HW_PY_TENSOR_DLPACK_EXPORT_H

#include "py/tensor/state.h"

/* retype_dlpack(capsule, (code, bits, lanes)) changes an unused capsule's element type in place. */
PyObject *hw_py_retype_dlpack(PyObject *module, PyObject *args);
/* CudaTensor.__dlpack__ */
PyObject *hw_py_export_dlpack(PyObject *self, PyObject *args, PyObject *keywords);

#endif

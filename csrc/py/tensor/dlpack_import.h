/* Imports another library's DLPack capsule. */
#ifndef HW_PY_TENSOR_DLPACK_IMPORT_H
#define HW_PY_TENSOR_DLPACK_IMPORT_H

#include "py/tensor/state.h"

/* import_dlpack(capsule, describe) returns a source that hw_py_parse_source accepts. */
PyObject *hw_py_import_dlpack(PyObject *module, PyObject *args);

#endif

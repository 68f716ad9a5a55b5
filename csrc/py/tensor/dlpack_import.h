/* Taking another library's DLPack capsule. */
#ifndef HW_PY_TENSOR_DLPACK_IMPORT_H
#define HW_PY_TENSOR_DLPACK_IMPORT_H

#include "py/tensor/state.h"

/* import_dlpack(capsule, describe) gives a source, as hw_py_parse_source takes it. */
PyObject *hw_py_import_dlpack(PyObject *module, PyObject *args);

#endif

/* hwcfg._tensor.File, an open checkpoint file. It closes when it is collected. */
#ifndef HW_PY_TENSOR_FILE_TYPE_H
#define HW_PY_TENSOR_FILE_TYPE_H

#include "py/tensor/state.h"

#include "io/file.h"

typedef struct {
    PyObject_HEAD hw_file *file;
} hw_py_file;

extern PyType_Spec hw_py_file_type;

static inline hw_file *hw_py_unwrap_file(PyObject *object) {
    return ((hw_py_file *)object)->file;
}

#endif

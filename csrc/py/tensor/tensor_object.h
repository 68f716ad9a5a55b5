/* The one Python object that stands for an hw_tensor. */
#ifndef HW_PY_TENSOR_TENSOR_OBJECT_H
#define HW_PY_TENSOR_TENSOR_OBJECT_H

#include "py/tensor/state.h"

#include "cuda/tensor.h"

typedef struct {
    PyObject_HEAD hw_tensor *tensor;
} hw_py_tensor;

static inline hw_tensor *hw_py_unwrap(PyObject *object) {
    return ((hw_py_tensor *)object)->tensor;
}

/* The tensor's object, made if need be. Takes over the reference, also when it fails. */
PyObject *hw_py_wrap(const hw_py_state *state, hw_tensor *tensor);
void hw_py_dealloc_tensor(PyObject *self);
/* hw_tensor_release for a caller that holds the GIL. */
void hw_py_release(hw_tensor *tensor);

#endif

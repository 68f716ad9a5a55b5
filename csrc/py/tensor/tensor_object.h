/* The Python object that wraps an hw_tensor. A tensor has at most one at a time. */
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

/* Returns the tensor's Python object, creating it if necessary. Steals the reference to `tensor`,
 * even on failure. */
PyObject *hw_py_wrap(const hw_py_state *state, hw_tensor *tensor);
void hw_py_dealloc_tensor(PyObject *self);
/* hw_tensor_release for a caller that holds the GIL. */
void hw_py_release(hw_tensor *tensor);

#endif

#include "py/tensor/tensor_object.h"

void hw_py_release(hw_tensor *tensor) {
    if (hw_tensor_drop_reference(tensor))
        HW_WITHOUT_GIL(hw_tensor_destroy(tensor));
}

PyObject *hw_py_wrap(const hw_py_state *state, hw_tensor *tensor) {
    if (tensor->wrapper) {
        hw_tensor_drop_reference(tensor); /* never the last reference: the wrapper holds one */
        return Py_NewRef((PyObject *)tensor->wrapper);
    }
    hw_py_tensor *self = PyObject_New(hw_py_tensor, state->tensor_type);
    if (!self) {
        hw_py_release(tensor);
        return NULL;
    }
    self->tensor = tensor;
    tensor->wrapper = self;
    return (PyObject *)self;
}

void hw_py_dealloc_tensor(PyObject *self) {
    hw_tensor *tensor = hw_py_unwrap(self);
    PyTypeObject *type = Py_TYPE(self);
    tensor->wrapper = NULL;
    PyObject_Free(self);
    Py_DECREF(type);
    hw_py_release(tensor);
}

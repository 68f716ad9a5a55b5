#include "py/tensor/state.h"

PyObject *hw_py_raise(const hw_py_state *state, const hw_error *error) {
    PyObject *type = error->kind == HW_ERROR_HOST_FULL  ? PyExc_MemoryError
                     : error->kind == HW_ERROR_GPU_FULL ? state->out_of_memory_error
                                                        : state->device_error;
    return PyErr_Format(type, "%s", error->message);
}

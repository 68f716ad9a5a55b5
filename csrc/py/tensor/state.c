#include "py/tensor/state.h"

#include <errno.h>

PyObject *hw_py_raise(const hw_py_state *state, const hw_error *error) {
    if (error->kind == HW_ERROR_IO) {
        errno = error->code;
        return PyErr_SetFromErrnoWithFilename(PyExc_OSError, error->path);
    }
    if (error->kind == HW_ERROR_BAD_FILE)
        return PyErr_Format(PyExc_ValueError, "%s: %s", error->path, error->message);
    PyObject *type = error->kind == HW_ERROR_HOST_FULL  ? PyExc_MemoryError
                     : error->kind == HW_ERROR_GPU_FULL ? state->out_of_memory_error
                                                        : state->device_error;
    return PyErr_Format(type, "%s", error->message);
}

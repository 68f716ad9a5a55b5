/* The _core function that reserves disk space for the record of a run. */
#include "py/core.h"

#include "os/disk_space.h"

static PyObject *reserve_space(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int descriptor;
    long long offset, size;
    if (!PyArg_ParseTuple(arguments, "iLL", &descriptor, &offset, &size))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool is_reserved = hw_os_reserve_space(descriptor, offset, size);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(is_reserved);
}

PyMethodDef hw_py_disk_space_methods[] = {
    {"reserve_space", reserve_space, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

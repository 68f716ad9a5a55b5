#include "py/tensor/reads.h"

#include <stdlib.h>

#include "io/host_read.h"
#include "py/tensor/arrays.h"
#include "py/tensor/file_type.h"
#include "py/tensor/tensor_object.h"

typedef struct {
    PyObject_HEAD hw_progress progress;
} progress_object;

static hw_progress *progress_of(PyObject *object) {
    return &((progress_object *)object)->progress;
}

static PyObject *bytes_done(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromLongLong(hw_atomic_load(&progress_of(self)->bytes_done));
}

static PyObject *cancel(PyObject *self, PyObject *Py_UNUSED(unused)) {
    hw_atomic_store(&progress_of(self)->cancelled, 1);
    return Py_NewRef(Py_None);
}

static PyObject *set_limit(PyObject *self, PyObject *bytes) {
    long long limit = PyLong_AsLongLong(bytes);
    if (PyErr_Occurred())
        return NULL;
    hw_atomic_store(&progress_of(self)->limit, limit);
    return Py_NewRef(Py_None);
}

static PyMethodDef progress_methods[] = {
    {"bytes_done", bytes_done, METH_NOARGS, NULL},
    {"cancel", cancel, METH_NOARGS, NULL},
    {"set_limit", set_limit, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot progress_slots[] = {{Py_tp_methods, progress_methods}, {0, NULL}};

PyType_Spec hw_py_progress_type = {
    .name = "hwcfg._tensor.Progress",
    .basicsize = sizeof(progress_object),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = progress_slots,
};

/* Parses (file, offset, destination). If `tensor` is NULL, the destination must be an array.
 * Otherwise it must be a CudaTensor, which is stored in `*tensor`. */
static bool parse_range(const hw_py_state *state, PyObject *item, hw_file_range *range,
                        hw_tensor **tensor) {
    PyObject *file = NULL, *destination = NULL;
    long long offset = 0;
    if (!PyArg_ParseTuple(item, "O!LO", state->file_type, &file, &offset, &destination))
        return false;
    *range = (hw_file_range){.file = hw_py_unwrap_file(file), .offset = offset};
    if (!tensor) {
        range->to = hw_py_writable_bytes(destination, &range->size);
    } else if (Py_IS_TYPE(destination, state->tensor_type)) {
        *tensor = hw_py_unwrap(destination);
        range->to = (*tensor)->data;
        range->size = (*tensor)->size;
    }
    if (range->to && range->size > 0 && offset >= 0 && offset < range->file->opened.size)
        return true;
    PyErr_SetString(PyExc_ValueError, "a range needs an offset in its file, and a destination");
    return false;
}

/* The tuple keeps every file and destination alive while the GIL is released. */
static PyObject *read_ranges(const hw_py_state *state, PyObject *items, PyObject *progress,
                             bool to_gpu, int threads) {
    size_t count = (size_t)PyTuple_Size(items);
    hw_file_range *ranges = calloc(count + 1, sizeof *ranges);
    hw_tensor **tensors = (hw_tensor **)calloc(count + 1, sizeof *tensors);
    bool ok = ranges && tensors;
    if (!ok)
        PyErr_NoMemory();
    for (size_t i = 0; ok && i < count; i++)
        ok = parse_range(state, PyTuple_GetItem(items, (Py_ssize_t)i), &ranges[i],
                         to_gpu ? &tensors[i] : NULL);
    if (ok) {
        hw_read_request request = {ranges, count, progress_of(progress)};
        hw_error error;
        HW_WITHOUT_GIL(ok = to_gpu ? hw_copy_from_files(tensors, request, &error)
                                   : hw_read_to_host(request, threads, &error));
        if (!ok)
            hw_py_raise(state, &error);
    }
    free(ranges);
    free(tensors);
    return ok ? Py_NewRef(Py_None) : NULL;
}

PyObject *hw_py_read_to_host(PyObject *module, PyObject *args) {
    const hw_py_state *state = PyModule_GetState(module);
    PyObject *items = NULL, *progress = NULL;
    int threads = 0;
    if (!PyArg_ParseTuple(args, "O!iO!", &PyTuple_Type, &items, &threads, state->progress_type,
                          &progress))
        return NULL;
    return read_ranges(state, items, progress, false, threads);
}

PyObject *hw_py_read_to_gpu(PyObject *module, PyObject *args) {
    const hw_py_state *state = PyModule_GetState(module);
    PyObject *items = NULL, *progress = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &items, state->progress_type, &progress))
        return NULL;
    return read_ranges(state, items, progress, true, 0);
}

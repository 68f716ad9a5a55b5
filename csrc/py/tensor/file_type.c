#include "py/tensor/file_type.h"

static PyObject *open_file(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    const char *path = NULL;
    int direct = 0;
    if (!PyArg_ParseTuple(args, "yp", &path, &direct))
        return NULL;
    hw_error error;
    hw_file *file = NULL;
    HW_WITHOUT_GIL(file = hw_file_open(path, direct, &error));
    if (!file)
        return hw_py_raise(PyType_GetModuleState(type), &error);
    hw_py_file *self = PyObject_New(hw_py_file, type);
    if (self)
        self->file = file;
    else
        hw_file_close(file);
    return (PyObject *)self;
}

static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    hw_file_close(hw_py_unwrap_file(self));
    PyObject_Free(self);
    Py_DECREF(type);
}

static bool read_once(hw_file *file, int64_t offset, size_t size, char *to, hw_error *error) {
    hw_file_use use;
    if (!hw_file_begin(file, &use, error))
        return false;
    bool ok = hw_file_read(&use, false, offset, size, to, error);
    hw_file_end(&use);
    return ok;
}

/* read(offset, size) returns bytes, and fewer than `size` at the end of the file. */
static PyObject *read_bytes(PyObject *self, PyObject *args) {
    hw_file *file = hw_py_unwrap_file(self);
    long long offset = 0, size = 0;
    if (!PyArg_ParseTuple(args, "LL", &offset, &size))
        return NULL;
    if (offset < 0 || offset > file->opened.size)
        return PyErr_Format(PyExc_ValueError, "the offset is outside the file");
    if (size > file->opened.size - offset)
        size = file->opened.size - offset;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (!bytes)
        return NULL;
    char *to = PyBytes_AsString(bytes);
    hw_error error;
    bool ok = false;
    HW_WITHOUT_GIL(ok = read_once(file, offset, (size_t)size, to, &error));
    if (ok)
        return bytes;
    Py_DECREF(bytes);
    return hw_py_raise(PyType_GetModuleState(Py_TYPE(self)), &error);
}

static PyObject *release(PyObject *self, PyObject *Py_UNUSED(unused)) {
    hw_file_release(hw_py_unwrap_file(self));
    return Py_NewRef(Py_None);
}

static PyObject *get_path(PyObject *self, void *Py_UNUSED(closure)) {
    return PyUnicode_DecodeFSDefault(hw_py_unwrap_file(self)->path);
}

static PyObject *get_released(PyObject *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(hw_py_unwrap_file(self)->released);
}

static PyObject *get_size(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromLongLong(hw_py_unwrap_file(self)->opened.size);
}

static PyMethodDef methods[] = {
    {"read", read_bytes, METH_VARARGS, NULL},
    {"release", release, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyGetSetDef attributes[] = {{"path", get_path, NULL, NULL, NULL},
                                   {"released", get_released, NULL, NULL, NULL},
                                   {"size", get_size, NULL, NULL, NULL},
                                   {NULL, NULL, NULL, NULL, NULL}};

static PyType_Slot slots[] = {
    {Py_tp_new, (void *)open_file},
    {Py_tp_dealloc, (void *)dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, attributes},
    {0, NULL},
};

PyType_Spec hw_py_file_type = {
    .name = "hwcfg._tensor.File",
    .basicsize = sizeof(hw_py_file),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = slots,
};

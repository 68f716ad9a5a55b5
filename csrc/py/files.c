/* The _core functions through which Python reads single files of /proc and /sys. */
#include "py/core.h"

#include <stdlib.h>

#include "py/root.h"

typedef struct {
    const char *path;
    bool is_link;
    /* The contents lie in `buffer`, which is taken over from the root and has to be freed. */
    hw_text contents;
    char *buffer;
} file_query;

static void read_path(hw_root *root, void *context) {
    file_query *query = context;
    query->contents = query->is_link ? hw_root_read_link(root, "%s", query->path)
                                     : hw_root_read(root, "%s", query->path);
    query->buffer = root->buffer;
    root->buffer = NULL;
}

/* The arguments are a root and a path below it. Returns bytes, or None if it cannot be read. */
static PyObject *read_as_bytes(PyObject *arguments, bool is_link) {
    PyObject *root;
    file_query query = {.is_link = is_link};
    if (!PyArg_ParseTuple(arguments, "Os", &root, &query.path))
        return NULL;
    PyObject *result = NULL;
    if (hw_py_with_root(root, read_path, &query)) {
        hw_text text = query.contents;
        result = text.data ? PyBytes_FromStringAndSize(text.data, (Py_ssize_t)text.size)
                           : Py_NewRef(Py_None);
    }
    free(query.buffer);
    return result;
}

static PyObject *read_file(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return read_as_bytes(arguments, false);
}

static PyObject *read_link(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return read_as_bytes(arguments, true);
}

PyMethodDef hw_py_file_methods[] = {
    {"read_file", read_file, METH_VARARGS, NULL},
    {"read_link", read_link, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

#include "py/root.h"

#include "os/files.h"

typedef struct {
    PyObject *files;
    PyThreadState *thread;
} python_files;

/* Takes the GIL and calls a method. Returns NULL for None (an absent file) and after exceptions. */
static PyObject *enter_and_call(const python_files *backend, const char *method, const char *path) {
    PyEval_RestoreThread(backend->thread);
    if (PyErr_Occurred())
        return NULL;
    PyObject *answer = PyObject_CallMethod(backend->files, method, "y", path);
    if (answer == Py_None)
        Py_CLEAR(answer);
    return answer;
}

static hw_text text_of_bytes(PyObject *bytes) {
    char *data;
    Py_ssize_t size;
    if (!bytes || PyBytes_AsStringAndSize(bytes, &data, &size) < 0)
        return HW_NO_TEXT;
    return (hw_text){data, (size_t)size};
}

static hw_status fill_from(hw_root *root, const char *method, const char *path) {
    PyObject *bytes = enter_and_call(root->backend, method, path);
    hw_text contents = text_of_bytes(bytes);
    hw_status status = contents.data ? hw_root_fill(root, contents) : HW_ABSENT;
    Py_XDECREF(bytes);
    PyEval_SaveThread();
    return status;
}

static hw_status read_file(hw_root *root, const char *path, size_t enough) {
    (void)enough;
    return fill_from(root, "read", path);
}

static hw_status read_link(hw_root *root, const char *path) {
    return fill_from(root, "link", path);
}

static hw_status list_folder(hw_root *root, const char *path, hw_entry_visitor *visit,
                             void *context) {
    const python_files *backend = root->backend;
    PyObject *names = enter_and_call(backend, "list", path);
    hw_status status = names ? HW_OK : HW_ABSENT;
    for (Py_ssize_t i = 0; names && !PyErr_Occurred() && i < PyList_Size(names); i++) {
        hw_text name = text_of_bytes(PyList_GetItem(names, i));
        PyEval_SaveThread();
        visit(context, name);
        PyEval_RestoreThread(backend->thread);
    }
    Py_XDECREF(names);
    PyEval_SaveThread();
    return status;
}

bool hw_py_with_root(PyObject *source, void (*work)(hw_root *root, void *result), void *result) {
    python_files backend = {.files = source};
    hw_root root = {
        .read = read_file, .list = list_folder, .read_link = read_link, .backend = &backend};
    bool on_disk = source == Py_None || PyBytes_Check(source);
    const char *folder = PyBytes_Check(source) ? PyBytes_AsString(source) : NULL;

    backend.thread = PyEval_SaveThread();
    hw_status status = on_disk ? hw_os_open_root(&root, folder) : HW_OK;
    if (status == HW_OK)
        work(&root, result);
    hw_root_close(&root);
    PyEval_RestoreThread(backend.thread);

    if (status != HW_OK)
        PyErr_Format(PyExc_ValueError, "sysroot '%s' cannot be opened", folder);
    return !PyErr_Occurred();
}

/* The module state of hwcfg._tensor, and macros that all its files use. Each file includes only
 * those before it in this list: state, tensor_object, file_type, arrays, reads, dlpack_export,
 * dlpack_import, tensor_type, cache_type, module. */
#ifndef HW_PY_TENSOR_STATE_H
#define HW_PY_TENSOR_STATE_H

#include <Python.h>

#include "base/error.h"

typedef struct {
    PyTypeObject *tensor_type, *cache_type, *file_type, *progress_type;
    PyObject *dtype_descriptions; /* memoised results of describe_dtype */
    /* hwcfg.device passes these to set_callbacks, so that this module need not import hwcfg. */
    PyObject *device_error, *out_of_memory_error;
    PyObject *placement_of_gpu, *describe_dtype, *numpy_dtype, *type_string, *with_dlpack;
} hw_py_state;

/* Casts a function that takes keywords or uses METH_FASTCALL to the type that PyMethodDef needs. */
#define HW_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Runs the statement without the GIL. */
#define HW_WITHOUT_GIL(statement)                                                                  \
    do {                                                                                           \
        PyThreadState *paused = PyEval_SaveThread();                                               \
        statement;                                                                                 \
        PyEval_RestoreThread(paused);                                                              \
    } while (0)

/* Sets the Python exception that corresponds to `error`, and returns NULL. */
PyObject *hw_py_raise(const hw_py_state *state, const hw_error *error);

#endif

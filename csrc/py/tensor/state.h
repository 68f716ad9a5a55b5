/* The state of hwcfg._tensor, and what all its files use. Each file includes only those before it:
 * state, tensor_object, file_type, arrays, reads, dlpack_export, dlpack_import, tensor_type,
 * cache_type, module. */
#ifndef HW_PY_TENSOR_STATE_H
#define HW_PY_TENSOR_STATE_H

#include <Python.h>

#include "base/error.h"

typedef struct {
    PyTypeObject *tensor_type, *cache_type, *file_type, *progress_type;
    PyObject *dtype_descriptions; /* what describe_dtype has answered */
    /* hwcfg.device passes these to set_callbacks, so that this module imports none of hwcfg. */
    PyObject *device_error, *out_of_memory_error;
    PyObject *placement_of_gpu, *describe_dtype, *numpy_dtype, *type_string, *with_dlpack;
} hw_py_state;

/* A PyMethodDef's function, from one with keywords or METH_FASTCALL. */
#define HW_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Runs the statement without the GIL. */
#define HW_WITHOUT_GIL(statement)                                                                  \
    do {                                                                                           \
        PyThreadState *paused = PyEval_SaveThread();                                               \
        statement;                                                                                 \
        PyEval_RestoreThread(paused);                                                              \
    } while (0)

/* Sets the exception that suits `error`, and returns NULL. */
PyObject *hw_py_raise(const hw_py_state *state, const hw_error *error);

#endif

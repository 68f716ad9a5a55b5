/* What the files of hwcfg._tensor share. */
#ifndef HW_PY_TENSOR_MODULE_H
#define HW_PY_TENSOR_MODULE_H

#include <Python.h>

#include "cuda/copy.h"

typedef struct {
    PyTypeObject *tensor_type, *cache_type;
    PyObject *device_error, *out_of_memory_error;
    PyObject *placement_of_gpu;                           /* from hwcfg.device._placement */
    PyObject *describe_dtype, *numpy_dtype, *type_string; /* from hwcfg.device._dtypes */
    PyObject *dtype_descriptions;                         /* what describe_dtype has answered */
} hw_py_state;

typedef struct {
    PyObject_HEAD hw_tensor *tensor;
} hw_py_tensor;

/* A PyMethodDef's function, from one with keywords or METH_FASTCALL. */
#define HW_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Runs the statement without the GIL. */
#define HW_WITHOUT_GIL(statement)                                                                  \
    do {                                                                                           \
        PyThreadState *paused = PyEval_SaveThread();                                               \
        statement;                                                                                 \
        PyEval_RestoreThread(paused);                                                              \
    } while (0)

/* module.c. Always returns NULL. */
PyObject *hw_py_raise(const hw_py_state *state, const hw_error *error);

/* arrays.c, the one file that uses NumPy */
int hw_py_import_numpy(void);
/* Parses the tuple that hwcfg.device._dtypes makes. */
bool hw_py_parse_dtype(PyObject *description, hw_dtype *dtype);
/* `object` is a CudaTensor, an array in native byte order, or such an array paired with the
 * description of what its items really are. The source is valid while `object` lives. */
bool hw_py_parse_source(const hw_py_state *state, PyObject *object, hw_source *source);
/* 1 if a NumPy array has the tensor's shape and type, 0 if it has not or is no array, or -1. */
int hw_py_array_matches(const hw_py_state *state, PyObject *object, const hw_tensor *tensor);
/* A read-only array of opaque items on memory that `base` keeps alive. */
PyObject *hw_py_view(const void *data, const hw_form *form, const int64_t *strides, PyObject *base);
PyObject *hw_py_download(const hw_py_state *state, const hw_tensor *tensor);

/* tensor_type.c */
extern PyType_Spec hw_py_tensor_spec;
/* The tensor's one Python object. Takes over the hold, also when it fails. */
PyObject *hw_py_wrap(const hw_py_state *state, hw_tensor *tensor);
void hw_py_release(hw_tensor *tensor);

/* dlpack_export.c and dlpack_import.c */
PyObject *hw_py_export_dlpack(PyObject *self, PyObject *args, PyObject *keywords);
PyObject *hw_py_import_dlpack(PyObject *module, PyObject *args);

/* cache_type.c */
extern PyType_Spec hw_py_cache_spec;

#endif

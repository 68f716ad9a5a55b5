/* NumPy arrays as the two ends of a copy. Only arrays.c uses NumPy. */
#ifndef HW_PY_TENSOR_ARRAYS_H
#define HW_PY_TENSOR_ARRAYS_H

#include "py/tensor/state.h"

#include "cuda/copy.h"

int hw_py_import_numpy(void);
/* Parses the tuple that hwcfg.device._dtypes makes. */
bool hw_py_parse_dtype(PyObject *description, hw_dtype *dtype);
/* `object` is one of the forms of Source in _tensor.pyi. The source is valid while
 * `object` lives. */
bool hw_py_parse_source(const hw_py_state *state, PyObject *object, hw_source *source);
/* 1 if a NumPy array has the tensor's shape and type, 0 if it has not or is no array, or -1. */
int hw_py_array_matches(const hw_py_state *state, PyObject *object, const hw_tensor *tensor);
/* The memory of a contiguous, writable array. NULL for any other object, with no exception. */
char *hw_py_writable_bytes(PyObject *object, size_t *size);
/* allocate_pages(size) gives an array of bytes on a mapping of its own. It starts on a huge page,
 * holds no more memory than its size, and returns all of that to the OS when it is dropped. */
PyObject *hw_py_allocate_pages(PyObject *module, PyObject *size);
/* A read-only array of opaque items on memory that `base` keeps alive. */
PyObject *hw_py_view(const void *data, const hw_spec *spec, const int64_t *strides, PyObject *base);
PyObject *hw_py_download(const hw_py_state *state, const hw_tensor *tensor);

#endif

/* NumPy arrays as the sources and destinations of copies. Only arrays.c uses the NumPy C API. */
#ifndef HW_PY_TENSOR_ARRAYS_H
#define HW_PY_TENSOR_ARRAYS_H

#include "py/tensor/state.h"

#include "cuda/copy.h"

int hw_py_import_numpy(void);
/* Parses a DtypeInfo from hwcfg.device._dtypes. */
bool hw_py_parse_dtype(PyObject *description, hw_dtype *dtype);
/* `object` is one of the forms of Source in _tensor.pyi. The source is valid while
 * `object` lives. */
bool hw_py_parse_source(const hw_py_state *state, PyObject *object, hw_source *source);
/* Returns 1 if `object` is a NumPy array with the tensor's shape and dtype, 0 if it is not, and -1
 * with an exception set on failure. */
int hw_py_array_matches(const hw_py_state *state, PyObject *object, const hw_tensor *tensor);
/* Returns the memory of a contiguous, writable array. For any other object it returns NULL without
 * setting an exception. */
char *hw_py_writable_bytes(PyObject *object, size_t *size);
/* allocate_pages(size) returns a uint8 array with its own memory mapping. The array starts on a
 * huge page, uses no more memory than its size, and returns all of it to the OS when it is
 * dropped. */
PyObject *hw_py_allocate_pages(PyObject *module, PyObject *size);
/* Returns a read-only array of raw (void) elements that views memory which `base` keeps alive. */
PyObject *hw_py_view(const void *data, const hw_spec *spec, const int64_t *strides, PyObject *base);
PyObject *hw_py_download(const hw_py_state *state, const hw_tensor *tensor);

#endif

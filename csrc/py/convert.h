/* Converts C values to Python objects. Each returns a new reference, or NULL on an exception. */
#ifndef HW_PY_CONVERT_H
#define HW_PY_CONVERT_H

#include <Python.h>

#include "base/idset.h"

/* None for HW_UNKNOWN. */
PyObject *hw_py_number(int64_t value);
/* None for NULL or empty text. Bytes that are not UTF-8 are replaced. */
PyObject *hw_py_string(const char *string);
/* Returns the members as a sorted tuple. */
PyObject *hw_py_ids(const hw_idset *ids);
/* Appends `item`, which may be NULL, and releases it. On failure, clears `*list`. */
void hw_py_append(PyObject **list, PyObject *item);
/* Calls `function` with the dict `keywords`, which may be NULL, and releases the dict. */
PyObject *hw_py_call_by_keyword(PyObject *function, PyObject *keywords);
/* Creates a class from `spec` and returns a single instance of it. */
PyObject *hw_py_instance_of(PyType_Spec *spec);

#endif

/* Record, the base class of hwcfg's public results and of the records that a cold start uses. It is
 * in C because another Python module would slow a cold start, and importing dataclasses would make
 * it ten times as long. */
#ifndef HW_PY_RECORD_H
#define HW_PY_RECORD_H

#include <Python.h>

/* Adds the class to the module. Returns 0, or -1 with an exception set. */
int hw_py_add_record_class(PyObject *module);

#endif

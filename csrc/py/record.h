/* Record, the base class of hwcfg's results. It is in C because a second Python module would add a
 * fifth to a cold start, and importing dataclasses would multiply it by ten. */
#ifndef HW_PY_RECORD_H
#define HW_PY_RECORD_H

#include <Python.h>

/* Adds the class to the module. Returns 0, or -1 with an exception set. */
int hw_py_add_record_class(PyObject *module);

#endif

/* Runs C code on a root that Python passed in, with the GIL released. */
#ifndef HW_PY_ROOT_H
#define HW_PY_ROOT_H

#include <Python.h>

#include "base/root.h"

/* `source` is what hwcfg._machine.sysroot.resolve returns: None for this machine, a folder as
 * bytes, or an object with read(path), list(path) and link(path). Returns false with an exception
 * set on failure. */
bool hw_py_with_root(PyObject *source, void (*work)(hw_root *root, void *result), void *result);

#endif

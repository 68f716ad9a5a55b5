/* `with no_fork:` delays a fork while another thread imports part of hwcfg or is in a vendor's
 * library. The child would inherit that thread's locks with nobody to release them. */
#ifndef HW_PY_FORK_GUARD_H
#define HW_PY_FORK_GUARD_H

#include <Python.h>

/* Adds `no_fork` to the module and registers it with os.fork. Returns 0, or -1 with an exception.
 */
int hw_py_add_fork_guard(PyObject *module);

#endif

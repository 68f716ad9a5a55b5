/* The PCI tree and the binding of threads, for Python. */
#include "py/core.h"

PyMethodDef hw_py_topology_methods[] = {
    {NULL, NULL, 0, NULL},
};

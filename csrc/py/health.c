/* The health of the GPUs and the RDMA ports, as plain values. */
#include "py/core.h"

PyMethodDef hw_py_health_methods[] = {
    {NULL, NULL, 0, NULL},
};

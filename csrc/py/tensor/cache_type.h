/* The base class of hwcfg.device.WeightCache. A hit runs no Python code and keeps the GIL. */
#ifndef HW_PY_TENSOR_CACHE_TYPE_H
#define HW_PY_TENSOR_CACHE_TYPE_H

#include "py/tensor/state.h"

extern PyType_Spec hw_py_cache_type;

#endif

/* hwcfg.device.CudaTensor */
#ifndef HW_PY_TENSOR_TENSOR_TYPE_H
#define HW_PY_TENSOR_TENSOR_TYPE_H

#include "py/tensor/state.h"

extern PyType_Spec hw_py_tensor_type;

#endif

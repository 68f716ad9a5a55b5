#include "py/tensor/tensor_type.h"

#include "py/tensor/arrays.h"
#include "py/tensor/dlpack_export.h"
#include "py/tensor/tensor_object.h"

static const hw_py_state *state_of(PyObject *self) {
    return PyType_GetModuleState(Py_TYPE(self));
}

static PyObject *get_shape(PyObject *self, void *Py_UNUSED(closure)) {
    const hw_tensor *tensor = hw_py_unwrap(self);
    PyObject *shape = PyTuple_New(tensor->spec.dimensions);
    for (int i = 0; shape && i < tensor->spec.dimensions; i++) {
        PyObject *length = PyLong_FromLongLong(tensor->shape[i]);
        if (!length || PyTuple_SetItem(shape, i, length) < 0)
            Py_CLEAR(shape);
    }
    return shape;
}

static PyObject *get_dtype(PyObject *self, void *Py_UNUSED(closure)) {
    return PyObject_CallFunction(state_of(self)->numpy_dtype, "s",
                                 hw_py_unwrap(self)->spec.dtype.name);
}

static PyObject *get_dtype_name(PyObject *self, void *Py_UNUSED(closure)) {
    return PyUnicode_FromString(hw_py_unwrap(self)->spec.dtype.name);
}

static PyObject *get_nbytes(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromSize_t(hw_py_unwrap(self)->size);
}

static PyObject *get_placement(PyObject *self, void *Py_UNUSED(closure)) {
    return PyObject_CallFunction(state_of(self)->placement_of_gpu, "i",
                                 hw_py_unwrap(self)->gpu->index);
}

/* Consumers may ignore the `stream` entry, and torch does, so the upload is waited for here. */
static PyObject *get_array_interface(PyObject *self, void *Py_UNUSED(closure)) {
    hw_tensor *tensor = hw_py_unwrap(self);
    PyObject *type =
        PyObject_CallFunction(state_of(self)->type_string, "s", tensor->spec.dtype.name);
    if (!type)
        return NULL;
    hw_error error;
    bool ok = false;
    HW_WITHOUT_GIL(ok = hw_tensor_wait_until_filled(tensor, NULL, &error));
    if (!ok) {
        Py_DECREF(type);
        return hw_py_raise(state_of(self), &error);
    }
    hw_atomic_store(&tensor->shared, 1);
    return Py_BuildValue("{sN sN s(NN) si sO sO}", "shape", get_shape(self, NULL), "typestr", type,
                         "data", PyLong_FromVoidPtr(tensor->data),
                         PyBool_FromLong(tensor->external.read_only), "version", 3, "strides",
                         Py_None, "stream", Py_None);
}

static PyObject *to_numpy(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return hw_py_download(state_of(self), hw_py_unwrap(self));
}

static PyObject *matches(PyObject *self, PyObject *array) {
    int answer = hw_py_array_matches(state_of(self), array, hw_py_unwrap(self));
    return answer < 0 ? NULL : PyBool_FromLong(answer);
}

static PyObject *dlpack_device(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return Py_BuildValue("ii", HW_DL_CUDA, hw_py_unwrap(self)->gpu->index);
}

/* Raises TypeError. Without this method, np.asarray would silently make an object array. */
static PyObject *refuse_array(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(args),
                              PyObject *Py_UNUSED(keywords)) {
    return PyErr_Format(PyExc_TypeError,
                        "a CudaTensor is on the GPU; call its numpy() to copy it to the host");
}

static PyObject *repr(PyObject *self) {
    const hw_tensor *tensor = hw_py_unwrap(self);
    PyObject *shape = get_shape(self, NULL);
    PyObject *text = shape
                         ? PyUnicode_FromFormat("CudaTensor(shape=%R, dtype=%s, device='cuda:%d')",
                                                shape, tensor->spec.dtype.name, tensor->gpu->index)
                         : NULL;
    Py_XDECREF(shape);
    return text;
}

static PyGetSetDef attributes[] = {
    {"shape", get_shape, NULL, "The length of each dimension, as a tuple.", NULL},
    {"dtype", get_dtype, NULL,
     "The NumPy dtype. Without ml_dtypes, bfloat16 and float8 are placeholders.", NULL},
    {"nbytes", get_nbytes, NULL, "The size in bytes.", NULL},
    {"placement", get_placement, NULL, "The DevicePlacement of its GPU.", NULL},
    {"_dtype_name", get_dtype_name, NULL, NULL, NULL},
    {"__cuda_array_interface__", get_array_interface, NULL, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

static PyMethodDef methods[] = {
    {"numpy", to_numpy, METH_NOARGS,
     "numpy($self, /)\n--\n\n"
     "Copies the tensor to the host, once every write to it has finished.\n\n"
     "Returns:\n"
     "    A new NumPy array with the same shape, dtype and bits.\n\n"
     "Raises:\n"
     "    DeviceError: A CUDA call failed, or this process was forked after CUDA started.\n"},
    {"_matches", matches, METH_O, NULL},
    {"__array__", HW_METHOD(refuse_array), METH_VARARGS | METH_KEYWORDS, NULL},
    {"__dlpack__", HW_METHOD(hw_py_export_dlpack), METH_VARARGS | METH_KEYWORDS,
     "__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, copy=None)\n--\n\n"
     "Returns a DLPack capsule that shares this memory. `torch.from_dlpack` calls this.\n\n"
     "Args:\n"
     "    stream: The consumer's stream, which is made to wait for the upload; -1 for no wait.\n"
     "    max_version: The consumer's newest DLPack version; None for the legacy capsule.\n"
     "    dl_device: The device type and index to export to, if not the tensor's own.\n"
     "    copy: True to always copy, False to never, and None to copy only to another device.\n\n"
     "Raises:\n"
     "    BufferError: DLPack cannot express the dtype or the request.\n"},
    {"__dlpack_device__", dlpack_device, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyDoc_STRVAR(type_doc,
             "Contiguous memory on one GPU, made by `ensure_on` or a `WeightCache`.\n\n"
             "Other libraries share it through DLPack or `__cuda_array_interface__`. It is freed\n"
             "when neither your code nor such a library refers to it any more.\n\n"
             "Attributes:\n"
             "    shape: The length of each dimension.\n"
             "    dtype: The NumPy dtype.\n"
             "    nbytes: The size in bytes.\n"
             "    placement: The DevicePlacement of its GPU.\n\n"
             "Example:\n"
             "    >>> import numpy as np\n"
             "    >>> from hwcfg.device import ensure_on\n"
             "    >>> tensor = ensure_on(np.ones((2, 3), np.float16), 'cuda:0')\n"
             "    >>> tensor.shape, tensor.nbytes, tensor.placement.gpu\n"
             "    ((2, 3), 12, 0)\n"
             "    >>> tensor.numpy()[0].tolist()\n"
             "    [1.0, 1.0, 1.0]\n");

static PyType_Slot slots[] = {
    {Py_tp_doc, (void *)type_doc}, {Py_tp_dealloc, (void *)hw_py_dealloc_tensor},
    {Py_tp_repr, (void *)repr},    {Py_tp_getset, attributes},
    {Py_tp_methods, methods},      {0, NULL},
};

PyType_Spec hw_py_tensor_type = {
    .name = "hwcfg.device.CudaTensor",
    .basicsize = sizeof(hw_py_tensor),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};

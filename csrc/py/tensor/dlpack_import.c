/* A capsule owns its tensor until it is renamed. So all the checks come before the rename, and a
 * failed check frees nothing. */
#include "py/tensor/dlpack_import.h"

#include <stdlib.h>

#include "py/tensor/arrays.h"
#include "py/tensor/tensor_object.h"

#define OWNER_CAPSULE "hwcfg.owner"
#define LARGEST_SPAN (INT64_MAX / 4)

typedef struct {
    const hw_dl_tensor *described;
    const char *used_name;
    hw_external_memory external;
    hw_spec spec;
    int64_t strides[HW_MAX_DIMENSIONS]; /* in bytes */
    /* The strides reach `span` bytes in total. Negative strides put `before` of them ahead of the
     * first element. */
    int64_t before, span;
} imported_tensor;

static void release_legacy(void *owner) {
    hw_dl_legacy *managed = owner;
    if (managed->deleter)
        managed->deleter(managed);
}

static void release_versioned(void *owner) {
    hw_dl_versioned *managed = owner;
    if (managed->deleter)
        managed->deleter(managed);
}

static bool refuse(const char *reason) {
    PyErr_Format(PyExc_BufferError, "cannot import this DLPack tensor: %s", reason);
    return false;
}

static bool open_capsule(PyObject *capsule, imported_tensor *in) {
    if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        hw_dl_versioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
        if (managed->major != HW_DL_MAJOR)
            return refuse("its major version is not 1");
        in->described = &managed->tensor;
        in->used_name = "used_dltensor_versioned";
        in->external = (hw_external_memory){NULL, managed->flags & HW_DL_READ_ONLY,
                                            release_versioned, managed};
    } else if (PyCapsule_IsValid(capsule, "dltensor")) {
        hw_dl_legacy *managed = PyCapsule_GetPointer(capsule, "dltensor");
        in->described = &managed->tensor;
        in->used_name = "used_dltensor";
        in->external = (hw_external_memory){NULL, false, release_legacy, managed};
    } else {
        return refuse("__dlpack__ did not return an unused DLPack capsule");
    }
    in->external.data = (void *)((uintptr_t)in->described->data + in->described->byte_offset);
    return true;
}

static bool product_fits(int64_t a, int64_t b) {
    return a >= -LARGEST_SPAN && a <= LARGEST_SPAN && (b == 0 || llabs(a) <= LARGEST_SPAN / b);
}

static bool read_shape_and_strides(imported_tensor *in) {
    const hw_dl_tensor *t = in->described;
    if (t->dimensions < 0 || t->dimensions > HW_MAX_DIMENSIONS || (t->dimensions > 0 && !t->shape))
        return refuse("it must have a shape of 0 to 64 dimensions");
    in->spec.dimensions = t->dimensions;
    in->spec.shape = t->shape;
    int64_t item = (int64_t)in->spec.dtype.size, items = 1;
    in->span = item;
    for (int i = t->dimensions - 1; i >= 0; i--) {
        int64_t length = t->shape[i], stride = t->strides && length > 1 ? t->strides[i] : items;
        if (length < 0 || !product_fits(items * item, length) || !product_fits(stride, item) ||
            !product_fits(stride * item, length) || in->span > LARGEST_SPAN)
            return refuse("its shape or strides are out of range");
        in->strides[i] = stride * item;
        int64_t reach = length > 1 ? in->strides[i] * (length - 1) : 0;
        in->span += llabs(reach);
        in->before += reach < 0 ? -reach : 0;
        items *= length > 0 ? length : 1;
    }
    return t->data || hw_spec_size(&in->spec) == 0 ||
           refuse("it has elements but a null data pointer");
}

static void release_owner(PyObject *capsule) {
    hw_external_memory *external = PyCapsule_GetPointer(capsule, OWNER_CAPSULE);
    external->release(external->owner);
    free(external);
}

static PyObject *import_from_host(PyObject *capsule, const imported_tensor *in) {
    hw_external_memory *external = malloc(sizeof *external);
    if (!external)
        return PyErr_NoMemory();
    *external = in->external;
    PyObject *owner = PyCapsule_New(external, OWNER_CAPSULE, release_owner);
    if (!owner) {
        free(external);
        return NULL;
    }
    PyCapsule_SetName(capsule, in->used_name);
    PyObject *view = hw_py_view(in->external.data, &in->spec, in->strides, owner);
    Py_DECREF(owner);
    return view;
}

static hw_tensor *wrap_gpu_memory(const hw_py_state *state, PyObject *capsule,
                                  const imported_tensor *in, const hw_spec *spec,
                                  hw_external_memory external) {
    hw_error error;
    hw_tensor *tensor = NULL;
    HW_WITHOUT_GIL(tensor =
                       hw_tensor_from_external(in->described->device_id, spec, external, &error));
    if (tensor)
        PyCapsule_SetName(capsule, in->used_name);
    else
        hw_py_raise(state, &error);
    return tensor;
}

/* hwcfg has no CUDA kernels, so a non-contiguous tensor is copied to the host and reordered
 * there. */
static PyObject *download_strided(const hw_py_state *state, PyObject *capsule,
                                  const imported_tensor *in) {
    hw_spec bytes = {{"uint8", 1, {0, 0, 0}}, 1, &in->span};
    hw_external_memory external = in->external;
    external.data = (char *)external.data - in->before;
    hw_tensor *span = wrap_gpu_memory(state, capsule, in, &bytes, external);
    if (!span)
        return NULL;
    PyObject *view = NULL, *copy = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)in->span);
    if (copy) {
        char *host = PyByteArray_AsString(copy);
        hw_error error;
        bool ok = false;
        HW_WITHOUT_GIL(ok = hw_copy_to_host(span, host, &error));
        view = ok ? hw_py_view(host + in->before, &in->spec, in->strides, copy)
                  : hw_py_raise(state, &error);
        Py_DECREF(copy);
    }
    hw_py_release(span);
    return view;
}

static PyObject *import_from_gpu(const hw_py_state *state, PyObject *capsule,
                                 const imported_tensor *in) {
    hw_layout layout;
    hw_layout_init(&layout, NULL, in->spec.dtype.size, in->spec.dimensions, in->spec.shape,
                   in->strides);
    if (layout.axes > 0)
        return download_strided(state, capsule, in);
    hw_tensor *tensor = wrap_gpu_memory(state, capsule, in, &in->spec, in->external);
    return tensor ? hw_py_wrap(state, tensor) : NULL;
}

static PyObject *import_tensor(const hw_py_state *state, PyObject *capsule,
                               const imported_tensor *in) {
    switch (in->described->device_type) {
    case HW_DL_CPU:
    case HW_DL_PINNED:
        return import_from_host(capsule, in);
    case HW_DL_CUDA:
    case HW_DL_MANAGED:
        return import_from_gpu(state, capsule, in);
    default:
        refuse("it is neither on the host nor on a CUDA GPU");
        return NULL;
    }
}

PyObject *hw_py_import_dlpack(PyObject *module, PyObject *args) {
    const hw_py_state *state = PyModule_GetState(module);
    PyObject *capsule = NULL, *describe = NULL;
    imported_tensor in = {0};
    if (!PyArg_ParseTuple(args, "OO", &capsule, &describe) || !open_capsule(capsule, &in))
        return NULL;
    hw_dl_type type = in.described->type;
    PyObject *description =
        PyObject_CallFunction(describe, "iii", type.code, type.bits, type.lanes);
    PyObject *source =
        description && hw_py_parse_dtype(description, &in.spec.dtype) && read_shape_and_strides(&in)
            ? import_tensor(state, capsule, &in)
            : NULL;
    if (source && !Py_IS_TYPE(source, state->tensor_type))
        return Py_BuildValue("NN", source, description);
    Py_XDECREF(description);
    return source;
}

#include "py/tensor/dlpack_export.h"

#include <stdlib.h>

#include "cuda/copy.h"
#include "py/tensor/tensor_object.h"

#define LEGACY_CAPSULE "dltensor"
#define VERSIONED_CAPSULE "dltensor_versioned"
/* DLPack and CUDA give the default streams the same numbers. */
#define LEGACY_DEFAULT_STREAM 1
#define NO_STREAM (-1)

/* The consumer frees this, possibly after the interpreter has shut down, so it refers to no Python
 * object. */
typedef struct {
    union {
        hw_dl_legacy legacy;
        hw_dl_versioned versioned;
    } managed;
    hw_tensor *tensor; /* NULL in an export to the CPU */
    void *host_copy;   /* NULL in an export to a GPU */
    int64_t shape_and_strides[];
} exported_tensor;

typedef struct {
    long long stream;
    bool versioned;
    int device_type, device_id;
    bool must_copy, may_copy;
} request;

static void free_export(exported_tensor *out) {
    hw_tensor_release(out->tensor);
    free(out->host_copy);
    free(out);
}

static void delete_legacy(hw_dl_legacy *managed) {
    free_export(managed->context);
}

static void delete_versioned(hw_dl_versioned *managed) {
    free_export(managed->context);
}

/* A consumer renames the capsule that it takes, and must then call the deleter itself. */
static void destroy_capsule(PyObject *capsule) {
    const char *name = PyCapsule_IsValid(capsule, VERSIONED_CAPSULE) ? VERSIONED_CAPSULE
                       : PyCapsule_IsValid(capsule, LEGACY_CAPSULE)  ? LEGACY_CAPSULE
                                                                     : NULL;
    exported_tensor *out = name ? PyCapsule_GetPointer(capsule, name) : NULL;
    if (out)
        HW_WITHOUT_GIL(free_export(out));
}

PyObject *hw_py_retype_dlpack(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule = NULL;
    hw_dl_type type;
    if (!PyArg_ParseTuple(args, "O(bbH)", &capsule, &type.code, &type.bits, &type.lanes))
        return NULL;
    bool versioned = PyCapsule_IsValid(capsule, VERSIONED_CAPSULE);
    void *managed = PyCapsule_GetPointer(capsule, versioned ? VERSIONED_CAPSULE : LEGACY_CAPSULE);
    if (!managed)
        return NULL;
    if (versioned)
        ((hw_dl_versioned *)managed)->tensor.type = type;
    else
        ((hw_dl_legacy *)managed)->tensor.type = type;
    return Py_NewRef(Py_None);
}

static bool parse_pair(PyObject *pair, const char *name, int *first, int *second) {
    if (pair == Py_None)
        return true;
    if (PyTuple_Check(pair) && PyTuple_Size(pair) == 2)
        return PyArg_ParseTuple(pair, "ii", first, second);
    PyErr_Format(PyExc_TypeError, "%s must be None or a tuple of two integers", name);
    return false;
}

static bool parse_stream(PyObject *stream, long long *handle) {
    *handle = LEGACY_DEFAULT_STREAM;
    if (stream == Py_None)
        return true;
    if (!PyLong_Check(stream)) {
        PyErr_SetString(PyExc_TypeError, "stream must be None or an integer");
        return false;
    }
    int overflow = 0;
    *handle = PyLong_AsLongLongAndOverflow(stream, &overflow);
    if (!overflow && (*handle > 0 || *handle == NO_STREAM))
        return true;
    PyErr_Format(PyExc_ValueError,
                 "stream must be None, -1, 1 (the default stream), 2 or a handle, not %R", stream);
    return false;
}

static bool parse_request(PyObject *args, PyObject *keywords, int gpu, request *r) {
    static char *names[] = {"stream", "max_version", "dl_device", "copy", NULL};
    PyObject *stream = Py_None, *version = Py_None, *device = Py_None, *copy = Py_None;
    int major = 0, minor = 0;
    *r = (request){.device_type = HW_DL_CUDA, .device_id = gpu};
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$OOOO:__dlpack__", names, &stream, &version,
                                     &device, &copy) ||
        !parse_stream(stream, &r->stream) || !parse_pair(version, "max_version", &major, &minor) ||
        !parse_pair(device, "dl_device", &r->device_type, &r->device_id))
        return false;
    int wanted = PyObject_IsTrue(copy);
    r->versioned = major >= HW_DL_MAJOR;
    r->may_copy = wanted > 0 || copy == Py_None;
    r->must_copy = wanted > 0 || r->device_type != HW_DL_CUDA || r->device_id != gpu;
    return wanted >= 0;
}

static const char *reason_to_refuse(const hw_tensor *tensor, const request *r) {
    if (tensor->spec.dtype.dlpack.bits == 0)
        return "DLPack has no such dtype";
    if (r->device_type != HW_DL_CUDA && r->device_type != HW_DL_CPU)
        return "dl_device must be the CPU or a CUDA GPU";
    if (r->must_copy && !r->may_copy)
        return "exporting to another device needs a copy, but copy is False";
    if (tensor->external.read_only && !r->must_copy && !r->versioned)
        return "it is read-only, which only DLPack 1.0 and later can express";
    return NULL;
}

/* Runs without the GIL. */
static bool prepare_data(exported_tensor *out, hw_tensor *tensor, const request *r,
                         hw_error *error) {
    if (r->device_type == HW_DL_CPU) {
        out->host_copy = malloc(hw_larger(tensor->size, 1));
        return out->host_copy ? hw_copy_to_host(tensor, out->host_copy, error)
                              : hw_fail_host_full(error);
    }
    out->tensor = r->must_copy ? hw_copy_to_gpu(&(hw_source){.tensor = tensor}, r->device_id, error)
                               : hw_tensor_retain(tensor);
    if (!out->tensor)
        return false;
    hw_atomic_store(&out->tensor->shared, 1);
    return r->stream == NO_STREAM
               ? hw_runtime_refuse_fork(error)
               : hw_tensor_wait_until_filled(out->tensor, (hw_stream)(intptr_t)r->stream, error);
}

static void write_dlpack_struct(exported_tensor *out, const hw_tensor *tensor, const request *r) {
    int dimensions = tensor->spec.dimensions;
    int64_t *shape = out->shape_and_strides, *strides = shape + dimensions;
    uint64_t stride = 1;
    for (int i = dimensions - 1; i >= 0; i--) {
        shape[i] = tensor->shape[i];
        strides[i] = (int64_t)stride;
        stride *= hw_larger((size_t)shape[i], 1);
    }
    hw_dl_tensor described = {.data = out->tensor ? out->tensor->data : out->host_copy,
                              .device_type = r->device_type,
                              .device_id = out->tensor ? r->device_id : 0,
                              .dimensions = dimensions,
                              .type = tensor->spec.dtype.dlpack,
                              .shape = shape,
                              .strides = strides};
    uint64_t flags = r->must_copy ? HW_DL_COPIED : tensor->external.read_only ? HW_DL_READ_ONLY : 0;
    if (r->versioned)
        out->managed.versioned =
            (hw_dl_versioned){HW_DL_MAJOR, HW_DL_MINOR, out, delete_versioned, flags, described};
    else
        out->managed.legacy = (hw_dl_legacy){described, out, delete_legacy};
}

PyObject *hw_py_export_dlpack(PyObject *self, PyObject *args, PyObject *keywords) {
    hw_tensor *tensor = hw_py_unwrap(self);
    request r;
    if (!parse_request(args, keywords, tensor->gpu->index, &r))
        return NULL;
    const char *reason = reason_to_refuse(tensor, &r);
    if (reason)
        return PyErr_Format(PyExc_BufferError, "cannot export %R: %s", self, reason);
    exported_tensor *out =
        calloc(1, sizeof *out + 2 * (size_t)tensor->spec.dimensions * sizeof(int64_t));
    if (!out)
        return PyErr_NoMemory();
    hw_error error;
    bool ok = false;
    HW_WITHOUT_GIL(ok = prepare_data(out, tensor, &r, &error));
    PyObject *capsule = NULL;
    if (ok) {
        write_dlpack_struct(out, tensor, &r);
        capsule =
            PyCapsule_New(out, r.versioned ? VERSIONED_CAPSULE : LEGACY_CAPSULE, destroy_capsule);
    }
    if (!capsule)
        HW_WITHOUT_GIL(free_export(out));
    return ok ? capsule : hw_py_raise(PyType_GetModuleState(Py_TYPE(self)), &error);
}

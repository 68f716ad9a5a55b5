#include "py/tensor/arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION /* NumPy 1.24 has the same C API version */
#include <numpy/arrayobject.h>

#include <string.h>

#include "base/text.h"
#include "os/process.h"
#include "py/tensor/file_type.h"
#include "py/tensor/tensor_object.h"

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "shapes are shared with NumPy as int64_t");

int hw_py_import_numpy(void) {
    return _import_array(); /* NumPy 1's headers lack PyArray_ImportNumPyAPI */
}

bool hw_py_parse_dtype(PyObject *description, hw_dtype *dtype) {
    const char *name = NULL;
    Py_ssize_t size = 0;
    hw_dl_type *dlpack = &dtype->dlpack;
    if (!PyArg_ParseTuple(description, "sn(bbH)", &name, &size, &dlpack->code, &dlpack->bits,
                          &dlpack->lanes))
        return false;
    dtype->size = (size_t)size;
    if (hw_text_copy(hw_text_of(name), dtype->name, sizeof dtype->name))
        return true;
    PyErr_Format(PyExc_TypeError, "dtype %s is not supported", name);
    return false;
}

/* Looks up an array's hw_dtype. Results are memoised as bytes objects, because calling Python would
 * make a hit in the weight cache too slow. */
static bool dtype_of(const hw_py_state *state, PyArrayObject *array, hw_dtype *dtype) {
    PyObject *key = (PyObject *)PyArray_DESCR(array);
    PyObject *known = PyDict_GetItemWithError(state->dtype_descriptions, key);
    if (known) {
        memcpy(dtype, PyBytes_AsString(known), sizeof *dtype);
        return true;
    }
    if (PyErr_Occurred())
        return false;
    *dtype = (hw_dtype){0};
    PyObject *description = PyObject_CallFunctionObjArgs(state->describe_dtype, key, NULL);
    if (description && hw_py_parse_dtype(description, dtype))
        known = PyBytes_FromStringAndSize((const char *)dtype, sizeof *dtype);
    bool ok = known && PyDict_SetItem(state->dtype_descriptions, key, known) == 0;
    Py_XDECREF(description);
    Py_XDECREF(known);
    return ok;
}

/* Parses (file, offset, shape, dtype). _safetensors.py has already checked these against the
 * file. */
static bool parse_stored(const hw_py_state *state, PyObject *object, hw_source *source) {
    PyObject *file = NULL, *shape = NULL, *description = NULL;
    long long offset = 0;
    if (!PyArg_ParseTuple(object, "O!LO!O", state->file_type, &file, &offset, &PyTuple_Type, &shape,
                          &description))
        return false;
    *source = (hw_source){.file = hw_py_unwrap_file(file), .file_offset = offset};
    if (!hw_py_parse_dtype(description, &source->dtype))
        return false;
    source->dimensions =
        PyArray_IntpFromSequence(shape, (npy_intp *)source->shape, HW_MAX_DIMENSIONS);
    if (source->dimensions > HW_MAX_DIMENSIONS)
        PyErr_SetString(PyExc_ValueError, "too many dimensions");
    if (PyErr_Occurred())
        return false;
    hw_spec spec = {source->dtype, source->dimensions, source->shape};
    hw_layout_init_flat(&source->layout, NULL, hw_spec_size(&spec));
    return true;
}

bool hw_py_parse_source(const hw_py_state *state, PyObject *object, hw_source *source) {
    if (Py_IS_TYPE(object, state->tensor_type)) {
        *source = (hw_source){.tensor = hw_py_unwrap(object)};
        return true;
    }
    if (PyTuple_Check(object) && PyTuple_Size(object) == 4)
        return parse_stored(state, object, source);
    PyObject *description = NULL;
    if (PyTuple_Check(object) && !PyArg_ParseTuple(object, "OO", &object, &description))
        return false;
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_Check(object) || PyArray_NDIM(array) > HW_MAX_DIMENSIONS ||
        !PyArray_ISNOTSWAPPED(array)) {
        PyErr_SetString(PyExc_TypeError, "expected a CudaTensor or an array in native byte order");
        return false;
    }
    if (!(description ? hw_py_parse_dtype(description, &source->dtype)
                      : dtype_of(state, array, &source->dtype)))
        return false;
    source->tensor = NULL;
    source->file = NULL;
    source->dimensions = PyArray_NDIM(array);
    int64_t strides[HW_MAX_DIMENSIONS];
    for (int i = 0; i < source->dimensions; i++) {
        source->shape[i] = PyArray_DIM(array, i);
        strides[i] = PyArray_STRIDE(array, i);
    }
    hw_layout_init(&source->layout, PyArray_DATA(array), source->dtype.size, source->dimensions,
                   source->shape, strides);
    return true;
}

int hw_py_array_matches(const hw_py_state *state, PyObject *object, const hw_tensor *tensor) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_Check(object) || PyArray_NDIM(array) != tensor->spec.dimensions)
        return 0;
    for (int i = 0; i < tensor->spec.dimensions; i++)
        if (PyArray_DIM(array, i) != tensor->shape[i])
            return 0;
    hw_dtype dtype;
    if (!dtype_of(state, array, &dtype))
        return -1;
    return strcmp(dtype.name, tensor->spec.dtype.name) == 0;
}

char *hw_py_writable_bytes(PyObject *object, size_t *size) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_Check(object) || !PyArray_IS_C_CONTIGUOUS(array) || !PyArray_ISWRITEABLE(array))
        return NULL;
    *size = (size_t)PyArray_NBYTES(array);
    return PyArray_DATA(array);
}

static void *new_pages(void *Py_UNUSED(context), size_t size) {
    return hw_pages_allocate(size, true);
}

static void *new_zeroed_pages(void *context, size_t count, size_t size) {
    return new_pages(context, count * size);
}

static void *refuse_resize(void *Py_UNUSED(context), void *Py_UNUSED(pages),
                           size_t Py_UNUSED(size)) {
    return NULL;
}

static void free_pages(void *Py_UNUSED(context), void *pages, size_t size) {
    hw_pages_free(pages, size);
}

/* The pages are installed as NumPy's allocator, so that tracemalloc sees them and an ordinary array
 * owns them. */
PyObject *hw_py_allocate_pages(PyObject *Py_UNUSED(module), PyObject *size) {
    static PyDataMem_Handler pages = {
        "hwcfg_pages", 1, {NULL, new_pages, new_zeroed_pages, refuse_resize, free_pages}};
    npy_intp length = PyLong_AsSsize_t(size);
    PyObject *handler = PyErr_Occurred() ? NULL : PyCapsule_New(&pages, "mem_handler", NULL);
    PyObject *previous = handler ? PyDataMem_SetHandler(handler) : NULL;
    Py_XDECREF(handler);
    if (!previous)
        return NULL;
    PyObject *array = PyArray_SimpleNew(1, &length, NPY_UINT8);
    PyObject *type = NULL, *value = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyDataMem_SetHandler(previous));
    Py_DECREF(previous);
    PyErr_Restore(type, value, traceback);
    return array;
}

/* Steals the reference to `dtype`, which may be NULL after an error. */
static PyObject *new_array(PyObject *dtype, const hw_spec *spec, const int64_t *strides,
                           const void *data) {
    PyArray_Descr *descriptor = NULL;
    int converted = dtype && PyArray_DescrConverter(dtype, &descriptor);
    Py_XDECREF(dtype);
    if (!converted)
        return NULL;
    return PyArray_NewFromDescr(&PyArray_Type, descriptor, spec->dimensions,
                                (const npy_intp *)spec->shape, (const npy_intp *)strides,
                                (void *)data, 0, NULL);
}

PyObject *hw_py_view(const void *data, const hw_spec *spec, const int64_t *strides,
                     PyObject *base) {
    PyObject *array =
        new_array(PyUnicode_FromFormat("V%zu", spec->dtype.size), spec, strides, data);
    if (array && data && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(base)) < 0)
        Py_CLEAR(array);
    return array;
}

PyObject *hw_py_download(const hw_py_state *state, const hw_tensor *tensor) {
    PyObject *dtype = PyObject_CallFunction(state->numpy_dtype, "s", tensor->spec.dtype.name);
    PyObject *array = new_array(dtype, &tensor->spec, NULL, NULL);
    if (!array)
        return NULL;
    void *host = PyArray_DATA((PyArrayObject *)array);
    hw_error error;
    bool ok = false;
    HW_WITHOUT_GIL(ok = hw_copy_to_host(tensor, host, &error));
    PyObject *result = ok ? PyObject_CallFunctionObjArgs(state->with_dlpack, array, NULL)
                          : hw_py_raise(state, &error);
    Py_DECREF(array);
    return result;
}

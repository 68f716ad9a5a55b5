/* hwcfg._tensor, the C side of hwcfg.device: GPU tensors, copies, file reads and the weight
 * cache. */
#include "py/tensor/state.h"

#include "cuda/bandwidth.h"
#include "io/host_read.h"
#include "py/tensor/arrays.h"
#include "py/tensor/cache_type.h"
#include "py/tensor/dlpack_export.h"
#include "py/tensor/dlpack_import.h"
#include "py/tensor/file_type.h"
#include "py/tensor/reads.h"
#include "py/tensor/tensor_object.h"
#include "py/tensor/tensor_type.h"

#define MAX_ROUNDS 64

static PyObject *set_callbacks(PyObject *module, PyObject *args, PyObject *keywords) {
    static char *names[] = {
        "device_error", "out_of_memory_error", "placement_of_gpu", "describe_dtype",
        "numpy_dtype",  "type_string",         "with_dlpack",      NULL};
    hw_py_state *state = PyModule_GetState(module);
    PyObject **fields[] = {&state->device_error,     &state->out_of_memory_error,
                           &state->placement_of_gpu, &state->describe_dtype,
                           &state->numpy_dtype,      &state->type_string,
                           &state->with_dlpack};
    PyObject *given[HW_COUNT(fields)];
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOOOOOO", names, &given[0], &given[1],
                                     &given[2], &given[3], &given[4], &given[5], &given[6]))
        return NULL;
    for (size_t i = 0; i < HW_COUNT(fields); i++) {
        PyObject *old = *fields[i];
        *fields[i] = Py_NewRef(given[i]);
        Py_XDECREF(old);
    }
    return Py_NewRef(Py_None);
}

static PyObject *none_or_raise(PyObject *module, bool ok, const hw_error *error) {
    return ok ? Py_NewRef(Py_None) : hw_py_raise(PyModule_GetState(module), error);
}

static PyObject *open_driver(PyObject *module, PyObject *Py_UNUSED(unused)) {
    hw_error error;
    int major = hw_driver_open(&error);
    return major ? PyLong_FromLong(major) : hw_py_raise(PyModule_GetState(module), &error);
}

static PyObject *open_runtime(PyObject *module, PyObject *path) {
    const char *library = PyBytes_AsString(path);
    hw_error error;
    return library ? none_or_raise(module, hw_runtime_open(library, &error), &error) : NULL;
}

static PyObject *is_loaded(PyObject *Py_UNUSED(module), PyObject *name) {
    const char *library = PyBytes_AsString(name);
    return library ? PyBool_FromLong(hw_runtime_is_loaded(library)) : NULL;
}

static PyObject *configure(PyObject *module, PyObject *args) {
    int threads = 0, depth = 0;
    Py_ssize_t chunk_bytes = 0;
    long long keep_bytes = 0;
    if (!PyArg_ParseTuple(args, "iniL", &threads, &chunk_bytes, &depth, &keep_bytes))
        return NULL;
    if (threads < 1 || threads > HW_RING_MAX_THREADS || depth < 1 || depth > HW_RING_MAX_DEPTH ||
        chunk_bytes < (Py_ssize_t)HW_DIRECT_BLOCK || (size_t)chunk_bytes > HW_RING_MAX_CHUNK)
        return PyErr_Format(PyExc_ValueError, "threads, chunk_bytes or depth is out of range");
    hw_error error;
    bool ok = hw_runtime_refuse_fork(&error);
    if (ok)
        hw_device_configure(
            (hw_device_settings){{threads, depth, (size_t)chunk_bytes}, keep_bytes});
    return none_or_raise(module, ok, &error);
}

static PyObject *forked(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(hw_runtime_forked());
}

static PyObject *stream_of(PyObject *module, PyObject *args) {
    int index = 0;
    if (!PyArg_ParseTuple(args, "i", &index))
        return NULL;
    hw_error error;
    const hw_device *gpu = NULL;
    HW_WITHOUT_GIL(gpu = hw_device_get(index, &error));
    return gpu ? PyLong_FromVoidPtr(gpu->stream) : hw_py_raise(PyModule_GetState(module), &error);
}

static PyObject *make_tensor(PyObject *module, PyObject *args,
                             hw_tensor *(*make)(const hw_source *, int, hw_error *)) {
    const hw_py_state *state = PyModule_GetState(module);
    PyObject *object = NULL;
    int gpu = 0;
    hw_source source;
    if (!PyArg_ParseTuple(args, "Oi", &object, &gpu) || !hw_py_parse_source(state, object, &source))
        return NULL;
    hw_error error;
    hw_tensor *tensor = NULL;
    HW_WITHOUT_GIL(tensor = make(&source, gpu, &error));
    return tensor ? hw_py_wrap(state, tensor) : hw_py_raise(state, &error);
}

static PyObject *to_gpu(PyObject *module, PyObject *args) {
    return make_tensor(module, args, hw_copy_to_gpu);
}

static PyObject *allocate_like(PyObject *module, PyObject *args) {
    return make_tensor(module, args, hw_allocate_like);
}

static PyObject *trim(PyObject *module, PyObject *args) {
    int index = 0;
    if (!PyArg_ParseTuple(args, "i", &index))
        return NULL;
    hw_error error;
    bool ok = false;
    HW_WITHOUT_GIL(ok = hw_device_trim(index, &error));
    return none_or_raise(module, ok, &error);
}

static PyObject *measure(PyObject *module, PyObject *args) {
    int gpu = 0, mib = 0, rounds = 0;
    if (!PyArg_ParseTuple(args, "iii", &gpu, &mib, &rounds))
        return NULL;
    if (mib < 1 || rounds < 1 || rounds > MAX_ROUNDS)
        return PyErr_Format(PyExc_ValueError, "the size or the rounds are out of range");
    hw_copy_rates rates[MAX_ROUNDS];
    hw_error error;
    bool ok = false;
    HW_WITHOUT_GIL(ok = hw_measure_copies(gpu, (size_t)mib * HW_MIB, rounds, rates, &error));
    if (!ok)
        return hw_py_raise(PyModule_GetState(module), &error);
    PyObject *list = PyList_New(rounds);
    for (int i = 0; list && i < rounds; i++) {
        PyObject *row = Py_BuildValue("ddd", rates[i].to_gpu, rates[i].to_host, rates[i].on_gpu);
        if (!row || PyList_SetItem(list, i, row) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyMethodDef methods[] = {
    {"set_callbacks", HW_METHOD(set_callbacks), METH_VARARGS | METH_KEYWORDS, NULL},
    {"open_driver", open_driver, METH_NOARGS, NULL},
    {"open_runtime", open_runtime, METH_O, NULL},
    {"is_loaded", is_loaded, METH_O, NULL},
    {"configure", configure, METH_VARARGS, NULL},

    {"forked", forked, METH_NOARGS, NULL},
    {"stream_of", stream_of, METH_VARARGS, NULL},
    {"to_gpu", to_gpu, METH_VARARGS, NULL},
    {"allocate_like", allocate_like, METH_VARARGS, NULL},
    {"trim", trim, METH_VARARGS, NULL},
    {"allocate_pages", hw_py_allocate_pages, METH_O, NULL},
    {"read_to_host", hw_py_read_to_host, METH_VARARGS, NULL},
    {"read_to_gpu", hw_py_read_to_gpu, METH_VARARGS, NULL},
    {"retype_dlpack", hw_py_retype_dlpack, METH_VARARGS, NULL},
    {"import_dlpack", hw_py_import_dlpack, METH_VARARGS, NULL},
    {"measure", measure, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static bool add_type(PyObject *module, PyTypeObject **into, PyType_Spec *spec) {
    *into = (PyTypeObject *)PyType_FromModuleAndSpec(module, spec, NULL);
    return *into && PyModule_AddType(module, *into) == 0;
}

static int execute(PyObject *module) {
    hw_py_state *state = PyModule_GetState(module);
    state->device_error = Py_NewRef(PyExc_RuntimeError);
    state->out_of_memory_error = Py_NewRef(PyExc_RuntimeError);
    state->dtype_descriptions = PyDict_New();
    bool ok = state->dtype_descriptions && hw_py_import_numpy() == 0 &&

              add_type(module, &state->tensor_type, &hw_py_tensor_type) &&
              add_type(module, &state->cache_type, &hw_py_cache_type) &&
              add_type(module, &state->file_type, &hw_py_file_type) &&
              add_type(module, &state->progress_type, &hw_py_progress_type) &&
              PyModule_AddIntConstant(module, "DIRECT_BLOCK", HW_DIRECT_BLOCK) == 0 &&
              PyModule_AddIntConstant(module, "READ_STEP", HW_READ_STEP) == 0 &&
              PyModule_AddIntConstant(module, "LARGEST_HOST_CHUNK", HW_LARGEST_HOST_CHUNK) == 0;
    return ok ? 0 : -1;
}

#define EACH_OBJECT(action, state)                                                                 \
    action((state)->tensor_type);                                                                  \
    action((state)->cache_type);                                                                   \
    action((state)->file_type);                                                                    \
    action((state)->progress_type);                                                                \
    action((state)->with_dlpack);                                                                  \
    action((state)->device_error);                                                                 \
    action((state)->out_of_memory_error);                                                          \
    action((state)->placement_of_gpu);                                                             \
    action((state)->describe_dtype);                                                               \
    action((state)->type_string);                                                                  \
    action((state)->numpy_dtype);                                                                  \
    action((state)->dtype_descriptions)

static int traverse(PyObject *module, visitproc visit, void *arg) {
    hw_py_state *state = PyModule_GetState(module);
    EACH_OBJECT(Py_VISIT, state);
    return 0;
}

static int clear(PyObject *module) {
    hw_py_state *state = PyModule_GetState(module);
    EACH_OBJECT(Py_CLEAR, state);
    return 0;
}

static void free_module(void *module) {
    clear(module);
}

/* No Py_mod_gil slot: the GIL guards the pointer from a tensor back to its Python object. */
static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void *)execute}, {0, NULL}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "hwcfg._tensor", .m_size = sizeof(hw_py_state),
    .m_methods = methods,  .m_slots = slots,          .m_traverse = traverse,
    .m_clear = clear,      .m_free = free_module,
};

PyMODINIT_FUNC PyInit__tensor(void) {
    return PyModuleDef_Init(&definition);
}

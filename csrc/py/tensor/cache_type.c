#include "py/tensor/cache_type.h"

#include "cuda/weight_cache.h"
#include "py/tensor/arrays.h"
#include "py/tensor/tensor_object.h"

typedef struct {
    PyObject_HEAD hw_weight_cache *cache; /* NULL until _open */
    const hw_py_state *state;
    hashfunc hash_text; /* str's own hash, which is cached and which a subclass cannot override */
    int gpu;
} cache_object;

/* Releases the sources of finished prefetches. The prefetch thread cannot do that, because it does
 * not hold the GIL. */
static void release_sources(const cache_object *self) {
    for (void *owner = hw_weight_cache_take_finished(self->cache); owner;
         owner = hw_weight_cache_take_finished(self->cache))
        Py_DECREF((PyObject *)owner);
}

static cache_object *checked_cache(PyObject *object) {
    cache_object *self = (cache_object *)object;
    hw_error error;
    if (!self->cache) {
        PyErr_SetString(PyExc_TypeError, "WeightCache.__init__ was not called");
        return NULL;
    }
    if (!hw_runtime_refuse_fork(&error)) {
        hw_py_raise(self->state, &error);
        return NULL;
    }
    release_sources(self);
    return self;
}

static bool parse_key(const cache_object *self, PyObject *object, hw_key *key) {
    if (!PyUnicode_CheckExact(object) && !PyUnicode_Check(object)) {
        PyErr_Format(PyExc_TypeError, "key must be a string, not %R", Py_TYPE(object));
        return false;
    }
    Py_ssize_t length = 0;
    const char *text = PyUnicode_AsUTF8AndSize(object, &length);
    if (!text)
        return false;
    *key = (hw_key){text, (size_t)length, (size_t)self->hash_text(object)};
    return true;
}

static PyObject *open_cache(PyObject *object, PyTypeObject *defining_class, PyObject *const *args,
                            size_t count, PyObject *keywords) {
    cache_object *self = (cache_object *)object;
    if (self->cache || count != 2 || keywords)
        return PyErr_Format(PyExc_TypeError, "a WeightCache can be initialised only once");
    long gpu = PyLong_AsLong(args[0]);
    size_t capacity = args[1] == Py_None ? SIZE_MAX : PyLong_AsSize_t(args[1]);
    if (PyErr_Occurred())
        return NULL;
    self->state = PyType_GetModuleState(defining_class);
    self->hash_text = (hashfunc)PyType_GetSlot(&PyUnicode_Type, Py_tp_hash);
    self->gpu = (int)gpu;
    self->cache = hw_weight_cache_create(self->gpu, capacity);
    return self->cache ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static void dealloc(PyObject *object) {
    const cache_object *self = (cache_object *)object;
    if (self->cache && !hw_runtime_forked()) {
        HW_WITHOUT_GIL(hw_weight_cache_stop(self->cache));
        release_sources(self);
        HW_WITHOUT_GIL(hw_weight_cache_destroy(self->cache));
    }
    PyTypeObject *type = Py_TYPE(object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

static PyObject *get(PyObject *object, PyObject *name) {
    const cache_object *self = checked_cache(object);
    hw_key key;
    if (!self || !parse_key(self, name, &key))
        return NULL;
    bool uploading = false;
    hw_tensor *tensor = hw_weight_cache_try_get(self->cache, key, &uploading);
    if (uploading) {
        HW_WITHOUT_GIL(tensor = hw_weight_cache_get(self->cache, key));
        release_sources(self);
    }
    return tensor ? hw_py_wrap(self->state, tensor) : Py_NewRef(Py_None);
}

static PyObject *load(PyObject *object, PyObject *args) {
    const cache_object *self = checked_cache(object);
    PyObject *name = NULL, *from = NULL;
    int replace = 0;
    hw_key key;
    hw_source source;
    if (!self || !PyArg_ParseTuple(args, "OOp", &name, &from, &replace) ||
        !parse_key(self, name, &key) || !hw_py_parse_source(self->state, from, &source))
        return NULL;
    hw_error error;
    hw_tensor *tensor = NULL;
    HW_WITHOUT_GIL(tensor = hw_weight_cache_load(self->cache, key, &source, replace, &error));
    return tensor ? hw_py_wrap(self->state, tensor) : hw_py_raise(self->state, &error);
}

static PyObject *mark_prefetched(PyObject *object, PyObject *name) {
    const cache_object *self = checked_cache(object);
    hw_key key;
    if (!self || !parse_key(self, name, &key))
        return NULL;
    return PyBool_FromLong(hw_weight_cache_mark_prefetched(self->cache, key));
}

static PyObject *prefetch(PyObject *object, PyObject *args) {
    const cache_object *self = checked_cache(object);
    PyObject *name = NULL, *from = NULL;
    hw_key key;
    hw_source source;
    if (!self || !PyArg_ParseTuple(args, "OO", &name, &from) || !parse_key(self, name, &key) ||
        !hw_py_parse_source(self->state, from, &source))
        return NULL;
    hw_error error;
    bool queued = false;
    if (!hw_weight_cache_prefetch(self->cache, key, &source, from, &queued, &error))
        return hw_py_raise(self->state, &error);
    if (queued)
        /* The prefetch may have finished by now. That is safe, because release_sources needs the
         * GIL, which this thread holds. */
        Py_INCREF(from);
    return Py_NewRef(Py_None);
}

static PyObject *clear(PyObject *object, PyObject *Py_UNUSED(unused)) {
    const cache_object *self = checked_cache(object);
    if (!self)
        return NULL;
    HW_WITHOUT_GIL(hw_weight_cache_clear(self->cache));
    release_sources(self);
    hw_error error;
    bool ok = false;
    HW_WITHOUT_GIL(ok = hw_device_trim(self->gpu, &error));
    return ok ? Py_NewRef(Py_None) : hw_py_raise(self->state, &error);
}

static PyObject *stop(PyObject *object, PyObject *Py_UNUSED(unused)) {
    const cache_object *self = checked_cache(object);
    if (!self)
        return NULL;
    HW_WITHOUT_GIL(hw_weight_cache_stop(self->cache));
    return Py_NewRef(Py_None);
}

static PyObject *stats(PyObject *object, PyObject *Py_UNUSED(unused)) {
    const cache_object *self = checked_cache(object);
    if (!self)
        return NULL;
    hw_weight_cache_stats s = hw_weight_cache_statistics(self->cache);
#define FIELD(name) #name, (long long)s.name
    return Py_BuildValue("{sLsLsLsLsLsLsLsLsL}", FIELD(hits), FIELD(misses), FIELD(uploads),
                         FIELD(uploaded_bytes), FIELD(evictions), FIELD(prefetch_failures),
                         FIELD(pending), FIELD(entries), FIELD(bytes));
#undef FIELD
}

static Py_ssize_t length(PyObject *object) {
    const cache_object *self = checked_cache(object);
    return self ? (Py_ssize_t)hw_weight_cache_statistics(self->cache).entries : -1;
}

static int contains(PyObject *object, PyObject *name) {
    const cache_object *self = checked_cache(object);
    hw_key key;
    return self && parse_key(self, name, &key) ? hw_weight_cache_contains(self->cache, key) : -1;
}

static PyMethodDef methods[] = {
    {"get", get, METH_O,
     "get($self, key, /)\n--\n\n"
     "Looks a weight up, and waits for it if it is being uploaded.\n\n"
     "Args:\n"
     "    key: The weight's name.\n\n"
     "Returns:\n"
     "    The CudaTensor, or None on a miss.\n\n"
     "Raises:\n"
     "    TypeError: `key` is not a string.\n"
     "    DeviceError: This process was forked after CUDA started.\n"},
    {"clear", clear, METH_NOARGS,
     "clear($self, /)\n--\n\n"
     "Removes every weight, cancels prefetches, and returns unused GPU memory to the driver.\n\n"
     "Tensors still referenced elsewhere stay valid. This synchronises the GPU.\n\n"
     "Raises:\n"
     "    DeviceError: A CUDA call failed, or this process was forked after CUDA started.\n"},
    {"_open", HW_METHOD(open_cache), METH_METHOD | METH_FASTCALL | METH_KEYWORDS, NULL},
    {"_load", load, METH_VARARGS, NULL},
    {"_mark_prefetched", mark_prefetched, METH_O, NULL},
    {"_prefetch", prefetch, METH_VARARGS, NULL},
    {"_stop", stop, METH_NOARGS, NULL},
    {"_stats", stats, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, (void *)dealloc},
    {Py_tp_methods, methods},
    {Py_sq_length, (void *)length},
    {Py_sq_contains, (void *)contains},
    {0, NULL},
};

PyType_Spec hw_py_cache_type = {
    .name = "hwcfg._tensor.Cache",
    .basicsize = sizeof(cache_object),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_BASETYPE,
    .slots = slots,
};

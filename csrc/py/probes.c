/* The probes for Python. Each takes a plan, (cpus, samples, sample_ns, timeout_ns, main_thread),
 * and runs without the GIL. */
#include "py/core.h"

#include <string.h>

#include "detect/features.h"
#include "probe/probe.h"
#include "py/convert.h"

#define PLAN_FORMAT "(O!LLLp)"
#define PLAN_FIELDS(call)                                                                          \
    &PyTuple_Type, &(call).cpus, &(call).count, &(call).sample_ns, &(call).timeout_ns,             \
        &(call).main_thread

typedef struct {
    PyObject *cpus;
    long long count, sample_ns, timeout_ns;
    int main_thread;
    int *numbers;
    hw_probe_plan plan;
    hw_samples samples;
    PyThreadState *state;
} probe_call;

static bool signal_raised(void *context) {
    probe_call *call = context;
    PyEval_RestoreThread(call->state);
    bool raised = PyErr_CheckSignals() < 0;
    call->state = PyEval_SaveThread();
    return raised;
}

/* Completes the plan and releases the GIL. */
static bool begin(probe_call *call) {
    Py_ssize_t threads = PyTuple_Size(call->cpus);
    call->numbers = PyMem_Calloc((size_t)threads, sizeof(int));
    if (!call->numbers) {
        PyErr_NoMemory();
        return false;
    }
    for (Py_ssize_t i = 0; i < threads; i++) {
        if (!PyArg_Parse(PyTuple_GetItem(call->cpus, i), "i", &call->numbers[i])) {
            PyMem_Free(call->numbers);
            return false;
        }
    }
    call->plan = (hw_probe_plan){
        .cpus = call->numbers,
        .threads = (int)threads,
        .samples = call->count,
        .sample_ns = call->sample_ns,
        .timeout_ns = call->timeout_ns,
        /* Only the main thread runs signal handlers. Any other thread that requested the GIL during
         * shutdown would be terminated while the probe's threads still use its stack. */
        .interrupted = call->main_thread ? signal_raised : NULL,
        .context = call,
    };
    call->state = PyEval_SaveThread();
    return true;
}

static PyObject *raise_for(hw_status status) {
    if (status == HW_INVALID)
        PyErr_SetString(PyExc_ValueError, "a probe's size or count is out of range");
    else if (status == HW_NO_MEMORY)
        PyErr_SetString(PyExc_MemoryError, "the system refused the probe's memory");
    else if (status == HW_DENIED)
        PyErr_SetString(PyExc_OSError, "the system refused to start the probe's threads");
    else if (status == HW_TIMED_OUT)
        PyErr_SetString(PyExc_TimeoutError, "the probe ran out of time; the machine is overloaded");
    else
        PyErr_SetString(PyExc_OSError, "the probe read or computed a wrong value");
    return NULL;
}

/* Takes the GIL back and builds the result. `streams` and `kernel` are what the probe's trial
 * chose, or 0 and NULL. */
static PyObject *finish(probe_call *call, hw_status status, int streams, const char *kernel) {
    PyEval_RestoreThread(call->state);
    PyMem_Free(call->numbers);
    if (PyErr_Occurred())
        return NULL;
    if (status != HW_OK)
        return raise_for(status);
    const hw_samples *samples = &call->samples;
    PyObject *kept = PyList_New(0);
    for (int i = 0; i < samples->kept_count; i++)
        hw_py_append(&kept, PyFloat_FromDouble(samples->kept[i]));
    return Py_BuildValue("{sNsdsdsLsLsOsisz}", "kept", kept, "least", samples->least, "most",
                         samples->most, "wall_ns", (long long)samples->wall_ns, "cpu_ns",
                         (long long)samples->cpu_ns, "pinned", samples->pinned ? Py_True : Py_False,
                         "streams", streams, "kernel", kernel);
}

static PyObject *read_kernels(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    hw_features features = hw_detect_live_features();
    PyObject *names = PyList_New(0);
    const hw_kernel *kernel;
    for (size_t i = 0; (kernel = hw_kernel_at(&features, i)) != NULL; i++)
        hw_py_append(&names, hw_py_string(kernel->name));
    return names;
}

static const hw_kernel *kernel_named(const char *name) {
    hw_features features = hw_detect_live_features();
    const hw_kernel *kernel;
    for (size_t i = 0; (kernel = hw_kernel_at(&features, i)) != NULL; i++) {
        if (strcmp(kernel->name, name) == 0)
            return kernel;
    }
    PyErr_Format(PyExc_ValueError, "this CPU has no read kernel '%s'", name);
    return NULL;
}

static PyObject *probe_bandwidth(PyObject *module, PyObject *args) {
    (void)module;
    probe_call call;
    const char *name;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, PLAN_FORMAT "sn", PLAN_FIELDS(call), &name, &size))
        return NULL;
    if (size < 0)
        return raise_for(HW_INVALID);
    const hw_kernel *kernel = kernel_named(name);
    if (!kernel || !begin(&call))
        return NULL;
    int streams = 0;
    hw_status status =
        hw_probe_bandwidth(&call.plan, kernel, (size_t)size, &call.samples, &streams);
    return finish(&call, status, streams, NULL);
}

/* The converter for PyArg_ParseTuple's "O&" from a format's name to this CPU's multipliers. */
static int multipliers_of(PyObject *dtype, void *result) {
    static const char *const names[] = {
        [HW_FLOAT32] = "float32", [HW_BFLOAT16] = "bfloat16", [HW_INT8] = "int8"};
    for (size_t i = 0; PyUnicode_Check(dtype) && i < HW_COUNT(names); i++) {
        if (PyUnicode_CompareWithASCIIString(dtype, names[i]) == 0) {
            hw_features features = hw_detect_live_features();
            *(hw_multipliers *)result = hw_multipliers_for(&features, (hw_number_format)i);
            return 1;
        }
    }
    PyErr_Format(PyExc_ValueError, "there are no kernels for the dtype %R", dtype);
    return 0;
}

static PyObject *compute_kernels(PyObject *module, PyObject *dtype) {
    (void)module;
    hw_multipliers found;
    if (!multipliers_of(dtype, &found))
        return NULL;
    PyObject *names = PyList_New(0);
    for (size_t i = 0; i < found.count; i++)
        hw_py_append(&names, hw_py_string(found.usable[i]->name));
    return Py_BuildValue("(Nz)", names, found.unmeasured);
}

static PyObject *probe_compute(PyObject *module, PyObject *args) {
    (void)module;
    probe_call call;
    hw_multipliers found;
    Py_ssize_t first, count;
    if (!PyArg_ParseTuple(args, PLAN_FORMAT "O&nn", PLAN_FIELDS(call), multipliers_of, &found,
                          &first, &count))
        return NULL;
    if (first < 0 || count < 1 || count > (Py_ssize_t)found.count - first)
        return raise_for(HW_INVALID);
    if (!begin(&call))
        return NULL;
    const hw_multiplier *const *candidates = found.usable + first;
    size_t chosen = 0;
    hw_status status =
        hw_probe_compute(&call.plan, candidates, (size_t)count, &call.samples, &chosen);
    return finish(&call, status, 0, candidates[chosen]->name);
}

static PyObject *probe_latency(PyObject *module, PyObject *args) {
    (void)module;
    probe_call call;
    Py_ssize_t size, line;
    if (!PyArg_ParseTuple(args, PLAN_FORMAT "nn", PLAN_FIELDS(call), &size, &line))
        return NULL;
    if (size < 0 || line < 0)
        return raise_for(HW_INVALID);
    if (!begin(&call))
        return NULL;
    hw_status status = hw_probe_latency(&call.plan, (size_t)size, (size_t)line, &call.samples);
    return finish(&call, status, 0, NULL);
}

static PyObject *probe_ping_pong(PyObject *module, PyObject *args) {
    (void)module;
    probe_call call;
    int spin;
    long long rounds;
    if (!PyArg_ParseTuple(args, PLAN_FORMAT "pL", PLAN_FIELDS(call), &spin, &rounds) ||
        !begin(&call))
        return NULL;
    hw_status status = hw_probe_ping_pong(&call.plan, spin, rounds, &call.samples);
    return finish(&call, status, 0, NULL);
}

PyMethodDef hw_py_probe_methods[] = {
    {"read_kernels", read_kernels, METH_NOARGS, "The read kernels that run here, widest first."},
    {"probe_bandwidth", probe_bandwidth, METH_VARARGS, "Samples of read bandwidth in GB/s."},
    {"compute_kernels", compute_kernels, METH_O, "A dtype's kernels, and a unit that they omit."},
    {"probe_compute", probe_compute, METH_VARARGS, "Samples of arithmetic in GFLOP/s."},
    {"probe_latency", probe_latency, METH_VARARGS, "Samples of load latency in nanoseconds."},
    {"probe_ping_pong", probe_ping_pong, METH_VARARGS, "Samples of a round trip in microseconds."},
    {NULL, NULL, 0, NULL},
};

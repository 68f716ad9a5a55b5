/* Reports what a GPU is doing as a tuple. These calls have no deadline, so Python makes them on a
 * thread that it can abandon. */
#include "py/core.h"

#include "detect/nvml_usage.h"
#include "py/convert.h"
#include "py/root.h"

typedef struct {
    int number, slice, part;
    hw_gpu_usage usage;
} usage_query;

static PyObject *pid_list(const hw_gpu_usage *usage) {
    if (usage->process_count == HW_UNKNOWN)
        return Py_NewRef(Py_None);
    PyObject *pids = PyList_New(0);
    for (int64_t i = 0; pids && i < usage->process_count; i++)
        hw_py_append(&pids, PyLong_FromUnsignedLong(usage->pids[i]));
    return pids;
}

static PyObject *usage_tuple(const hw_gpu_usage *usage) {
    return Py_BuildValue("iNNNNNNN", usage->error, hw_py_number(usage->busy_percent),
                         hw_py_number(usage->memory_bytes), hw_py_number(usage->power_mw),
                         hw_py_number(usage->slowdowns), hw_py_number(usage->energy_mj),
                         hw_py_number(usage->ecc_uncorrected), pid_list(usage));
}

static PyObject *nvml_usage(PyObject *Py_UNUSED(module), PyObject *arguments) {
    usage_query query;
    if (!PyArg_ParseTuple(arguments, "iii", &query.number, &query.slice, &query.part))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    hw_nvml_usage((unsigned)query.number, query.slice, (hw_gpu_usage_part)query.part, &query.usage);
    PyEval_RestoreThread(thread);
    return usage_tuple(&query.usage);
}

static void read_amd_usage(hw_root *root, void *context) {
    usage_query *query = context;
    hw_decode_amd_usage(root, query->number, (hw_gpu_usage_part)query->part, &query->usage);
}

static PyObject *amd_usage(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source;
    usage_query query;
    if (!PyArg_ParseTuple(arguments, "Oii", &source, &query.number, &query.part) ||
        !hw_py_with_root(source, read_amd_usage, &query))
        return NULL;
    return usage_tuple(&query.usage);
}

PyMethodDef hw_py_gpu_usage_methods[] = {
    {"nvml_usage", nvml_usage, METH_VARARGS, NULL},
    {"amd_usage", amd_usage, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

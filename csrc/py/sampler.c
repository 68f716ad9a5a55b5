/* hwcfg._core.Sampler, which _core.pyi describes. Only one thread may use an instance. */
#include "py/core.h"

#include <stdlib.h>
#include <string.h>

#include "py/convert.h"
#include "watch/sampler.h"

typedef struct {
    PyObject ob_base;
    hw_sampler *sampler;
} sampler_object;

static double seconds_of(int64_t ns) {
    int64_t ms = ns / HW_MS;
    return (double)ms / 1000;
}

static PyObject *create(PyTypeObject *type, PyObject *Py_UNUSED(arguments),
                        PyObject *Py_UNUSED(keywords)) {
    sampler_object *self = (sampler_object *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->sampler = calloc(1, sizeof *self->sampler);
    if (!self->sampler) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    hw_sampler_begin(self->sampler);
    return (PyObject *)self;
}

static void destroy(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    hw_sampler *sampler = ((sampler_object *)self)->sampler;
    if (sampler)
        hw_sampler_free(sampler);
    free(sampler);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* Returns the sampler if it follows a job, or NULL with an exception set. */
static hw_sampler *following(PyObject *self) {
    hw_sampler *sampler = ((sampler_object *)self)->sampler;
    if (sampler->tree.root)
        return sampler;
    PyErr_SetString(PyExc_RuntimeError, "call follow() first");
    return NULL;
}

static bool read_role_signs(PyObject *variables, const char *worker_name, hw_role_signs *signs) {
    hw_text_copy(hw_text_of(worker_name), signs->worker_name, sizeof signs->worker_name);
    Py_ssize_t count = PyTuple_Size(variables);
    if (count > HW_MAX_RANK_VARIABLES) {
        PyErr_SetString(PyExc_ValueError, "too many rank variables");
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        const char *names[2];
        if (!PyArg_ParseTuple(PyTuple_GetItem(variables, i), "sz", &names[0], &names[1]))
            return false;
        for (int j = 0; j < 2; j++)
            hw_text_copy(hw_text_of(names[j]), signs->rank_variables[i][j],
                         sizeof signs->rank_variables[i][j]);
    }
    signs->rank_variable_count = (int)count;
    return true;
}

static PyObject *follow(PyObject *self, PyObject *arguments) {
    hw_sampler *sampler = ((sampler_object *)self)->sampler;
    int pid, supervisor_pid;
    PyObject *variables;
    const char *worker_name;
    if (!PyArg_ParseTuple(arguments, "iiO!s", &pid, &supervisor_pid, &PyTuple_Type, &variables,
                          &worker_name))
        return NULL;
    if (sampler->kept_root.backend)
        return PyErr_Format(PyExc_RuntimeError, "a Sampler follows only one job");
    if (!read_role_signs(variables, worker_name, &sampler->tree.signs))
        return NULL;
    hw_status status = hw_sampler_follow(sampler, pid, supervisor_pid);
    if (status == HW_FAILED)
        return PyErr_Format(PyExc_OSError, "the system would not let hwcfg wait for processes");
    return PyUnicode_FromString(status == HW_OK       ? "found"
                                : status == HW_ABSENT ? "gone"
                                                      : "denied");
}

static PyObject *wake_on_input(PyObject *self, PyObject *arguments) {
    const hw_sampler *sampler = following(self);
    int descriptor, wanted;
    if (!sampler || !PyArg_ParseTuple(arguments, "ip", &descriptor, &wanted))
        return NULL;
    hw_os_wait_for_input(&sampler->tree.waiter, descriptor, wanted);
    return Py_NewRef(Py_None);
}

static PyObject *now(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    return PyFloat_FromDouble(seconds_of(hw_sampler_now_ns(((sampler_object *)self)->sampler)));
}

static PyObject *wait_until(PyObject *self, PyObject *argument) {
    static const char *const reasons[] = {"time", "death", "input", "signal"};
    hw_sampler *sampler = following(self);
    double seconds = sampler ? PyFloat_AsDouble(argument) : 0;
    if (PyErr_Occurred())
        return NULL;
    /* The limit of a day keeps the milliseconds of a wait within an int. */
    double most = seconds_of(hw_sampler_now_ns(sampler)) + 86400;
    int64_t until_ns = seconds > 0 ? (int64_t)((seconds < most ? seconds : most) * 1e9) : 0;
    PyThreadState *thread = PyEval_SaveThread();
    hw_wake wake = hw_sampler_wait(sampler, until_ns);
    PyEval_RestoreThread(thread);
    return PyUnicode_FromString(reasons[wake]);
}

static PyObject *system_tuple(const hw_system_sample *system) {
    PyObject *list = PyList_New(0);
#define APPEND(name) hw_py_append(&list, hw_py_number(system->name));
    HW_SYSTEM_FIELDS(APPEND)
#undef APPEND
    return list;
}

static PyObject *disk_rows(const hw_disks *disks) {
    PyObject *rows = PyList_New(0);
    for (int i = 0; i < disks->count; i++) {
        const hw_space *space = &disks->at[i].space;
        if (disks->at[i].is_watched && disks->at[i].is_readable)
            hw_py_append(&rows, Py_BuildValue("iLLN", i, (long long)space->total_bytes,
                                              (long long)space->free_bytes,
                                              hw_py_number(space->free_inodes)));
    }
    return rows;
}

/* Writes a count and a comma, many times as quickly as snprintf would. */
static char *write_count(char *out, int64_t value) {
    char digits[20];
    int count = 0;
    for (uint64_t rest = value > 0 ? (uint64_t)value : 0; count == 0 || rest > 0; rest /= 10)
        digits[count++] = (char)('0' + rest % 10);
    while (count > 0)
        *out++ = digits[--count];
    *out++ = ',';
    return out;
}

/* Python objects for every number would cost more than reading the numbers did. */
static PyObject *processes_json(const hw_tree *tree) {
    size_t row_bytes = 20 * sizeof(hw_process_sample) / sizeof(int64_t) + 2;
    char *text = malloc((size_t)tree->count * row_bytes + 2), *out = text;
    if (!text)
        return PyErr_NoMemory();
    *out++ = '[';
    for (int i = 0; i < tree->count; i++) {
        const hw_process *process = tree->at[i];
        if (process->has_ended || !process->sample.state)
            continue;
        *out++ = '[';
#define WRITE(name) out = write_count(out, process->sample.name);
        HW_PROCESS_FIELDS(WRITE)
#undef WRITE
        out[-1] = ']';
        *out++ = ',';
    }
    out -= out[-1] == ',';
    *out++ = ']';
    PyObject *json = PyBytes_FromStringAndSize(text, out - text);
    free(text);
    return json;
}

static PyObject *text_of(const char *string) {
    return PyUnicode_DecodeUTF8(string, (Py_ssize_t)strlen(string), "backslashreplace");
}

static void append_process_events(PyObject **events, hw_process *process) {
    long long id = process->sample.id;
    if (process->needs_report)
        hw_py_append(events, Py_BuildValue(
                                 "s(LdLNNNNNN)", "process", id, seconds_of(process->seen_ns),
                                 (long long)process->pid, hw_py_number(process->parent_id),
                                 text_of(process->stat.name), hw_py_number(process->rank),
                                 hw_py_number(process->rank_source),
                                 PyBool_FromLong(process->stat.forked), text_of(process->program)));
    if (process->has_ended && !process->is_exit_reported)
        hw_py_append(events, Py_BuildValue("s(LdN)", "exit", id, seconds_of(process->exit_ns),
                                           hw_py_number(process->exit_status)));
    process->needs_report = false;
    process->is_exit_reported = process->has_ended;
}

static void append_unallocated(void *events, int64_t pid, int64_t size, int64_t modified) {
    hw_py_append(events, Py_BuildValue("s(LLL)", "unallocated", (long long)pid, (long long)size,
                                       (long long)modified));
}

static PyObject *new_events(hw_sampler *sampler) {
    PyObject *events = PyList_New(0);
    for (int i = 0; i < sampler->tree.count; i++)
        append_process_events(&events, sampler->tree.at[i]);
    for (int i = 0; i < sampler->disks.count; i++) {
        hw_disk *disk = &sampler->disks.at[i];
        if (disk->needs_report)
            hw_py_append(&events, Py_BuildValue("s(iNN)", "disk", i, text_of(disk->mount_point),
                                                PyBool_FromLong(disk->is_written)));
        disk->needs_report = false;
    }
    hw_sampler_find_shortages(sampler, append_unallocated, &events);
    if (sampler->tree.overflowed)
        hw_py_append(&events, Py_BuildValue("s(i)", "overflow", HW_MAX_PROCESSES));
    if (sampler->tree.may_miss_exits)
        hw_py_append(&events, Py_BuildValue("s()", "no-pidfd"));
    sampler->tree.overflowed = sampler->tree.may_miss_exits = false;
    return events;
}

static PyObject *sample(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    hw_sampler *sampler = following(self);
    if (!sampler)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    hw_sampler_sample(sampler);
    PyEval_RestoreThread(thread);
    return Py_BuildValue("dNNNN", seconds_of(sampler->sampled_ns), system_tuple(&sampler->system),
                         disk_rows(&sampler->disks), processes_json(&sampler->tree),
                         new_events(sampler));
}

static PyMethodDef methods[] = {
    {"follow", follow, METH_VARARGS, NULL}, {"wake_on_input", wake_on_input, METH_VARARGS, NULL},
    {"now", now, METH_NOARGS, NULL},        {"wait_until", wait_until, METH_O, NULL},
    {"sample", sample, METH_NOARGS, NULL},  {NULL, NULL, 0, NULL},
};
static PyType_Slot slots[] = {{Py_tp_new, (void *)create},
                              {Py_tp_dealloc, (void *)destroy},
                              {Py_tp_methods, methods},
                              {0, NULL}};
static PyType_Spec spec = {.name = "hwcfg._core.Sampler",
                           .basicsize = sizeof(sampler_object),
                           .flags = Py_TPFLAGS_DEFAULT,
                           .slots = slots};

/* The class is made on demand, since every import of hwcfg would otherwise pay for it. */
static PyObject *new_sampler(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return hw_py_instance_of(&spec);
}

PyMethodDef hw_py_sampler_methods[] = {
    {"new_sampler", new_sampler, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

/* The _core functions with which `hwcfg run` starts and supervises a job. */
#include "py/core.h"

#include <errno.h>
#include <stdlib.h>

#include "os/supervisor.h"

/* Returns an array to free(), which ends with NULL and points into the tuple's bytes objects. */
static char **strings_of(PyObject *tuple) {
    Py_ssize_t count = PyTuple_Size(tuple);
    char **strings = calloc((size_t)count + 1, sizeof *strings);
    if (!strings)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; strings && i < count; i++) {
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(tuple, i), &strings[i], NULL) < 0) {
            free(strings);
            return NULL;
        }
    }
    return strings;
}

static PyObject *start_as_supervisor(const char *path, char **arguments, char **environment) {
    hw_supervisor_enter();
    /* A Ctrl-C that Python has noted must be raised now, and not once the job is running. */
    if (PyErr_CheckSignals() < 0) {
        hw_supervisor_leave();
        return NULL;
    }
    hw_started_job job = hw_supervisor_start_job(path, arguments, environment);
    if (!job.fork_error && !job.exec_error)
        return PyLong_FromLong(job.pid);
    hw_supervisor_leave();
    if (job.fork_error)
        return PyLong_FromLong(-job.fork_error);
    errno = job.exec_error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *start_job(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    PyObject *words, *variables;
    if (!PyArg_ParseTuple(arguments, "yO!O!", &path, &PyTuple_Type, &words, &PyTuple_Type,
                          &variables))
        return NULL;
    char **command = strings_of(words);
    char **environment = command ? strings_of(variables) : NULL;
    PyObject *result = environment ? start_as_supervisor(path, command, environment) : NULL;
    free(command);
    free(environment);
    return result;
}

static PyObject *set_process_title(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *title;
    if (!PyArg_ParseTuple(arguments, "s", &title))
        return NULL;
    hw_process_set_title(title);
    return Py_NewRef(Py_None);
}

static PyObject *start_signal_witness(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int job, supervisor;
    hw_witness_pipes pipes;
    if (!PyArg_ParseTuple(arguments, "iiii", &job, &supervisor, &pipes.questions, &pipes.answers))
        return NULL;
    return PyBool_FromLong(hw_witness_start(job, supervisor, pipes));
}

/* Nothing that goes wrong in the callback may keep the supervisor from following the job. */
static void call_with_status(void *callback, int status) {
    PyGILState_STATE lock = PyGILState_Ensure();
    Py_XDECREF(PyObject_CallFunction(callback, "i", status));
    PyErr_Clear();
    PyGILState_Release(lock);
}

static PyObject *supervise(PyObject *Py_UNUSED(module), PyObject *arguments) {
    hw_supervision given = {.on_watcher_lost = call_with_status};
    PyObject *callback;
    if (!PyArg_ParseTuple(arguments, "i(iiiii)O", &given.job, &given.watcher,
                          &given.witness.questions, &given.witness.answers, &given.events,
                          &given.finished, &callback))
        return NULL;
    given.context = callback;
    PyThreadState *thread = PyEval_SaveThread();
    int status = hw_supervise(&given);
    PyEval_RestoreThread(thread);
    return PyLong_FromLong(status);
}

static PyObject *die_of_signal(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int number;
    if (!PyArg_ParseTuple(arguments, "i", &number))
        return NULL;
    hw_process_die_of(number);
    return Py_NewRef(Py_None);
}

PyMethodDef hw_py_supervisor_methods[] = {
    {"start_job", start_job, METH_VARARGS, NULL},
    {"set_process_title", set_process_title, METH_VARARGS, NULL},
    {"start_signal_witness", start_signal_witness, METH_VARARGS, NULL},
    {"supervise", supervise, METH_VARARGS, NULL},
    {"die_of_signal", die_of_signal, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

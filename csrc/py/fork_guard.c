#include "py/fork_guard.h"

#include "os/atomic.h"
#include "os/platform.h"
#include "os/thread.h"
#include "py/convert.h"

/* A driver can hang, and that must not stop the program from forking. */
#define MAX_WAIT_NS INT64_C(5000000000)
#define POLL_NS 1000000
#define ONE_FORK (INT64_C(1) << 32)

/* The number of threads inside the guard, plus ONE_FORK per forking thread. One word holds both, so
 * a thread that enters and one that forks cannot miss each other. */
static hw_atomic counts;
static HW_THREAD_LOCAL int depth;
static HW_THREAD_LOCAL bool forking;

static void let_others_run(void) {
    PyThreadState *thread = PyEval_SaveThread();
    hw_sleep_ns(POLL_NS);
    PyEval_RestoreThread(thread);
}

static PyObject *enter(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(nothing)) {
    while (depth == 0 && hw_atomic_add(&counts, 1) >= ONE_FORK && !forking) {
        hw_atomic_add(&counts, -1);
        let_others_run();
    }
    depth++;
    return Py_NewRef(Py_None);
}

static PyObject *leave(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(exception)) {
    if (--depth == 0)
        hw_atomic_add(&counts, -1);
    return Py_NewRef(Py_None);
}

static PyObject *before_fork(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(nothing)) {
    forking = true;
    hw_atomic_add(&counts, ONE_FORK);
    int64_t deadline = hw_clock_ns() + MAX_WAIT_NS;
    while (hw_atomic_load(&counts) % ONE_FORK > (depth > 0) && hw_clock_ns() < deadline)
        let_others_run();
    return Py_NewRef(Py_None);
}

static PyObject *in_parent(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(nothing)) {
    /* A fork that began before this module was imported added nothing. */
    if (forking)
        hw_atomic_add(&counts, -ONE_FORK);
    forking = false;
    return Py_NewRef(Py_None);
}

static PyObject *in_child(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(nothing)) {
    hw_atomic_store(&counts, depth > 0);
    forking = false;
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"__enter__", enter, METH_NOARGS, NULL},
    {"__exit__", leave, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0, NULL}};
static PyType_Spec spec = {
    .name = "hwcfg._core.ForkGuard", .flags = Py_TPFLAGS_DEFAULT, .slots = slots};

static PyMethodDef hooks[] = {
    {"before", before_fork, METH_NOARGS, NULL},
    {"after_in_parent", in_parent, METH_NOARGS, NULL},
    {"after_in_child", in_child, METH_NOARGS, NULL},
};

static bool register_hooks(void) {
    PyObject *os = PyImport_ImportModule("os");
    PyObject *function = os ? PyObject_GetAttrString(os, "register_at_fork") : NULL;
    PyObject *keywords = function ? PyDict_New() : NULL;
    for (size_t i = 0; keywords && i < HW_COUNT(hooks); i++) {
        PyObject *hook = PyCFunction_New(&hooks[i], NULL);
        if (!hook || PyDict_SetItemString(keywords, hooks[i].ml_name, hook) < 0)
            Py_CLEAR(keywords);
        Py_XDECREF(hook);
    }
    PyObject *answer = hw_py_call_by_keyword(function, keywords);
    bool registered = answer != NULL;
    Py_XDECREF(os);
    Py_XDECREF(function);
    Py_XDECREF(answer);
    return registered;
}

int hw_py_add_fork_guard(PyObject *module) {
    PyObject *guard = hw_py_instance_of(&spec);
    bool ok = guard && PyModule_AddObjectRef(module, "no_fork", guard) == 0 &&
              (HW_OS == HW_WINDOWS || register_hooks());
    Py_XDECREF(guard);
    return ok ? 0 : -1;
}

#include "py/fact_records.h"

#include <stdbool.h>
#include <string.h>

#include "base/status.h"
#include "py/convert.h"

/* X(name, annotation, meaning). The annotation also decides the default; see add_default. */
// clang-format off
#define CACHE_FIELDS(X)                                                                            \
    X(kind, "str", "\"l1d\", \"l1i\", \"l2\", \"l3\" or \"l4\".")                                  \
    X(size_bytes, "int", "The size of one such cache.")                                               \
    X(line_bytes, "int | None", "The size of a cache line.")                                       \
    X(instances, "int | None", "How many such caches the machine has.")

#define CPU_FIELDS(X)                                                                              \
    X(arch, "str | None", "As Linux's `uname -m` spells it, on every OS: \"x86_64\", \"aarch64\".") \
    X(vendor, "str | None", "The vendor string, such as \"GenuineIntel\".")                        \
    X(name, "str | None", "The brand string.")                                                     \
    X(family, "int | None", "The family number, as Linux prints it.")                              \
    X(model, "int | None", "The model number, as Linux prints it.")                                \
    X(features, "frozenset[str]", "What the CPU has and the OS enables, by Linux's flag names.")   \
    X(logical, "int | None", "The machine's online hardware threads.")                             \
    X(physical, "int | None", "The machine's online cores.")                                       \
    X(packages, "int | None", "The machine's sockets.")                                            \
    X(numa_nodes, "int | None", "The machine's NUMA nodes.")                                       \
    X(performance_cores, "int | None", "The cores that are not efficiency cores.")                 \
    X(caches, "tuple[Cache, ...]", "One Cache for each kind and size.")                            \
    X(affinity, "tuple[int, ...] | None", "The CPUs that this process may run on, sorted.")        \
    X(quota, "float | None", "The tightest CPU quota on this process, in CPUs; None for none.")    \
    X(usable, "int | None", "Threads worth starting: the lesser of the affinity and the quota.")

#define MEMORY_FIELDS(X)                                                                           \
    X(total_bytes, "int | None", "The host's RAM.")                                                \
    X(available_bytes, "int | None", "How much of that the host can still allocate.")              \
    X(limit_bytes, "int | None", "The tightest cgroup or job limit, if below the total.")  \
    X(usable_bytes, "int | None", "The most that this process may use, under all its limits.")     \
    X(usable_available_bytes, "int | None", "How much more this process can take now.")            \
    X(shm_bytes, "int | None", "The size of /dev/shm; None where it has no limit.")
// clang-format on

#define AS_ANNOTATION(name, annotation, meaning) {#name, annotation},
#define AS_ENTRY(name, annotation, meaning) "    " #name ": " meaning "\n"
#define DOCSTRING(summary, fields, example)                                                        \
    summary "\n\nAttributes:\n" fields(AS_ENTRY) "\nExample:\n    >>> import hwcfg\n" example

typedef struct {
    const char *name, *doc;
    /* The list ends at the first entry without a name. */
    struct {
        const char *name, *annotation;
    } fields[16];
} record_class;

static const record_class CLASSES[] = {
    {"Cache",
     DOCSTRING("All of a machine's caches of one kind and size.", CACHE_FIELDS,
               "    >>> sizes = {cache.kind: cache.size_bytes for cache in hwcfg.cpu().caches}\n"),
     {CACHE_FIELDS(AS_ANNOTATION)}},
    {"Cpu",
     DOCSTRING("The machine's CPUs and this process's share of them. What is unknown is None.",
               CPU_FIELDS,
               "    >>> cpu = hwcfg.cpu()\n"
               "    >>> cpu.usable <= len(cpu.affinity)\n"
               "    True\n"),
     {CPU_FIELDS(AS_ANNOTATION)}},
    {"Memory",
     DOCSTRING("The host's memory and this process's share of it. What is unknown is None.",
               MEMORY_FIELDS,
               "    >>> memory = hwcfg.memory()\n"
               "    >>> memory.usable_bytes <= memory.total_bytes\n"
               "    True\n"),
     {MEMORY_FIELDS(AS_ANNOTATION)}},
};

/* Sets dict[name] and releases `value`, which may be NULL. */
static bool set_item(PyObject *dict, const char *name, PyObject *value) {
    bool ok = value && PyDict_SetItemString(dict, name, value) == 0;
    Py_XDECREF(value);
    return ok;
}

/* A fact defaults to "unknown": None if it is optional, and otherwise empty if it is a collection.
 * Any other field is required. */
static bool add_default(PyObject *attributes, const char *name, const char *annotation) {
    if (strstr(annotation, "| None"))
        return set_item(attributes, name, Py_NewRef(Py_None));
    if (strstr(annotation, "frozenset["))
        return set_item(attributes, name, PyFrozenSet_New(NULL));
    if (strstr(annotation, "tuple["))
        return set_item(attributes, name, PyTuple_New(0));
    return true;
}

static PyObject *class_attributes(const record_class *cls) {
    PyObject *annotations = PyDict_New();
    /* Pickles name the public module, so that they outlive any private one. */
    PyObject *attributes = Py_BuildValue("{ss ss sN}", "__module__", "hwcfg", "__doc__", cls->doc,
                                         "__annotations__", annotations);
    for (size_t i = 0; attributes && i < HW_COUNT(cls->fields) && cls->fields[i].name; i++) {
        const char *name = cls->fields[i].name, *annotation = cls->fields[i].annotation;
        if (!set_item(annotations, name, PyUnicode_FromString(annotation)) ||
            !add_default(attributes, name, annotation))
            Py_CLEAR(attributes);
    }
    return attributes;
}

int hw_py_add_fact_records(PyObject *module) {
    PyObject *base = PyObject_GetAttrString(module, "Record");
    bool ok = base != NULL;
    for (const record_class *cls = CLASSES; ok && cls < CLASSES + HW_COUNT(CLASSES); cls++) {
        PyObject *made = PyObject_CallFunction((PyObject *)&PyType_Type, "s(O)N", cls->name, base,
                                               class_attributes(cls));
        ok = made && PyModule_AddObjectRef(module, cls->name, made) == 0;
        Py_XDECREF(made);
    }
    Py_XDECREF(base);
    return ok ? 0 : -1;
}

PyObject *hw_py_fact_record(PyObject *module, const char *name, PyObject *fields) {
    PyObject *key = fields ? PyUnicode_InternFromString(name) : NULL;
    PyObject *cls = key ? PyObject_GetAttr(module, key) : NULL;
    Py_XDECREF(key);
    PyObject *record = cls ? hw_py_call_by_keyword(cls, Py_NewRef(fields)) : NULL;
    Py_XDECREF(cls);
    Py_XDECREF(fields);
    return record;
}

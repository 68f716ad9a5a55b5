/* _core's facts about the CPUs, the memory and the host. */
#include "py/core.h"

#include <stdlib.h>

#include "decode/limits.h"
#include "decode/slurm.h"
#include "detect/machine.h"
#include "detect/registers.h"
#include "os/host.h"
#include "py/convert.h"
#include "py/fact_records.h"
#include "py/gpus.h"
#include "py/root.h"

typedef struct {
    hw_cpuid parsed;
    const hw_cpuid *dump;
    union {
        hw_cpu cpu;
        hw_host host;
    };
} query;

static bool parse_dump(PyObject *contents, hw_cpuid *cpuid) {
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(contents, &data, &size) < 0)
        return false;
    if (hw_cpuid_parse(cpuid, (hw_text){data, (size_t)size}))
        return true;
    PyErr_SetString(PyExc_ValueError,
                    "no line for leaf 0 as 'cpuid -r' prints it, in ASCII or UTF-8");
    return false;
}

/* The arguments are a root and the contents of a CPUID dump or None. */
static bool run_query(PyObject *arguments, void (*work)(hw_root *, void *), query *asked) {
    PyObject *root, *contents;
    if (!PyArg_ParseTuple(arguments, "OO", &root, &contents))
        return false;
    asked->dump = contents == Py_None ? NULL : &asked->parsed;
    if (asked->dump && !parse_dump(contents, &asked->parsed))
        return false;
    return hw_py_with_root(root, work, asked);
}

static PyObject *check_cpuid_dump(PyObject *Py_UNUSED(module), PyObject *contents) {
    hw_cpuid cpuid;
    return parse_dump(contents, &cpuid) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *build_caches(PyObject *module, const hw_cpu *cpu) {
    static const char *const kinds[HW_CACHE_KINDS] = {"l1d", "l1i", "l2", "l3", "l4"};
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < cpu->cache_count; i++) {
        const hw_cache *cache = &cpu->caches[i];
        PyObject *fields = Py_BuildValue("{ss sN sN sN}", "kind", kinds[cache->kind], "size_bytes",
                                         hw_py_number(cache->size_bytes), "line_bytes",
                                         hw_py_number(cache->line_bytes), "instances",
                                         hw_py_number(cache->instances));
        hw_py_append(&list, hw_py_fact_record(module, "Cache", fields));
    }
    PyObject *caches = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return caches;
}

static PyObject *build_features(const hw_features *features) {
    PyObject *text = PyUnicode_DecodeUTF8(features->names, (Py_ssize_t)features->size, "replace");
    PyObject *names = text ? PyUnicode_Split(text, NULL, -1) : NULL;
    PyObject *set = names ? PyFrozenSet_New(names) : NULL;
    Py_XDECREF(text);
    Py_XDECREF(names);
    return set;
}

static PyObject *build_cpu(PyObject *module, const hw_cpu *cpu) {
    PyObject *caches = build_caches(module, cpu);
    if (!caches)
        return NULL;
    bool has_affinity = hw_idset_next(&cpu->affinity, 0) >= 0;
    // clang-format off
    return hw_py_fact_record(module, "Cpu", Py_BuildValue(
        "{sN sN sN sN sN sN sN sN sN sN sN sN sN sN sN}",
        "arch", hw_py_string(cpu->arch),
        "vendor", hw_py_string(cpu->vendor),
        "name", hw_py_string(cpu->name),
        "family", hw_py_number(cpu->family),
        "model", hw_py_number(cpu->model),
        "features", build_features(&cpu->features),
        "logical", hw_py_number(cpu->logical),
        "physical", hw_py_number(cpu->physical),
        "packages", hw_py_number(cpu->packages),
        "numa_nodes", hw_py_number(cpu->numa_nodes),
        "performance_cores", hw_py_number(cpu->performance_cores),
        "caches", caches,
        "affinity", has_affinity ? hw_py_ids(&cpu->affinity) : Py_NewRef(Py_None),
        "quota", cpu->quota > 0 ? PyFloat_FromDouble(cpu->quota) : Py_NewRef(Py_None),
        "usable", hw_py_number(hw_cpu_usable(cpu))));
    // clang-format on
}

static PyObject *build_places(PyObject *Py_UNUSED(module), const hw_cpu *cpu) {
    static const hw_place unknown = {.core = -1, .package = -1, .node = -1};
    PyObject *list = PyList_New(0);
    HW_FOR_EACH_ID(id, &cpu->affinity) {
        const hw_place *place = hw_cpu_place(cpu, id);
        place = place ? place : &unknown;
        hw_py_append(&list,
                     Py_BuildValue("{si sN sN sN sN}", "cpu", id, "core", hw_py_number(place->core),
                                   "package", hw_py_number(place->package), "node",
                                   hw_py_number(place->node), "efficiency",
                                   PyBool_FromLong(place->efficiency)));
    }
    return list;
}

static void detect_cpu(hw_root *root, void *context) {
    query *asked = context;
    hw_detect_cpu(root, asked->dump, &asked->cpu);
}

static PyObject *ask_about_cpu(PyObject *module, PyObject *arguments,
                               PyObject *(*build)(PyObject *, const hw_cpu *)) {
    query asked;
    hw_cpu_init(&asked.cpu);
    bool found = run_query(arguments, detect_cpu, &asked);
    /* Under the GIL, so that no Python thread changes the environment or forks meanwhile. */
    if (found && PyTuple_GetItem(arguments, 0) == Py_None)
        hw_os_add_openmp_places(&asked.cpu.affinity);
    PyObject *answer = found ? build(module, &asked.cpu) : NULL;
    hw_cpu_free(&asked.cpu);
    return answer;
}

static PyObject *cpu(PyObject *module, PyObject *arguments) {
    return ask_about_cpu(module, arguments, build_cpu);
}

static PyObject *placement(PyObject *module, PyObject *arguments) {
    return ask_about_cpu(module, arguments, build_places);
}

static void read_cpuset(hw_root *root, void *result) {
    hw_linux_cpuset(root, result);
}

static PyObject *cpuset(PyObject *Py_UNUSED(module), PyObject *root) {
    hw_idset cpus;
    if (!hw_py_with_root(root, read_cpuset, &cpus))
        return NULL;
    return hw_idset_next(&cpus, 0) >= 0 ? hw_py_ids(&cpus) : Py_NewRef(Py_None);
}

/* Call it under the GIL, so that no Python thread changes the environment meanwhile. */
static hw_text variable(const char *name) {
    return hw_text_of(getenv(name));
}

static PyObject *slurm_grant(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return hw_py_number(hw_slurm_grant(variable));
}

typedef struct {
    int64_t live_grant;
    bool ask_driver;
    hw_memory found;
} memory_query;

static void detect_memory(hw_root *root, void *context) {
    memory_query *query = context;
    query->found = hw_detect_memory(root, query->ask_driver);
    hw_detect_job_memory(root, query->live_grant, &query->found);
}

/* If the GPU driver times out, the first pass's figures are used, which are the lower ones. */
static bool ask_about_memory(PyObject *root, hw_memory *found) {
    memory_query query = {.live_grant = hw_slurm_grant(variable)};
    if (!hw_py_with_root(root, detect_memory, &query))
        return false;
    query.ask_driver = query.found.needs_driver;
    if (query.ask_driver &&
        hw_py_ask_driver(root, detect_memory, &query, sizeof query) == HW_FAILED)
        return false;
    *found = query.found;
    return true;
}

static PyObject *memory(PyObject *module, PyObject *root) {
    hw_memory found;
    if (!ask_about_memory(root, &found))
        return NULL;
    // clang-format off
    return hw_py_fact_record(module, "Memory", Py_BuildValue(
        "{sN sN sN sN sN sN}",
        "total_bytes", hw_py_number(found.total),
        "available_bytes", hw_py_number(found.available),
        "limit_bytes", hw_py_number(found.limit),
        "usable_bytes", hw_py_number(found.usable),
        "usable_available_bytes", hw_py_number(found.usable_available),
        "shm_bytes", hw_py_number(found.shm)));
    // clang-format on
}

static PyObject *memory_limits(PyObject *Py_UNUSED(module), PyObject *root) {
    hw_memory found;
    if (!ask_about_memory(root, &found))
        return NULL;
    return Py_BuildValue("{sN sN sN sN}", "shared_bytes", hw_py_number(found.shared), "own_bytes",
                         hw_py_number(found.own), "huge_page_bytes", hw_py_number(found.huge_pages),
                         "gpu_node_bytes", hw_py_number(found.cards));
}

static PyObject *resident_available(PyObject *Py_UNUSED(module), PyObject *root) {
    hw_memory found;
    if (!ask_about_memory(root, &found))
        return NULL;
    return hw_py_number(found.resident_available);
}

static void detect_host(hw_root *root, void *context) {
    query *asked = context;
    hw_detect_host(root, asked->dump, &asked->host);
}

static PyObject *host(PyObject *Py_UNUSED(module), PyObject *arguments) {
    query asked;
    if (!run_query(arguments, detect_host, &asked))
        return NULL;
    // clang-format off
    return Py_BuildValue(
        "{sN sN sN sN sN}",
        "os_release", hw_py_string(asked.host.release),
        "max_clock_mhz", hw_py_number(asked.host.max_clock_mhz),
        "hypervisor", hw_py_string(asked.host.hypervisor),
        "container", hw_py_string(asked.host.container),
        "system_identity", hw_py_string(asked.host.identity));
    // clang-format on
}

static void read_throttling(hw_root *root, void *result) {
    *(int64_t *)result = hw_linux_throttled_ns(root);
}

static PyObject *throttled_ns(PyObject *Py_UNUSED(module), PyObject *root) {
    int64_t ns;
    return hw_py_with_root(root, read_throttling, &ns) ? hw_py_number(ns) : NULL;
}

static PyObject *registers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    hw_registers live;
    hw_registers_fetch(&live);
    PyObject *leaves = PyList_New(0);
    for (int i = 0; i < live.cpuid.count; i++) {
        const hw_cpuid_leaf *entry = &live.cpuid.leaves[i];
        const uint32_t *values = entry->registers;
        hw_py_append(&leaves, Py_BuildValue("(IIIIII)", entry->leaf, entry->subleaf, values[HW_EAX],
                                            values[HW_EBX], values[HW_ECX], values[HW_EDX]));
    }
    typedef unsigned long long word;
    return Py_BuildValue("N{sK sK sK sK}", leaves, "xcr0", (word)live.xcr0, "hwcap",
                         (word)live.host.hwcap[0], "hwcap2", (word)live.host.hwcap[1], "midr",
                         (word)live.host.midr);
}

PyMethodDef hw_py_fact_methods[] = {
    {"cpu", cpu, METH_VARARGS, NULL},
    {"cpuset", cpuset, METH_O, NULL},
    {"host", host, METH_VARARGS, NULL},
    {"check_cpuid_dump", check_cpuid_dump, METH_O, NULL},
    {"memory", memory, METH_O, NULL},
    {"memory_limits", memory_limits, METH_O, NULL},
    {"placement", placement, METH_VARARGS, NULL},
    {"registers", registers, METH_NOARGS, NULL},
    {"resident_available", resident_available, METH_O, NULL},
    {"slurm_grant", slurm_grant, METH_NOARGS, NULL},
    {"throttled_ns", throttled_ns, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

/* The PCI tree and the binding of threads, for Python. */
#include "py/core.h"

#include "decode/last_cache.h"
#include "decode/xgmi.h"
#include "detect/machine.h"
#include "detect/nvlink.h"
#include "os/binding.h"
#include "os/host.h"
#include "py/convert.h"
#include "py/gpus.h"
#include "py/root.h"

/* GPUs and adapters together, with room for a thousand virtual functions. */
#define MAX_DEVICES 2048
/* Every ordered pair of 64 GPUs. */
#define MAX_PEERS 4096

typedef struct {
    hw_cpu cpu;
    int32_t caches[HW_MAX_IDS];
} cpu_layout;

static void detect_layout(hw_root *root, void *result) {
    cpu_layout *layout = result;
    hw_detect_cpu(root, NULL, &layout->cpu);
    hw_sysfs_last_caches(root, &layout->cpu.online, layout->caches);
}

static PyObject *build_layout(const cpu_layout *layout) {
    const hw_cpu *cpu = &layout->cpu;
    PyObject *places = PyList_New(0);
    HW_FOR_EACH_ID(id, &cpu->online) {
        const hw_place *place = hw_cpu_place(cpu, id);
        hw_py_append(&places, Py_BuildValue("iiiiN", id, place->node, layout->caches[id],
                                            place->core, PyBool_FromLong(place->efficiency)));
    }
    return Py_BuildValue("NdN", hw_py_ids(&cpu->affinity), cpu->quota, places);
}

static PyObject *layout(PyObject *Py_UNUSED(module), PyObject *root) {
    cpu_layout *found = PyMem_Malloc(sizeof *found);
    if (!found)
        return PyErr_NoMemory();
    hw_cpu_init(&found->cpu);
    bool detected = hw_py_with_root(root, detect_layout, found);
    if (detected && root == Py_None)
        hw_os_add_openmp_places(&found->cpu.affinity);
    PyObject *answer = detected ? build_layout(found) : NULL;
    hw_cpu_free(&found->cpu);
    PyMem_Free(found);
    return answer;
}

static PyObject *bind_process(PyObject *Py_UNUSED(module), PyObject *numbers) {
    hw_idset cpus = {0};
    for (Py_ssize_t i = 0; !PyErr_Occurred() && i < PyTuple_Size(numbers); i++)
        hw_idset_add(&cpus, PyLong_AsLongLong(PyTuple_GetItem(numbers, i)));
    if (PyErr_Occurred())
        return NULL;
    /* With the GIL held, no Python thread can start another meanwhile. */
    hw_status status = hw_os_bind_process(&cpus);
    return status == HW_ABSENT ? Py_NewRef(Py_None) : PyBool_FromLong(status == HW_OK);
}

static PyObject *build_address(hw_pci_address address) {
    char text[HW_PCI_TEXT];
    hw_pci_format(address, text);
    return hw_py_string(text);
}

static PyObject *build_addresses(const hw_pci_address *addresses, int count) {
    PyObject *list = PyList_New(0);
    for (int i = 0; i < count; i++)
        hw_py_append(&list, build_address(addresses[i]));
    return list;
}

/* A converter for "O&". None and malformed text both give an unknown address. */
static int parse_address(PyObject *text, void *address) {
    Py_ssize_t size = 0;
    const char *data = text == Py_None ? "" : PyUnicode_AsUTF8AndSize(text, &size);
    if (data)
        *(hw_pci_address *)address = hw_pci_parse((hw_text){data, (size_t)size});
    return data != NULL;
}

typedef struct {
    Py_ssize_t count;
    hw_pci_place *at;
} place_list;

static void locate_all(hw_root *root, void *context) {
    const place_list *places = context;
    for (hw_pci_place *place = places->at; place < places->at + places->count; place++)
        hw_pci_locate(root, place->address, place);
}

static PyObject *build_place(const place_list *places, const hw_pci_place *place, bool one_node) {
    static const char *const classes[] = {"X", "PIX", "PXB", "PHB", "NODE", "SYS", NULL};
    PyObject *distances = PyList_New(0);
    for (const hw_pci_place *other = places->at; other < places->at + places->count; other++)
        hw_py_append(&distances,
                     hw_py_string(classes[hw_pci_distance_between(place, other, one_node)]));
    return Py_BuildValue("{sN sN sN}", "numa_node", hw_py_number(place->numa_node), "bridges",
                         place->depth > 0 ? build_addresses(place->path, place->depth - 1)
                                          : Py_NewRef(Py_None),
                         "distances", distances);
}

static PyObject *pci_places(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *root, *addresses;
    int one_node;
    if (!PyArg_ParseTuple(arguments, "OO!p", &root, &PyTuple_Type, &addresses, &one_node))
        return NULL;
    place_list places = {.count = PyTuple_Size(addresses)};
    places.at = PyMem_Calloc((size_t)places.count, sizeof *places.at);
    if (!places.at)
        return PyErr_NoMemory();
    bool parsed = true;
    for (Py_ssize_t i = 0; parsed && i < places.count; i++)
        parsed = parse_address(PyTuple_GetItem(addresses, i), &places.at[i].address);
    PyObject *list = parsed && hw_py_with_root(root, locate_all, &places) ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; list && i < places.count; i++)
        hw_py_append(&list, build_place(&places, &places.at[i], one_node));
    PyMem_Free(places.at);
    return list;
}

typedef struct {
    hw_pci_address address, found[MAX_DEVICES];
    int count;
} kind_query;

static void find_same_kind(hw_root *root, void *context) {
    kind_query *query = context;
    query->count = hw_pci_same_kind(root, query->address, query->found, MAX_DEVICES);
}

static PyObject *pci_same_kind(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *root;
    kind_query query;
    if (!PyArg_ParseTuple(arguments, "OO&", &root, parse_address, &query.address) ||
        !hw_py_with_root(root, find_same_kind, &query))
        return NULL;
    return build_addresses(query.found, query.count);
}

typedef struct {
    int count;
    hw_rdma_adapter at[MAX_DEVICES];
} adapter_list;

static void find_adapters(hw_root *root, void *result) {
    adapter_list *adapters = result;
    adapters->count = hw_pci_rdma_adapters(root, adapters->at, MAX_DEVICES);
}

static PyObject *pci_adapters(PyObject *Py_UNUSED(module), PyObject *root) {
    adapter_list *adapters = PyMem_Malloc(sizeof *adapters);
    if (!adapters)
        return PyErr_NoMemory();
    PyObject *list = hw_py_with_root(root, find_adapters, adapters) ? PyList_New(0) : NULL;
    for (const hw_rdma_adapter *at = adapters->at; list && at < adapters->at + adapters->count;
         at++)
        hw_py_append(&list, Py_BuildValue("NNN", hw_py_string(at->name), build_address(at->address),
                                          build_address(at->physical_function)));
    PyMem_Free(adapters);
    return list;
}

typedef struct {
    bool known;
    int count;
    struct {
        hw_pci_address from, to;
        int64_t links;
    } at[MAX_PEERS];
} peer_list;

static void add_peer(void *context, hw_pci_address from, hw_pci_address to, int64_t links) {
    peer_list *peers = context;
    if (peers->count == MAX_PEERS)
        return;
    peers->at[peers->count].from = from;
    peers->at[peers->count].to = to;
    peers->at[peers->count++].links = links;
}

static PyObject *build_peers(const peer_list *peers) {
    if (!peers->known)
        return Py_NewRef(Py_None);
    PyObject *list = PyList_New(0);
    for (int i = 0; i < peers->count; i++)
        hw_py_append(&list, Py_BuildValue("NNN", build_address(peers->at[i].from),
                                          build_address(peers->at[i].to),
                                          hw_py_number(peers->at[i].links)));
    return list;
}

static PyObject *list_peers(PyObject *root, void (*find)(hw_root *, void *)) {
    peer_list *peers = PyMem_Calloc(1, sizeof *peers);
    if (!peers)
        return PyErr_NoMemory();
    hw_status status = hw_py_ask_driver(root, find, peers, sizeof *peers);
    PyObject *answer = status == HW_FAILED ? NULL : build_peers(peers);
    PyMem_Free(peers);
    return answer;
}

static void find_xgmi_peers(hw_root *root, void *peers) {
    ((peer_list *)peers)->known = hw_decode_xgmi(root, add_peer, peers);
}

static PyObject *xgmi_peers(PyObject *Py_UNUSED(module), PyObject *root) {
    return list_peers(root, find_xgmi_peers);
}

static void find_nvlink_peers(hw_root *Py_UNUSED(root), void *peers) {
    ((peer_list *)peers)->known = hw_nvlink_peers(add_peer, peers);
}

static PyObject *nvlink_peers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return list_peers(Py_None, find_nvlink_peers);
}

PyMethodDef hw_py_topology_methods[] = {
    {"bind_process", bind_process, METH_O, NULL},
    {"cpu_layout", layout, METH_O, NULL},
    {"nvlink_peers", nvlink_peers, METH_NOARGS, NULL},
    {"pci_adapters", pci_adapters, METH_O, NULL},
    {"pci_places", pci_places, METH_VARARGS, NULL},
    {"pci_same_kind", pci_same_kind, METH_VARARGS, NULL},
    {"xgmi_peers", xgmi_peers, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

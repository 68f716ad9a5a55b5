/* Reports the health of the GPUs and the network as dicts and lists. */
#include "py/core.h"

#include "decode/rdma.h"
#include "detect/health.h"
#include "os/files.h"
#include "os/network.h"
#include "os/process.h"
#include "py/convert.h"
#include "py/gpus.h"
#include "py/root.h"

/* Stores `value`, which may be NULL, and releases it. On failure, clears `*dict`. */
static void put(PyObject **dict, const char *key, PyObject *value) {
    if (*dict && (!value || PyDict_SetItemString(*dict, key, value) < 0))
        Py_CLEAR(*dict);
    Py_XDECREF(value);
}

static PyObject *flag(int64_t value) {
    return value == HW_UNKNOWN ? Py_NewRef(Py_None) : PyBool_FromLong(value != 0);
}

static PyObject *health_dict(const hw_gpu_health *health) {
    PyObject *dict = PyDict_New();
#define PUT_FLAG(name) put(&dict, #name, flag(health->name));
#define PUT_NUMBER(name) put(&dict, #name, hw_py_number(health->name));
#define PUT_WORD(name) put(&dict, #name, hw_py_string(health->name));
    HW_HEALTH_FACTS(PUT_FLAG, PUT_NUMBER, PUT_WORD)
    put(&dict, "vbios", hw_py_string(health->vbios));
    return dict;
}

typedef struct {
    int number, validate_inforom;
    hw_gpu_health health;
} health_query;

/* Returns None if the driver timed out. */
static PyObject *ask(PyObject *source, void (*read)(hw_root *, void *), health_query *query) {
    hw_status status = hw_py_ask_driver(source, read, query, sizeof *query);
    if (status == HW_TIMED_OUT)
        return Py_NewRef(Py_None);
    return status == HW_OK ? health_dict(&query->health) : NULL;
}

static void read_nvml_health(hw_root *Py_UNUSED(root), void *context) {
    health_query *query = context;
    query->health = hw_nvml_health((unsigned)query->number, query->validate_inforom);
}

static PyObject *nvml_health(PyObject *Py_UNUSED(module), PyObject *arguments) {
    health_query query = {0};
    if (!PyArg_ParseTuple(arguments, "ip", &query.number, &query.validate_inforom))
        return NULL;
    return ask(Py_None, read_nvml_health, &query);
}

static void read_amd_health(hw_root *root, void *context) {
    health_query *query = context;
    query->health = hw_decode_amd_health(root, query->number);
}

static PyObject *amd_health(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source;
    health_query query = {0};
    if (!PyArg_ParseTuple(arguments, "Oi", &source, &query.number))
        return NULL;
    return ask(source, read_amd_health, &query);
}

static void find_nvswitch(hw_root *root, void *found) {
    *(bool *)found = hw_decode_has_nvswitch(root);
}

static PyObject *has_nvswitch(PyObject *Py_UNUSED(module), PyObject *source) {
    bool found;
    return hw_py_with_root(source, find_nvswitch, &found) ? PyBool_FromLong(found) : NULL;
}

static PyObject *cuda_prove(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int ordinal;
    if (!PyArg_ParseTuple(arguments, "i", &ordinal))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    hw_cuda_proof proof = hw_cuda_prove(ordinal);
    PyEval_RestoreThread(thread);
    PyObject *dict = PyDict_New();
    put(&dict, "failed_call", hw_py_string(proof.failed_call));
    put(&dict, "code", PyLong_FromLong(proof.code));
    put(&dict, "fault", hw_py_fault_name(hw_cuda_driver_fault(proof.code)));
    put(&dict, "card_fault", hw_py_string(hw_cuda_card_fault(proof.code)));
    put(&dict, "intact", PyBool_FromLong(proof.intact));
    return dict;
}

static PyObject *port_dict(const hw_rdma_port *port) {
    PyObject *dict = PyDict_New();
    put(&dict, "adapter", hw_py_string(port->adapter));
    put(&dict, "port", hw_py_number(port->port));
    put(&dict, "model", hw_py_string(port->model));
    put(&dict, "board", hw_py_string(port->board));
    put(&dict, "state", hw_py_string(port->state));
    put(&dict, "physical_state", hw_py_string(port->physical_state));
    put(&dict, "link_layer", hw_py_string(port->link_layer));
    put(&dict, "rate_mbps", hw_py_number(port->rate_mbps));
    put(&dict, "virtual_function", PyBool_FromLong(port->virtual_function));
    put(&dict, "can_open", flag(port->can_open));
#define PUT_COUNTER(folder, file) put(&dict, #file, hw_py_number(port->file));
    HW_RDMA_COUNTERS(PUT_COUNTER)
    return dict;
}

/* A container can have a device's file and still be denied the device. */
static void read_ports(hw_root *root, void *context) {
    hw_rdma_ports *ports = context;
    hw_decode_rdma_ports(root, ports);
    for (hw_rdma_port *port = ports->at; root->live && port < ports->at + ports->count; port++) {
        if (port->can_open == true) {
            char path[64];
            snprintf(path, sizeof path, "/dev/infiniband/uverbs%d", (int)port->device_number);
            port->can_open = hw_os_device_access(path) == HW_OK;
        }
    }
}

static PyObject *rdma_ports(PyObject *Py_UNUSED(module), PyObject *source) {
    hw_rdma_ports *ports = PyMem_Malloc(sizeof *ports);
    if (!ports)
        return PyErr_NoMemory();
    PyObject *list = hw_py_with_root(source, read_ports, ports) ? PyList_New(0) : NULL;
    for (int i = 0; list && i < ports->count; i++)
        hw_py_append(&list, port_dict(&ports->at[i]));
    PyMem_Free(ports);
    return list;
}

/* NCCL reaches every adapter through this library, which it looks for under both names. */
static PyObject *has_verbs_library(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    char reason[256];
    return PyBool_FromLong(hw_library_open("libibverbs.so.1", reason, sizeof reason) ||
                           hw_library_open("libibverbs.so", reason, sizeof reason));
}

static void add_interface(void *list, const char *name, int ip_version) {
    hw_py_append(list, Py_BuildValue("Ni", hw_py_string(name), ip_version));
}

static PyObject *interfaces(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *list = PyList_New(0);
    if (!list || hw_os_interfaces(add_interface, (void *)&list))
        return list;
    Py_DECREF(list);
    return Py_NewRef(Py_None);
}

PyMethodDef hw_py_health_methods[] = {
    {"nvml_health", nvml_health, METH_VARARGS, NULL},
    {"amd_health", amd_health, METH_VARARGS, NULL},
    {"has_nvswitch", has_nvswitch, METH_O, NULL},
    {"cuda_prove", cuda_prove, METH_VARARGS, NULL},
    {"rdma_ports", rdma_ports, METH_O, NULL},
    {"has_verbs_library", has_verbs_library, METH_NOARGS, NULL},
    {"interfaces", interfaces, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

/* Lists the GPUs of NVML, the CUDA driver and AMD's KFD as dicts. hwcfg._gpu chooses among them. */
#include "py/gpus.h"

#include <stdlib.h>
#include <string.h>

#include "decode/accelerators.h"
#include "decode/gpu_mask.h"
#include "decode/kfd.h"
#include "decode/torch_archs.h"
#include "detect/backends.h"
#include "detect/gpus.h"
#include "detect/nvml.h"
#include "detect/watchdog.h"
#include "os/platform.h"
#include "py/convert.h"
#include "py/core.h"
#include "py/root.h"

#define TIMEOUT_VARIABLE "HWCFG_GPU_TIMEOUT"
#define DEFAULT_SECONDS 30.0
#define MAX_SECONDS 86400
/* The limit is per vendor. A server has a few hundred PCI devices for each Intel processor. */
#define MAX_PCI_DEVICES 16384
/* This is PyBUF_WRITE, which the stable ABI has no name for before Python 3.11. */
#define WRITABLE 0x200

/* On failure, returns a negative number with an exception set. */
static double timeout_seconds(void) {
    const char *value = getenv(TIMEOUT_VARIABLE);
    hw_text text = hw_text_trim(hw_text_of(value ? value : ""));
    if (text.size == 0)
        return DEFAULT_SECONDS;
    PyObject *string = PyUnicode_DecodeFSDefaultAndSize(text.data, (Py_ssize_t)text.size);
    if (!string)
        return -1;
    PyObject *number = PyFloat_FromString(string);
    double seconds = number ? PyFloat_AsDouble(number) : -1;
    if (!(seconds > 0 && seconds <= MAX_SECONDS)) {
        PyErr_Clear();
        PyErr_Format(PyExc_ValueError,
                     "%s must be a number of seconds above 0 and up to %d, not %R",
                     TIMEOUT_VARIABLE, MAX_SECONDS, string);
        seconds = -1;
    }
    Py_XDECREF(number);
    Py_DECREF(string);
    return seconds;
}

static PyObject *gpu_timeout(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    double seconds = timeout_seconds();
    return seconds < 0 ? NULL : PyFloat_FromDouble(seconds);
}

static bool signal_raised(void *thread) {
    PyEval_RestoreThread(thread);
    bool raised = PyErr_CheckSignals() < 0;
    PyEval_SaveThread();
    return raised;
}

/* Set on a thread whose owner watches the time itself. A driver that hangs then holds that one
 * thread, however often it is asked. */
static HW_THREAD_LOCAL bool has_no_deadline;

static PyObject *drop_gpu_deadline(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    has_no_deadline = true;
    return Py_NewRef(Py_None);
}

static hw_status watch(PyObject *source, hw_watched_call call) {
    if (source != Py_None || has_no_deadline)
        return hw_py_with_root(source, call.work, call.data) ? HW_OK : HW_FAILED;
    double seconds = timeout_seconds();
    if (seconds < 0)
        return HW_FAILED;
    call.timeout_ns = (int64_t)(seconds * 1e9);
    call.interrupted = signal_raised;
    call.context = PyEval_SaveThread();
    hw_status status = hw_watchdog_run(&call);
    PyEval_RestoreThread(call.context);
    if (status == HW_NO_MEMORY)
        PyErr_NoMemory();
    return PyErr_Occurred() ? HW_FAILED : status;
}

hw_status hw_py_ask_driver(PyObject *source, void (*work)(hw_root *root, void *data), void *data,
                           size_t size) {
    return watch(source, (hw_watched_call){.work = work, .data = data, .size = size});
}

PyObject *hw_py_fault_name(hw_gpu_fault fault) {
#define FAULT_NAME(constant, name) name,
    static const char *const names[] = {NULL, HW_GPU_FAULTS(FAULT_NAME)};
    return hw_py_string(names[fault]);
}

static PyObject *flag(int64_t value) {
    return value == HW_UNKNOWN ? Py_NewRef(Py_None) : PyBool_FromLong(value != 0);
}

static PyObject *capability(const hw_gpu *gpu) {
    if (gpu->major == HW_UNKNOWN)
        return Py_NewRef(Py_None);
    return Py_BuildValue("ii", (int)gpu->major, (int)gpu->minor);
}

static PyObject *gpu_dict(const hw_gpu *gpu, hw_gpu_fault fault) {
    /* clang-format off */
    return Py_BuildValue(
        "{sNsNsNsNsNsNsNsNsNsNsNsNsNsNsNsNsNsNsi}",
        "name", hw_py_string(gpu->name),
        "uuid", hw_py_string(gpu->uuid),
        "pci_bus_id", hw_py_string(gpu->pci_bus_id),
        "numa_node", hw_py_number(gpu->numa_node),
        "total_bytes", hw_py_number(gpu->total_bytes),
        "free_bytes", hw_py_number(gpu->free_bytes),
        "compute_capability", capability(gpu),
        "arch", hw_py_string(gpu->arch),
        "bf16", flag(gpu->bf16),
        "tf32", flag(gpu->tf32),
        "fp8", flag(gpu->fp8),
        "unified_memory", flag(gpu->unified_memory),
        "mig", flag(gpu->mig),
        "mig_mode", flag(gpu->mig_mode),
        "device_id", hw_py_number(gpu->device_id),
        "reported_units", hw_py_number(gpu->units),
        "number", hw_py_number(gpu->number),
        "fault", hw_py_fault_name(fault),
        "error", gpu->error);
    /* clang-format on */
}

/* The list is large and mostly unused, so the thread that fills it allocates it. */
typedef struct listing {
    int (*fill)(const struct listing *request, hw_root *root);
    hw_gpu_fault (*fault_of)(int code);
    char library[HW_MAX_PATH];
    int code;
    hw_gpu_list *list;
} listing;

static int list_nvml(const listing *request, hw_root *root) {
    int code = hw_nvml_start(request->library);
    return code == 0 ? hw_nvml_list(root, request->list) : code;
}

static int list_driver(const listing *request, hw_root *root) {
    return hw_cuda_driver_list(root, request->list);
}

static int list_amd(const listing *request, hw_root *root) {
    hw_amd_list(root, request->list);
    return 0;
}

static void fill_listing(hw_root *root, void *data) {
    listing *request = data;
    request->list = malloc(sizeof *request->list);
    if (request->list) {
        hw_gpu_list_clear(request->list);
        request->code = request->fill(request, root);
    }
}

static void free_listing(void *data) {
    free(((listing *)data)->list);
}

/* A NULL list means that the driver timed out. */
static PyObject *listing_dict(const listing *result) {
    const hw_gpu_list *list = result->list;
    PyObject *gpus = PyList_New(0);
    for (int i = 0; gpus && list && i < list->count; i++)
        hw_py_append(&gpus, gpu_dict(&list->at[i], result->fault_of(list->at[i].error)));
    /* clang-format off */
    return Py_BuildValue(
        "{sNsisNsNsN}",
        "fault", hw_py_fault_name(list ? result->fault_of(result->code) : HW_FAULT_TIMED_OUT),
        "code", result->code,
        "gpus", gpus,
        "driver_version", hw_py_string(list ? list->driver_version : NULL),
        "cuda_version", hw_py_number(list ? list->cuda_version : HW_UNKNOWN));
    /* clang-format on */
}

static PyObject *finish_listing(listing *request, hw_status status) {
    if (status == HW_OK && !request->list)
        return PyErr_NoMemory();
    PyObject *answer = status == HW_FAILED ? NULL : listing_dict(request);
    free_listing(request);
    return answer;
}

static PyObject *watched_listing(PyObject *source, listing *request) {
    hw_watched_call call = {
        .work = fill_listing, .data = request, .size = sizeof *request, .discard = free_listing};
    return finish_listing(request, watch(source, call));
}

static PyObject *nvml_libraries(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyObject *names = PyList_New(0);
    char name[HW_MAX_PATH];
    for (int attempt = 0; names && hw_nvml_candidate(attempt, name); attempt++)
        hw_py_append(&names, PyBytes_FromString(name));
    return names;
}

static PyObject *nvml_gpus(PyObject *Py_UNUSED(module), PyObject *library) {
    const char *name = PyBytes_AsString(library);
    if (!name)
        return NULL;
    listing request = {.fill = list_nvml, .fault_of = hw_nvml_fault};
    hw_text_copy(hw_text_of(name), request.library, sizeof request.library);
    return watched_listing(Py_None, &request);
}

/* This runs in a child process, whose parent enforces the timeout. */
static PyObject *cuda_driver_gpus(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    listing request = {.fill = list_driver, .fault_of = hw_cuda_driver_fault};
    bool ran = hw_py_with_root(Py_None, fill_listing, &request);
    return finish_listing(&request, ran ? HW_OK : HW_FAILED);
}

static PyObject *amd_gpus(PyObject *Py_UNUSED(module), PyObject *source) {
    return watched_listing(source, &(listing){.fill = list_amd, .fault_of = hw_amd_fault});
}

static PyObject *cuda_driver_fault(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyThreadState *thread = PyEval_SaveThread();
    int code = hw_cuda_driver_check();
    PyEval_RestoreThread(thread);
    return hw_py_fault_name(hw_cuda_driver_fault(code));
}

static void find_vendors(hw_root *root, void *result) {
    *(hw_gpu_vendors *)result = hw_find_gpu_vendors(root);
}

static PyObject *gpu_vendors(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    hw_gpu_vendors found;
    if (!hw_py_with_root(Py_None, find_vendors, &found))
        return NULL;
    PyObject *names = PyList_New(0);
    for (int i = 0; i < found.count; i++)
        hw_py_append(&names, PyUnicode_FromString(found.names[i]));
    return names;
}

static PyObject *backend_packages(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyObject *pairs = PyList_New(0);
#define ADD(package, kind) hw_py_append(&pairs, Py_BuildValue("ss", package, kind));
    HW_BACKEND_PACKAGES(ADD)
#undef ADD
    return pairs;
}

/* Python's import skips an entry of sys.path that is not a path, and so does this. */
static bool entry_has_backend(PyObject *entry, bool or_cuda) {
    PyObject *bytes;
    if (!PyUnicode_FSConverter(entry, (void *)&bytes)) {
        PyErr_Clear();
        return false;
    }
    const char *folder = PyBytes_AsString(bytes);
    PyThreadState *thread = PyEval_SaveThread();
    bool found = hw_folder_has_backend(*folder ? folder : ".", or_cuda);
    PyEval_RestoreThread(thread);
    Py_DECREF(bytes);
    return found;
}

static PyObject *has_backend(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *path;
    int or_cuda;
    if (!PyArg_ParseTuple(arguments, "Op", &path, &or_cuda))
        return NULL;
    /* This is a copy, since another thread may change the list during the search. */
    PyObject *entries = PySequence_Tuple(path);
    if (!entries)
        return NULL;
    bool found = false;
    for (Py_ssize_t i = 0; !found && i < PyTuple_Size(entries); i++)
        found = entry_has_backend(PyTuple_GetItem(entries, i), or_cuda);
    Py_DECREF(entries);
    return PyBool_FromLong(found);
}

typedef struct {
    int vendor, count;
    bool listed;
    struct {
        int64_t device, kind;
    } at[MAX_PCI_DEVICES];
} pci_query;

static void note_device(void *context, int64_t device, int64_t kind) {
    pci_query *query = context;
    if (query->count < MAX_PCI_DEVICES) {
        query->at[query->count].device = device;
        query->at[query->count++].kind = kind;
    }
}

static void scan_pci(hw_root *root, void *context) {
    pci_query *query = context;
    query->listed = hw_pci_devices_of(root, query->vendor, note_device, query);
}

static PyObject *device_list(const pci_query *query) {
    if (!query->listed)
        return Py_NewRef(Py_None);
    PyObject *devices = PyList_New(0);
    for (int i = 0; devices && i < query->count; i++)
        hw_py_append(&devices, Py_BuildValue("NN", hw_py_number(query->at[i].device),
                                             hw_py_number(query->at[i].kind)));
    return devices;
}

static PyObject *pci_devices(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source;
    int vendor;
    if (!PyArg_ParseTuple(arguments, "Oi", &source, &vendor))
        return NULL;
    pci_query *query = malloc(sizeof *query);
    if (!query)
        return PyErr_NoMemory();
    query->vendor = vendor;
    query->count = 0;
    PyObject *devices = hw_py_with_root(source, scan_pci, query) ? device_list(query) : NULL;
    free(query);
    return devices;
}

static void find_dxg(hw_root *root, void *found) {
    *(bool *)found = hw_has_dxg(root);
}

static PyObject *has_dxg(PyObject *Py_UNUSED(module), PyObject *source) {
    bool found = false;
    return hw_py_with_root(source, find_dxg, &found) ? PyBool_FromLong(found) : NULL;
}

typedef struct {
    int amd, number;
    hw_gpu_state state;
} state_query;

static void read_state(hw_root *root, void *context) {
    state_query *query = context;
    query->state = query->amd ? hw_decode_drm_state(root, query->number)
                              : hw_nvml_state((unsigned)query->number);
}

static PyObject *gpu_state(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source;
    state_query query = {.state = HW_UNKNOWN_GPU_STATE};
    if (!PyArg_ParseTuple(arguments, "Opi", &source, &query.amd, &query.number) ||
        hw_py_ask_driver(source, read_state, &query, sizeof query) == HW_FAILED)
        return NULL;
    const hw_gpu_state *state = &query.state;
    return Py_BuildValue("{sNsNsNsN}", "vbios", hw_py_string(state->vbios), "performance_level",
                         hw_py_string(state->performance_level), "core_mhz",
                         hw_py_number(state->core_mhz), "memory_mhz",
                         hw_py_number(state->memory_mhz));
}

static PyObject *apply_gpu_mask(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *mask, *names;
    int rocr;
    if (!PyArg_ParseTuple(arguments, "SO!p", &mask, &PyTuple_Type, &names, &rocr))
        return NULL;
    hw_text uuids[HW_MAX_GPUS];
    int count = 0;
    for (; count < HW_MAX_GPUS && count < PyTuple_Size(names); count++) {
        PyObject *name = PyTuple_GetItem(names, count);
        Py_ssize_t size = 0;
        const char *data = name == Py_None ? "" : PyUnicode_AsUTF8AndSize(name, &size);
        if (!data)
            return NULL;
        uuids[count] = (hw_text){data, (size_t)size};
    }
    hw_text text = {PyBytes_AsString(mask), (size_t)PyBytes_Size(mask)};
    hw_gpu_choice choice;
    (rocr ? hw_decode_rocr_mask : hw_decode_cuda_mask)(text, uuids, count, &choice);
    PyObject *positions = PyList_New(0);
    for (int i = 0; positions && i < choice.count; i++)
        hw_py_append(&positions, PyLong_FromLong(choice.at[i]));
    return positions;
}

static size_t read_binary(void *file, uint64_t offset, char *buffer, size_t size) {
    if (PyErr_Occurred())
        return 0;
    PyObject *moved = PyObject_CallMethod(file, "seek", "K", (unsigned long long)offset);
    PyObject *view = moved ? PyMemoryView_FromMemory(buffer, (Py_ssize_t)size, WRITABLE) : NULL;
    PyObject *count = view ? PyObject_CallMethod(file, "readinto", "O", view) : NULL;
    Py_ssize_t got = count ? PyLong_AsSsize_t(count) : -1;
    Py_XDECREF(moved);
    Py_XDECREF(view);
    Py_XDECREF(count);
    return got < 0 || (size_t)got > size ? 0 : (size_t)got;
}

static PyObject *torch_arch_list(PyObject *Py_UNUSED(module), PyObject *file) {
    char list[HW_MAX_ARCH_LIST];
    bool found = hw_decode_torch_archs(&(hw_binary_file){read_binary, file}, list);
    return PyErr_Occurred() ? NULL : hw_py_string(found ? list : NULL);
}

PyMethodDef hw_py_gpu_methods[] = {
    {"gpu_vendors", gpu_vendors, METH_NOARGS, NULL},
    {"backend_packages", backend_packages, METH_NOARGS, NULL},
    {"has_backend", has_backend, METH_VARARGS, NULL},
    {"gpu_timeout", gpu_timeout, METH_NOARGS, NULL},
    {"drop_gpu_deadline", drop_gpu_deadline, METH_NOARGS, NULL},
    {"nvml_libraries", nvml_libraries, METH_NOARGS, NULL},
    {"nvml_gpus", nvml_gpus, METH_O, NULL},
    {"cuda_driver_fault", cuda_driver_fault, METH_NOARGS, NULL},
    {"cuda_driver_gpus", cuda_driver_gpus, METH_NOARGS, NULL},
    {"amd_gpus", amd_gpus, METH_O, NULL},
    {"pci_devices", pci_devices, METH_VARARGS, NULL},
    {"has_dxg", has_dxg, METH_O, NULL},
    {"gpu_state", gpu_state, METH_VARARGS, NULL},
    {"apply_gpu_mask", apply_gpu_mask, METH_VARARGS, NULL},
    {"torch_arch_list", torch_arch_list, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

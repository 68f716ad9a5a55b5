/* hwcfg._core: facts and probes for Python. It imports no other part of hwcfg. */
#include "py/core.h"

#include "base/status.h"
#include "py/fact_records.h"
#include "py/fork_guard.h"
#include "py/record.h"

static int execute(PyObject *module) {
    PyMethodDef *tables[] = {
        hw_py_disk_space_methods, hw_py_file_methods,       hw_py_gpu_methods,
        hw_py_gpu_usage_methods,  hw_py_health_methods,     hw_py_probe_methods,
        hw_py_sampler_methods,    hw_py_supervisor_methods, hw_py_topology_methods};
    for (size_t i = 0; i < HW_COUNT(tables); i++) {
        if (PyModule_AddFunctions(module, tables[i]) < 0)
            return -1;
    }
    if (hw_py_add_record_class(module) < 0 || hw_py_add_fact_records(module) < 0)
        return -1;
    return hw_py_add_fork_guard(module);
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, (void *)execute},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "hwcfg._core",
    .m_methods = hw_py_fact_methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__core(void) {
    return PyModuleDef_Init(&definition);
}

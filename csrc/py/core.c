/* hwcfg._core: facts and probes as plain Python values. It imports nothing and keeps no objects. */
#include "py/core.h"

#include "base/status.h"

static int execute(PyObject *module) {
    PyMethodDef *tables[] = {hw_py_gpu_methods, hw_py_health_methods, hw_py_probe_methods,
                             hw_py_topology_methods};
    for (size_t i = 0; i < HW_COUNT(tables); i++) {
        if (PyModule_AddFunctions(module, tables[i]) < 0)
            return -1;
    }
    return 0;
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

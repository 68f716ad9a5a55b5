/* The function tables that make up hwcfg._core. */
#ifndef HW_PY_CORE_H
#define HW_PY_CORE_H

#include <Python.h>

extern PyMethodDef hw_py_disk_space_methods[];
extern PyMethodDef hw_py_fact_methods[];
extern PyMethodDef hw_py_file_methods[];
extern PyMethodDef hw_py_gpu_methods[];
extern PyMethodDef hw_py_gpu_usage_methods[];
extern PyMethodDef hw_py_health_methods[];
extern PyMethodDef hw_py_probe_methods[];
extern PyMethodDef hw_py_sampler_methods[];
extern PyMethodDef hw_py_supervisor_methods[];
extern PyMethodDef hw_py_topology_methods[];

#endif

/* The record classes Cache, Cpu and Memory, which _core makes so that reading the facts imports no
 * other module. Their types are in _core.pyi. */
#ifndef HW_PY_FACT_RECORDS_H
#define HW_PY_FACT_RECORDS_H

#include <Python.h>

/* Call it after hw_py_add_record_class. Returns 0, or -1 with an exception set. */
int hw_py_add_fact_records(PyObject *module);
/* Makes an instance of the module's class `name`. Releases the dict `fields`, which may be NULL. */
PyObject *hw_py_fact_record(PyObject *module, const char *name, PyObject *fields);

#endif

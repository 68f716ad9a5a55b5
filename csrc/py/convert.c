#include "py/convert.h"

#include "base/status.h"

PyObject *hw_py_number(int64_t value) {
    return value == HW_UNKNOWN ? Py_NewRef(Py_None) : PyLong_FromLongLong(value);
}

PyObject *hw_py_string(const char *string) {
    hw_text text = hw_text_of(string);
    if (text.size == 0)
        return Py_NewRef(Py_None);
    return PyUnicode_DecodeUTF8(text.data, (Py_ssize_t)text.size, "replace");
}

PyObject *hw_py_ids(const hw_idset *ids) {
    PyObject *list = PyList_New(0);
    HW_FOR_EACH_ID(id, ids)
        hw_py_append(&list, PyLong_FromLong(id));
    PyObject *tuple = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return tuple;
}

void hw_py_append(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item) < 0))
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

PyObject *hw_py_call_by_keyword(PyObject *function, PyObject *keywords) {
    PyObject *none = keywords ? PyTuple_New(0) : NULL;
    PyObject *answer = none ? PyObject_Call(function, none, keywords) : NULL;
    Py_XDECREF(none);
    Py_XDECREF(keywords);
    return answer;
}

PyObject *hw_py_instance_of(PyType_Spec *spec) {
    PyObject *cls = PyType_FromSpec(spec), *instance = cls ? PyObject_CallNoArgs(cls) : NULL;
    Py_XDECREF(cls);
    return instance;
}

#include "py/record.h"

#include <stdbool.h>

#include "py/convert.h"

static PyObject *fields_of(PyObject *cls) {
    /* Names are interned here and below, or the interpreter's attribute cache fills with copies. */
    PyObject *name = PyUnicode_InternFromString("_fields");
    PyObject *fields = name ? PyObject_GetAttr(cls, name) : NULL;
    Py_XDECREF(name);
    PyObject *tuple = fields ? PySequence_Tuple(fields) : NULL;
    Py_XDECREF(fields);
    return tuple;
}

/* `format` takes the name of the record's class, and then `field`. Always returns NULL. */
static PyObject *raise_for_class(PyObject *self, PyObject *error, const char *format,
                                 PyObject *field) {
    PyObject *name = PyObject_GetAttrString((PyObject *)Py_TYPE(self), "__name__");
    if (name)
        PyErr_Format(error, format, name, field);
    Py_XDECREF(name);
    return NULL;
}

/* Appends an annotated name to `names`, unless it is private or inherited. */
static bool add_field(PyObject *name, PyObject *names) {
    if (!PyUnicode_Check(name) || PyUnicode_FindChar(name, '_', 0, 1, 1) == 0)
        return true;
    int inherited = PySequence_Contains(names, name);
    return inherited > 0 || (inherited == 0 && PyList_Append(names, name) == 0);
}

static PyObject *init_subclass(PyObject *cls, PyObject *Py_UNUSED(nothing)) {
    PyObject *inherited = fields_of(cls);
    PyObject *names = inherited ? PySequence_List(inherited) : NULL;
    PyObject *annotations = names ? PyObject_GetAttrString(cls, "__annotations__") : NULL;
    bool ok = annotations != NULL;
    PyObject *name;
    for (Py_ssize_t at = 0; ok && PyDict_Next(annotations, &at, &name, NULL);)
        ok = add_field(name, names);
    PyObject *fields = ok ? PyList_AsTuple(names) : NULL;
    ok = fields && PyObject_SetAttrString(cls, "_fields", fields) == 0;
    Py_XDECREF(inherited);
    Py_XDECREF(names);
    Py_XDECREF(annotations);
    Py_XDECREF(fields);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static bool set_field(PyObject *self, PyObject *name, PyObject *value) {
    Py_INCREF(name);
    PyUnicode_InternInPlace(&name);
    int code = PyObject_GenericSetAttr(self, name, value);
    Py_DECREF(name);
    return code == 0;
}

/* Joins a list of strings and releases the list, which may be NULL. */
static PyObject *join_with_commas(PyObject *texts) {
    PyObject *comma = texts ? PyUnicode_FromString(", ") : NULL;
    PyObject *joined = comma ? PyUnicode_Join(comma, texts) : NULL;
    Py_XDECREF(comma);
    Py_XDECREF(texts);
    return joined;
}

/* Raises TypeError and returns false if a field was not given and has no default in the class. */
static bool check_required_fields(PyObject *self, PyObject *fields) {
    PyObject *missing = PyList_New(0);
    for (Py_ssize_t i = 0; missing && i < PyTuple_Size(fields); i++) {
        PyObject *name = PyTuple_GetItem(fields, i);
        if (!PyObject_HasAttr(self, name))
            hw_py_append(&missing, PyObject_Repr(name));
    }
    if (missing && PyList_Size(missing) == 0) {
        Py_DECREF(missing);
        return true;
    }
    PyObject *names = join_with_commas(missing);
    if (names)
        raise_for_class(self, PyExc_TypeError, "%S is missing required fields: %S", names);
    Py_XDECREF(names);
    return false;
}

static int init(PyObject *self, PyObject *arguments, PyObject *keywords) {
    if (PyTuple_Size(arguments) > 0) {
        raise_for_class(self, PyExc_TypeError, "%S takes its fields by keyword", NULL);
        return -1;
    }
    PyObject *fields = fields_of((PyObject *)Py_TYPE(self)), *name, *value;
    bool ok = fields != NULL;
    for (Py_ssize_t at = 0; ok && keywords && PyDict_Next(keywords, &at, &name, &value);) {
        int known = PySequence_Contains(fields, name);
        if (known == 0)
            raise_for_class(self, PyExc_TypeError, "%S has no field %R", name);
        ok = known > 0 && set_field(self, name, value);
    }
    bool all_given = ok && keywords && PyDict_Size(keywords) == PyTuple_Size(fields);
    ok = ok && (all_given || check_required_fields(self, fields));
    Py_XDECREF(fields);
    return ok ? 0 : -1;
}

static PyObject *refuse_change(PyObject *self, PyObject *Py_UNUSED(arguments)) {
    return raise_for_class(self, PyExc_AttributeError, "%S is immutable", NULL);
}

static PyObject *as_dict(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    PyObject *fields = fields_of((PyObject *)Py_TYPE(self));
    PyObject *dict = fields ? PyDict_New() : NULL;
    for (Py_ssize_t i = 0; dict && i < PyTuple_Size(fields); i++) {
        PyObject *name = PyTuple_GetItem(fields, i), *value = PyObject_GetAttr(self, name);
        if (!value || PyDict_SetItem(dict, name, value) < 0)
            Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    Py_XDECREF(fields);
    return dict;
}

static PyObject *replace(PyObject *self, PyObject *arguments, PyObject *changes) {
    PyObject *fields = as_dict(self, NULL), *copy = NULL;
    if (fields && (!changes || PyDict_Update(fields, changes) == 0))
        copy = PyObject_Call((PyObject *)Py_TYPE(self), arguments, fields);
    Py_XDECREF(fields);
    return copy;
}

static PyObject *sorted_list(PyObject *set) {
    PyObject *list = PySequence_List(set);
    if (list && PyList_Sort(list) < 0)
        Py_CLEAR(list);
    return list;
}

/* NOLINTBEGIN(misc-no-recursion): the interpreter's recursion limit bounds it. */
static PyObject *for_json(PyObject *value);

/* Converts the items of a new list or dict, which may be NULL, and returns it. */
static PyObject *convert_items(PyObject *items) {
    if (!items || Py_EnterRecursiveCall(" in to_dict()")) {
        Py_XDECREF(items);
        return NULL;
    }
    bool ok = true;
    PyObject *key, *value;
    for (Py_ssize_t i = 0; ok && PyList_Check(items) && i < PyList_Size(items); i++) {
        value = for_json(PyList_GetItem(items, i));
        ok = value && PyList_SetItem(items, i, value) == 0;
    }
    for (Py_ssize_t at = 0; ok && PyDict_Next(items, &at, &key, &value);) {
        value = for_json(value);
        ok = value && PyDict_SetItem(items, key, value) == 0;
        Py_XDECREF(value);
    }
    Py_LeaveRecursiveCall();
    if (!ok)
        Py_CLEAR(items);
    return items;
}

static PyObject *for_json(PyObject *value) {
    if (PyObject_HasAttrString((PyObject *)Py_TYPE(value), "to_dict"))
        return PyObject_CallMethod(value, "to_dict", NULL);
    if (PyDict_Check(value))
        return convert_items(PyDict_Copy(value));
    if (PyFrozenSet_Check(value))
        return convert_items(sorted_list(value));
    if (PyTuple_Check(value) || PyList_Check(value))
        return convert_items(PySequence_List(value));
    return Py_NewRef(value);
}
/* NOLINTEND(misc-no-recursion) */

static PyObject *to_dict(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return convert_items(as_dict(self, NULL));
}

static PyObject *values_of(PyObject *self) {
    PyObject *dict = as_dict(self, NULL), *list = dict ? PyDict_Values(dict) : NULL;
    PyObject *values = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(dict);
    Py_XDECREF(list);
    return values;
}

static PyObject *compare(PyObject *self, PyObject *other, int operation) {
    if ((operation != Py_EQ && operation != Py_NE) || Py_TYPE(self) != Py_TYPE(other))
        return Py_NewRef(Py_NotImplemented);
    PyObject *ours = values_of(self), *theirs = ours ? values_of(other) : NULL;
    PyObject *answer = theirs ? PyObject_RichCompare(ours, theirs, operation) : NULL;
    Py_XDECREF(ours);
    Py_XDECREF(theirs);
    return answer;
}

static Py_hash_t hash(PyObject *self) {
    PyObject *values = values_of(self);
    Py_hash_t result = values ? PyObject_Hash(values) : -1;
    Py_XDECREF(values);
    return result;
}

/* A set is sorted, so that equal records have the same repr. */
static PyObject *show_field(PyObject *name, PyObject *value) {
    if (!PyFrozenSet_Check(value) || PySet_Size(value) == 0)
        return PyUnicode_FromFormat("%S=%R", name, value);
    PyObject *items = sorted_list(value), *texts = items ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; texts && i < PyList_Size(items); i++)
        hw_py_append(&texts, PyObject_Repr(PyList_GetItem(items, i)));
    PyObject *listed = join_with_commas(texts);
    PyObject *text = listed ? PyUnicode_FromFormat("%S=frozenset({%S})", name, listed) : NULL;
    Py_XDECREF(items);
    Py_XDECREF(listed);
    return text;
}

static PyObject *repr(PyObject *self) {
    PyObject *dict = as_dict(self, NULL), *texts = dict ? PyList_New(0) : NULL, *field, *value;
    for (Py_ssize_t at = 0; texts && PyDict_Next(dict, &at, &field, &value);)
        hw_py_append(&texts, show_field(field, value));
    PyObject *listed = join_with_commas(texts);
    PyObject *name = listed ? PyObject_GetAttrString((PyObject *)Py_TYPE(self), "__name__") : NULL;
    PyObject *text = name ? PyUnicode_FromFormat("%S(%S)", name, listed) : NULL;
    Py_XDECREF(dict);
    Py_XDECREF(listed);
    Py_XDECREF(name);
    return text;
}

/* The descriptor behind __signature__, which imports inspect only when help() or an editor asks. */
static PyObject *signature(PyObject *Py_UNUSED(self), PyObject *record, PyObject *cls) {
    if (record && record != Py_None)
        return raise_for_class(record, PyExc_AttributeError, "a %S has no signature", NULL);
    PyObject *inspect = PyImport_ImportModule("inspect");
    PyObject *parameter = inspect ? PyObject_GetAttrString(inspect, "Parameter") : NULL;
    PyObject *kind = parameter ? PyObject_GetAttrString(parameter, "KEYWORD_ONLY") : NULL;
    PyObject *fields = kind ? fields_of(cls) : NULL, *parameters = fields ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; parameters && i < PyTuple_Size(fields); i++) {
        PyObject *name = PyTuple_GetItem(fields, i);
        PyObject *value = PyObject_HasAttr(cls, name) ? PyObject_GetAttr(cls, name)
                                                      : PyObject_GetAttrString(parameter, "empty");
        PyObject *keywords =
            Py_BuildValue("{sO sO sN}", "name", name, "kind", kind, "default", value);
        hw_py_append(&parameters, hw_py_call_by_keyword(parameter, keywords));
    }
    PyObject *answer =
        parameters ? PyObject_CallMethod(inspect, "Signature", "N", parameters) : NULL;
    Py_XDECREF(inspect);
    Py_XDECREF(parameter);
    Py_XDECREF(kind);
    Py_XDECREF(fields);
    return answer;
}

/* __setattr__ is a method and not a slot, or object.__setattr__ would refuse every subclass. */
static PyMethodDef methods[] = {
    {"__init_subclass__", init_subclass, METH_NOARGS | METH_CLASS, NULL},
    {"__setattr__", refuse_change, METH_VARARGS, NULL},
    {"__delattr__", refuse_change, METH_VARARGS, NULL},
    {"_asdict", as_dict, METH_NOARGS, NULL},
    {"_replace", (PyCFunction)(void (*)(void))replace, METH_VARARGS | METH_KEYWORDS, NULL},
    {"to_dict", to_dict, METH_NOARGS,
     "to_dict($self, /)\n--\n\n"
     "Every field by name, ready for JSON: records become dicts, and tuples and sets lists."},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot record_slots[] = {
    {Py_tp_doc,
     "Immutable named fields, given by keyword.\n\n"
     "A subclass annotates its fields and inherits its parent's. A field is required unless the\n"
     "class gives it a default. A pickle that is older than a field gets that default too."},
    {Py_tp_init, (void *)init},
    {Py_tp_richcompare, (void *)compare},
    {Py_tp_hash, (void *)hash},
    {Py_tp_repr, (void *)repr},
    {Py_tp_methods, methods},
    {0, NULL},
};
static PyType_Spec record_spec = {
    .name = "hwcfg._core.Record",
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots = record_slots,
};

static PyType_Slot signature_slots[] = {{Py_tp_descr_get, (void *)signature}, {0, NULL}};
static PyType_Spec signature_spec = {
    .name = "hwcfg._core.LazySignature",
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = signature_slots,
};

int hw_py_add_record_class(PyObject *module) {
    PyObject *cls = PyType_FromSpec(&record_spec);
    PyObject *no_fields = cls ? PyTuple_New(0) : NULL;
    PyObject *descriptor = no_fields ? hw_py_instance_of(&signature_spec) : NULL;
    bool ok = descriptor && PyObject_SetAttrString(cls, "_fields", no_fields) == 0 &&
              PyObject_SetAttrString(cls, "__signature__", descriptor) == 0 &&
              PyModule_AddObjectRef(module, "Record", cls) == 0;
    Py_XDECREF(cls);
    Py_XDECREF(no_fields);
    Py_XDECREF(descriptor);
    return ok ? 0 : -1;
}

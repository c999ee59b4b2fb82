// Named fields between Python and C. Python passes keyword arguments or an object with attributes, and gets
// a `types.SimpleNamespace` back, so neither side depends on the order of the other's fields.
#include "python/extension.h"

#include <stdarg.h>

PyObject *fw_field(PyObject *record, const char *name) {
    PyObject *key = PyErr_Occurred() ? NULL : PyUnicode_InternFromString(name);
    PyObject *value = NULL;
    if (key && record) {
        value = PyDict_Check(record) ? PyObject_GetItem(record, key) : PyObject_GetAttr(record, key);
    } else if (key) {
        PyErr_Format(PyExc_TypeError, "the keyword argument %s is missing", name);
    }
    Py_XDECREF(key);
    Py_XDECREF(value); // The record still holds it.
    return value ? value : Py_None;
}

double fw_real_field(PyObject *record, const char *name) {
    PyObject *value = fw_field(record, name);
    return PyErr_Occurred() ? 0 : PyFloat_AsDouble(value);
}

int64_t fw_integer_field(PyObject *record, const char *name) {
    PyObject *value = fw_field(record, name);
    return PyErr_Occurred() ? 0 : PyLong_AsLongLong(value);
}

bool fw_flag_field(PyObject *record, const char *name) {
    return PyObject_IsTrue(fw_field(record, name)) > 0;
}

const char *fw_text_field(PyObject *record, const char *name) {
    PyObject *value = fw_field(record, name);
    return value == Py_None ? NULL : PyUnicode_AsUTF8AndSize(value, NULL);
}

PyObject *fw_list_field(PyObject *record, const char *name, uint32_t *count) {
    PyObject *list = fw_field(record, name);
    if (!PyErr_Occurred() && !PyList_Check(list)) {
        PyErr_Format(PyExc_TypeError, "%s must be a list", name);
    }
    *count = PyErr_Occurred() ? 0 : (uint32_t)PyList_Size(list);
    return list;
}

PyObject *fw_record(const fw_module *module, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyObject *fields = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *no_arguments = fields ? PyTuple_New(0) : NULL;
    PyObject *record = no_arguments ? PyObject_Call(module->record_type, no_arguments, fields) : NULL;
    Py_XDECREF(no_arguments);
    Py_XDECREF(fields);
    return record;
}

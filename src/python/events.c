// The profile hook of a recording. Nearly every event means nothing, and to tell that in Python would take
// longer than the watched code does. So this hands on only those that the monitor has not ruled out, going by
// its attributes. python/fatwood/_capture/watch/monitor.py says what they hold.
#include "python/interpreter.h"

static bool is_event(PyObject *event, const char *name) {
    return PyUnicode_CompareWithASCIIString(event, name) == 0;
}

// A borrowed reference, for an attribute that its owner keeps. NULL if the owner is NULL.
static PyObject *held_by(PyObject *owner, PyObject *name) {
    PyObject *found = owner ? PyObject_GetAttr(owner, name) : NULL;
    Py_XDECREF(found);
    return found;
}

// What a dict has for a key, which it takes over. Either may be NULL.
static PyObject *look_up(PyObject *table, PyObject *key) {
    PyObject *found = table && key ? PyDict_GetItemWithError(table, key) : NULL;
    Py_XDECREF(key);
    return found;
}

static PyObject *entry_of_code(PyObject *table, PyObject *frame) {
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame); // The attribute would be audited.
    Py_DECREF(code);
    return look_up(table, PyLong_FromVoidPtr(code));
}

// The table has the globals with which each code is meant, by the identity of the code.
static bool has_frame(const fw_event_names *names, PyObject *table, PyObject *frame) {
    PyObject *globals = entry_of_code(table, frame);
    return globals && globals == held_by(frame, names->f_globals);
}

static bool is_special_method(const fw_event_names *names, PyObject *monitor, PyObject *frame) {
    return entry_of_code(held_by(held_by(monitor, names->state), names->special_methods), frame);
}

static bool is_harmless(const fw_event_names *names, PyObject *monitor, PyObject *native) {
    PyObject *table = held_by(held_by(monitor, names->calls), names->harmless);
    if (look_up(table, PyLong_FromVoidPtr(native))) {
        return true;
    }
    PyObject *owner = PyCFunction_Check(native) ? PyCFunction_GetSelf(native) : NULL;
    return owner && owner != PyImport_GetModuleDict() &&
           look_up(table, Py_BuildValue("NN", PyLong_FromVoidPtr(Py_TYPE(owner)),
                                        PyObject_GetAttr(native, names->name)));
}

static bool returns_to_reflection(const fw_event_names *names, PyObject *monitor, PyObject *frame) {
    PyObject *caller = PyObject_GetAttr(frame, names->f_back);
    bool does = caller && caller != Py_None && entry_of_code(held_by(monitor, names->reflective), caller);
    Py_XDECREF(caller);
    return does;
}

static bool matters(const fw_event_names *names, PyObject *monitor, PyObject *frame, PyObject *event,
                    PyObject *argument) {
    PyObject *depth = held_by(monitor, names->blind_depth);
    if (!depth || PyObject_IsTrue(depth)) {
        return false;
    }
    PyObject *skipped = held_by(monitor, names->skipped);
    if (skipped != Py_None) {
        return skipped == frame && is_event(event, "return");
    }
    if (is_event(event, "call")) {
        return !has_frame(names, held_by(monitor, names->idle), frame) ||
               is_special_method(names, monitor, frame);
    }
    if (is_event(event, "c_call")) {
        return !has_frame(names, held_by(monitor, names->own), frame) &&
               !is_harmless(names, monitor, argument);
    }
    return is_event(event, "return") && returns_to_reflection(names, monitor, frame);
}

PyObject *fw_filter_event(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !PyUnicode_Check(args[2])) {
        return PyErr_Format(PyExc_TypeError, "it takes a monitor, a frame, an event and its argument");
    }
    const fw_event_names *names = &((const fw_module *)PyModule_GetState(module))->event_names;
    bool is_wanted = matters(names, args[0], args[1], args[2], args[3]);
    if (PyErr_Occurred()) {
        return NULL;
    }
    if (!is_wanted) {
        return Py_NewRef(Py_None);
    }
    fw_pause_watching(true);
    PyObject *result = PyObject_CallMethodObjArgs(args[0], names->on_event, args[1], args[2], args[3], NULL);
    fw_pause_watching(false);
    return result;
}

PyObject *fw_identity(PyObject *module, PyObject *object) {
    (void)module;
    return PyLong_FromVoidPtr(object);
}

void fw_intern_event_names(fw_event_names *names) {
#define X(name) names->name = PyUnicode_InternFromString(#name);
    FW_EVENT_NAMES(X)
#undef X
    names->name = PyUnicode_InternFromString("__name__");
}

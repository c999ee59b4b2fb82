// Keeps Python's other threads from waiting for the device while a stream is captured, which would fail them.
//
// A thread that is asleep, and not inside such a wait, needs the GIL before it can start one. So it is enough
// to find them all like that, and then keep the GIL. An operator of PyTorch releases it, and can therefore be
// captured only if there is no other thread.
#include "python/extension.h"

#include "base/os.h"

#define PATIENCE_SECONDS 2e-3

static bool fall_asleep(PyObject *ids) {
    double start = fw_seconds();
    Py_ssize_t count = PyList_Size(ids);
    // One that ends its work may wake another, so they must all be seen asleep in a row.
    for (Py_ssize_t n = 0, asleep = 0; asleep < count; n = (n + 1) % count) {
        asleep = fw_thread_is_asleep(PyLong_AsLongLong(PyList_GetItem(ids, n))) ? asleep + 1 : 0;
        if (!asleep && fw_seconds() - start > PATIENCE_SECONDS) {
            return false;
        }
    }
    return true;
}

// Takes over a reference, which may be NULL.
static PyObject *attribute_of(PyObject *object, const char *name) {
    PyObject *found = object ? PyObject_GetAttrString(object, name) : NULL;
    Py_XDECREF(object);
    return found;
}

// This runs no bytecode, during which another thread could take the GIL.
static bool none_waits_for_device(PyObject *helper) {
    PyObject *current_frames = PySys_GetObject("_current_frames");
    PyObject *waits = PyObject_GetAttrString(helper, "DEVICE_WAITS");
    PyObject *frames = waits && current_frames ? PyObject_CallNoArgs(current_frames) : NULL;
    PyObject *frame = NULL;
    bool is_clear = frames;
    for (Py_ssize_t position = 0; is_clear && PyDict_Next(frames, &position, NULL, &frame);) {
        PyObject *names = attribute_of(PyObject_GetAttrString(frame, "f_code"), "co_names");
        PyObject *answer = names ? PyObject_CallMethod(waits, "isdisjoint", "(O)", names) : NULL;
        is_clear = answer == Py_True;
        Py_XDECREF(answer);
        Py_XDECREF(names);
    }
    Py_XDECREF(frames);
    Py_XDECREF(waits);
    return is_clear;
}

fw_capture_scope fw_pause_others(void *state) {
    fw_gil *gil = state;
    PyEval_RestoreThread(gil->thread);
    gil->thread = NULL;
    gil->collects = PyGC_Disable(); // A finalizer could do anything.
    PyObject *helper = PyImport_ImportModule("fatwood._system.threads");
    PyObject *ids = helper ? PyObject_CallMethod(helper, "other_threads", NULL) : NULL;
    fw_capture_scope scope = FW_CAPTURE_LATER;
    if (ids && PyList_Size(ids) == 0) {
        scope = FW_CAPTURE_CALLS;
    } else if (ids && fall_asleep(ids) && none_waits_for_device(helper)) {
        scope = FW_CAPTURE_LIBRARIES;
    }
    gil->was_interrupted = !ids;
    Py_XDECREF(ids);
    Py_XDECREF(helper);
    return scope;
}

bool fw_resume_others(void *state) {
    fw_gil *gil = state;
    // What a signal handler has raised is for the caller. An operator that fails will be run again.
    if (!gil->was_interrupted && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_RuntimeError)) {
        PyErr_Clear();
    }
    bool goes_on = !PyErr_Occurred();
    if (gil->collects) {
        PyGC_Enable();
    }
    gil->thread = PyEval_SaveThread();
    return goes_on;
}

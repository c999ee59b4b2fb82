// The CUDA graphs of a program, as an object of Python.
#include "python/extension.h"

#include "runtime/replay.h"

static const char REPLAYS[] = "fatwood.replays";

static void release(fw_host *host, void *handle) {
    (void)host;
    Py_DECREF((PyObject *)handle);
}

static void give_back(fw_host *host, fw_device device, fw_object memory) {
    (void)device;
    release(host, memory.handle);
}

// Its context is the session, which must outlast it.
static void free_replays(PyObject *capsule) {
    fw_replays_free(fw_replays_of(capsule), &(fw_host){.give_back = give_back, .release = release});
    Py_XDECREF(PyCapsule_GetContext(capsule));
}

fw_replays *fw_replays_of(PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, REPLAYS);
}

PyObject *fw_new_replays(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *session = NULL;
    unsigned number = 0;
    unsigned fewest_steps = 0;
    const char *calls = NULL;
    Py_ssize_t count = 0;
    const fw_program *program =
        PyArg_ParseTuple(args, "OIy#I", &session, &number, &calls, &count, &fewest_steps)
            ? fw_program_of(session, number)
            : NULL;
    if (!program) {
        return NULL;
    }
    fw_replays *replays = fw_replays_new(program, (const bool *)calls, (uint32_t)count, fewest_steps);
    PyObject *capsule = replays ? PyCapsule_New(replays, REPLAYS, free_replays) : PyErr_NoMemory();
    if (capsule) {
        PyCapsule_SetContext(capsule, Py_NewRef(session));
    } else {
        fw_replays_free(replays, NULL);
    }
    return capsule;
}

PyObject *fw_check_faults(PyObject *module, PyObject *args) {
    PyObject *session = NULL;
    PyObject *stream = NULL;
    unsigned number = 0;
    unsigned device = 0;
    const fw_program *program = PyArg_ParseTuple(args, "OIIO", &session, &number, &device, &stream)
                                    ? fw_program_of(session, number)
                                    : NULL;
    fw_error error = {0};
    if (!program) {
        return NULL;
    }
    return fw_program_check(program, device, PyLong_AsVoidPtr(stream), &error)
               ? Py_NewRef(Py_None)
               : fw_raise(PyModule_GetState(module), &error);
}

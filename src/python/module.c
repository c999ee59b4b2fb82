// The module fatwood._core.
#include "python/extension.h"

static const char SESSION[] = "fatwood.session";

fw_session *fw_session_of(PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, SESSION);
}

const fw_program *fw_program_of(PyObject *capsule, uint32_t number) {
    const fw_session *session = fw_session_of(capsule);
    if (session && number >= session->programs.count) {
        PyErr_Format(PyExc_ValueError, "the session has no such program");
        return NULL;
    }
    return session ? session->programs.at[number] : NULL;
}

static PyObject *exception_for(const fw_module *module, fw_status status) {
    switch (status) {
    case FW_ERROR_FILE: return PyExc_OSError;
    case FW_ERROR_MEMORY: return PyExc_MemoryError;
    case FW_ERROR_UNSUPPORTED: return module->unsupported_error;
    case FW_ERROR_UNAVAILABLE: return module->unavailable_error;
    case FW_ERROR_INDEX: return PyExc_IndexError;
    default: return PyExc_RuntimeError;
    }
}

PyObject *fw_raise(const fw_module *module, const fw_error *error) {
    if (!PyErr_Occurred()) {
        PyErr_Format(exception_for(module, error->status), "%s", error->message);
    }
    return NULL;
}

void fw_check_python(const fw_request *request) {
    if (PyErr_Occurred()) {
        fw_fail(request->context, FW_ERROR_HOST, "an earlier call raised an exception");
    }
}

PyObject *fw_serve(PyObject *module, PyObject *args, PyObject *keywords, void (*work)(void *request)) {
    PyObject *capsule = PyTuple_GetItem(args, 0);
    fw_session *session = capsule ? fw_session_of(capsule) : NULL;
    if (!session) {
        return NULL;
    }
    fw_request request = {PyModule_GetState(module), session, session->context, args, keywords, NULL, NULL};
    bool is_served = fw_guard(session->context, work, &request);
    if (request.thread) {
        PyEval_RestoreThread(request.thread);
    }
    return is_served ? request.result : fw_raise(request.module, fw_context_error(session->context));
}

#define SERVED(name)                                                              \
    static PyObject *name(PyObject *module, PyObject *args, PyObject *keywords) { \
        return fw_serve(module, args, keywords, fw_serve_##name);                 \
    }

SERVED(symbol)
SERVED(arithmetic)
SERVED(input)
SERVED(kept)
SERVED(view)
SERVED(call)
SERVED(compile)
SERVED(compile_variant)
SERVED(compile_backward)
SERVED(backward_reads)
SERVED(freeze)
SERVED(export)

static void end_session(PyObject *capsule) {
    fw_context_free(fw_session_of(capsule)->context);
}

typedef struct {
    fw_context *context;
    fw_trace_options options;
    fw_session *session;
    const char *names;
} opening;

static void open_session(void *state) {
    opening *start = state;
    fw_algebra *algebra = fw_algebra_new(start->context);
    fw_context *tracing = fw_scratch_new(start->context);
    start->session = FW_NEW(start->context, fw_session, 1);
    *start->session = (fw_session){.context = start->context,
                                   .algebra = algebra,
                                   .tracing = tracing,
                                   .trace = fw_trace_new(tracing, algebra, start->options)};
}

static PyObject *session(PyObject *module, PyObject *args) {
    (void)module;
    int flags[4];
    unsigned default_float = 0;
    if (!PyArg_ParseTuple(args, "ppIpp", &flags[0], &flags[1], &default_float, &flags[2], &flags[3])) {
        return NULL;
    }
    opening start = {fw_context_new(),
                     {flags[0], flags[1], default_float, flags[2], flags[3], {[FW_CPU] = true}},
                     NULL,
                     NULL};
    bool is_open = start.context && fw_guard(start.context, open_session, &start);
    PyObject *capsule = is_open ? PyCapsule_New(start.session, SESSION, end_session) : PyErr_NoMemory();
    if (!capsule) {
        fw_context_free(start.context);
    }
    return capsule;
}

static void list_operators(void *state) {
    opening *start = state;
    start->names = fw_lowered_operators(start->context);
}

static PyObject *operators(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    opening start = {.context = fw_context_new()};
    PyObject *names = start.context && fw_guard(start.context, list_operators, &start)
                          ? PyUnicode_FromString(start.names)
                          : PyErr_NoMemory();
    fw_context_free(start.context);
    return names;
}

static PyObject *connect(PyObject *object, PyObject *args) {
    fw_module *module = PyModule_GetState(object);
    const char *library = NULL;
    PyObject *host = NULL;
    PyObject *sample = NULL;
    PyObject *implementation = NULL;
    if (!PyArg_ParseTuple(args, "OsOO", &host, &library, &sample, &implementation) ||
        !fw_open_tensors(&module->tensors, library, sample, PyLong_AsVoidPtr(implementation))) {
        return NULL;
    }
#define X(name) module->name = PyErr_Occurred() ? NULL : PyObject_GetAttrString(host, #name);
    FW_CALLBACKS(X)
#undef X
    fw_borrow_threads(&module->pool, library);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *free_workspaces(PyObject *module, PyObject *unused) {
    (void)unused;
    fw_free_blocks(PyModule_GetState(module));
    return Py_NewRef(Py_None);
}

#define WITH_KEYWORDS(name) {#name, (PyCFunction)(void (*)(void))name, METH_VARARGS | METH_KEYWORDS, NULL}

static PyMethodDef methods[] = {
    {"connect", connect, METH_VARARGS, NULL},
    {"operators", operators, METH_NOARGS, NULL},
    {"free_workspaces", free_workspaces, METH_NOARGS, NULL},
    {"session", session, METH_VARARGS, NULL},
    WITH_KEYWORDS(symbol),
    WITH_KEYWORDS(arithmetic),
    WITH_KEYWORDS(input),
    WITH_KEYWORDS(kept),
    WITH_KEYWORDS(view),
    WITH_KEYWORDS(call),
    WITH_KEYWORDS(compile),
    WITH_KEYWORDS(compile_variant),
    {"find_variant", fw_find_variant, METH_VARARGS, NULL},
    WITH_KEYWORDS(compile_backward),
    WITH_KEYWORDS(backward_reads),
    WITH_KEYWORDS(freeze),
    {"overlap_rules", fw_overlap_rules, METH_O, NULL},
    {"overlaps_hold", fw_overlaps_hold, METH_VARARGS, NULL},
    WITH_KEYWORDS(export),
    {"load_model", fw_load_model, METH_VARARGS, NULL},
    {"new_instance", fw_new_instance, METH_O, NULL},
    {"run_instance", fw_run_instance, METH_VARARGS, NULL},
    {"generate", fw_generate, METH_VARARGS, NULL},
    {"guards", fw_new_guards, METH_VARARGS, NULL},
    {"match", (PyCFunction)(void (*)(void))fw_match, METH_FASTCALL, NULL},
    {"filter_event", (PyCFunction)(void (*)(void))fw_filter_event, METH_FASTCALL, NULL},
    {"id", fw_identity, METH_O, NULL},
    {"pause_watching", fw_pause, METH_O, NULL},
    {"profiler_function", fw_profiler_function, METH_O, NULL},
    {"restore_profiler", fw_restore_profiler, METH_VARARGS, NULL},
    {"intercept", fw_intercept, METH_O, NULL},
    {"stop_intercepting", fw_stop_intercepting, METH_O, NULL},
    {"set_handlers", fw_set_handlers, METH_O, NULL},
    {"replays", fw_new_replays, METH_VARARGS, NULL},
    {"check_faults", fw_check_faults, METH_VARARGS, NULL},
    {"twist", fw_twist, METH_VARARGS, NULL},
    {"philox_word", fw_philox_word, METH_VARARGS, NULL},
    {"cache_directory", fw_cache_directory, METH_O, NULL},
    {"read_cached", fw_read_cached, METH_VARARGS, NULL},
    {"write_cached", fw_write_cached, METH_VARARGS, NULL},
    {"is_cache_entry", fw_is_cache_entry, METH_O, NULL},
    {"describe", fw_describe, METH_VARARGS, NULL},
    {"instruction_set", fw_instruction_set_name, METH_NOARGS, NULL},
    {"multiply_rate", fw_multiply_rate, METH_NOARGS, NULL},
    {"run", fw_run, METH_VARARGS, NULL},
    {"repeat", fw_repeat, METH_VARARGS, NULL},
    {0},
};

// Its state is never freed, since programs and captured CUDA graphs may outlive the module.
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "fatwood._core",
                                 .m_size = sizeof(fw_module), .m_methods = methods};

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *object = PyModule_Create(&definition);
    if (!object) {
        return NULL;
    }
    fw_module *module = PyModule_GetState(object);
    fw_meet_interpreter();
    fw_intern_event_names(&module->event_names);
    module->requires_grad_name = PyUnicode_InternFromString("requires_grad");
    module->unsupported_error = PyErr_NewException("fatwood.UnsupportedError", PyExc_RuntimeError, NULL);
    module->unavailable_error = PyErr_NewException("fatwood.UnavailableError", PyExc_RuntimeError, NULL);
    PyObject *types = PyErr_Occurred() ? NULL : PyImport_ImportModule("types");
    module->record_type = types ? PyObject_GetAttrString(types, "SimpleNamespace") : NULL;
    Py_XDECREF(types);
    if (!module->record_type ||
        PyModule_AddObjectRef(object, "UnsupportedError", module->unsupported_error) ||
        PyModule_AddObjectRef(object, "UnavailableError", module->unavailable_error) ||
        PyModule_AddObject(object, "VerificationError",
                           PyErr_NewException("fatwood.VerificationError", PyExc_RuntimeError, NULL)) ||
        !fw_add_constants(object)) {
        Py_CLEAR(object);
    }
    return object;
}

// Exporting a trace, and running an exported model.
#include "python/extension.h"

#include "artifact/model.h"

static const char MODEL[] = "fatwood.model";
static const char INSTANCE[] = "fatwood.instance";

static void read_roles(const fw_request *request, fw_artifact *artifact) {
    uint32_t count = 0;
    PyObject *roles = fw_list_field(request->keywords, "roles", &count);
    for (uint32_t n = 0; n < count; n++) {
        PyObject *role = PyList_GetItem(roles, n);
        FW_PUSH(request->context, artifact->roles,
                (fw_role){(fw_role_kind)fw_integer_field(role, "kind"), fw_text_field(role, "name"),
                          fw_field(role, "offset") == Py_None ? -1 : fw_integer_field(role, "offset")});
    }
}

// Those that always hold are left out.
static void read_conditions(const fw_request *request, fw_artifact *artifact) {
    fw_algebra *algebra = request->session->algebra;
    uint32_t count = 0;
    PyObject *conditions = fw_list_field(request->keywords, "conditions", &count);
    for (uint32_t n = 0; n < count; n++) {
        PyObject *condition = PyList_GetItem(conditions, n);
        fw_arg given = fw_read_arg(request, fw_field(condition, "margin"));
        fw_expr margin = given.kind == FW_ARG_SIZE ? given.size : fw_expr_int(algebra, given.integer);
        if (!fw_expr_proves_le(algebra, FW_ZERO, margin)) {
            FW_PUSH(request->context, artifact->conditions,
                    (fw_condition){margin, fw_text_field(condition, "text")});
        }
    }
}

static void export_trace(void *state) {
    fw_request *request = state;
    fw_context *context = request->context;
    PyObject *given = request->keywords;
    fw_arg outputs = fw_read_arg(request, fw_field(given, "outputs"));
    fw_arg names = fw_read_arg(request, fw_field(given, "output_names"));
    fw_artifact artifact = {.graph = fw_trace_finish(request->session->trace, outputs.items, outputs.count)};
    for (uint32_t n = 0; n < names.count; n++) {
        FW_PUSH(context, artifact.output_names, names.items[n].text);
    }
    read_roles(request, &artifact);
    read_conditions(request, &artifact);
    uint32_t count = 0;
    PyObject *places = fw_list_field(given, "blobs", &count);
    fw_bytes *blobs = FW_NEW(context, fw_bytes, count);
    for (uint32_t n = 0; n < count; n++) {
        PyObject *place = PyList_GetItem(places, n);
        int64_t address = fw_integer_field(place, "address");
        memcpy((void *)&blobs[n].at, &address, sizeof blobs[n].at);
        blobs[n].count = (size_t)fw_integer_field(place, "length");
    }
    fw_check_python(request);
    const char *path = PyBytes_AsString(fw_field(given, "path"));
    fw_check_python(request);
    fw_artifact_write(&artifact, blobs, count, path);
    request->result = Py_NewRef(Py_None);
}

void fw_serve_export(void *state) {
    fw_guard_in_c_locale(((fw_request *)state)->context, export_trace, state);
}

// What is wrong with a file or an array is the caller's value.
static PyObject *raise_error(PyObject *module, const fw_error *error) {
    if (error->status == FW_ERROR_INVALID || error->status == FW_ERROR_LIMIT) {
        return PyErr_Format(PyExc_ValueError, "%s", error->message);
    }
    return fw_raise(PyModule_GetState(module), error);
}

static void free_model(PyObject *capsule) {
    fw_model_free(PyCapsule_GetPointer(capsule, MODEL));
}

// Its context is the model, which must outlast it.
static void free_instance(PyObject *capsule) {
    fw_instance *instance = PyCapsule_GetPointer(capsule, INSTANCE);
    PyThreadState *thread = PyEval_SaveThread(); // A run that has the device may be waiting for the GIL.
    fw_instance_free(instance);
    PyEval_RestoreThread(thread);
    Py_XDECREF(PyCapsule_GetContext(capsule));
}

static PyObject *describe_ports(const fw_module *module, const fw_model *model, size_t count,
                                const fw_port *(*port_at)(const fw_model *, size_t)) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t n = 0; list && n < count; n++) {
        const fw_port *port = port_at(model, n);
        PyList_SetItem(list, (Py_ssize_t)n,
                       fw_record(module, "{sy ss sN ss sN}", "name", port->name, "dtype",
                                 fw_type_name(port->type), "sizes", fw_integers(port->sizes, port->rank),
                                 "description", port->description, "is_written",
                                 PyBool_FromLong(port->is_written)));
    }
    return list;
}

PyObject *fw_load_model(PyObject *module, PyObject *args) {
    const char *path = NULL;
    fw_load_options options = {0};
    fw_error error;
    if (!PyArg_ParseTuple(args, "ysizz", &path, &options.device, &options.threads, &options.nvrtc_path,
                          &options.cublaslt_path)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    fw_model *model = fw_model_load(path, &options, &error);
    PyEval_RestoreThread(thread);
    if (!model) {
        return raise_error(module, &error);
    }
    const fw_module *state = PyModule_GetState(module);
    PyObject *inputs = describe_ports(state, model, fw_model_input_count(model), fw_model_input);
    PyObject *outputs = describe_ports(state, model, fw_model_output_count(model), fw_model_output);
    return fw_record(state, "{sN sN sN sy}", "model", PyCapsule_New(model, MODEL, free_model), "inputs",
                     inputs, "outputs", outputs, "description", fw_model_describe(model));
}

PyObject *fw_new_instance(PyObject *module, PyObject *of_model) {
    fw_error error = {0};
    const fw_model *model = PyCapsule_GetPointer(of_model, MODEL);
    PyThreadState *thread = PyEval_SaveThread();
    fw_instance *instance = model ? fw_instance_new(model, &error) : NULL;
    PyEval_RestoreThread(thread);
    PyObject *capsule =
        instance ? PyCapsule_New(instance, INSTANCE, free_instance) : raise_error(module, &error);
    if (capsule) {
        PyCapsule_SetContext(capsule, Py_NewRef(of_model));
    }
    return capsule;
}

static bool read_array(PyObject *described, fw_ndarray *array) {
    PyObject *sizes = NULL;
    PyObject *address = NULL;
    int type = 0;
    if (!PyArg_ParseTuple(described, "iO!O", &type, &PyTuple_Type, &sizes, &address)) {
        return false;
    }
    *array = (fw_ndarray){
        .type = (fw_type)type, .rank = (int)PyTuple_Size(sizes), .data = PyLong_AsVoidPtr(address)};
    for (int dim = 0; dim < FW_MIN(array->rank, FW_MOST_DIMENSIONS); dim++) {
        array->sizes[dim] = PyLong_AsLongLong(PyTuple_GetItem(sizes, dim));
    }
    return !PyErr_Occurred();
}

static PyObject *copy_output(const fw_ndarray *array) {
    return Py_BuildValue("NN", fw_integers(array->sizes, array->rank),
                         PyByteArray_FromStringAndSize(array->data, (Py_ssize_t)fw_ndarray_bytes(array)));
}

PyObject *fw_run_instance(PyObject *module, PyObject *args) {
    PyObject *capsule = NULL;
    PyObject *given = NULL;
    fw_instance *instance = PyArg_ParseTuple(args, "OO!", &capsule, &PyList_Type, &given)
                                ? PyCapsule_GetPointer(capsule, INSTANCE)
                                : NULL;
    if (!instance) {
        return NULL;
    }
    size_t inputs = (size_t)PyList_Size(given);
    size_t outputs = fw_model_output_count(PyCapsule_GetPointer(PyCapsule_GetContext(capsule), MODEL));
    fw_ndarray *arrays = PyMem_Calloc(inputs + outputs + 1, sizeof *arrays);
    bool is_read = arrays || PyErr_NoMemory();
    for (size_t n = 0; is_read && n < inputs; n++) {
        is_read = read_array(PyList_GetItem(given, (Py_ssize_t)n), &arrays[n]);
    }
    fw_error error = {0};
    fw_gil gil = {.thread = PyEval_SaveThread()};
    fw_pauser pauser = {fw_pause_others, fw_resume_others, &gil};
    bool is_done =
        is_read && fw_instance_run_with(instance, &pauser, arrays, inputs, arrays + inputs, outputs, &error);
    PyEval_RestoreThread(gil.thread);
    PyObject *results = is_done ? PyList_New((Py_ssize_t)outputs) : raise_error(module, &error);
    for (size_t n = 0; results && n < outputs; n++) {
        PyObject *result = copy_output(&arrays[inputs + n]);
        if (!result || PyList_SetItem(results, (Py_ssize_t)n, result)) {
            Py_CLEAR(results);
        }
    }
    PyMem_Free(arrays);
    return results;
}

typedef struct {
    fw_gil gil;
    PyObject *on_token;
} python_callback;

static bool call_on_token(void *state, int64_t token) {
    python_callback *callback = state;
    PyEval_RestoreThread(callback->gil.thread);
    PyObject *answer = PyObject_CallFunction(callback->on_token, "L", (long long)token);
    bool goes_on = answer == Py_True;
    Py_XDECREF(answer);
    callback->gil.thread = PyEval_SaveThread();
    return goes_on;
}

PyObject *fw_generate(PyObject *module, PyObject *args) {
    PyObject *capsule = NULL;
    PyObject *address = NULL;
    Py_ssize_t length = 0;
    Py_ssize_t most = 0;
    unsigned long long seed = 0;
    python_callback callback = {0};
    if (!PyArg_ParseTuple(args, "OOnnKO", &capsule, &address, &length, &most, &seed, &callback.on_token)) {
        return NULL;
    }
    fw_instance *instance = PyCapsule_GetPointer(capsule, INSTANCE);
    fw_generation asked = {.prompt = PyLong_AsVoidPtr(address),
                           .prompt_length = (size_t)length,
                           .max_new_tokens = (size_t)most,
                           .seed = seed,
                           .on_token = call_on_token,
                           .state = &callback};
    if (PyErr_Occurred()) {
        return NULL;
    }
    fw_error error = {0};
    callback.gil.thread = PyEval_SaveThread();
    fw_pauser pauser = {fw_pause_others, fw_resume_others, &callback.gil};
    bool is_done = fw_instance_generate_with(instance, &pauser, &asked, &error);
    PyEval_RestoreThread(callback.gil.thread);
    if (PyErr_Occurred()) {
        return NULL;
    }
    return is_done ? Py_NewRef(Py_None) : raise_error(module, &error);
}

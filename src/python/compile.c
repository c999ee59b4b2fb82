// Ends a trace, and compiles it to one program, or to a forward and a backward one.
#include "python/extension.h"

#include "cpu/cpu.h"
#include "cuda/cuda.h"

#include <string.h>

static fw_target *open_gpu(const fw_request *request, int ordinal, fw_error *error) {
    PyObject *given = PyObject_CallNoArgs(request->module->cuda_options);
    fw_cuda_options options = {.ordinal = ordinal,
                               .cache_directory = fw_text_field(given, "cache_directory"),
                               .nvrtc_path = fw_text_field(given, "nvrtc_path"),
                               .cublaslt_path = fw_text_field(given, "cublaslt_path"),
                               .offline = (int)fw_integer_field(given, "offline"),
                               .architecture_limit = (int)fw_integer_field(given, "architecture_limit")};
    fw_target *target = PyErr_Occurred() ? NULL : fw_cuda_target_new(&options, error);
    Py_XDECREF(given);
    fw_check_python(request);
    return target;
}

static void take_gil(fw_request *request) {
    PyEval_RestoreThread(request->thread);
    request->thread = NULL;
}

static fw_target *find_target(void *state, fw_context *context, fw_device device) {
    fw_request *request = state;
    take_gil(request);
    fw_target **target = &request->module->targets[device];
    fw_error error = {0};
    if (!*target) {
        *target = device == FW_CPU ? fw_cpu_target_new(&error) : open_gpu(request, (int)device - 1, &error);
    }
    if (!*target) {
        fw_fail(context, error.status, "%s", error.message);
    }
    request->thread = PyEval_SaveThread();
    return *target;
}

// Gives the session a program that has just been compiled, and describes it.
static PyObject *keep_program(fw_request *request, fw_program *program) {
    fw_session *session = request->session;
    fw_text *log = session->settings.log;
    FW_PUSH(request->context, session->programs, program);
    const fw_program_facts *facts = fw_program_describe(FW_LAST(session->programs));
    PyObject *calls = PyList_New(facts->calls.count);
    for (uint32_t n = 0; calls && n < facts->calls.count; n++) {
        PyList_SetItem(calls, n, PyLong_FromUnsignedLong(facts->calls.at[n]));
    }
    PyObject *described =
        fw_record(request->module, "{sI sI sI sI sI sN sN sN sz ss}", "number", session->programs.count - 1,
                  "steps", facts->steps, "kernels", facts->kernels, "cache_hits", facts->cache_hits,
                  "quantized_products", facts->quantized_products, "uses_gpu",
                  PyBool_FromLong(facts->uses_gpu), "has_variants", PyBool_FromLong(facts->has_variants),
                  "host_steps", calls, "warning", facts->warning, "log", log ? fw_text_string(log) : "");
    if (log) {
        *log = (fw_text){.context = request->context};
    }
    return described;
}

static PyObject *add_program(fw_request *request, const fw_graph *graph) {
    fw_session *session = request->session;
    PyObject *is_deterministic = PyObject_CallNoArgs(request->module->is_deterministic);
    session->settings.is_deterministic = is_deterministic == Py_True;
    Py_XDECREF(is_deterministic);
    fw_check_python(request);
    request->thread = PyEval_SaveThread(); // Python lets only one thread at a time compile in a session.
    fw_program *program = fw_program_compile(graph, session->settings, find_target, request);
    take_gil(request);
    return keep_program(request, program);
}

void fw_serve_compile_variant(void *state) {
    fw_request *request = state;
    fw_session *session = request->session;
    PyObject *capsule = NULL;
    unsigned number = 0;
    const char *given = NULL;
    Py_ssize_t bytes = 0;
    PyArg_ParseTuple(request->args, "OIy#", &capsule, &number, &given, &bytes);
    fw_check_python(request);
    FW_ASSERT(request->context, number < session->programs.count &&
                                    fw_program_describe(session->programs.at[number])->has_variants &&
                                    (size_t)bytes == fw_symbol_count(session->algebra) * sizeof(int64_t));
    const int64_t *symbols = fw_duplicate(request->context, given, (size_t)bytes, 1);
    const fw_program *first = session->programs.at[number];
    request->thread = PyEval_SaveThread();
    fw_program *variant = fw_program_compile_variant(first, symbols, find_target, request);
    take_gil(request);
    request->result = keep_program(request, variant);
}

// For each saved tensor, the number of the input that it is, or None.
static PyObject *saved_inputs(const fw_partition *halves) {
    PyObject *list = PyList_New(halves->saved.count);
    for (uint32_t n = 0; list && n < halves->saved.count; n++) {
        const fw_node *node = fw_node_of(halves->joint, halves->saved.at[n]);
        PyList_SetItem(list, n,
                       node->op == FW_OP_INPUT ? PyLong_FromUnsignedLong(node->input) : Py_NewRef(Py_None));
    }
    return list;
}

static fw_partition partition(fw_request *request, const fw_graph *joint, uint32_t forward_outputs) {
    request->thread = PyEval_SaveThread();
    fw_partition halves =
        fw_program_partition(joint, forward_outputs, request->session->settings, find_target, request);
    take_gil(request);
    return halves;
}

void fw_serve_compile(void *state) {
    fw_request *request = state;
    fw_context *context = request->context;
    fw_session *session = request->session;
    PyObject *given = request->keywords;
    const char *disabled = fw_text_field(given, "disabled");
    int64_t forward_outputs = fw_integer_field(given, "forward_outputs");
    bool freezes = fw_flag_field(given, "freezes");
    bool repeats = fw_flag_field(given, "repeats");
    bool logs = fw_flag_field(given, "logs");
    fw_settings settings = {.verify = fw_flag_field(given, "verifies"),
                            .tunes = fw_flag_field(given, "tunes"),
                            .is_training_step = fw_flag_field(given, "is_training_step"),
                            .keeps_journal = fw_flag_field(given, "keeps_journal"),
                            .is_split = forward_outputs >= 0,
                            .spared_memory = 1 - fw_real_field(given, "memory_budget"),
                            .allows_fp8 = fw_flag_field(given, "allows_fp8")};
    fw_check_python(request);
    FW_ASSERT(context, session->trace && disabled);
    settings.disabled = fw_format(context, "%s", disabled);
    settings.log = logs ? fw_duplicate(context, &(fw_text){.context = context}, 1, sizeof(fw_text)) : NULL;
    session->settings = settings;
    fw_arg outputs = fw_read_arg(request, fw_field(given, "outputs"));
    fw_guarded graphs =
        fw_split_guards(fw_trace_finish(session->trace, outputs.items, outputs.count), repeats);
    fw_partition halves = {0};
    if (forward_outputs >= 0) {
        halves = partition(request, graphs.rest, (uint32_t)forward_outputs);
        session->backward = fw_graph_keep(context, halves.backward);
        graphs.rest = halves.forward;
        graphs.guards =
            graphs.guards ? partition(request, graphs.guards, 0).forward : NULL; // For its inputs.
    } else if (fw_trace_passes(session->trace).count) {
        request->thread = PyEval_SaveThread();
        graphs.rest = fw_program_recompute(graphs.rest, fw_trace_passes(session->trace), settings,
                                           find_target, request);
        take_gil(request);
    }
    session->unfrozen = freezes ? fw_graph_keep(context, graphs.rest) : NULL;
    PyObject *forward = add_program(request, graphs.rest);
    PyObject *guards = graphs.guards ? add_program(request, graphs.guards) : Py_NewRef(Py_None);
    request->result =
        fw_record(request->module, "{sN sN sN sI}", "forward", forward, "guards", guards, "saved_inputs",
                  saved_inputs(&halves), "saved_size_count", halves.sizes.count);
    session->trace = NULL;
    fw_scratch_clear(session->tracing);
}

// The backward graph for the gradients that a request wants, and which of its `count` tangents are present.
static const fw_graph *requested_backward(fw_request *request, const char **present, Py_ssize_t *count) {
    const fw_graph *backward = request->session->backward;
    PyObject *session = NULL;
    const char *wanted = NULL;
    Py_ssize_t wanted_count = 0;
    PyArg_ParseTuple(request->args, "Oy#y#", &session, present, count, &wanted, &wanted_count);
    fw_check_python(request);
    FW_ASSERT(request->context, backward && *count <= backward->inputs.count);
    FW_ASSERT(request->context, !wanted_count || wanted_count == backward->outputs.count);
    return wanted_count ? fw_without_gradients(backward, (const bool *)wanted) : backward;
}

void fw_serve_compile_backward(void *state) {
    fw_request *request = state;
    const char *present = NULL;
    Py_ssize_t count = 0;
    const fw_graph *backward = requested_backward(request, &present, &count);
    if (memchr(present, 0, (size_t)count)) {
        backward = fw_without_tangents(backward, (const bool *)present, (uint32_t)count);
    }
    request->result = add_program(request, backward);
}

// A byte for each input: whether the graph reads it.
static PyObject *read_inputs(const fw_graph *graph) {
    const bool *live = fw_graph_live(graph);
    char *is_read = FW_NEW(graph->context, char, graph->inputs.count + 1);
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        is_read[n] = (char)(graph->inputs.at[n].value != FW_NONE && live[graph->inputs.at[n].value]);
    }
    return PyBytes_FromStringAndSize(is_read, graph->inputs.count);
}

void fw_serve_backward_reads(void *state) {
    fw_request *request = state;
    const char *present = NULL;
    Py_ssize_t count = 0;
    const fw_graph *backward = requested_backward(request, &present, &count);
    const bool *is_read = fw_inputs_read(request->context, backward, (const bool *)present, (uint32_t)count);
    request->result = PyBytes_FromStringAndSize((const char *)is_read, backward->inputs.count);
}

void fw_serve_freeze(void *state) {
    fw_request *request = state;
    const fw_graph *graph = request->session->unfrozen;
    PyObject *session = NULL;
    const char *is_weight = NULL;
    Py_ssize_t count = 0;
    PyArg_ParseTuple(request->args, "Oy#", &session, &is_weight, &count);
    fw_check_python(request);
    FW_ASSERT(request->context, graph && count == graph->inputs.count);
    request->thread = PyEval_SaveThread();
    fw_frozen halves =
        fw_program_freeze(graph, (const bool *)is_weight, request->session->settings, find_target, request);
    take_gil(request);
    PyObject *once = add_program(request, halves.once);
    PyObject *rest = add_program(request, halves.rest);
    PyObject *checksums = add_program(request, fw_checksums_of_inputs(halves.once));
    request->result = fw_record(request->module, "{sN sN sN sN}", "once", once, "rest", rest, "checksums",
                                checksums, "is_read_once", read_inputs(halves.once));
}

// Runs a program with PyTorch as its host. The GIL is held only inside the callbacks. The runtime calls those
// to allocate a tensor, find a stream, run a step of ATen or deliver a result. Most pass the request on to
// python/fatwood/_run/host.py.
#include "python/extension.h"

typedef struct {
    fw_host callbacks;
    fw_module *module;
    PyObject *steps, *outputs;
    PyObject *observer;
    PyObject *allocate_saved; // Unless None, it makes the outputs from `first_saved` on.
    uint32_t first_saved;
    PyObject *ready; // If not NULL, for each of those a tensor to use again, or None for an ordinary new one.
    PyObject *diversion; // Closing it takes PyTorch off the capture stream.
    fw_gil gil;
    fw_pool pool;
    fw_task_counts counts; // Since the observer was last told.
} torch_host;

static torch_host *enter(fw_host *callbacks) {
    torch_host *host = (torch_host *)callbacks;
    if (host->gil.thread) {
        PyEval_RestoreThread(host->gil.thread);
    }
    return host;
}

static bool leave(torch_host *host) {
    bool is_sound = !PyErr_Occurred();
    if (host->gil.thread) {
        host->gil.thread = PyEval_SaveThread();
    }
    return is_sound;
}

PyObject *fw_integers(const int64_t *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int n = 0; tuple && n < count; n++) {
        PyTuple_SetItem(tuple, n, PyLong_FromLongLong(values[n]));
    }
    return tuple;
}

// Takes over a new reference, which may be NULL.
static int64_t take_integer(PyObject *object) {
    int64_t value = object ? PyLong_AsLongLong(object) : 0;
    Py_XDECREF(object);
    return value;
}

// An effect's token and an absent gradient are traced as tensors, and passed as None.
static fw_object with_data(const fw_module *module, PyObject *tensor) {
    fw_tensor_facts facts;
    return (fw_object){tensor,
                       tensor && fw_read_tensor(&module->tensors, tensor, &facts) ? facts.data : NULL};
}

// No Python runs for it, since a run may need a thousand.
static PyObject *new_tensor(const fw_module *module, const fw_layout *layout, PyObject *sizes,
                            PyObject *strides) {
    PyObject *arguments = sizes && strides ? PyTuple_Pack(2, sizes, strides) : NULL;
    PyObject *keywords = PyTuple_GetItem(PyTuple_GetItem(module->placements, layout->device), layout->dtype);
    PyObject *made = arguments && keywords ? PyObject_Call(module->allocate, arguments, keywords) : NULL;
    Py_XDECREF(arguments);
    return made;
}

static PyObject *new_output(const torch_host *host, const fw_layout *layout, uint32_t output) {
    const fw_tensors *tensors = &host->module->tensors;
    bool is_saved = host->allocate_saved != Py_None && output != FW_NONE && output >= host->first_saved;
    Py_ssize_t position = (Py_ssize_t)output - host->first_saved;
    bool is_listed = is_saved && host->ready && position < PyList_Size(host->ready);
    PyObject *ready = is_listed ? PyList_GetItem(host->ready, position) : NULL;
    fw_tensor_facts facts;
    if (ready && fw_read_tensor(tensors, ready, &facts) && fw_has_layout(tensors, &facts, layout)) {
        return Py_NewRef(ready);
    }
    PyObject *sizes = fw_integers(layout->sizes, layout->rank);
    PyObject *strides = fw_integers(layout->strides, layout->rank);
    PyObject *made = is_saved && ready != Py_None
                         ? PyObject_CallFunction(host->allocate_saved, "nOOiI", position, sizes, strides,
                                                 layout->dtype, layout->device)
                         : new_tensor(host->module, layout, sizes, strides);
    Py_XDECREF(sizes);
    Py_XDECREF(strides);
    return made;
}

static bool allocate(fw_host *callbacks, const fw_layout *layout, uint32_t output, fw_object *tensor) {
    enum { LARGE_TENSOR = 1 << 18 };
    double elements = 1;
    for (int dim = 0; dim < layout->rank; dim++) {
        elements *= (double)layout->sizes[dim];
    }
    bool is_large = layout->device == FW_CPU && elements >= LARGE_TENSOR;
    if (is_large) {
        fw_rejoin_slivers();
    }
    torch_host *host = enter(callbacks);
    if (callbacks->has_replayed && PyList_Size(host->module->garbage)) { // The device has work by now.
        PyList_SetSlice(host->module->garbage, 0, PY_SSIZE_T_MAX, NULL);
    }
    *tensor = with_data(host->module, new_output(host, layout, output));
    if (is_large && tensor->data) {
        fw_ask_for_huge_pages(tensor->data, (size_t)elements * fw_dtype_bytes(layout->dtype));
    }
    return leave(host);
}

static void release(fw_host *callbacks, void *handle) {
    torch_host *host = enter(callbacks);
    Py_DECREF((PyObject *)handle);
    leave(host);
}

static bool lease(fw_host *callbacks, fw_device device, size_t bytes, fw_object *memory) {
    if (device != FW_CPU) {
        return allocate(callbacks, &(fw_layout){FW_U8, device, 1, {(int64_t)bytes}, {1}, 0}, FW_NONE, memory);
    }
    if (fw_take_block(((torch_host *)callbacks)->module, bytes, memory)) {
        return true;
    }
    torch_host *host = enter(callbacks);
    PyErr_Format(PyExc_MemoryError, "Fatwood could not allocate a workspace of %zu bytes", bytes);
    return leave(host);
}

static void give_back(fw_host *callbacks, fw_device device, fw_object memory) {
    if (device == FW_CPU) {
        fw_return_block(((torch_host *)callbacks)->module, memory);
    } else {
        release(callbacks, memory.handle);
    }
}

static PyObject *referenced(const torch_host *host, const fw_reference *reference, bool is_output) {
    const fw_layout *window = &reference->window;
    if (!reference->is_view) {
        return Py_NewRef((PyObject *)reference->handle);
    }
    return PyObject_CallFunction(
        host->module->window, "ONNLi", reference->handle, fw_integers(window->sizes, window->rank),
        fw_integers(window->strides, window->rank), (long long)window->offset, is_output);
}

static bool call(fw_host *callbacks, uint32_t id, const fw_reference *operands, uint32_t operand_count,
                 const int64_t *sizes, uint32_t size_count, fw_object *results, uint32_t result_count) {
    torch_host *host = enter(callbacks);
    PyObject *tensors = PyList_New(operand_count);
    for (uint32_t n = 0; n < operand_count && !PyErr_Occurred(); n++) {
        PyList_SetItem(tensors, n, referenced(host, &operands[n], false));
    }
    PyObject *step = PyErr_Occurred() || id >= FW_RESERVE_CALL ? NULL : PyList_GetItem(host->steps, id);
    PyObject *given =
        step ? PyObject_CallFunction(step, "ON", tensors, fw_integers(sizes, (int)size_count)) : NULL;
    if (id >= FW_RESERVE_CALL && !PyErr_Occurred()) {
        given = PyObject_CallFunction(host->module->reserve, "IL", id - FW_RESERVE_CALL, (long long)sizes[0]);
    }
    for (uint32_t n = 0; n < result_count && !PyErr_Occurred(); n++) {
        results[n].handle = Py_XNewRef(PyList_GetItem(given, n));
    }
    Py_XDECREF(given);
    Py_XDECREF(tensors);
    return leave(host);
}

static bool adopt(fw_host *callbacks, const fw_layout *traced, fw_object *tensor) {
    torch_host *host = enter(callbacks);
    const fw_tensors *tensors = &host->module->tensors;
    fw_tensor_facts facts;
    if (fw_read_tensor(tensors, tensor->handle, &facts) && facts.data &&
        fw_has_layout(tensors, &facts, traced) && fw_is_unnegated(tensors, tensor->handle)) {
        tensor->data = facts.data;
        return leave(host);
    }
    PyObject *adopted = PyObject_CallFunction(
        host->module->adopt, "ONNiI", tensor->handle, fw_integers(traced->sizes, traced->rank),
        fw_integers(traced->strides, traced->rank), traced->dtype, traced->device);
    if (adopted) {
        Py_DECREF((PyObject *)tensor->handle);
        *tensor = with_data(host->module, adopted);
    }
    return leave(host);
}

static bool measure(fw_host *callbacks, void *handle, fw_measure what, int dim, int64_t *value) {
    torch_host *host = enter(callbacks);
    fw_tensor_facts facts;
    if (what == FW_MEASURE_VALUE) {
        *value = PyLong_AsLongLong(handle);
    } else if (Py_TYPE((PyObject *)handle) == host->module->tensors.type &&
               fw_read_tensor(&host->module->tensors, handle, &facts) && dim < facts.rank) {
        *value = (what == FW_MEASURE_SIZE ? facts.sizes : facts.strides)[dim];
    } else {
        *value =
            take_integer(PyObject_CallMethod(handle, what == FW_MEASURE_SIZE ? "size" : "stride", "i", dim));
    }
    return leave(host);
}

static bool stream(fw_host *callbacks, fw_device device, void **found) {
    if (device == FW_CPU) {
        return true;
    }
    torch_host *host = enter(callbacks);
    PyObject *address = PyObject_CallFunction(host->module->stream, "I", device - 1);
    *found = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    return leave(host);
}

// They come in order, and in a loop those of one iteration after those of another.
static bool deliver(fw_host *callbacks, uint32_t output, const fw_reference *tensor, const int64_t *integer) {
    (void)output;
    torch_host *host = enter(callbacks);
    PyObject *given = tensor    ? referenced(host, tensor, true)
                      : integer ? PyLong_FromLongLong(*integer)
                                : Py_NewRef(Py_None);
    if (given) {
        PyList_Append(host->outputs, given);
        Py_DECREF(given);
    }
    return leave(host);
}

static bool poll_signals(fw_host *callbacks) {
    torch_host *host = enter(callbacks);
    PyErr_CheckSignals();
    return leave(host);
}

static bool observe(fw_host *callbacks, uint32_t step, const int64_t *symbols, uint32_t symbol_count) {
    torch_host *host = enter(callbacks);
    Py_XDECREF(PyObject_CallFunction(
        host->observer, "Iy#(LLi)", step, (const char *)symbols, (Py_ssize_t)(symbol_count * sizeof *symbols),
        (long long)host->counts.tasks, (long long)host->counts.rounds, host->counts.workers));
    host->counts = (fw_task_counts){0};
    return leave(host);
}

static fw_capture_scope pause_others(fw_host *callbacks) {
    return fw_pause_others(&((torch_host *)callbacks)->gil);
}

static void *divert(fw_host *callbacks, fw_device device, void *capture_stream) {
    torch_host *host = (torch_host *)callbacks;
    PyObject *both =
        PyObject_CallFunction(host->module->divert, "IN", device - 1, PyLong_FromVoidPtr(capture_stream));
    PyObject *pool = both && both != Py_None ? Py_NewRef(PyTuple_GetItem(both, 0)) : NULL;
    host->diversion = pool ? Py_NewRef(PyTuple_GetItem(both, 1)) : NULL;
    Py_XDECREF(both);
    return pool;
}

static bool resume_others(fw_host *callbacks) {
    torch_host *host = (torch_host *)callbacks;
    if (host->diversion) {
        PyObject *raised[3];
        PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
        Py_XDECREF(PyObject_CallMethod(host->diversion, "close", NULL));
        Py_CLEAR(host->diversion);
        if (raised[0]) {
            PyErr_Restore(raised[0], raised[1], raised[2]);
        }
    }
    return fw_resume_others(&host->gil);
}

static bool read_inputs(const fw_module *module, const fw_graph *graph, PyObject *list, fw_object *inputs) {
    if (PyList_Size(list) != graph->inputs.count) {
        PyErr_Format(PyExc_TypeError, "the graph takes %u inputs, and was given %zd", graph->inputs.count,
                     PyList_Size(list));
    }
    for (uint32_t n = 0; n < graph->inputs.count && !PyErr_Occurred(); n++) {
        fw_value value = graph->inputs.at[n].value;
        PyObject *item = PyList_GetItem(list, n);
        inputs[n] = (fw_object){item, NULL};
        if (value != FW_NONE && fw_dtype_of(graph, value) != FW_OPAQUE) {
            // Guards have seen a plain input. A hook may have made a saved one anything.
            if (graph->inputs.at[n].role == FW_INPUT_SAVED) {
                inputs[n] = with_data(module, item);
            } else {
                fw_read_address(&module->tensors, item, &inputs[n].data);
            }
        }
        if (!inputs[n].data && graph->inputs.at[n].role != FW_INPUT_SAVED && item != Py_None &&
            value != FW_NONE && fw_dtype_of(graph, value) != FW_OPAQUE &&
            !fw_read_tensor(&module->tensors, item, &(fw_tensor_facts){0})) {
            PyErr_Format(PyExc_TypeError, "input %u of the graph is not a tensor with memory of its own", n);
        }
    }
    return !PyErr_Occurred();
}

static bool is_released_by_run(const fw_graph *graph, uint32_t n) {
    return graph->inputs.at[n].role == FW_INPUT_SAVED && graph->inputs.at[n].value != FW_NONE;
}

// Tells the caller through the exception, since several threads may be running one program.
static void mark_undone(void) {
    PyObject *type = NULL;
    PyObject *value = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    (void)PyObject_SetAttrString(value, "_fatwood_is_undone", Py_True);
    PyErr_Restore(type, value, traceback);
}

// Empties the list of inputs, so that a saved tensor is freed as soon as its last user has run.
static bool run_program(torch_host *host, const fw_program *program, PyObject *list, fw_object *inputs,
                        fw_repetition *loop) {
    const fw_graph *graph = fw_program_describe(program)->graph;
    fw_error error = {0};
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        Py_INCREF((PyObject *)inputs[n].handle);
    }
    PyList_SetSlice(list, 0, graph->inputs.count, NULL);
    host->gil.thread = PyEval_SaveThread();
    bool is_done = loop ? fw_program_repeat(program, &host->callbacks, inputs, loop, &error)
                        : fw_program_run(program, &host->callbacks, inputs, &error);
    PyEval_RestoreThread(host->gil.thread);
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        if (!is_released_by_run(graph, n)) {
            Py_DECREF((PyObject *)inputs[n].handle);
        }
    }
    if (!is_done) {
        fw_raise(host->module, &error);
    }
    if (host->callbacks.is_undone) {
        mark_undone();
    }
    return is_done;
}

static bool measure_inputs(torch_host *host, const fw_graph *graph, PyObject *list, int64_t *symbols) {
    for (uint32_t n = 0; n < graph->bindings.count; n++) {
        const fw_binding *binding = &graph->bindings.at[n];
        PyObject *input = PyList_GetItem(list, binding->source);
        if (!input ||
            !measure(&host->callbacks, input, binding->measure, binding->dim, &symbols[binding->symbol])) {
            return false;
        }
    }
    return true;
}

// The position of the first program that suits the inputs, among those with these numbers. If none does, the
// values of the symbols.
PyObject *fw_find_variant(PyObject *module, PyObject *args) {
    torch_host host = {.module = PyModule_GetState(module)};
    PyObject *capsule = NULL;
    PyObject *numbers = NULL;
    PyObject *list = NULL;
    const fw_session *session =
        PyArg_ParseTuple(args, "OO!O!", &capsule, &PyList_Type, &numbers, &PyList_Type, &list)
            ? fw_session_of(capsule)
            : NULL;
    size_t count = session ? fw_symbol_count(session->algebra) : 0;
    int64_t *symbols = session ? PyMem_Calloc(count + 1, sizeof *symbols) : NULL;
    if (!symbols) {
        return session ? PyErr_NoMemory() : NULL;
    }
    PyObject *found = NULL;
    for (Py_ssize_t n = 0; n < PyList_Size(numbers) && !found && !PyErr_Occurred(); n++) {
        const fw_program *program =
            fw_program_of(capsule, (uint32_t)PyLong_AsUnsignedLong(PyList_GetItem(numbers, n)));
        if (program && (n || measure_inputs(&host, fw_program_describe(program)->graph, list, symbols)) &&
            fw_program_suits(program, symbols)) {
            found = PyLong_FromSsize_t(n);
        }
    }
    if (!found && !PyErr_Occurred()) {
        found = PyBytes_FromStringAndSize((const char *)symbols, (Py_ssize_t)(count * sizeof *symbols));
    }
    PyMem_Free(symbols);
    return found;
}

static torch_host new_host(PyObject *module) {
    return (torch_host){.callbacks = {NULL, allocate, lease, give_back, call, adopt, measure, stream, release,
                                      deliver, poll_signals, .pause_others = pause_others,
                                      .resume_others = resume_others, .divert = divert},
                        .module = PyModule_GetState(module),
                        .allocate_saved = Py_None};
}

// Appends to the host's outputs. The program is NULL if an exception is set.
static bool serve_run(torch_host *host, const fw_program *program, PyObject *list, PyObject *replays,
                      fw_repetition *loop) {
    host->callbacks.replays = program && replays != Py_None ? fw_replays_of(replays) : NULL;
    if (!program || PyErr_Occurred()) {
        return false;
    }
    const fw_graph *graph = fw_program_describe(program)->graph;
    host->pool = host->module->pool;
    host->pool.threads = (int)take_integer(PyObject_CallNoArgs(host->module->threads));
    host->pool.counts = host->observer ? &host->counts : NULL;
    host->callbacks.pool = host->pool.fork ? &host->pool : NULL;
    host->callbacks.observe = host->observer ? observe : NULL;
    fw_object *inputs = PyMem_Calloc(graph->inputs.count, sizeof *inputs);
    bool is_done = inputs ? read_inputs(host->module, graph, list, inputs) &&
                                run_program(host, program, list, inputs, loop)
                          : PyErr_NoMemory() != NULL;
    PyMem_Free(inputs);
    return is_done;
}

PyObject *fw_run(PyObject *module, PyObject *args) {
    torch_host host = new_host(module);
    PyObject *replays = Py_None;
    PyObject *capsule = NULL;
    PyObject *list = NULL;
    unsigned number = 0;
    if (!PyArg_ParseTuple(args, "OIO!O!|IOOIO!O", &capsule, &number, &PyList_Type, &host.steps, &PyList_Type,
                          &list, &host.callbacks.settings, &replays, &host.allocate_saved, &host.first_saved,
                          &PyList_Type, &host.ready, &host.observer)) {
        return NULL;
    }
    host.outputs = PyList_New(0);
    if (!host.outputs || !serve_run(&host, fw_program_of(capsule, number), list, replays, NULL)) {
        Py_XDECREF(host.outputs);
        return NULL;
    }
    return Py_BuildValue("NO", host.outputs, host.callbacks.has_replayed ? Py_True : Py_False);
}

PyObject *fw_repeat(PyObject *module, PyObject *args) {
    torch_host host = new_host(module);
    PyObject *replays = NULL;
    PyObject *capsule = NULL;
    PyObject *list = NULL;
    PyObject *record = NULL;
    unsigned number = 0;
    fw_python_loop loop;
    if (!PyArg_ParseTuple(args, "OIO!O!IOO", &capsule, &number, &PyList_Type, &host.steps, &PyList_Type,
                          &list, &host.callbacks.settings, &replays, &record) ||
        !fw_read_loop(host.module, record, &host.gil, &loop)) {
        return NULL;
    }
    host.outputs = fw_list_field(record, "outputs", &(uint32_t){0});
    serve_run(&host, host.outputs ? fw_program_of(capsule, number) : NULL, list, replays, &loop.loop);
    fw_write_progress(&loop.loop, record);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(host.callbacks.has_replayed);
}

// What python/fatwood/_cuda_graphs.py needs at every call, in order to replay a captured run.
#include "python/extension.h"

// Writes the words that a run depends on, and returns how many. Returns -1 for anything that a capture cannot
// hold. Guards have seen the layout of most tensors, so their addresses are all that is left.
static int64_t describe(const fw_tensors *tensors, PyObject *input, bool is_settled, int64_t *words,
                        int64_t *address) {
    fw_tensor_facts facts;
    *address = 0;
    if (input == Py_None || PyLong_Check(input)) {
        words[0] = input == Py_None ? -1 : -2;
        words[1] = input == Py_None ? 0 : PyLong_AsLongLong(input);
        return 2;
    }
    if (is_settled) {
        bool is_read = fw_read_address(tensors, input, &facts.data);
        *address = (intptr_t)facts.data;
        return is_read ? 0 : -1;
    }
    if (!fw_read_tensor(tensors, input, &facts) || facts.rank > FW_MAX_RANK || facts.device == FW_CPU) {
        return -1;
    }
    *address = (intptr_t)facts.data;
    words[0] = facts.rank << 32 | facts.dtype;
    for (int64_t dim = 0; dim < facts.rank; dim++) {
        words[1 + 2 * dim] = facts.sizes[dim];
        words[2 + 2 * dim] = facts.sizes[dim] == 1 ? 0 : facts.strides[dim];
    }
    return 1 + 2 * facts.rank;
}

PyObject *fw_survey(PyObject *module, PyObject *args) {
    const fw_module *state = PyModule_GetState(module);
    PyObject *inputs = NULL;
    const char *settled = NULL;
    Py_ssize_t count = 0;
    if (!PyArg_ParseTuple(args, "O!y#", &PyList_Type, &inputs, &settled, &count)) {
        return NULL;
    }
    int64_t *addresses = PyMem_Malloc((size_t)count * (2 + 2 * FW_MAX_RANK) * sizeof *addresses);
    if (!addresses) {
        return PyErr_NoMemory();
    }
    int64_t *words = addresses + count;
    int64_t length = PyList_Size(inputs) == count ? 0 : -1;
    for (Py_ssize_t n = 0; n < count && length >= 0; n++) {
        int64_t more =
            describe(&state->tensors, PyList_GetItem(inputs, n), settled[n], words + length, &addresses[n]);
        length = more < 0 ? -1 : length + more;
    }
    PyObject *result = NULL;
    if (!PyErr_Occurred()) {
        result = length < 0 ? Py_NewRef(Py_None)
                            : Py_BuildValue("y#y#", words, (Py_ssize_t)length * 8, addresses, count * 8);
    }
    PyMem_Free(addresses);
    return result;
}

PyObject *fw_settled_inputs(const fw_graph *graph) {
    PyObject *marks = PyBytes_FromStringAndSize(NULL, graph->inputs.count);
    char *is_settled = marks ? PyBytes_AsString(marks) : NULL;
    for (uint32_t n = 0; marks && n < graph->inputs.count; n++) {
        const fw_input *input = &graph->inputs.at[n];
        is_settled[n] = (char)(input->value != FW_NONE && input->role == FW_INPUT_PLAIN && !input->is_flat &&
                               fw_node_of(graph, input->value)->device != FW_CPU);
    }
    for (uint32_t n = 0; marks && n < graph->bindings.count; n++) {
        is_settled[graph->bindings.at[n].source] = false;
    }
    return marks;
}

PyObject *fw_check_faults(PyObject *module, PyObject *args) {
    PyObject *capsule = NULL;
    PyObject *stream = NULL;
    unsigned number = 0;
    fw_error error = {0};
    const fw_program *program =
        PyArg_ParseTuple(args, "OIO", &capsule, &number, &stream) ? fw_program_of(capsule, number) : NULL;
    if (!program) {
        return NULL;
    }
    bool is_sound = fw_program_check(program, PyLong_AsVoidPtr(stream), &error);
    return is_sound ? Py_NewRef(Py_None) : fw_raise(PyModule_GetState(module), &error);
}

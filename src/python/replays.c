// What python/fatwood/_cuda_graphs.py needs at every call, in order to replay a captured run.
#include "python/extension.h"

enum { MOST_COPIES = 4 }; // More are quicker in one kernel.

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

// Both are dense, with one layout.
static bool read_copy(const fw_tensors *tensors, PyObject *to, PyObject *from, fw_copy *copy) {
    fw_tensor_facts facts;
    if (!fw_read_tensor(tensors, to, &facts) || !fw_read_address(tensors, from, &copy->from)) {
        return false;
    }
    fw_dtype dtype = 0;
    while (dtype < FW_OPAQUE && tensors->dtypes[dtype] != facts.dtype) {
        dtype++;
    }
    copy->to = facts.data;
    copy->bytes = dtype < FW_OPAQUE ? (size_t)fw_dtype_bytes(dtype) : 0;
    for (int64_t dim = 0; dim < facts.rank; dim++) {
        copy->bytes *= (size_t)facts.sizes[dim];
    }
    return dtype < FW_OPAQUE;
}

PyObject *fw_copy_and_check(PyObject *module, PyObject *args) {
    const fw_module *state = PyModule_GetState(module);
    PyObject *capsule = NULL;
    PyObject *stream = NULL;
    PyObject *sides[2] = {NULL, NULL};
    unsigned number = 0;
    const fw_program *program = PyArg_ParseTuple(args, "OIOO!O!", &capsule, &number, &stream, &PyList_Type,
                                                 &sides[0], &PyList_Type, &sides[1])
                                    ? fw_program_of(capsule, number)
                                    : NULL;
    if (!program) {
        return NULL;
    }
    fw_copy copies[MOST_COPIES];
    Py_ssize_t count = PyList_Size(sides[0]);
    bool is_read = count <= MOST_COPIES && count == PyList_Size(sides[1]);
    for (Py_ssize_t n = 0; is_read && n < count; n++) {
        is_read =
            read_copy(&state->tensors, PyList_GetItem(sides[0], n), PyList_GetItem(sides[1], n), &copies[n]);
    }
    fw_error error = {0};
    bool is_sound =
        fw_program_copy(program, PyLong_AsVoidPtr(stream), copies, is_read ? (size_t)count : 0, &error);
    return is_sound ? PyBool_FromLong(is_read) : fw_raise(state, &error);
}

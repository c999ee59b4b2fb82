// The reference meaning of a graph. Each live node gets a dense tensor of its own, which is filled one
// element at a time. A routine brings its own interpreter, or else its decomposition is run. Last, outputs
// are read as the host would see them, through their strides and windows.
#include "graph/interpret.h"

#include "graph/routine.h"

#include <string.h>

typedef struct fw_interpreter {
    const fw_graph *graph;
    const void *const *inputs;
    const int64_t *symbols;
    fw_outcome outcome;
} interpreter;

static int64_t evaluate(const interpreter *run, fw_expr expr, const int64_t *variables) {
    return fw_expr_evaluate(run->graph->algebra, expr, run->symbols, variables);
}

static fw_dense new_tensor(const interpreter *run, fw_dtype dtype, fw_dims shape) {
    fw_context *context = run->graph->context;
    fw_dense tensor = {.dtype = dtype, .rank = shape.rank, .count = 1};
    for (int dim = 0; dim < shape.rank; dim++) {
        tensor.sizes[dim] = evaluate(run, shape.at[dim], NULL);
        if (tensor.sizes[dim] < 0 || __builtin_mul_overflow(tensor.count, tensor.sizes[dim], &tensor.count)) {
            fw_fail(context, FW_ERROR_INVALID, "a size is negative or too large");
        }
    }
    tensor.data = fw_allocate(context, (size_t)tensor.count, (size_t)fw_dtype_bytes(dtype));
    return tensor;
}

void fw_dense_index(const fw_dense *tensor, int64_t position, int64_t *index) {
    for (int dim = tensor->rank - 1; dim >= 0; dim--) {
        index[dim] = position % tensor->sizes[dim];
        position /= tensor->sizes[dim];
    }
}

int64_t fw_dense_position(const fw_evaluation *at, const fw_dense *tensor, const int64_t *index) {
    int64_t position = 0;
    for (int dim = 0; dim < tensor->rank; dim++) {
        if (index[dim] < 0 || index[dim] >= tensor->sizes[dim]) {
            fw_fail(at->graph->context, FW_ERROR_INVALID, "v%td (%s): index %lld leaves a dimension of %lld",
                    at->result - at->run->outcome.values, fw_op_describe(at->node->op)->name,
                    (long long)index[dim], (long long)tensor->sizes[dim]);
        }
        position = position * tensor->sizes[dim] + index[dim];
    }
    return position;
}

const fw_dense *fw_dense_operand(const fw_evaluation *at, uint32_t position) {
    return &at->run->outcome.values[at->node->operands[position]];
}

// Where the node's map sends the element of `domain` at `position`. Index operands start at `first_index`.
static int64_t follow_map(const fw_evaluation *at, const fw_dense *domain, int64_t position,
                          uint32_t first_index) {
    int64_t variables[FW_MAX_VARIABLES] = {0};
    fw_dense_index(domain, position, variables);
    for (uint32_t i = first_index; i < at->node->operand_count; i++) {
        variables[FW_FIRST_INDIRECT + i - first_index] =
            fw_dense_load(fw_dense_operand(at, i), position).integer;
    }
    int64_t index[FW_MAX_RANK] = {0};
    for (int dim = 0; dim < at->node->map.rank; dim++) {
        index[dim] = evaluate(at->run, at->node->map.at[dim], variables);
    }
    return fw_dense_position(at, fw_dense_operand(at, 0), index);
}

fw_scalar fw_combine(const fw_node *node, fw_scalar total, fw_scalar value) {
    if (node->combine == FW_OP_NONE) {
        return value;
    }
    fw_dtype dtype = node->combine == FW_OP_ADD && fw_is_float(node->dtype) ? FW_F64 : node->dtype;
    return fw_scalar_apply(node->combine, dtype, dtype, (fw_scalar[]){total, value});
}

// The operators whose elements can be found one by one.

static fw_scalar pointwise_element(const fw_evaluation *at, int64_t position) {
    const fw_node *node = at->node;
    fw_scalar operands[3] = {0};
    for (uint32_t i = 0; i < node->operand_count; i++) {
        operands[i] = fw_dense_load(fw_dense_operand(at, i), position);
    }
    if (node->op == FW_OP_CHECK && !operands[0].integer) {
        at->run->outcome.faults |= node->fault;
    }
    return fw_scalar_apply(node->op, node->dtype, fw_dense_operand(at, node->operand_count - 1)->dtype,
                           operands);
}

static fw_scalar iota_element(const fw_evaluation *at, int64_t position) {
    int64_t variables[FW_MAX_VARIABLES] = {0};
    fw_dense_index(at->result, position, variables);
    return (fw_scalar){.integer = evaluate(at->run, at->node->map.at[0], variables)};
}

static fw_scalar segments_element(const fw_evaluation *at, int64_t position) {
    int64_t width = at->result->sizes[2];
    fw_scalar total = fw_scalar_identity(at->node->combine, at->node->dtype);
    for (int64_t row = fw_dense_load(fw_dense_operand(at, 1), position / width).integer;
         row < fw_dense_load(fw_dense_operand(at, 2), position / width).integer; row++) {
        int64_t index[] = {0, row, position % width};
        total = fw_combine(
            at->node, total,
            fw_dense_load(fw_dense_operand(at, 0), fw_dense_position(at, fw_dense_operand(at, 0), index)));
    }
    return total;
}

static fw_scalar element(const fw_evaluation *at, int64_t position) {
    const fw_node *node = at->node;
    switch (node->op) {
    case FW_OP_INPUT: return fw_scalar_load(node->dtype, at->run->inputs[node->input], position);
    case FW_OP_CONSTANT: return node->scalar;
    case FW_OP_UNDEFINED: return (fw_scalar){0};
    case FW_OP_IOTA: return iota_element(at, position);
    case FW_OP_VIEW: return fw_dense_load(fw_dense_operand(at, 0), follow_map(at, at->result, position, 1));
    case FW_OP_PIN:
    case FW_OP_TRANSFER: return fw_dense_load(fw_dense_operand(at, 0), position);
    case FW_OP_SEGMENTS: return segments_element(at, position);
    default: return pointwise_element(at, position);
    }
}

// The others.

static int64_t reduced_position(const fw_evaluation *at, int64_t position) {
    const fw_node *node = at->node;
    int64_t index[FW_MAX_RANK] = {0};
    fw_dense_index(fw_dense_operand(at, 0), position, index);
    for (uint32_t dims = node->reduced_dims; dims; dims &= dims - 1) {
        index[__builtin_ctz(dims)] = 0;
    }
    return fw_dense_position(at, at->result, index);
}

// A scatter and a reduction both send each of their values to one element of the result.
static void accumulate(const fw_evaluation *at) {
    const fw_node *node = at->node;
    bool is_scatter = node->op == FW_OP_SCATTER;
    fw_scalar *totals = FW_NEW(at->graph->context, fw_scalar, (size_t)at->result->count);
    for (int64_t i = 0; i < at->result->count; i++) {
        totals[i] = is_scatter ? fw_dense_load(fw_dense_operand(at, 0), i)
                               : fw_scalar_identity(node->combine, node->dtype);
    }
    const fw_dense *values = fw_dense_operand(at, is_scatter);
    for (int64_t i = 0; i < values->count; i++) {
        fw_scalar *total = &totals[is_scatter ? follow_map(at, values, i, 2) : reduced_position(at, i)];
        *total = fw_combine(node, *total, fw_dense_load(values, i));
    }
    for (int64_t i = 0; i < at->result->count; i++) {
        fw_dense_store(at->result, i, totals[i]);
    }
}

// Runs the decomposition as a small graph of its own, whose inputs are the operands.
static void interpret_decomposition(const fw_evaluation *at) {
    fw_graph *graph = fw_graph_new(at->graph->context, at->graph->algebra);
    fw_node node = *at->node;
    fw_value *operands = FW_NEW(graph->context, fw_value, node.operand_count);
    const void **inputs = FW_NEW(graph->context, const void *, node.operand_count);
    for (uint32_t i = 0; i < node.operand_count; i++) {
        const fw_node *x = fw_node_of(at->graph, node.operands[i]);
        operands[i] = fw_input_tensor(graph, x->dtype, x->device, x->shape,
                                      fw_dense_strides(graph->algebra, x->shape, fw_row_major()));
        inputs[i] = fw_dense_operand(at, i)->data;
    }
    node.operands = operands;
    fw_value value = fw_definition_of(node.op)->decompose(graph, &node, NULL);
    FW_PUSH(graph->context, graph->outputs, (fw_output){.value = value, .size = FW_NONE});
    fw_outcome outcome = fw_graph_interpret(graph, inputs, at->run->symbols);
    *at->result = outcome.outputs[0];
    at->run->outcome.faults |= outcome.faults;
}

static void run_node(interpreter *run, fw_value value) {
    const fw_node *node = fw_node_of(run->graph, value);
    if (node->op == FW_OP_CALL) {
        fw_fail(run->graph->context, FW_ERROR_UNSUPPORTED, "v%u: the interpreter cannot call the host",
                value);
    }
    if (node->op == FW_OP_PARAMETER) {
        fw_fail(run->graph->context, FW_ERROR_UNSUPPORTED, "v%u: only a kernel knows a parameter", value);
    }
    const fw_evaluation at = {run->graph, node, &run->outcome.values[value], run};
    const fw_definition *routine = fw_definition_of(node->op);
    *at.result = new_tensor(run, node->dtype, node->shape);
    if (routine->interpret) {
        routine->interpret(&at);
    } else if (routine->decompose) {
        interpret_decomposition(&at);
    } else if (node->op == FW_OP_SCATTER || node->op == FW_OP_REDUCE) {
        accumulate(&at);
    } else {
        for (int64_t i = 0; i < at.result->count; i++) {
            fw_dense_store(at.result, i, element(&at, i));
        }
    }
}

// What the host sees. It reads an input after the updates to its memory.

static int64_t address_of(const interpreter *run, const fw_dense *tensor, fw_dims strides, int64_t position) {
    int64_t index[FW_MAX_RANK] = {0};
    fw_dense_index(tensor, position, index);
    int64_t address = 0;
    for (int dim = 0; dim < tensor->rank; dim++) {
        address += index[dim] * evaluate(run, strides.at[dim], NULL);
    }
    return address;
}

static void write_memory(const interpreter *run, fw_dense *memory, const fw_dense *tensor, fw_dims strides) {
    int64_t span = tensor->count ? address_of(run, tensor, strides, tensor->count - 1) + 1 : 0;
    if (span > memory->count) {
        size_t bytes = (size_t)fw_dtype_bytes(memory->dtype);
        void *grown = fw_allocate(run->graph->context, (size_t)span, bytes);
        memory->data = memory->count ? memcpy(grown, memory->data, (size_t)memory->count * bytes) : grown;
        memory->count = span;
    }
    for (int64_t i = 0; i < tensor->count; i++) {
        fw_dense_store(memory, address_of(run, tensor, strides, i), fw_dense_load(tensor, i));
    }
}

static fw_dense read_tensor(const interpreter *run, const fw_output *output) {
    const fw_graph *graph = run->graph;
    const fw_node *node = fw_node_of(graph, output->value);
    const fw_dense *value = &run->outcome.values[output->value];
    if (!output->window.is_view && (node->op != FW_OP_INPUT || !graph->updates.count)) {
        return *value;
    }
    fw_dense memory = {.dtype = node->dtype};
    write_memory(run, &memory, value, node->strides);
    for (uint32_t i = 0; i < graph->updates.count; i++) {
        if (node->op == FW_OP_INPUT && graph->updates.at[i].input == node->input) {
            write_memory(run, &memory, &run->outcome.updates[i], graph->updates.at[i].strides);
        }
    }
    fw_window window =
        output->window.is_view ? output->window : (fw_window){true, node->shape, node->strides, FW_ZERO, 0};
    fw_dense seen = new_tensor(run, node->dtype, window.sizes);
    for (int64_t i = 0; i < seen.count; i++) {
        int64_t address = evaluate(run, window.offset, NULL) + address_of(run, &seen, window.strides, i);
        if (address < 0 || address >= memory.count) {
            fw_fail(graph->context, FW_ERROR_INVALID, "a window leaves v%u", output->value);
        }
        fw_dense_store(&seen, i, fw_dense_load(&memory, address));
    }
    return seen;
}

static fw_dense read_output(const interpreter *run, const fw_output *output) {
    if (output->value != FW_NONE) {
        return read_tensor(run, output);
    }
    if (output->size == FW_NONE) {
        return (fw_dense){0};
    }
    fw_dense integer = new_tensor(run, FW_I64, FW_SCALAR_SHAPE);
    fw_dense_store(&integer, 0, (fw_scalar){.integer = evaluate(run, output->size, NULL)});
    return integer;
}

fw_outcome fw_graph_interpret(const fw_graph *graph, const void *const *inputs, const int64_t *symbols) {
    interpreter run = {graph,
                       inputs,
                       symbols,
                       {.values = FW_NEW(graph->context, fw_dense, graph->nodes.count),
                        .outputs = FW_NEW(graph->context, fw_dense, graph->outputs.count),
                        .updates = FW_NEW(graph->context, fw_dense, graph->updates.count)}};
    const bool *live = fw_graph_live(graph);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        if (live[value]) {
            run_node(&run, value);
        }
    }
    for (uint32_t i = 0; i < graph->updates.count; i++) {
        run.outcome.updates[i] = run.outcome.values[graph->updates.at[i].value];
    }
    for (uint32_t i = 0; i < graph->outputs.count; i++) {
        run.outcome.outputs[i] = read_output(&run, &graph->outputs.at[i]);
    }
    return run.outcome;
}

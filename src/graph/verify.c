// Checks that a graph follows the rules of graph.h. Tests run it after every pass, and a reader runs it on
// each exported file, so it must refuse any malformed graph without reading outside it.
#include "graph/routine.h"

static _Noreturn void refuse(const fw_verifier *check, const char *rule) {
    const fw_graph *graph = check->graph;
    const fw_node *node = check->node;
    if (!node) {
        fw_fail(graph->context, FW_ERROR_INVALID, "%s %u: %s", check->part, check->number, rule);
    }
    fw_text origin = {.context = graph->context};
    if (node->origin < graph->origins.count) {
        fw_print(&origin, " from %s", graph->origins.at[node->origin].name);
    }
    fw_fail(graph->context, FW_ERROR_INVALID, "v%u (%s%s): %s", check->number, fw_op_describe(node->op)->name,
            fw_text_string(&origin), rule);
}

void fw_require(const fw_verifier *check, bool holds, const char *rule) {
    if (!holds) {
        refuse(check, rule);
    }
}

void fw_require_operands(const fw_verifier *check, uint32_t fewest, uint32_t most) {
    uint32_t count = check->node->operand_count;
    fw_require(check, count >= fewest && count <= most, "wrong number of operands");
}

void fw_require_dtype(const fw_verifier *check, const fw_node *node, fw_dtype dtype) {
    if (node->dtype != dtype) {
        refuse(check, fw_format(check->graph->context, "found type %s, expected %s",
                                fw_dtype_name(node->dtype), fw_dtype_name(dtype)));
    }
}

void fw_require_shape(const fw_verifier *check, const fw_node *node, fw_dims shape) {
    if (!fw_dims_equal(node->shape, shape)) {
        fw_text rule = {.context = check->graph->context};
        fw_print(&rule, "found shape ");
        fw_dims_print(&rule, check->algebra, node->shape);
        fw_print(&rule, ", expected ");
        fw_dims_print(&rule, check->algebra, shape);
        refuse(check, fw_text_string(&rule));
    }
}

void fw_require_tensor(const fw_verifier *check, const fw_node *node, fw_dtype dtype, fw_dims shape) {
    fw_require_dtype(check, node, dtype);
    fw_require_shape(check, node, shape);
}

static void require_size(const fw_verifier *check, fw_expr size) {
    fw_require(check, !fw_expr_variables(check->algebra, size), "a size or stride holds an index variable");
}

static void require_sizes(const fw_verifier *check, fw_dims sizes) {
    fw_require(check, sizes.rank >= 0 && sizes.rank <= FW_MAX_RANK, "the rank is out of range");
    for (int dim = 0; dim < sizes.rank; dim++) {
        require_size(check, sizes.at[dim]);
    }
}

static void require_strides(const fw_verifier *check, fw_dims shape, fw_dims strides) {
    fw_require(check, strides.rank == shape.rank, "each dimension needs one stride");
    require_sizes(check, strides);
}

static bool accepts(fw_op op, fw_dtype dtype) {
    return fw_op_describe(op)->types >> dtype & 1;
}

void fw_require_combine(const fw_verifier *check) {
    fw_op combine = check->node->combine;
    fw_require(check,
               combine == FW_OP_ADD || combine == FW_OP_MUL || combine == FW_OP_MIN || combine == FW_OP_MAX,
               "it must combine by add, mul, min or max");
    fw_require(check, accepts(combine, check->node->dtype), "it cannot combine values of this type");
}

static fw_dtype same_width_twin(fw_dtype dtype) {
    switch (dtype) {
    case FW_I32: return FW_F32;
    case FW_F32: return FW_I32;
    case FW_I64: return FW_F64;
    default: return FW_I64;
    }
}

static void verify_pointwise(const fw_verifier *check) {
    const fw_node *node = check->node;
    uint32_t arity = (uint32_t)fw_op_describe(node->op)->arity;
    fw_require_operands(check, arity, arity);
    fw_dtype from = fw_operand(check, arity - 1)->dtype;
    fw_require(check, accepts(node->op, from), "it does not accept this type");
    bool has_condition = fw_op_is(node->op, FW_CONDITIONAL);
    for (uint32_t i = 0; i < arity; i++) {
        fw_require_tensor(check, fw_operand(check, i), has_condition && i == 0 ? FW_BOOL : from, node->shape);
    }
    fw_require(check, node->op != FW_OP_CHECK || node->fault, "it names no fault");
    switch (node->op) {
    case FW_OP_CAST: break;
    case FW_OP_NARROW:
        fw_require(check, from == FW_F32 && fw_is_half(node->dtype), "it must go from f32 to a half type");
        break;
    case FW_OP_BITCAST: fw_require_dtype(check, node, same_width_twin(from)); break;
    case FW_OP_E4M3: fw_require_dtype(check, node, FW_I32); break;
    case FW_OP_PHILOX:
        fw_require_dtype(check, fw_operand(check, 0), FW_I64);
        fw_require_dtype(check, node, FW_I32);
        break;
    default: fw_require_dtype(check, node, fw_is_comparison(node->op) ? FW_BOOL : from); break;
    }
}

// Proofs about a variable trust its extent, so that must be the size of its dimension.
static void verify_variables(const fw_verifier *check, fw_expr expr, const fw_dims *shape, uint32_t indices) {
    if (!fw_expr_variables(check->algebra, expr)) {
        return;
    }
    const fw_atom *atom = fw_expr_atom(check->algebra, expr);
    if (!atom) {
        for (uint32_t i = 0; i < fw_expr_term_count(check->algebra, expr); i++) {
            fw_term term = fw_expr_term(check->algebra, expr, i);
            for (uint32_t factor = 0; factor < term.degree; factor++) {
                verify_variables(check, term.factors[factor], shape, indices);
            }
        }
    } else if (atom->kind != FW_ATOM_VARIABLE) {
        verify_variables(check, atom->left, shape, indices);
        verify_variables(check, atom->right, shape, indices);
    } else if (atom->number >= FW_FIRST_INDIRECT) {
        fw_require(check, atom->number - FW_FIRST_INDIRECT < indices, "its map uses a missing index operand");
    } else {
        fw_require(check, (int)atom->number < shape->rank && atom->left == shape->at[atom->number],
                   "a variable of its map does not range over a dimension");
    }
}

// The map has `rank` entries over `shape`, and the index operands start at `first_index`.
static void verify_map(const fw_verifier *check, int rank, fw_dims shape, uint32_t first_index) {
    const fw_node *node = check->node;
    fw_require(check, node->map.rank == rank, "its map has the wrong number of entries");
    for (uint32_t i = first_index; i < node->operand_count; i++) {
        fw_require_tensor(check, fw_operand(check, i), FW_I64, shape);
    }
    for (int dim = 0; dim < rank; dim++) {
        verify_variables(check, node->map.at[dim], &shape, node->operand_count - first_index);
    }
}

static void verify_input(const fw_verifier *check) {
    const fw_node *node = check->node;
    const fw_graph *graph = check->graph;
    fw_require_operands(check, 0, 0);
    fw_require(check,
               node->input < graph->inputs.count && graph->inputs.at[node->input].value == check->number,
               "it is not among the graph's inputs");
    require_strides(check, node->shape, node->strides);
}

static void verify_leaf(const fw_verifier *check) {
    fw_require_operands(check, 0, 0);
}

static void verify_iota(const fw_verifier *check) {
    fw_require_operands(check, 0, 0);
    fw_require_dtype(check, check->node, FW_I64);
    verify_map(check, 1, check->node->shape, 0);
}

static void verify_view(const fw_verifier *check) {
    fw_require_operands(check, 1, 1 + FW_MAX_RANK);
    fw_require_dtype(check, check->node, fw_operand(check, 0)->dtype);
    verify_map(check, fw_operand(check, 0)->shape.rank, check->node->shape, 1);
}

static void verify_scatter(const fw_verifier *check) {
    const fw_node *node = check->node;
    fw_require_operands(check, 2, 2 + FW_MAX_RANK);
    fw_require_tensor(check, fw_operand(check, 0), node->dtype, node->shape);
    fw_require_dtype(check, fw_operand(check, 1), node->dtype);
    if (node->combine != FW_OP_NONE) {
        fw_require_combine(check);
    }
    verify_map(check, node->shape.rank, fw_operand(check, 1)->shape, 2);
}

static void verify_reduce(const fw_verifier *check) {
    const fw_node *node = check->node;
    fw_require_operands(check, 1, 1);
    fw_require_combine(check);
    const fw_node *x = fw_operand(check, 0);
    fw_require(check, node->reduced_dims >> x->shape.rank == 0, "it reduces a missing dimension");
    fw_dims shape = x->shape;
    for (uint32_t dims = node->reduced_dims; dims; dims &= dims - 1) {
        shape.at[__builtin_ctz(dims)] = FW_ONE;
    }
    fw_require_tensor(check, node, x->dtype, shape);
}

static void verify_segments(const fw_verifier *check) {
    const fw_node *node = check->node;
    fw_require_operands(check, 3, 3);
    fw_require_combine(check);
    fw_require(check, node->shape.rank == 3 && node->shape.at[1] == FW_ONE,
               "it needs one row for each segment");
    fw_require_tensor(check, fw_operand(check, 0), node->dtype,
                      FW_DIMS(FW_ONE, fw_operand(check, 0)->shape.at[1], node->shape.at[2]));
    for (uint32_t i = 1; i < 3; i++) {
        fw_require_tensor(check, fw_operand(check, i), FW_I64, FW_DIMS(node->shape.at[0]));
    }
}

static void verify_same_tensor(const fw_verifier *check) {
    fw_require_operands(check, 1, 1);
    fw_require_tensor(check, fw_operand(check, 0), check->node->dtype, check->node->shape);
}

static void verify_pin(const fw_verifier *check) {
    verify_same_tensor(check);
    require_strides(check, check->node->shape, check->node->strides);
}

static void verify_transfer(const fw_verifier *check) {
    verify_same_tensor(check);
    fw_require(check, fw_operand(check, 0)->device != check->node->device, "it stays on its device");
}

static void verify_choice(const fw_verifier *check) {
    fw_require(check, false, "none of its forms has been selected");
}

static void verify_host_tensor(const fw_verifier *check, fw_value value, const fw_window *window) {
    fw_require(check, value < check->graph->nodes.count, "its node is missing");
    fw_op op = fw_node_of(check->graph, value)->op;
    fw_require(check, fw_op_is(op, FW_STRIDED), "the host sees only inputs, pins and results");
    if (window->is_view) {
        require_sizes(check, window->sizes);
        require_strides(check, window->sizes, window->strides);
        require_size(check, window->offset);
    }
}

static void verify_binding(const fw_verifier *check, const fw_binding *binding, uint32_t sources) {
    fw_require(check, binding->symbol < fw_symbol_count(check->algebra), "it binds a missing symbol");
    fw_require(check, binding->source < sources, "it binds a symbol to a missing source");
}

static void verify_call(const fw_verifier *check) {
    const fw_node *node = check->node;
    fw_require(check, node->call < check->graph->calls.count, "it is not among the graph's calls");
    const fw_call *call = &check->graph->calls.at[node->call];
    for (uint32_t i = 0; i < node->operand_count; i++) {
        verify_host_tensor(check, node->operands[i], &call->windows[i]);
        fw_require(check, call->windows[i].target <= call->result_count, "an operand becomes no result");
    }
    for (uint32_t i = 0; i < call->sizes.count; i++) {
        require_size(check, call->sizes.at[i]);
    }
    for (uint32_t i = 0; i < call->bindings.count; i++) {
        verify_binding(check, &call->bindings.at[i], call->result_count);
    }
}

static void verify_result(const fw_verifier *check) {
    const fw_node *node = check->node;
    fw_require_operands(check, 1, 1);
    fw_require(check, fw_operand(check, 0)->op == FW_OP_CALL, "its operand is not a call");
    fw_require(check, node->result < check->graph->calls.at[fw_operand(check, 0)->call].result_count,
               "its call has no such result");
    require_strides(check, node->shape, node->strides);
}

static void verify_node(const fw_verifier *check) {
    static void (*const rules[FW_OP_COUNT])(const fw_verifier *) = {
        [FW_OP_INPUT] = verify_input,    [FW_OP_CONSTANT] = verify_leaf,
        [FW_OP_UNDEFINED] = verify_leaf, [FW_OP_IOTA] = verify_iota,
        [FW_OP_VIEW] = verify_view,      [FW_OP_SCATTER] = verify_scatter,
        [FW_OP_REDUCE] = verify_reduce,  [FW_OP_SEGMENTS] = verify_segments,
        [FW_OP_PIN] = verify_pin,        [FW_OP_TRANSFER] = verify_transfer,
        [FW_OP_CALL] = verify_call,      [FW_OP_RESULT] = verify_result,
        [FW_OP_CHOICE] = verify_choice,  [FW_OP_PARAMETER] = verify_leaf,
    };
    const fw_node *node = check->node;
    bool is_hosts = fw_op_is(node->op, FW_FROM_HOST);
    bool combines = fw_op_is(node->op, FW_COMBINING);
    require_sizes(check, node->shape);
    fw_require(check, node->device < FW_MAX_DEVICES, "its device is out of range");
    fw_require(check, is_hosts || node->dtype != FW_OPAQUE, "only the host makes opaque values");
    fw_require(check, combines || node->combine == FW_OP_NONE, "it combines nothing");
    for (uint32_t i = 0; i < node->operand_count; i++) {
        fw_require(check, node->operands[i] < check->number, "an operand does not come before it");
        const fw_node *x = fw_operand(check, i);
        fw_require(check, node->op == FW_OP_RESULT || x->op != FW_OP_CALL, "a call has no value");
        fw_require(check, is_hosts || x->dtype != FW_OPAQUE, "only the host reads opaque values");
        fw_require(check, is_hosts || node->op == FW_OP_TRANSFER || x->device == node->device,
                   "an operand is on another device");
    }
    if (fw_is_pointwise(node->op)) {
        verify_pointwise(check);
    } else if (fw_is_routine(node->op)) {
        fw_definition_of(node->op)->verify(check);
    } else {
        rules[node->op](check);
    }
}

// The node of a tensor input.
static const fw_node *require_input(const fw_verifier *check, uint32_t number) {
    const fw_graph *graph = check->graph;
    fw_require(check, number < graph->inputs.count && graph->inputs.at[number].value < graph->nodes.count,
               "its input is not a tensor");
    return fw_node_of(graph, graph->inputs.at[number].value);
}

static void verify_argument(const fw_verifier *check) {
    if (check->graph->inputs.at[check->number].value != FW_NONE) {
        const fw_node *node = require_input(check, check->number);
        fw_require(check, node->op == FW_OP_INPUT && node->input == check->number, "its node is another's");
    }
}

static void verify_input_binding(const fw_verifier *check) {
    const fw_binding *binding = &check->graph->bindings.at[check->number];
    verify_binding(check, binding, check->graph->inputs.count);
    if (binding->measure != FW_MEASURE_VALUE) {
        require_input(check, binding->source);
        fw_require(check, binding->dim >= 0 && binding->dim < FW_MAX_RANK, "it measures a missing dimension");
    }
}

static void verify_output(const fw_verifier *check) {
    const fw_output *output = &check->graph->outputs.at[check->number];
    if (output->value != FW_NONE) {
        verify_host_tensor(check, output->value, &output->window);
    } else if (output->size != FW_NONE) {
        require_size(check, output->size);
    }
}

static void verify_update(const fw_verifier *check) {
    const fw_update *update = &check->graph->updates.at[check->number];
    const fw_node *input = require_input(check, update->input);
    fw_require(check, update->value < check->graph->nodes.count, "its node is missing");
    const fw_node *value = fw_node_of(check->graph, update->value);
    fw_require_dtype(check, value, input->dtype);
    fw_require(check, value->device == input->device, "its value is on another device");
    require_strides(check, value->shape, update->strides);
}

void fw_graph_verify(const fw_graph *graph) {
    fw_verifier check = {.graph = graph, .algebra = graph->algebra, .part = "node"};
    for (check.number = 0; check.number < graph->nodes.count; check.number++) {
        const fw_node *node = fw_node_of(graph, check.number);
        fw_require(&check, node->op != FW_OP_NONE && node->op < FW_OP_COUNT, "it has no operator");
        check.node = node;
        verify_node(&check);
        check.node = NULL;
    }
    const struct {
        const char *name;
        uint32_t count;
        void (*verify)(const fw_verifier *);
    } parts[] = {{"input", graph->inputs.count, verify_argument},
                 {"binding", graph->bindings.count, verify_input_binding},
                 {"output", graph->outputs.count, verify_output},
                 {"update", graph->updates.count, verify_update}};
    for (size_t i = 0; i < FW_COUNT(parts); i++) {
        check.part = parts[i].name;
        for (check.number = 0; check.number < parts[i].count; check.number++) {
            parts[i].verify(&check);
        }
    }
}

#include "graph/graph.h"
#include "graph/quantized.h"

typedef struct {
    const fw_graph *graph;
    fw_algebra *algebra;

    // What is being checked: a node, or else the `part` with this number.
    const fw_node *node;
    const char *part;
    uint32_t number;
} verifier;

static _Noreturn void refuse(const verifier *check, const char *rule) {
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

static void require(const verifier *check, bool holds, const char *rule) {
    if (!holds) {
        refuse(check, rule);
    }
}

static const fw_node *operand(const verifier *check, uint32_t position) {
    return fw_node_of(check->graph, check->node->operands[position]);
}

static void require_operands(const verifier *check, uint32_t fewest, uint32_t most) {
    uint32_t count = check->node->operand_count;
    require(check, count >= fewest && count <= most, "wrong number of operands");
}

static void require_dtype(const verifier *check, const fw_node *node, fw_dtype dtype) {
    if (node->dtype != dtype) {
        refuse(check, fw_format(check->graph->context, "found type %s, expected %s",
                                fw_dtype_name(node->dtype), fw_dtype_name(dtype)));
    }
}

static void require_shape(const verifier *check, const fw_node *node, fw_dims shape) {
    if (!fw_dims_equal(node->shape, shape)) {
        fw_text rule = {.context = check->graph->context};
        fw_print(&rule, "found shape ");
        fw_dims_print(&rule, check->algebra, node->shape);
        fw_print(&rule, ", expected ");
        fw_dims_print(&rule, check->algebra, shape);
        refuse(check, fw_text_string(&rule));
    }
}

static void require_tensor(const verifier *check, const fw_node *node, fw_dtype dtype, fw_dims shape) {
    require_dtype(check, node, dtype);
    require_shape(check, node, shape);
}

static void require_size(const verifier *check, fw_expr size) {
    require(check, !fw_expr_variables(check->algebra, size), "a size or stride holds an index variable");
}

static void require_sizes(const verifier *check, fw_dims sizes) {
    require(check, sizes.rank >= 0 && sizes.rank <= FW_MAX_RANK, "the rank is out of range");
    for (int dim = 0; dim < sizes.rank; dim++) {
        require_size(check, sizes.at[dim]);
    }
}

static void require_strides(const verifier *check, fw_dims shape, fw_dims strides) {
    require(check, strides.rank == shape.rank, "each dimension needs one stride");
    require_sizes(check, strides);
}

static bool accepts(fw_op op, fw_dtype dtype) {
    return fw_op_describe(op)->types >> dtype & 1;
}

static void require_combine(const verifier *check) {
    fw_op combine = check->node->combine;
    require(check,
            combine == FW_OP_ADD || combine == FW_OP_MUL || combine == FW_OP_MIN || combine == FW_OP_MAX,
            "it must combine by add, mul, min or max");
    require(check, accepts(combine, check->node->dtype), "it cannot combine values of this type");
}

static fw_dtype same_width_twin(fw_dtype dtype) {
    switch (dtype) {
    case FW_I32: return FW_F32;
    case FW_F32: return FW_I32;
    case FW_I64: return FW_F64;
    default: return FW_I64;
    }
}

static void verify_pointwise(const verifier *check) {
    const fw_node *node = check->node;
    uint32_t arity = (uint32_t)fw_op_describe(node->op)->arity;
    require_operands(check, arity, arity);
    fw_dtype from = operand(check, arity - 1)->dtype;
    require(check, accepts(node->op, from), "it does not accept this type");
    bool has_condition = fw_op_is(node->op, FW_CONDITIONAL);
    for (uint32_t i = 0; i < arity; i++) {
        require_tensor(check, operand(check, i), has_condition && i == 0 ? FW_BOOL : from, node->shape);
    }
    require(check, node->op != FW_OP_CHECK || node->fault, "it names no fault");
    switch (node->op) {
    case FW_OP_CAST: break;
    case FW_OP_NARROW:
        require(check, from == FW_F32 && fw_is_half(node->dtype), "it must go from f32 to a half type");
        break;
    case FW_OP_BITCAST: require_dtype(check, node, same_width_twin(from)); break;
    case FW_OP_E4M3: require_dtype(check, node, FW_I32); break;
    case FW_OP_PHILOX:
        require_dtype(check, operand(check, 0), FW_I64);
        require_dtype(check, node, FW_I32);
        break;
    default: require_dtype(check, node, fw_is_comparison(node->op) ? FW_BOOL : from); break;
    }
}

// Proofs about a variable trust its extent, so that must be the size of its dimension.
static void verify_variables(const verifier *check, fw_expr expr, const fw_dims *shape, uint32_t indices) {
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
        require(check, atom->number - FW_FIRST_INDIRECT < indices, "its map uses a missing index operand");
    } else {
        require(check, (int)atom->number < shape->rank && atom->left == shape->at[atom->number],
                "a variable of its map does not range over a dimension");
    }
}

// The map has `rank` entries over `shape`, and the index operands start at `first_index`.
static void verify_map(const verifier *check, int rank, fw_dims shape, uint32_t first_index) {
    const fw_node *node = check->node;
    require(check, node->map.rank == rank, "its map has the wrong number of entries");
    for (uint32_t i = first_index; i < node->operand_count; i++) {
        require_tensor(check, operand(check, i), FW_I64, shape);
    }
    for (int dim = 0; dim < rank; dim++) {
        verify_variables(check, node->map.at[dim], &shape, node->operand_count - first_index);
    }
}

static void verify_input(const verifier *check) {
    const fw_node *node = check->node;
    const fw_graph *graph = check->graph;
    require_operands(check, 0, 0);
    require(check, node->input < graph->inputs.count && graph->inputs.at[node->input].value == check->number,
            "it is not among the graph's inputs");
    require_strides(check, node->shape, node->strides);
}

static void verify_leaf(const verifier *check) {
    require_operands(check, 0, 0);
}

static void verify_iota(const verifier *check) {
    require_operands(check, 0, 0);
    require_dtype(check, check->node, FW_I64);
    verify_map(check, 1, check->node->shape, 0);
}

static void verify_view(const verifier *check) {
    require_operands(check, 1, 1 + FW_MAX_RANK);
    require_dtype(check, check->node, operand(check, 0)->dtype);
    verify_map(check, operand(check, 0)->shape.rank, check->node->shape, 1);
}

static void verify_scatter(const verifier *check) {
    const fw_node *node = check->node;
    require_operands(check, 2, 2 + FW_MAX_RANK);
    require_tensor(check, operand(check, 0), node->dtype, node->shape);
    require_dtype(check, operand(check, 1), node->dtype);
    if (node->combine != FW_OP_NONE) {
        require_combine(check);
    }
    verify_map(check, node->shape.rank, operand(check, 1)->shape, 2);
}

static void verify_reduce(const verifier *check) {
    const fw_node *node = check->node;
    require_operands(check, 1, 1);
    require_combine(check);
    const fw_node *x = operand(check, 0);
    require(check, node->reduced_dims >> x->shape.rank == 0, "it reduces a missing dimension");
    fw_dims shape = x->shape;
    for (uint32_t dims = node->reduced_dims; dims; dims &= dims - 1) {
        shape.at[__builtin_ctz(dims)] = FW_ONE;
    }
    require_tensor(check, node, x->dtype, shape);
}

static void verify_segments(const verifier *check) {
    const fw_node *node = check->node;
    require_operands(check, 3, 3);
    require_combine(check);
    require(check, node->shape.rank == 3 && node->shape.at[1] == FW_ONE, "it needs one row for each segment");
    require_tensor(check, operand(check, 0), node->dtype,
                   FW_DIMS(FW_ONE, operand(check, 0)->shape.at[1], node->shape.at[2]));
    for (uint32_t i = 1; i < 3; i++) {
        require_tensor(check, operand(check, i), FW_I64, FW_DIMS(node->shape.at[0]));
    }
}

static void verify_buckets(const verifier *check) {
    require_operands(check, 1, 1);
    require_tensor(check, operand(check, 0), FW_I64, FW_DIMS(operand(check, 0)->shape.at[0]));
    require_tensor(check, check->node, FW_I64, FW_DIMS(check->node->shape.at[0]));
}

static void verify_same_tensor(const verifier *check) {
    require_operands(check, 1, 1);
    require_tensor(check, operand(check, 0), check->node->dtype, check->node->shape);
}

static void verify_pin(const verifier *check) {
    verify_same_tensor(check);
    require_strides(check, check->node->shape, check->node->strides);
}

static void verify_transfer(const verifier *check) {
    verify_same_tensor(check);
    require(check, operand(check, 0)->device != check->node->device, "it stays on its device");
}

static void verify_matmul(const verifier *check) {
    const fw_node *node = check->node;
    require_operands(check, 2, 4);
    require(check, fw_is_float(node->dtype) && node->shape.rank == 3, "it needs floats in three dimensions");
    const fw_expr *size = node->shape.at;
    fw_expr depth = operand(check, 0)->shape.at[2];
    fw_dtype factors = operand(check, 0)->dtype == FW_U8 ? FW_U8 : node->dtype;
    require_tensor(check, operand(check, 0), factors, FW_DIMS(size[0], size[1], depth));
    require_tensor(check, operand(check, 1), factors, FW_DIMS(size[0], depth, size[2]));
    for (uint32_t i = 2; i < node->operand_count; i++) {
        bool is_bias = i == 2 && (node->operand_count == 4 || operand(check, i)->shape.rank == 1);
        require_tensor(check, operand(check, i), node->dtype, is_bias ? FW_DIMS(size[2]) : node->shape);
    }
}

static void verify_quantized(const verifier *check) {
    const fw_node *node = check->node;
    fw_algebra *algebra = check->algebra;
    require_operands(check, FW_QUANTIZED_TABLE, FW_QUANTIZED_OPERANDS);
    require(check, fw_is_float(node->dtype) && node->shape.rank == 3 && node->shape.at[0] == FW_ONE,
            "it needs one matrix of floats");
    require_tensor(check, operand(check, 0), node->dtype,
                   fw_dims_with(node->shape, 2, operand(check, 0)->shape.at[2]));
    require(check, node->block_size >= 1 && node->block_size <= INT32_MAX,
            "its size of block is out of range");
    fw_quantized weight = fw_weight_of(check->graph, node);
    bool has_table = weight.count > FW_QUANTIZED_TABLE;
    bool is_nested = weight.count > FW_QUANTIZED_TABLE + 1;
    fw_expr block = fw_expr_int(algebra, weight.block);
    require(check,
            has_table ? weight.block >= FW_CODE_RUN && !(weight.block & (weight.block - 1))
                      : block == weight.columns,
            "its size of block does not suit its codes");
    require(check, !is_nested || weight.count == FW_QUANTIZED_OPERANDS, "wrong number of operands");
    require(check,
            !weight.is_interleaved ||
                (has_table && !is_nested && fw_expr_mod(algebra, weight.columns, block) == FW_ZERO &&
                 fw_expr_mod(algebra, weight.rows, fw_expr_int(algebra, FW_INTERLEAVED_ROWS)) == FW_ZERO),
            "it cannot be interleaved");
    fw_expr elements = fw_expr_mul(algebra, weight.rows, weight.columns);
    fw_expr blocks = fw_expr_ceil_div(algebra, elements, block);
    fw_dtype plain_scales = weight.is_interleaved ? FW_BF16 : FW_F32;
    const struct {
        fw_dtype dtype;
        fw_expr length;
    } parts[] = {
        {has_table ? FW_U8 : FW_I8, fw_expr_ceil_div(algebra, elements, fw_expr_int(algebra, 1 + has_table))},
        {is_nested ? FW_U8 : plain_scales, blocks},
        {FW_F32, fw_expr_int(algebra, 16)},
        {FW_F32, fw_expr_int(algebra, 256)},
        {FW_F32, fw_expr_ceil_div(algebra, blocks, fw_expr_int(algebra, FW_SCALE_BLOCK))},
        {FW_F32, FW_ONE}};
    for (uint32_t n = 1; n < weight.count; n++) {
        require_tensor(check, operand(check, n), parts[n - 1].dtype, FW_DIMS(parts[n - 1].length));
    }
}

static void require_single_on_the_cpu(const verifier *check) {
    require(check, check->node->device == FW_CPU && check->node->dtype == FW_F32, "it needs f32 on the CPU");
}

static void verify_convolve(const verifier *check) {
    const fw_node *node = check->node;
    require_operands(check, 2, 3);
    require_single_on_the_cpu(check);
    require(check, node->shape.rank == 4 && node->window.rank == FW_WINDOW_FACTS,
            "it needs two dimensions of pixels");
    const fw_expr *image = operand(check, 0)->shape.at;
    const fw_expr *weights = operand(check, 1)->shape.at;
    require_tensor(check, operand(check, 0), FW_F32,
                   FW_DIMS(node->shape.at[0], image[1], image[2], image[3]));
    require_tensor(check, operand(check, 1), FW_F32,
                   FW_DIMS(weights[0], weights[1], weights[2], node->shape.at[3]));
    if (node->operand_count == 3) {
        require_tensor(check, operand(check, 2), FW_F32, FW_DIMS(node->shape.at[3]));
    }
    for (int n = 0; n < FW_WINDOW_FACTS; n++) {
        int64_t fact = 0;
        require(check,
                fw_expr_is_int(check->algebra, node->window.at[n], &fact) && fact <= INT32_MAX &&
                    fact >= (n / 2 != FW_WINDOW_PADDING / 2),
                "its window is out of range");
    }
    int64_t sizes[5] = {0};
    for (int n = 0; n < 5; n++) {
        require(check,
                fw_expr_is_int(check->algebra, n < 4 ? weights[n] : image[3], &sizes[n]) && sizes[n] > 0 &&
                    sizes[n] <= INT32_MAX,
                "its weights and channels need constant sizes");
    }
    require(check, sizes[0] * sizes[1] <= FW_MOST_TAPS, "its window is too large");
    require(check, sizes[4] % sizes[2] == 0 && sizes[3] % (sizes[4] / sizes[2]) == 0,
            "its groups do not divide its channels");
}

static void verify_pack(const verifier *check) {
    verify_same_tensor(check);
    require_single_on_the_cpu(check);
    require(check, check->node->shape.rank == 3 || check->node->shape.rank == 4,
            "it needs the weights of a product");
}

// Of attention with a result of this shape.
static void require_attended(const verifier *check, fw_dims shape, uint32_t mask_position) {
    const fw_node *node = check->node;
    require(check, fw_is_float(node->dtype) && shape.rank == 4, "it needs floats in four dimensions");
    const fw_expr *size = shape.at;
    const fw_expr *key = operand(check, 1)->shape.at;
    require_tensor(check, operand(check, 0), node->dtype, FW_DIMS(size[0], size[1], size[2], key[3]));
    require_tensor(check, operand(check, 1), node->dtype, FW_DIMS(size[0], key[1], key[2], key[3]));
    require_tensor(check, operand(check, 2), node->dtype, FW_DIMS(size[0], key[1], key[2], size[3]));
    int64_t heads = fw_expr_hint(check->algebra, size[1]);
    int64_t groups = fw_expr_hint(check->algebra, key[1]);
    require(check, groups ? heads % groups == 0 : !heads, "its groups do not divide its heads");
    if (node->operand_count > mask_position) {
        const fw_node *mask = operand(check, mask_position);
        require_tensor(check, mask, mask->dtype == FW_BOOL ? FW_BOOL : node->dtype,
                       FW_DIMS(size[0], size[1], size[2], key[2]));
    }
}

static void verify_attention(const verifier *check) {
    require_operands(check, 3, 5);
    require_attended(check, check->node->shape, 3);
    if (check->node->operand_count == 5 || check->node->flags & FW_ATTENTION_BARE) {
        require_single_on_the_cpu(check);
    }
    if (check->node->operand_count == 5) {
        require_dtype(check, operand(check, 3), FW_BOOL);
        require_tensor(check, operand(check, 4), FW_F32, FW_DIMS(FW_ONE));
    }
}

static void verify_attention_gradient(const verifier *check) {
    require_operands(check, 4, 5);
    require_single_on_the_cpu(check);
    require_dtype(check, operand(check, 3), FW_F32);
    require_attended(check, operand(check, 3)->shape, 4);
    fw_expr total = FW_ZERO;
    for (uint32_t n = 0; n < 3; n++) {
        fw_dims shape = fw_dims_with(operand(check, n)->shape, 1, operand(check, 0)->shape.at[1]);
        total = fw_expr_add(check->algebra, total, fw_dims_product(check->algebra, shape));
    }
    require_shape(check, check->node, FW_DIMS(total));
}

static void verify_rows(const verifier *check) {
    require_operands(check, 1, 1);
    require(check, check->node->shape.rank == 2, "it needs two dimensions");
    require_shape(check, operand(check, 0), check->node->shape);
}

static void verify_scan(const verifier *check) {
    verify_rows(check);
    require_dtype(check, operand(check, 0), check->node->dtype);
    require_combine(check);
}

static void verify_argsort(const verifier *check) {
    verify_rows(check);
    require_dtype(check, check->node, FW_I64);
}

static void verify_host_tensor(const verifier *check, fw_value value, const fw_window *window) {
    require(check, value < check->graph->nodes.count, "its node is missing");
    fw_op op = fw_node_of(check->graph, value)->op;
    require(check, fw_op_is(op, FW_STRIDED), "the host sees only inputs, pins and results");
    if (window->is_view) {
        require_sizes(check, window->sizes);
        require_strides(check, window->sizes, window->strides);
        require_size(check, window->offset);
    }
}

static void verify_binding(const verifier *check, const fw_binding *binding, uint32_t sources) {
    require(check, binding->symbol < fw_symbol_count(check->algebra), "it binds a missing symbol");
    require(check, binding->source < sources, "it binds a symbol to a missing source");
}

static void verify_call(const verifier *check) {
    const fw_node *node = check->node;
    require(check, node->call < check->graph->calls.count, "it is not among the graph's calls");
    const fw_call *call = &check->graph->calls.at[node->call];
    for (uint32_t i = 0; i < node->operand_count; i++) {
        verify_host_tensor(check, node->operands[i], &call->windows[i]);
    }
    for (uint32_t i = 0; i < call->sizes.count; i++) {
        require_size(check, call->sizes.at[i]);
    }
    for (uint32_t i = 0; i < call->bindings.count; i++) {
        verify_binding(check, &call->bindings.at[i], call->result_count);
    }
}

static void verify_result(const verifier *check) {
    const fw_node *node = check->node;
    require_operands(check, 1, 1);
    require(check, operand(check, 0)->op == FW_OP_CALL, "its operand is not a call");
    require(check, node->result < check->graph->calls.at[operand(check, 0)->call].result_count,
            "its call has no such result");
    require_strides(check, node->shape, node->strides);
}

static void verify_node(const verifier *check) {
    static void (*const rules[FW_OP_COUNT])(const verifier *) = {[FW_OP_INPUT] = verify_input,
                                                                 [FW_OP_CONSTANT] = verify_leaf,
                                                                 [FW_OP_UNDEFINED] = verify_leaf,
                                                                 [FW_OP_IOTA] = verify_iota,
                                                                 [FW_OP_VIEW] = verify_view,
                                                                 [FW_OP_SCATTER] = verify_scatter,
                                                                 [FW_OP_REDUCE] = verify_reduce,
                                                                 [FW_OP_PIN] = verify_pin,
                                                                 [FW_OP_TRANSFER] = verify_transfer,
                                                                 [FW_OP_MATMUL] = verify_matmul,
                                                                 [FW_OP_ATTENTION] = verify_attention,
                                                                 [FW_OP_SCAN] = verify_scan,
                                                                 [FW_OP_ARGSORT] = verify_argsort,
                                                                 [FW_OP_QUANTIZED] = verify_quantized,
                                                                 [FW_OP_SEGMENTS] = verify_segments,
                                                                 [FW_OP_BUCKETS] = verify_buckets,
                                                                 [FW_OP_CONVOLVE] = verify_convolve,
                                                                 [FW_OP_PACK] = verify_pack,
                                                                 [FW_OP_ATTENTION_GRADIENT] =
                                                                     verify_attention_gradient,
                                                                 [FW_OP_CALL] = verify_call,
                                                                 [FW_OP_RESULT] = verify_result};
    const fw_node *node = check->node;
    bool is_hosts = fw_op_is(node->op, FW_FROM_HOST);
    bool combines = fw_op_is(node->op, FW_COMBINING);
    require_sizes(check, node->shape);
    require(check, node->device < FW_MAX_DEVICES, "its device is out of range");
    require(check, is_hosts || node->dtype < FW_OPAQUE, "only the host makes opaque values");
    require(check, combines || node->combine == FW_OP_NONE, "it combines nothing");
    for (uint32_t i = 0; i < node->operand_count; i++) {
        require(check, node->operands[i] < check->number, "an operand does not come before it");
        const fw_node *x = operand(check, i);
        require(check, node->op == FW_OP_RESULT || x->op != FW_OP_CALL, "a call has no value");
        require(check, is_hosts || x->dtype != FW_OPAQUE, "only the host reads opaque values");
        require(check, is_hosts || node->op == FW_OP_TRANSFER || x->device == node->device,
                "an operand is on another device");
    }
    (fw_is_pointwise(node->op) ? verify_pointwise : rules[node->op])(check);
}

// The node of a tensor input.
static const fw_node *require_input(const verifier *check, uint32_t number) {
    const fw_graph *graph = check->graph;
    require(check, number < graph->inputs.count && graph->inputs.at[number].value < graph->nodes.count,
            "its input is not a tensor");
    return fw_node_of(graph, graph->inputs.at[number].value);
}

static void verify_argument(const verifier *check) {
    if (check->graph->inputs.at[check->number].value != FW_NONE) {
        const fw_node *node = require_input(check, check->number);
        require(check, node->op == FW_OP_INPUT && node->input == check->number, "its node is another's");
    }
}

static void verify_input_binding(const verifier *check) {
    const fw_binding *binding = &check->graph->bindings.at[check->number];
    verify_binding(check, binding, check->graph->inputs.count);
    if (binding->measure != FW_MEASURE_VALUE) {
        require_input(check, binding->source);
        require(check, binding->dim >= 0 && binding->dim < FW_MAX_RANK, "it measures a missing dimension");
    }
}

static void verify_output(const verifier *check) {
    const fw_output *output = &check->graph->outputs.at[check->number];
    if (output->value != FW_NONE) {
        verify_host_tensor(check, output->value, &output->window);
    } else if (output->size != FW_NONE) {
        require_size(check, output->size);
    }
}

static void verify_update(const verifier *check) {
    const fw_update *update = &check->graph->updates.at[check->number];
    const fw_node *input = require_input(check, update->input);
    require(check, update->value < check->graph->nodes.count, "its node is missing");
    const fw_node *value = fw_node_of(check->graph, update->value);
    require_dtype(check, value, input->dtype);
    require(check, value->device == input->device, "its value is on another device");
    require_strides(check, value->shape, update->strides);
}

void fw_graph_verify(const fw_graph *graph) {
    verifier check = {.graph = graph, .algebra = graph->algebra, .part = "node"};
    for (check.number = 0; check.number < graph->nodes.count; check.number++) {
        const fw_node *node = fw_node_of(graph, check.number);
        require(&check, node->op != FW_OP_NONE && node->op < FW_OP_COUNT, "it has no operator");
        check.node = node;
        verify_node(&check);
        check.node = NULL;
    }
    const struct {
        const char *name;
        uint32_t count;
        void (*verify)(const verifier *);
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

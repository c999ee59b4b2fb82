// x = attention(q, k, v, mask.., fill..) scale SCALE {causal} {bare} : TYPE
//
// softmax(`scale` * q k' + mask) v, for q [B, H, L, D], k [B, G, S, D] and v [B, G, S, E], where head h reads
// group h / (H / G). The mask is [B, H, L, S]: bool (true attends) or q's type. Causal hides the keys past
// the query's position. A row that sees no key gives zeros.
//
// Two more forms, only in f32, match attention that a model writes out by hand. If it is bare, a row that
// sees no key gives NaN. A fill [1] replaces the scores that a bool mask hides.
#include "graph/routines/attention.h"

#include "graph/routines/matmul.h"

#include <math.h>

fw_value fw_build_attended(fw_graph *graph, fw_op op, fw_dims shape, const fw_value *operands, uint32_t count,
                           double scale, uint32_t flags) {
    const fw_node *query = fw_node_of(graph, operands[0]);
    return fw_build(graph, (fw_node){.op = op,
                                     .dtype = query->dtype,
                                     .device = query->device,
                                     .flags = flags,
                                     .scale = scale,
                                     .shape = shape,
                                     .operand_count = count,
                                     .operands = operands});
}

// The first of each `count` heads, if those are the same memory, as where a model repeats grouped heads
// itself.
static fw_value without_repeats(fw_graph *graph, fw_value x, int64_t count) {
    fw_algebra *algebra = graph->algebra;
    const fw_node *node = fw_node_of(graph, x);
    fw_expr step = fw_expr_int(algebra, count);
    fw_dims index = fw_dims_index(algebra, node->shape);
    index.at[1] = fw_expr_mul(algebra, fw_expr_div(algebra, index.at[1], step), step);
    if (!fw_is_plain_view(node) ||
        !fw_dims_equal(fw_dims_substitute(algebra, node->map, index.at, (uint32_t)index.rank), node->map)) {
        return FW_NONE;
    }
    fw_dims shape = fw_dims_with(node->shape, 1, fw_expr_div(algebra, node->shape.at[1], step));
    index = fw_dims_index(algebra, shape);
    return fw_view(graph, x, shape, fw_dims_with(index, 1, fw_expr_mul(algebra, index.at[1], step)));
}

fw_value fw_attention(fw_graph *graph, fw_value query, fw_value key, fw_value value, fw_value mask,
                      double scale, uint32_t flags) {
    int64_t heads = 0;
    fw_expr_is_int(graph->algebra, fw_shape_of(graph, key).at[1], &heads);
    for (int64_t count = heads; count > 1; count--) {
        fw_value keys = heads % count ? FW_NONE : without_repeats(graph, key, count);
        fw_value values = keys == FW_NONE ? FW_NONE : without_repeats(graph, value, count);
        if (values != FW_NONE) {
            return fw_attention(graph, query, keys, values, mask, scale, flags);
        }
    }
    fw_dims shape = fw_dims_with(fw_shape_of(graph, query), 3, fw_shape_of(graph, value).at[3]);
    fw_value operands[] = {query, key, value, mask};
    return fw_build_attended(graph, FW_OP_ATTENTION, shape, operands, 3 + (mask != FW_NONE), scale, flags);
}

fw_value fw_matmul_heads(fw_graph *graph, fw_value a, fw_value b) {
    fw_algebra *algebra = graph->algebra;
    fw_dims left = fw_shape_of(graph, a);
    fw_dims right = fw_shape_of(graph, b);
    fw_expr batch = fw_expr_mul(algebra, right.at[0], right.at[1]);
    fw_expr rows = fw_expr_mul(algebra, fw_expr_div(algebra, left.at[1], right.at[1]), left.at[2]);
    a = fw_reshape(graph, a, FW_DIMS(batch, rows, left.at[3]));
    b = fw_reshape(graph, b, FW_DIMS(batch, right.at[2], right.at[3]));
    return fw_reshape(graph, fw_matmul(graph, a, b, FW_NONE, 0), fw_dims_with(left, 3, right.at[3]));
}

fw_value fw_hide_scores(fw_graph *graph, fw_value scores, fw_value mask, fw_value fill, uint32_t flags) {
    fw_value hidden = fw_real(graph, scores, -INFINITY);
    if (mask != FW_NONE) {
        scores = fw_dtype_of(graph, mask) == FW_BOOL
                     ? fw_select(graph, mask, scores, fill == FW_NONE ? hidden : fill)
                     : fw_binary(graph, FW_OP_ADD, scores, fw_widen(graph, mask));
    }
    if (flags & FW_ATTENTION_CAUSAL) {
        const fw_node *node = fw_node_of(graph, scores);
        fw_dims index = fw_dims_index(graph->algebra, node->shape);
        fw_value sees = fw_binary(graph, FW_OP_LE, fw_iota(graph, node->device, node->shape, index.at[3]),
                                  fw_iota(graph, node->device, node->shape, index.at[2]));
        scores = fw_select(graph, sees, scores, hidden);
    }
    return scores;
}

static fw_value masked_scores(fw_graph *graph, fw_value query, fw_value key, fw_value mask, fw_value fill,
                              double scale, uint32_t flags) {
    fw_value scores =
        fw_matmul_heads(graph, fw_widen(graph, query), fw_transpose(graph, fw_widen(graph, key), 2, 3));
    scores = fw_binary(graph, FW_OP_MUL, scores, fw_real(graph, scores, scale));
    return fw_hide_scores(graph, scores, mask, fill, flags);
}

fw_value fw_attention_scores(fw_graph *graph, fw_value query, fw_value key, fw_value mask, double scale,
                             uint32_t flags) {
    return masked_scores(graph, query, key, mask, FW_NONE, scale, flags);
}

static fw_value softmax(fw_graph *graph, fw_value scores, bool is_bare) {
    uint32_t keys = 1U << (fw_shape_of(graph, scores).rank - 1);
    fw_value zero = fw_real(graph, scores, 0);
    fw_value peak = fw_reduce(graph, FW_OP_MAX, scores, keys);
    fw_value sees_no_key = fw_binary(graph, FW_OP_EQ, peak, fw_real(graph, scores, -INFINITY));
    fw_value weights = fw_unary(graph, FW_OP_EXP, fw_binary(graph, FW_OP_SUB, scores, peak));
    weights = fw_binary(graph, FW_OP_DIV, weights, fw_reduce(graph, FW_OP_ADD, weights, keys));
    return is_bare ? weights : fw_select(graph, sees_no_key, zero, weights);
}

fw_value fw_attention_weights(fw_graph *graph, fw_value scores) {
    return softmax(graph, scores, false);
}

static fw_value decompose(fw_graph *graph, const fw_node *node, const fw_traits *traits) {
    (void)traits;
    const fw_value *in = node->operands;
    fw_value mask = node->operand_count > 3 ? in[3] : FW_NONE;
    fw_value fill = node->operand_count > 4 ? in[4] : FW_NONE;
    fw_value scores = masked_scores(graph, in[0], in[1], mask, fill, node->scale, node->flags);
    fw_value weights = softmax(graph, scores, node->flags & FW_ATTENTION_BARE);
    return fw_matmul_heads(graph, fw_narrow(graph, weights, node->dtype), in[2]);
}

// Among the operands of attention, or of its gradient.
static uint32_t mask_position(const fw_node *node) {
    return node->op == FW_OP_ATTENTION ? 3 : 4;
}

void fw_require_heads(const fw_verifier *check, fw_dtype dtype, fw_dims shape) {
    fw_require(check, fw_is_float(dtype) && shape.rank == 4, "it needs floats in four dimensions");
    const fw_expr *size = shape.at;
    const fw_expr *key = fw_operand(check, 1)->shape.at;
    fw_require_tensor(check, fw_operand(check, 0), dtype, FW_DIMS(size[0], size[1], size[2], key[3]));
    fw_require_tensor(check, fw_operand(check, 1), dtype, FW_DIMS(size[0], key[1], key[2], key[3]));
    fw_require_tensor(check, fw_operand(check, 2), dtype, FW_DIMS(size[0], key[1], key[2], size[3]));
    int64_t heads = fw_expr_hint(check->algebra, size[1]);
    int64_t groups = fw_expr_hint(check->algebra, key[1]);
    fw_require(check, groups ? heads % groups == 0 : !heads, "its groups do not divide its heads");
}

void fw_require_attended(const fw_verifier *check, fw_dims shape) {
    const fw_node *node = check->node;
    fw_require_heads(check, node->dtype, shape);
    if (node->operand_count > mask_position(node)) {
        const fw_node *mask = fw_operand(check, mask_position(node));
        fw_require_tensor(check, mask, mask->dtype == FW_BOOL ? FW_BOOL : node->dtype,
                          fw_dims_with(shape, 3, fw_operand(check, 1)->shape.at[2]));
    }
}

static void verify(const fw_verifier *check) {
    fw_require_operands(check, 3, 5);
    fw_require_attended(check, check->node->shape);
    if (check->node->operand_count == 5 || check->node->flags & FW_ATTENTION_BARE) {
        fw_require_dtype(check, check->node, FW_F32);
    }
    if (check->node->operand_count == 5) {
        fw_require_dtype(check, fw_operand(check, 3), FW_BOOL);
        fw_require_tensor(check, fw_operand(check, 4), FW_F32, FW_DIMS(FW_ONE));
    }
}

// Rows are counted through all heads. As in PyTorch, a bool mask is added as 0 or -inf.
static double attention_score(const fw_evaluation *at, int64_t row, int64_t first_key, int64_t key) {
    const fw_dense *keys = fw_dense_operand(at, 1);
    int64_t width = keys->sizes[3];
    double score = 0;
    for (int64_t i = 0; i < width; i++) {
        score += fw_dense_load(fw_dense_operand(at, 0), row * width + i).real *
                 fw_dense_load(keys, (first_key + key) * width + i).real;
    }
    score *= at->node->scale;
    uint32_t masks = mask_position(at->node);
    if (at->node->operand_count <= masks) {
        return score;
    }
    fw_scalar mask = fw_dense_load(fw_dense_operand(at, masks), row * keys->sizes[2] + key);
    if (at->node->operand_count > masks + 1) {
        return mask.integer ? score : fw_dense_load(fw_dense_operand(at, masks + 1), 0).real;
    }
    if (fw_dense_operand(at, masks)->dtype == FW_BOOL) {
        return mask.integer ? score : score - INFINITY;
    }
    return score + mask.real;
}

int64_t fw_first_key_of(const fw_evaluation *at, int64_t row) {
    const int64_t *queries = fw_dense_operand(at, 0)->sizes;
    const int64_t *keys = fw_dense_operand(at, 1)->sizes;
    return row / queries[2] / (queries[1] / keys[1]) * keys[2];
}

int64_t fw_weigh_keys(const fw_evaluation *at, int64_t row, double *weights) {
    int64_t keys = fw_dense_operand(at, 1)->sizes[2];
    int64_t seen = at->node->flags & FW_ATTENTION_CAUSAL
                       ? FW_MIN(keys, row % fw_dense_operand(at, 0)->sizes[2] + 1)
                       : keys;
    double peak = -INFINITY;
    for (int64_t key = 0; key < seen; key++) {
        weights[key] = attention_score(at, row, fw_first_key_of(at, row), key);
        peak = weights[key] > peak || isnan(weights[key]) ? weights[key] : peak;
    }
    double total = 0;
    for (int64_t key = 0; key < seen; key++) {
        total += weights[key] = exp(weights[key] - peak);
    }
    for (int64_t key = 0; key < seen; key++) {
        weights[key] /= total;
    }
    return peak == -INFINITY && !(at->node->flags & FW_ATTENTION_BARE) ? 0 : seen;
}

static void interpret(const fw_evaluation *at) {
    double *weights = FW_NEW(at->graph->context, double, (size_t)fw_dense_operand(at, 1)->sizes[2]);
    int64_t width = at->result->sizes[3];
    for (int64_t row = 0; row * width < at->result->count; row++) {
        int64_t seen = fw_weigh_keys(at, row, weights);
        for (int64_t i = 0; i < width; i++) {
            double sum = 0;
            for (int64_t key = 0; key < seen; key++) {
                sum +=
                    weights[key] *
                    fw_dense_load(fw_dense_operand(at, 2), (fw_first_key_of(at, row) + key) * width + i).real;
            }
            fw_dense_store(at->result, row * width + i, (fw_scalar){.real = sum});
        }
    }
}

// Each row must be dense, and the other strides may be anything. A mask may also be the same along its rows.
bool fw_allows_attended_strides(const fw_graph *graph, const fw_node *node, uint32_t tensor,
                                fw_dims strides) {
    fw_dims shape = fw_tensor_shape(graph, node, tensor);
    int last = shape.rank - 1;
    return shape.at[last] == FW_ONE || strides.at[last] == FW_ONE ||
           (tensor == 1 + mask_position(node) && strides.at[last] == FW_ZERO);
}

double fw_attended_work(const fw_sized *at) {
    return fw_sized_elements(at, 1) * (double)fw_sized_extent(at, 2, 2) /
           (at->node->flags & FW_ATTENTION_CAUSAL ? 2 : 1);
}

static double operations(const fw_sized *at) {
    return 4 * fw_attended_work(at);
}

static bool is_exportable(const fw_graph *graph, const fw_node *node) {
    (void)graph;
    return !(node->flags & ~FW_ATTENTION_CAUSAL) && node->operand_count <= 4;
}

// The verifier only knows the hints of symbolic heads.
static bool allows_sizes(const fw_sized *at) {
    int64_t groups = fw_sized_extent(at, 2, 1);
    return groups > 0 && fw_sized_extent(at, 0, 1) % groups == 0;
}

const fw_order fw_heads_inside = {{0, 2, 1, 3}};

const fw_definition fw_attention_definition = {
    .attributes = {{"scale", FW_TEXT_REAL, 0},
                   {"causal", FW_TEXT_FLAG, FW_ATTENTION_CAUSAL},
                   {"bare", FW_TEXT_FLAG, FW_ATTENTION_BARE}},
    .verify = verify,
    .interpret = interpret,
    .decompose = decompose,
    .allows_strides = fw_allows_attended_strides,
    .result_order = &fw_heads_inside,
    .operations = operations,
    .is_exportable = is_exportable,
    .allows_sizes = allows_sizes,
};

// x = flex_attention(q, k, v, products, scores, mask.., blocks..) scale SCALE {causal} {sums} {fp8} : TYPE
//
// softmax(scores) v over the keys that are not hidden, with q, k, v and `causal` as in attention.c. The next
// three operands are [B, H, L, S]. The f32 `products` must equal `scale` * q k', and the f32 `scores` are
// usually a pointwise function of them. The mask is bool (true attends), or f32 and added to the scores.
//
// `blocks` is i32 [B, H, L / 128, S / 128], rounded up, with an element for each square of scores. Where it
// is 0 they are all hidden, where it is 1 the mask applies, and where it is 2 the mask is ignored.
//
// With `sums` the result is f32, and each row has two more columns: the log-sum-exp of its scores, and the
// highest of them. Both are -inf if it sees no key.
//
// With `fp8`, a kernel may round q, k, v and the weights to 8 bits.
//
// A kernel stores none of the three large operands. It makes a tile of products, and runs generated code on
// that for the scores and the mask. So it only covers a node whose products are a `parameter`, as
// passes/inline_scores.c leaves them.
#include "graph/routines/flex_attention.h"

#include <math.h>

enum { ROW_ALIGNMENT = 8 }; // In halves. A GPU copies 16 bytes at a time.

fw_node fw_flex_attention_node(fw_graph *graph, const fw_value operands[FW_FLEX_OPERANDS], double scale,
                               uint32_t flags) {
    const fw_node *query = fw_node_of(graph, operands[FW_FLEX_QUERY]);
    bool has_sums = flags & FW_FLEX_SUMS;
    fw_expr width = fw_expr_offset(graph->algebra, fw_shape_of(graph, operands[FW_FLEX_VALUE]).at[3],
                                   has_sums ? FW_FLEX_SUM_COLUMNS : 0);
    uint32_t count = FW_FLEX_MASK;
    while (count < FW_FLEX_OPERANDS && operands[count] != FW_NONE) {
        count++;
    }
    return (fw_node){.op = FW_OP_FLEX_ATTENTION,
                     .dtype = has_sums ? FW_F32 : query->dtype,
                     .device = query->device,
                     .flags = flags,
                     .scale = scale,
                     .shape = fw_dims_with(query->shape, 3, width),
                     .operand_count = count,
                     .operands = operands};
}

bool fw_is_neutral_mask(const fw_graph *graph, fw_value mask) {
    const fw_node *node = fw_node_of(graph, mask);
    return node->op == FW_OP_CONSTANT &&
           (node->dtype == FW_BOOL ? node->scalar.integer : node->scalar.real == 0);
}

static fw_dims shape_of_blocks(fw_algebra *algebra, fw_dims scores) {
    for (int dim = 2; dim < 4; dim++) {
        scores.at[dim] = fw_expr_ceil_div(algebra, scores.at[dim], fw_expr_int(algebra, FW_FLEX_BLOCK));
    }
    return scores;
}

// The mask as [B, H, L / 128, S / 128, 128, 128], with size 1 wherever it is broadcast. A square at the edge
// repeats the last row or column.
static fw_value in_squares(fw_graph *graph, fw_value mask) {
    fw_algebra *algebra = graph->algebra;
    const fw_node *node = fw_node_of(graph, mask);
    uint64_t varying = fw_is_plain_view(node) ? fw_dims_variables(algebra, node->map) : UINT64_MAX;
    fw_expr side = fw_expr_int(algebra, FW_FLEX_BLOCK);
    fw_dims shape = fw_dims_join(algebra, shape_of_blocks(algebra, node->shape), FW_DIMS(side, side));
    for (int dim = 0; dim < shape.rank; dim++) {
        shape.at[dim] = varying >> (dim < 4 ? dim : dim - 2) & 1 ? shape.at[dim] : FW_ONE;
    }
    fw_dims index = fw_dims_index(algebra, shape);
    fw_dims map = fw_dims_range(index, 0, 4);
    for (int dim = 2; dim < 4; dim++) {
        fw_expr position = fw_expr_add(algebra, fw_expr_mul(algebra, index.at[dim], side), index.at[dim + 2]);
        map.at[dim] = fw_expr_min(algebra, position, fw_expr_offset(algebra, node->shape.at[dim], -1));
    }
    return fw_view(graph, mask, shape, map);
}

fw_value fw_classify_blocks(fw_graph *graph, fw_value mask) {
    fw_value squares = in_squares(graph, mask);
    fw_value shows = squares;
    fw_value is_neutral = squares;
    if (fw_dtype_of(graph, mask) != FW_BOOL) {
        shows = fw_binary(graph, FW_OP_NE, squares, fw_real(graph, squares, -INFINITY));
        is_neutral = fw_binary(graph, FW_OP_EQ, squares, fw_real(graph, squares, 0));
    }
    uint32_t within = 1U << 4 | 1U << 5;
    fw_value any = fw_reduce(graph, FW_OP_MAX, fw_cast(graph, shows, FW_I32), within);
    fw_value all = fw_reduce(graph, FW_OP_MIN, fw_cast(graph, is_neutral, FW_I32), within);
    fw_value blocks = fw_binary(graph, FW_OP_ADD, any, all);
    blocks = fw_reshape(graph, blocks, fw_dims_range(fw_shape_of(graph, blocks), 0, 4));
    return fw_broadcast(graph, blocks, shape_of_blocks(graph->algebra, fw_shape_of(graph, mask)));
}

fw_value fw_whole_mask(fw_graph *graph, const fw_node *node) {
    fw_value mask = node->operand_count > FW_FLEX_MASK ? node->operands[FW_FLEX_MASK] : FW_NONE;
    if (node->operand_count <= FW_FLEX_BLOCKS) {
        return mask;
    }
    fw_dims shape = fw_shape_of(graph, mask);
    fw_dims map = fw_dims_index(graph->algebra, shape);
    for (int dim = 2; dim < 4; dim++) {
        map.at[dim] = fw_expr_div(graph->algebra, map.at[dim], fw_expr_int(graph->algebra, FW_FLEX_BLOCK));
    }
    fw_value blocks = fw_view(graph, node->operands[FW_FLEX_BLOCKS], shape, map);
    fw_value is_hidden = fw_binary(graph, FW_OP_EQ, blocks, fw_integer(graph, blocks, FW_BLOCK_HIDDEN));
    fw_value is_partial = fw_binary(graph, FW_OP_EQ, blocks, fw_integer(graph, blocks, FW_BLOCK_PARTIAL));
    fw_value uniform =
        fw_dtype_of(graph, mask) == FW_BOOL
            ? fw_unary(graph, FW_OP_NOT, is_hidden)
            : fw_select(graph, is_hidden, fw_real(graph, mask, -INFINITY), fw_real(graph, mask, 0));
    return fw_select(graph, is_partial, mask, uniform);
}

static fw_value with_sums(fw_graph *graph, const fw_node *node, fw_value mix, fw_value scores) {
    fw_value peak = fw_reduce(graph, FW_OP_MAX, scores, 1U << 3);
    fw_value weights = fw_unary(graph, FW_OP_EXP, fw_binary(graph, FW_OP_SUB, scores, peak));
    fw_value total = fw_unary(graph, FW_OP_LOG, fw_reduce(graph, FW_OP_ADD, weights, 1U << 3));
    fw_value sees_no_key = fw_binary(graph, FW_OP_EQ, peak, fw_real(graph, peak, -INFINITY));
    total = fw_select(graph, sees_no_key, peak, fw_binary(graph, FW_OP_ADD, total, peak));
    fw_expr width = fw_shape_of(graph, mix).at[3];
    fw_value whole = fw_undefined(graph, FW_F32, node->device, node->shape);
    whole = fw_put_piece(graph, whole, fw_widen(graph, mix), 3, FW_ZERO);
    whole = fw_put_piece(graph, whole, total, 3, width);
    return fw_put_piece(graph, whole, peak, 3, fw_expr_offset(graph->algebra, width, 1));
}

static fw_value decompose(fw_graph *graph, const fw_node *node, const fw_traits *traits) {
    (void)traits;
    fw_value value = node->operands[FW_FLEX_VALUE];
    fw_value scores = fw_hide_scores(graph, node->operands[FW_FLEX_SCORES], fw_whole_mask(graph, node),
                                     FW_NONE, node->flags);
    fw_value weights = fw_narrow(graph, fw_attention_weights(graph, scores), fw_dtype_of(graph, value));
    fw_value mix = fw_matmul_heads(graph, weights, value);
    return node->flags & FW_FLEX_SUMS ? with_sums(graph, node, mix, scores) : mix;
}

static void verify(const fw_verifier *check) {
    const fw_node *node = check->node;
    fw_require_operands(check, FW_FLEX_MASK, FW_FLEX_OPERANDS);
    fw_dtype dtype = fw_operand(check, FW_FLEX_QUERY)->dtype;
    bool has_sums = node->flags & FW_FLEX_SUMS;
    fw_require(check, fw_dtype_register(dtype) == FW_F32 && node->shape.rank == 4,
               "it needs floats of up to 32 bits in four dimensions");
    fw_require_dtype(check, node, has_sums ? FW_F32 : dtype);
    fw_expr width = fw_expr_offset(check->algebra, node->shape.at[3], has_sums ? -FW_FLEX_SUM_COLUMNS : 0);
    fw_require_heads(check, dtype, fw_dims_with(node->shape, 3, width));
    fw_dims scores = fw_dims_with(node->shape, 3, fw_operand(check, FW_FLEX_KEY)->shape.at[2]);
    for (uint32_t n = FW_FLEX_PRODUCTS; n < FW_MIN(node->operand_count, FW_FLEX_BLOCKS); n++) {
        bool is_bool = n == FW_FLEX_MASK && fw_operand(check, n)->dtype == FW_BOOL;
        fw_require_tensor(check, fw_operand(check, n), is_bool ? FW_BOOL : FW_F32, scores);
    }
    if (node->operand_count > FW_FLEX_BLOCKS) {
        fw_require_tensor(check, fw_operand(check, FW_FLEX_BLOCKS), FW_I32,
                          shape_of_blocks(check->algebra, scores));
    }
}

// Rows must be dense, and distinct along the positions. Rows of halves that could be aligned must be.
static bool allows_strides(const fw_graph *graph, const fw_node *node, uint32_t tensor, fw_dims strides) {
    fw_algebra *algebra = graph->algebra;
    if (tensor == 1 + FW_FLEX_BLOCKS) {
        return true;
    }
    fw_dims shape = fw_tensor_shape(graph, node, tensor);
    fw_expr alignment = fw_expr_int(algebra, ROW_ALIGNMENT);
    bool is_aligned = fw_is_half(tensor ? fw_dtype_of(graph, node->operands[0]) : node->dtype) &&
                      fw_expr_exact_div(algebra, shape.at[3], alignment) != FW_NONE;
    bool fits = (shape.at[3] == FW_ONE || strides.at[3] == FW_ONE) &&
                (shape.at[2] == FW_ONE || strides.at[2] != FW_ZERO);
    for (int dim = 0; dim < 3 && is_aligned; dim++) {
        fits &= shape.at[dim] == FW_ONE || fw_expr_exact_div(algebra, strides.at[dim], alignment) != FW_NONE;
    }
    return fits;
}

// Its kernels store each row by itself.
static bool writes_pieces(const fw_graph *graph, const fw_node *node) {
    (void)graph;
    (void)node;
    return true;
}

// Blocks that only the run finds hidden are counted.
static double operations(const fw_sized *at) {
    return 4 * fw_attended_work(at);
}

const fw_definition fw_flex_attention_definition = {
    .attributes = {{"scale", FW_TEXT_REAL, 0},
                   {"causal", FW_TEXT_FLAG, FW_ATTENTION_CAUSAL},
                   {"sums", FW_TEXT_FLAG, FW_FLEX_SUMS},
                   {"fp8", FW_TEXT_FLAG, FW_FLEX_FP8}},
    .verify = verify,
    .decompose = decompose,
    .allows_strides = allows_strides,
    .writes_pieces = writes_pieces,
    .result_order = &fw_heads_inside,
    .inlined_operands = 1U << FW_FLEX_PRODUCTS | 1U << FW_FLEX_SCORES | 1U << FW_FLEX_MASK,
    .operations = operations,
};

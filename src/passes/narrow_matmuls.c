// Multiplies large matrices in FP8, with a scale for each row of the left one and each column of the right
// one. The scales are applied afterwards, by whatever kernel reads the matmul.
#include "graph/routines/matmul.h"
#include "passes/rewrite.h"

// With fewer rows than ROWS_FOR_LIVE_WEIGHTS, rounding the right operand takes longer than it saves.
enum { SHORTEST_SIDE = 512, ROWS_FOR_LIVE_WEIGHTS = 1024, MULTIPLE = 16 };

// The pieces of a concatenation along the last dimension, from its end. Any other value is one piece.
static fw_ids pieces_of(fw_graph *graph, fw_value x) {
    fw_algebra *algebra = graph->algebra;
    fw_dims shape = fw_shape_of(graph, x);
    int last = shape.rank - 1;
    fw_ids pieces = {0};
    fw_expr start = shape.at[last];
    for (const fw_node *node = fw_node_of(graph, x); node->op == FW_OP_SCATTER && node->is_piece;
         node = fw_node_of(graph, node->operands[0])) {
        fw_dims own = fw_shape_of(graph, node->operands[1]);
        fw_dims map = fw_dims_index(algebra, own);
        start = fw_expr_sub(algebra, start, own.at[last]);
        if (!fw_dims_equal(own, fw_dims_with(shape, last, own.at[last])) ||
            !fw_dims_equal(node->map, fw_dims_with(map, last, fw_expr_add(algebra, map.at[last], start)))) {
            start = FW_NONE;
            break;
        }
        FW_PUSH(graph->context, pieces, node->operands[1]);
    }
    if (start != FW_ZERO) {
        pieces.count = 0;
        FW_PUSH(graph->context, pieces, x);
    }
    return pieces;
}

// A value in f32, for rounding to FP8. That hides the error of a rough tanh in GELU, which is most of the
// work.
static fw_value roughly(fw_graph *graph, fw_value value) {
    fw_value exact = fw_before_reshape(graph, value);
    fw_value x = fw_gelu_operand(graph, NULL, exact);
    if (x == FW_NONE || fw_dtype_of(graph, x) == FW_F64) {
        return fw_widen(graph, value);
    }
    uint32_t origin = graph->origin;
    graph->origin = fw_node_of(graph, exact)->origin;
    x = fw_widen(graph, x);
    fw_value slope =
        fw_fma(graph, fw_binary(graph, FW_OP_MUL, x, x), fw_real(graph, x, FW_GELU_SCALE * FW_GELU_CUBIC),
               fw_real(graph, x, FW_GELU_SCALE));
    fw_value half = fw_binary(graph, FW_OP_MUL, x, fw_real(graph, x, 0.5));
    fw_value gate = fw_unary(graph, FW_OP_ROUGH_TANH, fw_binary(graph, FW_OP_MUL, x, slope));
    graph->origin = origin;
    return fw_reshape(graph, fw_fma(graph, half, gate, half), fw_shape_of(graph, value));
}

// A row of zeros, or one too small for its scale to be normal, gets the least scale. A concatenation is
// rounded piece by piece, so that it never exists in its own type.
static fw_value encode_pieces(fw_graph *graph, fw_value x, fw_value *scales) {
    fw_ids pieces = pieces_of(graph, x);
    fw_dims shape = fw_shape_of(graph, x);
    int last = shape.rank - 1;
    fw_value peak = FW_NONE;
    for (uint32_t n = pieces.count; n-- > 0;) {
        fw_value own =
            fw_reduce(graph, FW_OP_MAX, fw_unary(graph, FW_OP_ABS, roughly(graph, pieces.at[n])), 1U << last);
        peak = peak == FW_NONE ? own : fw_binary(graph, FW_OP_MAX, peak, own);
    }
    *scales = fw_binary(graph, FW_OP_MAX, fw_binary(graph, FW_OP_MUL, peak, fw_real(graph, peak, 1.0 / 448)),
                        fw_real(graph, peak, 0x1p-126));
    fw_value inverse = fw_binary(graph, FW_OP_DIV, fw_real(graph, peak, 1), *scales);
    fw_value codes = fw_undefined(graph, FW_U8, fw_node_of(graph, x)->device, shape);
    fw_expr start = shape.at[last];
    for (uint32_t n = 0; n < pieces.count; n++) { // The one measured last is still in registers.
        fw_value scaled = fw_binary(graph, FW_OP_MUL, roughly(graph, pieces.at[n]), inverse);
        fw_value own = fw_cast(graph, fw_unary(graph, FW_OP_E4M3, scaled), FW_U8);
        start = fw_expr_sub(graph->algebra, start, fw_shape_of(graph, own).at[last]);
        codes = pieces.count > 1 ? fw_put_piece(graph, codes, own, last, start) : own;
    }
    return codes;
}

// For [1, R, K], which may be a concatenation with its other dimensions merged.
static fw_value encode_rows(fw_graph *graph, fw_value x, fw_value *scales) {
    fw_node node = *fw_node_of(graph, x);
    fw_value source = fw_is_plain_view(&node) ? node.operands[0] : x;
    fw_dims shape = fw_shape_of(graph, source);
    bool is_merged = shape.rank && shape.at[shape.rank - 1] == node.shape.at[2] &&
                     pieces_of(graph, source).count > 1 &&
                     fw_dims_product(graph->algebra, shape) == fw_dims_product(graph->algebra, node.shape) &&
                     fw_reshape(graph, source, node.shape) == x;
    fw_value codes = encode_pieces(graph, is_merged ? source : x, scales);
    *scales = fw_reshape(graph, *scales, fw_dims_with(node.shape, 2, FW_ONE));
    return fw_reshape(graph, codes, node.shape);
}

static fw_value narrow(const fw_rewriter *at, const fw_node *node, int64_t fewest_rows) {
    fw_graph *graph = at->graph;
    fw_algebra *algebra = graph->algebra;
    if (node->op != FW_OP_MATMUL || !at->traits->has_fp8 ||
        !fw_is_half(fw_dtype_of(graph, node->operands[0])) || node->shape.at[0] != FW_ONE ||
        node->flags & FW_MATMUL_BACKWARD) {
        return FW_NONE;
    }
    fw_expr sides[] = {node->shape.at[1], node->shape.at[2], fw_shape_of(graph, node->operands[0]).at[2]};
    for (int n = 0; n < 3; n++) {
        if (fw_expr_hint(algebra, sides[n]) < (n ? SHORTEST_SIDE : fewest_rows) ||
            (n && fw_expr_mod(algebra, sides[n], fw_expr_int(algebra, MULTIPLE)) != FW_ZERO)) {
            return FW_NONE;
        }
    }
    fw_value scales[2];
    fw_value operands[] = {encode_rows(graph, node->operands[0], &scales[0]),
                           encode_rows(graph, fw_transpose(graph, node->operands[1], 1, 2), &scales[1])};
    operands[1] = fw_transpose(graph, operands[1], 1, 2);
    fw_value sum = fw_widen(graph, fw_build(graph, (fw_node){.op = FW_OP_MATMUL,
                                                             .dtype = FW_BF16,
                                                             .device = node->device,
                                                             .shape = node->shape,
                                                             .operand_count = 2,
                                                             .operands = operands}));
    sum = fw_binary(graph, FW_OP_MUL, fw_binary(graph, FW_OP_MUL, sum, scales[0]),
                    fw_transpose(graph, scales[1], 1, 2));
    if (node->operand_count > 2) {
        sum = fw_binary(graph, FW_OP_ADD, sum, fw_widen(graph, node->operands[2]));
    }
    return fw_narrow(graph, sum, node->dtype);
}

fw_value fw_narrow_matmul(const fw_rewriter *at, const fw_node *node) {
    return narrow(at, node, ROWS_FOR_LIVE_WEIGHTS);
}

fw_value fw_narrow_frozen_matmul(const fw_rewriter *at, const fw_node *node) {
    return narrow(at, node, SHORTEST_SIDE);
}

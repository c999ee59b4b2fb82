// x = matmul(a, b, terms..) {tf32} {backward} {logits} {chunk} {gelu} {low_rank} {compared} {packed}
// {times SCALE} : TYPE
//
// [B, M, K] by [B, K, N], times `scale` unless that is 0, plus a bias [N], plus an addend [B, M, N], in one
// float type, and then GELU if it has that flag. A bias or an addend needs K > 0. Operands of u8 hold FP8.
// With `low_rank` the terms end in [B, M, R] and [B, R, N] in place of an addend. Their product is added, and
// `scale` multiplies it alone. graph/matmul_group.h tells how all but a bias get there.
#include "graph/routines/matmul.h"

#include "graph/routine.h"

#include <math.h>

enum { UNPACKED_ROWS = 2 }; // A matmul with so few is bound by memory, however its weights lie.

// Autocast takes an operand to float32 and back. That only rounds it, as storing it for the matmul does too.
static fw_value without_round_trip(fw_graph *graph, fw_value value) {
    fw_node view = *fw_node_of(graph, value);
    const fw_node *back = fw_is_plain_view(&view) ? fw_node_of(graph, view.operands[0]) : &view;
    const fw_node *wide = back->op == FW_OP_CAST ? fw_node_of(graph, back->operands[0]) : back;
    if (wide->op != FW_OP_CAST || wide->dtype != FW_F32 || !fw_is_half(view.dtype) ||
        fw_dtype_of(graph, wide->operands[0]) != view.dtype) {
        return value;
    }
    return fw_is_plain_view(&view) ? fw_view(graph, wide->operands[0], view.shape, view.map)
                                   : wide->operands[0];
}

fw_value fw_matmul(fw_graph *graph, fw_value a, fw_value b, fw_value bias, uint32_t flags) {
    fw_dims left = fw_shape_of(graph, a);
    fw_dims right = fw_shape_of(graph, b);
    if (left.at[0] != right.at[0] || left.at[2] != right.at[1]) {
        fw_fail(graph->context, FW_ERROR_UNSUPPORTED, "the sizes of its operands do not provably agree");
    }
    fw_value operands[] = {without_round_trip(graph, a), without_round_trip(graph, b), bias};
    return fw_build(graph, (fw_node){.op = FW_OP_MATMUL,
                                     .dtype = fw_dtype_of(graph, a),
                                     .device = fw_node_of(graph, a)->device,
                                     .shape = fw_dims_with(left, 2, right.at[2]),
                                     .flags = flags,
                                     .operand_count = 2 + (bias != FW_NONE),
                                     .operands = operands});
}

static bool is_gathered(const fw_graph *graph, fw_value value) {
    const fw_node *node = fw_node_of(graph, value);
    while (fw_is_plain_view(node)) {
        node = fw_node_of(graph, node->operands[0]);
    }
    return node->op == FW_OP_VIEW;
}

bool fw_is_gathered_matvec(const fw_graph *graph, fw_value a, fw_value b) {
    return (fw_shape_of(graph, a).at[1] == FW_ONE && is_gathered(graph, b)) ||
           (fw_shape_of(graph, b).at[2] == FW_ONE && is_gathered(graph, a));
}

static void verify(const fw_verifier *check) {
    const fw_node *node = check->node;
    uint32_t factors = node->flags & FW_MATMUL_LOW_RANK ? 2 : 0;
    fw_require_operands(check, 2 + factors, factors ? 5 : 4);
    fw_require(check, fw_is_float(node->dtype) && node->shape.rank == 3,
               "it needs floats in three dimensions");
    const fw_expr *size = node->shape.at;
    fw_expr depth = fw_operand(check, 0)->shape.at[2];
    fw_dtype dtype = fw_operand(check, 0)->dtype == FW_U8 ? FW_U8 : node->dtype;
    fw_require_tensor(check, fw_operand(check, 0), dtype, FW_DIMS(size[0], size[1], depth));
    fw_require_tensor(check, fw_operand(check, 1), dtype, FW_DIMS(size[0], depth, size[2]));
    uint32_t end = node->operand_count - factors;
    if (factors) {
        fw_expr rank = fw_operand(check, end)->shape.at[2];
        fw_require_tensor(check, fw_operand(check, end), dtype, FW_DIMS(size[0], size[1], rank));
        fw_require_tensor(check, fw_operand(check, end + 1), dtype, FW_DIMS(size[0], rank, size[2]));
    }
    for (uint32_t i = 2; i < end; i++) {
        bool is_bias = i == 2 && (node->operand_count >= 4 || fw_operand(check, i)->shape.rank == 1);
        fw_require_tensor(check, fw_operand(check, i), node->dtype, is_bias ? FW_DIMS(size[2]) : node->shape);
    }
}

static double element_of(const fw_dense *operand, int64_t position) {
    fw_scalar value = fw_dense_load(operand, position);
    return operand->dtype == FW_U8 ? fw_e4m3_to_float((uint8_t)value.integer) : value.real;
}

// An element of the product of an operand and the next one.
static double product_element(const fw_evaluation *at, uint32_t left, int64_t position) {
    int64_t rows = at->result->sizes[1];
    int64_t columns = at->result->sizes[2];
    int64_t depth = fw_dense_operand(at, left)->sizes[2];
    int64_t row = position / columns;
    int64_t column = position % columns;
    double sum = 0;
    for (int64_t k = 0; k < depth; k++) {
        sum += element_of(fw_dense_operand(at, left), row * depth + k) *
               element_of(fw_dense_operand(at, left + 1), (row / rows * depth + k) * columns + column);
    }
    return sum;
}

static fw_scalar matmul_element(const fw_evaluation *at, int64_t position) {
    int64_t column = position % at->result->sizes[2];
    bool has_low_rank = at->node->flags & FW_MATMUL_LOW_RANK;
    uint32_t end = at->node->operand_count - 2 * has_low_rank;
    double scale = at->node->scale != 0 ? at->node->scale : 1;
    double sum = product_element(at, 0, position);
    sum = has_low_rank ? sum + scale * product_element(at, end, position) : scale * sum;
    for (uint32_t i = 2; i < end; i++) {
        sum += fw_dense_load(fw_dense_operand(at, i), fw_dense_operand(at, i)->rank == 1 ? column : position)
                   .real;
    }
    bool has_gelu = at->node->flags & FW_MATMUL_GELU;
    return (fw_scalar){
        .real =
            has_gelu ? sum / 2 * (1 + tanh(FW_GELU_SCALE * (sum + FW_GELU_CUBIC * sum * sum * sum))) : sum};
}

static void interpret(const fw_evaluation *at) {
    for (int64_t i = 0; i < at->result->count; i++) {
        fw_dense_store(at->result, i, matmul_element(at, i));
    }
}

// Whether `inner` runs along memory, in lines that lie apart along `outer`.
static bool has_lines(fw_algebra *algebra, fw_dims shape, fw_dims strides, int outer, int inner) {
    return (shape.at[inner] == FW_ONE || strides.at[inner] == FW_ONE) &&
           (shape.at[outer] == FW_ONE || fw_expr_proves_le(algebra, shape.at[inner], strides.at[outer]));
}

// An operand may lie by rows or by columns, and the batch may have any stride. Operands in FP8 both run along
// the depth.
static bool allows_strides(const fw_graph *graph, const fw_node *node, uint32_t tensor, fw_dims strides) {
    fw_dims shape = fw_tensor_shape(graph, node, tensor);
    if (shape.rank == 1) {
        return fw_has_order(graph->algebra, shape, strides, fw_row_major());
    }
    bool is_by_rows = has_lines(graph->algebra, shape, strides, 1, 2);
    bool is_by_columns = has_lines(graph->algebra, shape, strides, 2, 1);
    if (fw_dtype_of(graph, node->operands[0]) == FW_U8) {
        return tensor == 2 ? is_by_columns : is_by_rows;
    }
    return is_by_rows ||
           (is_by_columns && (tensor == 1 || tensor == 2 || (tensor && node->flags & FW_MATMUL_LOW_RANK)));
}

// With a depth of 0, a kernel may clear all the memory that the result spans, and so the other pieces.
static bool writes_pieces(const fw_graph *graph, const fw_node *node) {
    return fw_expr_proves_le(graph->algebra, FW_ONE, fw_shape_of(graph, node->operands[0]).at[2]);
}

static bool packs_weights(const fw_graph *graph, const fw_node *node) {
    return node->shape.at[0] == FW_ONE && fw_expr_hint(graph->algebra, node->shape.at[1]) > UNPACKED_ROWS;
}

static double operations(const fw_sized *at) {
    return 2 * fw_sized_elements(at, 0) * (double)fw_sized_extent(at, 1, 2);
}

static bool is_exportable(const fw_graph *graph, const fw_node *node) {
    return !node->flags && node->scale == 0 && fw_dtype_of(graph, node->operands[0]) == node->dtype &&
           (node->operand_count == 2 ||
            (node->operand_count == 3 && fw_shape_of(graph, node->operands[2]).rank == 1));
}

const fw_definition fw_matmul_definition = {
    .attributes = {{"tf32", FW_TEXT_FLAG, FW_MATMUL_TF32},
                   {"backward", FW_TEXT_FLAG, FW_MATMUL_BACKWARD},
                   {"logits", FW_TEXT_FLAG, FW_MATMUL_LOGITS},
                   {"chunk", FW_TEXT_FLAG, FW_MATMUL_CHUNK},
                   {"low_rank", FW_TEXT_FLAG, FW_MATMUL_LOW_RANK},
                   {"compared", FW_TEXT_FLAG, FW_MATMUL_COMPARED},
                   {"gelu", FW_TEXT_FLAG, FW_MATMUL_GELU},
                   {"packed", FW_TEXT_FLAG, FW_PACKED_WEIGHTS},
                   {"times", FW_TEXT_OPTIONAL_REAL, 0}},
    .verify = verify,
    .interpret = interpret,
    .allows_strides = allows_strides,
    .writes_pieces = writes_pieces,
    .packs_weights = packs_weights,
    .operations = operations,
    .is_exportable = is_exportable,
};

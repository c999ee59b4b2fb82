// x = skinny(a, weight.., bias, gain) block [SIZE] {biased} {normed} {epsilon EPSILON} {format..} : TYPE
//
// The matmul of a few rows [1, M, K] by the transpose of a weight, which takes as long as reading the weight.
// That is a matrix [N, K] with no block size, or else the parts of a quantized one (see quantized.h). It has
// a bias [N] only if it is `biased`, and a gain [K] only if it is `normed`. Each row of `a` then goes through
// an RMS norm first: it is divided by the root of its mean square plus `scale`, and multiplied by the gain.
//
// Only passes/find_skinny.c makes these, for a target that has a kernel.
#include "graph/routines/skinny.h"

#include "graph/routine.h"
#include "graph/routines/dequantize.h"

// The node without its bias and its norm, if its weight is quantized.
static fw_node as_quantized(const fw_graph *graph, const fw_node *node) {
    int64_t block = 0;
    fw_expr_is_int(graph->algebra, node->window.at[0], &block);
    return (fw_node){.op = FW_OP_QUANTIZED,
                     .dtype = node->dtype,
                     .device = node->device,
                     .shape = node->shape,
                     .flags = node->flags & FW_FORMAT_FLAGS,
                     .block_size = (double)block,
                     .operand_count = fw_skinny_product_operands(node->operand_count, node->flags),
                     .operands = node->operands};
}

static void verify(const fw_verifier *check) {
    const fw_node *node = check->node;
    uint32_t extras = !!(node->flags & FW_SKINNY_BIASED) + !!(node->flags & FW_SKINNY_NORMED);
    fw_require_operands(check, 2 + extras, (node->window.rank ? FW_QUANTIZED_OPERANDS : 2) + extras);
    fw_require(check, fw_is_float(node->dtype) && node->shape.rank == 3 && node->shape.at[0] == FW_ONE,
               "it needs one matrix of floats");
    fw_expr depth = fw_operand(check, 0)->shape.at[2];
    fw_require_tensor(check, fw_operand(check, 0), node->dtype, fw_dims_with(node->shape, 2, depth));
    if (node->window.rank) {
        fw_node product = as_quantized(check->graph, node);
        fw_verifier of_product = *check;
        of_product.node = &product;
        fw_quantized_definition.verify(&of_product);
    } else {
        fw_require_tensor(check, fw_operand(check, 1), node->dtype, FW_DIMS(node->shape.at[2], depth));
    }
    if (node->flags & FW_SKINNY_BIASED) {
        fw_require_tensor(check, fw_operand(check, node->operand_count - extras), node->dtype,
                          FW_DIMS(node->shape.at[2]));
    }
    if (node->flags & FW_SKINNY_NORMED) {
        fw_require_tensor(check, fw_operand(check, node->operand_count - 1), node->dtype, FW_DIMS(depth));
    }
}

static fw_value normalize(fw_graph *graph, fw_value rows, fw_value gain, double epsilon) {
    fw_value x = fw_widen(graph, rows);
    fw_value squares = fw_reduce(graph, FW_OP_ADD, fw_binary(graph, FW_OP_MUL, x, x), 1U << 2);
    fw_value mean = fw_binary(graph, FW_OP_DIV, squares, fw_size(graph, x, fw_shape_of(graph, x).at[2]));
    fw_value root =
        fw_unary(graph, FW_OP_SQRT, fw_binary(graph, FW_OP_ADD, mean, fw_real(graph, x, epsilon)));
    x = fw_binary(graph, FW_OP_MUL, fw_binary(graph, FW_OP_DIV, x, root), fw_widen(graph, gain));
    return fw_narrow(graph, x, fw_dtype_of(graph, rows));
}

static fw_value decompose(fw_graph *graph, const fw_node *node, const fw_traits *traits) {
    (void)traits;
    uint32_t count = fw_skinny_product_operands(node->operand_count, node->flags);
    fw_value bias = node->flags & FW_SKINNY_BIASED ? node->operands[count] : FW_NONE;
    fw_value a = node->operands[0];
    if (node->flags & FW_SKINNY_NORMED) {
        a = normalize(graph, a, node->operands[node->operand_count - 1], node->scale);
    }
    if (!node->window.rank) {
        fw_dims shape = fw_shape_of(graph, node->operands[1]);
        fw_value weight = fw_reshape(graph, node->operands[1], FW_DIMS(FW_ONE, shape.at[0], shape.at[1]));
        return fw_matmul(graph, a, fw_transpose(graph, weight, 1, 2), bias, 0);
    }
    fw_node quantized = as_quantized(graph, node);
    fw_quantized weight = fw_weight_of(graph, &quantized);
    fw_value product = fw_quantized_product(graph, a, &weight, 0);
    return bias == FW_NONE
               ? product
               : fw_narrow(graph,
                           fw_binary(graph, FW_OP_ADD, fw_widen(graph, product), fw_widen(graph, bias)),
                           node->dtype);
}

static double operations(const fw_sized *at) {
    return 2 * fw_sized_elements(at, 0) * (double)fw_sized_extent(at, 1, 2);
}

const fw_definition fw_skinny_definition = {
    .attributes = {{"block", FW_TEXT_DIMS, 0},
                   {"biased", FW_TEXT_FLAG, FW_SKINNY_BIASED},
                   {"normed", FW_TEXT_FLAG, FW_SKINNY_NORMED},
                   {"epsilon", FW_TEXT_OPTIONAL_REAL, 0},
                   FW_FORMAT_ATTRIBUTES},
    .verify = verify,
    .decompose = decompose,
    .operations = operations,
};

// x = quantized(a, parts..) block SIZE {untransposed} {interleaved} {tf32} {backward} {int8} {format..} :
// TYPE
//
// The matmul of [1, M, K] by a weight that is held as codes, in blocks of `block_size` that share a scale.
// quantized.h describes the parts.
//
// With `int8`, a kernel may round `a` to eight bits, with a scale for each FW_CODE_RUN elements of a row, and
// need not round the weight's elements. Only a weight with a format has it, and not if it is untransposed.
#include "graph/routines/quantized.h"

#include "graph/routine.h"
#include "graph/routines/dequantize.h"

static fw_expr over(fw_algebra *algebra, fw_expr expr, int64_t divisor) {
    return fw_expr_div(algebra, expr, fw_expr_int(algebra, divisor));
}

static fw_expr within(fw_algebra *algebra, fw_expr expr, int64_t divisor) {
    return fw_expr_mod(algebra, expr, fw_expr_int(algebra, divisor));
}

fw_value fw_decode_blocks(fw_graph *graph, fw_value codes, fw_value table, fw_value scales, int64_t block) {
    fw_dims shape = fw_shape_of(graph, codes);
    fw_expr position = fw_dims_index(graph->algebra, shape).at[0];
    return fw_binary(graph, FW_OP_MUL, fw_look_up(graph, table, codes),
                     fw_view(graph, scales, shape, FW_DIMS(over(graph->algebra, position, block))));
}

static fw_value scales_of(fw_graph *graph, const fw_quantized *weight) {
    const fw_value *parts = weight->parts;
    if (weight->count < FW_QUANTIZED_OPERANDS) {
        return fw_widen(graph, parts[FW_QUANTIZED_SCALES]);
    }
    fw_value scales = fw_decode_blocks(graph, parts[FW_QUANTIZED_SCALES], parts[FW_QUANTIZED_SCALE_TABLE],
                                       parts[FW_QUANTIZED_SCALE_FACTORS], FW_SCALE_BLOCK);
    return fw_binary(graph, FW_OP_ADD, scales, parts[FW_QUANTIZED_SCALE_OFFSET]);
}

// Where an element's code and scale are. `is_low` is 1 for the low half of the byte.
typedef struct {
    fw_expr byte, is_low, scale;
} location;

static location locate(fw_algebra *algebra, const fw_quantized *weight, fw_expr row, fw_expr column) {
    enum { HALF = FW_INTERLEAVED_ROWS / 2 };
    if (!weight->is_interleaved) {
        fw_expr position = fw_expr_add(algebra, fw_expr_mul(algebra, row, weight->columns), column);
        return (location){weight->count > FW_QUANTIZED_TABLE ? over(algebra, position, 2) : position,
                          within(algebra, position, 2), over(algebra, position, weight->block)};
    }
    fw_dims index = FW_DIMS(over(algebra, row, FW_INTERLEAVED_ROWS), over(algebra, column, 2),
                            within(algebra, row, HALF), within(algebra, column, 2));
    fw_dims strides = FW_DIMS(fw_expr_scale(algebra, weight->columns, HALF),
                              fw_expr_int(algebra, FW_INTERLEAVED_ROWS), fw_expr_int(algebra, 2), FW_ONE);
    return (location){
        fw_address(algebra, index, strides),
        fw_expr_sub(algebra, FW_ONE, within(algebra, over(algebra, row, HALF), 2)),
        fw_expr_add(algebra, fw_expr_mul(algebra, over(algebra, column, weight->block), weight->rows), row)};
}

fw_value fw_dequantize(fw_graph *graph, const fw_quantized *weight) {
    fw_algebra *algebra = graph->algebra;
    fw_dims shape = FW_DIMS(weight->rows, weight->columns);
    fw_dims index = fw_dims_index(algebra, shape);
    location at = locate(algebra, weight, index.at[0], index.at[1]);
    fw_value values =
        fw_widen(graph, fw_view(graph, weight->parts[FW_QUANTIZED_CODES], shape, FW_DIMS(at.byte)));
    if (weight->count > FW_QUANTIZED_TABLE) {
        fw_expr bits = fw_expr_offset(algebra, fw_expr_scale(algebra, at.is_low, -4), 4);
        fw_value shift =
            fw_cast(graph, fw_iota(graph, fw_node_of(graph, values)->device, shape, bits), FW_I32);
        fw_value codes = fw_binary(graph, FW_OP_AND, fw_binary(graph, FW_OP_SHR, values, shift),
                                   fw_integer(graph, values, 15));
        values = fw_look_up(graph, weight->parts[FW_QUANTIZED_TABLE], codes);
    }
    return fw_binary(graph, FW_OP_MUL, fw_cast(graph, values, FW_F32),
                     fw_view(graph, scales_of(graph, weight), shape, FW_DIMS(at.scale)));
}

fw_value fw_quantized_product(fw_graph *graph, fw_value factor, const fw_quantized *weight, uint32_t flags) {
    const fw_node *given = fw_node_of(graph, factor);
    fw_quantized operands = *weight;
    operands.parts[FW_QUANTIZED_FACTOR] = factor;
    return fw_build(
        graph,
        (fw_node){.op = FW_OP_QUANTIZED,
                  .dtype = given->dtype,
                  .device = given->device,
                  .flags = flags | weight->format | (weight->is_interleaved ? FW_QUANTIZED_INTERLEAVED : 0),
                  .block_size = (double)weight->block,
                  .shape = fw_dims_with(given->shape, 2,
                                        flags & FW_QUANTIZED_UNTRANSPOSED ? weight->columns : weight->rows),
                  .operand_count = weight->count,
                  .operands = operands.parts});
}

fw_quantized fw_weight_of(const fw_graph *graph, const fw_node *product) {
    fw_expr sides[] = {product->shape.at[2], fw_shape_of(graph, product->operands[0]).at[2]};
    bool is_untransposed = product->flags & FW_QUANTIZED_UNTRANSPOSED;
    fw_quantized weight = {.count = product->operand_count,
                           .rows = sides[is_untransposed],
                           .columns = sides[!is_untransposed],
                           .block = (int64_t)product->block_size,
                           .is_interleaved = product->flags & FW_QUANTIZED_INTERLEAVED,
                           .format = product->flags & FW_FORMAT_FLAGS};
    for (uint32_t n = 0; n < weight.count; n++) {
        weight.parts[n] = product->operands[n];
    }
    return weight;
}

bool fw_has_regular_weight(const fw_graph *graph, const fw_node *product) {
    fw_quantized weight = fw_weight_of(graph, product);
    int64_t columns = 0;
    return fw_expr_is_int(graph->algebra, weight.rows, NULL) &&
           fw_expr_is_int(graph->algebra, weight.columns, &columns) && columns % FW_CODE_RUN == 0 &&
           columns > 0 && columns <= FW_LONGEST_CODE_ROW;
}

static void verify(const fw_verifier *check) {
    const fw_node *node = check->node;
    fw_algebra *algebra = check->algebra;
    fw_require_operands(check, node->flags & FW_FORMAT_FLAGS ? FW_QUANTIZED_SCALES : FW_QUANTIZED_TABLE,
                        FW_QUANTIZED_OPERANDS);
    fw_require(check, fw_is_float(node->dtype) && node->shape.rank == 3 && node->shape.at[0] == FW_ONE,
               "it needs one matrix of floats");
    fw_require_tensor(check, fw_operand(check, 0), node->dtype,
                      fw_dims_with(node->shape, 2, fw_operand(check, 0)->shape.at[2]));
    fw_require(check, node->block_size >= 1 && node->block_size <= INT32_MAX,
               "its size of block is out of range");
    fw_quantized weight = fw_weight_of(check->graph, node);
    fw_require(check,
               !(node->flags & FW_QUANTIZED_INT8) ||
                   (weight.format && !(node->flags & FW_QUANTIZED_UNTRANSPOSED)),
               "its rows cannot be rounded to eight bits");
    if (weight.format) {
        fw_require(check, fw_suits_format(check->graph, &weight), "its parts do not suit its format");
        return;
    }
    bool has_table = weight.count > FW_QUANTIZED_TABLE;
    bool is_nested = weight.count > FW_QUANTIZED_TABLE + 1;
    fw_expr block = fw_expr_int(algebra, weight.block);
    fw_require(check,
               has_table ? weight.block >= FW_CODE_RUN && !(weight.block & (weight.block - 1))
                         : block == weight.columns,
               "its size of block does not suit its codes");
    fw_require(check, !is_nested || weight.count == FW_QUANTIZED_OPERANDS, "wrong number of operands");
    fw_require(check,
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
        fw_require_tensor(check, fw_operand(check, n), parts[n - 1].dtype, FW_DIMS(parts[n - 1].length));
    }
}

// Two matmuls of one weight, as in the two passes of a step, must not share its expansion, or every weight of
// the model would stay expanded in between. The builder merges equal nodes, so a later one first ORs the
// bytes with zero, which the builder keeps and which costs a kernel nothing.
static fw_value expand_anew(fw_graph *graph, fw_quantized weight) {
    enum { MOST_EXPANSIONS = 16 };
    for (int earlier = 0;; earlier++) {
        fw_value first_new = graph->nodes.count;
        fw_value matrix = fw_dequantize(graph, &weight);
        if (matrix >= first_new || earlier == MOST_EXPANSIONS) {
            return matrix;
        }
        for (fw_value *part = &weight.parts[FW_QUANTIZED_CODES]; part <= &weight.parts[FW_QUANTIZED_SCALES];
             part++) {
            fw_dtype dtype = fw_dtype_of(graph, *part);
            if (fw_dtype_bytes(dtype) == 1) {
                fw_value wide = fw_widen(graph, *part);
                *part = fw_cast(graph, fw_binary(graph, FW_OP_OR, wide, fw_integer(graph, wide, 0)), dtype);
            }
        }
    }
}

// A half type runs as f32 if the target covers that. Otherwise the weight is expanded, into the workspace.
static fw_value decompose(fw_graph *graph, const fw_node *node, const fw_traits *traits) {
    fw_node wide = *node;
    wide.dtype = FW_F32;
    if (fw_is_half(node->dtype) && traits && traits->covers(traits, graph, &wide)) {
        fw_value *operands =
            fw_duplicate(graph->context, node->operands, node->operand_count, sizeof *operands);
        operands[0] = fw_widen(graph, operands[0]);
        wide.operands = operands;
        return fw_narrow(graph, fw_build(graph, wide), node->dtype);
    }
    fw_quantized weight = fw_weight_of(graph, node);
    fw_value matrix = weight.format ? fw_expand_format(graph, &weight, node->dtype)
                                    : fw_narrow(graph, expand_anew(graph, weight), node->dtype);
    matrix = fw_reshape(graph, matrix, FW_DIMS(FW_ONE, weight.rows, weight.columns));
    matrix = node->flags & FW_QUANTIZED_UNTRANSPOSED ? matrix : fw_transpose(graph, matrix, 1, 2);
    return fw_matmul(graph, node->operands[0], matrix, FW_NONE,
                     node->flags & (FW_MATMUL_TF32 | FW_MATMUL_BACKWARD));
}

static double operations(const fw_sized *at) {
    return 2 * fw_sized_elements(at, 0) * (double)fw_sized_extent(at, 1, 2);
}

static bool is_exportable(const fw_graph *graph, const fw_node *node) {
    (void)graph;
    return !(node->flags &
             ~(FW_QUANTIZED_UNTRANSPOSED | FW_QUANTIZED_INTERLEAVED | FW_QUANTIZED_INT8 | FW_FORMAT_FLAGS)) &&
           node->block_size == (double)(int64_t)node->block_size;
}

const fw_definition fw_quantized_definition = {
    .attributes = {{"block", FW_TEXT_WHOLE, 0},
                   {"untransposed", FW_TEXT_FLAG, FW_QUANTIZED_UNTRANSPOSED},
                   {"interleaved", FW_TEXT_FLAG, FW_QUANTIZED_INTERLEAVED},
                   {"tf32", FW_TEXT_FLAG, FW_MATMUL_TF32},
                   {"backward", FW_TEXT_FLAG, FW_MATMUL_BACKWARD},
                   {"int8", FW_TEXT_FLAG, FW_QUANTIZED_INT8},
                   FW_FORMAT_ATTRIBUTES},
    .verify = verify,
    .decompose = decompose,
    .operations = operations,
    .is_exportable = is_exportable,
};

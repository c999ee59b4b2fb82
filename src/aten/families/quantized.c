// The operators of bitsandbytes, and matmuls with weights of 4 or 8 bits.
#include "aten/families/common.h"
#include "graph/routines/dequantize.h"

enum { CODES = 16, FEWEST_IN_BLOCK = 32, MOST_IN_BLOCK = 4096 };

// The quantiles of a normal distribution; and a float with two bits of exponent and one of fraction.
static const float NF4[CODES] = {-1,
                                 -0x1.647362p-1F,
                                 -0x1.0cd66p-1F,
                                 -0x1.94654p-2F,
                                 -0x1.23449ap-2F,
                                 -0x1.7a6a7ep-3F,
                                 -0x1.74f0e2p-4F,
                                 0,
                                 0x1.45f5fep-4F,
                                 0x1.4995c6p-3F,
                                 0x1.f809bap-3F,
                                 0x1.5a0674p-2F,
                                 0x1.c3497p-2F,
                                 0x1.200f56p-1F,
                                 0x1.722766p-1F,
                                 1};
static const float FP4[CODES] = {0, 0.0625F / 12,  8.0F / 12,  1,  4.0F / 12,  0.5F,  2.0F / 12,  0.25F,
                                 0, -0.0625F / 12, -8.0F / 12, -1, -4.0F / 12, -0.5F, -2.0F / 12, -0.25F};

static fw_value table_of(fw_lowering *l, const float *values) {
    fw_dims shape = FW_DIMS(fw_expr_int(l->algebra, CODES));
    fw_value codes = fw_position_along(l, shape, 0);
    fw_value table = fw_constant(l->graph, FW_F32, l->device, shape, (fw_scalar){0});
    for (int code = 0; code < CODES; code++) {
        table = where(l, equal(l, codes, number(l, codes, code)), number(l, table, values[code]), table);
    }
    return table;
}

static fw_value named_table(fw_lowering *l, uint32_t position) {
    if (!fw_arg_is_text(l, position, "nf4") && !fw_arg_is_text(l, position, "fp4")) {
        fw_decline(l, "its type of code is neither nf4 nor fp4");
    }
    return table_of(l, fw_arg_is_text(l, position, "nf4") ? NF4 : FP4);
}

// bitsandbytes reads its tensors as plain memory, and trusts their lengths.
static fw_value flat_operand(fw_lowering *l, uint32_t position, fw_dtype dtype, fw_expr needed) {
    const fw_meta *meta = fw_arg_meta(l, position);
    fw_expr count = fw_dims_product(l->algebra, meta->sizes);
    fw_dims index = fw_dims_index(l->algebra, meta->sizes);
    fw_dims dense = fw_dense_strides(l->algebra, meta->sizes, fw_row_major());
    if (meta->dtype != dtype || !fw_expr_proves_le(l->algebra, needed, count) ||
        fw_address(l->algebra, index, meta->strides) != fw_address(l->algebra, index, dense)) {
        fw_decline(l, "its weight is in a layout that Fatwood does not know");
    }
    return fw_slice(l->graph, fw_reshape(l->graph, fw_arg_tensor(l, position), FW_DIMS(count)), 0, FW_ZERO,
                    needed);
}

static fw_expr blocks_in(fw_lowering *l, fw_expr count, int64_t block) {
    return fw_expr_ceil_div(l->algebra, count, fw_expr_int(l->algebra, block));
}

static int64_t block_size(fw_lowering *l, uint32_t position) {
    int64_t block = fw_arg_int(l, position);
    if (block < FEWEST_IN_BLOCK || block > MOST_IN_BLOCK || (block & (block - 1))) {
        fw_decline(l, "its size of block is not one that Fatwood knows");
    }
    return block;
}

// It still lacks its scales.
static fw_quantized read_weight(fw_lowering *l, uint32_t codes, uint32_t sizes, uint32_t block,
                                fw_value table) {
    fw_dims shape = fw_arg_sizes(l, sizes);
    int last = FW_MAX(shape.rank - 1, 0);
    fw_quantized weight = {.count = FW_QUANTIZED_TABLE + 1,
                           .rows = fw_dims_product(l->algebra, fw_dims_range(shape, 0, last)),
                           .columns = shape.rank ? shape.at[last] : FW_ONE,
                           .block = block_size(l, block)};
    weight.parts[FW_QUANTIZED_CODES] =
        flat_operand(l, codes, FW_U8, blocks_in(l, fw_dims_product(l->algebra, shape), 2));
    weight.parts[FW_QUANTIZED_TABLE] = table;
    return weight;
}

static void read_scales(fw_lowering *l, fw_quantized *weight, uint32_t position, fw_dtype dtype) {
    fw_expr count = blocks_in(l, fw_expr_mul(l->algebra, weight->rows, weight->columns), weight->block);
    weight->parts[FW_QUANTIZED_SCALES] = flat_operand(l, position, dtype, count);
}

// `factor` has any rank.
static fw_value product(fw_lowering *l, fw_value factor, const fw_quantized *weight, uint32_t flags) {
    fw_graph *graph = l->graph;
    bool is_untransposed = flags & FW_QUANTIZED_UNTRANSPOSED;
    fw_dims shape = shape_of(l, factor);
    if (!shape.rank || !fw_is_float(dtype_of(l, factor)) ||
        shape.at[shape.rank - 1] != (is_untransposed ? weight->rows : weight->columns)) {
        fw_decline(l, "its factors do not agree");
    }
    factor = fw_reshape(graph, factor,
                        FW_DIMS(FW_ONE, fw_dims_product(l->algebra, fw_dims_range(shape, 0, shape.rank - 1)),
                                shape.at[shape.rank - 1]));
    flags |= fw_product_flags(l);
    if (l->options->allow_int8 && weight->format && !is_untransposed && !(flags & FW_MATMUL_BACKWARD)) {
        flags |= FW_QUANTIZED_INT8;
    }
    return fw_widen(graph, fw_quantized_product(graph, factor, weight, flags));
}

static fw_value lower_gemm(fw_lowering *l) {
    enum {
        CODES_AT = 1,
        SIZES_AT = 2,
        SCALES_AT = 3,
        BLOCK_AT = 4,
        TYPE_AT = 5,
        BIAS_AT = 6,
        SCALE_CODES_AT = 7,
        SCALE_TABLE_AT = 8,
        OFFSET_AT = 9
    };
    fw_quantized weight = read_weight(l, CODES_AT, SIZES_AT, BLOCK_AT, named_table(l, TYPE_AT));
    if (fw_arg_given(l, SCALE_CODES_AT)) {
        read_scales(l, &weight, SCALE_CODES_AT, FW_U8);
        fw_expr factors = blocks_in(l, shape_of(l, weight.parts[FW_QUANTIZED_SCALES]).at[0], FW_SCALE_BLOCK);
        weight.parts[FW_QUANTIZED_SCALE_TABLE] =
            flat_operand(l, SCALE_TABLE_AT, FW_F32, fw_expr_int(l->algebra, 256));
        weight.parts[FW_QUANTIZED_SCALE_FACTORS] = flat_operand(l, SCALES_AT, FW_F32, factors);
        weight.parts[FW_QUANTIZED_SCALE_OFFSET] = flat_operand(l, OFFSET_AT, FW_F32, FW_ONE);
        weight.count = FW_QUANTIZED_OPERANDS;
    } else {
        read_scales(l, &weight, SCALES_AT, FW_F32);
    }
    fw_value result = product(l, fw_arg_tensor(l, 0), &weight, 0);
    return fw_arg_given(l, BIAS_AT) ? add(l, result, operand(l, BIAS_AT)) : result;
}

// The kernel for repacked weights rounds the left operand, the table and the result to bf16, and knows two
// tables.
static fw_value lower_gemv(fw_lowering *l) {
    enum { CODES_AT = 1, SIZES_AT = 2, SCALES_AT = 3, TABLE_AT = 4, BLOCK_AT = 5 };
    fw_value table = flat_operand(l, TABLE_AT, FW_F32, fw_expr_int(l->algebra, CODES));
    fw_quantized weight = read_weight(l, CODES_AT, SIZES_AT, BLOCK_AT, table);
    fw_expr blocks = fw_expr_exact_div(l->algebra, weight.columns, fw_expr_int(l->algebra, weight.block));
    weight.is_interleaved =
        l->eager->repacks_4_bit_weights &&
        fw_dims_equal(fw_arg_meta(l, SCALES_AT)->sizes, FW_DIMS(blocks, weight.rows)) &&
        fw_expr_mod(l->algebra, weight.rows, fw_expr_int(l->algebra, FW_INTERLEAVED_ROWS)) == FW_ZERO;
    read_scales(l, &weight, SCALES_AT, weight.is_interleaved ? FW_BF16 : FW_F32);
    if (!weight.is_interleaved) {
        return product(l, fw_arg_tensor(l, 0), &weight, 0);
    }
    fw_value is_fp4 = is_positive(l, fw_slice(l->graph, table, 0, FW_ONE, FW_ONE));
    weight.parts[FW_QUANTIZED_TABLE] =
        fw_rounded_to(l, where(l, is_fp4, table_of(l, FP4), table_of(l, NF4)), FW_BF16);
    return fw_rounded_to(l, product(l, fw_rounded_to(l, fw_arg_wide(l, 0), FW_BF16), &weight, 0), FW_BF16);
}

static fw_value lower_dequantize(fw_lowering *l) {
    fw_quantized weight = read_weight(l, 0, 4, 2, named_table(l, 3));
    read_scales(l, &weight, 1, FW_F32);
    fw_value matrix = fw_dequantize(l->graph, &weight);
    fw_note_quantized(l, matrix, &weight);
    return matrix;
}

static fw_value lower_decode_blocks(fw_lowering *l) {
    fw_expr count = fw_dims_product(l->algebra, l->out->sizes);
    int64_t block = block_size(l, 3);
    return fw_decode_blocks(l->graph, flat_operand(l, 0, FW_U8, count),
                            flat_operand(l, 2, FW_F32, fw_expr_int(l->algebra, 256)),
                            flat_operand(l, 1, FW_F32, blocks_in(l, count, block)), block);
}

static fw_quantized bytes_by_rows(fw_lowering *l, fw_value codes, fw_value scales) {
    fw_dims shape = shape_of(l, codes);
    fw_quantized weight = {.count = FW_QUANTIZED_TABLE, .rows = shape.at[0], .columns = shape.at[1]};
    fw_expr_is_int(l->algebra, shape.at[1], &weight.block);
    weight.parts[FW_QUANTIZED_CODES] =
        fw_reshape(l->graph, codes, FW_DIMS(fw_dims_product(l->algebra, shape)));
    weight.parts[FW_QUANTIZED_SCALES] =
        fw_reshape(l->graph, fw_cast(l->graph, scales, FW_F32), FW_DIMS(shape.at[0]));
    return weight;
}

static fw_value lower_product_with_bytes(fw_lowering *l) {
    fw_quantized weight = bytes_by_rows(l, fw_arg_tensor(l, 1), fw_arg_wide(l, 2));
    if (weight.block <= 0) {
        fw_decline(l, "its weight has a symbolic size");
    }
    return product(l, fw_arg_tensor(l, 0), &weight, 0);
}

// Only a GPU has this operator. torchao gives it eight inner tiles, and any other number fails to suit the
// format.
static fw_value lower_product_with_tiles(fw_lowering *l) {
    enum { CODES_AT = 1, GROUP_AT = 2, SCALES_AT = 3, TILE_ROWS = 8, TILE_COLUMNS = 128 };
    fw_dims tiles = fw_arg_meta(l, CODES_AT)->sizes;
    fw_quantized weight = {.count = FW_QUANTIZED_SCALES + 1,
                           .rows = fw_expr_scale(l->algebra, tiles.at[0], TILE_ROWS),
                           .columns = fw_expr_scale(l->algebra, tiles.at[1], TILE_COLUMNS),
                           .block = fw_arg_int(l, GROUP_AT),
                           .format = fw_format_flags(FW_FORMAT_tiles, FW_BF16)};
    weight.parts[FW_QUANTIZED_CODES] = flat_operand(l, CODES_AT, FW_I32, fw_dims_product(l->algebra, tiles));
    weight.parts[FW_QUANTIZED_SCALES] =
        flat_operand(l, SCALES_AT, FW_BF16, fw_dims_product(l->algebra, fw_arg_meta(l, SCALES_AT)->sizes));
    if (tiles.rank != 4 || !fw_suits_format(l->graph, &weight)) {
        fw_decline(l, "its weight is in a layout that Fatwood does not know");
    }
    return product(l, fw_arg_tensor(l, 0), &weight, 0);
}

// Through casts to floats, which round no more than the matmul's own type would.
static fw_value before_casts(const fw_lowering *l, fw_value x) {
    const fw_node *node = fw_node_of(l->graph, x);
    bool is_cast = (node->op == FW_OP_CAST || node->op == FW_OP_NARROW) && fw_is_float(node->dtype) &&
                   (node->dtype == l->out->dtype || !fw_is_half(node->dtype));
    return is_cast ? before_casts(l, node->operands[0]) : x;
}

// Whether a matrix is i8 values times a scale for each row.
static bool is_scaled_bytes(fw_lowering *l, fw_value matrix, fw_quantized *weight) {
    const fw_node *node = fw_node_of(l->graph, matrix);
    for (uint32_t side = 0; node->op == FW_OP_MUL && node->shape.rank == 2 && side < 2; side++) {
        fw_value codes = before_casts(l, node->operands[side]);
        const fw_node *scales = fw_node_of(l->graph, node->operands[1 - side]);
        if (dtype_of(l, codes) == FW_I8 && fw_is_plain_view(scales) &&
            !(fw_dims_variables(l->algebra, scales->map) & 2)) {
            *weight =
                bytes_by_rows(l, codes, fw_slice(l->graph, node->operands[1 - side], 1, FW_ZERO, FW_ONE));
            return weight->block > 0;
        }
    }
    return false;
}

// Whether the right operand of a matmul is one of bitsandbytes' weights, or bytes with a scale for each row.
static bool is_known_weight(fw_lowering *l, fw_value operand, fw_quantized *weight, uint32_t *flags) {
    fw_node view = *fw_node_of(l->graph, operand);
    if (!fw_is_plain_view(&view)) {
        return false;
    }
    fw_value matrix = before_casts(l, view.operands[0]);
    const fw_quantized *known = fw_find_quantized(l, matrix);
    if (known) {
        *weight = *known;
    } else if (!is_scaled_bytes(l, matrix, weight)) {
        return false;
    }
    fw_dims index = fw_dims_index(l->algebra, view.shape);
    for (int row = 2; row > 0; row--) {
        if (fw_dims_equal(view.map, FW_DIMS(index.at[row], index.at[3 - row])) &&
            view.shape.at[row] == weight->rows && view.shape.at[3 - row] == weight->columns) {
            *flags = row == 1 ? FW_QUANTIZED_UNTRANSPOSED : 0;
            return true;
        }
    }
    return false;
}

fw_value fw_product_with_quantized(fw_lowering *l, fw_value a, fw_value b) {
    fw_quantized weight = {0};
    uint32_t flags = 0;
    bool is_quantized =
        l->out->dtype != FW_F64 && shape_of(l, b).at[0] == FW_ONE &&
        (is_known_weight(l, b, &weight, &flags) || fw_recognize_weight(l, b, &weight, &flags));
    return is_quantized ? product(l, a, &weight, flags) : FW_NONE;
}

const fw_rule fw_quantized_rules[] = {
    {"bitsandbytes.gemm_4bit.default", lower_gemm, 0, NULL},
    {"bitsandbytes.gemv_4bit.default", lower_gemv, 0, NULL},
    {"bitsandbytes.dequantize_4bit.default", lower_dequantize, 0, NULL},
    {"bitsandbytes.dequantize_blockwise.default", lower_decode_blocks, 0, NULL},
    {"_weight_int8pack_mm.default", lower_product_with_bytes, 0, NULL},
    {"_weight_int4pack_mm.default", lower_product_with_tiles, 0, NULL},
    {0},
};

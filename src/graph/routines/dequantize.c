// x = dequantize(codes, scales, zeros) block SIZE format NAME {in_f16} {in_bf16} {copy N} : TYPE
//
// The matrix [rows, columns] that a weight in a format of graph/formats.h stands for. Each product and each
// sum on the way is rounded to the half type that the flags name, as in the library that made the weight.
//
// The operands are flat, and the codes may be of any type of integer, whose bytes count. A format whose
// blocks hold no scales may have `scales`, one for each SIZE elements of a row, and then `zeros` too. Those
// are i8 for signed codes, and else i32 [rows * bits / 32, columns / SIZE] that pack codes of the format down
// the rows.
#include "graph/routines/dequantize.h"

#include "graph/bits.h"
#include "graph/routine.h"

enum { COPIES = 255 };

// A weight at the element [row, column], which is `place` in the block that starts at byte `start`.
typedef struct {
    fw_graph *graph;
    fw_algebra *algebra;
    const fw_quantized *weight;
    const fw_block_format *format;
    fw_dims shape;
    fw_expr row, column, start, place;
} decoder;

static fw_expr over(const decoder *d, fw_expr expr, int64_t divisor) {
    return fw_expr_div(d->algebra, expr, fw_expr_int(d->algebra, divisor));
}

static fw_expr within(const decoder *d, fw_expr expr, int64_t divisor) {
    return fw_expr_mod(d->algebra, expr, fw_expr_int(d->algebra, divisor));
}

// `major * size + minor`
static fw_expr joined(const decoder *d, fw_expr major, int64_t size, fw_expr minor) {
    return fw_expr_add(d->algebra, fw_expr_scale(d->algebra, major, size), minor);
}

static fw_value element(const decoder *d, uint32_t part, fw_expr position) {
    return fw_widen(d->graph, fw_view(d->graph, d->weight->parts[part], d->shape, FW_DIMS(position)));
}

static fw_value bits_of(const decoder *d, fw_value word, fw_expr shift, int count) {
    fw_graph *graph = d->graph;
    fw_value amount =
        fw_cast(graph, fw_iota(graph, fw_node_of(graph, word)->device, d->shape, shift), FW_I32);
    return fw_with_integer(graph, FW_OP_AND, fw_binary(graph, FW_OP_SHR, word, amount), (1 << count) - 1);
}

static fw_value bits_at(const decoder *d, fw_expr byte, fw_expr shift, int count) {
    int size = fw_dtype_bytes(fw_dtype_of(d->graph, d->weight->parts[FW_QUANTIZED_CODES]));
    fw_value word = element(d, FW_QUANTIZED_CODES, over(d, byte, size));
    return bits_of(d, word, joined(d, within(d, byte, size), 8, shift), count);
}

static fw_value field_at(const decoder *d, fw_bit_field field, fw_expr n) {
    int layers = 8 / field.bits;
    fw_expr byte = joined(d, over(d, n, field.width * layers), field.width, within(d, n, field.width));
    fw_expr shift = fw_expr_scale(d->algebra, within(d, over(d, n, field.width), layers), field.bits);
    return bits_at(d, fw_expr_add(d->algebra, d->start, fw_expr_offset(d->algebra, byte, field.offset)),
                   shift, field.bits);
}

static fw_value stacked(const decoder *d, fw_value low, int bits, fw_value high) {
    return fw_binary(d->graph, FW_OP_OR, low, fw_with_integer(d->graph, FW_OP_SHL, high, bits));
}

static fw_value unbiased(const decoder *d, const fw_packed_integers *integers, fw_value bits) {
    return fw_with_integer(d->graph, FW_OP_SUB, fw_with_integer(d->graph, FW_OP_XOR, bits, integers->flip),
                           integers->bias);
}

static fw_value integer_at(const decoder *d, const fw_packed_integers *integers, fw_expr n) {
    fw_value bits = field_at(d, integers->low, n);
    if (integers->high.bits) {
        bits = stacked(d, bits, integers->low.bits, field_at(d, integers->high, n));
    }
    return unbiased(d, integers, bits);
}

static fw_value six_bits_at(const decoder *d, fw_expr group, int is_minimum) {
    fw_algebra *algebra = d->algebra;
    fw_expr first = fw_expr_add(algebra, d->start, within(d, group, 4));
    fw_expr own = fw_expr_offset(algebra, first, d->format->multipliers.low.offset + 4 * is_minimum);
    fw_expr shared = fw_expr_offset(algebra, first, d->format->multipliers.low.offset + 8);
    fw_value early = bits_at(d, own, FW_ZERO, 6);
    fw_value low = bits_at(d, shared, fw_expr_int(algebra, 4 * is_minimum), 4);
    fw_value late = stacked(d, low, 4, bits_at(d, own, fw_expr_int(algebra, 6), 2));
    fw_value number = fw_iota(d->graph, fw_node_of(d->graph, early)->device, d->shape, group);
    return fw_select(d->graph, fw_with_integer(d->graph, FW_OP_LT, number, 4), early, late);
}

static fw_value rounded(const decoder *d, fw_value x, fw_dtype dtype) {
    return fw_widen(d->graph, fw_cast(d->graph, x, dtype));
}

static fw_value apply(const decoder *d, fw_op op, fw_value x, fw_value y) {
    x = fw_cast(d->graph, x, FW_F32);
    y = fw_cast(d->graph, y, FW_F32);
    return rounded(d, fw_binary(d->graph, op, x, y), fw_arithmetic_in(d->weight->format));
}

// The scale or the minimum of an element, in a format whose blocks hold them.
static fw_value factor_of(const decoder *d, int is_minimum) {
    const fw_block_format *format = d->format;
    fw_expr byte = fw_expr_offset(d->algebra, d->start, is_minimum ? format->minimum_at : format->scale_at);
    fw_value low = bits_at(d, byte, FW_ZERO, 8);
    fw_value bits = stacked(d, low, 8, bits_at(d, fw_expr_offset(d->algebra, byte, 1), FW_ZERO, 8));
    fw_value factor = rounded(d, fw_from_f16_bits(d->graph, bits), FW_F16);
    if (format->kind == FW_SCALED_BLOCKS) {
        return factor;
    }
    fw_expr group = over(d, d->place, format->group);
    fw_expr number = fw_expr_offset(d->algebra, group, is_minimum * format->elements / format->group);
    return apply(d, FW_OP_MUL, factor,
                 format->kind == FW_SIX_BIT_GROUPS ? six_bits_at(d, group, is_minimum)
                                                   : integer_at(d, &format->multipliers, number));
}

static fw_value decode_block(const decoder *d) {
    fw_value code = integer_at(d, &d->format->codes, d->place);
    fw_value product = apply(d, FW_OP_MUL, factor_of(d, false), code);
    return d->format->minimum_at == FW_NOWHERE
               ? product
               : apply(d, d->format->kind == FW_SCALED_BLOCKS ? FW_OP_ADD : FW_OP_SUB, product,
                       factor_of(d, true));
}

static fw_expr group_in_row(const decoder *d, fw_expr row) {
    fw_expr first = fw_expr_mul(d->algebra, row, over(d, d->weight->columns, d->weight->block));
    return fw_expr_add(d->algebra, first, over(d, d->column, d->weight->block));
}

static fw_value zero_of(const decoder *d) {
    if (fw_dtype_of(d->graph, d->weight->parts[FW_QUANTIZED_ZEROS]) == FW_I8) {
        return element(d, FW_QUANTIZED_ZEROS, group_in_row(d, d->row));
    }
    int bits = d->format->codes.low.bits;
    fw_value word = element(d, FW_QUANTIZED_ZEROS, group_in_row(d, over(d, d->row, 32 / bits)));
    fw_expr shift = fw_expr_scale(d->algebra, within(d, d->row, 32 / bits), bits);
    return unbiased(d, &d->format->codes, bits_of(d, word, shift, bits));
}

static fw_value decode_plain(const decoder *d) {
    fw_value code = integer_at(d, &d->format->codes, d->place);
    if (d->format->kind == FW_PLAIN_E4M3) {
        code = rounded(d, fw_from_e4m3_bits(d->graph, code), fw_arithmetic_in(d->weight->format));
    } else if (d->weight->count > FW_QUANTIZED_ZEROS) {
        code = fw_binary(d->graph, FW_OP_SUB, code, zero_of(d));
    }
    return d->weight->count > FW_QUANTIZED_SCALES
               ? apply(d, FW_OP_MUL, code, element(d, FW_QUANTIZED_SCALES, group_in_row(d, d->row)))
               : fw_cast(d->graph, code, FW_F32);
}

// The words lie as [rows / 8, columns / 128, 8 rows, 4 pairs of columns, 4 runs of 32 columns]. A word has
// that pair from each 8 columns of its run, with the even columns in its low half.
static fw_value decode_tile(const decoder *d) {
    fw_algebra *algebra = d->algebra;
    fw_expr tile = fw_expr_mul(algebra, over(d, d->row, 8), over(d, d->weight->columns, 128));
    fw_expr word = joined(d, fw_expr_add(algebra, tile, over(d, d->column, 128)), 8, within(d, d->row, 8));
    word = joined(d, joined(d, word, 4, within(d, over(d, d->place, 2), 4)), 4, over(d, d->place, 32));
    fw_expr digit = joined(d, within(d, d->place, 2), 4, within(d, over(d, d->place, 8), 4));
    fw_value bits = bits_of(d, element(d, FW_QUANTIZED_CODES, word), fw_expr_scale(algebra, digit, 4), 4);
    fw_value code = fw_cast(d->graph, unbiased(d, &d->format->codes, bits), FW_F32);
    fw_expr pair = fw_expr_add(
        algebra, fw_expr_mul(algebra, over(d, d->column, d->weight->block), d->weight->rows), d->row);
    fw_value scale = element(d, FW_QUANTIZED_SCALES, joined(d, pair, 2, FW_ZERO));
    fw_value offset = element(d, FW_QUANTIZED_SCALES, joined(d, pair, 2, FW_ONE));
    return apply(d, FW_OP_ADD, fw_binary(d->graph, FW_OP_MUL, code, scale), offset);
}

fw_value fw_decode_format(fw_graph *graph, const fw_quantized *weight) {
    const fw_block_format *format = &fw_block_formats[fw_format_in(weight->format)];
    fw_algebra *algebra = graph->algebra;
    decoder d = {.graph = graph, .algebra = algebra, .weight = weight, .format = format};
    d.shape = FW_DIMS(weight->rows, weight->columns);
    fw_dims index = fw_dims_index(algebra, d.shape);
    d.row = index.at[0];
    d.column = index.at[1];
    d.place = within(&d, d.column, format->elements);
    fw_expr first = fw_expr_mul(algebra, d.row, over(&d, weight->columns, format->elements));
    d.start = fw_expr_scale(algebra, fw_expr_add(algebra, first, over(&d, d.column, format->elements)),
                            format->bytes);
    return format->kind == FW_TILED_INTEGERS ? decode_tile(&d)
           : format->scale_at == FW_NOWHERE  ? decode_plain(&d)
                                             : decode_block(&d);
}

static bool has_part(const fw_graph *graph, const fw_quantized *weight, uint32_t part, int64_t length) {
    return fw_dims_equal(fw_shape_of(graph, weight->parts[part]),
                         FW_DIMS(fw_expr_int(graph->algebra, length)));
}

static bool has_scales(const fw_graph *graph, const fw_quantized *weight, const fw_block_format *format,
                       int64_t rows, int64_t groups) {
    fw_dtype dtype = fw_dtype_of(graph, weight->parts[FW_QUANTIZED_SCALES]);
    bool is_tiled = format->kind == FW_TILED_INTEGERS;
    if (!fw_is_float(dtype) || dtype == FW_F64 ||
        !has_part(graph, weight, FW_QUANTIZED_SCALES, (1 + is_tiled) * rows * groups)) {
        return false;
    }
    if (weight->count <= FW_QUANTIZED_ZEROS) {
        return true;
    }
    dtype = fw_dtype_of(graph, weight->parts[FW_QUANTIZED_ZEROS]);
    int64_t stacked_rows = dtype == FW_I32 ? 32 / format->codes.low.bits : 1;
    return format->kind == FW_PLAIN_INTEGERS && dtype == (format->codes.flip ? FW_I8 : FW_I32) &&
           rows % stacked_rows == 0 &&
           has_part(graph, weight, FW_QUANTIZED_ZEROS, rows / stacked_rows * groups);
}

bool fw_suits_format(const fw_graph *graph, const fw_quantized *weight) {
    int64_t rows = 0;
    int64_t columns = 0;
    fw_format_number number = fw_format_in(weight->format);
    if (!number || number >= FW_FORMAT_COUNT || weight->count > FW_QUANTIZED_ZEROS + 1 ||
        weight->is_interleaved || !fw_expr_is_int(graph->algebra, weight->rows, &rows) || rows <= 0 ||
        !fw_expr_is_int(graph->algebra, weight->columns, &columns) || columns <= 0 ||
        columns > FW_LONGEST_CODE_ROW || rows > UINT32_MAX / columns) {
        return false;
    }
    const fw_block_format *format = &fw_block_formats[number];
    fw_dtype codes = fw_dtype_of(graph, weight->parts[FW_QUANTIZED_CODES]);
    int64_t bytes = rows * (columns / format->elements) * format->bytes;
    if ((codes != FW_U8 && codes != FW_I8 && codes != FW_I32) || columns % format->elements ||
        bytes % fw_dtype_bytes(codes) ||
        !has_part(graph, weight, FW_QUANTIZED_CODES, bytes / fw_dtype_bytes(codes)) || weight->block <= 0 ||
        weight->block % FW_SMALLEST_GROUP || columns % weight->block) {
        return false;
    }
    bool is_alone = weight->count <= FW_QUANTIZED_SCALES;
    if (format->kind == FW_TILED_INTEGERS && (is_alone || codes != FW_I32 || rows % 8)) {
        return false;
    }
    return format->scale_at != FW_NOWHERE
               ? is_alone && weight->block == format->group && !(weight->format & FW_DECODES_IN_BF16)
               : is_alone || has_scales(graph, weight, format, rows, columns / weight->block);
}

static fw_quantized weight_of(const fw_node *node) {
    fw_quantized weight = {.count = node->operand_count + 1,
                           .rows = node->shape.at[0],
                           .columns = node->shape.at[1],
                           .block = (int64_t)node->block_size,
                           .format = node->flags & FW_FORMAT_FLAGS};
    for (uint32_t n = 0; n < node->operand_count; n++) {
        weight.parts[1 + n] = node->operands[n];
    }
    return weight;
}

static void verify(const fw_verifier *check) {
    const fw_node *node = check->node;
    fw_require_operands(check, 1, FW_QUANTIZED_ZEROS);
    fw_require(check, fw_is_float(node->dtype) && node->shape.rank == 2, "it must be a matrix of floats");
    fw_require(check, node->block_size >= 1 && node->block_size <= INT32_MAX,
               "its size of block is out of range");
    fw_quantized weight = weight_of(node);
    fw_require(check, fw_suits_format(check->graph, &weight), "its parts do not suit its format");
}

static fw_value decompose(fw_graph *graph, const fw_node *node, const fw_traits *traits) {
    (void)traits;
    fw_quantized weight = weight_of(node);
    return fw_cast(graph, fw_decode_format(graph, &weight), node->dtype);
}

// The builder merges equal nodes, so the low bits of the flags count the earlier copies.
fw_value fw_expand_format(fw_graph *graph, const fw_quantized *weight, fw_dtype dtype) {
    fw_node node = {.op = FW_OP_DEQUANTIZE,
                    .dtype = dtype,
                    .device = fw_node_of(graph, weight->parts[FW_QUANTIZED_CODES])->device,
                    .shape = FW_DIMS(weight->rows, weight->columns),
                    .flags = weight->format,
                    .block_size = (double)weight->block,
                    .operand_count = weight->count - 1,
                    .operands = weight->parts + 1};
    for (;; node.flags++) {
        fw_value first_new = graph->nodes.count;
        fw_value matrix = fw_build(graph, node);
        if (matrix >= first_new || (node.flags & COPIES) == COPIES) {
            return matrix;
        }
    }
}

const fw_definition fw_dequantize_definition = {
    .attributes = {{"block", FW_TEXT_WHOLE, 0}, FW_FORMAT_ATTRIBUTES, {"copy", FW_TEXT_COUNT, COPIES}},
    .verify = verify,
    .decompose = decompose,
};

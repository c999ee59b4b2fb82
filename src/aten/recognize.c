// Finds out whether the right operand of a matmul is a quantized weight that the program has just decoded, as
// diffusers, torchao and compressed-tensors do with ordinary operators.
//
// No name counts. The tensors that the operand is computed from suggest a few formats, and one is taken only
// if graph/equivalence.c proves that it gives the same matrix. The computation is first copied to a graph of
// patterns, where equal ones become one node, so a model needs a proof only for each shape of weight.
#include "aten/storage.h"
#include "graph/equivalence.h"
#include "graph/routines/dequantize.h"

enum { MOST_SOURCES = 3, MOST_NODES = 512 };

// What is known of a pattern: the flags of a format, with FW_QUANTIZED_UNTRANSPOSED if so, or this.
enum { UNRECOGNIZED = 0 };

typedef struct {
    const fw_graph *graph;
    fw_graph *patterns;
    fw_value values[MOST_NODES], copies[MOST_NODES];
    fw_value sources[2][MOST_SOURCES]; // In the graph, and in the patterns.
    uint32_t visits, count, source_count;
} copier;

// FW_NONE if the computation is too large to be a weight's.
static fw_value copy(copier *c, fw_value value) {
    for (uint32_t n = c->count; n-- > 0;) {
        if (c->values[n] == value) {
            return c->copies[n];
        }
    }
    fw_node node = *fw_node_of(c->graph, value);
    bool is_source = !fw_is_transparent(c->graph, &node);
    if (c->visits++ >= MOST_NODES || (is_source && c->source_count == MOST_SOURCES)) {
        return FW_NONE;
    }
    fw_value operands[3];
    for (uint32_t n = 0; !is_source && n < node.operand_count; n++) {
        operands[n] = copy(c, node.operands[n]);
        if (operands[n] == FW_NONE) {
            return FW_NONE;
        }
    }
    node.operands = operands;
    if (is_source) {
        node = (fw_node){.op = FW_OP_INPUT,
                         .dtype = node.dtype,
                         .device = node.device,
                         .shape = node.shape,
                         .input = c->source_count};
    }
    fw_value made = fw_graph_add(c->patterns, node);
    if (is_source) {
        c->sources[0][c->source_count] = value;
        c->sources[1][c->source_count++] = made;
    }
    c->values[c->count] = value;
    return c->copies[c->count++] = made;
}

static fw_value flat(fw_graph *graph, fw_value x) {
    return fw_reshape(graph, x, FW_DIMS(fw_dims_product(graph->algebra, fw_shape_of(graph, x))));
}

// Scales or zeros, with a line for each row of the weight, although several rows may have shared one.
static fw_value for_each_row(fw_graph *graph, fw_value x, fw_expr rows) {
    fw_algebra *algebra = graph->algebra;
    fw_dims shape = fw_shape_of(graph, x);
    fw_expr lines = shape.rank ? shape.at[0] : FW_ONE;
    fw_expr repeats = fw_expr_exact_div(algebra, rows, lines);
    if (repeats == FW_NONE || repeats == FW_ONE) {
        return flat(graph, x);
    }
    fw_expr width = fw_expr_div(algebra, fw_dims_product(algebra, shape), lines);
    x = fw_reshape(graph, x, FW_DIMS(lines, FW_ONE, width));
    return flat(graph, fw_broadcast(graph, x, FW_DIMS(lines, repeats, width)));
}

// The largest tensor of integers is the codes, one of floats the scales, and another the zeros.
static bool arrange(fw_graph *graph, const fw_value *sources, uint32_t count, fw_dims operand, uint32_t flags,
                    fw_quantized *weight) {
    bool is_untransposed = flags & FW_QUANTIZED_UNTRANSPOSED;
    *weight = (fw_quantized){.parts = {FW_NONE, FW_NONE, FW_NONE, FW_NONE},
                             .count = 1 + count,
                             .rows = operand.at[is_untransposed ? 1 : 2],
                             .columns = operand.at[is_untransposed ? 2 : 1],
                             .format = flags & FW_FORMAT_FLAGS};
    fw_value *parts = weight->parts;
    for (const fw_value *x = sources; x < sources + count; x++) {
        if (fw_is_float(fw_dtype_of(graph, *x))) {
            parts[FW_QUANTIZED_SCALES] = *x;
        } else if (parts[FW_QUANTIZED_CODES] != FW_NONE &&
                   fw_count_of(graph, parts[FW_QUANTIZED_CODES]) > fw_count_of(graph, *x)) {
            parts[FW_QUANTIZED_ZEROS] = *x;
        } else {
            parts[FW_QUANTIZED_ZEROS] = parts[FW_QUANTIZED_CODES];
            parts[FW_QUANTIZED_CODES] = *x;
        }
    }
    for (uint32_t n = 1; n <= count; n++) {
        if (parts[n] == FW_NONE || !fw_count_of(graph, parts[n])) {
            return false;
        }
        bool is_packed = n == FW_QUANTIZED_CODES || fw_dtype_of(graph, parts[n]) == FW_I32;
        parts[n] = is_packed ? flat(graph, parts[n]) : for_each_row(graph, parts[n], weight->rows);
    }
    int64_t elements = fw_dims_hint(graph->algebra, operand);
    int group = fw_block_formats[fw_format_in(flags)].group;
    weight->block = group       ? group
                    : count > 1 ? elements / fw_count_of(graph, parts[FW_QUANTIZED_SCALES])
                                : fw_expr_hint(graph->algebra, weight->columns);
    return fw_suits_format(graph, weight);
}

static bool is_format(const copier *c, fw_value pattern, uint32_t flags) {
    fw_graph *patterns = c->patterns;
    fw_node operand = *fw_node_of(patterns, pattern);
    fw_quantized weight;
    if (!arrange(patterns, c->sources[1], c->source_count, operand.shape, flags, &weight)) {
        return false;
    }
    fw_value matrix = flags & FW_QUANTIZED_UNTRANSPOSED ? pattern : fw_transpose(patterns, pattern, 1, 2);
    matrix = fw_reshape(patterns, matrix, FW_DIMS(weight.rows, weight.columns));
    fw_value decoded = fw_cast(patterns, fw_decode_format(patterns, &weight), operand.dtype);
    const fw_block_format *format = &fw_block_formats[fw_format_in(flags)];
    bool has_packed_zeros = weight.count > FW_QUANTIZED_ZEROS &&
                            fw_dtype_of(patterns, weight.parts[FW_QUANTIZED_ZEROS]) == FW_I32;
    return fw_proves_equal(patterns, matrix, decoded, has_packed_zeros ? 32 / format->codes.low.bits : 1,
                           format->group ? format->elements : FW_SMALLEST_GROUP);
}

// Where several types of arithmetic give the same values, kernels are quickest with the operand's own.
static uint32_t find_format(const copier *c, fw_value pattern) {
    fw_dtype own = fw_dtype_of(c->patterns, pattern);
    const fw_dtype arithmetic[] = {own, own == FW_F32 ? FW_F16 : FW_F32, own == FW_BF16 ? FW_F16 : FW_BF16};
    for (fw_format_number format = 1; format < FW_FORMAT_COUNT; format++) {
        for (uint32_t n = 0; n < 2 * FW_COUNT(arithmetic); n++) {
            uint32_t flags =
                fw_format_flags(format, arithmetic[n / 2]) | (n % 2 ? FW_QUANTIZED_UNTRANSPOSED : 0);
            if (is_format(c, pattern, flags)) {
                return flags;
            }
        }
    }
    return UNRECOGNIZED;
}

bool fw_recognize_weight(fw_lowering *l, fw_value operand, fw_quantized *weight, uint32_t *flags) {
    fw_trace *trace = l->trace;
    fw_dims shape = fw_shape_of(l->graph, operand);
    if (!fw_expr_is_int(l->algebra, fw_dims_product(l->algebra, shape), NULL)) {
        return false;
    }
    trace->patterns = trace->patterns ? trace->patterns : fw_graph_new(trace->context, l->algebra);
    copier c = {.graph = l->graph, .patterns = trace->patterns};
    fw_value pattern = copy(&c, operand);
    if (pattern == FW_NONE || !c.source_count) {
        return false;
    }
    uint32_t *known = fw_map_slot(trace->context, &trace->formats, &pattern, sizeof pattern);
    *known = *known == FW_NONE ? find_format(&c, pattern) : *known;
    *flags = *known & FW_QUANTIZED_UNTRANSPOSED;
    return *known != UNRECOGNIZED && arrange(l->graph, c.sources[0], c.source_count, shape, *known, weight);
}

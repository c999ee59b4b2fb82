// Gives each convolution that may be rounded to a half type the form that tensor cores take: operands of that
// type, with channels in whole chunks of 16 bytes.
#include "graph/routines/convolve.h"
#include "passes/rewrite.h"

// Tensor cores take 64 channels of a tap at a time, and would mostly multiply zeros with so few.
enum { FEW_CHANNELS = 8 };

enum { IMAGE, WEIGHTS, BIAS };

// A convolution on its way to the new form.
typedef struct {
    fw_graph *graph;
    fw_algebra *algebra;
    fw_node node;
    fw_value operands[3];
} draft;

static fw_dims shape_of(const draft *d, int operand) {
    return fw_shape_of(d->graph, d->operands[operand]);
}

static fw_value build(draft *d) {
    d->node.operands = d->operands;
    return fw_build(d->graph, d->node);
}

// A value that was widened from a type, as it was before.
static fw_value unwidened(fw_graph *graph, fw_value value, fw_dtype dtype) {
    fw_node node = *fw_node_of(graph, value);
    return fw_is_plain_view(&node)
               ? fw_view(graph, unwidened(graph, node.operands[0], dtype), node.shape, node.map)
               : fw_narrow(graph, value, dtype);
}

// A view whose map may leave the value, which is zero there.
static fw_value view_or_zero(fw_graph *graph, fw_value x, fw_dims shape, fw_dims map) {
    fw_algebra *algebra = graph->algebra;
    fw_device device = fw_node_of(graph, x)->device;
    fw_value is_inside = fw_constant(graph, FW_BOOL, device, shape, (fw_scalar){.integer = 1});
    for (int dim = 0; dim < map.rank; dim++) {
        fw_expr place = map.at[dim];
        map.at[dim] = fw_expr_min(algebra, fw_expr_max(algebra, place, FW_ZERO),
                                  fw_expr_offset(algebra, fw_shape_of(graph, x).at[dim], -1));
        if (place != map.at[dim]) {
            is_inside = fw_binary(graph, FW_OP_AND, is_inside,
                                  fw_binary(graph, FW_OP_EQ, fw_iota(graph, device, shape, place),
                                            fw_iota(graph, device, shape, map.at[dim])));
        }
    }
    fw_value wide = fw_widen(graph, fw_view(graph, x, shape, map));
    return fw_narrow(graph, fw_select(graph, is_inside, wide, fw_real(graph, wide, 0)),
                     fw_dtype_of(graph, x));
}

static fw_expr whole_chunks(fw_algebra *algebra, fw_expr channels) {
    return fw_expr_scale(algebra, fw_expr_ceil_div(algebra, channels, fw_expr_int(algebra, FW_CHANNEL_CHUNK)),
                         FW_CHANNEL_CHUNK);
}

static fw_value with_whole_chunks(fw_graph *graph, fw_value x, int dim) {
    fw_dims shape = fw_shape_of(graph, x);
    fw_dims padded = fw_dims_with(shape, dim, whole_chunks(graph->algebra, shape.at[dim]));
    return fw_dims_equal(shape, padded)
               ? x
               : view_or_zero(graph, x, padded, fw_dims_index(graph->algebra, padded));
}

// Makes each window one run of memory, and so a single tap with many channels. For each row of the result,
// the image is copied with the pixels of a window's column side by side. Neighbouring windows then overlap.
static void join_taps(draft *d) {
    fw_algebra *algebra = d->algebra;
    fw_dims taps = shape_of(d, WEIGHTS);
    const fw_expr *down = d->node.window.at;
    const fw_expr *across = down + 1;
    const fw_expr *out = d->node.shape.at;
    fw_expr width = fw_expr_mul(algebra, fw_expr_offset(algebra, out[2], -1), across[FW_WINDOW_STRIDE]);
    fw_dims shape = FW_DIMS(out[0], out[1], fw_expr_add(algebra, width, taps.at[1]),
                            fw_expr_mul(algebra, taps.at[0], taps.at[2]));
    fw_dims index = fw_dims_index(algebra, shape);
    fw_expr tap = fw_expr_div(algebra, index.at[3], taps.at[2]);
    fw_expr y = fw_expr_add(algebra, fw_expr_mul(algebra, index.at[1], down[FW_WINDOW_STRIDE]),
                            fw_expr_mul(algebra, tap, down[FW_WINDOW_DILATION]));
    fw_dims map = FW_DIMS(index.at[0], fw_expr_sub(algebra, y, down[FW_WINDOW_PADDING]),
                          fw_expr_sub(algebra, index.at[2], across[FW_WINDOW_PADDING]),
                          fw_expr_mod(algebra, index.at[3], taps.at[2]));
    fw_value columns = with_whole_chunks(d->graph, view_or_zero(d->graph, d->operands[IMAGE], shape, map), 3);

    fw_expr column = fw_shape_of(d->graph, columns).at[3];
    fw_expr run = fw_expr_mul(algebra, taps.at[1], column);
    shape = FW_DIMS(out[0], out[1], out[2], run);
    index = fw_dims_index(algebra, shape);
    fw_expr x = fw_expr_add(algebra, fw_expr_mul(algebra, index.at[2], across[FW_WINDOW_STRIDE]),
                            fw_expr_div(algebra, index.at[3], column));
    d->operands[IMAGE] =
        fw_view(d->graph, columns, shape,
                FW_DIMS(index.at[0], index.at[1], x, fw_expr_mod(algebra, index.at[3], column)));

    fw_value weights =
        fw_reshape(d->graph, fw_transpose(d->graph, d->operands[WEIGHTS], 0, 1),
                   FW_DIMS(taps.at[1], fw_expr_mul(algebra, taps.at[0], taps.at[2]), taps.at[3]));
    d->operands[WEIGHTS] = fw_reshape(d->graph, with_whole_chunks(d->graph, weights, 1),
                                      FW_DIMS(FW_ONE, FW_ONE, run, taps.at[3]));
    d->node.window = FW_DIMS(FW_ONE, FW_ONE, FW_ZERO, FW_ZERO, FW_ONE, FW_ONE);
}

static const fw_node *before_views(const fw_graph *graph, fw_value value) {
    const fw_node *node = fw_node_of(graph, value);
    return fw_is_plain_view(node) ? before_views(graph, node->operands[0]) : node;
}

static bool is_widened_result(const fw_graph *graph, fw_value value, fw_dtype dtype) {
    const fw_node *node = before_views(graph, value);
    return node->op == FW_OP_CAST && fw_dtype_of(graph, node->operands[0]) == dtype &&
           before_views(graph, node->operands[0])->op == FW_OP_CONVOLVE;
}

fw_value fw_tile_convolution(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    if (node->op == FW_OP_NARROW && is_widened_result(graph, node->operands[0], node->dtype)) {
        return unwidened(graph, node->operands[0], node->dtype);
    }
    if (node->op != FW_OP_CONVOLVE || !(node->flags & (FW_CONVOLVE_BF16 | FW_CONVOLVE_F16)) ||
        node->flags & FW_PACKED_WEIGHTS || !at->traits->tensor_cores ||
        fw_shape_of(graph, node->operands[IMAGE]).at[3] !=
            fw_shape_of(graph, node->operands[WEIGHTS]).at[2]) {
        return FW_NONE;
    }
    draft d = {.graph = graph, .algebra = graph->algebra, .node = *node};
    d.node.dtype = node->flags & FW_CONVOLVE_BF16 ? FW_BF16 : FW_F16;
    d.node.flags = 0;
    for (uint32_t n = 0; n < node->operand_count; n++) {
        d.operands[n] = unwidened(graph, node->operands[n], d.node.dtype);
    }
    if (fw_expr_hint(d.algebra, shape_of(&d, IMAGE).at[3]) <= FEW_CHANNELS &&
        node->window.at[FW_WINDOW_DILATION + 1] == FW_ONE) {
        join_taps(&d);
    }
    d.operands[IMAGE] = with_whole_chunks(graph, d.operands[IMAGE], 3);
    d.operands[WEIGHTS] = with_whole_chunks(graph, d.operands[WEIGHTS], 2);
    return fw_widen(graph, build(&d));
}

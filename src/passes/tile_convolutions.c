// Gives each convolution that may be rounded to a half type the form that tensor cores take: operands of that
// type, with channels in whole chunks of 16 bytes.
#include "graph/routines/convolve.h"
#include "passes/rewrite.h"

// Tensor cores take 64 channels of a tap at a time, and would mostly multiply zeros with so few.
enum { FEW_CHANNELS = 8 };

// With fewer pixels, a quarter of the result would not fill the device.
enum { MANY_PIXELS = 1 << 15 };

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

// x where a <= b, for two expressions of its index, and otherwise zero.
static fw_value zero_unless(const draft *d, fw_value x, fw_expr a, fw_expr b) {
    fw_dims shape = fw_shape_of(d->graph, x);
    fw_value holds = fw_binary(d->graph, FW_OP_LE, fw_iota(d->graph, d->node.device, shape, a),
                               fw_iota(d->graph, d->node.device, shape, b));
    return fw_select(d->graph, holds, x, fw_real(d->graph, x, 0));
}

// A view whose map may leave the value, which is zero there. Each bound has a `select` of its own, since
// their conjunction would be costly enough to be stored.
static fw_value view_or_zero(const draft *d, fw_value x, fw_dims shape, fw_dims map) {
    fw_dims lasts = fw_shape_of(d->graph, x);
    fw_dims clamped = map;
    for (int dim = 0; dim < map.rank; dim++) {
        lasts.at[dim] = fw_expr_offset(d->algebra, lasts.at[dim], -1);
        clamped.at[dim] =
            fw_expr_min(d->algebra, fw_expr_max(d->algebra, map.at[dim], FW_ZERO), lasts.at[dim]);
    }
    x = fw_widen(d->graph, fw_view(d->graph, x, shape, clamped));
    for (int dim = 0; dim < map.rank; dim++) {
        x = zero_unless(d, zero_unless(d, x, FW_ZERO, map.at[dim]), map.at[dim], lasts.at[dim]);
    }
    return fw_narrow(d->graph, x, d->node.dtype);
}

// With zeros after it, along a dimension of constant size.
static fw_value padded_to_multiple(const draft *d, fw_value x, int dim, int64_t multiple) {
    fw_dims shape = fw_shape_of(d->graph, x);
    int64_t size = fw_expr_hint(d->algebra, shape.at[dim]);
    shape.at[dim] = fw_expr_int(d->algebra, (size + multiple - 1) / multiple * multiple);
    return size % multiple ? view_or_zero(d, x, shape, fw_dims_index(d->algebra, shape)) : x;
}

// Pads the last two dimensions, channels and taps, and joins them. No chunk then starts in the middle of a
// few taps, so each lane of the kernel that copies one knows its tap without a division.
static fw_value as_columns(const draft *d, fw_value x) {
    int last = fw_shape_of(d->graph, x).rank - 1;
    int64_t taps = 1;
    while (taps < FW_MIN(fw_expr_hint(d->algebra, fw_shape_of(d->graph, x).at[last]), FW_CHANNEL_CHUNK)) {
        taps *= 2;
    }
    x = padded_to_multiple(d, padded_to_multiple(d, x, last, taps), last - 1, FW_CHANNEL_CHUNK / taps);
    fw_dims shape = fw_shape_of(d->graph, x);
    shape.at[last - 1] = fw_expr_mul(d->algebra, shape.at[last - 1], shape.at[last]);
    return fw_reshape(d->graph, x, fw_dims_remove(shape, last));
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
    fw_dims shape = FW_DIMS(out[0], out[1], fw_expr_add(algebra, width, taps.at[1]), taps.at[2], taps.at[0]);
    fw_dims index = fw_dims_index(algebra, shape);
    fw_expr y = fw_expr_add(algebra, fw_expr_mul(algebra, index.at[1], down[FW_WINDOW_STRIDE]),
                            fw_expr_mul(algebra, index.at[4], down[FW_WINDOW_DILATION]));
    fw_dims map = FW_DIMS(index.at[0], fw_expr_sub(algebra, y, down[FW_WINDOW_PADDING]),
                          fw_expr_sub(algebra, index.at[2], across[FW_WINDOW_PADDING]), index.at[3]);
    fw_value columns = as_columns(d, view_or_zero(d, d->operands[IMAGE], shape, map));

    fw_expr column = fw_shape_of(d->graph, columns).at[3];
    fw_expr run = fw_expr_mul(algebra, taps.at[1], column);
    shape = FW_DIMS(out[0], out[1], out[2], run);
    index = fw_dims_index(algebra, shape);
    fw_expr x = fw_expr_add(algebra, fw_expr_mul(algebra, index.at[2], across[FW_WINDOW_STRIDE]),
                            fw_expr_div(algebra, index.at[3], column));
    d->operands[IMAGE] =
        fw_view(d->graph, columns, shape,
                FW_DIMS(index.at[0], index.at[1], x, fw_expr_mod(algebra, index.at[3], column)));

    fw_value weights = as_columns(d, fw_permute(d->graph, d->operands[WEIGHTS], (fw_order){{3, 1, 2, 0}}));
    weights = fw_reshape(d->graph, weights, FW_DIMS(FW_ONE, FW_ONE, taps.at[3], run));
    d->operands[WEIGHTS] = fw_transpose(d->graph, weights, 2, 3);
    d->node.window = FW_DIMS(FW_ONE, FW_ONE, FW_ZERO, FW_ZERO, FW_ONE, FW_ONE);
}

// An index into every second row and column of an image. The bits of `phase` say which.
static fw_dims in_phase(fw_algebra *algebra, fw_dims shape, int phase) {
    fw_dims index = fw_dims_index(algebra, shape);
    for (int dim = 0; dim < 2; dim++) {
        index.at[1 + dim] =
            fw_expr_offset(algebra, fw_expr_scale(algebra, index.at[1 + dim], 2), phase >> dim & 1);
    }
    return index;
}

// The image before each of its pixels was repeated in both directions, or FW_NONE.
static fw_value before_doubling(const draft *d) {
    fw_algebra *algebra = d->algebra;
    fw_node view = *fw_node_of(d->graph, d->operands[IMAGE]);
    for (int dim = 1; dim <= 2; dim++) {
        view.shape.at[dim] = fw_expr_exact_div(algebra, view.shape.at[dim], fw_expr_int(algebra, 2));
        if (!fw_is_plain_view(&view) || view.shape.at[dim] == FW_NONE) {
            return FW_NONE;
        }
    }
    fw_dims maps[4];
    for (int phase = 0; phase < 4; phase++) {
        fw_dims index = in_phase(algebra, view.shape, phase);
        maps[phase] = fw_dims_substitute(algebra, view.map, index.at, (uint32_t)index.rank);
        if (!fw_dims_equal(maps[phase], maps[0])) {
            return FW_NONE;
        }
    }
    return fw_view(d->graph, view.operands[0], view.shape, maps[0]);
}

static bool suits_phases(const draft *d) {
    fw_algebra *algebra = d->algebra;
    bool suits = fw_dims_hint(algebra, fw_dims_range(d->node.shape, 0, 3)) >= MANY_PIXELS &&
                 fw_expr_hint(algebra, shape_of(d, IMAGE).at[3]) % FW_CHANNEL_CHUNK == 0;
    for (int dim = 0; suits && dim < 2; dim++) {
        const fw_expr *window = d->node.window.at + dim;
        suits = window[FW_WINDOW_STRIDE] == FW_ONE && window[FW_WINDOW_DILATION] == FW_ONE &&
                fw_expr_hint(algebra, shape_of(d, WEIGHTS).at[dim]) % 2 &&
                fw_expr_exact_div(algebra, d->node.shape.at[1 + dim], fw_expr_int(algebra, 2)) != FW_NONE;
    }
    return suits;
}

// Adds the weights of the taps that meet the same pixel. The result is [2, 2, F, KH / 2 + 1, KW / 2 + 1, C],
// for a window that starts at the first or the second copy of a row, and of a column.
static fw_value merged_weights(const draft *d) {
    fw_algebra *algebra = d->algebra;
    fw_dims taps = shape_of(d, WEIGHTS);
    fw_expr two = fw_expr_int(algebra, 2);
    fw_dims shape = FW_DIMS(two, two, taps.at[3], fw_expr_ceil_div(algebra, taps.at[0], two),
                            fw_expr_ceil_div(algebra, taps.at[1], two), taps.at[2]);
    fw_dims index = fw_dims_index(algebra, shape);
    fw_value sum = FW_NONE;
    for (int copy = 0; copy < 4; copy++) {
        fw_dims map = FW_DIMS(0, 0, index.at[5], index.at[2]);
        for (int dim = 0; dim < 2; dim++) {
            map.at[dim] = fw_expr_sub(algebra, fw_expr_scale(algebra, index.at[3 + dim], 2), index.at[dim]);
            map.at[dim] = fw_expr_offset(algebra, map.at[dim], copy >> dim & 1);
        }
        fw_value term = fw_widen(d->graph, view_or_zero(d, d->operands[WEIGHTS], shape, map));
        sum = copy ? fw_binary(d->graph, FW_OP_ADD, sum, term) : term;
    }
    return fw_narrow(d->graph, sum, d->node.dtype);
}

// Over an image whose pixels are doubled, a window of 3 by 3 meets only 2 by 2 different ones. So each phase
// of the result is a smaller convolution of the original image, and all four take 4/9 of the arithmetic.
static fw_value convolve_by_phases(const draft *d, fw_value image) {
    fw_graph *graph = d->graph;
    fw_algebra *algebra = d->algebra;
    fw_value weights = merged_weights(d);
    fw_dims merged = fw_shape_of(graph, weights);
    fw_dims taps = FW_DIMS(merged.at[3], merged.at[4], merged.at[5], merged.at[2]);
    fw_dims index = fw_dims_index(algebra, taps);
    fw_value whole = fw_undefined(graph, d->node.dtype, d->node.device, d->node.shape);
    for (int phase = 0; phase < 4; phase++) {
        draft part = *d;
        fw_dims map = FW_DIMS(0, 0, index.at[3], index.at[0], index.at[1], index.at[2]);
        for (int dim = 0; dim < 2; dim++) {
            fw_expr *padding = &part.node.window.at[FW_WINDOW_PADDING + dim];
            int64_t start = (phase >> dim & 1) - fw_expr_hint(algebra, *padding);
            map.at[dim] = fw_expr_int(algebra, start & 1);
            *padding = fw_expr_int(algebra, ((start & 1) - start) / 2);
            part.node.shape.at[1 + dim] =
                fw_expr_div(algebra, d->node.shape.at[1 + dim], fw_expr_int(algebra, 2));
        }
        part.operands[IMAGE] = image;
        part.operands[WEIGHTS] = fw_view(graph, weights, taps, map);
        whole = fw_build(graph, (fw_node){.op = FW_OP_SCATTER,
                                          .dtype = d->node.dtype,
                                          .device = d->node.device,
                                          .is_piece = true,
                                          .shape = d->node.shape,
                                          .map = in_phase(algebra, part.node.shape, phase),
                                          .operand_count = 2,
                                          .operands = (fw_value[]){whole, build(&part)}});
    }
    return whole;
}

static const fw_node *before_views(const fw_graph *graph, fw_value value) {
    const fw_node *node = fw_node_of(graph, value);
    return fw_is_plain_view(node) ? before_views(graph, node->operands[0]) : node;
}

static bool is_widened_result(const fw_graph *graph, fw_value value, fw_dtype dtype) {
    const fw_node *node = before_views(graph, value);
    if (node->op != FW_OP_CAST || fw_dtype_of(graph, node->operands[0]) != dtype) {
        return false;
    }
    node = fw_node_of(graph, node->operands[0]);
    return (node->op == FW_OP_SCATTER ? fw_node_of(graph, node->operands[1]) : node)->op == FW_OP_CONVOLVE;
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
    fw_value original =
        fw_is_enabled(at->settings, "phases") && suits_phases(&d) ? before_doubling(&d) : FW_NONE;
    if (original != FW_NONE) {
        return fw_widen(graph, convolve_by_phases(&d, original));
    }
    if (fw_expr_hint(d.algebra, shape_of(&d, IMAGE).at[3]) <= FEW_CHANNELS &&
        node->window.at[FW_WINDOW_DILATION + 1] == FW_ONE) {
        join_taps(&d);
    }
    d.operands[IMAGE] = padded_to_multiple(&d, d.operands[IMAGE], 3, FW_CHANNEL_CHUNK);
    d.operands[WEIGHTS] = padded_to_multiple(&d, d.operands[WEIGHTS], 2, FW_CHANNEL_CHUNK);
    return fw_widen(graph, build(&d));
}

// A third dimension goes into the channels: each plane of the result reads the few planes that its window
// covers, side by side. With groups, which would no longer be square, each of those planes is convolved by
// itself. A transposed convolution is an ordinary one with a filter for each position within a stride, whose
// results are then interleaved.
#include "aten/families/planes.h"

#include "graph/routines/convolve.h"

static fw_value with_height(fw_lowering *l, fw_value x) {
    return rank_of(l, x) == 4
               ? x
               : fw_reshape(l->graph, x, fw_dims_insert(l->algebra, shape_of(l, x), 2, FW_ONE));
}

fw_value fw_convolve_plane(fw_lowering *l, fw_value image, fw_value weights, fw_value bias, fw_dims facts,
                           fw_dims features) {
    fw_value operands[] = {fw_permute(l->graph, with_height(l, image), (fw_order){{0, 2, 3, 1}}),
                           fw_permute(l->graph, with_height(l, weights), (fw_order){{2, 3, 1, 0}}), bias};
    fw_dims shape = FW_DIMS(features.at[0], features.rank == 4 ? features.at[2] : FW_ONE,
                            features.at[features.rank - 1], features.at[1]);
    fw_value result =
        fw_build(l->graph, (fw_node){.op = FW_OP_CONVOLVE,
                                     .dtype = FW_F32,
                                     .device = l->device,
                                     .shape = shape,
                                     .window = facts,
                                     .flags = (l->out->dtype == FW_BF16 ? FW_CONVOLVE_BF16 : 0) |
                                              (l->out->dtype == FW_F16 ? FW_CONVOLVE_F16 : 0),
                                     .operand_count = 2 + (bias != FW_NONE),
                                     .operands = operands});
    return fw_permute(l->graph, result, (fw_order){{0, 3, 1, 2}});
}

// For the last two dimensions. A line of pixels is a plane of height 1.
static fw_dims facts_of(const fw_sliding *sliding) {
    int last = sliding->kernel.rank - 1;
    return FW_DIMS(last ? sliding->stride.at[last - 1] : FW_ONE, sliding->stride.at[last],
                   last ? sliding->padding.at[last - 1] : FW_ZERO, sliding->padding.at[last],
                   last ? sliding->dilation.at[last - 1] : FW_ONE, sliding->dilation.at[last]);
}

// As [N * planes of the result, (group, tap, channel), H, W].
static fw_value stack_planes(fw_lowering *l, const fw_sliding *sliding, fw_value image, fw_expr channels) {
    fw_algebra *algebra = l->algebra;
    const fw_expr *sizes = sliding->image.at;
    fw_dims shape = FW_DIMS(sizes[0], sliding->steps.at[0], fw_expr_div(algebra, sizes[1], channels),
                            sliding->kernel.at[0], channels, sizes[3], sizes[4]);
    const fw_dims index = fw_dims_index(algebra, shape);
    fw_expr plane = fw_expr_add(algebra, fw_expr_mul(algebra, index.at[1], sliding->stride.at[0]),
                                fw_expr_mul(algebra, index.at[3], sliding->dilation.at[0]));
    plane = fw_expr_sub(algebra, plane, sliding->padding.at[0]);
    fw_expr channel = fw_expr_add(algebra, fw_expr_mul(algebra, index.at[2], channels), index.at[4]);
    fw_value stacked =
        fw_view(l->graph, image, shape,
                FW_DIMS(index.at[0], channel, fw_clamp_index(l, plane, sizes[2]), index.at[5], index.at[6]));
    stacked = zero_unless(l, fw_is_within(l, shape, plane, sizes[2]), stacked);
    return fw_reshape(l->graph, stacked,
                      FW_DIMS(fw_expr_mul(algebra, sizes[0], shape.at[1]),
                              fw_expr_mul(algebra, sizes[1], shape.at[3]), sizes[3], sizes[4]));
}

static fw_value sum_over_planes(fw_lowering *l, const fw_sliding *sliding, fw_value image, fw_value weights) {
    fw_algebra *algebra = l->algebra;
    fw_sliding flat = *sliding;
    flat.kernel.at[0] = FW_ONE;
    fw_value sum = FW_NONE;
    for (int64_t tap = 0; tap < fw_expr_hint(algebra, sliding->kernel.at[0]); tap++) {
        fw_value term = fw_features_by_planes(
            l, &flat, image, fw_slice(l->graph, weights, 2, fw_expr_int(algebra, tap), FW_ONE));
        sum = tap ? add(l, sum, term) : term;
        flat.padding.at[0] = fw_expr_sub(algebra, flat.padding.at[0], flat.dilation.at[0]);
    }
    return sum;
}

fw_value fw_features_by_planes(fw_lowering *l, const fw_sliding *sliding, fw_value image, fw_value weights) {
    fw_algebra *algebra = l->algebra;
    const fw_dims sizes = shape_of(l, weights);
    const fw_expr *steps = sliding->steps.at;
    fw_expr batch = sliding->image.at[0];
    if (sliding->kernel.rank < 3) {
        fw_dims shape = fw_dims_join(algebra, FW_DIMS(batch, sizes.at[0]), sliding->steps);
        return fw_reshape(l->graph, fw_convolve_plane(l, image, weights, FW_NONE, facts_of(sliding), shape),
                          shape);
    }
    if (sizes.at[1] != sliding->image.at[1] && sizes.at[2] != FW_ONE) {
        return sum_over_planes(l, sliding, image, weights);
    }
    image = stack_planes(l, sliding, image, sizes.at[1]);
    weights = fw_reshape(
        l->graph, fw_transpose(l->graph, weights, 1, 2),
        FW_DIMS(sizes.at[0], fw_expr_mul(algebra, sizes.at[1], sizes.at[2]), sizes.at[3], sizes.at[4]));
    fw_value planes = fw_convolve_plane(l, image, weights, FW_NONE, facts_of(sliding),
                                        FW_DIMS(shape_of(l, image).at[0], sizes.at[0], steps[1], steps[2]));
    return fw_transpose(
        l->graph, fw_reshape(l->graph, planes, FW_DIMS(batch, steps[0], sizes.at[0], steps[1], steps[2])), 1,
        2);
}

// The window that slides over the features, and makes a whole stride of the image at each step. It leaves out
// the strides that lie in the padding.
static fw_sliding turned_window(fw_algebra *algebra, const fw_sliding *sliding, fw_expr filters) {
    fw_sliding turned = *sliding;
    turned.image = fw_dims_join(algebra, FW_DIMS(sliding->image.at[0], filters), sliding->steps);
    for (int n = 0; n < sliding->kernel.rank; n++) {
        fw_expr stride = sliding->stride.at[n];
        fw_expr padding = sliding->padding.at[n];
        turned.kernel.at[n] = fw_expr_div(algebra, sliding->kernel.at[n], stride);
        turned.stride.at[n] = FW_ONE;
        fw_expr reach =
            fw_expr_mul(algebra, fw_expr_offset(algebra, turned.kernel.at[n], -1), turned.dilation.at[n]);
        turned.padding.at[n] = fw_expr_sub(algebra, reach, fw_expr_div(algebra, padding, stride));
        turned.steps.at[n] = fw_expr_ceil_div(
            algebra, fw_expr_add(algebra, sliding->image.at[2 + n], fw_expr_mod(algebra, padding, stride)),
            stride);
    }
    return turned;
}

// As [(group, position within a stride, channel), filter of the group, taps from the last to the first].
static fw_value turned_weights(fw_lowering *l, const fw_sliding *sliding, const fw_sliding *turned,
                               fw_value weights) {
    fw_algebra *algebra = l->algebra;
    int rank = sliding->kernel.rank;
    fw_dims sizes = shape_of(l, weights);
    fw_expr groups = fw_expr_div(algebra, sliding->image.at[1], sizes.at[1]);
    fw_expr filters = fw_expr_div(algebra, sizes.at[0], groups);
    fw_dims outer = fw_dims_append(algebra, fw_dims_insert(algebra, sliding->stride, 0, groups), sizes.at[1]);
    fw_dims inner = fw_dims_insert(algebra, turned->kernel, 0, filters);
    fw_dims shape = fw_dims_join(algebra, outer, inner);
    fw_dims index = fw_dims_index(algebra, shape);
    fw_dims map =
        FW_DIMS(fw_expr_add(algebra, fw_expr_mul(algebra, index.at[0], filters), index.at[rank + 2]),
                index.at[rank + 1]);
    for (int n = 0; n < rank; n++) {
        fw_expr tap =
            fw_expr_sub(algebra, fw_expr_offset(algebra, turned->kernel.at[n], -1), index.at[rank + 3 + n]);
        map = fw_dims_append(
            algebra, map,
            fw_expr_add(algebra, fw_expr_mul(algebra, tap, sliding->stride.at[n]), index.at[1 + n]));
    }
    return fw_reshape(l->graph, fw_view(l->graph, weights, shape, map),
                      fw_dims_insert(algebra, inner, 0, fw_dims_product(algebra, outer)));
}

fw_value fw_image_by_planes(fw_lowering *l, const fw_sliding *sliding, fw_value features, fw_value weights) {
    fw_algebra *algebra = l->algebra;
    fw_expr channels = shape_of(l, weights).at[1];
    fw_sliding turned = turned_window(algebra, sliding, shape_of(l, weights).at[0]);
    fw_value strides =
        fw_features_by_planes(l, &turned, features, turned_weights(l, sliding, &turned, weights));
    fw_dims index = fw_dims_index(algebra, sliding->image);
    fw_dims map = index;
    fw_expr part = fw_expr_div(algebra, index.at[1], channels);
    for (int n = 0; n < sliding->kernel.rank; n++) {
        fw_expr stride = sliding->stride.at[n];
        fw_expr place =
            fw_expr_add(algebra, index.at[2 + n], fw_expr_mod(algebra, sliding->padding.at[n], stride));
        map.at[2 + n] = fw_expr_div(algebra, place, stride);
        part = fw_expr_add(algebra, fw_expr_mul(algebra, part, stride), fw_expr_mod(algebra, place, stride));
    }
    map.at[1] = fw_expr_add(algebra, fw_expr_mul(algebra, part, channels),
                            fw_expr_mod(algebra, index.at[1], channels));
    return fw_view(l->graph, strides, sliding->image, map);
}

static bool are_constant(const fw_algebra *algebra, fw_dims dims) {
    bool are = true;
    for (int n = 0; n < dims.rank; n++) {
        are = are && fw_expr_is_int(algebra, dims.at[n], NULL);
    }
    return are;
}

// A window that is no whole number of strides would need weights of zero, which would turn an infinity into
// NaN.
bool fw_suits_planes(fw_lowering *l, const fw_sliding *sliding, fw_dims weights, bool makes_image) {
    fw_algebra *algebra = l->algebra;
    int rank = sliding->kernel.rank;
    if (fw_dtype_register(l->out->dtype) != FW_F32 || rank < 1 || rank > 3 ||
        !are_constant(algebra, weights) || !are_constant(algebra, sliding->stride) ||
        !are_constant(algebra, sliding->padding) || !are_constant(algebra, sliding->dilation) ||
        !fw_expr_is_int(algebra, sliding->image.at[1], NULL)) {
        return false;
    }
    fw_sliding plain = makes_image ? turned_window(algebra, sliding, weights.at[0]) : *sliding;
    for (int n = 0; makes_image && n < rank; n++) {
        if (fw_expr_mod(algebra, sliding->kernel.at[n], sliding->stride.at[n]) != FW_ZERO ||
            (sliding->stride.at[n] != FW_ONE && sliding->dilation.at[n] != FW_ONE) ||
            fw_expr_hint(algebra, plain.padding.at[n]) < 0) {
            return false;
        }
    }
    return fw_dims_hint(algebra, fw_dims_range(plain.kernel, FW_MAX(rank - 2, 0), rank)) <= FW_MOST_TAPS;
}

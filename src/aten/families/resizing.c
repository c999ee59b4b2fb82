// Nearest, linear and cubic resizing, one dimension after another. The arithmetic on positions is ATen's own,
// rounding included, since it decides which pixels are read.
#include "aten/families/common.h"
#include "aten/families/taps.h"

#include <string.h>

enum { NEAREST, NEAREST_EXACT, LINEAR, CUBIC };

static bool is_nearest(const fw_lowering *l) {
    return l->detail == NEAREST || l->detail == NEAREST_EXACT;
}

typedef struct {
    fw_expr from, to;
    uint32_t scale; // The argument that may give it.
    bool aligns_corners;
} axis;

static fw_value source_step(fw_lowering *l, const axis *a, fw_value like) {
    fw_value from = fw_size(l->graph, like, a->from);
    fw_value to = fw_size(l->graph, like, a->to);
    if (a->aligns_corners) {
        return zero_unless(l, less(l, number(l, to, 1), to), divide(l, plus(l, from, -1), plus(l, to, -1)));
    }
    fw_value step = divide(l, from, to);
    if (!fw_arg_given(l, a->scale)) {
        return step;
    }
    fw_value scale = fw_arg_as(l, a->scale, FW_F64);
    return where(l, is_positive(l, scale), fw_cast(l->graph, reciprocal(l, scale), dtype_of(l, like)), step);
}

// Whether each pixel is simply repeated once. Halving a position is exact, up to 2^24.
static bool doubles(fw_lowering *l, const axis *a) {
    return is_nearest(l) && a->to == fw_expr_scale(l->algebra, a->from, 2) &&
           fw_expr_hint(l->algebra, a->to) < 1 << 23 &&
           (!fw_arg_given(l, a->scale) || fw_arg_real(l, a->scale) == 2);
}

// The source positions that make up each position of one dimension, as vectors.
static fw_taps taps_of(fw_lowering *l, const axis *a) {
    fw_dtype dtype = l->out->dtype == FW_F64 && !is_nearest(l) ? FW_F64 : FW_F32;
    fw_value place = fw_cast(l->graph, fw_position_along(l, FW_DIMS(a->to), 0), dtype);
    bool is_centred = l->detail != NEAREST && !a->aligns_corners;
    place = multiply(l, is_centred ? plus(l, place, 0.5) : place, source_step(l, a, place));
    if (is_nearest(l)) {
        return (fw_taps){1, {fw_pixel_index(l, place, a->from)}, {FW_NONE}};
    }
    place = is_centred ? plus(l, place, -0.5) : place;
    place = l->detail == LINEAR ? binary(l, FW_OP_MAX, place, number(l, place, 0)) : place;
    fw_taps t = fw_interpolating_taps(l, place, l->detail == CUBIC);
    for (int n = 0; n < t.count; n++) {
        t.places[n] = fw_pixel_index(l, t.places[n], a->from);
    }
    return t;
}

static bool is_gradient_of(const fw_lowering *l) {
    return strstr(l->name, "_backward");
}

static axis axis_of(fw_lowering *l, int dim) {
    bool is_gradient = is_gradient_of(l);
    bool interpolates = !is_nearest(l);
    uint32_t options = is_gradient ? 3 : 2;
    fw_expr sizes[] = {fw_arg_meta(l, 0)->sizes.at[dim], l->out->sizes.at[dim]};
    return (axis){sizes[is_gradient], sizes[!is_gradient], options + interpolates + (uint32_t)dim - 2,
                  interpolates && fw_arg_bool(l, options)};
}

// Where a scale was rounded to the same size or to twice it, some of ATen's kernels follow the scale and
// others the sizes. On a GPU, its gradient of nearest resizing is not even the transpose of the resizing.
static bool depends_on_the_kernel(fw_lowering *l, const axis *a) {
    double scale = fw_arg_given(l, a->scale) ? fw_arg_real(l, a->scale) : 0;
    fw_algebra *algebra = l->algebra;
    if (l->eager->has_own_nearest_gradient && is_nearest(l) && is_gradient_of(l)) {
        return fw_expr_exact_div(algebra, a->to, a->from) == FW_NONE || scale != floor(scale);
    }
    fw_expr suspect = fw_expr_scale(algebra, a->from, (int64_t)scale);
    return !a->aligns_corners && scale > 1 && scale < 3 && scale != 2 &&
           !fw_expr_proves_le(algebra, fw_expr_offset(algebra, suspect, 1), a->to);
}

// The same, shaped to broadcast along a dimension of the result.
static fw_taps taps_along(fw_lowering *l, int dim) {
    axis a = axis_of(l, dim);
    fw_taps t = taps_of(l, &a);
    for (int n = 0; n < t.count; n++) {
        t.places[n] = fw_along(l, t.places[n], dim, l->out->sizes.rank);
        t.weights[n] = t.count > 1 ? fw_along(l, t.weights[n], dim, l->out->sizes.rank) : FW_NONE;
    }
    return t;
}

// Whether the result needs fewer pixels than resizing the last dimension alone would read.
static bool is_sparse(fw_lowering *l) {
    fw_dims from = fw_arg_meta(l, 0)->sizes;
    double needed = 1;
    double read = 1;
    for (int dim = 2; dim + 1 < from.rank; dim++) {
        int count = is_nearest(l) ? 1 : l->detail == LINEAR ? 2 : 4;
        needed *= count * (double)fw_expr_hint(l->algebra, l->out->sizes.at[dim]);
        read *= (double)fw_expr_hint(l->algebra, from.at[dim]);
    }
    return !is_gradient_of(l) && 2 * needed < read;
}

// Gathers the pixels that each one of the result needs. `places` has those of the dimensions before `dim`.
static fw_value gather_sparsely(fw_lowering *l, fw_value x, int dim, fw_value *places) {
    fw_dims shape = l->out->sizes;
    if (dim == shape.rank) {
        fw_dims map = fw_dims_index(l->algebra, shape);
        for (int n = 2; n < shape.rank; n++) {
            map.at[n] = fw_indirect(l->graph, (uint32_t)n - 2, shape_of(l, x).at[n]);
        }
        fw_value pixels = fw_gather(l->graph, x, shape, map, places + 2, (uint32_t)shape.rank - 2);
        return is_nearest(l) ? pixels : fw_widen(l->graph, pixels);
    }
    fw_taps t = taps_along(l, dim);
    fw_value values[FW_MOST_TAPS_ALONG];
    for (int n = 0; n < t.count; n++) {
        places[dim] = t.places[n];
        values[n] = gather_sparsely(l, x, dim + 1, places);
    }
    return fw_blend(l, &t, values);
}

static fw_value resize_along(fw_lowering *l, fw_value x, int dim) {
    axis a = axis_of(l, dim);
    fw_dims shape = fw_dims_with(shape_of(l, x), dim, l->out->sizes.at[dim]);
    if (doubles(l, &a)) { // As a plain view, a convolution can take it in.
        fw_dims map = fw_dims_index(l->algebra, shape);
        map.at[dim] = fw_expr_div(l->algebra, map.at[dim], fw_expr_int(l->algebra, 2));
        return fw_view(l->graph, x, shape, map);
    }
    fw_taps t = taps_along(l, dim);
    fw_value values[FW_MOST_TAPS_ALONG];
    for (int n = 0; n < t.count; n++) {
        values[n] = fw_take_along(l, x, dim, fw_broadcast(l->graph, t.places[n], shape));
    }
    return fw_blend(l, &t, values);
}

static fw_value spread_along(fw_lowering *l, fw_value gradient, int dim) {
    fw_taps t = taps_along(l, dim);
    fw_value sum = fw_zeros(l, gradient, fw_dims_with(shape_of(l, gradient), dim, l->out->sizes.at[dim]));
    for (int n = 0; n < t.count; n++) {
        fw_value term = t.count > 1 ? multiply(l, gradient, t.weights[n]) : gradient;
        sum = fw_put_along(l, FW_OP_ADD, sum, dim, t.places[n], term);
    }
    return sum;
}

static fw_value lower_resize(fw_lowering *l) {
    if (!is_nearest(l) && !fw_is_float(l->out->dtype)) {
        fw_decline(l, "it interpolates integers");
    }
    for (int dim = 2; dim < l->out->sizes.rank; dim++) {
        axis a = axis_of(l, dim);
        if (depends_on_the_kernel(l, &a)) {
            fw_decline(l, "the pixels that it picks at this scale depend on which of ATen's kernels runs");
        }
    }
    if (is_sparse(l)) {
        return gather_sparsely(l, fw_arg_tensor(l, 0), 2, (fw_value[FW_MAX_RANK]){0});
    }
    fw_value x = is_gradient_of(l) || !is_nearest(l) ? operand(l, 0) : fw_arg_tensor(l, 0);
    for (int dim = rank_of(l, x) - 1; dim >= 2; dim--) {
        x = (is_gradient_of(l) ? spread_along : resize_along)(l, x, dim);
    }
    return x;
}

#define WITH_GRADIENT(name) name ".default " name "_backward.default "

const fw_rule fw_resizing_rules[] = {
    {WITH_GRADIENT("upsample_nearest1d") WITH_GRADIENT("upsample_nearest2d")
         WITH_GRADIENT("upsample_nearest3d"),
     lower_resize, NEAREST, fw_offer_guarded},
    {WITH_GRADIENT("_upsample_nearest_exact1d") WITH_GRADIENT("_upsample_nearest_exact2d")
         WITH_GRADIENT("_upsample_nearest_exact3d"),
     lower_resize, NEAREST_EXACT, fw_offer_guarded},
    {WITH_GRADIENT("upsample_linear1d") WITH_GRADIENT("upsample_bilinear2d")
         WITH_GRADIENT("upsample_trilinear3d"),
     lower_resize, LINEAR, fw_offer_guarded},
    {WITH_GRADIENT("upsample_bicubic2d"), lower_resize, CUBIC, fw_offer_guarded},
    {0},
};

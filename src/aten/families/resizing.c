// Nearest, linear and cubic resizing, one dimension after another. The arithmetic on positions is ATen's own,
// rounding included, since it decides which pixels are read.
#include "aten/families/common.h"

#include <string.h>

enum { NEAREST, NEAREST_EXACT, LINEAR, CUBIC };
enum { MAX_TAPS = 4 };

static bool is_nearest(const fw_lowering *l) {
    return l->detail == NEAREST || l->detail == NEAREST_EXACT;
}

// The source positions that make up each position of one dimension, as vectors.
typedef struct {
    int count;
    fw_value places[MAX_TAPS], weights[MAX_TAPS];
} taps;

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

static fw_value pixel(fw_lowering *l, const axis *a, fw_value place) {
    place = fw_cast(l->graph, fw_cast(l->graph, place, FW_I32), FW_I64);
    return clamp(l, place, number(l, place, 0), plus(l, fw_size(l->graph, place, a->from), -1));
}

static fw_value cubic_weight(fw_lowering *l, fw_value distance, bool is_near) {
    const double a = -0.75;
    if (is_near) {
        return plus(l, multiply(l, plus(l, times(l, distance, a + 2), -(a + 3)), square(l, distance)), 1);
    }
    return plus(
        l,
        multiply(l, plus(l, multiply(l, plus(l, times(l, distance, a), -5 * a), distance), 8 * a), distance),
        -4 * a);
}

// Whether each pixel is simply repeated once. Halving a position is exact, up to 2^24.
static bool doubles(fw_lowering *l, const axis *a) {
    return is_nearest(l) && a->to == fw_expr_scale(l->algebra, a->from, 2) &&
           fw_expr_hint(l->algebra, a->to) < 1 << 23 &&
           (!fw_arg_given(l, a->scale) || fw_arg_real(l, a->scale) == 2);
}

static taps taps_of(fw_lowering *l, const axis *a) {
    fw_dtype dtype = l->out->dtype == FW_F64 && !is_nearest(l) ? FW_F64 : FW_F32;
    fw_value place = fw_cast(l->graph, fw_position_along(l, FW_DIMS(a->to), 0), dtype);
    bool is_centred = l->detail != NEAREST && !a->aligns_corners;
    place = multiply(l, is_centred ? plus(l, place, 0.5) : place, source_step(l, a, place));
    if (is_nearest(l)) {
        return (taps){1, {pixel(l, a, place)}, {FW_NONE}};
    }
    place = is_centred ? plus(l, place, -0.5) : place;
    place = l->detail == LINEAR ? binary(l, FW_OP_MAX, place, number(l, place, 0)) : place;
    fw_value whole = unary(l, FW_OP_FLOOR, place);
    fw_value part = subtract(l, place, whole);
    if (l->detail == LINEAR) {
        return (taps){2, {pixel(l, a, whole), pixel(l, a, plus(l, whole, 1))}, {one_minus(l, part), part}};
    }
    taps t = {.count = 4};
    for (int n = 0; n < t.count; n++) {
        t.places[n] = pixel(l, a, plus(l, whole, n - 1));
        t.weights[n] = cubic_weight(l, unary(l, FW_OP_ABS, plus(l, part, 1 - n)), n == 1 || n == 2);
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

static fw_value lower_resize(fw_lowering *l) {
    bool is_gradient = is_gradient_of(l);
    bool interpolates = !is_nearest(l);
    if (interpolates && !fw_is_float(l->out->dtype)) {
        fw_decline(l, "it interpolates integers");
    }
    fw_value x = is_gradient || interpolates ? operand(l, 0) : fw_arg_tensor(l, 0);
    int rank = rank_of(l, x);
    for (int dim = rank - 1; dim >= 2; dim--) {
        axis a = axis_of(l, dim);
        if (depends_on_the_kernel(l, &a)) {
            fw_decline(l, "the pixels that it picks at this scale depend on which of ATen's kernels runs");
        }
        fw_dims shape = fw_dims_with(shape_of(l, x), dim, l->out->sizes.at[dim]);
        if (!is_gradient && doubles(l, &a)) { // As a plain view, a convolution can take it in.
            fw_dims map = fw_dims_index(l->algebra, shape);
            map.at[dim] = fw_expr_div(l->algebra, map.at[dim], fw_expr_int(l->algebra, 2));
            x = fw_view(l->graph, x, shape, map);
            continue;
        }
        taps t = taps_of(l, &a);
        fw_value sum = is_gradient ? fw_zeros(l, x, shape) : FW_NONE;
        for (int n = 0; n < t.count; n++) {
            fw_value places = fw_along(l, t.places[n], dim, rank);
            fw_value term = is_gradient ? x : fw_take_along(l, x, dim, fw_broadcast(l->graph, places, shape));
            term = interpolates ? multiply(l, term, fw_along(l, t.weights[n], dim, rank)) : term;
            if (is_gradient) {
                sum = fw_put_along(l, FW_OP_ADD, sum, dim, places, term);
            } else {
                sum = n ? add(l, sum, term) : term;
            }
        }
        x = sum;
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

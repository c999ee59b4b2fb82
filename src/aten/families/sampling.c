// Sampling images at the places that a grid gives, as `grid_sample` does.
#include "aten/families/common.h"
#include "aten/families/taps.h"

// ATen's numbers.
enum { BILINEAR, NEAREST, BICUBIC };
enum { ZEROS, BORDER, REFLECTION };

typedef struct {
    fw_expr extent;
    fw_value size; // The same, as a float.
    int64_t padding;
    bool aligns_corners;
} side;

// NaN becomes 0.
static fw_value clipped(fw_lowering *l, const side *s, fw_value place) {
    return binary(l, FW_OP_MIN, zero_unless(l, is_positive(l, place), place), plus(l, s->size, -1));
}

// The mirrors lie on the outer pixels if the corners are aligned, and else on their outer edges.
static fw_value reflected(fw_lowering *l, const side *s, fw_value place) {
    double margin = s->aligns_corners ? 0 : 0.5;
    fw_value period = times(l, plus(l, s->size, 2 * margin - 1), 2);
    fw_value distance = unary(l, FW_OP_ABS, plus(l, place, margin));
    fw_value rest =
        subtract(l, distance, multiply(l, unary(l, FW_OP_TRUNC, divide(l, distance, period)), period));
    return plus(l, binary(l, FW_OP_MIN, rest, subtract(l, period, rest)), -margin);
}

static fw_value padded(fw_lowering *l, const side *s, fw_value place) {
    return s->padding == ZEROS ? place
                               : clipped(l, s, s->padding == REFLECTION ? reflected(l, s, place) : place);
}

// For coordinates from -1 to 1. The places are still floats, and may lie outside.
static fw_taps taps_along(fw_lowering *l, const side *s, fw_value coordinates) {
    int64_t mode = fw_arg_int(l, 2);
    fw_value scale = times(l, plus(l, s->size, -(double)s->aligns_corners), 0.5);
    fw_value place = plus(l, multiply(l, plus(l, coordinates, 1), scale), s->aligns_corners ? -0.0 : -0.5);
    place = mode == BICUBIC ? place : padded(l, s, place);
    if (mode == NEAREST) {
        return (fw_taps){1, {unary(l, FW_OP_ROUND, place)}, {FW_NONE}};
    }
    fw_taps taps = fw_interpolating_taps(l, place, mode == BICUBIC);
    for (int n = 0; n < taps.count && mode == BICUBIC; n++) {
        taps.places[n] = padded(l, s, taps.places[n]);
    }
    return taps;
}

// Turns the places into indices, and gives for each whether it was inside. One that was not becomes 0.
static void confine(fw_lowering *l, const side *s, fw_taps *taps, fw_value *is_inside) {
    for (int n = 0; n < taps->count; n++) {
        fw_value place = taps->places[n];
        fw_value is_past_start = at_most(l, number(l, place, 0), place);
        is_inside[n] = both(l, is_past_start, less(l, place, s->size));
        taps->places[n] = fw_pixel_index(l, zero_unless(l, is_inside[n], place), s->extent);
        if (taps->count > 1 && l->eager->samples_nan_as_outside) {
            taps->weights[n] = zero_unless(l, is_inside[n], taps->weights[n]);
        }
    }
}

static fw_value lower_grid_sampler(fw_lowering *l) {
    fw_algebra *algebra = l->algebra;
    fw_value image = fw_arg_tensor(l, 0);
    fw_dims source = shape_of(l, image);
    if (!fw_is_float(l->out->dtype) || !fw_expr_proves_le(algebra, FW_ONE, source.at[2]) ||
        !fw_expr_proves_le(algebra, FW_ONE, source.at[3])) {
        fw_decline(l, "it has no floats, or its image may be empty");
    }
    fw_dims shape = l->out->sizes;
    fw_dims index = fw_dims_index(algebra, shape);
    fw_taps taps[2]; // Down the image, and along it.
    fw_value is_inside[2][FW_MOST_TAPS_ALONG];
    for (int n = 0; n < 2; n++) {
        fw_value coordinates =
            fw_view(l->graph, operand(l, 1), fw_dims_with(shape, 1, FW_ONE),
                    FW_DIMS(index.at[0], index.at[2], index.at[3], fw_expr_int(algebra, !n)));
        side s = {source.at[2 + n], fw_size(l->graph, coordinates, source.at[2 + n]), fw_arg_int(l, 3),
                  fw_arg_bool(l, 4)};
        taps[n] = taps_along(l, &s, coordinates);
        confine(l, &s, &taps[n], is_inside[n]);
    }
    fw_dims map = FW_DIMS(index.at[0], index.at[1], fw_indirect(l->graph, 0, source.at[2]),
                          fw_indirect(l->graph, 1, source.at[3]));
    fw_value rows[FW_MOST_TAPS_ALONG];
    for (int y = 0; y < taps[0].count; y++) {
        fw_value pixels[FW_MOST_TAPS_ALONG];
        for (int x = 0; x < taps[1].count; x++) {
            fw_value places[] = {taps[0].places[y], taps[1].places[x]};
            fw_value pixel = fw_widen(l->graph, fw_gather(l->graph, image, shape, map, places, 2));
            pixels[x] = zero_unless(l, both(l, is_inside[0][y], is_inside[1][x]), pixel);
        }
        rows[y] = fw_blend(l, &taps[1], pixels);
    }
    return fw_blend(l, &taps[0], rows);
}

const fw_rule fw_sampling_rules[] = {
    {"grid_sampler_2d.default", lower_grid_sampler, 0, fw_offer_guarded},
    {0},
};

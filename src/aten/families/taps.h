// Interpolation along one dimension, which resizing and sampling share.
#ifndef FW_ATEN_FAMILIES_TAPS_H
#define FW_ATEN_FAMILIES_TAPS_H

#include "aten/lower.h"

enum { FW_MOST_TAPS_ALONG = 4 };

// The pixels that make up a sample. A single one has no weight.
typedef struct {
    int count;
    fw_value places[FW_MOST_TAPS_ALONG], weights[FW_MOST_TAPS_ALONG];
} fw_taps;

// The two or four pixels around a place. Their own places are whole floats.
fw_taps fw_interpolating_taps(fw_lowering *l, fw_value place, bool is_cubic);

// The i64 index below `extent` that is nearest to a float, once that is truncated.
fw_value fw_pixel_index(fw_lowering *l, fw_value place, fw_expr extent);

// The weighted sum of one value for each tap.
fw_value fw_blend(fw_lowering *l, const fw_taps *taps, const fw_value *values);

#endif

// Windows that slide over the last dimensions of a tensor, as in convolution and pooling.
#ifndef FW_ATEN_FAMILIES_WINDOWS_H
#define FW_ATEN_FAMILIES_WINDOWS_H

#include "aten/families/common.h"

// The windows of an `image` [..., I...] form a tensor [..., O..., K...], for O `steps` and K `kernel`.
typedef struct {
    fw_dims image;
    fw_dims steps, kernel, stride, padding, dilation;
    bool is_adaptive; // The windows share out the image evenly, and `kernel` is only their bound.
} fw_sliding;

// A list with one entry for each of `rank` dimensions. One entry stands for all, and none for `otherwise`.
fw_dims fw_arg_per_dim(fw_lowering *l, uint32_t position, int rank, fw_dims otherwise);
fw_dims fw_same_dims(int rank, fw_expr value);

typedef struct {
    fw_dims shape, map; // The map is clamped to the image.
    fw_value is_inside;
} fw_windows;

fw_windows fw_slide(fw_lowering *l, const fw_sliding *sliding);
uint32_t fw_window_dims(const fw_sliding *sliding);

// The windows of x, with `fill` outside it.
fw_value fw_unfold(fw_lowering *l, const fw_windows *windows, fw_value x, fw_value fill);

// Adds the elements of windows back into an image.
fw_value fw_fold(fw_lowering *l, const fw_windows *windows, fw_value values, fw_dims image);

#endif

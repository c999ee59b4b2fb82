// Convolutions of any kind, through the routine `convolve`, which only slides a window over a plane.
#ifndef FW_ATEN_FAMILIES_PLANES_H
#define FW_ATEN_FAMILIES_PLANES_H

#include "aten/families/windows.h"

// The operands and the result have their dimensions in ATen's order, with one or two of pixels. `facts` are
// the routine's window, and `bias` may be FW_NONE.
fw_value fw_convolve_plane(fw_lowering *l, fw_value image, fw_value weights, fw_value bias, fw_dims facts,
                           fw_dims features);

// From the image of a sliding window to its features, or back: that is a transposed convolution, and the
// gradient of the image. Each takes up to three dimensions of pixels.
fw_value fw_features_by_planes(fw_lowering *l, const fw_sliding *sliding, fw_value image, fw_value weights);
fw_value fw_image_by_planes(fw_lowering *l, const fw_sliding *sliding, fw_value features, fw_value weights);

// Whether the one or the other can do it, for weights of these sizes.
bool fw_suits_planes(fw_lowering *l, const fw_sliding *sliding, fw_dims weights, bool makes_image);

#endif

// Where eager PyTorch means something else on one device than on another. A lowering must give eager's
// results, so it reads these. It never asks which device it is on, and speed is no reason for an entry here:
// that is for the targets, through graph/choice.h.
#ifndef FW_ATEN_EAGER_H
#define FW_ATEN_EAGER_H

#include "base/dtype.h"

typedef struct {
    bool draws_with_philox;       // Or else with the Mersenne Twister.
    bool raises_on_zero_divisor;  // Of integers.
    bool has_tf32;                // Its matmuls round their factors, if the user allows it.
    fw_dtype whole_linspace_type; // In which `linspace` works out a result of integers.
    bool repacks_4_bit_weights;   // bitsandbytes may have interleaved them.

    bool passes_scalars; // A tensor with no dimensions that lies here is a number to any device's kernels.

    // Beside a half type, such a scale keeps its precision as the first factor too.
    bool widens_either_factor;

    // The gradient of nearest resizing picks its pixels by a formula of its own, and not as the transpose.
    bool has_own_nearest_gradient;

    bool samples_nan_as_outside; // `grid_sample` then interpolates 0 there, and not NaN.

    // With few channels that come last, a stride and a window of one pixel, the gradient of a convolution
    // writes past the end of its memory. That is a fault of oneDNN.
    bool overruns_channels_last;
} fw_eager;

const fw_eager *fw_eager_on(fw_device device);

#endif

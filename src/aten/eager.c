#include "aten/eager.h"

static const fw_eager on_the_cpu = {.raises_on_zero_divisor = true,
                                    .whole_linspace_type = FW_F64,
                                    .repacks_4_bit_weights = true,
                                    .passes_scalars = true,
                                    .overruns_channels_last = true};

static const fw_eager on_cuda = {.draws_with_philox = true,
                                 .has_tf32 = true,
                                 .whole_linspace_type = FW_F32,
                                 .widens_either_factor = true,
                                 .has_own_nearest_gradient = true,
                                 .samples_nan_as_outside = true};

const fw_eager *fw_eager_on(fw_device device) {
    return device == FW_CPU ? &on_the_cpu : &on_cuda;
}

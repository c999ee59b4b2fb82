#ifndef FW_CUDA_CHOOSE_H
#define FW_CUDA_CHOOSE_H

#include "graph/traits.h"

// The `choose` of this target's traits.
fw_form fw_cuda_choose(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice);

#endif

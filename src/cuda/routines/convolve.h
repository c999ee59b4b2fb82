// When a convolution runs in Fatwood's own kernel.
#ifndef FW_CUDA_ROUTINES_CONVOLVE_H
#define FW_CUDA_ROUTINES_CONVOLVE_H

#include "graph/traits.h"

// Whether the routine is the quickest form of this convolution.
bool fw_cuda_convolves(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice);

#endif

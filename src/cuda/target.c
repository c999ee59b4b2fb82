#include "cuda/cuda.h"
fw_target *fw_cuda_target_new(const fw_cuda_options *options, fw_error *error) { (void)options; fw_error_set(error, FW_ERROR_UNAVAILABLE, "x"); return 0; }

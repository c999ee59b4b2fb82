// Cheap forms of the logistic function and of tanh, for the epilogue of a matmul in a half type.
#ifndef FW_CUDA_LOGISTIC_H
#define FW_CUDA_LOGISTIC_H

#include "cuda/values.h"

// How many instructions a value's cheap form takes, or 0 if it has none.
int fw_logistic_cost(const fw_kernel *kernel, fw_ref ref);

// The expression of one that has.
const char *fw_logistic_form(const fw_printer *p, fw_ref ref);

#endif

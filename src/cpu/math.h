// Vector math for f32, written in the loop IR so that every encoder has it. docs/cpu.md gives the errors.
#ifndef FW_CPU_MATH_H
#define FW_CPU_MATH_H

#include "kernel/ir.h"

// A copy of the kernel in which exponentials, logarithms, `tanh`, `erf`, `sin`, `cos` and `tan` of f32 are
// plain arithmetic.
const fw_kernel *fw_expand_math(fw_context *context, const fw_kernel *kernel);

#endif

// Vector math, written in the loop IR so that every encoder has it. docs/cpu.md gives the errors.
#ifndef FW_CPU_MATH_MATH_H
#define FW_CPU_MATH_MATH_H

#include "kernel/ir.h"

// A copy of the kernel in which the operators that have no instructions are plain arithmetic.
//
// Some formulas do not hold for rare operands, such as the sine of a huge number. The operator then stays
// beside its formula, with one more operand: a bool that marks the lanes whose result is needed.
const fw_kernel *fw_expand_math(fw_context *context, const fw_kernel *kernel);

static inline bool fw_is_for_rare_lanes(const fw_inst *inst) {
    return inst->kind == FW_INST_APPLY && (int)inst->operand_count > fw_op_describe(inst->op)->arity;
}

#endif

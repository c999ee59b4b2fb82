// Prints, verifies and edits the loop IR, and finds the values that a kernel keeps between its passes.
#include "kernel/ir.h"

#include <inttypes.h>

static bool is_from_earlier_pass(const fw_inst *operand, const fw_inst *user) {
    return operand->block & 1 && operand->block < user->block && operand->kind != FW_INST_REDUCE;
}

bool *fw_kernel_kept(fw_context *context, const fw_kernel *kernel) {
    bool *is_kept = FW_NEW(context, bool, kernel->insts.count);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            is_kept[inst->operands[i]] |= is_from_earlier_pass(&kernel->insts.at[inst->operands[i]], inst);
        }
    }
    return is_kept;
}

fw_kernel *fw_kernel_copy(fw_context *context, const fw_kernel *kernel) {
    fw_kernel *copy = fw_duplicate(context, kernel, 1, sizeof *kernel);
    FW_MOVE(context, copy->insts);
    FW_MOVE(context, copy->buffers);
    return copy;
}

static fw_ref add_address(fw_context *context, fw_kernel *kernel, fw_inst inst) {
    inst.dtype = FW_I64;
    inst.is_address = true;
    FW_PUSH(context, kernel->insts, inst);
    return kernel->insts.count - 1;
}

fw_ref fw_add_address_constant(fw_context *context, fw_kernel *kernel, int64_t value) {
    return add_address(context, kernel, (fw_inst){.kind = FW_INST_CONSTANT, .scalar.integer = value});
}

fw_ref fw_add_address(fw_context *context, fw_kernel *kernel, fw_op op, fw_ref x, fw_ref y) {
    uint32_t varies = kernel->insts.at[x].varies | kernel->insts.at[y].varies;
    return add_address(
        context, kernel,
        (fw_inst){FW_INST_APPLY, op, .operand_count = 2, .operands = {x, y}, .varies = varies});
}

void fw_kernel_drop_dead_code(fw_context *context, fw_kernel *kernel, fw_ref *wanted, uint32_t wanted_count) {
    uint32_t count = kernel->insts.count;
    bool *is_live = FW_NEW(context, bool, count);
    for (uint32_t n = 0; n < wanted_count; n++) {
        is_live[wanted[n]] = true;
    }
    for (fw_ref ref = count; ref-- > 0;) {
        const fw_inst *inst = &kernel->insts.at[ref];
        is_live[ref] |= inst->kind == FW_INST_STORE || inst->op == FW_OP_CHECK;
        for (uint32_t i = 0; is_live[ref] && i < inst->operand_count; i++) {
            is_live[inst->operands[i]] = true;
        }
    }
    fw_ref *moved = FW_NEW(context, fw_ref, count);
    kernel->insts.count = 0;
    for (fw_ref ref = 0; ref < count; ref++) {
        fw_inst inst = kernel->insts.at[ref];
        for (uint32_t i = 0; i < inst.operand_count; i++) {
            inst.operands[i] = moved[inst.operands[i]];
        }
        if (is_live[ref]) {
            kernel->insts.at[moved[ref] = kernel->insts.count++] = inst;
        }
    }
    for (uint32_t n = 0; n < wanted_count; n++) {
        wanted[n] = moved[wanted[n]];
    }
}

static void print_instruction(fw_text *text, const fw_inst *inst, fw_ref ref) {
    static const char *const kinds[] = {
#define X(id, name) name,
        FW_INSTRUCTIONS(X)
#undef X
    };
    fw_print(text, "  %u: r%u = %s %s", inst->block, ref,
             inst->is_address ? "address" : fw_dtype_name(inst->dtype), kinds[inst->kind]);
    if (inst->op) {
        fw_print(text, " %s", fw_op_describe(inst->op)->name);
    }
    if (inst->kind == FW_INST_CONSTANT && fw_is_float(inst->dtype)) {
        fw_print(text, " %a", inst->scalar.real);
    } else if (inst->kind == FW_INST_CONSTANT) {
        fw_print(text, " %" PRId64, inst->scalar.integer);
    } else if (inst->number || (inst->kind != FW_INST_APPLY && inst->kind != FW_INST_REDUCE)) {
        fw_print(text, " #%u", inst->number);
    }
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        fw_print(text, " r%u", inst->operands[i]);
    }
    if (inst->alignment) {
        fw_print(text, " aligned %" PRId64, inst->alignment);
    }
    fw_print(text, "\n");
}

void fw_kernel_print(fw_text *text, const fw_kernel *kernel) {
    fw_print(text, "  loops");
    for (uint32_t n = 0; n < kernel->loop_count; n++) {
        fw_print(text, "%s %" PRId64 "/%" PRId64 "%s%s", n == kernel->outer_count ? " |" : "",
                 kernel->loops[n].extent, kernel->loops[n].alignment, n == kernel->vector_loop ? "v" : "",
                 kernel->loops[n].collides ? "c" : "");
    }
    fw_print(text, ", %u sizes%s", kernel->size_count, kernel->keeps_rows ? ", keeps rows" : "");
    for (uint32_t n = 0; n < kernel->buffers.count; n++) {
        if (kernel->buffers.at[n].heeds_faults) {
            fw_print(text, ", #%u heeds faults", n);
        }
    }
    fw_print(text, "\n");
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        print_instruction(text, &kernel->insts.at[ref], ref);
    }
}

static void verify_types(fw_context *context, const fw_kernel *kernel, const fw_inst *inst) {
    fw_dtype types[3] = {0};
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        types[i] = fw_dtype_register(kernel->insts.at[inst->operands[i]].dtype);
    }
    if (inst->kind == FW_INST_LOAD || inst->kind == FW_INST_STORE) {
        FW_ASSERT(context, inst->number < kernel->buffers.count &&
                               kernel->buffers.at[inst->number].dtype == inst->dtype);
        FW_ASSERT(context, kernel->insts.at[inst->operands[0]].is_address &&
                               kernel->insts.at[inst->operands[1]].is_address);
        FW_ASSERT(context, !(kernel->insts.at[inst->operands[1]].varies >> kernel->vector_loop & 1));
        FW_ASSERT(context, inst->kind == FW_INST_LOAD || types[2] == fw_dtype_register(inst->dtype));
    } else if (inst->kind == FW_INST_REDUCE) {
        FW_ASSERT(context, inst->block & 1 && types[0] == inst->dtype);
    } else if (inst->kind == FW_INST_APPLY) {
        const fw_op_info *info = fw_op_describe(inst->op);
        FW_ASSERT(context, inst->op != FW_OP_NARROW && (int)inst->operand_count == info->arity);
        fw_dtype last = types[inst->operand_count - 1];
        FW_ASSERT(context, info->types >> last & 1);
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            FW_ASSERT(context,
                      types[i] ==
                          (i == 0 && (inst->op == FW_OP_SELECT || inst->op == FW_OP_CHECK) ? FW_BOOL : last));
        }
    }
}

void fw_kernel_verify(fw_context *context, const fw_kernel *kernel) {
    FW_ASSERT(context, kernel->outer_count >= 1 && kernel->outer_count <= kernel->loop_count &&
                           kernel->block_count & 1);
    FW_ASSERT(context, kernel->vector_loop + 1 == kernel->outer_count ||
                           kernel->vector_loop + 1 == kernel->loop_count);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        FW_ASSERT(context, inst->block < kernel->block_count && (ref == 0 || inst[-1].block <= inst->block));
        FW_ASSERT(context, inst->block & 1 || !(inst->varies & fw_inner_loops(kernel)));
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            FW_ASSERT(context, inst->operands[i] < ref);
            const fw_inst *operand = &kernel->insts.at[inst->operands[i]];
            FW_ASSERT(context, operand->kind != FW_INST_STORE);
            FW_ASSERT(context, operand->kind != FW_INST_REDUCE || operand->block < inst->block);
            FW_ASSERT(context,
                      !is_from_earlier_pass(operand, inst) || (kernel->keeps_rows && inst->block & 1));
        }
        verify_types(context, kernel, inst);
    }
}

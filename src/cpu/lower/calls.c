// Calls from generated code to the functions of lanes.c, whose operands and result pass through the frame.
#include "cpu/lower/compiler.h"

// Moves the streams, and the vector registers from `first` on, to the frame or back.
static void keep_registers(compiler *c, int first, bool restores) {
    const fw_isa *isa = c->a.isa;
    if (!c->saved.is_memory) {
        c->saved =
            fw_asm_slot(&c->a, (size_t)isa->vector_registers * isa->vector_bytes + 8 * (size_t)FW_STREAMS);
    }
    fw_operand saved = c->saved;
    for (int reg = first; reg < isa->vector_registers; reg++) {
        fw_operand places[] = {saved, fw_register(reg)};
        fw_asm_plain(&c->a, restores ? FW_DO_MOVE : FW_DO_STORE, places[restores], places[!restores], 0);
        saved = further(saved, isa->vector_bytes);
    }
    for (int n = 0; n < c->stream_count; n++) {
        fw_operand places[] = {further(saved, 8 * n), fw_register(FW_FIRST_STREAM + n)};
        fw_asm_plain(&c->a, restores ? FW_DO_LOAD_8 : FW_DO_STORE_8, places[restores], places[!restores], 0);
    }
}

static fw_operand operand_slot(int position) {
    return further(IN_FRAME(operands), position * (int64_t)sizeof(fw_lanes));
}

static fw_operand in_constants(compiler *c, uint64_t bits) {
    asm_value value = fw_asm_repeat(&c->a, bits, 8);
    return c->a.values.at[value].memory;
}

// This involves no vector value, so a jump may skip it.
static void call(compiler *c, fw_lane_function *function, fw_op op, fw_dtype to, fw_dtype from,
                 int first_kept) {
    union {
        fw_lane_task task;
        uint64_t bits;
    } packed = {.task = {(uint16_t)op, (uint16_t)to, (uint16_t)from, c->in_tail ? 0 : (uint16_t)c->lanes}};
    general(c, FW_DO_LOAD_8, FW_SCRATCH_A, in_constants(c, packed.bits));
    store_general(c, IN_FRAME(task), FW_SCRATCH_A);
    keep_registers(c, first_kept, false);
    general(c, FW_DO_CALL, 0, in_constants(c, (uint64_t)(uintptr_t)function));
    keep_registers(c, first_kept, true);
}

// The call ends a region, so only the accumulators are still in registers.
lane_values fw_lanes_call(compiler *c, fw_lane_function *function, fw_op op, fw_dtype to, fw_dtype from,
                          const lane_values *operands) {
    for (int i = 0; i < fw_op_describe(op)->arity; i++) {
        fw_lanes_write(c, function == fw_join_lanes && i == 0 ? FW_I64 : from, operand_slot(i), operands[i]);
    }
    call(c, function, op, to, from, c->a.free_registers);
    fw_asm_end_region(&c->a);
    return fw_lanes_read(c, to, IN_FRAME(result));
}

// Most vectors jump over the call, so it keeps every register itself and the region goes on.
lane_values fw_lanes_call_if(compiler *c, asm_value mask, fw_op op, fw_dtype to, fw_dtype from,
                             const lane_values *operands) {
    for (int i = 0; i < fw_op_describe(op)->arity; i++) {
        fw_lanes_write(c, from, operand_slot(i), operands[i]);
    }
    fw_lanes_write(c, FW_BOOL, operand_slot(2), one_vector(mask));
    fw_operand any = fw_asm_slot(&c->a, 8);
    fw_asm_write(&c->a, FW_DO_STORE_FIRST, any, fw_lanes_join(c, FW_OP_OR, FW_I32, one_vector(mask)).half[0],
                 0);
    uint32_t done = fw_asm_new_label(&c->a);
    fw_asm_plain(&c->a, FW_DO_COMPARE_NUMBER, (fw_operand){0}, any, 0);
    fw_asm_jump(&c->a, FW_DO_JUMP_UNLESS_LESS, done);
    call(c, fw_apply_rare_lanes, op, to, from, 0);
    fw_asm_label(&c->a, done, false);
    return fw_lanes_read(c, to, IN_FRAME(result));
}

// A loop that only copies or fills elements of one narrow type, or changes their signs, need not widen them
// to lanes of 32 bits. It moves whole vectors of them as they lie in memory.
#include "cpu/lower/compiler.h"

static bool is_in_loop(const compiler *c, const fw_inst *inst, uint32_t block) {
    return inst->block == block && inst->varies >> c->kernel->vector_loop & 1;
}

static bool changes_sign(const fw_inst *inst) {
    return inst->kind == FW_INST_APPLY &&
           (inst->op == FW_OP_NEG || inst->op == FW_OP_ABS || inst->op == FW_OP_COPYSIGN);
}

fw_dtype fw_moved_type(const compiler *c, uint32_t block) {
    const fw_kernel *kernel = c->kernel;
    const fw_inst *end = kernel->insts.at + kernel->insts.count;
    fw_dtype dtype = FW_OPAQUE;
    for (const fw_inst *inst = kernel->insts.at; inst < end; inst++) {
        dtype = is_in_loop(c, inst, block) && inst->kind == FW_INST_STORE ? inst->dtype : dtype;
    }
    if (dtype == FW_OPAQUE || fw_dtype_bytes(dtype) >= 4 || kernel->outer_count != kernel->loop_count) {
        return FW_OPAQUE;
    }
    for (const fw_inst *inst = kernel->insts.at; inst < end; inst++) {
        bool is_access = inst->kind == FW_INST_LOAD || inst->kind == FW_INST_STORE;
        // A byte that is neither 0 nor 1 may be loaded as a bool, and must be stored as 1.
        bool moves = is_access && inst->dtype == dtype && !inst->op && fw_is_contiguous(c, inst) &&
                     (dtype != FW_BOOL || inst->kind == FW_INST_STORE);
        bool rounds = inst->kind == FW_INST_APPLY && inst->op == FW_OP_CAST && inst->dtype == dtype &&
                      is_in_loop(c, &kernel->insts.at[inst->operands[0]], block);
        bool is_of_halves = changes_sign(inst);
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            is_of_halves = is_of_halves && is_in_loop(c, &kernel->insts.at[inst->operands[i]], block);
        }
        if (is_in_loop(c, inst, block) && !moves && !rounds && !(is_of_halves && fw_is_half(dtype))) {
            return FW_OPAQUE;
        }
    }
    return dtype;
}

// The value of a store that is the same at every point, in each element of a vector.
static asm_value repeated(compiler *c, const fw_inst *store) {
    asm_value packed = fw_lanes_packed(c, store, fw_lanes_of(c, store->operands[2], store).half[0]);
    return c->a.values.at[packed].is_constant
               ? packed
               : perform(c, fw_dtype_bytes(store->dtype) == 1 ? FW_DO_BROADCAST_1 : FW_DO_BROADCAST_2, packed,
                         0);
}

void fw_emit_moves(compiler *c, uint32_t block, fw_dtype dtype, int vectors) {
    const fw_kernel *kernel = c->kernel;
    int per_move = 4 / fw_dtype_bytes(dtype);
    asm_value(*moved)[FW_MOST_COPIES] = fw_allocate(c->a.context, kernel->insts.count, sizeof *moved);
    asm_value sign = words(c, 0x80008000);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        bool is_fill =
            inst->kind == FW_INST_STORE && is_in_loop(c, inst, block) && !moved[inst->operands[2]][0];
        asm_value fill = is_fill ? repeated(c, inst) : 0;
        for (int n = 0; n < vectors / per_move && is_in_loop(c, inst, block); n++) {
            c->copy = n * per_move;
            if (inst->kind == FW_INST_LOAD) {
                moved[ref][n] = fw_asm_read(&c->a, FW_DO_MOVE, 0, fw_contiguous_address(c, ref), 0);
            } else if (inst->kind == FW_INST_STORE) {
                fw_asm_write(&c->a, FW_DO_STORE, fw_contiguous_address(c, ref),
                             is_fill ? fill : moved[inst->operands[2]][n], 0);
            } else {
                asm_value x = moved[inst->operands[0]][n];
                fw_primitive change = inst->op == FW_OP_NEG ? FW_DO_XOR : FW_DO_AND_NOT;
                x = changes_sign(inst) ? perform(c, change, sign, x) : x;
                moved[ref][n] =
                    inst->op == FW_OP_COPYSIGN
                        ? perform(c, FW_DO_OR, x, perform(c, FW_DO_AND, moved[inst->operands[1]][n], sign))
                        : x;
            }
        }
    }
    c->copy = 0;
}

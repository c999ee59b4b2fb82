// Lays out a kernel's loops, with each instruction in the outermost one that it varies with. The body of the
// vector loop is emitted twice: for full vectors, and under a mask for the last few points.
#include "cpu/x64/compiler.h"
#include "cpu/x64/x64.h"

static const int streams[] = {RSI, RDI, R8, R9, R10, R11, R12, R13};
static const int preserved[] = {RBX, RBP, R12, R13, R14, R15, RAX}; // The last one aligns the stack.

static void plain(x64_compiler *c, x64_form form, int reg, x64_operand rm) {
    fw_x64_plain(&c->a, form, reg, rm, 0);
}

static x64_operand scalar_operand(const x64_compiler *c, const fw_inst *inst, int position) {
    return c->bindings[inst->operands[position]].scalar;
}

static x64_operand scalar_address(x64_compiler *c, const fw_inst *inst) {
    static const x64_form forms[FW_OP_INPUT] = {[FW_OP_ADD] = X64_ADD,
                                                [FW_OP_SUB] = X64_SUB,
                                                [FW_OP_MUL] = X64_IMUL,
                                                [FW_OP_MIN] = X64_CMOVG,
                                                [FW_OP_MAX] = X64_CMOVL};
    x64_operand slot = fw_x64_slot(&c->a, 8);
    if (inst->op == FW_OP_CAST) {
        fw_x64_write(&c->a, X64_VSTORE8, slot, fw_x64_value_of(c, inst->operands[0], inst).half[0], 0);
        return slot;
    }
    x64_operand right = scalar_operand(c, inst, 1);
    plain(c, X64_LOAD64, RAX, scalar_operand(c, inst, 0));
    if (inst->op == FW_OP_MIN || inst->op == FW_OP_MAX) {
        plain(c, X64_CMP, RAX, right);
    }
    if (forms[inst->op]) {
        plain(c, forms[inst->op], RAX, right);
    } else {
        // The divisor is 0 only if nothing uses the result, but it must not trap.
        fw_x64_plain(&c->a, X64_SET, 0, x64_register(RCX), 1);
        plain(c, X64_CMP, RCX, right);
        plain(c, X64_CMOVL, RCX, right);
        plain(c, X64_CQO, 0, right);
        plain(c, X64_IDIV, 0, x64_register(RCX));
    }
    plain(c, X64_STORE64, inst->op == FW_OP_REM ? RDX : RAX, slot);
    return slot;
}

static x64_vector check(x64_compiler *c, const fw_inst *inst, const x64_vector *x) {
    x64_value bits = x64_op(c, X64_VANDNPS, x[0].half[0], x64_dwords(c, inst->number));
    bits = c->in_tail ? x64_op(c, X64_VANDPS, bits, c->active) : bits;
    fw_x64_write(&c->a, X64_VSTORE, X64_FRAME(faults),
                 fw_x64_read(&c->a, X64_VORPS, bits, X64_FRAME(faults), 0), 0);
    return fw_x64_select(c, inst->dtype, x[0].half[0], x[1],
                         fw_x64_scalar_constant(c, inst->dtype, (fw_scalar){0}));
}

static x64_vector apply(x64_compiler *c, const fw_inst *inst) {
    x64_vector x[3];
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        x[i] = fw_x64_value_of(c, inst->operands[i], inst);
    }
    fw_dtype from = fw_dtype_register(c->kernel->insts.at[inst->operands[inst->operand_count - 1]].dtype);
    if (inst->is_address && (inst->op == FW_OP_DIV || inst->op == FW_OP_REM)) {
        return fw_x64_divide_addresses(c, inst->op, x);
    }
    switch (inst->op) {
    case FW_OP_CAST: return fw_x64_cast(c, inst->dtype, from, x[0]);
    case FW_OP_BITCAST: return x[0];
    case FW_OP_SELECT: return fw_x64_select(c, from, x[0].half[0], x[1], x[2]);
    case FW_OP_CHECK: return check(c, inst, x);
    default: return fw_x64_arithmetic(c, inst->op, from, x);
    }
}

static x64_vector read_accumulator(x64_compiler *c, fw_ref ref) {
    x64_vector x = {{0}};
    for (int h = 0; h <= x64_is_wide(c->kernel->insts.at[ref].dtype); h++) {
        x.half[h] = fw_x64_read(&c->a, X64_VLOAD, 0, c->bindings[ref].accumulator[h], 0);
    }
    return x;
}

static void write_accumulator(x64_compiler *c, fw_ref ref, x64_vector x) {
    for (int h = 0; h <= x64_is_wide(c->kernel->insts.at[ref].dtype); h++) {
        fw_x64_write(&c->a, X64_VSTORE, c->bindings[ref].accumulator[h], x.half[h], 0);
    }
}

static x64_vector identity_of(x64_compiler *c, const fw_inst *reduce) {
    return fw_x64_scalar_constant(c, reduce->dtype, fw_scalar_identity(reduce->op, reduce->dtype));
}

static void accumulate(x64_compiler *c, fw_ref ref) {
    const fw_inst *inst = &c->kernel->insts.at[ref];
    x64_vector x = fw_x64_value_of(c, inst->operands[0], inst);
    x = c->in_tail ? fw_x64_select(c, inst->dtype, c->active, x, identity_of(c, inst)) : x;
    write_accumulator(
        c, ref, fw_x64_arithmetic(c, inst->op, inst->dtype, (x64_vector[]){read_accumulator(c, ref), x}));
}

static void emit_instruction(x64_compiler *c, fw_ref ref) {
    const fw_kernel *kernel = c->kernel;
    const fw_inst *inst = &kernel->insts.at[ref];
    x64_binding *binding = &c->bindings[ref];
    bool is_uniform = !(inst->varies >> kernel->vector_loop & 1);
    switch (inst->kind) {
    case FW_INST_CONSTANT:
        binding->vector = fw_x64_scalar_constant(c, inst->dtype, inst->scalar);
        binding->scalar = c->a.values.at[binding->vector.half[0]].home;
        break;
    case FW_INST_SIZE:
        binding->scalar =
            x64_offset(X64_FRAME(arguments), 8 * (int64_t)(kernel->buffers.count + inst->number));
        break;
    case FW_INST_LOOP:
        if (is_uniform) {
            binding->scalar = c->positions[inst->number];
        } else {
            binding->vector = fw_x64_positions(c);
        }
        break;
    case FW_INST_APPLY:
        if (inst->is_address && is_uniform) {
            binding->scalar = scalar_address(c, inst);
        } else {
            binding->vector = apply(c, inst);
        }
        break;
    case FW_INST_LOAD: binding->vector = fw_x64_load(c, ref); break;
    case FW_INST_STORE: fw_x64_store(c, ref); break;
    case FW_INST_REDUCE: accumulate(c, ref); break;
    }
    if (c->is_kept[ref]) {
        fw_x64_store_vector(c, inst->dtype, binding->kept, binding->vector);
    }
}

// How many loops an instruction is inside.
static uint32_t depth_of(const fw_kernel *kernel, const fw_inst *inst) {
    uint32_t least = inst->block ? kernel->outer_count : 0;
    if (inst->kind == FW_INST_STORE || inst->kind == FW_INST_REDUCE) {
        return inst->block & 1 ? kernel->loop_count : kernel->outer_count;
    }
    uint32_t depth = inst->varies ? 32 - (uint32_t)__builtin_clz(inst->varies) : 0;
    return FW_MAX(depth, least);
}

static void emit_instructions(x64_compiler *c, uint32_t block, uint32_t depth) {
    for (fw_ref ref = 0; ref < c->kernel->insts.count; ref++) {
        const fw_inst *inst = &c->kernel->insts.at[ref];
        if (inst->block == block && depth_of(c->kernel, inst) == depth) {
            emit_instruction(c, ref);
        }
    }
}

static void emit_loop(x64_compiler *c, uint32_t block, uint32_t loop);

static void emit_pass(x64_compiler *c, uint32_t block) {
    const fw_kernel *kernel = c->kernel;
    int reg = c->a.free_registers;
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        if (inst->kind == FW_INST_REDUCE && inst->block == block) {
            for (int h = 0; h <= x64_is_wide(inst->dtype); h++) {
                c->bindings[ref].accumulator[h] =
                    reg < X64_VECTOR_REGISTERS ? x64_register(reg++) : fw_x64_slot(&c->a, X64_VECTOR_BYTES);
            }
            write_accumulator(c, ref, identity_of(c, inst));
        }
    }
    emit_loop(c, block, kernel->outer_count);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        if (inst->kind == FW_INST_REDUCE && inst->block == block) {
            x64_vector x = read_accumulator(c, ref);
            c->bindings[ref].vector =
                c->in_vector_loop ? x : fw_x64_across_lanes(c, inst->op, inst->dtype, x);
        }
    }
}

static void emit_body(x64_compiler *c, uint32_t block, uint32_t loop) {
    const fw_kernel *kernel = c->kernel;
    emit_instructions(c, block, loop + 1);
    if (loop + 1 != kernel->outer_count && loop + 1 != kernel->loop_count) {
        emit_loop(c, block, loop + 1);
    }
    for (uint32_t pass = 1; loop + 1 == kernel->outer_count && pass < kernel->block_count; pass += 2) {
        emit_pass(c, pass);
        emit_instructions(c, pass + 1, kernel->outer_count);
    }
}

static void start_streams(x64_compiler *c, uint32_t block) {
    const fw_kernel *kernel = c->kernel;
    size_t used = 0;
    for (fw_ref ref = 0; ref < kernel->insts.count && used < FW_COUNT(streams); ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        if ((inst->kind == FW_INST_LOAD || inst->kind == FW_INST_STORE) && inst->block == block &&
            fw_x64_is_contiguous(c, inst) &&
            depth_of(kernel, &kernel->insts.at[inst->operands[0]]) <= kernel->vector_loop) {
            fw_x64_row_start(c, inst, c->bindings[ref].stream = streams[used++]);
        }
    }
}

static void emit_vector_loop(x64_compiler *c, uint32_t block, uint32_t loop) {
    static const int32_t lanes[FW_LANES] = {0, 1, 2, 3, 4, 5, 6, 7};
    x64_assembler *a = &c->a;
    x64_operand end = x64_offset(X64_FRAME(end), 8 * loop);
    uint32_t again = fw_x64_new_label(a);
    uint32_t tail = fw_x64_new_label(a);
    uint32_t done = fw_x64_new_label(a);
    start_streams(c, block);
    plain(c, X64_LOAD64, X64_POSITION, x64_offset(X64_FRAME(begin), 8 * loop));
    plain(c, X64_LOAD64, X64_LIMIT, end);
    fw_x64_plain(a, X64_ADD_NUMBER, 0, x64_register(X64_LIMIT), 1 - FW_LANES);
    plain(c, X64_CMP, X64_POSITION, x64_register(X64_LIMIT));
    fw_x64_jump(a, X64_JGE, tail);
    fw_x64_label(a, again, true);
    c->in_vector_loop = true;
    emit_body(c, block, loop);
    fw_x64_plain(a, X64_ADD_NUMBER, 0, x64_register(X64_POSITION), FW_LANES);
    plain(c, X64_CMP, X64_POSITION, x64_register(X64_LIMIT));
    fw_x64_jump(a, X64_JL, again);

    fw_x64_label(a, tail, true);
    plain(c, X64_LOAD64, RAX, end);
    plain(c, X64_SUB, RAX, x64_register(X64_POSITION));
    fw_x64_jump(a, X64_JLE, done);
    plain(c, X64_STORE64, RAX, X64_FRAME(active));
    c->active = x64_op(c, X64_VPCMPGTD, fw_x64_read(a, X64_VPBROADCASTD, 0, X64_FRAME(active), 0),
                       fw_x64_constant(a, lanes));
    c->in_tail = true;
    emit_body(c, block, loop);
    c->in_vector_loop = c->in_tail = false;
    fw_x64_label(a, done, true);
}

static void emit_loop(x64_compiler *c, uint32_t block, uint32_t loop) {
    if (loop == c->kernel->vector_loop) {
        emit_vector_loop(c, block, loop);
        return;
    }
    x64_operand end = x64_offset(X64_FRAME(end), 8 * loop);
    uint32_t again = fw_x64_new_label(&c->a);
    uint32_t done = fw_x64_new_label(&c->a);
    plain(c, X64_LOAD64, RAX, x64_offset(X64_FRAME(begin), 8 * loop));
    plain(c, X64_CMP, RAX, end);
    fw_x64_jump(&c->a, X64_JGE, done);
    fw_x64_label(&c->a, again, true);
    plain(c, X64_STORE64, RAX, c->positions[loop]);
    emit_body(c, block, loop);
    plain(c, X64_LOAD64, RAX, c->positions[loop]);
    fw_x64_plain(&c->a, X64_ADD_NUMBER, 0, x64_register(RAX), 1);
    plain(c, X64_CMP, RAX, end);
    fw_x64_jump(&c->a, X64_JL, again);
    fw_x64_label(&c->a, done, true);
}

static void reserve_memory(x64_compiler *c) {
    const fw_kernel *kernel = c->kernel;
    int *accumulators = FW_NEW(c->a.context, int, kernel->block_count);
    for (uint32_t loop = 0; loop < kernel->loop_count; loop++) {
        c->positions[loop] = fw_x64_slot(&c->a, 8);
    }
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        int bytes = x64_is_wide(inst->dtype) ? 8 : 4;
        if (inst->kind == FW_INST_REDUCE) {
            accumulators[inst->block] += bytes / 4;
            int reserved = FW_MIN(accumulators[inst->block], X64_MAX_RESERVED);
            c->a.free_registers = FW_MIN(c->a.free_registers, X64_VECTOR_REGISTERS - reserved);
        }
        if (c->is_kept[ref]) {
            x64_operand row =
                fw_x64_slot(&c->a, (size_t)(kernel->loops[kernel->vector_loop].extent + FW_LANES) * bytes);
            c->bindings[ref].kept = x64_indexed(RBX, X64_POSITION, bytes, row.offset);
        }
    }
}

fw_machine_code fw_x64_compile(fw_context *context, const fw_kernel *kernel) {
    x64_compiler c = {.kernel = kernel,
                      .bindings = FW_NEW(context, x64_binding, kernel->insts.count),
                      .is_kept = fw_kernel_kept(context, kernel)};
    fw_x64_start(&c.a, context, sizeof(fw_frame) + 8 * (size_t)(kernel->buffers.count + kernel->size_count));
    reserve_memory(&c);
    for (size_t n = 0; n < FW_COUNT(preserved); n++) {
        plain(&c, X64_PUSH, 0, x64_register(preserved[n]));
    }
    plain(&c, X64_LOAD64, RBX, x64_register(RDI));
    plain(&c, X64_LOAD64, RBP, x64_register(RSI));
    emit_instructions(&c, 0, 0);
    emit_loop(&c, 0, 0);
    for (size_t n = FW_COUNT(preserved); n-- > 0;) {
        plain(&c, X64_POP, 0, x64_register(preserved[n]));
    }
    plain(&c, X64_VZEROUPPER, 0, (x64_operand){0});
    plain(&c, X64_RET, 0, (x64_operand){0});
    fw_x64_finish(&c.a);
    return c.a.out;
}

bool fw_x64_is_supported(void) {
#if defined(__x86_64__) && !defined(_WIN32)
    // Every processor that has AVX2 and FMA also has F16C.
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return false;
#endif
}

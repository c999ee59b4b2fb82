// Lays out a kernel's loops, with each instruction in the outermost one that it varies with. The body of the
// vector loop is emitted up to three times: for several vectors at once, for one, and under a mask for the
// last few points.
//
// In a kernel that goes by rows (shape.c) the vector loop runs innermost, once in each block. What varies
// with it, sums included, waits for later blocks in rows of the frame.
#include "cpu/lower/compiler.h"
#include "cpu/lower/lower.h"
#include "cpu/math/math.h"

static fw_operand scalar_operand(const compiler *c, const fw_inst *inst, int position) {
    return c->bindings[inst->operands[position]].scalar;
}

static fw_operand scalar_address(compiler *c, const fw_inst *inst) {
    static const fw_primitive primitives[FW_OP_COUNT] = {
        [FW_OP_ADD] = FW_DO_SUM,      [FW_OP_SUB] = FW_DO_DIFFERENCE, [FW_OP_MUL] = FW_DO_PRODUCT,
        [FW_OP_MIN] = FW_DO_LESSER,   [FW_OP_MAX] = FW_DO_GREATER,    [FW_OP_DIV] = FW_DO_QUOTIENT,
        [FW_OP_REM] = FW_DO_REMAINDER};
    fw_operand slot = fw_asm_slot(&c->a, 8);
    if (inst->op == FW_OP_CAST) {
        fw_asm_write(&c->a, FW_DO_STORE_FIRST, slot, fw_lanes_of(c, inst->operands[0], inst).half[0], 0);
        return slot;
    }
    // The later operand may still be in the register.
    bool commutes = inst->op != FW_OP_SUB && inst->op != FW_OP_DIV && inst->op != FW_OP_REM;
    bool is_swapped = commutes && inst->operands[1] > inst->operands[0] &&
                      c->kernel->insts.at[inst->operands[1]].kind == FW_INST_APPLY;
    fw_operand right = scalar_operand(c, inst, !is_swapped);
    general(c, FW_DO_LOAD_8, FW_SCRATCH_A, scalar_operand(c, inst, is_swapped));
    if (inst->op == FW_OP_DIV || inst->op == FW_OP_REM) {
        // The divisor is 0 only if nothing uses the result, but it must not trap.
        with_number(c, FW_DO_SET_NUMBER, FW_SCRATCH_B, 1);
        general(c, FW_DO_GREATER, FW_SCRATCH_B, right);
        right = fw_register(FW_SCRATCH_B);
    }
    general(c, primitives[inst->op], FW_SCRATCH_A, right);
    store_general(c, slot, FW_SCRATCH_A);
    return slot;
}

static lane_values check(compiler *c, const fw_inst *inst, const lane_values *x) {
    asm_value bits = perform(c, FW_DO_AND_NOT, x[0].half[0], words(c, inst->number));
    bits = c->in_tail ? perform(c, FW_DO_AND, bits, c->active) : bits;
    fw_asm_write(&c->a, FW_DO_STORE, IN_FRAME(faults),
                 fw_asm_read(&c->a, FW_DO_OR, bits, IN_FRAME(faults), 0), 0);
    return fw_lanes_select(c, inst->dtype, x[0], x[1], fw_lanes_constant(c, inst->dtype, (fw_scalar){0}));
}

static lane_values apply(compiler *c, const fw_inst *inst) {
    lane_values x[3];
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        x[i] = fw_lanes_of(c, inst->operands[i], inst);
    }
    int arity = fw_op_describe(inst->op)->arity;
    fw_dtype from = fw_dtype_register(c->kernel->insts.at[inst->operands[arity - 1]].dtype);
    if (fw_is_for_rare_lanes(inst)) {
        return fw_lanes_call_if(c, x[arity].half[0], inst->op, inst->dtype, from, x);
    }
    if (inst->is_address && (inst->op == FW_OP_DIV || inst->op == FW_OP_REM)) {
        return fw_lanes_divide_addresses(c, inst->op, x);
    }
    switch (inst->op) {
    case FW_OP_CAST:
        return inst->dtype == FW_BF16 && c->is_bf16[inst->operands[0]]
                   ? x[0]
                   : fw_lanes_cast(c, inst->dtype, from, x[0]);
    case FW_OP_BITCAST: return x[0];
    case FW_OP_SELECT: return fw_lanes_select(c, from, x[0], x[1], x[2]);
    case FW_OP_CHECK: return check(c, inst, x);
    default: return fw_lanes_arithmetic(c, inst->op, from, x);
    }
}

static lane_values read_accumulator(compiler *c, fw_ref ref) {
    lane_values x = {0};
    for (int h = 0; h <= is_wide(c->kernel->insts.at[ref].dtype); h++) {
        x.half[h] = fw_asm_read(&c->a, FW_DO_MOVE, 0, c->bindings[ref].accumulator[h], 0);
    }
    return x;
}

static void write_accumulator(compiler *c, fw_ref ref, lane_values x) {
    for (int h = 0; h <= is_wide(c->kernel->insts.at[ref].dtype); h++) {
        fw_asm_write(&c->a, FW_DO_STORE, c->bindings[ref].accumulator[h], x.half[h], 0);
    }
}

static lane_values identity_of(compiler *c, const fw_inst *reduce) {
    return fw_lanes_constant(c, reduce->dtype, fw_scalar_identity(reduce->op, reduce->dtype));
}

static void enter_copy(compiler *c, int copy) {
    c->copy = copy;
    c->bindings = c->copies[copy];
}

// The terms that a cast would widen, of all the vectors of a turn.
static lane_values sum_of_copies(compiler *c, const fw_inst *reduce) {
    fw_ref term = c->kernel->insts.at[reduce->operands[0]].operands[0];
    asm_value sum = 0;
    for (int copy = c->copies_in_turn; copy-- > 0;) {
        enter_copy(c, copy);
        asm_value x = fw_lanes_of(c, term, reduce).half[0];
        sum = sum ? perform(c, FW_DO_FADD, sum, x) : x;
    }
    return fw_lanes_cast(c, FW_F64, FW_F32, one_vector(sum));
}

static int accumulator_copies(const compiler *c, const fw_inst *reduce) {
    return fw_sums_in_groups(c, reduce) ? 1 : c->copy_count;
}

static void accumulate(compiler *c, fw_ref ref) {
    const fw_inst *inst = &c->kernel->insts.at[ref];
    bool is_grouped = fw_sums_in_groups(c, inst);
    if (is_grouped && c->copy) {
        return;
    }
    lane_values x = is_grouped ? sum_of_copies(c, inst) : fw_lanes_of(c, inst->operands[0], inst);
    asm_value mask = c->in_tail ? c->active : c->fresh;
    x = mask ? fw_lanes_select(c, inst->dtype, one_vector(mask), x, identity_of(c, inst)) : x;
    write_accumulator(
        c, ref, fw_lanes_arithmetic(c, inst->op, inst->dtype, (lane_values[]){read_accumulator(c, ref), x}));
}

static void emit_instruction(compiler *c, fw_ref ref) {
    const fw_kernel *kernel = c->kernel;
    const fw_inst *inst = &kernel->insts.at[ref];
    binding *bound = &c->bindings[ref];
    bool is_uniform = !(inst->varies >> kernel->vector_loop & 1);
    switch (inst->kind) {
    case FW_INST_CONSTANT:
        bound->vector = fw_lanes_constant(c, inst->dtype, inst->scalar);
        bound->scalar = c->a.values.at[bound->vector.half[0]].memory;
        break;
    case FW_INST_SIZE:
        bound->scalar = further(IN_FRAME(arguments), 8 * (int64_t)(kernel->buffers.count + inst->number));
        break;
    case FW_INST_LOOP:
        if (is_uniform) {
            bound->scalar = c->positions[inst->number];
        } else {
            fw_bind_positions(c, bound);
        }
        break;
    case FW_INST_APPLY:
        if (inst->is_address && is_uniform) {
            bound->scalar = scalar_address(c, inst);
        } else if (!fw_lanes_apply_parity(c, ref) && !fw_lanes_apply_short(c, ref)) {
            bound->vector = apply(c, inst);
        }
        break;
    case FW_INST_LOAD: bound->vector = fw_lanes_load(c, ref); break;
    case FW_INST_STORE: fw_lanes_store(c, ref); break;
    case FW_INST_REDUCE: accumulate(c, ref); break;
    }
    if (c->is_kept[ref] && inst->kind != FW_INST_REDUCE) {
        fw_lanes_write(c, inst->dtype, bound->kept, bound->vector);
    }
}

// How many loops an instruction is inside.
static uint32_t depth_of(const compiler *c, const fw_inst *inst) {
    const fw_kernel *kernel = c->kernel;
    uint32_t least = inst->block ? kernel->outer_count : 0;
    if (c->is_by_rows && (inst->block || inst->kind == FW_INST_STORE)) {
        return kernel->vector_loop + (inst->kind == FW_INST_STORE || inst->varies >> kernel->vector_loop & 1);
    }
    if (inst->kind == FW_INST_STORE || inst->kind == FW_INST_REDUCE) {
        return inst->block & 1 ? kernel->loop_count : kernel->outer_count;
    }
    uint32_t depth = inst->varies ? 32 - (uint32_t)__builtin_clz(inst->varies) : 0;
    return FW_MAX(depth, least);
}

// The copies of an instruction are neighbours, so that the processor has independent work at hand.
static void emit_instructions(compiler *c, uint32_t block, uint32_t depth) {
    for (fw_ref ref = 0; ref < c->kernel->insts.count; ref++) {
        const fw_inst *inst = &c->kernel->insts.at[ref];
        for (int copy = 0; inst->block == block && depth_of(c, inst) == depth && copy < c->copies_in_turn;
             copy++) {
            enter_copy(c, copy);
            emit_instruction(c, ref);
        }
    }
    enter_copy(c, 0);
}

static void emit_loop(compiler *c, uint32_t block, uint32_t loop);

static void emit_vector_loop(compiler *c, uint32_t block, uint32_t loop);

static bool is_reduction_of(const compiler *c, fw_ref ref, uint32_t block) {
    return c->kernel->insts.at[ref].kind == FW_INST_REDUCE && c->kernel->insts.at[ref].block == block;
}

static lane_values total_of(compiler *c, fw_ref ref) {
    const fw_inst *inst = &c->kernel->insts.at[ref];
    lane_values x = read_accumulator(c, ref);
    for (int copy = 1; copy < accumulator_copies(c, inst); copy++) {
        enter_copy(c, copy);
        x = fw_lanes_arithmetic(c, inst->op, inst->dtype, (lane_values[]){x, read_accumulator(c, ref)});
    }
    enter_copy(c, 0);
    return c->kernel->vector_loop < c->kernel->outer_count ? x : fw_lanes_join(c, inst->op, inst->dtype, x);
}

static void emit_pass(compiler *c, uint32_t block) {
    const fw_kernel *kernel = c->kernel;
    int reg = c->a.free_registers;
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        for (uint32_t i = 1; is_reduction_of(c, ref, block) && i < inst->operand_count; i++) {
            fw_operand bound = further(i == 1 ? IN_FRAME(begin) : IN_FRAME(end), 8 * kernel->outer_count);
            fw_asm_write(&c->a, FW_DO_STORE_FIRST, bound, fw_lanes_of(c, inst->operands[i], inst).half[0], 0);
        }
        for (int copy = 0;
             is_reduction_of(c, ref, block) && !c->is_kept[ref] && copy < accumulator_copies(c, inst);
             copy++) {
            enter_copy(c, copy);
            for (int h = 0; h <= is_wide(inst->dtype); h++) {
                c->bindings[ref].accumulator[h] = reg < c->a.isa->vector_registers
                                                      ? fw_register(reg++)
                                                      : fw_asm_slot(&c->a, c->a.isa->vector_bytes);
            }
            write_accumulator(c, ref, identity_of(c, inst));
        }
        enter_copy(c, 0);
    }
    emit_loop(c, block, kernel->outer_count);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        if (is_reduction_of(c, ref, block) && !c->is_kept[ref]) {
            c->bindings[ref].vector = total_of(c, ref);
        }
    }
}

static void emit_row_block(compiler *c, uint32_t block) {
    const fw_kernel *kernel = c->kernel;
    bool has_lanes = false;
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        has_lanes |= inst->block == block ? depth_of(c, inst) > kernel->vector_loop
                                          : is_reduction_of(c, ref, block + 1) && c->is_kept[ref];
    }
    if (block) {
        emit_instructions(c, block, kernel->vector_loop);
    }
    if (has_lanes) {
        emit_vector_loop(c, block, kernel->vector_loop);
    }
}

static void emit_rows(compiler *c) {
    emit_row_block(c, 0);
    for (uint32_t pass = 1; pass < c->kernel->block_count; pass += 2) {
        emit_pass(c, pass);
        emit_row_block(c, pass + 1);
    }
}

static void emit_body(compiler *c, uint32_t block, uint32_t loop) {
    const fw_kernel *kernel = c->kernel;
    if (c->is_by_rows && loop == kernel->outer_count) {
        emit_row_block(c, block);
        return;
    }
    emit_instructions(c, block, loop + 1);
    if (c->is_by_rows && loop == kernel->vector_loop) {
        for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
            for (int copy = 0;
                 is_reduction_of(c, ref, block + 1) && c->is_kept[ref] && copy < c->copies_in_turn; copy++) {
                enter_copy(c, copy);
                write_accumulator(c, ref, identity_of(c, &kernel->insts.at[ref]));
            }
        }
        enter_copy(c, 0);
        return;
    }
    if (c->sections.count && loop == kernel->vector_loop) {
        return;
    }
    if (loop + 1 != kernel->outer_count && loop + 1 != kernel->loop_count) {
        emit_loop(c, block, loop + 1);
    }
    for (uint32_t pass = 1; loop + 1 == kernel->outer_count && pass < kernel->block_count; pass += 2) {
        emit_pass(c, pass);
        emit_instructions(c, pass + 1, kernel->outer_count);
    }
}

static void start_streams(compiler *c, uint32_t block) {
    const fw_kernel *kernel = c->kernel;
    for (fw_ref ref = 0; ref < kernel->insts.count && c->stream_count < FW_STREAMS; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        if ((inst->kind == FW_INST_LOAD || inst->kind == FW_INST_STORE) && inst->block == block &&
            fw_is_contiguous(c, inst) &&
            depth_of(c, &kernel->insts.at[inst->operands[0]]) <= kernel->vector_loop) {
            fw_point_to_row(c, inst, c->bindings[ref].stream = FW_FIRST_STREAM + c->stream_count++);
        } else if (inst->block == block && kernel->outer_count == kernel->loop_count &&
                   fw_loads_pairs(c, inst)) {
            fw_point_to_pairs(c, inst, c->bindings[ref].stream = FW_FIRST_STREAM + c->stream_count++);
        }
    }
}

// A copy shares all that was computed outside the loop. It has its own accumulators, and its own part of a
// row.
static void start_copy(compiler *c, int copy) {
    for (fw_ref ref = 0; ref < c->kernel->insts.count; ref++) {
        binding own = c->bindings[ref];
        int64_t distance = (int64_t)copy * c->lanes * own.kept.scale;
        own.kept = further(own.kept, distance);
        for (int h = 0; h < 2; h++) {
            own.accumulator[h] =
                c->is_kept[ref] ? further(own.accumulator[h], distance) : c->copies[copy][ref].accumulator[h];
        }
        c->copies[copy][ref] = own;
    }
}

// Takes so many vectors at a turn, for as long as they are full. Returns the label of a turn.
static uint32_t emit_turns(compiler *c, uint32_t block, uint32_t loop, int vectors) {
    assembler *a = &c->a;
    uint32_t again = fw_asm_new_label(a);
    uint32_t done = fw_asm_new_label(a);
    fw_dtype moved = vectors > 1 ? fw_moved_type(c, block) : FW_OPAQUE;
    for (int copy = 1; copy < vectors && moved == FW_OPAQUE; copy++) {
        start_copy(c, copy);
    }
    general(c, FW_DO_LOAD_8, FW_LIMIT, c->end);
    with_number(c, FW_DO_ADD_NUMBER, FW_LIMIT, 1 - vectors * c->lanes);
    general(c, FW_DO_COMPARE, FW_POSITION, fw_register(FW_LIMIT));
    fw_asm_jump(a, FW_DO_JUMP_UNLESS_LESS, done);
    fw_asm_label(a, again, true);
    if (moved == FW_OPAQUE) {
        c->copies_in_turn = vectors;
        emit_body(c, block, loop);
        c->copies_in_turn = 1;
    } else {
        fw_emit_moves(c, block, moved, vectors);
    }
    with_number(c, FW_DO_ADD_NUMBER, FW_POSITION, vectors * c->lanes);
    general(c, FW_DO_COMPARE, FW_POSITION, fw_register(FW_LIMIT));
    fw_asm_jump(a, FW_DO_JUMP_IF_LESS, again);
    fw_asm_label(a, done, true);
    return again;
}

// A last full vector that overlaps the one before is quicker than a partial one. The limit of the loop for
// single vectors is just past where that starts, so it takes one more turn.
static void step_back(compiler *c, uint32_t turn) {
    assembler *a = &c->a;
    uint32_t refused = fw_asm_new_label(a);
    fw_asm_plain(a, FW_DO_COMPARE_NUMBER, (fw_operand){0}, IN_FRAME(is_in_place), 1);
    fw_asm_jump(a, FW_DO_JUMP_UNLESS_LESS, refused);
    general(c, FW_DO_COMPARE, FW_LIMIT, c->begin);
    fw_asm_jump(a, FW_DO_JUMP_UNLESS_GREATER, refused);
    general(c, FW_DO_LOAD_8, FW_POSITION, fw_register(FW_LIMIT));
    with_number(c, FW_DO_ADD_NUMBER, FW_POSITION, -1);
    general(c, FW_DO_COMPARE, FW_POSITION, fw_register(FW_LIMIT));
    fw_asm_jump(a, FW_DO_JUMP_IF_LESS, turn);
    fw_asm_label(a, refused, false);
}

// A pass always runs over its whole row. Its last vector overlaps the one before too, and a mask keeps the
// lanes that they share out of the reductions.
static void end_pass(compiler *c, uint32_t block, uint32_t loop) {
    int rest = (int)(c->kernel->loops[loop].extent % c->lanes);
    if (rest) {
        with_number(c, FW_DO_ADD_NUMBER, FW_POSITION, rest - c->lanes);
        c->fresh = perform(c, FW_DO_ABOVE, ramp(c, rest - c->lanes, 1), words(c, UINT32_MAX));
        emit_body(c, block, loop);
        c->fresh = 0;
    }
}

static void end_row(compiler *c, uint32_t block, uint32_t loop, uint32_t turn, uint32_t done) {
    assembler *a = &c->a;
    general(c, FW_DO_LOAD_8, FW_SCRATCH_A, c->end);
    general(c, FW_DO_COMPARE, FW_SCRATCH_A, fw_register(FW_POSITION));
    fw_asm_jump(a, FW_DO_JUMP_UNLESS_GREATER, done);
    if (fw_may_repeat_points(c) && !fw_has_reduction(c, block)) {
        step_back(c, turn);
    }
    general(c, FW_DO_DIFFERENCE, FW_SCRATCH_A, fw_register(FW_POSITION));
    store_general(c, IN_FRAME(active), FW_SCRATCH_A);
    c->active =
        perform(c, FW_DO_ABOVE, fw_asm_read(a, FW_DO_BROADCAST_4, 0, IN_FRAME(active), 0), ramp(c, 0, 1));
    c->in_tail = true;
    emit_body(c, block, loop);
    c->in_tail = false;
}

static void emit_vector_loop(compiler *c, uint32_t block, uint32_t loop) {
    const fw_kernel *kernel = c->kernel;
    uint32_t done = fw_asm_new_label(&c->a);
    start_streams(c, block);
    general(c, FW_DO_LOAD_8, FW_POSITION, c->begin);
    c->in_vector_loop = true;
    fw_dtype moved = fw_moved_type(c, block);
    if (moved != FW_OPAQUE) {
        emit_turns(c, block, loop, FW_MOST_COPIES * 4 / fw_dtype_bytes(moved));
        emit_turns(c, block, loop, 4 / fw_dtype_bytes(moved));
    } else if (c->copy_count > 1) {
        emit_turns(c, block, loop, c->copy_count);
    }
    uint32_t turn = emit_turns(c, block, loop, 1);
    if (loop >= kernel->outer_count && kernel->loops[loop].extent >= c->lanes && fw_may_repeat_points(c)) {
        end_pass(c, block, loop);
    } else {
        end_row(c, block, loop, turn, done);
    }
    c->in_vector_loop = false;
    c->stream_count = 0;
    fw_asm_label(&c->a, done, true);
}

// Each section runs over what it has in common with the box.
static void emit_sections(compiler *c, uint32_t loop) {
    c->begin = fw_asm_slot(&c->a, 8);
    c->end = fw_asm_slot(&c->a, 8);
    for (uint32_t n = 0; n < c->sections.count; n++) {
        uint32_t skipped = fw_asm_new_label(&c->a);
        general(c, FW_DO_LOAD_8, FW_SCRATCH_A, further(IN_FRAME(begin), 8 * loop));
        general(c, FW_DO_GREATER, FW_SCRATCH_A, c->bindings[c->sections.bounds[2 * n]].scalar);
        general(c, FW_DO_LOAD_8, FW_SCRATCH_B, further(IN_FRAME(end), 8 * loop));
        general(c, FW_DO_LESSER, FW_SCRATCH_B, c->bindings[c->sections.bounds[2 * n + 1]].scalar);
        general(c, FW_DO_COMPARE, FW_SCRATCH_A, fw_register(FW_SCRATCH_B));
        fw_asm_jump(&c->a, FW_DO_JUMP_UNLESS_LESS, skipped);
        store_general(c, c->begin, FW_SCRATCH_A);
        store_general(c, c->end, FW_SCRATCH_B);
        emit_vector_loop(c, n + 1, loop);
        fw_asm_label(&c->a, skipped, true);
    }
}

static void emit_loop(compiler *c, uint32_t block, uint32_t loop) {
    if (loop == c->kernel->vector_loop) {
        if (c->sections.count) {
            emit_sections(c, loop);
        } else if (c->is_by_rows) {
            emit_rows(c);
        } else {
            emit_vector_loop(c, block, loop);
        }
        return;
    }
    fw_operand end = further(IN_FRAME(end), 8 * loop);
    uint32_t again = fw_asm_new_label(&c->a);
    uint32_t done = fw_asm_new_label(&c->a);
    general(c, FW_DO_LOAD_8, FW_SCRATCH_A, further(IN_FRAME(begin), 8 * loop));
    general(c, FW_DO_COMPARE, FW_SCRATCH_A, end);
    fw_asm_jump(&c->a, FW_DO_JUMP_UNLESS_LESS, done);
    fw_asm_label(&c->a, again, true);
    store_general(c, c->positions[loop], FW_SCRATCH_A);
    emit_body(c, block, loop);
    general(c, FW_DO_LOAD_8, FW_SCRATCH_A, c->positions[loop]);
    with_number(c, FW_DO_ADD_NUMBER, FW_SCRATCH_A, 1);
    general(c, FW_DO_COMPARE, FW_SCRATCH_A, end);
    fw_asm_jump(&c->a, FW_DO_JUMP_IF_LESS, again);
    fw_asm_label(&c->a, done, true);
}

static void reserve_memory(compiler *c) {
    const fw_kernel *kernel = c->kernel;
    int *accumulators = FW_NEW(c->a.context, int, kernel->block_count);
    for (uint32_t loop = 0; loop < kernel->loop_count; loop++) {
        c->positions[loop] = fw_asm_slot(&c->a, 8);
    }
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        int bytes = is_wide(inst->dtype) ? 8 : 4;
        if (inst->kind == FW_INST_REDUCE) {
            accumulators[inst->block] += c->is_kept[ref] ? 0 : bytes / 4 * accumulator_copies(c, inst);
            int reserved = FW_MIN(accumulators[inst->block], FW_MOST_RESERVED);
            c->a.free_registers = FW_MIN(c->a.free_registers, c->a.isa->vector_registers - reserved);
        }
        if (c->is_kept[ref]) {
            fw_operand row =
                fw_asm_slot(&c->a, (size_t)(kernel->loops[kernel->vector_loop].extent + c->lanes) * bytes);
            c->bindings[ref].kept = fw_indexed(FW_FRAME, FW_POSITION, bytes, row.offset);
            for (int h = 0; h < 2; h++) {
                c->bindings[ref].accumulator[h] = further(c->bindings[ref].kept, h * c->a.isa->vector_bytes);
            }
        }
    }
}

fw_machine_code fw_cpu_compile(fw_context *context, const fw_isa *isa, const fw_kernel *kernel) {
    compiler c = {.kernel = kernel,
                  .lanes = isa->vector_bytes / 4,
                  .copies_in_turn = 1,
                  .begin = further(IN_FRAME(begin), 8 * kernel->vector_loop),
                  .end = further(IN_FRAME(end), 8 * kernel->vector_loop)};
    fw_asm_start(&c.a, context, isa,
                 sizeof(fw_frame) + 8 * (size_t)(kernel->buffers.count + kernel->size_count));
    fw_cut_into_sections(&c);
    kernel = c.kernel;
    c.bindings = FW_NEW(context, binding, kernel->insts.count);
    c.ranges = fw_kernel_ranges(context, kernel, INT64_MAX);
    c.is_bf16 = fw_find_bf16(context, kernel);
    c.spreads = fw_lanes_spreads(context, kernel, c.lanes);
    fw_choose_loop_shape(&c);
    for (int copy = 0; copy < c.copy_count; copy++) {
        c.copies[copy] = copy ? FW_NEW(context, binding, kernel->insts.count) : c.bindings;
    }
    reserve_memory(&c);
    general(&c, FW_DO_ENTER, 0, (fw_operand){0});
    emit_instructions(&c, 0, 0);
    emit_loop(&c, 0, 0);
    general(&c, FW_DO_LEAVE, 0, (fw_operand){0});
    fw_asm_finish(&c.a);
    return c.a.out;
}

// Loads and stores. Neighbouring elements move as one vector, and others one by one, by way of the frame.
#include "cpu/x64/compiler.h"

x64_vector fw_x64_load_vector(x64_compiler *c, fw_dtype dtype, x64_operand memory) {
    x64_vector x = {{0}};
    for (int h = 0; h <= x64_is_wide(dtype); h++) {
        x.half[h] = fw_x64_read(&c->a, X64_VLOAD, 0, x64_offset(memory, h * X64_VECTOR_BYTES), 0);
    }
    return x;
}

void fw_x64_store_vector(x64_compiler *c, fw_dtype dtype, x64_operand memory, x64_vector x) {
    for (int h = 0; h <= x64_is_wide(dtype); h++) {
        fw_x64_write(&c->a, X64_VSTORE, x64_offset(memory, h * X64_VECTOR_BYTES), x.half[h], 0);
    }
}

x64_vector fw_x64_broadcast(x64_compiler *c, x64_operand memory) {
    x64_value value = fw_x64_read(&c->a, X64_VPBROADCASTQ, 0, memory, 0);
    return (x64_vector){{value, value}};
}

x64_vector fw_x64_positions(x64_compiler *c) {
    static const int64_t lanes[FW_LANES] = {0, 1, 2, 3, 4, 5, 6, 7};
    x64_operand slot = c->positions[c->kernel->vector_loop];
    fw_x64_plain(&c->a, X64_STORE64, X64_POSITION, slot, 0);
    x64_vector x = fw_x64_broadcast(c, slot);
    for (int h = 0; h < 2; h++) {
        x.half[h] = x64_op(c, X64_VPADDQ, x.half[h], fw_x64_constant(&c->a, lanes + 4 * h));
    }
    return x;
}

x64_vector fw_x64_value_of(x64_compiler *c, fw_ref ref, const fw_inst *user) {
    const fw_inst *inst = &c->kernel->insts.at[ref];
    const x64_binding *binding = &c->bindings[ref];
    if (c->is_kept[ref] && inst->block != user->block) {
        return fw_x64_load_vector(c, inst->dtype, binding->kept);
    }
    return binding->vector.half[0] ? binding->vector : fw_x64_broadcast(c, binding->scalar);
}

static bool has_step(const x64_compiler *c, const fw_inst *access, int64_t step) {
    const fw_inst *inst = &c->kernel->insts.at[access->operands[1]];
    return inst->kind == FW_INST_CONSTANT && inst->scalar.integer == step;
}

static bool has_one_base(const x64_compiler *c, const fw_inst *access) {
    return c->bindings[access->operands[0]].scalar.is_memory;
}

bool fw_x64_is_contiguous(const x64_compiler *c, const fw_inst *access) {
    return has_step(c, access, 1);
}

static x64_operand buffer_of(const fw_inst *access) {
    return x64_offset(X64_FRAME(arguments), 8 * (int64_t)access->number);
}

void fw_x64_row_start(x64_compiler *c, const fw_inst *access, int reg) {
    fw_x64_plain(&c->a, X64_LOAD64, reg, buffer_of(access), 0);
    fw_x64_plain(&c->a, X64_LOAD64, RAX, c->bindings[access->operands[0]].scalar, 0);
    fw_x64_plain(&c->a, X64_LEA, reg, x64_indexed(reg, RAX, fw_dtype_bytes(access->dtype), 0), 0);
}

static x64_operand contiguous_address(x64_compiler *c, fw_ref ref) {
    const fw_inst *access = &c->kernel->insts.at[ref];
    int stream = c->bindings[ref].stream;
    if (!stream) {
        fw_x64_row_start(c, access, stream = RDX);
    }
    return x64_indexed(stream, X64_POSITION, fw_dtype_bytes(access->dtype), 0);
}

// Sets rdx for `lane_address`. The indices of a gather go to the frame.
static void start_lanes(x64_compiler *c, const fw_inst *access) {
    if (!has_one_base(c, access)) {
        fw_x64_store_vector(c, FW_I64, X64_FRAME(operands), fw_x64_value_of(c, access->operands[0], access));
        fw_x64_plain(&c->a, X64_LOAD64, RDX, buffer_of(access), 0);
        return;
    }
    fw_x64_row_start(c, access, RDX);
    fw_x64_plain(&c->a, X64_LOAD64, RAX, c->bindings[access->operands[1]].scalar, 0);
    fw_x64_plain(&c->a, X64_IMUL, RAX, x64_register(X64_POSITION), 0);
}

// For each lane in turn.
static x64_operand lane_address(x64_compiler *c, const fw_inst *access, int lane) {
    if (!has_one_base(c, access)) {
        fw_x64_plain(&c->a, X64_LOAD64, RAX, x64_offset(X64_FRAME(operands), 8 * lane), 0);
    } else if (lane) {
        fw_x64_plain(&c->a, X64_ADD, RAX, c->bindings[access->operands[1]].scalar, 0);
    }
    return x64_indexed(RDX, RAX, fw_dtype_bytes(access->dtype), 0);
}

// Moves the elements of the lanes that count, between the buffer and the frame's result.
static void move_lanes(x64_compiler *c, const fw_inst *access, bool is_store) {
    int bytes = fw_dtype_bytes(access->dtype);
    int size = __builtin_ctz((unsigned)bytes);
    uint32_t done = fw_x64_new_label(&c->a);
    start_lanes(c, access);
    for (int lane = 0; lane < (c->in_vector_loop ? FW_LANES : 1); lane++) {
        if (c->in_tail && lane) {
            fw_x64_plain(&c->a, X64_CMP_NUMBER, 0, X64_FRAME(active), lane);
            fw_x64_jump(&c->a, X64_JLE, done);
        }
        x64_operand places[] = {lane_address(c, access, lane), x64_offset(X64_FRAME(result), lane * bytes)};
        fw_x64_plain(&c->a, X64_LOAD8 - size, RCX, places[is_store], 0);
        fw_x64_plain(&c->a, X64_STORE8 - size, RCX, places[!is_store], 0);
    }
    fw_x64_label(&c->a, done, false);
}

// Builds a full vector of 32-bit elements in registers, which a load after small stores would stall on.
static x64_value insert_lanes(x64_compiler *c, const fw_inst *access) {
    x64_value quarters[2];
    start_lanes(c, access);
    for (int lane = 0; lane < FW_LANES; lane++) {
        x64_operand address = lane_address(c, access, lane);
        quarters[lane / 4] =
            lane % 4 ? fw_x64_read(&c->a, X64_VINSERTPS, quarters[lane / 4], address, lane % 4 << 4)
                     : fw_x64_read(&c->a, X64_VPBROADCASTD, 0, address, 0);
    }
    return fw_x64_apply(&c->a, X64_VINSERTF128, quarters[0], quarters[1], 0, 1);
}

static x64_vector load_elements(x64_compiler *c, fw_dtype dtype, x64_operand memory) {
    return fw_dtype_bytes(dtype) < 4 ? (x64_vector){{fw_x64_unpack(c, dtype, 0, memory)}}
                                     : fw_x64_load_vector(c, dtype, memory);
}

static void store_elements(x64_compiler *c, fw_dtype dtype, x64_operand memory, x64_vector x) {
    if (fw_dtype_bytes(dtype) < 4) {
        fw_x64_write(&c->a, fw_dtype_bytes(dtype) == 1 ? X64_VSTORE8 : X64_VSTORE16, memory,
                     fw_x64_pack(c, dtype, x.half[0]), 0);
    } else {
        fw_x64_store_vector(c, dtype, memory, x);
    }
}

static x64_vector active_masks(x64_compiler *c, fw_dtype dtype) {
    return x64_is_wide(dtype) ? fw_x64_widen(c, X64_VPMOVSXDQ, c->active) : (x64_vector){{c->active}};
}

static bool moves_whole(const x64_compiler *c, const fw_inst *access) {
    return fw_x64_is_contiguous(c, access) && (!c->in_tail || fw_dtype_bytes(access->dtype) >= 4);
}

x64_vector fw_x64_load(x64_compiler *c, fw_ref ref) {
    const fw_inst *access = &c->kernel->insts.at[ref];
    int bytes = fw_dtype_bytes(access->dtype);
    if (has_one_base(c, access) && has_step(c, access, 0)) {
        fw_x64_row_start(c, access, RDX);
        x64_value x =
            fw_x64_read(&c->a, X64_VPBROADCASTB + __builtin_ctz((unsigned)bytes), 0, x64_memory(RDX, 0), 0);
        x = bytes < 4 ? fw_x64_unpack(c, access->dtype, x, (x64_operand){0}) : x;
        return (x64_vector){{x, x}};
    }
    if (!moves_whole(c, access)) {
        if (bytes == 4 && !c->in_tail) {
            return (x64_vector){{insert_lanes(c, access)}};
        }
        move_lanes(c, access, false);
        return load_elements(c, access->dtype, X64_FRAME(result));
    }
    x64_operand memory = contiguous_address(c, ref);
    if (!c->in_tail) {
        return load_elements(c, access->dtype, memory);
    }
    x64_vector x = active_masks(c, access->dtype);
    for (int h = 0; h <= x64_is_wide(access->dtype); h++) {
        x.half[h] =
            fw_x64_read(&c->a, X64_VLOAD_MASKED, x.half[h], x64_offset(memory, h * X64_VECTOR_BYTES), 0);
    }
    return x;
}

static void join_lanes(x64_compiler *c, const fw_inst *access, x64_vector x) {
    x64_vector step = fw_x64_value_of(c, access->operands[1], access);
    x64_vector address = fw_x64_value_of(c, access->operands[0], access);
    x64_vector buffer = fw_x64_broadcast(c, buffer_of(access));
    if (!has_step(c, access, 0)) {
        step = fw_x64_arithmetic(c, FW_OP_MUL, FW_I64, (x64_vector[]){step, fw_x64_positions(c)});
        address = fw_x64_arithmetic(c, FW_OP_ADD, FW_I64, (x64_vector[]){address, step});
    }
    for (int h = 0; h < 2; h++) {
        x64_value bytes =
            x64_with(c, X64_VPSLLQ, address.half[h], __builtin_ctz((unsigned)fw_dtype_bytes(access->dtype)));
        address.half[h] = x64_op(c, X64_VPADDQ, bytes, buffer.half[h]);
    }
    bool in_tail = c->in_tail;
    if (!c->in_vector_loop) {
        fw_x64_plain(&c->a, X64_SET, 0, X64_FRAME(active), 1);
        c->in_tail = true;
    }
    fw_x64_call(c, fw_join_lanes, access->op, access->dtype, access->dtype, (x64_vector[]){address, x});
    c->in_tail = in_tail;
}

void fw_x64_store(x64_compiler *c, fw_ref ref) {
    const fw_inst *access = &c->kernel->insts.at[ref];
    x64_vector x = fw_x64_value_of(c, access->operands[2], access);
    if (access->op && !fw_x64_is_contiguous(c, access)) {
        join_lanes(c, access, x);
        return;
    }
    if (access->op) {
        x = fw_x64_arithmetic(c, access->op, access->dtype, (x64_vector[]){fw_x64_load(c, ref), x});
    }
    if (!moves_whole(c, access)) {
        store_elements(c, access->dtype, X64_FRAME(result), x);
        move_lanes(c, access, true);
        return;
    }
    x64_operand memory = contiguous_address(c, ref);
    if (!c->in_tail) {
        store_elements(c, access->dtype, memory, x);
        return;
    }
    x64_vector masks = active_masks(c, access->dtype);
    for (int h = 0; h <= x64_is_wide(access->dtype); h++) {
        fw_x64_write(&c->a, X64_VSTORE_MASKED, x64_offset(memory, h * X64_VECTOR_BYTES), masks.half[h],
                     x.half[h]);
    }
}

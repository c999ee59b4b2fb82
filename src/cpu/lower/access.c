// Loads and stores. Neighbouring elements move as one vector, near ones are picked out of a few vectors, and
// others move one by one.
#include "cpu/lower/compiler.h"

enum { INSERTS_PER_PICK = 4 }; // Picking from one vector takes about as long as inserting so many lanes.

// The primitives that move one element of so many bytes.
static const struct {
    fw_primitive load, store, broadcast;
} of_bytes[] = {
    [1] = {FW_DO_LOAD_1, FW_DO_STORE_1, FW_DO_BROADCAST_1},
    [2] = {FW_DO_LOAD_2, FW_DO_STORE_2, FW_DO_BROADCAST_2},
    [4] = {FW_DO_LOAD_4, FW_DO_STORE_4, FW_DO_BROADCAST_4},
    [8] = {FW_DO_LOAD_8, FW_DO_STORE_8, FW_DO_BROADCAST_8},
};

lane_values fw_lanes_read(compiler *c, fw_dtype dtype, fw_operand memory) {
    lane_values x = {0};
    for (int h = 0; h <= is_wide(dtype); h++) {
        x.half[h] = fw_asm_read(&c->a, FW_DO_MOVE, 0, further(memory, h * c->a.isa->vector_bytes), 0);
    }
    return x;
}

void fw_lanes_write(compiler *c, fw_dtype dtype, fw_operand memory, lane_values x) {
    for (int h = 0; h <= is_wide(dtype); h++) {
        fw_asm_write(&c->a, FW_DO_STORE, further(memory, h * c->a.isa->vector_bytes), x.half[h], 0);
    }
}

static lane_values broadcast(compiler *c, fw_operand memory) {
    asm_value value = fw_asm_read(&c->a, FW_DO_BROADCAST_8, 0, memory, 0);
    return two_vectors(value, value);
}

void fw_bind_positions(compiler *c, binding *bound) {
    static const int64_t lanes[FW_MOST_LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    fw_operand slot = c->positions[c->kernel->vector_loop];
    general(c, FW_DO_ADDRESS, FW_SCRATCH_A, fw_memory(FW_POSITION, lane_offset(c)));
    store_general(c, slot, FW_SCRATCH_A);
    lane_values x = broadcast(c, slot);
    for (int h = 0; h < 2; h++) {
        x.half[h] = sized(c, FW_DO_ADD, true, x.half[h], fw_asm_constant(&c->a, lanes + c->lanes / 2 * h));
    }
    bound->vector = x;
    bound->low_words =
        perform(c, FW_DO_ADD, fw_asm_read(&c->a, FW_DO_BROADCAST_4, 0, slot, 0), ramp(c, 0, 1));
}

lane_values fw_lanes_of(compiler *c, fw_ref ref, const fw_inst *user) {
    const fw_inst *inst = &c->kernel->insts.at[ref];
    const binding *bound = &c->bindings[ref];
    if (c->is_kept[ref] && inst->block != user->block) {
        return fw_lanes_read(c, inst->dtype, bound->kept);
    }
    return bound->vector.half[0] ? bound->vector : broadcast(c, bound->scalar);
}

static bool has_one_base(const compiler *c, const fw_inst *access) {
    return c->bindings[access->operands[0]].scalar.is_memory;
}

bool fw_is_contiguous(const compiler *c, const fw_inst *access) {
    return fw_has_step(c->kernel, access, 1);
}

void fw_point_to_row(compiler *c, const fw_inst *access, int reg) {
    general(c, FW_DO_LOAD_8, reg, buffer_of(access));
    general(c, FW_DO_LOAD_8, FW_SCRATCH_A, c->bindings[access->operands[0]].scalar);
    general(c, FW_DO_ADDRESS, reg, fw_indexed(reg, FW_SCRATCH_A, fw_dtype_bytes(access->dtype), 0));
}

fw_operand fw_contiguous_address(compiler *c, fw_ref ref) {
    const fw_inst *access = &c->kernel->insts.at[ref];
    int stream = c->bindings[ref].stream;
    if (!stream) {
        fw_point_to_row(c, access, stream = FW_SCRATCH_C);
    }
    int bytes = fw_dtype_bytes(access->dtype);
    return fw_indexed(stream, FW_POSITION, bytes, (int64_t)lane_offset(c) * bytes);
}

static fw_dtype index_type(const compiler *c, const fw_inst *access) {
    return c->bindings[access->operands[0]].low_words ? FW_I32 : FW_I64;
}

// Sets scratch register C for `lane_address`. The indices of a gather go to the frame.
static void start_lanes(compiler *c, const fw_inst *access) {
    if (!has_one_base(c, access)) {
        fw_dtype dtype = index_type(c, access);
        fw_lanes_write(c, dtype, IN_FRAME(operands),
                       is_wide(dtype) ? fw_lanes_of(c, access->operands[0], access)
                                      : one_vector(fw_lanes_low_words(c, access->operands[0], access)));
        general(c, FW_DO_LOAD_8, FW_SCRATCH_C, buffer_of(access));
        return;
    }
    fw_point_to_row(c, access, FW_SCRATCH_C);
    general(c, FW_DO_ADDRESS, FW_SCRATCH_A, fw_memory(FW_POSITION, lane_offset(c)));
    general(c, FW_DO_PRODUCT, FW_SCRATCH_A, c->bindings[access->operands[1]].scalar);
}

static void jump_unless_active(compiler *c, int lane, uint32_t label) {
    if (c->in_tail && lane) {
        fw_asm_plain(&c->a, FW_DO_COMPARE_NUMBER, (fw_operand){0}, IN_FRAME(active), lane);
        fw_asm_jump(&c->a, FW_DO_JUMP_UNLESS_GREATER, label);
    }
}

// For each lane in turn.
static fw_operand lane_address(compiler *c, const fw_inst *access, int lane) {
    if (!has_one_base(c, access)) {
        int bytes = fw_dtype_bytes(index_type(c, access));
        general(c, of_bytes[bytes].load, FW_SCRATCH_A, further(IN_FRAME(operands), bytes * lane));
    } else if (lane) {
        general(c, FW_DO_SUM, FW_SCRATCH_A, c->bindings[access->operands[1]].scalar);
    }
    return fw_indexed(FW_SCRATCH_C, FW_SCRATCH_A, fw_dtype_bytes(access->dtype), 0);
}

// Stores the elements of the lanes that count, from the frame's result.
static void store_lanes(compiler *c, const fw_inst *access) {
    int bytes = fw_dtype_bytes(access->dtype);
    uint32_t done = fw_asm_new_label(&c->a);
    start_lanes(c, access);
    for (int lane = 0; lane < (c->in_vector_loop ? c->lanes : 1); lane++) {
        jump_unless_active(c, lane, done);
        fw_operand place = lane_address(c, access, lane);
        general(c, of_bytes[bytes].load, FW_SCRATCH_B, further(IN_FRAME(result), lane * bytes));
        fw_asm_plain(&c->a, of_bytes[bytes].store, place, fw_register(FW_SCRATCH_B), 0);
    }
    fw_asm_label(&c->a, done, false);
}

// Builds a vector in registers, which a load after small stores would stall on. An element that is narrower
// than a word fills its word with copies. Lanes that do not count repeat the last one that does.
static lane_values insert_lanes(compiler *c, const fw_inst *access) {
    int bytes = fw_dtype_bytes(access->dtype);
    int width = bytes == 8 ? 2 : 1; // In words.
    lane_values x = {0};
    start_lanes(c, access);
    for (int lane = 0; lane < c->lanes; lane++) {
        uint32_t stay = fw_asm_new_label(&c->a);
        jump_unless_active(c, lane, stay);
        fw_operand memory = lane_address(c, access, lane);
        fw_asm_label(&c->a, stay, false);
        asm_value *half = &x.half[lane * width / c->lanes];
        fw_action append = {.primitive = bytes == 8 ? FW_DO_APPEND_8 : FW_DO_APPEND_4,
                            .immediate = ((1 << width) - 1) << lane * width % c->lanes};
        if (*half && bytes >= 4) {
            *half = fw_asm_read(&c->a, append.primitive, *half, memory, append.immediate);
        } else {
            asm_value next = fw_asm_read(&c->a, of_bytes[bytes].broadcast, 0, memory, 0);
            *half = *half ? fw_asm_apply(&c->a, append, *half, next, 0) : next;
        }
    }
    return bytes < 4 ? one_vector(fw_lanes_from_copies(c, access->dtype, x.half[0])) : x;
}

// Points scratch registers C and A to the first lane's element, and returns how far past it each lane's is.
static asm_value start_picking(compiler *c, const fw_inst *access) {
    if (has_one_base(c, access)) {
        start_lanes(c, access);
        return ramp(c, 0, (int)c->kernel->insts.at[access->operands[1]].scalar.integer);
    }
    asm_value low = fw_lanes_low_words(c, access->operands[0], access);
    fw_dtype dtype = index_type(c, access);
    fw_asm_write(&c->a, FW_DO_STORE_FIRST, IN_FRAME(operands),
                 is_wide(dtype) ? fw_lanes_of(c, access->operands[0], access).half[0] : low, 0);
    general(c, of_bytes[fw_dtype_bytes(dtype)].load, FW_SCRATCH_A, IN_FRAME(operands));
    general(c, FW_DO_LOAD_8, FW_SCRATCH_C, buffer_of(access));
    return perform(c, FW_DO_SUB, low, perform(c, FW_DO_PERMUTE, words(c, 0), low));
}

// Picks 32-bit elements out of the vectors that they span. Nothing past the last lane's is read.
static asm_value pick_lanes(compiler *c, const fw_inst *access, int vectors) {
    asm_value offsets = start_picking(c, access);
    asm_value last = perform(c, FW_DO_PERMUTE, words(c, c->lanes - 1), offsets);
    asm_value x = 0;
    for (int first = 0; first < vectors * c->lanes; first += c->lanes) {
        asm_value mask = perform(c, FW_DO_ABOVE, last, ramp(c, first - 1, 1));
        fw_operand memory = fw_indexed(FW_SCRATCH_C, FW_SCRATCH_A, 4, 4 * (int64_t)first);
        asm_value picked =
            perform(c, FW_DO_PERMUTE, offsets, fw_asm_read(&c->a, FW_DO_LOAD_MASKED, mask, memory, 0));
        if (first) {
            asm_value is_here = perform(c, FW_DO_ABOVE, offsets, words(c, first - 1));
            picked =
                fw_lanes_select(c, FW_I32, one_vector(is_here), one_vector(picked), one_vector(x)).half[0];
        }
        x = picked;
    }
    return x;
}

// Of 32-bit elements. The second vector starts one early, so that it ends with the last lane's.
static asm_value load_every_other(compiler *c, const fw_inst *access) {
    start_lanes(c, access);
    fw_operand memory = lane_address(c, access, 0);
    asm_value low = fw_asm_read(&c->a, FW_DO_MOVE, 0, memory, 0);
    asm_value high = fw_asm_read(&c->a, FW_DO_MOVE, 0, further(memory, c->a.isa->vector_bytes - 4), 0);
    return perform(c, FW_DO_LOW_WORDS, low, perform(c, FW_DO_SWAP_4, high, 0));
}

static lane_values load_elements(compiler *c, fw_dtype dtype, fw_operand memory) {
    return fw_dtype_bytes(dtype) < 4 ? one_vector(fw_lanes_unpack(c, dtype, 0, memory))
                                     : fw_lanes_read(c, dtype, memory);
}

// The value of a store whose type is narrower than 32 bits, as memory is to hold it.
asm_value fw_lanes_packed(compiler *c, const fw_inst *access, asm_value x) {
    fw_ref ref = access->operands[2];
    const fw_inst *value = &c->kernel->insts.at[ref];
    if (access->op) {
        return fw_lanes_pack(c, access->dtype, x);
    }
    if (value->kind == FW_INST_CONSTANT) {
        uint64_t bits = 0;
        fw_scalar_store(access->dtype, &bits, 0, value->scalar);
        return fw_asm_repeat(&c->a, bits, fw_dtype_bytes(access->dtype));
    }
    if (c->bindings[ref].packed && value->dtype == access->dtype && !c->is_kept[ref]) {
        return c->bindings[ref].packed;
    }
    return access->dtype == FW_BF16 && c->is_bf16[ref]
               ? perform(c, FW_DO_TO_U16, shifted(c, FW_DO_SHIFT_RIGHT_BY, false, x, 16), 0)
               : fw_lanes_pack(c, access->dtype, x);
}

static void store_elements(compiler *c, const fw_inst *access, fw_operand memory, lane_values x) {
    int bytes = fw_dtype_bytes(access->dtype);
    if (bytes < 4) {
        fw_asm_write(&c->a, bytes == 1 ? FW_DO_STORE_QUARTER : FW_DO_STORE_HALF, memory,
                     fw_lanes_packed(c, access, x.half[0]), 0);
    } else {
        fw_lanes_write(c, access->dtype, memory, x);
    }
}

static lane_values active_masks(compiler *c, fw_dtype dtype) {
    return is_wide(dtype) ? fw_lanes_widen(c, FW_DO_I32_TO_I64, c->active) : one_vector(c->active);
}

static bool moves_whole(const compiler *c, const fw_inst *access) {
    return fw_is_contiguous(c, access) &&
           (!c->in_tail || (c->a.isa->has_masks && fw_dtype_bytes(access->dtype) >= 4));
}

static lane_values load_scattered(compiler *c, const fw_inst *access) {
    int bytes = fw_dtype_bytes(access->dtype);
    if (c->in_tail) {
        return insert_lanes(c, access);
    }
    if (fw_loads_pairs(c, access)) {
        return one_vector(fw_lanes_load_pairs(c, access));
    }
    if (fw_has_step(c->kernel, access, -1)) {
        start_lanes(c, access);
        with_number(c, FW_DO_ADD_NUMBER, FW_SCRATCH_A, 1 - c->lanes);
        lane_values x = load_elements(c, access->dtype, lane_address(c, access, 0));
        return fw_lanes_reverse(c, access->dtype, x);
    }
    if (bytes == 4 && fw_has_step(c->kernel, access, 2)) {
        return one_vector(load_every_other(c, access));
    }
    int vectors = fw_vectors_spanned(c, access);
    bool picks = bytes == 4 && c->a.isa->has_masks && vectors * INSERTS_PER_PICK <= c->lanes;
    return picks ? one_vector(pick_lanes(c, access, vectors)) : insert_lanes(c, access);
}

lane_values fw_lanes_load(compiler *c, fw_ref ref) {
    const fw_inst *access = &c->kernel->insts.at[ref];
    int bytes = fw_dtype_bytes(access->dtype);
    asm_value *packed = &c->bindings[ref].packed;
    *packed = 0;
    if (has_one_base(c, access) && fw_has_step(c->kernel, access, 0)) {
        fw_point_to_row(c, access, FW_SCRATCH_C);
        asm_value x = fw_asm_read(&c->a, of_bytes[bytes].broadcast, 0, fw_memory(FW_SCRATCH_C, 0), 0);
        *packed = bytes == 2 ? x : 0;
        x = bytes < 4 ? fw_lanes_unpack(c, access->dtype, x, (fw_operand){0}) : x;
        return two_vectors(x, x);
    }
    if (!moves_whole(c, access)) {
        return load_scattered(c, access);
    }
    fw_operand memory = fw_contiguous_address(c, ref);
    if (!c->in_tail) {
        *packed = bytes == 2 ? fw_asm_read(&c->a, FW_DO_LOAD_HALF, 0, memory, 0) : 0;
        return load_elements(c, access->dtype, memory);
    }
    lane_values x = active_masks(c, access->dtype);
    for (int h = 0; h <= is_wide(access->dtype); h++) {
        x.half[h] =
            fw_asm_read(&c->a, FW_DO_LOAD_MASKED, x.half[h], further(memory, h * c->a.isa->vector_bytes), 0);
    }
    return x;
}

// One lane after another, since two may meet the same element.
static void join_full_vector(compiler *c, const fw_inst *access, lane_values x) {
    int bytes = fw_dtype_bytes(access->dtype);
    fw_lanes_write(c, access->dtype, IN_FRAME(result), x);
    start_lanes(c, access);
    for (int lane = 0; lane < c->lanes; lane++) {
        fw_operand places[] = {lane_address(c, access, lane), further(IN_FRAME(result), lane * bytes)};
        lane_values pair[2];
        for (int n = 0; n < 2; n++) {
            asm_value element = fw_asm_read(&c->a, of_bytes[bytes].broadcast, 0, places[n], 0);
            pair[n] = two_vectors(element, element);
        }
        fw_asm_write(&c->a, bytes == 8 ? FW_DO_STORE_FIRST : FW_DO_STORE_WORD, places[0],
                     fw_lanes_arithmetic(c, access->op, access->dtype, pair).half[0], 0);
    }
}

static void join_lanes(compiler *c, const fw_inst *access, lane_values x) {
    if (c->in_vector_loop && !c->in_tail && fw_dtype_bytes(access->dtype) >= 4) {
        join_full_vector(c, access, x);
        return;
    }
    lane_values step = fw_lanes_of(c, access->operands[1], access);
    lane_values address = fw_lanes_of(c, access->operands[0], access);
    lane_values buffer = broadcast(c, buffer_of(access));
    if (!fw_has_step(c->kernel, access, 0)) {
        binding positions;
        fw_bind_positions(c, &positions);
        step = fw_lanes_arithmetic(c, FW_OP_MUL, FW_I64, (lane_values[]){step, positions.vector});
        address = fw_lanes_arithmetic(c, FW_OP_ADD, FW_I64, (lane_values[]){address, step});
    }
    for (int h = 0; h < 2; h++) {
        asm_value bytes = shifted(c, FW_DO_SHIFT_LEFT_BY, true, address.half[h],
                                  __builtin_ctz((unsigned)fw_dtype_bytes(access->dtype)));
        address.half[h] = sized(c, FW_DO_ADD, true, bytes, buffer.half[h]);
    }
    bool in_tail = c->in_tail;
    if (!c->in_vector_loop) {
        with_number(c, FW_DO_SET_NUMBER, FW_SCRATCH_A, 1);
        store_general(c, IN_FRAME(active), FW_SCRATCH_A);
        c->in_tail = true;
    }
    fw_lanes_call(c, fw_join_lanes, access->op, access->dtype, access->dtype, (lane_values[]){address, x});
    c->in_tail = in_tail;
}

void fw_lanes_store(compiler *c, fw_ref ref) {
    const fw_inst *access = &c->kernel->insts.at[ref];
    lane_values x = fw_lanes_of(c, access->operands[2], access);
    if (access->op && !fw_is_contiguous(c, access)) {
        join_lanes(c, access, x);
        return;
    }
    if (access->op) {
        x = fw_lanes_arithmetic(c, access->op, access->dtype, (lane_values[]){fw_lanes_load(c, ref), x});
    }
    if (!moves_whole(c, access)) {
        store_elements(c, access, IN_FRAME(result), x);
        store_lanes(c, access);
        return;
    }
    fw_operand memory = fw_contiguous_address(c, ref);
    if (!c->in_tail) {
        store_elements(c, access, memory, x);
        return;
    }
    lane_values masks = active_masks(c, access->dtype);
    for (int h = 0; h <= is_wide(access->dtype); h++) {
        fw_asm_write(&c->a, FW_DO_STORE_MASKED, further(memory, h * c->a.isa->vector_bytes), masks.half[h],
                     x.half[h]);
    }
}

// The state of compiling one kernel.
//
// Every value is computed a vector at a time, but for an address that is the same in all lanes, which is one
// integer in the frame.
#ifndef FW_CPU_LOWER_COMPILER_H
#define FW_CPU_LOWER_COMPILER_H

#include "cpu/lower/assembler.h"
#include "kernel/ranges.h"

enum { FW_MOST_COPIES = 4 };
enum { FW_MOST_RESERVED = 6 }; // Registers for accumulators.

// Lanes of 64 bits take both halves, and others only the first.
typedef struct {
    asm_value half[2];
    asm_value
        wide_mask[2]; // A bool as lanes of 64 bits too, if it came from such. What nothing uses is dropped.
} lane_values;

typedef struct {
    lane_values vector;
    asm_value low_words;       // Of an i64, if they were computed first.
    asm_value packed;          // Of a load of 16 bits, if it has them as they lie in memory.
    fw_operand scalar;         // Of an address.
    fw_operand kept;           // The row of a value that later passes read.
    fw_operand accumulator[2]; // Of a reduction: a reserved register, or memory.
    int stream;                // Of a load or store: the register that points to its row, or 0.
} binding;

enum { FW_MOST_SECTIONS = 6 };

// The stretches into which sections.c has cut the vector loop, if it has.
typedef struct {
    uint32_t count;
    fw_ref bounds[2 * FW_MOST_SECTIONS]; // The begin and the end of each.
} fw_sections;

typedef struct {
    assembler a;
    const fw_kernel *kernel;
    fw_sections sections;
    int lanes;
    binding *bindings; // For each instruction, in the copy that is being emitted.

    // A turn of the vector loop may take several vectors, each with a copy of the body and of the
    // accumulators.
    int copy_count, copy;
    binding *copies[FW_MOST_COPIES];
    int copies_in_turn;
    bool is_by_rows; // The vector loop is an outer one, but runs innermost.
    const bool *is_kept;
    const int64_t *spreads;
    const fw_range *ranges;
    const bool *is_bf16;
    fw_operand positions[FW_MAX_LOOPS];
    fw_operand begin, end; // Of the vector loop, or of its section.
    bool in_vector_loop, in_tail;
    asm_value fresh;  // In a last full vector of a pass: the mask of the lanes that no earlier one has had.
    int stream_count; // Of the vector loop.
    fw_operand saved; // Room for the registers during a call, once there is one.
    asm_value active; // In the tail: the mask of the lanes that count.
} compiler;

#define IN_FRAME(field) fw_memory(FW_FRAME, offsetof(fw_frame, field))

static inline fw_operand further(fw_operand memory, int64_t bytes) {
    memory.offset += (int32_t)bytes;
    return memory;
}

static inline fw_operand buffer_of(const fw_inst *access) {
    return further(IN_FRAME(arguments), 8 * (int64_t)access->number);
}

static inline bool is_wide(fw_dtype dtype) {
    return fw_dtype_bytes(dtype) == 8;
}

static inline lane_values one_vector(asm_value x) {
    return (lane_values){.half = {x}};
}

static inline lane_values two_vectors(asm_value low, asm_value high) {
    return (lane_values){.half = {low, high}};
}

static inline asm_value sized(compiler *c, fw_primitive primitive, bool wide, asm_value x, asm_value y) {
    return fw_asm_apply(&c->a, (fw_action){.primitive = primitive, .is_wide = wide}, x, y, 0);
}

static inline asm_value perform(compiler *c, fw_primitive primitive, asm_value x, asm_value y) {
    return sized(c, primitive, false, x, y);
}

static inline asm_value shifted(compiler *c, fw_primitive shift, bool wide, asm_value x, int count) {
    return count ? fw_asm_apply(&c->a, (fw_action){.primitive = shift, .is_wide = wide, .immediate = count},
                                x, 0, 0)
                 : x;
}

static inline asm_value words(compiler *c, uint32_t bits) {
    return fw_asm_repeat(&c->a, bits, 4);
}

static inline asm_value ramp(compiler *c, int first, int step) {
    int32_t values[FW_MOST_LANES];
    for (int lane = 0; lane < c->lanes; lane++) {
        values[lane] = first + step * lane;
    }
    return fw_asm_constant(&c->a, values);
}

// On general registers.
static inline void general(compiler *c, fw_primitive primitive, int reg, fw_operand x) {
    fw_asm_plain(&c->a, primitive, fw_register(reg), x, 0);
}

static inline void with_number(compiler *c, fw_primitive primitive, int reg, int32_t number) {
    fw_asm_plain(&c->a, primitive, fw_register(reg), (fw_operand){0}, number);
}

static inline void store_general(compiler *c, fw_operand to, int reg) {
    fw_asm_plain(&c->a, FW_DO_STORE_8, to, fw_register(reg), 0);
}

// From the position of the vector loop to the first lane of the current copy.
static inline int lane_offset(const compiler *c) {
    return c->copy * c->lanes;
}

// shape.c
void fw_choose_loop_shape(compiler *c);       // Sets `is_by_rows`, `is_kept` and `copy_count`.
bool fw_may_repeat_points(const compiler *c); // Of its vector loop, but for reductions and work in place.
bool fw_has_reduction(const compiler *c, uint32_t block);
bool fw_sums_in_groups(const compiler *c, const fw_inst *reduce);

// sections.c
void fw_cut_into_sections(compiler *c); // Sets `sections`, and replaces `kernel`.

// moves.c
fw_dtype fw_moved_type(const compiler *c, uint32_t block); // FW_OPAQUE unless the loop only moves elements.
void fw_emit_moves(compiler *c, uint32_t block, fw_dtype dtype, int vectors); // For so many vectors of lanes.

// arithmetic.c
lane_values fw_lanes_constant(compiler *c, fw_dtype dtype, fw_scalar scalar);
lane_values fw_lanes_select(compiler *c, fw_dtype dtype, lane_values mask, lane_values x, lane_values y);
lane_values fw_lanes_arithmetic(compiler *c, fw_op op, fw_dtype from, const lane_values *operands);
lane_values fw_lanes_divide_addresses(compiler *c, fw_op op, const lane_values *operands);
lane_values fw_lanes_reverse(compiler *c, fw_dtype dtype, lane_values x);
lane_values fw_lanes_join(compiler *c, fw_op combine, fw_dtype dtype, lane_values x);

// calls.c
lane_values fw_lanes_call(compiler *c, fw_lane_function *function, fw_op op, fw_dtype to, fw_dtype from,
                          const lane_values *operands);
lane_values fw_lanes_call_if(compiler *c, asm_value mask, fw_op op, fw_dtype to, fw_dtype from,
                             const lane_values *operands); // Only the lanes of the mask are right.

// convert.c
lane_values fw_lanes_widen(compiler *c, fw_primitive conversion, asm_value x);
lane_values fw_lanes_cast(compiler *c, fw_dtype to, fw_dtype from, lane_values x);

// Between a register type and elements as memory holds them, for types narrower than 32 bits.
asm_value fw_lanes_pack(compiler *c, fw_dtype dtype, asm_value x);
asm_value fw_lanes_unpack(compiler *c, fw_dtype dtype, asm_value packed, fw_operand memory);
asm_value fw_lanes_from_copies(compiler *c, fw_dtype dtype,
                               asm_value x); // Each word is filled with its element.

// narrow.c
asm_value fw_lanes_low_words(compiler *c, fw_ref ref, const fw_inst *user);
bool fw_lanes_apply_short(compiler *c, fw_ref ref); // False if the instruction needs all 64 bits.
const bool *fw_find_bf16(fw_context *context, const fw_kernel *kernel);

// pairs.c
bool fw_loads_pairs(const compiler *c, const fw_inst *access);
void fw_point_to_pairs(compiler *c, const fw_inst *access, int reg);
asm_value fw_lanes_load_pairs(compiler *c, const fw_inst *access); // For a full vector.
bool fw_lanes_apply_parity(compiler *c, fw_ref ref); // False unless it tells odd positions from even ones.

// spread.c
const int64_t *fw_lanes_spreads(fw_context *context, const fw_kernel *kernel, int lanes);
int fw_vectors_spanned(const compiler *c, const fw_inst *access); // At most, from its first lane on.

// access.c
lane_values fw_lanes_read(compiler *c, fw_dtype dtype, fw_operand memory);
void fw_lanes_write(compiler *c, fw_dtype dtype, fw_operand memory, lane_values x);
void fw_bind_positions(compiler *c, binding *bound);
lane_values fw_lanes_of(compiler *c, fw_ref ref, const fw_inst *user);
bool fw_is_contiguous(const compiler *c, const fw_inst *access);
void fw_point_to_row(compiler *c, const fw_inst *access, int reg);
fw_operand fw_contiguous_address(compiler *c, fw_ref ref);
asm_value fw_lanes_packed(compiler *c, const fw_inst *access, asm_value x);
lane_values fw_lanes_load(compiler *c, fw_ref ref);
void fw_lanes_store(compiler *c, fw_ref ref);

#endif

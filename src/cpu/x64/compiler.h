// The state of compiling one kernel.
//
// Every value is computed eight lanes at a time, but for an address that is the same in all of them, which is
// one integer in the frame. r14 is the position in the vector loop. rax, rcx and rdx are scratch.
#ifndef FW_CPU_X64_COMPILER_H
#define FW_CPU_X64_COMPILER_H

#include "cpu/x64/assembler.h"

enum { X64_POSITION = R14, X64_LIMIT = R15, X64_MAX_RESERVED = 6 };

// Eight lanes. Those of 64 bits take both halves, and others only the first.
typedef struct {
    x64_value half[2];
} x64_vector;

typedef struct {
    x64_vector vector;
    x64_operand scalar;         // Of an address.
    x64_operand kept;           // The row of a value that later passes read.
    x64_operand accumulator[2]; // Of a reduction: a reserved register, or memory.
    int stream;                 // Of a load or store: the register that points to its row, or 0.
} x64_binding;

typedef struct {
    x64_assembler a;
    const fw_kernel *kernel;
    x64_binding *bindings; // For each instruction.
    const bool *is_kept;
    x64_operand positions[FW_MAX_LOOPS];
    bool in_vector_loop, in_tail;
    x64_value active; // In the tail: the mask of the lanes that count.
} x64_compiler;

#define X64_FRAME(field) x64_memory(RBX, offsetof(fw_frame, field))

static inline x64_operand x64_offset(x64_operand memory, int64_t bytes) {
    memory.offset += (int32_t)bytes;
    return memory;
}

static inline bool x64_is_wide(fw_dtype dtype) {
    return fw_dtype_bytes(dtype) == 8;
}

static inline x64_value x64_op(x64_compiler *c, x64_form form, x64_value x, x64_value y) {
    return fw_x64_apply(&c->a, form, x, y, 0, 0);
}

static inline x64_value x64_with(x64_compiler *c, x64_form form, x64_value x, int immediate) {
    return fw_x64_apply(&c->a, form, x, 0, 0, immediate);
}

static inline x64_value x64_dwords(x64_compiler *c, uint32_t bits) {
    return fw_x64_repeat(&c->a, bits, 4);
}

// arithmetic.c
x64_vector fw_x64_scalar_constant(x64_compiler *c, fw_dtype dtype, fw_scalar scalar);
x64_vector fw_x64_select(x64_compiler *c, fw_dtype dtype, x64_value mask, x64_vector x, x64_vector y);
x64_vector fw_x64_arithmetic(x64_compiler *c, fw_op op, fw_dtype from, const x64_vector *operands);
x64_vector fw_x64_divide_addresses(x64_compiler *c, fw_op op, const x64_vector *operands);
x64_vector fw_x64_across_lanes(x64_compiler *c, fw_op combine, fw_dtype dtype, x64_vector x);
x64_vector fw_x64_call(x64_compiler *c, fw_lane_function *function, fw_op op, fw_dtype to, fw_dtype from,
                       const x64_vector *operands);

// convert.c
x64_vector fw_x64_widen(x64_compiler *c, x64_form form, x64_value x);
x64_value fw_x64_low_words(x64_compiler *c, x64_vector x);
x64_vector fw_x64_cast(x64_compiler *c, fw_dtype to, fw_dtype from, x64_vector x);

// Between a register type and eight elements as memory holds them, for types narrower than 32 bits.
x64_value fw_x64_pack(x64_compiler *c, fw_dtype dtype, x64_value x);
x64_value fw_x64_unpack(x64_compiler *c, fw_dtype dtype, x64_value packed, x64_operand memory);

// access.c
x64_vector fw_x64_load_vector(x64_compiler *c, fw_dtype dtype, x64_operand memory);
void fw_x64_store_vector(x64_compiler *c, fw_dtype dtype, x64_operand memory, x64_vector x);
x64_vector fw_x64_broadcast(x64_compiler *c, x64_operand memory);
x64_vector fw_x64_positions(x64_compiler *c);
x64_vector fw_x64_value_of(x64_compiler *c, fw_ref ref, const fw_inst *user);
bool fw_x64_is_contiguous(const x64_compiler *c, const fw_inst *access);
void fw_x64_row_start(x64_compiler *c, const fw_inst *access, int reg);
x64_vector fw_x64_load(x64_compiler *c, fw_ref ref);
void fw_x64_store(x64_compiler *c, fw_ref ref);

#endif

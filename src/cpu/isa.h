// What an instruction set provides: some seventy primitives, each of which takes it a few instructions.
#ifndef FW_CPU_ISA_H
#define FW_CPU_ISA_H

#include <stdbool.h>
#include <stdint.h>

// Each has a destination `d`, and operands `x`, `y` and `z`. Only the last operand may be memory, or else the
// destination of a store. The destination may be the register of any operand.
typedef enum {
    FW_DO_LABEL = 0, // It has no code, so in a table of primitives it stands for none.

    // A function takes the frame and the constants, and `call` passes the frame to the function that memory
    // points to. That may change every vector register, the scratch registers and the streams.
    FW_DO_ENTER,
    FW_DO_LEAVE,
    FW_DO_CALL,
    FW_DO_JUMP_IF_LESS,
    FW_DO_JUMP_UNLESS_LESS,
    FW_DO_JUMP_UNLESS_GREATER,

    // On general registers, with `d` as the left operand too. A number is the immediate.
    FW_DO_LOAD_1,
    FW_DO_LOAD_2,
    FW_DO_LOAD_4,
    FW_DO_LOAD_8,
    FW_DO_STORE_1,
    FW_DO_STORE_2,
    FW_DO_STORE_4,
    FW_DO_STORE_8,
    FW_DO_SET_NUMBER,
    FW_DO_ADD_NUMBER,
    FW_DO_COMPARE_NUMBER, // With x.
    FW_DO_COMPARE,
    FW_DO_ADDRESS,
    FW_DO_SUM,
    FW_DO_DIFFERENCE,
    FW_DO_PRODUCT,
    FW_DO_LESSER,
    FW_DO_GREATER,
    FW_DO_QUOTIENT, // Of scratch registers A and B, into A. It may change C.
    FW_DO_REMAINDER,

    // The rest are on vectors, with lanes of 32 bits unless the action is wide. A mask has lanes whose bits
    // are all alike. What is less than a whole vector lies in its low part.
    FW_DO_MOVE,
    FW_DO_LOAD_HALF,
    FW_DO_STORE,
    FW_DO_STORE_HALF,
    FW_DO_STORE_QUARTER,
    FW_DO_STORE_FIRST, // Eight bytes.
    FW_DO_STORE_WORD,  // Four.
    FW_DO_LOAD_MASKED, // x is the mask.
    FW_DO_STORE_MASKED,
    FW_DO_BROADCAST_1,
    FW_DO_BROADCAST_2,
    FW_DO_BROADCAST_4,
    FW_DO_BROADCAST_8,
    FW_DO_APPEND_4, // After a broadcast, fills each lane in turn from memory. The immediate has a bit for
    FW_DO_APPEND_8, // each word of that lane.
    FW_DO_FROM_U8,
    FW_DO_FROM_I8,
    FW_DO_FROM_U16,
    FW_DO_FROM_I16,
    FW_DO_FROM_F16,
    FW_DO_TO_U8, // Of values that fit.
    FW_DO_TO_U16,
    FW_DO_TO_F16,
    FW_DO_I32_TO_F32,
    FW_DO_F32_TO_I32,
    FW_DO_I32_TO_I64,
    FW_DO_I32_TO_F64,
    FW_DO_F32_TO_F64,
    FW_DO_F64_TO_F32,
    FW_DO_F64_TO_I32,
    FW_DO_HIGH_HALF,
    FW_DO_JOIN_HALVES,
    FW_DO_LOW_WORDS, // Of the wide lanes of x, and then of y.
    FW_DO_SWAP_4,    // Exchanges neighbouring groups of so many bytes.
    FW_DO_SWAP_8,
    FW_DO_SWAP_16,
    FW_DO_SWAP_32,
    FW_DO_PERMUTE,     // The lanes of y that x numbers, modulo their count. Only sets with masks have it,
    FW_DO_REPEAT_EVEN, // and these, which give both lanes of each pair the first,
    FW_DO_REPEAT_ODD,  // or the second.

    FW_DO_AND,
    FW_DO_AND_NOT, // ~x & y
    FW_DO_OR,
    FW_DO_XOR,
    FW_DO_SELECT, // z where the mask x holds, else y.

    FW_DO_ADD,
    FW_DO_SUB,
    FW_DO_MUL,       // Never wide,
    FW_DO_MIN,       // nor this,
    FW_DO_MAX,       // nor this.
    FW_DO_MUL_WORDS, // The wide product of the unsigned low words.
    FW_DO_EQUAL,
    FW_DO_ABOVE,
    FW_DO_SHIFT_LEFT,    // By the lanes of y, which are unsigned and may be past the width.
    FW_DO_SHIFT_RIGHT,   // Only wide.
    FW_DO_SHIFT_SIGNED,  // Never wide.
    FW_DO_SHIFT_LEFT_BY, // By the immediate.
    FW_DO_SHIFT_RIGHT_BY,
    FW_DO_SHIFT_SIGNED_BY, // Never wide.

    FW_DO_FADD,
    FW_DO_FSUB,
    FW_DO_FMUL,
    FW_DO_FDIV,
    FW_DO_FMIN, // NaN if y is. If only x is, then NaN or y.
    FW_DO_FMAX,
    FW_DO_FMA, // x * y + z
    FW_DO_SQRT,
    FW_DO_FLOOR,
    FW_DO_CEIL,
    FW_DO_TRUNC,
    FW_DO_ROUND,
    FW_DO_FEQ,
    FW_DO_FNE,
    FW_DO_FLT,
    FW_DO_FLE,
    FW_PRIMITIVE_COUNT
} fw_primitive;

// General registers, by their roles. A stream points to a row of a buffer.
enum {
    FW_FRAME,
    FW_CONSTANTS,
    FW_POSITION,
    FW_LIMIT,
    FW_SCRATCH_A,
    FW_SCRATCH_B,
    FW_SCRATCH_C,
    FW_FIRST_STREAM // How many those are. The streams follow.
};
enum { FW_STREAMS = 8, FW_GENERAL_REGISTERS = FW_FIRST_STREAM + FW_STREAMS };
enum { FW_MOST_VECTOR_REGISTERS = 32, FW_LONGEST_ACTION = 160 };

static inline bool fw_is_on_vectors(fw_primitive primitive) {
    switch (primitive) {
    case FW_DO_LABEL:
    case FW_DO_ENTER:
    case FW_DO_LEAVE:
    case FW_DO_CALL:
    case FW_DO_JUMP_IF_LESS:
    case FW_DO_JUMP_UNLESS_LESS:
    case FW_DO_JUMP_UNLESS_GREATER:
    case FW_DO_LOAD_1:
    case FW_DO_LOAD_2:
    case FW_DO_LOAD_4:
    case FW_DO_LOAD_8:
    case FW_DO_STORE_1:
    case FW_DO_STORE_2:
    case FW_DO_STORE_4:
    case FW_DO_STORE_8:
    case FW_DO_SET_NUMBER:
    case FW_DO_ADD_NUMBER:
    case FW_DO_COMPARE_NUMBER:
    case FW_DO_COMPARE:
    case FW_DO_ADDRESS:
    case FW_DO_SUM:
    case FW_DO_DIFFERENCE:
    case FW_DO_PRODUCT:
    case FW_DO_LESSER:
    case FW_DO_GREATER:
    case FW_DO_QUOTIENT:
    case FW_DO_REMAINDER: return false;
    default: return true;
    }
}

static inline bool fw_is_jump(fw_primitive primitive) {
    return primitive == FW_DO_JUMP_IF_LESS || primitive == FW_DO_JUMP_UNLESS_LESS ||
           primitive == FW_DO_JUMP_UNLESS_GREATER;
}

// A register, or the memory at `base + index * scale + offset`. A scale of 0 means no index.
typedef struct {
    bool is_memory;
    uint8_t base, index, scale;
    int32_t offset;
} fw_operand;

static inline fw_operand fw_register(int number) {
    return (fw_operand){.base = (uint8_t)number};
}

static inline fw_operand fw_memory(int base, int64_t offset) {
    return (fw_operand){.is_memory = true, .base = (uint8_t)base, .offset = (int32_t)offset};
}

static inline fw_operand fw_indexed(int base, int index, int scale, int64_t offset) {
    return (fw_operand){true, (uint8_t)base, (uint8_t)index, (uint8_t)scale, (int32_t)offset};
}

typedef struct {
    fw_primitive primitive;
    bool is_wide;
    int32_t immediate;
    fw_operand d, operands[3];
} fw_action;

typedef struct {
    int vector_bytes;
    int vector_registers; // Those that are not its own scratch.
    bool has_masks;       // For loads and stores.

    // Returns how many bytes it wrote.
    int (*emit)(const fw_action *action, uint8_t *out);

    // Aims the jump whose code ends here, at so many bytes past that end.
    void (*aim)(uint8_t *end, int32_t distance);

    // Writes the unwind data of FW_DO_ENTER, if the system reads any, and returns how many bytes. It may be
    // NULL.
    int (*describe_prologue)(uint8_t *out);
} fw_isa;

extern const fw_isa fw_isa_avx2, fw_isa_avx512, fw_isa_neon;

#endif

// The primitives as AArch64 instructions. An operand in memory goes through a scratch register.
#include "cpu/arm64/encode.h"
#include "cpu/isa.h"

#include <stdlib.h>
#include <string.h>

enum { LONGEST_EXPANSION = 4, GIVEN = -1, ALL_BUT_SEVEN = -2 };

// Of general and of vector registers alike: `t` is for expansions, and `u` for an operand from memory.
enum { GENERAL_T = 15, GENERAL_U = 16, ADDRESS = 17, LINK = 30, STACK = 31, VECTOR_T = 30, VECTOR_U = 31 };

// One instruction. Its registers, in the order of its syntax, are letters: d, x, y and z of the action, t and
// u.
typedef struct {
    arm64_form form, wide_form; // The latter only if it differs.
    const char *operands;
    int immediate; // Or GIVEN by the action, or ALL_BUT_SEVEN bits of a lane.
} instruction;

typedef struct {
    arm64_form access; // That loads its operand or stores its result, if that is less than a register.
    instruction steps[LONGEST_EXPANSION];
} expansion;

#define ONE(form, operands, immediate) {ARM64_##form, 0, operands, immediate}
#define SIZED(stem, operands, immediate) {ARM64_##stem##_4S, ARM64_##stem##_2D, operands, immediate}
#define WHOLE(...)      \
    {                   \
        0, {            \
            __VA_ARGS__ \
        }               \
    }
#define PART(access, ...) \
    {                     \
        ARM64_##access, { \
            __VA_ARGS__   \
        }                 \
    }
#define ONLY(form) {.access = ARM64_##form}

// A shift reads one signed byte of its count, so that is cut down to 127 first.
#define CLAMPED_COUNT SIZED(UQSHL, "ty", ALL_BUT_SEVEN), SIZED(USHR, "tt", ALL_BUT_SEVEN)

static const expansion expansions[FW_PRIMITIVE_COUNT] = {
    [FW_DO_CALL] = WHOLE(ONE(BLR, "x", 0)),
    [FW_DO_JUMP_IF_LESS] = WHOLE(ONE(SKIP_IF_GE, "", 0), ONE(B, "", 0)),
    [FW_DO_JUMP_UNLESS_LESS] = WHOLE(ONE(SKIP_IF_LT, "", 0), ONE(B, "", 0)),
    [FW_DO_JUMP_UNLESS_GREATER] = WHOLE(ONE(SKIP_IF_GT, "", 0), ONE(B, "", 0)),
    [FW_DO_LOAD_1] = ONLY(LDRB),
    [FW_DO_LOAD_2] = ONLY(LDRH),
    [FW_DO_LOAD_4] = ONLY(LDR_W),
    [FW_DO_LOAD_8] = ONLY(LDR_X),
    [FW_DO_STORE_1] = ONLY(STRB),
    [FW_DO_STORE_2] = ONLY(STRH),
    [FW_DO_STORE_4] = ONLY(STR_W),
    [FW_DO_STORE_8] = ONLY(STR_X),
    [FW_DO_SET_NUMBER] = WHOLE(ONE(MOVZ, "d", GIVEN)),
    [FW_DO_COMPARE_NUMBER] = WHOLE(ONE(CMP_NUMBER, "x", GIVEN)),
    [FW_DO_COMPARE] = WHOLE(ONE(CMP, "dx", 0)),
    [FW_DO_ADDRESS] = ONLY(ADD_NUMBER),
    [FW_DO_SUM] = WHOLE(ONE(ADD, "ddx", 0)),
    [FW_DO_DIFFERENCE] = WHOLE(ONE(SUB, "ddx", 0)),
    [FW_DO_PRODUCT] = WHOLE(ONE(MUL, "ddx", 0)),
    [FW_DO_LESSER] = WHOLE(ONE(CMP, "dx", 0), ONE(CSEL_LT, "ddx", 0)),
    [FW_DO_GREATER] = WHOLE(ONE(CMP, "dx", 0), ONE(CSEL_GT, "ddx", 0)),
    [FW_DO_QUOTIENT] = WHOLE(ONE(SDIV, "ddx", 0)),
    [FW_DO_REMAINDER] = WHOLE(ONE(SDIV, "tdx", 0), ONE(MUL, "ttx", 0), ONE(SUB, "ddt", 0)),

    [FW_DO_MOVE] = ONLY(LDR_Q),
    [FW_DO_LOAD_HALF] = ONLY(LDR_D),
    [FW_DO_STORE] = ONLY(STR_Q),
    [FW_DO_STORE_HALF] = ONLY(STR_D),
    [FW_DO_STORE_QUARTER] = ONLY(STR_S),
    [FW_DO_STORE_FIRST] = ONLY(STR_D),
    [FW_DO_STORE_WORD] = ONLY(STR_S),
    [FW_DO_BROADCAST_1] = PART(LDR_B, ONE(DUP_16B, "dx", 0)),
    [FW_DO_BROADCAST_2] = PART(LDR_H, ONE(DUP_8H, "dx", 0)),
    [FW_DO_BROADCAST_4] = PART(LDR_S, ONE(DUP_4S, "dx", 0)),
    [FW_DO_BROADCAST_8] = PART(LDR_D, ONE(DUP_2D, "dx", 0)),
    [FW_DO_APPEND_4] = PART(LDR_S, ONE(EXT, "dxy", 4)),
    [FW_DO_APPEND_8] = PART(LDR_D, ONE(EXT, "dxy", 8)),
    [FW_DO_FROM_U8] = PART(LDR_S, ONE(UXTL_8H, "dx", 0), ONE(UXTL_4S, "dd", 0)),
    [FW_DO_FROM_I8] = PART(LDR_S, ONE(SXTL_8H, "dx", 0), ONE(SXTL_4S, "dd", 0)),
    [FW_DO_FROM_U16] = PART(LDR_D, ONE(UXTL_4S, "dx", 0)),
    [FW_DO_FROM_I16] = PART(LDR_D, ONE(SXTL_4S, "dx", 0)),
    [FW_DO_FROM_F16] = PART(LDR_D, ONE(FCVTL_4S, "dx", 0)),
    [FW_DO_TO_U8] = WHOLE(ONE(XTN_4H, "dx", 0), ONE(XTN_8B, "dd", 0)),
    [FW_DO_TO_U16] = WHOLE(ONE(XTN_4H, "dx", 0)),
    [FW_DO_TO_F16] = WHOLE(ONE(FCVTN_4H, "dx", 0)),
    [FW_DO_I32_TO_F32] = WHOLE(ONE(SCVTF_4S, "dx", 0)),
    [FW_DO_F32_TO_I32] = WHOLE(ONE(FCVTZS_4S, "dx", 0)),
    [FW_DO_I32_TO_I64] = WHOLE(ONE(SXTL_2D, "dx", 0)),
    [FW_DO_I32_TO_F64] = WHOLE(ONE(SXTL_2D, "dx", 0), ONE(SCVTF_2D, "dd", 0)),
    [FW_DO_F32_TO_F64] = WHOLE(ONE(FCVTL_2D, "dx", 0)),
    [FW_DO_F64_TO_F32] = WHOLE(ONE(FCVTN_2S, "dx", 0)),
    [FW_DO_F64_TO_I32] = WHOLE(ONE(FCVTZS_2D, "dx", 0), ONE(SQXTN_2S, "dd", 0)),
    [FW_DO_HIGH_HALF] = WHOLE(ONE(EXT, "dxx", 8)),
    [FW_DO_JOIN_HALVES] = WHOLE(ONE(ZIP1, "dxy", 0)),
    [FW_DO_LOW_WORDS] = WHOLE(ONE(UZP1, "dxy", 0)),
    [FW_DO_SWAP_4] = WHOLE(ONE(REV64, "dx", 0)),
    [FW_DO_SWAP_8] = WHOLE(ONE(EXT, "dxx", 8)),

    [FW_DO_AND] = WHOLE(ONE(AND, "dxy", 0)),
    [FW_DO_AND_NOT] = WHOLE(ONE(BIC, "dyx", 0)),
    [FW_DO_OR] = WHOLE(ONE(ORR, "dxy", 0)),
    [FW_DO_XOR] = WHOLE(ONE(EOR, "dxy", 0)),
    [FW_DO_SELECT] = WHOLE(ONE(ORR, "txx", 0), ONE(BSL, "tzy", 0), ONE(ORR, "dtt", 0)),

    [FW_DO_ADD] = WHOLE(SIZED(ADD, "dxy", 0)),
    [FW_DO_SUB] = WHOLE(SIZED(SUB, "dxy", 0)),
    [FW_DO_MUL] = WHOLE(ONE(MUL_4S, "dxy", 0)),
    [FW_DO_MIN] = WHOLE(ONE(SMIN_4S, "dxy", 0)),
    [FW_DO_MAX] = WHOLE(ONE(SMAX_4S, "dxy", 0)),
    [FW_DO_MUL_WORDS] = WHOLE(ONE(XTN_2S, "tx", 0), ONE(XTN_2S, "uy", 0), ONE(UMULL, "dtu", 0)),
    [FW_DO_EQUAL] = WHOLE(SIZED(CMEQ, "dxy", 0)),
    [FW_DO_ABOVE] = WHOLE(SIZED(CMGT, "dxy", 0)),
    [FW_DO_SHIFT_LEFT] = WHOLE(CLAMPED_COUNT, SIZED(USHL, "dxt", 0)),
    [FW_DO_SHIFT_RIGHT] = WHOLE(CLAMPED_COUNT, SIZED(NEG, "tt", 0), SIZED(USHL, "dxt", 0)),
    [FW_DO_SHIFT_SIGNED] = WHOLE(CLAMPED_COUNT, SIZED(NEG, "tt", 0), SIZED(SSHL, "dxt", 0)),
    [FW_DO_SHIFT_LEFT_BY] = WHOLE(SIZED(SHL, "dx", GIVEN)),
    [FW_DO_SHIFT_RIGHT_BY] = WHOLE(SIZED(USHR, "dx", GIVEN)),
    [FW_DO_SHIFT_SIGNED_BY] = WHOLE(ONE(SSHR_4S, "dx", GIVEN)),

    [FW_DO_FADD] = WHOLE(SIZED(FADD, "dxy", 0)),
    [FW_DO_FSUB] = WHOLE(SIZED(FSUB, "dxy", 0)),
    [FW_DO_FMUL] = WHOLE(SIZED(FMUL, "dxy", 0)),
    [FW_DO_FDIV] = WHOLE(SIZED(FDIV, "dxy", 0)),
    [FW_DO_FMIN] = WHOLE(SIZED(FMIN, "dxy", 0)),
    [FW_DO_FMAX] = WHOLE(SIZED(FMAX, "dxy", 0)),
    [FW_DO_FMA] = WHOLE(ONE(ORR, "uzz", 0), SIZED(FMLA, "uxy", 0), ONE(ORR, "duu", 0)),
    [FW_DO_SQRT] = WHOLE(SIZED(FSQRT, "dx", 0)),
    [FW_DO_FLOOR] = WHOLE(SIZED(FRINTM, "dx", 0)),
    [FW_DO_CEIL] = WHOLE(SIZED(FRINTP, "dx", 0)),
    [FW_DO_TRUNC] = WHOLE(SIZED(FRINTZ, "dx", 0)),
    [FW_DO_ROUND] = WHOLE(SIZED(FRINTN, "dx", 0)),
    [FW_DO_FEQ] = WHOLE(SIZED(FCMEQ, "dxy", 0)),
    [FW_DO_FNE] = WHOLE(SIZED(FCMEQ, "dxy", 0), ONE(MVN, "dd", 0)),
    [FW_DO_FLT] = WHOLE(SIZED(FCMGT, "dyx", 0)),
    [FW_DO_FLE] = WHOLE(SIZED(FCMGE, "dyx", 0)),
};

static const expansion multiply_add_in_place = WHOLE(SIZED(FMLA, "dxy", 0));

// The first four are preserved by a call, as is the link.
static const uint8_t generals[FW_GENERAL_REGISTERS] = {[FW_FRAME] = 19,
                                                       [FW_CONSTANTS] = 20,
                                                       [FW_POSITION] = 21,
                                                       [FW_LIMIT] = 22,
                                                       [FW_SCRATCH_A] = 0,
                                                       [FW_SCRATCH_B] = 1,
                                                       [FW_SCRATCH_C] = 2,
                                                       [FW_FIRST_STREAM] = 3,
                                                       4,
                                                       5,
                                                       6,
                                                       7,
                                                       8,
                                                       9,
                                                       10};
static const uint8_t preserved[] = {19, 20, 21, 22, LINK};

static uint8_t *put(uint8_t *at, arm64_instruction made) {
    uint32_t word = fw_arm64_encode(&made);
    bool moves_nothing = made.form == ARM64_ORR && made.d == made.n && made.d == made.m;
    memcpy(at, &word, sizeof word);
    return moves_nothing ? at : at + sizeof word;
}

static uint8_t *put_access(uint8_t *at, arm64_form form, int reg, fw_operand memory) {
    int base = generals[memory.base];
    if (!fw_arm64_reaches(form, memory.offset)) {
        at = put(at, (arm64_instruction){ARM64_MOVZ, ADDRESS, 0, 0, memory.offset});
        at = put(at, (arm64_instruction){ARM64_MOVK, ADDRESS, 0, 0, memory.offset >> 16});
        at = put(at, (arm64_instruction){ARM64_ADD, ADDRESS, base, ADDRESS, 0});
        base = ADDRESS;
        memory.offset = 0;
    }
    if (memory.scale) {
        at = put(at, (arm64_instruction){ARM64_ADD, ADDRESS, base, generals[memory.index],
                                         __builtin_ctz(memory.scale)});
        base = ADDRESS;
    }
    return put(at, (arm64_instruction){form, reg, base, 0, memory.offset});
}

// Vector registers 8 to 15 go unused, since a function would have to preserve them.
static int register_of(const fw_action *action, char letter) {
    bool is_vector = fw_is_on_vectors(action->primitive);
    if (letter == 't') {
        return is_vector ? VECTOR_T : GENERAL_T;
    }
    const fw_operand *operand = letter >= 'x' ? &action->operands[letter - 'x'] : &action->d;
    if (letter == 'u' || operand->is_memory) {
        return is_vector ? VECTOR_U : GENERAL_U;
    }
    return is_vector ? operand->base + (operand->base >= 8) * 8 : generals[operand->base];
}

static uint8_t *put_step(uint8_t *at, const fw_action *action, const instruction *step) {
    arm64_instruction made = {.form = action->is_wide && step->wide_form ? step->wide_form : step->form,
                              .immediate = step->immediate};
    if (step->immediate < 0) {
        made.immediate = step->immediate == GIVEN ? action->immediate : (32 << action->is_wide) - 7;
    }
    const char *field = fw_arm64_describe(made.form)->syntax;
    for (const char *letter = step->operands; *letter; letter++) {
        field = strchr(field, '%') + 1;
        int *of_source = *field == 'n' ? &made.n : &made.m;
        *(*field == 'd' ? &made.d : of_source) = register_of(action, *letter);
    }
    return put(at, made);
}

static uint8_t *put_linkage(uint8_t *at, bool enters) {
    enum { STACK_BYTES = (sizeof preserved + 1) / 2 * 16 };
    at = enters ? put(at, (arm64_instruction){ARM64_SUB_NUMBER, STACK, STACK, 0, STACK_BYTES}) : at;
    for (int n = 0; n < (int)sizeof preserved; n++) {
        at = put(at, (arm64_instruction){enters ? ARM64_STR_X : ARM64_LDR_X, preserved[n], STACK, 0, 8 * n});
    }
    if (enters) {
        at = put(at, (arm64_instruction){ARM64_MOV, generals[FW_FRAME], 0, 0, 0});
        return put(at, (arm64_instruction){ARM64_MOV, generals[FW_CONSTANTS], 0, 1, 0});
    }
    at = put(at, (arm64_instruction){ARM64_ADD_NUMBER, STACK, STACK, 0, STACK_BYTES});
    return put(at, (arm64_instruction){.form = ARM64_RET});
}

static uint8_t *put_move(uint8_t *at, const fw_action *action, arm64_form access) {
    int to = register_of(action, 'd');
    int from = register_of(action, 'x');
    if (action->d.is_memory || action->operands[0].is_memory) {
        return action->d.is_memory ? put_access(at, access, from, action->d)
                                   : put_access(at, access, to, action->operands[0]);
    }
    return put(at, fw_is_on_vectors(action->primitive) ? (arm64_instruction){ARM64_ORR, to, from, from, 0}
                                                       : (arm64_instruction){ARM64_MOV, to, 0, from, 0});
}

static uint8_t *put_action(uint8_t *at, const fw_action *action) {
    const expansion *way = &expansions[action->primitive];
    int d = register_of(action, 'd');
    switch (action->primitive) {
    case FW_DO_ENTER:
    case FW_DO_LEAVE: return put_linkage(at, action->primitive == FW_DO_ENTER);
    case FW_DO_ADD_NUMBER:
        return put(at, (arm64_instruction){action->immediate < 0 ? ARM64_SUB_NUMBER : ARM64_ADD_NUMBER, d, d,
                                           0, abs(action->immediate)});
    case FW_DO_CALL: at = put(at, (arm64_instruction){ARM64_MOV, 0, 0, generals[FW_FRAME], 0}); break;
    case FW_DO_FMA: way = d == register_of(action, 'z') ? &multiply_add_in_place : way; break;
    default: break;
    }
    if (!way->steps[0].form) {
        return put_move(at, action, way->access);
    }
    arm64_form whole = fw_is_on_vectors(action->primitive) ? ARM64_LDR_Q : ARM64_LDR_X;
    for (int n = 0; n < 3; n++) {
        if (action->operands[n].is_memory) {
            at = put_access(at, way->access ? way->access : whole, register_of(action, 'u'),
                            action->operands[n]);
        }
    }
    for (int n = 0; n < LONGEST_EXPANSION && way->steps[n].form; n++) {
        at = put_step(at, action, &way->steps[n]);
    }
    return at;
}

static int emit(const fw_action *action, uint8_t *out) {
    return (int)(put_action(out, action) - out);
}

static void aim(uint8_t *end, int32_t distance) {
    put(end - 4, (arm64_instruction){.form = ARM64_B, .immediate = distance + 4});
}

const fw_isa fw_isa_neon = {16, 22, false, emit, aim, NULL};

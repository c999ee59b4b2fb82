// The primitives as x86-64 instructions, for AVX2 and for AVX-512.
#include "cpu/x64/encode.h"
#include "cpu/x64/linkage.h"

#include <string.h>

enum { LONGEST_EXPANSION = 4, GIVEN = -1, MASK_REGISTER = 1 };
enum { SWAP_NEIGHBOURS = 0xb1, SWAP_PAIRS = 0x4e, EVEN_WORDS = 0x88, IN_ORDER = 0xd8 };
enum { FIRST_OF_PAIRS = 0xa0, SECOND_OF_PAIRS = 0xf5 };

// One instruction. Its operands, in the form's order, are letters: d, x, y and z of the action, t for the
// scratch vector, k for the mask register, and c for scratch register C.
typedef struct {
    x64_form form, wide_form; // The latter only if it differs.
    const char *operands;
    int immediate; // Or GIVEN, by the action.
} instruction;

typedef instruction expansion[LONGEST_EXPANSION];

#define ONE(form, operands, immediate) {X64_##form, 0, operands, immediate}
#define SIZED(form, wide_form, operands, immediate) {X64_##form, X64_##wide_form, operands, immediate}
#define OF_FLOATS(stem, operands, immediate) SIZED(stem##PS, stem##PD, operands, immediate)
#define OF_INTEGERS(stem, operands, immediate) SIZED(stem##D, stem##Q, operands, immediate)
#define MASK_TO_LANES OF_INTEGERS(VPMOVM2, "dk", 0)
#define LANES_TO_MASK ONE(VPMOVD2M, "kx", 0)

static const expansion avx2[FW_PRIMITIVE_COUNT] = {
    [FW_DO_CALL] = {ONE(VZEROUPPER, "", 0), ONE(CALL, "x", 0)},
    [FW_DO_JUMP_IF_LESS] = {ONE(JL, "", 0)},
    [FW_DO_JUMP_UNLESS_LESS] = {ONE(JGE, "", 0)},
    [FW_DO_JUMP_UNLESS_GREATER] = {ONE(JLE, "", 0)},
    [FW_DO_LOAD_1] = {ONE(LOAD8, "dx", 0)},
    [FW_DO_LOAD_2] = {ONE(LOAD16, "dx", 0)},
    [FW_DO_LOAD_4] = {ONE(LOAD32, "dx", 0)},
    [FW_DO_LOAD_8] = {ONE(LOAD64, "dx", 0)},
    [FW_DO_STORE_1] = {ONE(STORE8, "dx", 0)},
    [FW_DO_STORE_2] = {ONE(STORE16, "dx", 0)},
    [FW_DO_STORE_4] = {ONE(STORE32, "dx", 0)},
    [FW_DO_STORE_8] = {ONE(STORE64, "dx", 0)},
    [FW_DO_SET_NUMBER] = {ONE(SET, "d", GIVEN)},
    [FW_DO_ADD_NUMBER] = {ONE(ADD_NUMBER, "d", GIVEN)},
    [FW_DO_COMPARE_NUMBER] = {ONE(CMP_NUMBER, "x", GIVEN)},
    [FW_DO_COMPARE] = {ONE(CMP, "dx", 0)},
    [FW_DO_ADDRESS] = {ONE(LEA, "dx", 0)},
    [FW_DO_SUM] = {ONE(ADD, "dx", 0)},
    [FW_DO_DIFFERENCE] = {ONE(SUB, "dx", 0)},
    [FW_DO_PRODUCT] = {ONE(IMUL, "dx", 0)},
    [FW_DO_LESSER] = {ONE(CMP, "dx", 0), ONE(CMOVG, "dx", 0)},
    [FW_DO_GREATER] = {ONE(CMP, "dx", 0), ONE(CMOVL, "dx", 0)},
    [FW_DO_QUOTIENT] = {ONE(CQO, "", 0), ONE(IDIV, "x", 0)},
    [FW_DO_REMAINDER] = {ONE(CQO, "", 0), ONE(IDIV, "x", 0), ONE(LOAD64, "dc", 0)},

    [FW_DO_MOVE] = {ONE(VLOAD, "dx", 0)},
    [FW_DO_LOAD_HALF] = {ONE(VLOAD_HALF, "dx", 0)},
    [FW_DO_STORE] = {ONE(VSTORE, "dx", 0)},
    [FW_DO_STORE_HALF] = {ONE(VSTORE_HALF, "dx", 0)},
    [FW_DO_STORE_QUARTER] = {ONE(VMOVQ, "dx", 0)},
    [FW_DO_STORE_FIRST] = {ONE(VMOVQ, "dx", 0)},
    [FW_DO_STORE_WORD] = {ONE(VMOVD, "dx", 0)},
    [FW_DO_LOAD_MASKED] = {ONE(VMASKMOV_LOAD, "dxy", 0)},
    [FW_DO_STORE_MASKED] = {ONE(VMASKMOV_STORE, "dxy", 0)},
    [FW_DO_BROADCAST_1] = {ONE(VPBROADCASTB, "dx", 0)},
    [FW_DO_BROADCAST_2] = {ONE(VPBROADCASTW, "dx", 0)},
    [FW_DO_BROADCAST_4] = {ONE(VPBROADCASTD, "dx", 0)},
    [FW_DO_BROADCAST_8] = {ONE(VPBROADCASTQ, "dx", 0)},
    [FW_DO_APPEND_4] = {ONE(VPBROADCASTD, "ty", 0), ONE(VBLENDPS, "dxt", GIVEN)},
    [FW_DO_APPEND_8] = {ONE(VPBROADCASTQ, "ty", 0), ONE(VBLENDPS, "dxt", GIVEN)},
    [FW_DO_FROM_U8] = {ONE(VPMOVZXBD, "dx", 0)},
    [FW_DO_FROM_I8] = {ONE(VPMOVSXBD, "dx", 0)},
    [FW_DO_FROM_U16] = {ONE(VPMOVZXWD, "dx", 0)},
    [FW_DO_FROM_I16] = {ONE(VPMOVSXWD, "dx", 0)},
    [FW_DO_FROM_F16] = {ONE(VCVTPH2PS, "dx", 0)},
    [FW_DO_TO_U8] = {ONE(VEXTRACTF128, "tx", 1), ONE(VPACKUSDW, "dxt", 0), ONE(VPACKUSWB, "ddd", 0)},
    [FW_DO_TO_U16] = {ONE(VEXTRACTF128, "tx", 1), ONE(VPACKUSDW, "dxt", 0)},
    [FW_DO_TO_F16] = {ONE(VCVTPS2PH, "dx", 0)},
    [FW_DO_I32_TO_F32] = {ONE(VCVTDQ2PS, "dx", 0)},
    [FW_DO_F32_TO_I32] = {ONE(VCVTTPS2DQ, "dx", 0)},
    [FW_DO_I32_TO_I64] = {ONE(VPMOVSXDQ, "dx", 0)},
    [FW_DO_I32_TO_F64] = {ONE(VCVTDQ2PD, "dx", 0)},
    [FW_DO_F32_TO_F64] = {ONE(VCVTPS2PD, "dx", 0)},
    [FW_DO_F64_TO_F32] = {ONE(VCVTPD2PS, "dx", 0)},
    [FW_DO_F64_TO_I32] = {ONE(VCVTTPD2DQ, "dx", 0)},
    [FW_DO_HIGH_HALF] = {ONE(VEXTRACTF128, "dx", 1)},
    [FW_DO_JOIN_HALVES] = {ONE(VINSERTF128, "dxy", 1)},
    [FW_DO_LOW_WORDS] = {ONE(VSHUFPS, "dxy", EVEN_WORDS), ONE(VPERMQ, "dd", IN_ORDER)},
    [FW_DO_SWAP_4] = {ONE(VSHUFPS, "dxx", SWAP_NEIGHBOURS)},
    [FW_DO_SWAP_8] = {ONE(VSHUFPS, "dxx", SWAP_PAIRS)},
    [FW_DO_SWAP_16] = {ONE(VPERMQ, "dx", SWAP_PAIRS)},
    [FW_DO_REPEAT_EVEN] = {ONE(VSHUFPS, "dxx", FIRST_OF_PAIRS)},
    [FW_DO_REPEAT_ODD] = {ONE(VSHUFPS, "dxx", SECOND_OF_PAIRS)},
    [FW_DO_PERMUTE] = {ONE(VPERMD, "dxy", 0)},

    [FW_DO_AND] = {ONE(VANDPS, "dxy", 0)},
    [FW_DO_AND_NOT] = {ONE(VANDNPS, "dxy", 0)},
    [FW_DO_OR] = {ONE(VORPS, "dxy", 0)},
    [FW_DO_XOR] = {ONE(VXORPS, "dxy", 0)},
    [FW_DO_SELECT] = {ONE(VBLENDVPS, "dyzx", 0)},

    [FW_DO_ADD] = {OF_INTEGERS(VPADD, "dxy", 0)},
    [FW_DO_SUB] = {OF_INTEGERS(VPSUB, "dxy", 0)},
    [FW_DO_MUL] = {ONE(VPMULLD, "dxy", 0)},
    [FW_DO_MIN] = {ONE(VPMINSD, "dxy", 0)},
    [FW_DO_MAX] = {ONE(VPMAXSD, "dxy", 0)},
    [FW_DO_MUL_WORDS] = {ONE(VPMULUDQ, "dxy", 0)},
    [FW_DO_EQUAL] = {OF_INTEGERS(VPCMPEQ, "dxy", 0)},
    [FW_DO_ABOVE] = {OF_INTEGERS(VPCMPGT, "dxy", 0)},
    [FW_DO_SHIFT_LEFT] = {OF_INTEGERS(VPSLLV, "dxy", 0)},
    [FW_DO_SHIFT_RIGHT] = {ONE(VPSRLVQ, "dxy", 0)},
    [FW_DO_SHIFT_SIGNED] = {ONE(VPSRAVD, "dxy", 0)},
    [FW_DO_SHIFT_LEFT_BY] = {OF_INTEGERS(VPSLL, "dx", GIVEN)},
    [FW_DO_SHIFT_RIGHT_BY] = {OF_INTEGERS(VPSRL, "dx", GIVEN)},
    [FW_DO_SHIFT_SIGNED_BY] = {ONE(VPSRAD, "dx", GIVEN)},

    [FW_DO_FADD] = {OF_FLOATS(VADD, "dxy", 0)},
    [FW_DO_FSUB] = {OF_FLOATS(VSUB, "dxy", 0)},
    [FW_DO_FMUL] = {OF_FLOATS(VMUL, "dxy", 0)},
    [FW_DO_FDIV] = {OF_FLOATS(VDIV, "dxy", 0)},
    [FW_DO_FMIN] = {OF_FLOATS(VMIN, "dxy", 0)},
    [FW_DO_FMAX] = {OF_FLOATS(VMAX, "dxy", 0)},
    [FW_DO_SQRT] = {OF_FLOATS(VSQRT, "dx", 0)},
    [FW_DO_FLOOR] = {OF_FLOATS(VROUND, "dx", 9)},
    [FW_DO_CEIL] = {OF_FLOATS(VROUND, "dx", 10)},
    [FW_DO_TRUNC] = {OF_FLOATS(VROUND, "dx", 11)},
    [FW_DO_ROUND] = {OF_FLOATS(VROUND, "dx", 8)},
    [FW_DO_FEQ] = {OF_FLOATS(VCMP, "dxy", 0)},
    [FW_DO_FNE] = {OF_FLOATS(VCMP, "dxy", 4)},
    [FW_DO_FLT] = {OF_FLOATS(VCMP, "dxy", 1)},
    [FW_DO_FLE] = {OF_FLOATS(VCMP, "dxy", 2)},
};

// Where it differs by more than the length of a vector.
static const expansion avx512[FW_PRIMITIVE_COUNT] = {
    [FW_DO_STORE_QUARTER] = {ONE(VSTORE_QUARTER, "dx", 0)},
    [FW_DO_LOAD_MASKED] = {LANES_TO_MASK, ONE(VLOAD_MASKED, "dy", 0)},
    [FW_DO_STORE_MASKED] = {LANES_TO_MASK, ONE(VSTORE_MASKED, "dy", 0)},
    [FW_DO_APPEND_4] = {ONE(VPBROADCASTD, "ty", 0), ONE(VALIGND, "dtx", 1)},
    [FW_DO_APPEND_8] = {ONE(VPBROADCASTQ, "ty", 0), ONE(VALIGND, "dtx", 2)},
    [FW_DO_TO_U8] = {ONE(VPMOVDB, "dx", 0)},
    [FW_DO_TO_U16] = {ONE(VPMOVDW, "dx", 0)},
    [FW_DO_HIGH_HALF] = {ONE(VEXTRACTF32X8, "dx", 1)},
    [FW_DO_JOIN_HALVES] = {ONE(VINSERTF32X8, "dxy", 1)},
    [FW_DO_LOW_WORDS] = {ONE(VLOAD, "ty", 0), ONE(VPMOVQD, "tt", 0), ONE(VPMOVQD, "dx", 0),
                         ONE(VINSERTF32X8, "ddt", 1)},
    [FW_DO_SWAP_16] = {ONE(VSHUFF32X4, "dxx", SWAP_NEIGHBOURS)},
    [FW_DO_SWAP_32] = {ONE(VSHUFF32X4, "dxx", SWAP_PAIRS)},
    [FW_DO_SELECT] = {LANES_TO_MASK, ONE(VBLENDMPS, "dyz", 0)},
    [FW_DO_EQUAL] = {OF_INTEGERS(KCMPEQ, "kxy", 0), MASK_TO_LANES},
    [FW_DO_ABOVE] = {OF_INTEGERS(KCMPGT, "kxy", 0), MASK_TO_LANES},
    [FW_DO_FLOOR] = {OF_FLOATS(VRNDSCALE, "dx", 9)},
    [FW_DO_CEIL] = {OF_FLOATS(VRNDSCALE, "dx", 10)},
    [FW_DO_TRUNC] = {OF_FLOATS(VRNDSCALE, "dx", 11)},
    [FW_DO_ROUND] = {OF_FLOATS(VRNDSCALE, "dx", 8)},
    [FW_DO_FEQ] = {OF_FLOATS(KCMP, "kxy", 0), MASK_TO_LANES},
    [FW_DO_FNE] = {OF_FLOATS(KCMP, "kxy", 4), MASK_TO_LANES},
    [FW_DO_FLT] = {OF_FLOATS(KCMP, "kxy", 1), MASK_TO_LANES},
    [FW_DO_FLE] = {OF_FLOATS(KCMP, "kxy", 2), MASK_TO_LANES},
};

// A multiply-add overwrites an operand. These are for a destination that is z, x, y, and none of them.
static const expansion multiply_adds[] = {{OF_FLOATS(VFMADD231, "dxy", 0)},
                                          {OF_FLOATS(VFMADD213, "dyz", 0)},
                                          {OF_FLOATS(VFMADD213, "dxz", 0)},
                                          {ONE(VLOAD, "dz", 0), OF_FLOATS(VFMADD231, "dxy", 0)}};

static const uint8_t generals[FW_GENERAL_REGISTERS] = {[FW_FRAME] = RBX,
                                                       [FW_CONSTANTS] = RBP,
                                                       [FW_POSITION] = R14,
                                                       [FW_LIMIT] = R15,
                                                       [FW_SCRATCH_A] = RAX,
                                                       [FW_SCRATCH_B] = RCX,
                                                       [FW_SCRATCH_C] = RDX,
                                                       [FW_FIRST_STREAM] = RSI,
                                                       RDI,
                                                       R8,
                                                       R9,
                                                       R10,
                                                       R11,
                                                       R12,
                                                       R13};

static const instruction *expansion_of(const fw_action *action, bool is_512) {
    if (action->primitive != FW_DO_FMA) {
        return (is_512 && avx512[action->primitive][0].form ? avx512 : avx2)[action->primitive];
    }
    int n = 0;
    while (n < 3 && (action->operands[(n + 2) % 3].is_memory ||
                     action->operands[(n + 2) % 3].base != action->d.base)) {
        n++;
    }
    return multiply_adds[n];
}

static fw_operand operand_of(const fw_action *action, char letter, bool is_512) {
    switch (letter) {
    case 't': return fw_register((is_512 ? &fw_isa_avx512 : &fw_isa_avx2)->vector_registers);
    case 'k': return fw_register(MASK_REGISTER);
    case 'c': return fw_register(generals[FW_SCRATCH_C]);
    default: break;
    }
    fw_operand operand = letter == 'd' ? action->d : action->operands[letter - 'x'];
    if (operand.is_memory || !fw_is_on_vectors(action->primitive)) {
        operand.base = generals[operand.base];
        operand.index = generals[operand.index];
    }
    return operand;
}

static uint8_t *put_linkage(uint8_t *at, fw_primitive primitive) {
    switch (primitive) {
    case FW_DO_ENTER:
        at = fw_x64_take_argument(fw_x64_put_prologue(at), generals[FW_FRAME], 0);
        return fw_x64_take_argument(at, generals[FW_CONSTANTS], 1);
    case FW_DO_LEAVE: return fw_x64_put_epilogue(at);
    case FW_DO_CALL: return fw_x64_pass_argument(at, generals[FW_FRAME]);
    default: return at;
    }
}

static int emit(const fw_action *action, uint8_t *out, bool is_512) {
    uint8_t *at = put_linkage(out, action->primitive);
    const instruction *steps = expansion_of(action, is_512);
    for (const instruction *step = steps; step < steps + LONGEST_EXPANSION && step->form; step++) {
        x64_instruction made = {.form = action->is_wide && step->wide_form ? step->wide_form : step->form,
                                .immediate = step->immediate == GIVEN ? action->immediate : step->immediate,
                                .is_512 = is_512};
        for (size_t n = 0; step->operands[n]; n++) {
            fw_operand operand = operand_of(action, step->operands[n], is_512);
            switch (fw_x64_describe(made.form)->operands[2 * n]) {
            case 'r': made.reg = operand.base; break;
            case 'v': made.vvvv = operand.base; break;
            case '4': made.immediate = operand.base; break;
            default: made.rm = operand; break;
            }
        }
        at += fw_x64_encode(&made, at);
    }
    return (int)(at - out);
}

static int emit_avx2(const fw_action *action, uint8_t *out) {
    return emit(action, out, false);
}

static int emit_avx512(const fw_action *action, uint8_t *out) {
    return emit(action, out, true);
}

static void aim(uint8_t *end, int32_t distance) {
    memcpy(end - sizeof distance, &distance, sizeof distance);
}

const fw_isa fw_isa_avx2 = {32, 15, true, emit_avx2, aim, fw_x64_describe_prologue};
const fw_isa fw_isa_avx512 = {64, 31, true, emit_avx512, aim, fw_x64_describe_prologue};

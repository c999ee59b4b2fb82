// The instruction forms that Fatwood emits for AArch64 with NEON.
#ifndef FW_CPU_ARM64_FORMS_H
#define FW_CPU_ARM64_FORMS_H

// For lanes of 32 bits, and of 64.
#define FW_ARM64_UNARY(X, id, mnemonic, bits)        \
    X(id##_4S, mnemonic " v%d.4s, v%n.4s", bits, NO) \
    X(id##_2D, mnemonic " v%d.2d, v%n.2d", bits | 1 << 22, NO)
#define FW_ARM64_BINARY(X, id, mnemonic, bits)               \
    X(id##_4S, mnemonic " v%d.4s, v%n.4s, v%m.4s", bits, NO) \
    X(id##_2D, mnemonic " v%d.2d, v%n.2d, v%m.2d", bits | 1 << 22, NO)

// X(id, syntax, fixed bits, kind of immediate)
//
// In the syntax, %d, %n and %m are the registers in the fields of those names, and %i is the immediate.
#define FW_ARM64_FORMS(X)                                          \
    X(LDRB, "ldrb w%d, [x%n, #%i]", 0x39400000, OFFSET_1)          \
    X(LDRH, "ldrh w%d, [x%n, #%i]", 0x79400000, OFFSET_2)          \
    X(LDR_W, "ldr w%d, [x%n, #%i]", 0xb9400000, OFFSET_4)          \
    X(LDR_X, "ldr x%d, [x%n, #%i]", 0xf9400000, OFFSET_8)          \
    X(STRB, "strb w%d, [x%n, #%i]", 0x39000000, OFFSET_1)          \
    X(STRH, "strh w%d, [x%n, #%i]", 0x79000000, OFFSET_2)          \
    X(STR_W, "str w%d, [x%n, #%i]", 0xb9000000, OFFSET_4)          \
    X(STR_X, "str x%d, [x%n, #%i]", 0xf9000000, OFFSET_8)          \
    X(LDR_B, "ldr b%d, [x%n, #%i]", 0x3d400000, OFFSET_1)          \
    X(LDR_H, "ldr h%d, [x%n, #%i]", 0x7d400000, OFFSET_2)          \
    X(LDR_S, "ldr s%d, [x%n, #%i]", 0xbd400000, OFFSET_4)          \
    X(LDR_D, "ldr d%d, [x%n, #%i]", 0xfd400000, OFFSET_8)          \
    X(LDR_Q, "ldr q%d, [x%n, #%i]", 0x3dc00000, OFFSET_16)         \
    X(STR_S, "str s%d, [x%n, #%i]", 0xbd000000, OFFSET_4)          \
    X(STR_D, "str d%d, [x%n, #%i]", 0xfd000000, OFFSET_8)          \
    X(STR_Q, "str q%d, [x%n, #%i]", 0x3d800000, OFFSET_16)         \
    X(MOV, "mov x%d, x%m", 0xaa0003e0, NO)                         \
    X(MOVZ, "movz x%d, #%i", 0xd2800000, HALFWORD)                 \
    X(MOVK, "movk x%d, #%i, lsl #16", 0xf2a00000, HALFWORD)        \
    X(ADD, "add x%d, x%n, x%m, lsl #%i", 0x8b000000, SHIFT)        \
    X(SUB, "sub x%d, x%n, x%m", 0xcb000000, NO)                    \
    X(MUL, "mul x%d, x%n, x%m", 0x9b007c00, NO)                    \
    X(SDIV, "sdiv x%d, x%n, x%m", 0x9ac00c00, NO)                  \
    X(CMP, "cmp x%n, x%m", 0xeb00001f, NO)                         \
    X(CSEL_LT, "csel x%d, x%n, x%m, lt", 0x9a80b000, NO)           \
    X(CSEL_GT, "csel x%d, x%n, x%m, gt", 0x9a80c000, NO)           \
    X(ADD_NUMBER, "add x%d, x%n, #%i", 0x91000000, OFFSET_1)       \
    X(SUB_NUMBER, "sub x%d, x%n, #%i", 0xd1000000, OFFSET_1)       \
    X(CMP_NUMBER, "cmp x%n, #%i", 0xf100001f, OFFSET_1)            \
    X(BLR, "blr x%n", 0xd63f0000, NO)                              \
    X(RET, "ret", 0xd65f03c0, NO)                                  \
    X(B, "b .+%i", 0x14000000, DISTANCE)                           \
    X(SKIP_IF_GE, "b.ge .+8", 0x5400004a, NO)                      \
    X(SKIP_IF_LT, "b.lt .+8", 0x5400004b, NO)                      \
    X(SKIP_IF_GT, "b.gt .+8", 0x5400004c, NO)                      \
    X(AND, "and v%d.16b, v%n.16b, v%m.16b", 0x4e201c00, NO)        \
    X(BIC, "bic v%d.16b, v%n.16b, v%m.16b", 0x4e601c00, NO)        \
    X(ORR, "orr v%d.16b, v%n.16b, v%m.16b", 0x4ea01c00, NO)        \
    X(EOR, "eor v%d.16b, v%n.16b, v%m.16b", 0x6e201c00, NO)        \
    X(BSL, "bsl v%d.16b, v%n.16b, v%m.16b", 0x6e601c00, NO)        \
    X(MVN, "mvn v%d.16b, v%n.16b", 0x6e205800, NO)                 \
    X(EXT, "ext v%d.16b, v%n.16b, v%m.16b, #%i", 0x6e000000, BYTE) \
    X(UZP1, "uzp1 v%d.4s, v%n.4s, v%m.4s", 0x4e801800, NO)         \
    X(ZIP1, "zip1 v%d.2d, v%n.2d, v%m.2d", 0x4ec03800, NO)         \
    X(REV64, "rev64 v%d.4s, v%n.4s", 0x4ea00800, NO)               \
    X(DUP_16B, "dup v%d.16b, v%n.b[0]", 0x4e010400, NO)            \
    X(DUP_8H, "dup v%d.8h, v%n.h[0]", 0x4e020400, NO)              \
    X(DUP_4S, "dup v%d.4s, v%n.s[0]", 0x4e040400, NO)              \
    X(DUP_2D, "dup v%d.2d, v%n.d[0]", 0x4e080400, NO)              \
    X(UXTL_8H, "uxtl v%d.8h, v%n.8b", 0x2f08a400, NO)              \
    X(UXTL_4S, "uxtl v%d.4s, v%n.4h", 0x2f10a400, NO)              \
    X(SXTL_8H, "sxtl v%d.8h, v%n.8b", 0x0f08a400, NO)              \
    X(SXTL_4S, "sxtl v%d.4s, v%n.4h", 0x0f10a400, NO)              \
    X(SXTL_2D, "sxtl v%d.2d, v%n.2s", 0x0f20a400, NO)              \
    X(XTN_8B, "xtn v%d.8b, v%n.8h", 0x0e212800, NO)                \
    X(XTN_4H, "xtn v%d.4h, v%n.4s", 0x0e612800, NO)                \
    X(XTN_2S, "xtn v%d.2s, v%n.2d", 0x0ea12800, NO)                \
    X(SQXTN_2S, "sqxtn v%d.2s, v%n.2d", 0x0ea14800, NO)            \
    X(FCVTL_4S, "fcvtl v%d.4s, v%n.4h", 0x0e217800, NO)            \
    X(FCVTL_2D, "fcvtl v%d.2d, v%n.2s", 0x0e617800, NO)            \
    X(FCVTN_4H, "fcvtn v%d.4h, v%n.4s", 0x0e216800, NO)            \
    X(FCVTN_2S, "fcvtn v%d.2s, v%n.2d", 0x0e616800, NO)            \
    X(UMULL, "umull v%d.2d, v%n.2s, v%m.2s", 0x2ea0c000, NO)       \
    X(MUL_4S, "mul v%d.4s, v%n.4s, v%m.4s", 0x4ea09c00, NO)        \
    X(SMIN_4S, "smin v%d.4s, v%n.4s, v%m.4s", 0x4ea06c00, NO)      \
    X(SMAX_4S, "smax v%d.4s, v%n.4s, v%m.4s", 0x4ea06400, NO)      \
    X(SHL_4S, "shl v%d.4s, v%n.4s, #%i", 0x4f205400, LEFT_32)      \
    X(SHL_2D, "shl v%d.2d, v%n.2d, #%i", 0x4f405400, LEFT_64)      \
    X(UQSHL_4S, "uqshl v%d.4s, v%n.4s, #%i", 0x6f207400, LEFT_32)  \
    X(UQSHL_2D, "uqshl v%d.2d, v%n.2d, #%i", 0x6f407400, LEFT_64)  \
    X(USHR_4S, "ushr v%d.4s, v%n.4s, #%i", 0x6f200400, RIGHT_32)   \
    X(USHR_2D, "ushr v%d.2d, v%n.2d, #%i", 0x6f400400, RIGHT_64)   \
    X(SSHR_4S, "sshr v%d.4s, v%n.4s, #%i", 0x4f200400, RIGHT_32)   \
    FW_ARM64_UNARY(X, NEG, "neg", 0x6ea0b800)                      \
    FW_ARM64_UNARY(X, FSQRT, "fsqrt", 0x6ea1f800)                  \
    FW_ARM64_UNARY(X, FRINTM, "frintm", 0x4e219800)                \
    FW_ARM64_UNARY(X, FRINTP, "frintp", 0x4ea18800)                \
    FW_ARM64_UNARY(X, FRINTZ, "frintz", 0x4ea19800)                \
    FW_ARM64_UNARY(X, FRINTN, "frintn", 0x4e218800)                \
    FW_ARM64_UNARY(X, SCVTF, "scvtf", 0x4e21d800)                  \
    FW_ARM64_UNARY(X, FCVTZS, "fcvtzs", 0x4ea1b800)                \
    FW_ARM64_BINARY(X, ADD, "add", 0x4ea08400)                     \
    FW_ARM64_BINARY(X, SUB, "sub", 0x6ea08400)                     \
    FW_ARM64_BINARY(X, CMEQ, "cmeq", 0x6ea08c00)                   \
    FW_ARM64_BINARY(X, CMGT, "cmgt", 0x4ea03400)                   \
    FW_ARM64_BINARY(X, USHL, "ushl", 0x6ea04400)                   \
    FW_ARM64_BINARY(X, SSHL, "sshl", 0x4ea04400)                   \
    FW_ARM64_BINARY(X, FADD, "fadd", 0x4e20d400)                   \
    FW_ARM64_BINARY(X, FSUB, "fsub", 0x4ea0d400)                   \
    FW_ARM64_BINARY(X, FMUL, "fmul", 0x6e20dc00)                   \
    FW_ARM64_BINARY(X, FDIV, "fdiv", 0x6e20fc00)                   \
    FW_ARM64_BINARY(X, FMIN, "fmin", 0x4ea0f400)                   \
    FW_ARM64_BINARY(X, FMAX, "fmax", 0x4e20f400)                   \
    FW_ARM64_BINARY(X, FMLA, "fmla", 0x4e20cc00)                   \
    FW_ARM64_BINARY(X, FCMEQ, "fcmeq", 0x4e20e400)                 \
    FW_ARM64_BINARY(X, FCMGE, "fcmge", 0x6e20e400)                 \
    FW_ARM64_BINARY(X, FCMGT, "fcmgt", 0x6ea0e400)

#endif

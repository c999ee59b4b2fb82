// The instruction forms that Fatwood emits for x86-64 with AVX2, FMA and F16C.
#ifndef FW_CPU_X64_FORMS_H
#define FW_CPU_X64_FORMS_H

// X(id, mnemonic, operands, prefix, map, W, opcode, opcode extension)
//
// An operand is two letters. The first is the field that holds it: r for reg, v for vvvv, m for r/m, M for
// r/m that must be memory, R for r/m that must be a register, 4 for the top of a last byte, and i for an
// immediate. The second is its size: b, w, d and q for integers, x and y for vectors, and 1, 2, 4 and 8 for
// so many bytes of memory or else an xmm register. A form with a vector operand is VEX-encoded.
#define FW_X64_FORMS(X)                                         \
    X(LOAD64, "mov", "rqmq", 0, 0, 1, 0x8b, 0)                  \
    X(LOAD32, "mov", "rdmd", 0, 0, 0, 0x8b, 0)                  \
    X(LOAD16, "movzx", "rdMw", 0, 1, 0, 0xb7, 0)                \
    X(LOAD8, "movzx", "rdMb", 0, 1, 0, 0xb6, 0)                 \
    X(STORE64, "mov", "mqrq", 0, 0, 1, 0x89, 0)                 \
    X(STORE32, "mov", "mdrd", 0, 0, 0, 0x89, 0)                 \
    X(STORE16, "mov", "Mwrw", 1, 0, 0, 0x89, 0)                 \
    X(STORE8, "mov", "Mbrb", 0, 0, 0, 0x88, 0)                  \
    X(SET, "mov", "mqid", 0, 0, 1, 0xc7, 0)                     \
    X(LEA, "lea", "rqM-", 0, 0, 1, 0x8d, 0)                     \
    X(ADD, "add", "rqmq", 0, 0, 1, 0x03, 0)                     \
    X(SUB, "sub", "rqmq", 0, 0, 1, 0x2b, 0)                     \
    X(IMUL, "imul", "rqmq", 0, 1, 1, 0xaf, 0)                   \
    X(CMP, "cmp", "rqmq", 0, 0, 1, 0x3b, 0)                     \
    X(CMOVL, "cmovl", "rqmq", 0, 1, 1, 0x4c, 0)                 \
    X(CMOVG, "cmovg", "rqmq", 0, 1, 1, 0x4f, 0)                 \
    X(IDIV, "idiv", "mq", 0, 0, 1, 0xf7, 7)                     \
    X(CQO, "cqo", "", 0, 0, 1, 0x99, 0)                         \
    X(ADD_NUMBER, "add", "mqid", 0, 0, 1, 0x81, 0)              \
    X(CMP_NUMBER, "cmp", "mqid", 0, 0, 1, 0x81, 7)              \
    X(PUSH, "push", "mq", 0, 0, 0, 0xff, 6)                     \
    X(POP, "pop", "mq", 0, 0, 0, 0x8f, 0)                       \
    X(CALL, "call", "mq", 0, 0, 0, 0xff, 2)                     \
    X(RET, "ret", "", 0, 0, 0, 0xc3, 0)                         \
    X(JL, "jl", "id", 0, 1, 0, 0x8c, 0)                         \
    X(JGE, "jge", "id", 0, 1, 0, 0x8d, 0)                       \
    X(JLE, "jle", "id", 0, 1, 0, 0x8e, 0)                       \
    X(VZEROUPPER, "vzeroupper", "", 0, 1, 0, 0x77, 0)           \
    X(VLOAD, "vmovups", "rymy", 0, 1, 0, 0x10, 0)               \
    X(VSTORE, "vmovups", "myry", 0, 1, 0, 0x11, 0)              \
    X(VSTORE16, "vmovups", "mxrx", 0, 1, 0, 0x11, 0)            \
    X(VSTORE8, "vmovq", "m8rx", 1, 1, 0, 0xd6, 0)               \
    X(VLOAD_MASKED, "vmaskmovps", "ryvyMy", 1, 2, 0, 0x2c, 0)   \
    X(VSTORE_MASKED, "vmaskmovps", "Myvyry", 1, 2, 0, 0x2e, 0)  \
    X(VPBROADCASTB, "vpbroadcastb", "rym1", 1, 2, 0, 0x78, 0)   \
    X(VPBROADCASTW, "vpbroadcastw", "rym2", 1, 2, 0, 0x79, 0)   \
    X(VPBROADCASTD, "vpbroadcastd", "rym4", 1, 2, 0, 0x58, 0)   \
    X(VPBROADCASTQ, "vpbroadcastq", "rym8", 1, 2, 0, 0x59, 0)   \
    X(VPMOVZXBD, "vpmovzxbd", "rym8", 1, 2, 0, 0x31, 0)         \
    X(VPMOVSXBD, "vpmovsxbd", "rym8", 1, 2, 0, 0x21, 0)         \
    X(VPMOVZXWD, "vpmovzxwd", "rymx", 1, 2, 0, 0x33, 0)         \
    X(VPMOVSXWD, "vpmovsxwd", "rymx", 1, 2, 0, 0x23, 0)         \
    X(VPMOVSXDQ, "vpmovsxdq", "rymx", 1, 2, 0, 0x25, 0)         \
    X(VCVTDQ2PS, "vcvtdq2ps", "rymy", 0, 1, 0, 0x5b, 0)         \
    X(VCVTTPS2DQ, "vcvttps2dq", "rymy", 2, 1, 0, 0x5b, 0)       \
    X(VCVTDQ2PD, "vcvtdq2pd", "rymx", 2, 1, 0, 0xe6, 0)         \
    X(VCVTTPD2DQ, "vcvttpd2dq", "rxmy", 1, 1, 0, 0xe6, 0)       \
    X(VCVTPS2PD, "vcvtps2pd", "rymx", 0, 1, 0, 0x5a, 0)         \
    X(VCVTPD2PS, "vcvtpd2ps", "rxmy", 1, 1, 0, 0x5a, 0)         \
    X(VCVTPH2PS, "vcvtph2ps", "rymx", 1, 2, 0, 0x13, 0)         \
    X(VCVTPS2PH, "vcvtps2ph", "mxryib", 1, 3, 0, 0x1d, 0)       \
    X(VEXTRACTF128, "vextractf128", "mxryib", 1, 3, 0, 0x19, 0) \
    X(VINSERTF128, "vinsertf128", "ryvymxib", 1, 3, 0, 0x18, 0) \
    X(VINSERTPS, "vinsertps", "rxvxm4ib", 1, 3, 0, 0x21, 0)     \
    X(VSHUFPS, "vshufps", "ryvymyib", 0, 1, 0, 0xc6, 0)         \
    X(VPERMQ, "vpermq", "rymyib", 1, 3, 1, 0x00, 0)             \
    X(VPSHUFB, "vpshufb", "ryvymy", 1, 2, 0, 0x00, 0)           \
    X(VBLENDVPS, "vblendvps", "ryvymy4y", 1, 3, 0, 0x4a, 0)     \
    X(VANDPS, "vandps", "ryvymy", 0, 1, 0, 0x54, 0)             \
    X(VANDNPS, "vandnps", "ryvymy", 0, 1, 0, 0x55, 0)           \
    X(VORPS, "vorps", "ryvymy", 0, 1, 0, 0x56, 0)               \
    X(VXORPS, "vxorps", "ryvymy", 0, 1, 0, 0x57, 0)             \
    X(VADDPS, "vaddps", "ryvymy", 0, 1, 0, 0x58, 0)             \
    X(VADDPD, "vaddpd", "ryvymy", 1, 1, 0, 0x58, 0)             \
    X(VMULPS, "vmulps", "ryvymy", 0, 1, 0, 0x59, 0)             \
    X(VMULPD, "vmulpd", "ryvymy", 1, 1, 0, 0x59, 0)             \
    X(VSUBPS, "vsubps", "ryvymy", 0, 1, 0, 0x5c, 0)             \
    X(VSUBPD, "vsubpd", "ryvymy", 1, 1, 0, 0x5c, 0)             \
    X(VMINPS, "vminps", "ryvymy", 0, 1, 0, 0x5d, 0)             \
    X(VMINPD, "vminpd", "ryvymy", 1, 1, 0, 0x5d, 0)             \
    X(VDIVPS, "vdivps", "ryvymy", 0, 1, 0, 0x5e, 0)             \
    X(VDIVPD, "vdivpd", "ryvymy", 1, 1, 0, 0x5e, 0)             \
    X(VMAXPS, "vmaxps", "ryvymy", 0, 1, 0, 0x5f, 0)             \
    X(VMAXPD, "vmaxpd", "ryvymy", 1, 1, 0, 0x5f, 0)             \
    X(VSQRTPS, "vsqrtps", "rymy", 0, 1, 0, 0x51, 0)             \
    X(VSQRTPD, "vsqrtpd", "rymy", 1, 1, 0, 0x51, 0)             \
    X(VROUNDPS, "vroundps", "rymyib", 1, 3, 0, 0x08, 0)         \
    X(VROUNDPD, "vroundpd", "rymyib", 1, 3, 0, 0x09, 0)         \
    X(VCMPPS, "vcmpps", "ryvymyib", 0, 1, 0, 0xc2, 0)           \
    X(VCMPPD, "vcmppd", "ryvymyib", 1, 1, 0, 0xc2, 0)           \
    X(VFMADD231PS, "vfmadd231ps", "ryvymy", 1, 2, 0, 0xb8, 0)   \
    X(VFMADD231PD, "vfmadd231pd", "ryvymy", 1, 2, 1, 0xb8, 0)   \
    X(VFMADD213PS, "vfmadd213ps", "ryvymy", 1, 2, 0, 0xa8, 0)   \
    X(VFMADD213PD, "vfmadd213pd", "ryvymy", 1, 2, 1, 0xa8, 0)   \
    X(VPADDD, "vpaddd", "ryvymy", 1, 1, 0, 0xfe, 0)             \
    X(VPADDQ, "vpaddq", "ryvymy", 1, 1, 0, 0xd4, 0)             \
    X(VPSUBD, "vpsubd", "ryvymy", 1, 1, 0, 0xfa, 0)             \
    X(VPSUBQ, "vpsubq", "ryvymy", 1, 1, 0, 0xfb, 0)             \
    X(VPMULLD, "vpmulld", "ryvymy", 1, 2, 0, 0x40, 0)           \
    X(VPMULUDQ, "vpmuludq", "ryvymy", 1, 1, 0, 0xf4, 0)         \
    X(VPMINSD, "vpminsd", "ryvymy", 1, 2, 0, 0x39, 0)           \
    X(VPMAXSD, "vpmaxsd", "ryvymy", 1, 2, 0, 0x3d, 0)           \
    X(VPCMPEQD, "vpcmpeqd", "ryvymy", 1, 1, 0, 0x76, 0)         \
    X(VPCMPEQQ, "vpcmpeqq", "ryvymy", 1, 2, 0, 0x29, 0)         \
    X(VPCMPGTD, "vpcmpgtd", "ryvymy", 1, 1, 0, 0x66, 0)         \
    X(VPCMPGTQ, "vpcmpgtq", "ryvymy", 1, 2, 0, 0x37, 0)         \
    X(VPSLLVD, "vpsllvd", "ryvymy", 1, 2, 0, 0x47, 0)           \
    X(VPSLLVQ, "vpsllvq", "ryvymy", 1, 2, 1, 0x47, 0)           \
    X(VPSRAVD, "vpsravd", "ryvymy", 1, 2, 0, 0x46, 0)           \
    X(VPSRLVQ, "vpsrlvq", "ryvymy", 1, 2, 1, 0x45, 0)           \
    X(VPSLLD, "vpslld", "vyRyib", 1, 1, 0, 0x72, 6)             \
    X(VPSRLD, "vpsrld", "vyRyib", 1, 1, 0, 0x72, 2)             \
    X(VPSRAD, "vpsrad", "vyRyib", 1, 1, 0, 0x72, 4)             \
    X(VPSLLQ, "vpsllq", "vyRyib", 1, 1, 0, 0x73, 6)             \
    X(VPSRLQ, "vpsrlq", "vyRyib", 1, 1, 0, 0x73, 2)

#endif

// The instruction forms that Fatwood emits for x86-64: with AVX2, FMA and F16C, or with AVX-512 F, DQ, BW and
// VL.
#ifndef FW_CPU_X64_FORMS_H
#define FW_CPU_X64_FORMS_H

// X(id, mnemonic, operands, encoding, prefix, map, W, opcode, opcode extension)
//
// An operand is two letters. The first is the field that holds it: r for reg, v for vvvv, m for r/m, M for
// r/m that must be memory, R for r/m that must be a register, 4 for the top of a last byte, and i for an
// immediate. The second is its size: b, w, d and q for integers; y, h and u for a whole vector, a half and a
// quarter; k for a mask register; and 1, 2, 4 and 8 for so many bytes of memory or else an xmm register.
//
// A W of 2 is set under EVEX alone.
#define FW_X64_FORMS(X)                                                 \
    X(LOAD64, "mov", "rqmq", LEGACY, 0, 0, 1, 0x8b, 0)                  \
    X(LOAD32, "mov", "rdmd", LEGACY, 0, 0, 0, 0x8b, 0)                  \
    X(LOAD16, "movzx", "rdMw", LEGACY, 0, 1, 0, 0xb7, 0)                \
    X(LOAD8, "movzx", "rdMb", LEGACY, 0, 1, 0, 0xb6, 0)                 \
    X(STORE64, "mov", "mqrq", LEGACY, 0, 0, 1, 0x89, 0)                 \
    X(STORE32, "mov", "mdrd", LEGACY, 0, 0, 0, 0x89, 0)                 \
    X(STORE16, "mov", "Mwrw", LEGACY, 1, 0, 0, 0x89, 0)                 \
    X(STORE8, "mov", "Mbrb", LEGACY, 0, 0, 0, 0x88, 0)                  \
    X(SET, "mov", "mqid", LEGACY, 0, 0, 1, 0xc7, 0)                     \
    X(LEA, "lea", "rqM-", LEGACY, 0, 0, 1, 0x8d, 0)                     \
    X(ADD, "add", "rqmq", LEGACY, 0, 0, 1, 0x03, 0)                     \
    X(SUB, "sub", "rqmq", LEGACY, 0, 0, 1, 0x2b, 0)                     \
    X(IMUL, "imul", "rqmq", LEGACY, 0, 1, 1, 0xaf, 0)                   \
    X(CMP, "cmp", "rqmq", LEGACY, 0, 0, 1, 0x3b, 0)                     \
    X(CMOVL, "cmovl", "rqmq", LEGACY, 0, 1, 1, 0x4c, 0)                 \
    X(CMOVG, "cmovg", "rqmq", LEGACY, 0, 1, 1, 0x4f, 0)                 \
    X(IDIV, "idiv", "mq", LEGACY, 0, 0, 1, 0xf7, 7)                     \
    X(CQO, "cqo", "", LEGACY, 0, 0, 1, 0x99, 0)                         \
    X(ADD_NUMBER, "add", "mqid", LEGACY, 0, 0, 1, 0x81, 0)              \
    X(CMP_NUMBER, "cmp", "mqid", LEGACY, 0, 0, 1, 0x81, 7)              \
    X(PUSH, "push", "mq", LEGACY, 0, 0, 0, 0xff, 6)                     \
    X(POP, "pop", "mq", LEGACY, 0, 0, 0, 0x8f, 0)                       \
    X(CALL, "call", "mq", LEGACY, 0, 0, 0, 0xff, 2)                     \
    X(RET, "ret", "", LEGACY, 0, 0, 0, 0xc3, 0)                         \
    X(JL, "jl", "id", LEGACY, 0, 1, 0, 0x8c, 0)                         \
    X(JGE, "jge", "id", LEGACY, 0, 1, 0, 0x8d, 0)                       \
    X(JLE, "jle", "id", LEGACY, 0, 1, 0, 0x8e, 0)                       \
    X(VZEROUPPER, "vzeroupper", "", VEX, 0, 1, 0, 0x77, 0)              \
    X(VLOAD, "vmovups", "rymy", EITHER, 0, 1, 0, 0x10, 0)               \
    X(VLOAD_HALF, "vmovups", "rhmh", EITHER, 0, 1, 0, 0x10, 0)          \
    X(VSTORE, "vmovups", "myry", EITHER, 0, 1, 0, 0x11, 0)              \
    X(VSTORE_HALF, "vmovups", "mhrh", EITHER, 0, 1, 0, 0x11, 0)         \
    X(VSTORE_QUARTER, "vmovups", "muru", EVEX, 0, 1, 0, 0x11, 0)        \
    X(VMOVQ, "vmovq", "m8r8", EITHER, 1, 1, 2, 0xd6, 0)                 \
    X(VMOVD, "vmovd", "Mdr8", EITHER, 1, 1, 0, 0x7e, 0)                 \
    X(VMASKMOV_LOAD, "vmaskmovps", "ryvyMy", VEX, 1, 2, 0, 0x2c, 0)     \
    X(VMASKMOV_STORE, "vmaskmovps", "Myvyry", VEX, 1, 2, 0, 0x2e, 0)    \
    X(VLOAD_MASKED, "vmovups", "rymy", ZEROING, 0, 1, 0, 0x10, 0)       \
    X(VSTORE_MASKED, "vmovups", "Myry", MERGING, 0, 1, 0, 0x11, 0)      \
    X(VPMOVD2M, "vpmovd2m", "rkRy", EVEX, 2, 2, 0, 0x39, 0)             \
    X(VPMOVM2D, "vpmovm2d", "ryRk", EVEX, 2, 2, 0, 0x38, 0)             \
    X(VPMOVM2Q, "vpmovm2q", "ryRk", EVEX, 2, 2, 1, 0x38, 0)             \
    X(VPBROADCASTB, "vpbroadcastb", "rym1", EITHER, 1, 2, 0, 0x78, 0)   \
    X(VPBROADCASTW, "vpbroadcastw", "rym2", EITHER, 1, 2, 0, 0x79, 0)   \
    X(VPBROADCASTD, "vpbroadcastd", "rym4", EITHER, 1, 2, 0, 0x58, 0)   \
    X(VPBROADCASTQ, "vpbroadcastq", "rym8", EITHER, 1, 2, 2, 0x59, 0)   \
    X(VPMOVZXBD, "vpmovzxbd", "rymu", EITHER, 1, 2, 0, 0x31, 0)         \
    X(VPMOVSXBD, "vpmovsxbd", "rymu", EITHER, 1, 2, 0, 0x21, 0)         \
    X(VPMOVZXWD, "vpmovzxwd", "rymh", EITHER, 1, 2, 0, 0x33, 0)         \
    X(VPMOVSXWD, "vpmovsxwd", "rymh", EITHER, 1, 2, 0, 0x23, 0)         \
    X(VPMOVSXDQ, "vpmovsxdq", "rymh", EITHER, 1, 2, 0, 0x25, 0)         \
    X(VPMOVDB, "vpmovdb", "mury", EVEX, 2, 2, 0, 0x31, 0)               \
    X(VPMOVDW, "vpmovdw", "mhry", EVEX, 2, 2, 0, 0x33, 0)               \
    X(VPMOVQD, "vpmovqd", "mhry", EVEX, 2, 2, 0, 0x35, 0)               \
    X(VPACKUSDW, "vpackusdw", "ryvymy", VEX, 1, 2, 0, 0x2b, 0)          \
    X(VPACKUSWB, "vpackuswb", "ryvymy", VEX, 1, 1, 0, 0x67, 0)          \
    X(VCVTDQ2PS, "vcvtdq2ps", "rymy", EITHER, 0, 1, 0, 0x5b, 0)         \
    X(VCVTTPS2DQ, "vcvttps2dq", "rymy", EITHER, 2, 1, 0, 0x5b, 0)       \
    X(VCVTDQ2PD, "vcvtdq2pd", "rymh", EITHER, 2, 1, 0, 0xe6, 0)         \
    X(VCVTTPD2DQ, "vcvttpd2dq", "rhmy", EITHER, 1, 1, 2, 0xe6, 0)       \
    X(VCVTPS2PD, "vcvtps2pd", "rymh", EITHER, 0, 1, 0, 0x5a, 0)         \
    X(VCVTPD2PS, "vcvtpd2ps", "rhmy", EITHER, 1, 1, 2, 0x5a, 0)         \
    X(VCVTPH2PS, "vcvtph2ps", "rymh", EITHER, 1, 2, 0, 0x13, 0)         \
    X(VCVTPS2PH, "vcvtps2ph", "mhryib", EITHER, 1, 3, 0, 0x1d, 0)       \
    X(VEXTRACTF128, "vextractf128", "mhryib", VEX, 1, 3, 0, 0x19, 0)    \
    X(VEXTRACTF32X8, "vextractf32x8", "mhryib", EVEX, 1, 3, 0, 0x1b, 0) \
    X(VINSERTF128, "vinsertf128", "ryvymhib", VEX, 1, 3, 0, 0x18, 0)    \
    X(VINSERTF32X8, "vinsertf32x8", "ryvymhib", EVEX, 1, 3, 0, 0x1a, 0) \
    X(VSHUFPS, "vshufps", "ryvymyib", EITHER, 0, 1, 0, 0xc6, 0)         \
    X(VSHUFF32X4, "vshuff32x4", "ryvymyib", EVEX, 1, 3, 0, 0x23, 0)     \
    X(VPERMD, "vpermd", "ryvymy", EITHER, 1, 2, 0, 0x36, 0)             \
    X(VPERMQ, "vpermq", "rymyib", VEX, 1, 3, 1, 0x00, 0)                \
    X(VALIGND, "valignd", "ryvymyib", EVEX, 1, 3, 0, 0x03, 0)           \
    X(VBLENDPS, "vblendps", "ryvymyib", VEX, 1, 3, 0, 0x0c, 0)          \
    X(VBLENDVPS, "vblendvps", "ryvymy4y", VEX, 1, 3, 0, 0x4a, 0)        \
    X(VBLENDMPS, "vblendmps", "ryvymy", MERGING, 1, 2, 0, 0x65, 0)      \
    X(VANDPS, "vandps", "ryvymy", EITHER, 0, 1, 0, 0x54, 0)             \
    X(VANDNPS, "vandnps", "ryvymy", EITHER, 0, 1, 0, 0x55, 0)           \
    X(VORPS, "vorps", "ryvymy", EITHER, 0, 1, 0, 0x56, 0)               \
    X(VXORPS, "vxorps", "ryvymy", EITHER, 0, 1, 0, 0x57, 0)             \
    X(VADDPS, "vaddps", "ryvymy", EITHER, 0, 1, 0, 0x58, 0)             \
    X(VADDPD, "vaddpd", "ryvymy", EITHER, 1, 1, 2, 0x58, 0)             \
    X(VMULPS, "vmulps", "ryvymy", EITHER, 0, 1, 0, 0x59, 0)             \
    X(VMULPD, "vmulpd", "ryvymy", EITHER, 1, 1, 2, 0x59, 0)             \
    X(VSUBPS, "vsubps", "ryvymy", EITHER, 0, 1, 0, 0x5c, 0)             \
    X(VSUBPD, "vsubpd", "ryvymy", EITHER, 1, 1, 2, 0x5c, 0)             \
    X(VMINPS, "vminps", "ryvymy", EITHER, 0, 1, 0, 0x5d, 0)             \
    X(VMINPD, "vminpd", "ryvymy", EITHER, 1, 1, 2, 0x5d, 0)             \
    X(VDIVPS, "vdivps", "ryvymy", EITHER, 0, 1, 0, 0x5e, 0)             \
    X(VDIVPD, "vdivpd", "ryvymy", EITHER, 1, 1, 2, 0x5e, 0)             \
    X(VMAXPS, "vmaxps", "ryvymy", EITHER, 0, 1, 0, 0x5f, 0)             \
    X(VMAXPD, "vmaxpd", "ryvymy", EITHER, 1, 1, 2, 0x5f, 0)             \
    X(VSQRTPS, "vsqrtps", "rymy", EITHER, 0, 1, 0, 0x51, 0)             \
    X(VSQRTPD, "vsqrtpd", "rymy", EITHER, 1, 1, 2, 0x51, 0)             \
    X(VROUNDPS, "vroundps", "rymyib", VEX, 1, 3, 0, 0x08, 0)            \
    X(VROUNDPD, "vroundpd", "rymyib", VEX, 1, 3, 0, 0x09, 0)            \
    X(VRNDSCALEPS, "vrndscaleps", "rymyib", EVEX, 1, 3, 0, 0x08, 0)     \
    X(VRNDSCALEPD, "vrndscalepd", "rymyib", EVEX, 1, 3, 1, 0x09, 0)     \
    X(VCMPPS, "vcmpps", "ryvymyib", VEX, 0, 1, 0, 0xc2, 0)              \
    X(VCMPPD, "vcmppd", "ryvymyib", VEX, 1, 1, 0, 0xc2, 0)              \
    X(KCMPPS, "vcmpps", "rkvymyib", EVEX, 0, 1, 0, 0xc2, 0)             \
    X(KCMPPD, "vcmppd", "rkvymyib", EVEX, 1, 1, 1, 0xc2, 0)             \
    X(VFMADD231PS, "vfmadd231ps", "ryvymy", EITHER, 1, 2, 0, 0xb8, 0)   \
    X(VFMADD231PD, "vfmadd231pd", "ryvymy", EITHER, 1, 2, 1, 0xb8, 0)   \
    X(VFMADD213PS, "vfmadd213ps", "ryvymy", EITHER, 1, 2, 0, 0xa8, 0)   \
    X(VFMADD213PD, "vfmadd213pd", "ryvymy", EITHER, 1, 2, 1, 0xa8, 0)   \
    X(VPADDD, "vpaddd", "ryvymy", EITHER, 1, 1, 0, 0xfe, 0)             \
    X(VPADDQ, "vpaddq", "ryvymy", EITHER, 1, 1, 2, 0xd4, 0)             \
    X(VPSUBD, "vpsubd", "ryvymy", EITHER, 1, 1, 0, 0xfa, 0)             \
    X(VPSUBQ, "vpsubq", "ryvymy", EITHER, 1, 1, 2, 0xfb, 0)             \
    X(VPMULLD, "vpmulld", "ryvymy", EITHER, 1, 2, 0, 0x40, 0)           \
    X(VPMULUDQ, "vpmuludq", "ryvymy", EITHER, 1, 1, 2, 0xf4, 0)         \
    X(VPMINSD, "vpminsd", "ryvymy", EITHER, 1, 2, 0, 0x39, 0)           \
    X(VPMAXSD, "vpmaxsd", "ryvymy", EITHER, 1, 2, 0, 0x3d, 0)           \
    X(VPCMPEQD, "vpcmpeqd", "ryvymy", VEX, 1, 1, 0, 0x76, 0)            \
    X(VPCMPEQQ, "vpcmpeqq", "ryvymy", VEX, 1, 2, 0, 0x29, 0)            \
    X(VPCMPGTD, "vpcmpgtd", "ryvymy", VEX, 1, 1, 0, 0x66, 0)            \
    X(VPCMPGTQ, "vpcmpgtq", "ryvymy", VEX, 1, 2, 0, 0x37, 0)            \
    X(KCMPEQD, "vpcmpeqd", "rkvymy", EVEX, 1, 1, 0, 0x76, 0)            \
    X(KCMPEQQ, "vpcmpeqq", "rkvymy", EVEX, 1, 2, 1, 0x29, 0)            \
    X(KCMPGTD, "vpcmpgtd", "rkvymy", EVEX, 1, 1, 0, 0x66, 0)            \
    X(KCMPGTQ, "vpcmpgtq", "rkvymy", EVEX, 1, 2, 1, 0x37, 0)            \
    X(VPSLLVD, "vpsllvd", "ryvymy", EITHER, 1, 2, 0, 0x47, 0)           \
    X(VPSLLVQ, "vpsllvq", "ryvymy", EITHER, 1, 2, 1, 0x47, 0)           \
    X(VPSRAVD, "vpsravd", "ryvymy", EITHER, 1, 2, 0, 0x46, 0)           \
    X(VPSRLVQ, "vpsrlvq", "ryvymy", EITHER, 1, 2, 1, 0x45, 0)           \
    X(VPSLLD, "vpslld", "vyRyib", EITHER, 1, 1, 0, 0x72, 6)             \
    X(VPSRLD, "vpsrld", "vyRyib", EITHER, 1, 1, 0, 0x72, 2)             \
    X(VPSRAD, "vpsrad", "vyRyib", EITHER, 1, 1, 0, 0x72, 4)             \
    X(VPSLLQ, "vpsllq", "vyRyib", EITHER, 1, 1, 2, 0x73, 6)             \
    X(VPSRLQ, "vpsrlq", "vyRyib", EITHER, 1, 1, 2, 0x73, 2)

#endif

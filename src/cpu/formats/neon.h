// What loops.h needs for NEON, with or without its dot product.
#include <arm_neon.h>

#define LANES 4
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define LOAD_RUNS(starts, offset) vld1q_u8((starts)[0] + (offset))
#define WIDEN_LOW_HALVES(x) vcvt_f32_f16((float16x4_t)vmovn_u32((uint32x4_t)(x)))
#define TOP_BYTE(x, n) \
    vqtbl1q_u8((uint8x16_t)(x), (uint8x16_t)(((words){0, 4, 8, 12} + (unsigned)(n)) << 24 | 0x808080))
#define LARGER(x, y) vmaxq_s32((int32x4_t)(x), (int32x4_t)(y))
#define HAS_SIGNED_CODES true

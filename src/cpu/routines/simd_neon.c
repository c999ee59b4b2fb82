// The inner loops of simd_body.h, for NEON.
#include "cpu/routines/routines.h"

#ifdef __aarch64__
#include <arm_neon.h>
#include <string.h>

static inline uint8x8_t four_bytes(const void *from) {
    uint32_t word = 0;
    memcpy(&word, from, sizeof word);
    return vcreate_u8(word);
}

// The four bytes of a float lie at four times its number.
static inline float32x4_t look_up_bytes(const void *table, uint32x4_t codes) {
    uint8x16x4_t bytes;
    memcpy(&bytes, table, sizeof bytes);
    return (float32x4_t)vqtbl4q_u8(bytes, (uint8x16_t)((codes & 15) * 0x04040404 + 0x03020100));
}

#define NAMED(name) name##_neon
#define TARGET
#define LANES 4
#define TILE_VECTORS 4
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define LOAD_FOURS(from, distance) load(from)
#define WIDEN_F16(from) vcvt_f32_f16((float16x4_t)vld1_u16(from))
#define WIDEN_BF16(from) vshll_n_u16(vld1_u16(from), 16)
#define NARROW_F16(to, x) vst1_u16(to, (uint16x4_t)vcvt_f16_f32(x))
#define WIDEN_U8(bytes) vmovl_u16(vget_low_u16(vmovl_u8(four_bytes(bytes))))
#define WIDEN_I8(bytes) vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)four_bytes(bytes))))
#define LOOK_UP(table, codes) look_up_bytes(table, (uint32x4_t)(codes))
#define JOIN_RUNS(runs) (runs)[0]
#include "cpu/routines/simd_body.h"
#endif

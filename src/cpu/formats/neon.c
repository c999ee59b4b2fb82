// The inner loops of loops.h, for NEON without its dot product.
#include "cpu/formats/product.h"

#ifdef __aarch64__
#include "cpu/formats/neon.h"

// Two products fit in 16 bits, since no code of a rounded row is -128.
static inline int32x4_t dot(int32x4_t sums, int8x16_t codes, int8x16_t x) {
    int16x8_t early = vmull_s8(vget_low_s8(codes), vget_low_s8(x));
    return vpadalq_s16(sums, vpaddq_s16(early, vmull_high_s8(codes, x)));
}

#define LOOPS_NAME fw_formats_neon
#define TARGET
#define DOT(sums, codes, x) dot((int32x4_t)(sums), (int8x16_t)(codes), (int8x16_t)(x))
#include "cpu/formats/loops.h"
#endif

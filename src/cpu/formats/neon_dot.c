// The inner loops of loops.h, for NEON with its dot product.
#include "cpu/formats/product.h"

#ifdef __aarch64__
#include "cpu/formats/neon.h"

#define LOOPS_NAME fw_formats_neon_dot
#define BASE_LOOPS fw_formats_neon
#ifdef __clang__
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif

// Before version 16, Clang has the intrinsic only if the whole file may use it.
TARGET static inline int32x4_t dot(int32x4_t sums, int8x16_t codes, int8x16_t x) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(x));
    return sums;
}

#define DOT(sums, codes, x) dot((int32x4_t)(sums), (int8x16_t)(codes), (int8x16_t)(x))
#include "cpu/formats/loops.h"
#endif

// The inner loops of loops.h, for AVX2.
#include "cpu/formats/product.h"

#ifdef __x86_64__
#include "cpu/formats/avx2.h"

#define LOOPS_NAME fw_formats_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))

// The empty statement keeps the compiler from reordering the additions, for which it has too few registers.
TARGET static inline __m256i add_pairs(__m256i sums, __m256i codes, __m256i x) {
    sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, x));
    __asm__("" : "+x"(sums));
    return sums;
}

#define DOT(sums, codes, x) add_pairs((__m256i)(sums), (__m256i)(codes), (__m256i)(x))
#define JOIN_HALVES(sums, factor) _mm256_madd_epi16((__m256i)(sums), _mm256_set1_epi16(factor))
#include "cpu/formats/loops.h"
#endif

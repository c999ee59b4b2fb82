// The inner loops of loops.h, for AVX512-VNNI.
#include "cpu/formats/product.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LOOPS_NAME fw_formats_avx512_vnni
#define BASE_LOOPS fw_formats_avx2
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vnni,fma")))
#define LANES 16
#define MULTIPLY_ADD _mm512_fmadd_ps
#define LOAD_RUN(start, offset) _mm_loadu_si128((const void *)((start) + (offset)))
#define WITH_RUN(x, n, starts, offset) \
    _mm512_mask_broadcast_i32x4(x, 15 << (n), LOAD_RUN((starts)[n], offset))
#define LOAD_RUNS(starts, offset)                                                                            \
    WITH_RUN(WITH_RUN(WITH_RUN(_mm512_broadcast_i32x4(LOAD_RUN((starts)[0], offset)), 4, starts, offset), 8, \
                      starts, offset),                                                                       \
             12, starts, offset)
#define WIDEN_LOW_HALVES(x) _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(x)))
#define LARGER(x, y) _mm512_max_epi32((__m512i)(x), (__m512i)(y))
#define DOT(sums, codes, x) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(codes), (__m512i)(x))
#define HAS_SIGNED_CODES false
#include "cpu/formats/loops.h"
#endif

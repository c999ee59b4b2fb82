// The inner loops of simd_body.h, for AVX2.
#include "cpu/routines/routines.h"

#ifdef __x86_64__
#include <immintrin.h>

#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define TILE_VECTORS 2
#define MULTIPLY_ADD _mm256_fmadd_ps
#define LOAD_FOURS(from, distance) _mm256_loadu2_m128((from) + (distance), from)
#define WIDEN_F16(from) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from)))
#define WIDEN_BF16(from) /* One shuffle, where extending and shifting would take two steps. */ \
    _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(from))),    \
                        (__m256i)((words){0, 2, 4, 6, 8, 10, 12, 14} * 0x01010000 + 0x01008080))
#define NARROW_F16(to, x) _mm_storeu_si128((void *)(to), _mm256_cvtps_ph(x, 0))
#define WIDEN_U8(bytes) _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(bytes)))
#define WIDEN_I8(bytes) _mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(bytes)))
#define LOOK_UP(table, codes)                                                \
    _mm256_blendv_ps(_mm256_permutevar8x32_ps((table)[0], (__m256i)(codes)), \
                     _mm256_permutevar8x32_ps((table)[1], (__m256i)(codes)), (__m256)((words)(codes) << 28))
#define JOIN_RUNS(runs) _mm256_set_m128i((__m128i)(runs)[1], (__m128i)(runs)[0])
#include "cpu/routines/simd_body.h"
#endif

// The inner loops of simd_body.h, for AVX-512.
#include "cpu/routines/routines.h"

#ifdef __x86_64__
#include <immintrin.h>

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#define LANES 16
#define TILE_VECTORS 4
#define MULTIPLY_ADD _mm512_fmadd_ps
#define LOAD_EIGHT(from, distance) _mm256_loadu2_m128((from) + (distance), from)
#define LOAD_FOURS(from, distance)                                         \
    _mm512_insertf32x8(_mm512_castps256_ps512(LOAD_EIGHT(from, distance)), \
                       LOAD_EIGHT((from) + 2 * (distance), distance), 1)
#define WIDEN_F16(from) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(from)))
#define WIDEN_BF16(from) ((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(from))) << 16)
#define NARROW_F16(to, x) _mm256_storeu_si256((void *)(to), _mm512_cvtps_ph(x, 0))
#define WIDEN_U8(bytes) _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(bytes)))
#define WIDEN_I8(bytes) _mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)(bytes)))
#define LOOK_UP(table, codes) _mm512_permutexvar_ps((__m512i)(codes), (table)[0])
#include "cpu/routines/simd_body.h"
#endif

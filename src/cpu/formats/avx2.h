// What loops.h needs for vectors of 256 bits, with or without VNNI.
#include <immintrin.h>

#define LANES 8
#define MULTIPLY_ADD _mm256_fmadd_ps
#define LOAD_RUNS(starts, offset) \
    _mm256_loadu2_m128i((const void *)((starts)[4] + (offset)), (const void *)((starts)[0] + (offset)))
#define WIDEN_LOW_HALVES(x)                                                                                 \
    _mm256_cvtph_ps(_mm256_castsi256_si128(                                                                 \
        _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)(x), _mm256_set1_epi64x(0x0d0c090805040100)), \
                                 _MM_SHUFFLE(0, 0, 2, 0))))
#define TOP_BYTE(x, n)                \
    _mm256_shuffle_epi8((__m256i)(x), \
                        (__m256i)(((words){0, 4, 8, 12, 0, 4, 8, 12} + (unsigned)(n)) << 24 | 0x808080))
#define LARGER(x, y) _mm256_max_epi32((__m256i)(x), (__m256i)(y))
#define HAS_SIGNED_CODES false

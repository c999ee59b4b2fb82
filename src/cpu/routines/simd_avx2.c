#include "cpu/routines/routines.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SIMD_NAME fw_simd_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_VECTORS 2
#define MULTIPLY_ADD _mm256_fmadd_ps
#include "cpu/routines/simd_body.h"
#endif

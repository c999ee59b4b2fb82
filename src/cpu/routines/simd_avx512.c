#include "cpu/routines/routines.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SIMD_NAME fw_simd_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#define LANES 16
#define TILE_VECTORS 4
#define MULTIPLY_ADD _mm512_fmadd_ps
#include "cpu/routines/simd_body.h"
#endif

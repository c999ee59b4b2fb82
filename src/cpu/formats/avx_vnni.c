// The inner loops of loops.h, for AVX-VNNI.
#include "cpu/formats/product.h"

#ifdef __x86_64__
#include "cpu/formats/avx2.h"

#define LOOPS_NAME fw_formats_avx_vnni
#define BASE_LOOPS fw_formats_avx2
#define TARGET __attribute__((target("avx2,fma,f16c,avxvnni")))
#define DOT(sums, codes, x) _mm256_dpbusd_avx_epi32((__m256i)(sums), (__m256i)(codes), (__m256i)(x))
#include "cpu/formats/loops.h"
#endif

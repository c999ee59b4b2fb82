#define SIMD_NAME fw_simd_portable
#define TARGET
#define LANES 4
#define TILE_VECTORS 2
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#include "cpu/routines/simd_body.h"

#define SIMD_NAME fw_simd_portable
#define TARGET
#define LANES 4
#define TILE_VECTORS 2
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define WIDEN_U8(bytes) ((integers){(bytes)[0], (bytes)[1], (bytes)[2], (bytes)[3]})
#define WIDEN_I8(bytes) ((integers)((words)WIDEN_U8(bytes) << 24) >> 24)
#define ENTRY(table, code) (table)[((code) & 15) / LANES][(code) & 3]
#define LOOK_UP(table, codes)                                                               \
    ((vector){ENTRY(table, (codes)[0]), ENTRY(table, (codes)[1]), ENTRY(table, (codes)[2]), \
              ENTRY(table, (codes)[3])})
#include "cpu/routines/simd_body.h"

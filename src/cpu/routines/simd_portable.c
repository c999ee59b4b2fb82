// The inner loops of simd_body.h, with no intrinsics, for any processor.
#define NAMED(name) name##_portable
#define TARGET
#define LANES 4
#define TILE_VECTORS 2
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define LOAD_FOURS(from, distance) load(from)
#define WIDEN_F16(from)                                                                           \
    ((vector){fw_f16_to_float((from)[0]), fw_f16_to_float((from)[1]), fw_f16_to_float((from)[2]), \
              fw_f16_to_float((from)[3])})
#define WIDEN_BF16(from) ((words){(from)[0], (from)[1], (from)[2], (from)[3]} << 16)
#define NARROW_F16(to, x)                                                                                \
    memcpy(to,                                                                                           \
           (uint16_t[]){fw_f16_from_float((x)[0]), fw_f16_from_float((x)[1]), fw_f16_from_float((x)[2]), \
                        fw_f16_from_float((x)[3])},                                                      \
           8)
#define WIDEN_U8(bytes) ((integers){(bytes)[0], (bytes)[1], (bytes)[2], (bytes)[3]})
#define WIDEN_I8(bytes) ((integers)((words)WIDEN_U8(bytes) << 24) >> 24)
#define ENTRY(table, code) (table)[((code) & 15) / LANES][(code) & 3]
#define LOOK_UP(table, codes)                                                               \
    ((vector){ENTRY(table, (codes)[0]), ENTRY(table, (codes)[1]), ENTRY(table, (codes)[2]), \
              ENTRY(table, (codes)[3])})
#define JOIN_RUNS(runs) (runs)[0]
#include "cpu/routines/simd_body.h"

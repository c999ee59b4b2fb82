// The inner loops of loops.h, with no intrinsics. They are a reference, and not made for speed.
#include "cpu/formats/product.h"

#define LOOPS_NAME fw_formats_portable
#define IS_PORTABLE
#define TARGET
#define LANES 4
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define LOAD_RUNS(starts, offset) load((starts)[0] + (offset))
#define HALF(x, lane) fw_f16_to_float((uint16_t)(x)[lane])
#define WIDEN_LOW_HALVES(x) ((vector){HALF(x, 0), HALF(x, 1), HALF(x, 2), HALF(x, 3)})
#define LARGER(x, y) choose((x) > (y), (vector)(x), (vector)(y))
#define BYTE(x, n) ((integers)((x) << 8 * (n)) >> 24)
#define PRODUCT(codes, x, n) (words)(BYTE(codes, n) * BYTE(x, n))
#define DOT(sums, codes, x) \
    ((sums) + PRODUCT(codes, x, 0) + PRODUCT(codes, x, 1) + PRODUCT(codes, x, 2) + PRODUCT(codes, x, 3))
#define HAS_SIGNED_CODES true
#include "cpu/formats/loops.h"

// The inner loops, written once for every instruction set. The including file defines:
//
//     NAMED(name)          the name with that of the set
//     TARGET               the attribute that allows its instructions
//     LANES, TILE_VECTORS  the floats in a vector, and the vectors across a tile
//     MULTIPLY_ADD(a, b, c)
//     LOAD_FOURS(from, distance)           groups of four floats that lie so far apart
//     WIDEN_F16(from), NARROW_F16(to, x)   between a vector and float16 in memory
//     WIDEN_BF16(from)
#include "cpu/routines/simd.h"

#include <string.h>

#define INLINE TARGET __attribute__((always_inline)) static inline
#define UNROLLED _Pragma("GCC unroll 16")
#define NOT_UNROLLED _Pragma("GCC unroll 1")

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));

INLINE vector load(const float *from) {
    vector x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, vector x) {
    memcpy(to, &x, sizeof x);
}

INLINE vector splat(float x) {
    return x - (vector){0};
}

INLINE vector choose(integers mask, vector x, vector y) {
    return (vector)((mask & (integers)x) | (~mask & (integers)y));
}

INLINE float sum_lanes(vector x) {
    quad parts[LANES / 4];
    memcpy(parts, &x, sizeof x);
    UNROLLED for (int n = 1; n < LANES / 4; n++) {
        parts[0] += parts[n];
    }
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

INLINE void multiply_steps(vector (*sums)[TILE_VECTORS], const fw_tile *tile, int rows, int64_t begin,
                           int64_t end) {
    const char *a = tile->a;
    const float *panel = tile->panel;
    int64_t stride = tile->a_stride;
    // Unrolled, it runs out of registers and keeps a sum in memory.
    NOT_UNROLLED for (int64_t k = begin; k < end; k++) {
        vector b[TILE_VECTORS];
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            b[j] = load(panel + (k * TILE_VECTORS + j) * LANES);
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            vector factor = splat(((const float *)(a + i * stride))[k]);
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
                sums[i][j] = MULTIPLY_ADD(factor, b[j], sums[i][j]);
            }
        }
    }
}

INLINE void multiply_rows(const fw_tile *tile, int rows) {
    enum { STEPS_PER_FETCH = 4 };
    vector sums[FW_TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            sums[i][j] = (vector){0};
        }
    }
    int64_t k = 0;
    for (int64_t run = 0; run < tile->fetch_runs; run++) {
        for (int64_t line = 0; line < tile->fetch_run_lines && k + STEPS_PER_FETCH <= tile->depth;
             line++, k += STEPS_PER_FETCH) {
            __builtin_prefetch(tile->fetch + run * tile->fetch_stride + 64 * line, 0, 2);
            multiply_steps(sums, tile, rows, k, k + STEPS_PER_FETCH);
        }
    }
    multiply_steps(sums, tile, rows, k, tile->depth);
    const float *initial = tile->initial;
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            vector sum =
                initial ? sums[i][j] + load(initial + i * tile->initial_stride + j * LANES) : sums[i][j];
            store((float *)tile->out + i * tile->out_stride + j * LANES, sum);
        }
    }
}

TARGET void NAMED(fw_multiply_f32)(const fw_tile *given) {
    const fw_tile tile = *given;
    switch (tile.rows) {
    case 1: multiply_rows(&tile, 1); break;
    case 2: multiply_rows(&tile, 2); break;
    case 3: multiply_rows(&tile, 3); break;
    case 4: multiply_rows(&tile, 4); break;
    case 5: multiply_rows(&tile, 5); break;
    default: multiply_rows(&tile, FW_TILE_ROWS); break;
    }
}

TARGET static void copy(float *to, int64_t to_stride, const float *from, int64_t stride, int64_t lines,
                        int64_t length) {
    for (int64_t line = 0; line < lines; line++, to += to_stride, from += stride) {
        int64_t n = 0;
        for (; n + LANES <= length; n += LANES) {
            store(to + n, load(from + n));
        }
        for (; n < length; n++) {
            to[n] = from[n];
        }
    }
}

// The same picks in each group of four lanes. From 4 up they are the second vector's.
#define PICK(n, group) ((n) % 4 + 4 * (group) + (n) / 4 * LANES)
#define PICKS(a, b, c, d, group) PICK(a, group), PICK(b, group), PICK(c, group), PICK(d, group)
#if LANES == 4
#define IN_FOURS(...) PICKS(__VA_ARGS__, 0)
#elif LANES == 8
#define IN_FOURS(...) PICKS(__VA_ARGS__, 0), PICKS(__VA_ARGS__, 1)
#else
#define IN_FOURS(...) \
    PICKS(__VA_ARGS__, 0), PICKS(__VA_ARGS__, 1), PICKS(__VA_ARGS__, 2), PICKS(__VA_ARGS__, 3)
#endif

#ifdef __clang__
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (integers){__VA_ARGS__})
#endif

// Four floats from each of LANES lines. The loads sort the lines into groups, so no shuffle has to leave its
// own.
INLINE void transpose_fours(float *to, int64_t to_stride, const int32_t *places, const float *from,
                            int64_t stride) {
    vector pairs[4];
    UNROLLED for (int n = 0; n < 4; n += 2) {
        vector x = LOAD_FOURS(from + n * stride, 4 * stride);
        vector y = LOAD_FOURS(from + (n + 1) * stride, 4 * stride);
        pairs[n] = SHUFFLE(x, y, IN_FOURS(0, 4, 1, 5));
        pairs[n + 1] = SHUFFLE(x, y, IN_FOURS(2, 6, 3, 7));
    }
    UNROLLED for (int n = 0; n < 4; n += 2) {
        store(to + (places ? places[n] : n) * to_stride,
              SHUFFLE(pairs[n / 2], pairs[n / 2 + 2], IN_FOURS(0, 1, 4, 5)));
        store(to + (places ? places[n + 1] : n + 1) * to_stride,
              SHUFFLE(pairs[n / 2], pairs[n / 2 + 2], IN_FOURS(2, 3, 6, 7)));
    }
}

INLINE void transpose_lines(float *to, int64_t to_stride, const int32_t *places, const float *from,
                            int64_t stride, int64_t lines, int64_t length) {
    int64_t whole_lines = lines / LANES * LANES;
    int64_t whole_length = length / 4 * 4;
    for (int64_t line = 0; line < whole_lines; line += LANES) {
        for (int64_t n = 0; n < whole_length; n += 4) {
            transpose_fours(to + (places ? 0 : n * to_stride) + line, to_stride, places ? places + n : NULL,
                            from + line * stride + n, stride);
        }
    }
    for (int64_t line = 0; line < lines; line++) {
        for (int64_t n = line < whole_lines ? whole_length : 0; n < length; n++) {
            to[(places ? places[n] : n) * to_stride + line] = from[line * stride + n];
        }
    }
}

TARGET static void transpose(float *to, int64_t to_stride, const float *from, int64_t stride, int64_t lines,
                             int64_t length) {
    transpose_lines(to, to_stride, NULL, from, stride, lines, length);
}

TARGET __attribute__((nonnull)) static void transpose_to(float *to, int64_t to_stride, const int32_t *places,
                                                         const float *from, int64_t stride, int64_t lines,
                                                         int64_t length) {
    transpose_lines(to, to_stride, places, from, stride, lines, length);
}

// Two floats, over and over.
INLINE vector splat_pair(const float *from) {
    uint64_t pair = 0;
    memcpy(&pair, from, sizeof pair);
    return (vector)(pair | (uint64_t __attribute__((vector_size(4 * LANES)))){0});
}

TARGET static double multiply_idly(void) {
    enum { CHAINS = 12, STEPS = 1 << 22 };
    volatile float unknown = 0.5F;
    vector factor = splat(unknown);
    vector sums[CHAINS];
    UNROLLED for (int n = 0; n < CHAINS; n++) {
        sums[n] = splat(unknown);
    }
    for (int step = 0; step < STEPS; step++) {
        UNROLLED for (int n = 0; n < CHAINS; n++) {
            sums[n] = MULTIPLY_ADD(sums[n], factor, factor);
        }
    }
    UNROLLED for (int n = 0; n < CHAINS; n++) {
        unknown = sum_lanes(sums[n]);
    }
    return 2.0 * STEPS * CHAINS * LANES;
}

#include "cpu/routines/simd_filters.h"
#include "cpu/routines/simd_softmax.h"
#include "cpu/routines/simd_vectors.h"

#include "cpu/routines/simd_gates.h"
#include "cpu/routines/simd_quantized.h"

#if LANES == 16
// A block of 32 codes is half a vector of bytes here, so weights with a format take AVX2's loops.
static void expand_format(float *to, int64_t to_stride, const fw_codes *weight, int64_t first, int64_t lines,
                          int64_t length) {
    fw_simd_avx2.expand_format(to, to_stride, weight, first, lines, length);
}

static void dot_format(const fw_code_product *product, const fw_codes *weight) {
    fw_simd_avx2.dot_format(product, weight);
}
#else
#include "cpu/routines/simd_formats.h"

#include "cpu/routines/simd_format_sums.h"
#endif

const fw_simd NAMED(fw_simd) = {
    .tile_columns = LANES * TILE_VECTORS,
    .copy = copy,
    .transpose = transpose,
    .transpose_to = transpose_to,
    .widen = widen,
    .narrow = narrow,
    .dot_columns = dot_columns,
    .add_rows = add_rows,
    .filter_channels = filter_channels,
    .spread_taps = spread_taps,
    .spread_pixels = spread_pixels,
    .gather_sums = gather_sums,
    .peak = peak_of,
    .exponentiate = exponentiate,
    .scale = scale,
    .through_softmax = through_softmax,
    .sigmoid = apply_sigmoid,
    .tanh = apply_tanh,
    .expand = expand,
    .dot_codes = dot_codes,
    .expand_format = expand_format,
    .dot_format = dot_format,
    .multiply_idly = multiply_idly,
};

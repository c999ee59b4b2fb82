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

#include "cpu/routines/vectors.h"

INLINE float sum_lanes(vector x) {
    quad parts[LANES / 4];
    memcpy(parts, &x, sizeof x);
    UNROLLED for (int n = 1; n < LANES / 4; n++) {
        parts[0] += parts[n];
    }
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

#define TILE_LOOP NAMED(fw_multiply_f32)
#define STEP_DEPTH 1
#define SPLAT_FACTOR(from, step) splat(((const float *)(from))[step])
#include "cpu/routines/tile_loop.h"

TARGET static void copy(float *to, int64_t to_stride, const float *from, int64_t stride, int64_t lines,
                        int64_t length) {
    for (int64_t line = 0; line < lines; line++, to += to_stride, from += stride) {
        int64_t n = 0;
        for (; n + LANES <= length; n += LANES) {
            store(to + n, load(from + n));
        }
        if (n < length && n > 0) { // The last vector overlaps the one before.
            store(to + length - LANES, load(from + length - LANES));
            continue;
        }
        for (; n < length; n++) {
            to[n] = from[n];
        }
    }
}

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

// Lines that lie a multiple of 4 KiB apart fall in one set of the first cache, which has 8 or 12 ways.
// Sixteen would push each other out between one four and the next, so they are read a whole vector at a time.
INLINE void transpose_lines(float *to, int64_t to_stride, const int32_t *places, const float *from,
                            int64_t stride, int64_t lines, int64_t length) {
    int64_t whole_lines = lines / LANES * LANES;
    int64_t whole_length = length / 4 * 4;
    for (int64_t line = 0; line < whole_lines; line += LANES) {
        int64_t n = 0;
#if LANES == 16
        for (; n + LANES <= length; n += LANES) {
            vector square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                square[i] = load(from + (line + i) * stride + n);
            }
            transpose_square(square);
            UNROLLED for (int i = 0; i < LANES; i++) {
                store(to + (places ? places[n + i] : n + i) * to_stride + line, square[i]);
            }
        }
#endif
        for (; n < whole_length; n += 4) {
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

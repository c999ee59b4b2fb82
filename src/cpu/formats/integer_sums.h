// Rounds stretches of the left operand, and multiplies them by a weight's in integers. loops.h includes it.
//
// The weight's codes count from the middle of their range. If DOT takes them without a sign, a sum starts
// from what that takes away. If it adds up halves of a lane, those may then wrap around on the way, but a
// group of codes of up to six bits ends within their range. Codes of eight bits are cut into two planes of
// four. So nothing saturates, and every instruction set gets the same integers.

#ifdef JOIN_HALVES
enum { SUMS_IN_HALVES = true };
#else
enum { SUMS_IN_HALVES = false };
#define JOIN_HALVES(sums, factor) (sums)
#endif

// A stretch of the weight as DOT takes it. The high plane comes first.
typedef struct {
    vector scales[2], offsets[2];
    words planes[2][FW_STRETCH_WORDS];
} planes;

INLINE int middle_of(const fw_block_format *format) {
    return 1 << (format->codes.low.bits + format->codes.high.bits - 1);
}

INLINE int planes_of(const fw_block_format *format) {
    return SUMS_IN_HALVES && format->codes.low.bits == 8 ? 2 : 1;
}

// Here each lane has a stretch of its own. It leaves whole numbers in `x`, and gives their scale.
INLINE vector round_lanes(words *x, const float *from, int64_t count) {
    const float whole = 0x1.8p23F; // Adding it rounds a number, and leaves that in the lowest bits.
    const uint8_t *starts[LANES];
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        starts[lane] = (const uint8_t *)(from + FW_MIN(lane, count - 1) * FW_STRETCH);
    }
    integers largest = {0}; // As integers, so that a NaN is the largest.
    UNROLLED for (int n = 0; n < FW_STRETCH; n += 4) {
        transpose(x + n, starts, n * (int64_t)sizeof(float));
        UNROLLED for (int k = n; k < n + 4; k++) {
            largest = (integers)LARGER(largest, (integers)(x[k] & INT32_MAX));
        }
    }
    vector peak = (vector)largest;
    vector inverse = choose(peak > 0x1p-119F, INT8_MAX / peak, (vector){0}); // Or it might overflow.
    UNROLLED for (int n = 0; n < FW_STRETCH; n++) {
        x[n] = (words)((vector)x[n] * inverse + whole) - (words)splat(whole);
    }
    return peak / INT8_MAX + peak * 0; // An infinity becomes a NaN.
}

TARGET static void round_stretches(fw_rounded_stretch *to, const float *from, int64_t count,
                                   const fw_block_format *format) {
    uint32_t middle = (uint32_t)middle_of(format) >> 4 * (planes_of(format) - 1);
    for (int64_t first = 0; first < count; first += LANES) {
        words x[FW_STRETCH];
        vector scale = round_lanes(x, from + first * FW_STRETCH, count - first);
        for (int n = 0; n < FW_STRETCH && fw_splits_pairs(format); n += 8) {
            words sorted[] = {x[n], x[n + 2], x[n + 4], x[n + 6], x[n + 1], x[n + 3], x[n + 5], x[n + 7]};
            memcpy(x + n, sorted, sizeof sorted);
        }
        words codes[FW_STRETCH_WORDS];
        words halves[2][2] = {0}; // For each group, the sums of the elements that meet each half of a lane.
        UNROLLED for (int n = 0; n < FW_STRETCH_WORDS; n++) {
            const words *four = x + 4 * n;
            codes[n] = (four[0] & 0xff) | (four[1] & 0xff) << 8 | (four[2] & 0xff) << 16 | four[3] << 24;
            halves[n / 4][0] += four[0] + four[1];
            halves[n / 4][1] += four[2] + four[3];
        }
        if (fw_groups_in_stretch(format) == 1) {
            halves[0][0] += halves[1][0];
            halves[0][1] += halves[1][1];
        }
        words starts[2];
        vector sums[2];
        UNROLLED for (int g = 0; g < 2; g++) {
            words whole = halves[g][0] + halves[g][1];
            starts[g] = SUMS_IN_HALVES ? (-middle * halves[g][0] & 0xffff) | -middle * halves[g][1] << 16
                                       : -middle * whole;
            sums[g] = __builtin_convertvector((integers)whole, vector) * scale;
        }
        for (int lane = 0; lane < FW_MIN(LANES, count - first); lane++) {
            UNROLLED for (int n = 0; n < FW_STRETCH_WORDS; n++) {
                memcpy(to[first + lane].codes + 4 * n, &(uint32_t){codes[n][lane]}, 4);
            }
            to[first + lane].scale = scale[lane];
            UNROLLED for (int g = 0; g < 2; g++) {
                to[first + lane].starts[g] = starts[g][lane];
                to[first + lane].sums[g] = sums[g][lane];
            }
        }
    }
}

INLINE void to_planes(planes *to, const fw_block_format *format, const stretch *from) {
    UNROLLED for (int n = 0; n < FW_STRETCH_WORDS; n++) {
        words codes = from->codes[n];
        if (planes_of(format) == 2) {
            to->planes[0][n] = codes >> 4 & 0x0f0f0f0f;
            to->planes[1][n] = codes & 0x0f0f0f0f;
        } else {
            to->planes[0][n] = HAS_SIGNED_CODES ? (words)((bytes)codes - (uint8_t)middle_of(format)) : codes;
        }
    }
    UNROLLED for (int g = 0; g < fw_groups_in_stretch(format); g++) {
        to->scales[g] = from->scales[g];
        if (format->kind == FW_PLAIN_INTEGERS || format->minimum_at != FW_NOWHERE) {
            to->offsets[g] =
                MULTIPLY_ADD((float)middle_of(format) - from->zero, from->scales[g], from->offsets[g]);
        }
    }
}

INLINE words splat_word(const void *from) {
    uint32_t word = 0;
    memcpy(&word, from, sizeof word);
    return (words){0} + word;
}

// Adds the products of one stretch of some rows, and so many vectors of columns, to `totals`.
INLINE void add_integers(vector *totals, int rows, int vectors, shape kind, const planes *weights,
                         const fw_rounded_stretch *x, int64_t stride) {
    int steps = FW_STRETCH_WORDS / kind.groups;
    UNROLLED for (int g = 0; g < kind.groups; g++) {
        words sums[TILE_ROWS][TILE_VECTORS][2];
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < vectors; j++) {
                sums[i][j][0] = HAS_SIGNED_CODES ? (words){0} : splat_word(&x[i * stride].starts[g]);
                sums[i][j][1] = (words){0};
            }
        }
        UNROLLED for (int n = g * steps; n < (g + 1) * steps; n++) {
            UNROLLED for (int i = 0; i < rows; i++) {
                words four = splat_word(x[i * stride].codes + 4 * n);
                UNROLLED for (int j = 0; j < vectors; j++) {
                    UNROLLED for (int plane = 0; plane < kind.planes; plane++) {
                        sums[i][j][plane] = (words)DOT(sums[i][j][plane], weights[j].planes[plane][n], four);
                    }
                }
            }
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int j = 0; j < vectors; j++) {
                words sum = kind.planes == 1 ? (words)JOIN_HALVES(sums[i][j][0], 1)
                                             : (words)JOIN_HALVES(sums[i][j][0], 16) +
                                                   (words)JOIN_HALVES(sums[i][j][1], 1);
                vector *total = &totals[i * TILE_VECTORS + j];
                *total = MULTIPLY_ADD(__builtin_convertvector((integers)sum, vector),
                                      weights[j].scales[g] * x[i * stride].scale, *total);
                if (kind.has_offsets) {
                    *total = MULTIPLY_ADD(weights[j].offsets[g], splat(x[i * stride].sums[g]), *total);
                }
            }
        }
    }
}

// Multiplies stretches of floats by a weight's. loops.h includes it.
//
// A code's zero is taken from it before it meets an element of the left operand. Taking it from the sum would
// be cheaper, but a large element would then drown the others even where its weight is 0.

// Gives the codes a sign. A code of eight bits less a zero of its own might not fit in a byte, so it counts
// from the middle of its range, and `zero` keeps the rest.
INLINE void center_codes(stretch *s, const fw_block_format *format) {
    bool is_wide = format->codes.low.bits == 8;
    words zero = (words){0} + format->codes.bias;
    if (format->kind == FW_PLAIN_INTEGERS && !is_wide) {
        zero = (words) __builtin_convertvector(s->zero, integers);
    }
    UNROLLED for (int n = 0; n < FW_STRETCH_WORDS; n++) {
        s->codes[n] = (words)((bytes)s->codes[n] - (bytes)(zero * 0x01010101U));
    }
    s->zero = (s->zero - (float)format->codes.bias) * 0x1p24F;
}

// That byte of each lane with its sign, times 2^24.
INLINE vector top_byte(words codes, int byte) {
    words top = byte == 0 ? codes << 24 : byte == 3 ? codes & 0xff000000 : (words)TOP_BYTE(codes, byte);
    return __builtin_convertvector((integers)top, vector);
}

// Adds the products of one stretch of up to two rows, and one vector of columns, to `totals`. The codes have
// been centered.
INLINE void add_floats(vector *totals, int rows, shape kind, const stretch *weights,
                       const fw_float_stretch *x, int64_t stride) {
    int steps = FW_STRETCH_WORDS / kind.groups;
    UNROLLED for (int g = 0; g < kind.groups; g++) {
        vector sums[2][4] = {0};
        UNROLLED for (int n = g * steps; n < (g + 1) * steps; n++) {
            words codes = weights->codes[n];
            UNROLLED for (int byte = 0; byte < 4; byte++) {
                vector code = kind.has_zeros ? top_byte(codes, byte) - weights->zero : top_byte(codes, byte);
                UNROLLED for (int i = 0; i < rows; i++) {
                    sums[i][byte] =
                        MULTIPLY_ADD(code, splat(x[i * stride].values[4 * n + byte]), sums[i][byte]);
                }
            }
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            vector sum = ((sums[i][0] + sums[i][1]) + (sums[i][2] + sums[i][3])) * 0x1p-24F;
            vector *total = &totals[i * TILE_VECTORS];
            *total = MULTIPLY_ADD(sum, weights->scales[g], *total);
            if (kind.has_offsets) {
                *total = MULTIPLY_ADD(splat(x[i * stride].sums[g]), weights->offsets[g], *total);
            }
        }
    }
}

// Multiplies stretches of floats by a weight's. loops.h includes it.

// Adds the products of one stretch of up to two rows, and one vector of columns, to `totals`.
//
// Each of a lane's four codes is masked and converted where it lies. So it has a sum of its own, which is too
// large by a power of two.
INLINE void add_floats(vector *totals, int rows, int groups, bool has_offsets, const stretch *weights,
                       const fw_float_stretch *x, int64_t stride) {
    int steps = FW_STRETCH_WORDS / groups;
    UNROLLED for (int g = 0; g < groups; g++) {
        vector sums[2][4] = {0};
        UNROLLED for (int n = g * steps; n < (g + 1) * steps; n++) {
            words codes = weights->codes[n];
            UNROLLED for (int byte = 0; byte < 4; byte++) {
                words one = byte == 3 ? codes >> 24 : codes & 0xffU << 8 * byte;
                vector code = __builtin_convertvector((integers)one, vector);
                UNROLLED for (int i = 0; i < rows; i++) {
                    sums[i][byte] =
                        MULTIPLY_ADD(code, splat(x[i * stride].values[4 * n + byte]), sums[i][byte]);
                }
            }
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            vector whole = splat(x[i * stride].sums[g]);
            vector sum = MULTIPLY_ADD(sums[i][1], splat(0x1p-8F), sums[i][0]) +
                         MULTIPLY_ADD(sums[i][2], splat(0x1p-16F), sums[i][3]);
            sum = MULTIPLY_ADD(-weights->zero, whole, sum);
            vector *total = &totals[i * TILE_VECTORS];
            *total = MULTIPLY_ADD(sum, weights->scales[g], *total);
            if (has_offsets) {
                *total = MULTIPLY_ADD(whole, weights->offsets[g], *total);
            }
        }
    }
}

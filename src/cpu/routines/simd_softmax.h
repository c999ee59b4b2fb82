// The inner loops of attention, which simd_body.h includes.

// y if x is NaN.
INLINE vector greater(vector x, vector y) {
    return choose(x > y, x, y);
}

TARGET static float peak_of(const float *values, int64_t count, float start) {
    enum { CHAINS = 4 };
    vector peaks[CHAINS] = {splat(start), splat(start), splat(start), splat(start)};
    int64_t n = 0;
    for (; n + CHAINS * LANES <= count; n += CHAINS * LANES) {
        UNROLLED for (int chain = 0; chain < CHAINS; chain++) {
            peaks[chain] = greater(load(values + n + chain * LANES), peaks[chain]);
        }
    }
    vector peak = greater(greater(peaks[0], peaks[1]), greater(peaks[2], peaks[3]));
    for (; n + LANES <= count; n += LANES) {
        peak = greater(load(values + n), peak);
    }
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        start = FW_MAX(peak[lane], start);
    }
    for (; n < count; n++) {
        start = FW_MAX(values[n], start);
    }
    return start;
}

// For x up to 0. What would be subnormal is 0.
INLINE vector decay(vector x) {
    static const float tail[] = {0.00836660154F, 0.0416662805F, 0.166665435F, 0.5F, 1, 1};
    vector shifted = MULTIPLY_ADD(x, splat(1.44269504F), splat(0x1.8p23F + 127));
    vector twos = shifted - (0x1.8p23F + 127);
    vector r = MULTIPLY_ADD(twos, splat(2.12194440e-4F), MULTIPLY_ADD(twos, splat(-0.693359375F), x));
    vector sum = splat(0.0013946481F);
    UNROLLED for (size_t n = 0; n < FW_COUNT(tail); n++) {
        sum = MULTIPLY_ADD(sum, r, splat(tail[n]));
    }
    integers vanishes = x < -80;
    return choose(vanishes, (vector){0}, sum) *
           choose(vanishes, (vector){0}, (vector)(((integers)shifted & 255) << 23));
}

TARGET static float exponentiate(float *values, int64_t count, float peak) {
    vector sums = {0};
    int64_t n = 0;
    for (; n + LANES <= count; n += LANES) {
        vector weights = decay(load(values + n) - peak);
        store(values + n, weights);
        sums += weights;
    }
    if (n < count) {
        vector rest = splat(-__builtin_inff());
        memcpy(&rest, values + n, (size_t)(count - n) * sizeof(float));
        rest = decay(rest - peak);
        memcpy(values + n, &rest, (size_t)(count - n) * sizeof(float));
        sums += rest;
    }
    return sum_lanes(sums);
}

TARGET static void scale(float *to, const float *from, int64_t count, float factor) {
    int64_t n = 0;
    for (; n + LANES <= count; n += LANES) {
        store(to + n, load(from + n) * factor);
    }
    for (; n < count; n++) {
        to[n] = from[n] * factor;
    }
}

TARGET static void through_softmax(float *gradients, const float *weights, int64_t count, float factor) {
    vector sums = {0};
    int64_t whole = count / LANES * LANES;
    for (int64_t n = 0; n < whole; n += LANES) {
        sums = MULTIPLY_ADD(load(gradients + n), load(weights + n), sums);
    }
    float mean = sum_lanes(sums);
    for (int64_t n = whole; n < count; n++) {
        mean += gradients[n] * weights[n];
    }
    for (int64_t n = 0; n < whole; n += LANES) {
        store(gradients + n, (load(gradients + n) - mean) * load(weights + n) * factor);
    }
    for (int64_t n = whole; n < count; n++) {
        gradients[n] = (gradients[n] - mean) * weights[n] * factor;
    }
}

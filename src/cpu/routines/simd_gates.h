// The activations of recurrent layers, which simd_body.h includes after the exponential of simd_softmax.h.

INLINE vector sigmoid_of(vector x) {
    vector small = decay(choose(x < 0, x, -x));
    return choose(x < 0, small, splat(1)) / (1 + small);
}

// Near 0 the quotient would lose its digits, and the Taylor series has them all.
INLINE vector tanh_of(vector x) {
    static const float series[] = {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1};
    vector squares = x * x;
    vector sum = splat(62.0F / 2835);
    UNROLLED for (size_t n = 0; n < FW_COUNT(series); n++) {
        sum = MULTIPLY_ADD(sum, squares, splat(series[n]));
    }
    vector small = decay(2 * choose(x < 0, x, -x));
    vector magnitude = (1 - small) / (1 + small);
    return choose(squares < 0.0625F, x * sum, choose(x < 0, -magnitude, magnitude));
}

INLINE void activate(float *values, int64_t count, bool is_tanh) {
    int64_t n = 0;
    for (; n + LANES <= count; n += LANES) {
        store(values + n, is_tanh ? tanh_of(load(values + n)) : sigmoid_of(load(values + n)));
    }
    if (n < count) {
        vector rest = {0};
        memcpy(&rest, values + n, (size_t)(count - n) * sizeof(float));
        rest = is_tanh ? tanh_of(rest) : sigmoid_of(rest);
        memcpy(values + n, &rest, (size_t)(count - n) * sizeof(float));
    }
}

TARGET static void apply_sigmoid(float *values, int64_t count) {
    activate(values, count, false);
}

TARGET static void apply_tanh(float *values, int64_t count) {
    activate(values, count, true);
}

// The inner loops of convolution that are no matmul, which simd_body.h includes.

INLINE void filter_vectors(const fw_pixel *p, int64_t first, int count) {
    vector sums[8];
    UNROLLED for (int j = 0; j < count; j++) {
        sums[j] = p->bias ? load(p->bias + first + j * LANES) : (vector){0};
    }
    for (int64_t row = 0; row < p->rows; row++) {
        const float *image = p->image + row * p->image_row_step + first;
        const float *weights = p->weights + row * p->weight_row_step + first;
        for (int64_t column = 0; column < p->columns; column++) {
            UNROLLED for (int j = 0; j < count; j++) {
                sums[j] = MULTIPLY_ADD(load(image + column * p->image_column_step + j * LANES),
                                       load(weights + column * p->channels + j * LANES), sums[j]);
            }
        }
    }
    UNROLLED for (int j = 0; j < count; j++) {
        store(p->out + first + j * LANES, sums[j]);
    }
}

TARGET static void filter_channels(const fw_pixel *given) {
    const fw_pixel p = *given;
    int64_t n = 0;
    UNROLLED for (int shift = 3; shift >= 0; shift--) {
        for (; n + (LANES << shift) <= p.channels; n += LANES << shift) {
            filter_vectors(&p, n, 1 << shift);
        }
    }
    for (; n < p.channels; n++) {
        float sum = p.bias ? p.bias[n] : 0;
        for (int64_t row = 0; row < p.rows; row++) {
            for (int64_t column = 0; column < p.columns; column++) {
                sum += p.image[row * p.image_row_step + column * p.image_column_step + n] *
                       p.weights[row * p.weight_row_step + column * p.channels + n];
            }
        }
        p.out[n] = sum;
    }
}

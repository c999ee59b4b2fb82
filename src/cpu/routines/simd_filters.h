// The inner loops of convolution that are no matmul, which simd_body.h includes.

// For each lane of the filters from `first`, channel `member` of its group.
INLINE vector members_of_groups(const float *image, int64_t first, int group, int member) {
    if (group >= LANES) {
        return splat(image[first / group * group + member]);
    }
    vector channels = load(image + first);
    vector members = channels;
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        members[lane] = channels[lane / group * group + member];
    }
    return members;
}

INLINE void filter_vectors(const fw_pixel *p, int64_t first, int count, int group) {
    vector sums[8];
    UNROLLED for (int j = 0; j < count; j++) {
        sums[j] = p->bias ? load(p->bias + first + j * LANES) : (vector){0};
    }
    for (int64_t row = 0; row < p->rows; row++) {
        for (int64_t column = 0; column < p->columns; column++) {
            const float *image =
                p->image + row * p->image_row_step + column * p->image_column_step + first / group * group;
            const float *weights =
                p->weights + row * p->weight_row_step + column * group * p->channels + first;
            UNROLLED for (int member = 0; member < group; member++, weights += p->channels) {
                UNROLLED for (int j = 0; j < count; j++) {
                    sums[j] = MULTIPLY_ADD(members_of_groups(image, j * LANES, group, member),
                                           load(weights + j * LANES), sums[j]);
                }
            }
        }
    }
    UNROLLED for (int j = 0; j < count; j++) {
        store(p->out + first + j * LANES, sums[j]);
    }
}

// Returns how many channels it has done.
INLINE int64_t filter_groups(const fw_pixel *p, int group) {
    int64_t n = 0;
    UNROLLED for (int shift = 3; shift >= 0; shift -= group > 1 ? 3 : 1) {
        for (; n + (LANES << shift) <= p->channels; n += LANES << shift) {
            filter_vectors(p, n, 1 << shift, group);
        }
    }
    return n;
}

TARGET static void filter_channels(const fw_pixel *given) {
    const fw_pixel p = *given;
    int64_t n = 0;
    switch (p.group) {
    case 1: n = filter_groups(&p, 1); break;
    case 2: n = filter_groups(&p, 2); break;
    case 4: n = filter_groups(&p, 4); break;
    case 8: n = filter_groups(&p, 8); break;
    default: n = filter_groups(&p, FW_LARGEST_SMALL_GROUP); break;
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

INLINE void spread_three(vector *to, vector a, vector b, vector c) {
    to[0] = a;
    to[1] = (a + c + b) * 0.5F;
    to[2] = (a + c - b) * 0.5F;
    to[3] = c;
}

TARGET static void spread_taps(float *points, int64_t distance, const float *taps) {
    enum { WIDTH = LANES * TILE_VECTORS };
    for (int n = 0; n < WIDTH; n += LANES) {
        vector tall[4][3];
        UNROLLED for (int x = 0; x < 3; x++) {
            vector column[4];
            spread_three(column, load(taps + x * WIDTH + n), load(taps + (3 + x) * WIDTH + n),
                         load(taps + (6 + x) * WIDTH + n));
            UNROLLED for (int y = 0; y < 4; y++) {
                tall[y][x] = column[y];
            }
        }
        UNROLLED for (int y = 0; y < 4; y++) {
            vector row[4];
            spread_three(row, tall[y][0], tall[y][1], tall[y][2]);
            UNROLLED for (int x = 0; x < 4; x++) {
                store(points + (4 * y + x) * distance + n, row[x]);
            }
        }
    }
}

INLINE void spread_four(vector *x, int step) {
    vector a = x[0];
    vector b = x[step];
    vector c = x[2 * step];
    x[0] = a - c;
    x[step] = b + c;
    x[2 * step] = c - b;
    x[3 * step] = b - x[3 * step];
}

TARGET static void spread_pixels(float *points, int64_t distance, float *const *pixels, int64_t channels) {
    for (int64_t n = 0; n < channels; n += LANES) {
        vector x[16];
        UNROLLED for (int k = 0; k < 16; k++) {
            x[k] = load(pixels[k] + n);
        }
        UNROLLED for (int k = 0; k < 8; k++) {
            spread_four(x + (k < 4 ? 4 * k : k - 4), k < 4 ? 1 : 4);
        }
        UNROLLED for (int k = 0; k < 16; k++) {
            store(points + k * distance + n, x[k]);
        }
    }
}

TARGET static bool gather_sums(float *const *pixels, int64_t first, int64_t count, const float *points,
                               int64_t distance, const float *bias) {
    vector poison = {0};
    for (int64_t n = 0; n < count; n += LANES) {
        vector wide[4][2];
        UNROLLED for (int y = 0; y < 4; y++) {
            const float *row = points + 4 * y * distance + n;
            wide[y][0] = load(row) + load(row + distance) + load(row + 2 * distance);
            wide[y][1] = load(row + distance) - load(row + 2 * distance) - load(row + 3 * distance);
        }
        vector start = bias ? load(bias + first + n) : (vector){0};
        UNROLLED for (int x = 0; x < 2; x++) {
            vector upper = wide[0][x] + wide[1][x] + wide[2][x] + start;
            vector lower = wide[1][x] - wide[2][x] - wide[3][x] + start;
            store(pixels[x] + first + n, upper);
            store(pixels[2 + x] + first + n, lower);
            poison += (upper + lower) * 0;
        }
    }
    return sum_lanes(poison) == 0;
}

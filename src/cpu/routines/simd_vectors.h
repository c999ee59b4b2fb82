// The inner loops for half types, and for a few vectors times a matrix, which simd_body.h includes.

INLINE vector load_as(fw_dtype dtype, const void *from, int64_t position) {
    if (dtype == FW_F32) {
        return load((const float *)from + position);
    }
    const uint16_t *halves = (const uint16_t *)from + position;
    return dtype == FW_BF16 ? (vector)WIDEN_BF16(halves) : (vector)WIDEN_F16(halves);
}

INLINE float element_as(fw_dtype dtype, const void *from, int64_t position) {
    return dtype == FW_F32 ? ((const float *)from)[position]
                           : (float)fw_scalar_load(dtype, from, position).real;
}

INLINE int64_t bytes_of(fw_dtype dtype) {
    return dtype == FW_F32 ? 4 : 2;
}

TARGET static void widen(float *to, const void *from, fw_dtype dtype, int64_t length) {
    int64_t n = 0;
    for (; n + LANES <= length; n += LANES) {
        store(to + n, load_as(dtype, from, n));
    }
    for (; n < length; n++) {
        to[n] = element_as(dtype, from, n);
    }
}

TARGET static void narrow(void *to, fw_dtype dtype, const float *from, int64_t length) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
    int64_t n = 0;
    for (; n + LANES <= length; n += LANES) {
        vector x = load(from + n);
        if (dtype == FW_F16) {
            NARROW_F16((uint16_t *)to + n, x);
        } else {
            words is_nan = (words)(((integers)x & INT32_MAX) > 0x7f800000);
            halves rounded =
                __builtin_convertvector((((words)x + 0x7fff + ((words)x >> 16 & 1)) | is_nan) >> 16, halves);
            memcpy((uint16_t *)to + n, &rounded, sizeof rounded);
        }
    }
    for (; n < length; n++) {
        fw_scalar_store(dtype, to, n, (fw_scalar){.real = from[n]});
    }
}

// A thin product is bound by memory, and one core keeps more loads in flight if it reads several streams side
// by side. Each must run through memory of its own: hardware prefetchers follow one stream in a page, so that
// neighbouring lines of the matrix, read side by side, come at half the speed.
enum { LINE_BYTES = 64, MOST_STREAMS = 8, AHEAD_BYTES = 256 };
enum { TOGETHER_ROWS = LANES * TILE_VECTORS > 8 ? 4 : 1 }; // The portable loops are kept small.

// The sum of the lanes of each of four vectors.
INLINE quad sum_each(const vector *x) {
    vector first = SHUFFLE(x[0], x[1], IN_FOURS(0, 4, 1, 5)) + SHUFFLE(x[0], x[1], IN_FOURS(2, 6, 3, 7));
    vector second = SHUFFLE(x[2], x[3], IN_FOURS(0, 4, 1, 5)) + SHUFFLE(x[2], x[3], IN_FOURS(2, 6, 3, 7));
    vector all = SHUFFLE(first, second, IN_FOURS(0, 1, 4, 5)) + SHUFFLE(first, second, IN_FOURS(2, 3, 6, 7));
    quad parts[LANES / 4];
    memcpy(parts, &all, sizeof all);
    UNROLLED for (int n = 1; n < LANES / 4; n++) {
        parts[0] += parts[n];
    }
    return parts[0];
}

// How far a stream fetches ahead, in bytes. More rows take longer over each line of the cache.
INLINE int64_t distance_ahead(const fw_thin_product *p, fw_dtype dtype, int64_t length) {
    int64_t wanted = (int64_t)AHEAD_BYTES << FW_MIN(p->rows - 1, TOGETHER_ROWS - 1);
    int64_t line = length * bytes_of(dtype);
    return line >= wanted ? wanted : fw_ceil_div(wanted, line) * p->stride * bytes_of(dtype);
}

// The constants for which a loop is compiled.
typedef struct {
    fw_dtype dtype;
    int rows, streams;
} thin_shape;

#if LANES == 4
#define EVERY_OTHER(n) n, n + 2, n + 4, n + 6
#elif LANES == 8
#define EVERY_OTHER(n) n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14
#else
#define EVERY_OTHER(n)                                                                                     \
    n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14, n + 16, n + 18, n + 20, n + 22, n + 24, n + 26, \
        n + 28, n + 30
#endif

// Dot products take a pair of vectors at a time. A pair of bfloat16 is cheapest to widen as its even and its
// odd elements.
enum { PAIR = 2 * LANES };

INLINE vector half_of_pair(fw_dtype dtype, const void *from, int64_t position, int half) {
    if (dtype != FW_BF16) {
        return load_as(dtype, from, position + half * LANES);
    }
    words pairs;
    memcpy(&pairs, (const uint16_t *)from + position, sizeof pairs);
    return (vector)(half ? pairs & 0xffff0000 : pairs << 16);
}

TARGET static const void *pad(float to[PAIR], const void *from, int64_t bytes) {
    return memcpy(memset(to, 0, PAIR * sizeof *to), from, (size_t)bytes);
}

// Copies `x` to `spare` in the order in which the tiles read it. The last tile is filled with its last row,
// and the last pair with zeros.
INLINE void arrange(const fw_thin_product *p, thin_shape shape) {
    float *to = p->spare;
    for (int64_t row = 0; row < p->rows; row += shape.rows) {
        for (int64_t k = 0; k < p->depth; k += PAIR, to += shape.rows * PAIR) {
            NOT_UNROLLED for (int i = 0; i < shape.rows; i++) {
                const float *from = p->x + FW_MIN(row + i, p->rows - 1) * p->x_stride + k;
                float padded[PAIR];
                from = k + PAIR > p->depth ? pad(padded, from, (p->depth - k) * 4) : from;
                vector x = load(from);
                vector y = load(from + LANES);
                bool alternates = shape.dtype == FW_BF16;
                store(to + i * LANES, alternates ? SHUFFLE(x, y, EVERY_OTHER(0)) : x);
                store(to + (shape.rows + i) * LANES, alternates ? SHUFFLE(x, y, EVERY_OTHER(1)) : y);
            }
        }
    }
}

INLINE void add_pair(vector *sums, thin_shape shape, const float *x, const char *const *lines, int64_t k) {
    UNROLLED for (int half = 0; half < 2; half++) {
        vector weights[MOST_STREAMS];
        UNROLLED for (int j = 0; j < shape.streams; j++) {
            weights[j] = half_of_pair(shape.dtype, lines[j], k, half);
        }
        UNROLLED for (int i = 0; i < shape.rows; i++) {
            vector factor = load(x + (k + half * LANES) * shape.rows + i * LANES);
            UNROLLED for (int j = 0; j < shape.streams; j++) {
                sums[i * shape.streams + j] = MULTIPLY_ADD(factor, weights[j], sums[i * shape.streams + j]);
            }
        }
    }
}

// Some rows times the columns `column`, `column + gap` and so on. A stream past the last column repeats that
// one without storing.
INLINE void dot_tile(const fw_thin_product *p, thin_shape shape, int64_t row, int64_t column, int64_t gap,
                     int64_t ahead) {
    int64_t bytes = bytes_of(shape.dtype);
    int64_t depth = p->depth / PAIR * PAIR;
    int64_t step = FW_MAX(LINE_BYTES / bytes, PAIR);
    const float *x = p->spare + row * fw_ceil_div(p->depth, PAIR) * PAIR;
    const char *lines[MOST_STREAMS];
    float padded[MOST_STREAMS][PAIR];
    UNROLLED for (int j = 0; j < shape.streams; j++) {
        lines[j] = (const char *)p->matrix + FW_MIN(column + j * gap, p->columns - 1) * p->stride * bytes;
    }
    for (int j = 0; j < shape.streams && depth < p->depth; j++) {
        pad(padded[j], lines[j] + depth * bytes, (p->depth - depth) * bytes);
    }
    vector sums[2 * MOST_STREAMS] = {0};
    int64_t k = 0;
    NOT_UNROLLED for (; k + step <= depth; k += step) {
        UNROLLED for (int n = 0; n < shape.streams * step * bytes / LINE_BYTES; n++) {
            __builtin_prefetch(lines[n % shape.streams] + k * bytes + n / shape.streams * LINE_BYTES + ahead);
        }
        UNROLLED for (int n = 0; n < step; n += PAIR) {
            add_pair(sums, shape, x, lines, k + n);
        }
    }
    NOT_UNROLLED for (; k < p->depth; k += PAIR) {
        const char *rest[MOST_STREAMS];
        UNROLLED for (int j = 0; j < shape.streams; j++) {
            rest[j] = k < depth ? lines[j] + k * bytes : (const char *)padded[j];
        }
        add_pair(sums, shape, x + k * shape.rows, rest, 0);
    }
    UNROLLED for (int first = 0; first < shape.rows * shape.streams; first += 4) {
        quad totals = sum_each(sums + first);
        UNROLLED for (int n = first; n < FW_MIN(first + 4, shape.rows * shape.streams); n++) {
            int64_t i = row + n / shape.streams;
            int64_t j = column + n % shape.streams * gap;
            if (i < p->rows && j < p->columns) {
                p->out[i * p->out_stride + j] += totals[n - first];
            }
        }
    }
}

// The sums, a vector of each stream and one of `x` must fit in the registers.
INLINE void dot_all(const fw_thin_product *p, fw_dtype dtype, int rows) {
    thin_shape shape = {dtype, rows, rows == 1 ? MOST_STREAMS : rows > 2 && TILE_VECTORS == 2 ? 3 : 4};
    int64_t gap = fw_ceil_div(p->columns, shape.streams);
    int64_t ahead = distance_ahead(p, dtype, p->depth);
    arrange(p, shape);
    for (int64_t column = 0; column < gap; column++) {
        for (int64_t row = 0; row < p->rows; row += rows) {
            dot_tile(p, shape, row, column, gap, ahead);
        }
    }
}

// Adds to some rows the lines `k`, `k + gap` and so on, over the whole pairs of the columns.
INLINE void add_tile(const fw_thin_product *p, thin_shape shape, int64_t row, int64_t k, int64_t gap,
                     int64_t ahead) {
    int64_t bytes = bytes_of(shape.dtype);
    int64_t rows = FW_MIN(shape.rows, p->rows - row);
    int64_t columns = p->columns;
    int64_t out_stride = p->out_stride;
    int64_t distance = gap * p->stride * bytes;
    const char *first = (const char *)p->matrix + k * p->stride * bytes;
    float *out = p->out + row * out_stride;
    float factors[MOST_STREAMS][TOGETHER_ROWS];
    UNROLLED for (int n = 0; n < shape.streams; n++) {
        UNROLLED for (int i = 0; i < shape.rows; i++) {
            factors[n][i] = p->x[FW_MIN(row + i, p->rows - 1) * p->x_stride + k + n * gap];
        }
    }
    for (int64_t j = 0; j + PAIR <= columns; j += PAIR) {
        vector sums[TOGETHER_ROWS][2] = {0};
        UNROLLED for (int n = 0; n < shape.streams; n++) {
            const char *line = first + n * distance;
            __builtin_prefetch(line + j * bytes + ahead);
            vector weights[] = {load_as(shape.dtype, line, j), load_as(shape.dtype, line, j + LANES)};
            UNROLLED for (int i = 0; i < 2 * shape.rows; i++) {
                sums[i / 2][i % 2] =
                    MULTIPLY_ADD(splat(factors[n][i / 2]), weights[i % 2], sums[i / 2][i % 2]);
            }
        }
        UNROLLED for (int i = 0; i < 2 * shape.rows; i++) {
            if (i / 2 < rows) {
                float *to = out + i / 2 * out_stride + j + i % 2 * LANES;
                store(to, load(to) + sums[i / 2][i % 2]);
            }
        }
    }
}

// Adds one line of the matrix to every row, from some column on.
TARGET __attribute__((noinline)) static void add_line(const fw_thin_product *p, int64_t k, int64_t first) {
    for (int64_t i = 0; i < p->rows; i++) {
        float *out = p->out + i * p->out_stride;
        float factor = p->x[i * p->x_stride + k];
        int64_t j = first;
        for (; j + LANES <= p->columns; j += LANES) {
            vector weights = load_as(p->dtype, p->matrix, k * p->stride + j);
            store(out + j, MULTIPLY_ADD(splat(factor), weights, load(out + j)));
        }
        NOT_UNROLLED for (; j < p->columns; j++) {
            out[j] += factor * element_as(p->dtype, p->matrix, k * p->stride + j);
        }
    }
}

INLINE void add_all(const fw_thin_product *p, fw_dtype dtype, int rows) {
    int64_t gap = p->depth / MOST_STREAMS;
    int64_t ahead =
        p->columns == p->stride ? distance_ahead(p, dtype, p->columns) : p->stride * bytes_of(dtype);
    for (int64_t k = 0; k < gap; k++) {
        for (int64_t row = 0; row < p->rows; row += rows) {
            add_tile(p, (thin_shape){dtype, rows, MOST_STREAMS}, row, k, gap, ahead);
        }
    }
    // What the tiles have left: the last columns, and the last lines.
    int64_t lines = gap * MOST_STREAMS;
    int64_t columns = p->columns / PAIR * PAIR;
    for (int64_t k = columns < p->columns ? 0 : lines; k < p->depth; k++) {
        add_line(p, k, k < lines ? columns : 0);
    }
}

INLINE int64_t rows_of_tile(int64_t rows) {
    return TOGETHER_ROWS == 1 ? 1 : fw_ceil_div(rows, fw_ceil_div(rows, TOGETHER_ROWS));
}

// Each type and count of rows gets loops of its own.
#define FOR_EACH_COUNT(loops, dtype)                           \
    switch (rows_of_tile(p.rows)) {                            \
    case 1: loops(&p, dtype, 1); break;                        \
    case 2: loops(&p, dtype, FW_MIN(2, TOGETHER_ROWS)); break; \
    case 3: loops(&p, dtype, FW_MIN(3, TOGETHER_ROWS)); break; \
    default: loops(&p, dtype, TOGETHER_ROWS); break;           \
    }

#define FOR_EACH_SHAPE(name, loops)                         \
    TARGET static void name(const fw_thin_product *given) { \
        const fw_thin_product p = *given;                   \
        switch (p.dtype) {                                  \
        case FW_F16: FOR_EACH_COUNT(loops, FW_F16) break;   \
        case FW_BF16: FOR_EACH_COUNT(loops, FW_BF16) break; \
        default: FOR_EACH_COUNT(loops, FW_F32) break;       \
        }                                                   \
    }

FOR_EACH_SHAPE(dot_columns, dot_all)
FOR_EACH_SHAPE(add_rows, add_all)

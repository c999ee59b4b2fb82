// The inner loops for half types, and for a vector times a matrix, which simd_body.h includes.

INLINE vector widen_bf16(const void *from) {
    uint16_t __attribute__((vector_size(2 * LANES))) halves;
    memcpy(&halves, from, sizeof halves);
    return (vector)(__builtin_convertvector(halves, words) << 16);
}

INLINE vector load_as(fw_dtype dtype, const void *from, int64_t position) {
    if (dtype == FW_F32) {
        return load((const float *)from + position);
    }
    const uint16_t *halves = (const uint16_t *)from + position;
    return dtype == FW_BF16 ? widen_bf16(halves) : (vector)WIDEN_F16(halves);
}

INLINE float element_as(fw_dtype dtype, const void *from, int64_t position) {
    return dtype == FW_F32 ? ((const float *)from)[position]
                           : (float)fw_scalar_load(dtype, from, position).real;
}

INLINE void fetch_as(fw_dtype dtype, const void *from, int64_t position) {
    __builtin_prefetch((const char *)from + position * (dtype == FW_F32 ? 4 : 2));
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

enum { STREAMS = 8 }; // Lines of a matrix that are read side by side.

typedef struct {
    const void *data;
    fw_dtype dtype;
    int64_t stride;
} matrix_lines;

INLINE void dot_some(float *out, const float *x, matrix_lines matrix, int64_t first, int64_t depth,
                     int count) {
    vector sums[STREAMS] = {0};
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES) {
        UNROLLED for (int j = 0; j < count; j++) {
            fetch_as(matrix.dtype, matrix.data, (first + j + STREAMS) * matrix.stride + k);
            sums[j] = MULTIPLY_ADD(
                load(x + k), load_as(matrix.dtype, matrix.data, (first + j) * matrix.stride + k), sums[j]);
        }
    }
    UNROLLED for (int j = 0; j < count; j++) {
        float sum = sum_lanes(sums[j]);
        for (int64_t rest = k; rest < depth; rest++) {
            sum += x[rest] * element_as(matrix.dtype, matrix.data, (first + j) * matrix.stride + rest);
        }
        out[first + j] += sum;
    }
}

INLINE void dot_all(float *out, const float *x, matrix_lines matrix, int64_t depth, int64_t columns) {
    int64_t j = 0;
    for (; j + STREAMS <= columns; j += STREAMS) {
        dot_some(out, x, matrix, j, depth, STREAMS);
    }
    for (; j < columns; j++) {
        dot_some(out, x, matrix, j, depth, 1);
    }
}

INLINE void add_some(float *out, const float *x, matrix_lines matrix, int64_t first, int64_t columns,
                     int count) {
    int64_t j = 0;
    for (; j + LANES <= columns; j += LANES) {
        vector sum = {0};
        UNROLLED for (int k = 0; k < count; k++) {
            fetch_as(matrix.dtype, matrix.data, (first + k + STREAMS) * matrix.stride + j);
            sum = MULTIPLY_ADD(splat(x[first + k]),
                               load_as(matrix.dtype, matrix.data, (first + k) * matrix.stride + j), sum);
        }
        store(out + j, load(out + j) + sum);
    }
    for (; j < columns; j++) {
        float sum = 0;
        UNROLLED for (int k = 0; k < count; k++) {
            sum += x[first + k] * element_as(matrix.dtype, matrix.data, (first + k) * matrix.stride + j);
        }
        out[j] += sum;
    }
}

INLINE void add_all(float *out, const float *x, matrix_lines matrix, int64_t depth, int64_t columns) {
    int64_t k = 0;
    for (; k + STREAMS <= depth; k += STREAMS) {
        add_some(out, x, matrix, k, columns, STREAMS);
    }
    for (; k < depth; k++) {
        add_some(out, x, matrix, k, columns, 1);
    }
}

// Each type gets loops of its own.
#define FOR_EACH_TYPE(name, loops)                                                                          \
    TARGET static void name(float *out, const float *x, const void *matrix, fw_dtype dtype, int64_t stride, \
                            int64_t depth, int64_t columns) {                                               \
        switch (dtype) {                                                                                    \
        case FW_F16: loops(out, x, (matrix_lines){matrix, FW_F16, stride}, depth, columns); break;          \
        case FW_BF16: loops(out, x, (matrix_lines){matrix, FW_BF16, stride}, depth, columns); break;        \
        default: loops(out, x, (matrix_lines){matrix, FW_F32, stride}, depth, columns); break;              \
        }                                                                                                   \
    }

FOR_EACH_TYPE(dot_columns, dot_all)
FOR_EACH_TYPE(add_rows, add_all)

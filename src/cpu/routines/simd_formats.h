// The inner loops for weights with a format of graph/formats.h, which simd_body.h includes.
//
// They take a chunk of a row in two stages. The first is compiled for each format, and unpacks the chunk into
// signed bytes and the factors of its groups. The second knows no format, and turns those into floats.

enum { RUN = FW_SMALLEST_GROUP, CHUNK = FW_LARGEST_BLOCK, RUNS = CHUNK / RUN };

typedef uint8_t byte_run __attribute__((vector_size(RUN)));
typedef uint16_t short_run __attribute__((vector_size(RUN)));
typedef uint64_t long_run __attribute__((vector_size(RUN)));

#ifdef __clang__
#define SHUFFLE_BYTES __builtin_shufflevector
#else
#define SHUFFLE_BYTES(a, b, ...) __builtin_shuffle(a, b, (byte_run){__VA_ARGS__})
#endif

// Element n is `(codes[n] - zeros[g]) * scales[g] + offsets[g]`, where g is `n >> shift`.
typedef struct {
    union {
        uint8_t codes[CHUNK];
        uint16_t halves[CHUNK]; // Floats of eight bits, as float16 that are 256 times too small.
    };
    float scales[RUNS], offsets[RUNS], zeros[RUNS];
    int shift;
} chunk;

// Which steps the second stage takes.
typedef struct {
    bool has_halves, has_zeros, has_offsets;
    fw_dtype arithmetic, result; // The latter is f32 if no further rounding is needed.
} decoding;

INLINE void round_vectors(vector *values, int count, fw_dtype dtype) {
    if (dtype == FW_F16) {
        UNROLLED for (int n = 0; n < count; n++) {
            uint16_t halves[LANES];
            NARROW_F16(halves, values[n]);
            values[n] = (vector)WIDEN_F16(halves);
        }
    } else if (dtype == FW_BF16) {
        UNROLLED for (int n = 0; n < count; n++) {
            words bits = (words)values[n];
            words is_number = (words)(values[n] == values[n]); // NOLINT(misc-redundant-expression)
            values[n] = (vector)((bits + ((0x7fff + (bits >> 16 & 1)) & is_number)) & 0xffff0000);
        }
    }
}

// The numbers of a field from `first` on, which is a multiple of RUN.
INLINE byte_run unpack_field(fw_bit_field field, const uint8_t *block, unsigned first) {
    unsigned layers = 8U / field.bits;
    const uint8_t *from = block + field.offset + first / (field.width * layers) * field.width + first % field.width;
    uint8_t mask = (uint8_t)((1U << field.bits) - 1);
    byte_run run = {0};
    if (field.width >= RUN || field.bits == 8) {
        memcpy(&run, from, RUN);
        return (byte_run)((short_run)run >> (first / field.width % layers * field.bits)) & mask;
    }
    if (field.width == 1 && field.bits == 4) {
        memcpy(&run, from, RUN / 2);
        byte_run high = (byte_run)((short_run)run >> 4);
        return SHUFFLE_BYTES(run, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23) & mask;
    }
    if (field.width == 1 && field.bits == 1) {
        long_run copies = {from[0] * UINT64_C(0x0101010101010101), from[1] * UINT64_C(0x0101010101010101)};
        return (byte_run)((byte_run)(copies & UINT64_C(0x8040201008040201)) != 0) & mask;
    }
    UNROLLED for (unsigned n = 0; n < RUN; n++) {
        run[n] = from[n / (field.width * layers) * field.width + n % field.width] >> (n / field.width % layers * field.bits);
    }
    return run & mask;
}

INLINE void unpack_integers(uint8_t *to, const fw_packed_integers *format, const uint8_t *block, unsigned first) {
    byte_run run = unpack_field(format->low, block, first);
    if (format->high.bits) {
        run |= (byte_run)((short_run)unpack_field(format->high, block, first) << format->low.bits);
    }
    run = format->flip == format->bias ? run : (run ^ format->flip) - format->bias;
    memcpy(to, &run, RUN);
}

INLINE void unpack_e4m3(uint16_t *to, const uint8_t *from) {
    typedef int8_t signed_bytes __attribute__((vector_size(RUN)));
    typedef uint16_t shorts __attribute__((vector_size(2 * RUN)));
    signed_bytes bytes;
    memcpy(&bytes, from, RUN);
    shorts halves = __builtin_convertvector(bytes, shorts) << 7 & 0xbf80;
    halves |= (shorts)((halves & 0x3f80) == 0x3f80) & 0x4000; // A NaN.
    memcpy(to, &halves, sizeof halves);
}

INLINE vector splat_half(const uint8_t *from) {
    typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));
    uint16_t half = 0;
    uint16_t halves[LANES];
    memcpy(&half, from, sizeof half);
    shorts copies = (shorts){0} + half;
    memcpy(halves, &copies, sizeof halves);
    return (vector)WIDEN_F16(halves);
}

// The scales of a block's groups, or their offsets.
INLINE void unpack_groups(float *to, const fw_block_format *format, const uint8_t *block, fw_dtype arithmetic, int is_minimum) {
    uint8_t multipliers[RUNS];
    if (format->kind == FW_SIX_BIT_GROUPS) {
        uint32_t packed[3];
        memcpy(packed, block + format->multipliers.low.offset, sizeof packed);
        uint64_t late = (packed[2] >> 4 * is_minimum & 0x0f0f0f0f) | (packed[is_minimum] >> 2 & 0x30303030);
        memcpy(multipliers, &(long_run){late << 32 | (packed[is_minimum] & 0x3f3f3f3f)}, RUNS);
    } else {
        unpack_integers(multipliers, &format->multipliers, block, (unsigned)is_minimum * RUNS);
    }
    vector factor = splat_half(block + (is_minimum ? format->minimum_at : format->scale_at));
    int count = format->elements / format->group;
    UNROLLED for (int n = 0; n < count; n += LANES) {
        vector product = factor * __builtin_convertvector((integers)WIDEN_I8(multipliers + n), vector);
        round_vectors(&product, 1, arithmetic);
        store(to + n, is_minimum ? -product : product);
    }
}

// The factors of a format whose blocks hold none, for the runs from a position on.
INLINE void unpack_plain(chunk *to, const fw_block_format *format, const fw_codes *weight, int64_t position, int count) {
    uint32_t size = (uint32_t)weight->block;
    uint32_t groups = (uint32_t)weight->columns / size;
    uint32_t group = (uint32_t)position / size;
    uint32_t row = weight->zeros && !format->codes.flip ? group / groups : 0;
    uint32_t bits = format->codes.low.bits;
    to->shift = size % (2 * RUN) ? 4 : 5;
    for (int n = 0, end = -(int)((uint32_t)position % size); n < count; group++) {
        float scale = 1;
        int zero = 0;
        if (weight->scales && weight->scale_dtype == FW_F32) {
            scale = ((const float *)weight->scales)[group];
        } else if (weight->scales) {
            const uint16_t *half = (const uint16_t *)weight->scales + group;
            scale = (weight->scale_dtype == FW_F16 ? splat_half((const uint8_t *)half) : (vector)((words){0} + ((uint32_t)*half << 16)))[0];
        }
        if (weight->zeros && format->codes.flip) {
            zero = (int)((const int8_t *)weight->zeros)[group];
        } else if (weight->zeros) {
            uint32_t word = ((const uint32_t *)weight->zeros)[group - (row - row / (32 / bits)) * groups];
            zero = (int)(word >> row % (32 / bits) * bits & ((1U << bits) - 1)) - format->codes.bias;
        }
        for (end += (int)size; n < FW_MIN(end, count); n += 1 << to->shift) {
            to->scales[n >> to->shift] = scale;
            to->zeros[n >> to->shift] = (float)zero;
        }
    }
}

// The chunk starts at the block that has this position. Only its elements from `first` up to `end` are needed.
INLINE void unpack_as(chunk *to, const fw_block_format *format, const fw_codes *weight, int64_t position, unsigned first, unsigned end) {
    enum { FETCH_AHEAD = 1024, LINE = 64 };
    unsigned elements = (unsigned)format->elements;
    const uint8_t *start = weight->codes + (uint64_t)position / elements * (uint64_t)format->bytes;
    int bytes = CHUNK / format->elements * format->bytes;
    UNROLLED for (int line = 0; line < bytes; line += LINE) {
        __builtin_prefetch(start + FETCH_AHEAD + line);
    }
    for (unsigned n = first / (2 * RUN) * (2 * RUN); n < end; n += 2 * RUN) {
        const uint8_t *block = start + (size_t)(n / elements) * (size_t)format->bytes;
        UNROLLED for (unsigned half = 0; half <= RUN; half += RUN) {
            if (format->kind == FW_PLAIN_E4M3) {
                unpack_e4m3(to->halves + n + half, block + half);
            } else {
                unpack_integers(to->codes + n + half, &format->codes, block, n % elements + half);
            }
        }
        if (format->kind == FW_SCALED_BLOCKS) {
            to->scales[n / elements] = splat_half(block + format->scale_at)[0];
        }
        if (format->kind == FW_SCALED_BLOCKS && format->minimum_at != FW_NOWHERE) {
            to->offsets[n / elements] = splat_half(block + format->minimum_at)[0];
        }
    }
    to->shift = format->group == RUN ? 4 : 5;
    if (format->scale_at == FW_NOWHERE) {
        unpack_plain(to, format, weight, position, (int)end);
    } else if (format->kind != FW_SCALED_BLOCKS) {
        unpack_groups(to->scales, format, start, fw_arithmetic_in(weight->format), false);
        if (format->minimum_at != FW_NOWHERE) {
            unpack_groups(to->offsets, format, start, fw_arithmetic_in(weight->format), true);
        }
    }
}

TARGET static void unpack(chunk *to, const fw_codes *weight, int64_t position, unsigned first, unsigned end) {
    switch (fw_format_in(weight->format)) {
#define X(name, ...)                                                 \
    case FW_FORMAT_##name: {                                         \
        static const fw_block_format format = {__VA_ARGS__};         \
        if (format.kind != FW_TILED_INTEGERS) {                      \
            unpack_as(to, &format, weight, position, first, end);    \
        }                                                            \
        break;                                                       \
    }
        FW_BLOCK_FORMATS(X)
#undef X
    default: break;
    }
}

INLINE decoding decoding_of(const fw_codes *weight) {
    const fw_block_format *format = &fw_block_formats[fw_format_in(weight->format)];
    fw_dtype arithmetic = fw_arithmetic_in(weight->format);
    bool is_exact = weight->dtype == arithmetic || (format->scale_at == FW_NOWHERE && !weight->scales);
    return (decoding){format->kind == FW_PLAIN_E4M3, weight->zeros, format->minimum_at != FW_NOWHERE, arithmetic, is_exact ? FW_F32 : weight->dtype};
}

// `count` vectors of a chunk's elements, from `first` on, which is a multiple of their number.
INLINE void decode_vectors(vector *values, int count, const chunk *from, decoding steps, int first) {
    int groups[2] = {first >> from->shift, (first + RUN) >> from->shift};
    if (steps.has_halves) {
        UNROLLED for (int n = 0; n < count; n++) {
            values[n] = (vector)WIDEN_F16(from->halves + first + n * LANES) * 256;
        }
    } else {
        UNROLLED for (int n = 0; n < count; n++) {
            values[n] = __builtin_convertvector((integers)WIDEN_I8(from->codes + first + n * LANES), vector);
        }
    }
    if (steps.has_zeros) { UNROLLED for (int n = 0; n < count; n++) {
        values[n] -= from->zeros[groups[n * LANES / RUN]];
    }}
    UNROLLED for (int n = 0; n < count; n++) {
        values[n] *= from->scales[groups[n * LANES / RUN]];
    }
    round_vectors(values, count, steps.arithmetic);
    if (steps.has_offsets) {
        UNROLLED for (int n = 0; n < count; n++) {
            values[n] += from->offsets[groups[n * LANES / RUN]];
        }
        round_vectors(values, count, steps.arithmetic);
    }
    round_vectors(values, count, steps.result);
}

TARGET static void expand_format(float *to, int64_t to_stride, const fw_codes *weight, int64_t first, int64_t lines, int64_t length) {
    decoding steps = decoding_of(weight);
    int64_t mask = fw_block_formats[fw_format_in(weight->format)].elements - 1;
    chunk unpacked;
    for (int64_t line = 0; line < lines; line++, to += to_stride, first += weight->columns) {
        for (int64_t start = -(first & mask); start < length; start += CHUNK) {
            int begin = (int)FW_MAX(-start, 0);
            int end = (int)FW_MIN(length - start, CHUNK);
            unpack(&unpacked, weight, first + start, (unsigned)begin, (unsigned)end);
            for (int n = begin; n < end; n += PAIR) {
                vector values[2];
                decode_vectors(values, 2, &unpacked, steps, n);
                store(to + start + n, values[0]);
                store(to + start + n + LANES, values[1]);
            }
        }
    }
}

INLINE void dot_format_of(const fw_code_product *p, const fw_codes *weight, int rows) {
    enum { VECTORS = 2 * RUN / LANES };
    decoding steps = decoding_of(weight);
    int64_t depth = weight->columns;
    chunk unpacked;
    for (int64_t column = 0; column < p->columns; column++) {
        vector sums[FW_CODE_ROWS][2] = {0};
        for (int64_t k = 0; k < depth; k += CHUNK) {
            int end = (int)FW_MIN(depth - k, CHUNK);
            unpack(&unpacked, weight, (p->first + column) * depth + k, 0, (unsigned)end);
            for (int n = 0; n < end; n += 2 * RUN) {
                vector values[VECTORS];
                decode_vectors(values, VECTORS, &unpacked, steps, n);
                UNROLLED for (int j = 0; j < VECTORS; j++) {
                    UNROLLED for (int i = 0; i < rows; i++) {
                        sums[i][j % 2] = MULTIPLY_ADD(values[j], load(p->x + i * depth + k + n + j * LANES), sums[i][j % 2]);
                    }
                }
            }
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            p->out[i * p->out_stride + column] = sum_lanes(sums[i][0] + sums[i][1]);
        }
    }
}

TARGET static void dot_format(const fw_code_product *product, const fw_codes *weight) {
    switch (product->rows) {
    case 1: dot_format_of(product, weight, 1); break;
    case 2: dot_format_of(product, weight, 2); break;
    case 3: dot_format_of(product, weight, 3); break;
    default: dot_format_of(product, weight, FW_CODE_ROWS); break;
    }
}

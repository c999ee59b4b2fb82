// The inner loops for weights with a format of graph/formats.h, which simd_body.h includes.
//
// They take a chunk of a row in two stages. The first is compiled for each format, and unpacks the chunk into
// signed bytes and the factors of its groups. The second knows no format, and turns those into floats.

enum { RUN = FW_SMALLEST_GROUP, CHUNK = FW_LARGEST_BLOCK, RUNS = CHUNK / RUN };

// The portable loops, and those of a build that would not fold constants, are compiled only once, to be
// small.
#if defined(__OPTIMIZE__) && LANES * TILE_VECTORS > 8
enum { IS_SPECIALIZED = true };
#else
enum { IS_SPECIALIZED = false };
#endif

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

// Which steps the second stage takes. It is compiled for each of these.
typedef enum { ONLY_SCALES, WITH_OFFSETS, WITH_ZEROS, FROM_HALVES } decoding_kind;

typedef struct {
    decoding_kind kind;
    fw_dtype arithmetic, result; // The latter is f32 if no further rounding is needed.
} decoding;

INLINE vector rounded(vector x, fw_dtype dtype) {
    if (dtype == FW_F16) {
        uint16_t halves[LANES];
        NARROW_F16(halves, x);
        return (vector)WIDEN_F16(halves);
    }
    words bits = (words)x;
    words is_number = (words)(x == x); // NOLINT(misc-redundant-expression)
    return dtype == FW_BF16 ? (vector)((bits + ((0x7fff + (bits >> 16 & 1)) & is_number)) & 0xffff0000) : x;
}

INLINE const uint8_t *start_of(fw_bit_field field, const uint8_t *block, unsigned n) {
    return block + field.offset + fw_field_byte(field, n);
}

// The numbers of a field from `first` on, which is a multiple of RUN.
INLINE byte_run unpack_field(fw_bit_field field, const uint8_t *block, unsigned first) {
    const uint8_t *from = start_of(field, block, first);
    uint8_t mask = (uint8_t)((1U << field.bits) - 1);
    byte_run run = {0};
    if (field.width >= RUN || field.bits == 8) {
        memcpy(&run, from, RUN);
        return (byte_run)((short_run)run >> fw_field_shift(field, first)) & mask;
    }
    if (field.width == 1 && field.bits == 4) {
        uint64_t pairs = 0;
        memcpy(&pairs, from, sizeof pairs);
        run = (byte_run)(long_run){pairs};
        byte_run high = (byte_run)((short_run)run >> 4);
        return SHUFFLE_BYTES(run, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23) & mask;
    }
    if (field.width == 1 && field.bits == 1) {
        long_run copies = {from[0] * UINT64_C(0x0101010101010101), from[1] * UINT64_C(0x0101010101010101)};
        return (byte_run)((byte_run)(copies & UINT64_C(0x8040201008040201)) != 0) & mask;
    }
    UNROLLED for (unsigned n = 0; n < RUN; n++) {
        run[n] = *start_of(field, block, first + n) >> fw_field_shift(field, first + n);
    }
    return run & mask;
}

INLINE void unpack_integers(uint8_t *to, const fw_packed_integers *format, const uint8_t *block,
                            unsigned first) {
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
INLINE void unpack_groups(float *to, const fw_block_format *format, const uint8_t *block, fw_dtype arithmetic,
                          int is_minimum) {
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
        product = rounded(product, arithmetic);
        store(to + n, is_minimum ? -product : product);
    }
}

// For a format whose blocks hold no scales. Groups are numbered through the weight.
INLINE vector plain_scale(const fw_codes *weight, int64_t group) {
    if (!weight->scales || weight->scale_dtype == FW_F32) {
        return splat(weight->scales ? ((const float *)weight->scales)[group] : 1);
    }
    const uint16_t *half = (const uint16_t *)weight->scales + group;
    return weight->scale_dtype == FW_F16 ? splat_half((const uint8_t *)half)
                                         : (vector)((words){0} + ((uint32_t)*half << 16));
}

// Those of the runs from a position on.
INLINE void unpack_plain(chunk *to, const fw_block_format *format, const fw_codes *weight, int64_t position,
                         int count) {
    uint32_t size = (uint32_t)weight->block;
    uint32_t groups = (uint32_t)weight->columns / size;
    uint32_t group = (uint32_t)position / size;
    uint32_t row = group / groups;
    to->shift = size % (2 * RUN) ? 4 : 5;
    for (int n = 0, end = -(int)((uint32_t)position % size); n < count; group++) {
        float scale = plain_scale(weight, group)[0];
        float zero = (float)fw_plain_zero(format, weight, row, groups, group - row * groups);
        for (end += (int)size; n < FW_MIN(end, count); n += 1 << to->shift) {
            to->scales[n >> to->shift] = scale;
            to->zeros[n >> to->shift] = zero;
        }
    }
}

INLINE void fetch_ahead(const uint8_t *start, int bytes) {
    enum { DISTANCE = 1024 };
    UNROLLED for (int line = 0; line < bytes; line += LINE_BYTES) {
        __builtin_prefetch(start + DISTANCE + line);
    }
}

// The chunk starts at the block that has this position. Only its elements from `first` up to `end` are
// needed.
INLINE void unpack_as(chunk *to, const fw_block_format *format, const fw_codes *weight, int64_t position,
                      unsigned first, unsigned end) {
    unsigned elements = (unsigned)format->elements;
    const uint8_t *start = weight->codes + (uint64_t)position / elements * (uint64_t)format->bytes;
    fetch_ahead(start, CHUNK / format->elements * format->bytes);
    UNROLLED for (unsigned n = 0; n < CHUNK; n += 2 * RUN) {
        if (n >= end || n + 2 * RUN <= first) {
            continue;
        }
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
    if (!IS_SPECIALIZED) {
        unpack_as(to, &fw_block_formats[fw_format_in(weight->format)], weight, position, first, end);
        return;
    }
    switch (fw_format_in(weight->format)) {
#define X(name, ...)                                              \
    case FW_FORMAT_##name: {                                      \
        static const fw_block_format format = {__VA_ARGS__};      \
        if (format.kind != FW_TILED_INTEGERS) {                   \
            unpack_as(to, &format, weight, position, first, end); \
        }                                                         \
        break;                                                    \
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
    return (decoding){format->kind == FW_PLAIN_E4M3      ? FROM_HALVES
                      : format->minimum_at != FW_NOWHERE ? WITH_OFFSETS
                      : weight->zeros                    ? WITH_ZEROS
                                                         : ONLY_SCALES,
                      arithmetic, is_exact ? FW_F32 : weight->dtype};
}

// The vector of a chunk's elements from `first` on, which lies in this group.
INLINE vector decode_vector(const chunk *from, decoding steps, int64_t first, int64_t group) {
    vector x = steps.kind == FROM_HALVES
                   ? (vector)WIDEN_F16(from->halves + first) * 256
                   : __builtin_convertvector((integers)WIDEN_I8(from->codes + first), vector);
    x = steps.kind == WITH_ZEROS ? x - from->zeros[group] : x;
    if (steps.kind == WITH_OFFSETS &&
        steps.arithmetic == FW_F32) { // The product is exact, so it may be fused.
        return rounded(MULTIPLY_ADD(x, splat(from->scales[group]), splat(from->offsets[group])),
                       steps.result);
    }
    x = rounded(x * from->scales[group], steps.arithmetic);
    x = steps.kind == WITH_OFFSETS ? rounded(x + from->offsets[group], steps.arithmetic) : x;
    return rounded(x, steps.result);
}

enum { STRETCH = 2 * RUN, STRETCH_VECTORS = STRETCH / LANES };

// What becomes of a chunk's elements from `begin` up to `end`, which are multiples of STRETCH. They are
// stored at `to`, or else their products with `x` are added to STRETCH_VECTORS `sums`.
typedef struct {
    int64_t begin, end;
    float *to;
    const float *x;
    vector *sums;
} use;

INLINE void decode_as(const chunk *from, decoding steps, use how) {
    int64_t shift = from->shift;
    if (how.to) {
        for (int64_t n = how.begin; n < how.end; n += STRETCH) {
            UNROLLED for (int j = 0; j < STRETCH; j += LANES) {
                store(how.to + n - how.begin + j,
                      decode_vector(from, steps, n + j, (n + j / RUN * RUN) >> shift));
            }
        }
        return;
    }
    vector sums[STRETCH_VECTORS];
    UNROLLED for (int j = 0; j < STRETCH_VECTORS; j++) {
        sums[j] = how.sums[j];
    }
    for (int64_t n = 0; n < how.end; n += STRETCH) {
        UNROLLED for (int j = 0; j < STRETCH; j += LANES) {
            vector values = decode_vector(from, steps, n + j, (n + j / RUN * RUN) >> shift);
            sums[j / LANES] = MULTIPLY_ADD(values, load(how.x + n + j), sums[j / LANES]);
        }
    }
    UNROLLED for (int j = 0; j < STRETCH_VECTORS; j++) {
        how.sums[j] = sums[j];
    }
}

INLINE void decode_with_result(const chunk *from, decoding_kind kind, fw_dtype arithmetic, fw_dtype result,
                               use how) {
    if (result == FW_BF16 && arithmetic != FW_BF16) {
        decode_as(from, (decoding){kind, arithmetic, FW_BF16}, how);
    } else if (result == FW_F16 && arithmetic != FW_F16) {
        decode_as(from, (decoding){kind, arithmetic, FW_F16}, how);
    } else {
        decode_as(from, (decoding){kind, arithmetic, FW_F32}, how);
    }
}

INLINE void decode_with_kind(const chunk *from, decoding_kind kind, decoding steps, use how) {
    if (steps.arithmetic == FW_F16) {
        decode_with_result(from, kind, FW_F16, steps.result, how);
    } else if (steps.arithmetic == FW_BF16 && kind != WITH_OFFSETS) {
        decode_with_result(from, kind, FW_BF16, steps.result, how);
    } else {
        decode_with_result(from, kind, FW_F32, steps.result, how);
    }
}

TARGET static void decode_chunk(const chunk *from, const decoding *steps, const use *how) {
    if (!IS_SPECIALIZED) {
        decode_as(from, *steps, *how);
        return;
    }
    switch (steps->kind) {
    case ONLY_SCALES: decode_with_kind(from, ONLY_SCALES, *steps, *how); break;
    case WITH_OFFSETS: decode_with_kind(from, WITH_OFFSETS, *steps, *how); break;
    case WITH_ZEROS: decode_with_kind(from, WITH_ZEROS, *steps, *how); break;
    case FROM_HALVES: decode_with_kind(from, FROM_HALVES, *steps, *how); break;
    }
}

// A narrow panel of an untransposed weight may be less than a stretch, and then goes through memory of its
// own.
TARGET static void expand_format(float *to, int64_t to_stride, const fw_codes *weight, int64_t first,
                                 int64_t lines, int64_t length) {
    decoding steps = decoding_of(weight);
    int64_t mask = fw_block_formats[fw_format_in(weight->format)].elements - 1;
    chunk unpacked;
    float whole[STRETCH];
    for (int64_t line = 0; line < lines; line++, to += to_stride, first += weight->columns) {
        for (int64_t start = -(first & mask); start < length; start += CHUNK) {
            int64_t begin = FW_MAX(-start, 0);
            use how = {.begin = begin & -STRETCH,
                       .end = (FW_MIN(length - start, CHUNK) + STRETCH - 1) & -STRETCH};
            how.to = length < STRETCH ? whole : to + start + begin;
            unpack(&unpacked, weight, first + start, (unsigned)how.begin, (unsigned)how.end);
            decode_chunk(&unpacked, &steps, &how);
            for (int64_t n = 0; length < STRETCH && n < length; n += LANES) {
                store(to + n, load(whole + begin % STRETCH + n));
            }
        }
    }
}

INLINE void add_products(vector *totals, const float *values, const float *x, int64_t count) {
    vector sums[STRETCH_VECTORS];
    UNROLLED for (int j = 0; j < STRETCH_VECTORS; j++) {
        sums[j] = totals[j];
    }
    for (int64_t n = 0; n < count; n += STRETCH) {
        UNROLLED for (int j = 0; j < STRETCH_VECTORS; j++) {
            sums[j] = MULTIPLY_ADD(load(values + n + j * LANES), load(x + n + j * LANES), sums[j]);
        }
    }
    UNROLLED for (int j = 0; j < STRETCH_VECTORS; j++) {
        totals[j] = sums[j];
    }
}

// One row meets the elements in registers, and more rows in memory.
TARGET static void dot_format(const fw_code_product *p, const fw_codes *weight) {
    decoding steps = decoding_of(weight);
    int64_t depth = weight->columns;
    chunk unpacked;
    _Alignas(64) float values[CHUNK];
    for (int64_t column = 0; column < p->columns; column++) {
        vector sums[FW_CODE_ROWS][STRETCH_VECTORS] = {0};
        for (int64_t k = 0; k < depth; k += CHUNK) {
            use how = {.end = FW_MIN(depth - k, CHUNK),
                       .to = p->rows > 1 ? values : NULL,
                       .x = p->x + k,
                       .sums = sums[0]};
            unpack(&unpacked, weight, (p->first + column) * depth + k, 0, (unsigned)how.end);
            decode_chunk(&unpacked, &steps, &how);
            for (int64_t i = 0; how.to && i < p->rows; i++) {
                add_products(sums[i], values, how.x + i * depth, how.end);
            }
        }
        for (int64_t i = 0; i < p->rows; i++) {
            UNROLLED for (int j = 1; j < STRETCH_VECTORS; j++) {
                sums[i][0] += sums[i][j];
            }
            p->out[i * p->out_stride + column] = sum_lanes(sums[i][0]);
        }
    }
}

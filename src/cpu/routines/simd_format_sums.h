// A few rows times a weight with a format, where no element needs rounding by itself. It follows
// simd_formats.h. The file that includes simd_body.h defines:
//
//     JOIN_RUNS(runs)   a vector from LANES / 4 vectors of 16 bytes
//
// A vector holds a code in each byte. Each of a lane's four is masked and converted where it lies, and meets
// an element of x that has been moved to that lane and scaled to match. The scale, the bias and the offset of
// the codes are applied once to the lane's sum.

enum { SPAN = 4 * LANES, SPAN_RUNS = SPAN / RUN };
_Static_assert(SPAN <= 2 * RUN, "a span lies within one block");

// Rows of x as `arrange_spans` leaves them, and for each lane the sum of its four elements.
typedef struct {
    const float *x, *sums;
    int64_t depth;
} arranged;

// False for an infinity, or for an element so large that its product with a bias might become one.
TARGET static bool is_moderate(const float *x, int64_t count) {
    integers is_so = ~(integers){0};
    for (int64_t n = 0; n < count; n += LANES) {
        is_so &= (vector)((words)load(x + n) & INT32_MAX) < 0x1p100F;
    }
    return sum_lanes(__builtin_convertvector(is_so, vector)) == -LANES;
}

// It may work in place.
TARGET static void arrange_spans(float *to, float *sums, const float *x, int64_t count) {
    for (int64_t n = 0; n < count; n += SPAN) {
        vector halves[4];
        vector quarters[4];
        UNROLLED for (int k = 0; k < 4; k += 2) {
            vector first = load(x + n + k * LANES);
            vector second = load(x + n + (k + 1) * LANES);
            halves[k / 2] = SHUFFLE(first, second, EVERY_OTHER(0));
            halves[k / 2 + 2] = SHUFFLE(first, second, EVERY_OTHER(1));
        }
        UNROLLED for (int k = 0; k < 2; k++) {
            quarters[k] = SHUFFLE(halves[2 * k], halves[2 * k + 1], EVERY_OTHER(0));
            quarters[k + 2] = SHUFFLE(halves[2 * k], halves[2 * k + 1], EVERY_OTHER(1));
        }
        store(sums + n / 4, (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]));
        UNROLLED for (int k = 0; k < 4; k++) {
            store(to + n + k * LANES, quarters[k] * (k == 1 ? 0x1p-8F : k == 2 ? 0x1p-16F : 1));
        }
    }
}

// The numbers of a field for a span, from element `first` of a block.
INLINE words field_of_span(fw_bit_field field, const uint8_t *block, unsigned first) {
    if (field.width >= SPAN || field.bits == 8) {
        words all;
        memcpy(&all, start_of(field, block, first), sizeof all);
        return all >> shift_of(field, first) & ((1U << field.bits) - 1) * 0x01010101;
    }
    byte_run runs[SPAN_RUNS];
    UNROLLED for (unsigned n = 0; n < SPAN_RUNS; n++) {
        runs[n] = unpack_field(field, block, first + n * RUN);
    }
    return (words)JOIN_RUNS(runs);
}

// For each lane of a span, the factor of its group.
INLINE vector factors_of_span(const float *factors, int group, int first) {
    byte_run runs[SPAN_RUNS];
    UNROLLED for (int n = 0; n < SPAN_RUNS; n++) {
        float factor = factors[(first + n * RUN) / group];
        runs[n] = (byte_run)(quad){factor, factor, factor, factor};
    }
    return group >= SPAN ? splat(factors[first / group]) : (vector)JOIN_RUNS(runs);
}

// Adds a span's products to the `sums` of each row. `offset` is NULL if the format has none.
INLINE void add_span(vector *sums, int rows, arranged from, int64_t k, words codes, float bias, vector scale,
                     const vector *offset) {
    vector values[] = {__builtin_convertvector((integers)(codes & 0xff), vector),
                       __builtin_convertvector((integers)(codes & 0xff00), vector),
                       __builtin_convertvector((integers)(codes & 0xff0000), vector),
                       __builtin_convertvector((integers)(codes >> 24), vector)};
    UNROLLED for (int i = 0; i < rows; i++) {
        const float *x = from.x + i * from.depth + k;
        vector whole = load(from.sums + ((i * from.depth + k) >> 2));
        vector sum = values[0] * load(x);
        sum = __builtin_constant_p(bias) && bias == 0 ? sum : (vector)MULTIPLY_ADD(whole, splat(-bias), sum);
        UNROLLED for (int j = 1; j < 4; j++) {
            sum = MULTIPLY_ADD(values[j], load(x + j * LANES), sum);
        }
        sums[i] = MULTIPLY_ADD(sum, scale, sums[i]);
        sums[FW_CODE_ROWS + i] =
            offset ? (vector)MULTIPLY_ADD(whole, *offset, sums[FW_CODE_ROWS + i]) : sums[FW_CODE_ROWS + i];
    }
}

INLINE words codes_of_span(const fw_block_format *format, const uint8_t *start, unsigned first) {
    const fw_packed_integers *codes = &format->codes;
    words bits = field_of_span(codes->low, start, first);
    if (codes->high.bits) {
        bits |= field_of_span(codes->high, start, first) << codes->low.bits;
    }
    return bits ^ codes->flip * 0x01010101U;
}

INLINE void sum_blocks(vector *sums, int rows, arranged from, const fw_block_format *format,
                       const uint8_t *block) {
    bool has_offsets = format->minimum_at != FW_NOWHERE;
    bool has_groups = format->kind != FW_SCALED_BLOCKS;
    for (int64_t k = 0; k < from.depth; k += format->elements, block += format->bytes) {
        float factors[2][RUNS] = {0};
        fetch_ahead(block, format->bytes);
        if (has_groups) {
            unpack_groups(factors[0], format, block, FW_F32, false);
            if (has_offsets) {
                unpack_groups(factors[1], format, block, FW_F32, true);
            }
            __asm__("" : "+m"(factors)); // A load that broadcasts is cheaper than a shuffle.
        }
        UNROLLED for (int first = 0; first < format->elements; first += SPAN) {
            vector scale = has_groups ? factors_of_span(factors[0], format->group, first)
                                      : splat_half(block + format->scale_at);
            vector offset = has_groups ? factors_of_span(factors[1], format->group, first)
                                       : splat_half(block + FW_MAX(format->minimum_at, 0));
            add_span(sums, rows, from, k + first, codes_of_span(format, block, (unsigned)first),
                     format->codes.bias, scale, has_offsets ? &offset : NULL);
        }
    }
}

INLINE void sum_plain(vector *sums, int rows, arranged from, const fw_block_format *format,
                      const uint8_t *start, const fw_codes *weight, int64_t row, int64_t groups) {
    for (int64_t group = 0, k = 0; group < groups; group++) {
        vector scale = plain_scale(weight, row * groups + group);
        float bias = (float)(plain_zero(format, weight, row, groups, group) + format->codes.bias);
        for (int64_t end = k + weight->block; k < end;
             k += SPAN, start += SPAN * format->codes.low.bits / 8) {
            fetch_ahead(start, 1);
            add_span(sums, rows, from, k, codes_of_span(format, start, 0), bias, scale, NULL);
        }
    }
}

INLINE void sum_rows(const fw_code_product *p, int64_t first, int rows, const fw_block_format *format,
                     const fw_codes *weight) {
    int64_t depth = weight->columns;
    int64_t groups = depth / weight->block;
    int64_t bytes = depth / format->elements * format->bytes;
    arranged from = {p->spare + first * depth, p->spare_sums + first * depth / 4, depth};
    for (int64_t column = 0; column < p->columns; column++) {
        const uint8_t *start = weight->codes + (p->first + column) * bytes;
        vector sums[2 * FW_CODE_ROWS] = {0};
        if (format->scale_at == FW_NOWHERE) {
            sum_plain(sums, rows, from, format, start, weight, p->first + column, groups);
        } else {
            sum_blocks(sums, rows, from, format, start);
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            p->out[(first + i) * p->out_stride + column] = sum_lanes(sums[i] + sums[FW_CODE_ROWS + i]);
        }
    }
}

// Rows go in pairs. The second pair finds the weight in the cache.
INLINE void sum_as(const fw_code_product *p, const fw_block_format *format, const fw_codes *weight) {
    if (format->kind == FW_TILED_INTEGERS || format->kind == FW_PLAIN_E4M3) {
        return;
    }
    int64_t row = 0;
    for (; row + 2 <= p->rows; row += 2) {
        sum_rows(p, row, 2, format, weight);
    }
    if (row < p->rows) {
        sum_rows(p, row, 1, format, weight);
    }
}

// A library that rounds an element only once, and to the type of the matmul, is followed as closely without
// that rounding.
INLINE bool can_scale_sums(const fw_codes *weight) {
    const fw_block_format *format = &fw_block_formats[fw_format_in(weight->format)];
    fw_dtype arithmetic = fw_arithmetic_in(weight->format);
    bool has_one_step = format->kind == FW_PLAIN_INTEGERS ||
                        (format->kind == FW_SCALED_BLOCKS && format->minimum_at == FW_NOWHERE);
    return format->kind != FW_PLAIN_E4M3 && (format->group ? weight->columns : weight->block) % SPAN == 0 &&
           (arithmetic == FW_F32 || (arithmetic == weight->dtype && has_one_step));
}

TARGET static void dot_format(const fw_code_product *product, const fw_codes *weight) {
    if (!IS_SPECIALIZED || !can_scale_sums(weight) ||
        !is_moderate(product->x, product->rows * weight->columns)) {
        dot_elements(product, weight);
        return;
    }
    arrange_spans(product->spare, product->spare_sums, product->x, product->rows * weight->columns);
    switch (fw_format_in(weight->format)) {
#define X(name, ...)                                         \
    case FW_FORMAT_##name: {                                 \
        static const fw_block_format format = {__VA_ARGS__}; \
        sum_as(product, &format, weight);                    \
        break;                                               \
    }
        FW_BLOCK_FORMATS(X)
#undef X
    default: break;
    }
}

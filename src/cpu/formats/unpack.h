// Reads blocks of a weight in a format of graph/formats.h, with one of its rows in each lane. loops.h
// includes it, and compiles it for each format.

// LANES rows of a weight. Each lane is `row` rows past its first, whose codes are at its start.
typedef struct {
    const uint8_t *starts[LANES];
    int64_t firsts[LANES], row;
} lines;

// Byte b of `codes[n]` is the code of element 4 * n + b, which has no sign. That element of group g is
// `(code - zero) * scales[g] + offsets[g]`.
typedef struct {
    words codes[FW_STRETCH_WORDS];
    vector scales[2], offsets[2], zero;
} stretch;

// The fields of a block, transposed.
typedef struct {
    words low[FW_LARGEST_BLOCK / 8], high[FW_LARGEST_BLOCK / 16], multipliers[4];
    vector scale, minimum, zero;
} block;

INLINE int64_t bytes_in(const fw_block_format *format, int64_t elements) {
    return elements / format->elements * format->bytes;
}

// No lane starts past the row `last`.
INLINE void find_lines(lines *to, const fw_block_format *format, const fw_codes *weight, int64_t first,
                       int64_t step, int64_t last) {
    to->row = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        to->firsts[lane] = FW_MIN(first + lane * step, last);
        to->starts[lane] = weight->codes + to->firsts[lane] * bytes_in(format, weight->columns);
    }
}

// Four words from each line.
INLINE void transpose(words *to, const uint8_t *const *starts, int64_t offset) {
    words pairs[4];
    UNROLLED for (int n = 0; n < 4; n += 2) {
        words x = (words)LOAD_RUNS(starts + n, offset);
        words y = (words)LOAD_RUNS(starts + n + 1, offset);
        pairs[n] = SHUFFLE(x, y, IN_FOURS(0, 4, 1, 5));
        pairs[n + 1] = SHUFFLE(x, y, IN_FOURS(2, 6, 3, 7));
    }
    UNROLLED for (int n = 0; n < 2; n++) {
        to[2 * n] = SHUFFLE(pairs[n], pairs[n + 2], IN_FOURS(0, 1, 4, 5));
        to[2 * n + 1] = SHUFFLE(pairs[n], pairs[n + 2], IN_FOURS(2, 3, 6, 7));
    }
}

// Some words from this byte of the block at `start`. No load leaves the block.
INLINE void read_words(words *to, int count, const fw_block_format *format, const lines *from, int64_t start,
                       int byte) {
    UNROLLED for (int n = 0; n < count; n += 4) {
        int early = FW_MAX(0, (byte + 4 * n + 16 - format->bytes + 3) / 4);
        words four[4];
        transpose(four, from->starts, start + byte + 4 * (n - early));
        UNROLLED for (int k = 0; k < FW_MIN(4, count - n); k++) {
            to[n + k] = four[early + k];
        }
    }
}

INLINE vector read_half(const fw_block_format *format, const lines *from, int64_t start, int byte) {
    int early = byte % 4 || byte + 4 > format->bytes ? 2 : 0;
    words word;
    read_words(&word, 1, format, from, start, byte - early);
    return (vector)WIDEN_LOW_HALVES(word >> 8 * early);
}

// Numbers n to n + 3 of a field, one in each byte, moved up by so many bits.
INLINE words four_of(fw_bit_field field, const words *from, unsigned n, unsigned up) {
    uint32_t mask = ((1U << field.bits) - 1) * 0x01010101U << up;
    if (field.width == 1 && field.bits == 1) {
        return (from[n / 32] >> n % 32 & 15) * (0x00204081U << up) & mask;
    }
    if (field.width == 1 && field.bits == 4) {
        return from[n / 8] >> n % 8 & mask;
    }
    words word = from[fw_field_byte(field, n) / 4];
    unsigned shift = fw_field_shift(field, n);
    return (shift < up ? word << (up - shift) : word >> (shift - up)) & mask;
}

INLINE words four_integers(const fw_packed_integers *integers, const words *low, const words *high,
                           unsigned n) {
    words bits = four_of(integers->low, low, n, 0);
    if (integers->high.bits) {
        bits |= four_of(integers->high, high, n, integers->low.bits);
    }
    return bits ^ integers->flip * 0x01010101U;
}

// What the block's scale, or its minimum, is multiplied by for a group.
INLINE vector multiplier(const fw_block_format *format, const block *from, unsigned group, int is_minimum) {
    const fw_packed_integers *packed = &format->multipliers;
    const words *all = from->multipliers;
    words four;
    if (format->kind != FW_SIX_BIT_GROUPS) {
        four = four_integers(packed, all,
                             all + (packed->high.bits ? packed->high.offset - packed->low.offset : 0) / 4,
                             group / 4 * 4 + (unsigned)(is_minimum * format->elements / format->group));
    } else if (group < 4) {
        four = all[is_minimum] & 0x3f3f3f3f;
    } else {
        four = (all[2] >> 4 * is_minimum & 0x0f0f0f0f) | (all[is_minimum] >> 2 & 0x30303030);
    }
    return __builtin_convertvector((integers)(four >> group % 4 * 8 & 0xff) - packed->bias, vector);
}

// The scales and the zeros of a weight that keeps them apart from its codes, for this group of each line.
INLINE void read_plain(block *to, const fw_block_format *format, const fw_codes *weight, const lines *from,
                       int64_t group) {
    int64_t groups = (uint32_t)weight->columns / (uint32_t)weight->block;
    uint32_t scales[LANES] = {0};
    int32_t zeros[LANES] = {0};
    for (int lane = 0; lane < (weight->scales ? LANES : 0); lane++) {
        int64_t row = from->firsts[lane] + from->row;
        int64_t n = row * groups + group;
        if (weight->scale_dtype == FW_F32) {
            memcpy(&scales[lane], (const float *)weight->scales + n, sizeof(float));
        } else {
            scales[lane] = ((const uint16_t *)weight->scales)[n];
        }
        zeros[lane] = fw_plain_zero(format, weight, row, groups, group);
    }
    words bits;
    integers zero;
    memcpy(&bits, scales, sizeof bits);
    memcpy(&zero, zeros, sizeof zero);
    to->scale = !weight->scales                 ? splat(1)
                : weight->scale_dtype == FW_F16 ? (vector)WIDEN_LOW_HALVES(bits)
                                                : (vector)(weight->scale_dtype == FW_F32 ? bits : bits << 16);
    to->zero = __builtin_convertvector(zero + format->codes.bias, vector);
}

// The block that starts at this element of each line. A walk along them reads each block into the same place,
// and `group` is the next that it will meet of those whose scales are kept apart.
INLINE void read_block(block *to, const fw_block_format *format, const fw_codes *weight, const lines *from,
                       int64_t start, int64_t element, int64_t *group) {
    const fw_packed_integers *codes = &format->codes;
    if (format->kind != FW_PLAIN_INTEGERS) {
        to->scale = read_half(format, from, start, format->scale_at);
        to->zero = splat(codes->bias);
    } else if (element >= *group * weight->block) {
        read_plain(to, format, weight, from, (*group)++);
    }
    if (format->minimum_at != FW_NOWHERE) {
        to->minimum = read_half(format, from, start, format->minimum_at);
    }
    if (format->multipliers.low.bits) {
        int count = format->kind == FW_SIX_BIT_GROUPS || format->multipliers.high.bits ? 3 : 4;
        read_words(to->multipliers, count, format, from, start, format->multipliers.low.offset);
    }
    read_words(to->low, format->elements * codes->low.bits / 32, format, from, start, codes->low.offset);
    read_words(to->high, format->elements * codes->high.bits / 32, format, from, start, codes->high.offset);
}

// From this element of a block on.
INLINE void unpack_stretch(stretch *to, const fw_block_format *format, const block *from, unsigned first) {
    UNROLLED for (unsigned n = 0; n < FW_STRETCH_WORDS; n++) {
        to->codes[n] = four_integers(&format->codes, from->low, from->high, first + 4 * n);
    }
    UNROLLED for (int g = 0; g < fw_groups_in_stretch(format); g++) {
        to->scales[g] = from->scale;
        to->offsets[g] = from->minimum;
        if (format->multipliers.low.bits) {
            unsigned group = first / (unsigned)format->group + (unsigned)g;
            to->scales[g] *= multiplier(format, from, group, false);
            to->offsets[g] *=
                format->minimum_at != FW_NOWHERE ? -multiplier(format, from, group, true) : splat(1);
        }
    }
    to->zero = from->zero;
}

// Decodes a run of neighbours in a row of a weight whose format is a row of graph/formats.h, exactly as
// graph/routines/dequantize.c says. It follows the prelude, and needs T and what formats.c prints.
//
// A run is loaded first and opened later, so that a kernel can keep loads under way. Bytes are unpacked four
// at a time, and half types are computed in pairs.
#define HAS_FORMAT

// BYTES bytes at a multiple of ALIGNMENT. The blocks of some formats only start at even bytes, so theirs come
// from the aligned words around them. No load passes their end.
template <int BYTES, int ALIGNMENT> struct loaded_bytes {
    enum { WORDS = (BYTES + 3) / 4, IS_SHIFTED = ALIGNMENT < 4 && BYTES >= 4 };
    u32 words[WORDS], last, shift;

    __device__ void load(const u8 *from) {
        if constexpr (BYTES < 4) {
            words[0] = BYTES == 1 ? *from : *(const unsigned short *)from;
        } else {
            typedef pack<u32, IS_SHIFTED ? 1 : (ALIGNMENT < BYTES ? ALIGNMENT : BYTES) / 4> piece;
            u32 skipped = IS_SHIFTED ? (u32)(u64)from & 2 : 0;
            UNROLLED for (int n = 0; n < BYTES / sizeof(piece); n++) {
                piece own = ((const piece *)(from - skipped))[n];
                UNROLLED for (int i = 0; i < sizeof(piece) / 4; i++) {
                    words[n * sizeof(piece) / 4 + i] = own.at[i];
                }
            }
            last = IS_SHIFTED ? *(const unsigned short *)(from + BYTES - 2) : 0;
            shift = 8 * skipped;
        }
    }
    __device__ u32 word(int n) const {
        return IS_SHIFTED ? __funnelshift_r(words[n], n + 1 < WORDS ? words[(n + 1) % WORDS] : last, shift)
                          : words[n];
    }
};

// COUNT neighbours in a field of a block, which start at a multiple of that.
template <class Field, int COUNT> struct loaded_field {
    enum { BITS = Field::BITS, WIDTH = Field::WIDTH, LAYERS = BITS ? 8 / BITS : 1 };
    enum { BYTES = WIDTH > 1 ? COUNT : (COUNT + LAYERS - 1) / LAYERS };
    enum { STARTS = BLOCK_BYTES | Field::OFFSET | BYTES | 16, MASK = (1 << BITS) - 1 };
    loaded_bytes<BYTES, STARTS & -STARTS> bytes;
    u32 shift;

    __device__ void load(const u8 *block, u32 first) {
        if constexpr (BITS > 0) {
            bytes.load(block + Field::OFFSET + first / (WIDTH * LAYERS) * WIDTH + first % WIDTH);
            shift = first / WIDTH % LAYERS * BITS;
        }
    }
    // Numbers 4n to 4n + 3, a byte for each.
    __device__ u32 four(int n) const {
        if constexpr (BITS == 0) {
            return 0;
        } else if constexpr (BITS == 8) {
            return bytes.word(n);
        } else if constexpr (WIDTH > 1 || COUNT == 1) {
            return bytes.word(n) >> shift & MASK * 0x01010101U;
        } else if constexpr (BITS == 4) {
            u32 word = bytes.word(n / 2);
            return __byte_perm(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, n % 2 ? 0x7362 : 0x5140);
        } else { // The product has bit k of the four in the lowest place of byte k.
            return (bytes.word(0) >> 4 * n & 15) * 0x00204081 & 0x01010101;
        }
    }
};

// They still lack their bias.
template <class Integers, int COUNT> struct loaded_integers {
    loaded_field<typename Integers::low, COUNT> low;
    loaded_field<typename Integers::high, COUNT> high;

    __device__ void load(const u8 *block, u32 first) {
        low.load(block, first);
        high.load(block, first);
    }
    __device__ u32 four(int n) const {
        return (low.four(n) | high.four(n) << Integers::low::BITS) ^ Integers::FLIP * 0x01010101U;
    }
};

struct weight_parts {
    const void *codes, *scales, *zeros;
};

template <class First, class Second> constexpr bool is_same = false;
template <class Type> constexpr bool is_same<Type, Type> = true;

// The float of this type in the low bits of a word.
template <class Type> INLINE f32 float_in(u32 bits) {
    if constexpr (sizeof(Type) == 4) {
        return __uint_as_float(bits);
    } else {
        return fw_bitcast<Type>((unsigned short)bits);
    }
}

template <class Type> INLINE f32 as_type(f32 x) {
    if constexpr (sizeof(Type) == 4) {
        return x;
    } else {
        return rounded<Type>(x);
    }
}

constexpr bool HAS_GROUPS = SCALE_AT >= 0 && GROUP < BLOCK_ELEMENTS, HAS_OFFSET = IS_TILED || MINIMUM_AT >= 0;

// Two elements are then computed at once, in A. A small integer becomes the last digits of the float MAGIC,
// which is quicker than a conversion. In bfloat16 that has room for only seven bits.
constexpr bool IS_PAIRED =
    is_same<A, S> && !IS_E4M3 && !IS_TILED && (HAS_SCALES || SCALE_AT >= 0) &&
    (is_same<A, f16> || (is_bf16<A> && code_format::low::BITS < 8 && __CUDA_ARCH__ >= 800));
constexpr u32 MAGIC = is_bf16<A> ? 0x4300 : 0x6400, ONE = is_bf16<A> ? 0x3f80 : 0x3c00, SIGN = 0x8000,
              TWICE = 0x10001;

// With a factor of one, or a negative zero to add, it is a plain sum or product.
INLINE u32 fma_pairs(u32 x, u32 y, u32 addend) {
    if constexpr (is_bf16<A>) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(addend));
    } else {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(addend));
    }
    return x;
}

// Two bytes of a word, which the selector's digits 0 and 2 pick, less a bias.
INLINE u32 pair_of_bytes(u32 word, u32 selector, u32 bias) {
    return fma_pairs(__byte_perm(word, MAGIC, selector | 0x5050), ONE * TWICE, (SIGN + MAGIC + bias) * TWICE);
}

// An element is `(code - zero) * scale + offset`, where the code is a byte. If they are paired, `both` has
// the scale in its low half and the offset in its high one.
struct run_factors {
    f32 scale, offset;
    u32 zero, both;
};

// What a run's factors are made from. `number` counts runs of COUNT through the whole weight.
template <int COUNT> struct loaded_factors {
    loaded_integers<multiplier_format, 1> multipliers[2];
    loaded_bytes<16, 16> header;
    u32 scale, second, place;

    static __device__ u32 scale_at(const weight_parts &weight, u32 n) {
        return sizeof(S) == 4 ? ((const u32 *)weight.scales)[n] : ((const unsigned short *)weight.scales)[n];
    }

    __device__ void load(const weight_parts &weight, const u8 *block, u32 number, u32 rows) {
        u32 row = number / (WEIGHT_COLUMNS / COUNT), group = number / (GROUP / COUNT);
        constexpr u32 GROUPS_IN_ROW = WEIGHT_COLUMNS / GROUP;
        if constexpr (IS_TILED) {
            scale = scale_at(weight, 2 * (group % GROUPS_IN_ROW * rows + row));
            second = scale_at(weight, 2 * (group % GROUPS_IN_ROW * rows + row) + 1);
        } else if constexpr (SCALE_AT < 0) {
            constexpr u32 STACKED = 32 / code_format::low::BITS;
            scale = HAS_SCALES ? scale_at(weight, group) : 0;
            place = row % STACKED * code_format::low::BITS;
            second = ZERO_BYTES == 4
                         ? ((const u32 *)weight.zeros)[row / STACKED * GROUPS_IN_ROW + group % GROUPS_IN_ROW]
                     : ZERO_BYTES ? ((const u8 *)weight.zeros)[group]
                                  : 0;
        } else if constexpr (HAS_SIX_BITS) {
            header.load(block);
            place = group % 8;
        } else {
            scale = *(const unsigned short *)(block + SCALE_AT);
            second = MINIMUM_AT < 0 ? 0 : *(const unsigned short *)(block + MINIMUM_AT);
            constexpr u32 GROUPS_IN_BLOCK = BLOCK_ELEMENTS / GROUP;
            UNROLLED for (int n = 0; n <= HAS_OFFSET; n++) {
                multipliers[n].load(block, group % GROUPS_IN_BLOCK + n * GROUPS_IN_BLOCK);
            }
        }
    }

    // In its lowest byte: the integer of the scale, or else of the minimum.
    __device__ u32 multiplier(int n) const {
        if constexpr (HAS_SIX_BITS) {
            u32 own = header.word(1 + n), late = header.word(3) >> 4 * n & 0x0f0f0f0f | own >> 2 & 0x30303030;
            return __byte_perm(own & 0x3f3f3f3f, late, place);
        }
        return n <= HAS_OFFSET ? multipliers[n].four(0) : 0;
    }

    // In a format whose blocks hold the scales.
    __device__ run_factors open_block() const {
        u32 both = HAS_SIX_BITS ? header.word(0) : scale | second << 16;
        f32 wide[] = {float_in<f16>(both), float_in<f16>(both >> 16)};
        if constexpr (HAS_GROUPS) {
            u32 bytes = __byte_perm(multiplier(0), multiplier(1), 0x40);
            both = fma_pairs(both, pair_of_bytes(bytes, 0x100, multiplier_format::BIAS), SIGN * TWICE) ^
                   SIGN << 16;
            UNROLLED for (int n = 0; n < 2; n++) {
                wide[n] *= (i32)(bytes >> 8 * n & 255) - multiplier_format::BIAS;
            }
            wide[1] = -wide[1];
        }
        return {wide[0], wide[1], code_format::BIAS, both};
    }

    __device__ run_factors open() const {
        if constexpr (SCALE_AT >= 0) {
            return open_block();
        }
        // A zero that is packed has the codes' bias already. A signed byte gets it here.
        u32 zero = ZERO_BYTES == 4 ? second >> place & (1 << code_format::low::BITS) - 1
                   : ZERO_BYTES    ? second ^ 128
                                   : code_format::BIAS;
        return {HAS_SCALES ? float_in<S>(scale) : 1, IS_TILED ? float_in<S>(second) : 0, zero, scale};
    }
};

INLINE f32 from_e4m3(u32 four, int n) {
#if __CUDA_ARCH__ >= 890
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(four >> n / 2 * 16)));
    return float_in<f16>(pair >> n % 2 * 16);
#else
    u32 byte = four >> 8 * n, size = byte & 127;
    return float_in<f16>((byte & 128) << 8 | (size == 127 ? 255 : size) << 7) * 256;
#endif
}

// COUNT elements, 8 or 16, whose loads have started.
template <int COUNT> struct loaded_run {
    loaded_integers<code_format, COUNT> codes;
    loaded_factors<COUNT> factors;
    u32 tiled[4], shift;

    // `number` counts such runs through the whole weight, which has so many rows.
    __device__ void load(const weight_parts &weight, u32 number, u32 rows) {
        constexpr u32 RUNS = BLOCK_ELEMENTS / COUNT, BLOCKS_IN_ROW = WEIGHT_COLUMNS / BLOCK_ELEMENTS;
        const u8 *block = (const u8 *)weight.codes + (u64)(number / RUNS) * BLOCK_BYTES;
        u32 place = number % RUNS * COUNT;
        if constexpr (IS_TILED) {
            u32 row = number / RUNS / BLOCKS_IN_ROW,
                tile = row / 8 * BLOCKS_IN_ROW + number / RUNS % BLOCKS_IN_ROW;
            UNROLLED for (int n = 0; n < 4; n++) {
                tiled[n] = ((const u32 *)weight.codes)[(tile * 8 + row % 8) * 16 + 4 * n + place / 32];
            }
            shift = place % 32 / 2;
        } else {
            codes.load(block, place);
        }
        factors.load(weight, block, number, rows);
    }

    __device__ u32 four(int n) const {
        if constexpr (IS_TILED) {
            u32 by = shift + n / 2 * 4;
            return __byte_perm(tiled[n % 2 * 2] >> by, tiled[n % 2 * 2 + 1] >> by, 0x6420) & 0x0f0f0f0f;
        }
        return codes.four(n);
    }

    __device__ u32 paired(const run_factors &f, int n) const {
        u32 pair = pair_of_bytes(four(n / 2), n % 2 ? 0x302 : 0x100, f.zero);
        pair = fma_pairs(pair, __byte_perm(f.both, 0, 0x1010), SIGN * TWICE);
        return HAS_OFFSET ? fma_pairs(pair, ONE * TWICE, __byte_perm(f.both, 0, 0x3232)) : pair;
    }

    // Element n. It is still to be rounded to A, if T has that type too.
    __device__ f32 value(const run_factors &f, int n) const {
        if constexpr (IS_PAIRED) {
            return float_in<A>(paired(f, n / 2) >> 16 * (n % 2));
        }
        constexpr u32 WIDE_MAGIC = 0x4b000000;
        f32 code = __uint_as_float(__byte_perm(four(n / 4), WIDE_MAGIC, 0x7440 + n % 4)) -
                   __uint_as_float(WIDE_MAGIC + f.zero);
        code = IS_E4M3 ? from_e4m3(four(n / 4), n % 4) : code;
        // With an offset, the product is exact unless the scale is an f32.
        f32 x = !HAS_OFFSET      ? code * f.scale
                : sizeof(S) == 2 ? fmaf(code, f.scale, f.offset)
                                 : code * f.scale + f.offset;
        return is_same<A, T> ? x : as_type<A>(x);
    }

    // Elements 2n and 2n + 1, if T is a half type.
    __device__ u32 pair(const run_factors &f, int n) const {
        if constexpr (IS_PAIRED && is_same<A, T>) {
            return paired(f, n);
        }
#if __CUDA_ARCH__ >= 800
        return pair_of<T>(value(f, 2 * n), value(f, 2 * n + 1));
#else
        pack<T, 4 / sizeof(T)> both;
        UNROLLED for (int i = 0; i < 4 / sizeof(T); i++) {
            both.at[i] = T(value(f, 2 * n + i));
        }
        return fw_bitcast<u32>(both);
#endif
    }
};

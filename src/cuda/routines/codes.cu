// The right operand of the tiled matmul, from a quantized weight. Threads decode it into each stage, where
// the tensor cores find what a copy of the expanded weight would have put there. It follows tile.cu, and
// needs
//
//     DECODERS     How many threads do that.
//     CODE_BITS    4 for codes with a table, or 8 for those that are their own values.
//     BLOCK        How many codes share a scale.
//     IS_NESTED    The scales are codes too.
//
// A thread takes runs of 32 codes, each of which has one scale and fills half a line.
enum { RUN = 32, RUNS = 2 * COLUMNS / DECODERS, HAS_TABLE = CODE_BITS == 4, SCALE_BLOCK = 256 };

// How far ahead a weight is fetched into the L2 cache. Its way from there takes less than a step.
enum { STEPS_AHEAD = 8 };

// As graph/routines/quantized.h describes it.
struct coded_weight {
    const u8 *codes;
    const void *scales;
    const f32 *table, *scale_table, *scale_factors, *scale_offset;
};

struct run {
    pack<u32, CODE_BITS> codes;
    f32 scale;      // Until it is taken, only the factor of a nested one.
    u32 scale_code; // Of a nested one.
};

// Each of the selector's four lowest digits in hexadecimal picks one of the eight bytes.
INLINE u32 pick_bytes(u32 first, u32 second, u32 selector) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(first), "r"(second), "r"(selector));
    return picked;
}

// The 16 values of a run's codes, scaled and rounded as when the weight is expanded. The tensor cores need
// all the bandwidth of shared memory, so this table is in registers, with the values' low and high bytes
// apart.
struct scaled_table {
    u32 bytes[2][4];

    __device__ scaled_table(const f32 (&table)[16], f32 scale) {
        UNROLLED for (int n = 0; n < 4; n++) {
            u32 first = pair_of<T>(table[4 * n] * scale, table[4 * n + 1] * scale);
            u32 second = pair_of<T>(table[4 * n + 2] * scale, table[4 * n + 3] * scale);
            bytes[0][n] = pick_bytes(first, second, 0x6420);
            bytes[1][n] = pick_bytes(first, second, 0x7531);
        }
    }

    // Three bits of a code pick from each half of the table, and the fourth between the two.
    __device__ pack<u32, 4> look_up(u32 codes) const {
        u32 within = codes & 0x77777777, between = codes >> 1 & 0x44444444 | 0x32103210;
        pack<u32, 4> pairs;
        UNROLLED for (int n = 0; n < 4; n += 2, within >>= 16, between >>= 16) {
            u32 found[2];
            UNROLLED for (int side = 0; side < 2; side++) {
                const u32 *own = bytes[side];
                found[side] = pick_bytes(pick_bytes(own[0], own[1], within),
                                         pick_bytes(own[2], own[3], within), between);
            }
            pairs.at[n] =
                pick_bytes(found[0], found[1], 0x4051); // The high half of a byte is the earlier code.
            pairs.at[n + 1] = pick_bytes(found[0], found[1], 0x6273);
        }
        return pairs;
    }
};

// A byte becomes the last digits of the float 2^23, which is quicker than a conversion.
INLINE pack<u32, 4> scale_bytes(const u32 *words, f32 scale) {
    auto scaled = [&](int n) {
        u32 bits = pick_bytes(words[n / 4] ^ 0x80808080, 0x4b000000, 0x7440 + n % 4);
        return (__uint_as_float(bits) - (0x1p23f + 128)) * scale;
    };
    pack<u32, 4> pairs;
    UNROLLED for (int n = 0; n < 4; n++) {
        pairs.at[n] = pair_of<T>(scaled(2 * n), scaled(2 * n + 1));
    }
    return pairs;
}

// One thread's share of a tile. Its lines lie 16 apart, and all belong to one sibling.
//
// Past an edge of the weight it repeats the last run. That only meets the zeros of the left operand, or makes
// columns that are not stored.
struct decoder {
    int line, half;
    const coded_weight &weight;
    f32 table[16], offset;
    u32 starts[RUNS], stride, last; // In runs, which are numbered through the whole weight.
    pack<run, RUNS> next;

    template <class Operand>
    __device__ decoder(const Operand *operands, const problem &p, tile t, int thread, int first_step)
        : line(thread / 32 * 16 * RUNS + thread % 32 / 2), half(thread % 2),
          weight(*(const coded_weight *)&operands[t.sibling + line / PART_COLUMNS]) {
        u32 columns = p.products[t.sibling].columns;
        stride = IS_RIGHT_TRANSPOSED ? columns / RUN : 1;
        last = (IS_RIGHT_TRANSPOSED ? p.depth : p.depth / RUN) - 1;
        UNROLLED for (int n = 0; n < RUNS; n++) {
            u32 column = t.column + line % PART_COLUMNS + 16 * n;
            starts[n] = IS_RIGHT_TRANSPOSED ? min(column / STEP * 2 + half, stride - 1)
                                            : min(column, columns - 1) * (last + 1);
        }
        load(first_step);
        UNROLLED for (int n = 0; HAS_TABLE && n < 16; n++) {
            table[n] = weight.table[n];
        }
        offset = IS_NESTED ? *weight.scale_offset : 0;
        for (int ahead = 1; ahead < STEPS_AHEAD; ahead++) {
            fetch(first_step + ahead);
        }
    }

    __device__ u32 number_of(int n, int step) const {
        u32 deep = IS_RIGHT_TRANSPOSED ? step * STEP + line % STEP + 16 * n : 2 * step + half;
        return starts[n] + min(deep, last) * stride;
    }

    __device__ void fetch(int step) const {
        UNROLLED for (int n = 0; n < RUNS; n++) {
            u32 number = number_of(n, step);
            if (IS_RIGHT_TRANSPOSED || step % (16 / CODE_BITS) == 0) {
                asm volatile(
                    "prefetch.global.L2 [%0];" ::"l"((const pack<u32, CODE_BITS> *)weight.codes + number));
            }
        }
    }

    // The codes are read once. They must leave the scales in the L1 cache, which serve several steps.
    __device__ void load(int step) {
        UNROLLED for (int n = 0; n < RUNS; n++) {
            u32 number = number_of(n, step), block = number / (BLOCK / RUN);
            run &own = next.at[n];
            UNROLLED for (int first = 0; first < CODE_BITS; first += 4) {
                u32 *words = own.codes.at + first;
                asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                             : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                             : "l"((const u32 *)weight.codes + (u64)number * CODE_BITS + first)
                             : "memory");
            }
            own.scale =
                IS_NESTED ? weight.scale_factors[block / SCALE_BLOCK] : ((const f32 *)weight.scales)[block];
            own.scale_code = IS_NESTED ? ((const u8 *)weight.scales)[block] : 0;
        }
    }

    // Gives the runs of each step in turn, and starts to load those of the one after it.
    __device__ pack<run, RUNS> take(int step) {
        pack<run, RUNS> runs = next;
        UNROLLED for (int n = 0; IS_NESTED && n < RUNS; n++) {
            runs.at[n].scale = weight.scale_table[runs.at[n].scale_code] * runs.at[n].scale + offset;
        }
        load(step + 1);
        fetch(step + STEPS_AHEAD);
        return runs;
    }

    __device__ void decode(const pack<run, RUNS> &runs, u32 to) const {
        UNROLLED for (int n = 0; n < RUNS; n++) {
            const run &own = runs.at[n];
            scaled_table values(table, own.scale);
            UNROLLED for (int chunk = 0; chunk < 4; chunk++) {
                auto pairs = HAS_TABLE ? values.look_up(own.codes.at[chunk])
                                       : scale_bytes(own.codes.at + CODE_BITS / 4 * chunk, own.scale);
                asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(
                                 to + swizzled(line, 4 * half + chunk) + 16 * n * LINE_BYTES),
                             "r"(pairs.at[0]), "r"(pairs.at[1]), "r"(pairs.at[2]), "r"(pairs.at[3])
                             : "memory");
            }
        }
    }
};

#define fw_matmul fw_quantized

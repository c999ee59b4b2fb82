// A few rows of x times the transposes of up to three weights, on tensor cores. Each weight goes from memory
// straight to the registers of one thread, which decodes it if it is quantized.
//
// Needs T, DEPTH, BLOCK, SPAN, WARPS, TILES, TOKENS, JOINED, CODE_BITS, IS_NESTED, IS_NORMED, and the
// `begin_epilogue` that source.c prints.
//
// A tile is 16 rows of a weight, which are the rows of `mma`. Its 8 columns are rows of x, here called
// tokens. A block multiplies TILES tiles by TOKENS tokens, and its warps take turns along the depth:
//
//     depth:  | step of warp 0 | step of warp 1 | ... | step of warp 0 | ...
//     step:   | span | span | span | span |           A span has one scale, and is one sum of `mma`.
//     span:   | run | run | run | run |               The four threads of a quad take one run each.
//
// `mma` wants other elements in each thread than a run's. But the order of a sum's terms is free, so it is
// enough that x is read in the same way.
enum { FEATURES = 16, SPANS = 4, STEP = SPANS * SPAN, RUN = SPAN / 4, THREADS = 32 * WARPS };
enum { TURNS = (DEPTH - 1) / (STEP * WARPS) + 1, IS_QUANTIZED = CODE_BITS < 16, HAS_TABLE = CODE_BITS == 4 };

// Two tokens would leave six columns of `mma` idle. So each pair of columns takes another span, and one read
// of x serves a whole step.
enum { IS_FOLDED = TOKENS == 2, OCTETS = IS_FOLDED ? 1 : TOKENS / 8 };

#ifndef K_AHEAD
#define K_AHEAD 1
#define K_LINE 128
#define K_TRIGGER 2
#define K_ROLL 1
#endif
#ifndef K_UNROLL
#define K_UNROLL 1
#define K_REGS 128
#define K_COPIES 32
#define K_LD "ld.global.L1::no_allocate"
#endif

enum { UNROLLING = K_UNROLL };
struct product {
    const u8 *weight;
    const void *scales;
    const f32 *table, *scale_table, *scale_factors, *scale_offset;
    const T *bias;
    T *out;
    i64 columns;
};

struct tile {
    product of;
    int column;

    // A row past the last repeats it, and is not stored.
    __device__ u64 position(int feature, int k) const {
        return (u64)min(column + feature, (int)of.columns - 1) * DEPTH + k;
    }
    __device__ const u8 *codes(int feature, int k) const {
        return of.weight + position(feature, 0) / 2 * CODE_BITS / 4 + k * CODE_BITS / 8;
    }
};

typedef pack<u32, RUN * CODE_BITS / 32> run_of_codes;
typedef pack<u32, RUN / 2> run_of_pairs;

// The tables are done with before the sums of the warps meet.
union shared_memory {
    struct {
        // Both values of each byte of codes, once for each lane, so that no two lanes meet in a bank.
        alignas(16) u32 pairs[HAS_TABLE ? 256 : 1][K_COPIES];
        f32 scales[JOINED][IS_NESTED ? 256 : 1];
    };
    // A token's sum of squares follows its features, and the rest keeps the lanes in different banks.
    f32 sums[WARPS][TILES][8 * OCTETS][FEATURES + 4];
};

// A thread's share of the tables in global memory.
struct table_entries {
    enum { SHARE = IS_NESTED ? 255 / THREADS + 1 : 0 };
    u32 bits[1 + JOINED * SHARE] = {};

    template <class Word> __device__ void read(const tile (&tiles)[TILES]) {
        bits[0] = ((const Word *)tiles[0].of.table)[threadIdx.x % 16];
        UNROLLED for (int n = 0; n < JOINED * SHARE; n++) {
            bits[1 + n] = ((const Word *)tiles[n % JOINED].of.scale_table)[place(n)];
        }
    }
    __device__ void expand(shared_memory &shared) const {
        _Pragma("unroll 4") for (int n = threadIdx.x; n < 256 * K_COPIES / 4; n += THREADS) {
            int byte = n / (K_COPIES / 4);
            u32 pair = pair_of<T>(__uint_as_float(__shfl_sync(~0U, bits[0], byte / 16)),
                                  __uint_as_float(__shfl_sync(~0U, bits[0], byte % 16)));
            ((pack<u32, 4> *)shared.pairs)[n] = {pair, pair, pair, pair};
        }
        UNROLLED for (int n = 0; n < JOINED * SHARE; n++) {
            if (threadIdx.x + n / JOINED * THREADS < 256) {
                shared.scales[n % JOINED][place(n)] = __uint_as_float(bits[1 + n]);
            }
        }
    }
    __device__ bool operator!=(const table_entries &other) const {
        bool differs = false;
        UNROLLED for (int n = 0; n <= JOINED * SHARE; n++) {
            differs |= bits[n] != other.bits[n];
        }
        return differs;
    }
    static __device__ int place(int n) {
        return (threadIdx.x + n / JOINED * THREADS) % 256;
    }
};

// A weight is read once, so it should not push x out of the L1 cache.
INLINE run_of_codes load_codes(const u8 *address) {
    run_of_codes codes;
    u32 *at = codes.at;
    if constexpr (sizeof codes == 16) {
        asm volatile(K_LD ".v4.u32 {%0,%1,%2,%3}, [%4];"
                     : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3])
                     : "l"(address));
    } else if constexpr (sizeof codes == 8) {
        asm volatile(K_LD ".v2.u32 {%0,%1}, [%2];" : "=r"(at[0]), "=r"(at[1]) : "l"(address));
    } else {
        asm volatile(K_LD ".u32 %0, [%1];" : "=r"(at[0]) : "l"(address));
    }
    return codes;
}

// Elements 2n and 2n + 1 of a run, before their scale.
INLINE u32 decode(const run_of_codes &codes, int n, const shared_memory &shared) {
    if constexpr (HAS_TABLE) { // One dot product of bytes both picks the byte and makes an address of it.
        u32 offset;
        asm("dp4a.u32.u32 %0, %1, %2, %3;"
            : "=r"(offset)
            : "r"(codes.at[n / 4]), "r"(4U * K_COPIES << 8 * (n % 4)), "r"(threadIdx.x % K_COPIES * 4));
        return *(const u32 *)((const u8 *)shared.pairs + offset);
    } else if constexpr (IS_QUANTIZED) {
        u32 both = codes.at[n / 2] >> 16 * (n % 2);
        return pair_of<T>((i8)both, (i8)(both >> 8));
    } else {
        return codes.at[n];
    }
}

INLINE f32 load_scale(const tile &w, int feature, int k, const f32 *scale_table) {
    u64 block = w.position(feature, k) / BLOCK;
    if constexpr (IS_NESTED) {
        return scale_table[((const u8 *)w.of.scales)[block]] * w.of.scale_factors[block / 256] +
               *w.of.scale_offset;
    }
    return IS_QUANTIZED ? ((const f32 *)w.of.scales)[block] : 1;
}

// A warp asks the L2 cache for all that it will read of the weights in one step.
INLINE void prefetch_step(const tile (&tiles)[TILES], int start) {
    int lane = threadIdx.x % 32;
    UNROLLED for (int t = 0; t < TILES; t++) {
#if __CUDA_ARCH__ >= 900
        if (K_LINE == 0) {
            if (lane < 16 && start < DEPTH)
                asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(tiles[t].codes(lane, start)), "r"(min(STEP, DEPTH - start) * CODE_BITS / 8));
        } else
#endif
        for (int k = lane / FEATURES * (K_LINE * 8 / CODE_BITS); k < STEP; k += 2 * (K_LINE * 8 / CODE_BITS)) {
            if (start + k < DEPTH) {
                prefetch(tiles[t].codes(lane % FEATURES, start + k));
            }
        }
        if (IS_QUANTIZED && start < DEPTH) {
            u64 block = tiles[t].position(lane % FEATURES, start) / BLOCK;
            prefetch(IS_NESTED && lane >= FEATURES ? (const u8 *)(tiles[t].of.scale_factors + block / 256)
                                                   : (const u8 *)tiles[t].of.scales + block * (IS_NESTED ? 1 : 4));
        }
    }
}

INLINE void mma(f32 (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(type)                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
    if constexpr (is_bf16<T>) {
        MMA("bf16");
    } else {
        MMA("f16");
    }
}

// A run of x, times the norm's gain. The product of x with itself has the sums of squares on its diagonal.
INLINE run_of_pairs load_factors(const T *row, const T *gain, int k, f32 (&squares)[4]) {
    bool is_inside = DEPTH % STEP == 0 || k < DEPTH;
    run_of_pairs pairs = is_inside ? *(const run_of_pairs *)(row + k) : run_of_pairs{};
    if constexpr (IS_NORMED) {
        run_of_pairs gains = is_inside ? *(const run_of_pairs *)(gain + k) : run_of_pairs{};
        UNROLLED for (int n = 0; n < RUN / 2; n += 2) {
            mma(squares, pairs.at[n], 0, pairs.at[n + 1], 0, pairs.at[n], pairs.at[n + 1]);
        }
        UNROLLED for (int n = 0; n < RUN / 2; n++) {
            asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pairs.at[n]) : "r"(gains.at[n]), "r"(0x80008000));
        }
    }
    return pairs;
}

struct totals {
    f32 sums[TILES][OCTETS][4], squares[OCTETS][4];
};

INLINE void add_step(totals &total, const tile (&tiles)[TILES], const T *const (&tokens)[OCTETS],
                     const T *gain, int start, const shared_memory &shared) {
    int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    auto inside = [&](int span) { // A span past the end repeats the first, and is not added.
        return DEPTH % STEP == 0 || start + span * SPAN < DEPTH ? start + span * SPAN : start;
    };
    run_of_codes codes[SPANS][TILES][2];
    f32 scales[TILES][2]; // Each member of a quad has those of one span.
    UNROLLED for (int n = 0; n < 2 * TILES; n++) {
        UNROLLED for (int span = 0; span < SPANS; span++) {
            codes[span][n / 2][n % 2] =
                load_codes(tiles[n / 2].codes(quad + 8 * (n % 2), inside(span) + member * RUN));
        }
    }
    UNROLLED for (int n = 0; n < 2 * TILES; n++) {
        scales[n / 2][n % 2] =
            load_scale(tiles[n / 2], quad + 8 * (n % 2), inside(member), shared.scales[n / 2 % JOINED]);
    }
    run_of_pairs factors[OCTETS];
    UNROLLED for (int span = 0; span < SPANS; span++) {
        UNROLLED for (int o = 0; o < OCTETS && (!IS_FOLDED || span == 0); o++) {
            int k = start + (IS_FOLDED ? quad / 2 : span) * SPAN + member * RUN;
            factors[o] = load_factors(tokens[o], gain, k, total.squares[o]);
        }
        bool counts = (!IS_FOLDED || span == member) && (DEPTH % STEP == 0 || start + span * SPAN < DEPTH);
        UNROLLED for (int t = 0; t < TILES; t++) {
            const run_of_codes &upper = codes[span][t][0], &lower = codes[span][t][1];
            f32 sums[OCTETS][4] = {};
            UNROLLED for (int n = 0; n < RUN / 2; n += 2) {
                u32 a[] = {decode(upper, n, shared), decode(lower, n, shared), decode(upper, n + 1, shared),
                           decode(lower, n + 1, shared)};
                UNROLLED for (int o = 0; o < OCTETS; o++) {
                    mma(sums[o], a[0], a[1], a[2], a[3], factors[o].at[n], factors[o].at[n + 1]);
                }
            }
            UNROLLED for (int half = 0; half < 2; half++) {
                f32 scale = IS_FOLDED || !IS_QUANTIZED ? scales[t][half] : __shfl_sync(~0U, scales[t][half], span, 4);
                UNROLLED for (int n = 0; n < 2 * OCTETS; n++) {
                    f32 &sum = total.sums[t][n / 2][2 * half + n % 2];
                    sum = counts ? fmaf(sums[n / 2][2 * half + n % 2], scale, sum) : sum;
                }
            }
        }
    }
}

INLINE void share_totals(const totals &total, shared_memory &shared) {
    int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    UNROLLED for (int o = 0; o < OCTETS; o++) {
        UNROLLED for (int n = 0; n < 4 * TILES; n++) {
            shared.sums[warp][n / 4][8 * o + 2 * member + n % 2][quad + n % 4 / 2 * 8] = total.sums[n / 4][o][n % 4];
        }
        if (IS_NORMED && member == quad / 2) {
            shared.sums[warp][0][8 * o + quad][FEATURES] = quad % 2 ? total.squares[o][1] : total.squares[o][0];
        }
    }
}

INLINE f32 sum_over_warps(const shared_memory &shared, int tile, int token, int feature) {
    f32 sum = 0;
    UNROLLED for (int column = 0; column < (IS_FOLDED ? 8 : 1); column += 2) {
        f32 part = 0;
        UNROLLED for (int warp = 0; warp < WARPS; warp++) {
            part += shared.sums[warp][tile][column + token][feature];
        }
        sum += part;
    }
    return sum;
}

// An epilogue that reads two products needs the same columns of both, so a block then has JOINED = 2 of them.
// Otherwise the products follow each other along the grid.
INLINE void find_tiles(tile (&tiles)[TILES], int number, const product &p0, const product &p1,
                       const product &p2) {
    constexpr int WIDE = TILES / JOINED * FEATURES;
    int second = (p0.columns + WIDE - 1) & -WIDE, third = second + ((p1.columns + WIDE - 1) & -WIDE);
    int column = number * WIDE;
    UNROLLED for (int t = 0; t < TILES; t++) {
        if constexpr (JOINED > 1) {
            tiles[t] = {t % JOINED ? p1 : p0, column};
        } else {
            tiles[t] = column < second ? tile{p0, column} : column < third ? tile{p1, column - second} : tile{p2, column - third};
        }
        tiles[t].column += t / JOINED * FEATURES;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 65536 / K_REGS / THREADS)
    fw_skinny(const T *x, const T *gain, f32 epsilon, int rows, u32 row_blocks, product p0, product p1,
              product p2, epilogue_arguments epilogue) {
    constexpr int WIDE = TILES / JOINED * FEATURES;
    __shared__ shared_memory shared;
    tile tiles[TILES];
    find_tiles(tiles, blockIdx.x / row_blocks, p0, p1, p2);
    int first = blockIdx.x % row_blocks * TOKENS, quad = threadIdx.x % 32 / 4;
    auto start_of = [](int turn) { return (turn * WARPS + (int)threadIdx.x / 32) * STEP; };
    const T *tokens[OCTETS];
    UNROLLED for (int o = 0; o < OCTETS; o++) {
        tokens[o] = x + (i64)min(first + (IS_FOLDED ? quad % 2 : 8 * o + quad), rows - 1) * DEPTH;
    }
    auto begin_point = [&](int n) {
        i64 row = min(first + n / WIDE, rows - 1), columns = tiles[0].of.columns;
        return begin_epilogue(epilogue, row * columns + min(tiles[0].column + n % WIDE, (int)columns - 1));
    };

    if (K_TRIGGER == 0) let_next_start();
    for (int turn = 0; turn < K_AHEAD && turn < TURNS; turn++) {
        prefetch_step(tiles, start_of(turn));
    }
    if (IS_NORMED && threadIdx.x * 64 < DEPTH && blockIdx.x < 4) {
        prefetch(gain + threadIdx.x * 64);
    }
    if (tiles[0].of.bias && threadIdx.x < JOINED) {
        prefetch((threadIdx.x ? tiles[JOINED - 1] : tiles[0]).of.bias + tiles[0].column);
    }
    // The tables are expanded while the kernel before still runs. In the rare case that it has changed them
    // meanwhile, the work is done again.
    table_entries expanded, current;
    if constexpr (HAS_TABLE) {
        expanded.read<volatile u32>(tiles); // What may yet change must stay out of the L1 cache.
        expanded.expand(shared);
        __syncthreads();
    }
    wait_for_earlier();
    if (K_TRIGGER == 1) let_next_start();
    if constexpr (HAS_TABLE) {
        current.read<u32>(tiles);
    }
    auto finish_first_point = begin_point(threadIdx.x % (TOKENS * WIDE));
    totals total;
    for (;;) {
        total = {};
#pragma unroll UNROLLING
        for (int turn = 0; turn < TURNS; turn++) {
            if (K_TRIGGER >= 2 && turn == max(TURNS + 1 - K_TRIGGER, 0)) {
                let_next_start();
            }
            if (TURNS > 1 && K_ROLL) prefetch_step(tiles, start_of(turn + K_AHEAD));
            if (DEPTH % (STEP * WARPS) == 0 || start_of(turn) < DEPTH) {
                add_step(total, tiles, tokens, gain, start_of(turn), shared);
            }
        }
        if (!HAS_TABLE || !__syncthreads_or(current != expanded)) {
            break;
        }
        expanded = current;
        expanded.expand(shared);
        __syncthreads();
    }
    if (K_TRIGGER < 0) let_next_start();
    share_totals(total, shared);
    __syncthreads();

    UNROLLED for (int round = 0; round < (TOKENS * WIDE - 1) / THREADS + 1; round++) {
        int n = round * THREADS + threadIdx.x, token = n / WIDE, column = tiles[0].column + n % WIDE;
        if (token >= TOKENS || first + token >= rows || column >= tiles[0].of.columns) {
            continue;
        }
        f32 scale = IS_NORMED ? rsqrtf(sum_over_warps(shared, 0, token, FEATURES) * (1.0f / DEPTH) + epsilon) : 1;
        f32 results[JOINED];
        UNROLLED for (int j = 0; j < JOINED; j++) {
            const product &p = tiles[j].of;
            f32 sum = sum_over_warps(shared, n % WIDE / FEATURES * JOINED + j, token, n % FEATURES) * scale;
            results[j] = p.out[(first + token) * p.columns + column] = T(p.bias ? sum + p.bias[column] : sum);
        }
        round ? begin_point(n)(results) : finish_first_point(results);
    }
}

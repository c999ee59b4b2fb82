// A few rows of x times the transposes of up to three weights, on tensor cores. Each weight goes from memory
// straight to the registers of one thread, which decodes it if it is quantized.
//
// Needs T, the constants that skinny.c describes, and the `begin_epilogue` that source.c prints. A weight
// with a format follows formats.cu, which decodes whole elements, so the rest takes it for a dense one.
//
// A tile is 16 rows of a weight, which are the rows of `mma`. Its 8 columns are rows of x, here called
// tokens. A block multiplies one tile or two by TOKENS tokens, and its warps take turns along the depth:
//
//     depth:  | step of warp 0 | step of warp 1 | ... | step of warp 0 | ...
//     step:   | span | span | span | span |           A span has one scale, and is one sum of `mma`.
//     span:   | run | run | run | run |               The four threads of a quad take one run each.
//
// `mma` wants other elements in each thread than a run's. But the order of a sum's terms is free, so it is
// enough that x is read in the same way.
constexpr u32 FEATURES = 16, SPANS = 4, STEP = SPANS * SPAN, RUN = SPAN / 4, THREADS = 32 * WARPS;
constexpr u32 TURNS = (DEPTH - 1) / (STEP * WARPS) + 1;
constexpr bool IS_QUANTIZED = CODE_BITS < 16, HAS_TABLE = CODE_BITS == 4;

// Two tokens would leave six columns of `mma` idle. So each pair of columns takes another span, and one read
// of x serves a whole step.
//
// Each row of `mma` may then have any span too. So in product n of a step, a quad takes span (quad ^ n) % 4
// of row (quad & 4) + n. A load then reads two long stretches of memory and not eight short ones, which is
// less work for the L1 cache. A member still keeps the sums of its own span, but for row quad ^ member.
constexpr bool IS_FOLDED = TOKENS == 2;
constexpr u32 OCTETS = IS_FOLDED ? 1 : TOKENS / 8;

struct product {
    const u8 *weight;
    const void *scales;
    const f32 *table, *scale_table, *scale_factors, *scale_offset;
    const T *bias;
    T *out;
    u32 columns;
};

struct tile {
    product of;
    u32 column;

    // Of the first element of a row. A row past the last repeats it, and is not stored.
    __device__ u32 position(u32 feature) const {
        return min(column + feature, of.columns - 1) * DEPTH;
    }
    __device__ const u8 *codes(u32 feature, u32 k) const {
        return of.weight + (u64)(position(feature) / 8 + k / 8) * CODE_BITS;
    }
};

INLINE bool is_inside(u32 k) {
    return DEPTH % STEP == 0 || k < DEPTH;
}

#ifdef HAS_FORMAT
struct run_of_codes {
    loaded_run<RUN> run;
    bool is_inside;
};
#else
typedef pack<u32, RUN * CODE_BITS / 32> run_of_codes;
#endif
typedef pack<u32, RUN / 2> run_of_pairs;

// The tables are done with before the sums of the warps meet.
union shared_memory {
    struct {
        // Both values of each byte of codes, once for each lane, so that no two lanes meet in a bank.
        alignas(16) u32 pairs[HAS_TABLE ? 256 : 1][32];
        f32 scales[TILES][IS_NESTED ? 256 : 1];
    };
    // A token's sum of squares follows its features, and the rest keeps the lanes in different banks.
    f32 sums[WARPS][TILES][TOKENS][FEATURES + 4];
};

// A thread's share of the tables in global memory.
struct table_entries {
    enum { SHARE = IS_NESTED ? 255 / THREADS + 1 : 0 };
    u32 bits[1 + TILES * SHARE] = {};

    template <class Word> __device__ void read(const tile (&tiles)[TILES]) {
        bits[0] = ((const Word *)tiles[0].of.table)[threadIdx.x % 16];
        UNROLLED for (int n = 0; n < TILES * SHARE; n++) {
            bits[1 + n] = ((const Word *)tiles[n % TILES].of.scale_table)[place(n)];
        }
    }
    __device__ void expand(shared_memory &shared) const {
        _Pragma("unroll 4") for (u32 first = 0; first < 256 * 8; first += THREADS) {
            u32 n = first + threadIdx.x, byte = n / 8;
            u32 pair = pair_of<T>(__uint_as_float(__shfl_sync(~0U, bits[0], byte / 16)),
                                  __uint_as_float(__shfl_sync(~0U, bits[0], byte % 16)));
            if (byte < 256) {
                ((pack<u32, 4> *)shared.pairs)[n] = {pair, pair, pair, pair};
            }
        }
        UNROLLED for (int n = 0; n < TILES * SHARE; n++) {
            if (threadIdx.x + n / TILES * THREADS < 256) {
                shared.scales[n % TILES][place(n)] = __uint_as_float(bits[1 + n]);
            }
        }
    }
    __device__ bool operator!=(const table_entries &other) const {
        bool differs = false;
        UNROLLED for (int n = 0; n <= TILES * SHARE; n++) {
            differs |= bits[n] != other.bits[n];
        }
        return differs;
    }
    static __device__ u32 place(int n) {
        return (threadIdx.x + n / TILES * THREADS) % 256;
    }
};

INLINE f32 load_scale(const product &w, u32 position, const f32 *scale_table) {
    u32 block = position / BLOCK;
    if constexpr (IS_NESTED) {
        return scale_table[((const u8 *)w.scales)[block]] * w.scale_factors[block / 256] + *w.scale_offset;
    }
    return IS_QUANTIZED ? ((const f32 *)w.scales)[block] : 1;
}

#ifdef HAS_FORMAT
// The last run of the row stands in for one past the depth. A format's zeros lie where a table would.
INLINE run_of_codes load_format(const tile &from, u32 feature, u32 k) {
    run_of_codes codes;
    codes.is_inside = is_inside(k);
    codes.run.load({from.of.weight, from.of.scales, from.of.table},
                   from.position(feature) / RUN + (is_inside(k) ? k / RUN : DEPTH / RUN - 1),
                   from.of.columns);
    return codes;
}

INLINE u32 decode(const run_of_codes &codes, int n, const shared_memory &) {
    return codes.is_inside ? codes.run.pair(codes.run.factors.open(), n) : 0;
}

// A warp asks the L2 cache for the blocks that it will read in one step.
INLINE void prefetch_step(const tile (&tiles)[TILES], u32 start) {
    constexpr u32 BYTES = STEP * BLOCK_BYTES / BLOCK_ELEMENTS, LINE = 128;
    u32 feature = threadIdx.x % FEATURES, half = threadIdx.x / FEATURES % 2;
    UNROLLED for (int t = 0; t < TILES && start + STEP <= DEPTH; t++) {
        u32 position = tiles[t].position(feature) + start;
        const u8 *first = tiles[t].of.weight + (u64)(position / BLOCK_ELEMENTS) * BLOCK_BYTES;
        UNROLLED for (u32 byte = 0; byte < BYTES + LINE - 1; byte += 2 * LINE) {
            prefetch(first + min(byte + half * LINE, BYTES - 1));
        }
        if constexpr (HAS_SCALES && !IS_TILED) {
            prefetch((const S *)tiles[t].of.scales + position / GROUP);
        }
    }
}
#else
// A weight is read once, so it should push nothing else out of the caches. A quad reads only part of a line
// at a time, but memory is quicker if it is asked for the whole.
INLINE run_of_codes load_codes(const u8 *address) {
#define LOAD "ld.global.L1::no_allocate.L2::cache_hint.L2::128B"
    run_of_codes codes;
    u32 *at = codes.at;
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    if constexpr (sizeof codes == 16) {
        asm volatile(LOAD ".v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                     : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3])
                     : "l"(address), "l"(policy));
    } else if constexpr (sizeof codes == 8) {
        asm volatile(LOAD ".v2.u32 {%0,%1}, [%2], %3;"
                     : "=r"(at[0]), "=r"(at[1])
                     : "l"(address), "l"(policy));
    } else {
        asm volatile(LOAD ".u32 %0, [%1], %2;" : "=r"(at[0]) : "l"(address), "l"(policy));
    }
    return codes;
}

// Elements 2n and 2n + 1 of a run, before their scale.
INLINE u32 decode(const run_of_codes &codes, int n, const shared_memory &shared) {
    if constexpr (HAS_TABLE) { // One dot product of bytes both picks the byte and makes an address of it.
        u32 column = __cvta_generic_to_shared(&shared.pairs[0][threadIdx.x % 32]), address, pair;
        asm("dp4a.u32.u32 %0, %1, %2, %3;"
            : "=r"(address)
            : "r"(codes.at[n / 4]), "r"(128U << 8 * (n % 4)), "r"(column));
        asm volatile("ld.shared.u32 %0, [%1];" : "=r"(pair) : "r"(address));
        return pair;
    } else if constexpr (IS_QUANTIZED) {
        u32 both = codes.at[n / 2] >> 16 * (n % 2);
        return pair_of<T>((i8)both, (i8)(both >> 8));
    } else {
        return codes.at[n];
    }
}

// A warp asks the L2 cache for all that it will read of the weights in one step.
INLINE void prefetch_step(const tile (&tiles)[TILES], u32 start) {
    constexpr u32 LINE = 128 * 8 / CODE_BITS;
    u32 feature = threadIdx.x % FEATURES, half = threadIdx.x / FEATURES % 2;
    UNROLLED for (int t = 0; t < TILES && start < DEPTH; t++) {
        const product &w = tiles[t].of;
        for (u32 k = half * LINE; k < STEP; k += 2 * LINE) {
            if (is_inside(start + k)) {
                prefetch(tiles[t].codes(feature, start + k));
            }
        }
        if constexpr (IS_QUANTIZED) {
            u32 block = (tiles[t].position(feature) + start) / BLOCK;
            prefetch(IS_NESTED && half ? (const u8 *)(w.scale_factors + block / 256)
                                       : (const u8 *)w.scales + block * (IS_NESTED ? 1 : 4));
        }
    }
}

#endif

// A run of x, times the norm's gain. The product of x with itself has the sums of squares on its diagonal.
INLINE run_of_pairs load_factors(const T *row, const T *gain, u32 k, f32 (&squares)[4]) {
    run_of_pairs pairs = is_inside(k) ? *(const run_of_pairs *)(row + k) : run_of_pairs{};
    if constexpr (IS_NORMED) {
        run_of_pairs gains = is_inside(k) ? *(const run_of_pairs *)(gain + k) : run_of_pairs{};
        UNROLLED for (int n = 0; n < RUN / 2; n += 2) {
            mma<T>(squares, pairs.at[n], 0, pairs.at[n + 1], 0, pairs.at[n], pairs.at[n + 1]);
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

// The products of one span of a tile's upper and lower rows with x, before their scales.
INLINE void multiply_span(f32 (&sums)[OCTETS][4], const run_of_codes (&codes)[2],
                          const run_of_pairs (&factors)[OCTETS], const shared_memory &shared) {
    UNROLLED for (int n = 0; n < RUN / 2; n += 2) {
        u32 a[] = {decode(codes[0], n, shared), decode(codes[1], n, shared), decode(codes[0], n + 1, shared),
                   decode(codes[1], n + 1, shared)};
        UNROLLED for (int o = 0; o < OCTETS; o++) {
            mma<T>(sums[o], a[0], a[1], a[2], a[3], factors[o].at[n], factors[o].at[n + 1]);
        }
    }
}

// A thread's run for product n of a step, in the upper or the lower half of a tile.
INLINE run_of_codes load_run(const tile &from, u32 half, u32 start, u32 n) {
    u32 quad = threadIdx.x % 32 / 4, k = start + threadIdx.x % 4 * RUN;
#ifdef HAS_FORMAT
    return IS_FOLDED ? load_format(from, (quad & 4) + 8 * half + n, k + (quad % 4 ^ n) * SPAN)
                     : load_format(from, quad + 8 * half, k + n * SPAN);
#else
    if constexpr (IS_FOLDED) {
        u32 offset = (quad % 4 ^ n) * SPAN, row = from.column + (quad & 4), below = 8 * half + n;
        const u8 *first = from.of.weight + (u64)(row * (DEPTH / 8) + k / 8) * CODE_BITS;
        return is_inside(start + offset) && (HAS_WHOLE_TILES || row + below < from.of.columns)
                   ? load_codes(first + (offset + below * DEPTH) / 8 * CODE_BITS)
                   : run_of_codes{};
    }
    return is_inside(start + n * SPAN) ? load_codes(from.codes(quad + 8 * half, k) + n * SPAN * CODE_BITS / 8)
                                       : run_of_codes{};
#endif
}

// Past the end of the depth, the codes, the scales and x are all zeros.
INLINE void add_step(totals &total, const tile (&tiles)[TILES], const T *const (&tokens)[OCTETS],
                     const T *gain, u32 start, const shared_memory &shared) {
    u32 quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    run_of_codes codes[SPANS][TILES][2];
    f32 scales[TILES][2]; // Each member of a quad has those of one span.
    UNROLLED for (int n = 0; n < 2 * TILES; n++) {
        UNROLLED for (int span = 0; span < SPANS; span++) {
            codes[span][n / 2][n % 2] = load_run(tiles[n / 2], n % 2, start, span);
        }
    }
    u32 feature = IS_FOLDED ? quad ^ member : quad;
    UNROLLED for (int n = 0; n < 2 * TILES; n++) {
        u32 k = start + member * SPAN, row = tiles[n / 2].position(feature + 8 * (n % 2));
        f32 scale = load_scale(tiles[n / 2].of, row + (is_inside(k) ? k : 0), shared.scales[n / 2]);
        scales[n / 2][n % 2] = is_inside(k) || !IS_QUANTIZED ? scale : 0;
    }
    run_of_pairs factors[OCTETS];
    if constexpr (IS_FOLDED) {
        factors[0] = load_factors(tokens[0], gain, start + quad / 2 * SPAN + member * RUN, total.squares[0]);
        __syncwarp(); // The compiler would otherwise put off some loads, and wait for memory twice.
    }
    f32 folded[TILES][4]; // A thread's two columns hold one span's sums, and nothing of use for the others.
    UNROLLED for (int span = 0; span < SPANS; span++) {
        UNROLLED for (int o = 0; o < OCTETS && !IS_FOLDED; o++) {
            factors[o] = load_factors(tokens[o], gain, start + span * SPAN + member * RUN, total.squares[o]);
        }
        UNROLLED for (int t = 0; t < TILES; t++) {
            if constexpr (!IS_FOLDED && !IS_QUANTIZED) {
                multiply_span(total.sums[t], codes[span][t], factors, shared);
                continue;
            }
            f32 sums[OCTETS][4] = {};
            multiply_span(sums, codes[span][t], factors, shared);
            UNROLLED for (int n = 0; n < 4; n++) {
                if constexpr (IS_FOLDED) {
                    folded[t][n] = span == 0 || span == feature % 4 ? sums[0][n] : folded[t][n];
                } else if (n % 2 == 0) {
                    f32 scale = __shfl_sync(~0U, scales[t][n / 2], span, 4);
                    UNROLLED for (int o = 0; o < 2 * OCTETS; o++) {
                        f32 &sum = total.sums[t][o / 2][n + o % 2];
                        sum = fmaf(sums[o / 2][n + o % 2], scale, sum);
                    }
                }
            }
        }
    }
    UNROLLED for (int n = 0; n < 4 * TILES && IS_FOLDED; n++) {
        f32 &sum = total.sums[n / 4][0][n % 4];
        sum = fmaf(folded[n / 4][n % 4], scales[n / 4][n % 4 / 2], sum);
    }
}

INLINE void share_totals(const totals &total, shared_memory &shared) {
    u32 warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    UNROLLED for (int o = 0; o < OCTETS; o++) {
        u32 token = 8 * o + 2 * member;
        UNROLLED for (int n = 0; n < 4 * TILES; n++) {
            f32 sum = total.sums[n / 4][o][n % 4];
            if constexpr (IS_FOLDED) { // These lanes have the same quad ^ member.
                sum += __shfl_xor_sync(~0U, sum, 4 * 2 + 2);
                sum += __shfl_xor_sync(~0U, sum, 4 * 1 + 1);
            }
            if (token < TOKENS) {
                shared.sums[warp][n / 4][token + n % 2][quad + n % 4 / 2 * 8] = sum;
            }
        }
        if constexpr (IS_NORMED) {
            f32 squares = quad % 2 ? total.squares[o][1] : total.squares[o][0];
            if constexpr (IS_FOLDED) { // A token's four places on the diagonal are 9 lanes apart.
                squares += __shfl_down_sync(~0U, squares, 18);
                squares += __shfl_down_sync(~0U, squares, 9);
            }
            if (member == quad / 2 && token < TOKENS) {
                shared.sums[warp][0][8 * o + quad][FEATURES] = squares;
            }
        }
    }
}

INLINE f32 sum_over_warps(const shared_memory &shared, u32 tile, u32 token, u32 feature) {
    f32 sum = shared.sums[0][tile][token][feature];
    UNROLLED for (int warp = 1; warp < WARPS; warp++) {
        sum += shared.sums[warp][tile][token][feature];
    }
    return sum;
}

// An epilogue that reads two products needs the same columns of both, so a block then has a tile of each.
// Otherwise the products follow each other along the grid.
INLINE void find_tiles(tile (&tiles)[TILES], u32 column, const product &p0, const product &p1,
                       const product &p2) {
    if constexpr (SIBLINGS == TILES) {
        UNROLLED for (int t = 0; t < TILES; t++) {
            tiles[t] = {t ? p1 : p0, column};
        }
    } else {
        u32 second = (p0.columns + FEATURES - 1) & -FEATURES;
        u32 third = second + ((p1.columns + FEATURES - 1) & -FEATURES);
        tiles[0] = column < second  ? tile{p0, column}
                   : column < third ? tile{p1, column - second}
                                    : tile{p2, column - third};
    }
}

// The norm's gain, the biases and the offsets of scales would each take a trip to memory after the wait.
INLINE void prefetch_vectors(const tile (&tiles)[TILES], const T *gain) {
    constexpr u32 SECTOR = 32 / sizeof(T);
    u32 k = (blockIdx.x * 32 + threadIdx.x) * SECTOR;
    if (IS_NORMED && threadIdx.x < 32 && k < DEPTH) {
        prefetch(gain + k);
    }
    UNROLLED for (int t = 0; t < TILES && threadIdx.x == 0; t++) {
        if constexpr (IS_BIASED) {
            prefetch(tiles[t].of.bias + tiles[t].column);
        }
        if constexpr (IS_NESTED) {
            prefetch(tiles[t].of.scale_offset);
        }
    }
}

// Starts the loads that element n of a block's results needs, and returns a function that completes it.
INLINE auto begin_element(u32 n, const tile (&tiles)[TILES], u32 first, u32 rows, f32 epsilon,
                          const epilogue_arguments &epilogue, const shared_memory &shared) {
    u32 token = n / FEATURES, column = tiles[0].column + n % FEATURES, columns = tiles[0].of.columns;
    bool is_stored = token < TOKENS && first + token < rows && column < columns;
    u64 point = is_stored ? (u64)(first + token) * columns + column : 0;
    auto finish_epilogue = begin_epilogue(epilogue, point);
    T *outs[TILES], biases[TILES];
    UNROLLED for (int j = 0; j < TILES; j++) {
        outs[j] = tiles[j].of.out + point;
        biases[j] = IS_BIASED && is_stored ? tiles[j].of.bias[column] : T{};
    }
    return [=, &shared] {
        if (!is_stored) {
            return;
        }
        f32 mean_square = IS_NORMED ? sum_over_warps(shared, 0, token, FEATURES) * (1.0f / DEPTH) : 0;
        f32 results[TILES];
        UNROLLED for (int j = 0; j < TILES; j++) {
            f32 sum = sum_over_warps(shared, j, token, n % FEATURES);
            sum = IS_NORMED ? sum * rsqrtf(mean_square + epsilon) : sum;
            results[j] = *outs[j] = T(IS_BIASED ? sum + biases[j] : sum);
        }
        finish_epilogue(results);
    };
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    fw_skinny(const T *x, const T *gain, f32 epsilon, u32 rows, u32 row_blocks, product p0, product p1,
              product p2, epilogue_arguments epilogue) {
    __shared__ shared_memory shared;
    tile tiles[TILES];
    row_blocks = IS_FOLDED ? 1 : row_blocks;
    find_tiles(tiles, blockIdx.x / row_blocks * FEATURES, p0, p1, p2);
    u32 first = blockIdx.x % row_blocks * TOKENS, quad = threadIdx.x % 32 / 4;
    auto start_of = [](u32 turn) { return (turn * WARPS + threadIdx.x / 32) * STEP; };
    const T *tokens[OCTETS];
    UNROLLED for (int o = 0; o < OCTETS; o++) {
        tokens[o] = x + min(first + (IS_FOLDED ? quad % 2 : 8 * o + quad), rows - 1) * (u64)DEPTH;
    }

    if constexpr (PREFETCHES) {
        prefetch_step(tiles, start_of(0));
    }
    prefetch_vectors(tiles, gain);

    // The tables are expanded while the kernel before still runs. In the rare case that it has changed them
    // meanwhile, the work is done again.
    table_entries expanded, current;
    if constexpr (HAS_TABLE) {
        expanded.read<volatile u32>(tiles); // What may yet change must stay out of the L1 cache.
        expanded.expand(shared);
        __syncthreads();
    }
    await_earlier();
    if constexpr (HAS_TABLE) {
        current.read<u32>(tiles);
    }
    auto finish_element = begin_element(threadIdx.x, tiles, first, rows, epsilon, epilogue, shared);
    totals total;
    for (;;) {
        total = {};
        _Pragma("unroll 1") for (u32 turn = 0; turn < TURNS; turn++) {
            if (DEPTH % (STEP * WARPS) == 0 || start_of(turn) < DEPTH) {
                add_step(total, tiles, tokens, gain, start_of(turn), shared);
            }
        }
        if (!HAS_TABLE || __builtin_expect(!__syncthreads_or(current != expanded), 1)) {
            break;
        }
        expanded = current;
        expanded.expand(shared);
        __syncthreads();
    }
    share_totals(total, shared);
    __syncthreads();
    finish_element();
    _Pragma("unroll 1") for (u32 n = THREADS; n < TOKENS * FEATURES; n += THREADS) {
        begin_element(n + threadIdx.x, tiles, first, rows, epsilon, epilogue, shared)();
    }
}

// Attention for a few queries, as in decoding. attention.c defines the types and constants that it needs.
//
// A row is one query of one head. A block takes up to ROWS rows that share their keys and values, and reads
// those once. The keys are cut into tiles, which are dealt out to the warps of one block, or of several if
// the keys are split. A warp keeps a running softmax over its tiles: the highest score so far, and the sums
// of the weights and of the weighted values relative to that peak. A block joins the sums of its warps, and
// `fw_attention_join` those of split blocks, always in the same order.
enum { KEY_PIECES = KEY_WIDTH / PIECE, PIECES = WIDTH / PIECE, QUADS = (WIDTH + 3) / 4 };

// Keys this near the start are read together with their mask, since asking it first would take longer.
enum { UNASKED_KEYS = 1024 };

template <class U> struct tensor {
    U *data;
    i64 strides[4];

    __device__ i64 offset(i64 batch, i64 head, i64 position) const {
        return batch * strides[0] + head * strides[1] + position * strides[2];
    }
};

// What a warp or a block has found for one row, over its share of the keys.
struct share {
    pack<f32, 4> mix[QUADS];
    f32 peak, total;
};

struct problem {
    tensor<T> out;
    tensor<const T> query, key, value;
    tensor<const MASK> mask;
    share *shares; // For each split, one for each row.
    u32 rows, heads, groups, queries, keys, splits;
    u32 is_regular; // Every piece is aligned, and the strides between keys fit in 32 bits.
    f32 scale;
};

// Where a row lies in each tensor.
struct row {
    i64 out, query, mask;
    u32 position;
};

typedef pack<T, PIECE> piece;

#define HIDDEN (-fw_bitcast<f32>(0x7f800000U))

INLINE f32 bias_of(bool attends) {
    return attends ? 0 : HIDDEN;
}

INLINE f32 bias_of(T value) {
    return value;
}

// A peak of minus infinity means that no key has been seen, and all the weights are zero.
INLINE f32 weight_of(f32 score, f32 peak) {
    f32 weight = (score - (peak == HIDDEN ? 0 : peak)) * 1.44269504f;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(weight));
    return weight;
}

INLINE f32 higher(f32 x, f32 y) {
    return fmaxf(x, y);
}

// Every `STEP`th piece of a row of COUNT, from piece `first`. What does not exist is zero. What is streamed
// is the first to leave the cache.
template <bool IS_REGULAR, bool IS_STREAMED, int COUNT, int STEP, class Piece, int PARTS>
INLINE void load(Piece (&parts)[PARTS], const T *rows, u32 row, i64 stride, u32 first, bool exists = true) {
    const T *from = rows + first * PIECE;
    from = IS_REGULAR ? (const T *)((const u8 *)from + (u64)row * ((u32)stride * (u32)sizeof(T)))
                      : from + row * stride;
    UNROLLED for (int part = 0; part < PARTS; part++, from += STEP * PIECE) {
        parts[part] = {};
        if (!exists || (COUNT % STEP && first + part * STEP >= COUNT)) {
            continue;
        }
        if constexpr (IS_REGULAR && IS_STREAMED && sizeof(Piece) == 16) {
            pack<u32, 4> words;
            asm volatile("ld.global.L1::evict_first.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                         : "l"(from));
            parts[part] = fw_bitcast<Piece>(words);
        } else if constexpr (IS_REGULAR) {
            parts[part] = *(const Piece *)from;
        } else {
            piece elements;
            UNROLLED for (int n = 0; n < PIECE; n++) {
                elements.at[n] = from[n];
            }
            parts[part] = fw_bitcast<Piece>(elements);
        }
    }
}

// The operands, as one block sees them.
struct block {
    const problem &p;
    const row *rows; // Past `row_count`, the last one is repeated.
    u32 row_count;
    const T *keys, *values;

    template <bool IS_REGULAR, int STEP, class Parts>
    __device__ void query(Parts &to, int row, u32 first) const {
        load<IS_REGULAR, false, KEY_PIECES, STEP>(to, p.query.data + rows[row].query, 0, 0, first);
    }

    // Past the end, the last key is repeated and the values are zero.
    template <bool IS_REGULAR, int STEP, class Parts>
    __device__ void key(Parts &to, u32 at, u32 first) const {
        load<IS_REGULAR, true, KEY_PIECES, STEP>(to, keys, min(at, p.keys - 1), p.key.strides[2], first);
    }

    template <bool IS_REGULAR, int STEP, class Parts>
    __device__ void value(Parts &to, u32 at, u32 first) const {
        load<IS_REGULAR, true, PIECES, STEP>(to, values, at, p.value.strides[2], first, at < p.keys);
    }

    __device__ MASK mask(int row, u32 at) const {
        u32 last = p.mask.strides[3] ? p.keys - 1 : 0; // The stride is 1 or 0.
        return HAS_MASK ? p.mask.data[rows[row].mask + min(at, last)] : MASK();
    }

    __device__ f32 score(int row, u32 at, f32 dot, MASK mask) const {
        bool is_seen = at < p.keys && (!IS_CAUSAL || at <= rows[row].position);
        return is_seen ? HAS_MASK ? fmaf(dot, p.scale, bias_of(mask)) : dot * p.scale : HIDDEN;
    }

    // Whether the mask shows any key of a tile to any row.
    __device__ bool shows(u32 start) const {
        bool is_shown = !HAS_MASK;
        u32 distinct = p.mask.strides[1] ? row_count : min(row_count, p.queries);
        _Pragma("unroll 1") for (u32 row = 0; row < distinct && !is_shown; row++) {
            _Pragma("unroll 16") for (int n = 0; n < TILE; n++) {
                is_shown |= bias_of(mask(row, start + n)) != HIDDEN;
            }
        }
        return is_shown;
    }

    __device__ void prefetch_tile(u32 start) const {
        enum { LINE = 128 / sizeof(T), LINES = ((WIDTH > KEY_WIDTH ? WIDTH : KEY_WIDTH) - 1) / LINE + 1 };
        for (u32 n = threadIdx.x % 32; n < TILE * LINES && start + n / LINES < p.keys; n += 32) {
            u32 at = start + n / LINES, column = n % LINES * LINE;
            prefetch(keys + at * p.key.strides[2] + min(column, KEY_WIDTH - 1));
            prefetch(values + at * p.value.strides[2] + min(column, WIDTH - 1));
        }
    }
};

#if USES_TENSOR_CORES

// A warp's running softmax, for bands of eight rows and tiles of 16 keys. Fragments of `mma` are loaded
// straight from memory, 16 bytes at a time, which works since any order of a row's elements will do.
//
// The scores are queries times keys. Four neighbouring threads, a quad, hold those of one row. The mix is
// transposed, values times weights, so that the scores are already where the second product needs them.
struct running_softmax {
    enum { BANDS = (ROWS + 7) / 8, KEY_PARTS = (KEY_PIECES + 3) / 4, PARTS = (PIECES + 7) / 8 };
    typedef pack<u32, 4> words;

    const u32 quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    f32 peaks[BANDS], totals[BANDS] = {}, mixes[BANDS][PARTS][4][4] = {};

    __device__ int row_of(int band) const {
        return min(8 * band + quad, ROWS - 1);
    }

    // The four keys of a tile whose scores and values this thread holds.
    __device__ u32 key_of(u32 start, int n) const {
        return start + n / 2 * 8 + 2 * member + n % 2;
    }

    __device__ running_softmax() {
        for (f32 &peak : peaks) {
            peak = HIDDEN;
        }
    }

    // `mma` has 16 rows. The upper eight take the even words of each piece, and the lower eight the odd ones.
    static __device__ void multiply(const words *query, const words *key, f32 *dots) {
        f32 upper[4] = {}, lower[4] = {};
        UNROLLED for (int part = 0; part < KEY_PARTS; part++) {
            const u32 *q = query[part].at, *k = key[part].at;
            mma<T>(upper, q[0], q[1], q[2], q[3], k[0], k[2]);
            mma<T>(lower, q[0], q[1], q[2], q[3], k[1], k[3]);
        }
        dots[0] = upper[0] + lower[2];
        dots[1] = upper[1] + lower[3];
    }

    __device__ void mix(int band, const f32 (&weights)[4], f32 shrink, const words (&values)[4][PARTS]) {
        f32 shrinks[] = {__shfl_sync(~0U, shrink, 8 * member), __shfl_sync(~0U, shrink, 8 * member + 4)};
        u32 first = pair_of<T>(weights[0], weights[1]), second = pair_of<T>(weights[2], weights[3]);
        UNROLLED for (int n = 0; n < 4 * PARTS; n++) {
            auto &sums = mixes[band][n / 4][n % 4];
            u32 v[4];
            UNROLLED for (int j = 0; j < 4; j++) {
                sums[j] *= shrinks[j % 2];
                v[j] = values[j][n / 4].at[n % 4];
            }
            mma<T>(sums, __byte_perm(v[0], v[1], 0x5410), __byte_perm(v[0], v[1], 0x7632),
                   __byte_perm(v[2], v[3], 0x5410), __byte_perm(v[2], v[3], 0x7632), first, second);
        }
    }

    template <bool IS_REGULAR> __device__ void take(const block &b, u32 start) {
        words queries[BANDS][KEY_PARTS], keys[2][KEY_PARTS], values[4][PARTS];
        MASK masks[BANDS][4];
        UNROLLED for (int n = 0; n < 2; n++) {
            b.key<IS_REGULAR, 4>(keys[n], start + 8 * n + quad, member);
        }
        UNROLLED for (int band = 0; band < BANDS; band++) {
            b.query<IS_REGULAR, 4>(queries[band], row_of(band), member);
            UNROLLED for (int n = 0; n < 4; n++) {
                masks[band][n] = b.mask(row_of(band), key_of(start, n));
            }
        }
        UNROLLED for (int n = 0; n < 4; n++) {
            b.value<IS_REGULAR, 8>(values[n], key_of(start, n), quad);
        }
        __syncwarp(); // This keeps the compiler from putting off some loads until others have arrived.
        UNROLLED for (int band = 0; band < BANDS; band++) {
            f32 scores[4], highest = peaks[band];
            multiply(queries[band], keys[0], scores);
            multiply(queries[band], keys[1], scores + 2);
            UNROLLED for (int n = 0; n < 4; n++) {
                scores[n] = b.score(row_of(band), key_of(start, n), scores[n], masks[band][n]);
                highest = fmaxf(highest, scores[n]);
            }
            highest = join_along<4, f32, higher>(highest);
            f32 shrink = weight_of(peaks[band], highest), weights[4];
            peaks[band] = highest;
            totals[band] *= shrink;
            UNROLLED for (int n = 0; n < 4; n++) {
                totals[band] += weights[n] = weight_of(scores[n], highest);
            }
            mix(band, weights, shrink, values);
        }
    }

    __device__ void report(share *found) const {
        UNROLLED for (int band = 0; band < BANDS; band++) {
            f32 total = join_along<4, f32, fw_add<f32>>(totals[band]);
            if (member == 0 && 8 * band + quad < ROWS) {
                found[8 * band + quad].peak = peaks[band];
                found[8 * band + quad].total = total;
            }
            UNROLLED for (int n = 0; n < 4 * PARTS; n++) {
                int odd = n % 2, half = n / 2 % 2, part = n / 4;
                int row = 8 * band + 2 * member + odd, column = (8 * part + quad) * PIECE + 4 * half;
                const f32(*sums)[4] = mixes[band][part] + 2 * half;
                if (row < ROWS && column < WIDTH) {
                    found[row].mix[column / 4] = {sums[0][odd], sums[0][2 + odd], sums[1][odd],
                                                  sums[1][2 + odd]};
                }
            }
        }
    }
};

#else

// The same with plain arithmetic. TEAM neighbouring threads share a key, and each team has its own sums.
struct running_softmax {
    enum { TEAMS = 32 / TEAM, TOGETHER = TILE / TEAMS };
    enum { KEY_PARTS = (KEY_PIECES - 1) / TEAM + 1, PARTS = (PIECES - 1) / TEAM + 1 };

    const u32 team = threadIdx.x % 32 / TEAM, member = threadIdx.x % TEAM;
    f32 peaks[ROWS], totals[ROWS] = {}, mixes[ROWS][PARTS * PIECE] = {};

    template <f32 (*join)(f32, f32)> static __device__ f32 join_teams(f32 x) {
        UNROLLED for (int distance = 16; distance >= TEAM; distance /= 2) {
            x = join(x, __shfl_xor_sync(~0U, x, distance));
        }
        return x;
    }

    __device__ running_softmax() {
        for (f32 &peak : peaks) {
            peak = HIDDEN;
        }
    }

    static __device__ f32 multiply(const piece *query, const piece *key) {
        f32 dot = 0;
        UNROLLED for (int n = 0; n < KEY_PARTS * PIECE; n++) {
            dot = fmaf(query[n / PIECE].at[n % PIECE], key[n / PIECE].at[n % PIECE], dot);
        }
        return join_along<TEAM, f32, fw_add<f32>>(dot);
    }

    template <bool IS_REGULAR> __device__ void take(const block &b, u32 start) {
        piece queries[ROWS][KEY_PARTS], keys[TOGETHER][KEY_PARTS], values[TOGETHER][PARTS];
        MASK masks[ROWS][TOGETHER];
        UNROLLED for (int j = 0; j < TOGETHER; j++) {
            b.key<IS_REGULAR, TEAM>(keys[j], start + j * TEAMS + team, member);
            b.value<IS_REGULAR, TEAM>(values[j], start + j * TEAMS + team, member);
        }
        UNROLLED for (int row = 0; row < ROWS; row++) {
            b.query<IS_REGULAR, TEAM>(queries[row], row, member);
            UNROLLED for (int j = 0; j < TOGETHER; j++) {
                masks[row][j] = b.mask(row, start + j * TEAMS + team);
            }
        }
        __syncwarp();
        UNROLLED for (int row = 0; row < ROWS; row++) {
            f32 scores[TOGETHER], highest = peaks[row];
            UNROLLED for (int j = 0; j < TOGETHER; j++) {
                scores[j] =
                    b.score(row, start + j * TEAMS + team, multiply(queries[row], keys[j]), masks[row][j]);
                highest = fmaxf(highest, scores[j]);
            }
            f32 shrink = weight_of(peaks[row], highest);
            peaks[row] = highest;
            totals[row] *= shrink;
            UNROLLED for (int n = 0; n < PARTS * PIECE; n++) {
                mixes[row][n] *= shrink;
            }
            UNROLLED for (int j = 0; j < TOGETHER; j++) {
                f32 weight = weight_of(scores[j], highest);
                totals[row] += weight;
                UNROLLED for (int n = 0; n < PARTS * PIECE; n++) {
                    mixes[row][n] = fmaf(weight, values[j][n / PIECE].at[n % PIECE], mixes[row][n]);
                }
            }
        }
    }

    __device__ void report(share *found) const {
        UNROLLED for (int row = 0; row < ROWS; row++) {
            f32 highest = join_teams<higher>(peaks[row]), weight = weight_of(peaks[row], highest);
            f32 total = join_teams<fw_add<f32>>(totals[row] * weight);
            if (threadIdx.x % 32 == 0) {
                found[row].peak = highest;
                found[row].total = total;
            }
            UNROLLED for (int n = 0; n < PARTS * PIECE; n++) {
                f32 sum = join_teams<fw_add<f32>>(mixes[row][n] * weight);
                int column = (n / PIECE * TEAM + member) * PIECE + n % PIECE;
                if (team == 0 && column < WIDTH) {
                    found[row].mix[column / 4].at[column % 4] = sum;
                }
            }
        }
    }
};

#endif

// Runs over the tiles at `start`, `start + stride` and so on. Each thread asks the mask about one of the next
// 32, so that a long hidden stretch takes one trip to memory.
template <bool IS_REGULAR> INLINE void attend(const block &b, u32 start, u32 stride, share *found) {
    running_softmax softmax;
    for (bool asks = start >= UNASKED_KEYS; start < b.p.keys;
         start += (asks ? 32 : 1) * stride, asks = true) {
        u32 own = start + threadIdx.x % 32 * stride;
        u32 shown = asks ? __ballot_sync(~0U, own < b.p.keys && b.shows(own)) : 1;
        for (; shown; shown &= shown - 1) {
            softmax.take<IS_REGULAR>(b, start + (__ffs(shown) - 1) * stride);
        }
    }
    softmax.report(found);
}

// Four columns of a share.
struct columns {
    pack<f32, 4> mix;
    f32 peak, total;

    __device__ void finish(T *row, u32 quad) const {
        f32 factor = total == 0 ? 0 : __fdividef(1, total);
        UNROLLED for (int n = 0; n < 4; n++) {
            if (WIDTH % 4 == 0 || 4 * quad + n < WIDTH) {
                row[4 * quad + n] = T(mix.at[n] * factor);
            }
        }
    }
};

// LANES neighbouring threads join up to MOST shares that lie `stride` apart, and each gets the result.
template <int LANES, int MOST>
INLINE columns join_shares(const share *first, u32 count, u32 stride, u32 quad) {
    columns own[MOST / LANES], all = {{}, HIDDEN, 0};
    UNROLLED for (int n = 0; n < MOST / LANES; n++) {
        u32 number = n * LANES + threadIdx.x % LANES;
        const share &next = first[number * stride];
        own[n] = number < count ? columns{next.mix[quad], next.peak, next.total} : all;
    }
    for (const columns &next : own) {
        all.peak = fmaxf(all.peak, next.peak);
    }
    all.peak = join_along<LANES, f32, higher>(all.peak);
    for (const columns &next : own) {
        f32 weight = weight_of(next.peak, all.peak);
        all.total = fmaf(weight, next.total, all.total);
        UNROLLED for (int n = 0; n < 4; n++) {
            all.mix.at[n] = fmaf(weight, next.mix.at[n], all.mix.at[n]);
        }
    }
    all.total = join_along<LANES, f32, fw_add<f32>>(all.total);
    UNROLLED for (int n = 0; n < 4; n++) {
        all.mix.at[n] = join_along<LANES, f32, fw_add<f32>>(all.mix.at[n]);
    }
    return all;
}

// `shares` is where the block's rows go if the keys are split.
INLINE void join_warps(const block &b, const share *found, share *shares) {
    enum { LANES = 2 };
    for (u32 n = threadIdx.x; n - threadIdx.x % 32 < b.row_count * QUADS * LANES; n += blockDim.x) {
        u32 row = n / LANES / QUADS, quad = n / LANES % QUADS;
        columns all = join_shares<LANES, MOST_WARPS>(found + min(row, ROWS - 1), blockDim.x / 32, ROWS, quad);
        if (n % LANES || row >= b.row_count) {
            continue;
        }
        if (b.p.splits == 1) {
            all.finish(b.p.out.data + b.rows[row].out, quad);
            continue;
        }
        shares[row].mix[quad] = all.mix;
        if (quad == 0) {
            shares[row].peak = all.peak;
            shares[row].total = all.total;
        }
    }
}

// Blocks that read the same keys for different rows are neighbours, so that the later ones find them cached.
extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, 1)
    fw_attention(const __grid_constant__ problem p) {
    __shared__ row rows[ROWS];
    __shared__ share found[MOST_WARPS * ROWS];
    u32 warp = threadIdx.x / 32, warps = blockDim.x / 32;
    u32 group_heads = p.heads / p.groups, group_rows = group_heads * p.queries;
    u32 cuts = (group_rows - 1) / ROWS + 1, first = blockIdx.x % cuts * ROWS;
    u32 split = blockIdx.x / cuts % p.splits, sequence = blockIdx.x / cuts / p.splits;
    u32 batch = sequence / p.groups, group = sequence % p.groups;
    u32 start = (split * warps + warp) * TILE, stride = p.splits * warps * TILE;
    const block b = {p, rows, min(group_rows - first, ROWS), p.key.data + p.key.offset(batch, group, 0),
                     p.value.data + p.value.offset(batch, group, 0)};
    if (!HAS_MASK || start < UNASKED_KEYS) {
        b.prefetch_tile(start);
    }
    if (threadIdx.x < ROWS) {
        u32 n = first + min(threadIdx.x, b.row_count - 1);
        u32 head = group * group_heads + n / p.queries, position = n % p.queries;
        rows[threadIdx.x] = {p.out.offset(batch, head, position), p.query.offset(batch, head, position),
                             p.mask.offset(batch, head, position), position};
    }
    __syncthreads();
    await_earlier();
    if (p.is_regular) {
        attend<true>(b, start, stride, found + warp * ROWS);
    } else {
        attend<false>(b, start, stride, found + warp * ROWS);
    }
    __syncthreads();
    join_warps(b, found, p.shares + split * p.rows + sequence * group_rows + first);
}

// A warp makes four columns of one row.
extern "C" __global__ void __launch_bounds__(32 * JOIN_WARPS)
    fw_attention_join(const __grid_constant__ problem p) {
    u32 warp = blockIdx.x * JOIN_WARPS + threadIdx.x / 32, row = warp / QUADS, quad = warp % QUADS;
    T *out = p.out.data + p.out.offset(row / p.queries / p.heads, row / p.queries % p.heads, row % p.queries);
    await_earlier();
    if (row < p.rows) {
        columns all = join_shares<32, MOST_SPLITS>(p.shares + row, p.splits, p.rows, quad);
        if (threadIdx.x % 32 == 0) {
            all.finish(out, quad);
        }
    }
}

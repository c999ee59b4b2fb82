// Attention for many queries, on tensor cores. This file has what its two kernels share, and is followed by
// flex_attention_wgmma.cu, perhaps with flex_attention_fp8.cu, or by flex_attention_mma.cu. flex_attention.c
// defines the types and constants, and has the generated functions `score_at` and `mask_at` printed.
//
// A task is QUERIES queries of one head. It walks over their keys in tiles of KEYS, with a running softmax:
// the highest score so far, and the sums of the weights and of the weighted values relative to that peak.
//
// A warp holds bands of 16 rows, in the layout of `mma`'s sums. So element n of a thread lies in its row
// `n / 2 % 2`, which are 8 apart, and in column `8 * (n / 4) + n % 2` from the thread's first.
enum { BLOCK = 128, HIDDEN_BLOCK = 0, PARTIAL_BLOCK = 1 };
enum { DEPTH_STEPS = (KEY_WIDTH - 1) / (USES_FP8 ? 32 : 16) + 1, KEY_STEPS = KEYS / 16 };

// Otherwise the scale, which is then positive, costs nothing: it joins the factor of the exponential.
enum { SCALES_FIRST = HAS_SCORE || ADDS_MASK || !HAS_POSITIVE_SCALE };

// A row keeps its peak until a score passes it by this much, so that the mix seldom has to shrink.
enum { SLACK = HAS_SUMS ? 0 : 4 };

#define HIDDEN (-fw_bitcast<f32>(0x7f800000U))
#define LOG2_E 1.44269504f

template <class U> struct tensor {
    U *data;
    i64 strides[4];

    __device__ U *row(i64 batch, i64 head, i64 position) const {
        return data + batch * strides[0] + head * strides[1] + position * strides[2];
    }
};

struct problem {
    tensor<OUT> out;
    tensor<const T> operands[3];
    tensor<const i32> blocks;
    u32 *counter;              // Of the tasks that blocks have taken, or null.
    pack<f32, 2> *tile_scales; // In FP8: of the keys and the values of each tile.
    u32 heads, group_heads, queries, keys;
    u32 sequences; // Batches times heads.
    u32 cuts;      // The tasks of a sequence.
    u32 section;   // So many sequences are worked on together, since their keys fit in the L2 cache.
    u32 has_packs; // The generated functions may load a whole RUN at once.
    f32 scale;
};

enum { QUERY, KEY, VALUE };

// Within a section the last queries go first, since under a causal mask they take the longest.
struct task {
    int batch, head, group, first;

    task() = default;

    __device__ task(const problem &p, u32 number) {
        u32 start = number / (p.section * p.cuts) * p.section, rest = number - start * p.cuts;
        u32 size = min(p.section, p.sequences - start), sequence = start + rest % size;
        batch = sequence / p.heads;
        head = sequence % p.heads;
        group = head / p.group_heads;
        first = (p.cuts - 1 - rest / size) * QUERIES;
    }
};

// Goes through the tiles that a task sees. All the threads of a warp call it together, and each reads the
// state of one of the next 32 tiles.
struct tile_walk {
    int end, start = -KEYS; // In keys.
    bool is_partial = HAS_MASK;
    const i32 *states;
    int window = -32 * KEYS;
    u32 shown = 0, partial = 0;

    tile_walk() = default;

    __device__ tile_walk(const problem &p, const task &t) {
        end = IS_CAUSAL ? min(p.keys, min(t.first + QUERIES, p.queries)) : p.keys;
        states = p.blocks.row(t.batch, t.head, t.first / BLOCK);
    }

    __device__ __forceinline__ bool advance(const problem &p) {
        if constexpr (!HAS_BLOCKS) {
            start += KEYS;
            return start < end;
        } else {
            while (!shown) {
                window += 32 * KEYS;
                if (window >= end) {
                    return false;
                }
                int own = window + threadIdx.x % 32 * KEYS;
                i32 state = own < end ? states[own / BLOCK * p.blocks.strides[3]] : HIDDEN_BLOCK;
                shown = __ballot_sync(~0U, state != HIDDEN_BLOCK);
                partial = __ballot_sync(~0U, state == PARTIAL_BLOCK);
            }
            int n = __ffs(shown) - 1;
            shown &= shown - 1;
            start = window + n * KEYS;
            is_partial = partial >> n & 1;
            return true;
        }
    }
};

INLINE f32 power_of_two(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE f32 higher(f32 x, f32 y) {
    return fmaxf(x, y);
}

INLINE f32 masked(f32 score, bool attends) {
    return attends ? score : HIDDEN;
}

INLINE f32 masked(f32 score, f32 bias) {
    return score + bias;
}

// A thread has runs of RUN neighbouring keys, in which its elements lie RUN_STEP apart. A RUN of 2 is how the
// columns lie anyway. For one of 8, TMA puts key `8 * i + j` of each 64 in column `8 * j + i`, so that what
// the generated functions load for each score, such as a bias, takes a quarter of the requests.
enum { RUN_STEP = RUN == 8 ? 4 : 1, THREAD_KEYS = RUN == 8 ? 16 : 2 };

// How far the key of an element lies from the thread's first.
INLINE constexpr int key_of(int n) {
    return RUN == 8 ? n / 32 * 64 + n % 2 * 8 + n / 4 % 8 : n / 4 * 8 + n % 2;
}

// The highest score of a tile in each of a thread's rows.
INLINE void find_tops(f32 (&tops)[2], const f32 (&scores)[KEYS / 2]) {
    f32 highest[4] = {scores[0], scores[1], scores[2], scores[3]};
    UNROLLED for (int n = 4; n < KEYS / 2; n++) {
        highest[n % 4] = fmaxf(highest[n % 4], scores[n]);
    }
    UNROLLED for (int r = 0; r < 2; r++) {
        tops[r] = join_along<4, f32, higher>(fmaxf(highest[2 * r], highest[2 * r + 1]));
    }
}

// One thread's part of a band.
struct band {
    int row;                         // The first of its two.
    f32 peaks[2] = {HIDDEN, HIDDEN}; // Unless it SCALES_FIRST, as exponents of two.
    f32 totals[2] = {};              // Of this thread's columns.
    f32 mix[MIX_WIDTH / 2] = {};
    u32 failed = 0; // The faults of the generated functions.

    // Runs the generated functions on WIDTH neighbouring keys at a time. They may load at any position that
    // they get, so those stay inside the tensors.
    template <int WIDTH, bool IS_MASK>
    __device__ __forceinline__ void apply(f32 (&scores)[KEYS / 2], const problem &p,
                                          const inlined_arguments &words, const task &t, int first) {
        UNROLLED for (int n = 0; n < KEYS / 2; n++) {
            if (key_of(n) % WIDTH) {
                continue;
            }
            int query = min(row + n / 2 % 2 * 8, (int)p.queries - 1), key = first + key_of(n);
            const int at[] = {t.batch, t.head, query, WIDTH == 2 ? key : min(key, (int)p.keys - WIDTH)};
            f32 given[WIDTH];
            EACH given[v] = scores[n + v * RUN_STEP];
            if constexpr (IS_MASK) {
                MASK found[WIDTH];
                mask_at(words, at, given, 1, found, failed);
                EACH scores[n + v * RUN_STEP] = masked(given[v], found[v]);
            } else {
                f32 found[WIDTH];
                score_at(words, at, given, p.scale, found, failed);
                EACH scores[n + v * RUN_STEP] = found[v];
            }
        }
    }

    template <int WIDTH>
    __device__ __forceinline__ void generate(f32 (&scores)[KEYS / 2], const problem &p,
                                             const inlined_arguments &words, const task &t, int first,
                                             bool is_partial) {
        if constexpr (HAS_SCORE) {
            apply<WIDTH, false>(scores, p, words, t, first);
        }
        if (HAS_MASK && is_partial) {
            apply<WIDTH, true>(scores, p, words, t, first);
        }
        // Or the compiler would share the loads of both widths, and keep an address for each in registers.
        UNROLLED for (int n = 0; FUNCTIONS_LOAD && n < KEYS / 2; n++) {
            asm volatile("" : "+f"(scores[n]) : "n"(WIDTH));
        }
    }

    // Fetches into the cache what the generated functions will load for a tile, such as a bias for each
    // score.
    __device__ __forceinline__ void look_ahead(const problem &p, const inlined_arguments &words,
                                               const task &t, int start, bool is_partial) const {
        UNROLLED for (int n = 0; n < KEYS; n += 64) {
            int query = row + threadIdx.x % 2 * 8, key = start + n + threadIdx.x / 2 % 2 * 32;
            const int at[] = {t.batch, t.head, min(query, (int)p.queries - 1), min(key, (int)p.keys - 1)};
            score_at_soon(words, at);
            if (is_partial) {
                mask_at_soon(words, at);
            }
        }
    }

    // From the products of a tile to its masked scores.
    __device__ __forceinline__ void score(f32 (&scores)[KEYS / 2], const problem &p,
                                          const inlined_arguments &words, const task &t, int start,
                                          bool is_partial) {
        int first = start + threadIdx.x % 4 * THREAD_KEYS;
        bool is_last = start + KEYS > (int)p.keys;
        UNROLLED for (int n = 0; SCALES_FIRST && !HAS_SCORE && n < KEYS / 2; n++) {
            scores[n] *= p.scale;
        }
        // Only runs of 8 are known to divide the keys.
        if (FUNCTIONS_LOAD && ((is_last && RUN == 2) || !p.has_packs)) {
            generate<1>(scores, p, words, t, first, is_partial);
        } else {
            generate<RUN>(scores, p, words, t, first, is_partial);
        }
        if (is_last || (IS_CAUSAL && start + KEYS - 1 > t.first)) {
            UNROLLED for (int n = 0; n < KEYS / 2; n++) {
                int end = IS_CAUSAL ? min((int)p.keys, row + n / 2 % 2 * 8 + 1) : p.keys;
                scores[n] = masked(scores[n], key_of(n) < end - first);
            }
        }
    }

    // Lets a row's peak follow that of a tile. Returns what its weights are then relative to, and gives the
    // factor by which its sums must shrink.
    __device__ __forceinline__ f32 rise(int r, f32 peak, f32 &shrink) {
        peak = peak > peaks[r] + SLACK ? peak : peaks[r];
        f32 base = peak == HIDDEN ? 0 : peak; // The row has seen no key, and all its weights are zero.
        shrink = power_of_two((peaks[r] - base) * (SCALES_FIRST ? LOG2_E : 1));
        peaks[r] = peak;
        return base;
    }

    // Turns scores into weights. The mix must then shrink by the factors, since the peaks have risen.
    __device__ __forceinline__ void weigh(f32 (&scores)[KEYS / 2], const problem &p, f32 (&shrinks)[2]) {
        f32 tops[2], sums[4] = {}, bases[2];
        find_tops(tops, scores);
        f32 factor = SCALES_FIRST ? 1 : p.scale * LOG2_E;
        UNROLLED for (int r = 0; r < 2; r++) {
            bases[r] = rise(r, factor * tops[r], shrinks[r]);
        }
        UNROLLED for (int n = 0; n < KEYS / 2; n++) {
            // A mask's lowest finite number would overflow if it were multiplied first.
            f32 base = bases[n / 2 % 2];
            scores[n] =
                power_of_two(SCALES_FIRST ? (scores[n] - base) * LOG2_E : fmaf(scores[n], factor, -base));
            sums[n % 4] = n < 4 ? scores[n] : sums[n % 4] + scores[n];
        }
        UNROLLED for (int r = 0; r < 2; r++) {
            totals[r] = fmaf(totals[r], shrinks[r], sums[2 * r] + sums[2 * r + 1]);
        }
    }

    __device__ __forceinline__ void shrink(const f32 (&shrinks)[2]) {
        if (__all_sync(~0U, shrinks[0] == 1 && shrinks[1] == 1)) {
            return;
        }
        UNROLLED for (int n = 0; n < MIX_WIDTH / 2; n++) {
            mix[n] *= shrinks[n / 2 % 2];
        }
    }

    // Two neighbouring threads swap a pair of halves, so that each store of a warp fills whole sectors.
    __device__ __forceinline__ void store_halves(OUT *out, int r, f32 factor, bool exists) const {
        u32 member = threadIdx.x % 4, is_odd = member % 2;
        UNROLLED for (int column = 0; column < VALUE_WIDTH; column += 16) {
            const f32 *own = mix + column / 2 + 2 * r;
            u32 left = pair_of<T>(own[0] * factor, own[1] * factor);
            u32 right = pair_of<T>(own[4] * factor, own[5] * factor);
            u32 other = __shfl_xor_sync(~0U, is_odd ? left : right, 1);
            if (exists && (column + 8 < VALUE_WIDTH || !is_odd)) {
                *(pack<u32, 2> *)(out + column + 8 * is_odd + member / 2 * 4) = {is_odd ? other : left,
                                                                                 is_odd ? right : other};
            }
        }
    }

    __device__ __forceinline__ void store_singly(OUT *out, int r, f32 factor) const {
        UNROLLED for (int n = 0; n < VALUE_WIDTH / 4; n++) {
            out[n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2] = OUT(mix[n / 2 * 4 + 2 * r + n % 2] * factor);
        }
    }

    __device__ __forceinline__ void finish(const problem &p, const inlined_arguments &words,
                                           const task &t) const {
        UNROLLED for (int r = 0; r < 2; r++) {
            f32 total = join_along<4, f32, fw_add<f32>>(totals[r]);
            f32 factor = total == 0 ? 0 : __fdividef(1, total);
            OUT *out = p.out.row(t.batch, t.head, row + 8 * r);
            bool exists = row + 8 * r < (int)p.queries;
            if (!HAS_SUMS && (u64)p.out.data % 8 == 0) { // It may be an input that is written in place.
                store_halves(out, r, factor, exists);
            } else if (exists) {
                store_singly(out, r, factor);
            }
            if (HAS_SUMS && exists && threadIdx.x % 4 == 0) {
                f32 peak = SCALES_FIRST ? peaks[r] : peaks[r] / LOG2_E;
                out[VALUE_WIDTH] = OUT(peak + logf(total));
                out[VALUE_WIDTH + 1] = OUT(peak);
            }
        }
        report_faults(words, failed);
    }
};

// The weights of 16 keys, as the left operand of a product.
INLINE void pack_weights(u32 (&words)[4], const f32 (&weights)[KEYS / 2], int step) {
    UNROLLED for (int n = 0; n < 4; n++) {
        words[n] = pair_of<T>(weights[8 * step + 2 * n], weights[8 * step + 2 * n + 1]);
    }
}

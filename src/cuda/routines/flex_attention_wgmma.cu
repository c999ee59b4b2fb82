// The kernel of flex_attention.cu for Hopper, arranged as FlashAttention-3 describes.
//
// One warp only chooses tasks, and has TMA copy their tiles into rings of shared memory. Each of the
// WARPGROUPS takes 64 queries. It starts the products of one tile together with the mix of the tile before,
// and works out the softmax while that mix is under way. A block stays for several tasks, and copies for the
// next while it stores the last.
enum { PANEL = LINE_BYTES / sizeof(T) }; // The columns that one copy takes.
enum { KEY_PANELS = (KEY_WIDTH - 1) / PANEL + 1, VALUE_PANELS = (VALUE_WIDTH - 1) / PANEL + 1 };
enum { WORKERS = 128 * WARPGROUPS, BARRIER_BYTES = 8 };

struct maps {
    tensor_map of[3];
    int lasts[3][2]; // Of each one's heads and batches. A broadcast dimension has just one.
};

// Tiles that go round some stages of shared memory. Each stage has a barrier that says when it is full, and
// one that says when it is free. Every thread counts the tiles for itself.
template <int OPERAND, int ROWS, int PANELS, int STAGES> struct ring {
    enum { PANEL_BYTES = ROWS * LINE_BYTES, TILE_BYTES = PANELS * PANEL_BYTES, BYTES = STAGES * TILE_BYTES };
    enum { BARRIERS_BYTES = 2 * STAGES * BARRIER_BYTES };
    // One thread can free a tile for its warp, since `wgmma` reads it for them all. But each thread reads the
    // assignment that comes with queries by itself, and only its own arrival orders that before the next.
    enum { THREADS_PER_ARRIVAL = OPERAND == (int)QUERY ? 1 : 32 };
    u32 tiles, barriers, count = 0;

    __device__ u32 tile() const {
        return tiles + count % STAGES * TILE_BYTES;
    }

    __device__ u32 full(u32 n) const {
        return barriers + n % STAGES * BARRIER_BYTES;
    }

    __device__ u32 free(u32 n) const {
        return full(n) + STAGES * BARRIER_BYTES;
    }

    __device__ void init() const {
        UNROLLED for (int n = 0; n < STAGES; n++) {
            init_barrier(full(n), 1);
            init_barrier(free(n), WORKERS / THREADS_PER_ARRIVAL);
        }
    }

    __device__ __forceinline__ void await_room() const {
        await_phase(free(count), ~(count / STAGES) & 1);
    }

    __device__ __forceinline__ void copy(const maps &m, int batch, int head, int first) const {
        arrive_expecting(full(count), TILE_BYTES);
        head = min(head, m.lasts[OPERAND][0]);
        batch = min(batch, m.lasts[OPERAND][1]);
        UNROLLED for (int n = 0; n < PANELS; n++) {
            u32 to = tile() + n * PANEL_BYTES;
            if constexpr (OPERAND != (int)QUERY && RUN == 8) {
                UNROLLED for (int line = 0; line < ROWS; line += 64) {
                    copy_box(to + line * LINE_BYTES, m.of[OPERAND], full(count), n * PANEL,
                             (first + line) / RUN, 0, head, batch);
                }
            } else {
                int line = OPERAND == (int)VALUE && USES_FP8 ? first / KEYS * ROWS : first;
                copy_box(to, m.of[OPERAND], full(count), n * PANEL, line, head, batch);
            }
        }
    }

    __device__ __forceinline__ void fill(const maps &m, int batch, int head, int first) {
        if (threadIdx.x % 32 == 0) {
            await_room();
            copy(m, batch, head, first);
        }
        __syncwarp();
        count++;
    }

    __device__ __forceinline__ void await() const {
        await_phase(full(count), count / STAGES & 1);
    }

    __device__ __forceinline__ void release() {
        if (threadIdx.x % THREADS_PER_ARRIVAL == 0) {
            arrive(free(count));
        }
        count++;
    }
};

// What the copying warp tells the others, with each stage of queries.
struct assignment {
    enum { NO_TASK, NO_TILE, SOME_TILES } kind;
    task t;
    tile_walk walk; // At the first tile.
};

struct rings {
    ring<QUERY, QUERIES, KEY_PANELS, QUERY_STAGES> queries;
    ring<KEY, KEYS, USES_FP8 ? 1 : KEY_PANELS, STAGES> keys;
    ring<VALUE, VALUE_LINES, USES_FP8 ? 1 : VALUE_PANELS, STAGES> values;
    assignment *assignments;

    __device__ rings(u8 *memory) {
        queries.tiles = shared_address(memory);
        keys.tiles = queries.tiles + queries.BYTES;
        values.tiles = keys.tiles + keys.BYTES;
        queries.barriers = values.tiles + values.BYTES;
        keys.barriers = queries.barriers + queries.BARRIERS_BYTES;
        values.barriers = keys.barriers + keys.BARRIERS_BYTES;
        assignments = (assignment *)(memory + (values.barriers + values.BARRIERS_BYTES - queries.tiles));
    }

    __device__ __forceinline__ void assign(const maps &m, const assignment &next) {
        if (threadIdx.x % 32 == 0) {
            queries.await_room();
            assignments[queries.count % QUERY_STAGES] = next;
            if (next.kind == next.SOME_TILES) {
                queries.copy(m, next.t.batch, next.t.head, next.t.first);
            } else {
                arrive(queries.full(queries.count));
            }
        }
        __syncwarp();
        queries.count++;
    }

    __device__ __forceinline__ assignment await_assignment() const {
        queries.await();
        return assignments[queries.count % QUERY_STAGES];
    }
};

// Only the first thread gets it. Without a counter, every other round deals backward, since tasks get
// shorter.
INLINE u32 next_task(const problem &p, u32 round) {
    if (p.counter) {
        return threadIdx.x % 32 ? 0 : atomicAdd(p.counter, 1);
    }
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// In the order in which they are needed: the values of a tile after the keys of the next.
INLINE void copy_tiles(const problem &p, const maps &m, rings &r) {
    for (u32 round = 1, number = blockIdx.x; number < p.sequences * p.cuts; round++) {
        const task t(p, number);
        tile_walk walk(p, t);
        if (round == 1) {
            await_earlier();
        }
        number = next_task(p, round);
        if (walk.advance(p)) {
            r.keys.fill(m, t.batch, t.group, walk.start);
            r.assign(m, {assignment::SOME_TILES, t, walk});
            int last = walk.start;
            for (; walk.advance(p); last = walk.start) {
                r.keys.fill(m, t.batch, t.group, walk.start);
                r.values.fill(m, t.batch, t.group, last);
            }
            r.values.fill(m, t.batch, t.group, last);
        } else {
            r.assign(m, {assignment::NO_TILE, t, walk});
        }
        number = __shfl_sync(~0U, number, 0);
    }
    r.assign(m, {assignment::NO_TASK});
}

INLINE void start_products(f32 (&scores)[KEYS / 2], const rings &r, int warpgroup) {
    u64 left = describe_tile(r.queries.tile() + warpgroup * 64 * LINE_BYTES);
    u64 right = describe_tile(r.keys.tile());
    begin_products();
    UNROLLED for (int step = 0; step < DEPTH_STEPS; step++) {
        int panel = step / 4, within = step % 4 * 32;
        multiply_keys(scores, left + (panel * r.queries.PANEL_BYTES + within) / CHUNK_BYTES,
                      right + (panel * r.keys.PANEL_BYTES + within) / CHUNK_BYTES, step > 0);
    }
    commit_products();
}

// Goes on to the next tile, if there is one.
INLINE bool await_keys(tile_walk &walk, const problem &p, const rings &r) {
    bool has_tile = walk.advance(p);
    if (has_tile) {
        r.keys.await();
    }
    return has_tile;
}

// Two warpgroups take turns to start their products, so that one works out its softmax while the other has
// the tensor cores. In FP8 that only delays them.
enum { TAKES_TURNS = WARPGROUPS == 2 && !USES_FP8, FIRST_OWN_BARRIER = 1 };

INLINE void await_turn(int warpgroup) {
    if constexpr (TAKES_TURNS) {
        meet(FIRST_OWN_BARRIER + warpgroup, WORKERS);
    }
}

INLINE void pass_turn(int warpgroup) {
    if constexpr (TAKES_TURNS) {
        pass_by(FIRST_OWN_BARRIER + 1 - warpgroup, WORKERS);
    }
}

// The walk stands at the first tile.
INLINE void attend(band &b, const problem &p, const inlined_arguments &words, const task &t, tile_walk &walk,
                   rings &r, int warpgroup);

#if !USES_FP8 // Otherwise flex_attention_fp8.cu has it.
INLINE void start_mix(f32 (&mix)[MIX_WIDTH / 2], const u32 (&weights)[KEY_STEPS][4], const rings &r) {
    u64 right = describe_tile(r.values.tile(), r.values.PANEL_BYTES);
    r.values.await();
    begin_products();
    UNROLLED for (int step = 0; step < KEY_STEPS; step++) {
        multiply_values(mix, weights[step], right + step * 16 * LINE_BYTES / CHUNK_BYTES, true);
    }
    commit_products();
}

INLINE void pack_all(u32 (&weights)[KEY_STEPS][4], const f32 (&scores)[KEYS / 2]) {
    UNROLLED for (int step = 0; step < KEY_STEPS; step++) {
        pack_weights(weights[step], scores, step);
        UNROLLED for (int n = 0; n < 4; n++) { // Or the compiler would put this off until the mix has begun.
            asm volatile("" : "+r"(weights[step][n])::"memory");
        }
    }
}

INLINE void attend(band &b, const problem &p, const inlined_arguments &words, const task &t, tile_walk &walk,
                   rings &r, int warpgroup) {
    f32 scores[KEYS / 2], shrinks[2];
    u32 weights[KEY_STEPS][4];
    r.keys.await();
    start_products(scores, r, warpgroup);
    b.look_ahead(p, words, t, walk.start + KEYS, walk.is_partial);
    await_products<0>();
    pin_sums(scores);
    r.keys.release();
    b.score(scores, p, words, t, walk.start, walk.is_partial);
    b.weigh(scores, p, shrinks);
    pack_all(weights, scores);
    pin_sums(b.mix);
    for (bool has_tile = await_keys(walk, p, r); has_tile;) {
        await_turn(warpgroup);
        start_products(scores, r, warpgroup);
        start_mix(b.mix, weights, r);
        pass_turn(warpgroup);
        b.look_ahead(p, words, t, walk.start + KEYS, walk.is_partial);
        await_products<1>();
        pin_sums(scores);
        r.keys.release();
        b.score(scores, p, words, t, walk.start, walk.is_partial);
        b.weigh(scores, p, shrinks);
        pin_sums(scores);
        // The branch in this keeps the assembler from waiting for the mix before the softmax.
        has_tile = await_keys(walk, p, r);
        await_products<0>();
        pin_sums(b.mix);
        r.values.release();
        pack_all(weights, scores);
        b.shrink(shrinks);
        pin_sums(b.mix);
    }
    r.queries.release();
    start_mix(b.mix, weights, r);
    await_products<0>();
    pin_sums(b.mix);
    r.values.release();
}
#endif

INLINE void work(const problem &p, const inlined_arguments &words, rings &r, int warpgroup) {
    if (warpgroup) {
        pass_turn(warpgroup);
    }
    await_earlier();
    for (assignment own = r.await_assignment(); own.kind != own.NO_TASK; own = r.await_assignment()) {
        band b = {own.t.first + (int)(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4)};
        if (own.kind == own.SOME_TILES) {
            attend(b, p, words, own.t, own.walk, r, warpgroup);
        } else {
            r.queries.release();
        }
        b.finish(p, words, own.t);
    }
}

// Registers move between whole warpgroups, so with several at work the copying warp has three idle ones.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    fw_flex_attention(const __grid_constant__ problem p, const __grid_constant__ inlined_arguments words,
                      const __grid_constant__ maps m) {
    extern __shared__ __align__(1024) u8 memory[];
    rings r(memory);
    int warpgroup = __shfl_sync(~0U, threadIdx.x / 128, 0);
    if (threadIdx.x == 0) {
        UNROLLED for (int n = 0; n < 3 && p.keys; n++) {
            prefetch_map(m.of[n]);
        }
        r.keys.init();
        r.queries.init();
        r.values.init();
        publish_barriers();
    }
    __syncthreads();
    if (warpgroup == WARPGROUPS) {
        if constexpr (WARPGROUPS > 1) {
            give_registers<WARPGROUPS == 2 ? (USES_FP8 ? 24 : 40) : 32>();
        }
        if (threadIdx.x < WORKERS + 32) {
            copy_tiles(p, m, r);
        }
    } else {
        if constexpr (WARPGROUPS > 1) {
            take_registers<WARPGROUPS == 2 ? (USES_FP8 ? 240 : 232) : 160>();
        }
        work(p, words, r, warpgroup);
    }
}

// Runs before the kernel if that has a counter.
extern "C" __global__ void fw_flex_attention_reset(u32 *counter, u32 blocks) {
    await_earlier();
    *counter = blocks;
}

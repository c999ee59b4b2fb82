// Hopper's matmul. A block stays on its multiprocessor and makes one tile after another, in three roles:
//
//     the loader         one thread, which has TMA fill a ring of stages with the operands
//     the multipliers    one to three warpgroups, which run `wgmma` on each stage, and then stage their sums
//     the finishers      the other warps, which store the staged tile or run its epilogue
//
// A quantized weight adds a fourth, the decoders of codes.cu.
//
// So the tensor cores never wait for an epilogue, but for the last one, with which the multipliers help. They
// help with all of them where the depth is too small to hide one.
// A cluster is either BLOCKS_ABREAST that load the right operand once for all, or SPLITS that each take a
// part of the depth of one tile. It follows tile.cu.
enum {
    MULTIPLIERS = 128 * WARPGROUPS,
    STRIPS = ROWS / 64 / WARPGROUPS,
    SUMS = COLUMNS / 2,
    CLUSTER = BLOCKS_ABREAST * SPLITS,
    SPLIT_ROWS = ROWS / SPLITS,
    PARTIAL_BYTES = (SPLITS - 1) * SPLIT_ROWS * COLUMNS * 4,
    // A block starts with 128 registers for each thread, which is too few for so many sums.
    MOVES_REGISTERS = THREADS + DECODERS == 512 && WARPGROUPS == 2 && STRIPS * SUMS > 80,
};

// Shared memory holds the stages, the staged tile, the other splits' sums and then the barriers.
struct places {
    u32 start = shared_address(shared_memory);
    __device__ u32 stage(int n) const {
        return start + n * STAGE_BYTES;
    }
    __device__ R *staged() const {
        return (R *)(shared_memory + STAGES * STAGE_BYTES);
    }
    __device__ float4 *partial() const {
        return (float4 *)(shared_memory + STAGES * STAGE_BYTES + STAGED_BYTES);
    }
    __device__ u32 loaded(int n) const {
        return stage(STAGES) + STAGED_BYTES + PARTIAL_BYTES + 8 * n;
    }
    __device__ u32 used(int n) const {
        return loaded(STAGES + n);
    }
    __device__ u32 tile_staged() const {
        return used(STAGES);
    }
    __device__ u32 tile_finished() const {
        return used(STAGES + 1);
    }
};

// A position in the ring of stages.
struct cursor {
    int stage = 0;
    u32 parity = 0;
    __device__ void advance() {
        parity ^= ++stage == STAGES;
        stage = stage == STAGES ? 0 : stage;
    }
};

// The tiles of a block, and the steps of the depth that it takes in each.
struct work {
    u32 first = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER;
    int abreast = blockIdx.x % BLOCKS_ABREAST, split = blockIdx.x % SPLITS, begin, end;
    __device__ work(const problem &p) {
        int steps = (p.depth + STEP - 1) / STEP;
        begin = steps * split / SPLITS;
        end = steps * (split + 1) / SPLITS;
    }
};

#ifndef HAS_OWN_LOADER
struct operands {
    tensor_map left, right[3];
};

// Calls `copy(offset, map, x, y, z)` for each box of the right operand that this block loads.
template <class Copy>
INLINE void for_right_boxes(const operands &o, const problem &p, tile t, int abreast, int step, Copy copy) {
    UNROLLED for (int box = 0; !DECODERS && box < COLUMNS / RIGHT_BOX / BLOCKS_ABREAST; box++) {
        int first = (box * BLOCKS_ABREAST + abreast) * RIGHT_BOX;
        int sibling = t.sibling + first / PART_COLUMNS, column = t.column + first % PART_COLUMNS;
        copy(LEFT_BYTES + first * LINE_BYTES, o.right[sibling], IS_RIGHT_TRANSPOSED ? column : step * STEP,
             IS_RIGHT_TRANSPOSED ? step * STEP : column, t.matrix * p.has_batches[1 + sibling]);
    }
}

INLINE void load_left(const operands &o, const problem &p, tile t, int step, u32 to, u32 barrier) {
    UNROLLED for (int first = 0; first < ROWS; first += LEFT_BOX) {
        copy_box(to + first * LINE_BYTES, o.left, barrier, IS_LEFT_TRANSPOSED ? t.row + first : step * STEP,
                 IS_LEFT_TRANSPOSED ? step * STEP : t.row + first, t.batch * p.has_batches[0] + is_blank(t));
    }
}
#endif

// While the kernel before still runs, the weights of a small matmul can already come from memory to the
// cache.
INLINE void prefetch_operands(const operands &o, const problem &p, work w) {
    tile t = locate(p, w.first, w.abreast);
    prefetch_map(o.left);
    if (!DECODERS) {
        prefetch_map(o.right[t.sibling]);
    }
    for (int step = w.begin; t.row == 0 && step < min(w.end, w.begin + PREFETCHED_STEPS); step++) {
        for_right_boxes(o, p, t, w.abreast, step,
                        [](u32, const tensor_map &map, int x, int y, int z) { prefetch_box(map, x, y, z); });
    }
}

INLINE void copy_right(u32 to, const tensor_map &map, u32 barrier, int x, int y, int z) {
    if constexpr (BLOCKS_ABREAST > 1) {
        share_box<BLOCKS_ABREAST>(to, map, barrier, x, y, z);
    } else {
        copy_box(to, map, barrier, x, y, z);
    }
}

// A low-rank product, as of LoRA, takes one stage before the others. TMA fills what lies past its depth with
// zeros. Its operands are in the places of the second and third sibling's.
INLINE void load_low_rank(const operands &o, tile t, work w, places at, cursor &next) {
#if LOW_RANK
    if (w.split) {
        return;
    }
    u32 to = at.stage(next.stage), barrier = at.loaded(next.stage);
    await_phase(at.used(next.stage), next.parity ^ 1);
    arrive_expecting(barrier, STAGE_BYTES);
    UNROLLED for (int first = 0; first < ROWS; first += LOW_LEFT_BOX) {
        copy_box(to + first * LINE_BYTES, o.right[1], barrier, IS_LOW_LEFT_TRANSPOSED ? t.row + first : 0,
                 IS_LOW_LEFT_TRANSPOSED ? 0 : t.row + first, 0);
    }
    UNROLLED for (int box = 0; box < COLUMNS / LOW_RIGHT_BOX / BLOCKS_ABREAST; box++) {
        int first = (box * BLOCKS_ABREAST + w.abreast) * LOW_RIGHT_BOX, column = t.column + first;
        copy_right(to + LEFT_BYTES + first * LINE_BYTES, o.right[2], barrier,
                   IS_LOW_RIGHT_TRANSPOSED ? column : 0, IS_LOW_RIGHT_TRANSPOSED ? 0 : column, 0);
    }
    next.advance();
#endif
}

INLINE void load(const operands &o, const problem &p, work w, places at) {
    cursor next;
    for (u32 number = w.first; number < count_tiles(p); number += w.stride) {
        tile t = locate(p, number, w.abreast);
        load_low_rank(o, t, w, at, next);
        for (int step = w.begin; step < w.end; step++, next.advance()) {
            u32 to = at.stage(next.stage), barrier = at.loaded(next.stage);
            await_phase(at.used(next.stage), next.parity ^ 1);
            arrive_expecting(barrier, DECODERS ? LEFT_BYTES : STAGE_BYTES);
            load_left(o, p, t, step, to, barrier);
            for_right_boxes(o, p, t, w.abreast, step,
                            [&](u32 offset, const tensor_map &map, int x, int y, int z) {
                                copy_right(to + offset, map, barrier, x, y, z);
                            });
        }
    }
    // The block must last for as long as others arrive at its barriers.
    for (int n = 0; BLOCKS_ABREAST > 1 && n < STAGES; n++, next.advance()) {
        await_phase(at.used(next.stage), next.parity ^ 1);
    }
}

// The descriptor of what lies so many chunks further. The sum never carries into its upper word.
INLINE u64 moved(u64 descriptor, u32 chunks) {
    return descriptor >> 32 << 32 | (u32)descriptor + chunks;
}

// With the shuffle, the compiler knows that a warp agrees on it, and keeps descriptors in uniform registers.
INLINE int warpgroup_number() {
    return __shfl_sync(~0U, threadIdx.x / 128, 0);
}

// A quantized weight has DECODERS more threads, which fill in the right operand of each stage.
INLINE void decode(const operands &o, const problem &p, work w, places at) {
#if DECODERS
    cursor next;
    for (u32 number = w.first; number < count_tiles(p); number += w.stride) {
        decoder right(o.right, p, locate(p, number), threadIdx.x - THREADS, w.begin);
        _Pragma("unroll 1") for (int step = w.begin; step < w.end; step++, next.advance()) {
            auto runs = right.take(step);
            await_phase(at.used(next.stage), next.parity ^ 1);
            right.decode(runs, at.stage(next.stage) + LEFT_BYTES);
            publish_stores();
            arrive(at.loaded(next.stage));
        }
    }
#endif
}

// Each warp tells every loader that writes to this stage.
INLINE void release(u32 barrier) {
    if (threadIdx.x % 32 < BLOCKS_ABREAST) {
        BLOCKS_ABREAST > 1 ? arrive_in_block(barrier, threadIdx.x % 32) : arrive(barrier);
    }
}

enum {
    PANEL_BYTES = 64 * LINE_BYTES,
    ALONG = LINE_BYTES / SLICES / CHUNK_BYTES, // From one slice to the next, in chunks.
    ACROSS = STEP / SLICES * LINE_BYTES / CHUNK_BYTES,
};

// It comes first, so that its scale can be applied to the sums before they hold anything else.
INLINE void multiply_low_rank(f32 (&sums)[STRIPS][SUMS], u64 lefts, u64 rights, work w, places at,
                              cursor &next) {
#if LOW_RANK
    if (w.split) {
        return;
    }
    u32 offset = next.stage * (STAGE_BYTES / CHUNK_BYTES);
    await_phase(at.loaded(next.stage), next.parity);
    begin_products();
    UNROLLED for (int slice = 0; slice * (STEP / SLICES) < LOW_RANK; slice++) {
        UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
            u32 left = slice * (IS_LOW_LEFT_TRANSPOSED ? ACROSS : ALONG) + strip * PANEL_BYTES / CHUNK_BYTES;
            u32 right = slice * (IS_LOW_RIGHT_TRANSPOSED ? ACROSS : ALONG);
            low_rank_wgmma(sums[strip], moved(lefts, offset + left), moved(rights, offset + right), true);
        }
    }
    commit_products();
    await_products<0>();
    release(at.used(next.stage));
    next.advance();
    UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
        pin_sums(sums[strip]);
        UNROLLED for (int n = 0; LOW_RANK_SCALE != 1 && n < SUMS; n++) {
            sums[strip][n] *= LOW_RANK_SCALE;
        }
        pin_sums(sums[strip]);
    }
#endif
}

INLINE void multiply_tile(f32 (&sums)[STRIPS][SUMS], work w, places at, cursor &next) {
    u64 lefts = describe_tile(at.start + warpgroup_number() * STRIPS * PANEL_BYTES, PANEL_BYTES);
    u64 rights = describe_tile(at.start + LEFT_BYTES, PANEL_BYTES);
    int previous = 0;
    UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
        pin_sums(sums[strip]);
    }
    multiply_low_rank(sums, lefts, rights, w, at, next);
    _Pragma("unroll 1") for (int step = w.begin; step < w.end; step++, next.advance()) {
        u32 offset = next.stage * (STAGE_BYTES / CHUNK_BYTES);
        await_phase(at.loaded(next.stage), next.parity);
        begin_products();
        UNROLLED for (int slice = 0; slice < SLICES; slice++) {
            UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
                u32 left = slice * (IS_LEFT_TRANSPOSED ? ACROSS : ALONG) + strip * PANEL_BYTES / CHUNK_BYTES;
                u32 right = slice * (IS_RIGHT_TRANSPOSED ? ACROSS : ALONG);
                wgmma(sums[strip], moved(lefts, offset + left), moved(rights, offset + right), true);
            }
        }
        commit_products();
        await_products<1>();
        if (step > w.begin) {
            release(at.used(previous));
        }
        previous = next.stage;
    }
    await_products<0>();
    release(at.used(previous));
    UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
        pin_sums(sums[strip]);
    }
}

// Each split owns some of the rows. The others send it their sums for those, which it adds in a fixed order.
// Returns whether this warp's rows are its block's own.
INLINE bool join_splits(f32 (&sums)[SUMS], int split, places at) {
    enum { OWNERS = SPLIT_ROWS * 2, SLOT = OWNERS * SUMS / 4 }; // In threads, and in fours of sums.
    int owner = threadIdx.x / OWNERS;
    float4 *own = at.partial() + threadIdx.x % OWNERS;
    if (owner != split) {
        u32 to = in_block(shared_address(own + (split - (split > owner)) * SLOT), owner);
        UNROLLED for (int n = 0; n < SUMS; n += 4) {
            asm volatile("st.shared::cluster.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(to + n * 4 * OWNERS),
                         "f"(sums[n]), "f"(sums[n + 1]), "f"(sums[n + 2]), "f"(sums[n + 3])
                         : "memory");
        }
    }
    meet_cluster();
    for (int slot = 0; owner == split && slot < SPLITS - 1; slot++) {
        UNROLLED for (int n = 0; n < SUMS; n += 4) {
            float4 other = own[slot * SLOT + n / 4 * OWNERS];
            sums[n] += other.x, sums[n + 1] += other.y, sums[n + 2] += other.z, sums[n + 3] += other.w;
        }
    }
    return owner == split;
}

// Whether the multipliers help to finish a tile.
INLINE bool is_shared(const problem &p, work w, u32 number) {
    return p.shares_epilogues || number + w.stride >= count_tiles(p);
}

// The rows that this block owns, for the threads from `first` up to the loader's warp.
INLINE share share_from(int first, work w) {
    return {w.split * SPLIT_ROWS, SPLIT_ROWS, (int)threadIdx.x - first, THREADS - 32 - first};
}

INLINE void multiply(const problem &p, const epilogue_arguments &words, work w, places at) {
    cursor next;
    u32 parity = 0;
    R *corner = at.staged() + (threadIdx.x / 128 * STRIPS * 64 + threadIdx.x / 32 % 4 * 16) * PITCH;
    for (u32 number = w.first; number < count_tiles(p); number += w.stride, parity ^= 1) {
        tile t = locate(p, number, w.abreast);
        warp_bias<COLUMNS> bias(p, t, 0);
        f32 sums[STRIPS][SUMS] = {};
        multiply_tile(sums, w, at, next);
        await_phase(at.tile_finished(), parity ^ 1);
        if (SPLITS == 1 || join_splits(sums[0], w.split, at)) {
            stage_sums(sums, bias, p.scale, corner, 64);
        }
        arrive(at.tile_staged());
        if (is_shared(p, w, number)) {
            finish_tile(p, words, t, at.staged(), share_from(0, w),
                        [=] { await_phase(at.tile_staged(), parity); });
        }
        arrive(at.tile_finished());
    }
}

INLINE void finish(const problem &p, const epilogue_arguments &words, work w, places at) {
    u32 parity = 0;
    for (u32 number = w.first; number < count_tiles(p); number += w.stride, parity ^= 1) {
        tile t = locate(p, number, w.abreast);
        prefetch_epilogue(p, words, t, share_from(MULTIPLIERS, w));
        if constexpr (SPLITS > 1) {
            meet_cluster(); // That of `join_splits`.
        }
        finish_tile(p, words, t, at.staged(), share_from(is_shared(p, w, number) ? 0 : MULTIPLIERS, w),
                    [=] { await_phase(at.tile_staged(), parity); });
        arrive(at.tile_finished());
    }
}

extern "C" __global__ void __launch_bounds__(THREADS + DECODERS, RESIDENT_BLOCKS) CLUSTER_ATTRIBUTE
    fw_matmul(const __grid_constant__ operands o, const __grid_constant__ problem p,
              const __grid_constant__ epilogue_arguments words) {
    places at;
    work w(p);
    bool is_loader = threadIdx.x == THREADS - 32;
    if (threadIdx.x == 0) {
        for (int n = 0; n < STAGES; n++) {
            init_barrier(at.loaded(n), 1 + DECODERS);
            init_barrier(at.used(n), MULTIPLIERS / 32 * BLOCKS_ABREAST);
        }
        init_barrier(at.tile_staged(), MULTIPLIERS);
        init_barrier(at.tile_finished(), THREADS - 32);
        publish_barriers();
    }
    if (is_loader && !GROUPS) {
        prefetch_operands(o, p, w);
    }
    CLUSTER > 1 ? meet_cluster() : __syncthreads();
    p.joins ? admit_next() : await_earlier();
    if (p.joins && !is_loader) {
        __threadfence(); // As the wait would, this drops what the L1 cache holds from earlier kernels.
    }
    if (!find_tiles(p, w.first)) {
        return;
    }
    if (warpgroup_number() < WARPGROUPS) {
        if constexpr (MOVES_REGISTERS) {
            take_registers<168>();
        }
        multiply(p, words, w, at);
    } else {
        if constexpr (MOVES_REGISTERS) {
            give_registers<88>();
        }
        if (is_loader) {
            load(o, p, w, at);
            if (p.joins) {
                await_earlier(); // Whatever waits for this kernel counts on those before it too.
            }
        } else if (DECODERS && threadIdx.x >= THREADS) {
            decode(o, p, w, at);
        }
        if (threadIdx.x < THREADS - 32) {
            finish(p, words, w, at);
        } else if constexpr (SPLITS > 1) {
            __syncwarp();
            meet_cluster(); // That of `join_splits`.
        }
    }
}

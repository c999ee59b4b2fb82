// What both families of matmul kernels share: which tile a block makes, and what becomes of its sums.
//
// The sums get their scale and bias in registers, and are staged in shared memory in the result's type. From
// there any warp can store them in whole lines, or run the generated epilogue on any element of the tile. On
// Hopper, other warps do that while the next tile is being multiplied.
//
// tiled.c defines these.
//
//     T, R              The types of the operands and of the result. A T of f32 is TF32, and one of u8 is
//     FP8. ROWS, COLUMNS     The size of a tile. PARTS             2 if a tile has the same columns of two
//     siblings side by side, and otherwise 1. STORED_PARTS      A bit for each part that is stored as it is.
//     BLOCKS_ABREAST    How many blocks make tiles of the same columns together.
//     IS_ALIGNED        Each row of a result starts at a multiple of 16 bytes.
//     UNROLLING         How many packs of the epilogue a thread has under way.
enum {
    STEP = LINE_BYTES / sizeof(T), // How much of the depth one stage holds.
    SLICES = 4,                    // One instruction multiplies a quarter of that.
    LEFT_BYTES = ROWS * LINE_BYTES,
    STAGE_BYTES = LEFT_BYTES + COLUMNS * LINE_BYTES,
    PART_COLUMNS = COLUMNS / PARTS,
    PITCH = COLUMNS + 8, // With this padding, the rows that a warp stages at once lie in different banks.
    STAGED_BYTES = ROWS * PITCH * sizeof(R),
    CHUNK = CHUNK_BYTES / sizeof(R),
};

extern __shared__ __align__(1024) u8 shared_memory[];

// As in tiled.c. A "row of tiles" is as high as the blocks abreast.
struct product {
    R *result;
    const R *bias;
    i64 leading, batch_stride;
    int columns, first_tile;
};

struct problem {
    product products[3];
    int rows, depth;
    u32 tile_rows, tile_columns, tiles, band;
    int has_batches[4]; // For each operand: 0 if all batches share it.
    f32 scale;
};

struct tile {
    int batch, row, column, sibling;
};

// Tiles go down a band of a few rows before they go across, so that those made at once read few operands.
INLINE tile locate(const problem &p, u32 number, int rank = 0) {
    u32 batch = number / (p.tile_rows * p.tile_columns);
    number -= batch * p.tile_rows * p.tile_columns;
    u32 first = number / (p.band * p.tile_columns) * p.band, height = min(p.band, p.tile_rows - first);
    number -= first * p.tile_columns;
    int across = number / height, down = first + number % height, sibling = 0;
    UNROLLED for (int n = PARTS; n < SIBLINGS; n++) {
        sibling += across >= p.products[n].first_tile;
    }
    return {(int)batch, (down * BLOCKS_ABREAST + rank) * ROWS,
            (across - p.products[sibling].first_tile) * PART_COLUMNS, sibling};
}

// The bias of a warp's columns, spread over its lanes. It is loaded before the products, which hide the wait.
template <int WIDE> struct warp_bias {
    R at[(WIDE + 63) / 64][2];

    __device__ warp_bias(const problem &p, tile t, int first) {
        UNROLLED for (int n = 0; IS_BIASED && n < (WIDE + 63) / 64 * 2; n++) {
            int column = min(first + n / 2 * 64 + (int)threadIdx.x % 32 * 2 + n % 2, COLUMNS - 1);
            const product &own = p.products[t.sibling + column / PART_COLUMNS];
            at[n / 2][n % 2] = own.bias[min(t.column + column % PART_COLUMNS, own.columns - 1)];
        }
    }

    // That of this lane's two sums among the eight columns of a fragment.
    __device__ pack<R, 2> of(int fragment) const {
        pack<R, 2> own = {{at[fragment / 8][0], at[fragment / 8][1]}};
        int lane = fragment % 8 * 4 + threadIdx.x % 4;
        if constexpr (sizeof(R) == 2) {
            return fw_bitcast<pack<R, 2>>(__shfl_sync(~0U, fw_bitcast<u32>(own), lane));
        } else {
            return fw_bitcast<pack<R, 2>>(__shfl_sync(~0U, fw_bitcast<u64>(own), lane));
        }
    }
};

template <class To> INLINE pack<To, 2> narrowed(f32 first, f32 second) {
    if constexpr (sizeof(To) == 2) {
        return fw_bitcast<pack<To, 2>>(pair_of<To>(first, second));
    } else {
        return {{first, second}};
    }
}

// A warp stages strips of 16 rows, which lie `distance` rows apart. Each four sums are a fragment of `mma`.
template <int STRIPS, int SUMS>
INLINE void stage_sums(const f32 (&sums)[STRIPS][SUMS], const warp_bias<2 * SUMS> &bias, f32 scale, R *corner,
                       int distance) {
    R *own = corner + threadIdx.x % 32 / 4 * PITCH + threadIdx.x % 4 * 2;
    UNROLLED for (int fragment = 0; fragment < SUMS / 4; fragment++) {
        pack<R, 2> terms = IS_BIASED ? bias.of(fragment) : pack<R, 2>{};
        UNROLLED for (int half = 0; half < 2 * STRIPS; half++) {
            f32 x[2];
            UNROLLED for (int n = 0; n < 2; n++) {
                x[n] = sums[half / 2][4 * fragment + half % 2 * 2 + n];
                x[n] = IS_BIASED ? fmaf(x[n], scale, terms.at[n]) : IS_SCALED ? x[n] * scale : x[n];
            }
            *(pack<R, 2> *)(own + (half / 2 * distance + half % 2 * 8) * PITCH + 8 * fragment) =
                narrowed<R>(x[0], x[1]);
        }
    }
}

INLINE f32 activated(f32 x) {
    if constexpr (HAS_GELU) {
        return fmaf(0.5f * x, rough_tanhf(x * fmaf(x * x, GELU_SCALE * GELU_CUBIC, GELU_SCALE)), 0.5f * x);
    }
    return x;
}

// The chunk that starts `skew` bytes into an aligned one.
INLINE pack<u32, 4> skewed_chunk(const R *aligned, int skew) {
    auto both = *(const pack<u32, 8> *)aligned;
    UNROLLED for (int words = 2; words; words /= 2) {
        UNROLLED for (int n = 0; n + words < 8; n++) {
            both.at[n] = skew & 4 * words ? both.at[n + words] : both.at[n];
        }
    }
    pack<u32, 4> chunk;
    UNROLLED for (int n = 0; n < 4; n++) {
        chunk.at[n] = __funnelshift_r(both.at[n], both.at[n + 1], 8 * skew);
    }
    return chunk;
}

// The rows of a tile that some threads finish, and which of them this one is.
struct share {
    int first_row, rows, thread, threads;
};

// Every store is an aligned chunk, however the rows of the result lie, apart from the ends of each row.
INLINE void store_part(const problem &p, const product &own, tile t, const R *staged, share s) {
    enum { CHUNKS = PART_COLUMNS / CHUNK + !IS_ALIGNED };
    int width = min(PART_COLUMNS, own.columns - t.column);
    R *corner = own.result + t.batch * own.batch_stride + t.row * own.leading + t.column;
    _Pragma("unroll 2") for (u32 item = s.thread; item < s.rows * CHUNKS; item += s.threads) {
        int row = s.first_row + item / CHUNKS, column = (item % CHUNKS - !IS_ALIGNED) * CHUNK;
        R *to = corner + row * own.leading;
        const R *from = staged + row * PITCH;
        int skew = IS_ALIGNED ? 0 : -(u32)(u64)to % CHUNK_BYTES, first = column + skew / (int)sizeof(R);
        if (first >= 0 && first + CHUNK <= width) {
            auto pairs = fw_bitcast<pack<pack<R, 2>, CHUNK / 2>>(
                IS_ALIGNED ? *(const pack<u32, 4> *)(from + column) : skewed_chunk(from + column, skew));
            UNROLLED for (int n = 0; HAS_GELU && n < CHUNK / 2; n++) {
                pairs.at[n] = narrowed<R>(activated(pairs.at[n].at[0]), activated(pairs.at[n].at[1]));
            }
            *(uint4 *)(to + first) = fw_bitcast<uint4>(pairs);
        } else {
            _Pragma("unroll 1") for (int n = max(first, 0); n < min(first + CHUNK, width); n++) {
                to[n] = R(activated(from[n]));
            }
        }
    }
}

// Starts the loads of several packs before it finishes the first. A thread past the edge repeats the last
// team's work without storing, so that every lane meets every shuffle.
template <int COUNT, class Begin> INLINE void overlap(Begin begin, u32 item, int threads) {
    auto finish = begin(item);
    if constexpr (COUNT > 1) {
        overlap<COUNT - 1>(begin, item + threads, threads);
    }
    finish();
}

INLINE void run_epilogue(const problem &p, const epilogue_arguments &words, tile t, const R *staged,
                         share s) {
    enum { PACKS = PART_COLUMNS / WIDTH };
    int columns = p.products[0].columns, width = columns - t.column;
    auto begin = [&](u32 item) {
        int row = item / PACKS, column = item % PACKS * WIDTH;
        bool is_inside = row < s.rows && column < width;
        row = s.first_row + min(row, s.rows - 1);
        column = column < width ? column : column % (TEAM * WIDTH);
        return begin_epilogue(words, (t.batch * p.rows + t.row + row) * columns + t.column + column,
                              is_inside, staged + row * PITCH + column, PART_COLUMNS);
    };
    _Pragma("unroll 1") for (u32 item = s.thread; item / 32 * 32 < s.rows * PACKS;
                             item += UNROLLING * s.threads) {
        overlap<UNROLLING>(begin, item, s.threads);
    }
}

INLINE void finish_tile(const problem &p, const epilogue_arguments &words, tile t, const R *staged, share s) {
    s.rows = min(s.rows, p.rows - t.row - s.first_row);
    if (s.rows <= 0) {
        return;
    }
    UNROLLED for (int part = 0; part < PARTS; part++) {
        if (STORED_PARTS >> part & 1) {
            store_part(p, p.products[t.sibling + part], t, staged + part * PART_COLUMNS, s);
        }
    }
    if constexpr (HAS_KERNEL) {
        run_epilogue(p, words, t, staged, s);
    }
}

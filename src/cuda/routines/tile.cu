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
//     DECODERS, GROUPS  As in codes.cu and grouped.cu, or 0. They are macros.
//     RUN_ROWS          If the epilogue reduces down the columns, the rows that it joins, and otherwise 0.
//     RUN_PACKS         How many packs of such a run a warp takes side by side.
//     IS_ALIGNED        Each row of a result starts at a multiple of 16 bytes.
enum {
    STEP = LINE_BYTES / sizeof(T), // How much of the depth one stage holds.
    SLICES = 4,                    // One instruction multiplies a quarter of that.
    LEFT_BYTES = ROWS * LINE_BYTES,
    STAGE_BYTES = LEFT_BYTES + COLUMNS * LINE_BYTES,
    PART_COLUMNS = COLUMNS / PARTS,
    PITCH = COLUMNS + 8, // With this padding, the rows that a warp stages at once lie in different banks.
    STAGED_BYTES = ROWS * PITCH * sizeof(R),
    CHUNK = CHUNK_BYTES / sizeof(R),
    STORES_IN_RUNS = RUN_ROWS && IS_ALIGNED && WIDTH == CHUNK, // The result, as the epilogue reads it.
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
    int shares_epilogues; // As in `fw_tiling`.
    int joins;            // It needs nothing from the kernels that may still be running.
    int whole_depth;      // If the batches are stretches of one depth, which the last one ends.
    const int *ends;      // For grouped.cu.
};

struct tile {
    int batch, row, column, sibling;
    int end, matrix; // The first row that it must leave alone, and its batch of the right operand.
};

// Tiles go down a band of a few rows before they go across, so that those made at once read few operands.
INLINE tile locate_among(const problem &p, u32 tile_rows, u32 number, int rank) {
    u32 batch = number / (tile_rows * p.tile_columns);
    number -= batch * tile_rows * p.tile_columns;
    u32 first = number / (p.band * p.tile_columns) * p.band, height = min(p.band, tile_rows - first);
    number -= first * p.tile_columns;
    int across = number / height, down = first + number % height, sibling = 0;
    UNROLLED for (int n = PARTS; n < SIBLINGS; n++) {
        sibling += across >= p.products[n].first_tile;
    }
    return {(int)batch,
            (down * BLOCKS_ABREAST + rank) * ROWS,
            (across - p.products[sibling].first_tile) * PART_COLUMNS,
            sibling,
            p.rows,
            (int)batch};
}

#if !GROUPS // Otherwise grouped.cu has these.
INLINE tile locate(const problem &p, u32 number, int rank = 0) {
    return locate_among(p, p.tile_rows, number, rank);
}

INLINE u32 count_tiles(const problem &p) {
    return p.tiles;
}

// The whole block calls this first. Returns whether there is a tile of that number.
INLINE bool find_tiles(const problem &, u32) {
    return true;
}

// Whether the sums of a tile are zeros, whatever the operands hold.
INLINE bool is_blank(tile) {
    return false;
}
#endif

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

// A thread keeps to one pack of each row and goes down the rows, so that most of its addresses are fixed.
// Threads that do not make up a whole row are left over.
template <int PACKS> struct lane {
    enum { ACROSS = PACKS < 32 ? PACKS : 32 };
    int pack, row, rows_at_once;
    bool is_left_over;

    __device__ lane(share s)
        : pack((u32)s.thread % ACROSS), row((u32)s.thread / ACROSS), rows_at_once((u32)s.threads / ACROSS),
          is_left_over(row >= rows_at_once) {
    }
};

// How many bytes a row of the result has before its first aligned chunk.
INLINE int skew_of(const R *row) {
    return IS_ALIGNED ? 0 : -(u32)(u64)row % CHUNK_BYTES;
}

// Stores the aligned chunks that lie within each row, however the rows of the result lie.
INLINE void store_chunks(R *corner, i64 leading, int width, const R *staged, share s) {
    enum { CHUNKS = PART_COLUMNS / CHUNK };
    lane<CHUNKS> own(s);
    for (int column = own.pack * CHUNK; !own.is_left_over && column + CHUNK <= width;
         column += own.ACROSS * CHUNK) {
        R *to = corner + own.row * leading + column;
        const R *from = staged + own.row * PITCH + column;
        _Pragma("unroll 4") for (int row = own.row; row < s.rows; row += own.rows_at_once) {
            int skew = skew_of(to), skipped = skew / (int)sizeof(R);
            auto pairs = fw_bitcast<pack<pack<R, 2>, CHUNK / 2>>(IS_ALIGNED ? *(const pack<u32, 4> *)from
                                                                            : skewed_chunk(from, skew));
            UNROLLED for (int n = 0; HAS_GELU && n < CHUNK / 2; n++) {
                pairs.at[n] = narrowed<R>(activated(pairs.at[n].at[0]), activated(pairs.at[n].at[1]));
            }
            if (IS_ALIGNED || column + skipped + CHUNK <= width) {
                *(uint4 *)(to + skipped) = fw_bitcast<uint4>(pairs);
            }
            to += own.rows_at_once * leading;
            from += own.rows_at_once * PITCH;
        }
    }
}

// Stores what each row has before and after those.
INLINE void store_ends(R *corner, i64 leading, int width, const R *staged, share s) {
    lane<2 * CHUNK> own(s);
    _Pragma("unroll 2") for (int row = own.row; row < s.rows; row += own.rows_at_once) {
        R *to = corner + row * leading;
        int head = min(skew_of(to) / (int)sizeof(R), width), tail = width - (width - head) % CHUNK;
        int column = own.pack < CHUNK ? own.pack : tail + own.pack - CHUNK;
        if (column < (own.pack < CHUNK ? head : width)) {
            to[column] = R(activated(staged[row * PITCH + column]));
        }
    }
}

INLINE void store_part(const product &own, tile t, const R *staged, share s) {
    int width = min(PART_COLUMNS, own.columns - t.column);
    R *corner = own.result + t.batch * own.batch_stride + (t.row + s.first_row) * own.leading + t.column;
    store_chunks(corner, own.leading, width, staged, s);
    if (!IS_ALIGNED || width % CHUNK) {
        store_ends(corner, own.leading, width, staged, s);
    }
}

#if RUN_ROWS
// A warp takes a few neighbouring packs through a whole run, so that it needs no other warp to join them.
struct run_lanes {
    enum { ACROSS = RUN_PACKS, DOWN = 32 / ACROSS, TURNS = RUN_ROWS / DOWN };
    int pack = threadIdx.x % ACROSS, row = threadIdx.x % 32 / ACROSS;
};

// Calls `walk(own, offset, is_inside, fetch, finish, prefetch)` for each run that this warp has, which starts
// so far into the staged tile. A lane past the edge repeats the first column without storing.
template <class Walk>
INLINE void for_runs(const problem &p, const epilogue_arguments &words, tile t, share s, Walk walk) {
    enum { BAND = run_lanes::ACROSS * WIDTH, BANDS = (PART_COLUMNS + BAND - 1) / BAND };
    run_lanes own;
    int columns = p.products[0].columns, width = min(PART_COLUMNS, columns - t.column);
    _Pragma("unroll 1") for (int n = s.thread / 32; n < s.rows / RUN_ROWS * BANDS; n += s.threads / 32) {
        int row = n / BANDS * RUN_ROWS, wanted = n % BANDS * BAND + own.pack * WIDTH;
        int column = wanted < width ? wanted : 0;
        count run = (count)(t.batch * p.rows + t.row + row) / RUN_ROWS;
        with_epilogue(words, run * columns + t.column + column, PART_COLUMNS,
                      [&](auto fetch, auto finish, auto prefetch) {
                          walk(own, row * PITCH + column, wanted < width, fetch, finish, prefetch);
                      });
    }
}

INLINE void prefetch_rows(const problem &p, const epilogue_arguments &words, tile t, share s) {
    for_runs(p, words, t, s, [](run_lanes own, int, bool, auto, auto, auto prefetch) {
        _Pragma("unroll 1") for (int turn = 0; turn < own.TURNS; turn++) {
            prefetch(own.row + turn * own.DOWN);
        }
    });
}

// As for whole rows below.
template <class Wait>
INLINE void run_epilogue(const problem &p, const epilogue_arguments &words, tile t, const R *staged, share s,
                         Wait await_tile) {
    enum { AHEAD = UNROLLING == 3 ? 2 : UNROLLING }; // It must divide the turns.
    using packed = pack<R, WIDTH>;
    for_runs(p, words, t, s, [&](run_lanes own, int offset, bool is_inside, auto fetch, auto finish, auto) {
        decltype(fetch(0)) ring[AHEAD];
        UNROLLED for (int n = 0; n < AHEAD; n++) {
            ring[n] = fetch(own.row + n * own.DOWN);
        }
        await_tile();
        auto for_rows = [&](auto work) {
            _Pragma("unroll 1") for (int turn = 0; turn < own.TURNS; turn += AHEAD) {
                UNROLLED for (int n = 0; n < AHEAD; n++) {
                    int row = own.row + (turn + n) * own.DOWN;
                    const R *from = staged + offset + row * PITCH;
                    UNROLLED for (int part = 0; STORES_IN_RUNS && part < PARTS; part++) {
                        const product &whole = p.products[part];
                        if (STORED_PARTS >> part & 1 && is_inside) {
                            *(packed *)(whole.result + t.batch * whole.batch_stride +
                                        (t.row + offset / PITCH + row) * whole.leading + t.column +
                                        offset % PITCH) = *(const packed *)(from + part * PART_COLUMNS);
                        }
                    }
                    work(row, from, ring[n]);
                    if (turn + AHEAD < own.TURNS) {
                        ring[n] = fetch(row + AHEAD * own.DOWN);
                    }
                }
            }
        };
        finish(is_inside, own.row, staged + offset, for_rows, own);
    });
}
#else
// Calls `walk(own, column, is_inside, point_of, fetch, finish, prefetch)` for each column of packs that this
// thread has. A thread past the edge repeats the work of the first team without storing, so that every lane
// meets every shuffle.
template <class Walk>
INLINE void for_columns(const problem &p, const epilogue_arguments &words, tile t, share s, Walk walk) {
    enum { PACKS = PART_COLUMNS / WIDTH };
    lane<PACKS> own(s);
    int columns = p.products[0].columns, width = min(PART_COLUMNS, columns - t.column);
    _Pragma("unroll 1") for (int first = 0; first < PACKS; first += own.ACROSS) {
        int wanted = (first + own.pack) * WIDTH, column = wanted < width ? wanted : wanted % (TEAM * WIDTH);
        count top = (t.batch * p.rows + t.row + s.first_row) * columns + t.column + column;
        auto point_of = [=](int row) { return top + min(row, s.rows - 1) * columns; };
        with_epilogue(words, t.column + column, PART_COLUMNS, [&](auto fetch, auto finish, auto prefetch) {
            walk(own, column, wanted < width && !own.is_left_over, point_of, fetch, finish, prefetch);
        });
    }
}

INLINE void prefetch_rows(const problem &p, const epilogue_arguments &words, tile t, share s) {
    for_columns(p, words, t, s, [&](auto own, int, bool, auto point_of, auto, auto, auto prefetch) {
        _Pragma("unroll 1") for (int row = own.row; row < s.rows; row += own.rows_at_once) {
            prefetch(point_of(row));
        }
    });
}

// Loads from memory stay UNROLLING rows ahead of the arithmetic, and the first start before the tile is
// staged.
template <class Wait>
INLINE void run_epilogue(const problem &p, const epilogue_arguments &words, tile t, const R *staged, share s,
                         Wait await_tile) {
    for_columns(p, words, t, s,
                [&](auto own, int column, bool is_inside, auto point_of, auto fetch, auto finish, auto) {
                    decltype(fetch(0)) ring[UNROLLING];
                    UNROLLED for (int n = 0; n < UNROLLING; n++) {
                        ring[n] = fetch(point_of(own.row + n * own.rows_at_once));
                    }
                    await_tile();
                    _Pragma("unroll 1") for (int first = 0; first < s.rows;) {
                        UNROLLED for (int n = 0; n < UNROLLING && first < s.rows;
                                      n++, first += own.rows_at_once) {
                            int row = first + own.row;
                            finish(point_of(row), is_inside && row < s.rows,
                                   staged + min(row, s.rows - 1) * PITCH + column, ring[n]);
                            ring[n] = fetch(point_of(row + UNROLLING * own.rows_at_once));
                        }
                    }
                });
}
#endif

// Brings what the epilogue of a tile will load into the L2 cache.
INLINE void prefetch_epilogue(const problem &p, const epilogue_arguments &words, tile t, share s) {
    s.rows = min(s.rows, t.end - t.row - s.first_row);
    if (HAS_KERNEL && s.rows > 0) {
        prefetch_rows(p, words, t, s);
    }
}

// `await_tile` returns once the tile is staged, and may be called several times.
template <class Wait>
INLINE void finish_tile(const problem &p, const epilogue_arguments &words, tile t, const R *staged, share s,
                        Wait await_tile) {
    s.rows = min(s.rows, t.end - t.row - s.first_row);
    staged += s.first_row * PITCH;
    if (HAS_KERNEL && s.rows > 0) {
        run_epilogue(p, words, t, staged, s, await_tile);
    }
    await_tile();
    UNROLLED for (int part = 0; part < PARTS; part++) {
        if (STORED_PARTS >> part & 1 && !STORES_IN_RUNS) {
            store_part(p.products[t.sibling + part], t, staged + part * PART_COLUMNS, s);
        }
    }
}

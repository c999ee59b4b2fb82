// The kernel of flex_attention.cu for any GPU from sm_80, arranged as FlashAttention-2 describes.
//
// A block has one task, and each of its warps BANDS bands. Shared memory holds the queries, one tile of keys
// and one of values. The values are copied while the keys are multiplied, and the next keys while the values
// are.
enum { WARPS = THREADS / 32, BANDS = QUERIES / WARPS / 16 };

// Rows of a tensor in shared memory. Each has an odd number of chunks, so that eight of them meet every bank.
template <int OPERAND, int ROWS, int WIDTH> struct tile {
    enum { CHUNKS = (WIDTH + 15) / 16 * 2, PITCH = (CHUNKS + 1) * CHUNK_BYTES, BYTES = ROWS * PITCH };
    u32 address;

    // What lies outside the tensor becomes zeros.
    __device__ __forceinline__ void fill(const problem &p, int batch, int head, int first, int end) const {
        enum { TEAM = CHUNKS % 8 == 0 ? 8 : CHUNKS % 4 == 0 ? 4 : 2, TEAMS = THREADS / TEAM };
        UNROLLED for (int base = 0; base < ROWS; base += TEAMS) {
            int row = base + threadIdx.x / TEAM;
            const T *from = p.operands[OPERAND].row(batch, head, min(first + row, end - 1));
            UNROLLED for (int n = 0; n < CHUNKS && (ROWS % TEAMS == 0 || row < ROWS); n += TEAM) {
                int chunk = n + threadIdx.x % TEAM;
                bool is_column = WIDTH % 16 == 0 || 8 * chunk < WIDTH;
                copy_chunk(address + row * PITCH + chunk * CHUNK_BYTES, from + (is_column ? 8 * chunk : 0),
                           is_column && first + row < end ? CHUNK_BYTES : 0);
            }
        }
    }

    // A square of 16 by 16, as four matrices that go down first, or across.
    template <bool GOES_DOWN, bool TRANSPOSES = false>
    __device__ __forceinline__ void load(u32 (&words)[4], int row, int step) const {
        u32 lane = threadIdx.x % 32, down = GOES_DOWN ? lane / 8 % 2 : lane / 16;
        u32 across = GOES_DOWN ? lane / 16 : lane / 8 % 2;
        load_matrices<TRANSPOSES>(words, address + (row + 8 * down + lane % 8) * PITCH +
                                             (2 * step + across) * CHUNK_BYTES);
    }
};

// Adds a product of two squares to the 16 columns of sums from `first`.
INLINE void multiply_squares(f32 *sums, int first, const u32 (&left)[4], const u32 (&right)[4]) {
    UNROLLED for (int n = 0; n < 2; n++) {
        mma<T>(*(f32(*)[4])(sums + first / 2 + 4 * n), left[0], left[1], left[2], left[3], right[2 * n],
               right[2 * n + 1]);
    }
}

typedef tile<QUERY, QUERIES, KEY_WIDTH> query_tile;
typedef tile<KEY, KEYS, KEY_WIDTH> key_tile;
typedef tile<VALUE, KEYS, VALUE_WIDTH> value_tile;

INLINE void multiply_keys(f32 (&scores)[BANDS][KEYS / 2], query_tile queries, key_tile keys) {
    UNROLLED for (int step = 0; step < DEPTH_STEPS; step++) {
        u32 left[BANDS][4], right[4];
        UNROLLED for (int n = 0; n < BANDS; n++) {
            queries.load<true>(left[n], (threadIdx.x / 32 * BANDS + n) * 16, step);
        }
        UNROLLED for (int key = 0; key < KEYS; key += 16) {
            keys.load<false>(right, key, step);
            UNROLLED for (int n = 0; n < BANDS; n++) {
                multiply_squares(scores[n], key, left[n], right);
            }
        }
    }
}

INLINE void multiply_values(band (&bands)[BANDS], const f32 (&weights)[BANDS][KEYS / 2], value_tile values) {
    UNROLLED for (int step = 0; step < KEY_STEPS; step++) {
        u32 left[BANDS][4], right[4];
        UNROLLED for (int n = 0; n < BANDS; n++) {
            pack_weights(left[n], weights[n], step);
        }
        UNROLLED for (int column = 0; column < MIX_WIDTH; column += 16) {
            values.load<true, true>(right, 16 * step, column / 16);
            UNROLLED for (int n = 0; n < BANDS; n++) {
                multiply_squares(bands[n].mix, column, left[n], right);
            }
        }
    }
}

// After it, what was being copied has arrived, and no warp still reads the other tile.
INLINE void await_tile() {
    commit_chunks();
    await_chunks<0>();
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    fw_flex_attention(const __grid_constant__ problem p, const __grid_constant__ inlined_arguments words) {
    extern __shared__ __align__(16) u8 memory[];
    const query_tile queries = {shared_address(memory)};
    const key_tile keys = {queries.address + queries.BYTES};
    const value_tile values = {keys.address + keys.BYTES};
    const task t(p, blockIdx.x);
    tile_walk walk(p, t);
    band bands[BANDS];
    UNROLLED for (int n = 0; n < BANDS; n++) {
        bands[n].row = t.first + (threadIdx.x / 32 * BANDS + n) * 16 + threadIdx.x % 32 / 4;
    }
    await_earlier();
    bool has_tile = walk.advance(p);
    if (has_tile) {
        queries.fill(p, t.batch, t.head, t.first, p.queries);
        keys.fill(p, t.batch, t.group, walk.start, p.keys);
    }
    while (has_tile) {
        const int start = walk.start;
        const bool is_partial = walk.is_partial;
        f32 scores[BANDS][KEYS / 2] = {};
        await_tile();
        values.fill(p, t.batch, t.group, start, p.keys);
        multiply_keys(scores, queries, keys);
        has_tile = walk.advance(p);
        await_tile();
        if (has_tile) {
            keys.fill(p, t.batch, t.group, walk.start, p.keys);
        }
        UNROLLED for (int n = 0; n < BANDS; n++) {
            f32 shrinks[2];
            bands[n].look_ahead(p, words, t, start + KEYS, is_partial);
            bands[n].score(scores[n], p, words, t, start, is_partial);
            bands[n].weigh(scores[n], p, shrinks);
            bands[n].shrink(shrinks);
        }
        multiply_values(bands, scores, values);
    }
    UNROLLED for (int n = 0; n < BANDS; n++) {
        bands[n].finish(p, words, t);
    }
}

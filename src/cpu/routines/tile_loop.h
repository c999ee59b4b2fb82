// The loop of a micro-kernel that keeps its sums in vector registers. Each step multiplies a factor of each
// row by one line of the panel. The including file has included vectors.h, and defines:
//
//     TILE_LOOP                 the function's name
//     TILE_VECTORS              the vectors across a tile
//     STEP_DEPTH                the elements of the depth that one lane holds
//     SPLAT_FACTOR(from, step)  those of a row for this step, in every lane
//     MULTIPLY_ADD(a, b, sums)

// A panel of AVX-512 is too large for the first cache, and the processor's own fetching stops at each page.
// So its lines are asked for a few steps ahead, and the tile's result at the start. BLIS does both on
// Skylake.
enum { STREAMS_PANEL = LANES == 16, STEPS_AHEAD = 4 };

INLINE void multiply_steps(vector (*sums)[TILE_VECTORS], const fw_tile *tile, int rows, int64_t begin,
                           int64_t end) {
    const char *a = tile->a;
    const float *panel = tile->panel;
    int64_t stride = tile->a_stride;
    // Unrolled, it runs out of registers and keeps a sum in memory.
    NOT_UNROLLED for (int64_t k = begin; k < end; k++) {
        vector b[TILE_VECTORS];
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            b[j] = load(panel + (k * TILE_VECTORS + j) * LANES);
            if (STREAMS_PANEL) {
                __builtin_prefetch(panel + ((k + STEPS_AHEAD) * TILE_VECTORS + j) * LANES);
            }
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            vector factor = SPLAT_FACTOR(a + i * stride, k);
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
                sums[i][j] = MULTIPLY_ADD(factor, b[j], sums[i][j]);
            }
        }
    }
}

// It fetches a line in each `gap` steps.
INLINE void multiply_tile(const fw_tile *tile, int rows, fw_fetch *fetch, int64_t gap) {
    vector sums[FW_TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            sums[i][j] = (vector){0};
            if (STREAMS_PANEL) {
                __builtin_prefetch((float *)tile->out + i * tile->out_stride + j * LANES, 0, 2);
            }
        }
    }
    int64_t steps = tile->depth / STEP_DEPTH;
    int64_t k = 0;
    fw_claim_share(tile->claim);
    for (int64_t lines = fw_take_share(fetch); lines > 0 && k + gap <= steps; lines--, k += gap) {
        fw_fetch_line(fetch);
        multiply_steps(sums, tile, rows, k, k + gap);
    }
    multiply_steps(sums, tile, rows, k, steps);
    const float *initial = tile->initial;
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            vector sum =
                initial ? sums[i][j] + load(initial + i * tile->initial_stride + j * LANES) : sums[i][j];
            store((float *)tile->out + i * tile->out_stride + j * LANES, sum);
        }
    }
}

INLINE void multiply_rows(const fw_tile *given, int rows) {
    enum { SHORTEST_GAP = 4, LONGEST_GAP = 16 };
    fw_tile tile = *given;
    fw_fetch fetch = *tile.fetch;
    int64_t gap = FW_MAX(SHORTEST_GAP, FW_MIN(tile.depth / STEP_DEPTH / (fetch.share + 1), LONGEST_GAP));
    for (; tile.count > 0; fw_next_tile(&tile)) {
        multiply_tile(&tile, rows, &fetch, gap);
    }
    *tile.fetch = fetch;
}

TARGET void TILE_LOOP(const fw_tile *tile) {
    switch (tile->rows) {
    case 1: multiply_rows(tile, 1); break;
    case 2: multiply_rows(tile, 2); break;
    case 3: multiply_rows(tile, 3); break;
    case 4: multiply_rows(tile, 4); break;
    case 5: multiply_rows(tile, 5); break;
    default: multiply_rows(tile, FW_TILE_ROWS); break;
    }
}

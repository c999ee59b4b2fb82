#include "cuda/routines/tilings.h"

#include <math.h>

enum { LINE_BYTES = 128, MOST_STAGES = 8, BARRIER_BYTES = 8 * (2 * MOST_STAGES + 2), RESERVED_BYTES = 1024 };
enum { FEWEST_SHARED_STEPS = 16 };

static const struct {
    bool uses_wgmma;
    int rows, columns, teams, threads, resident_blocks, abreast, splits;
} SHAPES[] = {
    {true, 128, 256, 2, 384, 1, 2, 1},  {true, 128, 256, 2, 384, 1, 1, 1},
    {true, 128, 192, 2, 512, 1, 2, 1},  {true, 128, 192, 2, 512, 1, 1, 1},
    {true, 192, 192, 3, 512, 1, 2, 1},  {true, 192, 192, 3, 512, 1, 1, 1},
    {true, 256, 128, 2, 512, 1, 1, 1},  {true, 128, 160, 2, 512, 1, 1, 1},
    {true, 128, 128, 2, 512, 1, 1, 1},  {true, 256, 64, 2, 512, 1, 1, 1},
    {true, 128, 96, 2, 512, 1, 1, 1},   {true, 128, 64, 2, 512, 1, 1, 1},
    {true, 64, 128, 1, 256, 2, 1, 1},   {true, 64, 128, 1, 384, 1, 1, 1},
    {true, 64, 64, 1, 256, 2, 1, 1},    {true, 64, 64, 1, 256, 1, 1, 1},
    {true, 64, 48, 1, 256, 2, 1, 1},    {true, 64, 32, 1, 256, 2, 1, 1},
    {true, 64, 64, 1, 256, 2, 1, 2},    {true, 64, 64, 1, 256, 1, 1, 2},
    {true, 64, 64, 1, 256, 2, 1, 4},    {false, 128, 256, 2, 256, 1, 1, 1},
    {false, 128, 128, 2, 128, 2, 1, 1}, {false, 128, 128, 2, 256, 1, 1, 1},
    {false, 128, 64, 2, 128, 2, 1, 1},  {false, 64, 64, 2, 128, 3, 1, 1},
};

static int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static int64_t steps_of(const fw_tiled_problem *problem) {
    return ceil_div(problem->depth * fw_dtype_bytes(problem->dtype), LINE_BYTES);
}

static int64_t blocks_of(const fw_tiled_problem *problem, const fw_tiling *t) {
    int64_t across = 0;
    for (int n = 0; n < FW_MOST_SIBLINGS; n++) {
        across += ceil_div(problem->columns[n], t->columns / problem->parts);
    }
    return problem->batches * ceil_div(problem->rows, (int64_t)t->rows * t->abreast) * across * t->abreast *
           t->splits;
}

// Gives it as many stages as there is room for. Returns false if that is too few.
static bool fit_stages(const fw_cuda_device *device, fw_dtype dtype, fw_tiling *t) {
    int stage = (t->rows + t->columns) * LINE_BYTES;
    int staged = t->rows * (t->columns + FW_STAGING_PAD) * (dtype == FW_F32 ? 4 : 2);
    int room = (device->shared_bytes + RESERVED_BYTES) / t->resident_blocks - RESERVED_BYTES;
    if (!t->uses_wgmma) {
        t->stages = FW_MIN(room / stage, 4);
        t->shared_bytes = FW_MAX(t->stages * stage, staged);
        return t->stages >= 2 && t->shared_bytes <= room;
    }
    int others = staged + (t->splits - 1) * t->rows / t->splits * t->columns * 4 + BARRIER_BYTES;
    t->stages = FW_MIN((room - others) / stage, MOST_STAGES);
    t->shared_bytes = t->stages * stage + others;
    return t->stages >= 3;
}

static bool can_make(const fw_cuda_device *device, const fw_tiled_problem *problem, const fw_tiling *t) {
    int part = t->columns / problem->parts;
    // `wgmma` transposes only the half types.
    bool needs_mma = !fw_is_half(problem->dtype) && (problem->is_transposed[0] || problem->is_transposed[1]);
    if (t->uses_wgmma != (device->has_wgmma && !needs_mma) || part % problem->span ||
        (problem->has_runs && t->rows / t->splits % FW_RUN_ROWS)) {
        return false;
    }
    int panel = LINE_BYTES / fw_dtype_bytes(problem->dtype);
    if (problem->is_transposed[1] || problem->is_transposed[3]
            ? part % panel || t->columns / panel % t->abreast
            : part % (t->uses_wgmma ? 8 : t->threads / 8)) {
        return false;
    }
    // Blocks abreast wait for each other, which costs more than it saves unless there is much to do.
    if (t->abreast > 1 && (steps_of(problem) < FEWEST_SHARED_STEPS ||
                           blocks_of(problem, t) < (int64_t)2 * device->multiprocessors)) {
        return false;
    }
    // The splits of a tile meet only once, so each needs a block of its own. Larger clusters cannot use every
    // multiprocessor.
    return t->splits == 1 || (problem->has_fixed_rows && steps_of(problem) >= t->splits &&
                              blocks_of(problem, t) <= device->multiprocessors * (t->splits > 2 ? 3 : 4) / 4);
}

// How many tiles the busiest multiprocessor makes. Where the rows vary, the mean stands in for that.
static double waves_of(const fw_cuda_device *device, const fw_tiled_problem *problem, const fw_tiling *t) {
    double waves = (double)blocks_of(problem, t) / device->multiprocessors;
    return problem->has_fixed_rows ? ceil(waves) : fmax(waves, 1);
}

// Only the ratios matter here. Smaller tiles load more for each product, and four warps alone hide little.
static double estimate_for_mma(const fw_cuda_device *device, const fw_tiled_problem *problem,
                               const fw_tiling *t) {
    double waves = waves_of(device, problem, t);
    return waves * (t->rows * t->columns + 40.0 * (t->rows + t->columns)) *
           (waves * t->threads < 256 ? 1.3 : 1);
}

// The estimates for `wgmma` are in microseconds. Their constants are fitted to the times of every tiling, for
// 90 matmuls of real models on an H100. The tiling that they pick there is 2% slower than the best, on
// average.

// A step takes as long as the slowest of the tensor cores, shared memory, and the L2 cache that all blocks
// share.
static double time_to_multiply(const fw_cuda_device *device, const fw_tiled_problem *problem,
                               const fw_tiling *t) {
    double area = t->rows * t->columns;
    double busy = fmin((double)blocks_of(problem, t) / device->multiprocessors, 1);
    double steps = (double)ceil_div(steps_of(problem), t->splits);
    double step = fmax(fmax(1.98e-5 * area, 1.108e-5 * t->rows * (64 + t->columns)),
                       (7.22e-4 + 7.79e-4 * busy) * (t->rows + t->columns));
    step *= t->resident_blocks > 1 && steps > 16 ? 1.08 : 1; // Two blocks may land on one multiprocessor.
    step *= t->abreast > 1 ? 0.99 : 1; // Sharing an operand saves power, which is what limits a large matmul.
    return steps * step + 3.12e-5 * area + 0.159;
}

// Eight packs are a whole line of memory. Four give more warps something to do.
int fw_run_packs(const fw_tiled_problem *problem, const fw_tiling *tiling) {
    enum { MANY = 8, FEW = 4, ENOUGH_WARPS = 6 };
    int packs = tiling->columns / problem->parts / problem->epilogue_width;
    return packs % MANY == 0 && tiling->rows / FW_RUN_ROWS * packs / MANY >= ENOUGH_WARPS ? MANY : FEW;
}

// Each warp waits mostly for its own results, so up to about seven of them hardly slow each other.
static double time_to_finish(const fw_tiled_problem *problem, const fw_tiling *t, int warps) {
    double turns = (double)t->rows * t->columns / (problem->parts * t->splits * 32 * problem->epilogue_width);
    double together = problem->has_runs ? FW_RUN_ROWS * fw_run_packs(problem, t) / 32.0 : 1; // Of one warp.
    double busy = problem->has_runs ? fmin(warps, turns / together) : warps;
    return ceil(turns / together / warps) * together * (0.0759 + 0.00175 * problem->epilogue_instructions) *
           fmax(busy / 6.65, 1);
}

// Also decides whether the multipliers help with every epilogue.
static double estimate_for_wgmma(const fw_cuda_device *device, const fw_tiled_problem *problem,
                                 fw_tiling *t) {
    int warps = t->threads / 32 - 1;
    double multiplying = time_to_multiply(device, problem, t);
    double in_turn = multiplying + time_to_finish(problem, t, warps);
    double side_by_side = fmax(multiplying, time_to_finish(problem, t, warps - 4 * t->teams)) +
                          0.107 * time_to_finish(problem, t, 1);
    t->shares_epilogues = in_turn < side_by_side;
    double start =
        (t->resident_blocks > 1 ? 1.19 : 1.56) + (t->splits > 1 ? 1.2 + 2.36e-4 * t->rows * t->columns : 0);
    double each = fmin(in_turn, side_by_side) * (t->resident_blocks > 1 ? 0.866 : 1);
    return start + (waves_of(device, problem, t) - 1) * each + in_turn;
}

bool fw_fit_tiling(const fw_cuda_device *device, const fw_tiled_problem *problem, fw_tiling *tiling) {
    bool fits = can_make(device, problem, tiling) && fit_stages(device, problem->dtype, tiling);
    if (fits && tiling->uses_wgmma) {
        estimate_for_wgmma(device, problem, tiling);
    }
    return fits;
}

// thirds_matmul.cu has two stages of three thirds each, a bfloat16 for each sum, and registers for two sets
// of 64 sums.
static bool tile_thirds(const fw_tiled_problem *problem, fw_tiling *t) {
    enum { SIDE = 128 };
    int columns = problem->columns[0] <= SIDE / 2 ? SIDE / 2 : SIDE;
    *t = (fw_tiling){
        true, SIDE, columns, 2, 256,
        1,    1,    1,       2, .shared_bytes = 2 * 3 * (SIDE + columns) * LINE_BYTES + SIDE * columns * 2};
    return columns % problem->span == 0;
}

int fw_rank_tilings(const fw_cuda_device *device, const fw_tiled_problem *problem,
                    fw_tiling tilings[FW_MOST_TILINGS]) {
    if (problem->is_in_thirds) {
        return tile_thirds(problem, tilings);
    }
    double times[FW_MOST_TILINGS];
    int count = 0;
    for (size_t n = 0; n < FW_COUNT(SHAPES); n++) {
        fw_tiling t = {SHAPES[n].uses_wgmma,
                       SHAPES[n].rows,
                       SHAPES[n].columns,
                       SHAPES[n].teams,
                       SHAPES[n].threads,
                       SHAPES[n].resident_blocks,
                       SHAPES[n].abreast,
                       SHAPES[n].splits,
                       0,
                       0,
                       false,
                       0,
                       0};
        if (!can_make(device, problem, &t) || !fit_stages(device, problem->dtype, &t)) {
            continue;
        }
        double time =
            t.uses_wgmma ? estimate_for_wgmma(device, problem, &t) : estimate_for_mma(device, problem, &t);
        int at = count++;
        for (; at > 0 && times[at - 1] > time; at--) {
            times[at] = times[at - 1];
            tilings[at] = tilings[at - 1];
        }
        times[at] = time;
        tilings[at] = t;
    }
    return count;
}

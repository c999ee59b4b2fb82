#include "cuda/routines/tilings.h"

#include <math.h>

enum { LINE_BYTES = 128, MOST_STAGES = 8, BARRIER_BYTES = 8 * (2 * MOST_STAGES + 2), RESERVED_BYTES = 1024 };

static const struct {
    bool uses_wgmma;
    int rows, columns, teams, threads, resident_blocks, abreast, splits;
} SHAPES[] = {
    {true, 128, 256, 2, 384, 1, 2, 1},  {true, 128, 256, 2, 384, 1, 1, 1},
    {true, 256, 128, 2, 512, 1, 2, 1},  {true, 256, 128, 2, 512, 1, 1, 1},
    {true, 192, 192, 3, 512, 1, 1, 1},  {true, 128, 192, 2, 512, 1, 2, 1},
    {true, 128, 192, 2, 512, 1, 1, 1},  {true, 128, 160, 2, 512, 1, 1, 1},
    {true, 128, 128, 2, 512, 1, 1, 1},  {true, 256, 64, 2, 512, 1, 1, 1},
    {true, 128, 96, 2, 512, 1, 1, 1},   {true, 128, 64, 2, 512, 1, 1, 1},
    {true, 128, 128, 2, 512, 1, 1, 2},  {true, 128, 64, 2, 512, 1, 1, 2},
    {true, 64, 128, 1, 256, 2, 1, 1},   {true, 64, 128, 1, 384, 1, 1, 1},
    {true, 64, 64, 1, 256, 2, 1, 1},    {true, 64, 64, 1, 256, 1, 1, 1},
    {true, 64, 48, 1, 256, 2, 1, 1},    {true, 64, 32, 1, 256, 2, 1, 1},
    {true, 64, 64, 1, 256, 2, 1, 2},    {true, 64, 64, 1, 256, 2, 1, 4},
    {true, 64, 64, 1, 256, 1, 1, 2},    {true, 64, 64, 1, 256, 1, 1, 4},
    {true, 64, 32, 1, 256, 2, 1, 2},    {false, 128, 256, 2, 256, 1, 1, 1},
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
    if (t->uses_wgmma != (device->has_wgmma && !needs_mma) || part % problem->span) {
        return false;
    }
    int panel = LINE_BYTES / fw_dtype_bytes(problem->dtype);
    if (problem->is_transposed[1] ? part % panel || t->columns / panel % t->abreast
                                  : part % (t->uses_wgmma ? 8 : t->threads / 8)) {
        return false;
    }
    // The splits of a tile meet only once, so each needs a block of its own.
    return t->splits == 1 || (problem->has_fixed_rows && steps_of(problem) >= t->splits &&
                              blocks_of(problem, t) <= device->multiprocessors);
}

// In cycles. A step takes as long as the slowest of the tensor cores, shared memory and the L2 cache.
static double estimate(const fw_cuda_device *device, const fw_tiled_problem *problem, const fw_tiling *t) {
    double rows = t->rows;
    double columns = t->columns;
    double step = fmax(fmax(rows * columns / 32, rows / 64 * (64 + columns) * 1.1),
                       (rows + columns / t->abreast) * 3.2);
    double waves = (double)blocks_of(problem, t) / device->multiprocessors;
    waves = problem->has_fixed_rows ? ceil(waves) : fmax(waves, 1);
    double tile = (double)ceil_div(steps_of(problem), t->splits) * step + rows * columns / 64;
    return waves * tile + rows * columns / 16 / t->splits + (t->splits > 1 ? 1000 : 0);
}

int fw_rank_tilings(const fw_cuda_device *device, const fw_tiled_problem *problem,
                    fw_tiling tilings[FW_MOST_TILINGS]) {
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
                       false};
        if (!can_make(device, problem, &t) || !fit_stages(device, problem->dtype, &t)) {
            continue;
        }
        double time = estimate(device, problem, &t);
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

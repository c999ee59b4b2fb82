// How Fatwood's own matmul cuts a result into tiles, and which cut is the quickest.
#ifndef FW_CUDA_ROUTINES_TILINGS_H
#define FW_CUDA_ROUTINES_TILINGS_H

#include "cuda/device.h"

// A tile is staged with this many more columns than it has.
enum { FW_STAGING_PAD = 8 };

// The constants of tile.cu, and of one of the two kernels that follow it.
typedef struct {
    bool uses_wgmma;
    int rows, columns;
    int teams; // How many warpgroups, or without `wgmma` warps, share the rows.
    int threads;
    int resident_blocks; // How many must fit in a multiprocessor.
    int abreast, splits; // The blocks of a cluster share their right operand, or else the depth.
    int stages, shared_bytes;
    bool shares_epilogues; // The warps that multiply help with every epilogue, and not only with the last.
    int decoders; // How many threads decode a quantized right operand. With `wgmma` they are further ones.
    int groups;   // Of a grouped matmul, or 0.
} fw_tiling;

// What the choice depends on. A size that is symbolic is its hint.
typedef struct {
    fw_dtype dtype; // Of the operands.
    int64_t batches, rows, depth;
    int64_t columns[FW_MOST_SIBLINGS]; // Of each sibling that has tiles of its own, and then 0.
    bool has_fixed_rows;               // Otherwise no cut is chosen for how evenly it fills the device.
    int parts;                         // How many siblings share a tile.
    int64_t span;                      // It divides each one's columns in a tile.
    bool is_in_thirds;                 // It is float32, and may not be rounded to TF32.
    bool has_runs;                     // As in `fw_epilogue`.
    // An operand does not run along the depth in memory. The last two are those of a low-rank product.
    bool is_transposed[4];
    int epilogue_width, epilogue_instructions; // Of one pack. A plain store counts as no instruction.
} fw_tiled_problem;

// Completes one of the caller's own, from `stages` to `shares_epilogues`. Returns false if it cannot make the
// problem.
bool fw_fit_tiling(const fw_cuda_device *device, const fw_tiled_problem *problem, fw_tiling *tiling);

// RUN_PACKS of tile.cu.
int fw_run_packs(const fw_tiled_problem *problem, const fw_tiling *tiling);

enum { FW_MOST_TILINGS = 64 };

// Lists those that can make it, from the quickest by an estimate. Returns how many there are.
int fw_rank_tilings(const fw_cuda_device *device, const fw_tiled_problem *problem,
                    fw_tiling tilings[FW_MOST_TILINGS]);

#endif

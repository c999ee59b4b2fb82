// A matmul's epilogue as CUDA C, for the kernels that run it themselves.
#ifndef FW_CUDA_EPILOGUE_H
#define FW_CUDA_EPILOGUE_H

#include "cuda/mapping.h"

// For a routine that runs its epilogue's kernel itself, one point at a time, this defines
//
//     struct epilogue_arguments;
//     auto finish = begin_epilogue(arguments, point); // Starts the loads that need no result.
//     finish(results);                                // Takes an f32 for each sibling, and does the rest.
//
// They do nothing if the routine has no such kernel.
const char *fw_cuda_epilogue_source(fw_context *context, const fw_routine *routine);

// For a routine that stages a tile of its results, of the type R, in shared memory, this defines
//
//     struct epilogue_arguments;
//     enum { WIDTH, TEAM, UNROLLING };
//     with_epilogue(arguments, column, distance, [](auto fetch, auto finish, auto prefetch) { ... });
//
// That computes what depends on the column alone. The functions that it gives take the WIDTH points from
// `point` on, in any row of that column:
//
//     prefetch(point);                           // Brings what `fetch` loads to the L2 cache.
//     auto fetched = fetch(point);               // Starts the loads that need no result.
//     finish(point, is_inside, staged, fetched); // Does the rest, but stores only if it is inside.
//
// `staged` is where the point's result lies, among the rest of its span, and that of the next sibling is
// `distance` further. TEAM neighbouring lanes share a reduction. A thread with so many registers can hold
// what it has fetched for UNROLLING rows.
//
// If the epilogue has runs, `column` counts on through the columns of all the earlier runs, and a point is
// the number of a row within its run. A warp then takes a whole run at once, with `lanes.ACROSS` lanes in
// each row:
//
//     finish(is_inside, member, staged, for_rows, lanes);
//
// `member` tells apart the lanes that share a column, and `staged` is in the run's first row.
// `for_rows(work)` must call `work(point, staged, fetched)` for each row of this lane.
const char *fw_cuda_tile_epilogue_source(fw_context *context, const fw_routine *routine, int width,
                                         int registers);

// What a pack of that epilogue takes, roughly.
typedef struct {
    int instructions;
    int fetched_registers, fixed_registers; // For each row that is under way, and for the column.
} fw_epilogue_cost;

fw_epilogue_cost fw_cuda_epilogue_cost(const fw_routine *routine, int width);

// How many points of a row a reduction of an epilogue joins, or 1.
int64_t fw_cuda_row_length(const fw_kernel *kernel);

// The size of `epilogue_arguments` in words, and their values.
uint32_t fw_cuda_epilogue_words(const fw_routine *routine);
void fw_cuda_epilogue_arguments(const fw_routine *routine, const fw_launch *launch, const fw_queue *queue,
                                uint64_t *words);

#endif

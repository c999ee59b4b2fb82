// What the two loops over time share. Each step multiplies B rows by the same matrices of H columns. A worker
// takes some rows and some of the H units, and does their pointwise work while the products are in its cache.
#ifndef FW_CPU_ROUTINES_RECURRENCE_H
#define FW_CPU_ROUTINES_RECURRENCE_H

#include "cpu/routines/simd.h"

typedef struct {
    // The caller gives these. Each matrix has `depth` rows, and the next one starts right after it.
    const fw_simd *simd;
    int64_t batch, units, depth, matrix_count;
    fw_matrix matrices[4];

    int workers;
    fw_blocks blocks;
    fw_packing *packings;
    float *spare;
} fw_recurrence;

typedef struct {
    int64_t row, rows, unit, units;
} fw_share;

// Given the first matrix, it fills in the rest, with so many `spare` floats for the caller. The matrices are
// packed once if that pays. Returns false after setting the queue's error.
bool fw_begin_recurrence(fw_recurrence *loop, int64_t steps, int64_t spare, fw_queue *queue);

// One step, in which each task has a share.
void fw_run_shares(const fw_recurrence *loop, fw_task *task, void *state, fw_queue *queue);
fw_share fw_share_of(const fw_recurrence *loop, int64_t task);

// `product` has its left operand, its initial values and its result, each from the share's corner on.
void fw_multiply_share(const fw_recurrence *loop, fw_share share, int64_t matrix, fw_product product,
                       int worker);

#endif

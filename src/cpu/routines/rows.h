// Shares the rows of a matrix among the workers, for routines that treat each row alone.
#ifndef FW_CPU_ROUTINES_ROWS_H
#define FW_CPU_ROUTINES_ROWS_H

#include "cpu/routines/simd.h"

typedef struct fw_row_work {
    const fw_routine *routine;
    const fw_array *arrays; // The result has a row for each one of the operand after it.
    void (*run)(const struct fw_row_work *work, int64_t row, int worker);
    void *scratch;
    int64_t share; // Set by `fw_for_each_row`: the rows of one task.
} fw_row_work;

void fw_for_each_row(fw_row_work work, const fw_queue *queue);

#endif

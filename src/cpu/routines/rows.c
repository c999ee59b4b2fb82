#include "cpu/routines/rows.h"

enum { TASK_ELEMENTS = 4096 };

static void run_rows(void *state, int64_t task, int worker) {
    const fw_row_work *work = state;
    for (int64_t row = task * work->share; row < FW_MIN((task + 1) * work->share, work->arrays[0].sizes[0]);
         row++) {
        work->run(work, row, worker);
    }
}

void fw_for_each_row(fw_row_work work, const fw_queue *queue) {
    work.share = fw_ceil_div(TASK_ELEMENTS, work.arrays[1].sizes[1]);
    fw_parallel_for(queue->pool, fw_ceil_div(work.arrays[0].sizes[0], work.share), run_rows, &work);
}

// Shares out the steps of a loop over time, and keeps their weights packed.
#include "cpu/routines/recurrence.h"

static fw_matrix packed(const fw_recurrence *loop, fw_matrix from, const float *memory) {
    const fw_simd *simd = loop->simd;
    fw_matrix whole = {.data = memory, .dtype = FW_F32, .pack = {loop->depth, loop->units, 0, 0}};
    for (int64_t column = 0; column < loop->units; column += simd->tile_columns) {
        fw_matrix panel = fw_matrix_corner(simd, whole, 0, column);
        const float *source = fw_matrix_corner(simd, from, 0, column).data;
        int64_t width = panel.row_stride;
        if (from.column_stride == 1) {
            simd->copy((float *)panel.data, width, source, from.row_stride, loop->depth, width);
        } else {
            simd->transpose((float *)panel.data, width, source, from.column_stride, width, loop->depth);
        }
    }
    return whole;
}

bool fw_begin_recurrence(fw_recurrence *loop, int64_t steps, int64_t spare, fw_queue *queue) {
    int64_t size = loop->depth * loop->units;
    bool packs = steps > 1 && loop->batch > FW_THIN_ROWS / 2;
    int64_t packed_floats = packs ? loop->matrix_count * size : 0;
    loop->workers =
        fw_workers_for(queue, (double)FW_MAX(loop->batch, 2) * (double)(loop->matrix_count * size));
    loop->blocks = fw_cut_blocks(&loop->simd->tilings[FW_F32], 1, loop->batch, loop->units,
                                 FW_MAX_TILE_COLUMNS, loop->workers);
    loop->packings = queue->scratch(queue, (size_t)loop->workers * sizeof(fw_packing) +
                                               (size_t)(packed_floats + spare) * sizeof(float));
    if (!loop->packings) {
        return false;
    }
    float *memory = (float *)(loop->packings + loop->workers);
    loop->spare = memory + packed_floats;
    fw_matrix next = loop->matrices[0];
    for (int64_t n = 0; n < loop->matrix_count; n++) {
        loop->matrices[n] = packs ? packed(loop, next, memory + n * size) : next;
        next.data = (const float *)next.data + size;
    }
    return true;
}

void fw_run_shares(const fw_recurrence *loop, fw_task *task, void *state, fw_queue *queue) {
    fw_parallel_for_some(queue->pool, loop->workers, loop->blocks.row_count * loop->blocks.column_count, task,
                         state);
}

fw_share fw_share_of(const fw_recurrence *loop, int64_t task) {
    fw_block_start at = fw_find_block(&loop->blocks, task);
    return (fw_share){at.row, FW_MIN(loop->blocks.rows, loop->batch - at.row), at.column,
                      FW_MIN(loop->blocks.columns, loop->units - at.column)};
}

void fw_multiply_share(const fw_recurrence *loop, fw_share share, int64_t matrix, fw_product product,
                       int worker) {
    product.b = loop->matrices[matrix];
    if (product.b.pack.rows) {
        product.b.pack.column = share.unit;
    } else {
        product.b = fw_matrix_corner(loop->simd, product.b, 0, share.unit);
    }
    product.rows = share.rows;
    product.depth = loop->depth;
    product.columns = share.units;
    product.whole_rows = loop->batch;
    fw_multiply_block(loop->simd, &product, &loop->packings[worker]);
}

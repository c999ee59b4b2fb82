// Matmuls in f32 that would fill little of a tile: many tiny ones, and those with a few columns and little
// depth, as of points by a rotation. A task takes many rows, through the whole batch.
#include "cpu/routines/simd.h"

enum { WIDTH = 4, MOST_COLUMNS = 2 * WIDTH, MOST_DEPTH = 16, TASK_ROWS = 2048 };

typedef float quad __attribute__((vector_size(4 * WIDTH)));

typedef struct {
    const fw_array *out, *a, *b;
    const float *bias;
    const fw_tile_hook *hook;
} small_matmul;

// Some rows of one matrix, for up to WIDTH columns.
typedef struct {
    const float *a, *b;
    float *out;
    int64_t rows;
    quad initial;
} strip;

// It is compiled for each count of columns.
__attribute__((always_inline)) static inline void multiply_strip(const small_matmul *m, strip s,
                                                                 int columns) {
    int64_t depth = m->a->sizes[2];
    int64_t row_step = m->a->strides[1];
    int64_t step = m->a->strides[2];
    int64_t out_step = m->out->strides[1];
    quad right[MOST_DEPTH];
    for (int64_t k = 0; k < depth; k++) {
        const float *b = s.b + k * m->b->strides[1];
        int64_t across = m->b->strides[2];
        right[k] = (quad){b[0], columns > 1 ? b[across] : 0, columns > 2 ? b[2 * across] : 0,
                          columns > 3 ? b[3 * across] : 0};
    }
    for (int64_t i = 0; i < s.rows; i++) {
        quad sum = s.initial;
        for (int64_t k = 0; k < depth; k++) {
            sum += right[k] * s.a[i * row_step + k * step];
        }
        for (int j = 0; j < columns; j++) {
            s.out[i * out_step + j] = sum[j];
        }
    }
}

__attribute__((always_inline)) static inline void
multiply_strips(const small_matmul *m, int64_t first, int64_t count, int64_t column, int columns) {
    int64_t rows = m->out->sizes[1];
    strip s = {0};
    for (int j = 0; m->bias && j < columns; j++) {
        s.initial[j] = m->bias[column + j];
    }
    for (int64_t batch = first / rows, row = first % rows; count; count -= s.rows, batch++, row = 0) {
        s.rows = FW_MIN(count, rows - row);
        s.a = (const float *)m->a->data + batch * m->a->strides[0] + row * m->a->strides[1];
        s.b = (const float *)m->b->data + batch * m->b->strides[0] + column * m->b->strides[2];
        s.out = (float *)m->out->data + batch * m->out->strides[0] + row * m->out->strides[1] + column;
        multiply_strip(m, s, columns);
    }
}

static void run_rows(void *state, int64_t task, int worker) {
    (void)worker;
    const small_matmul *m = state;
    const int64_t *sizes = m->out->sizes;
    int64_t first = task * TASK_ROWS;
    int64_t count = FW_MIN(TASK_ROWS, sizes[0] * sizes[1] - first);
    for (int64_t column = 0; column < sizes[2]; column += WIDTH) {
        switch (sizes[2] - column) {
        case 1: multiply_strips(m, first, count, column, 1); break;
        case 2: multiply_strips(m, first, count, column, 2); break;
        case 3: multiply_strips(m, first, count, column, 3); break;
        default: multiply_strips(m, first, count, column, WIDTH); break;
        }
    }
    if (m->hook) {
        m->hook->run(m->hook->state, first, count, 0, sizes[2]);
    }
}

// More rows of more columns pay for a tile's packing.
bool fw_is_small_matmul(const fw_routine *routine, const fw_array *arrays) {
    const int64_t *sizes = arrays[0].sizes;
    int64_t depth = arrays[1].sizes[2];
    return arrays[0].dtype == FW_F32 && !(routine->flags & FW_PACKED_WEIGHTS) && depth > 0 &&
           depth <= MOST_DEPTH && sizes[2] <= (sizes[1] <= FW_THIN_ROWS ? MOST_COLUMNS : WIDTH);
}

void fw_multiply_small(const fw_routine *routine, const fw_array *arrays, const fw_tile_hook *hook,
                       const fw_queue *queue) {
    small_matmul m = {&arrays[0], &arrays[1], &arrays[2], routine->array_count > 3 ? arrays[3].data : NULL,
                      hook};
    fw_parallel_for(queue->pool, fw_ceil_div(arrays[0].sizes[0] * arrays[0].sizes[1], TASK_ROWS), run_rows,
                    &m);
}

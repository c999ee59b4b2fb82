// Cuts a matmul into blocks for the workers. Each element is summed by one of them, in a fixed order. A
// worker that has finished a block runs the epilogue's kernel on it, through the hook, while it is still in
// cache.
#include "cpu/routines/simd.h"

enum { STREAMED_COLUMNS = 4096, STREAMED_UNIT = 32, ROW_WEIGHT = 8 };
_Static_assert(FW_THIN_ROWS *STREAMED_COLUMNS <= FW_BLOCK_ROWS * FW_BLOCK_COLUMNS, "the sums fit");

typedef struct {
    fw_packing packing;
    float bias[STREAMED_COLUMNS], sums[FW_BLOCK_ROWS * FW_BLOCK_COLUMNS]; // For the half types.
} worker_memory;

typedef struct {
    const fw_simd *simd;
    const fw_array *out, *a, *b, *bias;
    const fw_tile_hook *hook;
    const fw_codes *codes; // If set, it stands for `b`.
    uint32_t flags;
    worker_memory *memories;
    fw_tiling tiling;
    fw_blocks blocks;
} matmul;

static fw_matrix matrix_at(const fw_array *array, int64_t batch, int64_t row, int64_t column) {
    const int64_t *strides = array->strides;
    return (fw_matrix){.data = fw_element(array, batch * strides[0] + row * strides[1] + column * strides[2]),
                       .dtype = array->dtype,
                       .row_stride = strides[1],
                       .column_stride = strides[2]};
}

static fw_matrix right_operand(const matmul *m, int64_t batch, int64_t column) {
    if (!m->codes) {
        return m->flags & FW_PACKED_WEIGHTS ? fw_packed_matrix(m->b, 0, column)
                                            : matrix_at(m->b, batch, 0, column);
    }
    bool is_untransposed = m->flags & FW_QUANTIZED_UNTRANSPOSED;
    int64_t step = is_untransposed ? 1 : m->codes->columns;
    return (fw_matrix){.dtype = FW_U8,
                       .row_stride = is_untransposed ? m->codes->columns : 1,
                       .column_stride = step,
                       .codes = m->codes,
                       .first = column * step};
}

static void multiply_doubles(const fw_product *p, double *out, const double *bias) {
    const double *a = p->a.data;
    const double *b = p->b.data;
    for (int64_t i = 0; i < p->rows; i++, out += p->out_stride) {
        for (int64_t j = 0; j < p->columns; j++) {
            out[j] = bias ? bias[j] : 0;
        }
        for (int64_t k = 0; k < p->depth; k++) {
            double factor = a[i * p->a.row_stride + k * p->a.column_stride];
            for (int64_t j = 0; j < p->columns; j++) {
                out[j] += factor * b[k * p->b.row_stride + j * p->b.column_stride];
            }
        }
    }
}

static void multiply_halves(const fw_simd *simd, fw_product p, void *out, const void *bias,
                            worker_memory *memory) {
    int64_t out_stride = p.out_stride;
    if (bias) {
        simd->widen(memory->bias, bias, p.a.dtype, p.columns);
    }
    p.initial = bias ? memory->bias : NULL;
    p.out = memory->sums;
    p.out_stride = p.columns;
    fw_multiply_block(simd, &p, &memory->packing);
    for (int64_t i = 0; i < p.rows; i++) {
        simd->narrow((uint16_t *)out + i * out_stride, p.a.dtype, memory->sums + i * p.columns, p.columns);
    }
}

static void run_block(void *state, int64_t task, int worker) {
    const matmul *m = state;
    const int64_t *sizes = m->out->sizes;
    fw_block_start at = fw_find_block(&m->blocks, task);
    void *out = fw_element(m->out, at.batch * m->out->strides[0] + at.row * m->out->strides[1] + at.column);
    const void *bias = m->bias ? fw_element(m->bias, at.column) : NULL;
    fw_product product = {
        .a = matrix_at(m->a, at.batch, at.row, 0),
        .b = right_operand(m, at.batch, at.column),
        .tiling = &m->tiling,
        .rows = FW_MIN(m->blocks.rows, sizes[1] - at.row),
        .depth = m->a->sizes[2],
        .columns = FW_MIN(m->blocks.columns, sizes[2] - at.column),
        .initial = bias,
        .out = out,
        .out_stride = m->out->strides[1],
        .whole_rows = sizes[1],
    };
    if (m->out->dtype == FW_F32) {
        fw_multiply_block(m->simd, &product, &m->memories[worker].packing);
    } else if (m->out->dtype == FW_F64) {
        multiply_doubles(&product, out, bias);
    } else {
        multiply_halves(m->simd, product, out, bias, &m->memories[worker]);
    }
    if (m->hook) {
        m->hook->run(m->hook->state, at.batch * sizes[1] + at.row, product.rows, at.column, product.columns);
    }
}

// The widest blocks that still share out evenly among the workers.
static int64_t choose_block_columns(int64_t columns, int64_t widest, int64_t unit, int64_t other_blocks,
                                    int workers) {
    int64_t best = 0;
    double least = 0;
    int64_t fewest = fw_ceil_div(columns, widest);
    for (int64_t count = fewest; count < fewest + 2 * workers; count++) {
        int64_t width = fw_ceil_div(fw_ceil_div(columns, count), unit) * unit;
        double time =
            (double)fw_ceil_div(fw_ceil_div(columns, width) * other_blocks, workers) * (double)(width + 4);
        if (!best || time < least) {
            best = width;
            least = time;
        }
    }
    return best;
}

int64_t fw_panel_unit(const fw_simd *simd) {
    return FW_MAX(simd->tile_columns, FW_CODE_RUN);
}

fw_blocks fw_cut_blocks(const fw_tiling *tiling, int64_t batch, int64_t rows, int64_t columns, int64_t unit,
                        int workers) {
    int64_t tile = tiling->kernel->rows;
    // Many workers, or few columns, need shorter blocks for each to have one.
    int64_t wanted = fw_ceil_div(workers, batch * fw_ceil_div(columns, FW_MAX_TILE_COLUMNS));
    int64_t most = rows < 4 * tile ? 1 : fw_ceil_div(rows, 2 * tile);
    int64_t count = FW_MAX(fw_ceil_div(rows, tiling->rows), FW_MIN(wanted, most));
    fw_blocks blocks = {.rows = fw_ceil_div(fw_ceil_div(rows, count), tile) * tile};
    blocks.row_count = fw_ceil_div(rows, blocks.rows);
    blocks.columns = choose_block_columns(columns, tiling->columns, unit, batch * blocks.row_count, workers);
    blocks.column_count = fw_ceil_div(columns, blocks.columns);
    blocks.is_tall = rows * ROW_WEIGHT > columns;
    return blocks;
}

// A worker's tasks are neighbours, so they are numbered to split the larger operand among the workers. Rows
// count for more than columns, since a worker that keeps its rows from step to step need not fetch them from
// another core.
fw_block_start fw_find_block(const fw_blocks *blocks, int64_t task) {
    int64_t count = blocks->row_count * blocks->column_count;
    int64_t number = task % count;
    int64_t row = blocks->is_tall ? number / blocks->column_count : number % blocks->row_count;
    int64_t column = blocks->is_tall ? number % blocks->column_count : number / blocks->row_count;
    return (fw_block_start){task / count, row * blocks->rows, column * blocks->columns};
}

bool fw_cpu_multiply(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                     const fw_codes *codes, const fw_tile_hook *hook, fw_queue *queue) {
    const int64_t *sizes = arrays[0].sizes;
    int64_t rows = FW_MAX(sizes[1], 2); // One row takes as long as two, since memory sets the pace.
    double flops = (double)sizes[0] * (double)rows * (double)sizes[2] * (double)arrays[1].sizes[2];
    int workers = fw_workers_for(queue, flops);
    matmul m = {.simd = simd,
                .out = &arrays[0],
                .a = &arrays[1],
                .b = &arrays[2],
                .bias = routine->array_count > 3 && !codes ? &arrays[3] : NULL,
                .codes = codes,
                .flags = routine->flags,
                .hook = hook,
                .memories = queue->scratch(queue, (size_t)workers * sizeof(worker_memory))};
    if (!m.memories) {
        return false;
    }
    bool is_streamed = sizes[1] <= FW_THIN_ROWS && !codes && !(routine->flags & FW_PACKED_WEIGHTS);
    m.tiling = *fw_tiling_of(simd, m.a->dtype, sizes[1], m.a->sizes[2]);
    if (is_streamed || sizes[1] == 1) {
        m.tiling.columns = STREAMED_COLUMNS;
    }
    m.blocks = fw_cut_blocks(&m.tiling, sizes[0], sizes[1], sizes[2],
                             is_streamed ? STREAMED_UNIT : fw_panel_unit(simd), workers);
    fw_parallel_for_some(queue->pool, workers, sizes[0] * m.blocks.row_count * m.blocks.column_count,
                         run_block, &m);
    return true;
}

static fw_array transposed(fw_array x) {
    fw_array swapped = x;
    for (int dim = 1; dim < 3; dim++) {
        swapped.sizes[dim] = x.sizes[3 - dim];
        swapped.strides[dim] = x.strides[3 - dim];
    }
    return swapped;
}

// What remains to do for a block of a column that was computed as a row.
typedef struct {
    const fw_array *out;
    const float *bias;
    const fw_tile_hook *hook;
} column_work;

static void finish_column(void *state, int64_t batch, int64_t one, int64_t row, int64_t rows) {
    (void)one;
    const column_work *c = state;
    for (int64_t i = row; c->bias && i < row + rows; i++) {
        ((float *)c->out->data)[batch * c->out->strides[0] + i] += *c->bias;
    }
    if (c->hook) {
        c->hook->run(c->hook->state, batch * c->out->sizes[1] + row, rows, 0, 1);
    }
}

// A matrix times a vector is the transpose of a matmul with one row, which reads the matrix where it lies.
static bool multiply_by_vector(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                               const fw_tile_hook *hook, fw_queue *queue) {
    fw_array swapped[] = {transposed(arrays[0]), transposed(arrays[2]), transposed(arrays[1])};
    column_work c = {arrays, routine->array_count > 3 ? arrays[3].data : NULL, hook};
    fw_routine plain = *routine;
    plain.array_count = FW_COUNT(swapped);
    return fw_cpu_multiply(simd, &plain, swapped, NULL, &(fw_tile_hook){.run = finish_column, .state = &c},
                           queue);
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    if (fw_is_small_matmul(routine, arrays)) {
        fw_multiply_small(routine, arrays, hook, queue);
        return true;
    }
    bool has_vector = arrays[0].dtype != FW_F64 && arrays[0].sizes[2] == 1 && arrays[0].sizes[1] > 1 &&
                      arrays[0].strides[1] == 1 && arrays[2].strides[1] == 1 &&
                      !(routine->flags & FW_PACKED_WEIGHTS) &&
                      (routine->array_count == 3 || arrays[0].dtype == FW_F32);
    return has_vector ? multiply_by_vector(simd, routine, arrays, hook, queue)
                      : fw_cpu_multiply(simd, routine, arrays, NULL, hook, queue);
}

const fw_cpu_implementation fw_matmul_on_cpu = {.perform = perform};

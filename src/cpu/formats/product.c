// Cuts the left operand into stretches once, and then the product into blocks for the workers.
#include "cpu/formats/product.h"

#include <string.h>

enum {
    MOST_FLOAT_ROWS = 8,   // More repay decoding the weight's elements.
    TASK_STRETCHES = 256,  // Of the left operand.
    ONE_ROW_COLUMNS = 4096 // Of a block. Its lanes' streams of memory should be long.
};

typedef struct {
    fw_packing packing;
    float wide[FW_BLOCK_ROWS * FW_BLOCK_COLUMNS]; // For the half types: the left operand, and then the sums.
} worker_memory;

typedef struct {
    const fw_simd *simd;
    const fw_array *out, *x;
    const fw_codes *weight;
    const fw_tile_hook *hook;
    fw_tiling tiling;
    fw_blocks blocks;
    worker_memory *memories;
    fw_rounded_stretch *rounded; // One of these two is NULL.
    fw_float_stretch *floats;
    int64_t stretches;
} matmul;

static const fw_block_format *format_of(const fw_codes *weight) {
    return &fw_block_formats[fw_format_in(weight->format)];
}

// A library that rounds an element only once, and to the type of the matmul, is followed as closely without
// that rounding.
static bool needs_no_rounding(const fw_codes *weight) {
    const fw_block_format *format = format_of(weight);
    fw_dtype arithmetic = fw_arithmetic_in(weight->format);
    bool has_one_step = format->kind == FW_PLAIN_INTEGERS ||
                        (format->kind == FW_SCALED_BLOCKS && format->minimum_at == FW_NOWHERE);
    return arithmetic == FW_F32 || (arithmetic == weight->dtype && has_one_step);
}

// False for an infinity or a NaN, or for an element so large that its product with a code might overflow.
static bool is_moderate(const fw_array *x) {
    int64_t count = x->sizes[1] * x->sizes[2];
    uint32_t is_large = 0;
    if (x->dtype == FW_F32) {
        for (int64_t n = 0; n < count; n++) {
            is_large |= !(__builtin_fabsf(((const float *)x->data)[n]) < 0x1p88F);
        }
        return !is_large;
    }
    uint16_t limit = x->dtype == FW_F16 ? 0x7c00 : fw_bf16_from_float(0x1p88F);
    for (int64_t n = 0; n < count; n++) {
        is_large |= (((const uint16_t *)x->data)[n] & INT16_MAX) >= limit;
    }
    return !is_large;
}

bool fw_scales_sums(uint32_t flags, const fw_array *x, const fw_codes *weight) {
    const fw_block_format *format = format_of(weight);
    if (!weight->format || flags & FW_QUANTIZED_UNTRANSPOSED || !fw_holds_integers(format) ||
        (!format->group && weight->block % FW_STRETCH)) {
        return false;
    }
    return flags & FW_QUANTIZED_INT8 ||
           (x->sizes[1] <= MOST_FLOAT_ROWS && needs_no_rounding(weight) && is_moderate(x));
}

static void keep_floats(fw_float_stretch *to, const float *from, int64_t count,
                        const fw_block_format *format) {
    typedef float quad __attribute__((vector_size(16)));
    for (; count > 0; count--, to++, from += FW_STRETCH) {
        quad x[FW_STRETCH / 4];
        memcpy(x, from, sizeof x);
        memcpy(to->values, from, sizeof x);
        for (int n = 0; n < (fw_splits_pairs(format) ? FW_STRETCH : 0); n++) {
            to->values[n / 8 * 8 + n % 2 * 4 + n % 8 / 2] = from[n];
        }
        for (int g = 0; g < 2; g++) {
            quad sum = (x[4 * g] + x[4 * g + 1]) + (x[4 * g + 2] + x[4 * g + 3]);
            to->sums[g] = (sum[0] + sum[2]) + (sum[1] + sum[3]);
        }
        to->sums[0] += fw_groups_in_stretch(format) == 1 ? to->sums[1] : 0;
    }
}

static void cut_stretches(void *state, int64_t task, int worker) {
    const matmul *m = state;
    int64_t first = task * TASK_STRETCHES;
    int64_t count = FW_MIN(TASK_STRETCHES, m->stretches - first);
    const void *from = fw_element(m->x, first * FW_STRETCH);
    if (m->x->dtype != FW_F32) {
        m->simd->widen(m->memories[worker].wide, from, m->x->dtype, count * FW_STRETCH);
        from = m->memories[worker].wide;
    }
    if (m->rounded) {
        m->tiling.kernel->formats->round(m->rounded + first, from, count, format_of(m->weight));
    } else {
        keep_floats(m->floats + first, from, count, format_of(m->weight));
    }
}

static void run_block(void *state, int64_t task, int worker) {
    const matmul *m = state;
    const int64_t *sizes = m->out->sizes;
    fw_block_start at = fw_find_block(&m->blocks, task);
    int64_t columns = FW_MIN(m->blocks.columns, sizes[2] - at.column);
    int64_t stretch = at.row * (m->weight->columns / FW_STRETCH);
    int64_t corner = at.row * sizes[2] + at.column;
    bool is_half = m->out->dtype != FW_F32;
    fw_format_product p = {.weight = m->weight,
                           .rounded = m->rounded ? m->rounded + stretch : NULL,
                           .floats = m->floats ? m->floats + stretch : NULL,
                           .out = is_half ? m->memories[worker].wide : fw_element(m->out, corner),
                           .rows = FW_MIN(m->blocks.rows, sizes[1] - at.row),
                           .first = at.column,
                           .columns = columns,
                           .out_stride = is_half ? columns : sizes[2],
                           .panel_depth = m->tiling.depth,
                           .packing = &m->memories[worker].packing};
    m->tiling.kernel->formats->multiply(&p);
    for (int64_t i = 0; is_half && i < p.rows; i++) {
        m->simd->narrow(fw_element(m->out, corner + i * sizes[2]), m->out->dtype, p.out + i * columns,
                        columns);
    }
    if (m->hook) {
        m->hook->run(m->hook->state, at.row, p.rows, at.column, columns);
    }
}

bool fw_multiply_format(const fw_simd *simd, uint32_t flags, const fw_array *arrays, const fw_codes *weight,
                        const fw_tile_hook *hook, fw_queue *queue) {
    int64_t rows = arrays[0].sizes[1];
    int workers = fw_workers_for(queue, (double)FW_MAX(rows, 2) * (double)(weight->rows * weight->columns));
    matmul m = {.simd = simd,
                .out = &arrays[0],
                .x = &arrays[1],
                .weight = weight,
                .hook = hook,
                .tiling = simd->tilings[FW_I8],
                .stretches = rows * (weight->columns / FW_STRETCH)};
    bool rounds = flags & FW_QUANTIZED_INT8;
    size_t bytes = (size_t)m.stretches * (rounds ? sizeof *m.rounded : sizeof *m.floats);
    m.memories = queue->scratch(queue, (size_t)workers * sizeof(worker_memory) + bytes);
    if (!m.memories) {
        return false;
    }
    void *rest = m.memories + workers;
    m.rounded = rounds ? rest : NULL;
    m.floats = rounds ? NULL : rest;
    fw_parallel_for_some(queue->pool, workers, fw_ceil_div(m.stretches, TASK_STRETCHES), cut_stretches, &m);
    m.tiling.columns = rows == 1 ? ONE_ROW_COLUMNS : m.tiling.columns;
    m.blocks = fw_cut_blocks(&m.tiling, 1, rows, weight->rows, m.tiling.kernel->columns, workers);
    fw_parallel_for_some(queue->pool, workers, m.blocks.row_count * m.blocks.column_count, run_block, &m);
    return true;
}

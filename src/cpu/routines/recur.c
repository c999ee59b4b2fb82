// A recurrent layer, one step after another. Each gate has a matrix of its own, so that a worker gets all the
// gates of its units.
#include "graph/routines/recur.h"
#include "cpu/routines/recurrence.h"

#include <string.h>

typedef struct {
    fw_recurrence loop;
    uint32_t flags;
    const float *bias;
    const float *inputs; // These two are the present step's.
    float *earlier;
} layer;

// Some units of one row. In each array, the next gate or part of the state lies `apart` further on.
typedef struct {
    const float *inputs, *earlier;
    float *products, *later;
    int64_t count, apart;
} cells;

// Gives that gate.
static float *add_input(const cells *at, int gate) {
    float *sums = at->products + gate * at->apart;
    for (int64_t n = 0; n < at->count; n++) {
        sums[n] += at->inputs[gate * at->apart + n];
    }
    return sums;
}

static void advance_lstm(const fw_simd *simd, const cells *at) {
    enum { INPUT, FORGET, FRESH, OUTPUT, GATES };
    float *gates[GATES];
    for (int gate = 0; gate < GATES; gate++) {
        gates[gate] = add_input(at, gate);
        (gate == FRESH ? simd->tanh : simd->sigmoid)(gates[gate], at->count);
    }
    for (int64_t n = 0; n < at->count; n++) {
        at->later[n] = gates[FORGET][n] * at->earlier[at->apart + n] + gates[INPUT][n] * gates[FRESH][n];
    }
    memcpy(at->later + at->apart, at->later, (size_t)at->count * sizeof(float));
    simd->tanh(at->later, at->count);
    for (int64_t n = 0; n < at->count; n++) {
        at->later[n] *= gates[OUTPUT][n];
    }
}

static void advance_gru(const fw_simd *simd, const cells *at) {
    float *reset = add_input(at, 0);
    float *update = add_input(at, 1);
    simd->sigmoid(reset, at->count);
    simd->sigmoid(update, at->count);
    for (int64_t n = 0; n < at->count; n++) {
        at->products[2 * at->apart + n] *= reset[n];
    }
    float *fresh = add_input(at, 2);
    simd->tanh(fresh, at->count);
    for (int64_t n = 0; n < at->count; n++) {
        at->later[n] = fresh[n] + update[n] * (at->earlier[n] - fresh[n]);
    }
}

static void advance(const fw_simd *simd, uint32_t flags, const cells *at) {
    if (flags & FW_CELL_LSTM) {
        advance_lstm(simd, at);
    } else if (flags & FW_CELL_GRU) {
        advance_gru(simd, at);
    } else {
        const float *sums = add_input(at, 0);
        for (int64_t n = 0; n < at->count; n++) {
            at->later[n] = flags & FW_CELL_RELU && sums[n] < 0 ? 0 : sums[n];
        }
        simd->tanh(at->later, flags & FW_CELL_TANH ? at->count : 0);
    }
}

static void run_share(void *state, int64_t task, int worker) {
    const layer *own = state;
    const fw_recurrence *loop = &own->loop;
    fw_share share = fw_share_of(loop, task);
    int64_t gates_width = loop->matrix_count * loop->units;
    int64_t state_width = fw_part_count(own->flags) * loop->units;
    for (int64_t gate = 0; gate < loop->matrix_count; gate++) {
        int64_t column = gate * loop->units + share.unit;
        fw_product product = {.a = {.data = own->earlier + share.row * state_width,
                                    .dtype = FW_F32,
                                    .row_stride = state_width,
                                    .column_stride = 1},
                              .initial = own->bias + column,
                              .out = loop->spare + share.row * gates_width + column,
                              .out_stride = gates_width};
        fw_multiply_share(loop, share, gate, product, worker);
    }
    for (int64_t row = share.row; row < share.row + share.rows; row++) {
        float *earlier = own->earlier + row * state_width + share.unit;
        advance(loop->simd, own->flags,
                &(cells){.inputs = own->inputs + row * gates_width + share.unit,
                         .earlier = earlier,
                         .products = loop->spare + row * gates_width + share.unit,
                         .later = earlier + loop->batch * state_width,
                         .count = share.units,
                         .apart = loop->units});
    }
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)hook;
    const int64_t *sizes = arrays[1].sizes;
    int64_t step_inputs = sizes[1] * sizes[2] * sizes[3];
    int64_t step_states = sizes[1] * arrays[0].sizes[2] * sizes[3];
    fw_matrix weights = {.data = arrays[2].data, .dtype = FW_F32, .row_stride = 1, .column_stride = sizes[3]};
    layer own = {.loop = {.simd = simd,
                          .batch = sizes[1],
                          .units = sizes[3],
                          .depth = sizes[3],
                          .matrix_count = sizes[2],
                          .matrices = {weights}},
                 .flags = routine->flags,
                 .bias = arrays[3].data};
    if (!fw_begin_recurrence(&own.loop, sizes[0], step_inputs, queue)) {
        return false;
    }
    memcpy(arrays[0].data, arrays[4].data, (size_t)step_states * sizeof(float));
    for (int64_t step = 0; step < sizes[0]; step++) {
        own.inputs = fw_element(&arrays[1], step * step_inputs);
        own.earlier = fw_element(&arrays[0], step * step_states);
        fw_run_shares(&own.loop, run_share, &own, queue);
    }
    return true;
}

const fw_cpu_implementation fw_recur_on_cpu = {.perform = perform};

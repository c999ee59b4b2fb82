// The gradient of a recurrent layer's states, from the last to the first. A worker finishes its units of one
// state, and then makes their gates' gradients for the next round. Other workers still read this round's, so
// there are two buffers of those.
#include "cpu/routines/recurrence.h"

typedef struct {
    fw_recurrence loop;
    const fw_array *states, *gradients, *factors;
    int64_t time; // Of the state that is being finished.
} pass;

static float *row_of(const fw_array *array, int64_t time, int64_t row, int64_t unit) {
    return fw_element(array, (time * array->sizes[1] + row) * array->sizes[2] * array->sizes[3] + unit);
}

static float *gates_of(const pass *own, int64_t time, int64_t row) {
    return own->loop.spare + (time % 2 * own->loop.batch + row) * own->loop.depth;
}

static void add_products(float *to, const float *x, const float *y, int64_t count) {
    for (int64_t n = 0; n < count; n++) {
        to[n] += x[n] * y[n];
    }
}

static void finish_row(const pass *own, int64_t row, fw_share share, bool is_last) {
    int64_t units = own->loop.units;
    int64_t gates = own->loop.depth / units;
    int64_t last_part = (own->states->sizes[2] - 1) * units;
    float *h = row_of(own->states, own->time, row, share.unit);
    float *c = h + last_part;
    if (!is_last) {
        add_products(c, row_of(own->states, own->time + 1, row, share.unit) + last_part,
                     row_of(own->factors, own->time, row, share.unit) + gates * units, share.units);
    }
    if (!own->time) {
        return;
    }
    const float *factors = row_of(own->factors, own->time - 1, row, share.unit);
    if (last_part) {
        add_products(c, h, factors + (gates + 1) * units, share.units);
    }
    for (int64_t gate = 0; gate < gates; gate++) {
        float *to = gates_of(own, own->time, row) + gate * units + share.unit;
        const float *from = gate == gates - 1 ? h : c;
        for (int64_t n = 0; n < share.units; n++) {
            to[n] = from[n] * factors[gate * units + n];
        }
    }
}

static void run_share(void *state, int64_t task, int worker) {
    const pass *own = state;
    const fw_recurrence *loop = &own->loop;
    fw_share share = fw_share_of(loop, task);
    bool is_last = own->time == own->factors->sizes[0];
    int64_t parts = own->states->sizes[2];
    float *out = row_of(own->states, own->time, share.row, share.unit);
    loop->simd->copy(out, loop->units, row_of(own->gradients, own->time, share.row, share.unit), loop->units,
                     share.rows * parts, share.units);
    if (!is_last) {
        fw_product product = {.a = {.data = gates_of(own, own->time + 1, share.row),
                                    .dtype = FW_F32,
                                    .row_stride = loop->depth,
                                    .column_stride = 1},
                              .initial = out,
                              .out = out,
                              .initial_stride = parts * loop->units,
                              .out_stride = parts * loop->units};
        fw_multiply_share(loop, share, 0, product, worker);
    }
    for (int64_t row = share.row; row < share.row + share.rows; row++) {
        finish_row(own, row, share, is_last);
    }
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)routine;
    (void)hook;
    const int64_t *sizes = arrays[2].sizes;
    fw_matrix weights = {.data = arrays[3].data, .dtype = FW_F32, .row_stride = sizes[3], .column_stride = 1};
    pass own = {.loop = {.simd = simd,
                         .batch = sizes[1],
                         .units = sizes[3],
                         .depth = arrays[3].sizes[0],
                         .matrix_count = 1,
                         .matrices = {weights}},
                .states = &arrays[0],
                .gradients = &arrays[1],
                .factors = &arrays[2]};
    if (!fw_begin_recurrence(&own.loop, sizes[0], 2 * sizes[1] * own.loop.depth, queue)) {
        return false;
    }
    for (own.time = sizes[0]; own.time >= 0; own.time--) {
        fw_run_shares(&own.loop, run_share, &own, queue);
    }
    return true;
}

const fw_cpu_implementation fw_recur_gradient_on_cpu = {.perform = perform};

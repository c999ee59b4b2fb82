// x = recur(inputs, weights, bias, initial) {tanh} {relu} {gru} {lstm} {tf32} : TYPE
//
// The states of a recurrent layer, as f32 [T + 1, B, K, H]. The first is `initial`, of [B, K, H]. Each later
// one follows from the one before, whose part 0 is `h` and whose part 1 is `c`, and from `x`, its row of the
// `inputs` [T, B, G, H]. With `weights` [G * H, H] and `bias` [G * H], let p = h weights^T + bias, in G
// parts.
//
//     cell   G  K
//     tanh   1  1   h = tanh(x + p)
//     relu   1  1   h = max(x + p, 0)
//     gru    3  1   r, z = sigmoid(x + p) of parts 0 and 1;  n = tanh(x2 + r p2);  h = n + z (h - n)
//     lstm   4  2   i, f, g, o = x + p;  c = sigmoid(f) c + sigmoid(i) tanh(g);  h = sigmoid(o) tanh(c)
#include "graph/routines/recur.h"

#include "graph/routine.h"

#include <math.h>

fw_value fw_recur(fw_graph *graph, const fw_value operands[4], uint32_t flags) {
    fw_expr count = fw_expr_offset(graph->algebra, fw_shape_of(graph, operands[0]).at[0], 1);
    return fw_build(
        graph, (fw_node){.op = FW_OP_RECUR,
                         .dtype = FW_F32,
                         .device = fw_node_of(graph, operands[0])->device,
                         .shape = fw_dims_insert(graph->algebra, fw_shape_of(graph, operands[3]), 0, count),
                         .flags = flags,
                         .operand_count = 4,
                         .operands = operands});
}

static void verify(const fw_verifier *check) {
    const fw_node *node = check->node;
    uint32_t cell = node->flags & FW_ANY_CELL;
    fw_require_operands(check, 4, 4);
    fw_require(check, cell && !(cell & (cell - 1)), "it needs one cell");
    fw_expr gates = fw_expr_int(check->algebra, fw_gate_count(cell));
    fw_expr parts = fw_expr_int(check->algebra, fw_part_count(cell));
    const fw_expr *sizes = fw_operand(check, 0)->shape.at;
    fw_expr width = fw_expr_mul(check->algebra, gates, sizes[3]);
    fw_require_tensor(check, fw_operand(check, 0), FW_F32, FW_DIMS(sizes[0], sizes[1], gates, sizes[3]));
    fw_require_tensor(check, fw_operand(check, 1), FW_F32, FW_DIMS(width, sizes[3]));
    fw_require_tensor(check, fw_operand(check, 2), FW_F32, FW_DIMS(width));
    fw_require_tensor(check, fw_operand(check, 3), FW_F32, FW_DIMS(sizes[1], parts, sizes[3]));
    fw_require_tensor(check, node, FW_F32,
                      FW_DIMS(fw_expr_offset(check->algebra, sizes[0], 1), sizes[1], parts, sizes[3]));
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static void advance(uint32_t flags, const double *x, const double *p, double *state) {
    if (flags & FW_CELL_LSTM) {
        state[1] = sigmoid(x[1] + p[1]) * state[1] + sigmoid(x[0] + p[0]) * tanh(x[2] + p[2]);
        state[0] = sigmoid(x[3] + p[3]) * tanh(state[1]);
    } else if (flags & FW_CELL_GRU) {
        double fresh = tanh(x[2] + sigmoid(x[0] + p[0]) * p[2]);
        state[0] = fresh + sigmoid(x[1] + p[1]) * (state[0] - fresh);
    } else {
        double sum = x[0] + p[0];
        state[0] = flags & FW_CELL_TANH ? tanh(sum) : sum < 0 ? 0 : sum;
    }
}

// `row` counts through the steps and the batch.
static void interpret_unit(const fw_evaluation *at, int64_t row, int64_t unit) {
    const fw_dense *states = at->result;
    int64_t gates = fw_gate_count(at->node->flags);
    int64_t parts = states->sizes[2];
    int64_t units = states->sizes[3];
    double x[4] = {0};
    double p[4] = {0};
    double state[2] = {0};
    for (int64_t gate = 0; gate < gates; gate++) {
        int64_t column = gate * units + unit;
        x[gate] = fw_dense_load(fw_dense_operand(at, 0), row * gates * units + column).real;
        p[gate] = fw_dense_load(fw_dense_operand(at, 2), column).real;
        for (int64_t k = 0; k < units; k++) {
            p[gate] += fw_dense_load(states, row * parts * units + k).real *
                       fw_dense_load(fw_dense_operand(at, 1), column * units + k).real;
        }
    }
    for (int64_t part = 0; part < parts; part++) {
        state[part] = fw_dense_load(states, (row * parts + part) * units + unit).real;
    }
    advance(at->node->flags, x, p, state);
    for (int64_t part = 0; part < parts; part++) {
        fw_dense_store(states, ((row + states->sizes[1]) * parts + part) * units + unit,
                       (fw_scalar){.real = state[part]});
    }
}

static void interpret(const fw_evaluation *at) {
    const fw_dense *initial = fw_dense_operand(at, 3);
    const int64_t *sizes = fw_dense_operand(at, 0)->sizes;
    for (int64_t i = 0; i < initial->count; i++) {
        fw_dense_store(at->result, i, fw_dense_load(initial, i));
    }
    for (int64_t i = 0; i < sizes[0] * sizes[1] * sizes[3]; i++) {
        interpret_unit(at, i / sizes[3], i % sizes[3]);
    }
}

static double operations(const fw_sized *at) {
    return 2 * fw_sized_elements(at, 1) * (double)fw_sized_extent(at, 0, 3);
}

static bool is_exportable(const fw_graph *graph, const fw_node *node) {
    (void)graph;
    return !(node->flags & FW_MATMUL_TF32);
}

const fw_definition fw_recur_definition = {
    .attributes = {{"tanh", FW_TEXT_FLAG, FW_CELL_TANH},
                   {"relu", FW_TEXT_FLAG, FW_CELL_RELU},
                   {"gru", FW_TEXT_FLAG, FW_CELL_GRU},
                   {"lstm", FW_TEXT_FLAG, FW_CELL_LSTM},
                   {"tf32", FW_TEXT_FLAG, FW_MATMUL_TF32}},
    .verify = verify,
    .interpret = interpret,
    .operations = operations,
    .is_exportable = is_exportable,
};

// x = recur_gradient(gradients, factors, weights) {tf32} : TYPE
//
// The gradient of each state of a `recur`, as f32 [T + 1, B, K, H]: what it has in `gradients`, and what
// reaches it through the later states. That is linear, so this knows no cell. The `factors` [T, B, G + K, H]
// hold the derivatives of each step, which are pointwise work on what the forward pass has kept.
//
// A step takes the gradient of its new state, whose first part is `h` and whose last part is `c`. With one
// part they are the same. It has the factors a0, a1 and so on for its G gates, then `kept`, and with two
// parts `q`.
//
//     c += q h                                  which the result holds too
//     p = (a0 c, a1 c, ...)                     but the last gate's is its factor times h
//     the earlier state's h += p weights        for `weights` [G * H, H]
//     the earlier state's c += kept c
#include "graph/routine.h"
#include "graph/routines/recur.h"

fw_value fw_recur_gradient(fw_graph *graph, const fw_value operands[3], uint32_t flags) {
    return fw_build(graph, (fw_node){.op = FW_OP_RECUR_GRADIENT,
                                     .dtype = FW_F32,
                                     .device = fw_node_of(graph, operands[0])->device,
                                     .shape = fw_shape_of(graph, operands[0]),
                                     .flags = flags,
                                     .operand_count = 3,
                                     .operands = operands});
}

static void verify(const fw_verifier *check) {
    fw_algebra *algebra = check->algebra;
    fw_require_operands(check, 3, 3);
    fw_expr parts = check->node->shape.at[2];
    const fw_expr *sizes = fw_operand(check, 1)->shape.at;
    fw_expr gates = fw_expr_sub(algebra, sizes[2], parts);
    fw_dims shape = FW_DIMS(fw_expr_offset(algebra, sizes[0], 1), sizes[1], parts, sizes[3]);
    int64_t count = 0;
    fw_require(check, parts == FW_ONE || parts == fw_expr_int(algebra, 2), "a state has one part or two");
    fw_require(check, fw_expr_is_int(algebra, gates, &count) && count > 0, "it needs a gate");
    fw_require_tensor(check, check->node, FW_F32, shape);
    fw_require_tensor(check, fw_operand(check, 0), FW_F32, shape);
    fw_require_tensor(check, fw_operand(check, 1), FW_F32, FW_DIMS(sizes[0], sizes[1], sizes[2], sizes[3]));
    fw_require_tensor(check, fw_operand(check, 2), FW_F32,
                      FW_DIMS(fw_expr_mul(algebra, gates, sizes[3]), sizes[3]));
}

// Gives the sum.
static double add_to(const fw_dense *tensor, int64_t position, double amount) {
    double sum = fw_dense_load(tensor, position).real + amount;
    fw_dense_store(tensor, position, (fw_scalar){.real = sum});
    return sum;
}

// `row` counts through the steps and the batch.
static void interpret_unit(const fw_evaluation *at, int64_t row, int64_t unit) {
    const fw_dense *states = at->result;
    const fw_dense *factors = fw_dense_operand(at, 1);
    int64_t parts = states->sizes[2];
    int64_t units = states->sizes[3];
    int64_t gates = factors->sizes[2] - parts;
    int64_t own = row * factors->sizes[2] * units + unit;
    int64_t earlier = row * parts * units;
    int64_t later = earlier + states->sizes[1] * parts * units + unit;
    double h = fw_dense_load(states, later).real;
    double c = parts == 1 ? h
                          : add_to(states, later + units,
                                   h * fw_dense_load(factors, own + (gates + 1) * units).real);
    add_to(states, earlier + (parts - 1) * units + unit,
           c * fw_dense_load(factors, own + gates * units).real);
    for (int64_t gate = 0; gate < gates; gate++) {
        double p = (gate == gates - 1 ? h : c) * fw_dense_load(factors, own + gate * units).real;
        for (int64_t k = 0; k < units; k++) {
            add_to(states, earlier + k,
                   p * fw_dense_load(fw_dense_operand(at, 2), (gate * units + unit) * units + k).real);
        }
    }
}

static void interpret(const fw_evaluation *at) {
    const int64_t *sizes = fw_dense_operand(at, 1)->sizes;
    for (int64_t i = 0; i < at->result->count; i++) {
        fw_dense_store(at->result, i, fw_dense_load(fw_dense_operand(at, 0), i));
    }
    for (int64_t i = sizes[0] * sizes[1] * sizes[3]; i-- > 0;) {
        interpret_unit(at, i / sizes[3], i % sizes[3]);
    }
}

static double operations(const fw_sized *at) {
    return 2 * fw_sized_elements(at, 3) * (double)fw_sized_extent(at, 2, 0) *
           (double)fw_sized_extent(at, 2, 1);
}

const fw_definition fw_recur_gradient_definition = {
    .attributes = {{"tf32", FW_TEXT_FLAG, FW_MATMUL_TF32}},
    .verify = verify,
    .interpret = interpret,
    .operations = operations,
};

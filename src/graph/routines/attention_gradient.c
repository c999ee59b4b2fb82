// x = attention_gradient(q, k, v, g, mask..) scale SCALE {causal} : TYPE
//
// From the gradient g of the result of attention, those of q, k and v, for each head and in f32. They lie one
// after another in a flat result, as [B, L, H, D], [B, S, H, D] and [B, S, H, E].
#include "graph/routines/attention.h"

void fw_attention_gradients(fw_graph *graph, const fw_value operands[5], double scale, uint32_t flags,
                            fw_value gradients[3]) {
    fw_algebra *algebra = graph->algebra;
    fw_expr heads = fw_shape_of(graph, operands[0]).at[1];
    fw_expr starts[4] = {FW_ZERO};
    for (int n = 0; n < 3; n++) {
        starts[n + 1] =
            fw_expr_add(algebra, starts[n],
                        fw_dims_product(algebra, fw_dims_with(fw_shape_of(graph, operands[n]), 1, heads)));
    }
    fw_value flat = fw_build_attended(graph, FW_OP_ATTENTION_GRADIENT, FW_DIMS(starts[3]), operands,
                                      4 + (operands[4] != FW_NONE), scale, flags);
    for (int n = 0; n < 3; n++) {
        fw_dims own = fw_shape_of(graph, operands[n]);
        fw_dims shape =
            FW_DIMS(own.at[0], own.at[1], fw_expr_div(algebra, heads, own.at[1]), own.at[2], own.at[3]);
        fw_expr address = fw_address(algebra, fw_dims_index(algebra, shape),
                                     fw_dense_strides(algebra, shape, (fw_order){{0, 3, 1, 2, 4}}));
        fw_value each = fw_view(graph, flat, shape, FW_DIMS(fw_expr_add(algebra, starts[n], address)));
        gradients[n] =
            fw_reshape(graph, shape.at[2] == FW_ONE ? each : fw_reduce(graph, FW_OP_ADD, each, 1U << 2), own);
    }
}

static void verify(const fw_verifier *check) {
    fw_require_operands(check, 4, 5);
    fw_require_dtype(check, check->node, FW_F32);
    fw_require_dtype(check, fw_operand(check, 3), FW_F32);
    fw_require_attended(check, fw_operand(check, 3)->shape);
    fw_expr total = FW_ZERO;
    for (uint32_t n = 0; n < 3; n++) {
        fw_dims shape = fw_dims_with(fw_operand(check, n)->shape, 1, fw_operand(check, 0)->shape.at[1]);
        total = fw_expr_add(check->algebra, total, fw_dims_product(check->algebra, shape));
    }
    fw_require_shape(check, check->node, FW_DIMS(total));
}

// Adds a multiple of a row of operand `source` to the gradient of operand `target`, at a head's position.
static void add_to_gradient(const fw_evaluation *at, uint32_t target, int64_t head, int64_t position,
                            double factor, uint32_t source, int64_t row) {
    const int64_t *queries = fw_dense_operand(at, 0)->sizes;
    const int64_t *sizes = fw_dense_operand(at, target)->sizes;
    int64_t start = ((head / queries[1] * sizes[2] + position) * queries[1] + head % queries[1]) * sizes[3];
    for (uint32_t n = 0; n < target; n++) {
        start +=
            queries[0] * queries[1] * fw_dense_operand(at, n)->sizes[2] * fw_dense_operand(at, n)->sizes[3];
    }
    for (int64_t i = 0; i < sizes[3]; i++) {
        double term = factor * fw_dense_load(fw_dense_operand(at, source), row * sizes[3] + i).real;
        fw_dense_store(at->result, start + i,
                       (fw_scalar){.real = fw_dense_load(at->result, start + i).real + term});
    }
}

static void interpret(const fw_evaluation *at) {
    const int64_t *sizes = fw_dense_operand(at, 3)->sizes;
    double *weights = FW_NEW(at->graph->context, double, 2 * (size_t)fw_dense_operand(at, 1)->sizes[2]);
    double *of_weights = weights + fw_dense_operand(at, 1)->sizes[2];
    for (int64_t row = 0; row < sizes[0] * sizes[1] * sizes[2]; row++) {
        int64_t seen = fw_weigh_keys(at, row, weights);
        int64_t first = fw_first_key_of(at, row);
        double mean = 0;
        for (int64_t key = 0; key < seen; key++) {
            of_weights[key] = 0;
            for (int64_t i = 0; i < sizes[3]; i++) {
                of_weights[key] += fw_dense_load(fw_dense_operand(at, 3), row * sizes[3] + i).real *
                                   fw_dense_load(fw_dense_operand(at, 2), (first + key) * sizes[3] + i).real;
            }
            mean += weights[key] * of_weights[key];
        }
        for (int64_t key = 0; key < seen; key++) {
            double of_score = at->node->scale * weights[key] * (of_weights[key] - mean);
            add_to_gradient(at, 0, row / sizes[2], row % sizes[2], of_score, 1, first + key);
            add_to_gradient(at, 1, row / sizes[2], key, of_score, 0, row);
            add_to_gradient(at, 2, row / sizes[2], key, weights[key], 3, row);
        }
    }
}

static double operations(const fw_sized *at) {
    return 10 * fw_attended_work(at);
}

const fw_definition fw_attention_gradient_definition = {
    .attributes = {{"scale", FW_TEXT_REAL, 0}, {"causal", FW_TEXT_FLAG, FW_ATTENTION_CAUSAL}},
    .verify = verify,
    .interpret = interpret,
    .allows_strides = fw_allows_attended_strides,
    .operations = operations,
};

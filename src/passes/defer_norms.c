// An RMS norm between two large matmuls takes a pass over memory of its own. But its factor is one number for
// each row, so it can wait until after the second product:
//
//     (gain * x / rms(x)) @ w    becomes    ((gain * x) @ w) / rms(x)
//
// The first matmul's epilogue can then store `gain * x` and the sums of squares of short spans of x, and the
// second one's applies the factor. Between them only those few sums are added up.
#include "graph/routines/matmul.h"
#include "passes/rewrite.h"

// With fewer rows the tensors stay in cache, and the norm takes no longer than adding up the sums.
enum { FEWEST_ROWS = 1025, SPAN = 64, LONGEST_EPILOGUE = 8 };

// Whether a value is pointwise work on the result of a matmul.
static bool follows_matmul(const fw_graph *graph, fw_value value, int reach) {
    const fw_node *node = fw_node_of(graph, fw_before_reshape(graph, value));
    bool follows = node->op == FW_OP_MATMUL;
    for (uint32_t i = 0; reach && !follows && fw_is_pointwise(node->op) && i < node->operand_count; i++) {
        follows = follows_matmul(graph, node->operands[i], reach - 1);
    }
    return follows;
}

// Otherwise the norm would be computed all the same, as it is where backward needs it.
static bool only_matmuls_read(const fw_rewriter *at, fw_value operand) {
    uint32_t matmuls = 0;
    for (fw_value value = operand; value < at->source->nodes.count && matmuls < at->users[operand]; value++) {
        const fw_node *node = fw_node_of(at->source, value);
        matmuls += node->op == FW_OP_MATMUL && node->operands[0] == operand;
    }
    fw_value base = fw_before_reshape(at->source, operand);
    return matmuls >= at->users[operand] && (base == operand || at->users[base] == 1);
}

// For x of [1, M, K], in f32.
static fw_value inverse_rms(fw_graph *graph, fw_value x, int64_t length, double epsilon) {
    fw_algebra *algebra = graph->algebra;
    fw_expr rows = fw_shape_of(graph, x).at[1];
    fw_value spans =
        fw_reshape(graph, x, FW_DIMS(rows, fw_expr_int(algebra, length / SPAN), fw_expr_int(algebra, SPAN)));
    fw_value sums = fw_reduce(graph, FW_OP_ADD, fw_binary(graph, FW_OP_MUL, spans, spans), 1U << 2);
    fw_value total =
        fw_reshape(graph, fw_reduce(graph, FW_OP_ADD, sums, 1U << 1), FW_DIMS(FW_ONE, rows, FW_ONE));
    fw_value mean = fw_binary(graph, FW_OP_DIV, total, fw_real(graph, total, (double)length));
    fw_value root =
        fw_unary(graph, FW_OP_SQRT, fw_binary(graph, FW_OP_ADD, mean, fw_real(graph, mean, epsilon)));
    return fw_binary(graph, FW_OP_DIV, fw_real(graph, root, 1), root);
}

fw_value fw_defer_norm(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    fw_rms_norm norm;
    int64_t length = 0;
    // In float16, rows that have not been normalized yet might overflow.
    if (node->op != FW_OP_MATMUL || at->traits->tensor_cores != FW_WARPGROUP_CORES ||
        node->shape.at[0] != FW_ONE || fw_dtype_of(graph, node->operands[0]) != FW_BF16 ||
        !fw_find_rms_norm(graph, node->operands[0], &norm) ||
        !fw_expr_is_int(graph->algebra, fw_shape_of(graph, norm.rows).at[2], &length) || length % SPAN ||
        !follows_matmul(graph, norm.rows, LONGEST_EPILOGUE) ||
        !only_matmuls_read(at, fw_node_of(at->source, at->value)->operands[0]) ||
        fw_decide_le(graph->algebra, node->shape.at[1], FEWEST_ROWS - 1)) {
        return FW_NONE;
    }
    fw_value x = fw_widen(graph, norm.rows);
    fw_value gained = fw_narrow(graph, fw_binary(graph, FW_OP_MUL, x, fw_widen(graph, norm.gain)), FW_BF16);
    fw_value factor = inverse_rms(graph, x, length, norm.epsilon);
    fw_value product = fw_matmul(graph, gained, node->operands[1], FW_NONE, node->flags);
    fw_value result = fw_binary(graph, FW_OP_MUL, fw_widen(graph, product), factor);
    if (node->operand_count > 2) {
        result = fw_binary(graph, FW_OP_ADD, result, fw_widen(graph, node->operands[2]));
    }
    return fw_narrow(graph, result, FW_BF16);
}

// The defaults of a routine's definition, and the helpers that definitions share.
#include "graph/routine.h"

const fw_definition *fw_definition_of(fw_op op) {
    static const fw_definition defaults = {0};
    return fw_is_routine(op) ? fw_op_describe(op)->definition : &defaults;
}

bool fw_has_kernel(fw_op op, fw_device device) {
    return device == FW_CPU ? fw_op_describe(op)->has_cpu_kernel : fw_op_describe(op)->has_cuda_kernel;
}

int64_t fw_sized_extent(const fw_sized *at, uint32_t tensor, int dim) {
    fw_algebra *algebra = at->graph->algebra;
    fw_expr size = fw_tensor_shape(at->graph, at->node, tensor).at[dim];
    return at->symbols ? fw_expr_evaluate(algebra, size, at->symbols, NULL) : fw_expr_hint(algebra, size);
}

double fw_sized_elements(const fw_sized *at, uint32_t tensor) {
    double count = 1;
    for (int dim = 0; dim < fw_tensor_shape(at->graph, at->node, tensor).rank; dim++) {
        count *= (double)fw_sized_extent(at, tensor, dim);
    }
    return count;
}

bool fw_has_order(fw_algebra *algebra, fw_dims shape, fw_dims strides, fw_order order) {
    fw_dims index = fw_dims_index(algebra, shape);
    return fw_address(algebra, index, strides) ==
           fw_address(algebra, index, fw_dense_strides(algebra, shape, order));
}

fw_order fw_operand_order(const fw_node *node, uint32_t position) {
    const fw_definition *routine = fw_definition_of(node->op);
    return routine->operand_order ? routine->operand_order(node, position) : fw_row_major();
}

bool fw_allows_strides(const fw_graph *graph, const fw_node *node, uint32_t tensor, fw_dims strides) {
    const fw_definition *routine = fw_definition_of(node->op);
    return routine->allows_strides
               ? routine->allows_strides(graph, node, tensor, strides)
               : fw_has_order(graph->algebra, fw_tensor_shape(graph, node, tensor), strides, fw_row_major());
}

double fw_operations(const fw_sized *at) {
    const fw_definition *routine = fw_definition_of(at->node->op);
    return routine->operations ? routine->operations(at) : 0;
}

bool fw_is_always_exportable(const fw_graph *graph, const fw_node *node) {
    (void)graph;
    (void)node;
    return true;
}

fw_value fw_along_rows(fw_graph *graph, fw_node node, fw_value x, int dim) {
    fw_dims shape = fw_shape_of(graph, x);
    int last = FW_MAX(shape.rank - 1, 0);
    x = shape.rank ? fw_transpose(graph, x, dim, last) : fw_reshape(graph, x, FW_DIMS(FW_ONE));
    fw_dims transposed = fw_shape_of(graph, x);
    node.shape =
        FW_DIMS(fw_dims_product(graph->algebra, fw_dims_range(transposed, 0, last)), transposed.at[last]);
    fw_value rows = fw_reshape(graph, x, node.shape);
    node.device = fw_node_of(graph, x)->device;
    node.operand_count = 1;
    node.operands = &rows;
    fw_value result = fw_reshape(graph, fw_build(graph, node), transposed);
    return shape.rank ? fw_transpose(graph, result, dim, last) : fw_reshape(graph, result, shape);
}

void fw_require_rows(const fw_verifier *check) {
    fw_require_operands(check, 1, 1);
    fw_require(check, check->node->shape.rank == 2, "it needs two dimensions");
    fw_require_shape(check, fw_operand(check, 0), check->node->shape);
}

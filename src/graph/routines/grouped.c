// x = grouped(rows, matrices, ends) {tf32} {backward} : TYPE
//
// Rows [1, M, K] in groups, each of which has its own matrix of [G, K, N], as in a mixture of experts. A row
// belongs to the first group whose end, of i32 [G], is past it. A row that has none gives zeros. So the ends
// may hold anything.
#include "graph/routines/grouped.h"

#include "graph/routine.h"

fw_value fw_grouped_matmul(fw_graph *graph, fw_value rows, fw_value matrices, fw_value ends, uint32_t flags) {
    fw_dims left = fw_shape_of(graph, rows);
    fw_dims right = fw_shape_of(graph, matrices);
    if (left.at[2] != right.at[1] || !fw_dims_equal(fw_shape_of(graph, ends), FW_DIMS(right.at[0]))) {
        fw_fail(graph->context, FW_ERROR_UNSUPPORTED, "the sizes of its operands do not provably agree");
    }
    return fw_build(graph, (fw_node){.op = FW_OP_GROUPED,
                                     .dtype = fw_dtype_of(graph, rows),
                                     .device = fw_node_of(graph, rows)->device,
                                     .shape = fw_dims_with(left, 2, right.at[2]),
                                     .flags = flags,
                                     .operand_count = 3,
                                     .operands = (fw_value[]){rows, matrices, ends}});
}

static void verify(const fw_verifier *check) {
    const fw_node *node = check->node;
    fw_require_operands(check, 3, 3);
    fw_require(check, fw_is_float(node->dtype) && node->shape.rank == 3 && node->shape.at[0] == FW_ONE,
               "it needs one matrix of floats");
    fw_expr depth = fw_operand(check, 0)->shape.at[2];
    fw_expr groups = fw_operand(check, 1)->shape.at[0];
    fw_require_tensor(check, fw_operand(check, 0), node->dtype, fw_dims_with(node->shape, 2, depth));
    fw_require_tensor(check, fw_operand(check, 1), node->dtype, FW_DIMS(groups, depth, node->shape.at[2]));
    fw_require_tensor(check, fw_operand(check, 2), FW_I32, FW_DIMS(groups));
    fw_require(check, groups != FW_ZERO, "it needs a group");
}

static void interpret(const fw_evaluation *at) {
    const fw_dense *matrices = fw_dense_operand(at, 1);
    int64_t depth = matrices->sizes[1];
    int64_t columns = matrices->sizes[2];
    int64_t group = 0;
    for (int64_t i = 0; i < at->result->count; i++) {
        int64_t row = i / columns;
        while (group < matrices->sizes[0] && fw_dense_load(fw_dense_operand(at, 2), group).integer <= row) {
            group++;
        }
        double sum = 0;
        for (int64_t k = 0; group < matrices->sizes[0] && k < depth; k++) {
            sum += fw_dense_load(fw_dense_operand(at, 0), row * depth + k).real *
                   fw_dense_load(matrices, (group * depth + k) * columns + i % columns).real;
        }
        fw_dense_store(at->result, i, (fw_scalar){.real = sum});
    }
}

// The group of each of so many rows, as [rows, 1]. For a row that has none, it is the number of groups.
static fw_value groups_of_rows(fw_graph *graph, fw_value ends, fw_expr rows) {
    fw_dims shape = FW_DIMS(rows, fw_shape_of(graph, ends).at[0]);
    fw_dims index = fw_dims_index(graph->algebra, shape);
    fw_device device = fw_node_of(graph, ends)->device;
    fw_value row = fw_iota(graph, device, shape, index.at[0]);
    fw_value group = fw_iota(graph, device, shape, index.at[1]);
    fw_value is_past = fw_binary(graph, FW_OP_LT, row, fw_cast(graph, ends, FW_I64));
    return fw_reduce(graph, FW_OP_MIN, fw_select(graph, is_past, group, fw_size(graph, group, shape.at[1])),
                     1U << 1);
}

// Each row gathers its matrix, which the pass `decompose_gathered` then reads in place.
static fw_value decompose(fw_graph *graph, const fw_node *node, const fw_traits *traits) {
    (void)traits;
    fw_algebra *algebra = graph->algebra;
    fw_dims stack = fw_shape_of(graph, node->operands[1]);
    fw_dims shape = fw_dims_with(stack, 0, node->shape.at[1]);
    fw_dims index = fw_dims_index(algebra, shape);
    fw_value group = groups_of_rows(graph, node->operands[2], shape.at[0]);
    fw_value last = fw_size(graph, group, fw_expr_offset(algebra, stack.at[0], -1));
    fw_value chosen =
        fw_view(graph, fw_binary(graph, FW_OP_MIN, group, last), shape, FW_DIMS(index.at[0], FW_ZERO));
    fw_value matrices = fw_gather(graph, node->operands[1], shape,
                                  fw_dims_with(index, 0, fw_indirect(graph, 0, stack.at[0])), &chosen, 1);
    fw_value rows = fw_reshape(graph, node->operands[0], FW_DIMS(shape.at[0], FW_ONE, shape.at[1]));
    fw_value products = fw_matmul(graph, rows, matrices, FW_NONE, node->flags);
    products = fw_widen(graph, fw_reshape(graph, products, FW_DIMS(shape.at[0], shape.at[2])));
    fw_value has_group = fw_binary(graph, FW_OP_LE, group, last);
    products = fw_select(graph, has_group, products, fw_real(graph, products, 0));
    return fw_reshape(graph, fw_narrow(graph, products, node->dtype), node->shape);
}

// The matrices may lie by rows or by columns, and be parts of larger ones.
static bool allows_strides(const fw_graph *graph, const fw_node *node, uint32_t tensor, fw_dims strides) {
    fw_algebra *algebra = graph->algebra;
    fw_dims shape = fw_tensor_shape(graph, node, tensor);
    bool is_dense = fw_has_order(algebra, shape, strides, fw_row_major());
    if (is_dense || tensor != 2) {
        return is_dense;
    }
    int inner = strides.at[1] == FW_ONE ? 1 : 2;
    int64_t leading = 0;
    int64_t apart = 0;
    return strides.at[inner] == FW_ONE && fw_expr_is_int(algebra, strides.at[3 - inner], &leading) &&
           fw_expr_proves_le(algebra, shape.at[inner], strides.at[3 - inner]) &&
           fw_expr_is_int(algebra, strides.at[0], &apart) && apart >= 0 &&
           (leading | apart) % FW_GROUPED_ALIGNMENT == 0;
}

static double operations(const fw_sized *at) {
    return 2 * fw_sized_elements(at, 0) * (double)fw_sized_extent(at, 1, 2);
}

static bool is_exportable(const fw_graph *graph, const fw_node *node) {
    (void)graph;
    return !node->flags;
}

static bool allows_sizes(const fw_sized *at) {
    return fw_sized_extent(at, 2, 0) > 0;
}

const fw_definition fw_grouped_definition = {
    .attributes = {{"tf32", FW_TEXT_FLAG, FW_MATMUL_TF32}, {"backward", FW_TEXT_FLAG, FW_MATMUL_BACKWARD}},
    .verify = verify,
    .interpret = interpret,
    .decompose = decompose,
    .allows_strides = allows_strides,
    .operations = operations,
    .is_exportable = is_exportable,
    .allows_sizes = allows_sizes,
};

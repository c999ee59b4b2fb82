// x = convolve(image, w, bias..) window [STRIDES, PADDINGS, DILATIONS] {packed} {bf16} {f16} : TYPE
//
// [N, OH, OW, F] from an image [N, H, W, C] that is padded with zeros, weights [KH, KW, C / groups, F] and
// perhaps a bias [F], all in f32. The window, the channels and the sizes of the weights are constants.
//
// passes/tile_convolutions.c makes it in a half type too, for tensor cores. It then has one group, and its
// channels come in whole chunks.
#include "graph/routines/convolve.h"

#include "graph/routine.h"
#include "graph/routines/matmul.h"

enum { LARGEST_EXPORTED_FACT = 1 << 16 }; // Of a window.

static void verify(const fw_verifier *check) {
    const fw_node *node = check->node;
    fw_require_operands(check, 2, 3);
    fw_require(check, fw_dtype_register(node->dtype) == FW_F32, "it needs f32 or a half type");
    fw_require(check, node->shape.rank == 4 && node->window.rank == FW_WINDOW_FACTS,
               "it needs two dimensions of pixels");
    const fw_expr *image = fw_operand(check, 0)->shape.at;
    const fw_expr *weights = fw_operand(check, 1)->shape.at;
    fw_require_tensor(check, fw_operand(check, 0), node->dtype,
                      FW_DIMS(node->shape.at[0], image[1], image[2], image[3]));
    fw_require_tensor(check, fw_operand(check, 1), node->dtype,
                      FW_DIMS(weights[0], weights[1], weights[2], node->shape.at[3]));
    if (node->operand_count == 3) {
        fw_require_tensor(check, fw_operand(check, 2), node->dtype, FW_DIMS(node->shape.at[3]));
    }
    for (int n = 0; n < FW_WINDOW_FACTS; n++) {
        int64_t fact = 0;
        fw_require(check,
                   fw_expr_is_int(check->algebra, node->window.at[n], &fact) && fact <= INT32_MAX &&
                       fact >= (n / 2 != FW_WINDOW_PADDING / 2),
                   "its window is out of range");
    }
    int64_t sizes[5] = {0};
    for (int n = 0; n < 5; n++) {
        fw_require(check,
                   fw_expr_is_int(check->algebra, n < 4 ? weights[n] : image[3], &sizes[n]) && sizes[n] > 0 &&
                       sizes[n] <= INT32_MAX,
                   "its weights and channels need constant sizes");
    }
    fw_require(check, sizes[0] * sizes[1] <= FW_MOST_TAPS, "its window is too large");
    fw_require(check, sizes[4] % sizes[2] == 0 && sizes[3] % (sizes[4] / sizes[2]) == 0,
               "its groups do not divide its channels");
    fw_require(check, node->dtype == FW_F32 || (sizes[4] == sizes[2] && sizes[4] % FW_CHANNEL_CHUNK == 0),
               "a half type needs one group, and whole chunks of channels");
}

static fw_scalar convolved_element(const fw_evaluation *at, int64_t position) {
    const fw_dense *image = fw_dense_operand(at, 0);
    const fw_dense *weights = fw_dense_operand(at, 1);
    int64_t index[FW_MAX_RANK] = {0};
    fw_dense_index(at->result, position, index);
    int64_t filters = weights->sizes[3];
    int64_t group = index[3] / (filters / (image->sizes[3] / weights->sizes[2]));
    double sum = at->node->operand_count > 2 ? fw_dense_load(fw_dense_operand(at, 2), index[3]).real : 0;
    for (int64_t n = index[3]; n < weights->count; n += filters) {
        int64_t tap[FW_MAX_RANK] = {0};
        fw_dense_index(weights, n, tap);
        int64_t pixel[] = {index[0], 0, 0, group * weights->sizes[2] + tap[2]};
        bool is_inside = true;
        for (int dim = 0; dim < 2; dim++) {
            const fw_expr *window = at->node->window.at + dim;
            pixel[1 + dim] = index[1 + dim] * fw_expr_hint(at->graph->algebra, window[FW_WINDOW_STRIDE]) +
                             tap[dim] * fw_expr_hint(at->graph->algebra, window[FW_WINDOW_DILATION]) -
                             fw_expr_hint(at->graph->algebra, window[FW_WINDOW_PADDING]);
            is_inside = is_inside && pixel[1 + dim] >= 0 && pixel[1 + dim] < image->sizes[1 + dim];
        }
        sum += is_inside ? fw_dense_load(image, fw_dense_position(at, image, pixel)).real *
                               fw_dense_load(weights, n).real
                         : 0;
    }
    return (fw_scalar){.real = sum};
}

static void interpret(const fw_evaluation *at) {
    for (int64_t i = 0; i < at->result->count; i++) {
        fw_dense_store(at->result, i, convolved_element(at, i));
    }
}

// One matmul for each group, whose left operand has a row for each window of the image.
static fw_value decompose(fw_graph *graph, const fw_node *node, const fw_traits *traits) {
    (void)traits;
    fw_algebra *algebra = graph->algebra;
    fw_value image = node->operands[0];
    fw_dims pixels = fw_shape_of(graph, image);
    fw_dims weights = fw_shape_of(graph, node->operands[1]);
    const fw_expr *out = node->shape.at;
    fw_expr groups = fw_expr_div(algebra, pixels.at[3], weights.at[2]);
    fw_expr filters = fw_expr_div(algebra, out[3], groups);
    fw_dims shape = FW_DIMS(groups, out[0], out[1], out[2], weights.at[0], weights.at[1], weights.at[2]);
    fw_dims index = fw_dims_index(algebra, shape);
    fw_dims map =
        FW_DIMS(index.at[1], 0, 0,
                fw_expr_add(algebra, fw_expr_mul(algebra, index.at[0], weights.at[2]), index.at[6]));
    fw_value is_inside = fw_constant(graph, FW_BOOL, node->device, shape, (fw_scalar){.integer = 1});
    for (int dim = 0; dim < 2; dim++) {
        const fw_expr *window = node->window.at + dim;
        fw_expr place =
            fw_expr_add(algebra, fw_expr_mul(algebra, index.at[2 + dim], window[FW_WINDOW_STRIDE]),
                        fw_expr_mul(algebra, index.at[4 + dim], window[FW_WINDOW_DILATION]));
        place = fw_expr_sub(algebra, place, window[FW_WINDOW_PADDING]);
        map.at[1 + dim] = fw_expr_min(algebra, fw_expr_max(algebra, place, FW_ZERO),
                                      fw_expr_offset(algebra, pixels.at[1 + dim], -1));
        is_inside = fw_binary(graph, FW_OP_AND, is_inside,
                              fw_binary(graph, FW_OP_EQ, fw_iota(graph, node->device, shape, place),
                                        fw_iota(graph, node->device, shape, map.at[1 + dim])));
    }
    fw_value windows =
        fw_select(graph, is_inside, fw_view(graph, image, shape, map), fw_real(graph, image, 0));
    fw_expr rows = fw_dims_product(algebra, fw_dims_range(shape, 1, 4));
    fw_expr depth = fw_dims_product(algebra, fw_dims_range(shape, 4, 7));
    fw_value matrices =
        fw_transpose(graph, fw_reshape(graph, node->operands[1], FW_DIMS(depth, groups, filters)), 0, 1);
    fw_value product =
        fw_matmul(graph, fw_reshape(graph, windows, FW_DIMS(groups, rows, depth)), matrices, FW_NONE, 0);
    product = fw_reshape(graph, fw_transpose(graph, product, 0, 1), node->shape);
    return node->operand_count > 2 ? fw_binary(graph, FW_OP_ADD, product, node->operands[2]) : product;
}

// Tensor cores read the weights of each filter as one run.
static fw_order operand_order(const fw_node *node, uint32_t position) {
    return position == 1 && node->dtype != FW_F32 ? (fw_order){{3, 0, 1, 2}} : fw_row_major();
}

// Pixels may lie any whole number of chunks apart, and so may overlap.
static bool steps_by_chunks(fw_algebra *algebra, fw_dims shape, fw_dims strides) {
    bool fits = strides.at[3] == FW_ONE;
    for (int dim = 0; fits && dim < 3; dim++) {
        fits =
            shape.at[dim] == FW_ONE ||
            (strides.at[dim] != FW_ZERO &&
             fw_expr_exact_div(algebra, strides.at[dim], fw_expr_int(algebra, FW_CHANNEL_CHUNK)) != FW_NONE);
    }
    return fits;
}

// In f32, weights may lie as PyTorch keeps them, [F, C, KH, KW] or [F, KH, KW, C], unless each filter has one
// channel: those are read side by side.
static bool allows_strides(const fw_graph *graph, const fw_node *node, uint32_t tensor, fw_dims strides) {
    fw_dims shape = fw_tensor_shape(graph, node, tensor);
    if (node->dtype != FW_F32 && tensor) {
        return tensor == 1 ? steps_by_chunks(graph->algebra, shape, strides)
                           : fw_has_order(graph->algebra, shape, strides, operand_order(node, tensor - 1));
    }
    if (tensor == 2 && shape.at[2] != FW_ONE &&
        (fw_has_order(graph->algebra, shape, strides, (fw_order){{3, 2, 0, 1}}) ||
         fw_has_order(graph->algebra, shape, strides, (fw_order){{3, 0, 1, 2}}))) {
        return true;
    }
    return fw_has_order(graph->algebra, shape, strides, fw_row_major());
}

// Only if it has one group.
static bool packs_weights(const fw_graph *graph, const fw_node *node) {
    return fw_shape_of(graph, node->operands[0]).at[3] == fw_shape_of(graph, node->operands[1]).at[2];
}

static double operations(const fw_sized *at) {
    return 2 * fw_sized_elements(at, 0) * fw_sized_elements(at, 2) / (double)fw_sized_extent(at, 0, 3);
}

static bool is_exportable(const fw_graph *graph, const fw_node *node) {
    for (int n = 0; n < node->window.rank; n++) {
        if (fw_expr_hint(graph->algebra, node->window.at[n]) > LARGEST_EXPORTED_FACT) {
            return false;
        }
    }
    return node->dtype == FW_F32 && !(node->flags & ~(uint32_t)(FW_CONVOLVE_BF16 | FW_CONVOLVE_F16));
}

const fw_definition fw_convolve_definition = {
    .attributes = {{"window", FW_TEXT_DIMS, 0},
                   {"packed", FW_TEXT_FLAG, FW_PACKED_WEIGHTS},
                   {"bf16", FW_TEXT_FLAG, FW_CONVOLVE_BF16},
                   {"f16", FW_TEXT_FLAG, FW_CONVOLVE_F16}},
    .verify = verify,
    .interpret = interpret,
    .decompose = decompose,
    .allows_strides = allows_strides,
    .operand_order = operand_order,
    .packs_weights = packs_weights,
    .operations = operations,
    .is_exportable = is_exportable,
};

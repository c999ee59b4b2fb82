// A long reduction with few results is cut into runs, so that the whole device has work. The cut depends on
// the sizes alone, and never on the number of threads.
#include "passes/rewrite.h"

enum { MIN_LENGTH = 1024, MIN_RUN = FW_RUN_ROWS, GOOD_RUN = 4096 };

// A run length near `wanted` that divides the size, if there is one.
static int64_t run_length(fw_algebra *algebra, fw_expr size, int64_t wanted) {
    for (int64_t length = wanted; length > wanted / 4; length--) {
        if (fw_expr_exact_div(algebra, size, fw_expr_int(algebra, length)) != FW_NONE) {
            return length;
        }
    }
    return wanted;
}

static fw_dims reduced_shape(fw_dims shape, uint32_t dims) {
    for (int dim = 0; dim < shape.rank; dim++) {
        shape.at[dim] = dims >> dim & 1 ? FW_ONE : shape.at[dim];
    }
    return shape;
}

// Whether a reduction of x is long enough to cut, and has room for one more dimension.
static bool is_long(const fw_graph *graph, fw_value x, uint32_t dims) {
    fw_dims shape = fw_shape_of(graph, x);
    return shape.rank < FW_MAX_RANK &&
           fw_count_of(graph, x) / fw_dims_hint(graph->algebra, reduced_shape(shape, dims)) >= MIN_LENGTH;
}

// A reduction whose dimensions are in the order of memory.
typedef struct {
    fw_graph *graph;
    const fw_traits *traits;
    fw_op combine;
    fw_value x;
    uint32_t dims;

    // For a variance, x is `weight * (samples / weight - centre)^2 + spread`. Each sample is the sum of so
    // many elements, whose squares about their mean are the spread. The values that it lacks are FW_NONE.
    fw_value samples, centre, spread;
    fw_expr weight;
} reduction;

static fw_value split(const reduction *r);

static fw_value in_runs(fw_graph *graph, fw_value x, int dim, fw_expr runs, fw_expr length) {
    fw_dims cut = fw_dims_insert(graph->algebra, fw_dims_with(fw_shape_of(graph, x), dim, length), dim, runs);
    return fw_reshape(graph, fw_slice(graph, x, dim, FW_ZERO, fw_expr_mul(graph->algebra, runs, length)),
                      cut);
}

static fw_value firsts_along(fw_graph *graph, fw_value x, uint32_t dims) {
    for (int dim = 0; dim < fw_shape_of(graph, x).rank; dim++) {
        x = dims >> dim & 1 ? fw_slice(graph, x, dim, FW_ZERO, FW_ONE) : x;
    }
    return x;
}

// A symbolic size may shrink until a sample is the sum of no elements. Its mean then has no weight.
static fw_value means_of(const reduction *r) {
    fw_expr weight = fw_expr_max(r->graph->algebra, r->weight, FW_ONE);
    return fw_binary(r->graph, FW_OP_DIV, r->samples, fw_size(r->graph, r->samples, weight));
}

static fw_value squares_about(const reduction *r, fw_value centre) {
    fw_value difference = fw_binary(r->graph, FW_OP_SUB, means_of(r), centre);
    fw_value square = fw_binary(r->graph, FW_OP_MUL, difference, difference);
    return r->spread == FW_NONE ? square
                                : fw_fma(r->graph, fw_size(r->graph, square, r->weight), square, r->spread);
}

// The squares of each run about its own mean, in one pass: those about its first sample, less what that adds.
// The first sample may be an outlier, which multiplies the rounding error by up to the run's length.
static fw_value spread_in_one_pass(const reduction *r, const reduction *runs, uint32_t dims) {
    fw_graph *graph = r->graph;
    fw_value pivot = firsts_along(graph, means_of(r), dims);
    fw_value squares = fw_reduce(graph, FW_OP_ADD, squares_about(r, pivot), dims);
    fw_value shift = fw_binary(graph, FW_OP_SUB, means_of(runs), pivot);
    fw_value excess = fw_binary(graph, FW_OP_MUL, fw_binary(graph, FW_OP_MUL, shift, shift),
                                fw_size(graph, shift, runs->weight));
    fw_value spread =
        fw_binary(graph, FW_OP_MAX, fw_binary(graph, FW_OP_SUB, squares, excess), fw_real(graph, squares, 0));
    // Left to the next stage, this would load the first samples again, from all over memory.
    return fw_pin(graph, spread, fw_dense_strides(graph->algebra, fw_shape_of(graph, spread), fw_row_major()),
                  FW_INNER_PIN);
}

// The squares of each run are taken about its own mean, and moved to the centre in the next stage. So they
// need not wait for the centre, and one kernel finds both them and the sums that it comes from. A long run
// lies along memory and stays in registers for a second pass, which short ones across it do not.
static void sum_deviations(reduction *r, uint32_t dims) {
    fw_graph *graph = r->graph;
    fw_dims shape = fw_shape_of(graph, r->samples);
    fw_expr length = FW_ONE;
    for (int dim = 0; dim < shape.rank; dim++) {
        length = fw_expr_mul(graph->algebra, length, dims >> dim & 1 ? shape.at[dim] : FW_ONE);
    }
    reduction runs = *r;
    runs.samples = fw_reduce(graph, FW_OP_ADD, r->samples, dims);
    runs.weight = fw_expr_mul(graph->algebra, r->weight, length);
    runs.centre = firsts_along(graph, r->centre, dims);
    runs.spread = r->spread == FW_NONE &&
                          fw_expr_proves_le(graph->algebra, length, fw_expr_int(graph->algebra, MIN_RUN))
                      ? spread_in_one_pass(r, &runs, dims)
                      : fw_reduce(graph, FW_OP_ADD, squares_about(r, means_of(&runs)), dims);
    runs.x = squares_about(&runs, runs.centre);
    *r = runs;
}

// The first stage takes a run, and the dimensions of `inner`, which lie within the cut one.
static fw_value reduce_in_runs(const reduction *r, int dim, fw_expr length, uint32_t inner) {
    fw_graph *graph = r->graph;
    fw_algebra *algebra = graph->algebra;
    fw_dims shape = fw_shape_of(graph, r->x);
    fw_expr runs = fw_expr_div(algebra, shape.at[dim], length);
    uint32_t first = inner >> dim << (dim + 1);
    reduction next = *r;
    next.dims = ((r->dims & ((2U << dim) - 1)) | r->dims >> dim << (dim + 1)) & ~first;
    fw_value *parts[] = {&next.x, &next.samples, &next.centre, &next.spread};
    for (size_t n = 0; n < FW_COUNT(parts); n++) {
        *parts[n] = *parts[n] == FW_NONE ? FW_NONE : in_runs(graph, *parts[n], dim, runs, length);
    }
    if (r->samples == FW_NONE) {
        next.x = fw_reduce(graph, r->combine, next.x, first);
    } else {
        sum_deviations(&next, first);
    }
    bool has_many = r->traits->many_partials && fw_count_of(graph, next.x) >= r->traits->many_partials;
    fw_value total = has_many && is_long(graph, next.x, next.dims) ? split(&next) : FW_NONE;
    if (total == FW_NONE) {
        // Where launches are cheap, a short dimension within the runs waits for a stage of its own.
        uint32_t last = r->traits->many_partials ? 0 : (r->dims & ~inner) << 1;
        total = fw_reduce(graph, r->combine, next.x, next.dims & ~last);
        total = last ? fw_reduce(graph, r->combine, total, last) : total;
    }
    total = fw_reshape(graph, total, reduced_shape(shape, r->dims));
    fw_expr covered = fw_expr_mul(algebra, runs, length);
    if (covered == shape.at[dim]) {
        return total;
    }
    fw_value rest = fw_slice(graph, r->x, dim, covered, fw_expr_mod(algebra, shape.at[dim], length));
    return fw_binary(graph, r->combine, total, fw_reduce(graph, r->combine, rest, r->dims));
}

// Cuts the innermost of these dimensions that makes runs of about the wanted length.
static fw_value cut_into_runs(const reduction *r, uint32_t dims, int64_t wanted) {
    fw_algebra *algebra = r->graph->algebra;
    fw_dims shape = fw_shape_of(r->graph, r->x);
    for (int dim = shape.rank - 1; dim >= 0; dim--) {
        int64_t size = dims >> dim & 1 ? fw_expr_hint(algebra, shape.at[dim]) : 1;
        if (size >= 2 * wanted) {
            return reduce_in_runs(r, dim, fw_expr_int(algebra, run_length(algebra, shape.at[dim], wanted)),
                                  dims);
        }
        wanted = FW_MAX(wanted / size, 1);
    }
    return FW_NONE;
}

static fw_value split(const reduction *r) {
    fw_graph *graph = r->graph;
    fw_dims shape = fw_shape_of(graph, r->x);
    int last = shape.rank - 1;
    int64_t inner = 1;
    for (; last >= 0 && (r->dims >> last & 1 || shape.at[last] == FW_ONE); last--) {
        inner *= fw_expr_hint(graph->algebra, shape.at[last]);
    }
    if (inner == 1) { // Across rows that are neighbours in memory, a vector of them is one piece of work.
        return cut_into_runs(r, r->dims, MIN_RUN);
    }
    uint32_t outer = r->dims & ((1U << (last + 1)) - 1);
    if (outer && inner < MIN_RUN) { // As for groups of channels that come last.
        fw_value total = cut_into_runs(r, outer, MIN_RUN);
        return total != FW_NONE ? total
                                : fw_reduce(graph, r->combine, fw_reduce(graph, r->combine, r->x, outer),
                                            r->dims & ~outer);
    }
    return fw_dims_hint(graph->algebra, reduced_shape(shape, r->dims)) < r->traits->parallel_rows
               ? cut_into_runs(r, r->dims, GOOD_RUN)
               : FW_NONE;
}

// If a node sums the squares of a difference from what is the same for all its terms, that difference.
static const fw_node *deviation_of(const fw_graph *graph, const fw_node *node) {
    const fw_node *square = fw_node_of(graph, node->operands[0]);
    if (node->combine != FW_OP_ADD || !fw_is_float(node->dtype) || square->op != FW_OP_MUL ||
        square->operands[0] != square->operands[1] ||
        fw_node_of(graph, square->operands[0])->op != FW_OP_SUB) {
        return NULL;
    }
    const fw_node *difference = fw_node_of(graph, square->operands[0]);
    const fw_node *centre = fw_node_of(graph, difference->operands[1]);
    return fw_is_plain_view(centre) && !(fw_dims_variables(graph->algebra, centre->map) & node->reduced_dims)
               ? difference
               : NULL;
}

// Whether such a difference is from the sum of its own terms, scaled. An infinity among those then gives NaN,
// as it does in stages. About any other centre it must give infinity.
static bool is_variance(const fw_graph *graph, const fw_node *node) {
    const fw_node *difference = deviation_of(graph, node);
    const fw_node *sum = difference ? fw_node_of(graph, difference->operands[1]) : node;
    while (fw_is_plain_view(sum) || sum->op == FW_OP_MUL || sum->op == FW_OP_DIV) {
        sum = fw_node_of(graph, sum->operands[0]);
    }
    return difference && sum->op == FW_OP_REDUCE && sum->combine == FW_OP_ADD &&
           sum->operands[0] == difference->operands[0] && sum->reduced_dims == node->reduced_dims;
}

// Takes the pixels of all the images as one dimension, if only channels come after them, and they make whole
// runs. The runs are then rows of the matmul or convolution before, whose epilogue can be the first stage.
static void join_rows(reduction *r) {
    fw_algebra *algebra = r->graph->algebra;
    fw_dims shape = fw_shape_of(r->graph, r->x);
    int kept = 0;
    while (kept < shape.rank && (r->dims >> kept & 1 || shape.at[kept] == FW_ONE)) {
        kept++;
    }
    fw_expr rows = fw_dims_product(algebra, fw_dims_range(shape, 0, kept));
    if (kept == shape.rank || r->dims >> kept ||
        fw_expr_exact_div(algebra, rows, fw_expr_int(algebra, MIN_RUN)) == FW_NONE) {
        return;
    }
    shape = fw_dims_insert(algebra, fw_dims_range(shape, kept, shape.rank), 0, rows);
    fw_value *parts[] = {&r->x, &r->samples, &r->centre};
    for (size_t n = 0; n < FW_COUNT(parts); n++) {
        *parts[n] = *parts[n] == FW_NONE ? FW_NONE : fw_reshape(r->graph, *parts[n], shape);
    }
    r->dims = 1;
}

fw_value fw_split_reduction(const fw_rewriter *at, const fw_node *node) {
    fw_graph *graph = at->graph;
    if (node->op != FW_OP_REDUCE || fw_count_of(graph, node->operands[0]) < at->traits->parallel_elements ||
        !is_long(graph, node->operands[0], node->reduced_dims)) {
        return FW_NONE;
    }
    fw_order order = fw_source_order(at, fw_node_of(at->source, at->value)->operands[0]);
    fw_order back = order;
    reduction r = {graph, at->traits, node->combine, fw_permute(graph, node->operands[0], order),
                   0,     FW_NONE,    FW_NONE,       FW_NONE,
                   FW_ONE};
    for (int dim = 0; dim < node->shape.rank; dim++) {
        r.dims |= (node->reduced_dims >> order.at[dim] & 1) << dim;
        back.at[order.at[dim]] = (uint8_t)dim;
    }
    const fw_node *deviation = at->traits->keeps_loads && fw_is_enabled(at->settings, "merge_moments") &&
                                       is_variance(at->source, fw_node_of(at->source, at->value))
                                   ? deviation_of(graph, node)
                                   : NULL;
    if (deviation) {
        fw_value centre = deviation->operands[1];
        r.samples = fw_permute(graph, deviation->operands[0], order);
        r.centre = fw_permute(graph, centre, order);
    }
    fw_dims shape = reduced_shape(fw_shape_of(graph, r.x), r.dims);
    if (at->traits->tensor_cores) {
        join_rows(&r);
    }
    fw_value total = split(&r);
    return total == FW_NONE ? FW_NONE : fw_permute(graph, fw_reshape(graph, total, shape), back);
}

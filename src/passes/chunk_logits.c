// Computes the logits of a vocabulary, and all that is as large as they, one chunk at a time.
//
// A value is wide if it follows from the logits element by element. A sink reads a wide value and is small: a
// sum along the classes, the target's score, or a matmul. Each sink is put together from one part for each
// chunk.
//
// A forward or a backward half is cut by itself, and each computes the logits. In a whole training step, a
// chunk of rows goes all the way from its logits to its gradients, so they are computed once.
//
// Tensor cores need aligned rows, which a vocabulary such as 50,257 does not give. Chunks then have a few
// more classes, whose weights repeat the last one's, and which no sink counts.
#include "graph/routines/matmul.h"
#include "passes/rewrite.h"

enum { CHUNK_BYTES = 48 << 20, MOST_CHUNKS = 16, MULTIPLE = 64, MOST_LOGITS = 8, DEEPEST_SEARCH = 24 };

// With fewer rows, tensor cores would wait for the weights, which each chunk reads anew.
enum { FEWEST_ROWS = 512, ALIGNED_HALVES = 8 };

// A chunk of rows makes a whole gradient of the weights, so it should be several times as large as they.
enum { ROWS_PER_DEPTH = 4 };

static int64_t chunks_in(const fw_graph *graph, fw_value value) {
    return (fw_count_of(graph, value) - 1) / (CHUNK_BYTES / fw_dtype_bytes(fw_dtype_of(graph, value))) + 1;
}

bool *fw_find_logits(const fw_graph *graph) {
    uint8_t *nearness = FW_NEW(graph->context, uint8_t, graph->nodes.count); // To a softmax.
    bool *is_logits = FW_NEW(graph->context, bool, graph->nodes.count);
    for (fw_value value = graph->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(graph, value);
        // The largest magnitude of a row is no part of a softmax. It gives the row's scale in FP8.
        if (node->op == FW_OP_REDUCE && node->combine == FW_OP_MAX &&
            node->reduced_dims << 1 == 1U << node->shape.rank &&
            fw_node_of(graph, node->operands[0])->op != FW_OP_ABS) {
            nearness[node->operands[0]] = DEEPEST_SEARCH;
        }
        for (uint32_t i = 0; nearness[value] && fw_is_inlinable(node) && i < node->operand_count; i++) {
            nearness[node->operands[i]] = FW_MAX(nearness[node->operands[i]], nearness[value] - 1);
        }
        is_logits[value] = node->op == FW_OP_MATMUL && (nearness[value] || node->flags & FW_MATMUL_LOGITS) &&
                           !(node->flags & FW_MATMUL_CHUNK) && node->shape.at[0] == FW_ONE &&
                           chunks_in(graph, value) > 1 &&
                           fw_expr_hint(graph->algebra, node->shape.at[2]) >
                               2 * fw_expr_hint(graph->algebra, fw_shape_of(graph, node->operands[0]).at[2]);
    }
    return is_logits;
}

typedef struct {
    const fw_graph *source;
    fw_graph *graph;
    fw_algebra *algebra;
    fw_value logits, *copies;
    fw_expr classes, padded; // How many there are, and how many a chunk of rows has room for.
    bool has_gradients;      // The chunks are to serve both passes.
    bool has_tensor_cores;
    int64_t chunks;
    bool *depends, *is_wide;
    fw_ids sinks;
    bool sums_rows; // A sink does, for the gradient of the weights.
    int cut;        // 0 if a chunk has some of the rows, and 1 if it has some of the classes.
    fw_map known;
    bool has_failed;
} cutter;

static fw_value block(cutter *c, fw_value value, fw_dims shape, fw_dims map);

static fw_value give_up(cutter *c, const fw_node *node, fw_dims shape) {
    c->has_failed = true;
    return fw_undefined(c->graph, node->dtype, node->device, shape);
}

// Keeps an index inside a shape, where padding may have taken it outside.
static fw_dims clamped(const cutter *c, fw_dims index, fw_dims shape) {
    for (int dim = 0; c->padded != c->classes && dim < index.rank; dim++) {
        fw_expr last = fw_expr_offset(c->algebra, shape.at[dim], -1);
        index.at[dim] = fw_expr_max(c->algebra, fw_expr_min(c->algebra, index.at[dim], last), FW_ZERO);
    }
    return index;
}

// An operand of a matmul with its classes padded. Both passes get the same copy, however they turn it.
static fw_value padded_operand(const cutter *c, fw_value value, int dim) {
    fw_graph *graph = c->graph;
    if (c->padded == c->classes) {
        return value;
    }
    int outer = FW_MIN(dim, 1);
    fw_value turned = fw_transpose(graph, value, outer, dim);
    fw_dims shape = fw_dims_with(fw_shape_of(graph, turned), outer, c->padded);
    fw_value longer = fw_view(graph, turned, shape,
                              clamped(c, fw_dims_index(c->algebra, shape), fw_shape_of(graph, turned)));
    fw_value copy = fw_pin(graph, longer, fw_dense_strides(c->algebra, shape, fw_row_major()), FW_INNER_PIN);
    return fw_transpose(graph, copy, outer, dim);
}

// A block whose classes begin at `start`, with the padding set to what changes no result of `combine`.
static fw_value without_padding(const cutter *c, fw_value block, fw_expr start, fw_op combine) {
    fw_graph *graph = c->graph;
    fw_node node = *fw_node_of(graph, block);
    if (c->padded == c->classes) {
        return block;
    }
    fw_expr position = fw_expr_add(c->algebra, fw_dims_index(c->algebra, node.shape).at[1], start);
    fw_value positions = fw_iota(graph, node.device, node.shape, position);
    fw_value is_class = fw_binary(graph, FW_OP_LT, positions, fw_size(graph, positions, c->classes));
    fw_value wide = fw_widen(graph, block);
    fw_dtype dtype = fw_dtype_of(graph, wide);
    fw_value neutral = fw_constant(graph, dtype, node.device, node.shape, fw_scalar_identity(combine, dtype));
    return fw_narrow(graph, fw_select(graph, is_class, wide, neutral), node.dtype);
}

static fw_value block_of_logits(cutter *c, const fw_node *node, fw_dims shape, fw_dims map) {
    fw_algebra *algebra = c->algebra;
    if (fw_expr_variables(algebra, map.at[1]) & ~UINT64_C(1) ||
        fw_expr_variables(algebra, map.at[2]) & ~UINT64_C(2)) {
        return give_up(c, node, shape);
    }
    fw_expr depth = fw_shape_of(c->source, node->operands[0]).at[2];
    fw_dims sides[] = {FW_DIMS(FW_ONE, shape.at[0], depth), FW_DIMS(FW_ONE, depth, shape.at[1]),
                       FW_DIMS(shape.at[1])};
    fw_value operands[3] = {FW_NONE, FW_NONE, FW_NONE};
    for (uint32_t i = 0; i < node->operand_count; i++) {
        fw_dims index = fw_dims_index(algebra, sides[i]);
        int dim = i == 2 ? 0 : 1 + (int)i;
        index.at[dim] =
            fw_expr_substitute(algebra, map.at[i ? 2 : 1], (fw_expr[]){index.at[dim], index.at[dim]}, 2);
        fw_value whole = c->copies[node->operands[i]];
        whole = i ? padded_operand(c, whole, i == 1 ? 2 : 0) : whole;
        operands[i] = fw_view(c->graph, whole, sides[i], clamped(c, index, fw_shape_of(c->graph, whole)));
    }
    if (c->has_gradients) { // No kernel spans the start of a backward pass, so that must be here.
        c->graph->origin = fw_node_of(c->source, FW_LAST(c->sinks))->origin;
    }
    uint32_t flags = (node->flags & ~(uint32_t)FW_MATMUL_LOGITS) | FW_MATMUL_CHUNK;
    return fw_reshape(c->graph, fw_matmul(c->graph, operands[0], operands[1], operands[2], flags), shape);
}

// All the classes of the rows that a map names. Its last entry does not matter.
static fw_value whole_rows(cutter *c, fw_value value, fw_expr rows, fw_dims map) {
    const fw_node *node = fw_node_of(c->source, value);
    fw_dims shape = FW_DIMS(rows, c->padded);
    int last = node->shape.rank - 1;
    if (c->cut || last < 0 || node->shape.at[last] != c->classes ||
        fw_dims_variables(c->algebra, fw_dims_range(map, 0, last)) & ~UINT64_C(1)) {
        return give_up(c, node, shape);
    }
    return block(c, value, shape, fw_dims_with(map, last, fw_dims_index(c->algebra, shape).at[1]));
}

static fw_value build_block(cutter *c, fw_value value, fw_dims shape, fw_dims map) {
    fw_graph *graph = c->graph;
    fw_node node = *fw_node_of(c->source, value);
    fw_dims inner = fw_dims_substitute(c->algebra, node.map, map.at, (uint32_t)map.rank);
    if (value == c->logits) {
        return block_of_logits(c, &node, shape, map);
    }
    if (fw_is_plain_view(&node)) {
        return block(c, node.operands[0], shape, inner);
    }
    if (fw_is_pointwise(node.op)) {
        fw_value operands[3];
        for (uint32_t i = 0; i < node.operand_count; i++) {
            operands[i] = block(c, node.operands[i], shape, map);
        }
        node.operands = operands;
        node.shape = shape;
        graph->origin = node.origin;
        return fw_build(graph, node);
    }
    if (node.op == FW_OP_REDUCE && node.reduced_dims << 1 == 1U << node.shape.rank) {
        fw_value rows = whole_rows(c, node.operands[0], shape.at[0], map);
        rows = without_padding(c, rows, FW_ZERO, node.combine);
        return fw_broadcast(graph, fw_reduce(graph, node.combine, rows, 1U << 1), shape);
    }
    fw_expr chosen = fw_indirect(graph, 0, c->classes);
    if (node.op == FW_OP_VIEW && node.operand_count == 2 && inner.rank &&
        inner.at[inner.rank - 1] == chosen) {
        fw_value rows = whole_rows(c, node.operands[0], shape.at[0], inner);
        fw_value index = block(c, node.operands[1], shape, map);
        return fw_gather(graph, rows, shape, FW_DIMS(fw_dims_index(c->algebra, shape).at[0], chosen), &index,
                         1);
    }
    return give_up(c, &node, shape);
}

// The matrix whose elements are those of a value of the source at `map`.
static fw_value block(cutter *c, fw_value value, fw_dims shape, fw_dims map) {
    const fw_node *node = fw_node_of(c->source, value);
    bool is_large =
        fw_is_pointwise(node->op) && fw_count_of(c->source, value) > fw_count_of(c->source, c->logits) / 2;
    if (!c->depends[value] && !is_large) {
        return fw_view(c->graph, c->copies[value], shape, clamped(c, map, node->shape));
    }
    fw_expr key[3 + FW_MAX_RANK] = {value, shape.at[0], shape.at[1]};
    for (int dim = 0; dim < map.rank; dim++) {
        key[3 + dim] = map.at[dim];
    }
    uint32_t *known = fw_map_slot(c->graph->context, &c->known, key, sizeof key);
    if (*known == FW_NONE) {
        *known = build_block(c, value, shape, map);
    }
    return *known;
}

typedef struct {
    fw_expr start, length;
} range;

static range range_of(const cutter *c, fw_expr extent, int64_t chunk) {
    fw_algebra *algebra = c->algebra;
    fw_expr size = fw_expr_scale(
        algebra, fw_expr_ceil_div(algebra, extent, fw_expr_int(algebra, c->chunks * MULTIPLE)), MULTIPLE);
    fw_expr start = fw_expr_min(algebra, fw_expr_scale(algebra, size, chunk), extent);
    return (range){start, fw_expr_min(algebra, size, fw_expr_sub(algebra, extent, start))};
}

// The chunk of a value whose classes are along `dim`, with its other dimensions as the rows.
static fw_value chunk_of(cutter *c, fw_value value, int dim, int64_t chunk, range *covered) {
    fw_algebra *algebra = c->algebra;
    fw_dims others = fw_dims_remove(fw_shape_of(c->source, value), dim);
    fw_dims shape = FW_DIMS(fw_dims_product(algebra, others), fw_shape_of(c->source, value).at[dim]);
    shape.at[1] = shape.at[1] == c->classes ? c->padded : shape.at[1];
    *covered = range_of(c, shape.at[c->cut], chunk);
    shape.at[c->cut] = covered->length;
    fw_dims index = fw_dims_index(algebra, shape);
    index.at[c->cut] = fw_expr_add(algebra, index.at[c->cut], covered->start);
    return block(c, value, shape,
                 fw_dims_insert(algebra, fw_unflatten(algebra, index.at[0], others, fw_row_major()), dim,
                                index.at[1]));
}

static fw_value put_part(cutter *c, fw_value whole, fw_dims shape, fw_value part, int dim, range covered) {
    const fw_node *node = fw_node_of(c->graph, part);
    whole = whole == FW_NONE ? fw_undefined(c->graph, node->dtype, node->device, shape) : whole;
    return fw_put_piece(c->graph, whole, part, dim, covered.start);
}

static fw_value add_part(cutter *c, fw_op combine, fw_value whole, fw_value part) {
    part = fw_widen(c->graph, part);
    return whole == FW_NONE ? part : fw_binary(c->graph, combine, whole, part);
}

// Which dimension of a matmul's wide operand has the classes, and which operand that is.
static int classes_in_matmul(const cutter *c, const fw_node *matmul, uint32_t *side) {
    *side = c->is_wide[matmul->operands[1]];
    return fw_shape_of(c->source, matmul->operands[*side]).at[2] == c->classes ? 2 : 1;
}

static fw_value extend_matmul(cutter *c, const fw_node *node, fw_value whole, int64_t chunk) {
    fw_graph *graph = c->graph;
    uint32_t side = 0;
    int dim = classes_in_matmul(c, node, &side);
    if (node->operand_count > 2 || node->shape.at[0] != FW_ONE || c->depends[node->operands[1 - side]] ||
        fw_shape_of(c->source, node->operands[side]).at[dim] != c->classes) {
        return give_up(c, node, node->shape);
    }
    range covered;
    fw_value wide = chunk_of(c, node->operands[side], dim, chunk, &covered);
    wide = without_padding(c, wide, c->cut ? covered.start : FW_ZERO, FW_OP_ADD);
    fw_value operands[2];
    wide = fw_reshape(graph, wide, fw_dims_insert(c->algebra, fw_shape_of(graph, wide), 0, FW_ONE));
    operands[side] = dim == 2 ? wide : fw_transpose(graph, wide, 1, 2);
    int cut = c->cut ? dim : 3 - dim;
    bool is_summed = cut == 2 - (int)side;
    fw_value other = c->copies[node->operands[1 - side]];
    bool sums_classes = dim == 2 - (int)side;
    other = sums_classes ? padded_operand(c, other, 3 - dim) : other;
    operands[1 - side] = is_summed ? fw_slice(graph, other, 3 - cut, covered.start, covered.length) : other;
    fw_value part = fw_matmul(graph, operands[0], operands[1], FW_NONE, node->flags);
    fw_dims shape = sums_classes ? node->shape : fw_dims_with(node->shape, dim, c->padded);
    return is_summed ? add_part(c, FW_OP_ADD, whole, part) : put_part(c, whole, shape, part, cut, covered);
}

// Adds a chunk's part to what the earlier ones gave of a sink.
static fw_value extend(cutter *c, fw_value sink, fw_value whole, int64_t chunk) {
    const fw_node *node = fw_node_of(c->source, sink);
    int last = node->shape.rank - 1;
    range covered;
    if (node->op == FW_OP_MATMUL) {
        return extend_matmul(c, node, whole, chunk);
    }
    if (last >= 0 && node->shape.at[last] == FW_ONE && !c->cut) {
        fw_value part = chunk_of(c, sink, last, chunk, &covered);
        return put_part(c, whole, FW_DIMS(fw_dims_product(c->algebra, node->shape), FW_ONE), part, 0,
                        covered);
    }
    if (node->op != FW_OP_REDUCE || fw_dims_product(c->algebra, node->shape) != c->classes ||
        node->shape.at[last] != c->classes) {
        return give_up(c, node, node->shape);
    }
    fw_value part =
        fw_reduce(c->graph, node->combine, chunk_of(c, node->operands[0], last, chunk, &covered), 1);
    return c->cut ? put_part(c, whole, FW_DIMS(FW_ONE, c->padded), part, 1, covered)
                  : add_part(c, node->combine, whole, part);
}

// False if the program keeps something wide, or the host comes between.
static bool find_sinks(cutter *c, const bool *live) {
    const fw_graph *source = c->source;
    c->depends[c->logits] = c->is_wide[c->logits] = true;
    fw_value first_call = FW_NONE;
    for (fw_value value = c->logits + 1; value < source->nodes.count; value++) {
        const fw_node *node = fw_node_of(source, value);
        bool reads_wide = false;
        for (uint32_t i = 0; i < node->operand_count; i++) {
            c->depends[value] |= c->depends[node->operands[i]];
            reads_wide |= live[value] && c->is_wide[node->operands[i]];
        }
        first_call = node->op == FW_OP_CALL && live[value] && c->depends[value] ? FW_MIN(first_call, value)
                                                                                : first_call;
        c->is_wide[value] = reads_wide && fw_is_inlinable(node) &&
                            fw_count_of(source, value) > fw_count_of(source, c->logits) / 4;
        if (!reads_wide || c->is_wide[value]) {
            continue;
        }
        if (value > first_call ||
            (node->op != FW_OP_MATMUL && node->op != FW_OP_REDUCE && node->op != FW_OP_VIEW)) {
            return false;
        }
        uint32_t side = 0;
        c->sums_rows |= node->op == FW_OP_MATMUL && classes_in_matmul(c, node, &side) == 1 + (int)side;
        FW_PUSH(source->context, c->sinks, value);
    }
    for (uint32_t n = 0; n < source->updates.count; n++) {
        c->sinks.count *= !c->is_wide[source->updates.at[n].value];
    }
    return c->sinks.count;
}

static int64_t count_chunks(const cutter *c) {
    const fw_node *logits = fw_node_of(c->source, c->logits);
    int64_t depth = fw_expr_hint(c->algebra, fw_shape_of(c->source, logits->operands[0]).at[2]);
    int64_t fewest_rows =
        FW_MAX(c->has_tensor_cores ? FEWEST_ROWS : 1, c->sums_rows * ROWS_PER_DEPTH * depth);
    int64_t most = c->cut ? MOST_CHUNKS : fw_expr_hint(c->algebra, logits->shape.at[1]) / fewest_rows;
    return FW_MAX(FW_MIN(chunks_in(c->source, c->logits), FW_MIN(most, MOST_CHUNKS)), 1);
}

// A sink from its parts, without their padding.
static fw_value finish_sink(const cutter *c, const fw_node *sink, fw_value whole) {
    for (int dim = 0; c->padded != c->classes && dim < fw_shape_of(c->graph, whole).rank; dim++) {
        bool is_padded = sink->op == FW_OP_MATMUL
                             ? sink->shape.at[dim] == c->classes
                             : dim == 1 && fw_shape_of(c->graph, whole).at[1] == c->padded;
        whole = is_padded ? fw_slice(c->graph, whole, dim, FW_ZERO, c->classes) : whole;
    }
    return fw_reshape(c->graph, fw_narrow(c->graph, whole, sink->dtype), sink->shape);
}

static uint32_t passes_before(const fw_graph *graph, const fw_node *node) {
    return node->origin == FW_NONE ? 0 : graph->origins.at[node->origin].passes;
}

// It takes a cutter with only its source and its options set. NULL if it cannot be done.
static const fw_graph *cut(cutter c) {
    const fw_graph *source = c.source;
    fw_context *context = source->context;
    uint32_t count = source->nodes.count;
    const bool *live = fw_graph_live(source);
    fw_dims shape = fw_shape_of(source, c.logits);
    c.copies = fw_ids_none(context, count);
    c.depends = FW_NEW(context, bool, count);
    c.is_wide = FW_NEW(context, bool, count);
    if (!live[c.logits] || shape.at[1] == shape.at[2] || !find_sinks(&c, live)) {
        return NULL;
    }
    const fw_node *last = fw_node_of(source, FW_LAST(c.sinks));
    if (c.has_gradients &&
        passes_before(source, last) == passes_before(source, fw_node_of(source, c.logits))) {
        return NULL;
    }
    c.cut = c.sums_rows && !c.has_gradients;
    c.chunks = count_chunks(&c);
    c.graph = fw_graph_like(source);
    for (fw_value value = 0; value < FW_LAST(c.sinks); value++) {
        c.copies[value] = c.depends[value] ? FW_NONE : fw_copy_node(c.graph, source, value, c.copies);
    }
    fw_value *wholes = fw_ids_none(context, c.sinks.count);
    for (int64_t chunk = 0; chunk < c.chunks; chunk++) {
        for (uint32_t n = 0; n < c.sinks.count; n++) {
            wholes[n] = extend(&c, c.sinks.at[n], wholes[n], chunk);
            if (c.has_failed) {
                return NULL;
            }
        }
    }
    for (uint32_t n = 0; n < c.sinks.count; n++) {
        c.copies[c.sinks.at[n]] = finish_sink(&c, fw_node_of(source, c.sinks.at[n]), wholes[n]);
    }
    for (fw_value value = c.logits; value < count; value++) {
        if (c.copies[value] == FW_NONE) {
            c.copies[value] = fw_copy_node(c.graph, source, value, c.copies);
        }
    }
    fw_copy_interface(c.graph, source, c.copies);
    return fw_rewrite(c.graph, NULL, NULL);
}

static const fw_graph *cut_logits(const fw_graph *source, fw_value logits, const fw_settings *settings,
                                  bool has_gradients) {
    const fw_node *node = fw_node_of(source, logits);
    cutter c = {.source = source,
                .algebra = source->algebra,
                .logits = logits,
                .classes = node->shape.at[2],
                .padded = node->shape.at[2],
                .has_gradients = has_gradients,
                .has_tensor_cores = settings->traits[node->device]->tensor_cores && fw_is_half(node->dtype)};
    int64_t classes = 0;
    const fw_graph *result = NULL;
    if (c.has_tensor_cores && fw_expr_is_int(c.algebra, c.classes, &classes) && classes % ALIGNED_HALVES) {
        cutter wider = c;
        wider.padded = fw_expr_int(c.algebra, (classes / MULTIPLE + 1) * MULTIPLE);
        result = cut(wider);
    }
    return result ? result : cut(c);
}

fw_value fw_mark_logits(fw_graph *graph, fw_value matmul) {
    fw_node marked = *fw_node_of(graph, matmul);
    marked.flags |= FW_MATMUL_LOGITS;
    return fw_graph_add(graph, marked);
}

// A node of an earlier form of the graph, or FW_NONE.
static fw_value find_again(const fw_graph *graph, const fw_node *old) {
    for (fw_value value = graph->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(graph, value);
        if (node->op == old->op && node->origin == old->origin && node->flags == old->flags &&
            fw_dims_equal(node->shape, old->shape)) {
            return value;
        }
    }
    return FW_NONE;
}

// Only the last logits are cut, but in a training step, which has them once in each of its passes.
static const fw_graph *cut_all(const fw_graph *graph, const fw_settings *settings, bool has_gradients) {
    const bool *is_logits = fw_find_logits(graph);
    const fw_graph *result = graph;
    for (fw_value value = graph->nodes.count, failures = 0; value-- > 0 && failures < MOST_LOGITS;) {
        if (is_logits[value] && (result == graph || settings->is_training_step)) {
            fw_value logits = result == graph ? value : find_again(result, fw_node_of(graph, value));
            const fw_graph *chunked =
                logits == FW_NONE ? NULL : cut_logits(result, logits, settings, has_gradients);
            failures += !chunked;
            result = chunked ? chunked : result;
        }
    }
    return result;
}

const fw_graph *fw_chunk_logits(const fw_graph *graph, const fw_settings *settings) {
    return cut_all(graph, settings, false);
}

// The parts of the weights' gradient take memory, which a budget says is short.
const fw_graph *fw_chunk_logits_with_gradients(const fw_graph *step, const fw_settings *settings) {
    bool is_wanted = fw_is_enabled(settings, "chunk_logits") && settings->spared_memory == 0;
    return is_wanted ? cut_all(step, settings, true) : step;
}

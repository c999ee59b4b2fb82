// Chooses which inlinable values to store, and which to compute again wherever they are used. It walks the
// graph once, adding up what one element costs to compute from stored values. A value is stored if that cost
// is large, or if it is modest and would be paid many times: by several users, or under a broadcast.
//
// Storing too much costs little: if all its users end up in one kernel, a value never reaches memory.
#include "graph/orders.h"
#include "graph/routine.h"
#include "kernel/stages.h"

#include <math.h>

enum { LONG_ROW = 256, LONG_GATHER = 1 << 14 };
enum { ROW_COST = 4, MANY_USES = 4, TINY = 16 }; // A tiny value is not worth a launch, however it is shared.
enum { SHARED_COST = 10, REPEATED_COST = 24, MAX_COST = 600, MAX_DEPTH = 64, MANY = FW_NONE - 1 };

// On a GPU, this much arithmetic takes less time than storing an element of a large tensor and loading it
// again.
enum { RECOMPUTED_COST = 48, LARGE_IN_SMALL_KERNELS = 8 };

// What lies inside a routine's inlined operands is as large as its scores, and slow to load.
enum { INLINED_COST = 48, LARGEST_INSIDE_ROUTINE = 1 << 26 };

// What computing one element of a value on the spot takes.
typedef struct {
    uint32_t cost, depth;
    fw_value source; // The one stored value of its own size that it reads, or FW_NONE, or MANY.
    bool reads_parameter;
} inline_cost;

typedef struct {
    const fw_schedule *schedule;
    const fw_graph *graph;
    bool *is_stored;
    inline_cost *costs;
    const uint8_t *innermost;
    const bool *is_inside_routine;
} chooser;

static bool is_inlined(const chooser *choice, fw_value value) {
    return fw_is_inlinable(fw_node_of(choice->graph, value)) && !choice->is_stored[value] &&
           choice->schedule->places[value].buffer == FW_NONE;
}

// For each value, the job or view through which all its uses go, or MANY. It may look through views.
static fw_value *find_sole_users(const chooser *choice, bool passes_views) {
    const fw_graph *graph = choice->graph;
    fw_value *sole_users = fw_ids_none(graph->context, graph->nodes.count);
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        sole_users[graph->updates.at[n].value] = MANY;
    }
    for (fw_value value = graph->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(graph, value);
        bool passes_on = is_inlined(choice, value) && (node->op != FW_OP_VIEW || passes_views) &&
                         sole_users[value] != MANY;
        fw_value user = passes_on ? sole_users[value] : value;
        for (uint32_t i = 0; i < node->operand_count; i++) {
            fw_value *known = &sole_users[node->operands[i]];
            // Segments that share their rows each take other ones.
            bool is_shared = node->op == FW_OP_SEGMENTS && i == 0;
            *known = *known == FW_NONE || *known == user || is_shared ? user : MANY;
        }
    }
    return sole_users;
}

// For each view, the dimension that runs along memory in whatever reads it.
static uint8_t *find_innermost(const fw_graph *graph) {
    const fw_order *natural = fw_natural_orders(graph);
    uint8_t *innermost = FW_NEW(graph->context, uint8_t, graph->nodes.count);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        int last = FW_MAX(node->shape.rank - 1, 0);
        innermost[value] = (uint8_t)last;
        while (last > 0 && node->shape.at[natural[value].at[last]] == FW_ONE) {
            last--;
        }
        for (uint32_t i = 0; fw_is_pointwise(node->op) && i < node->operand_count; i++) {
            innermost[node->operands[i]] = natural[value].at[last];
        }
    }
    return innermost;
}

// Marks what the inlined operands of routines are computed from, as far as that is as large as one of their
// matrices.
static bool *find_inside_routines(const fw_graph *graph) {
    int64_t *matrices = FW_NEW(graph->context, int64_t, graph->nodes.count);
    bool *is_inside = FW_NEW(graph->context, bool, graph->nodes.count);
    for (fw_value value = graph->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(graph, value);
        is_inside[value] =
            matrices[value] && fw_is_inlinable(node) && fw_count_of(graph, value) >= matrices[value];
        for (uint32_t i = 0; i < node->operand_count; i++) {
            fw_value x = node->operands[i];
            if (fw_inlines_operand(node, i)) {
                fw_dims shape = fw_shape_of(graph, x);
                matrices[x] =
                    FW_MAX(fw_dims_hint(graph->algebra, fw_dims_range(shape, shape.rank - 2, shape.rank)), 1);
            } else if (is_inside[value]) {
                matrices[x] = matrices[value];
            }
        }
    }
    return is_inside;
}

static bool varies_along_rows(const chooser *choice, fw_value view) {
    return fw_dims_variables(choice->graph->algebra, fw_node_of(choice->graph, view)->map) >>
               choice->innermost[view] &
           1;
}

// Whether a matmul's epilogue could compute a value, and store it in place of its own result.
static bool suits_epilogue(const chooser *choice, fw_value value) {
    const fw_graph *graph = choice->graph;
    fw_value source = choice->costs[value].source;
    if (source >= MANY || !fw_is_product(fw_node_of(graph, source)->op) ||
        fw_count_of(graph, source) != fw_count_of(graph, value)) {
        return false;
    }
    fw_matmul_group group = fw_matmul_group_of(graph, fw_node_of(graph, source));
    group.epilogue.has_kernel = true;
    return fw_propose_group(choice->schedule->settings, &group);
}

// The most that an element may cost if a larger view is to compute it at each of its uses.
static uint32_t cost_limit(const chooser *choice, fw_value value) {
    const fw_graph *graph = choice->graph;
    fw_value base = fw_node_of(graph, value)->operands[0];
    const fw_node *node = fw_node_of(graph, base);
    const fw_traits *traits = choice->schedule->settings->traits[node->device];
    if (traits->tensor_cores && suits_epilogue(choice, base)) { // As a batch norm before pooling does.
        return ROW_COST;
    }
    if (fw_count_of(graph, base) * MANY_USES > fw_count_of(graph, value)) {
        return REPEATED_COST;
    }
    // The second stage of a reduction has a small kernel to itself, which can do this once for all.
    const fw_node *total =
        choice->costs[base].source < MANY ? fw_node_of(graph, choice->costs[base].source) : node;
    if (total->op == FW_OP_REDUCE && fw_node_of(graph, total->operands[0])->op == FW_OP_REDUCE) {
        return 1;
    }
    // No loop could share the work of this one. A reduction can do it in its own kernel.
    if (varies_along_rows(choice, value)) {
        fw_value source = choice->costs[base].source;
        return source < MANY && fw_node_of(graph, source)->op == FW_OP_REDUCE ? 1 : ROW_COST;
    }
    if (node->op == FW_OP_VIEW && node->operand_count > 1 &&
        fw_count_of(graph, base) > FW_MAX(traits->small_kernel, LONG_GATHER)) {
        return 0; // Its users then read it in sequence, and need not wait for one miss after another.
    }
    // What a short row shares takes a whole vector for each element, if it is computed on the spot.
    int64_t row = fw_expr_hint(graph->algebra, fw_shape_of(graph, value).at[choice->innermost[value]]);
    return traits->wastes_lanes && row < LONG_ROW ? SHARED_COST : REPEATED_COST;
}

static inline_cost inline_cost_of(const chooser *choice, fw_value value) {
    const fw_node *node = fw_node_of(choice->graph, value);
    inline_cost total = {(uint32_t)fw_op_describe(node->op)->cost +
                             (node->operand_count > 1 && node->op == FW_OP_VIEW),
                         0, FW_NONE, false};
    for (uint32_t i = 0; i < node->operand_count; i++) {
        fw_value x = node->operands[i];
        inline_cost part = is_inlined(choice, x)
                               ? choice->costs[x]
                               : (inline_cost){1, 0, x, fw_node_of(choice->graph, x)->op == FW_OP_PARAMETER};
        if (node->op == FW_OP_VIEW && fw_count_of(choice->graph, x) < fw_count_of(choice->graph, value)) {
            part.source = FW_NONE;
            part.cost = fw_is_plain_view(node) && !varies_along_rows(choice, value)
                            ? (part.cost + 3) / 4
                            : part.cost; // Neighbours share the work.
        }
        total.cost += i && x == node->operands[i - 1] ? 0 : part.cost;
        total.cost = FW_MIN(total.cost, UINT16_MAX);
        total.depth = FW_MAX(total.depth, part.depth + 1);
        total.reads_parameter |= part.reads_parameter;
        if (part.source != FW_NONE) {
            total.source = total.source == FW_NONE || total.source == part.source ? part.source : MANY;
        }
    }
    return total;
}

// Whether it follows from one large tensor that is in memory anyway, as what a backward pass recomputes does.
static bool is_quicker_to_recompute(const chooser *choice, const fw_traits *traits, fw_value value) {
    inline_cost own = choice->costs[value];
    const fw_node *source = own.source < MANY ? fw_node_of(choice->graph, own.source) : NULL;
    return traits->repeats_work && source && fw_op_is(source->op, FW_STRIDED) &&
           own.cost <= RECOMPUTED_COST &&
           fw_dtype_bytes(source->dtype) <= fw_dtype_bytes(fw_dtype_of(choice->graph, value)) &&
           fw_count_of(choice->graph, value) > LARGE_IN_SMALL_KERNELS * traits->small_kernel;
}

static bool may_store(const chooser *choice, fw_value value) {
    inline_cost own = choice->costs[value];
    return !own.reads_parameter &&
           (!choice->is_inside_routine[value] ||
            (own.cost > INLINED_COST && fw_count_of(choice->graph, value) <= LARGEST_INSIDE_ROUTINE));
}

// Stores a value, or what it is a mere view or widening of, where that takes no more bytes.
static void store(chooser *choice, fw_value value) {
    const fw_node *node = fw_node_of(choice->graph, value);
    if (fw_is_plain_view(node) || node->op == FW_OP_CAST) {
        fw_value x = node->operands[0];
        if (is_inlined(choice, x) && fw_count_of(choice->graph, x) <= fw_count_of(choice->graph, value) &&
            fw_dtype_bytes(fw_dtype_of(choice->graph, x)) <= fw_dtype_bytes(node->dtype)) {
            store(choice, x);
            choice->costs[value] = inline_cost_of(choice, value);
            return;
        }
    }
    choice->is_stored[value] = may_store(choice, value);
}

// Marks each value that is only read by reductions, each through a view of a part of its own. A long sum
// leaves such parts when it is cut into runs and a remainder. Nothing is computed twice if each of them
// computes its part.
static bool *find_reduced_in_parts(const fw_graph *graph, const fw_value *sole_users) {
    double *reads = FW_NEW(graph->context, double, graph->nodes.count);
    bool *is_in_parts = FW_NEW(graph->context, bool, graph->nodes.count);
    for (fw_value value = graph->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(graph, value);
        is_in_parts[value] = reads[value] > 0 && reads[value] <= (double)fw_count_of(graph, value);
        bool is_part = fw_is_plain_view(node) && sole_users[value] < MANY &&
                       fw_node_of(graph, sole_users[value])->op == FW_OP_REDUCE;
        for (uint32_t i = 0; i < node->operand_count; i++) {
            reads[node->operands[i]] += is_part ? (double)fw_count_of(graph, value) : INFINITY;
        }
    }
    return is_in_parts;
}

bool *fw_choose_stored(const fw_schedule *schedule) {
    const fw_graph *graph = schedule->graph;
    chooser choice = {schedule,
                      graph,
                      FW_NEW(graph->context, bool, graph->nodes.count),
                      FW_NEW(graph->context, inline_cost, graph->nodes.count),
                      find_innermost(graph),
                      find_inside_routines(graph)};
    const fw_value *sole_users = find_sole_users(&choice, false);
    const fw_value *jobs = find_sole_users(&choice, true);
    const bool *is_in_parts = find_reduced_in_parts(graph, sole_users);
    bool inlines = fw_is_enabled(schedule->settings, "inline");
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        if (!is_inlined(&choice, value)) {
            continue;
        }
        const fw_traits *traits = schedule->settings->traits[node->device];
        if (node->op == FW_OP_VIEW && is_inlined(&choice, node->operands[0]) &&
            fw_count_of(graph, node->operands[0]) < fw_count_of(graph, value)) {
            inline_cost base = choice.costs[node->operands[0]];
            if (base.cost > cost_limit(&choice, value) || (node->operand_count > 1 && base.source == MANY)) {
                store(&choice, node->operands[0]);
            }
        }
        inline_cost own = choice.costs[value] = inline_cost_of(&choice, value);
        // One job may read it at several places, as a rotation does. Storing it would split the kernel.
        bool is_repeated = traits->repeats_work && jobs[value] != MANY && own.source != MANY;
        bool is_costly = own.cost > (is_repeated ? REPEATED_COST : SHARED_COST) &&
                         !is_quicker_to_recompute(&choice, traits, value);
        if (own.cost > MAX_COST || own.depth > MAX_DEPTH || (!inlines && fw_is_pointwise(node->op))) {
            choice.is_stored[value] = may_store(&choice, value);
        } else if (sole_users[value] == MANY && !(traits->inlines_parts && is_in_parts[value]) &&
                   (is_costly ||
                    (own.source == MANY && fw_count_of(graph, value) * TINY > traits->small_kernel))) {
            store(&choice, value);
        }
    }
    return choice.is_stored;
}

// Finds the cheapest set of values from which the backward half of a joint graph can recompute the rest. The
// joint graph has both halves of a training step. Its values become a network whose capacities are the bytes
// that saving them takes, and cut.c finds the minimum cut.
//
// Matmuls and reductions are heavy, and are recomputed only for two reasons. Inside a checkpoint, nothing
// that follows from one can be saved. Under a budget, each has a price in bytes, which the cut weighs against
// what recomputing it saves; the highest price that meets the budget is found by bisection.
#include "passes/saving.h"

#include "graph/orders.h"
#include "graph/routine.h"
#include "passes/cut.h"

#include <math.h>

// The value that ends a longer chain is saved whatever it costs. No flow passes through it, so the cut falls
// into small parts and takes linear time.
enum { LONGEST_RECOMPUTATION = 96 };

// Roughly the traffic to memory that takes as long as starting a kernel.
enum { CPU_LAUNCH_BYTES = 1 << 13, GPU_LAUNCH_BYTES = 1 << 21 };

// A GPU stores so many for nothing, as a batch norm's statistics, where recomputing them takes a launch.
enum { FEW_BYTES = 1 << 14 };

fw_splitter fw_splitter_new(const fw_graph *joint, uint32_t forward_output_count) {
    fw_context *context = joint->context;
    uint32_t count = joint->nodes.count;
    return (fw_splitter){
        .joint = joint,
        .context = context,
        .forward_outputs = forward_output_count,
        .is_late = FW_NEW(context, bool, count),
        .in_forward = FW_NEW(context, bool, count),
        .in_backward = FW_NEW(context, bool, count),
        .needs_copy = FW_NEW(context, bool, count),
        .is_logits = fw_find_logits(joint),
        .is_transient = FW_NEW(context, bool, count),
        .is_boundary = FW_NEW(context, bool, count),
        .orders = fw_natural_orders(joint),
        .pins = fw_ids_none(context, count),
        .result = {.joint = joint},
    };
}

fw_value fw_exposed_by(const fw_graph *graph, const fw_node *pin) {
    bool is_in_order = fw_has_order(graph->algebra, pin->shape, pin->strides, fw_row_major());
    return is_in_order ? fw_before_reshape(graph, pin->operands[0]) : pin->operands[0];
}

const fw_input *fw_kept_input(const fw_graph *joint, fw_value value) {
    const fw_node *node = fw_node_of(joint, value);
    const fw_input *input = node->op == FW_OP_INPUT ? &joint->inputs.at[node->input] : NULL;
    return input && (input->role == FW_INPUT_KEPT_INPUT || input->role == FW_INPUT_KEPT_OUTPUT) ? input
                                                                                                : NULL;
}

bool fw_is_recomputable(const fw_splitter *split, fw_value value) {
    const fw_node *node = fw_node_of(split->joint, value);
    return split->is_logits[value] || (fw_is_inlinable(node) && !fw_op_is(node->op, FW_RANDOM)) ||
           fw_op_is(node->op, FW_RECOMPUTABLE);
}

// Integers, such as the experts that a router picks, must not follow the rounding of a second computation.
static bool is_heavy(const fw_splitter *split, fw_value value) {
    const fw_node *node = fw_node_of(split->joint, value);
    return fw_is_float(node->dtype) && !fw_is_recomputable(split, value) &&
           (fw_is_routine(node->op) || node->op == FW_OP_REDUCE || node->op == FW_OP_SCATTER);
}

static int64_t recomputing_cost(const fw_splitter *split, fw_value value) {
    const fw_graph *graph = split->joint;
    const fw_node *node = fw_node_of(graph, value);
    fw_dims first = fw_shape_of(graph, node->operands[0]);
    double operations = fw_is_product(node->op)
                            ? (double)fw_count_of(graph, value) *
                                  (double)fw_expr_hint(graph->algebra, first.at[first.rank - 1])
                            : (double)fw_count_of(graph, node->operands[0]);
    return 1 + (int64_t)FW_MIN(operations * split->price, 0x1p40);
}

static uint32_t checkpoint_of(const fw_graph *graph, fw_value value) {
    uint32_t origin = fw_node_of(graph, value)->origin;
    return origin == FW_NONE ? 0 : graph->origins.at[origin].checkpoint;
}

static void mark_boundary(fw_splitter *split, fw_value value) {
    const fw_node *node = fw_node_of(split->joint, value);
    if (split->is_transient[value] && (fw_is_plain_view(node) || node->op == FW_OP_PIN)) {
        mark_boundary(split, node->operands[0]);
    } else if (split->is_transient[value]) {
        split->is_transient[value] = false;
        split->is_boundary[value] = true;
    }
}

static void follow_checkpoints(fw_splitter *split) {
    const fw_graph *joint = split->joint;
    for (fw_value value = 0; value < joint->nodes.count; value++) {
        const fw_node *node = fw_node_of(joint, value);
        uint32_t checkpoint = checkpoint_of(joint, value);
        bool follows = false;
        for (uint32_t i = 0; split->in_forward[value] && i < node->operand_count; i++) {
            if (checkpoint_of(joint, node->operands[i]) != checkpoint) {
                mark_boundary(split, node->operands[i]);
            }
            follows |= split->is_transient[node->operands[i]];
        }
        split->is_transient[value] =
            checkpoint && split->in_forward[value] &&
            (is_heavy(split, value) || (follows && fw_is_recomputable(split, value)));
    }
}

// The bytes that saving a value holds, and a little more if the forward half would not otherwise store it.
static int64_t saving_cost(const fw_splitter *split, fw_value value, bool is_stored) {
    const fw_node *node = fw_node_of(split->joint, value);
    if (fw_is_plain_view(node) || node->op == FW_OP_PIN || split->is_transient[value]) {
        return FW_UNCUTTABLE;
    }
    if (node->op == FW_OP_INPUT && !split->needs_copy[value]) {
        return 1;
    }
    int64_t bytes = fw_dims_hint(split->joint->algebra, node->shape) * fw_dtype_bytes(node->dtype);
    // The copy of an input is a kernel of its own, which a bias is seldom worth, unless memory is short.
    int64_t launch = node->op != FW_OP_INPUT || split->price > 0 ? 0
                     : node->device == FW_CPU                    ? CPU_LAUNCH_BYTES
                                                                 : GPU_LAUNCH_BYTES;
    is_stored |= node->device != FW_CPU && bytes <= FEW_BYTES;
    return 2 + launch +
           FW_MIN(bytes, INT64_C(1) << 38) * (is_stored || !fw_is_recomputable(split, value) ? 4 : 5);
}

// The results of an open choice are neighbours, and belong to one half. Otherwise the cut could pass between
// a choice and its forms, and save the work of each.
static bool is_chosen_in_forward(const fw_splitter *split, fw_value value) {
    const fw_node *nodes = split->joint->nodes.at;
    uint32_t choice = nodes[value].choice;
    bool is_so = false;
    for (int step = -1; step <= 1; step += 2) {
        for (fw_value other = value; other < split->joint->nodes.count && nodes[other].op == FW_OP_CHOICE &&
                                     nodes[other].choice == choice;
             other += (fw_value)step) {
            is_so |= split->in_forward[other];
        }
    }
    return is_so;
}

// Marks the sums of a residual stream, each of which takes the one before it past a matmul. To recompute the
// last, the backward half would make all of them at its start and keep them, which saves nothing.
static bool *find_residuals(const fw_splitter *split) {
    const fw_graph *joint = split->joint;
    bool *is_residual = FW_NEW(split->context, bool, joint->nodes.count);
    bool *has_passed = FW_NEW(split->context, bool, joint->nodes.count); // A part of it has, on its way here.
    fw_value last_product = 0;
    for (fw_value value = 0; value < joint->nodes.count; value++) {
        const fw_node *node = fw_node_of(joint, value);
        bool is_early = split->in_forward[value];
        last_product = is_early && fw_is_product(node->op) ? value : last_product;
        for (uint32_t i = 0; is_early && fw_is_inlinable(node) && i < node->operand_count; i++) {
            fw_value x = node->operands[i];
            bool is_carried =
                fw_is_inlinable(fw_node_of(joint, x)) && fw_count_of(joint, x) == fw_count_of(joint, value);
            bool passes = is_carried && node->op == FW_OP_ADD && x < last_product;
            is_residual[value] |= passes && has_passed[x];
            has_passed[value] |= passes || (is_carried && has_passed[x]);
        }
    }
    return is_residual;
}

// Marks what the backward half reads both in a routine and in generated code, as it does the result of a
// ReLU. Recomputing that fuses with neither, so it takes a kernel that reads and writes it all.
static bool *find_read_both_ways(const fw_splitter *split) {
    const fw_graph *joint = split->joint;
    bool *by_routine = FW_NEW(split->context, bool, joint->nodes.count);
    bool *by_code = FW_NEW(split->context, bool, joint->nodes.count);
    for (fw_value value = joint->nodes.count; value-- > 0;) {
        const fw_node *node = fw_node_of(joint, value);
        bool passes_on = fw_is_plain_view(node) || node->op == FW_OP_PIN;
        bool reads =
            split->in_backward[value] && !split->in_forward[value] && !passes_on && node->op != FW_OP_CAST;
        for (uint32_t i = 0; i < node->operand_count; i++) {
            by_routine[node->operands[i]] |=
                passes_on ? by_routine[value] : reads && (fw_is_routine(node->op) || node->op == FW_OP_CALL);
            by_code[node->operands[i]] |=
                passes_on || node->op == FW_OP_CAST ? by_code[value] : reads && fw_is_pointwise(node->op);
        }
        by_code[value] &= by_routine[value] && !passes_on && node->device != FW_CPU;
    }
    return by_code;
}

// Whether it is a reduction in one byte, as max pooling's choice is. The forward half should make it,
// although only the backward half reads it.
static bool is_digest(const fw_graph *graph, fw_value value) {
    const fw_node *node = fw_node_of(graph, value);
    return node->op == FW_OP_CAST && node->dtype == FW_I8 &&
           fw_node_of(graph, fw_before_reshape(graph, node->operands[0]))->op == FW_OP_REDUCE;
}

// Needs flow from the backward half toward what cannot be recomputed, so that of equal cuts the one with the
// least recomputation is found. Vertex 2n asks for value n, and vertex 2n + 1 computes it.
static void choose_saved(fw_splitter *split) {
    const fw_graph *joint = split->joint;
    uint32_t count = joint->nodes.count;
    uint32_t source = 2 * count;
    uint32_t sink = source + 1;
    fw_network network = fw_network_new(split->context, sink + 1);
    uint32_t *depths = FW_NEW(split->context, uint32_t, count);
    bool *is_stored = FW_NEW(split->context, bool, count);
    for (fw_value value = 0; value < count; value++) {
        split->in_forward[value] |=
            (fw_node_of(joint, value)->op == FW_OP_INPUT || is_digest(joint, value)) &&
            !split->is_late[value];
    }
    for (fw_value value = count; value-- > 0;) {
        const fw_node *node = fw_node_of(joint, value);
        split->in_forward[value] |= node->op == FW_OP_CHOICE && is_chosen_in_forward(split, value);
        for (uint32_t i = 0; i < node->operand_count; i++) {
            split->in_forward[node->operands[i]] |= split->in_forward[value];
            bool stores = node->op == FW_OP_VIEW ? is_stored[value]
                                                 : node->op == FW_OP_PIN || node->op == FW_OP_TRANSFER ||
                                                       fw_is_routine(node->op);
            is_stored[node->operands[i]] |= split->in_forward[value] && stores;
        }
    }
    for (fw_value value = count; value-- > 0;) {
        const fw_node *node = fw_node_of(joint, value);
        split->in_forward[value] |= node->op == FW_OP_RESULT && split->in_forward[node->operands[0]];
        if (split->in_backward[value]) {
            fw_network_connect(&network, source, 2 * value, FW_UNCUTTABLE);
        }
        for (uint32_t i = 0; !split->in_forward[value] && i < node->operand_count; i++) {
            split->in_backward[node->operands[i]] |= split->in_backward[value];
        }
    }
    follow_checkpoints(split);
    const bool *is_residual = find_residuals(split);
    const bool *is_read_both_ways = find_read_both_ways(split);
    for (fw_value value = 0; value < count; value++) {
        const fw_node *node = fw_node_of(joint, value);
        bool is_early = split->in_forward[value];
        if (is_early && node->op == FW_OP_PIN && node->pin == 0) {
            split->pins[fw_exposed_by(joint, node)] = value;
        }
        for (uint32_t i = 0; is_early && fw_is_recomputable(split, value) && i < node->operand_count; i++) {
            depths[value] = FW_MAX(depths[value], depths[node->operands[i]] + 1);
        }
        bool ends_chain = depths[value] > LONGEST_RECOMPUTATION && fw_is_pointwise(node->op);
        int64_t cost =
            is_early ? saving_cost(split, value, is_stored[value] || is_residual[value]) : FW_UNCUTTABLE;
        fw_network_connect(&network, 2 * value, 2 * value + 1, ends_chain ? 0 : cost);
        bool stays = (is_residual[value] || is_read_both_ways[value]) && split->price == 0 &&
                     !checkpoint_of(joint, value);
        bool is_free = (fw_is_recomputable(split, value) && !stays) || split->is_transient[value];
        if (is_early && (!is_free || ends_chain || split->is_boundary[value])) {
            depths[value] = 0;
            bool has_price = split->price > 0 && is_heavy(split, value) && !split->is_boundary[value];
            fw_network_connect(&network, 2 * value + 1, sink,
                               has_price ? recomputing_cost(split, value) : FW_UNCUTTABLE);
            if (!has_price) {
                continue;
            }
        }
        for (uint32_t i = 0; i < node->operand_count; i++) {
            fw_network_connect(&network, 2 * value + 1, 2 * node->operands[i], FW_UNCUTTABLE);
        }
    }
    const bool *is_reached = fw_network_cut(&network, source, sink);
    for (fw_value value = count; value-- > 0;) {
        const fw_node *node = fw_node_of(joint, value);
        if (split->in_backward[value] && (!is_reached[2 * value + 1] || fw_kept_input(joint, value))) {
            FW_PUSH(split->context, split->result.saved, value);
            continue;
        }
        for (uint32_t i = 0; split->in_backward[value] && i < node->operand_count; i++) {
            split->in_backward[node->operands[i]] = true;
        }
    }
}

// Cuts a copy at this price, and gives the bytes that are saved, apart from the inputs.
static double try_price(fw_splitter trial, double price) {
    uint32_t count = trial.joint->nodes.count;
    trial.context = fw_scratch_new(trial.context);
    bool **marks[] = {&trial.in_forward, &trial.in_backward, &trial.is_transient, &trial.is_boundary};
    for (size_t n = 0; n < FW_COUNT(marks); n++) {
        *marks[n] = fw_duplicate(trial.context, *marks[n], count, sizeof(bool));
    }
    trial.price = price;
    choose_saved(&trial);
    double bytes = 0;
    for (uint32_t n = 0; n < trial.result.saved.count; n++) {
        fw_value value = trial.result.saved.at[n];
        const fw_node *node = fw_node_of(trial.joint, value);
        if (node->op != FW_OP_INPUT && node->dtype != FW_OPAQUE) {
            bytes += (double)fw_count_of(trial.joint, value) * fw_dtype_bytes(node->dtype);
        }
    }
    fw_scratch_clear(trial.context);
    return bytes;
}

void fw_choose_saved(fw_splitter *split, double spared_memory) {
    enum { BISECTIONS = 10 };
    if (spared_memory > 0) {
        double budget = (1 - spared_memory) * try_price(*split, 0);
        double low = 0x1p-20;
        double high = 0x1p6;
        for (int n = 0; n < BISECTIONS; n++) {
            double middle = sqrt(low * high);
            *(try_price(*split, middle) <= budget ? &low : &high) = middle;
        }
        split->price = low;
    }
    choose_saved(split);
}

void fw_copy_on_demand(const fw_splitter *split, fw_value root, fw_value *copies, fw_ids *stack) {
    FW_PUSH(split->context, *stack, root);
    while (stack->count) {
        fw_value value = FW_LAST(*stack);
        const fw_node *node = fw_node_of(split->joint, value);
        uint32_t depth = stack->count;
        for (uint32_t i = node->operand_count; copies[value] == FW_NONE && i-- > 0;) {
            if (copies[node->operands[i]] == FW_NONE) {
                FW_PUSH(split->context, *stack, node->operands[i]);
            }
        }
        if (stack->count == depth) {
            stack->count--;
            if (copies[value] == FW_NONE) {
                copies[value] = fw_copy_node(split->result.backward, split->joint, value, copies);
                if (split->is_logits[value]) { // This half has no softmax to know them by.
                    copies[value] = fw_mark_logits(split->result.backward, copies[value]);
                }
            }
        }
    }
}

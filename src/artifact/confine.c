// `fw_confine` rebuilds a graph with its maps clamped. `fw_check_sizes` then bounds the magnitude of each
// size and index for the symbols of a run, since the proofs assume that nothing overflows.
#include "artifact/confine.h"

#include "graph/routine.h"
#include "passes/rewrite.h"

#include <math.h>
#include <string.h>

#define LARGEST_ADDRESS 0x1p50 // The CPU divides addresses as doubles.
#define SMALL_TENSOR 0x1p30    // CUDA addresses one that is smaller in 32 bits.

static fw_expr clamped(fw_algebra *algebra, fw_expr index, fw_expr size) {
    return fw_expr_min(algebra, fw_expr_max(algebra, index, FW_ZERO), fw_expr_offset(algebra, size, -1));
}

// A broadcast index is clamped before it is broadcast.
static fw_value clamped_index(fw_graph *graph, fw_value index, fw_expr extent) {
    fw_value raised = fw_binary(graph, FW_OP_MAX, index, fw_integer(graph, index, 0));
    return fw_binary(graph, FW_OP_MIN, raised,
                     fw_size(graph, index, fw_expr_offset(graph->algebra, extent, -1)));
}

static fw_value confine_map(fw_graph *graph, fw_node node) {
    fw_algebra *algebra = graph->algebra;
    fw_dims source = fw_shape_of(graph, node.operands[0]);
    fw_value *operands = fw_duplicate(graph->context, node.operands, node.operand_count, sizeof *operands);
    fw_expr variables[FW_MAX_VARIABLES];
    uint32_t first = node.op == FW_OP_VIEW ? 1 : 2;
    for (uint32_t n = 0; n < FW_MAX_VARIABLES; n++) {
        variables[n] = FW_NONE;
        if (n >= FW_FIRST_INDIRECT && first + n - FW_FIRST_INDIRECT < node.operand_count) {
            fw_value *index = &operands[first + n - FW_FIRST_INDIRECT];
            fw_expr extent = fw_variable_extent(algebra, node.map, n);
            *index = clamped_index(graph, *index, extent);
            variables[n] = fw_expr_variable(algebra, n, extent);
        }
    }
    node.map = fw_dims_substitute(algebra, node.map, variables, FW_MAX_VARIABLES);
    for (int dim = 0; dim < source.rank; dim++) {
        node.map.at[dim] = clamped(algebra, node.map.at[dim], source.at[dim]);
    }
    node.operands = operands;
    return fw_build(graph, node);
}

const fw_graph *fw_confine(const fw_graph *graph, fw_device device) {
    fw_graph *out = fw_graph_like(graph);
    fw_value *copies = fw_ids_none(graph->context, graph->nodes.count);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        fw_node node = fw_with_copies(out, graph, value, copies);
        node.device = node.op == FW_OP_CALL ? FW_CPU : device;
        if (node.op == FW_OP_VIEW || node.op == FW_OP_SCATTER) {
            copies[value] = confine_map(out, node);
        } else if (fw_definition_of(node.op)->decompose && !fw_has_kernel(node.op, device)) {
            // Not left to the passes, so that `fw_check_sizes` sees the maps that the decomposition makes.
            copies[value] = fw_definition_of(node.op)->decompose(out, &node, NULL);
        } else {
            copies[value] = node.op == FW_OP_PIN ? node.operands[0] : fw_build(out, node);
        }
    }
    fw_copy_interface(out, graph, copies);
    for (uint32_t n = 0; n < out->outputs.count; n++) {
        fw_value *value = &out->outputs.at[n].value;
        *value = fw_pin(out, *value, fw_dense_strides(out->algebra, fw_shape_of(out, *value), fw_row_major()),
                        n + 1);
    }
    return out;
}

// An upper bound of the absolute value. It is infinite past a bad divisor, or a step that could overflow.
static double magnitude(const fw_algebra *algebra, fw_expr expr, const int64_t *symbols);

static double atom_magnitude(const fw_algebra *algebra, const fw_atom *atom, const int64_t *symbols) {
    if (atom->kind == FW_ATOM_SYMBOL) {
        return fabs((double)symbols[atom->number]);
    }
    double left = magnitude(algebra, atom->left, symbols);
    double right = magnitude(algebra, atom->right, symbols);
    if (!(left < LARGEST_ADDRESS && right < LARGEST_ADDRESS)) {
        return INFINITY;
    }
    if (atom->kind != FW_ATOM_DIV && atom->kind != FW_ATOM_MOD) {
        return fmax(left, right);
    }
    int64_t divisor =
        fw_expr_variables(algebra, atom->right) ? 0 : fw_expr_evaluate(algebra, atom->right, symbols, NULL);
    if (divisor < 1) {
        return INFINITY;
    }
    return atom->kind == FW_ATOM_DIV ? ceil(left / (double)divisor) : (double)divisor;
}

static double magnitude(const fw_algebra *algebra, fw_expr expr, const int64_t *symbols) {
    const fw_atom *atom = fw_expr_atom(algebra, expr);
    if (atom) {
        return atom_magnitude(algebra, atom, symbols);
    }
    double sum = 0;
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, expr); i++) {
        fw_term term = fw_expr_term(algebra, expr, i);
        double product = fabs((double)term.coefficient);
        for (uint32_t k = 0; k < term.degree; k++) {
            product *= fmax(magnitude(algebra, term.factors[k], symbols), 1);
        }
        sum += product;
    }
    return sum;
}

typedef struct {
    const fw_graph *graph;
    const int64_t *symbols;
} sizing;

// Of the sizes that are not 0, since strides are made of those. It is infinite for a bad size.
static double count_of(const sizing *at, fw_dims shape, bool *is_empty) {
    double count = 1;
    *is_empty = false;
    for (int dim = 0; dim < shape.rank; dim++) {
        int64_t size = fw_expr_evaluate(at->graph->algebra, shape.at[dim], at->symbols, NULL);
        bool is_sound =
            size >= 0 && magnitude(at->graph->algebra, shape.at[dim], at->symbols) < LARGEST_ADDRESS;
        count *= is_sound ? fmax((double)size, 1) : INFINITY;
        *is_empty |= size == 0;
    }
    return count;
}

typedef struct {
    const sizing *at;
    double limit;
} address_limit;

static bool is_too_large(const fw_atom *atom, void *state) {
    const address_limit *most = state;
    const fw_algebra *algebra = most->at->graph->algebra;
    bool is_void =
        atom->kind == FW_ATOM_VARIABLE && fw_expr_evaluate(algebra, atom->left, most->at->symbols, NULL) < 1;
    return is_void || !(fmax(magnitude(algebra, atom->left, most->at->symbols),
                             magnitude(algebra, atom->right, most->at->symbols)) < most->limit);
}

static bool has_sound_map(const sizing *at, const fw_node *node) {
    const fw_graph *graph = at->graph;
    bool is_idle = false;
    bool has_no_source = false;
    double points = count_of(
        at, node->op == FW_OP_SCATTER ? fw_shape_of(graph, node->operands[1]) : node->shape, &is_idle);
    double sources = node->operand_count ? count_of(at, fw_shape_of(graph, node->operands[0]), &has_no_source)
                                         : SMALL_TENSOR;
    address_limit most = {at, fmax(points, sources) < SMALL_TENSOR ? 2 * SMALL_TENSOR : LARGEST_ADDRESS};
    bool is_sound = !has_no_source;
    for (int dim = 0; dim < node->map.rank && !is_idle; dim++) {
        is_sound = is_sound && magnitude(graph->algebra, node->map.at[dim], at->symbols) < most.limit &&
                   !fw_expr_find(graph->algebra, node->map.at[dim], is_too_large, &most);
    }
    return is_idle || is_sound;
}

static void push_dims(fw_context *context, fw_ids *key, fw_dims dims) {
    FW_PUSH(context, *key, (uint32_t)dims.rank);
    for (int dim = 0; dim < dims.rank; dim++) {
        FW_PUSH(context, *key, dims.at[dim]);
    }
}

fw_size_checks fw_find_size_checks(const fw_graph *graph) {
    fw_context *context = graph->context;
    fw_size_checks checks = {.graph = graph};
    fw_map seen = {0};
    fw_ids key = {0};
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        bool is_routine = fw_is_routine(node->op);
        uint32_t scale[2];
        memcpy(scale, &(double){is_routine ? node->scale : 0}, sizeof scale);
        key.count = 0;
        push_dims(context, &key, FW_DIMS(node->op, is_routine ? node->flags : 0, scale[0], scale[1]));
        push_dims(context, &key, node->exprs);
        for (uint32_t n = 0; n <= node->operand_count; n++) {
            const fw_node *tensor = n ? fw_node_of(graph, node->operands[n - 1]) : node;
            FW_PUSH(context, key, tensor->dtype);
            push_dims(context, &key, tensor->shape);
        }
        uint32_t *first = fw_map_slot(context, &seen, key.at, key.count * sizeof *key.at);
        if (*first == FW_NONE) {
            *first = value;
            FW_PUSH(context, checks.nodes, value);
        }
    }
    return checks;
}

bool fw_check_sizes(const fw_size_checks *checks, const int64_t *symbols, int64_t most_elements,
                    fw_error *error) {
    const fw_graph *graph = checks->graph;
    const sizing at = {graph, symbols};
    for (uint32_t n = 0; n < checks->nodes.count; n++) {
        const fw_node *node = fw_node_of(graph, checks->nodes.at[n]);
        const char *name = node->origin < graph->origins.count ? graph->origins.at[node->origin].name
                                                               : fw_op_describe(node->op)->name;
        bool is_empty = false;
        double count = count_of(&at, node->shape, &is_empty);
        if (isfinite(count) && count > (double)most_elements) {
            return fw_error_set(error, FW_ERROR_LIMIT, "%s would have %.0f elements, past the limit of %lld",
                                name, count, (long long)most_elements);
        }
        const fw_definition *routine = fw_definition_of(node->op);
        bool has_map = fw_op_is(node->op, FW_MAPPED);
        if (!isfinite(count) || (has_map && !has_sound_map(&at, node)) ||
            (routine->allows_sizes && !routine->allows_sizes(&(fw_sized){graph, node, symbols}))) {
            return fw_error_set(error, FW_ERROR_INVALID, "the sizes do not suit %s", name);
        }
    }
    return true;
}

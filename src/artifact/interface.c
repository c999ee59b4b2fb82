// Reads what a model's tensors are for, and holds its graph to that and to what the format allows.
#include "artifact/format.h"
#include "graph/reader.h"
#include "graph/routine.h"
#include "graph/text.h"

#include <string.h>

enum { BASE_BYTES = 128 << 20, BYTES_PER_CHARACTER = 512 };

static void require(const fw_graph *graph, bool holds, const char *rule) {
    if (!holds) {
        fw_fail(graph->context, FW_ERROR_INVALID, "it is malformed: %s", rule);
    }
}

static void read_statement(fw_reader *in, fw_artifact *artifact) {
    fw_context *context = artifact->graph->context;
    for (fw_role_kind kind = 0; kind < FW_ROLE_COUNT; kind++) {
        if (fw_read_accept(in, fw_role_word(kind))) {
            fw_role role = {kind, fw_read_string(in), -1};
            role.offset = kind != FW_ROLE_INPUT && fw_read_accept(in, "at") ? fw_read_integer(in) : -1;
            FW_PUSH(context, artifact->roles, role);
            return;
        }
    }
    if (fw_read_accept(in, "output")) {
        FW_PUSH(context, artifact->output_names, fw_read_string(in));
        return;
    }
    fw_read_expect(in, "require");
    fw_condition condition = {.margin = fw_read_expr(in)};
    condition.text = fw_read_string(in);
    FW_PUSH(context, artifact->conditions, condition);
}

static bool is_row_major(const fw_graph *graph, fw_dims shape, fw_dims strides) {
    fw_dims index = fw_dims_index(graph->algebra, shape);
    return fw_is_empty(shape) ||
           fw_address(graph->algebra, index, strides) ==
               fw_address(graph->algebra, index, fw_dense_strides(graph->algebra, shape, fw_row_major()));
}

// What only the passes may make has no checks of its own.
static bool is_allowed(const fw_graph *graph, const fw_node *node) {
    if (fw_is_routine(node->op)) {
        const fw_definition *routine = fw_definition_of(node->op);
        return routine->is_exportable && routine->is_exportable(graph, node);
    }
    switch (node->op) {
    case FW_OP_PARAMETER:
    case FW_OP_SEGMENTS:
    case FW_OP_TRANSFER:
    case FW_OP_ROUGH_TANH:
    case FW_OP_E4M3: return false;
    case FW_OP_CHECK: return !(node->fault & ~FW_ANY_FAULT) && !(node->fault & (node->fault - 1));
    case FW_OP_CALL: {
        const fw_call *call = &graph->calls.at[node->call];
        return call->id == FW_SEED_CALL && !node->operand_count && !call->sizes.count &&
               !call->bindings.count && call->result_count == 1;
    }
    case FW_OP_RESULT: return node->dtype == FW_I64 && node->shape.rank == 0;
    default: return node->dtype != FW_OPAQUE;
    }
}

static void check_symbols(const fw_graph *graph) {
    uint32_t count = fw_symbol_count(graph->algebra);
    require(graph, count <= FW_MOST_SYMBOLS && graph->bindings.count == count,
            "it must bind each of at most 256 symbols");
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        require(graph,
                (graph->inputs.at[n].value == FW_NONE) == (n < count) &&
                    graph->inputs.at[n].role == FW_INPUT_PLAIN,
                "its inputs must be its symbols, and then tensors");
    }
    for (uint32_t n = 0; n < count; n++) {
        const fw_binding *binding = &graph->bindings.at[n];
        require(graph,
                binding->symbol == n && binding->source == n && binding->measure == FW_MEASURE_VALUE &&
                    fw_symbol_lower(graph->algebra, n) >= 0,
                "each symbol must be the size that its input gives");
    }
}

static void check_role(const fw_graph *graph, const fw_role *role, const fw_node *node, size_t data_bytes) {
    require(graph, role->kind == FW_ROLE_WEIGHT || is_row_major(graph, node->shape, node->strides),
            "inputs and state must be row-major");
    if (role->kind == FW_ROLE_INPUT) {
        return;
    }
    double span = 1;
    for (int dim = 0; dim < node->shape.rank; dim++) {
        int64_t size = -1;
        int64_t stride = -1;
        fw_expr_is_int(graph->algebra, node->shape.at[dim], &size);
        fw_expr_is_int(graph->algebra, node->strides.at[dim], &stride);
        require(graph, size >= 0 && stride >= 0 && stride <= FW_MOST_ELEMENTS,
                "weights and state must have constant sizes");
        span += (double)(size - 1) * (double)stride;
    }
    fw_order order;
    int bytes = fw_dtype_bytes(node->dtype);
    span = fw_is_empty(node->shape) ? 0 : span;
    require(graph, span == 0 || fw_is_dense(graph->algebra, node->shape, node->strides, &order),
            "weights must be dense");
    require(graph,
            (role->kind == FW_ROLE_STATE && role->offset == -1) ||
                (role->offset >= 0 && role->offset % bytes == 0 &&
                 (double)role->offset + span * bytes <= (double)data_bytes),
            "a tensor lies outside the data");
}

static void check_results(const fw_artifact *artifact) {
    const fw_graph *graph = artifact->graph;
    bool *is_taken = FW_NEW(graph->context, bool, graph->nodes.count);
    require(graph, artifact->output_names.count == graph->outputs.count, "each output needs one name");
    for (const fw_output *output = graph->outputs.at; output < graph->outputs.at + graph->outputs.count;
         output++) {
        const fw_node *node = output->value == FW_NONE ? NULL : fw_node_of(graph, output->value);
        require(graph,
                node && node->op == FW_OP_PIN && !output->window.is_view &&
                    is_row_major(graph, node->shape, node->strides),
                "each output must be a row-major pin");
    }
    for (const fw_update *update = graph->updates.at; update < graph->updates.at + graph->updates.count;
         update++) {
        fw_value input = graph->inputs.at[update->input].value;
        fw_dims shape = fw_shape_of(graph, input);
        require(graph,
                artifact->roles.at[update->input - graph->bindings.count].kind != FW_ROLE_WEIGHT &&
                    !is_taken[input] && fw_dims_equal(fw_shape_of(graph, update->value), shape) &&
                    is_row_major(graph, shape, update->strides),
                "an update must replace all of an input or of some state");
        is_taken[input] = true;
    }
}

fw_artifact fw_artifact_parse(fw_context *context, const char *graph_text, const char *interface,
                              size_t data_bytes) {
    if (FW_MAX(strlen(graph_text), strlen(interface)) > FW_MOST_TEXT_BYTES) {
        fw_fail(context, FW_ERROR_LIMIT, "its texts are past the limit of %d MiB", FW_MOST_TEXT_BYTES >> 20);
    }
    fw_context_limit_bytes(context, BASE_BYTES + BYTES_PER_CHARACTER * strlen(graph_text));
    const fw_graph *graph = fw_graph_parse(context, graph_text);
    fw_graph_verify(graph);
    fw_artifact artifact = {.graph = graph};
    for (fw_reader in = {.algebra = graph->algebra, .at = interface, .line = 1}; *in.at; in.line++) {
        read_statement(&in, &artifact);
        if (fw_read_peek(&in) != '\n') {
            fw_read_fail(&in, "expected the end of the line");
        }
        in.at += *in.at == '\n';
    }
    for (const fw_node *node = graph->nodes.at; node < graph->nodes.at + graph->nodes.count; node++) {
        require(graph, node->device == FW_CPU && is_allowed(graph, node),
                "it has a node that the format does not allow");
    }
    check_symbols(graph);
    require(graph, graph->bindings.count + artifact.roles.count == graph->inputs.count,
            "each tensor needs one role");
    for (uint32_t n = 0; n < artifact.roles.count; n++) {
        check_role(graph, &artifact.roles.at[n], fw_role_node(graph, n), data_bytes);
    }
    check_results(&artifact);
    return artifact;
}

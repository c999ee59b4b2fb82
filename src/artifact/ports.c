// A model's inputs and outputs: what they are, and whether given ones fit.
#include "artifact/model.h"
#include "base/text.h"

_Static_assert((int)FW_MOST_DIMENSIONS == (int)FW_MAX_RANK, "they agree");

const char *fw_type_name(fw_type type) {
    static const char *const names[] = {[FW_TYPE_BOOL] = "bool",   [FW_TYPE_U8] = "uint8",
                                        [FW_TYPE_I8] = "int8",     [FW_TYPE_I16] = "int16",
                                        [FW_TYPE_I32] = "int32",   [FW_TYPE_I64] = "int64",
                                        [FW_TYPE_F16] = "float16", [FW_TYPE_BF16] = "bfloat16",
                                        [FW_TYPE_F32] = "float32", [FW_TYPE_F64] = "float64"};
    return (size_t)type < FW_COUNT(names) ? names[type] : "an unknown type";
}

size_t fw_type_bytes(fw_type type) {
    return (size_t)type < FW_ELEMENT_TYPES ? (size_t)fw_dtype_bytes((fw_dtype)type) : 0;
}

static fw_port port_of(const fw_graph *graph, const char *name, const fw_node *node) {
    fw_text text = {.context = graph->context};
    fw_print(&text, "%s", fw_type_name((fw_type)node->dtype));
    fw_dims_print(&text, graph->algebra, node->shape);
    fw_port port = {
        .name = name, .description = text.at, .type = (fw_type)node->dtype, .rank = node->shape.rank};
    for (int dim = 0; dim < port.rank; dim++) {
        port.example[dim] = fw_expr_hint(graph->algebra, node->shape.at[dim]);
        port.sizes[dim] = fw_expr_is_int(graph->algebra, node->shape.at[dim], NULL) ? port.example[dim] : -1;
    }
    return port;
}

// A size that is a multiple of one symbol, plus a constant, gives that symbol.
static void note_solution(fw_model *model, fw_expr size, fw_solution place) {
    const fw_algebra *algebra = model->artifact.graph->algebra;
    uint32_t terms = fw_expr_term_count(algebra, size);
    fw_term leading = terms ? fw_expr_term(algebra, size, 0) : (fw_term){0};
    const fw_atom *atom = leading.degree == 1 ? fw_expr_atom(algebra, leading.factors[0]) : NULL;
    if (atom && atom->kind == FW_ATOM_SYMBOL && leading.coefficient > 0 &&
        !model->solutions[atom->number].factor &&
        (terms == 1 || (terms == 2 && !fw_expr_term(algebra, size, 1).degree))) {
        place.factor = leading.coefficient;
        place.offset = terms == 2 ? fw_expr_term(algebra, size, 1).coefficient : 0;
        model->solutions[atom->number] = place;
    }
}

void fw_describe_ports(fw_model *model) {
    const fw_artifact *artifact = &model->artifact;
    const fw_graph *graph = artifact->graph;
    fw_context *context = model->context;
    fw_text text = {.context = context};
    size_t state_bytes = 0;
    bool *is_written = FW_NEW(context, bool, graph->inputs.count);
    for (uint32_t n = 0; n < graph->updates.count; n++) {
        is_written[graph->updates.at[n].input] = true;
    }
    model->solutions = FW_NEW(context, fw_solution, graph->bindings.count);
    for (uint32_t n = 0; n < artifact->roles.count; n++) {
        const fw_node *node = fw_role_node(graph, n);
        state_bytes += artifact->roles.at[n].kind == FW_ROLE_STATE ? fw_constant_bytes(graph, node) : 0;
        if (artifact->roles.at[n].kind == FW_ROLE_INPUT) {
            for (int dim = 0; dim < node->shape.rank; dim++) {
                note_solution(model, node->shape.at[dim],
                              (fw_solution){.input = model->inputs.count, .dim = dim});
            }
            fw_port port = port_of(graph, artifact->roles.at[n].name, node);
            port.is_written = is_written[node->input];
            FW_PUSH(context, model->inputs, port);
            FW_PUSH(context, model->input_roles, n);
            fw_print(&text, "input %s: %s%s\n", port.name, port.description,
                     port.is_written ? ", written to" : "");
        }
    }
    for (uint32_t n = 0; n < graph->outputs.count; n++) {
        fw_port port =
            port_of(graph, artifact->output_names.at[n], fw_node_of(graph, graph->outputs.at[n].value));
        FW_PUSH(context, model->outputs, port);
        fw_print(&text, "output %s: %s\n", port.name, port.description);
    }
    for (uint32_t n = 0; n < graph->bindings.count; n++) {
        if (!model->solutions[n].factor) {
            fw_fail(context, FW_ERROR_INVALID, "it is malformed: no input gives the size s%u", n);
        }
    }
    for (uint32_t n = 0; n < artifact->conditions.count; n++) {
        fw_print(&text, "requires %s\n", artifact->conditions.at[n].text);
    }
    if (fw_is_generator(model)) {
        fw_print(&text, "generates up to %lld tokens with the prompt's, from a vocabulary of %lld\n",
                 (long long)model->inputs.at[FW_GENERATOR_TOKENS].sizes[0],
                 (long long)model->inputs.at[FW_GENERATOR_VOCABULARY].sizes[0]);
    }
    fw_print(&text, "weights: %zu bytes\nstate: %zu bytes\n", artifact->data.count, state_bytes);
    model->description = text.at;
}

// Starts the message, and returns false.
static bool refuse(const fw_port *port, const fw_ndarray *given, fw_error *error) {
    fw_error_set(error, FW_ERROR_INVALID, "the input %s is expected to be %s, and is %s[", port->name,
                 port->description, fw_type_name(given->type));
    for (int dim = 0; dim < FW_MIN(given->rank, FW_MOST_DIMENSIONS); dim++) {
        fw_error_add(error, "%s%lld", dim ? ", " : "", (long long)given->sizes[dim]);
    }
    fw_error_add(error, "]");
    return false;
}

static bool has_type_and_rank(const fw_port *port, const fw_ndarray *given, fw_error *error) {
    if (given->type != port->type || given->rank != port->rank) {
        refuse(port, given, error);
        if (given->rank != port->rank) {
            fw_error_add(error, ": its rank must be %d", port->rank);
        }
        return false;
    }
    bool is_empty = false;
    for (int dim = 0; dim < port->rank; dim++) {
        if (given->sizes[dim] < 0 || given->sizes[dim] > FW_MOST_ELEMENTS) {
            return refuse(port, given, error);
        }
        is_empty |= given->sizes[dim] == 0;
    }
    return is_empty || (given->data && (uintptr_t)given->data % fw_type_bytes(port->type) == 0) ||
           fw_error_set(error, FW_ERROR_INVALID,
                        "the data of the input %s is missing, or not aligned to its type", port->name);
}

bool fw_solve_inputs(const fw_model *model, const fw_ndarray *inputs, int64_t *symbols, fw_error *error) {
    const fw_graph *graph = model->artifact.graph;
    for (uint32_t n = 0; n < model->inputs.count; n++) {
        if (!has_type_and_rank(&model->inputs.at[n], &inputs[n], error)) {
            return false;
        }
    }
    for (uint32_t n = 0; n < graph->bindings.count; n++) {
        const fw_solution *way = &model->solutions[n];
        int64_t rest = inputs[way->input].sizes[way->dim] - way->offset;
        int64_t least = fw_symbol_lower(graph->algebra, n);
        symbols[n] = rest / way->factor;
        if (rest % way->factor || symbols[n] < least) {
            refuse(&model->inputs.at[way->input], &inputs[way->input], error);
            fw_error_add(error, ": s%u must be a whole number of at least %lld", n, (long long)least);
            return false;
        }
    }
    for (uint32_t n = 0; n < model->inputs.count; n++) {
        const fw_node *node = fw_role_node(graph, model->input_roles.at[n]);
        for (int dim = 0; dim < node->shape.rank; dim++) {
            int64_t size = fw_expr_evaluate(graph->algebra, node->shape.at[dim], symbols, NULL);
            if (size != inputs[n].sizes[dim]) {
                refuse(&model->inputs.at[n], &inputs[n], error);
                fw_error_add(error, ": dimension %d must have size %lld", dim, (long long)size);
                return false;
            }
        }
    }
    return true;
}

bool fw_check_symbols(const fw_model *model, const int64_t *symbols, fw_error *error) {
    const fw_artifact *artifact = &model->artifact;
    const fw_graph *graph = artifact->graph;
    for (uint32_t n = 0; n < artifact->conditions.count; n++) {
        if (fw_expr_evaluate(graph->algebra, artifact->conditions.at[n].margin, symbols, NULL) < 0) {
            fw_error_set(error, FW_ERROR_INVALID, "the sizes of the inputs are expected to satisfy %s",
                         artifact->conditions.at[n].text);
            for (uint32_t k = 0; k < graph->bindings.count; k++) {
                const fw_solution *way = &model->solutions[k];
                fw_error_add(error, "%s dimension %d of %s is %lld", k ? "," : ", and", way->dim,
                             model->inputs.at[way->input].name,
                             (long long)symbols[k] * way->factor + way->offset);
            }
            return false;
        }
    }
    return fw_check_sizes(&model->checks[0], symbols, model->most_elements, error) &&
           fw_check_sizes(&model->checks[1], symbols, model->most_elements, error);
}

size_t fw_model_input_count(const fw_model *model) {
    return model->inputs.count;
}

size_t fw_model_output_count(const fw_model *model) {
    return model->outputs.count;
}

const fw_port *fw_model_input(const fw_model *model, size_t number) {
    return number < model->inputs.count ? &model->inputs.at[number] : NULL;
}

const fw_port *fw_model_output(const fw_model *model, size_t number) {
    return number < model->outputs.count ? &model->outputs.at[number] : NULL;
}

const char *fw_model_describe(const fw_model *model) {
    return model->description;
}

// Writes a graph in the text form that text.h specifies.
#include "graph/formats.h"
#include "graph/routine.h"
#include "graph/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    fw_text *text;
    const fw_graph *graph;
    fw_algebra *algebra;
} printer;

static void print_dims(const printer *out, const char *label, fw_dims dims) {
    fw_print(out->text, "%s", label);
    fw_dims_print(out->text, out->algebra, dims);
}

static void print_expr(const printer *out, const char *label, fw_expr expr) {
    fw_print(out->text, "%s", label);
    fw_expr_print(out->text, out->algebra, expr);
}

static void print_flag(const printer *out, const char *word, bool is_set) {
    if (is_set) {
        fw_print(out->text, " %s", word);
    }
}

static void print_role(const printer *out, fw_input_role role) {
    print_flag(out, "tangent", role == FW_INPUT_TANGENT);
    print_flag(out, "saved", role == FW_INPUT_SAVED);
}

// With the fewest digits that read back as the same value of its type.
static void print_real(const printer *out, fw_dtype dtype, double value) {
    char digits[32];
    for (int precision = 6; precision <= 17; precision++) {
        (void)snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (fw_scalar_cast(dtype, FW_F64, (fw_scalar){.real = strtod(digits, NULL)}).real == value) {
            break;
        }
    }
    fw_print(out->text, " %s", digits);
}

static void print_string(const printer *out, const char *string) {
    fw_print(out->text, " ");
    fw_print_quoted(out->text, string);
}

static void print_window(const printer *out, const fw_window *window) {
    if (window->is_view) {
        print_dims(out, " window ", window->sizes);
        print_dims(out, " ", window->strides);
        print_expr(out, " ", window->offset);
    }
    if (window->target) {
        fw_print(out->text, " becomes %u", window->target - 1);
    }
}

static void print_strides(const printer *out, fw_dims shape, fw_dims strides) {
    if (!fw_dims_equal(strides, fw_dense_strides(out->algebra, shape, fw_row_major()))) {
        print_dims(out, " strides ", strides);
    }
}

// The algebra calls every variable `i`, so those of index operands are renamed here.
static void print_map(const printer *out, const fw_node *node, uint32_t first_index_operand) {
    fw_text map = {.context = out->text->context};
    fw_dims_print(&map, out->algebra, node->map);
    fw_print(out->text, " ");
    for (char *at = map.at; *at;) {
        char *end = NULL;
        long number = *at == 'i' && isdigit((unsigned char)at[1]) ? strtol(at + 1, &end, 10) : 0;
        if (number >= FW_FIRST_INDIRECT) {
            fw_print(out->text, "j%ld", number - FW_FIRST_INDIRECT);
            at = end;
        } else {
            fw_print(out->text, "%c", *at++);
        }
    }
    fw_dims extents = {0};
    for (uint32_t k = 0; first_index_operand + k < node->operand_count && k < FW_MAX_RANK; k++) {
        extents.at[extents.rank++] = fw_variable_extent(out->algebra, node->map, FW_FIRST_INDIRECT + k);
    }
    if (extents.rank) {
        print_dims(out, " within ", extents);
    }
}

static void print_list(const printer *out, const char *label, const fw_ids *exprs) {
    fw_print(out->text, " %s [", label);
    for (uint32_t i = 0; i < exprs->count; i++) {
        print_expr(out, i ? ", " : "", exprs->at[i]);
    }
    fw_print(out->text, "]");
}

static void print_reduction(const printer *out, const fw_node *node) {
    fw_print(out->text, " over [");
    for (uint32_t dims = node->reduced_dims; dims; dims &= dims - 1) {
        fw_print(out->text, "%s%d", dims == node->reduced_dims ? "" : ", ", __builtin_ctz(dims));
    }
    fw_print(out->text, "]");
}

static void print_call(const printer *out, const fw_call *call) {
    fw_print(out->text, " id %u results %u", call->id, call->result_count);
    if (call->sizes.count) {
        print_list(out, "sizes", &call->sizes);
    }
    print_flag(out, "effects", call->has_effects);
    print_flag(out, "backward", call->is_backward);
    print_flag(out, "guard", call->is_guard);
}

static void print_field(const printer *out, const fw_attribute *attribute, uint32_t field) {
    if (field && attribute->kind == FW_TEXT_COUNT) {
        fw_print(out->text, " %s %u", attribute->word, field);
    } else if (field) {
        fw_print(out->text, " %s %s", attribute->word, fw_format_names[fw_format_in(field)]);
    }
}

static void print_routine_attributes(const printer *out, const fw_node *node) {
    const fw_attribute *list = fw_definition_of(node->op)->attributes;
    for (const fw_attribute *at = list; at < list + FW_MOST_ATTRIBUTES && at->word; at++) {
        if (at->kind == FW_TEXT_FLAG) {
            print_flag(out, at->word, node->flags & at->flag);
        } else if (at->kind == FW_TEXT_WHOLE) {
            fw_print(out->text, " %s %.0f", at->word, node->block_size);
        } else if (at->kind == FW_TEXT_COUNT || at->kind == FW_TEXT_FORMAT) {
            print_field(out, at, node->flags & at->flag);
        } else if (at->kind == FW_TEXT_DIMS) {
            fw_print(out->text, " %s", at->word);
            print_dims(out, " ", node->window);
        } else if (at->kind == FW_TEXT_REAL || node->scale != 0) {
            fw_print(out->text, " %s", at->word);
            print_real(out, FW_F64, node->scale);
        }
    }
}

static void print_attributes(const printer *out, const fw_node *node) {
    switch (node->op) {
    case FW_OP_INPUT:
        fw_print(out->text, " %u", node->input);
        print_role(out, out->graph->inputs.at[node->input].role);
        break;
    case FW_OP_CONSTANT:
        if (fw_is_float(node->dtype)) {
            print_real(out, node->dtype, node->scalar.real);
        } else {
            fw_print(out->text, " %" PRId64, node->scalar.integer);
        }
        break;
    case FW_OP_CHECK: fw_print(out->text, " fault %u", node->fault); break;
    case FW_OP_IOTA: print_map(out, node, 0); break;
    case FW_OP_VIEW: print_map(out, node, 1); break;
    case FW_OP_SCATTER:
        print_map(out, node, 2);
        print_flag(out, "piece", node->is_piece);
        break;
    case FW_OP_CAST: print_flag(out, "loose", node->is_loose); break;
    case FW_OP_REDUCE: print_reduction(out, node); break;
    case FW_OP_PIN:
    case FW_OP_RESULT:
        if (node->attribute) {
            fw_print(out->text, " number %u", node->attribute);
        }
        break;
    case FW_OP_CALL: print_call(out, &out->graph->calls.at[node->call]); break;
    default: print_routine_attributes(out, node); break;
    }
}

static void print_operands(const printer *out, const fw_node *node) {
    const fw_window *windows = node->op == FW_OP_CALL ? out->graph->calls.at[node->call].windows : NULL;
    if (!node->operand_count && node->op != FW_OP_CALL) {
        return;
    }
    fw_print(out->text, "(");
    for (uint32_t i = 0; i < node->operand_count; i++) {
        fw_print(out->text, "%sv%u", i ? ", " : "", node->operands[i]);
        if (windows) {
            print_window(out, &windows[i]);
        }
    }
    fw_print(out->text, ")");
}

static void print_type(const printer *out, const fw_node *node) {
    if (node->op == FW_OP_CALL && node->device == FW_CPU) {
        return;
    }
    fw_print(out->text, " : %s", fw_dtype_name(node->dtype));
    print_dims(out, "", node->shape);
    if (node->device != FW_CPU) {
        fw_print(out->text, "@cuda%u", node->device - 1);
    }
    if (fw_op_is(node->op, FW_STRIDED)) {
        print_strides(out, node->shape, node->strides);
    }
}

// `call` is FW_NONE for the bindings of the inputs.
static void print_bindings(const printer *out, const fw_bindings *bindings, fw_value call) {
    static const char *const measures[] = {
        [FW_MEASURE_VALUE] = "value", [FW_MEASURE_SIZE] = "size", [FW_MEASURE_STRIDE] = "stride"};
    for (uint32_t i = 0; i < bindings->count; i++) {
        const fw_binding *binding = &bindings->at[i];
        fw_print(out->text, "bind s%u = %s(%u", binding->symbol, measures[binding->measure], binding->source);
        if (binding->measure != FW_MEASURE_VALUE) {
            fw_print(out->text, ", %d", binding->dim);
        }
        fw_print(out->text, ")");
        if (call != FW_NONE) {
            fw_print(out->text, " of v%u", call);
        }
        fw_print(out->text, "\n");
    }
}

static void print_node(const printer *out, fw_value value) {
    const fw_node *node = fw_node_of(out->graph, value);
    fw_print(out->text, "v%u = %s", value, fw_op_describe(node->op)->name);
    if (node->combine != FW_OP_NONE) {
        fw_print(out->text, " %s", fw_op_describe(node->combine)->name);
    }
    print_operands(out, node);
    print_attributes(out, node);
    print_type(out, node);
    if (node->origin < out->graph->origins.count) {
        fw_print(out->text, " from");
        print_string(out, out->graph->origins.at[node->origin].name);
        print_string(out, out->graph->origins.at[node->origin].source);
    }
    fw_print(out->text, "\n");
    if (node->op == FW_OP_CALL) {
        print_bindings(out, &out->graph->calls.at[node->call].bindings, value);
    }
}

static void print_declarations(const printer *out) {
    for (uint32_t symbol = 0; symbol < fw_symbol_count(out->algebra); symbol++) {
        int64_t lower = fw_symbol_lower(out->algebra, symbol);
        fw_print(out->text, "symbol s%u", symbol);
        print_flag(out, "any", lower == FW_UNBOUNDED);
        if (lower && lower != FW_UNBOUNDED) {
            fw_print(out->text, " >= %" PRId64, lower);
        }
        fw_print(out->text, " hint %" PRId64 "\n",
                 fw_expr_hint(out->algebra, fw_symbol_expr(out->algebra, symbol)));
    }
    for (uint32_t number = 0; number < out->graph->inputs.count; number++) {
        if (out->graph->inputs.at[number].value == FW_NONE) {
            fw_print(out->text, "argument %u", number);
            print_role(out, out->graph->inputs.at[number].role);
            fw_print(out->text, "\n");
        }
    }
    print_bindings(out, &out->graph->bindings, FW_NONE);
}

static void print_output(const printer *out, const fw_output *output) {
    if (output->value != FW_NONE) {
        fw_print(out->text, "output v%u", output->value);
        print_window(out, &output->window);
    } else if (output->size != FW_NONE) {
        print_expr(out, "output size ", output->size);
    } else {
        fw_print(out->text, "output none");
    }
    fw_print(out->text, "\n");
}

void fw_graph_print(fw_text *text, const fw_graph *graph) {
    const printer out = {text, graph, graph->algebra};
    print_declarations(&out);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        print_node(&out, value);
    }
    for (uint32_t i = 0; i < graph->outputs.count; i++) {
        print_output(&out, &graph->outputs.at[i]);
    }
    for (uint32_t i = 0; i < graph->updates.count; i++) {
        const fw_update *update = &graph->updates.at[i];
        fw_print(text, "update %u = v%u", update->input, update->value);
        print_strides(&out, fw_shape_of(graph, update->value), update->strides);
        fw_print(text, "\n");
    }
}

// Reads the text form that text.h specifies, a statement at a time, on top of the tokens of reader.h.
#include "graph/formats.h"
#include "graph/reader.h"
#include "graph/routine.h"
#include "graph/text.h"

#include <ctype.h>
#include <string.h>

enum { DEFAULT_HINT = 8 };

typedef struct {
    fw_context *context;
    fw_graph *graph;
    fw_reader *in;
    fw_map names;
} parser;

// The operator with this name, or FW_OP_NONE.
static fw_op accept_op(fw_reader *in) {
    for (fw_op op = 0; op < FW_OP_COUNT; op++) {
        if (op != FW_OP_NONE && fw_read_accept(in, fw_op_describe(op)->name)) {
            return op;
        }
    }
    return FW_OP_NONE;
}

static bool is_at_digit(fw_reader *in) {
    return isdigit((unsigned char)fw_read_peek(in));
}

// `word N`, or else 0.
static uint32_t read_optional_number(fw_reader *in, const char *word) {
    return fw_read_accept(in, word) ? fw_read_below(in, FW_NONE) : 0;
}

static fw_value read_value(parser *parse) {
    fw_read_peek(parse->in);
    const fw_reader start = *parse->in;
    const char *name = fw_read_word(parse->in);
    fw_value value = fw_map_find(&parse->names, name, strlen(name));
    if (value == FW_NONE) {
        fw_read_fail(&start, "an unknown value");
    }
    return value;
}

static fw_window read_window(fw_reader *in) {
    fw_window window = {.is_view = fw_read_accept(in, "window")};
    if (window.is_view) {
        window.sizes = fw_read_dims(in);
        window.strides = fw_read_dims(in);
        window.offset = fw_read_expr(in);
    }
    window.target = fw_read_accept(in, "becomes") ? 1 + fw_read_below(in, FW_NONE - 1) : 0;
    return window;
}

static fw_dims read_strides(fw_reader *in, fw_dims shape) {
    return fw_read_accept(in, "strides") ? fw_read_dims(in)
                                         : fw_dense_strides(in->algebra, shape, fw_row_major());
}

// Reads `{N} {ROLE}`, and returns the input's number.
static uint32_t declare_input(parser *parse) {
    fw_graph *graph = parse->graph;
    uint32_t number = is_at_digit(parse->in) ? fw_read_below(parse->in, FW_MAX_NODES) : graph->inputs.count;
    while (graph->inputs.count <= number) {
        FW_PUSH(parse->context, graph->inputs, (fw_input){.value = FW_NONE});
    }
    if (graph->inputs.at[number].value != FW_NONE) {
        fw_read_fail(parse->in, "a second input with this number");
    }
    if (fw_read_accept(parse->in, "tangent")) {
        graph->inputs.at[number].role = FW_INPUT_TANGENT;
    } else if (fw_read_accept(parse->in, "saved")) {
        graph->inputs.at[number].role = FW_INPUT_SAVED;
    }
    return number;
}

// Returns the operands' windows, which only a call may have.
static const fw_window *read_operands(parser *parse, fw_node *node) {
    fw_ids operands = {0};
    FW_VECTOR(fw_window) windows = {0};
    if (fw_read_accept(parse->in, "(")) {
        while (fw_read_item(parse->in, ")", operands.count)) {
            FW_PUSH(parse->context, operands, read_value(parse));
            if (node->op == FW_OP_CALL) {
                FW_PUSH(parse->context, windows, read_window(parse->in));
            }
        }
    }
    node->operands = operands.at;
    node->operand_count = operands.count;
    return windows.at;
}

static void read_type(fw_reader *in, fw_node *node) {
    for (node->dtype = 0; !fw_read_accept(in, fw_dtype_name(node->dtype));) {
        if (++node->dtype == FW_DTYPE_COUNT) {
            fw_read_fail(in, "expected a type");
        }
    }
    node->shape = fw_read_dims(in);
    if (fw_read_accept(in, "@")) {
        uint32_t ordinal = fw_read_numbered(in, "cuda", FW_MAX_DEVICES - 1);
        if (ordinal == FW_NONE) {
            fw_read_fail(in, "expected a device");
        }
        node->device = 1 + ordinal;
    }
}

static void infer_type(const parser *parse, fw_node *node) {
    if (node->op == FW_OP_CALL) {
        node->dtype = FW_OPAQUE;
        return;
    }
    if (!node->operand_count) {
        fw_read_fail(parse->in, "a node with no operands needs a type");
    }
    uint32_t model = node->op == FW_OP_SCATTER ? 0 : node->operand_count - 1;
    const fw_node *like = fw_node_of(parse->graph, node->operands[model]);
    node->dtype = fw_is_comparison(node->op) ? FW_BOOL : like->dtype;
    node->device = like->device;
    node->shape = like->shape;
}

static fw_scalar read_constant(fw_reader *in, fw_dtype dtype) {
    if (fw_is_float(dtype)) {
        return fw_scalar_cast(dtype, FW_F64, (fw_scalar){.real = fw_read_real(in)});
    }
    if (fw_read_accept(in, "false")) {
        return (fw_scalar){.integer = 0};
    }
    return (fw_scalar){.integer = fw_read_accept(in, "true") ? 1 : fw_read_integer(in)};
}

// The extents of the index operands follow the map that needs them.
static fw_dims read_map(fw_reader *in, fw_dims shape) {
    fw_reader map = *in;
    in->at += strcspn(in->at, "]\n");
    fw_read_expect(in, "]");
    map.direct = shape;
    if (fw_read_accept(in, "within")) {
        map.indirect = fw_read_dims(in);
    }
    return fw_read_dims(&map);
}

static void read_reduction(fw_reader *in, fw_node *node) {
    fw_read_expect(in, "over");
    fw_read_expect(in, "[");
    while (fw_read_item(in, "]", node->reduced_dims)) {
        node->reduced_dims |= 1U << fw_read_below(in, FW_MAX_RANK);
    }
}

// Returns the call's number.
static uint32_t read_call(parser *parse, const fw_window *windows) {
    fw_reader *in = parse->in;
    fw_read_expect(in, "id");
    fw_call call = {.id = fw_read_below(in, FW_NONE), .windows = windows};
    call.result_count = read_optional_number(in, "results");
    if (fw_read_accept(in, "sizes")) {
        fw_read_expect(in, "[");
        while (fw_read_item(in, "]", call.sizes.count)) {
            FW_PUSH(parse->context, call.sizes, fw_read_expr(in));
        }
    }
    call.has_effects = fw_read_accept(in, "effects");
    call.is_backward = fw_read_accept(in, "backward");
    call.is_guard = fw_read_accept(in, "guard");
    FW_PUSH(parse->context, parse->graph->calls, call);
    return parse->graph->calls.count - 1;
}

static uint32_t read_format(fw_reader *in) {
    for (fw_format_number format = 1; format < FW_FORMAT_COUNT; format++) {
        if (fw_read_accept(in, fw_format_names[format])) {
            return fw_format_flags(format, FW_F32);
        }
    }
    fw_read_fail(in, "expected the format of a weight");
}

static void read_routine_attributes(fw_reader *in, fw_node *node) {
    const fw_attribute *list = fw_definition_of(node->op)->attributes;
    for (const fw_attribute *at = list; at < list + FW_MOST_ATTRIBUTES && at->word; at++) {
        if (at->kind == FW_TEXT_FLAG) {
            node->flags |= fw_read_accept(in, at->word) ? at->flag : 0;
        } else if (at->kind == FW_TEXT_OPTIONAL_REAL) {
            node->scale = fw_read_accept(in, at->word) ? fw_read_real(in) : 0;
        } else if (at->kind == FW_TEXT_COUNT) {
            node->flags |= fw_read_accept(in, at->word) ? fw_read_below(in, at->flag + 1) : 0;
        } else if (at->kind == FW_TEXT_FORMAT) {
            node->flags |= fw_read_accept(in, at->word) ? read_format(in) : 0;
        } else if (at->kind == FW_TEXT_DIMS) {
            fw_read_expect(in, at->word);
            node->window = fw_read_dims(in);
        } else {
            fw_read_expect(in, at->word);
            *(at->kind == FW_TEXT_WHOLE ? &node->block_size : &node->scale) = fw_read_real(in);
        }
    }
}

static void read_attributes(parser *parse, fw_node *node, const fw_window *windows) {
    fw_reader *in = parse->in;
    switch (node->op) {
    case FW_OP_INPUT: node->input = declare_input(parse); break;
    case FW_OP_CONSTANT: node->scalar = read_constant(in, node->dtype); break;
    case FW_OP_CHECK: node->fault = read_optional_number(in, "fault"); break;
    case FW_OP_IOTA:
    case FW_OP_VIEW: node->map = read_map(in, node->shape); break;
    case FW_OP_SCATTER:
        if (node->operand_count < 2) {
            fw_read_fail(in, "a scatter needs values");
        }
        node->map = read_map(in, fw_shape_of(parse->graph, node->operands[1]));
        node->is_piece = fw_read_accept(in, "piece");
        break;
    case FW_OP_CAST: node->is_loose = fw_read_accept(in, "loose"); break;
    case FW_OP_REDUCE: read_reduction(in, node); break;
    case FW_OP_PIN:
    case FW_OP_RESULT: node->attribute = read_optional_number(in, "number"); break;
    case FW_OP_CALL: node->call = read_call(parse, windows); break;
    default: read_routine_attributes(in, node); break;
    }
}

// Constants and maps depend on the type, so the reader looks ahead for it.
static void read_typed_attributes(parser *parse, fw_node *node, const fw_window *windows) {
    fw_reader type = *parse->in;
    type.at += strcspn(type.at, ":\"#\n");
    bool has_type = fw_read_accept(&type, ":");
    if (has_type) {
        read_type(&type, node);
    } else {
        infer_type(parse, node);
    }
    read_attributes(parse, node, windows);
    if (has_type) {
        fw_read_expect(parse->in, ":");
        *parse->in = type;
    }
}

static uint32_t read_origin(parser *parse) {
    if (!fw_read_accept(parse->in, "from")) {
        return FW_NONE;
    }
    fw_origin origin = {.name = fw_read_string(parse->in)};
    origin.source = fw_read_string(parse->in);
    FW_PUSH(parse->context, parse->graph->origins, origin);
    return parse->graph->origins.count - 1;
}

static fw_value read_node(parser *parse) {
    fw_graph *graph = parse->graph;
    fw_node node = {.op = accept_op(parse->in)};
    if (node.op == FW_OP_NONE) {
        fw_read_fail(parse->in, "expected an operator");
    }
    node.combine = accept_op(parse->in);
    const fw_window *windows = read_operands(parse, &node);
    read_typed_attributes(parse, &node, windows);
    if (fw_op_is(node.op, FW_STRIDED)) {
        node.strides = read_strides(parse->in, node.shape);
    }
    node.origin = graph->origin = read_origin(parse);
    fw_value value = fw_graph_add(graph, node);
    graph->origin = FW_NONE;
    if (node.op == FW_OP_INPUT) {
        graph->inputs.at[node.input].value = value;
    }
    return value;
}

static void read_symbol(parser *parse) {
    fw_reader *in = parse->in;
    fw_read_expect(in, fw_format(parse->context, "s%u", fw_symbol_count(in->algebra)));
    int64_t lower = 0;
    if (fw_read_accept(in, ">=")) {
        lower = fw_read_integer(in);
    } else if (fw_read_accept(in, "any")) {
        lower = FW_UNBOUNDED;
    }
    int64_t hint = fw_read_accept(in, "hint") ? fw_read_integer(in) : FW_MAX(lower, DEFAULT_HINT);
    fw_expr_symbol(in->algebra, lower, hint);
}

static void read_argument(parser *parse) {
    declare_input(parse);
}

static fw_measure read_measure(fw_reader *in) {
    if (fw_read_accept(in, "size")) {
        return FW_MEASURE_SIZE;
    }
    if (fw_read_accept(in, "stride")) {
        return FW_MEASURE_STRIDE;
    }
    fw_read_expect(in, "value");
    return FW_MEASURE_VALUE;
}

// Returns the number of an input or result. The name of a result also sets `call`.
static uint32_t read_source(parser *parse, fw_value *call) {
    if (is_at_digit(parse->in)) {
        return fw_read_below(parse->in, FW_NONE);
    }
    const fw_node *source = fw_node_of(parse->graph, read_value(parse));
    if (source->op == FW_OP_RESULT && source->operand_count == 1) {
        *call = source->operands[0];
    } else if (source->op != FW_OP_INPUT) {
        fw_read_fail(parse->in, "only an input or a result binds a symbol");
    }
    return source->attribute;
}

static void read_binding(parser *parse) {
    fw_reader *in = parse->in;
    fw_binding binding = {.symbol = fw_read_numbered(in, "s", fw_symbol_count(in->algebra))};
    if (binding.symbol == FW_NONE) {
        fw_read_fail(in, "expected a symbol");
    }
    fw_read_expect(in, "=");
    binding.measure = read_measure(in);
    fw_read_expect(in, "(");
    fw_value call = FW_NONE;
    binding.source = read_source(parse, &call);
    if (binding.measure != FW_MEASURE_VALUE) {
        fw_read_expect(in, ",");
        binding.dim = (int)fw_read_below(in, FW_MAX_RANK);
    }
    fw_read_expect(in, ")");
    if (fw_read_accept(in, "of")) {
        call = read_value(parse);
    }
    fw_bindings *bindings = &parse->graph->bindings;
    if (call != FW_NONE) {
        const fw_node *node = fw_node_of(parse->graph, call);
        if (node->op != FW_OP_CALL) {
            fw_read_fail(in, "only a call has results");
        }
        bindings = &parse->graph->calls.at[node->call].bindings;
    }
    FW_PUSH(parse->context, *bindings, binding);
}

static void read_output(parser *parse) {
    fw_output output = {.value = FW_NONE, .size = FW_NONE};
    if (fw_read_accept(parse->in, "size")) {
        output.size = fw_read_expr(parse->in);
    } else if (!fw_read_accept(parse->in, "none")) {
        output.value = read_value(parse);
        output.window = read_window(parse->in);
    }
    FW_PUSH(parse->context, parse->graph->outputs, output);
}

static void read_update(parser *parse) {
    fw_update update = {.input = fw_read_below(parse->in, FW_NONE)};
    fw_read_expect(parse->in, "=");
    update.value = read_value(parse);
    update.strides = read_strides(parse->in, fw_shape_of(parse->graph, update.value));
    FW_PUSH(parse->context, parse->graph->updates, update);
}

static void read_statement(parser *parse) {
    static const struct {
        const char *word;
        void (*read)(parser *);
    } statements[] = {{"symbol", read_symbol},
                      {"argument", read_argument},
                      {"bind", read_binding},
                      {"output", read_output},
                      {"update", read_update}};
    const fw_reader start = *parse->in;
    const char *word = fw_read_word(parse->in);
    if (fw_read_accept(parse->in, "=")) {
        uint32_t *slot = fw_map_slot(parse->context, &parse->names, word, strlen(word));
        if (*slot != FW_NONE) {
            fw_read_fail(&start, "a second value with this name");
        }
        *slot = read_node(parse);
        return;
    }
    for (size_t i = 0; i < FW_COUNT(statements); i++) {
        if (strcmp(word, statements[i].word) == 0) {
            statements[i].read(parse);
            return;
        }
    }
    fw_read_fail(&start, "expected a statement");
}

fw_graph *fw_graph_parse(fw_context *context, const char *source) {
    fw_reader in = {.algebra = fw_algebra_new(context), .at = source, .line = 1};
    parser parse = {.context = context, .graph = fw_graph_new(context, in.algebra), .in = &in};
    for (; *in.at; in.line++) {
        if (fw_read_peek(&in) != '\n') {
            read_statement(&parse);
        }
        if (fw_read_peek(&in) != '\n') {
            fw_read_fail(&in, "expected the end of the line");
        }
        in.at += *in.at == '\n';
    }
    return parse.graph;
}

#include "graph/interpret.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const fw_graph *graph;
    const void *const *inputs;
    const int64_t *symbols;
    fw_outcome outcome;
} interpreter;

// One node at work.
typedef struct {
    interpreter *run;
    const fw_node *node;
    fw_dense *result;
} step;

static int64_t evaluate(const interpreter *run, fw_expr expr, const int64_t *variables) {
    return fw_expr_evaluate(run->graph->algebra, expr, run->symbols, variables);
}

static fw_dense new_tensor(const interpreter *run, fw_dtype dtype, fw_dims shape) {
    fw_context *context = run->graph->context;
    fw_dense tensor = {.dtype = dtype, .rank = shape.rank, .count = 1};
    for (int dim = 0; dim < shape.rank; dim++) {
        tensor.sizes[dim] = evaluate(run, shape.at[dim], NULL);
        if (tensor.sizes[dim] < 0 || __builtin_mul_overflow(tensor.count, tensor.sizes[dim], &tensor.count)) {
            fw_fail(context, FW_ERROR_INVALID, "a size is negative or too large");
        }
    }
    tensor.data = fw_allocate(context, (size_t)tensor.count, (size_t)fw_dtype_bytes(dtype));
    return tensor;
}

static fw_scalar load(const fw_dense *tensor, int64_t position) {
    return fw_scalar_load(tensor->dtype, tensor->data, position);
}

static void store(const fw_dense *tensor, int64_t position, fw_scalar value) {
    fw_scalar_store(tensor->dtype, tensor->data, position, value);
}

static void find_index(const fw_dense *tensor, int64_t position, int64_t *index) {
    for (int dim = tensor->rank - 1; dim >= 0; dim--) {
        index[dim] = position % tensor->sizes[dim];
        position /= tensor->sizes[dim];
    }
}

static int64_t find_position(const step *at, const fw_dense *tensor, const int64_t *index) {
    int64_t position = 0;
    for (int dim = 0; dim < tensor->rank; dim++) {
        if (index[dim] < 0 || index[dim] >= tensor->sizes[dim]) {
            fw_fail(at->run->graph->context, FW_ERROR_INVALID,
                    "v%td (%s): index %lld leaves a dimension of %lld", at->result - at->run->outcome.values,
                    fw_op_describe(at->node->op)->name, (long long)index[dim], (long long)tensor->sizes[dim]);
        }
        position = position * tensor->sizes[dim] + index[dim];
    }
    return position;
}

static const fw_dense *operand(const step *at, uint32_t position) {
    return &at->run->outcome.values[at->node->operands[position]];
}

// Where the node's map sends the element of `domain` at `position`. Index operands start at `first_index`.
static int64_t follow_map(const step *at, const fw_dense *domain, int64_t position, uint32_t first_index) {
    int64_t variables[FW_MAX_VARIABLES] = {0};
    find_index(domain, position, variables);
    for (uint32_t i = first_index; i < at->node->operand_count; i++) {
        variables[FW_FIRST_INDIRECT + i - first_index] = load(operand(at, i), position).integer;
    }
    int64_t index[FW_MAX_RANK] = {0};
    for (int dim = 0; dim < at->node->map.rank; dim++) {
        index[dim] = evaluate(at->run, at->node->map.at[dim], variables);
    }
    return find_position(at, operand(at, 0), index);
}

static fw_scalar combine(const fw_node *node, fw_scalar total, fw_scalar value) {
    if (node->combine == FW_OP_NONE) {
        return value;
    }
    fw_dtype dtype = node->combine == FW_OP_ADD && fw_is_float(node->dtype) ? FW_F64 : node->dtype;
    return fw_scalar_apply(node->combine, dtype, dtype, (fw_scalar[]){total, value});
}

// The operators whose elements can be found one by one.

static fw_scalar pointwise_element(const step *at, int64_t position) {
    const fw_node *node = at->node;
    fw_scalar operands[3] = {0};
    for (uint32_t i = 0; i < node->operand_count; i++) {
        operands[i] = load(operand(at, i), position);
    }
    if (node->op == FW_OP_CHECK && !operands[0].integer) {
        at->run->outcome.faults |= node->fault;
    }
    return fw_scalar_apply(node->op, node->dtype, operand(at, node->operand_count - 1)->dtype, operands);
}

static fw_scalar iota_element(const step *at, int64_t position) {
    int64_t variables[FW_MAX_VARIABLES] = {0};
    find_index(at->result, position, variables);
    return (fw_scalar){.integer = evaluate(at->run, at->node->map.at[0], variables)};
}

static double factor_at(const fw_dense *factor, int64_t position) {
    fw_scalar value = load(factor, position);
    return factor->dtype == FW_U8 ? fw_e4m3_to_float((uint8_t)value.integer) : value.real;
}

static fw_scalar matmul_element(const step *at, int64_t position) {
    int64_t rows = at->result->sizes[1];
    int64_t columns = at->result->sizes[2];
    int64_t depth = operand(at, 0)->sizes[2];
    int64_t row = position / columns;
    int64_t column = position % columns;
    double sum = 0;
    for (int64_t k = 0; k < depth; k++) {
        sum += factor_at(operand(at, 0), row * depth + k) *
               factor_at(operand(at, 1), (row / rows * depth + k) * columns + column);
    }
    sum *= at->node->scalar.real != 0 ? at->node->scalar.real : 1;
    for (uint32_t i = 2; i < at->node->operand_count; i++) {
        sum += load(operand(at, i), operand(at, i)->rank == 1 ? column : position).real;
    }
    bool has_gelu = at->node->flags & FW_MATMUL_GELU;
    return (fw_scalar){
        .real =
            has_gelu ? sum / 2 * (1 + tanh(FW_GELU_SCALE * (sum + FW_GELU_CUBIC * sum * sum * sum))) : sum};
}

static fw_scalar convolved_element(const step *at, int64_t position) {
    const fw_dense *image = operand(at, 0);
    const fw_dense *weights = operand(at, 1);
    int64_t index[FW_MAX_RANK] = {0};
    find_index(at->result, position, index);
    int64_t filters = weights->sizes[3];
    int64_t group = index[3] / (filters / (image->sizes[3] / weights->sizes[2]));
    double sum = at->node->operand_count > 2 ? load(operand(at, 2), index[3]).real : 0;
    for (int64_t n = index[3]; n < weights->count; n += filters) {
        int64_t tap[FW_MAX_RANK] = {0};
        find_index(weights, n, tap);
        int64_t pixel[] = {index[0], 0, 0, group * weights->sizes[2] + tap[2]};
        bool is_inside = true;
        for (int dim = 0; dim < 2; dim++) {
            const fw_expr *window = at->node->window.at + dim;
            pixel[1 + dim] = index[1 + dim] * evaluate(at->run, window[FW_WINDOW_STRIDE], NULL) +
                             tap[dim] * evaluate(at->run, window[FW_WINDOW_DILATION], NULL) -
                             evaluate(at->run, window[FW_WINDOW_PADDING], NULL);
            is_inside = is_inside && pixel[1 + dim] >= 0 && pixel[1 + dim] < image->sizes[1 + dim];
        }
        sum += is_inside ? load(image, find_position(at, image, pixel)).real * load(weights, n).real : 0;
    }
    return (fw_scalar){.real = sum};
}

static fw_scalar segments_element(const step *at, int64_t position) {
    int64_t width = at->result->sizes[2];
    fw_scalar total = fw_scalar_identity(at->node->combine, at->node->dtype);
    for (int64_t row = load(operand(at, 1), position / width).integer;
         row < load(operand(at, 2), position / width).integer; row++) {
        int64_t index[] = {0, row, position % width};
        total = combine(at->node, total, load(operand(at, 0), find_position(at, operand(at, 0), index)));
    }
    return total;
}

static fw_scalar element(const step *at, int64_t position) {
    const fw_node *node = at->node;
    switch (node->op) {
    case FW_OP_INPUT: return fw_scalar_load(node->dtype, at->run->inputs[node->input], position);
    case FW_OP_CONSTANT: return node->scalar;
    case FW_OP_UNDEFINED: return (fw_scalar){0};
    case FW_OP_IOTA: return iota_element(at, position);
    case FW_OP_VIEW: return load(operand(at, 0), follow_map(at, at->result, position, 1));
    case FW_OP_PIN:
    case FW_OP_PACK:
    case FW_OP_TRANSFER: return load(operand(at, 0), position);
    case FW_OP_MATMUL: return matmul_element(at, position);
    case FW_OP_CONVOLVE: return convolved_element(at, position);
    case FW_OP_SEGMENTS: return segments_element(at, position);
    case FW_OP_QUANTIZED:
        fw_fail(at->run->graph->context, FW_ERROR_UNSUPPORTED,
                "a quantized product must be decomposed first");
    default: return pointwise_element(at, position);
    }
}

// The others.

static int64_t reduced_position(const step *at, int64_t position) {
    const fw_node *node = at->node;
    int64_t index[FW_MAX_RANK] = {0};
    find_index(operand(at, 0), position, index);
    for (uint32_t dims = node->reduced_dims; dims; dims &= dims - 1) {
        index[__builtin_ctz(dims)] = 0;
    }
    return find_position(at, at->result, index);
}

// A scatter and a reduction both send each of their values to one element of the result.
static void accumulate(const step *at) {
    const fw_node *node = at->node;
    bool is_scatter = node->op == FW_OP_SCATTER;
    fw_scalar *totals = FW_NEW(at->run->graph->context, fw_scalar, (size_t)at->result->count);
    for (int64_t i = 0; i < at->result->count; i++) {
        totals[i] = is_scatter ? load(operand(at, 0), i) : fw_scalar_identity(node->combine, node->dtype);
    }
    const fw_dense *values = operand(at, is_scatter);
    for (int64_t i = 0; i < values->count; i++) {
        fw_scalar *total = &totals[is_scatter ? follow_map(at, values, i, 2) : reduced_position(at, i)];
        *total = combine(node, *total, load(values, i));
    }
    for (int64_t i = 0; i < at->result->count; i++) {
        store(at->result, i, totals[i]);
    }
}

static void scan(const step *at) {
    fw_scalar total = {0};
    for (int64_t i = 0; i < at->result->count; i++) {
        bool starts_row = i % at->result->sizes[1] == 0;
        total = combine(at->node, starts_row ? fw_scalar_identity(at->node->combine, at->node->dtype) : total,
                        load(operand(at, 0), i));
        store(at->result, i, total);
    }
}

typedef struct {
    const step *at;
    int64_t position;
} sort_entry;

static bool is_less(fw_dtype dtype, fw_scalar a, fw_scalar b) {
    return fw_is_float(dtype) ? a.real < b.real || (isnan(b.real) && !isnan(a.real)) : a.integer < b.integer;
}

static int compare_entries(const void *first, const void *second) {
    const sort_entry *a = first;
    const sort_entry *b = second;
    const fw_dense *x = operand(a->at, 0);
    fw_scalar left = load(x, a->position);
    fw_scalar right = load(x, b->position);
    int order = is_less(x->dtype, right, left) - is_less(x->dtype, left, right);
    if (!order) {
        return (a->position > b->position) - (a->position < b->position);
    }
    return a->at->node->flags & FW_ARGSORT_DESCENDING ? -order : order;
}

static void argsort(const step *at) {
    int64_t length = at->result->sizes[1];
    sort_entry *entries = FW_NEW(at->run->graph->context, sort_entry, (size_t)length);
    for (int64_t start = 0; start < at->result->count; start += length) {
        for (int64_t i = 0; i < length; i++) {
            entries[i] = (sort_entry){at, start + i};
        }
        qsort(entries, (size_t)length, sizeof *entries, compare_entries);
        for (int64_t i = 0; i < length; i++) {
            store(at->result, start + i, (fw_scalar){.integer = entries[i].position - start});
        }
    }
}

static void sort_into_buckets(const step *at) {
    const fw_dense *keys = operand(at, 0);
    int64_t placed = 0;
    for (int64_t key = 0; keys->count + key < at->result->count; key++) {
        store(at->result, keys->count + key, (fw_scalar){.integer = placed});
        for (int64_t i = 0; i < keys->count; i++) {
            if (load(keys, i).integer == key) {
                store(at->result, placed++, (fw_scalar){.integer = i});
            }
        }
    }
}

// Rows are counted through all heads. As in PyTorch, a bool mask is added as 0 or -inf.
static double attention_score(const step *at, int64_t row, int64_t first_key, int64_t key) {
    const fw_dense *keys = operand(at, 1);
    int64_t width = keys->sizes[3];
    double score = 0;
    for (int64_t i = 0; i < width; i++) {
        score += load(operand(at, 0), row * width + i).real * load(keys, (first_key + key) * width + i).real;
    }
    score *= at->node->scale;
    uint32_t masks = at->node->op == FW_OP_ATTENTION ? 3 : 4;
    if (at->node->operand_count <= masks) {
        return score;
    }
    fw_scalar mask = load(operand(at, masks), row * keys->sizes[2] + key);
    if (at->node->operand_count > masks + 1) {
        return mask.integer ? score : load(operand(at, masks + 1), 0).real;
    }
    if (operand(at, masks)->dtype == FW_BOOL) {
        return mask.integer ? score : score - INFINITY;
    }
    return score + mask.real;
}

static int64_t first_key_of(const step *at, int64_t row) {
    const int64_t *queries = operand(at, 0)->sizes;
    const int64_t *keys = operand(at, 1)->sizes;
    return row / queries[2] / (queries[1] / keys[1]) * keys[2];
}

// Returns how many keys have a weight.
static int64_t weigh_keys(const step *at, int64_t row, double *weights) {
    int64_t keys = operand(at, 1)->sizes[2];
    int64_t seen =
        at->node->flags & FW_ATTENTION_CAUSAL ? FW_MIN(keys, row % operand(at, 0)->sizes[2] + 1) : keys;
    double peak = -INFINITY;
    for (int64_t key = 0; key < seen; key++) {
        weights[key] = attention_score(at, row, first_key_of(at, row), key);
        peak = weights[key] > peak || isnan(weights[key]) ? weights[key] : peak;
    }
    double total = 0;
    for (int64_t key = 0; key < seen; key++) {
        total += weights[key] = exp(weights[key] - peak);
    }
    for (int64_t key = 0; key < seen; key++) {
        weights[key] /= total;
    }
    return peak == -INFINITY && !(at->node->flags & FW_ATTENTION_BARE) ? 0 : seen;
}

static void attend(const step *at) {
    double *weights = FW_NEW(at->run->graph->context, double, (size_t)operand(at, 1)->sizes[2]);
    int64_t width = at->result->sizes[3];
    for (int64_t row = 0; row * width < at->result->count; row++) {
        int64_t seen = weigh_keys(at, row, weights);
        for (int64_t i = 0; i < width; i++) {
            double sum = 0;
            for (int64_t key = 0; key < seen; key++) {
                sum += weights[key] * load(operand(at, 2), (first_key_of(at, row) + key) * width + i).real;
            }
            store(at->result, row * width + i, (fw_scalar){.real = sum});
        }
    }
}

// Adds a multiple of a row of operand `source` to the gradient of operand `target`, at a head's position.
static void add_to_gradient(const step *at, uint32_t target, int64_t head, int64_t position, double factor,
                            uint32_t source, int64_t row) {
    const int64_t *queries = operand(at, 0)->sizes;
    const int64_t *sizes = operand(at, target)->sizes;
    int64_t start = ((head / queries[1] * sizes[2] + position) * queries[1] + head % queries[1]) * sizes[3];
    for (uint32_t n = 0; n < target; n++) {
        start += queries[0] * queries[1] * operand(at, n)->sizes[2] * operand(at, n)->sizes[3];
    }
    for (int64_t i = 0; i < sizes[3]; i++) {
        double term = factor * load(operand(at, source), row * sizes[3] + i).real;
        store(at->result, start + i, (fw_scalar){.real = load(at->result, start + i).real + term});
    }
}

static void attend_backward(const step *at) {
    const int64_t *sizes = operand(at, 3)->sizes;
    double *weights = FW_NEW(at->run->graph->context, double, 2 * (size_t)operand(at, 1)->sizes[2]);
    double *of_weights = weights + operand(at, 1)->sizes[2];
    for (int64_t row = 0; row < sizes[0] * sizes[1] * sizes[2]; row++) {
        int64_t seen = weigh_keys(at, row, weights);
        int64_t first = first_key_of(at, row);
        double mean = 0;
        for (int64_t key = 0; key < seen; key++) {
            of_weights[key] = 0;
            for (int64_t i = 0; i < sizes[3]; i++) {
                of_weights[key] += load(operand(at, 3), row * sizes[3] + i).real *
                                   load(operand(at, 2), (first + key) * sizes[3] + i).real;
            }
            mean += weights[key] * of_weights[key];
        }
        for (int64_t key = 0; key < seen; key++) {
            double of_score = at->node->scale * weights[key] * (of_weights[key] - mean);
            add_to_gradient(at, 0, row / sizes[2], row % sizes[2], of_score, 1, first + key);
            add_to_gradient(at, 1, row / sizes[2], key, of_score, 0, row);
            add_to_gradient(at, 2, row / sizes[2], key, weights[key], 3, row);
        }
    }
}

static void run_node(interpreter *run, fw_value value) {
    const fw_node *node = fw_node_of(run->graph, value);
    if (node->op == FW_OP_CALL) {
        fw_fail(run->graph->context, FW_ERROR_UNSUPPORTED, "v%u: the interpreter cannot call the host",
                value);
    }
    const step at = {run, node, &run->outcome.values[value]};
    *at.result = new_tensor(run, node->dtype, node->shape);
    switch (node->op) {
    case FW_OP_SCATTER:
    case FW_OP_REDUCE: accumulate(&at); break;
    case FW_OP_SCAN: scan(&at); break;
    case FW_OP_ARGSORT: argsort(&at); break;
    case FW_OP_BUCKETS: sort_into_buckets(&at); break;
    case FW_OP_ATTENTION: attend(&at); break;
    case FW_OP_ATTENTION_GRADIENT: attend_backward(&at); break;
    default:
        for (int64_t i = 0; i < at.result->count; i++) {
            store(at.result, i, element(&at, i));
        }
    }
}

// What the host sees. It reads an input after the updates to its memory.

static int64_t address_of(const interpreter *run, const fw_dense *tensor, fw_dims strides, int64_t position) {
    int64_t index[FW_MAX_RANK] = {0};
    find_index(tensor, position, index);
    int64_t address = 0;
    for (int dim = 0; dim < tensor->rank; dim++) {
        address += index[dim] * evaluate(run, strides.at[dim], NULL);
    }
    return address;
}

static void write_memory(const interpreter *run, fw_dense *memory, const fw_dense *tensor, fw_dims strides) {
    int64_t span = tensor->count ? address_of(run, tensor, strides, tensor->count - 1) + 1 : 0;
    if (span > memory->count) {
        size_t bytes = (size_t)fw_dtype_bytes(memory->dtype);
        void *grown = fw_allocate(run->graph->context, (size_t)span, bytes);
        memory->data = memory->count ? memcpy(grown, memory->data, (size_t)memory->count * bytes) : grown;
        memory->count = span;
    }
    for (int64_t i = 0; i < tensor->count; i++) {
        store(memory, address_of(run, tensor, strides, i), load(tensor, i));
    }
}

static fw_dense read_tensor(const interpreter *run, const fw_output *output) {
    const fw_graph *graph = run->graph;
    const fw_node *node = fw_node_of(graph, output->value);
    const fw_dense *value = &run->outcome.values[output->value];
    if (!output->window.is_view && (node->op != FW_OP_INPUT || !graph->updates.count)) {
        return *value;
    }
    fw_dense memory = {.dtype = node->dtype};
    write_memory(run, &memory, value, node->strides);
    for (uint32_t i = 0; i < graph->updates.count; i++) {
        if (node->op == FW_OP_INPUT && graph->updates.at[i].input == node->input) {
            write_memory(run, &memory, &run->outcome.updates[i], graph->updates.at[i].strides);
        }
    }
    fw_window window =
        output->window.is_view ? output->window : (fw_window){true, node->shape, node->strides, FW_ZERO};
    fw_dense seen = new_tensor(run, node->dtype, window.sizes);
    for (int64_t i = 0; i < seen.count; i++) {
        int64_t address = evaluate(run, window.offset, NULL) + address_of(run, &seen, window.strides, i);
        if (address < 0 || address >= memory.count) {
            fw_fail(graph->context, FW_ERROR_INVALID, "a window leaves v%u", output->value);
        }
        store(&seen, i, load(&memory, address));
    }
    return seen;
}

static fw_dense read_output(const interpreter *run, const fw_output *output) {
    if (output->value != FW_NONE) {
        return read_tensor(run, output);
    }
    if (output->size == FW_NONE) {
        return (fw_dense){0};
    }
    fw_dense integer = new_tensor(run, FW_I64, FW_SCALAR_SHAPE);
    store(&integer, 0, (fw_scalar){.integer = evaluate(run, output->size, NULL)});
    return integer;
}

fw_outcome fw_graph_interpret(const fw_graph *graph, const void *const *inputs, const int64_t *symbols) {
    interpreter run = {graph,
                       inputs,
                       symbols,
                       {.values = FW_NEW(graph->context, fw_dense, graph->nodes.count),
                        .outputs = FW_NEW(graph->context, fw_dense, graph->outputs.count),
                        .updates = FW_NEW(graph->context, fw_dense, graph->updates.count)}};
    const bool *live = fw_graph_live(graph);
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        if (live[value]) {
            run_node(&run, value);
        }
    }
    for (uint32_t i = 0; i < graph->updates.count; i++) {
        run.outcome.updates[i] = run.outcome.values[graph->updates.at[i].value];
    }
    for (uint32_t i = 0; i < graph->outputs.count; i++) {
        run.outcome.outputs[i] = read_output(&run, &graph->outputs.at[i]);
    }
    return run.outcome;
}

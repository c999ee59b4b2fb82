// x = cutoff(a, limit..) count [COUNT] {mass MASS} : TYPE
//
// For each row of the f32 [R, N], the i64 position of the last element that is kept, as [R, 1]. Elements are
// taken from the greatest down, in the reverse of argsort's order: NaN comes first, and of two that tie the
// later one. The first COUNT are kept, or all if there are fewer. This is top-k, with no sort.
//
// With a MASS, more are kept, as by top-p: all but the longest tail whose share of the row's softmax is at
// most 1 - MASS, when both are rounded to f32. A row whose softmax is NaN is kept whole.
//
// A `limit` is an f64 [1] that takes the place of the MASS, if there is one, and otherwise of the COUNT. One
// program then serves for any setting. A value that is out of range counts as the nearest that is not.
#include "graph/routines/cutoff.h"

#include "graph/routine.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

fw_value fw_cutoff(fw_graph *graph, fw_value x, int64_t count, double mass, fw_value limit) {
    return fw_build(graph, (fw_node){.op = FW_OP_CUTOFF,
                                     .dtype = FW_I64,
                                     .device = fw_node_of(graph, x)->device,
                                     .shape = FW_DIMS(fw_shape_of(graph, x).at[0], FW_ONE),
                                     .scale = mass,
                                     .window = FW_DIMS(fw_expr_int(graph->algebra, count)),
                                     .operand_count = 1 + (limit != FW_NONE),
                                     .operands = (fw_value[]){x, limit}});
}

fw_cutoff_bounds fw_bound_cutoff(fw_cutoff_bounds attributes, const double *limit, int64_t length) {
    fw_cutoff_bounds bounds = {FW_MIN(attributes.count, length), attributes.mass};
    if (limit && bounds.mass > 0) {
        bounds.mass = fmin(fmax(*limit, DBL_MIN), 1);
    } else if (limit) {
        bounds.count = (int64_t)fmin(fmax(*limit, 1), (double)length);
    }
    return bounds;
}

// Halfway to the next f32, since whatever is less rounds down.
double fw_cutoff_spare(double mass) {
    float spare = (float)(1 - mass);
    return ((double)spare + (double)nextafterf(spare, 2)) / 2;
}

static void verify(const fw_verifier *check) {
    const fw_node *node = check->node;
    fw_require_operands(check, 1, 2);
    if (node->operand_count == 2) {
        fw_require_tensor(check, fw_operand(check, 1), FW_F64, FW_DIMS(FW_ONE));
    }
    const fw_expr *sizes = fw_operand(check, 0)->shape.at;
    fw_require_tensor(check, fw_operand(check, 0), FW_F32, FW_DIMS(sizes[0], sizes[1]));
    fw_require_tensor(check, node, FW_I64, FW_DIMS(sizes[0], FW_ONE));
    int64_t count = 0;
    fw_require(check,
               node->window.rank == 1 && fw_expr_is_int(check->algebra, node->window.at[0], &count) &&
                   count >= 1 && count <= FW_LONGEST_CUTOFF,
               "its count is out of range");
    fw_require(check, node->scale >= 0 && node->scale <= 1, "its mass is out of range");
}

typedef struct {
    double value;
    int64_t position;
} element;

static int compare_elements(const void *first, const void *second) {
    const element *a = first;
    const element *b = second;
    int order = isnan(a->value) || isnan(b->value) ? !isnan(b->value) - !isnan(a->value)
                                                   : (a->value > b->value) - (a->value < b->value);
    return order ? order : (a->position > b->position) - (a->position < b->position);
}

// How many of a row's elements, which are in ascending order, its mass lets go.
static int64_t tail_length(const element *row, int64_t length, double mass) {
    double total = 0;
    for (int64_t n = 0; n < length; n++) {
        total += exp(row[n].value - row[length - 1].value);
    }
    double tail = 0;
    for (int64_t n = 0; n < length; n++) {
        tail += exp(row[n].value - row[length - 1].value);
        if (isnan(total) || tail > total * fw_cutoff_spare(mass)) {
            return n;
        }
    }
    return length;
}

static void interpret(const fw_evaluation *at) {
    const fw_dense *x = fw_dense_operand(at, 0);
    int64_t length = x->sizes[1];
    bool has_limit = at->node->operand_count == 2;
    double limit = has_limit ? fw_dense_load(fw_dense_operand(at, 1), 0).real : 0;
    fw_cutoff_bounds bounds = {fw_expr_hint(at->graph->algebra, at->node->window.at[0]), at->node->scale};
    bounds = fw_bound_cutoff(bounds, has_limit ? &limit : NULL, length);
    element *row = FW_NEW(at->graph->context, element, (size_t)length);
    for (int64_t number = 0; number < x->sizes[0] && length; number++) {
        for (int64_t n = 0; n < length; n++) {
            row[n] = (element){fw_dense_load(x, number * length + n).real, n};
        }
        qsort(row, (size_t)length, sizeof *row, compare_elements);
        int64_t dropped = length - bounds.count;
        if (bounds.mass > 0) {
            int64_t tail = tail_length(row, length, bounds.mass);
            dropped = FW_MIN(dropped, tail);
        }
        fw_dense_store(at->result, number, (fw_scalar){.integer = row[dropped].position});
    }
}

static bool allows_sizes(const fw_sized *at) {
    return fw_sized_extent(at, 1, 1) >= 1 && fw_sized_extent(at, 1, 1) <= FW_LONGEST_CUTOFF;
}

const fw_definition fw_cutoff_definition = {
    .attributes = {{"count", FW_TEXT_DIMS, 0}, {"mass", FW_TEXT_OPTIONAL_REAL, 0}},
    .verify = verify,
    .interpret = interpret,
    .is_exportable = fw_is_always_exportable,
    .allows_sizes = allows_sizes,
};

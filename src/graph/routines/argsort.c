// x = argsort(a) {descending} : TYPE
//
// The i64 positions that sort each row of [R, N], stably, with NaN greatest.
#include "graph/routines/argsort.h"

#include "graph/routine.h"

#include <math.h>
#include <stdlib.h>

fw_value fw_argsort(fw_graph *graph, fw_value x, int dim, uint32_t flags) {
    return fw_along_rows(graph, (fw_node){.op = FW_OP_ARGSORT, .dtype = FW_I64, .flags = flags}, x, dim);
}

static void verify(const fw_verifier *check) {
    fw_require_rows(check);
    fw_require_dtype(check, check->node, FW_I64);
}

typedef struct {
    const fw_evaluation *at;
    int64_t position;
} sort_entry;

static bool is_less(fw_dtype dtype, fw_scalar a, fw_scalar b) {
    return fw_is_float(dtype) ? a.real < b.real || (isnan(b.real) && !isnan(a.real)) : a.integer < b.integer;
}

static int compare_entries(const void *first, const void *second) {
    const sort_entry *a = first;
    const sort_entry *b = second;
    const fw_dense *x = fw_dense_operand(a->at, 0);
    fw_scalar left = fw_dense_load(x, a->position);
    fw_scalar right = fw_dense_load(x, b->position);
    int order = is_less(x->dtype, right, left) - is_less(x->dtype, left, right);
    if (!order) {
        return (a->position > b->position) - (a->position < b->position);
    }
    return a->at->node->flags & FW_ARGSORT_DESCENDING ? -order : order;
}

static void interpret(const fw_evaluation *at) {
    int64_t length = at->result->sizes[1];
    sort_entry *entries = FW_NEW(at->graph->context, sort_entry, (size_t)length);
    for (int64_t start = 0; start < at->result->count; start += length) {
        for (int64_t i = 0; i < length; i++) {
            entries[i] = (sort_entry){at, start + i};
        }
        qsort(entries, (size_t)length, sizeof *entries, compare_entries);
        for (int64_t i = 0; i < length; i++) {
            fw_dense_store(at->result, start + i, (fw_scalar){.integer = entries[i].position - start});
        }
    }
}

const fw_definition fw_argsort_definition = {
    .attributes = {{"descending", FW_TEXT_FLAG, FW_ARGSORT_DESCENDING}},
    .verify = verify,
    .interpret = interpret,
    .is_exportable = fw_is_always_exportable,
};

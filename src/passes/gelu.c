// Recognizes GELU however it is written, by expanding it as a polynomial in x and one tanh.
#include "graph/routines/matmul.h"
#include "passes/rewrite.h"

#include <math.h>

enum { DEGREES = 4, MOST_NODES = 48 };

typedef struct {
    double at[2][DEGREES]; // Without the tanh and with it, for each power of x.
} polynomial;

typedef struct {
    const fw_graph *graph;
    fw_value x, tanh;
    fw_value seen[MOST_NODES];
    uint32_t reads[MOST_NODES], count;
    polynomial expansions[MOST_NODES];
    bool has_failed;
} expander;

static bool is_close(polynomial found, polynomial wanted) {
    bool is_same = true;
    for (int n = 0; n < 2 * DEGREES; n++) {
        double exact = wanted.at[n / DEGREES][n % DEGREES];
        is_same = is_same && fabs(found.at[n / DEGREES][n % DEGREES] - exact) <= 1e-6 * exact;
    }
    return is_same;
}

static polynomial multiply(expander *e, polynomial a, polynomial b) {
    polynomial product = {0};
    for (int i = 0; i < 2 * DEGREES; i++) {
        for (int j = 0; j < 2 * DEGREES; j++) {
            double term = a.at[i / DEGREES][i % DEGREES] * b.at[j / DEGREES][j % DEGREES];
            int tanhs = i / DEGREES + j / DEGREES;
            int degree = i % DEGREES + j % DEGREES;
            if (tanhs < 2 && degree < DEGREES) {
                product.at[tanhs][degree] += term;
            } else {
                e->has_failed |= term != 0;
            }
        }
    }
    return product;
}

static polynomial expand(expander *e, fw_value value);

// Such as a bias. What has one is x itself, and no part of the polynomial.
static bool has_repeated_operand(const fw_graph *graph, const fw_node *node) {
    for (uint32_t i = 0; i < node->operand_count; i++) {
        const fw_node *view = fw_node_of(graph, node->operands[i]);
        if (view->op == FW_OP_VIEW &&
            fw_count_of(graph, view->operands[0]) < fw_count_of(graph, node->operands[i])) {
            return true;
        }
    }
    return false;
}

static polynomial expand_node(expander *e, fw_value value) {
    const fw_node *node = fw_node_of(e->graph, value);
    polynomial result = {0};
    if (node->op == FW_OP_NARROW || (node->op == FW_OP_CAST && node->dtype == FW_F32)) {
        return expand(e, node->operands[0]);
    }
    fw_op op = has_repeated_operand(e->graph, node) ? FW_OP_NONE : node->op;
    if (op == FW_OP_MUL) {
        result = expand(e, node->operands[0]);
        return multiply(e, result, expand(e, node->operands[1]));
    }
    if (op == FW_OP_ADD) {
        result = expand(e, node->operands[0]);
        polynomial term = expand(e, node->operands[1]);
        for (int n = 0; n < 2 * DEGREES; n++) {
            result.at[n / DEGREES][n % DEGREES] += term.at[n / DEGREES][n % DEGREES];
        }
    } else if (op == FW_OP_TANH && e->tanh == FW_NONE) {
        e->tanh = value;
        polynomial inner = {{{0, FW_GELU_SCALE, 0, FW_GELU_SCALE * FW_GELU_CUBIC}}};
        e->has_failed |= !is_close(expand(e, node->operands[0]), inner);
        result.at[1][0] = 1;
    } else {
        e->has_failed |= e->x != FW_NONE;
        e->x = value;
        result.at[0][1] = 1;
    }
    return result;
}

static polynomial expand(expander *e, fw_value value) {
    const fw_node *node = fw_node_of(e->graph, value);
    e->has_failed |= !fw_is_float(node->dtype) || e->count == MOST_NODES;
    if (e->has_failed || node->op == FW_OP_CONSTANT) {
        return (polynomial){{{node->scalar.real}}};
    }
    uint32_t n = 0;
    while (n < e->count && e->seen[n] != value) {
        n++;
    }
    if (n == e->count) {
        e->seen[e->count++] = value;
        e->expansions[n] = expand_node(e, value);
    }
    e->reads[n]++;
    return e->expansions[n];
}

fw_value fw_gelu_operand(const fw_graph *graph, const uint32_t *users, fw_value value) {
    expander e = {.graph = graph, .x = FW_NONE, .tanh = FW_NONE};
    bool is_gelu = is_close(expand(&e, value), (polynomial){{{0, 0.5}, {0, 0.5}}}) && !e.has_failed;
    for (uint32_t n = 1; is_gelu && users && n < e.count; n++) {
        is_gelu = e.reads[n] == users[e.seen[n]];
    }
    return is_gelu ? e.x : FW_NONE;
}

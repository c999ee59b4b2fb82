// A symbolic evaluation of single elements. Each becomes a term over the elements of the inputs, at positions
// that are expressions in the row and the column of the tile. Terms are interned, and kept in a normal form,
// so two elements are equal if they have the same term.
//
// An integer is a constant plus a weighted sum of bits of the inputs. Shifts, masks, sums and conversions all
// keep that form, so it does not matter in which order code takes its bits apart. Any other operator is an
// unknown function of its operands.
#include "graph/equivalence.h"

#include <stdlib.h>
#include <string.h>

enum { WORD = 32, SMALL_TABLE = 16 };

typedef uint32_t term_id; // FW_NONE if nothing is known, and then the proof fails.

// A bit is 2 * (WORD * the term of its element + its place + 1), plus 1 if it is inverted. So 0 and 1 are
// themselves.
typedef uint32_t bit;

typedef struct {
    int64_t bit, weight;
} summand;

// It has no padding, and ends after its last summand, since it is a key.
typedef struct {
    enum { SUM, REAL, ELEMENT, POSITION, APPLY } kind;
    fw_op op;
    fw_dtype dtype;       // Of all but a sum, which may stand for a float that holds it exactly.
    uint32_t operands[3]; // Terms. An element has its tensor and its position, and a position itself.
    fw_scalar constant;
    int64_t count;
    summand summands[WORD]; // In the order of their bits.
} term;

typedef struct {
    const fw_graph *graph;
    fw_algebra *algebra;
    fw_context *context;
    FW_VECTOR(const term *) terms;
    fw_map numbers, elements;
} prover;

static term_id intern(prover *p, const term *t) {
    size_t bytes = offsetof(term, summands) + (size_t)t->count * sizeof(summand);
    uint32_t *number = fw_map_slot(p->context, &p->numbers, t, bytes);
    if (*number == FW_NONE) {
        *number = p->terms.count;
        FW_PUSH(p->context, p->terms, fw_duplicate(p->context, t, 1, sizeof *t));
    }
    return *number;
}

static term_id constant(prover *p, fw_dtype dtype, fw_scalar scalar) {
    return intern(p, fw_is_float(dtype) ? &(term){.kind = REAL, .constant = scalar}
                                        : &(term){.kind = SUM, .constant = scalar});
}

static bool is_constant(const term *t) {
    return t->kind == REAL || (t->kind == SUM && !t->count);
}

static bool lies_within(const term *t, int64_t least, int64_t most) {
    int64_t ends[] = {t->constant.integer, t->constant.integer};
    if (t->kind != SUM || ends[0] < least - UINT32_MAX || ends[0] > most + UINT32_MAX) {
        return false;
    }
    for (int64_t n = 0; n < t->count; n++) {
        ends[t->summands[n].weight > 0] += t->summands[n].weight;
    }
    return least <= ends[0] && ends[1] <= most;
}

// Whether the type holds every value of a sum exactly.
static bool fits(const term *t, fw_dtype dtype) {
    switch (dtype) {
    case FW_U8: return lies_within(t, 0, UINT8_MAX);
    case FW_I8: return lies_within(t, INT8_MIN, INT8_MAX);
    case FW_I16: return lies_within(t, INT16_MIN, INT16_MAX);
    case FW_BF16: return lies_within(t, -256, 256);
    case FW_F16: return lies_within(t, -2048, 2048);
    case FW_F32: return lies_within(t, -(1 << 24), 1 << 24);
    default: return dtype != FW_BOOL && lies_within(t, INT32_MIN, INT32_MAX);
    }
}

// False if there is no room.
static bool add_bit(term *sum, bit b, int64_t weight) {
    sum->constant.integer += b % 2 ? weight : 0;
    weight = b % 2 ? -weight : weight;
    b -= b % 2;
    if (!b) {
        return true;
    }
    summand *at = sum->summands;
    summand *end = at + sum->count;
    while (at < end && at->bit < b) {
        at++;
    }
    if (at == end || at->bit != b) {
        if (sum->count == WORD) {
            return false;
        }
        memmove(at + 1, at, (size_t)(end++ - at) * sizeof *at);
        *at = (summand){b, 0};
    }
    at->weight += weight;
    if (!at->weight) {
        memmove(at, at + 1, (size_t)(--end - at) * sizeof *at);
    }
    sum->count = end - sum->summands;
    return true;
}

// The integer of this type that has the lowest of these bits.
static term_id from_bits(prover *p, const bit bits[WORD], fw_dtype dtype) {
    term sum = {.kind = SUM};
    int count = 8 * fw_dtype_bytes(dtype);
    for (int n = 0; n < count; n++) {
        add_bit(&sum, bits[n], (n == count - 1 && dtype != FW_U8 ? -1 : 1) * (INT64_C(1) << n));
    }
    return intern(p, &sum);
}

// Whether a sum, modulo 2^32, has each of its bits in a place of its own. A negative weight is a bit that is
// inverted, or if the sum `is_signed`, its sign.
static bool spreads_out(const term *sum, bit bits[WORD], bool is_signed) {
    uint32_t rest = (uint32_t)sum->constant.integer;
    uint32_t taken = 0;
    memset(bits, 0, WORD * sizeof *bits);
    for (const summand *at = sum->summands; at < sum->summands + sum->count; at++) {
        uint32_t places = (uint32_t)at->weight;
        bool is_inverted = !is_signed && places & (places - 1);
        places = is_inverted ? -places : places;
        rest -= is_inverted ? places : 0;
        if (taken & places) {
            return false;
        }
        taken |= places;
        for (; places; places &= places - 1) {
            bits[__builtin_ctz(places)] = (bit)at->bit + is_inverted;
        }
    }
    for (uint32_t ones = rest; ones; ones &= ones - 1) {
        bits[__builtin_ctz(ones)] = 1;
    }
    return !(rest & taken);
}

static bool to_bits(const term *t, bit bits[WORD]) {
    return t->kind == SUM && (spreads_out(t, bits, false) || spreads_out(t, bits, true));
}

// FW_NONE unless one of the two is a constant.
static bit combine_bits(fw_op op, bit x, bit y) {
    bit fixed = FW_MIN(x, y);
    bit other = FW_MAX(x, y);
    return fixed > 1         ? FW_NONE
           : op == FW_OP_XOR ? other ^ fixed
           : op == FW_OP_AND ? (fixed ? other : 0)
                             : (fixed ? 1 : other);
}

static term_id apply_to_bits(prover *p, fw_op op, const term *a, const term *b) {
    bit x[WORD];
    bit y[WORD];
    bit result[WORD];
    bool is_shift = op == FW_OP_SHL || op == FW_OP_SHR;
    if (!to_bits(a, x) || !to_bits(b, y) || (is_shift && (b->count || !lies_within(b, 0, WORD - 1)))) {
        return FW_NONE;
    }
    int amount = (int)b->constant.integer;
    for (int n = 0; n < WORD; n++) {
        result[n] = op == FW_OP_SHL   ? (n >= amount ? x[n - amount] : 0)
                    : op == FW_OP_SHR ? x[FW_MIN(n + amount, WORD - 1)]
                                      : combine_bits(op, x[n], y[n]);
        if (result[n] == FW_NONE) {
            return FW_NONE;
        }
    }
    return from_bits(p, result, FW_I32);
}

// A float that holds a sum is never a negative zero, and neither is the sum or the difference of two.
static term_id add_sums(prover *p, const fw_node *node, const term *a, const term *b) {
    int sign = node->op == FW_OP_ADD ? 1 : -1;
    if (!fits(a, node->dtype) || !fits(b, node->dtype)) {
        return FW_NONE;
    }
    term sum = *a;
    sum.constant.integer += sign * b->constant.integer;
    for (const summand *at = b->summands; at < b->summands + b->count; at++) {
        if (!add_bit(&sum, (bit)at->bit, sign * at->weight)) {
            return FW_NONE;
        }
    }
    return fits(&sum, node->dtype) ? intern(p, &sum) : FW_NONE;
}

static term_id convert(prover *p, term_id id, fw_dtype from, fw_dtype to) {
    const term *t = p->terms.at[id];
    bit bits[WORD];
    bool is_exact =
        fw_is_float(from) && fw_is_float(to) && (t->dtype == to || fw_dtype_bytes(to) > fw_dtype_bytes(from));
    if (fits(t, to) || is_exact) {
        return id;
    }
    return fw_is_integer(from) && fw_is_integer(to) && to != FW_I64 && to_bits(t, bits)
               ? from_bits(p, bits, to)
               : FW_NONE;
}

// FW_NONE if the operator can only be an unknown function.
static term_id simplify(prover *p, const fw_node *node, const term_id *ids) {
    fw_dtype from = fw_dtype_of(p->graph, node->operands[node->operand_count - 1]);
    const term *a = p->terms.at[ids[0]];
    const term *b = p->terms.at[ids[node->operand_count - 1]];
    fw_scalar scalars[3] = {0};
    bool are_constants = node->op != FW_OP_CHECK;
    for (uint32_t n = 0; n < node->operand_count; n++) {
        const term *t = p->terms.at[ids[n]];
        are_constants &=
            is_constant(t) && (t->kind == REAL) == fw_is_float(fw_dtype_of(p->graph, node->operands[n]));
        scalars[n] = t->constant;
    }
    if (are_constants) {
        return constant(p, node->dtype, fw_scalar_apply(node->op, node->dtype, from, scalars));
    }
    switch (node->op) {
    case FW_OP_CAST:
    case FW_OP_NARROW: return convert(p, ids[0], from, node->dtype);
    case FW_OP_ADD:
    case FW_OP_SUB: return add_sums(p, node, a, b);
    case FW_OP_AND:
    case FW_OP_OR:
    case FW_OP_XOR:
    case FW_OP_SHL:
    case FW_OP_SHR: return node->dtype == FW_I32 ? apply_to_bits(p, node->op, a, b) : FW_NONE;
    default: return FW_NONE;
    }
}

static term_id element_of(prover *p, fw_value value, fw_dims index);

static term_id pointwise_element(prover *p, const fw_node *node, fw_dims index) {
    term unknown = {
        .kind = APPLY, .op = node->op == FW_OP_NARROW ? FW_OP_CAST : node->op, .dtype = node->dtype};
    term_id *ids = unknown.operands;
    for (uint32_t n = 0; n < node->operand_count; n++) {
        ids[n] = element_of(p, node->operands[n], index);
        if (ids[n] == FW_NONE) {
            return FW_NONE;
        }
        if (node->op == FW_OP_SELECT && is_constant(p->terms.at[ids[0]])) {
            return element_of(p, node->operands[p->terms.at[ids[0]]->constant.integer ? 1 : 2], index);
        }
    }
    term_id simpler = simplify(p, node, ids);
    if ((node->op == FW_OP_ADD || node->op == FW_OP_MUL) && ids[0] > ids[1]) {
        term_id first = ids[0];
        ids[0] = ids[1];
        ids[1] = first;
    }
    return simpler != FW_NONE ? simpler : intern(p, &unknown);
}

// Finds the index of a scatter's values that one expression of its map would send to `target`, by dividing by
// each variable's step in turn, the largest first. The caller checks the answer.
static void solve(prover *p, fw_expr map, fw_expr target, fw_dims *index) {
    fw_algebra *algebra = p->algebra;
    int64_t steps[FW_MAX_RANK] = {0};
    for (int dim = 0; dim < index->rank; dim++) {
        fw_expr step = FW_ZERO;
        fw_expr rest = FW_ZERO;
        if (fw_expr_linear(algebra, map, (uint32_t)dim, &step, &rest) &&
            fw_expr_is_int(algebra, step, &steps[dim])) {
            map = rest;
        }
    }
    target = fw_expr_sub(algebra, target, map);
    fw_order order = fw_order_by(steps, index->rank);
    for (int n = 0; n < index->rank && steps[order.at[n]] > 0; n++) {
        fw_expr step = fw_expr_int(algebra, steps[order.at[n]]);
        index->at[order.at[n]] = fw_expr_div(algebra, target, step);
        target = fw_expr_mod(algebra, target, step);
    }
}

static bool is_below(prover *p, fw_expr a, fw_expr b) {
    return fw_expr_proves_le(p->algebra, fw_expr_offset(p->algebra, a, 1), b);
}

// An element was written, or else lies wholly to one side of what was.
static term_id scattered_element(prover *p, const fw_node *node, fw_dims index) {
    fw_algebra *algebra = p->algebra;
    fw_dims shape = fw_shape_of(p->graph, node->operands[1]);
    fw_dims source = {.rank = shape.rank};
    for (int dim = 0; dim < index.rank; dim++) {
        // Variables that both share would be taken for the same, so only constants are compared.
        if (fw_expr_is_int(algebra, index.at[dim], NULL) && (is_below(p, index.at[dim], node->map.at[dim]) ||
                                                             is_below(p, node->map.at[dim], index.at[dim]))) {
            return element_of(p, node->operands[0], index);
        }
        solve(p, node->map.at[dim], index.at[dim], &source);
    }
    bool is_written =
        !fw_colliding_dims(algebra, node, fw_dims_index(algebra, shape)) &&
        fw_dims_equal(fw_dims_substitute(algebra, node->map, source.at, (uint32_t)source.rank), index);
    for (int dim = 0; is_written && dim < shape.rank; dim++) {
        is_written =
            fw_expr_proves_le(algebra, FW_ZERO, source.at[dim]) && is_below(p, source.at[dim], shape.at[dim]);
    }
    return is_written ? element_of(p, node->operands[1], source) : FW_NONE;
}

static term_id unknown_element(prover *p, fw_value value, fw_dims index) {
    const fw_node *node = fw_node_of(p->graph, value);
    fw_expr position =
        fw_address(p->algebra, index, fw_dense_strides(p->algebra, node->shape, fw_row_major()));
    term_id id = intern(p, &(term){.kind = ELEMENT,
                                   .dtype = node->dtype,
                                   .operands = {value, fw_expr_rejoin(p->algebra, position)}});
    if (!fw_is_integer(node->dtype) || node->dtype == FW_I64) {
        return id;
    }
    bit bits[WORD];
    for (uint32_t n = 0; n < WORD; n++) {
        bits[n] = 2 * (WORD * id + n + 1);
    }
    return from_bits(p, bits, node->dtype);
}

static term_id find_element(prover *p, fw_value value, fw_dims index) {
    const fw_node *node = fw_node_of(p->graph, value);
    if (!fw_is_transparent(p->graph, node)) {
        return unknown_element(p, value, index);
    }
    fw_dims mapped = node->op == FW_OP_VIEW || node->op == FW_OP_IOTA
                         ? fw_dims_substitute(p->algebra, node->map, index.at, (uint32_t)index.rank)
                         : index;
    fw_scalar position = {0};
    switch (node->op) {
    case FW_OP_CONSTANT: return constant(p, node->dtype, node->scalar);
    case FW_OP_UNDEFINED: return FW_NONE;
    case FW_OP_IOTA:
        return fw_expr_is_int(p->algebra, mapped.at[0], &position.integer)
                   ? constant(p, FW_I64, position)
                   : intern(p, &(term){.kind = POSITION, .dtype = FW_I64, .operands = {mapped.at[0]}});
    case FW_OP_VIEW:
    case FW_OP_TRANSFER: return element_of(p, node->operands[0], mapped);
    case FW_OP_SCATTER: return scattered_element(p, node, index);
    default: return pointwise_element(p, node, index);
    }
}

static term_id element_of(prover *p, fw_value value, fw_dims index) {
    uint32_t key[1 + FW_MAX_RANK] = {value};
    memcpy(key + 1, index.at, (size_t)index.rank * sizeof *key);
    uint32_t *known = fw_map_slot(p->context, &p->elements, key, (size_t)(1 + index.rank) * sizeof *key);
    if (*known == FW_NONE) {
        *known = find_element(p, value, index);
    }
    return *known;
}

bool fw_is_transparent(const fw_graph *graph, const fw_node *node) {
    switch (node->op) {
    case FW_OP_VIEW: return fw_is_plain_view(node);
    case FW_OP_SCATTER: return node->operand_count == 2 && !node->combine;
    case FW_OP_TRANSFER: return fw_dims_hint(graph->algebra, node->shape) <= SMALL_TABLE;
    default: return fw_is_inlinable(node) && node->op != FW_OP_CHECK;
    }
}

bool fw_proves_equal(const fw_graph *graph, fw_value a, fw_value b, int64_t row_period,
                     int64_t column_period) {
    fw_algebra *algebra = graph->algebra;
    prover p = {.graph = graph, .algebra = algebra, .context = fw_scratch_new(graph->context)};
    fw_dims shape = fw_shape_of(graph, a);
    fw_dims tile = fw_dims_index(
        algebra, FW_DIMS(fw_expr_div(algebra, shape.at[0], fw_expr_int(algebra, row_period)),
                         fw_expr_div(algebra, shape.at[1], fw_expr_int(algebra, column_period))));
    fw_expr row = fw_expr_scale(algebra, tile.at[0], row_period);
    fw_expr column = fw_expr_scale(algebra, tile.at[1], column_period);
    bool is_equal = true;
    for (int64_t n = 0; is_equal && n < row_period * column_period; n++) {
        fw_dims index = FW_DIMS(fw_expr_offset(algebra, row, n / column_period),
                                fw_expr_offset(algebra, column, n % column_period));
        term_id first = element_of(&p, a, index);
        is_equal = first != FW_NONE && first == element_of(&p, b, index);
    }
    fw_scratch_clear(p.context);
    return is_equal;
}

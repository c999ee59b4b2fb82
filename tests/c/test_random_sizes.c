// The size algebra against plain integer arithmetic, at random points.
#include "check.h"

#include "shape/dims.h"

#include <inttypes.h>

enum { POINTS = 32, SYMBOLS = 4, VARIABLES = 3, MAX_POOL = 48, MAX_VALUE = 1 << 20 };

// An expression, with values that were computed without the algebra. Bit p of `is_defined` is clear if, at
// point p, a divisor on the way to it was not positive or a variable had no range.
typedef struct {
    fw_expr expr;
    uint32_t is_defined;
    int64_t values[POINTS];
    const char *recipe;
} tracked;

typedef struct {
    fw_context *context;
    fw_algebra *algebra;
    uint64_t random;
    int64_t symbols[POINTS][SYMBOLS], variables[POINTS][VARIABLES];
    tracked extents[VARIABLES], pool[MAX_POOL];
    int count;
} world;

static int64_t floor_divide(int64_t a, int64_t b) {
    return a / b - (a % b < 0);
}

// X(name, whether the right side must be positive, the value for `a` and `b`)
#define OPERATIONS(X)                        \
    X(add, false, a + b)                     \
    X(sub, false, a - b)                     \
    X(mul, false, (a) * (b))                 \
    X(min, false, FW_MIN(a, b))              \
    X(max, false, FW_MAX(a, b))              \
    X(div, true, floor_divide(a, b))         \
    X(mod, true, a - floor_divide(a, b) * b) \
    X(ceil_div, true, -floor_divide(-a, b))

#define X(name, divides, value)                            \
    static int64_t value_of_##name(int64_t a, int64_t b) { \
        return value;                                      \
    }
OPERATIONS(X)
#undef X

static const struct {
    const char *name;
    bool divides;
    fw_expr (*build)(fw_algebra *algebra, fw_expr a, fw_expr b);
    int64_t (*value)(int64_t a, int64_t b);
} operations[] = {
#define X(name, divides, value) {#name, divides, fw_expr_##name, value_of_##name},
    OPERATIONS(X)
#undef X
};

enum { ADD, SUB, MUL, MIN, MAX, DIV, MOD };

static const char *shown(const world *w, fw_expr expr) {
    fw_text text = {.context = w->context};
    fw_expr_print(&text, w->algebra, expr);
    return fw_text_string(&text);
}

static const char *shown_point(const world *w, int p) {
    fw_text text = {.context = w->context};
    for (uint32_t n = 0; n < SYMBOLS; n++) {
        fw_print(&text, "\n  s%u = %" PRId64 " >= %" PRId64, n, w->symbols[p][n],
                 fw_symbol_lower(w->algebra, n));
    }
    for (int n = 0; n < VARIABLES; n++) {
        fw_print(&text, "\n  i%d = %" PRId64 " < %s", n, w->variables[p][n], shown(w, w->extents[n].expr));
    }
    return fw_text_string(&text);
}

static int64_t evaluate(const world *w, fw_expr expr, int p) {
    return fw_expr_evaluate(w->algebra, expr, w->symbols[p], w->variables[p]);
}

static void check_values(const world *w, const tracked *expected, fw_expr expr) {
    for (int p = 0; p < POINTS; p++) {
        CHECK_THAT(!(expected->is_defined >> p & 1) || evaluate(w, expr, p) == expected->values[p],
                   "%s became %s, which is %" PRId64 " and not %" PRId64 " at%s", expected->recipe,
                   shown(w, expr), evaluate(w, expr, p), expected->values[p], shown_point(w, p));
    }
}

static tracked constant(world *w, int64_t value) {
    tracked made = {
        fw_expr_int(w->algebra, value), UINT32_MAX, {0}, fw_format(w->context, "%" PRId64, value)};
    for (int p = 0; p < POINTS; p++) {
        made.values[p] = value;
    }
    return made;
}

static tracked apply(world *w, int operation, tracked a, tracked b) {
    tracked made = {.is_defined = a.is_defined & b.is_defined};
    made.recipe = fw_format(w->context, "%s(%s, %s)", operations[operation].name, a.recipe, b.recipe);
    for (int p = 0; p < POINTS; p++) {
        bool is_defined = made.is_defined >> p & 1 && (!operations[operation].divides || b.values[p] > 0);
        made.values[p] = is_defined ? operations[operation].value(a.values[p], b.values[p]) : 0;
        if (!is_defined || made.values[p] > MAX_VALUE || made.values[p] < -MAX_VALUE) {
            made.is_defined &= ~(1U << p);
        }
    }
    if (!made.is_defined) {
        return a;
    }
    made.expr = operations[operation].build(w->algebra, a.expr, b.expr);
    check_values(w, &made, made.expr);
    return made;
}

static tracked any(world *w) {
    return w->pool[random_between(&w->random, 0, w->count - 1)];
}

// Like the sizes and strides of tensors.
static tracked any_size(world *w) {
    tracked factor = constant(w, random_between(&w->random, 1, 6));
    tracked symbol = w->pool[random_between(&w->random, 0, SYMBOLS - 1)];
    switch (random_between(&w->random, 0, 7)) {
    case 0:
    case 1: return factor;
    case 2: return apply(w, MUL, symbol, any_size(w));
    case 3: return apply(w, MUL, factor, any_size(w));
    case 4: return apply(w, (int)random_between(&w->random, ADD, MOD), symbol, factor);
    default: return symbol;
    }
}

static void add_symbol(world *w, uint32_t n) {
    static const int64_t lowers[] = {0, 1, 2, 2, 2, 5, FW_UNBOUNDED};
    int64_t lower = lowers[random_bits(&w->random) % FW_COUNT(lowers)];
    int64_t least = lower == FW_UNBOUNDED ? -4 : lower;
    fw_expr expr = fw_expr_symbol(w->algebra, lower, least + random_between(&w->random, 0, 9));
    tracked made = {expr, UINT32_MAX, {0}, shown(w, expr)};
    for (int p = 0; p < POINTS; p++) {
        made.values[p] = w->symbols[p][n] = least + random_between(&w->random, 0, p % 2 ? 2 : 14);
    }
    w->pool[w->count++] = made;
}

static void add_variable(world *w, uint32_t n) {
    tracked extent = w->extents[n] = any_size(w);
    tracked made = {fw_expr_variable(w->algebra, n, extent.expr), 0, {0}, fw_format(w->context, "i%u", n)};
    for (int p = 0; p < POINTS; p++) {
        if (extent.is_defined >> p & 1 && extent.values[p] > 0) {
            int64_t last = extent.values[p] - 1;
            int64_t choices[] = {0, last, random_between(&w->random, 0, last),
                                 random_between(&w->random, 0, last)};
            made.values[p] = w->variables[p][n] = choices[random_between(&w->random, 0, 3)];
            made.is_defined |= 1U << p;
        }
    }
    w->pool[w->count++] = made;
}

static tracked grow(world *w) {
    tracked x = any(w);
    tracked size = any_size(w);
    int n = (int)random_between(&w->random, 0, VARIABLES - 1);
    switch (random_between(&w->random, 0, 6)) {
    case 0: return apply(w, ADD, apply(w, MUL, x, w->extents[n]), w->pool[SYMBOLS + n]);
    case 1: return apply(w, random_between(&w->random, 0, 1) ? DIV : MOD, x, w->extents[n]);
    case 2: return apply(w, random_between(&w->random, 0, 1) ? DIV : MOD, x, size);
    case 3: return apply(w, ADD, apply(w, MUL, apply(w, DIV, x, size), size), apply(w, MOD, x, size));
    case 4: return apply(w, ADD, x, constant(w, random_between(&w->random, -5, 5)));
    default: return apply(w, (int)(random_bits(&w->random) % FW_COUNT(operations)), x, any(w));
    }
}

static world *new_world(fw_context *context, uint64_t seed) {
    world *w = FW_NEW(context, world, 1);
    w->context = context;
    w->algebra = fw_algebra_new(context);
    w->random = seed;
    for (uint32_t n = 0; n < SYMBOLS; n++) {
        add_symbol(w, n);
    }
    for (uint32_t n = 0; n < VARIABLES; n++) {
        add_variable(w, n);
    }
    while (w->count < MAX_POOL) {
        tracked made = grow(w);
        if (fw_expr_term_count(w->algebra, made.expr) <= 8) {
            w->pool[w->count++] = made;
        }
    }
    return w;
}

static void rewrites_keep_values(fw_context *context, uint64_t seed) {
    world *w = new_world(context, seed);
    for (int i = 0; i < w->count; i++) {
        const tracked *x = &w->pool[i];
        check_values(w, x, fw_expr_rejoin(w->algebra, x->expr));
        tracked divisor = any_size(w);
        fw_expr quotient = fw_expr_exact_div(w->algebra, x->expr, divisor.expr);
        CHECK(quotient == FW_NONE || fw_expr_mul(w->algebra, quotient, divisor.expr) == x->expr);
        uint32_t n = (uint32_t)random_between(&w->random, 0, VARIABLES - 1);
        fw_expr step = FW_NONE;
        fw_expr rest = FW_NONE;
        if (fw_expr_linear(w->algebra, x->expr, n, &step, &rest)) {
            CHECK(!((fw_expr_variables(w->algebra, step) | fw_expr_variables(w->algebra, rest)) >> n & 1));
            fw_expr moving = fw_expr_mul(w->algebra, step, w->pool[SYMBOLS + n].expr);
            check_values(w, x, fw_expr_add(w->algebra, rest, moving));
        }
    }
}

TEST(expressions_keep_their_values_through_every_rewrite) {
    for_each_seed(600, rewrites_keep_values);
}

static void check_claim(world *w, tracked a, tracked b) {
    if (fw_expr_proves_le(w->algebra, a.expr, b.expr)) {
        for (int p = 0; p < POINTS; p++) {
            CHECK_THAT(!((a.is_defined & b.is_defined) >> p & 1) || a.values[p] <= b.values[p],
                       "%s <= %s was proved, and is false at%s", shown(w, a.expr), shown(w, b.expr),
                       shown_point(w, p));
        }
    }
}

static void proofs_are_true(fw_context *context, uint64_t seed) {
    world *w = new_world(context, seed);
    for (int i = 0; i < w->count; i++) {
        // A claim that is false at one point alone is the likeliest to slip through.
        tracked gap = apply(w, SUB, w->pool[i], any(w));
        int64_t least = MAX_VALUE;
        for (int p = 0; p < POINTS; p++) {
            least = gap.is_defined >> p & 1 ? FW_MIN(least, gap.values[p]) : least;
        }
        check_claim(w, constant(w, least + 1), gap);
        check_claim(w, w->pool[i], any_size(w));
        check_claim(w, constant(w, 0), w->pool[i]);
    }
}

TEST(what_is_proved_is_true) {
    for_each_seed(600, proofs_are_true);
}

// Values come from the algebra here, so the expressions must be defined at every point.
static void substitution_commutes(fw_context *context, uint64_t seed) {
    world *w = new_world(context, seed);
    tracked values[VARIABLES];
    fw_expr exprs[VARIABLES];
    uint32_t is_defined = UINT32_MAX;
    for (int n = 0; n < VARIABLES; n++) {
        values[n] = apply(w, MOD, any(w), w->extents[n]);
        exprs[n] = values[n].expr;
        is_defined &= values[n].is_defined & w->pool[SYMBOLS + n].is_defined;
    }
    for (int i = 0; i < w->count; i++) {
        tracked expected = w->pool[i];
        if (expected.is_defined != UINT32_MAX || !is_defined) {
            continue;
        }
        expected.is_defined = is_defined;
        for (int p = 0; p < POINTS; p++) {
            int64_t moved[VARIABLES] = {values[0].values[p], values[1].values[p], values[2].values[p]};
            expected.values[p] = fw_expr_evaluate(w->algebra, expected.expr, w->symbols[p], moved);
        }
        check_values(w, &expected, fw_expr_substitute(w->algebra, expected.expr, exprs, VARIABLES));
    }
}

TEST(substitution_commutes_with_evaluation) {
    for_each_seed(600, substitution_commutes);
}

static fw_order shuffled(uint64_t *random, int rank) {
    fw_order order = fw_row_major();
    for (int d = 1; d < rank; d++) {
        int64_t other = random_between(random, 0, d);
        order.at[d] = order.at[other];
        order.at[other] = (uint8_t)d;
    }
    return order;
}

static void layouts_cancel(fw_context *context, uint64_t seed) {
    fw_algebra *algebra = fw_algebra_new(context);
    fw_expr sizes[] = {FW_ONE,
                       fw_expr_int(algebra, 2),
                       fw_expr_int(algebra, 3),
                       fw_expr_int(algebra, 12),
                       fw_expr_symbol(algebra, 2, 5),
                       fw_expr_symbol(algebra, 2, 8)};
    fw_dims shape = {.rank = (int)random_between(&seed, 0, 4)};
    for (int d = 0; d < shape.rank; d++) {
        shape.at[d] = sizes[random_bits(&seed) % FW_COUNT(sizes)];
    }
    fw_order order = shuffled(&seed, shape.rank);
    fw_dims strides = fw_dense_strides(algebra, shape, order);
    fw_expr count = fw_dims_product(algebra, shape);
    CHECK(fw_span(algebra, shape, strides) == count);

    fw_order found;
    CHECK(fw_is_dense(algebra, shape, strides, &found));
    fw_dims index = fw_dims_index(algebra, shape);
    fw_expr address = fw_address(algebra, index, strides);
    CHECK(fw_address(algebra, index, fw_dense_strides(algebra, shape, found)) == address);
    CHECK(fw_expr_proves_le(algebra, address, fw_expr_offset(algebra, count, -1)));
    CHECK(fw_dims_equal(fw_unflatten(algebra, address, shape, order), index));

    fw_expr position = fw_expr_variable(algebra, 0, count);
    CHECK(fw_address(algebra, fw_unflatten(algebra, position, shape, order), strides) == position);
}

TEST(flattening_and_unflattening_cancel_exactly) {
    for_each_seed(2000, layouts_cancel);
}

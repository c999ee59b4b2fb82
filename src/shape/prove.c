// Proofs of inequalities, and the minimum and maximum that they simplify.
//
// To show that a polynomial is never negative, write it as `slope * t + rest` for its newest atom t, find the
// sign of the slope, and replace t by the bound that makes the polynomial smallest. An atom's bounds hold
// only older atoms, so this ends at a constant.
#include "shape/algebra.h"

enum { MAX_STEPS = 400, MAX_PROVED_TERMS = 24 };

typedef struct {
    fw_expr slope, rest;
} line;

static bool is_nonnegative(fw_algebra *algebra, fw_expr expr);

static bool holds_at(fw_algebra *algebra, line claim, fw_expr bound) {
    return bound != FW_NONE &&
           is_nonnegative(algebra,
                          fw_expr_add(algebra, fw_expr_mul(algebra, claim.slope, bound), claim.rest));
}

static fw_expr newest_atom(const fw_algebra *algebra, fw_expr expr, bool among_variables) {
    fw_expr newest = FW_ZERO;
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, expr); i++) {
        fw_term term = fw_expr_term(algebra, expr, i);
        for (uint32_t k = 0; k < term.degree; k++) {
            if (!among_variables || fw_expr_variables(algebra, term.factors[k])) {
                newest = FW_MAX(newest, term.factors[k]);
            }
        }
    }
    return newest;
}

static line line_in(fw_algebra *algebra, fw_expr expr, fw_expr atom) {
    uint32_t begin = fw_sum_begin(algebra);
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, expr); i++) {
        fw_term quotient;
        if (fw_term_divide(algebra, fw_expr_term(algebra, expr, i), fw_expr_term(algebra, atom, 0),
                           &quotient)) {
            fw_sum_add(algebra, quotient);
        }
    }
    fw_expr slope = fw_sum_end(algebra, begin);
    return (line){slope, fw_expr_sub(algebra, expr, fw_expr_mul(algebra, slope, atom))};
}

// 1 or -1 for a slope that never has the other sign, else 0.
static int sign_of(fw_algebra *algebra, fw_expr slope) {
    return is_nonnegative(algebra, slope) ? 1 : -is_nonnegative(algebra, fw_expr_scale(algebra, slope, -1));
}

static fw_expr extreme(fw_algebra *algebra, fw_expr expr, bool is_upper);

// A bound of an atom that holds no variable, or FW_NONE.
static fw_expr atom_extreme(fw_algebra *algebra, const fw_atom *atom, bool is_upper) {
    if (atom->kind == FW_ATOM_VARIABLE || atom->kind == FW_ATOM_MOD) {
        fw_expr extent = atom->kind == FW_ATOM_MOD ? atom->right : atom->left;
        return is_upper ? extreme(algebra, fw_expr_offset(algebra, extent, -1), true) : FW_ZERO;
    }
    if (atom->kind == FW_ATOM_DIV && fw_expr_variables(algebra, atom->right)) {
        return FW_NONE;
    }
    fw_expr left = extreme(algebra, atom->left, is_upper);
    fw_expr right = extreme(algebra, atom->right, is_upper);
    return left == FW_NONE || right == FW_NONE ? FW_NONE : fw_atom_build(algebra, atom->kind, left, right);
}

static fw_expr extreme(fw_algebra *algebra, fw_expr expr, bool is_upper) {
    while (fw_expr_variables(algebra, expr)) {
        fw_expr atom = newest_atom(algebra, expr, true);
        line parts = line_in(algebra, expr, atom);
        int sign = ++algebra->proof_steps > MAX_STEPS ? 0 : sign_of(algebra, parts.slope);
        fw_expr bound =
            sign ? atom_extreme(algebra, fw_expr_atom(algebra, atom), is_upper == (sign > 0)) : FW_NONE;
        if (bound == FW_NONE) {
            return FW_NONE;
        }
        expr = fw_expr_add(algebra, fw_expr_mul(algebra, parts.slope, bound), parts.rest);
    }
    return expr;
}

// For t = div(a, b), `b * t` lies from `a - b + 1` to `a`, and an integer above `-1` is not negative.
static bool holds_for_quotient(fw_algebra *algebra, line claim, fw_expr expr, bool needs_upper) {
    const fw_atom *atom = fw_expr_atom(algebra, expr);
    if (!needs_upper && is_nonnegative(algebra, claim.rest) && is_nonnegative(algebra, atom->left)) {
        return true;
    }
    if (fw_expr_variables(algebra, expr) &&
        holds_at(algebra, claim, atom_extreme(algebra, atom, needs_upper))) {
        return true;
    }
    fw_expr slack = fw_expr_offset(algebra, atom->right, -1);
    line scaled = {claim.slope, fw_expr_add(algebra, fw_expr_mul(algebra, claim.rest, atom->right), slack)};
    return holds_at(algebra, scaled, needs_upper ? atom->left : fw_expr_sub(algebra, atom->left, slack));
}

static bool search(fw_algebra *algebra, fw_expr expr) {
    fw_expr newest = newest_atom(algebra, expr, fw_expr_variables(algebra, expr) != 0);
    const fw_atom *atom = fw_expr_atom(algebra, newest);
    line claim = line_in(algebra, expr, newest);
    int sign = sign_of(algebra, claim.slope);
    if (atom->kind == FW_ATOM_MIN || atom->kind == FW_ATOM_MAX) {
        if (sign == (atom->kind == FW_ATOM_MAX ? 1 : -1)) {
            return holds_at(algebra, claim, atom->left) || holds_at(algebra, claim, atom->right);
        }
        return holds_at(algebra, claim, atom->left) && holds_at(algebra, claim, atom->right);
    }
    if (sign == 0) {
        return false;
    }
    switch (atom->kind) {
    case FW_ATOM_SYMBOL: {
        int64_t lower = fw_symbol_lower(algebra, atom->number);
        return sign > 0 && lower != FW_UNBOUNDED && holds_at(algebra, claim, fw_expr_int(algebra, lower));
    }
    case FW_ATOM_VARIABLE:
        return holds_at(algebra, claim, sign > 0 ? FW_ZERO : fw_expr_offset(algebra, atom->left, -1));
    case FW_ATOM_MOD:
        return holds_at(algebra, claim, sign > 0 ? FW_ZERO : fw_expr_offset(algebra, atom->right, -1)) ||
               (sign < 0 && is_nonnegative(algebra, atom->left) && holds_at(algebra, claim, atom->left));
    default: return holds_for_quotient(algebra, claim, newest, sign < 0);
    }
}

static bool is_nonnegative(fw_algebra *algebra, fw_expr expr) {
    fw_polynomial facts = *fw_polynomial_of(algebra, expr);
    if (facts.samples[FW_AT_FIRST] < 0 || facts.samples[FW_AT_LAST] < 0) {
        return false;
    }
    if (facts.sign != FW_SIGN_UNTRIED || fw_expr_is_int(algebra, expr, NULL)) {
        return facts.sign != FW_SIGN_UNPROVEN;
    }
    if (++algebra->proof_steps > MAX_STEPS || facts.term_count > MAX_PROVED_TERMS) {
        return false;
    }
    uint64_t overflows = algebra->overflows;
    bool is_proved = search(algebra, expr) && algebra->overflows == overflows;
    if (is_proved || algebra->proof_steps <= MAX_STEPS) {
        fw_polynomial_of(algebra, expr)->sign = is_proved ? FW_SIGN_NONNEGATIVE : FW_SIGN_UNPROVEN;
    }
    return is_proved;
}

bool fw_expr_proves_le(fw_algebra *algebra, fw_expr a, fw_expr b) {
    int64_t low = 0;
    int64_t high = 0;
    bool is_bounded = fw_expr_is_int(algebra, b, &high);
    if (a == b || (is_bounded && high == INT64_MAX)) {
        return true;
    }
    if (is_bounded && fw_expr_is_int(algebra, a, &low)) {
        return low <= high;
    }
    if (algebra->proof_depth++ == 0) {
        algebra->proof_steps = 0;
    }
    uint64_t overflows = algebra->overflows;
    fw_expr gap = fw_expr_sub(algebra, b, a);
    bool is_proved = algebra->overflows == overflows && is_nonnegative(algebra, gap);
    algebra->proof_depth--;
    return is_proved;
}

static fw_expr choose(fw_algebra *algebra, fw_atom_kind kind, fw_expr a, fw_expr b) {
    if (fw_expr_proves_le(algebra, a, b)) {
        return kind == FW_ATOM_MIN ? a : b;
    }
    if (fw_expr_proves_le(algebra, b, a)) {
        return kind == FW_ATOM_MIN ? b : a;
    }
    return fw_atom_intern(algebra, (fw_atom){.kind = kind, .left = FW_MAX(a, b), .right = FW_MIN(a, b)});
}

fw_expr fw_expr_min(fw_algebra *algebra, fw_expr a, fw_expr b) {
    return choose(algebra, FW_ATOM_MIN, a, b);
}

fw_expr fw_expr_max(fw_algebra *algebra, fw_expr a, fw_expr b) {
    return choose(algebra, FW_ATOM_MAX, a, b);
}

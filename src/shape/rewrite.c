// Makes one expression from another: substitutes for its variables or a symbol, finds its slope in one of
// them, and rejoins a quotient and a remainder, as `n * (x / n) + x % n` into `x`. Substitution builds each
// atom anew, so it is simplified for its new operands.
#include "shape/algebra.h"

fw_expr fw_atom_build(fw_algebra *algebra, fw_atom_kind kind, fw_expr left, fw_expr right) {
    switch (kind) {
    case FW_ATOM_DIV: return fw_expr_div(algebra, left, right);
    case FW_ATOM_MOD: return fw_expr_mod(algebra, left, right);
    case FW_ATOM_MIN: return fw_expr_min(algebra, left, right);
    default: return fw_expr_max(algebra, left, right);
    }
}

// `div(a, b)`, where `div(div(x, n) + y, b)` is written `div(x + n * y, n * b)`. An index into three
// dimensions has that second form for the first of them, and the dividend of the first form for the next.
static fw_expr flat_quotient(fw_algebra *algebra, fw_expr a, fw_expr b) {
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, a); i++) {
        fw_expr term = fw_term_expr(algebra, fw_expr_term(algebra, a, i));
        const fw_atom *inner = fw_expr_atom(algebra, term);
        int64_t product = 0;
        if (inner && inner->kind == FW_ATOM_DIV && fw_expr_proves_le(algebra, FW_ONE, inner->right) &&
            !__builtin_mul_overflow(fw_expr_hint(algebra, inner->right), fw_expr_hint(algebra, b),
                                    &product)) {
            fw_expr rest = fw_expr_mul(algebra, fw_expr_sub(algebra, a, term), inner->right);
            return fw_expr_div(algebra, fw_expr_add(algebra, inner->left, rest),
                               fw_expr_mul(algebra, inner->right, b));
        }
    }
    return fw_expr_div(algebra, a, b);
}

typedef fw_expr divider(fw_algebra *algebra, fw_expr a, fw_expr b);

// What changes in a term if its first remainder `mod(x, n)` is written `x - n * div(x, n)`.
static fw_expr opened_remainder(fw_algebra *algebra, fw_term term, divider *divide) {
    for (uint32_t k = 0; k < term.degree; k++) {
        const fw_atom *atom = fw_expr_atom(algebra, term.factors[k]);
        fw_term others;
        if (atom->kind == FW_ATOM_MOD &&
            fw_term_divide(algebra, term, fw_expr_term(algebra, term.factors[k], 0), &others)) {
            fw_expr whole = fw_expr_mul(algebra, divide(algebra, atom->left, atom->right), atom->right);
            fw_expr change = fw_expr_sub(algebra, fw_expr_sub(algebra, atom->left, whole), term.factors[k]);
            return fw_expr_mul(algebra, fw_term_expr(algebra, others), change);
        }
    }
    return FW_ZERO;
}

// Opens each remainder alone, and then all together, since a symbolic stride spreads one over several terms.
static fw_expr rejoin_once(fw_algebra *algebra, fw_expr expr, divider *divide) {
    fw_expr all_opened = expr;
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, expr); i++) {
        fw_expr change = opened_remainder(algebra, fw_expr_term(algebra, expr, i), divide);
        fw_expr opened = fw_expr_add(algebra, expr, change);
        if (fw_expr_cost(algebra, opened) < fw_expr_cost(algebra, expr)) {
            return opened;
        }
        all_opened = fw_expr_add(algebra, all_opened, change);
    }
    return fw_expr_cost(algebra, all_opened) < fw_expr_cost(algebra, expr) ? all_opened : expr;
}

fw_expr fw_expr_rejoin(fw_algebra *algebra, fw_expr expr) {
    while (fw_expr_cost(algebra, expr) > 1) {
        fw_expr simpler = rejoin_once(algebra, expr, flat_quotient);
        simpler = simpler == expr ? rejoin_once(algebra, expr, fw_expr_div) : simpler;
        if (simpler == expr) {
            break;
        }
        expr = simpler;
    }
    return expr;
}

typedef struct {
    const fw_expr *variables; // As in `fw_expr_substitute`.
    uint32_t count;
    uint32_t symbol; // Or FW_NONE.
    fw_expr value;
} substitution;

static fw_expr substitute(fw_algebra *algebra, fw_expr expr, const substitution *by);

static fw_expr substitute_atom(fw_algebra *algebra, fw_expr expr, fw_atom atom, const substitution *by) {
    if (atom.kind == FW_ATOM_SYMBOL) {
        return atom.number == by->symbol ? by->value : expr;
    }
    if (atom.kind == FW_ATOM_VARIABLE && by->symbol == FW_NONE) {
        return atom.number < by->count && by->variables[atom.number] != FW_NONE ? by->variables[atom.number]
                                                                                : expr;
    }
    fw_expr left = substitute(algebra, atom.left, by);
    return atom.kind == FW_ATOM_VARIABLE
               ? fw_expr_variable(algebra, atom.number, left)
               : fw_atom_build(algebra, atom.kind, left, substitute(algebra, atom.right, by));
}

static fw_expr substitute(fw_algebra *algebra, fw_expr expr, const substitution *by) {
    fw_polynomial facts = *fw_polynomial_of(algebra, expr);
    if (!facts.variables && by->symbol == FW_NONE) {
        return expr;
    }
    if (facts.substitution == algebra->substitutions) {
        return facts.substituted;
    }
    fw_expr result = FW_ZERO;
    if (facts.atom) {
        result = substitute_atom(algebra, expr, *facts.atom, by);
    } else {
        for (uint32_t i = 0; i < facts.term_count; i++) {
            fw_expr product = fw_expr_int(algebra, facts.terms[i].coefficient);
            for (uint32_t k = 0; k < facts.terms[i].degree; k++) {
                product = fw_expr_mul(algebra, product, substitute(algebra, facts.terms[i].factors[k], by));
            }
            result = fw_expr_add(algebra, result, product);
        }
        result = fw_expr_rejoin(algebra, result);
    }
    fw_polynomial_of(algebra, expr)->substitution = algebra->substitutions;
    return fw_polynomial_of(algebra, expr)->substituted = result;
}

fw_expr fw_expr_substitute(fw_algebra *algebra, fw_expr expr, const fw_expr *values, uint32_t count) {
    algebra->substitutions++;
    return substitute(algebra, expr, &(substitution){.variables = values, .count = count, .symbol = FW_NONE});
}

fw_expr fw_expr_fix_symbol(fw_algebra *algebra, fw_expr expr, uint32_t symbol, int64_t value) {
    algebra->substitutions++;
    return substitute(algebra, expr, &(substitution){.symbol = symbol, .value = fw_expr_int(algebra, value)});
}

bool fw_expr_linear(fw_algebra *algebra, fw_expr expr, uint32_t variable, fw_expr *step, fw_expr *rest) {
    uint64_t bit = UINT64_C(1) << FW_MIN(variable, 63);
    fw_expr found = FW_NONE;
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, expr); i++) {
        fw_term term = fw_expr_term(algebra, expr, i);
        for (uint32_t k = 0; k < term.degree; k++) {
            const fw_atom *atom = fw_expr_atom(algebra, term.factors[k]);
            if (atom->kind == FW_ATOM_VARIABLE && atom->number == variable) {
                found = term.factors[k];
            }
        }
    }
    fw_division parts =
        found == FW_NONE ? (fw_division){FW_ZERO, expr} : fw_long_divide(algebra, expr, found);
    *step = parts.quotient;
    *rest = parts.remainder;
    return !((fw_expr_variables(algebra, *step) | fw_expr_variables(algebra, *rest)) & bit);
}

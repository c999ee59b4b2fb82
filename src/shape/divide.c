// Floor division and remainder. Long division takes the plain multiples of the divisor out of the dividend.
// If the prover can show that the rest is below the divisor, no atom is needed: `(8 * i + j) / 8` is `i` for
// j below 8. Most of what a reshape introduces cancels in this way.
#include "shape/algebra.h"

enum { MAX_DIVISION_ROUNDS = 8 };

// The factors that `a` shares with `b`, or else those that it does not.
static uint32_t filter_factors(fw_term a, fw_term b, bool shared, fw_expr *out) {
    uint32_t count = 0;
    for (uint32_t i = 0, k = 0; i < a.degree; i++) {
        while (k < b.degree && b.factors[k] > a.factors[i]) {
            k++;
        }
        bool matches = k < b.degree && b.factors[k] == a.factors[i];
        k += matches;
        if (matches == shared) {
            if (out) {
                out[count] = a.factors[i];
            }
            count++;
        }
    }
    return count;
}

static fw_term filtered_term(fw_algebra *algebra, int64_t coefficient, fw_term a, fw_term b, bool shared) {
    uint32_t degree = filter_factors(a, b, shared, NULL);
    if (degree == 0 || degree == a.degree) {
        return (fw_term){coefficient, degree, a.factors};
    }
    fw_expr *factors = FW_NEW(algebra->context, fw_expr, degree);
    filter_factors(a, b, shared, factors);
    return (fw_term){coefficient, degree, factors};
}

bool fw_term_divide(fw_algebra *algebra, fw_term term, fw_term divisor, fw_term *quotient) {
    if (fw_atom_apply(FW_ATOM_MOD, term.coefficient, divisor.coefficient) != 0 ||
        filter_factors(term, divisor, true, NULL) != divisor.degree) {
        return false;
    }
    int64_t coefficient = fw_atom_apply(FW_ATOM_DIV, term.coefficient, divisor.coefficient);
    *quotient = filtered_term(algebra, coefficient, term, divisor, false);
    return true;
}

static fw_term common_divisor(fw_algebra *algebra, fw_term a, fw_term b) {
    int64_t x = a.coefficient;
    for (int64_t y = b.coefficient; y != 0;) {
        int64_t rest = y == -1 ? 0 : x % y;
        x = y;
        y = rest;
    }
    return filtered_term(algebra, x == INT64_MIN ? 1 : FW_MAX(x, -x), a, b, true);
}

// The largest term that divides every term.
static fw_term content_of(fw_algebra *algebra, fw_expr expr) {
    fw_term content = fw_expr_term(algebra, expr, 0);
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, expr); i++) {
        content = common_divisor(algebra, content, fw_expr_term(algebra, expr, i));
    }
    return content;
}

fw_division fw_long_divide(fw_algebra *algebra, fw_expr a, fw_expr b) {
    fw_division division = {FW_ZERO, a};
    fw_term leading = fw_expr_term(algebra, b, 0);
    for (int round = 0; round < MAX_DIVISION_ROUNDS; round++) {
        uint32_t begin = fw_sum_begin(algebra);
        for (uint32_t i = 0; i < fw_expr_term_count(algebra, division.remainder); i++) {
            fw_term term = fw_expr_term(algebra, division.remainder, i);
            fw_term quotient;
            if (term.degree == 0 && leading.degree == 0) {
                int64_t whole = fw_atom_apply(FW_ATOM_DIV, term.coefficient, leading.coefficient);
                fw_sum_add(algebra, (fw_term){.coefficient = whole});
            } else if (fw_term_divide(algebra, term, leading, &quotient)) {
                fw_sum_add(algebra, quotient);
            }
        }
        fw_expr found = fw_sum_end(algebra, begin);
        if (found == FW_ZERO) {
            break;
        }
        division.quotient = fw_expr_add(algebra, division.quotient, found);
        division.remainder = fw_expr_sub(algebra, division.remainder, fw_expr_mul(algebra, found, b));
    }
    return division;
}

fw_expr fw_expr_exact_div(fw_algebra *algebra, fw_expr a, fw_expr b) {
    if (b == FW_ZERO) {
        return FW_NONE;
    }
    fw_division division = fw_long_divide(algebra, a, b);
    return division.remainder == FW_ZERO ? division.quotient : FW_NONE;
}

static bool is_below(fw_algebra *algebra, fw_expr a, fw_expr b) {
    return fw_expr_proves_le(algebra, fw_expr_offset(algebra, a, 1), b) &&
           fw_expr_proves_le(algebra, FW_ZERO, a);
}

// Whether the true quotient and remainder need no new atom. If not, `division` is still a valid split.
static bool divides_out(fw_algebra *algebra, fw_expr a, fw_expr b, fw_division *division) {
    *division = fw_long_divide(algebra, a, b);
    if (division->remainder == FW_ZERO || is_below(algebra, division->remainder, b)) {
        return true;
    }
    fw_expr raised = fw_expr_add(algebra, division->remainder, b);
    if (is_below(algebra, raised, b)) {
        *division = (fw_division){fw_expr_offset(algebra, division->quotient, -1), raised};
        return true;
    }
    if (fw_expr_term_count(algebra, b) > 1 &&
        fw_expr_term_count(algebra, division->remainder) >= fw_expr_term_count(algebra, a)) {
        *division = (fw_division){FW_ZERO, a};
    }
    return false;
}

// Finds a proper factor of `b` by which `a` divides out, so that both can be divided by it first.
static bool find_shared_factor(fw_algebra *algebra, fw_expr a, fw_expr b, fw_expr *factor,
                               fw_division *parts) {
    fw_term content = content_of(algebra, b);
    uint32_t count = fw_expr_term_count(algebra, a);
    for (uint32_t i = 0; i <= count; i++) {
        *factor = i < count
                      ? fw_term_expr(algebra, common_divisor(algebra, content, fw_expr_term(algebra, a, i)))
                      : fw_expr_exact_div(algebra, b, fw_term_expr(algebra, content));
        if (*factor != FW_NONE && *factor != FW_ONE && *factor != b &&
            fw_expr_exact_div(algebra, b, *factor) != FW_NONE &&
            fw_expr_proves_le(algebra, FW_ZERO, *factor) && divides_out(algebra, a, *factor, parts)) {
            return true;
        }
    }
    return false;
}

static fw_expr divide_remainder(fw_algebra *algebra, fw_expr a, fw_expr b) {
    fw_expr factor = FW_NONE;
    fw_division parts;
    if (find_shared_factor(algebra, a, b, &factor, &parts)) {
        return fw_expr_div(algebra, parts.quotient, fw_expr_exact_div(algebra, b, factor));
    }
    fw_expr leading = fw_term_expr(algebra, fw_expr_term(algebra, a, 0));
    fw_expr rest = fw_expr_sub(algebra, a, leading);
    const fw_atom *inner = fw_expr_atom(algebra, leading);
    if (inner && inner->kind == FW_ATOM_DIV && fw_expr_is_int(algebra, rest, NULL)) {
        int64_t product = 0;
        if (!__builtin_mul_overflow(fw_expr_hint(algebra, inner->right), fw_expr_hint(algebra, b),
                                    &product)) {
            fw_expr numerator = fw_expr_add(algebra, inner->left, fw_expr_mul(algebra, rest, inner->right));
            return fw_expr_div(algebra, numerator, fw_expr_mul(algebra, inner->right, b));
        }
    }
    if (inner && inner->kind == FW_ATOM_MOD && rest == FW_ZERO) {
        fw_expr period = fw_expr_exact_div(algebra, inner->right, b);
        if (period != FW_NONE) {
            return fw_expr_mod(algebra, fw_expr_div(algebra, inner->left, b), period);
        }
    }
    return fw_atom_intern(algebra, (fw_atom){.kind = FW_ATOM_DIV, .left = a, .right = b});
}

static bool is_void_divisor(const fw_algebra *algebra, fw_expr b) {
    int64_t value = 0;
    return fw_expr_is_int(algebra, b, &value) && value <= 0;
}

fw_expr fw_expr_div(fw_algebra *algebra, fw_expr a, fw_expr b) {
    if (a == FW_ZERO || b == FW_ONE) {
        return a;
    }
    if (is_void_divisor(algebra, b)) {
        return FW_ZERO;
    }
    fw_division division;
    if (divides_out(algebra, a, b, &division)) {
        return division.quotient;
    }
    return fw_expr_add(algebra, division.quotient, divide_remainder(algebra, division.remainder, b));
}

// Modulo b, `k * mod(x, c)` is `k * x` if b divides `k * c`.
static fw_expr drop_inner_remainder(fw_algebra *algebra, fw_expr a, fw_expr b) {
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, a); i++) {
        fw_term term = fw_expr_term(algebra, a, i);
        const fw_atom *inner = term.degree == 1 ? fw_expr_atom(algebra, term.factors[0]) : NULL;
        if (inner && inner->kind == FW_ATOM_MOD &&
            fw_expr_exact_div(algebra, fw_expr_scale(algebra, inner->right, term.coefficient), b) !=
                FW_NONE) {
            fw_expr change = fw_expr_sub(algebra, inner->left, term.factors[0]);
            return fw_expr_add(algebra, a, fw_expr_scale(algebra, change, term.coefficient));
        }
    }
    return a;
}

fw_expr fw_expr_mod(fw_algebra *algebra, fw_expr a, fw_expr b) {
    if (a == FW_ZERO || b == FW_ONE || is_void_divisor(algebra, b)) {
        return FW_ZERO;
    }
    fw_division division;
    if (divides_out(algebra, a, b, &division)) {
        return division.remainder;
    }
    a = division.remainder;
    fw_expr factor = FW_NONE;
    if (find_shared_factor(algebra, a, b, &factor, &division)) {
        fw_expr high = fw_expr_mod(algebra, division.quotient, fw_expr_exact_div(algebra, b, factor));
        return fw_expr_add(algebra, fw_expr_mul(algebra, high, factor), division.remainder);
    }
    fw_expr simpler = drop_inner_remainder(algebra, a, b);
    if (simpler != a) {
        return fw_expr_mod(algebra, simpler, b);
    }
    return fw_atom_intern(algebra, (fw_atom){.kind = FW_ATOM_MOD, .left = a, .right = b});
}

fw_expr fw_expr_ceil_div(fw_algebra *algebra, fw_expr a, fw_expr b) {
    return fw_expr_div(algebra, fw_expr_offset(algebra, fw_expr_add(algebra, a, b), -1), b);
}

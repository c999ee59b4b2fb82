// Reading, evaluating and printing expressions.
#include "shape/algebra.h"

#include <inttypes.h>

fw_context *fw_algebra_context(const fw_algebra *algebra) {
    return algebra->context;
}

uint32_t fw_symbol_count(const fw_algebra *algebra) {
    return algebra->symbols.count;
}

fw_expr fw_symbol_expr(const fw_algebra *algebra, uint32_t number) {
    return algebra->symbols.at[number].expr;
}

int64_t fw_symbol_lower(const fw_algebra *algebra, uint32_t number) {
    return algebra->symbols.at[number].lower;
}

uint32_t fw_expr_term_count(const fw_algebra *algebra, fw_expr expr) {
    return fw_polynomial_of(algebra, expr)->term_count;
}

fw_term fw_expr_term(const fw_algebra *algebra, fw_expr expr, uint32_t index) {
    return fw_polynomial_of(algebra, expr)->terms[index];
}

const fw_atom *fw_expr_atom(const fw_algebra *algebra, fw_expr expr) {
    return fw_polynomial_of(algebra, expr)->atom;
}

bool fw_expr_is_int(const fw_algebra *algebra, fw_expr expr, int64_t *value) {
    const fw_polynomial *polynomial = fw_polynomial_of(algebra, expr);
    if (polynomial->term_count > 0 && polynomial->terms[0].degree > 0) {
        return false;
    }
    if (value) {
        *value = polynomial->samples[FW_AT_HINT];
    }
    return true;
}

int64_t fw_expr_hint(const fw_algebra *algebra, fw_expr expr) {
    return fw_polynomial_of(algebra, expr)->samples[FW_AT_HINT];
}

uint64_t fw_expr_variables(const fw_algebra *algebra, fw_expr expr) {
    return fw_polynomial_of(algebra, expr)->variables;
}

uint32_t fw_expr_cost(const fw_algebra *algebra, fw_expr expr) {
    return fw_polynomial_of(algebra, expr)->cost;
}

int64_t fw_atom_apply(fw_atom_kind kind, int64_t left, int64_t right) {
    if (kind == FW_ATOM_MIN || kind == FW_ATOM_MAX) {
        return (left < right) == (kind == FW_ATOM_MIN) ? left : right;
    }
    if (right == 0 || right == -1) {
        return kind == FW_ATOM_DIV && right == -1 ? (int64_t)(0 - (uint64_t)left) : 0;
    }
    bool was_rounded_up = left % right != 0 && (left < 0) != (right < 0);
    return kind == FW_ATOM_DIV ? left / right - was_rounded_up : left % right + (was_rounded_up ? right : 0);
}

int64_t fw_expr_evaluate(const fw_algebra *algebra, fw_expr expr, const int64_t *symbols,
                         const int64_t *variables) {
    const fw_polynomial *polynomial = fw_polynomial_of(algebra, expr);
    const fw_atom *atom = polynomial->atom;
    if (!atom) {
        uint64_t sum = 0;
        for (uint32_t i = 0; i < polynomial->term_count; i++) {
            const fw_term *term = &polynomial->terms[i];
            uint64_t product = (uint64_t)term->coefficient;
            for (uint32_t k = 0; k < term->degree; k++) {
                product *= (uint64_t)fw_expr_evaluate(algebra, term->factors[k], symbols, variables);
            }
            sum += product;
        }
        return (int64_t)sum;
    }
    switch (atom->kind) {
    case FW_ATOM_SYMBOL: return symbols[atom->number];
    case FW_ATOM_VARIABLE: return variables ? variables[atom->number] : 0;
    default:
        return fw_atom_apply(atom->kind, fw_expr_evaluate(algebra, atom->left, symbols, variables),
                             fw_expr_evaluate(algebra, atom->right, symbols, variables));
    }
}

static void print_atom(fw_text *text, const fw_algebra *algebra, const fw_atom *atom) {
    static const char *const names[] = {[FW_ATOM_SYMBOL] = "s", [FW_ATOM_VARIABLE] = "i",
                                        [FW_ATOM_DIV] = "div",  [FW_ATOM_MOD] = "mod",
                                        [FW_ATOM_MIN] = "min",  [FW_ATOM_MAX] = "max"};
    fw_print(text, "%s", names[atom->kind]);
    if (atom->kind == FW_ATOM_SYMBOL || atom->kind == FW_ATOM_VARIABLE) {
        fw_print(text, "%u", atom->number);
        return;
    }
    fw_print(text, "(");
    fw_expr_print(text, algebra, atom->left);
    fw_print(text, ", ");
    fw_expr_print(text, algebra, atom->right);
    fw_print(text, ")");
}

void fw_expr_print(fw_text *text, const fw_algebra *algebra, fw_expr expr) {
    if (expr == FW_ZERO) {
        fw_print(text, "0");
    }
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, expr); i++) {
        fw_term term = fw_expr_term(algebra, expr, i);
        bool is_negative = term.coefficient < 0;
        uint64_t magnitude = is_negative ? 0 - (uint64_t)term.coefficient : (uint64_t)term.coefficient;
        static const char *const signs[2][2] = {{"", "-"}, {" + ", " - "}};
        fw_print(text, "%s", signs[i > 0][is_negative]);
        const char *separator = "";
        if (magnitude != 1 || term.degree == 0) {
            fw_print(text, "%" PRIu64, magnitude);
            separator = "*";
        }
        for (uint32_t k = term.degree; k-- > 0; separator = "*") {
            fw_print(text, "%s", separator);
            print_atom(text, algebra, fw_expr_atom(algebra, term.factors[k]));
        }
    }
}

const fw_atom *fw_expr_find(const fw_algebra *algebra, fw_expr expr, fw_atom_test *accepts, void *state) {
    const fw_polynomial *facts = fw_polynomial_of(algebra, expr);
    const fw_atom *atom = facts->atom;
    const fw_atom *found = NULL;
    if (!facts->variables) {
        return NULL;
    }
    if (atom) {
        if (atom->kind != FW_ATOM_VARIABLE) {
            found = fw_expr_find(algebra, atom->left, accepts, state);
            found = found ? found : fw_expr_find(algebra, atom->right, accepts, state);
        }
        return found || !accepts(atom, state) ? found : atom;
    }
    for (uint32_t i = 0; i < facts->term_count; i++) {
        for (uint32_t k = 0; k < facts->terms[i].degree && !found; k++) {
            found = fw_expr_find(algebra, facts->terms[i].factors[k], accepts, state);
        }
    }
    return found;
}

bool fw_expr_uses_only(const fw_algebra *algebra, fw_expr expr, const bool *is_marked) {
    const fw_atom *atom = fw_expr_atom(algebra, expr);
    if (atom && atom->kind == FW_ATOM_SYMBOL) {
        return is_marked && is_marked[atom->number];
    }
    if (atom) {
        return atom->kind == FW_ATOM_VARIABLE || (fw_expr_uses_only(algebra, atom->left, is_marked) &&
                                                  fw_expr_uses_only(algebra, atom->right, is_marked));
    }
    bool is_within = true;
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, expr); i++) {
        fw_term term = fw_expr_term(algebra, expr, i);
        for (uint32_t k = 0; k < term.degree; k++) {
            is_within = is_within && fw_expr_uses_only(algebra, term.factors[k], is_marked);
        }
    }
    return is_within;
}

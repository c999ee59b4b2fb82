// Interning, sums and products. An expression is a polynomial with its terms in one canonical order, and is
// stored once. So two expressions are the same polynomial exactly if their ids are equal. Each also caches
// its variables, its cost and its value at a few sample points.
#include "shape/algebra.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_TERMS = 4096, MAX_COST = 1 << 20 };

// Graded lexicographic order, greatest first, so that long division ends.
static int compare_terms(const void *first, const void *second) {
    const fw_term *a = first;
    const fw_term *b = second;
    if (a->degree != b->degree) {
        return a->degree > b->degree ? -1 : 1;
    }
    for (uint32_t i = 0; i < a->degree; i++) {
        if (a->factors[i] != b->factors[i]) {
            return a->factors[i] > b->factors[i] ? -1 : 1;
        }
    }
    return 0;
}

static uint32_t *slot_of(fw_algebra *algebra, const fw_term *terms, uint32_t count) {
    algebra->key.count = 0;
    for (uint32_t i = 0; i < count; i++) {
        FW_PUSH(algebra->context, algebra->key, terms[i].coefficient);
        FW_PUSH(algebra->context, algebra->key, terms[i].degree);
        for (uint32_t k = 0; k < terms[i].degree; k++) {
            FW_PUSH(algebra->context, algebra->key, terms[i].factors[k]);
        }
    }
    return fw_map_slot(algebra->context, &algebra->known, algebra->key.at,
                       algebra->key.count * sizeof(int64_t));
}

static void inherit(fw_polynomial *whole, const fw_polynomial *part) {
    whole->variables |= part->variables;
    whole->cost = FW_MIN(whole->cost + part->cost, MAX_COST);
}

static fw_expr intern(fw_algebra *algebra, const fw_term *terms, uint32_t count) {
    uint32_t *slot = slot_of(algebra, terms, count);
    if (*slot != FW_NONE) {
        return *slot;
    }
    fw_term *kept = fw_duplicate(algebra->context, terms, count, sizeof *terms);
    fw_polynomial fresh = {.terms = kept, .term_count = count};
    for (uint32_t i = 0; i < count; i++) {
        kept[i].factors = fw_duplicate(algebra->context, kept[i].factors, kept[i].degree, sizeof(fw_expr));
        for (uint32_t k = 0; k < kept[i].degree; k++) {
            inherit(&fresh, fw_polynomial_of(algebra, kept[i].factors[k]));
        }
        for (int sample = 0; sample < FW_SAMPLES; sample++) {
            uint64_t product = (uint64_t)kept[i].coefficient;
            for (uint32_t k = 0; k < kept[i].degree; k++) {
                product *= (uint64_t)fw_polynomial_of(algebra, kept[i].factors[k])->samples[sample];
            }
            fresh.samples[sample] = (int64_t)((uint64_t)fresh.samples[sample] + product);
        }
    }
    FW_PUSH(algebra->context, algebra->exprs, fresh);
    return *slot = algebra->exprs.count - 1;
}

// An atom is the polynomial whose only factor is itself.
static fw_expr add_atom(fw_algebra *algebra, fw_atom atom, fw_polynomial facts) {
    fw_expr id = algebra->exprs.count;
    fw_term term = {1, 1, fw_duplicate(algebra->context, &id, 1, sizeof id)};
    facts.terms = fw_duplicate(algebra->context, &term, 1, sizeof term);
    facts.term_count = 1;
    facts.atom = fw_duplicate(algebra->context, &atom, 1, sizeof atom);
    FW_PUSH(algebra->context, algebra->exprs, facts);
    return *slot_of(algebra, &term, 1) = id;
}

fw_expr fw_atom_intern(fw_algebra *algebra, fw_atom atom) {
    uint32_t *slot = fw_map_slot(algebra->context, &algebra->known_atoms, &atom, sizeof atom);
    if (*slot != FW_NONE) {
        return *slot;
    }
    const fw_polynomial *left = fw_polynomial_of(algebra, atom.left);
    const fw_polynomial *right = fw_polynomial_of(algebra, atom.right);
    fw_polynomial facts = {0};
    if (atom.kind == FW_ATOM_VARIABLE) {
        facts.variables = UINT64_C(1) << FW_MIN(atom.number, 63);
        facts.samples[FW_AT_LAST] = FW_MAX(left->samples[FW_AT_LAST], 1) - 1;
    } else {
        facts.cost = 1;
        inherit(&facts, left);
        inherit(&facts, right);
        for (int sample = 0; sample < FW_SAMPLES; sample++) {
            facts.samples[sample] = fw_atom_apply(atom.kind, left->samples[sample], right->samples[sample]);
        }
    }
    return *slot = add_atom(algebra, atom, facts);
}

fw_algebra *fw_algebra_new(fw_context *context) {
    fw_algebra *algebra = FW_NEW(context, fw_algebra, 1);
    algebra->context = context;
    intern(algebra, NULL, 0);
    intern(algebra, &(fw_term){.coefficient = 1}, 1);
    return algebra;
}

fw_expr fw_expr_symbol(fw_algebra *algebra, int64_t lower, int64_t hint) {
    uint32_t number = algebra->symbols.count;
    int64_t probe = FW_MAX(FW_MAX(hint, lower), 1);
    fw_polynomial facts = {.samples = {hint, probe, probe}};
    fw_expr expr = add_atom(algebra, (fw_atom){.kind = FW_ATOM_SYMBOL, .number = number}, facts);
    FW_PUSH(algebra->context, algebra->symbols, (fw_symbol){expr, lower});
    return expr;
}

fw_expr fw_expr_variable(fw_algebra *algebra, uint32_t number, fw_expr extent) {
    if (extent == FW_ZERO || extent == FW_ONE) {
        return FW_ZERO;
    }
    return fw_atom_intern(algebra, (fw_atom){.kind = FW_ATOM_VARIABLE, .number = number, .left = extent});
}

fw_expr fw_expr_int(fw_algebra *algebra, int64_t value) {
    return fw_term_expr(algebra, (fw_term){.coefficient = value});
}

fw_expr fw_term_expr(fw_algebra *algebra, fw_term term) {
    return term.coefficient ? intern(algebra, &term, 1) : FW_ZERO;
}

uint32_t fw_sum_begin(const fw_algebra *algebra) {
    return algebra->pending.count;
}

void fw_sum_add(fw_algebra *algebra, fw_term term) {
    FW_PUSH(algebra->context, algebra->pending, term);
}

fw_expr fw_sum_end(fw_algebra *algebra, uint32_t begin) {
    uint32_t count = algebra->pending.count - begin;
    if (count == 0) {
        return FW_ZERO;
    }
    fw_term *terms = algebra->pending.at + begin;
    algebra->pending.count = begin;
    qsort(terms, count, sizeof *terms, compare_terms);
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count;) {
        fw_term total = terms[i];
        for (i++; i < count && compare_terms(&total, &terms[i]) == 0; i++) {
            algebra->overflows +=
                __builtin_add_overflow(total.coefficient, terms[i].coefficient, &total.coefficient);
        }
        if (total.coefficient) {
            terms[kept++] = total;
        }
    }
    return intern(algebra, terms, kept);
}

static void add_scaled(fw_algebra *algebra, fw_expr expr, int64_t factor) {
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, expr); i++) {
        fw_term term = fw_expr_term(algebra, expr, i);
        algebra->overflows += __builtin_mul_overflow(term.coefficient, factor, &term.coefficient);
        fw_sum_add(algebra, term);
    }
}

static fw_expr add_multiple(fw_algebra *algebra, fw_expr a, fw_expr b, int64_t factor) {
    if (b == FW_ZERO || (a == FW_ZERO && factor == 1)) {
        return b == FW_ZERO ? a : b;
    }
    uint32_t begin = fw_sum_begin(algebra);
    add_scaled(algebra, a, 1);
    add_scaled(algebra, b, factor);
    return fw_sum_end(algebra, begin);
}

fw_expr fw_expr_add(fw_algebra *algebra, fw_expr a, fw_expr b) {
    return add_multiple(algebra, a, b, 1);
}

fw_expr fw_expr_sub(fw_algebra *algebra, fw_expr a, fw_expr b) {
    return add_multiple(algebra, a, b, -1);
}

fw_expr fw_expr_offset(fw_algebra *algebra, fw_expr a, int64_t amount) {
    return add_multiple(algebra, a, FW_ONE, amount);
}

fw_expr fw_expr_scale(fw_algebra *algebra, fw_expr a, int64_t factor) {
    return add_multiple(algebra, FW_ZERO, a, factor);
}

// The factors are held in `algebra->product`, until the next product begins.
static fw_term multiply_terms(fw_algebra *algebra, fw_term a, fw_term b) {
    fw_term product = {.degree = a.degree + b.degree};
    algebra->overflows += __builtin_mul_overflow(a.coefficient, b.coefficient, &product.coefficient);
    FW_RESERVE(algebra->context, algebra->product, (size_t)algebra->product.count + product.degree + 1);
    fw_expr *factors = algebra->product.at + algebra->product.count;
    algebra->product.count += product.degree;
    for (uint32_t i = 0, k = 0; i + k < product.degree;) {
        fw_expr *next = &factors[i + k];
        *next =
            k == b.degree || (i < a.degree && a.factors[i] > b.factors[k]) ? a.factors[i++] : b.factors[k++];
    }
    product.factors = factors;
    return product;
}

fw_expr fw_expr_mul(fw_algebra *algebra, fw_expr a, fw_expr b) {
    if (a == FW_ONE || b == FW_ONE) {
        return a == FW_ONE ? b : a;
    }
    uint32_t a_count = fw_expr_term_count(algebra, a);
    uint32_t b_count = fw_expr_term_count(algebra, b);
    if ((uint64_t)a_count * b_count > MAX_TERMS) {
        fw_fail(algebra->context, FW_ERROR_LIMIT, "a size has more than %d terms", MAX_TERMS);
    }
    uint32_t begin = fw_sum_begin(algebra);
    algebra->product.count = 0;
    for (uint32_t i = 0; i < a_count; i++) {
        for (uint32_t k = 0; k < b_count; k++) {
            fw_sum_add(algebra,
                       multiply_terms(algebra, fw_expr_term(algebra, a, i), fw_expr_term(algebra, b, k)));
        }
    }
    return fw_sum_end(algebra, begin);
}

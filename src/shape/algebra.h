// How expressions are stored. Only this folder looks inside.
#ifndef FW_SHAPE_ALGEBRA_H
#define FW_SHAPE_ALGEBRA_H

#include "base/map.h"
#include "shape/expr.h"

// Each expression knows its value at a few points. The two probes, with every variable at its first and at
// its last value, refute most false claims before a proof is tried.
enum { FW_AT_HINT, FW_AT_FIRST, FW_AT_LAST, FW_SAMPLES };

typedef struct {
    const fw_term *terms; // Leading term first, and the constant last. Factors descend.
    uint32_t term_count;
    const fw_atom *atom;
    uint64_t variables;
    uint32_t cost;
    int64_t samples[FW_SAMPLES];
    uint32_t substitution; // The last one that met this expression, and what it made of it.
    fw_expr substituted;
    enum { FW_SIGN_UNTRIED = 0, FW_SIGN_UNPROVEN, FW_SIGN_NONNEGATIVE } sign;
} fw_polynomial;

typedef struct {
    fw_expr expr;
    int64_t lower;
} fw_symbol;

struct fw_algebra {
    fw_context *context;
    FW_VECTOR(fw_polynomial) exprs;
    FW_VECTOR(fw_symbol) symbols;
    fw_ids conditions;
    fw_map known, known_atoms;
    FW_VECTOR(fw_term) pending; // The terms of the sums being gathered, innermost last.
    FW_VECTOR(fw_expr) product;
    FW_VECTOR(int64_t) key;
    uint32_t substitutions;
    uint64_t overflows; // Coefficients wrap, which voids a proof in progress.
    int proof_depth, proof_steps;
};

static inline fw_polynomial *fw_polynomial_of(const fw_algebra *algebra, fw_expr expr) {
    return &algebra->exprs.at[expr];
}

// A sum is gathered term by term. Sums nest.
uint32_t fw_sum_begin(const fw_algebra *algebra);
void fw_sum_add(fw_algebra *algebra, fw_term term);
fw_expr fw_sum_end(fw_algebra *algebra, uint32_t begin);
fw_expr fw_term_expr(fw_algebra *algebra, fw_term term);

// Whether `divisor` divides `term`. The quotient's factors live in the arena.
bool fw_term_divide(fw_algebra *algebra, fw_term term, fw_term divisor, fw_term *quotient);

// An atom other than a symbol, as it is.
fw_expr fw_atom_intern(fw_algebra *algebra, fw_atom atom);

// The same, simplified.
fw_expr fw_atom_build(fw_algebra *algebra, fw_atom_kind kind, fw_expr left, fw_expr right);
int64_t fw_atom_apply(fw_atom_kind kind, int64_t left, int64_t right);

// Writes `a` as `quotient * b + remainder`, taking out whatever multiples of `b` are plain to see.
typedef struct {
    fw_expr quotient, remainder;
} fw_division;

fw_division fw_long_divide(fw_algebra *algebra, fw_expr a, fw_expr b);

#endif

// Symbolic sizes and index arithmetic: interned polynomials with integer coefficients.
//
// Two expressions with the same id are equal. The converse holds for plain polynomials, and is best effort
// where division, remainder, minimum or maximum appear. Hints are example values for choosing between
// correct alternatives; correctness rests on proofs alone.
#ifndef FW_SHAPE_EXPR_H
#define FW_SHAPE_EXPR_H

#include "base/text.h"
#include "base/vector.h"

typedef uint32_t fw_expr;
typedef struct fw_algebra fw_algebra;

enum { FW_ZERO = 0, FW_ONE = 1 }; // The ids of these constants in every algebra.

// A symbol that may have any sign has this lower bound.
#define FW_UNBOUNDED INT64_MIN

typedef enum {
    FW_ATOM_SYMBOL,   // A size that is bound when a plan runs.
    FW_ATOM_VARIABLE, // An index from 0 up to `left`, exclusive.
    FW_ATOM_DIV,
    FW_ATOM_MOD,
    FW_ATOM_MIN,
    FW_ATOM_MAX,
} fw_atom_kind;

typedef struct {
    fw_atom_kind kind;
    uint32_t number; // Of a symbol or variable.
    fw_expr left, right;
} fw_atom;

// A coefficient times a product of atoms. Each factor is an expression that `fw_expr_atom` opens.
typedef struct {
    int64_t coefficient;
    uint32_t degree;
    const fw_expr *factors;
} fw_term;

fw_algebra *fw_algebra_new(fw_context *context);
fw_context *fw_algebra_context(const fw_algebra *algebra);
uint32_t fw_symbol_count(const fw_algebra *algebra);
fw_expr fw_symbol_expr(const fw_algebra *algebra, uint32_t number);
int64_t fw_symbol_lower(const fw_algebra *algebra, uint32_t number);

fw_expr fw_expr_int(fw_algebra *algebra, int64_t value);
fw_expr fw_expr_symbol(fw_algebra *algebra, int64_t lower, int64_t hint); // A new one at each call.
fw_expr fw_expr_variable(fw_algebra *algebra, uint32_t number, fw_expr extent);
fw_expr fw_expr_add(fw_algebra *algebra, fw_expr a, fw_expr b);
fw_expr fw_expr_sub(fw_algebra *algebra, fw_expr a, fw_expr b);
fw_expr fw_expr_mul(fw_algebra *algebra, fw_expr a, fw_expr b);
fw_expr fw_expr_offset(fw_algebra *algebra, fw_expr a, int64_t amount);
fw_expr fw_expr_scale(fw_algebra *algebra, fw_expr a, int64_t factor);
fw_expr fw_expr_min(fw_algebra *algebra, fw_expr a, fw_expr b);
fw_expr fw_expr_max(fw_algebra *algebra, fw_expr a, fw_expr b);

// Division rounds down. The divisor must be positive wherever the result is used.
fw_expr fw_expr_div(fw_algebra *algebra, fw_expr a, fw_expr b);
fw_expr fw_expr_mod(fw_algebra *algebra, fw_expr a, fw_expr b);
fw_expr fw_expr_ceil_div(fw_algebra *algebra, fw_expr a, fw_expr b);
fw_expr fw_expr_exact_div(fw_algebra *algebra, fw_expr a, fw_expr b); // FW_NONE unless b divides a.

// Rejoins `(x / n) * n + x % n` into `x` wherever that makes the expression simpler.
fw_expr fw_expr_rejoin(fw_algebra *algebra, fw_expr expr);

// Replaces variable n by `values[n]`, for n below `count` and a value other than FW_NONE.
fw_expr fw_expr_substitute(fw_algebra *algebra, fw_expr expr, const fw_expr *values, uint32_t count);

// Replaces a symbol by a number, in the extents of variables too.
fw_expr fw_expr_fix_symbol(fw_algebra *algebra, fw_expr expr, uint32_t symbol, int64_t value);

uint32_t fw_expr_term_count(const fw_algebra *algebra, fw_expr expr);
fw_term fw_expr_term(const fw_algebra *algebra, fw_expr expr, uint32_t index);
const fw_atom *fw_expr_atom(const fw_algebra *algebra, fw_expr expr); // NULL unless it is a lone atom.
bool fw_expr_is_int(const fw_algebra *algebra, fw_expr expr, int64_t *value); // `value` may be NULL.
int64_t fw_expr_hint(const fw_algebra *algebra, fw_expr expr);                // With every variable at 0.

// Bit n is set if variable n appears. Variables from 63 up share the last bit.
uint64_t fw_expr_variables(const fw_algebra *algebra, fw_expr expr);

// Whether each of its symbols is marked. NULL marks none.
bool fw_expr_uses_only(const fw_algebra *algebra, fw_expr expr, const bool *is_marked);

// How many divisions, remainders, minima and maxima it holds.
uint32_t fw_expr_cost(const fw_algebra *algebra, fw_expr expr);

// The first atom with a variable that `accepts` takes, trying inner ones first, or NULL.
typedef bool fw_atom_test(const fw_atom *atom, void *state);
const fw_atom *fw_expr_find(const fw_algebra *algebra, fw_expr expr, fw_atom_test *accepts, void *state);

// Writes `expr` as `rest + step * variable`, where neither part holds the variable. False if it cannot.
bool fw_expr_linear(fw_algebra *algebra, fw_expr expr, uint32_t variable, fw_expr *step, fw_expr *rest);

// True only if `a <= b` for all symbols and variables in their ranges.
bool fw_expr_proves_le(fw_algebra *algebra, fw_expr a, fw_expr b);

// Whether `size <= limit` at the hints. Unless that answer is right for all symbols, it also notes a
// condition: an expression that is negative just where the answer is wrong. Whoever compiles takes the
// conditions.
bool fw_decide_le(fw_algebra *algebra, fw_expr size, int64_t limit);
fw_ids *fw_size_conditions(fw_algebra *algebra);

// Gives each symbol a new hint.
void fw_set_hints(fw_algebra *algebra, const int64_t *symbols);

// Arithmetic wraps, and division by zero gives zero. `variables` may be NULL, for all zeros.
int64_t fw_expr_evaluate(const fw_algebra *algebra, fw_expr expr, const int64_t *symbols,
                         const int64_t *variables);

// As in `2*s0*i1 + div(i0, 64) - mod(i0, s1) + min(s0, 4)`, for symbols `s` and variables `i`.
void fw_expr_print(fw_text *text, const fw_algebra *algebra, fw_expr expr);

#endif

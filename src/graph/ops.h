// The operators of the tensor graph. The pointwise ones are also the arithmetic of the loop IR.
#ifndef FW_GRAPH_OPS_H
#define FW_GRAPH_OPS_H

#include "base/dtype.h"

// The operand types that a pointwise operator accepts.
enum {
    FW_ON_BOOL = 1 << FW_BOOL,
    FW_ON_INTEGER = 1 << FW_I32 | 1 << FW_I64,
    FW_ON_LONG = 1 << FW_I64,
    FW_ON_SINGLE = 1 << FW_F32,
    FW_ON_FLOAT = 1 << FW_F32 | 1 << FW_F64,
    FW_ON_BITS = FW_ON_BOOL | FW_ON_INTEGER,
    FW_ON_NUMBER = FW_ON_INTEGER | FW_ON_FLOAT,
    FW_ON_REGISTER = FW_ON_BOOL | FW_ON_NUMBER,
    FW_ON_ANY = (1 << FW_ELEMENT_TYPES) - 1,
};

// What generic code may ask about an operator, with `fw_op_is`. Nothing depends on the order of the tables.
typedef enum {
    FW_POINTWISE = 1 << 0,     // Every row of FW_POINTWISE_OPS. These are inlinable too.
    FW_COMPARISON = 1 << 1,    // Its result is a bool.
    FW_CONDITIONAL = 1 << 2,   // Its first operand is a bool, whatever the type of the others.
    FW_RANDOM = 1 << 3,        // It draws random numbers, which a backward graph saves and never draws again.
    FW_INLINABLE = 1 << 4,     // A kernel can compute any one element on the spot.
    FW_GENERATED = 1 << 5,     // It reads no tensor, so computing an element is cheaper than loading it.
    FW_MAPPED = 1 << 6,        // It has a `map`.
    FW_STRIDED = 1 << 7,       // The host can see it as a tensor, so it has `strides`.
    FW_FROM_HOST = 1 << 8,     // The host provides it, so it may be of an opaque type or on any device.
    FW_COMBINING = 1 << 9,     // It may have a `combine`.
    FW_ROUTINE = 1 << 10,      // Every row of FW_ROUTINES. Their kernels are written by hand, not generated.
    FW_PRODUCT = 1 << 11,      // A routine that sums products of its first two operands, as a matmul does.
    FW_RECOMPUTABLE = 1 << 12, // Though not inlinable, a backward graph may compute it again, not save it.
} fw_op_property;

// X(id, name, operands, operand types, cost in simple instructions, properties)
//
// Integers wrap. Integer `div` and `rem` truncate, give 0 for a zero divisor and never trap; float `rem` is
// fmod. `min` and `max` propagate NaN. `round` goes to even. A shift by a negative count, or by the width or
// more, shifts every bit out; `shr` keeps the sign. Integer `pow` with a negative exponent gives 0 unless
// the base is 1 or -1. Only `fma` fuses a product and a sum.
//
// cast(x)            converts as `fw_scalar_cast` does.
// narrow(x)          casts f32 to a half type, but the rounding may be skipped while it stays in a register.
// bitcast(x)         reinterprets between i32 and f32, or i64 and f64.
// e4m3(x)            is the byte of the nearest finite FP8 value, or of NaN, as an i32.
// rough_tanh(x)      is tanh, with a relative error of up to 2^-10.
// select(c, x, y)    is x where the bool c holds, else y.
// check(ok, x)       is x where the bool ok holds. Elsewhere it is 0, and the run ends with a fault.
// philox(key, n)     is word `n % 4` of Philox4x32-10 for the 64-bit key and the counter `n / 4`, as an i32.
// philox_stream(key, s, n)  is that word, unsigned, where s is the upper half of the counter.
#define FW_POINTWISE_OPS(X)                                   \
    X(CAST, "cast", 1, ANY, 0, 0)                             \
    X(NARROW, "narrow", 1, FLOAT, 0, 0)                       \
    X(BITCAST, "bitcast", 1, NUMBER, 0, 0)                    \
    X(NEG, "neg", 1, NUMBER, 1, 0)                            \
    X(ABS, "abs", 1, NUMBER, 1, 0)                            \
    X(NOT, "not", 1, BITS, 1, 0)                              \
    X(FLOOR, "floor", 1, FLOAT, 1, 0)                         \
    X(CEIL, "ceil", 1, FLOAT, 1, 0)                           \
    X(TRUNC, "trunc", 1, FLOAT, 1, 0)                         \
    X(ROUND, "round", 1, FLOAT, 1, 0)                         \
    X(SQRT, "sqrt", 1, FLOAT, 8, 0)                           \
    X(EXP, "exp", 1, FLOAT, 16, 0)                            \
    X(EXP2, "exp2", 1, FLOAT, 16, 0)                          \
    X(EXPM1, "expm1", 1, FLOAT, 24, 0)                        \
    X(LOG, "log", 1, FLOAT, 24, 0)                            \
    X(LOG2, "log2", 1, FLOAT, 24, 0)                          \
    X(LOG10, "log10", 1, FLOAT, 24, 0)                        \
    X(LOG1P, "log1p", 1, FLOAT, 32, 0)                        \
    X(SIN, "sin", 1, FLOAT, 32, 0)                            \
    X(COS, "cos", 1, FLOAT, 32, 0)                            \
    X(TAN, "tan", 1, FLOAT, 40, 0)                            \
    X(ASIN, "asin", 1, FLOAT, 64, 0)                          \
    X(ACOS, "acos", 1, FLOAT, 64, 0)                          \
    X(ATAN, "atan", 1, FLOAT, 64, 0)                          \
    X(SINH, "sinh", 1, FLOAT, 64, 0)                          \
    X(COSH, "cosh", 1, FLOAT, 64, 0)                          \
    X(TANH, "tanh", 1, FLOAT, 24, 0)                          \
    X(ASINH, "asinh", 1, FLOAT, 64, 0)                        \
    X(ACOSH, "acosh", 1, FLOAT, 64, 0)                        \
    X(ATANH, "atanh", 1, FLOAT, 64, 0)                        \
    X(ERF, "erf", 1, FLOAT, 32, 0)                            \
    X(ERFC, "erfc", 1, FLOAT, 64, 0)                          \
    X(LGAMMA, "lgamma", 1, FLOAT, 64, 0)                      \
    X(E4M3, "e4m3", 1, SINGLE, 4, 0)                          \
    X(ROUGH_TANH, "rough_tanh", 1, SINGLE, 4, 0)              \
    X(ADD, "add", 2, NUMBER, 1, 0)                            \
    X(SUB, "sub", 2, NUMBER, 1, 0)                            \
    X(MUL, "mul", 2, NUMBER, 1, 0)                            \
    X(DIV, "div", 2, NUMBER, 6, 0)                            \
    X(REM, "rem", 2, NUMBER, 32, 0)                           \
    X(POW, "pow", 2, NUMBER, 64, 0)                           \
    X(MIN, "min", 2, REGISTER, 1, 0)                          \
    X(MAX, "max", 2, REGISTER, 1, 0)                          \
    X(ATAN2, "atan2", 2, FLOAT, 64, 0)                        \
    X(HYPOT, "hypot", 2, FLOAT, 64, 0)                        \
    X(COPYSIGN, "copysign", 2, FLOAT, 2, 0)                   \
    X(NEXTAFTER, "nextafter", 2, FLOAT, 64, 0)                \
    X(AND, "and", 2, BITS, 1, 0)                              \
    X(OR, "or", 2, BITS, 1, 0)                                \
    X(XOR, "xor", 2, BITS, 1, 0)                              \
    X(SHL, "shl", 2, INTEGER, 1, 0)                           \
    X(SHR, "shr", 2, INTEGER, 1, 0)                           \
    X(EQ, "eq", 2, REGISTER, 1, FW_COMPARISON)                \
    X(NE, "ne", 2, REGISTER, 1, FW_COMPARISON)                \
    X(LT, "lt", 2, NUMBER, 1, FW_COMPARISON)                  \
    X(LE, "le", 2, NUMBER, 1, FW_COMPARISON)                  \
    X(PHILOX, "philox", 2, INTEGER, 64, FW_RANDOM)            \
    X(CHECK, "check", 2, ANY, 2, FW_CONDITIONAL)              \
    X(FMA, "fma", 3, FLOAT, 1, 0)                             \
    X(PHILOX_STREAM, "philox_stream", 3, LONG, 64, FW_RANDOM) \
    X(SELECT, "select", 3, ANY, 1, FW_CONDITIONAL)

// X(id, name, properties). `fw_node` in graph.h says what each one means.
#define FW_TENSOR_OPS(X)                                     \
    X(INPUT, "input", FW_STRIDED | FW_FROM_HOST)             \
    X(CONSTANT, "constant", FW_INLINABLE | FW_GENERATED)     \
    X(UNDEFINED, "undefined", FW_INLINABLE | FW_GENERATED)   \
    X(IOTA, "iota", FW_INLINABLE | FW_GENERATED | FW_MAPPED) \
    X(PARAMETER, "parameter", 0)                             \
    X(VIEW, "view", FW_INLINABLE | FW_MAPPED)                \
    X(SCATTER, "scatter", FW_MAPPED | FW_COMBINING)          \
    X(REDUCE, "reduce", FW_COMBINING)                        \
    X(SEGMENTS, "segments", FW_COMBINING)                    \
    X(PIN, "pin", FW_STRIDED | FW_RECOMPUTABLE)              \
    X(CHOICE, "choice", 0)                                   \
    X(TRANSFER, "transfer", 0)                               \
    X(CALL, "call", FW_FROM_HOST)                            \
    X(RESULT, "result", FW_STRIDED | FW_FROM_HOST)

// X(id, name, properties, whether the CPU has a kernel for it, whether CUDA has)
//
// Each is defined by graph/routines/NAME.c, and its kernels by cpu/routines/NAME.c and cuda/routines/NAME.c.
#define FW_ROUTINES(X)                                    \
    X(MATMUL, matmul, FW_PRODUCT, YES, YES)               \
    X(QUANTIZED, quantized, FW_PRODUCT, YES, YES)         \
    X(DEQUANTIZE, dequantize, 0, NO, YES)                 \
    X(SKINNY, skinny, FW_PRODUCT, NO, YES)                \
    X(GROUPED, grouped, FW_PRODUCT, NO, YES)              \
    X(CONVOLVE, convolve, FW_PRODUCT, YES, YES)           \
    X(PACK, pack, 0, YES, NO)                             \
    X(ATTENTION, attention, 0, YES, YES)                  \
    X(ATTENTION_GRADIENT, attention_gradient, 0, YES, NO) \
    X(FLEX_ATTENTION, flex_attention, 0, YES, YES)        \
    X(RECUR, recur, 0, YES, YES)                          \
    X(RECUR_GRADIENT, recur_gradient, 0, YES, YES)        \
    X(SCAN, scan, FW_COMBINING, YES, YES)                 \
    X(LINEAR_SCAN, linear_scan, 0, YES, YES)              \
    X(BUCKETS, buckets, 0, YES, YES)                      \
    X(CUTOFF, cutoff, 0, YES, YES)                        \
    X(ARGSORT, argsort, 0, YES, YES)

// For expanding a target's column of that table: `FW_IF_##cpu(text)` is the text, or nothing.
#define FW_IF_YES(...) __VA_ARGS__
#define FW_IF_NO(...)

typedef enum {
    FW_OP_NONE = 0,
#define X(id, ...) FW_OP_##id,
    FW_POINTWISE_OPS(X) FW_TENSOR_OPS(X) FW_ROUTINES(X)
#undef X
        FW_OP_COUNT
} fw_op;

typedef struct {
    const char *name;
    int arity; // Zero unless the operator is pointwise.
    unsigned types;
    int cost;
    unsigned properties;
    const struct fw_definition *definition; // Of a routine: see routine.h.
    bool has_cpu_kernel, has_cuda_kernel;   // Of a routine.
} fw_op_info;

const fw_op_info *fw_op_describe(fw_op op);

// Whether it has any of these properties.
static inline bool fw_op_is(fw_op op, unsigned properties) {
    return fw_op_describe(op)->properties & properties;
}

static inline bool fw_is_pointwise(fw_op op) {
    return fw_op_is(op, FW_POINTWISE);
}

static inline bool fw_is_comparison(fw_op op) {
    return fw_op_is(op, FW_COMPARISON);
}

static inline bool fw_is_routine(fw_op op) {
    return fw_op_is(op, FW_ROUTINE);
}

static inline bool fw_is_product(fw_op op) {
    return fw_op_is(op, FW_PRODUCT);
}

// Why a `check` failed. A run collects them as bits. Exported files hold these numbers.
typedef enum {
    FW_FAULT_INDEX = 1,         // Eager raises IndexError.
    FW_FAULT_POSITION = 2,      // A bad index for which eager raises RuntimeError on the CPU.
    FW_FAULT_ZERO_DIVISION = 4, // Of integers.
    FW_FAULT_VALUE = 8,
} fw_fault;

enum { FW_ANY_FAULT = FW_FAULT_INDEX | FW_FAULT_POSITION | FW_FAULT_ZERO_DIVISION | FW_FAULT_VALUE };

// The meaning of every pointwise operator. `from` is the type of the last operand.
fw_scalar fw_scalar_apply(fw_op op, fw_dtype to, fw_dtype from, const fw_scalar *operands);

void fw_philox(uint64_t key, uint64_t stream, uint64_t counter, uint32_t word[4]);

// Where a reduction by `add`, `mul`, `min` or `max` starts.
fw_scalar fw_scalar_identity(fw_op combine, fw_dtype dtype);

#endif

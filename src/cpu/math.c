// Expands math functions into plain arithmetic of the loop IR. Each reduces its argument to a small range,
// evaluates a polynomial there, and undoes the reduction. The polynomials are minimax fits on the stated
// ranges, lowest power first.
#include "cpu/math.h"

#include <math.h>

typedef struct {
    fw_context *context;
    fw_kernel *kernel;
    const fw_inst *model; // New instructions take its block and its loops.
} expander;

static fw_dtype type_of(const expander *e, fw_ref x) {
    return fw_dtype_register(e->kernel->insts.at[x].dtype);
}

static fw_ref add_inst(expander *e, fw_inst inst) {
    inst.block = e->model->block;
    inst.varies = e->model->varies;
    FW_PUSH(e->context, e->kernel->insts, inst);
    return e->kernel->insts.count - 1;
}

static fw_ref number(expander *e, fw_ref like, double value) {
    fw_dtype dtype = type_of(e, like);
    return add_inst(e, (fw_inst){.kind = FW_INST_CONSTANT,
                                 .dtype = dtype,
                                 .scalar = fw_scalar_cast(dtype, FW_F64, (fw_scalar){.real = value})});
}

static fw_ref apply(expander *e, fw_op op, fw_dtype dtype, fw_ref x, fw_ref y, fw_ref z) {
    return add_inst(e, (fw_inst){.kind = FW_INST_APPLY,
                                 .op = op,
                                 .dtype = dtype,
                                 .operand_count = (uint32_t)fw_op_describe(op)->arity,
                                 .operands = {x, y, z}});
}

static fw_ref unary(expander *e, fw_op op, fw_ref x) {
    return apply(e, op, type_of(e, x), x, 0, 0);
}

static fw_ref convert(expander *e, fw_op op, fw_ref x, fw_dtype dtype) {
    return apply(e, op, dtype, x, 0, 0);
}

static fw_ref binary(expander *e, fw_op op, fw_ref x, fw_ref y) {
    return apply(e, op, fw_is_comparison(op) ? FW_BOOL : type_of(e, x), x, y, 0);
}

static fw_ref with(expander *e, fw_op op, fw_ref x, double y) {
    return binary(e, op, x, number(e, x, y));
}

static fw_ref multiply_add(expander *e, fw_ref x, fw_ref y, fw_ref addend) {
    return apply(e, FW_OP_FMA, type_of(e, x), x, y, addend);
}

static fw_ref scale_add(expander *e, fw_ref x, double factor, fw_ref addend) {
    return multiply_add(e, x, number(e, x, factor), addend);
}

static fw_ref choose(expander *e, fw_ref condition, fw_ref x, fw_ref y) {
    return apply(e, FW_OP_SELECT, type_of(e, x), condition, x, y);
}

static fw_ref horner(expander *e, fw_ref x, const double *coefficients, size_t count) {
    fw_ref sum = number(e, x, coefficients[count - 1]);
    for (size_t n = count - 1; n-- > 0;) {
        sum = multiply_add(e, sum, x, number(e, x, coefficients[n]));
    }
    return sum;
}

#define POLYNOMIAL(e, x, ...) \
    horner(e, x, (const double[]){__VA_ARGS__}, FW_COUNT(((const double[]){__VA_ARGS__})))

static fw_ref clamp(expander *e, fw_ref x, double low, double high) {
    return with(e, FW_OP_MIN, with(e, FW_OP_MAX, x, low), high);
}

// A value as `2^twos * (1 + excess)`.
typedef struct {
    fw_ref twos, excess;
} power;

// For r within ln(2) / 2.
static fw_ref small_expm1(expander *e, fw_ref r) {
    fw_ref tail = POLYNOMIAL(e, r, 0.5, 0.166665435, 0.0416662805, 0.00836660154, 0.0013946481);
    return multiply_add(e, binary(e, FW_OP_MUL, r, r), tail, r);
}

static power power_of_e(expander *e, fw_ref x) {
    fw_ref twos = unary(e, FW_OP_ROUND, with(e, FW_OP_MUL, x, M_LOG2E));
    fw_ref r = scale_add(e, twos, (float)M_LN2 - M_LN2, scale_add(e, twos, -(float)M_LN2, x));
    return (power){convert(e, FW_OP_CAST, twos, FW_I32), small_expm1(e, r)};
}

static fw_ref two_to(expander *e, fw_ref twos) {
    return convert(e, FW_OP_BITCAST, with(e, FW_OP_SHL, with(e, FW_OP_ADD, twos, 127), 23), FW_F32);
}

// Scales in two steps, since the result may be subnormal or infinite.
static fw_ref whole_power(expander *e, power p) {
    fw_ref half = with(e, FW_OP_SHR, p.twos, 1);
    fw_ref first = two_to(e, half);
    return binary(e, FW_OP_MUL, multiply_add(e, p.excess, first, first),
                  two_to(e, binary(e, FW_OP_SUB, p.twos, half)));
}

// For a power that is a normal number.
static fw_ref power_less_one(expander *e, power p) {
    fw_ref scale = two_to(e, p.twos);
    return multiply_add(e, p.excess, scale, with(e, FW_OP_SUB, scale, 1));
}

static fw_ref keep_zero(expander *e, fw_ref x, fw_ref result) {
    return choose(e, with(e, FW_OP_EQ, x, 0), x, result);
}

// Arithmetic on subnormals is slow, so what is sure to vanish, such as a masked score, never meets any.
static fw_ref expand_exp(expander *e, fw_ref x) {
    fw_ref vanishes = with(e, FW_OP_LT, x, -104);
    fw_ref zero = number(e, x, 0);
    return choose(e, vanishes, zero,
                  whole_power(e, power_of_e(e, choose(e, vanishes, zero, with(e, FW_OP_MIN, x, 89)))));
}

static fw_ref expand_exp2(expander *e, fw_ref x) {
    x = clamp(e, x, -151, 129);
    fw_ref twos = unary(e, FW_OP_ROUND, x);
    fw_ref excess = small_expm1(e, with(e, FW_OP_MUL, binary(e, FW_OP_SUB, x, twos), M_LN2));
    return whole_power(e, (power){convert(e, FW_OP_CAST, twos, FW_I32), excess});
}

static fw_ref expand_expm1(expander *e, fw_ref x) {
    power p = power_of_e(e, clamp(e, x, -20, 89));
    return keep_zero(e, x, choose(e, with(e, FW_OP_LT, x, 20), power_less_one(e, p), whole_power(e, p)));
}

static fw_ref expand_tanh(expander *e, fw_ref x) {
    fw_ref twice = with(e, FW_OP_MUL, with(e, FW_OP_MIN, unary(e, FW_OP_ABS, x), 10), 2);
    fw_ref grown = power_less_one(e, power_of_e(e, twice));
    return binary(e, FW_OP_COPYSIGN, binary(e, FW_OP_DIV, grown, with(e, FW_OP_ADD, grown, 2)), x);
}

static fw_ref expand_erf(expander *e, fw_ref x) {
    fw_ref size = with(e, FW_OP_MIN, unary(e, FW_OP_ABS, x), 4);
    fw_ref near = POLYNOMIAL(e, binary(e, FW_OP_MUL, size, size), 0.128379166, -0.37612626, 0.112836003,
                             -0.0268544443, 0.00518953567, -0.000802084222, 7.88912294e-05);
    fw_ref log_rest =
        POLYNOMIAL(e, with(e, FW_OP_SUB, size, 1), -1.84960556, -2.6389668, -0.84311831, -0.0415006876,
                   0.00989089254, -0.0018261635, 0.00018557407); // Of 1 - erf, from 1 to 4.
    fw_ref far = unary(e, FW_OP_NEG, power_less_one(e, power_of_e(e, log_rest)));
    return binary(e, FW_OP_COPYSIGN,
                  choose(e, with(e, FW_OP_LT, size, 1), multiply_add(e, size, near, size), far), x);
}

// The logarithm, times `factor`.
static fw_ref scaled_log(expander *e, fw_ref x, double factor) {
    enum { ROOT_OF_HALF = 0x3f3504f3 };
    fw_ref is_tiny = with(e, FW_OP_LT, x, 0x1p-126);
    fw_ref bits = convert(e, FW_OP_BITCAST, choose(e, is_tiny, with(e, FW_OP_MUL, x, 0x1p23), x), FW_I32);
    fw_ref exponent = with(e, FW_OP_SHR, with(e, FW_OP_SUB, bits, ROOT_OF_HALF), 23);
    fw_ref mantissa =
        convert(e, FW_OP_BITCAST, binary(e, FW_OP_SUB, bits, with(e, FW_OP_SHL, exponent, 23)), FW_F32);
    fw_ref twos = convert(e, FW_OP_CAST, exponent, FW_F32);
    twos = choose(e, is_tiny, with(e, FW_OP_SUB, twos, 23), twos);
    fw_ref f = with(e, FW_OP_SUB, mantissa, 1); // From sqrt(1/2) - 1 to sqrt(2) - 1.
    fw_ref tail = POLYNOMIAL(e, f, -0.5, 0.333333164, -0.250008106, 0.200022966, -0.166245028, 0.141809076,
                             -0.131290108, 0.128838211, -0.0786162317);
    fw_ref result = multiply_add(e, binary(e, FW_OP_MUL, f, f), tail, f);
    double step = M_LN2 * factor;
    result = factor == 1 ? result : with(e, FW_OP_MUL, result, factor);
    result = scale_add(e, twos, (float)step, scale_add(e, twos, step - (float)step, result));
    result = choose(e, with(e, FW_OP_LT, x, INFINITY), result, x);
    fw_ref refused = choose(e, with(e, FW_OP_EQ, x, 0), number(e, x, -INFINITY), number(e, x, NAN));
    return choose(e, with(e, FW_OP_LE, x, 0), refused, result);
}

static fw_ref expand_log(expander *e, fw_ref x) {
    fw_op op = e->model->op;
    double factor = op == FW_OP_LOG2 ? M_LOG2E : M_LOG10E;
    return scaled_log(e, x, op == FW_OP_LOG ? 1 : factor);
}

static fw_ref expand_log1p(expander *e, fw_ref x) {
    fw_ref sum = with(e, FW_OP_ADD, x, 1);
    fw_ref lost = binary(e, FW_OP_DIV, binary(e, FW_OP_SUB, x, with(e, FW_OP_SUB, sum, 1)), sum);
    lost = choose(e, binary(e, FW_OP_EQ, lost, lost), lost, number(e, x, 0));
    return keep_zero(e, x, binary(e, FW_OP_ADD, scaled_log(e, sum, 1), lost));
}

// Drops whole turns in f64, from pieces of 1 / (2 pi) so short that their products with any f32 are exact.
static fw_ref expand_circular(expander *e, fw_ref x) {
    static const double pieces[] = {0x28be60dp-28,  0xb939105p-56,  0x4a7f09dp-84, 0x5f47d4dp-112,
                                    0x377036dp-140, 0x8a5664fp-168, 0x10e4107p-196};
    fw_ref wide = convert(e, FW_OP_CAST, x, FW_F64);
    fw_ref turns = number(e, wide, 0);
    for (size_t n = 0; n < FW_COUNT(pieces); n++) {
        turns = scale_add(e, wide, pieces[n], turns);
        turns = n < 5 ? binary(e, FW_OP_SUB, turns, unary(e, FW_OP_ROUND, turns)) : turns;
    }
    fw_ref quarters = unary(e, FW_OP_ROUND, with(e, FW_OP_MUL, turns, 4));
    fw_ref r =
        convert(e, FW_OP_CAST, with(e, FW_OP_MUL, scale_add(e, quarters, -0.25, turns), 2 * M_PI), FW_F32);
    fw_ref square = binary(e, FW_OP_MUL, r, r);
    fw_ref sine = multiply_add(e, binary(e, FW_OP_MUL, square, r),
                               POLYNOMIAL(e, square, -0.166666552, 0.008332178, -0.000195172208), r);
    fw_ref cosine = POLYNOMIAL(e, square, 1, -0.5, 0.0416666232, -0.00138867623, 2.43903523e-05);
    fw_op op = e->model->op;
    fw_ref quadrant = with(e, FW_OP_ADD, convert(e, FW_OP_CAST, quarters, FW_I32), op == FW_OP_COS);
    fw_ref is_even = with(e, FW_OP_EQ, with(e, FW_OP_AND, quadrant, 1), 0);
    fw_ref result = choose(e, is_even, sine, cosine);
    if (op == FW_OP_TAN) {
        result = binary(e, FW_OP_DIV, result, choose(e, is_even, cosine, unary(e, FW_OP_NEG, sine)));
    } else {
        result = choose(e, with(e, FW_OP_EQ, with(e, FW_OP_AND, quadrant, 2), 0), result,
                        unary(e, FW_OP_NEG, result));
    }
    return op == FW_OP_COS ? result : keep_zero(e, x, result);
}

const fw_kernel *fw_expand_math(fw_context *context, const fw_kernel *kernel) {
    static fw_ref (*const expansions[FW_OP_COUNT])(expander *, fw_ref) = {
        [FW_OP_EXP] = expand_exp,      [FW_OP_EXP2] = expand_exp2,    [FW_OP_EXPM1] = expand_expm1,
        [FW_OP_LOG] = expand_log,      [FW_OP_LOG2] = expand_log,     [FW_OP_LOG10] = expand_log,
        [FW_OP_LOG1P] = expand_log1p,  [FW_OP_TANH] = expand_tanh,    [FW_OP_ERF] = expand_erf,
        [FW_OP_SIN] = expand_circular, [FW_OP_COS] = expand_circular, [FW_OP_TAN] = expand_circular};
    expander e = {context, fw_duplicate(context, kernel, 1, sizeof *kernel), NULL};
    e.kernel->insts.count = e.kernel->insts.capacity = 0;
    fw_ref *moved = FW_NEW(context, fw_ref, kernel->insts.count);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        fw_inst inst = *(e.model = &kernel->insts.at[ref]);
        for (uint32_t i = 0; i < inst.operand_count; i++) {
            inst.operands[i] = moved[inst.operands[i]];
        }
        bool expands = inst.kind == FW_INST_APPLY && inst.dtype == FW_F32 && expansions[inst.op];
        moved[ref] = expands ? expansions[inst.op](&e, inst.operands[0]) : add_inst(&e, inst);
    }
    return e.kernel;
}

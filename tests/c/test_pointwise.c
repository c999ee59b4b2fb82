// Every pointwise operator on every type, with extreme values, against the interpreter.
#include "check.h"
#include "gpu.h"
#include "graph/build.h"

enum { LENGTH = 203 }; // Full vectors, and a partial one.

static fw_value input(fw_graph *graph, fw_dtype dtype) {
    return add_input(graph, dtype, FW_DIMS(fw_expr_int(graph->algebra, LENGTH)), fw_row_major());
}

// Of the operators with two operands, all must be exact but these five.
static bool is_exact(fw_op op) {
    if (fw_op_describe(op)->arity == 1) {
        return op == FW_OP_NEG || op == FW_OP_ABS || op == FW_OP_NOT || op == FW_OP_FLOOR ||
               op == FW_OP_CEIL || op == FW_OP_TRUNC || op == FW_OP_ROUND || op == FW_OP_SQRT;
    }
    return op != FW_OP_POW && op != FW_OP_ATAN2 && op != FW_OP_HYPOT && op != FW_OP_MIN && op != FW_OP_MAX;
}

// Whether `fw_unary` or `fw_binary` builds it. The others are added one by one.
static bool is_plain(fw_op op) {
    return fw_is_pointwise(op) && fw_op_describe(op)->arity <= 2 && op != FW_OP_CAST && op != FW_OP_NARROW &&
           op != FW_OP_BITCAST && op != FW_OP_CHECK;
}

static fw_graph *every_operator(fw_context *context, fw_dtype dtype, bool exact) {
    fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
    fw_value x[] = {input(graph, dtype), input(graph, dtype), input(graph, dtype)};
    for (fw_op op = 0; op < FW_OP_COUNT; op++) {
        const fw_op_info *info = fw_op_describe(op);
        if (is_plain(op) && info->types >> dtype & 1 && is_exact(op) == exact && op != FW_OP_ROUGH_TANH &&
            (op != FW_OP_PHILOX || dtype == FW_I64)) {
            // The sign of a NaN is nobody's promise.
            fw_value y = op == FW_OP_COPYSIGN ? fw_select(graph, fw_binary(graph, FW_OP_EQ, x[1], x[1]), x[1],
                                                          fw_real(graph, x[1], 1))
                                              : x[1];
            add_output(graph, info->arity == 1 ? fw_unary(graph, op, x[0]) : fw_binary(graph, op, x[0], y));
        }
    }
    add_output(graph, fw_select(graph, input(graph, FW_BOOL), x[0], x[1]));
    if (dtype == FW_I64) {
        add_output(graph, fw_philox_stream(graph, x[0], x[1], x[2]));
    }
    if (fw_is_float(dtype) && dtype == fw_dtype_register(dtype)) {
        add_output(graph, fw_fma(graph, x[0], x[1], x[2]));
    }
    return graph;
}

static fw_graph *every_cast(fw_context *context, fw_dtype from, bool to_integers) {
    fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
    fw_value x = input(graph, from);
    for (fw_dtype to = 0; to < FW_ELEMENT_TYPES; to++) {
        if (to_integers || !fw_is_integer(to)) {
            add_output(graph, fw_cast(graph, x, to));
            add_output(graph, fw_widen(graph, fw_cast(graph, x, to)));
        }
    }
    return graph;
}

static void check_draws(fw_graph *graph, trial how, double tolerance) {
    const fw_program *program = compile_graph(graph, how);
    how.tolerance = tolerance;
    for (how.seed = 0; how.seed < 8; how.seed++) {
        how.draw = how.seed % 4 ? draw_extreme : draw_ordinary;
        check_program(graph, program, how);
    }
}

static void check_everything(fw_context *context, trial how) {
    fw_graph *rough = fw_graph_new(context, fw_algebra_new(context));
    add_output(rough, fw_unary(rough, FW_OP_ROUGH_TANH, input(rough, FW_F32)));
    check_draws(rough, how, 0x1p-10);
    for (fw_dtype dtype = 0; dtype < FW_ELEMENT_TYPES; dtype++) {
        check_draws(every_operator(context, dtype, true), how, TOLERANCE_NONE);
        check_draws(every_operator(context, dtype, false), how, TOLERANCE_OF_TYPE);

        // A float that no integer holds converts as each device's own instructions have it.
        check_draws(every_cast(context, dtype, !how.gpu || !fw_is_float(dtype)), how, TOLERANCE_NONE);
        check_graph(every_cast(context, dtype, true), how);
    }
}

TEST(on_the_cpu) {
    check_everything(context, (trial){0});
}

TEST(on_the_gpu) {
    check_everything(context, gpu_trial());
}

TEST(nvrtc_accepts_them_all) {
    for (fw_dtype dtype = 0; dtype < FW_ELEMENT_TYPES; dtype++) {
        compile_offline(every_operator(context, dtype, true), 90);
        compile_offline(every_operator(context, dtype, false), 90);
        compile_offline(every_cast(context, dtype, true), 75);
    }
}

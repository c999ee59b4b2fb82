// Graphs whose maps and indices point anywhere, once confined. The interpreter fails if one is out of range,
// and the compiled code runs between pages that trap.
#include "artifact/confine.h"
#include "check.h"
#include "graph/build.h"
#include "host.h"

static fw_expr wild_expr(fw_algebra *algebra, uint64_t *random, fw_dims atoms, int depth) {
    static fw_expr (*const operators[])(fw_algebra *, fw_expr, fw_expr) = {
        fw_expr_add, fw_expr_sub, fw_expr_mul, fw_expr_min, fw_expr_max, fw_expr_div, fw_expr_mod};
    if (!depth || !random_between(random, 0, 3)) {
        return random_between(random, 0, 2) ? atoms.at[random_between(random, 0, atoms.rank - 1)]
                                            : fw_expr_int(algebra, random_between(random, -9, 40));
    }
    fw_expr left = wild_expr(algebra, random, atoms, depth - 1);
    fw_expr right = wild_expr(algebra, random, atoms, depth - 1);
    return operators[random_between(random, 0, FW_COUNT(operators) - 1)](algebra, left, right);
}

static fw_value input(fw_graph *graph, fw_dtype dtype, fw_dims shape) {
    return add_input(graph, dtype, shape, fw_row_major());
}

static uint64_t accepted;

static void stays_inside(fw_context *context, uint64_t seed) {
    fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
    fw_algebra *algebra = graph->algebra;
    uint64_t random = seed;
    fw_expr symbol = fw_expr_symbol(algebra, 1, 5);
    fw_value x = input(graph, FW_I32, FW_DIMS(symbol, fw_expr_int(algebra, 11)));
    for (int step = 0; step < 3; step++) {
        fw_dims shape = FW_DIMS(fw_expr_offset(algebra, symbol, random_between(&random, -1, 3)),
                                fw_expr_int(algebra, random_between(&random, 1, 20)));
        fw_dims atoms = fw_dims_append(algebra, fw_dims_index(algebra, shape), symbol);
        bool has_index = random_between(&random, 0, 1);
        bool scatters = !random_between(&random, 0, 2);
        atoms =
            has_index
                ? fw_dims_append(algebra, atoms,
                                 fw_indirect(graph, 0, fw_expr_int(algebra, random_between(&random, 1, 30))))
                : atoms;
        fw_value operands[] = {x, input(graph, scatters ? FW_I32 : FW_I64, shape),
                               input(graph, FW_I64, shape)};
        fw_node node = {.op = scatters ? FW_OP_SCATTER : FW_OP_VIEW,
                        .combine = scatters ? FW_OP_ADD : FW_OP_NONE,
                        .dtype = FW_I32,
                        .shape = scatters ? fw_shape_of(graph, x) : shape,
                        .map.rank = 2,
                        .operand_count = 1 + scatters + has_index,
                        .operands = operands};
        for (int dim = 0; dim < 2; dim++) {
            node.map.at[dim] = wild_expr(algebra, &random, atoms, 2);
        }
        x = fw_graph_add(graph, node);
    }
    FW_PUSH(context, graph->outputs, (fw_output){.value = x, .size = FW_NONE});
    fw_graph *confined = (fw_graph *)fw_confine(graph, FW_CPU);
    int64_t size = random_between(&random, 1, 9);
    fw_error error = {0};
    fw_size_checks checks[] = {fw_find_size_checks(graph), fw_find_size_checks(confined)};
    if (fw_check_sizes(&checks[0], &size, 1000, &error) && fw_check_sizes(&checks[1], &size, 1000, &error)) {
        accepted++;
        check_graph(confined,
                    (trial){.symbols = &size, .seed = seed, .draw = seed % 2 ? draw_extreme : NULL});
    }
}

TEST(a_confined_graph_stays_inside_its_buffers) {
    for_each_seed(1500, stays_inside);
    CHECK(accepted > 300);
}

// The kernels of `cutoff` against its interpreter, on rows that take each path through them.
#include "check.h"
#include "gpu.h"
#include "graph/routines/cutoff.h"

#include <math.h>

// As the logits of a model in bfloat16 do, these often tie.
static fw_scalar draw_tied(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    (void)dtype, (void)input, (void)position;
    return (fw_scalar){.real = (double)random_between(random, -40, 24) / 8};
}

static fw_scalar draw_masked(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    return random_between(random, 0, 299) ? (fw_scalar){.real = -INFINITY}
                                          : draw_tied(random, dtype, input, position);
}

static fw_scalar draw_zeros(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    (void)dtype, (void)input, (void)position;
    return (fw_scalar){.real = random_between(random, 0, 1) ? 0.0 : -0.0};
}

static void check_cutoffs(fw_context *context, trial how) {
    static sample_draw *const draws[] = {draw_ordinary, draw_extreme, draw_tied, draw_masked, draw_zeros};
    static const int64_t lengths[] = {1, 2, 33, 128, 129, 700, 5000, 16385, 40001};
    static const struct {
        int64_t count;
        double mass;
    } settings[] = {{1, 0}, {50, 0}, {600, 0}, {5000, 0}, {1, 0.9}, {1, 0.001}, {40, 0.3}};
    for (size_t n = 0; n < FW_COUNT(lengths); n++) {
        fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
        fw_dims shape = FW_DIMS(fw_expr_int(graph->algebra, 2), fw_expr_int(graph->algebra, lengths[n]));
        fw_value x = add_input(graph, FW_F32, shape, fw_row_major());
        for (size_t i = 0; i < FW_COUNT(settings); i++) {
            add_output(graph, fw_cutoff(graph, x, settings[i].count, settings[i].mass, FW_NONE));
        }
        static const double limits[] = {0.4, 30, 1e12, -1, NAN};
        for (size_t i = 0; i < 2; i++) {
            fw_scalar value = {.real = limits[(n + 2 * i) % FW_COUNT(limits)]};
            fw_value limit = fw_constant(graph, FW_F64, FW_CPU, FW_DIMS(FW_ONE), value);
            add_output(graph, fw_cutoff(graph, x, 2, (double)i, limit));
        }
        const fw_program *program = compile_graph(graph, how);
        for (size_t i = 0; i < FW_COUNT(draws); i++, how.seed++) {
            how.draw = draws[i];
            check_program(graph, program, how);
        }
    }
}

TEST(on_the_cpu) {
    check_cutoffs(context, (trial){.threads = 2});
}

TEST(on_the_gpu) {
    check_cutoffs(context, gpu_trial());
}

TEST(a_long_row_compiles_with_clusters_and_without) {
    static const int architectures[] = {75, 80, 90, 120};
    for (size_t n = 0; n < FW_COUNT(architectures); n++) {
        fw_graph *graph = fw_graph_new(context, fw_algebra_new(context));
        fw_dims shape = FW_DIMS(FW_ONE, fw_expr_int(graph->algebra, 100000));
        add_output(graph, fw_cutoff(graph, add_input(graph, FW_F32, shape, fw_row_major()), 1, 0.5, FW_NONE));
        compile_offline(graph, architectures[n]);
    }
}

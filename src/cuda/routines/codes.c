#include "cuda/routines/codes.h"

#include "graph/routines/quantized.h"

#include <math.h>

extern const char fw_codes_source[];

enum { STEP = 64, CHUNK = 8, MOST_WEIGHT_ROWS = 1 << 20 };

// Every row of tiles decodes the whole weight again. With more rows than this, expanding it once is quicker.
enum { MOST_ROWS_FOR_WARPGROUPS = 512, MOST_ROWS_FOR_WARPS = 256 };

bool fw_cuda_decodes(const fw_traits *traits, const fw_graph *graph, const fw_node *node) {
    int64_t rows = 0;
    return traits->tensor_cores && fw_is_half(node->dtype) && !(node->flags & FW_QUANTIZED_INTERLEAVED) &&
           fw_has_regular_weight(graph, node) &&
           fw_expr_is_int(graph->algebra, fw_weight_of(graph, node).rows, &rows) && rows > 0 &&
           rows <= MOST_WEIGHT_ROWS && (!(node->flags & FW_QUANTIZED_UNTRANSPOSED) || rows % CHUNK == 0) &&
           fw_decide_le(graph->algebra, node->shape.at[1],
                        traits->tensor_cores == FW_WARPGROUP_CORES ? MOST_ROWS_FOR_WARPGROUPS
                                                                   : MOST_ROWS_FOR_WARPS);
}

// The codes get the sizes and strides of the expanded weight.
static void as_matmul(const fw_routine *routine, fw_array *arrays) {
    int64_t depth = arrays[1].sizes[2];
    int64_t columns = arrays[0].sizes[2];
    bool is_untransposed = routine->flags & FW_QUANTIZED_UNTRANSPOSED;
    arrays[2] = (fw_array){arrays[2].data,
                           arrays[1].dtype,
                           3,
                           {1, depth, columns},
                           {0, is_untransposed ? columns : 1, is_untransposed ? 1 : depth}};
}

static const struct {
    bool uses_wgmma;
    int rows, columns, teams, threads, resident_blocks, splits, decoders;
} SHAPES[] = {
    {true, 128, 128, 2, 384, 1, 1, 256},  {true, 128, 128, 2, 384, 1, 2, 256},
    {true, 128, 128, 2, 384, 1, 4, 256},  {true, 256, 128, 2, 384, 1, 1, 128},
    {true, 128, 64, 2, 384, 1, 1, 128},   {true, 128, 64, 2, 384, 1, 2, 128},
    {true, 128, 64, 2, 384, 1, 4, 128},   {true, 64, 64, 1, 256, 1, 1, 128},
    {false, 128, 128, 2, 256, 1, 1, 256}, {false, 128, 64, 2, 128, 2, 1, 128},
    {false, 64, 64, 2, 128, 3, 1, 128},
};

static int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

// In cycles.
static double estimate(const fw_cuda_device *device, const fw_tiled_problem *problem, const fw_tiling *t) {
    int64_t across = 0;
    for (int n = 0; n < FW_MOST_SIBLINGS; n++) {
        across += ceil_div(problem->columns[n], t->columns / problem->parts);
    }
    int64_t waves = ceil_div(across * ceil_div(problem->rows, t->rows) * t->splits, device->multiprocessors);
    double step = 200 + t->rows * t->columns / 32.0;
    return (double)waves * ((double)ceil_div(ceil_div(problem->depth, STEP), t->splits) * step +
                            (t->splits > 1 ? 3000 : 2000));
}

static bool choose_tiling(const fw_cuda_device *device, const fw_routine *routine, fw_tiled_problem problem,
                          fw_tiling *tiling) {
    (void)routine;
    problem.has_fixed_rows = true; // Symbolic ones cannot be many.
    double least = INFINITY;
    for (size_t n = 0; n < FW_COUNT(SHAPES); n++) {
        fw_tiling t = {.uses_wgmma = SHAPES[n].uses_wgmma,
                       .rows = SHAPES[n].rows,
                       .columns = SHAPES[n].columns,
                       .teams = SHAPES[n].teams,
                       .threads = SHAPES[n].threads,
                       .resident_blocks = SHAPES[n].resident_blocks,
                       .abreast = 1,
                       .splits = SHAPES[n].splits,
                       .decoders = SHAPES[n].decoders};
        if (fw_fit_tiling(device, &problem, &t) && estimate(device, &problem, &t) < least) {
            least = estimate(device, &problem, &t);
            *tiling = t;
        }
    }
    return least < INFINITY;
}

static const char *loader(fw_context *context, const fw_routine *routine, const fw_tiling *tiling) {
    (void)tiling;
    uint32_t operands = routine->array_count - 1;
    return fw_format(context,
                     "enum { CODE_BITS = %d, BLOCK = %d, IS_NESTED = %d, SKIPS = 0, FETCHES = 1 };\n%s",
                     operands > FW_QUANTIZED_TABLE ? 4 : 8, (int)routine->scale,
                     operands == FW_QUANTIZED_OPERANDS, fw_codes_source);
}

const fw_tiled_variant fw_codes_variant = {as_matmul, choose_tiling, loader};

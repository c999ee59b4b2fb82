#include "cuda/routines/codes.h"

#include "cuda/routines/formats.h"
#include "graph/routines/quantized.h"

#include <math.h>

extern const char fw_codes_source[], fw_format_tiles_source[];

enum { STEP = 64, CHUNK = 8, MOST_WEIGHT_ROWS = 1 << 20 };

// Every row of tiles decodes the whole weight again. With more rows than this, expanding it once is quicker.
// A format takes longer to decode, and has a quicker kernel to expand it.
enum { MOST_ROWS = 512, MOST_ROWS_WITH_FORMAT = 128 };

// The kernel for `mma.sync` does not split the depth, so a weight must also be wide enough to fill the
// device.
enum { MOST_ROWS_FOR_WARPS = 256, FEWEST_COLUMNS_FOR_WARPS = 8192 };

bool fw_cuda_can_decode(const fw_graph *graph, const fw_node *node) {
    int64_t rows = 0;
    return !(node->flags & FW_QUANTIZED_INTERLEAVED) && fw_has_regular_weight(graph, node) &&
           fw_expr_is_int(graph->algebra, fw_weight_of(graph, node).rows, &rows) && rows > 0 &&
           rows <= MOST_WEIGHT_ROWS && (!(node->flags & FW_QUANTIZED_UNTRANSPOSED) || rows % CHUNK == 0);
}

bool fw_cuda_decoding_is_quicker(const fw_traits *traits, fw_algebra *algebra, const fw_node *node) {
    bool takes_any_width = traits->tensor_cores == FW_WARPGROUP_CORES || traits->avoids_libraries;
    int most = fw_format_in(node->flags) ? MOST_ROWS_WITH_FORMAT
               : takes_any_width         ? MOST_ROWS
                                         : MOST_ROWS_FOR_WARPS;
    return (takes_any_width || fw_expr_hint(algebra, node->shape.at[2]) >= FEWEST_COLUMNS_FOR_WARPS) &&
           fw_decide_le(algebra, node->shape.at[1], most);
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

// The cycles are those of one step, as measured on an H100.
static const struct shape {
    bool uses_wgmma;
    int rows, columns, teams, threads, resident_blocks, decoders, most_splits, cycles;
} SHAPES[] = {
    {true, 128, 64, 2, 384, 1, 128, 8, 800},    {true, 256, 64, 2, 384, 1, 128, 1, 980},
    {true, 128, 128, 2, 384, 1, 256, 4, 1100},  {true, 256, 128, 2, 384, 1, 128, 1, 1580},
    {false, 64, 64, 2, 128, 3, 128, 1, 1200},   {false, 128, 64, 2, 128, 2, 128, 1, 1500},
    {false, 128, 128, 2, 256, 1, 256, 1, 2000}, {false, 256, 128, 4, 256, 1, 256, 1, 2950},
};

static int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

// In cycles.
static double estimate(const fw_cuda_device *device, const fw_tiled_problem *problem,
                       const struct shape *shape, int splits, int64_t rows) {
    enum { START_AND_END = 2000, SUMS_JOINED_IN_A_CYCLE = 6 };
    int64_t across = 0;
    for (int n = 0; n < FW_MOST_SIBLINGS; n++) {
        across += ceil_div(problem->columns[n], shape->columns / problem->parts);
    }
    int64_t tile = ceil_div(ceil_div(problem->depth, STEP), splits) * shape->cycles + START_AND_END +
                   (splits > 1 ? shape->rows * shape->columns / SUMS_JOINED_IN_A_CYCLE : 0);
    return (double)ceil_div(across * ceil_div(rows, shape->rows) * splits, device->multiprocessors) *
           (double)tile;
}

// One tiling serves all symbolic numbers of rows, so it is judged by the product of its times for a few.
static bool choose_tiling(const fw_cuda_device *device, const fw_routine *routine, fw_tiled_problem problem,
                          fw_tiling *tiling) {
    int64_t limit = fw_format_in(routine->flags) ? MOST_ROWS_WITH_FORMAT : MOST_ROWS;
    int64_t most_rows = problem.has_fixed_rows ? problem.rows : limit;
    problem.rows = problem.has_fixed_rows ? FW_MAX(problem.rows, 1) : MOST_ROWS / 4;
    problem.has_fixed_rows = true;
    double least = INFINITY;
    for (const struct shape *shape = SHAPES; shape < SHAPES + FW_COUNT(SHAPES); shape++) {
        for (int splits = 1; splits <= shape->most_splits; splits *= 2) {
            fw_tiling t = {.uses_wgmma = shape->uses_wgmma,
                           .rows = shape->rows,
                           .columns = shape->columns,
                           .teams = shape->teams,
                           .threads = shape->threads,
                           .resident_blocks = shape->resident_blocks,
                           .abreast = 1,
                           .splits = splits,
                           .decoders = shape->decoders};
            double time = 1;
            for (int64_t rows = problem.rows; rows <= most_rows; rows *= 2) {
                time *= estimate(device, &problem, shape, splits, rows);
            }
            if (time < least && fw_fit_tiling(device, &problem, &t)) {
                least = time;
                *tiling = t;
            }
        }
    }
    return least < INFINITY;
}

static const char *loader(fw_context *context, const fw_routine *routine, const fw_tiling *tiling) {
    (void)tiling;
    uint32_t operands = routine->array_count - 1;
    if (fw_format_in(routine->flags)) {
        const fw_array *arrays = routine->arrays;
        int64_t columns = arrays[routine->flags & FW_QUANTIZED_UNTRANSPOSED ? 0 : 1].sizes[2];
        return fw_format(context, "%s%s",
                         fw_cuda_format_source(context, routine->flags, arrays + 2, operands - 1,
                                               (int64_t)routine->scale, columns),
                         fw_format_tiles_source);
    }
    return fw_format(context, "enum { CODE_BITS = %d, BLOCK = %d, IS_NESTED = %d };\n%s",
                     operands > FW_QUANTIZED_TABLE ? 4 : 8, (int)routine->scale,
                     operands == FW_QUANTIZED_OPERANDS, fw_codes_source);
}

const fw_tiled_variant fw_codes_variant = {as_matmul, choose_tiling, loader};

// The routine `grouped` as a tiled matmul, whose tiles grouped.cu finds.
#include "cuda/routines/grouped.h"

#include "cuda/routines/tiled_variant.h"
#include "graph/routines/grouped.h"

enum { MOST_GROUPS = 1024, LONGEST_SIDE = 1 << 20, START_BYTES = 8 };

// The matrices then come from a cache, which is twice as quick as memory.
bool fw_cuda_gathers_groups(fw_algebra *algebra, fw_expr rows, fw_expr groups) {
    return fw_decide_le(algebra, fw_expr_sub(algebra, rows, fw_expr_scale(algebra, groups, 2)), 0);
}

bool fw_cuda_tiles_groups(const fw_traits *traits, fw_algebra *algebra, fw_dtype dtype, fw_dims matrices) {
    bool fits = traits->tensor_cores && fw_is_half(dtype);
    for (int dim = 0; fits && dim < matrices.rank; dim++) {
        int64_t size = 0;
        fits = fw_expr_is_int(algebra, matrices.at[dim], &size) && size > 0 &&
               (dim ? size % FW_GROUPED_ALIGNMENT == 0 && size <= LONGEST_SIDE : size <= MOST_GROUPS);
    }
    return fits;
}

static bool covers(const fw_traits *traits, const fw_graph *graph, const fw_node *node) {
    fw_dims matrices = fw_shape_of(graph, node->operands[1]);
    return fw_cuda_tiles_groups(traits, graph->algebra, node->dtype, matrices) &&
           !fw_cuda_gathers_groups(graph->algebra, node->shape.at[1], matrices.at[0]);
}

static int list_bytes(int groups) {
    return (groups + 2) * START_BYTES;
}

// The first that suits a problem is taken. The choice matters little: a tile with few rows waits for its
// matrix, however high it is.
static const struct {
    bool uses_wgmma;
    int rows, columns, teams, threads, resident_blocks;
} SHAPES[] = {
    {true, 64, 128, 1, 256, 1},  {true, 128, 256, 2, 384, 1},  {true, 128, 128, 2, 512, 1},
    {false, 64, 128, 1, 128, 2}, {false, 128, 128, 2, 256, 1},
};

// Low tiles leave room for more stages, but read a matrix more often. Wide ones may leave the device idle.
static bool suits(const fw_cuda_device *device, const fw_tiled_problem *problem, const fw_tiling *t) {
    int64_t width = problem->columns[0] * problem->parts;
    int64_t down = FW_MAX(problem->rows / t->rows, t->groups);
    if (t->uses_wgmma && t->rows == 64) {
        return problem->has_fixed_rows && problem->rows <= (int64_t)t->rows * t->groups;
    }
    return t->columns <= 128 || (width > 128 && down * (width / 128) >= 2 * (int64_t)device->multiprocessors);
}

static bool choose_tiling(const fw_cuda_device *device, const fw_routine *routine, fw_tiled_problem problem,
                          fw_tiling *tiling) {
    for (size_t n = 0; n < FW_COUNT(SHAPES); n++) {
        *tiling = (fw_tiling){.uses_wgmma = SHAPES[n].uses_wgmma,
                              .rows = SHAPES[n].rows,
                              .columns = SHAPES[n].columns,
                              .teams = SHAPES[n].teams,
                              .threads = SHAPES[n].threads,
                              .resident_blocks = SHAPES[n].resident_blocks,
                              .abreast = 1,
                              .splits = 1,
                              .groups = (int)routine->arrays[2].sizes[0]};
        fw_cuda_device rest = *device;
        rest.shared_bytes -= tiling->resident_blocks * list_bytes(tiling->groups);
        if (suits(device, &problem, tiling) && fw_fit_tiling(&rest, &problem, tiling)) {
            tiling->shared_bytes += list_bytes(tiling->groups);
            return true;
        }
    }
    return false;
}

static const char *loader(fw_context *context, const fw_routine *routine, const fw_tiling *tiling) {
    (void)routine;
    return fw_format(context, "enum { LIST_OFFSET = %d };\n%s",
                     tiling->shared_bytes - list_bytes(tiling->groups), fw_grouped_source);
}

static void prepare(fw_cuda_batch *batch, fw_cuda_kernel *kernel, const fw_workload *workload) {
    static const fw_tiled_variant variant = {NULL, choose_tiling, loader};
    (void)workload;
    fw_prepare_variant(batch, kernel, &variant);
}

const fw_cuda_implementation fw_grouped_on_cuda = {
    .covers = covers, .prepare = prepare, .perform = fw_perform_variant};

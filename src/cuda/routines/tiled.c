#include "cuda/routines/tiled.h"

#include "cuda/epilogue.h"
#include "cuda/launch.h"
#include "cuda/routines/groups.h"
#include "cuda/source.h"
#include "cuda/tensor_cores.h"
#include "graph/routines/matmul.h"

#include <string.h>

extern const char fw_tile_source[], fw_wgmma_matmul_source[], fw_mma_matmul_source[],
    fw_thirds_matmul_source[];

enum { LINE_BYTES = 128, CHUNK_BYTES = 16, LONGEST_SIDE = 1 << 30, WIDEST_TEAM = 32 };
enum { BAND_ROWS = 2048, PREFETCHED_STEPS = 64 };

struct fw_tiled {
    const fw_cuda_device *device;
    const fw_routine *routine;
    fw_tiled_problem problem;
    fw_tiling tiling;
    bool is_aligned;           // As in tile.cu.
    int width;                 // Of the epilogue's packs.
    const uint8_t *alignments; // What the epilogue needs of each of its buffers.
    const char *loader;        // Empty for a matmul.
    const fw_cuda_function *function;
    const fw_cuda_function *add_batches; // If it cuts the depth into batches.
};

// The dimension of an operand that runs along the depth. Side 0 is the left one, and sides 2 and 3 are those
// of a low-rank product.
static int depth_dim(int side) {
    return side % 2 ? 1 : 2;
}

static int sides_of(const fw_routine *routine) {
    return routine->epilogue.low_rank ? 4 : 2;
}

static const fw_array *array_of(const fw_routine *routine, const fw_array *arrays, int side) {
    return &arrays[side < 2 ? 1 + side : (int)routine->array_count - 4 + side];
}

// The dimension of an operand that runs along memory.
static int inner_dim(const fw_tiled_problem *problem, int side) {
    return problem->is_transposed[side] ? 3 - depth_dim(side) : depth_dim(side);
}

// Whether a stride is a whole number of chunks, or is never taken. One that only the run knows is not.
static bool steps_by_chunks(const fw_array *array, int dim) {
    return array->sizes[dim] == 1 || (array->strides[dim] >= 0 &&
                                      array->strides[dim] * fw_dtype_bytes(array->dtype) % CHUNK_BYTES == 0);
}

static bool has_aligned_lines(const fw_array *array, int inner) {
    return (array->sizes[inner] == 1 || array->strides[inner] == 1) && steps_by_chunks(array, 3 - inner) &&
           (array->strides[0] < 0 || steps_by_chunks(array, 0)) && (uintptr_t)array->data % CHUNK_BYTES == 0;
}

// Whether a kernel can read an operand along this dimension. The one for thirds needs no alignment.
static bool has_lines(const fw_tiled_problem *problem, const fw_array *array, int inner) {
    return problem->is_in_thirds ? array->sizes[inner] == 1 || array->strides[inner] == 1
                                 : has_aligned_lines(array, inner);
}

// A pack must not reach from one row of the result into the next.
static int width_of(const fw_cuda_device *device, const fw_routine *routine) {
    int width = routine->kernel ? fw_map_kernel(routine->kernel, false, device).width : 1;
    while (routine->hints.columns[0] % width) {
        width /= 2;
    }
    return width;
}

bool fw_describe_tiled(const fw_cuda_device *device, const fw_routine *routine, fw_tiled_problem *problem) {
    const fw_array *arrays = routine->arrays;
    *problem = (fw_tiled_problem){.dtype = arrays[1].dtype,
                                  .batches = routine->hints.batches,
                                  .rows = routine->hints.rows,
                                  .depth = routine->hints.depth,
                                  .has_fixed_rows = arrays[0].sizes[0] >= 0 && arrays[0].sizes[1] >= 0,
                                  .parts = routine->kernel ? (int)routine->siblings : 1,
                                  .span = routine->kernel ? routine->epilogue.span : 1};
    problem->is_in_thirds = problem->dtype == FW_F32 && !(routine->flags & FW_MATMUL_TF32);
    problem->has_runs = routine->kernel && routine->epilogue.has_runs;
    for (uint32_t n = 0; n < routine->siblings / (uint32_t)problem->parts; n++) {
        problem->columns[n] = routine->hints.columns[n];
    }
    // GELU, and storing to rows that are not aligned, take about this many instructions.
    problem->epilogue_instructions =
        routine->kernel ? fw_cuda_epilogue_cost(routine, width_of(device, routine)).instructions
                        : 70 * routine->epilogue.has_gelu + 20 * !has_aligned_lines(&arrays[0], 2);
    problem->epilogue_width =
        routine->kernel ? width_of(device, routine) : CHUNK_BYTES / fw_dtype_bytes(arrays[0].dtype);
    // The lanes that share a reduction join by shuffles.
    int64_t team = routine->kernel ? fw_cuda_row_length(routine->kernel) / width_of(device, routine) : 1;
    bool fits = team <= WIDEST_TEAM && !(team & (team - 1));
    for (int side = 0; side < sides_of(routine); side++) {
        problem->is_transposed[side] = !has_lines(problem, array_of(routine, arrays, side), depth_dim(side));
        fits = fits && has_lines(problem, array_of(routine, arrays, side), inner_dim(problem, side));
    }
    return fits && (problem->dtype != FW_U8 || !(problem->is_transposed[0] || problem->is_transposed[1]));
}

// How many rows or columns one copy by TMA takes of an operand.
static int box_of(const fw_tiled *tiled, int side) {
    const fw_tiling *t = &tiled->tiling;
    if (tiled->problem.is_transposed[side]) {
        return LINE_BYTES / fw_dtype_bytes(tiled->problem.dtype);
    }
    return side % 2 ? t->columns / FW_MAX(tiled->problem.parts, t->abreast) : t->rows;
}

static void print_low_rank(fw_text *text, const fw_tiled *tiled) {
    const fw_epilogue *epilogue = &tiled->routine->epilogue;
    const bool *is_transposed = tiled->problem.is_transposed;
    fw_print(text, "#define LOW_RANK %d\n", (int)epilogue->low_rank);
    if (epilogue->low_rank) {
        fw_wgmma product = {
            tiled->problem.dtype, tiled->tiling.columns, false, {is_transposed[2], is_transposed[3]}};
        fw_print(text, "constexpr f32 LOW_RANK_SCALE = %a;\n", (double)(float)epilogue->low_rank_scale);
        fw_print(text, "enum { IS_LOW_LEFT_TRANSPOSED = %d, IS_LOW_RIGHT_TRANSPOSED = %d, ", is_transposed[2],
                 is_transposed[3]);
        fw_print(text, "LOW_LEFT_BOX = %d, LOW_RIGHT_BOX = %d };\n%s", box_of(tiled, 2), box_of(tiled, 3),
                 fw_cuda_wgmma_source(text->context, "low_rank_wgmma", product));
    }
}

static void print_family(fw_text *text, const fw_tiled *tiled) {
    const fw_tiling *t = &tiled->tiling;
    const fw_tiled_problem *problem = &tiled->problem;
    if (problem->is_in_thirds) {
        fw_wgmma product = {
            FW_BF16, t->columns, false, {problem->is_transposed[0], problem->is_transposed[1]}};
        fw_print(text, "%s%s", fw_cuda_wgmma_source(text->context, "wgmma", product),
                 fw_thirds_matmul_source);
        return;
    }
    if (!t->uses_wgmma) {
        fw_print(text, "enum { WARPS_DOWN = %d };\n%s%s", t->teams, tiled->loader, fw_mma_matmul_source);
        return;
    }
    fw_print(text,
             "enum { WARPGROUPS = %d, SPLITS = %d, LEFT_BOX = %d, RIGHT_BOX = %d, PREFETCHED_STEPS = %d };\n",
             t->teams, t->splits, box_of(tiled, 0), box_of(tiled, 1),
             t->resident_blocks > 1 ? PREFETCHED_STEPS : 0);
    fw_print(text, "#define CLUSTER_ATTRIBUTE %s\n",
             t->abreast * t->splits > 1 ? "__cluster_dims__(CLUSTER)" : "");
    print_low_rank(text, tiled);
    fw_wgmma product = {
        problem->dtype, t->columns, false, {problem->is_transposed[0], problem->is_transposed[1]}};
    fw_print(text, "%s%s%s", fw_cuda_wgmma_source(text->context, "wgmma", product), tiled->loader,
             fw_wgmma_matmul_source);
}

// How many registers a thread has for the epilogue. Only one with runs has been timed with more than the
// least.
static int epilogue_registers(const fw_tiled *tiled) {
    enum { MOST_SUMS_WITH_ALL_REGISTERS = 80 }; // See MOVES_REGISTERS in wgmma_matmul.cu.
    const fw_tiling *t = &tiled->tiling;
    if (t->threads + t->decoders == 384 || tiled->problem.is_in_thirds) {
        return 168;
    }
    return tiled->problem.has_runs && t->rows * t->columns / (128 * t->teams) <= MOST_SUMS_WITH_ALL_REGISTERS
               ? 128
               : 88;
}

static const char *source_of(fw_context *context, const fw_tiled *tiled) {
    const fw_routine *routine = tiled->routine;
    const fw_epilogue *epilogue = &routine->epilogue;
    const fw_tiled_problem *problem = &tiled->problem;
    const fw_tiling *t = &tiled->tiling;
    fw_text text = {.context = context};
    fw_print(&text, "%s%stypedef %s T;\ntypedef %s R;\n", fw_prelude_source, fw_tensor_cores_source,
             fw_dtype_name(problem->dtype), fw_dtype_name(routine->arrays[0].dtype));
    fw_print(&text,
             "enum { ROWS = %d, COLUMNS = %d, STAGES = %d, THREADS = %d, RESIDENT_BLOCKS = %d, "
             "BLOCKS_ABREAST = %d,\n",
             t->rows, t->columns, t->stages, t->threads, t->resident_blocks, t->abreast);
    fw_print(&text, "SIBLINGS = %u, PARTS = %d, STORED_PARTS = %u, IS_ALIGNED = %d,\n", routine->siblings,
             problem->parts, routine->kernel ? routine->kept_results : 1, tiled->is_aligned);
    fw_print(&text, "IS_LEFT_TRANSPOSED = %d, IS_RIGHT_TRANSPOSED = %d,\n", problem->is_transposed[0],
             problem->is_transposed[1]);
    fw_print(&text, "IS_SCALED = %d, IS_BIASED = %d, HAS_GELU = %d, HAS_KERNEL = %d };\n",
             epilogue->scale != 1, epilogue->has_bias, epilogue->has_gelu, epilogue->has_kernel);
    fw_print(&text, "#define DECODERS %d\n#define GROUPS %d\n", t->decoders, t->groups);
    fw_print(&text, "#define RUN_ROWS %d\n#define RUN_PACKS %d\n", problem->has_runs ? FW_RUN_ROWS : 0,
             fw_run_packs(problem, t));
    fw_print(&text, "constexpr f32 GELU_SCALE = %a, GELU_CUBIC = %a;\n", FW_GELU_SCALE, FW_GELU_CUBIC);
    fw_print(&text, "%s%s",
             fw_cuda_tile_epilogue_source(context, routine, tiled->width, epilogue_registers(tiled)),
             fw_tile_source);
    print_family(&text, tiled);
    return fw_text_string(&text);
}

const fw_tiled *fw_tiled_prepare(fw_cuda_batch *batch, const fw_cuda_device *device,
                                 const fw_routine *routine, fw_tiling tiling) {
    return fw_tiled_prepare_with(batch, device, routine, tiling, "");
}

const fw_tiled *fw_tiled_prepare_with(fw_cuda_batch *batch, const fw_cuda_device *device,
                                      const fw_routine *routine, fw_tiling tiling, const char *loader) {
    fw_tiled *tiled = FW_NEW(batch->context, fw_tiled, 1);
    *tiled = (fw_tiled){.device = device,
                        .routine = routine,
                        .tiling = tiling,
                        .loader = loader,
                        .is_aligned = has_aligned_lines(&routine->arrays[0], 2),
                        .width = width_of(device, routine)};
    fw_describe_tiled(device, routine, &tiled->problem);
    for (uint32_t n = 1; n < routine->siblings; n++) {
        tiled->is_aligned &=
            routine->hints.columns[n] * fw_dtype_bytes(routine->arrays[0].dtype) % CHUNK_BYTES == 0;
    }
    if (routine->kernel) {
        tiled->alignments = fw_alignments(batch->context, routine->kernel, tiled->width);
    }
    const char *name = fw_format(batch->context, "fw_%s", fw_op_describe(routine->op)->name);
    fw_cuda_function *function = fw_cuda_submit(batch, source_of(batch->context, tiled), name);
    function->shared_bytes = tiling.shared_bytes;
    function->is_optional = !device->is_offline; // The library can still do the work.
    tiled->function = function;
    if (tiled->problem.is_in_thirds && fw_cuda_cuts_depth(&routine->epilogue, &routine->hints)) {
        fw_cuda_function *add = fw_cuda_submit(batch, function->source, "fw_add_batches");
        add->is_optional = function->is_optional;
        tiled->add_batches = add;
    }
    return tiled;
}

const fw_cuda_function *fw_tiled_function(const fw_tiled *tiled) {
    return tiled->function;
}

// As in tile.cu.
typedef struct {
    struct {
        void *result, *bias;
        int64_t leading, batch_stride;
        int32_t columns, first_tile;
    } products[FW_MOST_SIBLINGS];
    int32_t rows, depth;
    uint32_t tile_rows, tile_columns, tiles, band;
    int32_t has_batches[1 + FW_MOST_SIBLINGS];
    float scale;
    int32_t shares_epilogues, joins, whole_depth;
    const void *ends;
} problem_argument;

// The first is what wgmma_matmul.cu takes, and the second what the other kernels do.
typedef union {
    fw_cu_tensor_map map;
    struct {
        void *data;
        int64_t leading, batch_stride;
    } plain;
    void *coded[FW_ROUTINE_ARRAYS]; // The parts of a quantized weight, for codes.cu.
} operand_argument;

// With groups it is the most that there can be, since each may end within a tile.
static int64_t tile_rows_of(const fw_tiled *tiled, const fw_routine_launch *launch) {
    return (launch->arrays[0][0].sizes[1] - 1) / ((int64_t)tiled->tiling.rows * tiled->tiling.abreast) + 1 +
           tiled->tiling.groups;
}

// How many columns of tiles the first siblings have.
static int64_t tile_columns_of(const fw_tiled *tiled, const fw_routine_launch *launch, uint32_t siblings) {
    int64_t count = 0;
    for (uint32_t n = 0; n < siblings / (uint32_t)tiled->problem.parts; n++) {
        count += (launch->arrays[n][0].sizes[2] - 1) / (tiled->tiling.columns / tiled->problem.parts) + 1;
    }
    return count;
}

static bool takes_epilogue(const fw_tiled *tiled, const fw_routine_launch *launch) {
    const fw_kernel *kernel = tiled->routine->kernel;
    const fw_launch *epilogue = launch->epilogue;
    bool fits = epilogue && epilogue->is_small && launch->arrays[0][0].sizes[2] % tiled->width == 0;
    for (uint32_t n = 0; fits && n < kernel->buffers.count; n++) {
        fits = !tiled->alignments[n] || (uintptr_t)epilogue->buffers[n] % tiled->alignments[n] == 0;
    }
    for (uint32_t n = 0; fits && n < kernel->size_count; n++) {
        fits = epilogue->sizes[n] == (int32_t)epilogue->sizes[n];
    }
    return fits;
}

bool fw_tiled_takes(const fw_tiled *tiled, const fw_routine_launch *launch, const fw_queue *queue) {
    const fw_array *left = &launch->arrays[0][1];
    int64_t steps = (left->sizes[2] * fw_dtype_bytes(left->dtype) + LINE_BYTES - 1) / LINE_BYTES;
    bool fits =
        tiled->function->handle &&
        !(left->dtype == FW_F32 && !tiled->problem.is_in_thirds && queue->settings & FW_RUN_WITHOUT_TF32) &&
        steps >= tiled->tiling.splits && FW_MAX(left->sizes[1], left->sizes[2]) < LONGEST_SIDE &&
        left->sizes[0] * tile_rows_of(tiled, launch) * tile_columns_of(tiled, launch, launch->count) <
            LONGEST_SIDE / (tiled->tiling.abreast * tiled->tiling.splits) &&
        has_lines(&tiled->problem, left, inner_dim(&tiled->problem, 0));
    for (uint32_t n = 0; fits && n < launch->count; n++) {
        const fw_array *arrays = launch->arrays[n];
        fits = arrays[0].sizes[2] < LONGEST_SIDE &&
               has_lines(&tiled->problem, &arrays[2], inner_dim(&tiled->problem, 1)) &&
               (!tiled->is_aligned || has_aligned_lines(&arrays[0], 2));
    }
    for (int side = 2; fits && side < sides_of(tiled->routine); side++) {
        fits = has_aligned_lines(array_of(tiled->routine, launch->arrays[0], side),
                                 inner_dim(&tiled->problem, side));
    }
    return fits && (!tiled->routine->kernel || takes_epilogue(tiled, launch));
}

static bool describe_operand(const fw_tiled *tiled, const fw_array *array, int side,
                             operand_argument *operand, fw_error *error) {
    int inner = inner_dim(&tiled->problem, side);
    if (side && tiled->tiling.decoders) {
        for (uint32_t n = 0; 2 + n < tiled->routine->array_count; n++) {
            operand->coded[n] = array[n].data;
        }
        return true;
    }
    if (!tiled->tiling.uses_wgmma || tiled->problem.is_in_thirds) {
        operand->plain.data = array->data;
        operand->plain.leading = array->strides[3 - inner];
        operand->plain.batch_stride = array->strides[0];
        return true;
    }
    fw_boxed_tensor tensor = {
        array->data,
        array->dtype,
        3,
        {array->sizes[inner], array->sizes[3 - inner], array->strides[0] ? array->sizes[0] : 1},
        {1, array->strides[3 - inner], array->strides[0]},
        {LINE_BYTES / fw_dtype_bytes(array->dtype), box_of(tiled, side), 1}};
    return fw_cuda_map_tensor(tiled->device, &tensor, &operand->map, error);
}

static bool launch_tiles(const fw_tiled *tiled, const fw_routine_launch *launch, void *operands,
                         int64_t whole_depth, fw_queue *queue) {
    const fw_routine *routine = tiled->routine;
    const fw_tiling *t = &tiled->tiling;
    const fw_array *left = &launch->arrays[0][1];
    problem_argument p = {.rows = (int32_t)left->sizes[1],
                          .depth = (int32_t)left->sizes[2],
                          .tile_rows = (uint32_t)tile_rows_of(tiled, launch),
                          .tile_columns = (uint32_t)tile_columns_of(tiled, launch, launch->count),
                          .band = (uint32_t)(BAND_ROWS / (t->rows * t->abreast)),
                          .has_batches = {left->strides[0] != 0},
                          .scale = (float)routine->epilogue.scale,
                          .shares_epilogues = t->shares_epilogues,
                          .joins = routine->joins_previous &&
                                   queue->target_state[JOINING_ROUTINE] == (uintptr_t)routine,
                          .whole_depth = (int32_t)whole_depth,
                          .ends = t->groups ? launch->arrays[0][3].data : NULL};
    p.tiles = (uint32_t)left->sizes[0] * p.tile_rows * p.tile_columns;
    for (uint32_t n = 0; n < launch->count; n++) {
        const fw_array *arrays = launch->arrays[n];
        p.products[n].result = arrays[0].data;
        p.products[n].bias = routine->epilogue.has_bias ? arrays[3].data : NULL;
        p.products[n].leading = arrays[0].strides[1];
        p.products[n].batch_stride = arrays[0].strides[0];
        p.products[n].columns = (int32_t)arrays[0].sizes[2];
        p.products[n].first_tile = (int32_t)tile_columns_of(tiled, launch, n);
        p.has_batches[1 + n] = arrays[2].strides[0] != 0;
    }
    uint64_t epilogue[fw_cuda_epilogue_words(routine)];
    fw_cuda_epilogue_arguments(routine, launch->epilogue, queue, epilogue);
    int64_t clusters = p.tiles;
    if (t->uses_wgmma && t->splits == 1) {
        clusters =
            FW_MIN(clusters, FW_MAX(tiled->device->multiprocessors * t->resident_blocks / t->abreast, 1));
    }
    fw_cuda_grid grid = {clusters * t->abreast * t->splits, t->threads + t->uses_wgmma * t->decoders,
                         .overlaps = true};
    bool is_launched =
        fw_cuda_launch(tiled->device, tiled->function, grid, (void *[]){operands, &p, epilogue}, queue);
    queue->target_state[JOINING_ROUTINE] = is_launched && routine->is_joined ? (uintptr_t)(routine + 1) : 0;
    return is_launched;
}

static bool launch_matrices(const fw_tiled *tiled, const fw_routine_launch *launch, int64_t whole_depth,
                            fw_queue *queue) {
    operand_argument operands[1 + FW_MOST_SIBLINGS];
    memset(operands, 0, sizeof operands);
    bool is_described = describe_operand(tiled, &launch->arrays[0][1], 0, &operands[0], queue->error);
    for (uint32_t n = 0; is_described && n < launch->count; n++) {
        is_described = describe_operand(tiled, &launch->arrays[n][2], 1, &operands[1 + n], queue->error);
    }
    // A matmul with a low-rank product has no siblings, whose places its operands take.
    for (int side = 2; is_described && side < sides_of(tiled->routine); side++) {
        is_described = describe_operand(tiled, array_of(tiled->routine, launch->arrays[0], side), side,
                                        &operands[side], queue->error);
    }
    return is_described && launch_tiles(tiled, launch, operands, whole_depth, queue);
}

// Gives each stretch of the depth a batch of its own, so that a few tiles fill the device, and adds those up.
static bool launch_in_batches(const fw_tiled *tiled, const fw_routine_launch *launch, fw_queue *queue) {
    enum { THREADS = 256, STEP = 64 };
    const fw_array *given = launch->arrays[0];
    int64_t depth = given[1].sizes[2];
    int64_t wanted = (int64_t)tiled->device->multiprocessors * tiled->tiling.resident_blocks /
                     (tile_rows_of(tiled, launch) * tile_columns_of(tiled, launch, 1));
    int64_t stretch = ((depth - 1) / (FW_MAX(wanted, 1) * STEP) + 1) * STEP;
    int32_t count = (int32_t)((depth - 1) / stretch + 1);
    uint32_t elements = (uint32_t)(given[0].sizes[1] * given[0].sizes[2]);
    fw_array arrays[1][FW_ROUTINE_ARRAYS] = {{given[0], given[1], given[2]}};
    // The size that is asked for does not depend on the depth, so that a graph has enough for any.
    arrays[0][0].data = queue->scratch(queue, (size_t)wanted * elements * sizeof(float));
    arrays[0][0].strides[0] = elements;
    for (int side = 0; side < 2; side++) {
        fw_array *operand = &arrays[0][1 + side];
        operand->sizes[0] = count;
        operand->sizes[depth_dim(side)] = stretch;
        operand->strides[0] = stretch * operand->strides[depth_dim(side)];
    }
    void *result = given[0].data;
    fw_cuda_grid grid = {(elements - 1) / THREADS + 1, THREADS, .overlaps = true};
    return arrays[0][0].data &&
           launch_matrices(tiled, &(fw_routine_launch){0, 1, arrays, NULL}, depth, queue) &&
           fw_cuda_launch(tiled->device, tiled->add_batches, grid,
                          (void *[]){&result, &arrays[0][0].data, &elements, &count}, queue);
}

bool fw_tiled_launch(const fw_tiled *tiled, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_array *result = &launch->arrays[0][0];
    bool has_few_tiles = tiled->add_batches && tiled->add_batches->handle && result->sizes[0] == 1 &&
                         result->strides[1] == result->sizes[2] &&
                         2 * tile_rows_of(tiled, launch) * tile_columns_of(tiled, launch, 1) <=
                             (int64_t)tiled->device->multiprocessors * tiled->tiling.resident_blocks;
    return has_few_tiles ? launch_in_batches(tiled, launch, queue) : launch_matrices(tiled, launch, 0, queue);
}

bool fw_tiled_launch_with(const fw_tiled *tiled, const fw_routine_launch *launch, void *operands,
                          fw_queue *queue) {
    return launch_tiles(tiled, launch, operands, 0, queue);
}

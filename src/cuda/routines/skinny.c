// Chooses the shape of skinny.cu's blocks, and launches it for a matmul group: up to three siblings, or up to
// two with a generated kernel as their epilogue.
#include "graph/routines/skinny.h"
#include "cuda/epilogue.h"
#include "cuda/routines/formats.h"

enum { FEATURES = 16, SPANS = 4, SHORTEST_SPAN = 32, MOST_COLUMNS = 1 << 24 };

// Every block reads all of x. With many long rows that takes longer than reading a dense weight, and cuBLASLt
// is quicker. A quantized weight would have to be expanded for that.
enum { MOST_QUANTIZED_ROWS = 64, MOST_SHORT_ROWS = 32, MOST_LONG_ROWS = 16, LONGEST_SHORT_ROW = 2048 };

// Hopper's tiled matmul is quicker than decoding a format twice, for two blocks of rows.
enum { MOST_ROWS_WITH_FORMAT = 32 };

// One block walks the whole depth, so a weight with few rows must not be deep.
enum { MANY_COLUMNS = 512, DEEPEST_NARROW = 1 << 13 };

// Positions in a weight have 32 bits.
static bool suits_weight(int64_t columns, int64_t depth, bool is_quantized) {
    return columns > 0 && columns <= MOST_COLUMNS && depth > 0 && depth % SHORTEST_SPAN == 0 &&
           depth <= UINT32_MAX / columns &&
           depth <= (is_quantized || columns >= MANY_COLUMNS ? FW_LONGEST_CODE_ROW : DEEPEST_NARROW);
}

static bool covers(const fw_traits *traits, const fw_graph *graph, const fw_node *node) {
    bool is_quantized = node->window.rank;
    int64_t columns = 0;
    int64_t depth = 0;
    if (!fw_is_half(node->dtype) || (node->flags & FW_SKINNY_NORMED && node->dtype != FW_BF16) ||
        !fw_expr_is_int(graph->algebra, node->shape.at[2], &columns) ||
        !fw_expr_is_int(graph->algebra, fw_shape_of(graph, node->operands[0]).at[2], &depth) ||
        !suits_weight(columns, depth, is_quantized)) {
        return false;
    }
    if (fw_format_in(node->flags) && traits->tensor_cores == FW_WARPGROUP_CORES) {
        return fw_decide_le(graph->algebra, node->shape.at[1], MOST_ROWS_WITH_FORMAT);
    }
    int64_t most_dense_rows = depth <= LONGEST_SHORT_ROW ? MOST_SHORT_ROWS : MOST_LONG_ROWS;
    return fw_decide_le(graph->algebra, node->shape.at[1],
                        is_quantized ? MOST_QUANTIZED_ROWS : most_dense_rows);
}

// The constants of skinny.cu.
typedef struct {
    int depth;
    int code_bits; // 16 too for a weight with a format, whose decoder gives whole elements.
    int block;     // How many codes share a scale.
    int span;      // A length that divides both the depth and the block.
    int tokens;    // How many rows of x a block takes: 2, or a multiple of 8.
    int tiles;     // How many siblings it takes.
    int warps;
    int resident_blocks;  // How many must fit in a multiprocessor's registers.
    bool prefetches;      // It fetches its first weights while the kernel before still runs.
    bool has_whole_tiles; // No load needs to check its row.
} block_shape;

static uint32_t product_operands(const fw_routine *routine) {
    return fw_skinny_product_operands(routine->array_count - 1, routine->flags);
}

// All the blocks should run at once, and with as many warps as there is room for, since a warp has only one
// step of loads under way. A multiprocessor has `share` of the blocks.
static void choose_warps(block_shape *s, int64_t share) {
    enum { FEWEST = 4, MOST_ALONE = 20, MOST_SHARED_SUMS = 512, MANY_WAVES = 8 };
    int sums = s->tiles * FW_MAX(s->tokens, 8);
    int room = sums > 32 ? 8 : 16; // In warps, at the registers that a thread needs.
    int most = (int)FW_MAX(room / share, FEWEST);
    if (share == 1 && s->tiles == 1 && s->tokens == 2) { // This needs the fewest registers.
        most = MOST_ALONE;
    } else if (share > MANY_WAVES && s->code_bits == 16) { // A block then reads longer stretches of memory.
        most = 2 * FEWEST;
    }
    int steps = (s->depth - 1) / (SPANS * s->span) + 1;
    int turns = (steps - 1) / FW_MIN(most, MOST_SHARED_SUMS / sums) + 1;
    s->warps = (steps - 1) / turns + 1;
    s->resident_blocks = FW_MAX(room / s->warps, 1);
}

static block_shape shape_of(const fw_cuda_kernel *kernel) {
    const fw_routine *routine = kernel->routine;
    const fw_array *arrays = routine->arrays;
    int64_t rows = arrays[0].sizes[1];
    bool has_format = fw_format_in(routine->flags);
    block_shape s = {.depth = (int)arrays[1].sizes[2],
                     .code_bits = has_format                 ? 16
                                  : arrays[2].dtype == FW_U8 ? 4
                                                             : 8 * fw_dtype_bytes(arrays[2].dtype),
                     .block = (int)FW_MAX(routine->window[0], 1),
                     .tokens = rows < 0    ? 16
                               : rows > 16 ? 32
                               : rows > 8  ? 16
                               : rows > 2  ? 8
                                           : 2,
                     .tiles = routine->epilogue.has_kernel ? (int)routine->siblings : 1};
    s.span = (s.depth | (has_format ? 0 : s.block)) % (2 * SHORTEST_SPAN) ? SHORTEST_SPAN : 2 * SHORTEST_SPAN;
    const int64_t *columns = routine->hints.columns;
    int64_t share = (columns[0] + columns[1] + columns[2] - 1) /
                        ((int64_t)s.tiles * FEATURES * kernel->device->multiprocessors) +
                    1;
    choose_warps(&s, share);
    s.has_whole_tiles = (columns[0] | columns[1] | columns[2]) % FEATURES == 0;
    // More blocks than this fetch so much that they slow the kernel before by more than they gain.
    bool fetches_little = s.code_bits == 4 && s.tiles == 1 && s.tokens == 2;
    s.prefetches = share <= (fetches_little ? 3 : routine->siblings == 1 ? 2 : 1);
    return s;
}

static const char *define(fw_context *context, const fw_cuda_kernel *kernel) {
    const fw_routine *routine = kernel->routine;
    block_shape s = shape_of(kernel);
    return fw_format(context,
                     "typedef %s T;\nenum { DEPTH = %d, CODE_BITS = %d, BLOCK = %d, SPAN = %d, TOKENS = %d, "
                     "TILES = %d, WARPS = %d, RESIDENT_BLOCKS = %d, PREFETCHES = %d, SIBLINGS = %u, "
                     "HAS_WHOLE_TILES = %d, IS_NESTED = %d, IS_BIASED = %d, IS_NORMED = %d };\n%s%s",
                     fw_dtype_name(routine->arrays[0].dtype), s.depth, s.code_bits, s.block, s.span, s.tokens,
                     s.tiles, s.warps, s.resident_blocks, s.prefetches, routine->siblings, s.has_whole_tiles,
                     product_operands(routine) == FW_QUANTIZED_OPERANDS,
                     !!(routine->flags & FW_SKINNY_BIASED), !!(routine->flags & FW_SKINNY_NORMED),
                     fw_cuda_format_source(context, routine->flags, routine->arrays + 2,
                                           product_operands(routine) - 1, s.block, s.depth),
                     fw_cuda_epilogue_source(context, routine));
}

// As in skinny.cu.
typedef struct {
    void *weight[FW_QUANTIZED_OPERANDS - 1], *bias, *out;
    uint32_t columns;
} product;

static product describe(const fw_routine *routine, const fw_array *arrays) {
    uint32_t count = product_operands(routine);
    product p = {.bias = routine->flags & FW_SKINNY_BIASED ? arrays[1 + count].data : NULL,
                 .out = arrays[0].data,
                 .columns = (uint32_t)arrays[0].sizes[2]};
    for (uint32_t n = 1; n < count; n++) {
        p.weight[n - 1] = arrays[1 + n].data;
    }
    return p;
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_routine *routine = kernel->routine;
    const fw_array *first = launch->arrays[0];
    block_shape s = shape_of(kernel);
    // The kernel reads these 16 bytes at a time. Without a norm, x stands in for the gain.
    fw_array packed[2 + FW_MOST_SIBLINGS] = {
        first[1], first[routine->flags & FW_SKINNY_NORMED ? routine->array_count - 1 : 1]};
    for (uint32_t n = 0; n < launch->count; n++) {
        packed[2 + n] = launch->arrays[n][2];
    }
    if (!fw_cuda_align(kernel->device, packed, 2 + launch->count, queue)) {
        return false;
    }
    product products[FW_MOST_SIBLINGS] = {0};
    int64_t column_blocks = 0;
    for (uint32_t n = 0; n < launch->count; n++) {
        products[n] = describe(routine, launch->arrays[n]);
        products[n].weight[0] = packed[2 + n].data;
        column_blocks += n % (uint32_t)s.tiles ? 0 : (products[n].columns - 1) / FEATURES + 1;
    }
    int32_t rows = (int32_t)first[0].sizes[1];
    int32_t row_blocks = (rows - 1) / s.tokens + 1;
    uint64_t epilogue[fw_cuda_epilogue_words(routine)];
    fw_cuda_epilogue_arguments(routine, launch->epilogue, queue, epilogue);
    void *arguments[] = {(void *)&packed[0].data,
                         (void *)&packed[1].data,
                         &(float){(float)routine->scale},
                         &rows,
                         &row_blocks,
                         &products[0],
                         &products[1],
                         &products[2],
                         epilogue};
    fw_cuda_grid grid = {column_blocks * row_blocks, 32 * s.warps, .overlaps = true};
    return fw_cuda_launch(kernel->device, kernel->function, grid, arguments, queue);
}

const fw_cuda_implementation fw_skinny_on_cuda = {
    .covers = covers,
    .source = fw_skinny_source,
    .define = define,
    .perform = perform,
};

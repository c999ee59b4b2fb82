// Launches attention.cu, which is for decoding. How many warps and blocks share the keys of a head is chosen
// at each launch, so one kernel serves every length.
#include "cuda/routines/attention.h"

#include "cuda/routines/kernels.h"
#include "graph/routines/attention.h"

#include <string.h>

enum {
    MOST_QUERIES = 16,
    WIDEST = 512,
    WIDEST_ON_TENSOR_CORES = 256,
    PIECE_BYTES = 16,
    SHARED_BYTES = 46 << 10, // For the sums of a block's warps.
    UNSPLIT_KEYS = 256,      // A block reads so many in about the time that a second launch takes.
    MOST_SPLITS = 128,
    FEWEST_WARPS = 4,
    USUAL_WARPS = 8,
    JOIN_WARPS = 8,
    MOST_COUNTED = 1 << 30, // The kernel counts keys and rows in 32 bits.
};

enum { OUT, QUERY, KEY, VALUE, MASK, TENSORS };

bool fw_cuda_attends(fw_algebra *algebra, fw_dtype dtype, fw_expr queries, const fw_expr widths[2]) {
    for (int n = 0; n < 2; n++) {
        int64_t width = 0;
        if (!fw_expr_is_int(algebra, widths[n], &width) || width < 1 || width > WIDEST) {
            return false;
        }
    }
    return dtype != FW_F64 && fw_decide_le(algebra, queries, MOST_QUERIES);
}

static bool covers(const fw_traits *traits, const fw_graph *graph, const fw_node *node) {
    (void)traits;
    fw_expr widths[] = {fw_shape_of(graph, node->operands[1]).at[3], node->shape.at[3]};
    return !(node->flags & FW_ATTENTION_BARE) && node->operand_count <= 4 &&
           fw_cuda_attends(graph->algebra, node->dtype, node->shape.at[2], widths);
}

// attention.cu explains the words.
typedef struct {
    bool uses_tensor_cores;
    int piece; // The elements that a thread loads at once.
    int rows, most_warps, tile, team;
} block_shape;

static int divide_up(int64_t count, int64_t size) {
    return (int)((count + size - 1) / size);
}

// The rows of a group, cut into equal parts of at most `most`. A size that only the run knows may be large.
static int rows_of_block(const fw_array *arrays, int most) {
    int64_t heads = arrays[OUT].sizes[1];
    int64_t groups = arrays[KEY].sizes[1];
    int64_t queries = arrays[OUT].sizes[2];
    if (heads < 1 || groups < 1 || queries < 1) {
        return most;
    }
    int64_t rows = FW_MIN(heads / groups, MOST_COUNTED) * FW_MIN(queries, MOST_COUNTED);
    return divide_up(FW_MIN(rows, MOST_COUNTED), divide_up(FW_MIN(rows, MOST_COUNTED), most));
}

// Registers set the limits. A thread holds its part of each row's query and mix, and of a tile.
static block_shape shape_of(const fw_cuda_kernel *kernel) {
    const fw_array *arrays = kernel->routine->arrays;
    int bytes = fw_dtype_bytes(arrays[OUT].dtype);
    int width = (int)arrays[VALUE].sizes[3];
    int key_width = (int)arrays[KEY].sizes[3];
    int widest = FW_MAX(width, key_width);
    block_shape shape = {.piece = PIECE_BYTES / bytes, .team = 4};
    while ((width | key_width) % shape.piece) {
        shape.piece /= 2;
    }
    shape.uses_tensor_cores = bytes == 2 && shape.piece == 8 && widest <= WIDEST_ON_TENSOR_CORES &&
                              kernel->device->architecture >= 80;
    if (shape.uses_tensor_cores) {
        shape.rows = rows_of_block(arrays, widest <= 128 ? 16 : 8);
        shape.most_warps = widest <= 64 ? 16 : 8;
        shape.tile = 16;
    } else {
        while (shape.team < 32 && shape.team * shape.piece < widest) {
            shape.team *= 2;
        }
        int held = divide_up(widest / shape.piece, shape.team) * shape.piece; // Elements of one row.
        shape.rows = rows_of_block(arrays, FW_MIN(32 / held, 8));
        shape.most_warps = shape.rows * held <= 16 ? 16 : 8;
        shape.tile = 32 / shape.team * (held > 8 ? 2 : shape.rows * held > 4 ? 4 : 8);
    }
    while (shape.most_warps * shape.rows * (width + 7) * (int)sizeof(float) > SHARED_BYTES) {
        shape.most_warps /= 2;
    }
    return shape;
}

static const char *define(fw_context *context, const fw_cuda_kernel *kernel) {
    const fw_routine *routine = kernel->routine;
    const fw_array *arrays = routine->arrays;
    bool has_mask = routine->array_count > MASK;
    block_shape shape = shape_of(kernel);
    return fw_format(
        context,
        "typedef %s T;\ntypedef %s MASK;\n#define USES_TENSOR_CORES %d\n"
        "enum { KEY_WIDTH = %d, WIDTH = %d, HAS_MASK = %d, IS_CAUSAL = %u, PIECE = %d, ROWS = %d, "
        "MOST_WARPS = %d, TILE = %d, TEAM = %d, JOIN_WARPS = %d, MOST_SPLITS = %d };\n",
        fw_dtype_name(arrays[OUT].dtype), fw_dtype_name(has_mask ? arrays[MASK].dtype : FW_BOOL),
        shape.uses_tensor_cores, (int)arrays[KEY].sizes[3], (int)arrays[VALUE].sizes[3], has_mask,
        routine->flags & FW_ATTENTION_CAUSAL, shape.piece, shape.rows, shape.most_warps, shape.tile,
        shape.team, JOIN_WARPS, MOST_SPLITS);
}

// As in attention.cu.
typedef struct {
    struct {
        void *data;
        int64_t strides[FW_ROUTINE_RANK];
    } tensors[TENSORS];
    void *shares;
    uint32_t rows, heads, groups, queries, keys, splits, is_regular;
    float scale;
} problem;

static bool is_regular(const fw_array *array, int piece) {
    bool fits = (uintptr_t)array->data % (uintptr_t)(piece * fw_dtype_bytes(array->dtype)) == 0 &&
                array->strides[2] * fw_dtype_bytes(array->dtype) <= UINT32_MAX;
    for (int dim = 0; dim < 3; dim++) {
        fits &= array->sizes[dim] == 1 || array->strides[dim] % piece == 0;
    }
    return fits;
}

static problem describe(const fw_routine *routine, const fw_array *arrays, int piece) {
    int64_t queries = arrays[OUT].sizes[2];
    int64_t keys = arrays[KEY].sizes[2];
    problem p = {.rows = (uint32_t)(arrays[OUT].sizes[0] * arrays[OUT].sizes[1] * queries),
                 .heads = (uint32_t)arrays[OUT].sizes[1],
                 .groups = (uint32_t)arrays[KEY].sizes[1],
                 .queries = (uint32_t)queries,
                 .keys = (uint32_t)(routine->flags & FW_ATTENTION_CAUSAL ? FW_MIN(keys, queries) : keys),
                 .splits = 1,
                 .is_regular = is_regular(&arrays[QUERY], piece) && is_regular(&arrays[KEY], piece) &&
                               is_regular(&arrays[VALUE], piece),
                 .scale = (float)routine->scale};
    for (uint32_t n = 0; n < routine->array_count; n++) {
        p.tensors[n].data = arrays[n].data;
        memcpy(p.tensors[n].strides, arrays[n].strides, sizeof p.tensors[n].strides);
    }
    return p;
}

// A warp for each of a block's tiles is the quickest, if there is room. The largest block takes all the
// registers of a multiprocessor, so that neither the next block nor a join can start beside it.
static int warps_of(const block_shape *shape, int64_t blocks, int64_t splits, int64_t tiles,
                    int multiprocessors) {
    int warps = shape->most_warps;
    if (splits > 1 && tiles <= 4 * USUAL_WARPS) {
        warps = FW_MIN(warps, USUAL_WARPS);
    }
    while (warps > FEWEST_WARPS && blocks * (warps / 2) >= (int64_t)shape->most_warps * multiprocessors) {
        warps /= 2;
    }
    return (int)FW_MIN(warps, FW_MAX(tiles, blocks > multiprocessors ? 1 : FEWEST_WARPS));
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_array *arrays = launch->arrays[0];
    int64_t rows = arrays[OUT].sizes[0] * arrays[OUT].sizes[1] * arrays[OUT].sizes[2];
    if (FW_MAX(rows, arrays[KEY].sizes[2]) > MOST_COUNTED) {
        return fw_error_set(queue->error, FW_ERROR_LIMIT, "attention has more than 2^30 queries or keys");
    }
    block_shape shape = shape_of(kernel);
    problem p = describe(kernel->routine, arrays, shape.piece);
    int64_t sequences = arrays[OUT].sizes[0] * p.groups;
    int64_t blocks = sequences * divide_up(rows / sequences, shape.rows);
    int64_t most_splits = FW_MIN(kernel->device->multiprocessors / blocks, MOST_SPLITS);
    int64_t tiles = divide_up(p.keys, shape.tile);
    if (most_splits > 1 && p.keys > UNSPLIT_KEYS) {
        p.splits = (uint32_t)FW_MIN(most_splits, divide_up(tiles, USUAL_WARPS));
    }

    // A graph can only have the scratch memory that earlier runs asked for, so keys that may grow ask for the
    // most from the start.
    int64_t quads = divide_up(arrays[OUT].sizes[3], 4);
    if (p.splits > 1 || (most_splits > 1 && kernel->routine->arrays[KEY].sizes[2] < 0)) {
        p.shares = queue->scratch(queue, (size_t)(rows * most_splits * (quads + 1)) * 4 * sizeof(float));
        if (!p.shares) {
            return false;
        }
    }
    int warps =
        warps_of(&shape, blocks, p.splits, divide_up(tiles, p.splits), kernel->device->multiprocessors);
    fw_cuda_grid grid = {blocks * p.splits, 32 * warps, .overlaps = true};
    fw_cuda_grid join = {divide_up(rows * quads, JOIN_WARPS), 32 * JOIN_WARPS, .overlaps = true};
    void *arguments[] = {&p};
    return fw_cuda_launch(kernel->device, kernel->function, grid, arguments, queue) &&
           (p.splits == 1 || fw_cuda_launch(kernel->device, kernel->join, join, arguments, queue));
}

const fw_cuda_implementation fw_attention_on_cuda = {
    .covers = covers,
    .source = fw_attention_source,
    .define = define,
    .has_join = true,
    .perform = perform,
};

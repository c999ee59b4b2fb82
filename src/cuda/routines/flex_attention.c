// Chooses the tiles of flex_attention.cu, has its score function and mask printed, and launches it.
#include "graph/routines/flex_attention.h"
#include "cuda/epilogue.h"
#include "cuda/inlined.h"
#include "cuda/routines/attention.h"
#include "cuda/routines/kernels.h"
#include "cuda/source.h"
#include "cuda/tensor_cores.h"

#include <string.h>

extern const char fw_flex_attention_wgmma_source[], fw_flex_attention_mma_source[],
    fw_flex_attention_fp8_source[];

enum { OUT, QUERY, KEY, VALUE, PRODUCTS, SCORES, MASK, BLOCKS };
enum { WIDEST_MIX = 256 }; // The columns of values whose sums fit in registers.
enum { CHUNK = 8, PANEL = 64, HALF_BYTES = 2, WARPGROUP = 128, LONG_SEQUENCE = 2048, LONG_RUN = 8 };
enum { LINE_BYTES = 128, FP8_KEYS = 128, LINES_OF_TOTALS = 8 };
enum { BOOKKEEPING_BYTES = 384 }; // Of shared memory, for barriers and assignments.

bool fw_cuda_attends_in_tiles(const fw_traits *traits, fw_algebra *algebra, fw_dtype dtype,
                              const fw_expr widths[2]) {
    int widest = traits->tensor_cores == FW_WARPGROUP_CORES ? 2 * WIDEST_MIX : WIDEST_MIX;
    for (int n = 0; n < 2; n++) {
        int64_t width = 0;
        if (!fw_expr_is_int(algebra, widths[n], &width) || width < 1 || width > widest || width % CHUNK) {
            return false;
        }
    }
    return fw_is_half(dtype);
}

static bool covers(const fw_traits *traits, const fw_graph *graph, const fw_node *node) {
    const fw_node *key = fw_node_of(graph, node->operands[FW_FLEX_KEY]);
    fw_expr widths[] = {key->shape.at[3], fw_shape_of(graph, node->operands[FW_FLEX_VALUE]).at[3]};
    return traits->tensor_cores != FW_NO_TENSOR_CORES &&
           fw_node_of(graph, node->operands[FW_FLEX_PRODUCTS])->op == FW_OP_PARAMETER &&
           key->shape.at[2] != FW_ZERO &&
           fw_cuda_attends_in_tiles(traits, graph->algebra, key->dtype, widths);
}

// The constants of the kernel, and what else a launch needs.
typedef struct {
    int queries, keys, threads;
    int query_stages, stages; // Only with `wgmma`.
    int resident_blocks;      // So many must fit in a multiprocessor.
    int shared_bytes;
    int value_lines;               // Of a tile in shared memory.
    int run;                       // Of neighbouring keys in a thread.
    const fw_cuda_function *round; // Of the keys and values, if it works in FP8.
    const uint8_t *alignments;     // What each buffer of the generated functions needs for loads of runs.
    const fw_cuda_function *reset; // Of the counter of tasks.
} tiling;

static int64_t round_up(int64_t count, int multiple) {
    return (count + multiple - 1) / multiple * multiple;
}

// The columns of the values that one launch mixes. Wider values take two launches, which both work out all
// the scores.
static int mixed_columns(const fw_routine *routine) {
    int64_t width = routine->arrays[VALUE].sizes[3];
    return (int)(width > WIDEST_MIX ? round_up(width / 2, CHUNK) : width);
}

// Whether tasks of 128 queries would leave half of the device idle. A size that only a run knows is large.
static bool is_small(const fw_cuda_kernel *kernel) {
    const int64_t *sizes = kernel->routine->arrays[OUT].sizes;
    return sizes[0] > 0 && sizes[1] > 0 && sizes[2] > 0 &&
           (double)sizes[0] * (double)sizes[1] * (double)round_up(sizes[2], 128) <=
               64.0 * kernel->device->multiprocessors;
}

static bool has_score(const fw_routine *routine) {
    return routine->row_buffers[SCORES] != routine->row_buffers[PRODUCTS];
}

// In 8 bits, a head must fit in one line, and a product must need nothing but a scale to become an exponent.
static bool uses_fp8(const fw_cuda_kernel *kernel) {
    const fw_routine *routine = kernel->routine;
    const fw_array *arrays = routine->arrays;
    return (routine->flags & (FW_FLEX_FP8 | FW_FLEX_SUMS)) == FW_FLEX_FP8 && kernel->device->has_wgmma &&
           FW_MAX(arrays[KEY].sizes[3], arrays[VALUE].sizes[3]) <= LINE_BYTES && !has_score(routine) &&
           (routine->array_count <= MASK || arrays[MASK].dtype == FW_BOOL) && (float)routine->scale > 0;
}

static tiling tile_for_fp8(const fw_routine *routine) {
    tiling t = {.queries = 128,
                .keys = FP8_KEYS,
                .threads = 3 * WARPGROUP,
                .query_stages = 2,
                .stages = 4,
                .resident_blocks = 1,
                .value_lines = (int)round_up(routine->arrays[VALUE].sizes[3], 2 * CHUNK) + LINES_OF_TOTALS};
    int query_bytes = t.queries * (int)round_up(routine->arrays[KEY].sizes[3], PANEL) * HALF_BYTES;
    t.shared_bytes =
        t.query_stages * query_bytes + t.stages * (t.keys + t.value_lines) * LINE_BYTES + BOOKKEEPING_BYTES;
    return t;
}

// Registers set the limits: a thread holds its part of the mix, of a tile of scores and of one of weights.
// With narrow heads the softmax takes longer than the products, so a third warpgroup has to be at work.
static tiling tile_for_wgmma(const fw_cuda_kernel *kernel) {
    const fw_routine *routine = kernel->routine;
    int64_t queries = routine->arrays[OUT].sizes[2];
    int key_width = (int)round_up(routine->arrays[KEY].sizes[3], PANEL);
    int value_width = (int)round_up(mixed_columns(routine), PANEL);
    bool is_narrow = key_width == PANEL && value_width == PANEL;
    tiling t = {.queries = 128,
                .keys = value_width > 128 || key_width > 192 ? 64 : 128,
                .stages = 2,
                .resident_blocks = 1};
    if (is_small(kernel) || (!is_narrow && queries > 0 && queries <= 64)) {
        t.queries = 64;
    } else if (is_narrow && queries >= LONG_SEQUENCE && !routine->kernel &&
               !(routine->flags & FW_ATTENTION_CAUSAL)) {
        t.queries = 192;
    } else if (is_narrow) {
        t = (tiling){.queries = 64, .keys = 64, .stages = 3, .resident_blocks = 3};
    }
    t.threads = t.queries == 64 ? WARPGROUP + 32 : (t.queries / 64 + 1) * WARPGROUP;
    int query_bytes = t.queries * key_width * HALF_BYTES;
    int bytes_per_key = t.stages * (key_width + value_width) * HALF_BYTES;
    if (query_bytes + t.keys * bytes_per_key + BOOKKEEPING_BYTES > kernel->device->shared_bytes) {
        t.keys /= 2;
    }
    int rest = t.keys * bytes_per_key + BOOKKEEPING_BYTES;
    t.query_stages = rest + 2 * query_bytes <= kernel->device->shared_bytes ? 2 : 1;
    t.shared_bytes = rest + t.query_stages * query_bytes;
    t.value_lines = t.keys;
    return t;
}

static tiling tile_for_mma(const fw_cuda_kernel *kernel) {
    const fw_array *arrays = kernel->routine->arrays;
    int key_pitch = (int)(round_up(arrays[KEY].sizes[3], 2 * CHUNK) + CHUNK) * HALF_BYTES;
    int value_pitch = (int)(round_up(arrays[VALUE].sizes[3], 2 * CHUNK) + CHUNK) * HALF_BYTES;
    bool is_wide = FW_MAX(arrays[KEY].sizes[3], arrays[VALUE].sizes[3]) > 128;
    bool is_short = arrays[OUT].sizes[2] > 0 && arrays[OUT].sizes[2] <= 64;
    tiling t = {.queries = is_wide || is_short || is_small(kernel) ? 64 : 128,
                .keys = is_wide ? 32 : 64,
                .threads = WARPGROUP,
                .resident_blocks = 1};
    t.shared_bytes = (t.queries + t.keys) * key_pitch + t.keys * value_pitch;
    return t;
}

// Whether a generated function loads or checks something for each key, other than its product.
static bool functions_load(const fw_routine *routine) {
    for (fw_ref ref = 0; routine->kernel && ref < routine->kernel->insts.count; ref++) {
        const fw_inst *inst = &routine->kernel->insts.at[ref];
        bool loads = inst->kind == FW_INST_LOAD && inst->number != routine->row_buffers[PRODUCTS];
        if ((loads || inst->op == FW_OP_CHECK) && inst->varies >> routine->kernel->vector_loop & 1) {
            return true;
        }
    }
    return false;
}

// Whether they load something for each score that long runs of keys would let them load in packs.
static bool loads_long_runs(const fw_routine *routine) {
    const fw_kernel *kernel = routine->kernel;
    if (!kernel || kernel->loops[kernel->vector_loop].alignment < LONG_RUN) {
        return false;
    }
    for (const fw_inst *inst = kernel->insts.at; inst < kernel->insts.at + kernel->insts.count; inst++) {
        if (inst->kind == FW_INST_LOAD && inst->number != routine->row_buffers[PRODUCTS] &&
            inst->varies >> (kernel->vector_loop - 1) & 1 && fw_is_packed(kernel, inst, LONG_RUN)) {
            return true;
        }
    }
    return false;
}

static void print_definitions(fw_text *text, const fw_cuda_kernel *kernel, const tiling *t) {
    const fw_routine *routine = kernel->routine;
    const fw_array *arrays = routine->arrays;
    bool has_mask = routine->array_count > MASK;
    bool is_fp8 = uses_fp8(kernel);
    fw_dtype dtype = arrays[QUERY].dtype;
    fw_dtype mask = has_mask ? arrays[MASK].dtype : FW_BOOL;
    int mix_width = (int)round_up(mixed_columns(routine), 2 * CHUNK);
    fw_print(text, "typedef %s T;\ntypedef %s OUT;\ntypedef %s MASK;\n", fw_dtype_name(dtype),
             fw_dtype_name(arrays[OUT].dtype), fw_dtype_name(mask));
    fw_print(
        text,
        "enum { KEY_WIDTH = %d, VALUE_WIDTH = %d, MIX_WIDTH = %d, QUERIES = %d, KEYS = %d, THREADS = %d, "
        "RESIDENT_BLOCKS = %d, RUN = %d };\n",
        (int)arrays[KEY].sizes[3], mixed_columns(routine), mix_width, t->queries, t->keys, t->threads,
        t->resident_blocks, t->run);
    fw_print(text,
             "enum { HAS_SCORE = %d, HAS_MASK = %d, ADDS_MASK = %d, HAS_BLOCKS = %d, FUNCTIONS_LOAD = %d, "
             "IS_CAUSAL = %d, HAS_SUMS = %d, HAS_POSITIVE_SCALE = %d };\n",
             has_score(routine), has_mask, mask != FW_BOOL, routine->array_count > BLOCKS,
             functions_load(routine), !!(routine->flags & FW_ATTENTION_CAUSAL),
             !!(routine->flags & FW_FLEX_SUMS), (float)routine->scale > 0);
    fw_print(text, "#define USES_FP8 %d\n", is_fp8);
    fw_cuda_print_inlined_heading(text, routine);
    fw_cuda_print_inlined(text, routine, "score_at", t->run, FW_F32,
                          has_score(routine) ? routine->row_buffers[SCORES] : FW_NONE,
                          routine->row_buffers[PRODUCTS]);
    fw_cuda_print_inlined(text, routine, "mask_at", t->run, mask,
                          has_mask ? routine->row_buffers[MASK] : FW_NONE, FW_NONE);
    if (kernel->device->has_wgmma) {
        fw_wgmma products = {is_fp8 ? FW_U8 : dtype, t->keys, false, {0}};
        fw_wgmma mix = {products.dtype, is_fp8 ? t->value_lines : mix_width, true, {false, !is_fp8}};
        fw_print(text, "enum { WARPGROUPS = %d, QUERY_STAGES = %d, STAGES = %d, VALUE_LINES = %d };\n%s%s",
                 t->queries / 64, t->query_stages, t->stages, t->value_lines,
                 fw_cuda_wgmma_source(text->context, "multiply_keys", products),
                 fw_cuda_wgmma_source(text->context, "multiply_values", mix));
    }
}

static void prepare(fw_cuda_batch *batch, fw_cuda_kernel *kernel, const fw_workload *workload) {
    (void)workload;
    const fw_routine *routine = kernel->routine;
    bool has_wgmma = kernel->device->has_wgmma;
    tiling *t = FW_NEW(batch->context, tiling, 1);
    bool is_fp8 = uses_fp8(kernel);
    *t = is_fp8 ? tile_for_fp8(routine) : has_wgmma ? tile_for_wgmma(kernel) : tile_for_mma(kernel);
    t->run = has_wgmma && !is_fp8 && t->keys % (LONG_RUN * LONG_RUN) == 0 && loads_long_runs(routine)
                 ? LONG_RUN
                 : 2;
    t->alignments = routine->kernel ? fw_alignments(batch->context, routine->kernel, t->run) : NULL;
    fw_text text = {.context = batch->context};
    fw_print(&text, "%s%s", fw_prelude_source, fw_tensor_cores_source);
    print_definitions(&text, kernel, t);
    fw_print(&text, "%s%s%s", fw_flex_attention_source,
             has_wgmma ? fw_flex_attention_wgmma_source : fw_flex_attention_mma_source,
             is_fp8 ? fw_flex_attention_fp8_source : "");
    fw_cuda_function *function = fw_cuda_submit(batch, fw_text_string(&text), "fw_flex_attention");
    function->shared_bytes = t->shared_bytes;
    t->reset = has_wgmma ? fw_cuda_submit(batch, function->source, "fw_flex_attention_reset") : NULL;
    t->round = is_fp8 ? fw_cuda_submit(batch, function->source, "fw_flex_attention_round") : NULL;
    kernel->function = function;
    kernel->state = t;
}

// These two are as in the kernels.
typedef struct {
    struct {
        void *data;
        int64_t strides[FW_ROUTINE_RANK];
    } tensors[5];
    uint32_t *counter;
    void *tile_scales;
    uint32_t heads, group_heads, queries, keys, sequences, cuts, section, has_packs;
    float scale;
} problem;

typedef struct {
    fw_cu_tensor_map of[3];
    int32_t lasts[3][2];
} maps;

// A box then takes the first key of each of eight runs, then the second, and so on.
static void deal_out_keys(fw_boxed_tensor *tensor) {
    for (int dim = tensor->rank++; dim > 1; dim--) {
        tensor->sizes[dim] = tensor->sizes[dim - 1];
        tensor->strides[dim] = tensor->strides[dim - 1];
        tensor->box[dim] = 1;
    }
    tensor->sizes[1] /= LONG_RUN;
    tensor->strides[1] *= LONG_RUN;
    tensor->sizes[2] = tensor->box[1] = tensor->box[2] = LONG_RUN;
}

static bool map_operands(const fw_cuda_kernel *kernel, const fw_array *operands, maps *m, fw_error *error) {
    const tiling *t = kernel->state;
    for (int n = 0; n < 3; n++) {
        const fw_array *array = &operands[n];
        fw_boxed_tensor tensor = {array->data, array->dtype, 4,
                                  .box = {LINE_BYTES / fw_dtype_bytes(array->dtype),
                                          (int[]){t->queries, t->keys, t->value_lines}[n], 1, 1}};
        for (int dim = 0; dim < 4; dim++) {
            tensor.strides[dim] = array->strides[3 - dim];
            tensor.sizes[dim] = tensor.strides[dim] || dim < 2 ? array->sizes[3 - dim] : 1;
        }
        m->lasts[n][0] = (int32_t)tensor.sizes[2] - 1;
        m->lasts[n][1] = (int32_t)tensor.sizes[3] - 1;
        if (n && t->run == LONG_RUN) {
            deal_out_keys(&tensor);
        }
        if (!fw_cuda_map_tensor(kernel->device, &tensor, &m->of[n], error)) {
            return false;
        }
    }
    return true;
}

static problem describe(const fw_cuda_kernel *kernel, const fw_array *arrays, const fw_launch *functions) {
    const tiling *t = kernel->state;
    const int64_t *sizes = arrays[OUT].sizes;
    int64_t sequences = sizes[0] * sizes[1];
    int64_t group_heads = sizes[1] / arrays[KEY].sizes[1];
    int64_t group_bytes = arrays[KEY].sizes[2] * (arrays[KEY].sizes[3] + arrays[VALUE].sizes[3]) * HALF_BYTES;
    int64_t cached = FW_MAX(kernel->device->cache_bytes / 3 / FW_MAX(group_bytes, 1), 1) * group_heads;
    int64_t sections = (sequences - 1) / cached + 1;
    problem p = {.heads = (uint32_t)sizes[1],
                 .group_heads = (uint32_t)group_heads,
                 .queries = (uint32_t)sizes[2],
                 .keys = (uint32_t)arrays[KEY].sizes[2],
                 .sequences = (uint32_t)sequences,
                 .cuts = (uint32_t)((sizes[2] - 1) / t->queries + 1),
                 .section = (uint32_t)((sequences - 1) / sections + 1),
                 .has_packs = true,
                 .scale = (float)kernel->routine->scale};
    for (int n = 0; n < 5; n++) {
        const fw_array *array = &arrays[n <= VALUE ? n : BLOCKS];
        p.tensors[n].data = array->data;
        memcpy(p.tensors[n].strides, array->strides, sizeof array->strides);
    }
    for (uint32_t n = 0; functions && n < kernel->routine->kernel->buffers.count; n++) {
        p.has_packs &= !t->alignments[n] || (uintptr_t)functions->buffers[n] % t->alignments[n] == 0;
    }
    return p;
}

static int64_t count_tasks(const tiling *t, const fw_array *arrays) {
    const int64_t *sizes = arrays[OUT].sizes;
    return sizes[0] * sizes[1] * ((sizes[2] - 1) / t->queries + 1);
}

static int64_t count_blocks(const fw_cuda_kernel *kernel, const fw_array *arrays) {
    const tiling *t = kernel->state;
    int64_t resident = (int64_t)kernel->device->multiprocessors * t->resident_blocks;
    return FW_MIN(count_tasks(t, arrays), kernel->device->has_wgmma ? resident : INT64_MAX);
}

// Tasks that differ in length are best taken from a counter, if they outweigh the launch that resets it.
static bool wants_counter(const fw_cuda_kernel *kernel, const fw_array *arrays) {
    enum { MANY_KEYS = 1024, MANY_ROUNDS = 8 };
    bool is_uneven = kernel->routine->array_count > BLOCKS || kernel->routine->flags & FW_ATTENTION_CAUSAL;
    int rounds = arrays[KEY].sizes[2] >= MANY_KEYS ? 1 : MANY_ROUNDS;
    return is_uneven && count_tasks(kernel->state, arrays) > rounds * count_blocks(kernel, arrays);
}

// How many tiles of keys are rounded to FP8.
static int64_t count_rounded(const tiling *t, const fw_array *arrays) {
    const int64_t *sizes = arrays[KEY].sizes;
    return t->round ? sizes[0] * sizes[1] * (round_up(sizes[2], t->keys) / t->keys) : 0;
}

// Scratch memory holds the codes of the keys, those of the values, their scales, and then the counter.
static int64_t rounded_bytes(const tiling *t, const fw_array *arrays) {
    return count_rounded(t, arrays) * ((t->keys + t->value_lines) * LINE_BYTES + 2 * (int)sizeof(float));
}

// Puts the codes in the place of the keys and the values, among the three operands.
static bool round_operands(const fw_cuda_kernel *kernel, problem *p, fw_array *operands, int64_t tiles,
                           char *scratch, fw_queue *queue) {
    const tiling *t = kernel->state;
    for (int n = 1; n < 3; n++) {
        int lines = n == 1 ? t->keys : t->value_lines;
        const int64_t *sizes = operands[n].sizes;
        int64_t rows = tiles / (sizes[0] * sizes[1]) * lines;
        operands[n] = (fw_array){scratch,
                                 FW_U8,
                                 4,
                                 {sizes[0], sizes[1], rows, LINE_BYTES},
                                 {sizes[1] * rows * LINE_BYTES, rows * LINE_BYTES, LINE_BYTES, 1}};
        scratch += tiles * lines * LINE_BYTES;
    }
    p->tile_scales = scratch;
    void *arguments[] = {p, (void *)&operands[1].data, (void *)&operands[2].data};
    return fw_cuda_launch(kernel->device, t->round, (fw_cuda_grid){2 * tiles, WARPGROUP, .overlaps = true},
                          arguments, queue);
}

static bool launch_tasks(const fw_cuda_kernel *kernel, const fw_routine_launch *launch,
                         const fw_array *arrays, char *scratch, fw_queue *queue) {
    const tiling *t = kernel->state;
    const fw_cuda_device *device = kernel->device;
    problem p = describe(kernel, arrays, launch->epilogue);
    fw_array operands[] = {arrays[QUERY], arrays[KEY], arrays[VALUE]};
    int64_t tiles = count_rounded(t, arrays);
    maps m = {0};
    if ((tiles && !round_operands(kernel, &p, operands, tiles, scratch, queue)) ||
        (p.keys && device->has_wgmma && !map_operands(kernel, operands, &m, queue->error))) {
        return false;
    }
    uint64_t words[fw_cuda_epilogue_words(kernel->routine)];
    memset(words, 0, sizeof words);
    if (launch->epilogue) {
        fw_cuda_epilogue_arguments(kernel->routine, launch->epilogue, queue, words);
    }
    uint32_t blocks = (uint32_t)count_blocks(kernel, arrays);
    p.counter = wants_counter(kernel, arrays) ? (void *)(scratch + rounded_bytes(t, arrays)) : NULL;
    return (!p.counter || fw_cuda_launch(device, t->reset, (fw_cuda_grid){1, 1, .overlaps = true},
                                         (void *[]){(void *)&p.counter, &blocks}, queue)) &&
           fw_cuda_launch(device, kernel->function, (fw_cuda_grid){blocks, t->threads, .overlaps = true},
                          (void *[]){&p, words, &m}, queue);
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    fw_array arrays[FW_ROUTINE_ARRAYS];
    memcpy(arrays, launch->arrays[0], sizeof arrays);
    const int64_t *sizes = arrays[OUT].sizes;
    int64_t keys = arrays[KEY].sizes[2];
    if (FW_MAX(sizes[0] * sizes[1] * sizes[2], keys) > FW_LONGEST_INLINED_LOOP) {
        return fw_error_set(queue->error, FW_ERROR_LIMIT, "attention has more than 2^28 queries or keys");
    }
    // The scheduler has aligned the strides, but only a run knows where a tensor starts.
    size_t bytes =
        (size_t)rounded_bytes(kernel->state, arrays) + wants_counter(kernel, arrays) * sizeof(uint32_t);
    char *scratch = NULL;
    if (!fw_cuda_align_with_scratch(kernel->device, &arrays[QUERY], keys ? 3 : 0, bytes, &scratch, queue)) {
        return false;
    }
    int64_t rest = arrays[VALUE].sizes[3] - mixed_columns(kernel->routine);
    arrays[VALUE].sizes[3] -= rest;
    if (rest) {
        // The second launch ends at the last column, and may repeat a few. A launch puts a row's sums after
        // its own columns, so the second also overwrites those of the first.
        if (!launch_tasks(kernel, launch, arrays, scratch, queue)) {
            return false;
        }
        arrays[OUT].data = (char *)arrays[OUT].data + rest * fw_dtype_bytes(arrays[OUT].dtype);
        arrays[VALUE].data = keys ? (char *)arrays[VALUE].data + rest * HALF_BYTES : NULL;
    }
    return launch_tasks(kernel, launch, arrays, scratch, queue);
}

const fw_cuda_implementation fw_flex_attention_on_cuda = {
    .covers = covers, .prepare = prepare, .perform = perform};

// Launches quantized.cu, which decodes a weight in registers as it multiplies a few rows by it. What tensor
// cores can do is left to codes.c.
#include "graph/routines/quantized.h"
#include "cuda/routines/codes.h"
#include "cuda/routines/formats.h"
#include "cuda/source.h"

enum { FEATURES = 16, STEP = 4 * FW_CODE_RUN, MOST_ROWS = 64, MOST_WIDE_ROWS = 8 };

static bool has_few_rows(const fw_graph *graph, const fw_node *node) {
    return node->dtype != FW_F64 && !(node->flags & (FW_QUANTIZED_UNTRANSPOSED | FW_QUANTIZED_INTERLEAVED)) &&
           fw_has_regular_weight(graph, node) &&
           fw_decide_le(graph->algebra, node->shape.at[1],
                        fw_is_half(node->dtype) ? MOST_ROWS : MOST_WIDE_ROWS);
}

static bool covers(const fw_traits *traits, const fw_graph *graph, const fw_node *node) {
    if (!traits->tensor_cores || !fw_is_half(node->dtype)) {
        return has_few_rows(graph, node);
    }
    return fw_cuda_can_decode(graph, node) &&
           (has_few_rows(graph, node) || fw_cuda_decoding_is_quicker(traits, graph->algebra, node));
}

static int tokens_of(const fw_cuda_kernel *kernel) {
    return kernel->routine->arrays[0].sizes[1] == 1 ? 1 : 4;
}

// With few columns there are few blocks, and then each needs more warps to keep memory busy.
static int warps_of(const fw_cuda_kernel *kernel) {
    const fw_array *arrays = kernel->routine->arrays;
    int64_t most = arrays[0].sizes[2] < 2 * FEATURES * kernel->device->multiprocessors ? 16 : 8;
    return (int)FW_MIN(most, (arrays[1].sizes[2] + STEP - 1) / STEP);
}

static const char *define(fw_context *context, const fw_cuda_kernel *kernel) {
    const fw_routine *routine = kernel->routine;
    return fw_format(context,
                     "typedef %s T;\nenum { DEPTH = %d, BLOCK = %d, WARPS = %d, TOKENS = %d, HAS_TABLE = %d, "
                     "IS_NESTED = %d };\n%s",
                     fw_dtype_name(routine->arrays[0].dtype), (int)routine->arrays[1].sizes[2],
                     (int)routine->scale, warps_of(kernel), tokens_of(kernel),
                     !fw_format_in(routine->flags) && routine->array_count > 1 + FW_QUANTIZED_TABLE,
                     routine->array_count > FW_QUANTIZED_OPERANDS,
                     fw_cuda_format_source(context, routine->flags, routine->arrays + 2,
                                           routine->array_count - 2, (int64_t)routine->scale,
                                           routine->arrays[1].sizes[2]));
}

static void prepare(fw_cuda_batch *batch, fw_cuda_kernel *kernel, const fw_workload *workload) {
    if (workload->traits->tensor_cores && fw_is_half(kernel->routine->arrays[0].dtype)) {
        fw_prepare_variant(batch, kernel, &fw_codes_variant);
        return;
    }
    const char *source = fw_format(batch->context, "%s%s%s", fw_prelude_source,
                                   define(batch->context, kernel), fw_quantized_source);
    kernel->function = fw_cuda_submit(batch, source, "fw_quantized");
}

// As in quantized.cu.
typedef struct {
    void *data[FW_QUANTIZED_OPERANDS], *out;
    int64_t columns;
} product;

static product describe(const fw_cuda_kernel *kernel, const fw_array *arrays) {
    product p = {.out = arrays[0].data, .columns = arrays[0].sizes[2]};
    for (uint32_t n = 1; n < kernel->routine->array_count; n++) {
        p.data[n - 1] = arrays[n].data;
    }
    return p;
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    if (kernel->state) {
        return fw_perform_variant(kernel, launch, queue);
    }
    // The kernel reads x and the codes 16 bytes at a time.
    fw_array packed[1 + FW_MOST_SIBLINGS] = {launch->arrays[0][1]};
    for (uint32_t n = 0; n < launch->count; n++) {
        packed[1 + n] = launch->arrays[n][2];
    }
    if (!fw_cuda_align(kernel->device, packed, 1 + launch->count, queue)) {
        return false;
    }
    product products[FW_MOST_SIBLINGS] = {0};
    int64_t tiles = 0;
    for (uint32_t n = 0; n < launch->count; n++) {
        products[n] = describe(kernel, launch->arrays[n]);
        products[n].data[FW_QUANTIZED_FACTOR] = packed[0].data;
        products[n].data[FW_QUANTIZED_CODES] = packed[1 + n].data;
        tiles += (products[n].columns + FEATURES - 1) / FEATURES;
    }
    int64_t rows = packed[0].sizes[1];
    fw_cuda_grid grid = {tiles * ((rows - 1) / tokens_of(kernel) + 1), 32 * warps_of(kernel),
                         .overlaps = true};
    void *arguments[] = {&products[0], &products[1], &products[2], &rows, &(int32_t){(int32_t)tiles}};
    return fw_cuda_launch(kernel->device, kernel->function, grid, arguments, queue);
}

const fw_cuda_implementation fw_quantized_on_cuda = {
    .covers = covers,
    .prepare = prepare,
    .perform = perform,
};

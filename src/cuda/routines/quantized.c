// Launches quantized.cu, which decodes a weight in registers as it multiplies a few rows by it.
#include "graph/routines/quantized.h"
#include "cuda/routines/kernels.h"

enum { FEATURES = 16, STEP = 4 * FW_CODE_RUN, MOST_ROWS = 64, MOST_WIDE_ROWS = 8, ALIGNMENT = 16 };

static bool covers(const fw_graph *graph, const fw_node *node) {
    return node->dtype != FW_F64 && !(node->flags & (FW_QUANTIZED_UNTRANSPOSED | FW_QUANTIZED_INTERLEAVED)) &&
           fw_has_regular_weight(graph, node) &&
           fw_decide_le(graph->algebra, node->shape.at[1],
                        fw_is_half(node->dtype) ? MOST_ROWS : MOST_WIDE_ROWS);
}

static bool uses_tensor_cores(const fw_cuda_kernel *kernel) {
    return fw_is_half(kernel->routine->arrays[0].dtype) && kernel->device->architecture >= 80;
}

static int tokens_of(const fw_cuda_kernel *kernel) {
    int64_t rows = kernel->routine->arrays[0].sizes[1];
    if (uses_tensor_cores(kernel)) {
        return rows < 0 || rows > 16 ? 32 : rows > 8 ? 16 : 8;
    }
    return rows == 1 ? 1 : 4;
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
                     "IS_NESTED = %d, "
                     "USES_TENSOR_CORES = %d };\n",
                     fw_dtype_name(routine->arrays[0].dtype), (int)routine->arrays[1].sizes[2],
                     (int)routine->scale, warps_of(kernel), tokens_of(kernel),
                     routine->array_count > 1 + FW_QUANTIZED_TABLE,
                     routine->array_count > FW_QUANTIZED_OPERANDS, uses_tensor_cores(kernel));
}

// The kernel reads 16 bytes at a time, so an operand or codes that start elsewhere are copied first.
static bool align(const fw_cuda_device *device, const fw_array *arrays, void *data[2], fw_queue *queue) {
    size_t bytes[] = {(size_t)(arrays[1].sizes[1] * arrays[1].sizes[2] * fw_dtype_bytes(arrays[1].dtype)),
                      (size_t)arrays[2].sizes[0]};
    if (((uintptr_t)data[0] | (uintptr_t)data[1]) % ALIGNMENT == 0) {
        return true;
    }
    if (queue->graph) {
        return fw_error_set(queue->error, FW_ERROR_DEVICE, "a graph has no node for a copy");
    }
    char *spare = queue->scratch(queue, bytes[0] + bytes[1]);
    fw_cu_enum result = 0;
    for (int n = 0; spare && !result && n < 2; spare += bytes[n++]) {
        result = device->driver.cuMemcpyAsync((uintptr_t)spare, (uintptr_t)data[n], bytes[n], queue->stream);
        data[n] = spare;
    }
    return spare && fw_cuda_succeeded(device, result, "copy a tensor", queue->error);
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

static bool launch_products(const fw_cuda_kernel *kernel, product products[FW_MOST_SIBLINGS], int64_t rows,
                            fw_queue *queue) {
    int64_t tiles = 0;
    for (int n = 0; n < FW_MOST_SIBLINGS; n++) {
        tiles += (products[n].columns + FEATURES - 1) / FEATURES;
    }
    fw_cuda_grid grid = {tiles * ((rows - 1) / tokens_of(kernel) + 1), 32 * warps_of(kernel),
                         .overlaps = true};
    void *arguments[] = {&products[0], &products[1], &products[2], &rows, &(int32_t){(int32_t)tiles}};
    return fw_cuda_launch(kernel->device, kernel->function, grid, arguments, queue);
}

static bool launch_alone(const fw_cuda_kernel *kernel, const fw_array *arrays, fw_queue *queue) {
    product products[FW_MOST_SIBLINGS] = {describe(kernel, arrays)};
    return align(kernel->device, arrays, products[0].data, queue) &&
           launch_products(kernel, products, arrays[0].sizes[1], queue);
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_array(*arrays)[FW_ROUTINE_ARRAYS] = launch->arrays;
    uint32_t count = launch->count;
    if (count == 1) {
        return launch_alone(kernel, arrays[0], queue);
    }
    product products[FW_MOST_SIBLINGS] = {0};
    bool is_sound = true;
    for (uint32_t n = 0; n < count && is_sound; n++) {
        if (((uintptr_t)arrays[n][1].data | (uintptr_t)arrays[n][2].data) % ALIGNMENT) {
            is_sound = launch_alone(kernel, arrays[n], queue);
        } else {
            products[n] = describe(kernel, arrays[n]);
        }
    }
    return is_sound && (!(products[0].out || products[1].out || products[2].out) ||
                        launch_products(kernel, products, arrays[0][0].sizes[1], queue));
}

const fw_cuda_implementation fw_quantized_on_cuda = {
    .covers = covers,
    .source = fw_quantized_source,
    .define = define,
    .perform = perform,
};

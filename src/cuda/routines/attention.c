// Launches attention.cu, which is for decoding: a few queries, each head of which has one block of threads.
#include "graph/routines/attention.h"
#include "cuda/routines/kernels.h"

#include <string.h>

enum { THREADS = 256, PIECE_BYTES = 16, MOST_QUERIES = 16 };

static bool covers(const fw_graph *graph, const fw_node *node) {
    int64_t width = 0;
    if (node->dtype == FW_F64 || node->flags & FW_ATTENTION_BARE || node->operand_count > 4 ||
        fw_shape_of(graph, node->operands[1]).at[3] != node->shape.at[3] ||
        !fw_expr_is_int(graph->algebra, node->shape.at[3], &width)) {
        return false;
    }
    int64_t bytes = width * fw_dtype_bytes(node->dtype);
    return bytes >= PIECE_BYTES && bytes <= 32 * PIECE_BYTES && !(bytes & (bytes - 1)) &&
           fw_decide_le(graph->algebra, node->shape.at[2], MOST_QUERIES);
}

static const char *define(fw_context *context, const fw_cuda_kernel *kernel) {
    const fw_routine *routine = kernel->routine;
    bool has_mask = routine->array_count > 4;
    return fw_format(
        context,
        "typedef %s T;\ntypedef %s MASK;\nenum { WIDTH = %d, HAS_MASK = %d, IS_CAUSAL = %u, THREADS = %d "
        "};\n",
        fw_dtype_name(routine->arrays[0].dtype), fw_dtype_name(has_mask ? routine->arrays[4].dtype : FW_BOOL),
        (int)routine->arrays[0].sizes[3], has_mask, routine->flags & FW_ATTENTION_CAUSAL, THREADS);
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_array *arrays = launch->arrays[0];
    struct {
        void *data;
        int64_t strides[FW_ROUTINE_RANK];
    } tensors[5] = {0};
    uintptr_t starts = 0;
    for (uint32_t n = 0; n < kernel->routine->array_count; n++) {
        tensors[n].data = arrays[n].data;
        memcpy(tensors[n].strides, arrays[n].strides, sizeof tensors[n].strides);
        for (int dim = 0; n >= 1 && n <= 3 && dim < 3; dim++) {
            starts |= (uintptr_t)arrays[n].data |
                      (uintptr_t)(arrays[n].strides[dim] * fw_dtype_bytes(arrays[n].dtype));
        }
    }
    fw_array out = arrays[0];
    fw_array key = arrays[2];
    fw_cuda_grid grid = {out.sizes[0] * out.sizes[1] * out.sizes[2], THREADS, .overlaps = true};
    void *arguments[] = {&tensors[0],
                         &tensors[1],
                         &tensors[2],
                         &tensors[3],
                         &tensors[4],
                         &out.sizes[1],
                         &key.sizes[1],
                         &out.sizes[2],
                         &key.sizes[2],
                         &(float){(float)kernel->routine->scale},
                         &(int32_t){starts % PIECE_BYTES == 0}};
    return fw_cuda_launch(kernel->device, kernel->function, grid, arguments, queue);
}

const fw_cuda_implementation fw_attention_on_cuda = {
    .covers = covers,
    .source = fw_attention_source,
    .define = define,
    .perform = perform,
};

// Launches recur.cu for the initial state, and then after the matmul of each step.
#include "graph/routines/recur.h"
#include "cuda/routines/recurrence.h"

static void prepare(fw_cuda_batch *batch, fw_cuda_kernel *kernel, const fw_workload *workload) {
    (void)workload;
    uint32_t flags = kernel->routine->flags;
    const char *definitions = fw_format(batch->context, "enum { GATES = %d, PARTS = %d, RECTIFIES = %d };\n",
                                        fw_gate_count(flags), fw_part_count(flags), !!(flags & FW_CELL_RELU));
    fw_prepare_recurrence(batch, kernel, definitions, fw_recur_source, "fw_recur");
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_array *arrays = launch->arrays[0];
    fw_array states = arrays[0];
    int64_t batch = states.sizes[1];
    int64_t units = states.sizes[3];
    int64_t state_width = states.sizes[2] * units;
    int64_t gates_width = arrays[2].sizes[0];
    void *products = queue->scratch(queue, (size_t)(batch * gates_width) * sizeof(float));
    float *later = states.data;
    float *earlier = arrays[4].data;
    float *inputs = NULL;
    void *bias = arrays[3].data;
    void *arguments[] = {(void *)&later, (void *)&earlier, (void *)&inputs, (void *)&products,
                         (void *)&bias,  &batch,           &units};
    bool is_sound = products && fw_launch_recurrence(kernel, states.sizes, arguments, queue);
    for (int64_t step = 0; is_sound && step < arrays[1].sizes[0]; step++) {
        inputs = (float *)arrays[1].data + step * batch * gates_width;
        earlier = later;
        later += batch * state_width;
        fw_array matmul[] = {fw_strided_matrix(products, batch, gates_width, gates_width, 1),
                             fw_strided_matrix(earlier, batch, units, state_width, 1),
                             fw_strided_matrix(arrays[2].data, units, gates_width, 1, units)};
        is_sound = fw_cuda_inner_matmul(kernel->matmuls, matmul, kernel->routine->flags, queue) &&
                   fw_launch_recurrence(kernel, states.sizes, arguments, queue);
    }
    return is_sound;
}

const fw_cuda_implementation fw_recur_on_cuda = {.prepare = prepare, .perform = perform};

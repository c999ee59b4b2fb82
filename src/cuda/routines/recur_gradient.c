// Launches recur_gradient.cu for each state from the last, with a matmul between each two.
#include "cuda/routines/recurrence.h"

static void prepare(fw_cuda_batch *batch, fw_cuda_kernel *kernel, const fw_workload *workload) {
    (void)workload;
    const fw_array *arrays = kernel->routine->arrays;
    const char *definitions =
        fw_format(batch->context, "enum { GATES = %d, PARTS = %d };\n",
                  (int)(arrays[2].sizes[2] - arrays[0].sizes[2]), (int)arrays[0].sizes[2]);
    fw_prepare_recurrence(batch, kernel, definitions, fw_recur_gradient_source, "fw_recur_gradient");
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *launch, fw_queue *queue) {
    enum { ALIGNED_FLOATS = 64 };
    const fw_array *arrays = launch->arrays[0];
    fw_array states = arrays[0];
    void *gradients = arrays[1].data;
    void *factors = arrays[2].data;
    int64_t steps = arrays[2].sizes[0];
    int64_t batch = states.sizes[1];
    int64_t units = states.sizes[3];
    int64_t width = arrays[3].sizes[0];
    int64_t gate_floats = (batch * width + ALIGNED_FLOATS - 1) / ALIGNED_FLOATS * ALIGNED_FLOATS;
    float *gates = queue->scratch(queue, (size_t)(gate_floats + batch * units) * sizeof(float));
    if (!gates) {
        return false;
    }
    float *products = gates + gate_floats;
    fw_array matmul[] = {fw_strided_matrix(products, batch, units, units, 1),
                         fw_strided_matrix(gates, batch, width, width, 1),
                         fw_strided_matrix(arrays[3].data, width, units, units, 1)};
    bool is_sound = true;
    for (int64_t time = steps; is_sound && time >= 0; time--) {
        void *arguments[] = {(void *)&states.data,
                             (void *)&gates,
                             (void *)&gradients,
                             (void *)&factors,
                             (void *)&products,
                             &time,
                             &steps,
                             &batch,
                             &units};
        is_sound = fw_launch_recurrence(kernel, states.sizes, arguments, queue) &&
                   (!time || fw_cuda_inner_matmul(kernel->matmuls, matmul, kernel->routine->flags, queue));
    }
    return is_sound;
}

const fw_cuda_implementation fw_recur_gradient_on_cuda = {.prepare = prepare, .perform = perform};

// Copies the operands of a routine that are not aligned as its kernel needs. That is rare, since only a view
// into the middle of a tensor can start anywhere.
#include "cuda/routines/kernels.h"

enum { ALIGNMENT = 16 };

// How many of an array's bytes must be copied.
static size_t misaligned_bytes(const fw_array *array) {
    size_t bytes = (uintptr_t)array->data % ALIGNMENT ? (size_t)fw_dtype_bytes(array->dtype) : 0;
    for (int dim = 0; dim < array->rank; dim++) {
        bytes *= (size_t)array->sizes[dim];
    }
    return bytes;
}

static size_t padded(size_t bytes) {
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

fw_array fw_cuda_extent_of(const fw_array *array) {
    int64_t span = 1;
    for (int dim = 0; dim < array->rank; dim++) {
        span += (array->sizes[dim] - 1) * array->strides[dim];
    }
    return (fw_array){array->data, array->dtype, 1, {FW_MAX(span, 0)}, {1}};
}

bool fw_cuda_align(const fw_cuda_device *device, fw_array *arrays, uint32_t count, fw_queue *queue) {
    size_t total = 0;
    for (uint32_t n = 0; n < count; n++) {
        total += padded(misaligned_bytes(&arrays[n]));
    }
    if (!total) {
        return true;
    }
    if (queue->graph) {
        return fw_error_set(queue->error, FW_ERROR_DEVICE, "a graph has no node for a copy");
    }
    char *spare = queue->scratch(queue, total);
    fw_cu_enum result = 0;
    for (uint32_t n = 0; spare && !result && n < count; n++) {
        size_t bytes = misaligned_bytes(&arrays[n]);
        if (bytes) {
            result = device->driver.cuMemcpyAsync((uintptr_t)spare, (uintptr_t)arrays[n].data, bytes,
                                                  queue->stream);
            arrays[n].data = spare;
            spare += padded(bytes);
        }
    }
    return spare && fw_cuda_succeeded(device, result, "copy a tensor", queue->error);
}

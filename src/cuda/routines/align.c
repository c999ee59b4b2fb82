// Copies the operands of a routine that are not aligned as its kernel needs. That is rare, since only a view
// into the middle of a tensor can start anywhere.
#include "cuda/routines/kernels.h"

enum { ALIGNMENT = 16 };

int64_t fw_cuda_extent_of(const fw_array *array) {
    int64_t extent = 1;
    for (int dim = 0; dim < array->rank; dim++) {
        if (!array->sizes[dim]) {
            return 0;
        }
        extent += (array->sizes[dim] - 1) * array->strides[dim];
    }
    return extent;
}

// How many of an array's bytes must be copied.
static size_t misaligned_bytes(const fw_array *array) {
    bool is_aligned = (uintptr_t)array->data % ALIGNMENT == 0;
    return is_aligned ? 0 : (size_t)(fw_cuda_extent_of(array) * fw_dtype_bytes(array->dtype));
}

static size_t padded(size_t bytes) {
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

bool fw_cuda_align(const fw_cuda_device *device, fw_array *arrays, uint32_t count, fw_queue *queue) {
    return fw_cuda_align_with_scratch(device, arrays, count, 0, &(char *){NULL}, queue);
}

bool fw_cuda_align_with_scratch(const fw_cuda_device *device, fw_array *arrays, uint32_t count,
                                size_t scratch_bytes, char **scratch, fw_queue *queue) {
    size_t copied = 0;
    for (uint32_t n = 0; n < count; n++) {
        copied += padded(misaligned_bytes(&arrays[n]));
    }
    if (!copied && !scratch_bytes) {
        return true;
    }
    if (copied && queue->graph) {
        return fw_error_set(queue->error, FW_ERROR_DEVICE, "a graph has no node for a copy");
    }
    *scratch = queue->scratch(queue, padded(scratch_bytes) + copied);
    char *spare = *scratch ? *scratch + padded(scratch_bytes) : NULL;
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

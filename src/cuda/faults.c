#include "cuda/faults.h"

enum { KINDS = 4 };

// As in prelude.cu.
typedef struct {
    uint32_t any;
    fw_cu_address kinds;
} fault_flags;

bool fw_cuda_faults_open(fw_cuda_faults *faults, const fw_cuda_device *device, fw_error *error) {
    const fw_driver *driver = &device->driver;
    fw_cu_context previous = NULL;
    fault_flags flags = {0};
    void *memory = NULL;
    if (!fw_cuda_enter(device, &previous, error)) {
        return false;
    }
    // None of this may spoil a capture that is under way.
    fw_cu_enum mode = FW_CU_STREAM_CAPTURE_MODE_RELAXED;
    fw_cu_stream stream = NULL;
    driver->cuThreadExchangeStreamCaptureMode(&mode);
    fw_cu_enum result =
        driver->cuMemHostAlloc(&memory, KINDS * sizeof *faults->kinds, FW_CU_MEMHOSTALLOC_DEVICEMAP);
    faults->kinds = memory;
    for (int kind = 0; memory && kind < KINDS; kind++) {
        faults->kinds[kind] = 0;
    }
    result = result ? result : driver->cuMemHostGetDevicePointer_v2(&flags.kinds, memory, 0);
    result = result ? result : driver->cuMemAlloc_v2(&faults->flags, sizeof flags);
    result = result ? result : driver->cuStreamCreate(&stream, FW_CU_STREAM_NON_BLOCKING);
    result = result ? result : driver->cuMemcpyAsync(faults->flags, (uintptr_t)&flags, sizeof flags, stream);
    result = result ? result : driver->cuStreamSynchronize(stream);
    if (stream) {
        driver->cuStreamDestroy_v2(stream);
    }
    driver->cuThreadExchangeStreamCaptureMode(&mode);
    fw_cuda_leave(device, previous);
    return fw_cuda_succeeded(device, result, "map memory", error);
}

void fw_cuda_faults_close(const fw_cuda_faults *faults, const fw_cuda_device *device) {
    if (faults->kinds) {
        device->driver.cuMemFreeHost((void *)faults->kinds);
    }
    if (faults->flags) {
        device->driver.cuMemFree_v2(faults->flags);
    }
}

// The device's word is cleared after the host's, so it is never left set with no fault to report.
void fw_cuda_faults_collect(const fw_cuda_faults *faults, const fw_cuda_device *device, fw_queue *queue) {
    const fw_driver *driver = &device->driver;
    for (int kind = 0; kind < KINDS; kind++) {
        if (faults->kinds[kind]) {
            driver->cuStreamSynchronize(queue->stream); // Kernels under way must still see it.
            faults->kinds[kind] = 0;
            driver->cuMemsetD8Async(faults->flags, 0, sizeof(uint32_t), queue->stream);
            driver->cuStreamSynchronize(queue->stream);
            // On a GPU, eager has no exception for a bad index, so every kind of one is an IndexError.
            queue->faults |= 1U << kind == FW_FAULT_POSITION ? FW_FAULT_INDEX : 1U << kind;
        }
    }
}

// Each stream, and each thread that captures, claims a row of a fixed table by its address. The row has its
// fault words, and the private stream on which its library calls are captured.
#include "cuda/streams.h"

#include "base/map.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { KINDS = 4, ROWS = 4096 };

// A hash table that only grows, and so needs no lock. PyTorch's pools have 128 streams on a device.
struct fw_cuda_streams {
    const fw_cuda_device *device;
    atomic_uintptr_t owners[ROWS]; // Or 0, in a free row.
    _Atomic(fw_cu_stream) capture_streams[ROWS];
    atomic_uint (*faults)[KINDS];
    fw_cu_address faults_on_device;
};

fw_cuda_streams *fw_cuda_streams_new(const fw_cuda_device *device, fw_error *error) {
    const fw_driver *driver = &device->driver;
    fw_cuda_streams *streams = calloc(1, sizeof *streams);
    fw_cuda_caller caller;
    if (!streams || !fw_cuda_enter(device, &caller, error)) {
        free(streams);
        return NULL;
    }
    void *memory = NULL;
    size_t bytes = ROWS * sizeof *streams->faults;
    fw_cu_enum result = driver->cuMemHostAlloc(&memory, bytes, FW_CU_MEMHOSTALLOC_DEVICEMAP);
    result = result ? result : driver->cuMemHostGetDevicePointer_v2(&streams->faults_on_device, memory, 0);
    streams->device = device;
    streams->faults = memory ? memset(memory, 0, bytes) : NULL;
    fw_cuda_leave(device, caller);
    if (!fw_cuda_succeeded(device, result, "map memory", error)) {
        fw_cuda_streams_free(streams);
        return NULL;
    }
    return streams;
}

void fw_cuda_streams_free(fw_cuda_streams *streams) {
    fw_cuda_caller caller;
    if (streams && streams->faults && fw_cuda_enter(streams->device, &caller, &(fw_error){0})) {
        const fw_driver *driver = &streams->device->driver;
        for (size_t row = 0; row < ROWS; row++) {
            if (streams->capture_streams[row]) {
                driver->cuStreamDestroy_v2(streams->capture_streams[row]);
            }
        }
        driver->cuMemFreeHost((void *)streams->faults);
        fw_cuda_leave(streams->device, caller);
    }
    free(streams);
}

// The default stream is NULL, so owners are complements. Once every row is taken, newcomers share.
static size_t row_of(fw_cuda_streams *streams, uintptr_t name) {
    uintptr_t owner = ~name;
    size_t row = fw_hash(&owner, sizeof owner) % ROWS;
    for (size_t tries = 0; tries < ROWS; tries++, row = (row + 1) % ROWS) {
        uintptr_t found = streams->owners[row];
        if ((!found && atomic_compare_exchange_strong(&streams->owners[row], &found, owner)) ||
            found == owner) {
            break;
        }
    }
    return row;
}

static size_t row_of_thread(fw_cuda_streams *streams) {
    return row_of(streams, fw_thread_identity());
}

static size_t row_of_stream(fw_cuda_streams *streams, const fw_queue *queue) {
    return row_of(streams, (uintptr_t)queue->stream);
}

fw_cu_address fw_cuda_fault_words(fw_cuda_streams *streams, const fw_queue *queue) {
    size_t row = queue->is_captured ? row_of_thread(streams) : row_of_stream(streams, queue);
    return streams->faults_on_device + row * sizeof *streams->faults;
}

static void collect(const fw_cuda_streams *streams, atomic_uint *words, fw_queue *queue) {
    for (int kind = 0; kind < KINDS; kind++) {
        if (words[kind]) {
            // Kernels under way may meet the same value, and it must be raised only once.
            streams->device->driver.cuStreamSynchronize(queue->stream);
            // On a GPU, eager has no exception for a bad index, so every kind of one is an IndexError.
            fw_fault fault = 1U << kind == FW_FAULT_POSITION ? FW_FAULT_INDEX : 1U << kind;
            queue->faults |= atomic_exchange(&words[kind], 0) ? fault : 0;
        }
    }
}

void fw_cuda_collect_faults(fw_cuda_streams *streams, fw_queue *queue) {
    if (!queue->is_captured) {
        collect(streams, streams->faults[row_of_stream(streams, queue)], queue);
        collect(streams, streams->faults[row_of_thread(streams)], queue);
    }
}

fw_cu_stream fw_cuda_capture_stream(fw_cuda_streams *streams, fw_queue *queue) {
    const fw_driver *driver = &streams->device->driver;
    _Atomic(fw_cu_stream) *kept = &streams->capture_streams[row_of_stream(streams, queue)];
    fw_cu_stream made = NULL;
    // The capture of a blocking stream would make the default stream unusable meanwhile.
    if (!*kept &&
        fw_cuda_succeeded(streams->device, driver->cuStreamCreate(&made, FW_CU_STREAM_NON_BLOCKING),
                          "make a stream", queue->error) &&
        !atomic_compare_exchange_strong(kept, &(fw_cu_stream){NULL}, made)) {
        driver->cuStreamDestroy_v2(made);
    }
    return *kept;
}

// The memory and the queue of the device that a model runs on, with no PyTorch to lend them.
#ifndef FW_ARTIFACT_DEVICE_H
#define FW_ARTIFACT_DEVICE_H

#include "base/os.h"
#include "cuda/device.h"

typedef struct {
    fw_device number;
    fw_target *target;
    const fw_cuda_device *gpu; // NULL for the CPU.
    fw_cu_stream stream;

    // A GPU takes one run at a time, since they would share its stream's faults.
    fw_mutex lock;
    fw_cuda_caller caller;
} fw_own_device;

// It ends with the context.
fw_own_device *fw_open_device(fw_context *context, const fw_load_options *options);

// All that follows happens between these two.
bool fw_enter_device(fw_own_device *device, fw_error *error);
void fw_leave_device(fw_own_device *device);

// Zeroed, and aligned to 256 bytes. NULL after setting the error.
void *fw_device_allocate(const fw_own_device *device, size_t bytes, fw_error *error);
void fw_device_free(const fw_own_device *device, void *memory, size_t bytes);

// Of the host, where a GPU's copies can arrive while the host goes on. NULL after setting the error.
void *fw_pinned_allocate(const fw_own_device *device, size_t bytes, fw_error *error);
void fw_pinned_free(const fw_own_device *device, void *memory);

// Either way, in the order of the queue. From NULL, it writes zeros.
bool fw_device_copy(const fw_own_device *device, void *to, const void *from, size_t bytes, fw_error *error);
bool fw_device_wait(const fw_own_device *device, fw_error *error);

#endif

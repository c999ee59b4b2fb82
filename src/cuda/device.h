// One GPU: the driver, the primary context, and the facts that shape code. Nothing here changes once it is
// open.
#ifndef FW_CUDA_DEVICE_H
#define FW_CUDA_DEVICE_H

#include "cuda/cuda.h"
#include "cuda/driver.h"

typedef struct fw_cuda_device {
    bool is_offline;  // There is then no driver, and the facts are typical of the architecture.
    int architecture; // As in 90.
    int multiprocessors, cache_bytes;
    bool overlaps_kernels; // One may start before the one before it has ended, also in a graph.
    char *cublaslt_path;   // The option of that name.

    fw_driver driver;
    int driver_version; // As in 12040.
    int handle;
    fw_cu_context context; // Current while the target performs a routine.
} fw_cuda_device;

bool fw_cuda_device_open(fw_cuda_device *device, const fw_cuda_options *options, fw_error *error);
void fw_cuda_device_close(fw_cuda_device *device);

// Whether `result` is success. If not, sets the error to "CUDA could not <action>: <the driver's reason>".
bool fw_cuda_succeeded(const fw_cuda_device *device, fw_cu_enum result, const char *action, fw_error *error);

// Makes the device's context current on this thread, until `leave` is given what `enter` found there.
bool fw_cuda_enter(const fw_cuda_device *device, fw_cu_context *previous, fw_error *error);
void fw_cuda_leave(const fw_cuda_device *device, fw_cu_context previous);

#endif

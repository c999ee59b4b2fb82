// One GPU: the driver, the primary context, and the facts that shape code. Nothing here changes once it is
// open.
#ifndef FW_CUDA_DEVICE_H
#define FW_CUDA_DEVICE_H

#include "cuda/cuda.h"
#include "cuda/driver.h"

typedef struct fw_cuda_device {
    bool is_offline;  // There is then no driver, and the facts are typical of the architecture.
    int architecture; // As in 90.
    bool is_held;     // The GPU itself is newer than that, and the driver compiles its code from PTX.
    int multiprocessors, cache_bytes;
    int shared_bytes;      // The most shared memory that one block can have.
    bool has_wgmma;        // It runs Hopper's own instructions, which no later architecture has.
    bool overlaps_kernels; // One may start before the one before it has ended, also in a graph.
    char *cublaslt_path;   // The option of that name.

    fw_driver driver;
    fw_driver_edges edges; // Only if it overlaps kernels.
    int driver_version;    // As in 12040.
    int handle;
    fw_cu_context context; // Current while the target performs a routine.
} fw_cuda_device;

bool fw_cuda_device_open(fw_cuda_device *device, const fw_cuda_options *options, fw_error *error);
void fw_cuda_device_close(fw_cuda_device *device);

// Whether `result` is success. If not, sets the error to "CUDA could not <action>: <the driver's reason>".
bool fw_cuda_succeeded(const fw_cuda_device *device, fw_cu_enum result, const char *action, fw_error *error);

// The state of a thread, as it was before Fatwood used the device.
typedef struct {
    fw_cu_context context;
    fw_cu_enum capture_mode;
} fw_cuda_caller;

// Until `leave`, the device's context is current on this thread, and no call that the thread makes off a
// captured stream, such as loading a kernel, spoils a capture that is under way.
bool fw_cuda_enter(const fw_cuda_device *device, fw_cuda_caller *caller, fw_error *error);
void fw_cuda_leave(const fw_cuda_device *device, fw_cuda_caller caller);

#endif

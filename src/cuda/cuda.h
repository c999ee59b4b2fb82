// The target for NVIDIA GPUs. It opens the driver and its libraries when it is made, and links to none.
#ifndef FW_CUDA_CUDA_H
#define FW_CUDA_CUDA_H

#include "plan/target.h"

// The variable of the environment from which each host sets `architecture_limit`.
#define FW_CUDA_LIMIT_VARIABLE "FATWOOD_CUDA_LIMIT"

// The strings are copied.
typedef struct {
    int ordinal;                            // The driver's number for the device.
    const char *cache_directory;            // For cubins; made if absent. NULL for no cache.
    uint64_t cache_bytes;                   // The bound on its size, or 0 for 256 MiB.
    const char *nvrtc_path, *cublaslt_path; // NULL for the usual sonames.

    // If not 0, an architecture such as 90. The target then needs no driver and cannot run, and its `load`
    // compiles both variants of every kernel.
    int offline;

    // If not 0, a GPU that is newer than this architecture uses only its instructions and limits.
    int architecture_limit;
} fw_cuda_options;

// NULL after setting the error, which is FW_ERROR_UNAVAILABLE if the driver or NVRTC is missing.
fw_target *fw_cuda_target_new(const fw_cuda_options *options, fw_error *error);

const struct fw_cuda_device *fw_cuda_device_of(const fw_target *target);

#endif

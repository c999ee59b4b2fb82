// From CUDA C to functions that can be launched. Each source is compiled once for a device, whichever plans
// ask for it, and stays loaded as long as the target does, since a CUDA graph may outlive its plan.
#ifndef FW_CUDA_COMPILE_H
#define FW_CUDA_COMPILE_H

#include "base/cache.h"
#include "cuda/device.h"
#include "cuda/nvrtc.h"

typedef struct fw_cuda_compiler fw_cuda_compiler;

// Any number of threads may share a compiler. The device must outlive it.
fw_cuda_compiler *fw_cuda_compiler_new(const fw_cuda_device *device, const fw_cuda_options *options,
                                       fw_error *error);
void fw_cuda_compiler_free(fw_cuda_compiler *compiler);
const fw_disk_cache *fw_cuda_cache_of(const fw_cuda_compiler *compiler);

typedef struct {
    const char *source;    // Includes no header.
    const char *name;      // Of an `extern "C" __global__` function in it.
    fw_cu_function handle; // Set when its batch is compiled, unless the device is offline.
    bool is_optional;      // If it cannot be compiled or loaded, it is left without a handle.
    int shared_bytes;      // Of dynamic shared memory for each block. The same source must always ask for the
                           // same.
} fw_cuda_function;

// Functions to compile side by side. Starts as `{.context = context}`.
typedef struct {
    fw_context *context;
    FW_VECTOR(fw_cuda_function *) functions;
    fw_error failure; // Of the first source that could not be compiled or loaded.
} fw_cuda_batch;

// Adds a function, which the batch's context owns. The strings must last until the batch is compiled.
// Several functions may share a source, which is then compiled once. Sources are compiled without fast math
// and with `--fmad=false`, so a product and a sum fuse only where `fmaf` says so.
fw_cuda_function *fw_cuda_submit(fw_cuda_batch *batch, const char *source, const char *name);

// Returns how many sources came from the disk cache. Unwinds if a function that is not optional fails, with
// FW_ERROR_UNAVAILABLE unless memory is out.
uint32_t fw_cuda_compile(fw_cuda_compiler *compiler, fw_cuda_batch *batch);

// For code that only a launch shows to be needed, where nothing may unwind. The work gets an empty batch,
// which lasts until it returns. Returns what the work does, or false after setting the error if that unwinds.
typedef bool fw_cuda_late_work(fw_cuda_batch *batch, void *state);
bool fw_cuda_compile_late(fw_cuda_late_work *work, void *state, fw_error *error);

// Compiles one function, without unwinding. NULL if it fails.
fw_cu_function fw_cuda_compile_one(fw_cuda_compiler *compiler, const char *source, const char *name);

#endif

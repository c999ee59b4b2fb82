#include "cuda/device.h"

#include <stdlib.h>
#include <string.h>

bool fw_cuda_succeeded(const fw_cuda_device *device, fw_cu_enum result, const char *action, fw_error *error) {
    if (result == 0) {
        return true;
    }
    const char *reason = NULL;
    device->driver.cuGetErrorString(result, &reason);
    return fw_error_set(error, result == FW_CUDA_ERROR_OUT_OF_MEMORY ? FW_ERROR_MEMORY : FW_ERROR_DEVICE,
                        "CUDA could not %s: %s", action, reason ? reason : "unknown error");
}

static bool ask(const fw_cuda_device *device, fw_cu_enum attribute, int *value, fw_error *error) {
    fw_cu_enum result = device->driver.cuDeviceGetAttribute(value, attribute, device->handle);
    return fw_cuda_succeeded(device, result, "describe the device", error);
}

// What a block can have on an architecture, where there is no such device to ask.
static int shared_bytes_of(int architecture) {
    bool is_for_servers = architecture == 80 || architecture == 90 || architecture / 10 == 10;
    return (architecture < 80 ? 64 : !is_for_servers ? 99 : architecture == 80 ? 163 : 227) << 10;
}

static bool describe(fw_cuda_device *device, int limit, fw_error *error) {
    int major = 0;
    int minor = 0;
    bool is_known =
        ask(device, FW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major, error) &&
        ask(device, FW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor, error) &&
        ask(device, FW_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &device->multiprocessors, error) &&
        ask(device, FW_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, &device->cache_bytes, error) &&
        ask(device, FW_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, &device->shared_bytes, error);
    device->is_held = limit && limit < 10 * major + minor;
    device->architecture = device->is_held ? limit : 10 * major + minor;
    if (device->is_held) {
        device->shared_bytes = FW_MIN(device->shared_bytes, shared_bytes_of(limit));
    }
    device->has_wgmma = device->architecture == 90 && !device->is_held;
    device->overlaps_kernels = device->architecture >= 90 && device->driver_version >= 12030;
    return is_known;
}

static void imagine(fw_cuda_device *device, int architecture) {
    device->is_offline = true;
    device->architecture = architecture;
    device->multiprocessors = 132;
    device->cache_bytes = 50 << 20;
    device->shared_bytes = shared_bytes_of(architecture);
    device->has_wgmma = architecture == 90;
    device->overlaps_kernels = architecture >= 90;
}

static bool attach(fw_cuda_device *device, const fw_cuda_options *options, fw_error *error) {
    static const char *const sonames[] = {FW_CUDA_DRIVER_FILE, NULL};
    static const char *const names[] = {FW_DRIVER_FUNCTIONS(FW_LIBRARY_NAME) NULL};
    static const char *const edge_names[] = {FW_EDGE_FUNCTIONS(FW_LIBRARY_NAME) NULL};
    const fw_driver *driver = &device->driver;
    if (!fw_library_bind(NULL, sonames, names, &device->driver, error)) {
        return false;
    }
    if (!fw_cuda_succeeded(device, driver->cuInit(0), "start", error) ||
        !fw_cuda_succeeded(device, driver->cuDriverGetVersion(&device->driver_version), "start", error) ||
        !fw_cuda_succeeded(device, driver->cuDeviceGet(&device->handle, options->ordinal), "find the device",
                           error)) {
        error->status = FW_ERROR_UNAVAILABLE;
        return false;
    }
    return describe(device, options->architecture_limit, error) &&
           (!device->overlaps_kernels || fw_library_bind(NULL, sonames, edge_names, &device->edges, error)) &&
           fw_cuda_succeeded(device, driver->cuDevicePrimaryCtxRetain(&device->context, device->handle),
                             "open the device", error);
}

bool fw_cuda_device_open(fw_cuda_device *device, const fw_cuda_options *options, fw_error *error) {
    *device = (fw_cuda_device){0};
    if (options->offline) {
        imagine(device, options->offline);
    } else if (!attach(device, options, error)) {
        return false;
    }
    if (options->cublaslt_path) {
        device->cublaslt_path = strdup(options->cublaslt_path);
        if (!device->cublaslt_path) {
            fw_cuda_device_close(device);
            return fw_error_set(error, FW_ERROR_MEMORY, "out of memory while opening a CUDA device");
        }
    }
    return true;
}

void fw_cuda_device_close(fw_cuda_device *device) {
    if (device->context) {
        device->driver.cuDevicePrimaryCtxRelease_v2(device->handle);
    }
    free(device->cublaslt_path);
    *device = (fw_cuda_device){0};
}

bool fw_cuda_enter(const fw_cuda_device *device, fw_cuda_caller *caller, fw_error *error) {
    const fw_driver *driver = &device->driver;
    *caller = (fw_cuda_caller){NULL, FW_CU_STREAM_CAPTURE_MODE_RELAXED};
    if (device->is_offline) {
        return fw_error_set(error, FW_ERROR_UNAVAILABLE, "an offline CUDA target cannot run");
    }
    fw_cu_enum result = driver->cuCtxGetCurrent(&caller->context);
    if (result == 0 && caller->context != device->context) {
        result = driver->cuCtxSetCurrent(device->context);
    }
    result = result ? result : driver->cuThreadExchangeStreamCaptureMode(&caller->capture_mode);
    return fw_cuda_succeeded(device, result, "select the device", error);
}

// In a run over several devices, the current context may be any of theirs.
void fw_cuda_leave(const fw_cuda_device *device, fw_cuda_caller caller) {
    fw_cu_context current = NULL;
    device->driver.cuThreadExchangeStreamCaptureMode(&caller.capture_mode);
    if (device->driver.cuCtxGetCurrent(&current) || current != caller.context) {
        device->driver.cuCtxSetCurrent(caller.context);
    }
}

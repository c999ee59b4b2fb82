// On the CPU, memory comes from the system's pages. On a GPU it comes from the driver, and all work goes on
// one private stream. Entering a GPU takes its lock and makes its context current.
#include "artifact/device.h"

#include "base/cache.h"
#include "base/text.h"
#include "cpu/cpu.h"

#include <stdlib.h>
#include <string.h>

enum { HUGE_PAGE = 2 << 20 };

static fw_device read_device(fw_context *context, const char *name) {
    if (!name || strcmp(name, "cpu") == 0 || strcmp(name, "cuda") == 0) {
        return name && strcmp(name, "cuda") == 0;
    }
    for (fw_device number = 1; number < FW_MAX_DEVICES; number++) {
        if (strcmp(name, fw_format(context, "cuda:%u", number - 1)) == 0) {
            return number;
        }
    }
    fw_fail(context, FW_ERROR_INVALID, "the device must be cpu, cuda or cuda:N, not %s", name);
}

static void close_device(void *resource) {
    fw_own_device *device = resource;
    if (device->stream && fw_enter_device(device, &(fw_error){0})) {
        device->gpu->driver.cuStreamDestroy_v2(device->stream);
        fw_leave_device(device);
    }
    if (device->target) {
        device->target->destroy(device->target);
    }
}

fw_own_device *fw_open_device(fw_context *context, const fw_load_options *options) {
    fw_own_device *device = FW_NEW(context, fw_own_device, 1);
    *device = (fw_own_device){.number = read_device(context, options->device), .lock = FW_MUTEX_INITIALIZER};
    const char *limit = getenv(FW_CUDA_LIMIT_VARIABLE);
    char cache[FW_PATH_BYTES];
    fw_cuda_options cuda = {.ordinal = (int)device->number - 1,
                            .cache_directory = fw_disk_cache_directory(NULL, cache, sizeof cache),
                            .nvrtc_path = options->nvrtc_path,
                            .cublaslt_path = options->cublaslt_path,
                            .architecture_limit = limit ? (int)strtol(limit, NULL, 10) : 0};
    fw_error error = {0};
    fw_defer(context, close_device, device);
    device->target = device->number == FW_CPU ? fw_cpu_target_new(&error) : fw_cuda_target_new(&cuda, &error);
    device->gpu = device->target && device->number != FW_CPU ? fw_cuda_device_of(device->target) : NULL;
    if (device->gpu && fw_enter_device(device, &error)) {
        fw_cuda_succeeded(device->gpu,
                          device->gpu->driver.cuStreamCreate(&device->stream, FW_CU_STREAM_NON_BLOCKING),
                          "make a stream", &error);
        fw_leave_device(device);
    }
    if (error.status) {
        fw_fail(context, error.status, "%s", error.message);
    }
    return device;
}

bool fw_enter_device(fw_own_device *device, fw_error *error) {
    if (device->gpu) {
        fw_mutex_lock(&device->lock);
        if (!fw_cuda_enter(device->gpu, &device->caller, error)) {
            fw_mutex_unlock(&device->lock);
            return false;
        }
    }
    return true;
}

void fw_leave_device(fw_own_device *device) {
    if (device->gpu) {
        fw_cuda_leave(device->gpu, device->caller);
        fw_mutex_unlock(&device->lock);
    }
}

void *fw_device_allocate(const fw_own_device *device, size_t bytes, fw_error *error) {
    void *memory = NULL;
    bytes = FW_MAX(bytes, 1);
    if (device->gpu) {
        fw_cu_address address = 0;
        if (fw_cuda_succeeded(device->gpu, device->gpu->driver.cuMemAlloc_v2(&address, bytes),
                              "allocate memory", error)) {
            memcpy((void *)&memory, &address, sizeof memory);
            fw_device_copy(device, memory, NULL, bytes, error);
        }
        return memory;
    }
    memory = fw_allocate_pages(bytes);
    if (!memory) {
        fw_error_set(error, FW_ERROR_MEMORY, "out of memory for %zu bytes", bytes);
        return NULL;
    }
    if (bytes >= HUGE_PAGE) {
        fw_advise_huge_pages(memory, bytes);
    }
    return memory;
}

void fw_device_free(const fw_own_device *device, void *memory, size_t bytes) {
    if (memory && device->gpu) {
        device->gpu->driver.cuStreamSynchronize(device->stream);
        device->gpu->driver.cuMemFree_v2((uintptr_t)memory);
    } else if (memory) {
        fw_free_pages(memory, FW_MAX(bytes, 1));
    }
}

void *fw_pinned_allocate(const fw_own_device *device, size_t bytes, fw_error *error) {
    void *memory = device->gpu ? NULL : malloc(bytes);
    if (device->gpu) {
        fw_cuda_succeeded(device->gpu,
                          device->gpu->driver.cuMemHostAlloc(&memory, bytes, FW_CU_MEMHOSTALLOC_DEVICEMAP),
                          "pin memory", error);
    } else if (!memory) {
        fw_error_set(error, FW_ERROR_MEMORY, "out of memory");
    }
    return memory;
}

void fw_pinned_free(const fw_own_device *device, void *memory) {
    if (memory && device->gpu) {
        device->gpu->driver.cuMemFreeHost(memory);
    } else {
        free(memory);
    }
}

bool fw_device_copy(const fw_own_device *device, void *to, const void *from, size_t bytes, fw_error *error) {
    if (bytes && device->gpu) {
        const fw_driver *driver = &device->gpu->driver;
        fw_cu_enum result = from
                                ? driver->cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, bytes, device->stream)
                                : driver->cuMemsetD8Async((uintptr_t)to, 0, bytes, device->stream);
        return fw_cuda_succeeded(device->gpu, result, "copy a tensor", error);
    }
    if (bytes) {
        (void)(from ? memcpy(to, from, bytes) : memset(to, 0, bytes));
    }
    return true;
}

bool fw_device_wait(const fw_own_device *device, fw_error *error) {
    return !device->gpu ||
           fw_cuda_succeeded(device->gpu, device->gpu->driver.cuStreamSynchronize(device->stream),
                             "finish its work", error);
}

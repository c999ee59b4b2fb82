#include "gpu.h"

#include "check.h"
#include "cpu/cpu.h"
#include "cuda/device.h"
#include "cuda/routines/routines.h"

#include <stdlib.h>

#define MEMORY_FUNCTIONS(X)                         \
    X(fw_cu_enum, cuMemAlloc_v2, (void **, size_t)) \
    X(fw_cu_enum, cuMemFree_v2, (void *))           \
    X(fw_cu_enum, cuCtxSynchronize, (void))         \
    X(fw_cu_enum, cuMemcpy, (void *, const void *, size_t))

static struct {
    MEMORY_FUNCTIONS(FW_LIBRARY_FIELD)
} driver;

static void *allocate(const test_memory *memory, size_t bytes) {
    (void)memory;
    void *data = NULL;
    return driver.cuMemAlloc_v2(&data, bytes) ? NULL : data;
}

static void release(const test_memory *memory, void *data, size_t bytes) {
    (void)memory;
    (void)bytes;
    driver.cuMemFree_v2(data);
}

static void copy(const test_memory *memory, void *to, const void *from, size_t bytes) {
    (void)memory;
    CHECK(driver.cuCtxSynchronize() == 0 && driver.cuMemcpy(to, from, bytes) == 0);
}

static const test_memory gpu_memory = {allocate, release, copy, copy, NULL, NULL};

static fw_target *open_target(int offline) {
    static fw_error error;
    const char *limit = getenv("FATWOOD_CUDA_LIMIT");
    error = (fw_error){0};
    fw_target *target =
        fw_cuda_target_new(&(fw_cuda_options){.offline = offline,
                                              .architecture_limit = limit ? (int)strtol(limit, NULL, 10) : 0},
                           &error);
    if (error.status == FW_ERROR_UNAVAILABLE) {
        check_skip(error.message);
    }
    CHECK_THAT(target, "%s", error.message);
    return target;
}

trial gpu_trial(void) {
    static const char *const names[] = {MEMORY_FUNCTIONS(FW_LIBRARY_NAME) NULL};
    static fw_target *target;
    static fw_cuda_device device;
    if (!target) {
        fw_error error = {0};
        fw_cuda_caller caller;
        target = open_target(0);
        CHECK(fw_library_bind(FW_CUDA_DRIVER_FILE, NULL, names, &driver, &error));
        CHECK(fw_cuda_device_open(&device, &(fw_cuda_options){0}, &error) &&
              fw_cuda_enter(&device, &caller, &error));
    }
    return (trial){.target = target, .gpu = &gpu_memory};
}

const fw_program *compile_offline(fw_graph *graph, int architecture) {
    static fw_target *targets[200];
#ifdef FW_SANITIZE
    check_skip("NVRTC does not run under the sanitizers");
#endif
    if (!targets[architecture]) {
        targets[architecture] = open_target(architecture);
    }
    return compile_graph(graph, (trial){.target = targets[architecture], .gpu = &gpu_memory});
}

fw_traits cuda_traits(void) {
    fw_target *cpu = fw_cpu_target_new(&(fw_error){0});
    fw_traits traits = cpu->traits;
    cpu->destroy(cpu);
    traits.accepts_group = fw_cuda_accepts_group;
    traits.covers = fw_cuda_covers;
    traits.overwrites_operands = false;
    return traits;
}

fw_traits hopper_traits(void) {
    fw_traits traits = cuda_traits();
    traits.tensor_cores = FW_WARPGROUP_CORES;
    return traits;
}

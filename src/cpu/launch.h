// Runs the machine code of a kernel, on the pool's threads or on the tiles of a matmul.
#ifndef FW_CPU_LAUNCH_H
#define FW_CPU_LAUNCH_H

#include "cpu/staging.h"
#include "plan/target.h"

#include <stdatomic.h>

typedef struct {
    const fw_kernel *kernel;
    fw_machine_function *function;
    const void *constants;
    size_t code_bytes, frame_bytes;
    uint32_t cost;    // Of one point, in instructions.
    bool takes_pairs; // As in `fw_machine_code`.
    fw_staging staging;
} fw_cpu_kernel;

typedef struct {
    const fw_cpu_kernel *code;
    const fw_launch *launch;
    atomic_uint faults;
} fw_cpu_work;

void fw_cpu_run(fw_cpu_work *work, const fw_pool *pool);

// Runs `runs` ranges of `length` outer points each, which start `distance` apart from point `first`.
void fw_cpu_run_points(fw_cpu_work *work, int64_t first, int64_t length, int64_t runs, int64_t distance);

#endif

// The CPU as a target. Loading a plan expands the math functions of each kernel (math/), compiles it to
// machine code (lower/), and copies all the code into one piece of executable memory. Routines need no
// compiling, since they are C.
#include "cpu/choose.h"
#include "cpu/cpu.h"
#include "cpu/executable.h"
#include "cpu/launch.h"
#include "cpu/lower/lower.h"
#include "cpu/math/math.h"
#include "cpu/processor.h"

#include <stdlib.h>
#include <string.h>

enum { CODE_ALIGNMENT = 64 };

typedef struct {
    fw_target target;
    fw_instruction_set set;
} cpu_target;

typedef struct {
    fw_simd simd;
    fw_cpu_kernel *kernels;
    const fw_routine *routines;
} cpu_code;

typedef FW_VECTOR(uint8_t) image;

static uint32_t append(fw_context *context, image *bytes, const uint8_t *more, uint32_t count) {
    uint32_t offset = (bytes->count + CODE_ALIGNMENT - 1) / CODE_ALIGNMENT * CODE_ALIGNMENT;
    FW_RESERVE(context, *bytes, (size_t)offset + count + 1);
    if (count) {
        memcpy(bytes->at + offset, more, count);
    }
    bytes->count = offset + count;
    return offset;
}

// The permission for AMX changes the whole process, so only a plan that may multiply bfloat16 asks for it.
// Without a micro-kernel of its own, that type is widened to float32.
static fw_simd loops_for(const cpu_target *cpu, const fw_workload *workload) {
    fw_simd simd = cpu->set.simd;
    fw_tiling *halves = &simd.tilings[FW_BF16];
    bool has_halves = false;
    for (uint32_t n = 0; n < workload->routines.count; n++) {
        has_halves |= workload->routines.at[n].arrays[1].dtype == FW_BF16;
    }
    if (halves->kernel && !(has_halves && fw_request_microkernel(halves->kernel))) {
        *halves = (fw_tiling){0};
    }
    return simd;
}

static void *load(fw_target *target, fw_context *context, fw_workload *workload) {
    uint32_t count = workload->kernels.count;
    cpu_code *code = FW_NEW(context, cpu_code, 1);
    const cpu_target *cpu = (const cpu_target *)target;
    *code =
        (cpu_code){loops_for(cpu, workload), FW_NEW(context, fw_cpu_kernel, count), workload->routines.at};
    const fw_isa *isa = cpu->set.isa;
    if (count == 0) {
        return code;
    }
    if (!isa) {
        fw_fail(context, FW_ERROR_UNAVAILABLE,
                "there is no encoder for this processor, which has neither AVX2 nor NEON");
    }
    image bytes = {0};
    fw_context *scratch = fw_scratch_new(context);
    fw_context *for_image = fw_scratch_new(context);
    uint32_t *constants = FW_NEW(context, uint32_t, count);
    fw_function_entry *functions = FW_NEW(context, fw_function_entry, count);
    uint8_t prologue[FW_LONGEST_ACTION];
    uint32_t prologue_bytes = isa->describe_prologue ? (uint32_t)isa->describe_prologue(prologue) : 0;
    uint32_t unwind_info = append(for_image, &bytes, prologue, prologue_bytes);
    for (uint32_t n = 0; n < count; n++) {
        fw_staging staging;
        const fw_kernel *kernel =
            fw_expand_math(scratch, fw_stage_transposes(scratch, workload->kernels.at[n], &staging));
        fw_machine_code compiled = fw_cpu_compile(scratch, isa, kernel);
        uint32_t begin = append(for_image, &bytes, compiled.code.at, compiled.code.count);
        functions[n] = (fw_function_entry){begin, bytes.count, unwind_info};
        constants[n] = append(for_image, &bytes, compiled.constants.at, compiled.constants.count);
        code->kernels[n] = (fw_cpu_kernel){.kernel = workload->kernels.at[n],
                                           .code_bytes = compiled.code.count,
                                           .frame_bytes = compiled.frame_bytes,
                                           .cost = kernel->insts.count,
                                           .takes_pairs = compiled.takes_pairs,
                                           .staging = staging};
        fw_scratch_clear(scratch);
    }
    const uint8_t *start = fw_executable_copy(context, (fw_bytes){bytes.at, bytes.count}, functions, count);
    fw_scratch_clear(for_image);
    for (uint32_t n = 0; n < count; n++) {
        const uint8_t *entry = start + functions[n].begin;
        memcpy((void *)&code->kernels[n].function, (const void *)&entry, sizeof entry);
        code->kernels[n].constants = start + constants[n];
    }
    return code;
}

static fw_listing list(const void *code, uint32_t number, fw_context *context) {
    const fw_cpu_kernel *kernel = &((const cpu_code *)code)->kernels[number];
    fw_text text = {.context = context};
    fw_kernel_print(&text, kernel->kernel);
    return (fw_listing){fw_text_string(&text), (uintptr_t)kernel->function, kernel->code_bytes};
}

static bool launch_kernel(void *code, const fw_launch *launch, fw_queue *queue) {
    fw_cpu_work work = {&((const cpu_code *)code)->kernels[launch->kernel], launch, 0};
    fw_cpu_run(&work, queue->pool);
    queue->faults |= work.faults;
    return true;
}

typedef struct {
    fw_cpu_work work;
    int64_t width;
    const fw_routine *routine;
} tiled_work;

static void run_tile(void *state, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    tiled_work *tiles = state;
    bool is_whole = columns == tiles->width;
    fw_cpu_run_points(&tiles->work, row * tiles->width + column, is_whole ? rows * columns : columns,
                      is_whole ? 1 : rows, tiles->width);
}

// The kernel addresses a row by its last loop, so it is told where the row would begin.
static void run_inlined(void *state, void *const *rows, int64_t point, int64_t count) {
    tiled_work *tiles = state;
    const fw_kernel *kernel = tiles->work.code->kernel;
    fw_launch launch = *tiles->work.launch;
    void *buffers[kernel->buffers.count];
    memcpy((void *)buffers, (const void *)launch.buffers, sizeof buffers);
    launch.buffers = buffers;
    int64_t column = point % launch.extents[kernel->vector_loop];
    for (uint32_t n = 0; n < tiles->routine->array_count; n++) {
        uint32_t buffer = tiles->routine->row_buffers[n];
        if (buffer != FW_NONE) {
            uintptr_t start =
                (uintptr_t)rows[n] - (uintptr_t)(column * fw_dtype_bytes(kernel->buffers.at[buffer].dtype));
            memcpy((void *)&buffers[buffer], &start, sizeof start);
        }
    }
    fw_cpu_work work = {tiles->work.code, &launch, 0};
    fw_cpu_run_points(&work, point, count, 1, 0);
    if (work.faults) {
        atomic_fetch_or(&tiles->work.faults, work.faults);
    }
}

// Generated code covers any pointwise work, so no named part of an epilogue is needed beyond lowering's bias.
// Siblings would gain nothing, since a step costs no launch.
static bool accepts_group(const fw_traits *traits, const fw_matmul_group *group) {
    (void)traits;
    return group->count == 1 && group->epilogue.has_kernel && group->epilogue.span == 1 &&
           !group->epilogue.has_runs;
}

static bool perform(void *code, const fw_routine_launch *launch, fw_queue *queue) {
    const fw_array *arrays = launch->arrays[0];
    const fw_launch *epilogue = launch->epilogue;
    const cpu_code *loaded = code;
    tiled_work tiles = {{epilogue ? &loaded->kernels[epilogue->kernel] : NULL, epilogue, 0},
                        arrays[0].sizes[arrays[0].rank - 1],
                        &loaded->routines[launch->routine]};
    fw_tile_hook hook = {run_tile, &tiles, run_inlined};
    bool is_done = fw_cpu_perform(&loaded->simd, tiles.routine, arrays, epilogue ? &hook : NULL, queue);
    queue->faults |= tiles.work.faults;
    return is_done;
}

static void destroy(fw_target *target) {
    free(target);
}

fw_target *fw_cpu_target_new(fw_error *error) {
    fw_instruction_set set;
    if (!fw_choose_instruction_set(&set)) {
        fw_error_set(error, FW_ERROR_UNAVAILABLE,
                     "FATWOOD_CPU_ISA names no instruction set of this architecture");
        return NULL;
    }
    cpu_target *cpu = malloc(sizeof *cpu);
    if (!cpu) {
        fw_error_set(error, FW_ERROR_MEMORY, "out of memory while opening the CPU");
        return NULL;
    }
    *cpu = (cpu_target){
        .target = {.traits = {.parallel_rows = 16,
                              .parallel_elements = 1 << 17,
                              .parallel_products = 1 << 16,
                              .lanes = set.isa ? set.isa->vector_bytes / 4 : 1,
                              .wastes_lanes = true,
                              .kept_row_limit = 4096,
                              .inlines_parts = true,
                              .choose = fw_cpu_choose,
                              .is_slow = fw_cpu_is_slow,
                              .library_types = 1U << FW_F64 | fw_hardware_halves(),
                              .loads_pairs = set.isa && set.isa->has_masks,
                              .most_copies = 4,
                              .narrowest_loop = 8,
                              .overwrites_operands = true,
                              .stores_small_views = true,
                              .accepts_group = accepts_group,
                              .sorts_scatters = true,
                              .widest_segment = 2048,
                              .joins_scalars = true,
                              .covers = fw_cpu_covers},
                   .load = load,
                   .list = list,
                   .launch = launch_kernel,
                   .perform = perform,
                   .destroy = destroy},
        .set = set,
    };
    return &cpu->target;
}

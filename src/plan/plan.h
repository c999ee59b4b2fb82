// The flat list of steps that runs a graph, and where each buffer lives.
#ifndef FW_PLAN_PLAN_H
#define FW_PLAN_PLAN_H

#include "kernel/schedule.h"
#include "plan/target.h"

enum { FW_WORKSPACE_ALIGNMENT = 256 };

typedef struct {
    const fw_group *group;
    const fw_job *job; // The group's first routine, or else its first member. It tells the kind of step.
    uint32_t device;   // In the plan's `devices`.
    uint32_t routine;  // In that device's workload,
    uint32_t kernel;   // as is this, unless it is FW_NONE. A matmul's kernel is its epilogue.
    fw_fused fused;

    // The buffers whose earlier contents it needs, and those that it writes, each once. So a matmul's result
    // is not among the reads just because its own epilogue loads it.
    fw_ids reads, writes;
    fw_ids after;            // The earlier steps that it must wait for, in ascending order.
    fw_ids allocated, freed; // The buffers that are made before it, and released after it.
} fw_step;

// A stretch of a device's workspace, as large as the largest of the temporaries that share it.
typedef struct {
    uint32_t device;
    fw_ids bytes;
    int64_t hint;
} fw_slot;

typedef struct {
    fw_device device;
    fw_workload workload;
    fw_map known_kernels;
} fw_plan_device;

typedef struct {
    const fw_schedule *schedule;
    FW_VECTOR(fw_plan_device) devices;
    FW_VECTOR(fw_step) steps;
    FW_VECTOR(fw_slot) slots;
    uint32_t *buffer_slots;   // For each buffer, or FW_NONE if it has memory of its own.
    uint32_t *overwritten;    // For each buffer, the one whose slot it takes within a step, or FW_NONE.
    uint32_t *buffer_outputs; // For each buffer, the first output that it is delivered as, or FW_NONE.
    uint32_t *first_steps, *last_steps; // For each buffer, those that use it. An output has no last one.
    bool *is_addressed;   // For each buffer: whether anything relies on its layout, or only passes it on.
    fw_ids unwritten;     // Pins that no step touches, which are made at the end.
    uint32_t commit;      // Of a training step: the first step that writes an input. Else FW_NONE.
    uint32_t widest_step; // The most buffers, sizes, operands or results that a step has.
} fw_plan;

fw_plan *fw_plan_graph(const fw_graph *graph, const fw_settings *settings);

// The position of a device in the plan's list, which gains it if need be.
uint32_t fw_plan_device_of(fw_plan *plan, fw_device device);

// A number for the memory of a buffer, which is the same for those that share a slot.
static inline uint32_t fw_memory_of(const fw_plan *plan, uint32_t buffer) {
    return plan->buffer_slots[buffer] != FW_NONE ? plan->buffer_slots[buffer] : plan->slots.count + buffer;
}

static inline uint32_t fw_memory_count(const fw_plan *plan) {
    return plan->slots.count + plan->schedule->buffers.count;
}

// The stages of `fw_plan_graph` that follow the making of the steps, in order.
void fw_plan_memory(fw_plan *plan);
void fw_plan_dependencies(fw_plan *plan);
void fw_plan_overlaps(fw_plan *plan);

// Whether a step and the next are matmuls of one left operand, on a device where they could run side by side.
bool fw_precedes_sibling(const fw_plan *plan, const fw_step *step);

// Fails with FW_ERROR_UNSUPPORTED if anything uses a symbol that no input and no earlier step has bound.
void fw_plan_verify_symbols(const fw_plan *plan);

// Fails with FW_ERROR_INVALID, naming the step and the buffer, if the plan misuses memory or lacks a
// dependency.
void fw_plan_verify(const fw_plan *plan);

void fw_plan_print(fw_text *text, const fw_plan *plan);

#endif

// The state of one run of a program.
#ifndef FW_RUNTIME_RUN_H
#define FW_RUNTIME_RUN_H

#include "runtime/compiled.h"

typedef struct fw_run fw_run;
typedef struct fw_stream_replays fw_stream_replays;

typedef struct {
    fw_queue queue; // First, so that a queue leads back here.
    fw_run *run;
    fw_device device;
    bool has_begun;
    fw_stream_replays *replays; // If the run may use graphs on this device.

    // A workspace holds scratch memory for each branch of a graph, the queue's word `failed`, and then the
    // slots. Scratch memory beyond that is leased when a step asks.
    uint32_t branch; // Of the step in hand.
    fw_object workspace, scratch;
    size_t workspace_bytes, reserved_scratch, scratch_bytes;
} fw_run_device;

struct fw_run {
    const fw_program *program;
    const fw_schedule *schedule;
    fw_host *host;
    fw_error *error;
    char *block; // It holds all the arrays below.
    int64_t *symbols;
    fw_object *buffers; // A handle is set while the run must release it, and for every input.
    size_t *slot_bytes, *slot_offsets;
    fw_run_device *devices;

    // Room for one step.
    void **pointers;
    int64_t *sizes;
    fw_reference *references;
    fw_object *results;
};

static inline int64_t fw_run_size(const fw_run *run, fw_expr expr) {
    return fw_expr_evaluate(run->schedule->algebra, expr, run->symbols, NULL);
}

static inline bool fw_host_failed(const fw_run *run) {
    return fw_error_set(run->error, FW_ERROR_HOST, "the host ended the run");
}

// run.c. These are the stages of a run, in order. A loop repeats some of them.
bool fw_run_open(fw_run *run, const fw_program *program, fw_host *host, const fw_object *inputs,
                 fw_error *error);
void fw_run_widen_slots(fw_run *run); // To what the symbols now need.
bool fw_run_begin(fw_run *run);
bool fw_run_steps(fw_run *run);
bool fw_run_end(fw_run *run, bool is_sound); // Even after a failure.
bool fw_run_deliver(fw_run *run);
void fw_run_release_made(fw_run *run);
void fw_run_close(fw_run *run); // Whenever opening has succeeded.

// Sets the error if the queue has met a fault. The origin is the step's, or FW_NONE.
bool fw_run_report_faults(const fw_run *run, const fw_queue *queue, uint32_t origin);

bool fw_run_make_buffer(fw_run *run, uint32_t number);
bool fw_run_make_buffers(fw_run *run, const fw_ids *numbers);
void fw_run_release_buffer(fw_run *run, uint32_t number);
void fw_run_give_back(const fw_run *run, fw_device device, fw_object *memory);

// replay.c. Beginning sets the device's `replays`, which the other two need.
void fw_replay_begin(fw_run_device *device);
bool fw_replay_workspace(fw_run_device *device); // In place of a lease.
void fw_replay_end(fw_run_device *device);

// Whether a step has needed more scratch memory than the workspace has, which the next run will have.
bool fw_replay_lacks_scratch(const fw_run *run);

// Runs the steps from `first` up to an `end` that it sets, which is `first` if that step is left to the
// caller.
bool fw_replay_steps(fw_run *run, uint32_t first, uint32_t *end);

// undo.c. Puts back what a run has written to inputs before this step failed. False if it cannot.
bool fw_run_undo(const fw_run *run, uint32_t failed, bool has_run);

// step.c
bool fw_run_select(fw_run *run, uint32_t device); // Makes one of the plan's devices the current one.
fw_layout fw_run_layout(const fw_run *run, const fw_node *node);
void fw_run_reference(const fw_run *run, uint32_t buffer, const fw_window *window, fw_reference *reference);
bool fw_run_bind(fw_run *run, const fw_bindings *bindings, const fw_object *sources);
bool fw_run_step(fw_run *run, const fw_step *step);

#endif

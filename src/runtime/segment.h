// A stretch of a plan's steps that one CUDA graph can hold, and the values that its launches depend on.
#ifndef FW_RUNTIME_SEGMENT_H
#define FW_RUNTIME_SEGMENT_H

#include "runtime/branches.h"
#include "runtime/run.h"

// How a step gets into a graph.
typedef enum {
    FW_STEP_DIRECT,  // It does not, and runs between graphs.
    FW_STEP_NODE,    // Its kernels are Fatwood's own, whose nodes can be updated.
    FW_STEP_LIBRARY, // A routine that is captured, with its addresses and sizes built in.
    FW_STEP_CALL,    // An operator of the host, captured likewise.
} fw_step_entry;

static inline bool fw_is_captured(fw_step_entry entry) {
    return entry == FW_STEP_LIBRARY || entry == FW_STEP_CALL;
}

// The first values of every segment, on which all of its steps may depend.
enum { FW_VALUE_WORKSPACE, FW_VALUE_SCRATCH, FW_VALUE_SETTINGS, FW_COMMON_VALUES };

typedef struct {
    uint32_t is_address; // Of buffer `id`. Otherwise it is the value of that expression.
    uint32_t id;
} fw_segment_value;

typedef struct {
    uint32_t first, end;
    fw_step_entry strictest; // Among its steps.
    FW_VECTOR(fw_segment_value) values;
    fw_ids *values_of; // For each step from `first`: positions in `values`.
    fw_ids built_in;   // The positions of those that a graph cannot change.

    // The operands and results of calls that live only inside it. A graph has them in the host's pool, so no
    // replay makes them. The other buffers are all made before a launch, and released after it.
    fw_ids pooled, allocated, freed;

    const fw_branching *branching; // For each step from `first`.
} fw_segment;

// For each step of a device, how it can enter a graph at best. `calls` has a flag for each id of a call.
void fw_classify_steps(const fw_program *program, uint32_t device, const bool *calls, uint8_t *entries);

// Where the segment that starts at `first` ends, at `limit` or before. A call that it cannot hold becomes
// direct.
uint32_t fw_segment_end(const fw_plan *plan, uint8_t *entries, uint32_t first, uint32_t limit);

// Fills in all but `first` and `end`. It unwinds if memory is out.
void fw_describe_segment(fw_context *context, const fw_plan *plan, const uint8_t *entries,
                         fw_segment *segment);

// As they are in this run, once the segment's buffers have been made.
void fw_read_values(const fw_run_device *device, const fw_segment *segment, int64_t *values);

#endif

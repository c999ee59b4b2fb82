// From a pure graph to work on memory: which values are stored and where, and which share a kernel.
#ifndef FW_KERNEL_SCHEDULE_H
#define FW_KERNEL_SCHEDULE_H

#include "kernel/ir.h"
#include "passes/passes.h"

typedef enum {
    FW_BUFFER_INPUT,
    FW_BUFFER_RESULT, // The host makes it, in a call.
    FW_BUFFER_PIN,    // The host makes it, when asked.
    FW_BUFFER_TEMPORARY,
    FW_BUFFER_ROW, // Of a routine's inlined operand. The routine holds a part of one row, and the plan
                   // nothing.
} fw_buffer_kind;

typedef struct {
    fw_buffer_kind kind;
    const fw_node *node; // Has its type and device, and unless it is temporary its shape and strides.
    fw_expr elements;    // From the first to the last.
    bool is_target;      // A pin that starts as a copy of a call's operand, and to which that call writes.
    bool is_journal;     // A temporary that lives until the run ends.
} fw_buffer;

// Where the elements of a tensor are.
typedef struct {
    uint32_t buffer; // FW_NONE for a value that is computed wherever it is used.
    fw_dims strides;
    fw_expr offset;
} fw_place;

// One operation at one point of a job's domain. Variable n of an expression is the index in dimension n.
typedef struct {
    enum {
        FW_PART_CONSTANT,
        FW_PART_INDEX,    // The value of `expr`.
        FW_PART_INDIRECT, // Makes its operand the value of variable `number`.
        FW_PART_APPLY,
        FW_PART_LOAD, // Element `expr` of buffer `number`.
    } kind;
    fw_op op;
    fw_dtype dtype;
    uint32_t number;
    fw_scalar scalar;
    fw_expr expr;
    uint32_t operand_count, operands[3];
    uint32_t origin;
} fw_part;

typedef enum {
    FW_JOB_DROPPED,
    FW_JOB_STORE,   // Stores one value to each element.
    FW_JOB_REDUCE,  // Joins the values along the dimensions of its node, and stores that.
    FW_JOB_SCATTER, // Stores or joins, to elements that may repeat.
    FW_JOB_ROUTINE,
    FW_JOB_TRANSFER,
    FW_JOB_CALL,
} fw_job_kind;

typedef struct fw_job {
    fw_job_kind kind;
    const fw_node *node;
    fw_ids reads, writes; // Buffers. A call's are in the order of its operands and results.
    bool is_final;        // It writes to an input, and the journal cannot undo that.

    // Of the kinds that become kernels:
    fw_dims domain;
    FW_VECTOR(fw_part) parts;
    uint32_t value;     // The part that is stored,
    fw_expr address;    // and where.
    uint32_t bounds[2]; // Of segments: the parts that say where each begins and ends.
    fw_order orders[2]; // The order in which it writes memory, and that in which it reads.
    uint32_t colliding; // The dimensions along which a scatter may meet one element twice.

    // Of a routine or a transfer: the result, and then the operands.
    fw_place *places;

    // Of a routine: a job for each inlined operand but its parameter. What those read, it reads too.
    FW_VECTOR(struct fw_job) inlined;
} fw_job;

static inline bool fw_is_generated(const fw_job *job) {
    return job->kind == FW_JOB_STORE || job->kind == FW_JOB_REDUCE || job->kind == FW_JOB_SCATTER;
}

static inline bool fw_is_ragged(const fw_job *job) {
    return job->kind == FW_JOB_REDUCE && job->node->op == FW_OP_SEGMENTS;
}

// A job in a kernel, with its index at the point of row `i0` and column `i1`.
typedef struct {
    const fw_job *job;
    fw_dims index;
} fw_member;

// Jobs that run as one step: those of a kernel, those that no kernel does, a routine with the kernel of its
// inlined operands, or a matmul with a kernel as its epilogue. A group has neither if its matmul has moved to
// its epilogue.
typedef struct {
    FW_VECTOR(const fw_job *) routines; // A routine and its siblings, or else one transfer or call.
    FW_VECTOR(fw_member) members;       // Of the kernel, which the rest describes too.
    fw_expr rows, columns;              // `columns` is FW_NONE unless it reduces.
    fw_expr position;                   // Of a point, among all of them in the order of memory.
    uint32_t part_count, buffer_count;
    uint32_t strands; // Of a batch in a training step: how many tensors it works on side by side.
    int64_t span;     // If it has both, that of `fw_epilogue`,
    bool has_runs;    // and this too.
} fw_group;

// The buffers that hold what a job has overwritten in an input.
typedef struct {
    uint32_t input, values;
    uint32_t addresses; // Of each value in the input. FW_NONE if the values are all of it.
} fw_journal_entry;

typedef struct {
    const fw_graph *graph;
    fw_context *context;
    fw_algebra *algebra;
    const fw_settings *settings;
    FW_VECTOR(fw_buffer) buffers;
    fw_context *scratch;
    fw_place *places;        // For each value.
    uint32_t *input_buffers; // For each input, or FW_NONE.
    FW_VECTOR(fw_job) jobs;
    FW_VECTOR(fw_group) groups;
    FW_VECTOR(fw_journal_entry) journal; // In the order of the writes.
    bool has_sorted_scatter;             // Any store to an input may then stand for an indexed write.
    uint32_t commit;      // Of a training step: the first group that may write an input. Else FW_NONE.
    uint32_t *last_reads; // For each buffer, the last group that reads it, or 0.
} fw_schedule;

// Whether a job is a call that may raise or reveal a size, so that no later job may run before it.
static inline bool fw_is_barrier(const fw_schedule *schedule, const fw_job *job) {
    const fw_call *call = job->kind == FW_JOB_CALL ? &schedule->graph->calls.at[job->node->call] : NULL;
    return call && (call->bindings.count || call->has_effects || call->is_guard);
}

// Whether anything reads a buffer after the group with this number.
static inline bool fw_outlives(const fw_schedule *schedule, uint32_t buffer, uint32_t group) {
    return schedule->buffers.at[buffer].kind != FW_BUFFER_TEMPORARY ||
           schedule->buffers.at[buffer].is_journal || schedule->last_reads[buffer] > group;
}

// Of a group whose routines are products.
fw_matmul_group fw_matmuls_of(const fw_schedule *schedule, const fw_group *group);

// The graph must have no dead code.
fw_schedule *fw_schedule_graph(const fw_graph *graph, const fw_settings *settings);

// A kernel, with what a launch of it passes.
typedef struct {
    const fw_kernel *kernel;
    fw_ids buffers;
    fw_dims extents;
    fw_ids sizes;
    uint32_t origin; // Of a check, or FW_NONE.
} fw_fused;

fw_fused fw_build_kernel(const fw_schedule *schedule, uint32_t group);

#endif

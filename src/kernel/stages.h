// The stages of scheduling, in order.
#ifndef FW_KERNEL_STAGES_H
#define FW_KERNEL_STAGES_H

#include "kernel/schedule.h"

uint32_t fw_add_buffer(fw_schedule *schedule, fw_buffer_kind kind, const fw_node *node, fw_dims shape,
                       fw_dims strides);

// A new temporary buffer for a tensor like the node.
fw_place fw_add_temporary(fw_schedule *schedule, const fw_node *node, fw_dims strides);

// A new buffer of the kind FW_BUFFER_ROW.
fw_place fw_add_row(fw_schedule *schedule, const fw_node *node);

// Places the values whose layout their users dictate, where possible right in the tensor that the host sees.
void fw_assign_layouts(fw_schedule *schedule);

// Where a value is, also if it is a strided view of a stored one. The buffer is FW_NONE if it is nowhere.
fw_place fw_find_place(const fw_schedule *schedule, fw_value value);

// Whether array `position` of a routine or a transfer may lie like this. The result is array 0.
bool fw_suits_routine(const fw_schedule *schedule, const fw_node *node, uint32_t position,
                      const fw_place *place);
fw_dims fw_routine_strides(const fw_schedule *schedule, const fw_node *node);

// Marks the inlinable values that are better stored once than computed at each use.
bool *fw_choose_stored(const fw_schedule *schedule);

// Fills in the parts of a job, which end in the element of `value` at each point of the domain. If `defines`,
// the value is computed although it has a place.
void fw_describe_job(const fw_schedule *schedule, fw_job *job, fw_value value, bool defines);

bool fw_has_check(const fw_job *job);

// Whether it may raise for some values of its operands.
bool fw_may_raise(const fw_job *job);

// The number of the job after the last that can fail. Only generated kernels without checks cannot.
uint32_t fw_end_of_risks(const fw_schedule *schedule);

void fw_list_jobs(fw_schedule *schedule);
void fw_update_in_place(fw_schedule *schedule);
void fw_order_jobs(fw_schedule *schedule);
void fw_keep_journal(fw_schedule *schedule);
void fw_fuse_jobs(fw_schedule *schedule);
void fw_attach_epilogues(fw_schedule *schedule);

// What the search for siblings keeps from one job to the next.
typedef struct {
    fw_ids *groups_by_operand; // For each value, the groups of the matmuls that have it on their left.
    uint32_t *first_readers;   // For each buffer, a job's number, or FW_NONE.
} fw_sibling_search;

fw_sibling_search fw_start_sibling_search(const fw_schedule *schedule);

// If the job is a matmul, adds it to a group of siblings from `earliest` on, and returns that group. FW_NONE
// means that it starts the next group.
uint32_t fw_join_siblings(fw_schedule *schedule, const fw_sibling_search *search, const fw_job *job,
                          uint32_t earliest);

// Whether a job may leave the kernel that it would otherwise be in, for the epilogue of a group's matmuls.
bool fw_may_enter_epilogue(const fw_schedule *schedule, const fw_group *group, const fw_job *job);

// Whether the members of a group can be the epilogue of its matmuls, and the target accepts. Sets its span.
bool fw_settle_epilogue(const fw_schedule *schedule, fw_group *group);

// Whether the job is a matmul to which its target would attach a kernel.
bool fw_accepts_epilogue_kernel(const fw_schedule *schedule, const fw_job *routine);

// Whether it takes less time than its launch.
static inline bool fw_is_small(const fw_schedule *schedule, const fw_job *job) {
    return job->kind == FW_JOB_STORE && fw_dims_hint(schedule->algebra, job->domain) <=
                                            schedule->settings->traits[job->node->device]->small_kernel;
}

// An expression of a member's job, at the group's point. Index operands keep their variables.
fw_expr fw_member_expr(fw_algebra *algebra, const fw_member *member, fw_expr expr);

// Where a kernel reduces across memory, its row `i0` is a run and a place across it. This gives an expression
// with `i0` for the run and `i2` for the place. Equal addresses then look alike, as they need not with
// divisions.
fw_expr fw_split_row(fw_algebra *algebra, const fw_group *group, fw_expr expr);

// The loops of a kernel. Variable n of the members' indices is the position in loop n.
typedef struct {
    fw_dims extents;
    uint32_t outer_count, vector_loop, colliding;
    fw_member *members;
    bool is_in_order; // The loops visit the points in the order of the group's positions.
} fw_nest;

fw_nest fw_choose_loops(const fw_schedule *schedule, const fw_group *group);

#endif

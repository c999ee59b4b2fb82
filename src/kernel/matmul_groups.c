// Proposes to the target the parts of a matmul group (see graph/matmul_group.h) that depend on the order of
// jobs: siblings, and a kernel as the epilogue.
#include "kernel/stages.h"

enum { REACH = 4 }; // How many kernels a matmul may move past to meet its epilogue.

static bool is_matmul(const fw_job *job) {
    return job->kind == FW_JOB_ROUTINE && fw_is_product(job->node->op);
}

static fw_matmul_group matmuls_of(const fw_schedule *schedule, const fw_group *group) {
    fw_matmul_group matmuls = fw_matmul_group_of(schedule->graph, group->routines.at[0]->node);
    for (uint32_t n = 1; n < group->routines.count; n++) {
        fw_add_sibling(&matmuls, group->routines.at[n]->node);
    }
    return matmuls;
}

static bool accepts_sibling(const fw_schedule *schedule, const fw_group *group, const fw_job *job) {
    fw_matmul_group proposed = matmuls_of(schedule, group);
    return fw_add_sibling(&proposed, job->node) && fw_propose_group(schedule->settings, &proposed);
}

uint32_t fw_join_siblings(fw_schedule *schedule, fw_ids *groups_by_operand, const fw_job *job,
                          uint32_t earliest) {
    if (!is_matmul(job)) {
        return FW_NONE;
    }
    fw_ids *known = &groups_by_operand[job->node->operands[0]];
    for (uint32_t n = known->count; n > 0 && known->at[n - 1] >= earliest; n--) {
        fw_group *group = &schedule->groups.at[known->at[n - 1]];
        if (accepts_sibling(schedule, group, job)) {
            FW_PUSH(schedule->context, group->routines, job);
            return known->at[n - 1];
        }
    }
    FW_PUSH(schedule->context, *known, schedule->groups.count);
    return FW_NONE;
}

bool fw_accepts_epilogue_kernel(const fw_schedule *schedule, const fw_job *routine) {
    if (!is_matmul(routine)) {
        return false;
    }
    fw_matmul_group proposed = fw_matmul_group_of(schedule->graph, routine->node);
    proposed.epilogue.has_kernel = true;
    return fw_propose_group(schedule->settings, &proposed);
}

// Whether the members of a kernel read the matmul's result, each at its own point only, and store to nothing
// that the matmul uses. Other tiles of the matmul may be in the making while the kernel runs on one.
static bool reads_result_pointwise(fw_algebra *algebra, const fw_group *kernel, const fw_job *matmul) {
    uint32_t result = matmul->writes.at[0];
    bool reads_result = false;
    for (uint32_t n = 0; n < kernel->members.count; n++) {
        const fw_member *member = &kernel->members.at[n];
        const fw_job *job = member->job;
        if (job->kind != FW_JOB_STORE || job->writes.at[0] == result ||
            fw_ids_find(&matmul->reads, job->writes.at[0]) != FW_NONE) {
            return false;
        }
        for (const fw_part *part = job->parts.at; part < job->parts.at + job->parts.count; part++) {
            bool is_result = part->kind == FW_PART_LOAD && part->number == result;
            if (is_result && fw_member_expr(algebra, member, part->expr) != kernel->position) {
                return false;
            }
            reads_result |= is_result;
        }
    }
    return reads_result;
}

// Whether a kernel's points, in the order of its loops, are the elements of the matmul's dense result.
static bool has_points_of_result(const fw_schedule *schedule, const fw_group *kernel, const fw_job *matmul) {
    fw_algebra *algebra = schedule->algebra;
    fw_dims shape = matmul->node->shape;
    if (kernel->columns != FW_NONE || kernel->rows != fw_dims_product(algebra, shape)) {
        return false;
    }
    fw_dims index = fw_unflatten(algebra, kernel->position, shape, fw_row_major());
    if (fw_address(algebra, index, matmul->places[0].strides) != kernel->position) {
        return false;
    }
    fw_schedule briefly = *schedule;
    briefly.context = schedule->scratch;
    bool is_in_order = fw_choose_loops(&briefly, kernel).is_in_order;
    fw_scratch_clear(schedule->scratch);
    return is_in_order;
}

// Whether the matmul could just as well run after a kernel.
static bool may_move_past(const fw_group *kernel, const fw_job *matmul) {
    uint32_t result = matmul->writes.at[0];
    for (uint32_t n = 0; n < kernel->members.count; n++) {
        const fw_job *job = kernel->members.at[n].job;
        if (job->writes.at[0] == result || fw_ids_find(&job->reads, result) != FW_NONE ||
            fw_ids_find(&matmul->reads, job->writes.at[0]) != FW_NONE) {
            return false;
        }
    }
    return true;
}

// The first kernel that a group's matmuls cannot all move past, if that can be their epilogue.
static fw_group *find_epilogue(const fw_schedule *schedule, uint32_t number) {
    const fw_group *group = &schedule->groups.at[number];
    for (uint32_t n = number + 1; n < FW_MIN(number + 2 + REACH, schedule->groups.count); n++) {
        fw_group *kernel = &schedule->groups.at[n];
        if (kernel->routines.count) {
            return NULL;
        }
        bool may_move = true;
        for (uint32_t i = 0; i < group->routines.count; i++) {
            may_move = may_move && may_move_past(kernel, group->routines.at[i]);
        }
        bool fits = !may_move;
        for (uint32_t i = 0; i < group->routines.count; i++) {
            fits = fits && reads_result_pointwise(schedule->algebra, kernel, group->routines.at[i]) &&
                   has_points_of_result(schedule, kernel, group->routines.at[i]);
        }
        if (!may_move) {
            return fits ? kernel : NULL;
        }
    }
    return NULL;
}

void fw_attach_epilogues(fw_schedule *schedule) {
    for (uint32_t n = 0; n < schedule->groups.count; n++) {
        fw_group *group = &schedule->groups.at[n];
        if (!group->routines.count || group->members.count || !is_matmul(group->routines.at[0])) {
            continue;
        }
        fw_matmul_group proposed = matmuls_of(schedule, group);
        proposed.epilogue.has_kernel = true;
        fw_group *epilogue =
            fw_propose_group(schedule->settings, &proposed) ? find_epilogue(schedule, n) : NULL;
        if (epilogue) {
            epilogue->routines = group->routines;
            *group = (fw_group){0};
        }
    }
}

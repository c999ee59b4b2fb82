// Proposes to the target the parts of a matmul group (see graph/matmul_group.h) that depend on the order of
// jobs: siblings, and a kernel as the epilogue.
#include "kernel/stages.h"

enum { REACH = 4 }; // How many kernels a matmul may move past to meet its epilogue.
enum { LONGEST_SPAN = 256, SPAN_STEP = 16 };
enum { LONGEST_STEP = 16 }; // From one element that an epilogue stores to the next.

static bool is_matmul(const fw_job *job) {
    return job->kind == FW_JOB_ROUTINE && fw_is_product(job->node->op);
}

fw_matmul_group fw_matmuls_of(const fw_schedule *schedule, const fw_group *group) {
    fw_matmul_group matmuls = fw_matmul_group_of(schedule->graph, group->routines.at[0]->node);
    for (uint32_t n = 1; n < group->routines.count; n++) {
        fw_add_sibling(&matmuls, group->routines.at[n]->node);
    }
    if (group->members.count) {
        matmuls.epilogue.has_kernel = true;
        matmuls.epilogue.span = group->span;
        matmuls.epilogue.has_runs = group->has_runs;
    }
    return matmuls;
}

static bool accepts_a_kernel(const fw_schedule *schedule, fw_matmul_group proposed) {
    proposed.epilogue.has_kernel = true;
    return fw_propose_group(schedule->settings, &proposed);
}

fw_sibling_search fw_start_sibling_search(const fw_schedule *schedule) {
    fw_sibling_search search = {FW_NEW(schedule->context, fw_ids, schedule->graph->nodes.count),
                                fw_ids_none(schedule->context, schedule->buffers.count)};
    for (uint32_t n = schedule->jobs.count; n-- > 0;) {
        const fw_ids *reads = &schedule->jobs.at[n].reads;
        for (uint32_t i = 0; i < reads->count; i++) {
            search.first_readers[reads->at[i]] = n;
        }
    }
    return search;
}

// A target may take siblings only for the sake of their epilogue, as with the two halves of a gated unit.
static bool accepts_sibling(const fw_schedule *schedule, const fw_sibling_search *search,
                            const fw_group *group, const fw_job *job) {
    fw_matmul_group proposed = fw_matmuls_of(schedule, group);
    if (group->members.count || !fw_add_sibling(&proposed, job->node)) {
        return false;
    }
    uint32_t reader = search->first_readers[job->writes.at[0]];
    bool share_a_reader = reader != FW_NONE && fw_is_generated(&schedule->jobs.at[reader]) &&
                          reader == search->first_readers[group->routines.at[0]->writes.at[0]];
    return fw_propose_group(schedule->settings, &proposed) ||
           (share_a_reader && fw_is_enabled(schedule->settings, "siblings") &&
            accepts_a_kernel(schedule, proposed));
}

uint32_t fw_join_siblings(fw_schedule *schedule, const fw_sibling_search *search, const fw_job *job,
                          uint32_t earliest) {
    if (!is_matmul(job)) {
        return FW_NONE;
    }
    fw_ids *known = &search->groups_by_operand[job->node->operands[0]];
    for (uint32_t n = known->count; n > 0 && known->at[n - 1] >= earliest; n--) {
        fw_group *group = &schedule->groups.at[known->at[n - 1]];
        if (accepts_sibling(schedule, search, group, job)) {
            FW_PUSH(schedule->context, group->routines, job);
            return known->at[n - 1];
        }
    }
    FW_PUSH(schedule->context, *known, schedule->groups.count);
    return FW_NONE;
}

bool fw_accepts_epilogue_kernel(const fw_schedule *schedule, const fw_job *routine) {
    return is_matmul(routine) &&
           accepts_a_kernel(schedule, fw_matmul_group_of(schedule->graph, routine->node));
}

// Tensor cores hide the epilogue's time. But a wider value than the result would cost more to store and to
// load again than it saves, where the next kernel could have kept it in registers.
bool fw_may_enter_epilogue(const fw_schedule *schedule, const fw_group *group, const fw_job *job) {
    if (!group->routines.count || !is_matmul(group->routines.at[0])) {
        return false;
    }
    const fw_node *matmul = group->routines.at[0]->node;
    const fw_buffer *written = &schedule->buffers.at[job->writes.at[0]];
    bool is_wide =
        job->kind == FW_JOB_STORE && written->kind == FW_BUFFER_TEMPORARY &&
        fw_dtype_bytes(written->node->dtype) > fw_dtype_bytes(matmul->dtype) &&
        fw_dims_product(schedule->algebra, job->domain) == fw_dims_product(schedule->algebra, matmul->shape);
    return schedule->settings->traits[matmul->device]->tensor_cores && job->node->device == matmul->device &&
           !is_wide && accepts_a_kernel(schedule, fw_matmuls_of(schedule, group));
}

// The number of a kernel's point, when its loops run in order.
static fw_expr point_of(fw_algebra *algebra, const fw_group *kernel) {
    fw_expr row = fw_expr_variable(algebra, 0, kernel->rows);
    return kernel->columns == FW_NONE ? row
                                      : fw_expr_add(algebra, fw_expr_mul(algebra, row, kernel->columns),
                                                    fw_expr_variable(algebra, 1, kernel->columns));
}

// Whether a kernel has a point for each element of the dense result, and stores to nothing that the matmul
// uses. Other tiles of the matmul may be in the making while the kernel runs on one.
static bool suits_result(fw_algebra *algebra, const fw_group *kernel, const fw_job *matmul) {
    fw_dims shape = matmul->node->shape;
    fw_expr point = point_of(algebra, kernel);
    bool suits = fw_expr_mul(algebra, kernel->rows, kernel->columns == FW_NONE ? FW_ONE : kernel->columns) ==
                     fw_dims_product(algebra, shape) &&
                 fw_expr_add(algebra, matmul->places[0].offset,
                             fw_address(algebra, fw_unflatten(algebra, point, shape, fw_row_major()),
                                        matmul->places[0].strides)) == point;
    bool reads_result = false;
    for (uint32_t n = 0; suits && n < kernel->members.count; n++) {
        const fw_job *job = kernel->members.at[n].job;
        uint32_t written = job->writes.at[0];
        suits = (job->kind != FW_JOB_SCATTER || job->node->is_piece) && !job->colliding &&
                !fw_is_ragged(job) && written != matmul->writes.at[0] &&
                fw_ids_find(&matmul->reads, written) == FW_NONE;
        reads_result |= fw_ids_find(&job->reads, matmul->writes.at[0]) != FW_NONE;
    }
    return suits && reads_result;
}

// Whether each point reads the result only within its own span, if the rows are cut into spans of this
// length.
static bool stays_within(fw_algebra *algebra, const fw_group *kernel, const fw_job *matmul, int64_t length) {
    fw_expr span = fw_expr_int(algebra, length);
    fw_dims shape = matmul->node->shape;
    if (fw_expr_exact_div(algebra, shape.at[shape.rank - 1], span) == FW_NONE ||
        (kernel->columns != FW_NONE && fw_expr_mod(algebra, span, kernel->columns) != FW_ZERO)) {
        return false;
    }
    fw_expr own = fw_expr_div(algebra, point_of(algebra, kernel), span);
    for (const fw_member *member = kernel->members.at; member < kernel->members.at + kernel->members.count;
         member++) {
        const fw_job *job = member->job;
        for (const fw_part *part = job->parts.at; part < job->parts.at + job->parts.count; part++) {
            if (part->kind == FW_PART_LOAD && part->number == matmul->writes.at[0] &&
                fw_expr_div(algebra, fw_member_expr(algebra, member, part->expr), span) != own) {
                return false;
            }
        }
    }
    return true;
}

static bool runs_in_order(const fw_schedule *schedule, const fw_group *kernel) {
    fw_schedule briefly = *schedule;
    briefly.context = schedule->scratch;
    fw_nest nest = fw_choose_loops(&briefly, kernel);
    fw_scratch_clear(schedule->scratch);
    return nest.is_in_order &&
           nest.vector_loop + 1 == (kernel->has_runs ? nest.outer_count : (uint32_t)nest.extents.rank);
}

// Whether the first two points of a kernel meet a buffer far apart.
static bool jumps(fw_algebra *algebra, const fw_member *member, fw_expr address) {
    fw_expr places[2];
    for (int point = 0; point < 2; point++) {
        fw_expr index[] = {fw_expr_int(algebra, point)};
        places[point] = fw_expr_substitute(algebra, fw_member_expr(algebra, member, address), index, 1);
    }
    fw_expr step = fw_expr_sub(algebra, places[1], places[0]);
    return !fw_expr_variables(algebra, step) && fw_expr_hint(algebra, step) > LONGEST_STEP;
}

// A large kernel that transposes is several times quicker alone, where it moves tiles.
static bool transposes(const fw_schedule *schedule, const fw_group *group) {
    const fw_traits *traits = schedule->settings->traits[group->routines.at[0]->node->device];
    if (!traits->tensor_cores || group->columns != FW_NONE ||
        fw_expr_hint(schedule->algebra, group->rows) <= traits->small_kernel ||
        group->routines.at[0]->node->shape.at[group->routines.at[0]->node->shape.rank - 1] == FW_ONE) {
        return false;
    }
    bool does = false;
    for (const fw_member *member = group->members.at; member < group->members.at + group->members.count;
         member++) {
        does = does || jumps(schedule->algebra, member, member->job->address);
    }
    return does;
}

static bool has_span(const fw_schedule *schedule, const fw_group *group) {
    bool stays = true;
    for (uint32_t n = 0; stays && n < group->routines.count; n++) {
        stays = stays_within(schedule->algebra, group, group->routines.at[n], group->span);
    }
    return stays;
}

// Whether a member with a point for each element waits for a value of its whole run.
static bool takes_two_passes(fw_algebra *algebra, const fw_group *kernel) {
    const fw_member *end = kernel->members.at + kernel->members.count;
    for (const fw_member *writer = kernel->members.at; writer < end; writer++) {
        bool is_of_run = writer->job->kind == FW_JOB_REDUCE ||
                         fw_dims_product(algebra, writer->job->domain) == kernel->rows;
        for (const fw_member *reader = writer + 1; is_of_run && reader < end; reader++) {
            if (fw_dims_product(algebra, reader->job->domain) != kernel->rows &&
                fw_ids_find(&reader->job->reads, writer->job->writes.at[0]) != FW_NONE) {
                return true;
            }
        }
    }
    return false;
}

// Whether each row of a kernel is a run of one column of the result, as `fw_epilogue` describes it.
static bool reads_runs(fw_algebra *algebra, const fw_group *kernel, const fw_job *matmul) {
    fw_dims shape = matmul->node->shape;
    fw_expr width = shape.at[shape.rank - 1];
    fw_expr length = fw_expr_int(algebra, FW_RUN_ROWS);
    // A convolution's tiles go on from one image into the next, but a matmul's end with its batch.
    bool crosses_batches = shape.rank == 3 && shape.at[0] != FW_ONE &&
                           fw_expr_exact_div(algebra, shape.at[1], length) == FW_NONE;
    if (kernel->columns != length || !fw_expr_is_int(algebra, width, NULL) || width == FW_ONE ||
        crosses_batches) {
        return false;
    }
    fw_expr run = fw_expr_variable(algebra, 0, fw_expr_div(algebra, kernel->rows, width));
    fw_expr first = fw_expr_add(algebra, fw_expr_mul(algebra, run, fw_expr_mul(algebra, length, width)),
                                fw_expr_variable(algebra, 2, width));
    fw_expr own =
        fw_expr_add(algebra, first, fw_expr_mul(algebra, fw_expr_variable(algebra, 1, length), width));
    for (const fw_member *member = kernel->members.at; member < kernel->members.at + kernel->members.count;
         member++) {
        const fw_job *job = member->job;
        for (const fw_part *part = job->parts.at; part < job->parts.at + job->parts.count; part++) {
            bool is_result = part->kind == FW_PART_LOAD && part->number == matmul->writes.at[0];
            fw_expr address =
                is_result ? fw_split_row(algebra, kernel, fw_member_expr(algebra, member, part->expr)) : own;
            if (address != own && address != first) {
                return false;
            }
        }
    }
    return fw_split_row(algebra, kernel, kernel->position) == own;
}

static bool settle_runs(const fw_schedule *schedule, fw_group *group) {
    for (uint32_t n = 0; n < group->routines.count; n++) {
        if (!reads_runs(schedule->algebra, group, group->routines.at[n])) {
            return false;
        }
    }
    group->span = 1;
    group->has_runs = true;
    fw_matmul_group proposed = fw_matmuls_of(schedule, group);
    group->has_runs = !takes_two_passes(schedule->algebra, group) &&
                      fw_propose_group(schedule->settings, &proposed) && runs_in_order(schedule, group);
    return group->has_runs;
}

bool fw_settle_epilogue(const fw_schedule *schedule, fw_group *group) {
    int64_t reduced = 1;
    bool suits = group->columns == FW_NONE ||
                 (fw_expr_is_int(schedule->algebra, group->columns, &reduced) && reduced > 1);
    for (uint32_t n = 0; suits && n < group->routines.count; n++) {
        suits = suits_result(schedule->algebra, group, group->routines.at[n]);
    }
    group->has_runs = false;
    if (suits && settle_runs(schedule, group)) {
        return true;
    }
    // A target that declines one span declines the longer ones.
    for (group->span = reduced; suits && group->span <= LONGEST_SPAN;
         group->span += group->span < SPAN_STEP ? group->span : SPAN_STEP) {
        fw_matmul_group proposed = fw_matmuls_of(schedule, group);
        suits = fw_propose_group(schedule->settings, &proposed);
        if (suits && has_span(schedule, group)) {
            return !transposes(schedule, group) && runs_in_order(schedule, group);
        }
    }
    return false;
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

// The number of the first kernel that a group's matmuls cannot all move past, or FW_NONE.
static uint32_t find_reader(const fw_schedule *schedule, uint32_t number) {
    const fw_group *group = &schedule->groups.at[number];
    for (uint32_t n = number + 1; n < FW_MIN(number + 2 + REACH, schedule->groups.count); n++) {
        const fw_group *kernel = &schedule->groups.at[n];
        if (kernel->routines.count) {
            break;
        }
        for (uint32_t i = 0; i < group->routines.count; i++) {
            if (!may_move_past(kernel, group->routines.at[i])) {
                return n;
            }
        }
    }
    return FW_NONE;
}

// A matmul that has no epilogue yet may move down to a whole kernel.
void fw_attach_epilogues(fw_schedule *schedule) {
    for (uint32_t n = 0; n < schedule->groups.count; n++) {
        fw_group *group = &schedule->groups.at[n];
        if (!group->routines.count || group->members.count || !is_matmul(group->routines.at[0])) {
            continue;
        }
        uint32_t reader = find_reader(schedule, n);
        if (reader != FW_NONE) {
            fw_group both = schedule->groups.at[reader];
            both.routines = group->routines;
            if (fw_settle_epilogue(schedule, &both)) {
                schedule->groups.at[reader] = both;
                *group = (fw_group){0};
            }
        }
    }
}

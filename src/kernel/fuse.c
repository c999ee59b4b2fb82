// Groups jobs into kernels.
//
// A kernel runs over rows, and over columns too if it reduces. A job may join one that comes no earlier than
// what it depends on, if it has as many points as the kernel or as its rows, and meets every buffer that the
// kernel writes at the very same element. It may join the epilogue of a matmul on the same terms.
//
// A training step ends in the same few jobs for each of hundreds of weights: a strand. None of them writes an
// input before all that can fail has run. A GPU takes the strands of several weights of one size as a batch.
#include "graph/build.h"
#include "kernel/stages.h"

enum {
    MAX_PARTS = 1200,
    MAX_BUFFERS = 48,
    MAX_MEMBERS = 48,
    SHARING_REACH = 4,
    MAX_MERGED = 16,
    MOST_REPEATS = 16,
    MAX_MERGED_PARTS = 160,
    MAX_MERGED_SCATTER = 1024
};

// A batch has room for this many times a kernel's parts, members and buffers.
enum { MOST_STRANDS = 12, ROOM_IN_A_BATCH = 4 };

fw_expr fw_member_expr(fw_algebra *algebra, const fw_member *member, fw_expr expr) {
    return fw_expr_substitute(algebra, expr, member->index.at, (uint32_t)member->index.rank);
}

fw_expr fw_split_row(fw_algebra *algebra, const fw_group *group, fw_expr expr) {
    fw_expr width = FW_ONE;
    fw_expr rest = FW_NONE;
    bool is_linear = group->columns != FW_NONE && fw_expr_linear(algebra, group->position, 1, &width, &rest);
    fw_expr runs = is_linear && width != FW_ONE ? fw_expr_exact_div(algebra, group->rows, width) : FW_NONE;
    if (runs == FW_NONE) {
        return expr;
    }
    fw_expr row = fw_expr_add(algebra, fw_expr_mul(algebra, fw_expr_variable(algebra, 0, runs), width),
                              fw_expr_variable(algebra, 2, width));
    return fw_expr_substitute(algebra, expr, &row, 1);
}

static bool has(const fw_ids *ids, uint32_t id) {
    return fw_ids_find(ids, id) != FW_NONE;
}

static bool is_in_place(const fw_job *job) {
    return has(&job->reads, job->writes.at[0]);
}

// Whether `reader` takes from `writer`'s buffer only the element that is written at the same point.
static bool reads_in_step(fw_algebra *algebra, const fw_group *group, const fw_member *reader,
                          const fw_member *writer) {
    const fw_job *job = reader->job;
    uint32_t buffer = writer->job->writes.at[0];
    if (!has(&job->reads, buffer)) {
        return true;
    }
    fw_expr written = fw_member_expr(algebra, writer, writer->job->address);
    for (uint32_t n = 0; n < job->parts.count; n++) {
        const fw_part *part = &job->parts.at[n];
        bool is_read = part->kind == FW_PART_LOAD && part->number == buffer;
        fw_expr read = is_read ? fw_member_expr(algebra, reader, part->expr) : written;
        if (read != written && fw_split_row(algebra, group, read) != fw_split_row(algebra, group, written)) {
            return false;
        }
    }
    return writer->job->kind != FW_JOB_SCATTER;
}

static bool gets_along(fw_algebra *algebra, const fw_group *group, const fw_member *member,
                       bool has_columns) {
    uint32_t written = member->job->writes.at[0];
    if (has_columns && is_in_place(member->job)) {
        return false;
    }
    for (uint32_t n = 0; n < group->members.count; n++) {
        const fw_member *other = &group->members.at[n];
        bool is_overwritten = has(&other->job->reads, written) || is_in_place(other->job);
        for (uint32_t later = n + 1; later < group->members.count; later++) {
            is_overwritten |= has(&other->job->reads, group->members.at[later].job->writes.at[0]);
        }
        if (other->job->writes.at[0] == written || (has_columns && is_overwritten) ||
            !reads_in_step(algebra, group, member, other) || !reads_in_step(algebra, group, other, member)) {
            return false;
        }
    }
    return true;
}

static fw_expr row_of(fw_algebra *algebra, const fw_group *group) {
    return fw_expr_variable(algebra, 0, group->rows);
}

// Sets the rows, columns and position that a reduction needs, and returns its index.
static fw_dims frame_reduction(fw_algebra *algebra, const fw_job *job, fw_group *group) {
    fw_dims kept = job->node->shape;
    fw_dims reduced = job->domain;
    for (int dim = 0; dim < kept.rank; dim++) {
        reduced.at[dim] =
            (fw_is_ragged(job) ? dim == 1 : job->node->reduced_dims >> dim & 1) ? reduced.at[dim] : FW_ONE;
    }
    group->rows = fw_dims_product(algebra, kept);
    group->columns = fw_dims_product(algebra, reduced);
    fw_dims index = fw_unflatten(algebra, row_of(algebra, group), kept, job->orders[0]);
    fw_dims along =
        fw_unflatten(algebra, fw_expr_variable(algebra, 1, group->columns), reduced, job->orders[0]);
    for (int dim = 0; dim < kept.rank; dim++) {
        index.at[dim] = fw_expr_add(algebra, index.at[dim], along.at[dim]);
    }
    group->position = fw_address(algebra, index, fw_dense_strides(algebra, job->domain, job->orders[0]));
    return index;
}

static void add_member(fw_context *context, fw_group *group, fw_member member) {
    FW_PUSH(context, group->members, member);
    group->part_count += member.job->parts.count;
    group->buffer_count += member.job->reads.count + 1;
}

static bool join_reduction(fw_schedule *schedule, fw_group *group, const fw_job *job) {
    fw_algebra *algebra = schedule->algebra;
    fw_group framed = *group;
    fw_member member = {job, frame_reduction(algebra, job, &framed)};
    if (fw_is_ragged(job) != fw_is_ragged(group->members.at[0].job)) {
        return false;
    }
    if (group->columns == FW_NONE) {
        if (fw_dims_product(algebra, job->domain) != group->rows) {
            return false;
        }
        framed.members.at =
            fw_duplicate(schedule->context, group->members.at, group->members.count, sizeof member);
        framed.members.capacity = group->members.count;
        for (uint32_t n = 0; n < group->members.count; n++) {
            framed.members.at[n].index =
                fw_dims_substitute(algebra, group->members.at[n].index, &framed.position, 1);
        }
    } else if (framed.rows != group->rows || framed.columns != group->columns ||
               framed.position != group->position) {
        return false;
    }
    if (!gets_along(algebra, &framed, &member, true)) {
        return false;
    }
    *group = framed;
    add_member(schedule->context, group, member);
    return true;
}

static bool updates_input(const fw_schedule *schedule, const fw_job *job) {
    return job->kind == FW_JOB_SCATTER && schedule->buffers.at[job->writes.at[0]].kind == FW_BUFFER_INPUT;
}

// A scatter that may collide would slow a kernel's other members, unless it takes less time than a launch.
static bool is_solitary(const fw_schedule *schedule, const fw_job *job) {
    int64_t longest = FW_MIN(schedule->settings->traits[job->node->device]->small_kernel, MAX_MERGED_SCATTER);
    return job->colliding &&
           (fw_dims_hint(schedule->algebra, job->domain) > longest || updates_input(schedule, job));
}

static bool has_collisions(const fw_group *group) {
    for (uint32_t n = 0; n < group->members.count; n++) {
        if (group->members.at[n].job->colliding) {
            return true;
        }
    }
    return false;
}

static bool join_members(fw_schedule *schedule, fw_group *group, const fw_job *job) {
    fw_algebra *algebra = schedule->algebra;
    const fw_job *first = group->members.at[0].job;
    bool has_columns = group->columns != FW_NONE;
    // A scatter that writes an input waits for its checks.
    bool runs_alone = is_solitary(schedule, job) || (job->colliding && has_columns) ||
                      (updates_input(schedule, job) && !updates_input(schedule, first));
    uint32_t room = group->strands > 1 ? ROOM_IN_A_BATCH : 1;
    if (is_solitary(schedule, first) || runs_alone || first->node->device != job->node->device ||
        group->part_count + job->parts.count > room * MAX_PARTS ||
        group->members.count == room * MAX_MEMBERS ||
        group->buffer_count + job->reads.count > room * 2 * MAX_BUFFERS) {
        return false;
    }
    if (job->kind == FW_JOB_REDUCE) {
        return !has_collisions(group) && join_reduction(schedule, group, job);
    }
    fw_expr points = fw_dims_product(algebra, job->domain);
    if (points != group->rows && (!has_columns || fw_is_ragged(first) ||
                                  points != fw_expr_mul(algebra, group->rows, group->columns))) {
        return false;
    }
    fw_expr position = points == group->rows ? row_of(algebra, group) : group->position;
    for (size_t n = 0; n < FW_COUNT(job->orders); n++) {
        fw_member member = {job, fw_unflatten(algebra, position, job->domain, job->orders[n])};
        if (gets_along(algebra, group, &member, has_columns)) {
            add_member(schedule->context, group, member);
            return true;
        }
    }
    return false;
}

static bool join(fw_schedule *schedule, fw_group *group, const fw_job *job) {
    return !group->routines.count && join_members(schedule, group, job);
}

// Makes a job the first member of a kernel. Unless it reduces, its points go in the order with this number.
static void start_members(fw_schedule *schedule, fw_group *group, const fw_job *job, size_t order) {
    fw_algebra *algebra = schedule->algebra;
    if (job->kind == FW_JOB_REDUCE) {
        add_member(schedule->context, group, (fw_member){job, frame_reduction(algebra, job, group)});
        return;
    }
    group->rows = fw_dims_product(algebra, job->domain);
    group->position = row_of(algebra, group);
    add_member(schedule->context, group,
               (fw_member){job, fw_unflatten(algebra, group->position, job->domain, job->orders[order])});
}

// The job joins a copy of the matmul's group, which replaces the group if its members are still an epilogue.
static bool join_epilogue(fw_schedule *schedule, fw_group *group, const fw_job *job) {
    if (!fw_may_enter_epilogue(schedule, group, job)) {
        return false;
    }
    for (size_t order = 0; order < (group->members.count ? 1 : FW_COUNT(job->orders)); order++) {
        fw_group grown = *group;
        if (!group->members.count) {
            start_members(schedule, &grown, job, order);
        } else if (!join_members(schedule, &grown, job)) {
            return false;
        }
        if (fw_settle_epilogue(schedule, &grown)) {
            *group = grown;
            return true;
        }
    }
    return false;
}

static bool are_independent(const fw_job *a, const fw_job *b) {
    return a->writes.at[0] != b->writes.at[0] && !has(&a->reads, b->writes.at[0]) &&
           !has(&b->reads, a->writes.at[0]);
}

// A launch costs more than repeating a small scatter. So one whose points divide a small kernel's may join it
// all the same, as the writing of a few keys to a cache joins the rotation of more queries. Several points
// then store one value to one element. The kernel must have no check, since a write to an input waits for
// those.
static bool join_repeated(fw_schedule *schedule, fw_group *group, const fw_job *job) {
    fw_algebra *algebra = schedule->algebra;
    const fw_traits *traits = schedule->settings->traits[job->node->device];
    fw_expr points = fw_dims_product(algebra, job->domain);
    int64_t repeats = 0;
    bool fits = traits->repeats_work && !job->node->combine && !job->colliding && !is_in_place(job) &&
                !group->routines.count && group->columns == FW_NONE && points != FW_ZERO &&
                fw_expr_hint(algebra, group->rows) <= traits->small_kernel &&
                group->part_count < MAX_MERGED_PARTS && group->members.count < MAX_MERGED &&
                job->parts.count < MAX_MERGED_PARTS && !fw_has_check(job);
    fw_expr ratio = fits ? fw_expr_exact_div(algebra, group->rows, points) : FW_NONE;
    fits = ratio != FW_NONE && fw_expr_is_int(algebra, ratio, &repeats) && repeats <= MOST_REPEATS;
    for (uint32_t n = 0; fits && n < group->members.count; n++) {
        const fw_job *other = group->members.at[n].job;
        fits = other->node->device == job->node->device && !other->colliding && are_independent(job, other) &&
               !fw_has_check(other);
    }
    if (fits) {
        fw_expr position = fw_expr_mod(algebra, row_of(algebra, group), points);
        add_member(schedule->context, group,
                   (fw_member){job, fw_unflatten(algebra, position, job->domain, job->orders[0])});
    }
    return fits;
}

static void start_group(fw_schedule *schedule, const fw_job *job) {
    fw_group group = {.columns = FW_NONE};
    if (fw_is_generated(job)) {
        start_members(schedule, &group, job, 0);
    } else {
        FW_PUSH(schedule->context, group.routines, job);
    }
    for (const fw_job *own = job->inlined.at; own < job->inlined.at + job->inlined.count; own++) {
        add_member(schedule->context, &group,
                   (fw_member){own, fw_dims_index(schedule->algebra, own->domain)});
    }
    FW_PUSH(schedule->context, schedule->groups, group);
}

static bool shares_a_read(const fw_group *group, const fw_job *job) {
    for (uint32_t n = 0; n < group->members.count; n++) {
        for (uint32_t i = 0; i < job->reads.count; i++) {
            if (has(&group->members.at[n].job->reads, job->reads.at[i])) {
                return true;
            }
        }
    }
    return false;
}

// A processor fetches ahead for only so many streams of memory, and a copy has no other work to share.
static bool is_one_copy_too_many(const fw_schedule *schedule, const fw_group *group, const fw_job *job) {
    uint32_t most = schedule->settings->traits[job->node->device]->most_copies;
    return most && job->parts.count == 1 && job->kind == FW_JOB_STORE && group->members.count >= most;
}

// A later stage of a long reduction has little to read, so those of several sums share their launch.
static bool joins_partials(const fw_schedule *schedule, const fw_job *job) {
    return job->node->op == FW_OP_REDUCE && job->kind == FW_JOB_REDUCE &&
           schedule->settings->traits[job->node->device]->many_partials &&
           fw_node_of(schedule->graph, fw_before_reshape(schedule->graph, job->node->operands[0]))->op ==
               FW_OP_REDUCE;
}

// Tries the last group that the job depends on, then recent ones that read what it reads, and for a small job
// the last small group of its size. A small scatter may also repeat itself in the very last group.
static uint32_t place_job(fw_schedule *schedule, fw_map *small_groups, const fw_job *job, uint32_t earliest,
                          bool depends) {
    uint32_t count = schedule->groups.count;
    if (fw_is_generated(job) && fw_is_enabled(schedule->settings, "fuse")) {
        if (depends && (join(schedule, &schedule->groups.at[earliest], job) ||
                        join_epilogue(schedule, &schedule->groups.at[earliest], job))) {
            return earliest;
        }
        for (uint32_t age = 1; age <= FW_MIN(count - earliest - depends, SHARING_REACH); age++) {
            uint32_t n = count - age;
            fw_group *group = &schedule->groups.at[n];
            if (shares_a_read(group, job) && !is_one_copy_too_many(schedule, group, job) &&
                (join(schedule, group, job) ||
                 (fw_is_training(schedule->settings) && join_epilogue(schedule, group, job)))) {
                return n;
            }
        }
        if (job->kind == FW_JOB_SCATTER && count > earliest + depends &&
            join_repeated(schedule, &FW_LAST(schedule->groups), job)) {
            return count - 1;
        }
        bool is_late_stage = joins_partials(schedule, job);
        if (fw_is_small(schedule, job) || (job->colliding && !is_solitary(schedule, job)) || is_late_stage) {
            fw_expr key[] = {fw_dims_product(schedule->algebra, job->domain),
                             is_late_stage ? fw_dims_product(schedule->algebra, job->node->shape) : FW_NONE};
            uint32_t *last = fw_map_slot(schedule->context, small_groups, key, sizeof key);
            if (*last != FW_NONE && *last >= earliest + depends &&
                schedule->groups.at[*last].part_count < MAX_MERGED_PARTS &&
                schedule->groups.at[*last].members.count < MAX_MERGED &&
                join(schedule, &schedule->groups.at[*last], job)) {
                return *last;
            }
            *last = count;
        }
    }
    start_group(schedule, job);
    return count;
}

// Goes on with a strand, in the last kernel that has used one of the job's operands. Or else starts one.
static uint32_t place_in_strand(fw_schedule *schedule, fw_map *batches, const fw_job *job, uint32_t earliest,
                                const uint32_t *after_use) {
    fw_expr points = fw_dims_product(schedule->algebra, job->domain);
    for (const uint32_t *read = job->reads.at; read < job->reads.at + job->reads.count; read++) {
        uint32_t after = after_use[*read];
        if (after > earliest && schedule->buffers.at[*read].elements == points &&
            join(schedule, &schedule->groups.at[after - 1], job)) {
            return after - 1;
        }
    }
    uint32_t key[] = {points, fw_dims_product(schedule->algebra, job->node->shape), job->kind,
                      job->node->device};
    uint32_t *last = fw_map_slot(schedule->context, batches, key, sizeof key);
    fw_group *batch = *last != FW_NONE && *last >= earliest ? &schedule->groups.at[*last] : NULL;
    bool is_worth_it = fw_expr_hint(schedule->algebra, points) == 1 ||
                       schedule->settings->traits[job->node->device]->repeats_work;
    if (batch && is_worth_it && batch->strands < MOST_STRANDS && join(schedule, batch, job)) {
        batch->strands++;
        return *last;
    }
    *last = schedule->groups.count;
    start_group(schedule, job);
    FW_LAST(schedule->groups).strands = 1;
    return *last;
}

void fw_fuse_jobs(fw_schedule *schedule) {
    // Each holds one more than a group's number, or 0.
    uint32_t *after_write = FW_NEW(schedule->context, uint32_t, schedule->buffers.count);
    uint32_t *after_use = FW_NEW(schedule->context, uint32_t, schedule->buffers.count);
    uint32_t *before_pieces = FW_NEW(schedule->context, uint32_t, schedule->buffers.count);
    uint32_t after_barrier = 0;
    uint32_t after_errors = 0;
    uint32_t passes = 0;
    fw_map small_groups = {0};
    fw_map batches = {0};
    uint32_t first_of_strands = schedule->settings->is_training_step ? fw_end_of_risks(schedule) : FW_NONE;
    fw_sibling_search siblings = fw_start_sibling_search(schedule);
    schedule->last_reads = FW_NEW(schedule->context, uint32_t, schedule->buffers.count);
    for (uint32_t n = 0; n < schedule->jobs.count; n++) {
        const fw_job *job = &schedule->jobs.at[n];
        // A piece of a concatenation need not wait for the other pieces.
        bool is_piece = job->kind == FW_JOB_SCATTER && job->node->is_piece;
        // What a backward pass recomputes would otherwise go back to a kernel of the forward pass, and be
        // kept.
        uint32_t origin = schedule->settings->is_training_step ? job->node->origin : FW_NONE;
        if (origin != FW_NONE && schedule->graph->origins.at[origin].passes > passes) {
            passes = schedule->graph->origins.at[origin].passes;
            after_barrier = schedule->groups.count;
        }
        uint32_t after = after_barrier;
        for (uint32_t i = 0; i < job->reads.count; i++) {
            after = FW_MAX(after, after_write[job->reads.at[i]]);
        }
        for (uint32_t i = 0; i < job->writes.count; i++) {
            after = FW_MAX(after, (is_piece ? before_pieces : after_use)[job->writes.at[i]]);
        }
        // A write that cannot be undone shares no kernel with a check, since that runs to its end.
        bool awaits_errors = job->is_final && job->node->device == FW_CPU && after_errors >= after;
        after = awaits_errors ? after_errors : after;
        bool depends = after && !awaits_errors;
        schedule->commit = n == first_of_strands ? schedule->groups.count : schedule->commit;
        uint32_t group = fw_join_siblings(schedule, &siblings, job, after);
        if (n >= first_of_strands && fw_is_enabled(schedule->settings, "fuse")) {
            // A reduction, such as a gradient's norm, may still join the kernel that makes its operand.
            bool is_free =
                job->kind == FW_JOB_REDUCE && schedule->buffers.at[job->writes.at[0]].kind != FW_BUFFER_INPUT;
            uint32_t earliest = FW_MAX(after, is_free ? 1 : schedule->commit + 1) - 1;
            group = place_in_strand(schedule, &batches, job, earliest, after_use);
        }
        group = group != FW_NONE ? group : place_job(schedule, &small_groups, job, after - depends, depends);
        for (uint32_t i = 0; i < job->reads.count; i++) {
            uint32_t buffer = job->reads.at[i];
            before_pieces[buffer] = after_use[buffer] = FW_MAX(after_use[buffer], group + 1);
            schedule->last_reads[buffer] = FW_MAX(schedule->last_reads[buffer], group);
        }
        for (uint32_t i = 0; i < job->writes.count; i++) {
            uint32_t buffer = job->writes.at[i];
            after_use[buffer] = after_write[buffer] = FW_MAX(after_use[buffer], group + 1);
            before_pieces[buffer] = is_piece ? before_pieces[buffer] : after_use[buffer];
            if (job->kind == FW_JOB_SCATTER) {
                schedule->last_reads[buffer] = FW_MAX(schedule->last_reads[buffer], group);
            }
        }
        after_barrier = fw_is_barrier(schedule, job) ? group + 1 : after_barrier;
        after_errors = fw_may_raise(job) ? FW_MAX(after_errors, group + 1) : after_errors;
    }
}

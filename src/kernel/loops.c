// Chooses the loops of a kernel. It starts with one over rows and one over columns, and splits a loop
// wherever an address divides its position. Dimensions that are neighbours in every buffer thus stay one
// loop.
#include "kernel/stages.h"

typedef struct {
    fw_algebra *algebra;
    fw_nest nest;
    uint32_t member_count;
    fw_ids exprs;     // Every address and index, in terms of the loops.
    fw_ids addresses; // Those of `exprs` that reach memory.
} nester;

// Variable n becomes `values[n]` everywhere.
static void substitute(nester *loops, const fw_expr *values, uint32_t count) {
    for (uint32_t n = 0; n < loops->exprs.count; n++) {
        loops->exprs.at[n] = fw_expr_substitute(loops->algebra, loops->exprs.at[n], values, count);
    }
    for (uint32_t n = 0; n < loops->member_count; n++) {
        fw_member *member = &loops->nest.members[n];
        member->index = fw_dims_substitute(loops->algebra, member->index, values, count);
    }
}

// The number of the loop whose position `expr` is, or FW_NONE.
static uint32_t loop_of(const fw_algebra *algebra, fw_expr expr) {
    const fw_atom *atom = fw_expr_atom(algebra, expr);
    return atom && atom->kind == FW_ATOM_VARIABLE && atom->number < FW_MAX_LOOPS ? atom->number : FW_NONE;
}

static bool divides_a_loop(const fw_atom *atom, void *state) {
    nester *loops = state;
    uint32_t loop = atom->kind == FW_ATOM_DIV || atom->kind == FW_ATOM_MOD
                        ? loop_of(loops->algebra, atom->left)
                        : FW_NONE;
    return loop != FW_NONE &&
           fw_expr_exact_div(loops->algebra, loops->nest.extents.at[loop], atom->right) != FW_NONE;
}

static void split_loop(nester *loops, uint32_t loop, fw_expr low) {
    fw_algebra *algebra = loops->algebra;
    fw_nest *nest = &loops->nest;
    fw_expr high = fw_expr_exact_div(algebra, nest->extents.at[loop], low);
    nest->extents = fw_dims_insert(algebra, fw_dims_with(nest->extents, (int)loop, low), (int)loop, high);
    nest->outer_count += loop < nest->outer_count;
    fw_dims index = fw_dims_index(algebra, nest->extents);
    fw_expr whole = fw_expr_add(algebra, fw_expr_mul(algebra, index.at[loop], low), index.at[loop + 1]);
    index = fw_dims_with(fw_dims_remove(index, (int)loop), (int)loop, whole);
    substitute(loops, index.at, (uint32_t)index.rank);
}

static void split_loops(nester *loops) {
    for (uint32_t n = 0; n < loops->exprs.count && loops->nest.extents.rank < FW_MAX_LOOPS;) {
        const fw_atom *atom = fw_expr_cost(loops->algebra, loops->exprs.at[n])
                                  ? fw_expr_find(loops->algebra, loops->exprs.at[n], divides_a_loop, loops)
                                  : NULL;
        if (atom) {
            split_loop(loops, loop_of(loops->algebra, atom->left), atom->right);
        }
        n = atom ? 0 : n + 1;
    }
}

static void collect(nester *loops, fw_context *context, const fw_member *member) {
    const fw_job *job = member->job;
    for (uint32_t n = 0; n <= job->parts.count; n++) {
        const fw_part *part = n < job->parts.count ? &job->parts.at[n] : NULL;
        if (!part || part->kind == FW_PART_LOAD || part->kind == FW_PART_INDEX) {
            fw_expr expr = fw_member_expr(loops->algebra, member, part ? part->expr : job->address);
            uint32_t position = fw_ids_include(context, &loops->exprs, expr);
            if (!part || part->kind == FW_PART_LOAD) {
                fw_ids_include(context, &loops->addresses, position);
            }
        }
    }
    for (int dim = 0; job->colliding && dim < member->index.rank; dim++) {
        fw_ids_include(context, &loops->exprs, member->index.at[dim]);
    }
}

// The cost of one point's memory accesses, with this as the vector loop.
static double vector_cost(const nester *loops, uint32_t loop, int lanes) {
    double cost = 1;
    for (uint32_t n = 0; n < loops->addresses.count; n++) {
        fw_expr step = FW_NONE;
        fw_expr rest = FW_NONE;
        fw_expr address = loops->exprs.at[loops->addresses.at[n]];
        bool is_linear = fw_expr_linear(loops->algebra, address, loop, &step, &rest);
        int64_t distance = is_linear ? fw_expr_hint(loops->algebra, step) : 16;
        if (step != FW_ONE && step != FW_ZERO) {
            cost += distance > 0 && distance < 16 ? 4 : 8;
        }
    }
    int64_t extent = FW_MAX(fw_expr_hint(loops->algebra, loops->nest.extents.at[loop]), 1);
    int64_t padded = (extent + lanes - 1) / lanes * lanes;
    return cost * (double)(padded + lanes - 1) / (double)extent;
}

// Moves the best loop for memory to the end of the outer or the inner ones.
static void choose_vector_loop(nester *loops, int lanes) {
    fw_nest *nest = &loops->nest;
    uint32_t count = (uint32_t)nest->extents.rank;
    uint32_t best = count - 1;
    double least = vector_cost(loops, best, lanes);
    for (uint32_t loop = best; loop-- > 0 && !nest->colliding;) {
        double cost = vector_cost(loops, loop, lanes);
        if (cost < 0.7 * least && nest->extents.at[loop] != FW_ONE) {
            best = loop;
            least = cost;
        }
    }
    nest->vector_loop = (best < nest->outer_count ? nest->outer_count : count) - 1;
    nest->is_in_order = best == nest->vector_loop;
    if (!nest->is_in_order) {
        fw_algebra *algebra = loops->algebra;
        fw_expr extent = nest->extents.at[best];
        nest->extents =
            fw_dims_insert(algebra, fw_dims_remove(nest->extents, (int)best), (int)nest->vector_loop, extent);
        fw_dims index = fw_dims_index(algebra, nest->extents);
        index = fw_dims_insert(algebra, fw_dims_remove(index, (int)nest->vector_loop), (int)best,
                               index.at[nest->vector_loop]);
        substitute(loops, index.at, count);
    }
}

fw_nest fw_choose_loops(const fw_schedule *schedule, const fw_group *group) {
    nester loops = {.algebra = schedule->algebra, .member_count = group->members.count};
    fw_nest *nest = &loops.nest;
    nest->extents = group->columns == FW_NONE ? FW_DIMS(group->rows) : FW_DIMS(group->rows, group->columns);
    nest->outer_count = 1;
    nest->members =
        fw_duplicate(schedule->context, group->members.at, group->members.count, sizeof(fw_member));
    for (uint32_t n = 0; n < group->members.count; n++) {
        collect(&loops, schedule->context, &nest->members[n]);
    }
    split_loops(&loops);
    const fw_member *first = &nest->members[0];
    for (int dim = 0; first->job->colliding && dim < first->index.rank; dim++) {
        if (fw_expr_cost(loops.algebra, first->index.at[dim]) || first->job->colliding >> dim & 1) {
            nest->colliding |= (uint32_t)fw_expr_variables(loops.algebra, first->index.at[dim]);
        }
    }
    choose_vector_loop(&loops, schedule->settings->traits[first->job->node->device]->lanes);
    return *nest;
}

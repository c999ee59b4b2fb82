// Chooses the loops of a kernel. It starts with one over rows and one over columns, and splits a loop
// wherever an address divides its position. Dimensions that are neighbours in every buffer thus stay one
// loop.
#include "kernel/stages.h"

enum { FAR_APART = 16, FEWEST_TILED_POINTS = 1 << 16, NARROWEST_BAND_BYTES = 128 };

typedef struct {
    fw_algebra *algebra;
    fw_nest nest;
    const fw_traits *traits;
    bool is_ragged; // Its one inner loop has bounds for each row.
    bool gathers;   // Lanes that share an index then do best as a loop of their own, however narrow.
    uint32_t member_count;
    fw_ids exprs;     // Every address and index, in terms of the loops.
    fw_ids addresses; // Those of `exprs` that reach memory,
    fw_ids wide;      // and those of them with elements of 64 bits.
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

// The loop whose position an atom divides, or FW_NONE, and into runs of what length. A position may have been
// halved first, as that of a complex number is.
static uint32_t divided_loop(fw_algebra *algebra, const fw_atom *atom, fw_expr *run) {
    if (atom->kind != FW_ATOM_DIV && atom->kind != FW_ATOM_MOD) {
        return FW_NONE;
    }
    const fw_atom *inner = fw_expr_atom(algebra, atom->left);
    bool is_halved = inner && inner->kind == FW_ATOM_DIV && inner->right == fw_expr_int(algebra, 2);
    *run = fw_expr_scale(algebra, atom->right, 1 + is_halved);
    return loop_of(algebra, is_halved ? inner->left : atom->left);
}

static bool divides_a_loop(const fw_atom *atom, void *state) {
    nester *loops = state;
    fw_expr length = FW_ONE;
    uint32_t loop = divided_loop(loops->algebra, atom, &length);
    int64_t run = INT64_MAX;
    fw_expr_is_int(loops->algebra, length, &run);
    bool is_too_narrow =
        !loops->gathers && loop + 1 == (uint32_t)loops->nest.extents.rank &&
        run < loops->traits->narrowest_loop && !(run & (run - 1)) &&
        fw_expr_hint(loops->algebra, loops->nest.extents.at[loop]) >= 4 * loops->traits->narrowest_loop;
    return loop != FW_NONE && (!loops->is_ragged || loop < loops->nest.outer_count) && !is_too_narrow &&
           fw_expr_exact_div(loops->algebra, loops->nest.extents.at[loop], length) != FW_NONE;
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
            fw_expr run = FW_ONE;
            uint32_t loop = divided_loop(loops->algebra, atom, &run);
            split_loop(loops, loop, run);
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
            loops->gathers |= fw_expr_variables(loops->algebra, expr) >> FW_FIRST_INDIRECT != 0;
            if (!part || part->kind == FW_PART_LOAD) {
                fw_ids_include(context, &loops->addresses, position);
                if (fw_dtype_bytes(part ? part->dtype : job->node->dtype) == 8) {
                    fw_ids_include(context, &loops->wide, position);
                }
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
        if (!is_linear || (step != FW_ONE && step != FW_ZERO)) {
            // A conversion that transposes had better do so on its narrower side.
            bool is_narrower = lanes > 1 && is_linear && !loops->gathers && loops->wide.count &&
                               fw_ids_find(&loops->wide, loops->addresses.at[n]) == FW_NONE;
            cost += (distance > 0 && distance < 16) || is_narrower ? 4 : 8;
        }
    }
    int64_t extent = FW_MAX(fw_expr_hint(loops->algebra, loops->nest.extents.at[loop]), 1);
    int64_t padded = (extent + lanes - 1) / lanes * lanes;
    // With lanes, starting a loop takes as long as a few vectors do, and so does joining them at its end.
    int overhead = (lanes - 1) * (loop < loops->nest.outer_count ? 4 : 12);
    return (cost * (double)(padded + lanes - 1) + overhead) / (double)extent;
}

// Only inward.
static void move_loop(nester *loops, uint32_t from, uint32_t to) {
    fw_algebra *algebra = loops->algebra;
    fw_dims *extents = &loops->nest.extents;
    if (from != to) {
        *extents = fw_dims_insert(algebra, fw_dims_remove(*extents, (int)from), (int)to, extents->at[from]);
        fw_dims index = fw_dims_index(algebra, *extents);
        index = fw_dims_insert(algebra, fw_dims_remove(index, (int)to), (int)from, index.at[to]);
        substitute(loops, index.at, (uint32_t)index.rank);
    }
}

// Moves the best loop for memory to the end of the outer or the inner ones.
static void choose_vector_loop(nester *loops) {
    int lanes = loops->traits->lanes;
    fw_nest *nest = &loops->nest;
    uint32_t count = (uint32_t)nest->extents.rank;
    uint32_t best = count - 1 - loops->is_ragged;
    double least = vector_cost(loops, best, lanes);
    for (uint32_t loop = best; loop-- > 0 && !nest->colliding;) {
        double cost = vector_cost(loops, loop, lanes);
        // The three colours of a pixel lie side by side, but are too few for a GPU's thread to move as one.
        int64_t extent = 0;
        bool is_scrap = lanes == 1 && fw_expr_is_int(loops->algebra, nest->extents.at[loop], &extent) &&
                        extent % 2 && extent < loops->traits->narrowest_loop;
        if (cost < 0.7 * least && nest->extents.at[loop] != FW_ONE && !is_scrap) {
            best = loop;
            least = cost;
        }
    }
    nest->vector_loop = (best < nest->outer_count ? nest->outer_count : count) - 1;
    nest->is_in_order = best == nest->vector_loop;
    move_loop(loops, best, nest->vector_loop);
}

// Whether an address falls as a loop goes on.
static bool falls(const nester *loops, fw_expr address, uint32_t loop) {
    fw_expr step = FW_NONE;
    fw_expr rest = FW_NONE;
    return fw_expr_linear(loops->algebra, address, loop, &step, &rest) &&
           fw_expr_hint(loops->algebra, step) < 0;
}

// A processor does not fetch ahead for rows that come last to first, and a late load costs more than a late
// store. So a copy that flips its rows reads them in order.
static void read_rows_in_order(nester *loops) {
    fw_nest *nest = &loops->nest;
    uint32_t loop = nest->vector_loop - 1;
    if (loops->traits->lanes > 1 && nest->vector_loop && (int)nest->outer_count == nest->extents.rank &&
        !nest->colliding && loops->addresses.count == 2 &&
        falls(loops, loops->exprs.at[loops->addresses.at[0]], loop)) {
        fw_dims index = fw_dims_index(loops->algebra, nest->extents);
        index.at[loop] = fw_expr_sub(
            loops->algebra, fw_expr_offset(loops->algebra, nest->extents.at[loop], -1), index.at[loop]);
        substitute(loops, index.at, (uint32_t)index.rank);
        nest->is_in_order = false;
    }
}

// The loops that the bounds of the segments vary with.
static uint64_t segment_loops(const nester *loops) {
    uint64_t found = 0;
    for (uint32_t n = 0; n < loops->member_count; n++) {
        const fw_member *member = &loops->nest.members[n];
        found |= fw_is_ragged(member->job) ? fw_expr_variables(loops->algebra, member->index.at[0]) : 0;
    }
    return found;
}

// Takes the last outer loop if the bounds stay the same along it, and else adds one with a single point.
static void choose_loop_within_segments(nester *loops) {
    fw_nest *nest = &loops->nest;
    uint32_t last = nest->outer_count - 1;
    if (segment_loops(loops) >> last & 1) {
        split_loop(loops, last++, FW_ONE);
    }
    nest->vector_loop = last;
}

// The loop in which an access that is scattered along the vector loop runs along memory, or FW_NONE.
static uint32_t transposed_loop(const nester *loops) {
    for (uint32_t n = 0; n < loops->addresses.count; n++) {
        fw_expr address = loops->exprs.at[loops->addresses.at[n]];
        fw_expr step = FW_NONE;
        fw_expr rest = FW_NONE;
        bool is_scattered = fw_expr_linear(loops->algebra, address, loops->nest.vector_loop, &step, &rest) &&
                            fw_expr_hint(loops->algebra, step) >= FAR_APART;
        for (uint32_t loop = 0; is_scattered && loop < loops->nest.vector_loop; loop++) {
            if (fw_expr_linear(loops->algebra, address, loop, &step, &rest) && step == FW_ONE) {
                return loop;
            }
        }
    }
    return FW_NONE;
}

// Goes through a transpose in small tiles, so that both sides use whole lines of memory.
static void tile_transpose(nester *loops, int element_bytes) {
    fw_nest *nest = &loops->nest;
    uint32_t across = (int)nest->outer_count == nest->extents.rank && !nest->colliding &&
                              nest->extents.rank + 2 <= FW_MAX_LOOPS
                          ? transposed_loop(loops)
                          : FW_NONE;
    fw_expr sides[2];
    for (int n = 0; across != FW_NONE && n < 2; n++) {
        sides[n] = fw_expr_int(loops->algebra, loops->traits->tile_bytes[n] / FW_MAX(element_bytes, 2));
        if (fw_expr_exact_div(loops->algebra, nest->extents.at[n ? nest->vector_loop : across], sides[n]) ==
            FW_NONE) {
            return;
        }
    }
    if (across != FW_NONE) {
        split_loop(loops, nest->vector_loop, sides[1]);
        split_loop(loops, across, sides[0]);
        nest->vector_loop += 2;
        move_loop(loops, across + 1, nest->vector_loop - 1);
        nest->is_in_order = false;
    }
}

// The bytes of the largest buffer whose rows are gathered.
static double gathered_bytes(const fw_schedule *schedule, const fw_group *group) {
    double most = 0;
    for (uint32_t n = 0; n < group->members.count; n++) {
        const fw_job *job = group->members.at[n].job;
        for (const fw_part *part = job->parts.at; part < job->parts.at + job->parts.count; part++) {
            if (part->kind == FW_PART_LOAD &&
                fw_expr_variables(schedule->algebra, part->expr) >> FW_FIRST_INDIRECT) {
                int64_t elements =
                    fw_expr_hint(schedule->algebra, schedule->buffers.at[part->number].elements);
                most = FW_MAX(most, (double)elements * fw_dtype_bytes(part->dtype));
            }
        }
    }
    return most;
}

// Joins all the segments for one band of columns before the next, if that band of the source stays in cache.
static void split_into_bands(nester *loops, double bytes, int element_bytes) {
    fw_nest *nest = &loops->nest;
    int64_t whole = 0;
    if (nest->vector_loop != 1 || !fw_expr_is_int(loops->algebra, nest->extents.at[1], &whole)) {
        return;
    }
    for (int64_t bands = 1; whole / bands * element_bytes >= NARROWEST_BAND_BYTES; bands++) {
        bool has_whole_lines =
            whole % bands == 0 && whole / bands * element_bytes % NARROWEST_BAND_BYTES == 0;
        if (bytes > (double)bands * (double)loops->traits->gather_cache || (bands > 1 && !has_whole_lines)) {
            continue;
        }
        if (bands > 1) {
            split_loop(loops, nest->vector_loop++, fw_expr_int(loops->algebra, whole / bands));
            move_loop(loops, 0, 1);
            nest->is_in_order = false;
        }
        return;
    }
}

fw_nest fw_choose_loops(const fw_schedule *schedule, const fw_group *group) {
    const fw_job *leader = group->members.at[0].job;
    if (group->routines.count && group->routines.at[0]->inlined.count) { // The routine sets each position.
        uint32_t rank = (uint32_t)leader->domain.rank;
        return (fw_nest){leader->domain, rank, rank - 1, .members = group->members.at, .is_in_order = true};
    }
    nester loops = {.algebra = schedule->algebra,
                    .traits = schedule->settings->traits[leader->node->device],
                    .is_ragged = fw_is_ragged(leader),
                    .member_count = group->members.count};
    fw_nest *nest = &loops.nest;
    nest->extents = group->columns == FW_NONE ? FW_DIMS(group->rows) : FW_DIMS(group->rows, group->columns);
    nest->outer_count = 1;
    nest->members =
        fw_duplicate(schedule->context, group->members.at, group->members.count, sizeof(fw_member));
    for (uint32_t n = 0; n < group->members.count; n++) {
        collect(&loops, schedule->context, &nest->members[n]);
    }
    split_loops(&loops);
    for (const fw_member *member = nest->members; member < nest->members + loops.member_count; member++) {
        for (int dim = 0; member->job->colliding && dim < member->index.rank; dim++) {
            if (fw_expr_cost(loops.algebra, member->index.at[dim]) || member->job->colliding >> dim & 1) {
                nest->colliding |= (uint32_t)fw_expr_variables(loops.algebra, member->index.at[dim]);
            }
        }
    }
    if (loops.is_ragged && loops.traits->widest_segment) {
        choose_loop_within_segments(&loops);
    } else {
        choose_vector_loop(&loops);
        read_rows_in_order(&loops);
    }
    if (fw_dims_hint(loops.algebra, nest->extents) >= FEWEST_TILED_POINTS && loops.traits->tile_bytes[0]) {
        tile_transpose(&loops, fw_dtype_bytes(leader->node->dtype));
    }
    if (loops.is_ragged && loops.traits->gather_cache) {
        split_into_bands(&loops, gathered_bytes(schedule, group), fw_dtype_bytes(leader->node->dtype));
    }
    return *nest;
}

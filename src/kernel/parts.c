// Expresses one element of a value as a list of parts: loads of stored values, and arithmetic on them. It
// recurses from the value to whatever has a place, carrying the index along. A view only changes that index,
// so views end here, as address arithmetic.
#include "graph/orders.h"
#include "kernel/stages.h"

typedef struct {
    const fw_schedule *schedule;
    fw_algebra *algebra;
    fw_job *job;
    fw_map known;
    uint32_t indirect_count;
} describer;

static uint32_t add_part(describer *describe, fw_part part) {
    FW_PUSH(describe->schedule->scratch, describe->job->parts, part);
    return describe->job->parts.count - 1;
}

static uint32_t element(describer *describe, fw_value value, const fw_dims *index);

// The map of a view or a scatter at this index. Its index operands start at `first`.
static fw_dims apply_map(describer *describe, const fw_node *node, uint32_t first, const fw_dims *index) {
    fw_expr values[FW_MAX_VARIABLES] = {0};
    for (int dim = 0; dim < index->rank; dim++) {
        values[dim] = index->at[dim];
    }
    for (uint32_t k = 0; first + k < node->operand_count; k++) {
        uint32_t source = element(describe, node->operands[first + k], index);
        uint32_t number = FW_FIRST_INDIRECT + describe->indirect_count++;
        fw_expr extent = fw_variable_extent(describe->algebra, node->map, FW_FIRST_INDIRECT + k);
        add_part(
            describe,
            (fw_part){.kind = FW_PART_INDIRECT, .number = number, .operand_count = 1, .operands = {source}});
        values[FW_FIRST_INDIRECT + k] = fw_expr_variable(describe->algebra, number, extent);
    }
    return fw_dims_substitute(describe->algebra, node->map, values, FW_MAX_VARIABLES);
}

static uint32_t compute(describer *describe, const fw_node *node, const fw_dims *index) {
    fw_part part = {.kind = FW_PART_CONSTANT, .dtype = node->dtype, .scalar = node->scalar};
    if (node->op == FW_OP_VIEW) {
        fw_dims source = apply_map(describe, node, 1, index);
        return element(describe, node->operands[0], &source);
    }
    if (node->op == FW_OP_NARROW) {
        return element(describe, node->operands[0], index);
    }
    if (node->op == FW_OP_IOTA) {
        part.kind = FW_PART_INDEX;
        part.expr = apply_map(describe, node, 0, index).at[0];
    } else if (fw_is_pointwise(node->op)) {
        part = (fw_part){.kind = FW_PART_APPLY,
                         .op = node->op,
                         .dtype = node->dtype,
                         .number = node->fault,
                         .operand_count = node->operand_count};
        part.origin = node->origin;
        for (uint32_t i = 0; i < node->operand_count; i++) {
            part.operands[i] = element(describe, node->operands[i], index);
        }
    }
    return add_part(describe, part);
}

static uint32_t element(describer *describe, fw_value value, const fw_dims *index) {
    const fw_schedule *schedule = describe->schedule;
    fw_expr key[1 + FW_MAX_RANK] = {value};
    for (int dim = 0; dim < index->rank; dim++) {
        key[1 + dim] = index->at[dim];
    }
    uint32_t *known = fw_map_slot(schedule->scratch, &describe->known, key, (1 + index->rank) * sizeof *key);
    const fw_place *place = &schedule->places[value];
    const fw_node *node = fw_node_of(schedule->graph, value);
    if (*known != FW_NONE) {
        return *known;
    }
    if (place->buffer == FW_NONE) {
        return *known = compute(describe, node, index);
    }
    fw_expr address =
        fw_expr_add(describe->algebra, place->offset, fw_address(describe->algebra, *index, place->strides));
    fw_ids_include(schedule->context, &describe->job->reads, place->buffer);
    return *known = add_part(describe, (fw_part){.kind = FW_PART_LOAD,
                                                 .dtype = node->dtype,
                                                 .number = place->buffer,
                                                 .expr = address});
}

// The order of the dimensions in the first address that depends on all of them, and on nothing else.
static fw_order reading_order(fw_algebra *algebra, const fw_job *job) {
    fw_order order = fw_row_major();
    for (uint32_t n = 0; n < job->parts.count; n++) {
        const fw_part *part = &job->parts.at[n];
        if (part->kind == FW_PART_LOAD && fw_order_of_address(algebra, part->expr, job->domain, &order)) {
            break;
        }
    }
    return order;
}

void fw_describe_job(const fw_schedule *schedule, fw_job *job, fw_value value, bool defines) {
    describer describe = {.schedule = schedule, .algebra = schedule->algebra, .job = job};
    const fw_node *node = fw_node_of(schedule->graph, value);
    fw_dims index = fw_dims_index(schedule->algebra, node->shape);
    job->domain = fw_is_ragged(job) ? fw_dims_with(node->shape, 0, job->node->shape.at[0]) : node->shape;
    job->value = defines ? compute(&describe, node, &index) : element(&describe, value, &index);
    job->orders[0] = job->orders[1] = reading_order(schedule->algebra, job);
    for (int n = 0; n < 2 && fw_is_ragged(job); n++) {
        fw_dims segment = FW_DIMS(fw_dims_index(schedule->algebra, job->domain).at[0]);
        job->bounds[n] = element(&describe, job->node->operands[1 + n], &segment);
        job->orders[n] = fw_row_major();
    }
    if (job->kind == FW_JOB_SCATTER) {
        const fw_place *place = &schedule->places[job->node - schedule->graph->nodes.at];
        fw_dims target = apply_map(&describe, job->node, 2, &index);
        job->address = fw_expr_add(schedule->algebra, place->offset,
                                   fw_address(schedule->algebra, target, place->strides));
        job->colliding = fw_colliding_dims(schedule->algebra, job->node, index);
    }
    FW_MOVE(schedule->context, job->parts);
    fw_scratch_clear(schedule->scratch);
}

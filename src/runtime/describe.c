// An account of a program for people, as JSON. python/fatwood/_run/plans.py reads it.
#include "graph/routine.h"
#include "runtime/compiled.h"

#include <inttypes.h>

typedef struct {
    fw_text *text;
    const fw_program *program;
    const fw_schedule *schedule;
    const int64_t *symbols;
} account;

static int64_t value_of(const account *a, fw_expr expr) {
    return fw_expr_evaluate(a->schedule->algebra, expr, a->symbols, NULL);
}

static double elements(const account *a, const fw_dims *dims) {
    double count = 1;
    for (int dim = 0; dim < dims->rank; dim++) {
        count *= (double)value_of(a, dims->at[dim]);
    }
    return count;
}

static const fw_node *operand(const account *a, const fw_node *node, int n) {
    return fw_node_of(a->schedule->graph, node->operands[n]);
}

static double routine_bytes(const account *a, const fw_node *node) {
    double bytes = elements(a, &node->shape) * fw_dtype_bytes(node->dtype);
    for (int n = 0; n < (int)node->operand_count; n++) {
        if (!fw_inlines_operand(node, (uint32_t)n)) {
            bytes += elements(a, &operand(a, node, n)->shape) * fw_dtype_bytes(operand(a, node, n)->dtype);
        }
    }
    return bytes;
}

// A kernel touches no more of a buffer than it has points, as when it looks up a few rows of a table.
static double kernel_bytes(const account *a, const fw_fused *fused) {
    double bytes = 0;
    for (uint32_t n = 0; n < fused->buffers.count; n++) {
        const fw_buffer *buffer = &a->schedule->buffers.at[fused->buffers.at[n]];
        bytes += FW_MIN((double)value_of(a, buffer->elements), elements(a, &fused->extents)) *
                 fw_dtype_bytes(buffer->node->dtype);
    }
    return bytes;
}

static void gather_origins(fw_context *context, fw_ids *origins, const fw_job *job) {
    for (uint32_t n = 0; n < job->parts.count; n++) {
        if (job->parts.at[n].kind == FW_PART_APPLY) {
            fw_ids_include(context, origins, job->parts.at[n].origin);
        }
    }
    fw_ids_include(context, origins, job->node->origin);
}

static void print_origins(const account *a, const fw_ids *origins) {
    const char *comma = "";
    for (uint32_t n = 0; n < origins->count; n++) {
        if (origins->at[n] != FW_NONE) {
            const fw_origin *origin = &a->schedule->graph->origins.at[origins->at[n]];
            fw_print(a->text, "%s[", comma);
            fw_print_quoted(a->text, origin->name);
            fw_print(a->text, ",");
            fw_print_quoted(a->text, origin->source);
            fw_print(a->text, "]");
            comma = ",";
        }
    }
}

static void print_step(const account *a, const fw_step *step) {
    fw_text *text = a->text;
    const fw_node *node = step->job->node;
    bool is_generated = fw_is_generated(step->job);
    double work = 0;
    double bytes = is_generated ? kernel_bytes(a, &step->fused) : 0;
    fw_ids origins = {0};
    for (uint32_t n = 0; n < step->group->routines.count; n++) {
        const fw_job *job = step->group->routines.at[n];
        work += fw_operations(&(fw_sized){a->schedule->graph, job->node, a->symbols});
        bytes += job->kind == FW_JOB_CALL ? 0 : routine_bytes(a, job->node);
        gather_origins(text->context, &origins, job);
    }
    for (uint32_t n = 0; n < step->group->members.count; n++) {
        gather_origins(text->context, &origins, step->group->members.at[n].job);
    }
    fw_print(text, "{\"routine\":\"%s\",\"kernel\":%d,\"device\":%u,\"dtype\":\"%s\",",
             is_generated ? "" : fw_op_describe(node->op)->name, (int)step->kernel, node->device,
             node->op == FW_OP_CALL ? "" : fw_dtype_name(node->dtype));
    fw_print(text, "\"operations\":%.0f,\"bytes\":%.0f,\"sizes\":[", work, bytes);
    const fw_dims *sizes = is_generated ? &step->fused.extents : &node->shape;
    for (int dim = 0; dim < sizes->rank; dim++) {
        fw_print(text, "%s%" PRId64, dim ? "," : "", value_of(a, sizes->at[dim]));
    }
    fw_print(text, "],\"origins\":[");
    print_origins(a, &origins);
    fw_print(text, "]}");
}

static void print_kernels(const account *a) {
    const fw_plan *plan = a->program->plan;
    const char *comma = "";
    for (uint32_t device = 0; device < plan->devices.count; device++) {
        const fw_loaded *loaded = &a->program->devices[device];
        const fw_workload *workload = &plan->devices.at[device].workload;
        for (uint32_t n = 0; n < workload->kernels.count; n++, comma = ",") {
            fw_listing listing = loaded->target->list(loaded->code, n, a->text->context);
            fw_print(a->text,
                     "%s{\"device\":%u,\"number\":%u,\"name\":\"%s\",\"address\":%" PRIuPTR
                     ",\"bytes\":%zu,\"code\":",
                     comma, plan->devices.at[device].device, n, workload->kernels.at[n]->name,
                     listing.address, listing.bytes);
            fw_print_quoted(a->text, listing.text);
            fw_print(a->text, "}");
        }
    }
}

// Each has its slot of the workspace or -1, its bytes, and its first and last step.
static void print_buffers(const account *a) {
    const fw_plan *plan = a->program->plan;
    uint32_t *lasts = fw_ids_none(a->text->context, a->schedule->buffers.count);
    const char *comma = "";
    for (uint32_t n = plan->steps.count; n-- > 0;) {
        const fw_step *step = &plan->steps.at[n];
        for (uint32_t i = 0; i < step->freed.count; i++) {
            lasts[step->freed.at[i]] = n;
        }
        for (uint32_t i = 0; i < step->allocated.count; i++, comma = ",") {
            const fw_buffer *buffer = &a->schedule->buffers.at[step->allocated.at[i]];
            fw_print(a->text, "%s{\"slot\":%d,\"bytes\":%" PRId64 ",\"first\":%u,\"last\":%u}", comma,
                     (int)plan->buffer_slots[step->allocated.at[i]],
                     value_of(a, buffer->elements) * fw_dtype_bytes(buffer->node->dtype), n,
                     FW_MIN(lasts[step->allocated.at[i]], plan->steps.count - 1));
        }
    }
}

void fw_program_print(fw_text *text, const fw_program *program, const int64_t *symbols) {
    const fw_plan *plan = program->plan;
    account a = {text, program, plan->schedule, symbols ? symbols : program->hints};
    fw_print(text, "{\"steps\":[");
    for (uint32_t n = 0; n < plan->steps.count; n++) {
        fw_print(text, "%s", n ? "," : "");
        print_step(&a, &plan->steps.at[n]);
    }
    fw_print(text, "],\"kernels\":[");
    print_kernels(&a);
    fw_print(text, "],\"buffers\":[");
    print_buffers(&a);
    fw_print(text, "]}");
}

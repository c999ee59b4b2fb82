// Finds the lowering of a call, applies it, and holds the results to what eager gives.
#include "aten/storage.h"

#include <string.h>

#define ONLY_ATENS "has more than 16 dimensions, or a type, layout or device that only ATen knows"
_Static_assert(FW_MAX_RANK == 16, "the message names the limit");

static const fw_rule *const families[] = {
#define X(family) fw_##family##_rules,
    FW_FAMILIES(X)
#undef X
};

static void for_each_name(void (*visit)(void *state, const fw_rule *rule, const char *name, size_t length),
                          void *state) {
    for (size_t n = 0; n < FW_COUNT(families); n++) {
        for (const fw_rule *rule = families[n]; rule->names; rule++) {
            for (const char *name = rule->names; *name; name += strspn(name, " ")) {
                size_t length = strcspn(name, " ");
                visit(state, rule, name, length);
                name += length;
            }
        }
    }
}

// An operator's name without an overload stands for the first one listed.
static void index_name(void *state, const fw_rule *rule, const char *name, size_t length) {
    fw_trace *trace = state;
    size_t lengths[] = {length, strcspn(name, ".")};
    for (size_t n = 0; n < FW_COUNT(lengths); n++) {
        uint32_t *number = fw_map_slot(trace->context, &trace->rule_numbers, name, lengths[n]);
        *number = FW_MIN(*number, trace->rules.count);
    }
    FW_PUSH(trace->context, trace->rules, rule);
}

void fw_index_rules(fw_trace *trace) {
    for_each_name(index_name, trace);
}

static void print_name(void *text, const fw_rule *rule, const char *name, size_t length) {
    (void)rule;
    fw_print(text, "%.*s\n", (int)length, name);
}

const char *fw_lowered_operators(fw_context *context) {
    fw_text text = {.context = context};
    for_each_name(print_name, &text);
    return fw_text_string(&text);
}

const fw_rule *fw_find_rule(const fw_trace *trace, const char *name) {
    uint32_t number = fw_map_find(&trace->rule_numbers, name, strlen(name));
    return number == FW_NONE ? NULL : trace->rules.at[number];
}

_Noreturn void fw_decline(fw_lowering *l, const char *reason) {
    fw_fail(l->trace->context, FW_ERROR_UNSUPPORTED, "%s", reason);
}

uint32_t fw_product_flags(const fw_lowering *l) {
    return (l->options->allow_tf32 && l->eager->has_tf32 ? FW_MATMUL_TF32 : 0) |
           (l->trace->is_backward ? FW_MATMUL_BACKWARD : 0);
}

void fw_note_quantized(fw_lowering *l, fw_value matrix, const fw_quantized *weight) {
    fw_trace *trace = l->trace;
    *fw_map_slot(trace->context, &trace->weight_numbers, &matrix, sizeof matrix) = trace->weights.count;
    FW_PUSH(trace->context, trace->weights, *weight);
}

const fw_quantized *fw_find_quantized(const fw_lowering *l, fw_value matrix) {
    uint32_t number = fw_map_find(&l->trace->weight_numbers, &matrix, sizeof matrix);
    return number == FW_NONE ? NULL : &l->trace->weights.at[number];
}

static fw_value conform(fw_lowering *l, fw_value value, const fw_meta *meta) {
    fw_graph *graph = l->graph;
    if (value == FW_NONE) {
        fw_decline(l, "one of its results has no lowering");
    }
    value = fw_transfer(graph, fw_narrow(graph, value, meta->dtype), meta->device);
    bool has_all =
        fw_dims_product(l->algebra, fw_shape_of(graph, value)) == fw_dims_product(l->algebra, meta->sizes);
    return (has_all ? fw_reshape : fw_broadcast)(graph, value, meta->sizes);
}

fw_value fw_lower_as(fw_lowering *l, const char *name, const fw_arg *args, uint32_t count,
                     const fw_meta *out) {
    const fw_rule *rule = fw_find_rule(l->trace, name);
    if (!rule) {
        fw_decline(l, "it has no lowering");
    }
    fw_aten_result expected = {.kind = FW_ARG_TENSOR, .meta = *out};
    fw_value results[4];
    fw_lowering inner = {.trace = l->trace,
                         .graph = l->graph,
                         .algebra = l->algebra,
                         .options = l->options,
                         .name = name,
                         .args = args,
                         .arg_count = count,
                         .expected = &expected,
                         .result_count = 1,
                         .out = out,
                         .device = out->device,
                         .eager = fw_eager_on(out->device),
                         .rule = rule,
                         .detail = rule->detail,
                         .results = results};
    return conform(l, rule->lower(&inner), out);
}

typedef struct {
    fw_lowering lowering;
    fw_aten_call *call;
    fw_route route;
} attempt;

static void require_plain_tensors(fw_lowering *l, const fw_arg *args, uint32_t count) {
    for (const fw_arg *arg = args; arg < args + count; arg++) {
        if (arg->kind == FW_ARG_LIST) {
            require_plain_tensors(l, arg->items, arg->count);
        } else if (arg->kind == FW_ARG_TENSOR && fw_tensor_meta(l->trace, arg->tensor)->dtype == FW_OPAQUE) {
            fw_decline(l, "an operand " ONLY_ATENS);
        }
    }
}

// Returns whether any result has elements.
static bool inspect_results(fw_lowering *l) {
    bool has_elements = l->result_count == 0;
    for (uint32_t n = l->result_count; n-- > 0;) {
        const fw_aten_result *result = &l->expected[n];
        bool is_known = result->kind != FW_ARG_SIZE;
        for (int dim = 0; dim < result->meta.sizes.rank; dim++) {
            is_known = is_known && !fw_is_unbound(l->trace, result->meta.sizes.at[dim]);
        }
        if (!is_known) {
            fw_decline(l, "the size of its result depends on data");
        }
        if (result->kind == FW_ARG_TENSOR && result->meta.dtype == FW_OPAQUE) {
            fw_decline(l, "its result " ONLY_ATENS);
        }
        if (result->kind == FW_ARG_TENSOR) {
            l->out = &result->meta;
            l->device = result->meta.device;
            l->eager = fw_eager_on(l->device);
            has_elements |= !fw_is_empty(result->meta.sizes);
        }
    }
    return has_elements;
}

// A lowering may set a few more than its call has.
static void clear_results(fw_lowering *l) {
    l->results = fw_ids_none(l->trace->context, l->result_count + 4);
}

static void conform_results(fw_lowering *l) {
    for (uint32_t n = 0; n < l->result_count; n++) {
        const fw_meta *meta = &l->expected[n].meta;
        if (l->expected[n].kind == FW_ARG_TENSOR) {
            l->results[n] = fw_is_empty(meta->sizes) ? fw_constant(l->graph, meta->dtype, meta->device,
                                                                   meta->sizes, (fw_scalar){0})
                                                     : conform(l, l->results[n], meta);
        }
    }
}

void fw_apply_rule(fw_lowering *l) {
    clear_results(l);
    l->results[0] = l->rule->lower(l);
    conform_results(l);
}

void fw_store_results(fw_lowering *l, fw_aten_result *results, bool may_be_hosts) {
    for (uint32_t n = 0; n < l->result_count; n++) {
        fw_aten_result *result = &results[n];
        if (result->kind == FW_ARG_TENSOR && result->tensor == FW_NONE) {
            result->tensor = fw_new_tensor(l->trace, &result->meta, l->results[n]);
            fw_storage *storage = fw_storage_of(l->trace, result->tensor);
            storage->hosts = may_be_hosts && storage->value == l->results[n] ? storage->value : FW_NONE;
        } else if (result->kind == FW_ARG_TENSOR) {
            fw_tensor_write(l->trace, result->tensor, l->results[n]);
        }
    }
}

static bool has_complex_tensor(const fw_trace *trace, const fw_arg *args, uint32_t count) {
    bool is_found = false;
    for (const fw_arg *arg = args; arg < args + count; arg++) {
        is_found |= arg->kind == FW_ARG_LIST
                        ? has_complex_tensor(trace, arg->items, arg->count)
                        : arg->kind == FW_ARG_TENSOR && fw_tensor_meta(trace, arg->tensor)->is_complex;
    }
    return is_found;
}

static const fw_rule *rule_of(fw_lowering *l) {
    bool is_complex = has_complex_tensor(l->trace, l->args, l->arg_count);
    for (uint32_t n = 0; n < l->result_count; n++) {
        is_complex |= l->expected[n].kind == FW_ARG_TENSOR && l->expected[n].meta.is_complex;
    }
    const fw_rule *rule =
        fw_find_rule(l->trace, is_complex ? fw_format(l->trace->context, "complex:%s", l->name) : l->name);
    if (!rule) {
        fw_decline(l, is_complex ? "it has no lowering for complex numbers" : "it has no lowering");
    }
    return rule;
}

static void lower(void *state) {
    attempt *trial = state;
    fw_lowering *l = &trial->lowering;
    fw_aten_call *call = trial->call;
    l->rule = rule_of(l);
    l->detail = l->rule->detail;
    require_plain_tensors(l, l->args, l->arg_count);
    bool has_elements = inspect_results(l);
    if (!l->out) {
        fw_decline(l, "it has no result");
    }
    clear_results(l);
    if (has_elements && call->generator) {
        l->generator = *call->generator;
        l->results[0] = fw_lower_draw(l);
        if (l->results[0] == FW_NONE) {
            fw_call_host(l->trace, call);
            trial->route = FW_ROUTE_LIBRARY;
            return;
        }
    } else if (has_elements && l->rule->offer) {
        l->rule->offer(l);
        trial->route = fw_lower_forms(l, call);
        return;
    } else if (has_elements) {
        l->results[0] = l->rule->lower(l);
    }
    conform_results(l);
    fw_store_results(l, call->results, false);
}

// From "aten.add_.Tensor" to "add.Tensor". Any other namespace stays in the name.
static const char *pure_name(fw_context *context, const fw_aten_call *call) {
    if (strncmp(call->name, "aten.", 5) != 0) {
        return call->name;
    }
    const char *name = call->name + 5;
    int length = (int)strcspn(name, ".");
    bool is_in_place = length > 1 && name[length - 1] == '_' && name[length - 2] != '_';
    return is_in_place ? fw_format(context, "%.*s%s", length - 1, name, name + length) : name;
}

fw_route fw_trace_call(fw_trace *trace, fw_aten_call *call) {
    fw_context *context = trace->context;
    fw_graph *graph = trace->graph;
    graph->origin = graph->origins.count;
    if (call->is_backward && !trace->is_backward) {
        FW_PUSH(context, trace->passes, graph->origin);
    }
    fw_context *lasting = fw_algebra_context(trace->algebra);
    FW_PUSH(context, graph->origins,
            (fw_origin){fw_format(lasting, "%s", call->name), fw_format(lasting, "%s", call->source),
                        call->checkpoint, trace->passes.count, call->is_backward});
    trace->is_backward = call->is_backward;
    attempt trial = {{.trace = trace,
                      .graph = graph,
                      .algebra = trace->algebra,
                      .options = &trace->options,
                      .name = pure_name(context, call),
                      .args = call->args,
                      .arg_count = call->arg_count,
                      .expected = call->results,
                      .result_count = call->result_count},
                     call,
                     FW_ROUTE_NATIVE};
    if (call->is_hosts) {
        fw_call_host(trace, call);
        return FW_ROUTE_HOST;
    }
    fw_error reason = {0};
    if (fw_attempt(context, lower, &trial, FW_ERROR_UNSUPPORTED, &reason)) {
        return trial.route;
    }
    if (!trace->options.allow_fallback) {
        fw_fail(context, FW_ERROR_UNSUPPORTED, "%s would fall back to ATen, since %s. It is called at %s",
                call->name, reason.message, call->source);
    }
    call->reason = fw_format(context, "%s", reason.message);
    fw_call_host(trace, call);
    return FW_ROUTE_FALLBACK;
}

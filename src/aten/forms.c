// Lowers a call in each of the forms that its rule offers, and joins them in a `choice` for each result.
// Which of them runs is decided later, by the target.
#include "aten/storage.h"

void fw_offer(fw_lowering *l, fw_form form) {
    if (form != FW_FORM_LIBRARY || l->options->allow_fallback) {
        l->choice.forms[l->choice.form_count++] = form;
    }
}

// Elsewhere a choice would only hide the result from the simplifier.
void fw_offer_guarded(fw_lowering *l) {
    l->choice.kind = FW_CHOICE_GUARD;
    l->choice.is_guarded = true;
    fw_offer(l, FW_FORM_PLAIN);
    if (l->options->is_guarded[l->device]) {
        fw_offer(l, FW_FORM_LIBRARY);
    }
}

// Only a step of the host can bind a stride that nothing else gives.
static bool has_unbound_strides(const fw_lowering *l) {
    for (uint32_t n = 0; n < l->result_count; n++) {
        for (int dim = 0; dim < l->expected[n].meta.strides.rank; dim++) {
            if (fw_is_unbound(l->trace, l->expected[n].meta.strides.at[dim])) {
                return true;
            }
        }
    }
    return false;
}

static void lower_form(void *l) {
    fw_apply_rule(l);
}

// Adds the forms that Fatwood computes itself to `choice`, but for those that decline the arguments.
static void lower_own_forms(fw_lowering *l, fw_choice *choice, fw_value **values, fw_error *reason) {
    for (uint32_t n = 0; n < l->choice.form_count; n++) {
        l->form = l->choice.forms[n];
        if (l->form != FW_FORM_LIBRARY &&
            fw_attempt(l->trace->context, lower_form, l, FW_ERROR_UNSUPPORTED, reason)) {
            values[choice->form_count] = l->results;
            choice->forms[choice->form_count++] = l->form;
        }
    }
}

static fw_value add_choice(fw_graph *graph, const fw_choice *choice, fw_value *const *values,
                           uint32_t result) {
    fw_value operands[FW_FORM_COUNT];
    for (uint32_t n = 0; n < choice->form_count; n++) {
        operands[n] = values[n][result];
    }
    const fw_node *first = fw_node_of(graph, values[0][result]);
    return fw_graph_add(graph, (fw_node){.op = FW_OP_CHOICE,
                                         .dtype = first->dtype,
                                         .device = first->device,
                                         .choice = graph->choices.count - 1,
                                         .shape = first->shape,
                                         .operand_count = choice->form_count,
                                         .operands = operands});
}

fw_route fw_lower_forms(fw_lowering *l, fw_aten_call *call) {
    fw_trace *trace = l->trace;
    bool has_library = fw_offers(&l->choice, FW_FORM_LIBRARY);
    if (has_library && has_unbound_strides(l)) {
        fw_call_host(trace, call);
        return FW_ROUTE_LIBRARY;
    }
    fw_choice choice = l->choice;
    choice.device = l->device;
    choice.dtype = l->out->dtype;
    choice.form_count = 0;
    fw_value *values[FW_FORM_COUNT];
    fw_error reason = {0};
    lower_own_forms(l, &choice, values, &reason);
    if (!choice.form_count && !has_library) {
        fw_decline(l, reason.message);
    }
    if (choice.form_count == 1 && !has_library) {
        l->results = values[0];
        fw_store_results(l, call->results, false);
        return FW_ROUTE_NATIVE;
    }
    if (!choice.form_count && reason.status) { // For a target that would have taken Fatwood's own form.
        fw_aten_call fallback = *call;
        fallback.id++;
        call->reason = fw_format(trace->context, "%s", reason.message);
        values[0] = fw_call_alternative(l, &fallback, false);
        choice.forms[choice.form_count++] = l->choice.forms[0];
    }
    if (has_library) {
        values[choice.form_count] = fw_call_alternative(l, call, l->image_args != 0);
        choice.forms[choice.form_count++] = FW_FORM_LIBRARY;
        call->dropped_arg = l->bias_arg;
        // After a call, draws count their offsets from a new reservation. Equal layers then share kernels.
        trace->is_reserving &= choice.kind == FW_CHOICE_MATMUL || choice.is_guarded;
    }
    FW_PUSH(trace->context, l->graph->choices, choice);
    l->results = fw_ids_none(trace->context, l->result_count);
    for (uint32_t n = 0; n < l->result_count; n++) {
        if (l->expected[n].kind == FW_ARG_TENSOR) {
            l->results[n] = add_choice(l->graph, &choice, values, n);
        }
    }
    fw_store_results(l, call->results, has_library && !l->image_args);
    return has_library ? FW_ROUTE_LIBRARY : FW_ROUTE_NATIVE;
}

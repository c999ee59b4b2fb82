// The state of a trace. Only this folder looks inside.
#ifndef FW_ATEN_STORAGE_H
#define FW_ATEN_STORAGE_H

#include "aten/lower.h"

// The memory that some tensors share. Its value is one dense tensor, which is flat unless its first tensor
// was dense.
typedef struct {
    fw_value value;
    fw_value hosts; // The input or result that is this memory, a choice that may become one, or FW_NONE.
    fw_dims strides;
    fw_order order;
    fw_expr offset; // Of its first element, as eager counts.
    fw_tensor first;
    bool is_written_late;
} fw_storage;

typedef struct {
    fw_meta meta;
    uint32_t storage;
} fw_traced;

struct fw_trace {
    fw_context *context;
    fw_algebra *algebra;
    fw_graph *graph;
    fw_trace_options options;
    FW_VECTOR(fw_storage) storages;
    FW_VECTOR(fw_traced) tensors;
    fw_bindings bound; // Every symbol that has a value so far.
    fw_map rule_numbers;
    FW_VECTOR(const fw_rule *) rules;
    fw_value seeds[FW_MAX_DEVICES];
    FW_VECTOR(fw_quantized) weights;
    fw_map weight_numbers; // By the value that each one is when decomposed.
    fw_graph *patterns;    // Of recognize.c, or NULL,
    fw_map formats;        // and what it has found for each.
    uint32_t key_count;
    // The key and the offset of a reservation that later draws may extend, as long as no other call can draw.
    bool is_reserving;
    fw_value reserved[2];
    bool is_backward; // Of the current call.
    fw_ids passes;    // The first origin of each backward pass.
};

static inline fw_storage *fw_storage_of(const fw_trace *trace, fw_tensor tensor) {
    return &trace->storages.at[trace->tensors.at[tensor].storage];
}

// Where a tensor lies in its storage's value.
fw_window fw_window_of(const fw_trace *trace, fw_tensor tensor);

// Notes where the symbols of a size or a tensor that are not yet bound can be read.
void fw_bind_size(fw_trace *trace, fw_bindings *bindings, fw_expr size, fw_binding place);
void fw_bind_meta(fw_trace *trace, fw_bindings *bindings, const fw_meta *meta, uint32_t source);
bool fw_is_unbound(const fw_trace *trace, fw_expr size);

void fw_index_rules(fw_trace *trace);
const fw_rule *fw_find_rule(const fw_trace *trace, const char *name); // NULL if there is none.

// Sets the lowering's `results`, in eager's types and sizes.
void fw_apply_rule(fw_lowering *l);

// Gives them to the call's tensors. With `may_be_hosts`, a step of the host may be chosen to make them.
void fw_store_results(fw_lowering *l, fw_aten_result *results, bool may_be_hosts);

// Both of those, for a rule that has offered several forms.
fw_route fw_lower_forms(fw_lowering *l, fw_aten_call *call);

// Makes a call a step of the host.
void fw_call_host(fw_trace *trace, const fw_aten_call *call);

// The same as one form of a choice: it changes no tensor, and returns the value of each result.
fw_value *fw_call_alternative(fw_lowering *l, const fw_aten_call *call, bool has_channels_last);

#endif

// Which values a forward pass saves for its backward pass. partition.c and recompute.c act on the answer.
#ifndef FW_PASSES_SAVING_H
#define FW_PASSES_SAVING_H

#include "passes/rewrite.h"

typedef struct {
    const fw_graph *joint;
    fw_context *context;
    uint32_t forward_outputs;
    bool *is_late;     // It cannot be known before the backward half runs.
    bool *in_forward;  // The forward half needs it,
    bool *in_backward; // and the backward half would, if nothing were saved.
    // An input that is overwritten, or flat, which a hook on saved tensors could make dense.
    bool *needs_copy;
    const bool *is_logits;
    bool *is_transient; // A checkpoint forbids saving it,
    bool *is_boundary;  // or it is a checkpoint's result, which is never recomputed.
    double price;       // Of one heavy operation, in the cut's units, or 0 if none is for sale.
    const fw_order *orders;
    fw_value *pins; // For each value, a pin of it that the forward half makes for a call.
    fw_partition result;
} fw_splitter;

fw_splitter fw_splitter_new(const fw_graph *joint, uint32_t forward_output_count);

// Fills in `result.saved`, and completes the marks of each half, whose roots the caller has set.
void fw_choose_saved(fw_splitter *split, double spared_memory);

// Whether the backward half may compute a value again at no price.
bool fw_is_recomputable(const fw_splitter *split, fw_value value);

// The value whose elements a pin holds, in its own shape or in order in another.
fw_value fw_exposed_by(const fw_graph *graph, const fw_node *pin);

// The input that a value is, if it stands for memory that the forward half saves as it is. The backward half
// then sees any write in between. Otherwise NULL.
const fw_input *fw_kept_input(const fw_graph *joint, fw_value value);

// Copies a value to `result.backward` after whatever it lacks, so that nothing is recomputed before it is
// needed.
void fw_copy_on_demand(const fw_splitter *split, fw_value root, fw_value *copies, fw_ids *stack);

#endif

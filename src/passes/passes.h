// Graph to graph. A pass leaves its argument as it is.
#ifndef FW_PASSES_PASSES_H
#define FW_PASSES_PASSES_H

#include "base/os.h"
#include "graph/graph.h"
#include "graph/traits.h"

typedef struct {
    const fw_traits *traits[FW_MAX_DEVICES]; // For each device that the graph uses.
    const char *disabled;                    // Names of optimizations to leave out, separated by commas.
    bool verify;                             // Check each IR after each stage.
    bool tunes;                              // A target may time its choices at their first run.
    bool is_split;                           // The graph is a forward or a backward half.
    bool allows_fp8;                         // For large matmuls.
    bool owns_weights;                       // Nothing else can write to them, so freezing may pack them.
    bool is_deterministic;                   // No result may depend on the order in which threads run.
    bool is_training_step;                   // It writes its inputs only once nothing more can fail.
    bool keeps_journal;   // A run that fails puts back what it has written to inputs, if it can.
    double spared_memory; // Of what a backward pass would usually have saved for it, the share to do without.
    fw_text *log;         // If set, gets each stage's name, time and output.
} fw_settings;

bool fw_is_enabled(const fw_settings *settings, const char *optimization);

static inline bool fw_is_training(const fw_settings *settings) {
    return settings->is_training_step || settings->is_split;
}

// Whether independent steps may run side by side on a GPU. In inference few are, and a chain starts sooner.
static inline bool fw_has_branches(const fw_settings *settings) {
    return fw_is_training(settings) && fw_is_enabled(settings, "branches");
}

// Whether the group's target accepts it, and the settings leave that kind of fusion on.
bool fw_propose_group(const fw_settings *settings, const fw_matmul_group *group);

// Starts the log's entry for a stage that began at `start`, by `fw_seconds`. False if there is no log.
bool fw_log_stage(const fw_settings *settings, const char *name, double start);

// Leaves one form of each choice, as the targets ask. It is the first pass. What looks at the whole graph
// before the passes calls the second of these, which leaves a choice open if the answer depends on a symbolic
// size.
const fw_graph *fw_select_forms(const fw_graph *graph, const fw_settings *settings);
const fw_graph *fw_select_fixed_forms(const fw_graph *graph, const fw_settings *settings);

// Runs the table of passes. The result lies in the algebra's context.
const fw_graph *fw_run_passes(const fw_graph *graph, const fw_settings *settings);

// guards: the inputs -> nothing; NULL if they are better left where they are
// rest:   the inputs -> the outputs
typedef struct {
    const fw_graph *guards, *rest;
} fw_guarded;

fw_guarded fw_split_guards(const fw_graph *graph, bool repeats);

// Flags the matmuls from which a backward pass in the graph decides something. It comes before the split.
const fw_graph *fw_mark_compared(const fw_graph *graph, const fw_settings *settings);

// A joint graph split for training.
//
// forward:  the inputs that are not tangents -> the forward outputs, the saved tensors, the saved sizes
// backward: the saved sizes, the saved tensors, the tangents -> the remaining outputs
typedef struct {
    fw_graph *forward, *backward;
    fw_ids sizes; // The symbols that are saved.
    fw_ids saved; // The joint graph's values that are saved.
    const fw_graph *joint;
} fw_partition;

// Saves the fewest bytes from which the backward half can cheaply recompute the rest.
fw_partition fw_partition_graph(const fw_graph *joint, uint32_t forward_output_count, double spared_memory);

// The same for a backward pass inside a training step, which starts at this origin. The graph stays whole.
const fw_graph *fw_recompute_in_pass(const fw_graph *graph, uint32_t first_origin, double spared_memory);

// Before that, a whole step computes each loss over a vocabulary together with its gradients, where it can.
const fw_graph *fw_chunk_logits_with_gradients(const fw_graph *step, const fw_settings *settings);

// once: the inputs -> what depends on weights alone
// rest: the inputs, and then those values -> the outputs
typedef struct {
    fw_graph *once, *rest;
} fw_frozen;

// There is a flag for each input.
fw_frozen fw_freeze_graph(const fw_graph *graph, const bool *is_weight, const fw_settings *settings);

// The same graph for runs in which a symbol has this value. Its outputs and calls must have no windows.
fw_graph *fw_fix_symbol(const fw_graph *graph, uint32_t symbol, int64_t value);

// It takes the same inputs. For each device it gives a vector, with a checksum of each input that is read
// there.
fw_graph *fw_checksums_of_inputs(const fw_graph *reader);

// A backward graph for when only some of its `count` tangents are given. It takes the same inputs, and gives
// nothing for a gradient that only the others lead to.
fw_graph *fw_without_tangents(const fw_graph *backward, const bool *is_present, uint32_t count);

// Likewise for when only some of its outputs are wanted.
fw_graph *fw_without_gradients(const fw_graph *backward, const bool *is_wanted);

// For each input of a backward graph, whether it is still read when only those tangents are given.
bool *fw_inputs_read(fw_context *context, const fw_graph *backward, const bool *is_present, uint32_t count);

#endif

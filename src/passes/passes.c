// The table of passes, in the order in which they run. Most go node by node: `fw_rewrite` copies the graph
// and asks their function for a replacement of each node. The graphs in between live in a scratch context.
#include "graph/text.h"
#include "passes/rewrite.h"

#include <string.h>

typedef enum { ALWAYS, UNLESS_DISABLED, FOR_FP8, FOR_DETERMINISM } occasion;

static const struct {
    const char *name;
    fw_op subject; // It is skipped for a graph with no such node, unless this is FW_OP_NONE.
    occasion when;
    fw_replacement *replace;
    // For one that does not go node by node.
    const fw_graph *(*transform)(const fw_graph *graph, const fw_settings *settings);
} passes[] = {
    {"select", FW_OP_NONE, ALWAYS, NULL, fw_select_forms},
    {"find_attention", FW_OP_MATMUL, UNLESS_DISABLED, fw_find_attention, NULL},
    {"tile_convolutions", FW_OP_CONVOLVE, ALWAYS, fw_tile_convolution, NULL},
    {"inline_scores", FW_OP_FLEX_ATTENTION, UNLESS_DISABLED, fw_inline_scores, NULL},
    {"inline_scores", FW_OP_ATTENTION, UNLESS_DISABLED, fw_inline_scores, NULL},
    {"decompose_routines", FW_OP_NONE, ALWAYS, NULL, fw_decompose_routines},
    {"chunk_logits", FW_OP_MATMUL, UNLESS_DISABLED, NULL, fw_chunk_logits},
    {"narrow_matmuls", FW_OP_MATMUL, FOR_FP8, fw_narrow_matmul, NULL},
    {"narrow_attention", FW_OP_FLEX_ATTENTION, FOR_FP8, fw_narrow_attention, NULL},
    {"find_skinny", FW_OP_MATMUL, UNLESS_DISABLED, fw_find_skinny, NULL},
    {"find_skinny", FW_OP_QUANTIZED, UNLESS_DISABLED, fw_find_skinny, NULL}, // If it has no plain matmul.
    {"split_halves", FW_OP_MATMUL, UNLESS_DISABLED, fw_split_halves, NULL},
    {"split_halves", FW_OP_GROUPED, UNLESS_DISABLED, fw_split_halves, NULL},
    {"split_depth", FW_OP_MATMUL, UNLESS_DISABLED, fw_split_depth, NULL},
    {"split_reductions", FW_OP_REDUCE, UNLESS_DISABLED, fw_split_reduction, NULL},
    {"widen_sums", FW_OP_REDUCE, UNLESS_DISABLED, fw_widen_sum, NULL},
    {"decompose_gathered", FW_OP_MATMUL, UNLESS_DISABLED, fw_decompose_gathered, NULL},
    {"decompose_matvec", FW_OP_MATMUL, UNLESS_DISABLED, fw_decompose_matvec, NULL},
    {"merge_low_rank", FW_OP_MATMUL, UNLESS_DISABLED, NULL, fw_merge_low_rank},
    {"fuse_epilogues", FW_OP_MATMUL, UNLESS_DISABLED, fw_fuse_epilogue, NULL},
    {"join_sparsely", FW_OP_SCATTER, UNLESS_DISABLED, fw_join_sparsely, NULL},
    {"order_scatters", FW_OP_SCATTER, FOR_DETERMINISM, fw_order_scatter, NULL},
    {"sort_scatters", FW_OP_SCATTER, UNLESS_DISABLED, fw_sort_scatter, NULL},
    {"drop_dead_code", FW_OP_NONE, ALWAYS, NULL, NULL},
};

bool fw_is_enabled(const fw_settings *settings, const char *optimization) {
    for (const char *name = settings->disabled; name && *name; name += *name == ',') {
        size_t length = strcspn(name, ",");
        if (length == strlen(optimization) && strncmp(name, optimization, length) == 0) {
            return false;
        }
        name += length;
    }
    return true;
}

bool fw_propose_group(const fw_settings *settings, const fw_matmul_group *group) {
    const fw_traits *traits = settings->traits[group->matmuls[0]->device];
    return traits->accepts_group && traits->accepts_group(traits, group) &&
           fw_is_enabled(settings, group->count > 1 && !group->epilogue.has_kernel ? "siblings" : "epilogue");
}

bool fw_log_stage(const fw_settings *settings, const char *name, double start) {
    if (settings->log) {
        fw_print(settings->log, "# %s: %.2f ms\n", name, 1e3 * (fw_seconds() - start));
    }
    return settings->log;
}

static bool has_node(const fw_graph *graph, fw_op op) {
    for (fw_value value = 0; value < graph->nodes.count && op; value++) {
        if (fw_node_of(graph, value)->op == op) {
            return true;
        }
    }
    return !op;
}

static bool is_wanted(const fw_settings *settings, const char *name, occasion when) {
    switch (when) {
    case ALWAYS: return true;
    case FOR_DETERMINISM: return settings->is_deterministic;
    default: return fw_is_enabled(settings, name) && (when != FOR_FP8 || settings->allows_fp8);
    }
}

const fw_graph *fw_run_passes(const fw_graph *graph, const fw_settings *settings) {
    fw_context *scratch = fw_scratch_new(graph->context);
    for (size_t n = 0; n < FW_COUNT(passes); n++) {
        if (!is_wanted(settings, passes[n].name, passes[n].when) || !has_node(graph, passes[n].subject)) {
            continue;
        }
        double start = fw_seconds();
        fw_graph *source = fw_duplicate(scratch, graph, 1, sizeof *graph);
        source->context = scratch;
        graph = passes[n].transform ? passes[n].transform(source, settings)
                                    : fw_rewrite(source, passes[n].replace, settings);
        if (graph == source) {
            continue;
        }
        if (fw_log_stage(settings, passes[n].name, start)) {
            fw_graph_print(settings->log, graph);
        }
        if (settings->verify) {
            fw_graph_verify(graph);
        }
    }
    graph = fw_graph_keep(fw_algebra_context(graph->algebra), graph);
    fw_scratch_clear(scratch);
    return graph;
}

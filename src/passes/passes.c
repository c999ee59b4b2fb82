#include "graph/text.h"
#include "passes/rewrite.h"

#include <string.h>
#include <time.h>

static const struct {
    const char *name;
    fw_replacement *replace;
    fw_op subject; // It is skipped for a graph with no such node, unless this is FW_OP_NONE.
    bool is_required;
} passes[] = {
    {"spell_attention", fw_spell_attention, FW_OP_ATTENTION, true},
    {"spell_quantized", fw_spell_quantized, FW_OP_QUANTIZED, true},
    {"split_reductions", fw_split_reduction, FW_OP_REDUCE, false},
    {"widen_sums", fw_widen_sum, FW_OP_REDUCE, false},
    {"drop_dead_code", NULL, FW_OP_NONE, true},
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

double fw_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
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

fw_graph *fw_run_passes(const fw_graph *graph, const fw_settings *settings) {
    fw_graph *result = NULL;
    for (size_t n = 0; n < FW_COUNT(passes); n++) {
        if ((!passes[n].is_required && !fw_is_enabled(settings, passes[n].name)) ||
            !has_node(result ? result : graph, passes[n].subject)) {
            continue;
        }
        double start = fw_seconds();
        result = fw_rewrite(result ? result : graph, passes[n].replace, settings);
        if (fw_log_stage(settings, passes[n].name, start)) {
            fw_graph_print(settings->log, result);
        }
        if (settings->verify) {
            fw_graph_verify(result);
        }
    }
    return result;
}

#include "graph/text.h"
#include "passes/rewrite.h"

#include <string.h>
#include <time.h>

static const struct {
    const char *name;
    fw_replacement *replace;
    bool is_required;
} passes[] = {
    {"spell_attention", fw_spell_attention, true},
    {"split_reductions", fw_split_reduction, false},
    {"widen_sums", fw_widen_sum, false},
    {"drop_dead_code", NULL, true},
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

fw_graph *fw_run_passes(const fw_graph *graph, const fw_settings *settings) {
    fw_graph *result = NULL;
    for (size_t n = 0; n < FW_COUNT(passes); n++) {
        if (!passes[n].is_required && !fw_is_enabled(settings, passes[n].name)) {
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

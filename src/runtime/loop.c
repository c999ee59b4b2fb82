// A loop is one run whose steps are repeated. Its workspace is laid out once, for the largest sizes, so from
// one iteration to the next a CUDA graph only needs the nodes that use a changing integer updated.
//
// On a GPU the host stays one iteration ahead, if it may:
//
//     start 0, start 1, read report 0, start 2, read report 1, ...
#include "runtime/loop.h"

#include "runtime/run.h"

#include <string.h>

typedef struct {
    fw_run run;
    fw_repetition *loop;
    uint32_t device; // The report's, in the plan.
    fw_target *target;
    void *marks[2]; // Of the reports that are on their way, by the parity of their iterations.
} looper;

static void bind_iteration(looper *l, uint32_t iteration) {
    const fw_bindings *bindings = &l->run.schedule->graph->bindings;
    for (const fw_binding *binding = bindings->at; binding < bindings->at + bindings->count; binding++) {
        if (binding->measure == FW_MEASURE_VALUE && binding->source < l->loop->width) {
            l->run.symbols[binding->symbol] =
                l->loop->integers[(size_t)iteration * l->loop->width + binding->source];
        }
    }
}

// Makes room for the iterations that the program suits as well as it does the first, and counts them.
static uint32_t make_room(looper *l) {
    bind_iteration(l, 0);
    bool suits = fw_program_suits(l->run.program, l->run.symbols);
    uint32_t count = 0;
    for (; count < l->loop->count; count++) {
        bind_iteration(l, count);
        if (suits && !fw_program_suits(l->run.program, l->run.symbols)) {
            break;
        }
        fw_run_widen_slots(&l->run);
    }
    return count;
}

static int64_t *report_of(const looper *l, uint32_t iteration) {
    return l->loop->reports + (size_t)iteration * l->loop->report_length;
}

static bool send_report(looper *l, uint32_t iteration) {
    const void *report = l->run.buffers[l->run.schedule->input_buffers[l->loop->report]].data;
    size_t bytes = l->loop->report_length * sizeof(int64_t);
    if (!l->target->send) {
        memcpy(report_of(l, iteration), report, bytes);
        return true;
    }
    return fw_run_select(&l->run, l->device) &&
           l->target->send(l->target, report_of(l, iteration), report, bytes, &l->marks[iteration % 2],
                           &l->run.devices[l->device].queue);
}

static bool await_mark(looper *l, void **mark) {
    void *awaited = *mark;
    *mark = NULL;
    if (!awaited) {
        return true;
    }
    bool is_selected = fw_run_select(&l->run, l->device);
    return l->target->await(l->target, awaited, &l->run.devices[l->device].queue) && is_selected;
}

static bool start_iteration(looper *l) {
    fw_run *run = &l->run;
    fw_repetition *loop = l->loop;
    if ((run->host->poll && !run->host->poll(run->host)) || (loop->prepare && !loop->prepare(loop))) {
        return fw_host_failed(run);
    }
    bind_iteration(l, loop->started);
    if (!fw_run_steps(run)) {
        return false;
    }
    bool is_sound = send_report(l, loop->started++) && fw_run_deliver(run);
    fw_run_release_made(run);
    return is_sound;
}

static bool read_report(looper *l) {
    fw_repetition *loop = l->loop;
    if (!await_mark(l, &l->marks[loop->reported % 2]) ||
        !fw_run_report_faults(&l->run, &l->run.devices[l->device].queue, FW_NONE)) {
        return false;
    }
    loop->reported++;
    return !loop->tell || loop->tell(loop, loop->reported - 1) || fw_host_failed(&l->run);
}

static bool iterate(looper *l, uint32_t count) {
    fw_repetition *loop = l->loop;
    uint32_t most_under_way = loop->runs_ahead ? FW_COUNT(l->marks) : 1;
    while (loop->reported < count && !(loop->reported && *report_of(l, loop->reported - 1))) {
        bool starts = loop->started < count && loop->started - loop->reported < most_under_way;
        if (!(starts ? start_iteration(l) : read_report(l))) {
            return false;
        }
        // Graphs need their scratch memory in the workspace, which only the next loop can enlarge.
        count = fw_replay_lacks_scratch(&l->run) ? loop->started : count;
    }
    return true;
}

static bool find_report(looper *l) {
    const fw_graph *graph = l->run.schedule->graph;
    const fw_plan *plan = l->run.program->plan;
    fw_value report =
        l->loop->report < graph->inputs.count ? graph->inputs.at[l->loop->report].value : FW_NONE;
    for (l->device = 0; report != FW_NONE && l->device < plan->devices.count; l->device++) {
        if (plan->devices.at[l->device].device == fw_node_of(graph, report)->device) {
            l->target = l->run.program->devices[l->device].target;
            return true;
        }
    }
    return fw_error_set(l->run.error, FW_ERROR_INVALID, "the program of a loop writes no report");
}

bool fw_program_repeat(const fw_program *program, fw_host *host, const fw_object *inputs, fw_repetition *loop,
                       fw_error *error) {
    looper l = {.loop = loop};
    loop->started = loop->reported = 0;
    if (!fw_run_open(&l.run, program, host, inputs, error)) {
        return false;
    }
    bool is_sound = find_report(&l) && fw_run_bind(&l.run, &l.run.schedule->graph->bindings, inputs);
    uint32_t count = is_sound && loop->count ? make_room(&l) : 0;
    is_sound = is_sound && fw_run_begin(&l.run) && iterate(&l, count);
    for (size_t n = 0; n < FW_COUNT(l.marks); n++) { // The caller may free the reports at once.
        is_sound = await_mark(&l, &l.marks[n]) && is_sound;
    }
    is_sound = fw_run_end(&l.run, is_sound);
    fw_run_close(&l.run);
    return is_sound;
}

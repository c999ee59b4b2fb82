// A run with graphs binds its sizes and makes its outputs like any other, and then launches each segment of
// its steps (segment.h) as one graph. Steps that no graph can hold run directly, between them.
//
// A graph is right for a run if the values that are built into its captured calls are the same. The nodes of
// Fatwood's own kernels are updated where their values differ. So a segment has a version for each set of
// built-in values that it has met lately, which gets its graph when it recurs. A few captured steps that keep
// meeting new values, as attention over a growing cache does, become direct, so that the rest can stay.
//
// Whatever goes wrong with a graph, nothing of it has run, and the segment is launched step by step.
#include "runtime/replay.h"

#include "runtime/segment.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_STREAMS = 64,
    MOST_VERSIONS = 64,      // Of one segment.
    RUNS_BEFORE_A_GRAPH = 2, // With the same built-in values.
    RUNS_PER_BUILD = 16,     // On average, once a segment has had its first MOST_VERSIONS builds.
    MOST_MISSES = 3,
    MOST_EARLY_BUILDS = 4, // Of graphs for addresses that may never recur.
    RUNS_PER_RESET = 256,  // Of the counts of those two.
    STEPS_PER_MISS = 6,    // Any more that change at once are a new version, as for another batch size.
    MOST_KEPT_BYTES = 1
        << 20, // A larger workspace is leased for each run, so that the host can use it between.
    MOST_SCRATCH_BYTES = 32 << 20, // A step that needs more is direct.
};

typedef struct version {
    struct version *next; // In the order of their last use.
    uint32_t runs;
    fw_launch_graph *graph;
    void *pool;            // The host's handle that keeps its pooled buffers.
    void **pooled;         // Their addresses.
    uint32_t *first_nodes; // For each step, and one past the last.
    int64_t values[];      // As the graph has them now.
} version;

typedef struct {
    fw_context *context; // Owns all but the versions.
    fw_segment steps;
    version *versions;
    uint32_t runs, credit, early_builds;
    uint8_t *misses; // For each step: how often it has been one of a few that met new values.
    int64_t *values; // Of the run in hand.
} segment;

// The graphs for one stream. A run holds it from start to end, and meanwhile any other launches as usual.
struct fw_stream_replays {
    struct fw_stream_replays *next;
    uint32_t device; // In the plan.
    void *stream;
    atomic_bool is_held;
    fw_object workspace;
    size_t workspace_bytes, scratch_bytes;
    uint8_t *entries;    // For each step, an `fw_step_entry`.
    segment *segments[]; // For each step, the segment that starts there, if one has been made.
};

struct fw_replays {
    const fw_program *program;
    uint32_t fewest_steps;
    _Atomic(fw_stream_replays *) streams;
    bool has_calls, calls[];
};

// What the functions below work on.
typedef struct {
    fw_run *run;
    fw_run_device *device;
    const fw_graph_functions *graphs;
    segment *segment;
} replay;

fw_replays *fw_replays_new(const fw_program *program, const bool *calls, uint32_t call_count,
                           uint32_t fewest_steps) {
    fw_replays *replays = calloc(1, sizeof *replays + call_count);
    if (replays) {
        replays->program = program;
        replays->fewest_steps = FW_MAX(fewest_steps, 1);
        replays->has_calls = calls;
        for (uint32_t n = 0; calls && n < call_count; n++) {
            replays->calls[n] = calls[n];
        }
    }
    return replays;
}

static void drop_graph(const fw_graph_functions *graphs, fw_host *host, version *known) {
    if (known->graph) {
        graphs->destroy(known->graph);
    }
    if (known->pool) {
        host->release(host, known->pool);
    }
    known->graph = known->pool = NULL;
    known->runs = 0;
}

static void free_versions(const fw_graph_functions *graphs, fw_host *host, version **link) {
    while (*link) {
        version *first = *link;
        *link = first->next;
        drop_graph(graphs, host, first);
        free(first);
    }
}

static void free_segment(const fw_graph_functions *graphs, fw_host *host, segment **link) {
    if (*link) {
        free_versions(graphs, host, &(*link)->versions);
        fw_context_free((*link)->context);
        *link = NULL;
    }
}

void fw_replays_free(fw_replays *replays, fw_host *host) {
    for (fw_stream_replays *next = replays ? replays->streams : NULL; next;) {
        const fw_program *program = replays->program;
        fw_stream_replays *stream = next;
        for (uint32_t n = 0; n < program->plan->steps.count; n++) {
            free_segment(program->devices[stream->device].target->graphs, host, &stream->segments[n]);
        }
        if (stream->workspace.handle) {
            host->give_back(host, program->plan->devices.at[stream->device].device, stream->workspace);
        }
        next = stream->next;
        free(stream);
    }
    free(replays);
}

// Two threads that meet a new stream at once may both add it, which only wastes the second.
static fw_stream_replays *find_stream(fw_replays *replays, uint32_t device, void *stream) {
    uint32_t count = 0;
    for (fw_stream_replays *known = replays->streams; known; known = known->next, count++) {
        if (known->device == device && known->stream == stream) {
            return known;
        }
    }
    size_t steps = replays->program->plan->steps.count;
    fw_stream_replays *made =
        count < MOST_STREAMS ? calloc(1, sizeof *made + steps * (sizeof(segment *) + 1)) : NULL;
    if (made) {
        made->device = device;
        made->stream = stream;
        made->entries = (uint8_t *)(made->segments + steps);
        fw_classify_steps(replays->program, device, replays->has_calls ? replays->calls : NULL,
                          made->entries);
        made->next = replays->streams;
        while (!atomic_compare_exchange_weak(&replays->streams, &made->next, made)) {
        }
    }
    return made;
}

void fw_replay_begin(fw_run_device *device) {
    const fw_run *run = device->run;
    uint32_t number = (uint32_t)(device - run->devices);
    if (run->host->replays && !run->host->observe && run->program->devices[number].target->graphs &&
        !device->queue.is_captured) {
        fw_stream_replays *stream = find_stream(run->host->replays, number, device->queue.stream);
        device->replays = stream && !atomic_exchange(&stream->is_held, true) ? stream : NULL;
        device->reserved_scratch = device->replays ? stream->scratch_bytes : 0;
    }
}

bool fw_replay_workspace(fw_run_device *device) {
    fw_host *host = device->run->host;
    fw_stream_replays *stream = device->replays;
    if (device->workspace_bytes > MOST_KEPT_BYTES) {
        return host->lease(host, device->device, device->workspace_bytes, &device->workspace);
    }
    if (device->workspace_bytes > stream->workspace_bytes) {
        size_t bytes = FW_MIN(2 * device->workspace_bytes, MOST_KEPT_BYTES);
        fw_object larger;
        if (!host->lease(host, device->device, bytes, &larger)) {
            return false;
        }
        fw_run_give_back(device->run, device->device, &stream->workspace);
        stream->workspace = larger;
        stream->workspace_bytes = bytes;
    }
    device->workspace = (fw_object){.data = stream->workspace.data};
    return true;
}

void fw_replay_end(fw_run_device *device) {
    fw_stream_replays *stream = device->replays;
    stream->scratch_bytes = FW_MAX(stream->scratch_bytes, FW_MIN(device->scratch_bytes, MOST_SCRATCH_BYTES));
    stream->is_held = false;
}

bool fw_replay_lacks_scratch(const fw_run *run) {
    for (uint32_t n = 0; n < run->program->plan->devices.count; n++) {
        const fw_run_device *device = &run->devices[n];
        if (device->replays && FW_MIN(device->scratch_bytes, MOST_SCRATCH_BYTES) > device->reserved_scratch) {
            return true;
        }
    }
    return false;
}

typedef struct {
    fw_context *context;
    const fw_plan *plan;
    const uint8_t *entries;
    uint32_t first, end;
    segment *made;
} describing;

static void describe(void *state) {
    describing *d = state;
    segment *made = FW_NEW(d->context, segment, 1);
    *made =
        (segment){d->context, {.first = d->first, .end = d->end}, .credit = MOST_VERSIONS * RUNS_PER_BUILD};
    fw_describe_segment(d->context, d->plan, d->entries, &made->steps);
    made->misses = FW_NEW(d->context, uint8_t, d->end - d->first);
    made->values = FW_NEW(d->context, int64_t, made->steps.values.count);
    d->made = made;
}

// The segment that starts at this step, or NULL if the step is direct.
static segment *segment_at(const fw_run *run, fw_stream_replays *stream, uint32_t first) {
    const fw_plan *plan = run->program->plan;
    if (stream->segments[first] || stream->entries[first] == FW_STEP_DIRECT) {
        return stream->segments[first];
    }
    uint32_t limit = first + 1;
    while (limit < plan->steps.count && stream->entries[limit] != FW_STEP_DIRECT &&
           !stream->segments[limit]) {
        limit++;
    }
    uint32_t end = fw_segment_end(plan, stream->entries, first, limit);
    if (end - first < run->host->replays->fewest_steps) {
        memset(stream->entries + first, FW_STEP_DIRECT, end - first);
        return NULL;
    }
    describing d = {fw_context_new(), plan, stream->entries, first, end, NULL};
    if (d.context && !fw_guard(d.context, describe, &d)) {
        fw_context_free(d.context);
    }
    return stream->segments[first] = d.made;
}

static bool differ(const fw_ids *positions, const int64_t *a, const int64_t *b) {
    for (uint32_t n = 0; n < positions->count; n++) {
        if (a[positions->at[n]] != b[positions->at[n]]) {
            return true;
        }
    }
    return false;
}

static bool has_changed(const segment *s, const version *known, uint32_t step) {
    return differ(&s->steps.values_of[step - s->steps.first], s->values, known->values);
}

static bool misses_version(const replay *r, const version *known, uint32_t step) {
    return fw_is_captured(r->device->replays->entries[step]) && has_changed(r->segment, known, step);
}

// No version fits. If one nearly does, the captured steps that keep it from fitting each count a miss.
static void count_misses(const replay *r) {
    segment *s = r->segment;
    uint32_t fewest = FW_MAX((s->steps.end - s->steps.first) / STEPS_PER_MISS, 2) + 1;
    const version *nearest = NULL;
    for (const version *known = s->versions; known; known = known->next) {
        uint32_t count = memcmp(known->values, s->values, FW_COMMON_VALUES * sizeof(int64_t)) ? fewest : 0;
        for (uint32_t step = s->steps.first; step < s->steps.end && count < fewest; step++) {
            count += misses_version(r, known, step);
        }
        nearest = count < fewest ? known : nearest;
        fewest = FW_MIN(fewest, count);
    }
    for (uint32_t step = s->steps.first; nearest && step < s->steps.end; step++) {
        if (misses_version(r, nearest, step) && ++s->misses[step - s->steps.first] == MOST_MISSES) {
            r->device->replays->entries[step] = FW_STEP_DIRECT;
        }
    }
}

static bool has_same_sizes(const segment *s, const version *known) {
    for (uint32_t n = FW_VALUE_WORKSPACE + 1; n < s->steps.values.count; n++) {
        if (!s->steps.values.at[n].is_address && known->values[n] != s->values[n]) {
            return false;
        }
    }
    return true;
}

static version *new_version(const segment *s) {
    size_t values = s->steps.values.count;
    size_t pooled = s->steps.pooled.count;
    size_t nodes = s->steps.end - s->steps.first + 1;
    version *made = calloc(1, sizeof *made + values * sizeof(int64_t) + pooled * sizeof(void *) +
                                  nodes * sizeof(uint32_t));
    if (made) {
        made->pooled = (void **)(made->values + values);
        made->first_nodes = (uint32_t *)(made->pooled + pooled);
        memcpy(made->values, s->values, values * sizeof(int64_t));
    }
    return made;
}

// Whether a version with pooled memory differs from this run only in addresses, as after the host has emptied
// its cache. A run with no graph would then take that memory a second time, outside the pool.
static bool has_only_moved(const segment *s) {
    for (const version *known = s->versions; known; known = known->next) {
        if (known->pool && has_same_sizes(s, known)) {
            return true;
        }
    }
    return false;
}

// The version with the run's built-in values, which is added if need be. NULL when memory is out.
static version *find_version(const replay *r) {
    segment *s = r->segment;
    version **link = &s->versions;
    version **last = link;
    uint32_t count = 0;
    for (; *link && differ(&s->steps.built_in, s->values, (*link)->values); link = &(*link)->next, count++) {
        last = link;
    }
    version *found = *link;
    if (found) {
        *link = found->next;
    } else {
        count_misses(r);
        if (count == MOST_VERSIONS) {
            free_versions(r->graphs, r->run->host, last);
        }
        found = new_version(s);
        if (found && s->early_builds < MOST_EARLY_BUILDS && has_only_moved(s)) {
            s->early_builds++;
            found->runs = RUNS_BEFORE_A_GRAPH;
        }
    }
    if (found) {
        found->next = s->versions;
        s->versions = found;
    }
    return found;
}

static bool has_pooled(const segment *s, const fw_ids *buffers) {
    for (uint32_t n = 0; n < buffers->count; n++) {
        if (fw_ids_find(&s->steps.pooled, buffers->at[n]) != FW_NONE) {
            return true;
        }
    }
    return false;
}

static bool make_pooled(const replay *r, const fw_ids *buffers) {
    bool is_made = true;
    for (uint32_t n = 0; is_made && n < buffers->count; n++) {
        is_made = fw_ids_find(&r->segment->steps.pooled, buffers->at[n]) == FW_NONE ||
                  fw_run_make_buffer(r->run, buffers->at[n]);
    }
    return is_made;
}

static void release_pooled(const replay *r, const fw_ids *buffers) {
    for (uint32_t n = 0; n < buffers->count; n++) {
        if (fw_ids_find(&r->segment->steps.pooled, buffers->at[n]) != FW_NONE) {
            fw_run_release_buffer(r->run, buffers->at[n]);
        }
    }
}

static bool launch_steps(const replay *r) {
    for (uint32_t n = r->segment->steps.first; n < r->segment->steps.end; n++) {
        const fw_step *step = &r->run->program->plan->steps.at[n];
        if (!make_pooled(r, &step->allocated) || !fw_run_step(r->run, step)) {
            return false;
        }
        release_pooled(r, &step->freed);
    }
    return true;
}

static bool add_step(const replay *r, const fw_step *step, fw_step_entry entry) {
    fw_queue *queue = &r->device->queue;
    if (has_pooled(r->segment,
                   &step->allocated)) { // The host may fill new memory, which must not happen yet.
        if (!r->graphs->begin_capture(queue)) {
            return false;
        }
        bool is_made = make_pooled(r, &step->allocated);
        if (!r->graphs->end_capture(queue) || !is_made) {
            return false;
        }
    }
    if (entry != FW_STEP_NODE && !r->graphs->begin_capture(queue)) {
        return false;
    }
    bool is_added = fw_run_step(r->run, step);
    is_added = (entry == FW_STEP_NODE || r->graphs->end_capture(queue)) && is_added;
    if (is_added) {
        release_pooled(r, &step->freed);
    }
    return is_added;
}

// A step that cannot be added becomes direct.
static bool add_steps(const replay *r, version *known) {
    const fw_segment *steps = &r->segment->steps;
    uint8_t *entries = r->device->replays->entries;
    for (uint32_t n = steps->first; n < steps->end; n++) {
        const fw_branching *place = &steps->branching[n - steps->first];
        r->device->branch = place->branch;
        if (!r->graphs->begin_step(&r->device->queue, place->awaited, place->count) ||
            !add_step(r, &r->run->program->plan->steps.at[n], entries[n])) {
            entries[n] = FW_STEP_DIRECT;
            return false;
        }
        known->first_nodes[n - steps->first + 1] = r->device->queue.next_node;
    }
    for (uint32_t n = 0; n < steps->pooled.count; n++) {
        known->pooled[n] = r->run->buffers[steps->pooled.at[n]].data;
    }
    memcpy(known->values, r->segment->values, steps->values.count * sizeof(int64_t));
    return true;
}

// The host's operators launch on the capture stream meanwhile, and take their memory from its pool.
static bool add_steps_with_calls(const replay *r, version *known) {
    fw_host *host = r->run->host;
    known->pool = host->divert(host, r->device->device, r->device->queue.stream);
    for (uint32_t n = r->segment->steps.first; !known->pool && n < r->segment->steps.end; n++) {
        uint8_t *entry = &r->device->replays->entries[n];
        *entry = *entry == FW_STEP_CALL ? FW_STEP_DIRECT : *entry;
    }
    bool is_added = known->pool && add_steps(r, known);
    release_pooled(r, &r->segment->steps.pooled);
    return is_added;
}

static bool allows(fw_capture_scope scope, fw_step_entry entry) {
    return !fw_is_captured(entry) || scope == FW_CAPTURE_CALLS ||
           (scope == FW_CAPTURE_LIBRARIES && entry == FW_STEP_LIBRARY);
}

// Whether the host allows the captures that the segment needs. Steps that it never will allow become direct.
static bool may_capture(const replay *r, fw_capture_scope scope) {
    const fw_segment *steps = &r->segment->steps;
    for (uint32_t n = steps->first; scope != FW_CAPTURE_LATER && n < steps->end; n++) {
        uint8_t *entry = &r->device->replays->entries[n];
        *entry = allows(scope, *entry) ? *entry : FW_STEP_DIRECT;
    }
    return allows(scope, steps->strictest);
}

// False if the host has ended the run. Any other failure only leaves the version without a graph.
static bool build(const replay *r, version *known) {
    fw_host *host = r->run->host;
    fw_queue *queue = &r->device->queue;
    fw_target *target = r->run->program->devices[r->device->replays->device].target;
    fw_step_entry strictest = r->segment->steps.strictest;
    void *capture_stream = NULL;
    bool pauses = strictest != FW_STEP_NODE;
    bool is_whole = !pauses || may_capture(r, host->pause_others(host));
    known->graph = is_whole ? r->graphs->create(target, queue, &capture_stream) : NULL;
    queue->stream = capture_stream;
    queue->graph = known->graph;
    queue->next_node = 0;
    is_whole = known->graph && (strictest == FW_STEP_CALL ? add_steps_with_calls : add_steps)(r, known);
    queue->stream = r->device->replays->stream;
    queue->graph = NULL;
    bool goes_on = !pauses || host->resume_others(host);
    if (!is_whole || !goes_on || !r->graphs->finish(known->graph, queue->error)) {
        drop_graph(r->graphs, host, known);
    }
    return goes_on;
}

static bool update(const replay *r, version *known) {
    const segment *s = r->segment;
    size_t bytes = s->steps.values.count * sizeof(int64_t);
    if (memcmp(known->values, s->values, bytes) == 0) {
        return true;
    }
    for (uint32_t n = 0; n < s->steps.pooled.count; n++) {
        r->run->buffers[s->steps.pooled.at[n]].data = known->pooled[n];
    }
    fw_queue *queue = &r->device->queue;
    queue->graph = known->graph;
    bool is_updated = true;
    for (uint32_t n = s->steps.first; is_updated && n < s->steps.end; n++) {
        queue->next_node = known->first_nodes[n - s->steps.first];
        r->device->branch = s->steps.branching[n - s->steps.first].branch;
        queue->end_node = known->first_nodes[n - s->steps.first + 1];
        is_updated = !has_changed(s, known, n) || (fw_run_step(r->run, &r->run->program->plan->steps.at[n]) &&
                                                   queue->next_node == queue->end_node);
    }
    queue->graph = NULL;
    memcpy(known->values, s->values, bytes);
    return is_updated;
}

// Sets `is_launched` if a graph has done the segment's work. False if the host has ended the run.
static bool try_graph(const replay *r, bool *is_launched) {
    segment *s = r->segment;
    s->credit = FW_MIN(s->credit + 1, MOST_VERSIONS * RUNS_PER_BUILD);
    if (++s->runs % RUNS_PER_RESET == 0) {
        memset(s->misses, 0, s->steps.end - s->steps.first);
        s->early_builds = 0;
    }
    fw_read_values(r->device, &s->steps, s->values);
    version *known = find_version(r);
    if (known && !known->graph && known->runs++ >= RUNS_BEFORE_A_GRAPH && s->credit >= RUNS_PER_BUILD) {
        s->credit -= RUNS_PER_BUILD;
        if (!build(r, known)) {
            return false;
        }
    }
    if (known && known->graph) {
        *is_launched = update(r, known) && r->graphs->launch(known->graph, &r->device->queue);
        if (!*is_launched) {
            drop_graph(r->graphs, r->run->host, known);
        }
    }
    return true;
}

static bool run_segment(const replay *r) {
    fw_run *run = r->run;
    const fw_segment *steps = &r->segment->steps;
    if (!fw_run_make_buffers(run, &steps->allocated) || !fw_run_select(run, r->device->replays->device)) {
        return false;
    }
    fw_error *error = run->error;
    fw_error ignored;
    ignored.status = FW_OK;
    run->error = r->device->queue.error = &ignored;
    bool is_launched = false;
    bool goes_on = try_graph(r, &is_launched);
    run->error = r->device->queue.error = error;
    run->host->has_replayed |= is_launched;
    bool is_done = goes_on ? is_launched || launch_steps(r) : fw_host_failed(run);
    for (uint32_t n = 0; is_done && n < steps->freed.count; n++) {
        fw_run_release_buffer(run, steps->freed.at[n]);
    }
    return is_done;
}

bool fw_replay_steps(fw_run *run, uint32_t first, uint32_t *end) {
    *end = first;
    for (uint32_t n = 0; n < run->program->plan->devices.count; n++) {
        fw_stream_replays *stream = run->devices[n].replays;
        replay r = {run, &run->devices[n], run->program->devices[n].target->graphs,
                    stream ? segment_at(run, stream, first) : NULL};
        if (r.segment) {
            *end = r.segment->steps.end;
            bool is_done = run_segment(&r);
            if (memchr(stream->entries + first, FW_STEP_DIRECT, *end - first)) { // The next run cuts it anew.
                free_segment(r.graphs, run->host, &stream->segments[first]);
            }
            return is_done;
        }
    }
    return true;
}

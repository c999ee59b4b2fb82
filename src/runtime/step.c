// Runs one step of a plan, with its sizes and addresses filled in.
#include "runtime/run.h"

#include <stdlib.h>
#include <string.h>

enum { SMALL_LAUNCH = 1 << 30 };

static fw_layout layout_of(const fw_run *run, const fw_node *node, const fw_dims *sizes,
                           const fw_dims *strides) {
    fw_layout layout = {.dtype = node->dtype, .device = node->device, .rank = sizes->rank};
    for (int dim = 0; dim < sizes->rank; dim++) {
        layout.sizes[dim] = fw_run_size(run, sizes->at[dim]);
        layout.strides[dim] = fw_run_size(run, strides->at[dim]);
    }
    return layout;
}

fw_layout fw_run_layout(const fw_run *run, const fw_node *node) {
    return layout_of(run, node, &node->shape, &node->strides);
}

void fw_run_reference(const fw_run *run, uint32_t buffer, const fw_window *window, fw_reference *reference) {
    reference->handle = run->buffers[buffer].handle;
    reference->is_view = window->is_view;
    if (window->is_view) {
        reference->window =
            layout_of(run, run->schedule->buffers.at[buffer].node, &window->sizes, &window->strides);
        reference->window.offset = fw_run_size(run, window->offset);
    }
}

bool fw_run_bind(fw_run *run, const fw_bindings *bindings, const fw_object *sources) {
    for (uint32_t n = 0; n < bindings->count; n++) {
        const fw_binding *binding = &bindings->at[n];
        if (!run->host->measure(run->host, sources[binding->source].handle, binding->measure, binding->dim,
                                &run->symbols[binding->symbol])) {
            return fw_host_failed(run);
        }
    }
    return true;
}

bool fw_run_select(fw_run *run, uint32_t device) {
    fw_target *target = run->program->devices[device].target;
    return run->program->plan->devices.count == 1 || !target->select ||
           target->select(target, &run->devices[device].queue);
}

// False if the kernel has no point to run at.
static bool prepare_launch(fw_run *run, const fw_step *step, int64_t *extents, fw_launch *launch) {
    const fw_fused *fused = &step->fused;
    double points = 1;
    for (int n = 0; n < fused->extents.rank; n++) {
        extents[n] = fw_run_size(run, fused->extents.at[n]);
        points *= (double)FW_MAX(extents[n], 1);
        points = fused->kernel->is_ragged && n + 1 == fused->extents.rank
                     ? FW_MAX(points / (double)FW_MAX(extents[n], 1), (double)extents[n])
                     : points;
        if (extents[n] <= 0 && (uint32_t)n < fused->kernel->outer_count) {
            return false;
        }
    }
    *launch = (fw_launch){step->kernel, run->pointers, extents, run->sizes, points < SMALL_LAUNCH};
    for (uint32_t n = 0; n < fused->buffers.count; n++) {
        run->pointers[n] = run->buffers[fused->buffers.at[n]].data;
        launch->is_small &=
            fw_run_size(run, run->schedule->buffers.at[fused->buffers.at[n]].elements) < SMALL_LAUNCH;
    }
    for (uint32_t n = 0; n < fused->sizes.count; n++) {
        run->sizes[n] = fw_run_size(run, fused->sizes.at[n]);
    }
    return true;
}

static void *address_of(const fw_run *run, const fw_place *place, fw_dtype dtype) {
    char *data = run->buffers[place->buffer].data;
    return data ? data + fw_run_size(run, place->offset) * fw_dtype_bytes(dtype) : NULL;
}

// False if the result is empty.
static bool find_arrays(const fw_run *run, const fw_job *job, fw_array *arrays) {
    for (uint32_t n = 0; n <= job->node->operand_count; n++) {
        const fw_node *tensor = n ? fw_node_of(run->schedule->graph, job->node->operands[n - 1]) : job->node;
        arrays[n] = (fw_array){.data = address_of(run, &job->places[n], tensor->dtype),
                               .dtype = tensor->dtype,
                               .rank = tensor->shape.rank};
        for (int dim = 0; dim < tensor->shape.rank; dim++) {
            arrays[n].sizes[dim] = fw_run_size(run, tensor->shape.at[dim]);
            arrays[n].strides[dim] = fw_run_size(run, job->places[n].strides.at[dim]);
            if (n == 0 && arrays[n].sizes[dim] == 0) {
                return false;
            }
        }
    }
    return true;
}

static bool run_routine(fw_run *run, const fw_step *step, const fw_launch *epilogue) {
    const fw_loaded *loaded = &run->program->devices[step->device];
    fw_queue *queue = &run->devices[step->device].queue;
    uint32_t count = step->group->routines.count;
    fw_array arrays[count][FW_ROUTINE_ARRAYS];
    memset(arrays, 0, sizeof arrays);
    bool has_work = true; // Siblings are all empty, or none is.
    for (uint32_t n = 0; n < count; n++) {
        has_work = has_work && find_arrays(run, step->group->routines.at[n], arrays[n]);
    }
    fw_routine_launch launch = {step->routine, count, arrays, epilogue};
    return !has_work || loaded->target->perform(loaded->code, &launch, queue);
}

static bool copy_on(fw_run *run, fw_device device, void *to, const void *from, size_t bytes) {
    uint32_t n = 0;
    while (run->devices[n].device != device) {
        n++;
    }
    fw_target *target = run->program->devices[n].target;
    return fw_run_select(run, n) && target->copy(target, to, from, bytes, &run->devices[n].queue);
}

static bool run_transfer(fw_run *run, const fw_job *job) {
    const fw_node *node = job->node;
    size_t bytes = (size_t)fw_dtype_bytes(node->dtype);
    for (int dim = 0; dim < node->shape.rank; dim++) {
        bytes *= (size_t)fw_run_size(run, node->shape.at[dim]);
    }
    fw_device source = fw_node_of(run->schedule->graph, node->operands[0])->device;
    void *to = address_of(run, &job->places[0], node->dtype);
    void *from = address_of(run, &job->places[1], node->dtype);
    if (bytes == 0 || source == FW_CPU || node->device == FW_CPU) {
        return bytes == 0 || copy_on(run, source == FW_CPU ? node->device : source, to, from, bytes);
    }
    void *staged = malloc(bytes);
    bool is_copied =
        staged ? copy_on(run, source, staged, from, bytes) && copy_on(run, node->device, to, staged, bytes)
               : fw_error_set(run->error, FW_ERROR_MEMORY, "out of memory while copying between devices");
    free(staged);
    return is_copied;
}

static bool adopt_results(fw_run *run, const fw_job *job) {
    for (uint32_t n = 0; n < job->writes.count; n++) {
        if (run->schedule->buffers.at[job->writes.at[n]].kind != FW_BUFFER_RESULT) {
            continue; // The call has written to an operand.
        }
        const fw_node *node = run->schedule->buffers.at[job->writes.at[n]].node;
        fw_object *tensor = &run->buffers[job->writes.at[n]];
        *tensor = run->results[node->result];
        run->results[node->result].handle = NULL;
        fw_layout traced = fw_run_layout(run, node);
        if (run->program->plan->is_addressed[job->writes.at[n]] &&
            !run->host->adopt(run->host, &traced, tensor)) {
            return fw_host_failed(run);
        }
    }
    return true;
}

static bool run_call(fw_run *run, const fw_job *job) {
    fw_host *host = run->host;
    const fw_call *call = &run->schedule->graph->calls.at[job->node->call];
    for (uint32_t n = 0; n < job->reads.count; n++) {
        fw_run_reference(run, job->reads.at[n], &call->windows[n], &run->references[n]);
    }
    for (uint32_t n = 0; n < call->sizes.count; n++) {
        run->sizes[n] = fw_run_size(run, call->sizes.at[n]);
    }
    for (uint32_t n = 0; n < call->result_count; n++) {
        run->results[n] = (fw_object){0};
    }
    bool is_done = host->call(host, call->id, run->references, job->reads.count, run->sizes,
                              call->sizes.count, run->results, call->result_count)
                       ? fw_run_bind(run, &call->bindings, run->results) && adopt_results(run, job)
                       : fw_host_failed(run);
    for (uint32_t n = 0; n < call->result_count; n++) {
        if (run->results[n].handle) {
            host->release(host, run->results[n].handle);
        }
    }
    return is_done;
}

bool fw_run_step(fw_run *run, const fw_step *step) {
    int64_t extents[FW_MAX_LOOPS];
    fw_launch launch;
    bool launches = step->kernel != FW_NONE && prepare_launch(run, step, extents, &launch);
    switch (step->job->kind) {
    case FW_JOB_CALL: return run_call(run, step->job);
    case FW_JOB_TRANSFER: return run_transfer(run, step->job);
    case FW_JOB_ROUTINE:
        return fw_run_select(run, step->device) && run_routine(run, step, launches ? &launch : NULL);
    default: break;
    }
    const fw_loaded *loaded = &run->program->devices[step->device];
    return !launches || (fw_run_select(run, step->device) &&
                         loaded->target->launch(loaded->code, &launch, &run->devices[step->device].queue));
}

// One run of a program: it binds sizes, takes memory, runs the steps, and gives everything back.
#include "runtime/run.h"

#include "runtime/branches.h"

#include <stdlib.h>

enum { STEPS_PER_POLL = 32 };

// Carves arrays out of one block. With no block it only adds up their sizes.
static void *carve(char *block, size_t *used, size_t count, size_t size) {
    void *start = block ? block + *used : NULL;
    *used += count * size;
    return start;
}

static size_t lay_out(fw_run *run, char *block) {
    const fw_plan *plan = run->program->plan;
    size_t used = 0;
    run->symbols = carve(block, &used, run->program->symbol_count, sizeof *run->symbols);
    run->buffers = carve(block, &used, run->schedule->buffers.count, sizeof *run->buffers);
    run->slot_bytes = carve(block, &used, plan->slots.count, sizeof *run->slot_bytes);
    run->slot_offsets = carve(block, &used, plan->slots.count, sizeof *run->slot_offsets);
    run->devices = carve(block, &used, plan->devices.count, sizeof *run->devices);
    run->pointers = carve(block, &used, plan->widest_step, sizeof *run->pointers);
    run->sizes = carve(block, &used, plan->widest_step, sizeof *run->sizes);
    run->references = carve(block, &used, plan->widest_step, sizeof *run->references);
    run->results = carve(block, &used, plan->widest_step, sizeof *run->results);
    return used + 1;
}

void fw_run_give_back(const fw_run *run, fw_device device, fw_object *memory) {
    if (memory->handle) {
        run->host->give_back(run->host, device, *memory);
    }
    *memory = (fw_object){0};
}

static size_t aligned(size_t bytes) {
    return (bytes + FW_WORKSPACE_ALIGNMENT - 1) / FW_WORKSPACE_ALIGNMENT * FW_WORKSPACE_ALIGNMENT;
}

static size_t scratch_of_branches(const fw_run_device *device) {
    return device->reserved_scratch * fw_branch_count(device->run->program->plan);
}

static void *lend_scratch(fw_queue *queue, size_t bytes) {
    fw_run_device *device = (fw_run_device *)queue;
    fw_host *host = device->run->host;
    if (device->reserved_scratch && bytes <= device->reserved_scratch) {
        return (char *)device->workspace.data + device->branch * device->reserved_scratch;
    }
    if (queue->graph) {
        fw_error_set(queue->error, FW_ERROR_LIMIT,
                     "a graph can only use the scratch memory of the workspace");
        return NULL;
    }
    if (!device->scratch.handle || bytes > device->scratch_bytes) {
        fw_run_give_back(device->run, device->device, &device->scratch);
        device->scratch_bytes = aligned(FW_MAX(bytes, 1));
        if (!host->lease(host, device->device, device->scratch_bytes, &device->scratch)) {
            fw_host_failed(device->run);
            return NULL;
        }
    }
    return device->scratch.data;
}

bool fw_run_report_faults(const fw_run *run, const fw_queue *queue, uint32_t origin) {
    static const struct {
        fw_fault fault;
        fw_status status;
        const char *message;
    } faults[] = {
        {FW_FAULT_INDEX, FW_ERROR_INDEX, "index out of range"},
        {FW_FAULT_POSITION, FW_ERROR_VALUE, "index out of bounds"},
        {FW_FAULT_ZERO_DIVISION, FW_ERROR_VALUE, "ZeroDivisionError: integer division by zero"},
        {FW_FAULT_VALUE, FW_ERROR_VALUE, "a tensor holds a value that its operator refuses"},
    };
    for (size_t n = 0; queue->faults && n < FW_COUNT(faults); n++) {
        if (queue->faults & faults[n].fault) {
            fw_error_set(run->error, faults[n].status, "%s", faults[n].message);
            if (origin != FW_NONE) {
                const fw_origin *from = &run->schedule->graph->origins.at[origin];
                fw_error_add(run->error, ", in %s%s%s", from->name, *from->source ? " at " : "",
                             from->source);
            }
            return false;
        }
    }
    return true;
}

// Graphs have the offsets of slots built in, so a slot whose size varies grows in steps.
static size_t with_room_to_grow(size_t bytes) {
    enum { LARGE = 1 << 18, STEPS_PER_DOUBLING = 16 };
    size_t power = (size_t)1 << (63 - __builtin_clzll(bytes));
    size_t step = bytes < LARGE ? power : power / STEPS_PER_DOUBLING;
    return (bytes + step - 1) / step * step;
}

void fw_run_widen_slots(fw_run *run) {
    const fw_plan *plan = run->program->plan;
    for (uint32_t n = 0; n < plan->slots.count; n++) {
        const fw_slot *slot = &plan->slots.at[n];
        bool has_graphs = run->host->replays && run->program->devices[slot->device].target->graphs;
        for (uint32_t i = 0; i < slot->bytes.count; i++) {
            int64_t size = fw_run_size(run, slot->bytes.at[i]);
            size_t needed = (size_t)FW_MAX(size, 1);
            if (has_graphs && !fw_expr_is_int(run->schedule->algebra, slot->bytes.at[i], NULL)) {
                needed = with_room_to_grow(needed);
            }
            run->slot_bytes[n] = FW_MAX(run->slot_bytes[n], needed);
        }
    }
}

static void place_slots(fw_run *run) {
    const fw_plan *plan = run->program->plan;
    for (uint32_t n = 0; n < plan->slots.count; n++) {
        fw_run_device *device = &run->devices[plan->slots.at[n].device];
        run->slot_offsets[n] = device->workspace_bytes;
        device->workspace_bytes += aligned(FW_MAX(run->slot_bytes[n], 1));
    }
}

static bool begin_device(fw_run *run, uint32_t number) {
    fw_host *host = run->host;
    fw_run_device *device = &run->devices[number];
    const fw_loaded *loaded = &run->program->devices[number];
    device->queue = (fw_queue){
        .pool = host->pool, .settings = host->settings, .error = run->error, .scratch = lend_scratch};
    device->run = run;
    device->device = run->program->plan->devices.at[number].device;
    if (!host->stream(host, device->device, &device->queue.stream)) {
        return fw_host_failed(run);
    }
    device->has_begun = !loaded->target->begin || loaded->target->begin(loaded->target, &device->queue);
    if (!device->has_begun || !fw_run_report_faults(run, &device->queue, FW_NONE)) {
        return false;
    }
    fw_replay_begin(device);
    device->workspace_bytes =
        scratch_of_branches(device) + (loaded->heeds_faults ? FW_WORKSPACE_ALIGNMENT : 0);
    return true;
}

static bool take_workspace(fw_run *run, uint32_t number) {
    fw_run_device *device = &run->devices[number];
    const fw_loaded *loaded = &run->program->devices[number];
    if (device->workspace_bytes &&
        !(device->replays
              ? fw_replay_workspace(device)
              : run->host->lease(run->host, device->device, device->workspace_bytes, &device->workspace))) {
        return fw_host_failed(run);
    }
    if (!loaded->heeds_faults) {
        return true;
    }
    device->queue.failed = (void *)((char *)device->workspace.data + scratch_of_branches(device));
    return fw_run_select(run, number) &&
           loaded->target->clear(loaded->target, device->queue.failed, sizeof(uint32_t), &device->queue);
}

bool fw_run_begin(fw_run *run) {
    uint32_t count = run->program->plan->devices.count;
    bool is_sound = true;
    for (uint32_t n = 0; is_sound && n < count; n++) {
        is_sound = begin_device(run, n);
    }
    place_slots(run);
    for (uint32_t n = 0; is_sound && n < count; n++) {
        is_sound = take_workspace(run, n);
    }
    return is_sound;
}

bool fw_run_make_buffer(fw_run *run, uint32_t number) {
    const fw_plan *plan = run->program->plan;
    const fw_buffer *buffer = &run->schedule->buffers.at[number];
    fw_object *object = &run->buffers[number];
    uint32_t slot = plan->buffer_slots[number];
    if (slot != FW_NONE) {
        object->data =
            (char *)run->devices[plan->slots.at[slot].device].workspace.data + run->slot_offsets[slot];
        return true;
    }
    if (buffer->kind == FW_BUFFER_PIN) {
        fw_layout layout = fw_run_layout(run, buffer->node);
        return run->host->allocate(run->host, &layout, plan->buffer_outputs[number], object) ||
               fw_host_failed(run);
    }
    size_t bytes = (size_t)fw_run_size(run, buffer->elements) * fw_dtype_bytes(buffer->node->dtype);
    return run->host->lease(run->host, buffer->node->device, FW_MAX(bytes, 1), object) || fw_host_failed(run);
}

bool fw_run_make_buffers(fw_run *run, const fw_ids *numbers) {
    bool is_made = true;
    for (uint32_t n = 0; is_made && n < numbers->count; n++) {
        is_made = fw_run_make_buffer(run, numbers->at[n]);
    }
    return is_made;
}

void fw_run_release_buffer(fw_run *run, uint32_t number) {
    const fw_buffer *buffer = &run->schedule->buffers.at[number];
    fw_object *object = &run->buffers[number];
    if (buffer->kind == FW_BUFFER_TEMPORARY) {
        fw_run_give_back(run, buffer->node->device, object);
    } else if (object->handle &&
               (buffer->kind != FW_BUFFER_INPUT ||
                run->schedule->graph->inputs.at[buffer->node->input].role == FW_INPUT_SAVED)) {
        run->host->release(run->host, object->handle);
        object->handle = NULL;
    }
}

// Saved tensors and gradients pass through the user's hooks, and no guard has seen their strides.
static bool adopt_saved_inputs(fw_run *run) {
    const fw_graph *graph = run->schedule->graph;
    for (uint32_t n = 0; n < graph->inputs.count && run->host->adopt; n++) {
        const fw_input *input = &graph->inputs.at[n];
        if (input->role == FW_INPUT_SAVED && input->value != FW_NONE &&
            run->program->plan->is_addressed[run->schedule->input_buffers[n]]) {
            fw_layout traced = fw_run_layout(run, fw_node_of(graph, input->value));
            if (!run->host->adopt(run->host, &traced, &run->buffers[run->schedule->input_buffers[n]])) {
                return fw_host_failed(run);
            }
        }
    }
    return true;
}

static bool tell_observer(const fw_run *run, uint32_t step) {
    fw_host *host = run->host;
    return !host->observe || host->observe(host, step, run->symbols, run->program->symbol_count) ||
           fw_host_failed(run);
}

static bool run_directly(fw_run *run, uint32_t number) {
    const fw_step *step = &run->program->plan->steps.at[number];
    bool has_run =
        fw_run_make_buffers(run, &step->allocated) && tell_observer(run, number) && fw_run_step(run, step);
    if (!has_run || (step->kernel != FW_NONE &&
                     !fw_run_report_faults(run, &run->devices[step->device].queue, step->fused.origin))) {
        run->host->is_undone = run->schedule->settings->keeps_journal && fw_run_undo(run, number, has_run);
        return false;
    }
    for (uint32_t n = 0; n < step->freed.count; n++) {
        fw_run_release_buffer(run, step->freed.at[n]);
    }
    return true;
}

bool fw_run_steps(fw_run *run) {
    const fw_plan *plan = run->program->plan;
    for (uint32_t n = 0, end = 0, iteration = 1; n < plan->steps.count; n = FW_MAX(end, n + 1), iteration++) {
        if (iteration % STEPS_PER_POLL == 0 && n <= plan->commit && run->host->poll &&
            !run->host->poll(run->host)) {
            return fw_host_failed(run);
        }
        if ((run->host->replays && !fw_replay_steps(run, n, &end)) || (end <= n && !run_directly(run, n))) {
            return false;
        }
    }
    return tell_observer(run, plan->steps.count) && fw_run_make_buffers(run, &plan->unwritten);
}

bool fw_run_end(fw_run *run, bool is_sound) {
    for (uint32_t n = run->program->plan->devices.count; n-- > 0;) {
        fw_run_device *device = &run->devices[n];
        fw_target *target = run->program->devices[n].target;
        if (device->has_begun && target->end) {
            is_sound = fw_run_select(run, n) && is_sound;
            is_sound = target->end(target, &device->queue) && is_sound;
        }
        if (device->replays) {
            fw_replay_end(device);
        }
        is_sound = is_sound && fw_run_report_faults(run, &device->queue, FW_NONE);
        fw_run_give_back(run, device->device, &device->scratch);
        fw_run_give_back(run, device->device, &device->workspace);
    }
    return is_sound;
}

bool fw_run_deliver(fw_run *run) {
    const fw_graph *graph = run->schedule->graph;
    for (uint32_t n = 0; n < graph->outputs.count; n++) {
        const fw_output *output = &graph->outputs.at[n];
        bool is_tensor = output->value != FW_NONE;
        bool is_integer = !is_tensor && output->size != FW_NONE;
        int64_t integer = is_integer ? fw_run_size(run, output->size) : 0;
        fw_reference tensor;
        if (is_tensor) {
            fw_run_reference(run, run->schedule->places[output->value].buffer, &output->window, &tensor);
        }
        if (!run->host->deliver(run->host, n, is_tensor ? &tensor : NULL, is_integer ? &integer : NULL)) {
            return fw_host_failed(run);
        }
    }
    return true;
}

bool fw_program_check(const fw_program *program, fw_device device, void *stream, fw_error *error) {
    fw_queue queue = {.stream = stream, .error = error};
    for (uint32_t n = 0; n < program->plan->devices.count; n++) {
        fw_target *target = program->devices[n].target;
        if (program->plan->devices.at[n].device == device && target->begin &&
            (!target->begin(target, &queue) || !target->end(target, &queue))) {
            return false;
        }
    }
    return fw_run_report_faults(&(fw_run){.error = error}, &queue, FW_NONE);
}

bool fw_run_open(fw_run *run, const fw_program *program, fw_host *host, const fw_object *inputs,
                 fw_error *error) {
    *run = (fw_run){.program = program, .schedule = program->plan->schedule, .host = host, .error = error};
    const fw_graph *graph = run->schedule->graph;
    run->block = calloc(lay_out(run, NULL), 1);
    lay_out(run, run->block);
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        if (run->block && graph->inputs.at[n].value != FW_NONE) {
            run->buffers[run->schedule->input_buffers[n]] = inputs[n];
        } else if (!run->block && graph->inputs.at[n].role == FW_INPUT_SAVED &&
                   graph->inputs.at[n].value != FW_NONE) {
            host->release(host, inputs[n].handle);
        }
    }
    return run->block || fw_error_set(error, FW_ERROR_MEMORY, "out of memory while starting a run");
}

void fw_run_release_made(fw_run *run) {
    for (uint32_t n = 0; n < run->schedule->buffers.count; n++) {
        fw_run_release_buffer(run, n);
    }
}

void fw_run_close(fw_run *run) {
    fw_run_release_made(run);
    free(run->block);
}

bool fw_program_run(const fw_program *program, fw_host *host, const fw_object *inputs, fw_error *error) {
    fw_run run;
    if (!fw_run_open(&run, program, host, inputs, error)) {
        return false;
    }
    bool is_sound = fw_run_bind(&run, &run.schedule->graph->bindings, inputs) && adopt_saved_inputs(&run);
    if (is_sound) {
        fw_run_widen_slots(&run);
    }
    is_sound = is_sound && fw_run_begin(&run) && fw_run_steps(&run);
    is_sound = fw_run_end(&run, is_sound) && fw_run_deliver(&run);
    fw_run_close(&run);
    return is_sound;
}

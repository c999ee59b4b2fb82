// One run of a program: it binds sizes, takes memory, runs the steps, and gives everything back.
#include "runtime/run.h"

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
    run->slot_offsets = carve(block, &used, plan->slots.count, sizeof *run->slot_offsets);
    run->devices = carve(block, &used, plan->devices.count, sizeof *run->devices);
    run->pointers = carve(block, &used, plan->widest_step, sizeof *run->pointers);
    run->sizes = carve(block, &used, plan->widest_step, sizeof *run->sizes);
    run->references = carve(block, &used, plan->widest_step, sizeof *run->references);
    run->results = carve(block, &used, plan->widest_step, sizeof *run->results);
    return used + 1;
}

static void give_back(const fw_run *run, fw_device device, fw_object *memory) {
    if (memory->handle) {
        run->host->give_back(run->host, device, *memory);
    }
    *memory = (fw_object){0};
}

static void *lend_scratch(fw_queue *queue, size_t bytes) {
    fw_run_device *device = (fw_run_device *)queue;
    fw_host *host = device->run->host;
    if (!device->scratch.handle || bytes > device->scratch_bytes) {
        give_back(device->run, device->device, &device->scratch);
        device->scratch_bytes = FW_MAX(bytes, 1);
        if (!host->lease(host, device->device, device->scratch_bytes, &device->scratch)) {
            fw_host_failed(device->run);
            return NULL;
        }
    }
    return device->scratch.data;
}

static bool report_faults(const fw_run *run, const fw_queue *queue, uint32_t origin) {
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

static bool begin(fw_run *run) {
    const fw_plan *plan = run->program->plan;
    fw_host *host = run->host;
    for (uint32_t n = 0; n < plan->slots.count; n++) {
        const fw_slot *slot = &plan->slots.at[n];
        int64_t bytes = 1;
        for (uint32_t i = 0; i < slot->bytes.count; i++) {
            int64_t needed = fw_run_size(run, slot->bytes.at[i]);
            bytes = FW_MAX(bytes, needed);
        }
        size_t *total = &run->devices[slot->device].workspace_bytes;
        run->slot_offsets[n] = *total;
        *total +=
            ((size_t)bytes + FW_WORKSPACE_ALIGNMENT - 1) / FW_WORKSPACE_ALIGNMENT * FW_WORKSPACE_ALIGNMENT;
    }
    for (uint32_t n = 0; n < plan->devices.count; n++) {
        fw_run_device *device = &run->devices[n];
        fw_target *target = run->program->devices[n].target;
        device->queue = (fw_queue){.pool = host->pool, .error = run->error, .scratch = lend_scratch};
        device->run = run;
        device->device = plan->devices.at[n].device;
        if (!host->stream(host, device->device, &device->queue.stream) ||
            (device->workspace_bytes &&
             !host->lease(host, device->device, device->workspace_bytes, &device->workspace))) {
            return fw_host_failed(run);
        }
        device->has_begun = !target->begin || target->begin(target, &device->queue);
        if (!device->has_begun || !report_faults(run, &device->queue, FW_NONE)) {
            return false;
        }
    }
    return true;
}

static bool make_buffers(fw_run *run, const fw_ids *numbers) {
    const fw_plan *plan = run->program->plan;
    for (uint32_t n = 0; n < numbers->count; n++) {
        const fw_buffer *buffer = &run->schedule->buffers.at[numbers->at[n]];
        fw_object *object = &run->buffers[numbers->at[n]];
        uint32_t slot = plan->buffer_slots[numbers->at[n]];
        bool is_made = true;
        if (slot != FW_NONE) {
            object->data =
                (char *)run->devices[plan->slots.at[slot].device].workspace.data + run->slot_offsets[slot];
        } else if (buffer->kind == FW_BUFFER_PIN) {
            fw_layout layout = fw_run_layout(run, buffer->node);
            is_made = run->host->allocate(run->host, &layout, plan->buffer_outputs[numbers->at[n]], object);
        } else {
            size_t bytes = (size_t)fw_run_size(run, buffer->elements) * fw_dtype_bytes(buffer->node->dtype);
            is_made = run->host->lease(run->host, buffer->node->device, FW_MAX(bytes, 1), object);
        }
        if (!is_made) {
            return fw_host_failed(run);
        }
    }
    return true;
}

static void release_buffer(fw_run *run, uint32_t number) {
    const fw_buffer *buffer = &run->schedule->buffers.at[number];
    fw_object *object = &run->buffers[number];
    if (buffer->kind == FW_BUFFER_TEMPORARY) {
        give_back(run, buffer->node->device, object);
    } else if (object->handle &&
               (buffer->kind != FW_BUFFER_INPUT ||
                run->schedule->graph->inputs.at[buffer->node->number].role == FW_INPUT_SAVED)) {
        run->host->release(run->host, object->handle);
        object->handle = NULL;
    }
}

// Saved tensors and gradients pass through the user's hooks, and no guard has seen their strides.
static bool adopt_saved_inputs(fw_run *run) {
    const fw_graph *graph = run->schedule->graph;
    for (uint32_t n = 0; n < graph->inputs.count && run->host->adopt; n++) {
        const fw_input *input = &graph->inputs.at[n];
        if (input->role == FW_INPUT_SAVED && input->value != FW_NONE && !input->is_flat &&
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

static bool run_steps(fw_run *run) {
    const fw_plan *plan = run->program->plan;
    for (uint32_t n = 0; n < plan->steps.count; n++) {
        const fw_step *step = &plan->steps.at[n];
        if (n % STEPS_PER_POLL == STEPS_PER_POLL - 1 && run->host->poll && !run->host->poll(run->host)) {
            return fw_host_failed(run);
        }
        if (!make_buffers(run, &step->born) || !tell_observer(run, n) || !fw_run_step(run, step) ||
            (step->kernel != FW_NONE &&
             !report_faults(run, &run->devices[step->device].queue, step->fused.origin))) {
            return false;
        }
        for (uint32_t i = 0; i < step->dying.count; i++) {
            release_buffer(run, step->dying.at[i]);
        }
    }
    return tell_observer(run, plan->steps.count) && make_buffers(run, &plan->unwritten);
}

static bool end(fw_run *run, bool is_sound) {
    for (uint32_t n = run->program->plan->devices.count; n-- > 0;) {
        fw_run_device *device = &run->devices[n];
        fw_target *target = run->program->devices[n].target;
        if (device->has_begun && target->end) {
            is_sound = target->end(target, &device->queue) && is_sound;
        }
        is_sound = is_sound && report_faults(run, &device->queue, FW_NONE);
        give_back(run, device->device, &device->scratch);
        give_back(run, device->device, &device->workspace);
    }
    return is_sound;
}

static bool deliver(fw_run *run) {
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

bool fw_program_copy(const fw_program *program, void *stream, const fw_copy *copies, size_t count,
                     fw_error *error) {
    fw_queue queue = {.stream = stream, .error = error};
    for (uint32_t n = 0; n < program->plan->devices.count; n++) {
        fw_target *target = program->devices[n].target;
        if (!target->begin) {
            continue;
        }
        if (!target->begin(target, &queue)) {
            return false;
        }
        bool is_done = true;
        for (size_t i = 0; is_done && i < count; i++) {
            const fw_copy *copy = &copies[i];
            is_done = !copy->bytes || target->start_copy(target, copy->to, copy->from, copy->bytes, &queue);
        }
        if (!target->end(target, &queue) || !is_done) {
            return false;
        }
    }
    return report_faults(&(fw_run){.error = error}, &queue, FW_NONE);
}

bool fw_program_check(const fw_program *program, void *stream, fw_error *error) {
    return fw_program_copy(program, stream, NULL, 0, error);
}

bool fw_program_run(const fw_program *program, fw_host *host, const fw_object *inputs, fw_error *error) {
    fw_run run = {.program = program, .schedule = program->plan->schedule, .host = host, .error = error};
    const fw_graph *graph = run.schedule->graph;
    char *block = calloc(lay_out(&run, NULL), 1);
    lay_out(&run, block);
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        if (block && graph->inputs.at[n].value != FW_NONE) {
            run.buffers[run.schedule->input_buffers[n]] = inputs[n];
        } else if (!block && graph->inputs.at[n].role == FW_INPUT_SAVED &&
                   graph->inputs.at[n].value != FW_NONE) {
            host->release(host, inputs[n].handle);
        }
    }
    if (!block) {
        return fw_error_set(error, FW_ERROR_MEMORY, "out of memory while starting a run");
    }
    bool is_sound = fw_run_bind(&run, &graph->bindings, inputs) && adopt_saved_inputs(&run) && begin(&run) &&
                    run_steps(&run);
    is_sound = end(&run, is_sound) && deliver(&run);
    for (uint32_t n = 0; n < run.schedule->buffers.count; n++) {
        release_buffer(&run, n);
    }
    free(block);
    return is_sound;
}

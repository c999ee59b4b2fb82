// Runs of a model, and what lasts between them. An instance has its own state, memory and CUDA graphs. A run
// checks the sizes of its inputs, picks the program that suits them, copies the inputs to a GPU if it uses
// one, and copies the outputs back.
#include "artifact/instance.h"

#include "runtime/replay.h"

#include <stdlib.h>
#include <string.h>

static void let_go(fw_own_block **blocks, size_t count) {
    for (size_t n = 0; n < count; n++) {
        if (blocks[n]) {
            blocks[n]->users--;
        }
        blocks[n] = NULL;
    }
}

static bool restore_state(fw_instance *instance) {
    const fw_artifact *artifact = &instance->model->artifact;
    const fw_graph *graph = artifact->graph;
    for (uint32_t n = 0; n < artifact->roles.count; n++) {
        const fw_role *role = &artifact->roles.at[n];
        fw_object *state = &instance->arguments[graph->bindings.count + n];
        size_t bytes = fw_constant_bytes(graph, fw_role_node(graph, n));
        if (role->kind == FW_ROLE_STATE &&
            ((!state->handle && !instance->own.host.lease(&instance->own.host, 0, bytes, state)) ||
             !fw_device_copy(instance->own.device, state->data,
                             role->offset < 0 ? NULL : artifact->data.at + role->offset, bytes,
                             instance->own.error))) {
            return false;
        }
    }
    return true;
}

bool fw_begin_call(fw_instance *instance, const fw_pauser *pauser, fw_error *error) {
    if (instance->own.error) {
        return fw_error_set(error, FW_ERROR_INVALID, "a callback cannot use the instance that is generating");
    }
    if (!fw_enter_device(instance->model->device, error)) {
        return false;
    }
    instance->own.error = error;
    instance->own.pauser = pauser;
    return true;
}

bool fw_finish_work(const fw_model *model, fw_error *error) {
    const fw_own_device *device = model->device;
    bool has_ended = fw_device_wait(device, error);
    fw_error fault = {0};
    return (fw_program_check(model->programs->at[0], device->number, device->stream, &fault) ||
            fw_error_set(error, fault.status, "%s", fault.message)) &&
           has_ended;
}

bool fw_instance_reset(fw_instance *instance, fw_error *error) {
    fw_error outcome = {0};
    if (fw_begin_call(instance, NULL, &outcome)) {
        restore_state(instance);
        fw_leave_device(instance->model->device);
        instance->own.error = NULL;
    }
    return fw_report(&outcome, error);
}

fw_instance *fw_instance_new(const fw_model *model, fw_error *error) {
    size_t outputs = model->outputs.count;
    fw_instance *instance = malloc(sizeof *instance);
    if (instance) {
        *instance = (fw_instance){
            .model = model,
            .own = fw_own_host_new(model->device, model->pool),
            .arguments = calloc(model->arguments.count + 1, sizeof(fw_object)),
            .blocks = (fw_own_block **)calloc(model->inputs.count + 2 * outputs + 1, sizeof(fw_own_block *)),
            .copies = (void **)calloc(outputs + 1, sizeof(void *))};
    }
    if (!instance || !instance->arguments || !instance->blocks || !instance->copies) {
        fw_report(&(fw_error){FW_ERROR_MEMORY, "out of memory"}, error);
        fw_instance_free(instance);
        return NULL;
    }
    instance->own.delivered = instance->blocks + model->inputs.count;
    for (uint32_t n = 0; n < model->arguments.count; n++) {
        bool is_symbol = n < model->artifact.graph->bindings.count;
        instance->arguments[n] =
            is_symbol ? (fw_object){.handle = &instance->symbols[n]} : model->arguments.at[n];
    }
    if (!fw_instance_reset(instance, error)) {
        fw_instance_free(instance);
        return NULL;
    }
    return instance;
}

void fw_instance_free(fw_instance *instance) {
    if (!instance) {
        return;
    }
    if (fw_enter_device(instance->model->device, &(fw_error){0})) {
        for (size_t n = 0; n < FW_COUNT(instance->replays); n++) {
            fw_replays_free(instance->replays[n], &instance->own.host);
            fw_replays_free(instance->generator.replays[n], &instance->own.host);
        }
        fw_pinned_free(instance->model->device, instance->generator.reports);
        fw_own_free_blocks(&instance->own, true);
        fw_leave_device(instance->model->device);
    }
    for (uint32_t n = 0; instance->copies && n < instance->model->outputs.count; n++) {
        free(instance->copies[n]);
    }
    free(instance->arguments);
    free((void *)instance->blocks);
    free((void *)instance->copies);
    free(instance);
}

const fw_program *fw_take_program(fw_instance *instance, fw_programs *programs, fw_replays **replays) {
    uint32_t n = fw_find_program(instance->model, programs, instance->symbols);
    if (instance->model->device->gpu && !replays[n]) { // Without the memory for them, it launches as usual.
        replays[n] = fw_replays_new(programs->at[n], NULL, 0, FW_FEWEST_STEPS_IN_A_GRAPH);
    }
    instance->own.host.replays = replays[n];
    return programs->at[n];
}

static bool take_sizes(fw_instance *instance, const fw_ndarray *inputs) {
    const fw_model *model = instance->model;
    size_t bytes = model->artifact.graph->bindings.count * sizeof(int64_t);
    int64_t symbols[FW_MOST_SYMBOLS];
    if (!fw_solve_inputs(model, inputs, symbols, instance->own.error)) {
        return false;
    }
    if (!instance->streak || memcmp(symbols, instance->symbols, bytes) != 0) {
        if (!fw_check_symbols(model, symbols, instance->own.error)) {
            return false;
        }
        memcpy(instance->symbols, symbols, bytes);
        instance->program = fw_take_program(instance, model->programs, instance->replays);
        instance->streak = 0;
        let_go(instance->blocks, model->inputs.count);
    }
    instance->own.keeps_blocks = instance->streak++ > 0;
    return true;
}

static bool overlap(const fw_ndarray *a, const fw_ndarray *b) {
    return (uintptr_t)a->data < (uintptr_t)b->data + fw_ndarray_bytes(b) &&
           (uintptr_t)b->data < (uintptr_t)a->data + fw_ndarray_bytes(a);
}

static bool take_inputs(fw_instance *instance, const fw_ndarray *inputs) {
    const fw_model *model = instance->model;
    for (uint32_t n = 0; n < model->inputs.count; n++) {
        for (uint32_t other = 0; model->inputs.at[n].is_written && other < model->inputs.count; other++) {
            if (other != n && overlap(&inputs[n], &inputs[other])) {
                return fw_error_set(instance->own.error, FW_ERROR_INVALID,
                                    "the input %s is written to, and must not share memory with %s",
                                    model->inputs.at[n].name, model->inputs.at[other].name);
            }
        }
        void *data = inputs[n].data;
        if (model->device->gpu) {
            fw_own_block **block = &instance->blocks[n];
            *block = *block ? *block : fw_own_take(&instance->own, fw_ndarray_bytes(&inputs[n]));
            if (!*block || !fw_device_copy(model->device, (*block)->data, data, fw_ndarray_bytes(&inputs[n]),
                                           instance->own.error)) {
                return false;
            }
            data = (*block)->data;
        }
        instance->arguments[model->artifact.graph->bindings.count + model->input_roles.at[n]].data = data;
    }
    return true;
}

static bool run_program(fw_instance *instance) {
    size_t count = instance->model->outputs.count;
    fw_own_block **earlier = instance->own.delivered + count;
    memcpy((void *)earlier, (const void *)instance->own.delivered, count * sizeof *earlier);
    memset((void *)instance->own.delivered, 0, count * sizeof *earlier);
    let_go(earlier, instance->model->device->gpu ? count : 0); // On the CPU they may be this run's inputs.
    bool is_done =
        fw_program_run(instance->program, &instance->own.host, instance->arguments, instance->own.error);
    let_go(earlier, count);
    return is_done;
}

static bool give_outputs(fw_instance *instance, const fw_ndarray *inputs, fw_ndarray *outputs) {
    const fw_model *model = instance->model;
    const fw_graph *graph = model->artifact.graph;
    const fw_own_device *device = model->device;
    fw_error *error = instance->own.error;
    for (uint32_t n = 0; n < model->inputs.count; n++) {
        if (device->gpu && model->inputs.at[n].is_written &&
            !fw_device_copy(device, inputs[n].data, instance->blocks[n]->data, fw_ndarray_bytes(&inputs[n]),
                            error)) {
            return false;
        }
    }
    for (uint32_t n = 0; n < model->outputs.count; n++) {
        fw_dims shape = fw_shape_of(graph, graph->outputs.at[n].value);
        fw_ndarray output = {model->outputs.at[n].type, shape.rank, {0}, instance->own.delivered[n]->data};
        for (int dim = 0; dim < shape.rank; dim++) {
            output.sizes[dim] = fw_expr_evaluate(graph->algebra, shape.at[dim], instance->symbols, NULL);
        }
        if (device->gpu) {
            void *copy = realloc(instance->copies[n], fw_ndarray_bytes(&output) + 1);
            instance->copies[n] = copy ? copy : instance->copies[n];
            if (!copy || !fw_device_copy(device, copy, output.data, fw_ndarray_bytes(&output), error)) {
                return fw_error_set(error, FW_ERROR_MEMORY, "out of memory for an output");
            }
            output.data = copy;
        }
        outputs[n] = output;
    }
    return true;
}

bool fw_instance_run(fw_instance *instance, const fw_ndarray *inputs, size_t input_count, fw_ndarray *outputs,
                     size_t output_count, fw_error *error) {
    return fw_instance_run_with(instance, NULL, inputs, input_count, outputs, output_count, error);
}

bool fw_instance_run_with(fw_instance *instance, const fw_pauser *pauser, const fw_ndarray *inputs,
                          size_t input_count, fw_ndarray *outputs, size_t output_count, fw_error *error) {
    const fw_model *model = instance->model;
    fw_error outcome = {0};
    if (input_count != model->inputs.count || output_count != model->outputs.count) {
        fw_error_set(&outcome, FW_ERROR_INVALID,
                     "the model is expected to get %u inputs and give %u outputs, not %zu and %zu",
                     model->inputs.count, model->outputs.count, input_count, output_count);
    } else if (fw_begin_call(instance, pauser, &outcome)) {
        (void)(take_sizes(instance, inputs) && take_inputs(instance, inputs) && run_program(instance) &&
               give_outputs(instance, inputs, outputs));
        fw_finish_work(model, &outcome);
        fw_leave_device(model->device);
        instance->own.error = NULL;
    }
    return fw_report(&outcome, error);
}

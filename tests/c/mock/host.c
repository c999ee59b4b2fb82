#include "host.h"

#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "graph/text.h"

#include <stdlib.h>
#include <string.h>

struct mock_tensor {
    mock_tensor *next;
    fw_layout layout;
    size_t bytes;
    uint64_t *data;
    bool is_taken, is_pooled, is_retired;
};

void reset_mock(int architecture, int driver_version) {
    *mock() = (mock_state){.architecture = architecture, .driver_version = driver_version};
}

static void destroy_target(void *target) {
    ((fw_target *)target)->destroy(target);
}

static fw_target *open_target(void *limit, fw_context *context, fw_device device) {
    fw_cuda_options options = {.ordinal = (int)device - 1,
                               .nvrtc_path = MOCK_PATH,
                               .cublaslt_path = MOCK_PATH,
                               .architecture_limit = *(int *)limit};
    fw_error error = {0};
    fw_target *target = device == FW_CPU ? fw_cpu_target_new(&error) : fw_cuda_target_new(&options, &error);
    if (!target) {
        fw_fail(context, error.status, "%s", error.message);
    }
    fw_defer(context, destroy_target, target);
    return target;
}

const fw_program *compile_for_mock(fw_context *context, const char *text, int architecture_limit) {
    return fw_program_compile(fw_graph_parse(context, text), (fw_settings){.verify = true}, open_target,
                              &architecture_limit);
}

static mock_tensor *take(mock_host *host, const fw_layout *layout, bool is_retired) {
    size_t bytes = (size_t)fw_dtype_bytes(layout->dtype);
    for (int dim = 0; dim < layout->rank; dim++) {
        bytes *= (size_t)layout->sizes[dim];
    }
    bytes = (bytes + 4095) / 4096 * 4096;
    mock_tensor *tensor = host->tensors;
    while (tensor &&
           (tensor->is_taken || tensor->is_retired || tensor->bytes != bytes ||
            tensor->layout.device != layout->device || tensor->is_pooled != (host->diversion != NULL))) {
        tensor = tensor->next;
    }
    if (!tensor) {
        tensor = malloc(sizeof *tensor);
        *tensor = (mock_tensor){host->tensors, .bytes = bytes,
                                .data = mock_allocate((int)layout->device - 1, bytes),
                                .is_pooled = host->diversion};
        host->tensors = tensor;
    }
    tensor->layout = *layout;
    tensor->is_taken = true;
    tensor->is_retired = is_retired;
    return tensor;
}

static void free_tensors(mock_host *host, bool only_pooled) {
    for (mock_tensor **link = &host->tensors; *link;) {
        mock_tensor *tensor = *link;
        if (only_pooled && !tensor->is_pooled) {
            link = &tensor->next;
            continue;
        }
        *link = tensor->next;
        mock_free(tensor->data);
        free(tensor);
    }
}

static bool allocate(fw_host *host, const fw_layout *layout, uint32_t output, fw_object *object) {
    (void)output;
    mock_tensor *tensor = take((mock_host *)host, layout, false);
    *object = (fw_object){tensor, tensor->data};
    return true;
}

static bool lease(fw_host *host, fw_device device, size_t bytes, fw_object *memory) {
    return allocate(host, &(fw_layout){FW_U8, device, 1, {(int64_t)bytes}, {1}, 0}, FW_NONE, memory);
}

// Whatever reads memory after its release finds something else there.
static void release(fw_host *callbacks, void *handle) {
    mock_host *host = (mock_host *)callbacks;
    if (handle != &host->pool_users) {
        mock_tensor *tensor = handle;
        tensor->is_taken = false;
        memset(tensor->data, 0xff, tensor->bytes);
    } else if (--host->pool_users == 0) {
        free_tensors(host, true);
    }
}

static void give_back(fw_host *host, fw_device device, fw_object memory) {
    (void)device;
    release(host, memory.handle);
}

static bool find_stream(fw_host *host, fw_device device, void **stream) {
    *stream = device == FW_CPU ? NULL : mock_stream((int)device - 1, ((mock_host *)host)->stream);
    return true;
}

// Every operator gives one result like its first operand, which depends on that and on the settings.
static bool call(fw_host *callbacks, uint32_t id, const fw_reference *operands, uint32_t operand_count,
                 const int64_t *sizes, uint32_t size_count, fw_object *results, uint32_t result_count) {
    (void)operand_count, (void)sizes, (void)size_count, (void)result_count;
    mock_host *host = (mock_host *)callbacks;
    const mock_tensor *operand = operands->handle;
    void *stream = host->diversion;
    if ((stream && host->fails_captured_calls) ||
        (!stream && !find_stream(callbacks, operand->layout.device, &stream))) {
        return false;
    }
    mock_tensor *result = results->handle = take(host, &operand->layout, false);
    mock_operator(stream,
                  id + (uint64_t)(operand->layout.sizes[1] << 8) + ((uint64_t)callbacks->settings << 32),
                  operand->data, result->data);
    return true;
}

static bool adopt(fw_host *host, const fw_layout *traced, fw_object *tensor) {
    (void)host, (void)traced;
    tensor->data = ((mock_tensor *)tensor->handle)->data;
    return true;
}

static bool measure(fw_host *host, void *handle, fw_measure what, int dim, int64_t *value) {
    (void)host, (void)what;
    *value = ((mock_tensor *)handle)->layout.sizes[dim];
    return true;
}

static bool deliver(fw_host *callbacks, uint32_t output, const fw_reference *reference,
                    const int64_t *integer) {
    (void)output, (void)integer;
    mock_host *host = (mock_host *)callbacks;
    mock_tensor *tensor = reference->handle;
    host->result = 31 * host->result + *tensor->data + tensor->is_pooled;
    tensor->is_retired = host->moves_inputs;
    return true;
}

static fw_capture_scope pause_others(fw_host *callbacks) {
    const mock_host *host = (mock_host *)callbacks;
    if (host->is_alone) {
        mock()->forbids_capture = host->scope == FW_CAPTURE_LATER || host->scope == FW_CAPTURE_NOTHING;
    }
    return host->scope;
}

static bool resume_others(fw_host *callbacks) {
    mock_host *host = (mock_host *)callbacks;
    host->diversion = NULL;
    if (host->is_alone) {
        mock()->forbids_capture = true;
    }
    return true;
}

static void *divert(fw_host *callbacks, fw_device device, void *stream) {
    (void)device;
    mock_host *host = (mock_host *)callbacks;
    if (host->scope != FW_CAPTURE_CALLS) {
        abort();
    }
    host->diversion = stream;
    host->pool_users++;
    return &host->pool_users;
}

static void free_host(void *host) {
    free_tensors(host, false);
}

mock_host *new_mock_host(fw_context *context, const fw_program *program) {
    mock_host *host = FW_NEW(context, mock_host, 1);
    *host =
        (mock_host){{NULL, allocate, lease, give_back, call, adopt, measure, find_stream, release, deliver,
                     .pause_others = pause_others, .resume_others = resume_others, .divert = divert},
                    program,
                    .scope = FW_CAPTURE_CALLS};
    fw_defer(context, free_host, host);
    return host;
}

static void free_replays(void *host) {
    fw_replays_free(((fw_host *)host)->replays, host);
}

// Only the operator with id 0 may be captured.
fw_replays *new_replays(fw_context *context, mock_host *host) {
    host->host.replays = fw_replays_new(host->program, (bool[]){true, false}, 2, FW_FEWEST_STEPS_IN_A_GRAPH);
    fw_defer(context, free_replays, host);
    return host->host.replays;
}

uint64_t *mock_input(const mock_host *host, int number) {
    return host->inputs[number]->data;
}

fw_status run_on_mock(mock_host *host, int64_t symbol, uint64_t first) {
    const fw_graph *graph = fw_program_describe(host->program)->graph;
    fw_object inputs[FW_COUNT(host->inputs)];
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        const fw_node *node = fw_node_of(graph, graph->inputs.at[n].value);
        fw_layout layout = {.dtype = node->dtype, .device = node->device, .rank = node->shape.rank};
        for (int dim = 0; dim < layout.rank; dim++) {
            layout.sizes[dim] = fw_expr_evaluate(graph->algebra, node->shape.at[dim], &symbol, NULL);
        }
        mock_tensor **input = &host->inputs[n];
        if (*input && (memcmp((*input)->layout.sizes, layout.sizes, sizeof layout.sizes) != 0 ||
                       (*input)->is_retired)) {
            release(&host->host, *input);
            *input = NULL;
        }
        *input = *input ? *input : take(host, &layout, n == 0 && host->moves_inputs);
        *(*input)->data = first + n;
        inputs[n] = (fw_object){*input, (*input)->data};
    }
    fw_error error = {0};
    host->result = 0;
    host->host.has_replayed = false;
    fw_program_run(host->program, &host->host, inputs, &error);
    return error.status;
}

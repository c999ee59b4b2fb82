// Loading: from a file to a program for this machine, with its weights folded and packed.
#include "artifact/model.h"

#include "base/text.h"

typedef struct {
    fw_context *context;
    const char *path; // Or else the file is given.
    fw_bytes file;
    fw_load_options options;
    fw_model *model;
} loading;

static void unwind_unless(const fw_model *model, bool is_done, const fw_error *error) {
    if (!is_done) {
        fw_fail(model->context, error->status, "%s", error->message);
    }
}

static fw_target *own_target(void *state, fw_context *context, fw_device device) {
    (void)context, (void)device;
    return ((fw_model *)state)->device->target;
}

static void free_weights(void *resource) {
    fw_model *model = resource;
    if (fw_enter_device(model->device, &(fw_error){0})) {
        fw_own_free_blocks(&model->keeper, true);
        fw_leave_device(model->device);
    }
}

// On the CPU they stay in the file.
static bool place_weights(fw_model *model) {
    const fw_artifact *artifact = &model->artifact;
    const uint8_t *data = artifact->data.at;
    if (model->device->gpu) {
        const fw_own_block *block = fw_own_take(&model->keeper, artifact->data.count);
        if (!block ||
            !fw_device_copy(model->device, block->data, data, artifact->data.count, model->keeper.error)) {
            return false;
        }
        data = block->data;
    }
    for (uint32_t n = 0; n < artifact->roles.count; n++) {
        if (artifact->roles.at[n].kind == FW_ROLE_WEIGHT) {
            model->arguments.at[artifact->graph->bindings.count + n].data =
                (void *)(data + artifact->roles.at[n].offset);
        }
    }
    return true;
}

static void fold_weights(fw_model *model, const fw_program *once, uint32_t count) {
    fw_error error = {0};
    FW_RESERVE(model->context, model->arguments, model->arguments.count + count);
    model->keeper.delivered = FW_NEW(model->context, fw_own_block *, count);
    model->keeper.error = &error;
    model->keeper.keeps_blocks = true;
    unwind_unless(model, fw_enter_device(model->device, &error), &error);
    bool is_done = place_weights(model) &&
                   fw_program_run(once, &model->keeper.host, model->arguments.at, &error) &&
                   fw_device_wait(model->device, &error);
    fw_own_free_blocks(&model->keeper, false);
    fw_leave_device(model->device);
    model->keeper.error = NULL;
    unwind_unless(model, is_done, &error);
    for (uint32_t n = 0; n < count; n++) {
        model->arguments.at[model->arguments.count++] = (fw_object){.data = model->keeper.delivered[n]->data};
    }
}

static fw_programs *compile_first(fw_model *model, const fw_graph *graph) {
    fw_programs *programs = FW_NEW(model->context, fw_programs, 1);
    programs->at[programs->count++] = fw_program_compile(graph, (fw_settings){0}, own_target, model);
    return programs;
}

// Hints steer the compiler, and so must be sizes that the model could run with.
static void require_sizes(const fw_model *model, const fw_size_checks *checks, const int64_t *hints) {
    fw_error error = {0};
    unwind_unless(model, fw_check_sizes(checks, hints, model->most_elements, &error), &error);
}

static void compile(fw_model *model) {
    fw_context *context = model->context;
    const fw_graph *graph = model->artifact.graph;
    uint32_t symbol_count = graph->bindings.count;
    int64_t *hints = FW_NEW(context, int64_t, symbol_count);
    bool *is_weight = FW_NEW(context, bool, graph->inputs.count);
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        FW_PUSH(context, model->arguments, (fw_object){.handle = n < symbol_count ? &hints[n] : NULL});
        is_weight[n] = n >= symbol_count && model->artifact.roles.at[n - symbol_count].kind == FW_ROLE_WEIGHT;
    }
    for (uint32_t n = 0; n < symbol_count; n++) {
        hints[n] = fw_expr_hint(graph->algebra, fw_symbol_expr(graph->algebra, n));
    }
    model->checks[0] = fw_find_size_checks(graph);
    require_sizes(model, &model->checks[0], hints);
    fw_describe_ports(model);
    const fw_graph *confined = fw_confine(graph, model->device->number);
    model->checks[1] = fw_find_size_checks(confined);
    require_sizes(model, &model->checks[1], hints);
    fw_frozen halves =
        fw_program_freeze(confined, is_weight, (fw_settings){.owns_weights = true}, own_target, model);
    model->programs = compile_first(model, halves.rest);
    if (fw_is_generator(model)) { // Its two kinds of programs share the folded weights.
        const int64_t step[] = {[FW_SYMBOL_POSITION] = hints[FW_SYMBOL_POSITION], [FW_SYMBOL_COUNT] = 1};
        require_sizes(model, &model->checks[0], step);
        require_sizes(model, &model->checks[1], step);
        model->decoding = compile_first(model, fw_fix_symbol(halves.rest, FW_SYMBOL_COUNT, 1));
    }
    fold_weights(model, fw_program_compile(halves.once, (fw_settings){0}, own_target, model),
                 halves.once->outputs.count);
}

typedef struct {
    const fw_model *model;
    fw_programs *programs;
    const int64_t *symbols;
} variant_request;

static void compile_variant(void *state) {
    const variant_request *request = state;
    fw_programs *programs = request->programs;
    const fw_program *variant =
        fw_program_compile_variant(programs->at[0], request->symbols, own_target, (void *)request->model);
    programs->at[programs->count++] = variant;
}

uint32_t fw_find_program(const fw_model *model, fw_programs *programs, const int64_t *symbols) {
    for (uint32_t n = 0; n < programs->count; n++) {
        if (fw_program_suits(programs->at[n], symbols)) {
            return n;
        }
    }
    // The first program is correct for any sizes, so it also serves if no other can be compiled.
    bool is_compiled =
        model->device->gpu && programs->count < FW_COUNT(programs->at) &&
        fw_guard_in_c_locale(model->context, compile_variant, &(variant_request){model, programs, symbols});
    return is_compiled ? programs->count - 1 : 0;
}

static void load(void *state) {
    loading *from = state;
    fw_context *context = from->context;
    fw_model *model = from->model = FW_NEW(context, fw_model, 1);
    int64_t limit = from->options.most_elements;
    model->context = context;
    model->most_elements = limit > 0 ? FW_MIN(limit, FW_MOST_ELEMENTS) : FW_MOST_ELEMENTS;
    fw_bytes file = from->path ? fw_map_file(context, from->path) : from->file;
    model->pool = fw_pool_new(context, from->options.threads);
    model->artifact = fw_artifact_read(context, file, model->pool);
    model->device = fw_open_device(context, &from->options);
    model->keeper = fw_own_host_new(model->device, model->pool);
    fw_defer(context, free_weights, model);
    compile(model);
}

static fw_model *finish_loading(loading from, const fw_load_options *options, fw_error *error) {
    fw_error outcome = {0};
    from.options = options ? *options : (fw_load_options){0};
    from.context = fw_context_new();
    if (!from.context) {
        fw_error_set(&outcome, FW_ERROR_MEMORY, "out of memory");
    } else if (!fw_guard_in_c_locale(from.context, load, &from)) {
        const fw_error *cause = fw_context_error(from.context);
        fw_error_set(&outcome, cause->status, "%s: %s", from.path ? from.path : "the model", cause->message);
        fw_context_free(from.context);
    }
    return fw_report(&outcome, error) ? from.model : NULL;
}

fw_model *fw_model_load(const char *path, const fw_load_options *options, fw_error *error) {
    return finish_loading((loading){.path = path ? path : ""}, options, error);
}

fw_model *fw_model_from_bytes(fw_bytes file, const fw_load_options *options, fw_error *error) {
    return finish_loading((loading){.file = file}, options, error);
}

void fw_model_free(fw_model *model) {
    if (model) {
        fw_context_free(model->context);
    }
}

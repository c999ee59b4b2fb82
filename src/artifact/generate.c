// Generates tokens from a model whose inputs are those of a generator (docs/format.md). One graph reads new
// tokens and chooses the next. The prompt goes through it in chunks, and each later token through a program
// for exactly one, which runtime/loop.c repeats. The host only reads reports, so a GPU can run ahead of it.
#include "artifact/instance.h"

#include "runtime/loop.h"

#include <string.h>

enum {
    LONGEST_CHUNK = 512,    // Of a prompt. It bounds the memory of the attention's scores.
    MOST_ITERATIONS = 1024, // Of one loop.
    INVALID_SCORES = 2,     // A bit of a report's status.
};

typedef struct {
    int64_t status, token;
} report;

typedef struct {
    fw_repetition loop; // First, so that its callbacks lead back here.
    fw_instance *instance;
    const fw_generation *asked;
    fw_error *error;
    int64_t length, end; // How many tokens there are, with the prompt's, and how many there may be.
    int64_t vocabulary;
    bool is_over, has_device;
} generation;

bool fw_is_generator(const fw_model *model) {
    static const struct {
        const char *name;
        fw_type type;
        int rank;
        int64_t size; // Its first. As in a port -1 varies, and here 0 is any constant.
    } expected[FW_GENERATOR_INPUTS] = {
        [FW_GENERATOR_TOKENS] = {"tokens", FW_TYPE_I64, 1, 0},
        [FW_GENERATOR_REPORT] = {"report", FW_TYPE_I64, 1, 2},
        [FW_GENERATOR_SEED] = {"seed", FW_TYPE_I64, 1, 1},
        [FW_GENERATOR_POSITION] = {"position", FW_TYPE_BOOL, 2, -1},
        [FW_GENERATOR_COUNT] = {"count", FW_TYPE_BOOL, 2, -1},
        [FW_GENERATOR_VOCABULARY] = {"vocabulary", FW_TYPE_BOOL, 2, 0},
    };
    const fw_graph *graph = model->artifact.graph;
    bool fits = model->inputs.count == FW_GENERATOR_INPUTS && !model->outputs.count &&
                graph->bindings.count == FW_GENERATOR_SYMBOLS;
    for (uint32_t n = 0; fits && n < FW_GENERATOR_INPUTS; n++) {
        const fw_port *port = &model->inputs.at[n];
        fits = strcmp(port->name, expected[n].name) == 0 && port->type == expected[n].type &&
               port->rank == expected[n].rank && (port->rank == 1 || port->sizes[1] == 0) &&
               (expected[n].size ? port->sizes[0] == expected[n].size : port->sizes[0] > 0);
    }
    for (uint32_t n = 0; fits && n < FW_GENERATOR_SYMBOLS; n++) {
        const fw_node *node = fw_role_node(graph, model->input_roles.at[FW_GENERATOR_POSITION + n]);
        fits =
            node->shape.at[0] == fw_symbol_expr(graph->algebra, n) && fw_symbol_lower(graph->algebra, n) <= 1;
    }
    return fits;
}

static bool check_request(generation *g) {
    const fw_model *model = g->instance->model;
    const fw_generation *asked = g->asked;
    if (!model->decoding) {
        return fw_error_set(g->error, FW_ERROR_INVALID,
                            "the model is no generator: `fatwood.export_generator` writes those");
    }
    if (!asked || !asked->prompt || !asked->prompt_length) {
        return fw_error_set(g->error, FW_ERROR_INVALID, "the prompt needs at least one token");
    }
    int64_t most = model->inputs.at[FW_GENERATOR_TOKENS].sizes[0];
    if (asked->prompt_length >= (size_t)most) {
        return fw_error_set(
            g->error, FW_ERROR_LIMIT,
            "the prompt has %zu tokens, and leaves no room within the model's max_length of %lld",
            asked->prompt_length, (long long)most);
    }
    g->vocabulary = model->inputs.at[FW_GENERATOR_VOCABULARY].sizes[0];
    for (size_t n = 0; n < asked->prompt_length; n++) {
        if (asked->prompt[n] < 0 || asked->prompt[n] >= g->vocabulary) {
            return fw_error_set(g->error, FW_ERROR_INVALID,
                                "token %zu of the prompt is %lld, and must be from 0 to %lld", n,
                                (long long)asked->prompt[n], (long long)g->vocabulary - 1);
        }
    }
    size_t room = (size_t)most - asked->prompt_length;
    g->end =
        (int64_t)(asked->prompt_length + FW_MIN(asked->max_new_tokens ? asked->max_new_tokens : room, room));
    return true;
}

static uint32_t argument_of(const fw_model *model, uint32_t input) {
    return FW_GENERATOR_SYMBOLS + model->input_roles.at[input];
}

// The inputs stay on the device from one generation to the next, so that its graphs keep their addresses.
static bool take_memory(generation *g) {
    fw_instance *instance = g->instance;
    const fw_model *model = instance->model;
    for (uint32_t n = 0; n < FW_COUNT(instance->generator.inputs); n++) {
        fw_own_block **block = &instance->generator.inputs[n];
        size_t bytes = (size_t)model->inputs.at[n].sizes[0] * sizeof(int64_t);
        *block = *block ? *block : fw_own_take(&instance->own, bytes);
        if (!*block) {
            return false;
        }
        instance->arguments[argument_of(model, n)].data = (*block)->data;
    }
    void **reports = &instance->generator.reports;
    *reports =
        *reports ? *reports : fw_pinned_allocate(model->device, MOST_ITERATIONS * sizeof(report), g->error);
    return *reports;
}

static bool fill_input(const generation *g, uint32_t input, int64_t start, const void *from, int64_t count) {
    int64_t *data = g->instance->generator.inputs[input]->data;
    return fw_device_copy(g->instance->model->device, data + start, from, (size_t)count * sizeof *data,
                          g->error);
}

// Gives the caller a token, and returns whether to go on. Meanwhile the device is free, so that a slow
// callback holds up no other thread, and any callback may use other instances.
static bool give_token(generation *g, report given) {
    if (given.status & INVALID_SCORES) {
        return fw_error_set(g->error, FW_ERROR_VALUE, "the probabilities of the next token hold NaN");
    }
    if (given.token < 0 || given.token >= g->vocabulary) {
        return fw_error_set(g->error, FW_ERROR_VALUE, "the model chose %lld, which is not in its vocabulary",
                            (long long)given.token);
    }
    fw_own_device *device = g->instance->model->device;
    fw_leave_device(device);
    bool goes_on = !g->asked->on_token || g->asked->on_token(g->asked->state, given.token);
    g->has_device = fw_enter_device(device, g->error);
    g->is_over = ++g->length == g->end || given.status || !goes_on;
    return g->has_device && !g->is_over;
}

// Each chunk's run writes its choice after it, where the next chunk then goes.
static bool read_prompt(generation *g) {
    fw_instance *instance = g->instance;
    const fw_model *model = instance->model;
    int64_t total = (int64_t)g->asked->prompt_length;
    for (int64_t count = 0; g->length < total; g->length += count) {
        count = FW_MIN(total - g->length, LONGEST_CHUNK);
        instance->symbols[FW_SYMBOL_POSITION] = g->length + 1;
        instance->symbols[FW_SYMBOL_COUNT] = count;
        if (!fw_check_symbols(model, instance->symbols, g->error) ||
            !fill_input(g, FW_GENERATOR_TOKENS, g->length, g->asked->prompt + g->length, count) ||
            !fw_program_run(fw_take_program(instance, model->programs, instance->replays),
                            &instance->own.host, instance->arguments, g->error)) {
            return false;
        }
    }
    report *first = instance->generator.reports;
    return fw_device_copy(model->device, first, instance->generator.inputs[FW_GENERATOR_REPORT]->data,
                          sizeof *first, g->error) &&
           fw_finish_work(model, g->error) && give_token(g, *first);
}

// A file is not trusted with any sizes that have not been checked. A GPU is busy with the last step
// meanwhile.
static bool check_iteration(fw_repetition *loop) {
    const generation *g = (generation *)loop;
    return fw_check_symbols(g->instance->model, loop->integers + (size_t)loop->started * loop->width,
                            g->error);
}

static bool tell_token(fw_repetition *loop, uint32_t iteration) {
    return give_token((generation *)loop, ((const report *)loop->reports)[iteration]);
}

// One loop, which may end before the generation does. A step too many only writes past the tokens that count.
static bool decode(generation *g) {
    fw_instance *instance = g->instance;
    const fw_model *model = instance->model;
    int64_t symbols[MOST_ITERATIONS][FW_GENERATOR_SYMBOLS];
    uint32_t count = (uint32_t)FW_MIN(g->end - g->length, MOST_ITERATIONS);
    for (uint32_t n = 0; n < count; n++) {
        symbols[n][FW_SYMBOL_POSITION] = g->length + n;
        symbols[n][FW_SYMBOL_COUNT] = 1;
    }
    if (!fw_check_symbols(model, symbols[0], g->error)) {
        return false;
    }
    memcpy(instance->symbols, symbols[0], sizeof symbols[0]);
    g->loop = (fw_repetition){.count = count,
                              .integers = symbols[0],
                              .width = FW_GENERATOR_SYMBOLS,
                              .report = argument_of(model, FW_GENERATOR_REPORT),
                              .report_length = sizeof(report) / sizeof(int64_t),
                              .reports = instance->generator.reports,
                              .runs_ahead = model->device->gpu,
                              .prepare = check_iteration,
                              .tell = tell_token};
    const fw_program *program = fw_take_program(instance, model->decoding, instance->generator.replays);
    bool is_done = fw_program_repeat(program, &instance->own.host, instance->arguments, &g->loop, g->error);
    if (g->is_over && g->error->status == FW_ERROR_HOST) { // That is how a callback ends a loop.
        *g->error = (fw_error){0};
    }
    return is_done;
}

static void generate(generation *g) {
    fw_instance *instance = g->instance;
    instance->streak = 0; // The symbols will not be those of the last plain run.
    instance->own.keeps_blocks = false;
    bool goes_on = take_memory(g) && fill_input(g, FW_GENERATOR_SEED, 0, &g->asked->seed, 1) &&
                   fill_input(g, FW_GENERATOR_REPORT, 0, &(report){0}, 2) && read_prompt(g);
    instance->own.keeps_blocks = true;
    while (goes_on) {
        goes_on = decode(g);
    }
    if (g->has_device) {
        fw_finish_work(instance->model, g->error);
        fw_leave_device(instance->model->device);
    }
}

bool fw_instance_generate(fw_instance *instance, const fw_generation *asked, fw_error *error) {
    return fw_instance_generate_with(instance, NULL, asked, error);
}

bool fw_instance_generate_with(fw_instance *instance, const fw_pauser *pauser, const fw_generation *asked,
                               fw_error *error) {
    fw_error outcome = {0};
    generation g = {.instance = instance, .asked = asked, .error = &outcome, .has_device = true};
    if (check_request(&g) && fw_begin_call(instance, pauser, &outcome)) {
        generate(&g);
        instance->own.error = NULL;
    }
    return fw_report(&outcome, error);
}

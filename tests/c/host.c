#include "host.h"

#include "base/os.h"
#include "check.h"
#include "cpu/cpu.h"
#include "graph/build.h"
#include "graph/text.h"
#include "system.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

// Poison is NaN in every float type, and no valid bool.
enum { GUARD_BYTES = 256, LEASE_ALIGNMENT = 256, GUARD = 0xa5, POISON = 0xff };

const char REFUSED_ALLOCATION[] = "the host refused an allocation";

static size_t round_up(size_t bytes, size_t multiple) {
    return (bytes + multiple - 1) / multiple * multiple;
}

// The CPU's memory ends at a page that traps, which sanitizers cannot arrange for generated code.
static void *allocate_before_trap(const test_memory *memory, size_t bytes) {
    (void)memory;
    size_t page = page_bytes();
    size_t usable = round_up(bytes, page);
    char *start = fw_allocate_pages(usable + page);
    return start && forbid_pages(start + usable, page) ? start + usable - bytes : NULL;
}

static void free_before_trap(const test_memory *memory, void *data, size_t bytes) {
    (void)memory;
    size_t page = page_bytes();
    size_t usable = round_up(bytes, page);
    fw_free_pages((char *)data + bytes - usable, usable + page);
}

static void copy_bytes(const test_memory *memory, void *to, const void *from, size_t bytes) {
    (void)memory;
    memcpy(to, from, bytes);
}

static const test_memory cpu_memory = {
    allocate_before_trap, free_before_trap, copy_bytes, copy_bytes, NULL, NULL};

// A tensor, a lease or an integer. It stays allocated until the run has been checked.
typedef struct block {
    struct block *next;
    const test_memory *memory;
    char *start;          // Guard bytes, the data, and guard bytes again.
    unsigned char *image; // A copy of all that on the host.
    size_t bytes, total_bytes;
    fw_layout layout;
    int64_t integer;
    int holders; // The run's references, and the test's.
    bool is_kept;
} block;

typedef struct {
    bool is_tensor, is_integer;
    fw_reference tensor;
    int64_t integer;
} delivery;

typedef struct {
    fw_host callbacks;
    fw_context *context;
    const fw_graph *graph;
    trial how;
    block *blocks;
    fw_object *inputs;
    delivery *outputs;
    uint32_t allocations, delivered;
    const char *complaint;
} test_host;

static bool complain(test_host *host, const char *complaint) {
    host->complaint = host->complaint ? host->complaint : complaint;
    return false;
}

static block *new_block(test_host *host, fw_device device, size_t bytes, size_t alignment, const void *data) {
    const test_memory *memory = device == FW_CPU ? &cpu_memory : host->how.gpu;
    size_t total = GUARD_BYTES + round_up(bytes, alignment) + (device == FW_CPU ? 0 : GUARD_BYTES);
    block *made = malloc(sizeof *made + total);
    char *start = made ? memory->allocate(memory, total) : NULL;
    if (!start) {
        free(made);
        complain(host, "the test ran out of memory");
        return NULL;
    }
    *made = (block){host->blocks, memory, start, (unsigned char *)(made + 1), bytes, total, .holders = 1};
    memset(made->image, GUARD, total);
    if (data) {
        memcpy(made->image + GUARD_BYTES, data, bytes);
    } else {
        memset(made->image + GUARD_BYTES, POISON, bytes);
    }
    memory->write(memory, start, made->image, total);
    return host->blocks = made;
}

static void free_blocks(void *state) {
    test_host *host = state;
    while (host->blocks) {
        block *next = host->blocks->next;
        host->blocks->memory->free(host->blocks->memory, host->blocks->start, host->blocks->total_bytes);
        free(host->blocks);
        host->blocks = next;
    }
}

static bool take(test_host *host, const fw_layout *layout, size_t bytes, size_t alignment,
                 fw_object *object) {
    bool is_refused = ++host->allocations == host->how.failing_allocation;
    block *made = is_refused ? NULL : new_block(host, layout->device, bytes, alignment, NULL);
    if (made) {
        made->layout = *layout;
        *object = (fw_object){made, made->start + GUARD_BYTES};
    }
    return made;
}

static bool allocate(fw_host *host, const fw_layout *layout, uint32_t output, fw_object *tensor) {
    (void)output;
    return take((test_host *)host, layout, layout_bytes(layout), 1, tensor);
}

static bool lease(fw_host *host, fw_device device, size_t bytes, fw_object *memory) {
    return take((test_host *)host, &(fw_layout){.device = device}, bytes, LEASE_ALIGNMENT, memory);
}

static void release(fw_host *host, void *handle) {
    block *released = handle;
    if (--released->holders < released->is_kept) {
        complain((test_host *)host, "the run released something that it did not hold");
    }
    if (released->holders == 0 && released->memory == &cpu_memory) {
        memset(released->start + GUARD_BYTES, POISON, released->bytes);
    }
}

static void give_back(fw_host *host, fw_device device, fw_object memory) {
    (void)device;
    release(host, memory.handle);
}

static bool measure(fw_host *host, void *handle, fw_measure what, int dim, int64_t *value) {
    const block *measured = handle;
    if (what == FW_MEASURE_VALUE) {
        *value = measured->integer;
        return true;
    }
    if (dim >= measured->layout.rank) {
        return complain((test_host *)host, "the run measured a dimension that is not there");
    }
    *value = (what == FW_MEASURE_SIZE ? measured->layout.sizes : measured->layout.strides)[dim];
    return true;
}

static bool stream(fw_host *host, fw_device device, void **found) {
    *found = device == FW_CPU ? NULL : ((test_host *)host)->how.gpu->stream;
    return true;
}

static bool deliver(fw_host *callbacks, uint32_t output, const fw_reference *tensor, const int64_t *integer) {
    test_host *host = (test_host *)callbacks;
    if (output != host->delivered++ || output >= host->graph->outputs.count) {
        return complain(host, "the outputs came out of order");
    }
    host->outputs[output] = (delivery){.is_integer = integer, .integer = integer ? *integer : 0};
    if (tensor) {
        block *base = tensor->handle;
        base->holders += !base->is_kept;
        base->is_kept = true;
        host->outputs[output] = (delivery){.is_tensor = true, .tensor = *tensor};
    }
    return true;
}

static void place_inputs(test_host *host, const sample *inputs) {
    const fw_graph *graph = host->graph;
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        fw_input input = graph->inputs.at[n];
        const fw_layout *layout = &inputs->layouts[n];
        size_t bytes = input.value == FW_NONE ? 0 : layout_bytes(layout);
        block *placed = new_block(host, layout->device, bytes, 1, inputs->memories[n]);
        CHECK(placed);
        placed->layout = *layout;
        placed->is_kept = true;
        placed->holders += input.role == FW_INPUT_SAVED;
        host->inputs[n] = (fw_object){placed, placed->start + GUARD_BYTES};
    }
    for (uint32_t n = 0; n < graph->bindings.count; n++) {
        fw_binding binding = graph->bindings.at[n];
        if (binding.measure == FW_MEASURE_VALUE) {
            ((block *)host->inputs[binding.source].handle)->integer = inputs->symbols[binding.symbol];
        }
    }
}

// Brings every block's image up to date, and checks its guards and holders.
static void inspect_blocks(test_host *host) {
    for (block *each = host->blocks; each; each = each->next) {
        each->memory->read(each->memory, each->image, each->start, each->total_bytes);
        for (size_t i = 0; i < each->total_bytes - each->bytes; i++) {
            if (each->image[i < GUARD_BYTES ? i : i + each->bytes] != GUARD) {
                complain(host, "the run wrote outside a buffer");
            }
        }
        if (each->holders > each->is_kept) {
            complain(host, "the run kept something that it should have released");
        }
    }
}

static const char *output_difference(const test_host *host, const sample *inputs, uint32_t n,
                                     const fw_dense *expected) {
    const fw_output *output = &host->graph->outputs.at[n];
    delivery *got = &host->outputs[n];
    if (got->is_tensor != (output->value != FW_NONE) ||
        got->is_integer != (output->value == FW_NONE && output->size != FW_NONE)) {
        return "it is of the wrong kind";
    }
    if (!got->is_tensor) {
        fw_dense integer = {.dtype = FW_I64, .count = 1, .data = &got->integer};
        return got->is_integer ? dense_difference(host->context, &integer, expected, 0) : NULL;
    }
    const fw_node *node = fw_node_of(host->graph, output->value);
    const block *base = got->tensor.handle;
    if (node->op == FW_OP_INPUT && base != host->inputs[node->input].handle) {
        return "it is not the input itself";
    }
    fw_layout layout = layout_of(host->graph, output->value, node->strides, inputs->symbols);
    if (memcmp(layout.strides, base->layout.strides, layout.rank * sizeof(int64_t)) != 0) {
        return "its strides differ";
    }
    for (uint32_t i = 0; i < host->graph->updates.count; i++) {
        if (node->op == FW_OP_INPUT && host->graph->updates.at[i].input == node->input) {
            return NULL; // Its memory is compared as an input's.
        }
    }
    layout = got->tensor.is_view ? got->tensor.window : base->layout;
    layout.dtype = base->layout.dtype;
    if (layout_bytes(&layout) > base->bytes) {
        return "its window leaves its tensor";
    }
    fw_dense actual = gather_dense(host->context, &layout, base->image + GUARD_BYTES);
    return dense_difference(host->context, &actual, expected, host->how.tolerance);
}

// Compares all of an input's memory, so that the gaps between its elements count too.
static const char *input_difference(const test_host *host, const sample *inputs, uint32_t n,
                                    const fw_dense *updates) {
    const fw_graph *graph = host->graph;
    const block *placed = host->inputs[n].handle;
    fw_dtype dtype = placed->layout.dtype;
    int64_t span = (int64_t)placed->bytes / fw_dtype_bytes(dtype);
    fw_dense actual = {dtype, 1, {span}, span, placed->image + GUARD_BYTES};
    fw_dense expected = {
        dtype, 1, {span}, span, fw_duplicate(host->context, inputs->memories[n], placed->bytes, 1)};
    double tolerance = TOLERANCE_NONE;
    for (uint32_t i = 0; i < graph->updates.count; i++) {
        const fw_update *update = &graph->updates.at[i];
        if (update->input == n) {
            fw_layout layout = layout_of(graph, update->value, update->strides, inputs->symbols);
            for (int64_t position = 0; position < updates[i].count; position++) {
                fw_scalar element = fw_scalar_load(dtype, updates[i].data, position);
                fw_scalar_store(dtype, expected.data, layout_address(&layout, position), element);
            }
            tolerance = host->how.tolerance;
        }
    }
    return dense_difference(host->context, &actual, &expected, tolerance);
}

static const char *result_difference(const test_host *host, const sample *inputs,
                                     const fw_outcome *expected) {
    const fw_graph *graph = host->graph;
    if (host->delivered != graph->outputs.count) {
        return "some outputs never came";
    }
    for (uint32_t n = 0; n < graph->outputs.count; n++) {
        const char *difference = output_difference(host, inputs, n, &expected->outputs[n]);
        if (difference) {
            return fw_format(host->context, "output %u: %s", n, difference);
        }
    }
    for (uint32_t n = 0; n < graph->inputs.count; n++) {
        bool is_callers = graph->inputs.at[n].value != FW_NONE && graph->inputs.at[n].role != FW_INPUT_SAVED;
        const char *difference = is_callers ? input_difference(host, inputs, n, expected->updates) : NULL;
        if (difference) {
            return fw_format(host->context, "the memory of input %u: %s", n, difference);
        }
    }
    return NULL;
}

static fw_error run_once(test_host *host, const fw_program *program, const sample *inputs) {
    fw_error error = {0};
    host->delivered = 0;
    place_inputs(host, inputs);
    if (fw_program_run(program, &host->callbacks, host->inputs, &error) != (error.status == FW_OK)) {
        complain(host, "the run's result and its error disagree");
    }
    inspect_blocks(host);
    return error;
}

static const char *run_difference(test_host *host, const fw_program *program) {
    const trial *how = &host->how;
    sample inputs = sample_inputs(host->graph, how->symbols, how->seed, how->draw);
    fw_outcome expected = fw_graph_interpret(host->graph, inputs.elements, inputs.symbols);
    fw_error error = run_once(host, program, &inputs);
    if (how->gpu && expected.faults && error.status == FW_OK) {
        error = run_once(host, program, &inputs); // A GPU may report a fault at the start of the next run.
    }
    if (host->complaint) {
        return host->complaint;
    }
    if (how->failing_allocation && host->allocations >= how->failing_allocation) {
        return error.status == FW_ERROR_HOST ? REFUSED_ALLOCATION : "the run ignored a refused allocation";
    }
    if (expected.faults && (error.status == FW_ERROR_INDEX || error.status == FW_ERROR_VALUE)) {
        return NULL;
    }
    if (error.status != FW_OK) {
        return fw_format(host->context, "the run failed: %s", error.message);
    }
    return expected.faults ? "the run missed a fault" : result_difference(host, &inputs, &expected);
}

const char *program_difference(const fw_graph *graph, const fw_program *program, trial how) {
    fw_context *context = graph->context;
    fw_pool pool = fw_spawning_pool(FW_MAX(how.threads, 1));
    test_host *host = FW_NEW(context, test_host, 1);
    *host = (test_host){
        .callbacks = {.pool = &pool,
                      .allocate = allocate,
                      .lease = lease,
                      .give_back = give_back,
                      .measure = measure,
                      .stream = stream,
                      .release = release,
                      .deliver = deliver},
        .context = context,
        .graph = graph,
        .how = how,
        .inputs = FW_NEW(context, fw_object, graph->inputs.count),
        .outputs = FW_NEW(context, delivery, graph->outputs.count),
    };
    fw_defer(context, free_blocks, host);
    const char *difference = run_difference(host, program);
    free_blocks(host);
    return difference;
}

static void destroy_target(void *target) {
    ((fw_target *)target)->destroy(target);
}

typedef struct {
    fw_target *of_device[2];
} targets;

static fw_target *find_target(void *state, fw_context *context, fw_device device) {
    targets *known = state;
    CHECK(device < FW_COUNT(known->of_device));
    if (device == FW_CPU && !known->of_device[device]) {
        known->of_device[device] = fw_cpu_target_new(&(fw_error){0});
        CHECK(known->of_device[device]);
        fw_defer(context, destroy_target, known->of_device[device]);
    }
    CHECK(known->of_device[device]);
    return known->of_device[device];
}

fw_program *compile_graph(fw_graph *graph, trial how) {
    bool is_on_cpu = true;
    for (uint32_t n = 0; n < graph->nodes.count; n++) {
        is_on_cpu = is_on_cpu && graph->nodes.at[n].device == FW_CPU;
    }
    for (uint32_t n = 0; how.gpu && is_on_cpu && n < graph->nodes.count; n++) {
        graph->nodes.at[n].device = 1;
    }
    fw_graph_verify(graph);
    targets known = {0};
    known.of_device[how.gpu != NULL] = how.target;
    fw_settings settings = {.disabled = how.disabled, .verify = true, .log = how.log};
    return fw_program_compile(graph, settings, find_target, &known);
}

void check_program(const fw_graph *graph, const fw_program *program, trial how) {
    const char *difference = program_difference(graph, program, how);
    if (difference) {
        fw_text text = {.context = graph->context};
        for (uint32_t n = 0; how.symbols && n < fw_symbol_count(graph->algebra); n++) {
            fw_print(&text, "# s%u = %" PRId64 "\n", n, how.symbols[n]);
        }
        fw_graph_print(&text, graph);
        FAIL("%s, with seed %" PRIu64 ", in\n%s", difference, how.seed, fw_text_string(&text));
    }
}

const fw_program *check_graph(fw_graph *graph, trial how) {
    const fw_program *program = compile_graph(graph, how);
    check_program(graph, program, how);
    return program;
}

const fw_program *check_graph_text(fw_context *context, const char *text, trial how) {
    return check_graph(fw_graph_parse(context, text), how);
}

fw_value add_input(fw_graph *graph, fw_dtype dtype, fw_dims shape, fw_order order) {
    return fw_input_tensor(graph, dtype, FW_CPU, shape, fw_dense_strides(graph->algebra, shape, order));
}

void add_output(fw_graph *graph, fw_value x) {
    fw_dims strides = fw_dense_strides(graph->algebra, fw_shape_of(graph, x), fw_row_major());
    FW_PUSH(graph->context, graph->outputs,
            (fw_output){.value = fw_pin(graph, x, strides, graph->outputs.count + 1), .size = FW_NONE});
}

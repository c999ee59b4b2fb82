// A model that has been loaded.
#ifndef FW_ARTIFACT_MODEL_H
#define FW_ARTIFACT_MODEL_H

#include "artifact/confine.h"
#include "artifact/format.h"
#include "artifact/host.h"

// A symbol is `(size - offset) / factor`, for one size of an input.
typedef struct {
    uint32_t input;
    int dim;
    int64_t factor, offset;
} fw_solution;

// The programs of a model, of which all but the first are compiled when a run needs them. Only a GPU's
// target chooses kernels by a size here, and its runs go one at a time, so the device's lock guards this.
typedef struct {
    const fw_program *at[1 + FW_MOST_VARIANTS];
    uint32_t count;
} fw_programs;

// The inputs and the symbols of a generator, in order.
enum {
    FW_GENERATOR_TOKENS,
    FW_GENERATOR_REPORT,
    FW_GENERATOR_SEED,
    FW_GENERATOR_POSITION,
    FW_GENERATOR_COUNT,
    FW_GENERATOR_VOCABULARY,
    FW_GENERATOR_INPUTS
};
enum { FW_SYMBOL_POSITION, FW_SYMBOL_COUNT, FW_GENERATOR_SYMBOLS };

struct fw_model {
    fw_context *context;
    fw_artifact artifact;
    fw_size_checks checks[2]; // Of the file's graph, and of the confined one.
    int64_t most_elements;
    const fw_pool *pool;
    fw_own_device *device;
    fw_own_host keeper; // Of the weights that have been copied or folded.

    fw_programs *programs;
    fw_programs *decoding;          // Only of a generator: those for one new token.
    FW_VECTOR(fw_object) arguments; // Of a program, with the weights filled in.

    FW_VECTOR(fw_port) inputs;
    FW_VECTOR(fw_port) outputs;
    fw_ids input_roles;
    fw_solution *solutions;
    const char *description;
};

// `file` must outlast the model, and be aligned as its data is.
fw_model *fw_model_from_bytes(fw_bytes file, const fw_load_options *options, fw_error *error);

// `fw_instance_run`, for a caller that can pause its other threads.
bool fw_instance_run_with(fw_instance *instance, const fw_pauser *pauser, const fw_ndarray *inputs,
                          size_t input_count, fw_ndarray *outputs, size_t output_count, fw_error *error);

// generate.c
bool fw_is_generator(const fw_model *model);
bool fw_instance_generate_with(fw_instance *instance, const fw_pauser *pauser, const fw_generation *asked,
                               fw_error *error);

// The position of the program for a run with these symbols. The caller has entered the device.
uint32_t fw_find_program(const fw_model *model, fw_programs *programs, const int64_t *symbols);

// ports.c
void fw_describe_ports(fw_model *model);

// Checks the inputs against their ports, and finds the value of each symbol.
bool fw_solve_inputs(const fw_model *model, const fw_ndarray *inputs, int64_t *symbols, fw_error *error);

// That the model can run with these sizes.
bool fw_check_symbols(const fw_model *model, const int64_t *symbols, fw_error *error);

static inline size_t fw_ndarray_bytes(const fw_ndarray *array) {
    size_t bytes = fw_type_bytes(array->type);
    for (int dim = 0; dim < array->rank; dim++) {
        bytes *= (size_t)array->sizes[dim];
    }
    return bytes;
}

static inline size_t fw_constant_bytes(const fw_graph *graph, const fw_node *node) {
    return (size_t)fw_dims_hint(graph->algebra, node->shape) * (size_t)fw_dtype_bytes(node->dtype);
}

// Gives the caller the outcome, if it wants it.
static inline bool fw_report(const fw_error *outcome, fw_error *error) {
    if (error) {
        *error = *outcome;
    }
    return outcome->status == FW_OK;
}

#endif

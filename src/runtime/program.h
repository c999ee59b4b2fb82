// Compiling a graph to a program, and running it.
#ifndef FW_RUNTIME_PROGRAM_H
#define FW_RUNTIME_PROGRAM_H

#include "passes/passes.h"
#include "plan/target.h"

typedef struct fw_program fw_program;

// Gives the target of a device, or unwinds with FW_ERROR_UNAVAILABLE.
typedef fw_target *fw_target_finder(void *state, fw_context *context, fw_device device);

// The context of the graph's algebra owns the program. The settings' traits are filled in here.
fw_program *fw_program_compile(const fw_graph *graph, fw_settings settings, fw_target_finder *find_target,
                               void *state);

// A program is correct for any sizes. But where a target has chosen a kernel by the hint of a symbolic size,
// the choice only suits some of them. For the others, a host compiles a variant: the same graph, with the
// same inputs and outputs, and with the symbols of that run as its hints. Only those that inputs bind are
// read.
enum { FW_MOST_VARIANTS = 8 }; // Beside the first program.
bool fw_program_suits(const fw_program *program, const int64_t *symbols);
fw_program *fw_program_compile_variant(const fw_program *program, const int64_t *symbols,
                                       fw_target_finder *find_target, void *state);

// `fw_partition_graph` and `fw_freeze_graph`, after the targets have made the choices that they can make yet.
fw_partition fw_program_partition(const fw_graph *joint, uint32_t forward_output_count, fw_settings settings,
                                  fw_target_finder *find_target, void *state);
const fw_graph *fw_program_recompute(const fw_graph *step, fw_ids passes, fw_settings settings,
                                     fw_target_finder *find_target, void *state);
fw_frozen fw_program_freeze(const fw_graph *graph, const bool *is_weight, fw_settings settings,
                            fw_target_finder *find_target, void *state);

typedef struct {
    uint32_t kernels; // Distinct generated ones.
    uint32_t steps, cache_hits;
    uint32_t quantized_products;

    bool uses_gpu;
    bool has_variants;   // It does not suit all sizes.
    const char *warning; // Why a kernel is a slower one than was planned, or NULL.

    const fw_graph *graph; // After the passes.
    fw_ids calls;          // The id of each step of the host.
} fw_program_facts;

const fw_program_facts *fw_program_describe(const fw_program *program);

// Its steps, kernels and buffers as JSON, for a run with these values of the symbols, or with NULL the
// hints that it was compiled with.
void fw_program_print(fw_text *text, const fw_program *program, const int64_t *symbols);

// One of the host's values: `handle` is the host's, and `data` is a tensor's first element.
typedef struct {
    void *handle, *data;
} fw_object;

typedef struct {
    fw_dtype dtype;
    fw_device device;
    int rank;
    int64_t sizes[FW_MAX_RANK], strides[FW_MAX_RANK];
    int64_t offset; // Of a window: elements past its base's first.
} fw_layout;

// An operand of a call, or an output: a borrowed handle, perhaps through a window.
typedef struct {
    void *handle;
    bool is_view;
    fw_layout window;
} fw_reference;

// While any stream is being captured, CUDA fails each thread that waits for the whole device. So a host says
// what may be captured without harm to the other threads of its process.
typedef enum {
    FW_CAPTURE_LATER, // Nothing for now.
    FW_CAPTURE_NOTHING,
    FW_CAPTURE_LIBRARIES, // The other threads stay paused, as long as no operator of the host runs.
    FW_CAPTURE_CALLS,     // No other thread may use the device.
} fw_capture_scope;

typedef struct fw_replays fw_replays;

// What the caller of a run provides. A callback that returns false ends the run with FW_ERROR_HOST.
typedef struct fw_host fw_host;

struct fw_host {
    const fw_pool *pool;

    // A new tensor, which the run releases. It will be delivered as `output`, unless that is FW_NONE.
    bool (*allocate)(fw_host *host, const fw_layout *layout, uint32_t output, fw_object *tensor);

    // Plain memory, aligned to 256 bytes, which the run gives back.
    bool (*lease)(fw_host *host, fw_device device, size_t bytes, fw_object *memory);
    void (*give_back)(fw_host *host, fw_device device, fw_object memory);

    // Runs an operator, and sets the handles of its results, which the run releases. Null means none.
    bool (*call)(fw_host *host, uint32_t id, const fw_reference *operands, uint32_t operand_count,
                 const int64_t *sizes, uint32_t size_count, fw_object *results, uint32_t result_count);

    // Sets the data of a result of a call, or of a saved input, that a step addresses. If the tensor's
    // strides are not the traced ones, the host first replaces it with a copy that has them.
    bool (*adopt)(fw_host *host, const fw_layout *traced, fw_object *tensor);

    bool (*measure)(fw_host *host, void *handle, fw_measure measure, int dim, int64_t *value);
    bool (*stream)(fw_host *host, fw_device device, void **stream);
    void (*release)(fw_host *host, void *handle);

    // Receives each output in order: a tensor, or else an integer, or else nothing.
    bool (*deliver)(fw_host *host, uint32_t output, const fw_reference *tensor, const int64_t *integer);

    // If set, is asked now and then between steps whether to go on.
    bool (*poll)(fw_host *host);

    // If set, is told of each step before it runs, and then of the number past the last.
    bool (*observe)(fw_host *host, uint32_t step, const int64_t *symbols, uint32_t symbol_count);

    uint32_t settings; // As in `fw_queue`.

    // A run that fails sets this if its program keeps a journal, and its inputs are as they were.
    bool is_undone;

    // The rest is for a host that wants graphs (replay.h). The run sets `has_replayed` if it launches one.
    fw_replays *replays;
    bool has_replayed;

    // Around the building of a graph that needs captures. The failure of a callback between the two only
    // means that there is no graph, unless `resume_others` returns false.
    fw_capture_scope (*pause_others)(fw_host *host);
    bool (*resume_others)(fw_host *host);

    // Until `resume_others`, the host works on this stream, and the memory that it takes stays reserved for
    // the graphs of the run's own stream, as long as the handle that it returns is held. NULL if it cannot.
    void *(*divert)(fw_host *host, fw_device device, void *stream);
};

// Takes one object for each of the graph's inputs. They are borrowed, but for those with the role
// FW_INPUT_SAVED, which the run releases whatever happens. Any number of threads may run one program at once.
bool fw_program_run(const fw_program *program, fw_host *host, const fw_object *inputs, fw_error *error);

// Reports the faults that have come to light on this stream of a device, as a run does first.
bool fw_program_check(const fw_program *program, fw_device device, void *stream, fw_error *error);

#endif

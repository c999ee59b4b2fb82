// Runs a model that `fatwood.export` wrote, without Python or PyTorch.
//
//     fw_error error;
//     fw_model *model = fw_model_load("model.fw", NULL, &error);
//     fw_instance *instance = model ? fw_instance_new(model, &error) : NULL;
//     fw_ndarray input = {FW_TYPE_F32, 2, {1, 784}, pixels}, output;
//     if (!instance || !fw_instance_run(instance, &input, 1, &output, 1, &error)) {
//         puts(error.message);
//     }
//
// A function that fails returns NULL or false, and fills in `error`, which may be NULL. None prints or
// aborts. Paths and messages are UTF-8 on Windows.
#ifndef FATWOOD_H
#define FATWOOD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if !defined(FW_PUBLIC) && defined(__GNUC__)
#define FW_PUBLIC __attribute__((visibility("default")))
#elif !defined(FW_PUBLIC)
#define FW_PUBLIC
#endif

typedef enum {
    FW_OK = 0,
    FW_ERROR_MEMORY = 1,
    FW_ERROR_INVALID = 2,     // A file or an argument is malformed.
    FW_ERROR_UNSUPPORTED = 3, // Such as a newer version of the format, or an operator with no lowering.
    FW_ERROR_LIMIT = 4,       // The input is past a stated limit.
    FW_ERROR_UNAVAILABLE = 5, // This machine lacks an encoder, executable memory or a CUDA library.
    FW_ERROR_INDEX = 6,       // A tensor held an index that is out of range.
    FW_ERROR_VALUE = 7,       // A tensor held another value that its operator refuses.
    FW_ERROR_DEVICE = 8,      // The driver or a device library failed.
    FW_ERROR_HOST = 9,        // A callback failed, and its owner knows why.
    FW_ERROR_INTERNAL = 10,
    FW_ERROR_FILE = 11, // A file could not be read or written.
} fw_status;

typedef struct {
    fw_status status;
    char message[1024];
} fw_error;

// A bool is one byte, 0 or 1. No model takes or gives bfloat16: its inputs and outputs are float32 instead.
typedef enum {
    FW_TYPE_BOOL = 0,
    FW_TYPE_U8 = 1,
    FW_TYPE_I8 = 2,
    FW_TYPE_I16 = 3,
    FW_TYPE_I32 = 4,
    FW_TYPE_I64 = 5,
    FW_TYPE_F16 = 6,
    FW_TYPE_BF16 = 7,
    FW_TYPE_F32 = 8,
    FW_TYPE_F64 = 9,
} fw_type;

FW_PUBLIC const char *fw_type_name(fw_type type); // As NumPy has it.
FW_PUBLIC size_t fw_type_bytes(fw_type type);

enum { FW_MOST_DIMENSIONS = 16 };

// Dense and row-major, in the host's memory on any device.
typedef struct {
    fw_type type;
    int rank;
    int64_t sizes[FW_MOST_DIMENSIONS];
    void *data;
} fw_ndarray;

// An input or an output. It lasts as long as its model.
typedef struct {
    const char *name;
    const char *description; // As in "int64[s0, s1]". Sizes with the same name must agree.
    fw_type type;
    int rank;
    int64_t sizes[FW_MOST_DIMENSIONS];   // Each is -1 if it varies.
    int64_t example[FW_MOST_DIMENSIONS]; // The sizes that it was exported with.
    bool is_written;                     // Of an input: a run changes its data.
} fw_port;

// Zero is the default of every field.
typedef struct {
    const char *device; // "cpu", "cuda" or "cuda:N".
    int threads;        // On the CPU. The default is one for each that the process may use, within its quota.
    int64_t most_elements;  // Of any one tensor, to bound what a file can ask for. The default is 2^40.
    const char *nvrtc_path; // The default is to ask the dynamic linker.
    const char *cublaslt_path;
    void *reserved[8];
} fw_load_options;

// A model is compiled for this machine as it is loaded, and on a GPU again for sizes that need other kernels.
// Any number of threads may share it.
typedef struct fw_model fw_model;

// `options` may be NULL. The file is mapped, and must not be written to while the model lasts.
FW_PUBLIC fw_model *fw_model_load(const char *path, const fw_load_options *options, fw_error *error);
FW_PUBLIC void fw_model_free(fw_model *model); // After its instances.

FW_PUBLIC size_t fw_model_input_count(const fw_model *model);
FW_PUBLIC size_t fw_model_output_count(const fw_model *model);
FW_PUBLIC const fw_port *fw_model_input(const fw_model *model, size_t number); // NULL past the last.
FW_PUBLIC const fw_port *fw_model_output(const fw_model *model, size_t number);
FW_PUBLIC const char *fw_model_describe(const fw_model *model); // All of that and more, for people.

// An instance has working memory, and its own copy of the model's state, such as a cache of keys and values.
// One thread uses it at a time.
typedef struct fw_instance fw_instance;

FW_PUBLIC fw_instance *fw_instance_new(const fw_model *model, fw_error *error);
FW_PUBLIC void fw_instance_free(fw_instance *instance);

// Fills in the outputs. Their data is the instance's, until its next run has ended; it may be that run's
// input.
FW_PUBLIC bool fw_instance_run(fw_instance *instance, const fw_ndarray *inputs, size_t input_count,
                               fw_ndarray *outputs, size_t output_count, fw_error *error);

// What to generate. Zero is the default of every field but the prompt's.
typedef struct {
    const int64_t *prompt;
    size_t prompt_length;
    size_t max_new_tokens; // The default is as many as the model has room for.
    uint64_t seed;         // Of a model that samples. The same seed and prompt give the same tokens again.

    // It gets each new token, an end token too, and returns whether to go on. It must not use this instance.
    bool (*on_token)(void *state, int64_t token);
    void *state;
    void *reserved[8];
} fw_generation;

// Continues a prompt with a model that `fatwood.export_generator` wrote. It stops at an end token, when the
// model's `max_length` or `max_new_tokens` is reached, or when the callback says so, and none of those is a
// failure. Each call starts a new text.
FW_PUBLIC bool fw_instance_generate(fw_instance *instance, const fw_generation *generation, fw_error *error);

// Puts the state back as it was exported.
FW_PUBLIC bool fw_instance_reset(fw_instance *instance, fw_error *error);

#ifdef __cplusplus
}
#endif

#endif

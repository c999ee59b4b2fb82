// A host whose GPUs are those of the stand-in driver in mock.h.
#ifndef FW_TESTS_MOCK_HOST_H
#define FW_TESTS_MOCK_HOST_H

#include "mock.h"
#include "runtime/replay.h"

typedef struct mock_tensor mock_tensor;

// Like PyTorch's allocator, it hands out again the memory that it has been given back.
typedef struct {
    fw_host host;
    const fw_program *program;
    int stream;             // The number of the one that it uses on each device.
    fw_capture_scope scope; // What it answers when asked to pause others.
    bool moves_inputs;      // Input 0 and the outputs then never have the same address twice.
    bool is_alone;          // Whether it may tell the driver that captures are forbidden outside pauses.
    bool fails_captured_calls;

    mock_tensor *tensors, *inputs[8];
    uint64_t result; // A hash of the outputs.
    int pool_users;
    void *diversion;
} mock_host;

// The stand-in starts afresh, and the graph's devices are its own. All of these end with the context.
void reset_mock(int architecture, int driver_version);
const fw_program *compile_for_mock(fw_context *context, const char *text, int architecture_limit);
fw_replays *new_replays(fw_context *context, mock_host *host);
mock_host *new_mock_host(fw_context *context, const fw_program *program);

// Runs with this value of every symbol. Input n starts with `first + n`.
fw_status run_on_mock(mock_host *host, int64_t symbol, uint64_t first);

uint64_t *mock_input(const mock_host *host, int number); // Of the last run.

#endif

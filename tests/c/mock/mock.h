// A stand-in for CUDA's driver, NVRTC and cuBLASLt, with two devices. A test that links to it gets it from
// every request for the driver's file.
//
// It checks each call: the current context must own the stream, function and memory that are named, and
// memory must not have been freed. Work runs at once, and stands for its result by a hash: a launch writes,
// to the first 8 bytes of each result, one of its code, its sizes and the first 8 bytes of each operand. Two
// runs thus give equal results only if they did the same work on the same values, wherever those lay.
#ifndef FW_TESTS_MOCK_H
#define FW_TESTS_MOCK_H

#include "base/os.h"

#define MOCK_API __attribute__((visibility("default")))
#define MOCK_PATH FW_CUDA_DRIVER_FILE

enum { MOCK_DEVICES = 2, MOCK_BAD_INDEX = 666 }; // A check fails on an operand that starts with that.

typedef struct {
    int architecture, driver_version;
    bool forbids_capture;
    const char *uncompilable; // NVRTC fails on a source that has this.
    int failing_call;         // If not 0, counts down, and the call on a graph that takes it to 0 fails.
    size_t library_workspace; // What cuBLASLt asks for. It clears the start with a memset.

    // What has happened.
    char complaint[128];
    char architecture_option[32];
    int launches, graph_launches, builds, updates, early_edges, memsets, tf32_products;
    int idle_waits; // For an event after which nothing had been launched.
    struct {
        float alpha, beta;
        uint32_t epilogue;
        int32_t batch;
    } last_matmul;
    int graphs, allocations, events; // That exist.
} mock_state;

MOCK_API mock_state *mock(void);
MOCK_API void *mock_stream(int device, int number); // Up to 8 for each device.
MOCK_API void *mock_allocate(int device, size_t bytes);
MOCK_API void mock_free(void *memory);
MOCK_API void *mock_current_context(void);

// An operator of a host, which hashes one operand into one result.
MOCK_API void mock_operator(void *stream, uint64_t identity, const void *operand, void *result);

// The caller's own capture. A stall holds work back likewise, unseen. Ending either gives that work as a
// graph.
MOCK_API void mock_begin_capture(void *stream);
MOCK_API void mock_stall(void *stream);
MOCK_API void *mock_end_capture(void *stream);
MOCK_API void mock_run_graph(void *graph);
MOCK_API void mock_free_graph(void *graph);

#endif

// What a run asks of its host, without PyTorch.
#ifndef FW_ARTIFACT_HOST_H
#define FW_ARTIFACT_HOST_H

#include "artifact/device.h"
#include "runtime/program.h"

// Memory stays for the next run, which takes the same blocks if it has the same sizes.
typedef struct fw_own_block {
    struct fw_own_block *next;
    void *data;
    size_t bytes;
    uint32_t users;
} fw_own_block;

// For a caller that can pause its other threads: `pause_others` and `resume_others` of `fw_host`.
typedef struct {
    fw_capture_scope (*pause)(void *state);
    bool (*resume)(void *state);
    void *state;
} fw_pauser;

// A tensor's handle is its block, and a symbol's points to its value.
typedef struct {
    fw_host host;
    const fw_own_device *device;
    const fw_pauser *pauser; // Or NULL.
    fw_error *error;
    fw_own_block *blocks;
    fw_own_block **delivered; // For each output. Each has one use, which is the owner's to end.
    bool keeps_blocks;        // Otherwise the unused ones are freed before a new one is made.
} fw_own_host;

fw_own_host fw_own_host_new(const fw_own_device *device, const fw_pool *pool);

// NULL after setting the error.
fw_own_block *fw_own_take(fw_own_host *own, size_t bytes);

// The unused ones, or all.
void fw_own_free_blocks(fw_own_host *own, bool frees_all);

#endif

// Chooses among candidate launches of a step by timing them, once for a device. The choice is kept with the
// cubins.
#ifndef FW_CUDA_TUNING_H
#define FW_CUDA_TUNING_H

#include "cuda/compile.h"

typedef struct {
    const char *name; // Tells the step from every other.
    int count;
    bool (*run)(void *state, int candidate, fw_queue *queue); // It must be harmless to repeat.
    void *state;
} fw_cuda_candidates;

// -1 if they cannot be timed now, as during a capture.
int fw_cuda_quickest(const fw_cuda_compiler *compiler, const fw_cuda_device *device,
                     const fw_cuda_candidates *candidates, fw_queue *queue);

#endif

// Chooses among ways to do a step by timing them, once for a device. The choice is kept with the cubins.
#ifndef FW_CUDA_TUNING_H
#define FW_CUDA_TUNING_H

#include "cuda/compile.h"

typedef struct {
    const char *name; // Tells the step from every other.
    int count;
    bool (*run)(void *state, int way, fw_queue *queue); // It must be harmless to repeat.
    void *state;
} fw_cuda_ways;

// -1 if they cannot be timed now, as during a capture.
int fw_cuda_quickest(const fw_cuda_compiler *compiler, const fw_cuda_device *device, const fw_cuda_ways *ways,
                     fw_queue *queue);

#endif

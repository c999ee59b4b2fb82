// CUDA targets for tests.
#ifndef FW_TESTS_GPU_H
#define FW_TESTS_GPU_H

#include "host.h"

// A trial on the first GPU. Skips the test if there is none.
trial gpu_trial(void);

// Compiles a graph for an architecture such as 90, with no GPU. Skips the test if there is no NVRTC.
const fw_program *compile_offline(fw_graph *graph, int architecture);

// What the passes and the planner know of any GPU, and of one with `wgmma`. These need no GPU.
fw_traits cuda_traits(void);
fw_traits hopper_traits(void);

#endif

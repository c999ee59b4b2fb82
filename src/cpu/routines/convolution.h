// What the two ways to convolve share.
#ifndef FW_CPU_ROUTINES_CONVOLUTION_H
#define FW_CPU_ROUTINES_CONVOLUTION_H

#include "cpu/routines/simd.h"
#include "graph/routines/convolve.h"

typedef struct {
    fw_packing packing;
    float windows[FW_BLOCK_ROWS * FW_PANEL_DEPTH];
} worker_memory;

typedef struct {
    const fw_simd *simd;
    const fw_routine *routine;
    const fw_array *out, *image, *weights;
    const float *bias;
    const float *filter_weights; // For small groups: the weights in row-major order,
    int64_t row_parts;           // and the tasks of each row of pixels.
    const fw_tile_hook *hook;
    int64_t pixels, taps, channels, filters; // The last two are a group's.
    fw_blocks blocks;
    worker_memory *memories;

    // One step of the depth takes so many taps of so many channels, which lie together in the weights.
    int64_t step_taps, step_channels;
    bool are_taps_innermost;
} convolution;

// Up to FW_BLOCK_ROWS pixels, for some filters of one group. It does not call the hook.
void fw_convolve_directly(const convolution *c, worker_memory *memory, int64_t first, int64_t pixels,
                          int64_t filter, int64_t filters);

bool fw_suits_winograd(const convolution *c);
bool fw_convolve_by_winograd(const convolution *c, int workers, fw_queue *queue);

#endif

// Blocked transposes. Where an access of a pointwise kernel steps across memory from lane to lane, and along
// it in another loop, the kernel runs a tile at a time. A tile of that buffer is transposed into the nearest
// cache first, or out of it afterwards, and the machine code sees only rows.
#ifndef FW_CPU_STAGING_H
#define FW_CPU_STAGING_H

#include "cpu/frame.h"

enum { FW_MOST_STAGED = 3 };

typedef struct {
    uint32_t count;                  // Each has a buffer for its tile, after the kernel's own.
    fw_ref accesses[FW_MOST_STAGED]; // In the kernel as it was.
    uint32_t across;                 // The loop in which they run along memory.
    int64_t rows, columns;           // Of a tile: its extent in that loop, and in the vector loop.
} fw_staging;

// Returns the kernel that works on the tiles, or the same one if nothing is staged.
const fw_kernel *fw_stage_transposes(fw_context *context, const fw_kernel *kernel, fw_staging *staging);

// Runs the code of the staged kernel over the box in the frame.
void fw_run_staged(const fw_kernel *kernel, const fw_staging *staging, fw_frame *frame,
                   fw_machine_function *code, const void *constants);

#endif

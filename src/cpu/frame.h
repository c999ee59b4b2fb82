// How generated code is called, and how it calls back for what it has no instructions for.
#ifndef FW_CPU_FRAME_H
#define FW_CPU_FRAME_H

#include "kernel/ir.h"

enum { FW_MOST_LANES = 16, FW_FRAME_ALIGNMENT = 64 };

// A vector of a register type. A bool is an i32 with every bit alike.
typedef union {
    int32_t i32[FW_MOST_LANES];
    int64_t i64[FW_MOST_LANES];
    float f32[FW_MOST_LANES];
    double f64[FW_MOST_LANES];
} fw_lanes;

// What a call back is to do.
typedef struct {
    uint16_t op, to, from;
    uint16_t count; // Of lanes, or 0 for the active ones.
} fw_lane_task;

// The start of a kernel's working memory. The kernel's own slots follow the arguments.
typedef struct {
    fw_lanes operands[3], result; // Of a call back.
    uint32_t faults[FW_MOST_LANES];
    fw_lane_task task;
    int64_t active;      // How many lanes of the last, partial vector count.
    int64_t is_in_place; // Whether a buffer that the kernel writes is the memory of another.
    int64_t begin[FW_MAX_LOOPS], end[FW_MAX_LOOPS];
    int64_t arguments[]; // The buffers, and then the sizes.
} fw_frame;

typedef void fw_machine_function(fw_frame *frame, const void *constants);

typedef struct {
    FW_VECTOR(uint8_t) code;      // An `fw_machine_function`.
    FW_VECTOR(uint8_t) constants; // To be aligned like a frame.
    size_t frame_bytes;
    bool takes_pairs; // A range of the vector loop that starts at an odd position must have only one point.
} fw_machine_code;

typedef void fw_lane_function(fw_frame *frame);

// Sets the result to a pointwise operator of the operands.
fw_lane_function fw_apply_lanes;

// The same, only in the lanes that the last of the frame's operands marks.
fw_lane_function fw_apply_rare_lanes;

// Joins operand 1 into the elements of type `to` whose addresses are operand 0, one after another.
fw_lane_function fw_join_lanes;

#endif

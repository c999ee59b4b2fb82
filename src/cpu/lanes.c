// The C functions that generated code calls for what it has no instructions for. Operands and results pass
// through the frame of frame.h, and each lane is computed in turn.
#include "cpu/frame.h"

#include <string.h>

static fw_scalar read_lane(const fw_lanes *lanes, fw_dtype dtype, int64_t lane) {
    return dtype == FW_BOOL ? (fw_scalar){.integer = lanes->i32[lane] & 1}
                            : fw_scalar_load(dtype, lanes, lane);
}

static int64_t lane_count(const fw_frame *frame) {
    return frame->task.count ? frame->task.count : frame->active;
}

// Neighbours mostly share a block of four words.
static void draw_lanes(fw_frame *frame, int64_t count) {
    const int64_t *keys = frame->operands[0].i64;
    const int64_t *positions = frame->operands[1].i64;
    uint32_t words[4];
    for (int64_t lane = 0; lane < count; lane++) {
        if (lane == 0 || keys[lane] != keys[lane - 1] || positions[lane] >> 2 != positions[lane - 1] >> 2) {
            fw_philox((uint64_t)keys[lane], 0, (uint64_t)positions[lane] >> 2, words);
        }
        frame->result.i32[lane] = (int32_t)words[positions[lane] & 3];
    }
}

static void apply_lane(fw_frame *frame, int64_t lane) {
    fw_op op = frame->task.op;
    fw_dtype to = frame->task.to;
    fw_dtype from = frame->task.from;
    fw_scalar operands[3];
    for (int i = fw_op_describe(op)->arity; i-- > 0;) {
        operands[i] = read_lane(&frame->operands[i], from, lane);
    }
    fw_scalar_store(fw_dtype_register(to), &frame->result, lane, fw_scalar_apply(op, to, from, operands));
}

void fw_apply_lanes(fw_frame *frame) {
    int64_t count = lane_count(frame);
    if (frame->task.op == FW_OP_PHILOX) {
        draw_lanes(frame, count);
        return;
    }
    for (int64_t lane = 0; lane < count; lane++) {
        apply_lane(frame, lane);
    }
}

// In a hash every dividend is large, so those are not rare enough to take the general way.
void fw_apply_rare_lanes(fw_frame *frame) {
    fw_op op = frame->task.op;
    bool divides_longs = frame->task.from == FW_I64 && (op == FW_OP_DIV || op == FW_OP_REM);
    const int64_t *x = frame->operands[0].i64;
    const int64_t *y = frame->operands[1].i64;
    for (int64_t lane = lane_count(frame); lane-- > 0;) {
        if (divides_longs && y[lane] > 0) {
            frame->result.i64[lane] = op == FW_OP_DIV ? x[lane] / y[lane] : x[lane] % y[lane];
        } else if (frame->operands[2].i32[lane]) {
            apply_lane(frame, lane);
        }
    }
}

void fw_join_lanes(fw_frame *frame) {
    fw_op op = frame->task.op;
    fw_dtype to = frame->task.to;
    fw_dtype from = frame->task.from;
    int64_t count = lane_count(frame);
    for (int64_t lane = 0; lane < count; lane++) {
        void *element = NULL;
        memcpy((void *)&element, &frame->operands[0].i64[lane], sizeof element);
        if (op == FW_OP_ADD && to == FW_F32) {
            *(float *)element += frame->operands[1].f32[lane];
        } else {
            fw_scalar operands[] = {fw_scalar_load(to, element, 0),
                                    read_lane(&frame->operands[1], from, lane)};
            fw_scalar_store(to, element, 0, fw_scalar_apply(op, to, from, operands));
        }
    }
}

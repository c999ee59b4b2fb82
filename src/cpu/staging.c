// Finds the accesses of a kernel that transpose, and runs it tile by tile. See staging.h.
#include "cpu/staging.h"

#include "cpu/transpose.h"

#include <string.h>

enum { TILE_BYTES = 1 << 14, WIDEST_TILE = 128, WHOLE_ROWS = 16, FEWEST_POINTS = 256 };

// Whether an address can be worked out before the code runs, and stays the same along the vector loop.
static bool is_foreseen(const fw_kernel *kernel, fw_ref ref) {
    const fw_inst *inst = &kernel->insts.at[ref];
    bool is_so = inst->is_address && inst->op != FW_OP_CAST && !(inst->varies >> kernel->vector_loop & 1);
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        is_so = is_so && is_foreseen(kernel, inst->operands[i]);
    }
    return is_so;
}

// Whether an address is the position in a loop, plus terms that do not vary with it.
static bool runs_along(const fw_kernel *kernel, fw_ref ref, uint32_t loop) {
    const fw_inst *inst = &kernel->insts.at[ref];
    if (inst->op != FW_OP_ADD) {
        return inst->kind == FW_INST_LOOP && inst->number == loop;
    }
    bool is_left = kernel->insts.at[inst->operands[0]].varies >> loop & 1;
    return !(kernel->insts.at[inst->operands[is_left]].varies >> loop & 1) &&
           runs_along(kernel, inst->operands[!is_left], loop);
}

static bool is_transposed(const fw_kernel *kernel, const fw_inst *inst, uint32_t loop) {
    if ((inst->kind != FW_INST_LOAD && inst->kind != FW_INST_STORE) || inst->op) {
        return false;
    }
    bool is_scattered =
        !fw_has_step(kernel, inst, 0) && !fw_has_step(kernel, inst, 1) && !fw_has_step(kernel, inst, -1);
    return is_scattered && runs_along(kernel, inst->operands[0], loop) &&
           is_foreseen(kernel, inst->operands[0]) && is_foreseen(kernel, inst->operands[1]) &&
           !(kernel->insts.at[inst->operands[1]].varies >> loop & 1);
}

static int64_t longest(const fw_kernel *kernel, uint32_t loop) {
    return kernel->loops[loop].extent < 0 ? INT32_MAX : FW_MIN(kernel->loops[loop].extent, INT32_MAX);
}

static fw_staging find_staging(const fw_kernel *kernel) {
    fw_staging found = {0};
    bool is_fit = kernel->outer_count == kernel->loop_count;
    for (uint32_t loop = 0; loop < kernel->loop_count; loop++) {
        is_fit = is_fit && !kernel->loops[loop].collides;
    }
    int64_t length = longest(kernel, kernel->vector_loop);
    int bytes = 1;
    for (uint32_t loop = kernel->vector_loop; is_fit && !found.count && loop-- > 0;) {
        bool is_large = longest(kernel, loop) * length >= FEWEST_POINTS;
        for (fw_ref ref = 0; is_large && ref < kernel->insts.count && found.count < FW_MOST_STAGED; ref++) {
            if (is_transposed(kernel, &kernel->insts.at[ref], loop)) {
                found.accesses[found.count++] = ref;
                found.across = loop;
                bytes = FW_MAX(bytes, fw_dtype_bytes(kernel->insts.at[ref].dtype));
            }
        }
    }
    if (found.count) { // A tile of few rows is the wider for it.
        int64_t elements = TILE_BYTES / bytes;
        int64_t widest =
            FW_MAX(WIDEST_TILE, elements / longest(kernel, found.across) / WHOLE_ROWS * WHOLE_ROWS);
        found.columns = FW_MIN(length, widest);
        found.rows = elements / found.columns;
        found.rows -= found.rows > WHOLE_ROWS ? found.rows % WHOLE_ROWS : 0;
    }
    return found;
}

const fw_kernel *fw_stage_transposes(fw_context *context, const fw_kernel *kernel, fw_staging *staging) {
    *staging = find_staging(kernel);
    if (!staging->count) {
        return kernel;
    }
    fw_kernel *staged = fw_kernel_copy(context, kernel);
    staged->insts.count = 0;
    FW_PUSH(context, staged->insts,
            (fw_inst){FW_INST_LOOP, .dtype = FW_I64, .number = staging->across,
                      .varies = 1U << staging->across, .is_address = true});
    fw_ref pitch = fw_add_address_constant(context, staged, staging->columns);
    fw_ref row = fw_add_address(context, staged, FW_OP_MUL, 0, pitch);
    fw_ref step = fw_add_address_constant(context, staged, 1);
    uint32_t shift = staged->insts.count;
    for (fw_ref ref = 0, n = 0; ref < kernel->insts.count; ref++) {
        fw_inst inst = kernel->insts.at[ref];
        for (uint32_t i = 0; i < inst.operand_count; i++) {
            inst.operands[i] += shift;
        }
        if (n < staging->count && ref == staging->accesses[n]) {
            inst.operands[0] = row;
            inst.operands[1] = step;
            inst.number = kernel->buffers.count + n++;
            FW_PUSH(context, staged->buffers,
                    (fw_parameter){inst.dtype, .is_written = inst.kind == FW_INST_STORE});
        }
        FW_PUSH(context, staged->insts, inst);
    }
    fw_kernel_drop_dead_code(context, staged, NULL, 0);
    return staged;
}

// An address at the first point of the frame's box.
static int64_t evaluate(const fw_kernel *kernel, const fw_frame *frame, const int64_t *sizes, fw_ref ref) {
    const fw_inst *inst = &kernel->insts.at[ref];
    if (inst->kind != FW_INST_APPLY) {
        return inst->kind == FW_INST_CONSTANT
                   ? inst->scalar.integer
                   : (inst->kind == FW_INST_LOOP ? frame->begin : sizes)[inst->number];
    }
    int64_t x = evaluate(kernel, frame, sizes, inst->operands[0]);
    int64_t y = evaluate(kernel, frame, sizes, inst->operands[1]);
    switch (inst->op) {
    case FW_OP_ADD: return x + y;
    case FW_OP_MUL: return x * y;
    default:
        return fw_scalar_apply(inst->op, FW_I64, FW_I64, (fw_scalar[]){{.integer = x}, {.integer = y}})
            .integer;
    }
}

typedef struct {
    const fw_kernel *kernel;
    const fw_staging *staging;
    fw_frame *frame;
    fw_machine_function *code;
    const void *constants;
    char (*tiles)[TILE_BYTES];
} tiling;

// Moves the tiles of the loads in, or those of the stores out.
static void move_tiles(const tiling *run, fw_inst_kind kind) {
    const fw_kernel *kernel = run->kernel;
    const fw_staging *staging = run->staging;
    fw_frame *frame = run->frame;
    int64_t *tiles = frame->arguments + kernel->buffers.count;
    int64_t row = frame->begin[staging->across];
    int64_t column = frame->begin[kernel->vector_loop];
    int64_t rows = frame->end[staging->across] - row;
    int64_t columns = frame->end[kernel->vector_loop] - column;
    for (uint32_t n = 0; n < staging->count; n++) {
        const fw_inst *access = &kernel->insts.at[staging->accesses[n]];
        int bytes = fw_dtype_bytes(access->dtype);
        // The code addresses a tile by its positions in the whole loops.
        tiles[n] = (int64_t)(uintptr_t)run->tiles[n] - (row * staging->columns + column) * bytes;
        if (access->kind != kind) {
            continue;
        }
        char *memory = NULL;
        memcpy((void *)&memory, &frame->arguments[access->number], sizeof memory);
        int64_t step = evaluate(kernel, frame, tiles + staging->count, access->operands[1]);
        memory +=
            (evaluate(kernel, frame, tiles + staging->count, access->operands[0]) + column * step) * bytes;
        if (kind == FW_INST_LOAD) {
            fw_transpose_block(bytes, run->tiles[n], staging->columns, memory, step, columns, rows);
        } else {
            fw_transpose_block(bytes, memory, step, run->tiles[n], staging->columns, rows, columns);
        }
    }
}

// Cuts the box along each loop from this one on, and leaves it as it was.
static void run_tiles(const tiling *run, uint32_t loop) {
    fw_frame *frame = run->frame;
    if (loop == run->kernel->loop_count) {
        move_tiles(run, FW_INST_LOAD);
        run->code(frame, run->constants);
        move_tiles(run, FW_INST_STORE);
        return;
    }
    int64_t begin = frame->begin[loop];
    int64_t end = frame->end[loop];
    int64_t side = loop == run->staging->across ? run->staging->rows : 1;
    side = loop == run->kernel->vector_loop ? run->staging->columns : side;
    for (int64_t first = begin; first < end; first += side) {
        frame->begin[loop] = first;
        frame->end[loop] = FW_MIN(first + side, end);
        run_tiles(run, loop + 1);
    }
    frame->begin[loop] = begin;
    frame->end[loop] = end;
}

void fw_run_staged(const fw_kernel *kernel, const fw_staging *staging, fw_frame *frame,
                   fw_machine_function *code, const void *constants) {
    _Alignas(FW_FRAME_ALIGNMENT) char tiles[staging->count][TILE_BYTES];
    run_tiles(&(tiling){kernel, staging, frame, code, constants, tiles}, 0);
}

// Chooses the shape of a kernel's machine loops: whether it goes by rows, and how many vectors a turn takes.
// Neither depends on a hint, since kernels that differ only in those share their code.
#include "cpu/lower/compiler.h"

enum {
    SHORTEST_ROW = 64,
    MOST_ROW_BYTES = 1 << 15, // Of all the kept rows, which should stay in the nearest cache.
    FEWEST_ROWS = 8,
    TINY_BODY = 8,
    SHORT_BODY = 32, // The processor overlaps such turns by itself, so copies are not worth a spill.
    LONGEST_COPIED_BODY = 128
};

static bool varies_by_lane(const fw_kernel *kernel, const fw_inst *inst) {
    return inst->varies >> kernel->vector_loop & 1;
}

// Marks what later blocks read of a vector loop that runs once in each block. Returns the bytes of one point.
static int64_t mark_rows(const fw_kernel *kernel, bool *is_kept) {
    int64_t bytes = 0;
    for (const fw_inst *user = kernel->insts.at; user < kernel->insts.at + kernel->insts.count; user++) {
        for (uint32_t i = 0; i < user->operand_count; i++) {
            const fw_inst *inst = &kernel->insts.at[user->operands[i]];
            if (inst->block != user->block && varies_by_lane(kernel, inst) && !is_kept[user->operands[i]]) {
                is_kept[user->operands[i]] = true;
                bytes += is_wide(inst->dtype) ? 8 : 4;
            }
        }
    }
    return bytes;
}

// A reduction down the columns would otherwise read a part of a line of the cache from each row in turn.
static bool suits_rows(const fw_kernel *kernel, int64_t point_bytes) {
    int64_t width = kernel->loops[kernel->vector_loop].extent;
    int64_t rows = kernel->loops[kernel->loop_count - 1].extent;
    return kernel->vector_loop + 2 == kernel->loop_count && kernel->vector_loop < kernel->outer_count &&
           width >= SHORTEST_ROW && width * point_bytes <= MOST_ROW_BYTES &&
           (rows < 0 || rows >= FEWEST_ROWS);
}

// A long sum of f32 accumulates in f64. The vectors of a turn are added first, and only their sum is widened.
bool fw_sums_in_groups(const compiler *c, const fw_inst *reduce) {
    const fw_inst *term = &c->kernel->insts.at[reduce->operands[0]];
    return reduce->kind == FW_INST_REDUCE && reduce->op == FW_OP_ADD && term->kind == FW_INST_APPLY &&
           term->op == FW_OP_CAST && term->number && term->block == reduce->block &&
           c->kernel->vector_loop >= c->kernel->outer_count;
}

// The most registers that one copy of a block's body holds at a time.
static int pressure_of(const compiler *c, uint32_t block) {
    const fw_kernel *kernel = c->kernel;
    bool *is_live = FW_NEW(c->a.context, bool, kernel->insts.count);
    int live = 0;
    int most = 0;
    for (fw_ref ref = kernel->insts.count; ref-- > 0;) {
        const fw_inst *inst = &kernel->insts.at[ref];
        live -= is_live[ref] ? 1 + is_wide(inst->dtype) : 0;
        for (uint32_t i = 0; inst->block == block && i < inst->operand_count; i++) {
            const fw_inst *operand = &kernel->insts.at[inst->operands[i]];
            if (operand->block == block && varies_by_lane(kernel, operand) && !is_live[inst->operands[i]]) {
                is_live[inst->operands[i]] = true;
                live += 1 + is_wide(operand->dtype);
            }
        }
        most = FW_MAX(most, live);
    }
    return most;
}

// One vector leaves the processor waiting on a chain of arithmetic or on a sum, or busy with the loop itself.
static int count_copies(const compiler *c) {
    const fw_kernel *kernel = c->kernel;
    int *sizes = FW_NEW(c->a.context, int, kernel->block_count);
    int *accumulators = FW_NEW(c->a.context, int, kernel->block_count);
    int copies = c->is_by_rows || kernel->vector_loop + 1 == kernel->loop_count ? FW_MOST_COPIES : 1;
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        bool is_grouped = fw_sums_in_groups(c, inst);
        int halves = 1 + is_wide(inst->dtype);
        bool is_access = inst->kind == FW_INST_LOAD || inst->kind == FW_INST_STORE;
        bool is_scattered = is_access && !fw_is_contiguous(c, inst) && !fw_loads_pairs(c, inst);
        if ((varies_by_lane(kernel, inst) || inst->kind == FW_INST_REDUCE) &&
            inst->kind != FW_INST_CONSTANT) {
            sizes[inst->block] += is_scattered ? LONGEST_COPIED_BODY : halves;
        }
        sizes[inst->block] -= is_grouped ? halves + 1 : 0; // Of the cast and the sum, one addition is left.
        accumulators[inst->block] +=
            inst->kind == FW_INST_REDUCE && !c->is_kept[ref] && !is_grouped ? halves : 0;
    }
    for (uint32_t block = 0; block < kernel->block_count; block++) {
        int most = sizes[block] <= TINY_BODY ? FW_MOST_COPIES : 1 + (sizes[block] <= LONGEST_COPIED_BODY);
        copies = FW_MIN(copies, most);
        int held = sizes[block] <= SHORT_BODY && !accumulators[block] ? pressure_of(c, block) : 0;
        while (copies > 1 && (copies * accumulators[block] > FW_MOST_RESERVED ||
                              copies * held > c->a.isa->vector_registers + 1)) {
            copies /= 2;
        }
    }
    int64_t extent = kernel->loops[kernel->vector_loop].extent;
    while (copies > 1 && extent >= 0 && extent < 2 * copies * c->lanes) {
        copies /= 2;
    }
    return copies;
}

// A ragged kernel always goes by rows, so that each gathered row is read from end to end.
void fw_choose_loop_shape(compiler *c) {
    bool *in_rows = fw_kernel_kept(c->a.context, c->kernel);
    c->is_by_rows = suits_rows(c->kernel, mark_rows(c->kernel, in_rows)) || c->kernel->is_ragged;
    c->is_kept = c->is_by_rows ? in_rows : fw_kernel_kept(c->a.context, c->kernel);
    c->copy_count = count_copies(c);
    for (fw_ref ref = 0; ref < c->kernel->insts.count; ref++) {
        c->a.out.takes_pairs |= fw_loads_pairs(c, &c->kernel->insts.at[ref]);
    }
}

static bool is_loaded(const fw_kernel *kernel, uint32_t buffer) {
    for (const fw_inst *inst = kernel->insts.at; inst < kernel->insts.at + kernel->insts.count; inst++) {
        if (inst->kind == FW_INST_LOAD && inst->number == buffer) {
            return true;
        }
    }
    return false;
}

bool fw_has_reduction(const compiler *c, uint32_t block) {
    const fw_kernel *kernel = c->kernel;
    for (const fw_inst *inst = kernel->insts.at; inst < kernel->insts.at + kernel->insts.count; inst++) {
        if (inst->kind == FW_INST_REDUCE && inst->block == block) {
            return true;
        }
    }
    return false;
}

bool fw_may_repeat_points(const compiler *c) {
    const fw_kernel *kernel = c->kernel;
    for (const fw_inst *inst = kernel->insts.at; inst < kernel->insts.at + kernel->insts.count; inst++) {
        if (inst->kind == FW_INST_STORE && (inst->op || is_loaded(kernel, inst->number))) {
            return false;
        }
    }
    return !c->a.out.takes_pairs;
}

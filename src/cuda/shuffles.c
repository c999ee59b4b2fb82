// Finds the gathers whose lanes all read one aligned pack, as a rotation of neighbouring pairs does.
#include "cuda/mapping.h"

enum { MOST_ZEROS = 30, LARGEST_CONSTANT = 1 << 24 };

// In lane v, an address is `offsets[v]` plus a number that all lanes share.
typedef struct {
    bool is_known;
    int zeros; // At the low end of that number.
    int64_t offsets[FW_MAX_WIDTH];
} lanes;

static int zeros_of(int64_t x) {
    return __builtin_ctzll((uint64_t)x | 1ULL << MOST_ZEROS);
}

static bool is_modest(int64_t x) {
    return x >= -LARGEST_CONSTANT && x <= LARGEST_CONSTANT;
}

static lanes with_constant(fw_op op, lanes x, int64_t constant) {
    bool is_mask = constant >= 0 && !(constant & (constant + 1));
    int lost = op == FW_OP_SHR ? (int)constant : op == FW_OP_AND ? zeros_of(constant + 1) : 0;
    x.is_known &=
        (op == FW_OP_MUL || op == FW_OP_SHR || (op == FW_OP_AND && is_mask)) && lost >= 0 && lost <= x.zeros;
    x.zeros = op == FW_OP_MUL   ? FW_MIN(x.zeros + zeros_of(constant), MOST_ZEROS)
              : op == FW_OP_SHR ? x.zeros - lost
                                : MOST_ZEROS;
    for (int v = 0; x.is_known && v < FW_MAX_WIDTH; v++) {
        int64_t offset = x.offsets[v];
        x.offsets[v] = op == FW_OP_MUL   ? offset * constant
                       : op == FW_OP_SHR ? offset >> lost
                                         : offset & constant;
    }
    return x;
}

static lanes of_operator(const fw_kernel *kernel, const lanes *known, const fw_inst *inst) {
    lanes x = known[inst->operands[0]];
    if (inst->op == FW_OP_ADD) {
        const lanes *y = &known[inst->operands[1]];
        x.is_known &= y->is_known;
        x.zeros = FW_MIN(x.zeros, y->zeros);
        for (int v = 0; x.is_known && v < FW_MAX_WIDTH; v++) {
            x.offsets[v] += y->offsets[v];
        }
        return x;
    }
    const fw_inst *second = inst->operand_count == 2 ? &kernel->insts.at[inst->operands[1]] : NULL;
    bool is_constant = second && second->kind == FW_INST_CONSTANT && is_modest(second->scalar.integer);
    return is_constant ? with_constant(inst->op, x, second->scalar.integer) : (lanes){0};
}

static lanes of_address(const fw_kernel *kernel, const lanes *known, const fw_inst *inst, int width) {
    bool varies = inst->varies >> kernel->vector_loop & 1;
    lanes x = inst->kind == FW_INST_APPLY ? of_operator(kernel, known, inst) : (lanes){0};
    if (inst->kind == FW_INST_CONSTANT || (inst->kind == FW_INST_LOOP && varies)) {
        x = (lanes){true, varies ? zeros_of(width) : MOST_ZEROS, {0}};
        for (int v = 0; v < width; v++) {
            x.offsets[v] = varies ? v : inst->scalar.integer;
        }
    }
    for (int v = 0; v < FW_MAX_WIDTH; v++) {
        x.is_known &= is_modest(x.offsets[v]);
    }
    return x.is_known ? x : (lanes){.is_known = !varies};
}

// Each half of the pack must hold an element that is asked for, or it might lie outside the tensor.
static const char *places_in_pack(fw_context *context, const lanes *base, int width) {
    fw_text places = {.context = context};
    bool is_used[2] = {false, false};
    bool is_near = base->is_known && base->zeros >= zeros_of(width);
    for (int v = 0; v < width; v++) {
        int place = (int)(base->offsets[v] & (width - 1));
        is_near &= base->offsets[v] - place == (base->offsets[0] & -width);
        is_used[place >= width / 2] = true;
        fw_print(&places, "%d, ", place);
    }
    return is_near && is_used[0] && is_used[1] ? fw_text_string(&places) : NULL;
}

const char **fw_find_shuffles(fw_context *context, const fw_kernel *kernel, int width) {
    const uint8_t *alignments = fw_alignments(context, kernel, width);
    const char **shuffles = FW_NEW(context, const char *, kernel->insts.count);
    lanes *known = FW_NEW(context, lanes, kernel->insts.count);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        if (inst->is_address) {
            known[ref] = of_address(kernel, known, inst, width);
        } else if (inst->kind == FW_INST_LOAD && fw_has_step(kernel, inst, 0) &&
                   width * fw_dtype_bytes(inst->dtype) <= 2 * alignments[inst->number]) {
            shuffles[ref] = places_in_pack(context, &known[inst->operands[0]], width);
        }
    }
    return shuffles;
}

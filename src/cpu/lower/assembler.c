// Collects a kernel's primitives as a list of steps, with its constants and the slots of its frame.
// allocate.c then gives the values registers.
#include "cpu/lower/assembler.h"

#include <string.h>

static asm_value new_value(assembler *a, asm_value_info info) {
    FW_PUSH(a->context, a->values, info);
    return a->values.count - 1;
}

void fw_asm_start(assembler *a, fw_context *context, const fw_isa *isa, size_t argument_bytes) {
    *a = (assembler){.context = context,
                     .isa = isa,
                     .out.frame_bytes = argument_bytes,
                     .free_registers = isa->vector_registers};
    new_value(a, (asm_value_info){0});
}

fw_operand fw_asm_slot(assembler *a, size_t bytes) {
    size_t alignment = bytes > 8 ? (size_t)a->isa->vector_bytes : 8;
    size_t offset = (a->out.frame_bytes + alignment - 1) / alignment * alignment;
    a->out.frame_bytes = offset + bytes;
    return fw_memory(FW_FRAME, (int64_t)offset);
}

asm_value fw_asm_constant(assembler *a, const void *bytes) {
    uint32_t size = (uint32_t)a->isa->vector_bytes;
    asm_value *known = fw_map_slot(a->context, &a->known_constants, bytes, size);
    if (*known == FW_NONE) {
        uint32_t offset = a->out.constants.count;
        FW_RESERVE(a->context, a->out.constants, offset + size);
        memcpy(a->out.constants.at + offset, bytes, size);
        a->out.constants.count += size;
        *known = new_value(a, (asm_value_info){fw_memory(FW_CONSTANTS, offset), true});
    }
    return *known;
}

asm_value fw_asm_repeat(assembler *a, uint64_t bits, int bytes) {
    uint8_t pattern[4 * FW_MOST_LANES];
    for (int n = 0; n < a->isa->vector_bytes; n++) {
        pattern[n] = (uint8_t)(bits >> n % bytes * 8);
    }
    return fw_asm_constant(a, pattern);
}

static asm_value add_step(assembler *a, asm_step step, bool has_result) {
    step.result = has_result ? new_value(a, (asm_value_info){0}) : 0;
    step.region = a->region;
    FW_PUSH(a->context, a->steps, step);
    return step.result;
}

static bool are_same(fw_operand x, fw_operand y) {
    return x.is_memory == y.is_memory && x.base == y.base && x.index == y.index && x.scale == y.scale &&
           x.offset == y.offset;
}

// A chain of addresses would otherwise wait for memory at each link.
static bool has_just_stored(const assembler *a, fw_operand reg, fw_operand memory) {
    const fw_action *last = a->steps.count ? &a->steps.at[a->steps.count - 1].action : NULL;
    return last && last->primitive == FW_DO_STORE_8 && are_same(last->d, memory) &&
           are_same(last->operands[0], reg);
}

void fw_asm_plain(assembler *a, fw_primitive primitive, fw_operand d, fw_operand x, int32_t immediate) {
    if (primitive == FW_DO_LOAD_8 && has_just_stored(a, d, x)) {
        return;
    }
    add_step(a, (asm_step){.action = {primitive, false, immediate, d, {x}}, .has_address = true}, false);
}

void fw_asm_end_region(assembler *a) {
    a->region++;
}

asm_value fw_asm_apply(assembler *a, fw_action action, asm_value x, asm_value y, asm_value z) {
    return add_step(a, (asm_step){.action = action, .values = {x, y, z}}, true);
}

asm_value fw_asm_read(assembler *a, fw_primitive primitive, asm_value x, fw_operand from, int immediate) {
    asm_step step = {
        .action = {.primitive = primitive, .immediate = immediate}, .values = {x}, .has_address = true};
    step.action.operands[x != 0] = from;
    return add_step(a, step, true);
}

void fw_asm_write(assembler *a, fw_primitive primitive, fw_operand to, asm_value x, asm_value y) {
    add_step(a,
             (asm_step){.action = {.primitive = primitive, .d = to}, .values = {x, y}, .has_address = true},
             false);
}

uint32_t fw_asm_new_label(assembler *a) {
    return a->label_count++;
}

void fw_asm_jump(assembler *a, fw_primitive jump, uint32_t label) {
    fw_asm_plain(a, jump, (fw_operand){0}, (fw_operand){0}, (int32_t)label);
}

void fw_asm_label(assembler *a, uint32_t label, bool ends_region) {
    a->region += ends_region;
    fw_asm_jump(a, FW_DO_LABEL, label);
}

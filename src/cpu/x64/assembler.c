#include "cpu/x64/assembler.h"

#include <string.h>

static x64_value new_value(x64_assembler *a, x64_value_info info) {
    FW_PUSH(a->context, a->values, info);
    return a->values.count - 1;
}

void fw_x64_start(x64_assembler *a, fw_context *context, size_t argument_bytes) {
    *a = (x64_assembler){
        .context = context, .out.frame_bytes = argument_bytes, .free_registers = X64_VECTOR_REGISTERS};
    new_value(a, (x64_value_info){0});
}

x64_operand fw_x64_slot(x64_assembler *a, size_t bytes) {
    size_t alignment = FW_MIN(bytes, X64_VECTOR_BYTES) > 8 ? X64_VECTOR_BYTES : 8;
    size_t offset = (a->out.frame_bytes + alignment - 1) / alignment * alignment;
    a->out.frame_bytes = offset + bytes;
    return x64_memory(RBX, (int64_t)offset);
}

x64_value fw_x64_constant(x64_assembler *a, const void *bytes) {
    x64_value *known = fw_map_slot(a->context, &a->known_constants, bytes, X64_VECTOR_BYTES);
    if (*known == FW_NONE) {
        uint32_t offset = a->out.constants.count;
        FW_RESERVE(a->context, a->out.constants, offset + X64_VECTOR_BYTES);
        memcpy(a->out.constants.at + offset, bytes, X64_VECTOR_BYTES);
        a->out.constants.count += X64_VECTOR_BYTES;
        *known = new_value(a, (x64_value_info){x64_memory(RBP, offset), true});
    }
    return *known;
}

x64_value fw_x64_repeat(x64_assembler *a, uint64_t bits, int bytes) {
    uint8_t pattern[X64_VECTOR_BYTES];
    for (int n = 0; n < X64_VECTOR_BYTES; n++) {
        pattern[n] = (uint8_t)(bits >> n % bytes * 8);
    }
    return fw_x64_constant(a, pattern);
}

static x64_value add_step(x64_assembler *a, x64_step step, bool has_result) {
    step.result = has_result ? new_value(a, (x64_value_info){0}) : 0;
    step.stretch = a->stretch;
    FW_PUSH(a->context, a->steps, step);
    return step.result;
}

void fw_x64_plain(x64_assembler *a, x64_form form, int reg, x64_operand rm, int32_t immediate) {
    add_step(a, (x64_step){.instruction = {form, reg, 0, rm, immediate}, .has_address = true}, false);
    a->stretch += form == X64_CALL;
}

x64_value fw_x64_apply(x64_assembler *a, x64_form form, x64_value x, x64_value y, x64_value z,
                       int immediate) {
    return add_step(
        a, (x64_step){.instruction = {.form = form, .immediate = immediate}, .operands = {x, y, z}}, true);
}

x64_value fw_x64_read(x64_assembler *a, x64_form form, x64_value x, x64_operand rm, int immediate) {
    return add_step(
        a, (x64_step){.instruction = {form, 0, 0, rm, immediate}, .operands = {x}, .has_address = true},
        true);
}

void fw_x64_write(x64_assembler *a, x64_form form, x64_operand rm, x64_value x, x64_value y) {
    add_step(a, (x64_step){.instruction = {.form = form, .rm = rm}, .operands = {x, y}, .has_address = true},
             false);
}

uint32_t fw_x64_new_label(x64_assembler *a) {
    return a->label_count++;
}

void fw_x64_jump(x64_assembler *a, x64_form form, uint32_t label) {
    fw_x64_plain(a, form, 0, (x64_operand){0}, (int32_t)label);
}

void fw_x64_label(x64_assembler *a, uint32_t label, bool ends_stretch) {
    a->stretch += ends_stretch;
    fw_x64_jump(a, X64_NONE, label);
}

// Primitives over any number of vector values, which get registers at the end.
//
// General registers are named outright. A value stays in a register only within a region of straight-line
// code, which ends at most labels and calls. One that outlives its region is also stored in the frame, which
// stays in the nearest cache.
#ifndef FW_CPU_LOWER_ASSEMBLER_H
#define FW_CPU_LOWER_ASSEMBLER_H

#include "base/map.h"
#include "cpu/frame.h"
#include "cpu/isa.h"

// The bits of one vector register. Zero is no value.
typedef uint32_t asm_value;

typedef struct {
    fw_action action;            // The immediate of a label or a jump is the label.
    asm_value result, values[3]; // They take the places of the destination and of the first operands.
    bool has_address;            // The operand after those is given, or else the destination is.
    bool is_dead;
    uint32_t region;
} asm_step;

typedef struct {
    fw_operand memory; // Where it is in memory, if it is.
    bool is_constant;
} asm_value_info;

typedef struct {
    fw_context *context;
    const fw_isa *isa;
    fw_machine_code out;
    FW_VECTOR(asm_step) steps;
    FW_VECTOR(asm_value_info) values;
    fw_map known_constants;
    uint32_t region, label_count;
    int free_registers; // Those from this number up are reserved for accumulators.
} assembler;

void fw_asm_start(assembler *a, fw_context *context, const fw_isa *isa, size_t argument_bytes);

fw_operand fw_asm_slot(assembler *a, size_t bytes); // New memory in the frame.
asm_value fw_asm_constant(assembler *a, const void *bytes);
asm_value fw_asm_repeat(assembler *a, uint64_t bits, int bytes);

// On general registers, or on reserved vector ones.
void fw_asm_plain(assembler *a, fw_primitive primitive, fw_operand d, fw_operand x, int32_t immediate);

asm_value fw_asm_apply(assembler *a, fw_action action, asm_value x, asm_value y, asm_value z);

// With a given last operand, and with a given destination. Values that the primitive does not take are 0.
asm_value fw_asm_read(assembler *a, fw_primitive primitive, asm_value x, fw_operand from, int immediate);
void fw_asm_write(assembler *a, fw_primitive primitive, fw_operand to, asm_value x, asm_value y);

uint32_t fw_asm_new_label(assembler *a);
void fw_asm_jump(assembler *a, fw_primitive jump, uint32_t label);

void fw_asm_end_region(assembler *a);

// Within a region, a label may only skip plain steps.
void fw_asm_label(assembler *a, uint32_t label, bool ends_region);

// Gives the values registers, and encodes the steps.
void fw_asm_finish(assembler *a);

#endif

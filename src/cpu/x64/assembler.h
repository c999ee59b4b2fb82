// Machine code over any number of vector values, which get registers at the end.
//
// General registers are named outright: rbx holds the frame and rbp the constants. A value stays in a
// register only within a stretch, which ends at each label and call. One that outlives its stretch is also
// stored in the frame, where x86 instructions can read it almost for free.
#ifndef FW_CPU_X64_ASSEMBLER_H
#define FW_CPU_X64_ASSEMBLER_H

#include "base/map.h"
#include "cpu/frame.h"
#include "cpu/x64/encode.h"

enum { X64_VECTOR_BYTES = 32, X64_VECTOR_REGISTERS = 16 };

// The 256 bits of one register. Zero is no value.
typedef uint32_t x64_value;

typedef struct {
    x64_instruction instruction; // A label if it has no form. A jump's immediate is its label.
    x64_value result, operands[3];
    bool has_address; // Its r/m operand is given, and is not one of the values.
    bool is_dead;
    uint32_t stretch;
} x64_step;

typedef struct {
    x64_operand home; // Where it is in memory, if it is.
    bool is_constant;
} x64_value_info;

typedef struct {
    fw_context *context;
    fw_machine_code out;
    FW_VECTOR(x64_step) steps;
    FW_VECTOR(x64_value_info) values;
    fw_map known_constants;
    uint32_t stretch, label_count;
    int free_registers; // Those from this number up are reserved for accumulators.
} x64_assembler;

void fw_x64_start(x64_assembler *a, fw_context *context, size_t argument_bytes);

x64_operand fw_x64_slot(x64_assembler *a, size_t bytes); // New memory in the frame.
x64_value fw_x64_constant(x64_assembler *a, const void *bytes);
x64_value fw_x64_repeat(x64_assembler *a, uint64_t bits, int bytes);

// An instruction on general registers, or on reserved vector ones.
void fw_x64_plain(x64_assembler *a, x64_form form, int reg, x64_operand rm, int32_t immediate);

// Operands come in the order of the form's. A multiply-add takes the two factors and the addend.
x64_value fw_x64_apply(x64_assembler *a, x64_form form, x64_value x, x64_value y, x64_value z, int immediate);

// The same with a given r/m operand, for a form that reads it and one that writes it.
x64_value fw_x64_read(x64_assembler *a, x64_form form, x64_value x, x64_operand rm, int immediate);
void fw_x64_write(x64_assembler *a, x64_form form, x64_operand rm, x64_value x, x64_value y);

uint32_t fw_x64_new_label(x64_assembler *a);
void fw_x64_jump(x64_assembler *a, x64_form form, uint32_t label);

// Within a stretch, a label may only skip instructions on general registers.
void fw_x64_label(x64_assembler *a, uint32_t label, bool ends_stretch);

// Gives the values registers, and encodes the steps.
void fw_x64_finish(x64_assembler *a);

#endif

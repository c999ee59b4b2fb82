// What this processor can do.
#ifndef FW_CPU_PROCESSOR_H
#define FW_CPU_PROCESSOR_H

#include "cpu/isa.h"
#include "cpu/routines/routines.h"

typedef struct {
    const char *name;
    const fw_isa *isa; // NULL if there is no encoder.
    const fw_simd *simd;
} fw_instruction_set;

// The best that it has, and no more than FATWOOD_CPU_ISA names. NULL if that names nothing.
const fw_instruction_set *fw_choose_instruction_set(void);

// Whether it multiplies matrices of this half type with instructions that Fatwood does not use, as AMX does.
bool fw_has_half_products(fw_dtype dtype);

#endif

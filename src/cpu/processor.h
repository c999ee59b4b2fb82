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

// A bit for each half type whose matrices it multiplies with instructions of their own, as AMX does.
uint32_t fw_hardware_halves(void);

#endif

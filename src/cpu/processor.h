// Chooses the encoder, the inner loops and the micro-kernels for this processor.
#ifndef FW_CPU_PROCESSOR_H
#define FW_CPU_PROCESSOR_H

#include "cpu/isa.h"
#include "cpu/routines/simd.h"

typedef struct {
    const char *name;
    const fw_isa *isa; // NULL if there is no encoder.
    fw_simd simd;
} fw_instruction_set;

// The best that it has, and no more than FATWOOD_CPU_ISA names. False if that names nothing.
bool fw_choose_instruction_set(fw_instruction_set *set);

// The same, as if the processor had only these features and those caches.
bool fw_instruction_set_for(fw_instruction_set *set, uint32_t features, fw_caches caches);

// Asks the system for whatever permission it needs. It must not run unless this has returned true.
bool fw_request_microkernel(const fw_microkernel *kernel);

// A bit for each half type whose matrices it multiplies with instructions of their own, as AMX does.
uint32_t fw_hardware_halves(void);

#endif

// The CPU as a target: kernels become machine code in memory, and routines are written in C.
#ifndef FW_CPU_CPU_H
#define FW_CPU_CPU_H

#include "plan/target.h"

// NULL when memory is out. Its `load` fails with FW_ERROR_UNAVAILABLE if there are kernels and this machine
// has no encoder or denies executable memory. FATWOOD_CPU_ISA is the most that it may use: `avx2`, `portable`
// (for the routines alone), or `none`, which also hides the encoders.
fw_target *fw_cpu_target_new(void);

#endif

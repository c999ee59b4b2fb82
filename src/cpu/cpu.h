// The CPU as a target: kernels become machine code in memory, and routines are written in C.
#ifndef FW_CPU_CPU_H
#define FW_CPU_CPU_H

#include "plan/target.h"

// NULL after setting the error. Its `load` fails with FW_ERROR_UNAVAILABLE if there are kernels and this
// machine has no encoder or denies executable memory.
fw_target *fw_cpu_target_new(fw_error *error);

#endif

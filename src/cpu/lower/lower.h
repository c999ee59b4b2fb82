// From the loop IR to machine code, for any instruction set.
#ifndef FW_CPU_LOWER_LOWER_H
#define FW_CPU_LOWER_LOWER_H

#include "cpu/frame.h"
#include "cpu/isa.h"

fw_machine_code fw_cpu_compile(fw_context *context, const fw_isa *isa, const fw_kernel *kernel);

#endif

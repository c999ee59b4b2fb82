// The encoder for x86-64 with AVX2, FMA and F16C.
#ifndef FW_CPU_X64_X64_H
#define FW_CPU_X64_X64_H

#include "cpu/frame.h"

bool fw_x64_is_supported(void);
fw_machine_code fw_x64_compile(fw_context *context, const fw_kernel *kernel);

#endif

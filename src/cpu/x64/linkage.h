// The calling convention: System V's, or Microsoft's on Windows. Each function returns where its code ends.
#ifndef FW_CPU_X64_LINKAGE_H
#define FW_CPU_X64_LINKAGE_H

#include <stdint.h>

// Between these two, a function may change any register but the stack pointer, and call others.
uint8_t *fw_x64_put_prologue(uint8_t *at);
uint8_t *fw_x64_put_epilogue(uint8_t *at);

uint8_t *fw_x64_take_argument(uint8_t *at, int to, int number); // The first or the second.
uint8_t *fw_x64_pass_argument(uint8_t *at, int from);           // The only one.

// Writes the prologue's UNWIND_INFO for Windows, or else nothing. Returns how many bytes.
int fw_x64_describe_prologue(uint8_t *out);

#endif

// A routine's inlined operands (graph/routine.h) as functions that its kernel calls.
#ifndef FW_CUDA_INLINED_H
#define FW_CUDA_INLINED_H

#include "plan/target.h"

enum { FW_LONGEST_INLINED_LOOP = 1 << 28 }; // The routine must refuse more.

// Defines what the functions share. `fw_cuda_epilogue_arguments` gives the values of the first.
//
//     struct inlined_arguments;
//     report_faults(arguments, failed); // Comes after the last call.
void fw_cuda_print_inlined_heading(fw_text *text, const fw_routine *routine);

// Defines a function for one point, and for a run of neighbours that starts at a multiple of its length:
//
//     name(arguments, const int *at, const f32 (&given)[WIDTH], f32 scale, TYPE (&found)[WIDTH], u32
//     &failed); name_soon(arguments, const int *at);
//
// It finds what the routine's kernel stores to one row buffer, where `scale * given` is what that loads from
// another. The second prefetches what is loaded for that point alone. They do nothing if `found` is FW_NONE.
void fw_cuda_print_inlined(fw_text *text, const fw_routine *routine, const char *name, int run,
                           fw_dtype dtype, uint32_t found, uint32_t given);

#endif

// How the points of a kernel are shared out among threads.
#ifndef FW_CUDA_MAPPING_H
#define FW_CUDA_MAPPING_H

#include "kernel/ir.h"

typedef struct {
    bool is_general; // It has 64-bit addresses, and needs no alignment.
    int width;       // How many neighbouring points of the vector loop a thread takes at once.
    int team;        // How many threads share the inner loops of a row.
    int rows;        // How many teams a block has.
    int turns;       // How many rows a team takes, one after another.
} fw_mapping;

fw_mapping fw_map_kernel(const fw_kernel *kernel, bool is_general, int multiprocessors);

enum { FW_MOST_MAPPINGS = 5 };

// Adds others after the first that are worth timing, if the kernel may be repeated. Returns how many there
// are.
int fw_vary_mapping(const fw_kernel *kernel, fw_mapping mappings[FW_MOST_MAPPINGS]);

// Whether a load or a store moves its `width` elements as one.
bool fw_is_packed(const fw_kernel *kernel, const fw_inst *access, int width);

// The CUDA C of a function with the kernel's name. Its arguments are the buffers, the extents, the sizes, and
// an array with a word for each kind of fault.
const char *fw_cuda_source(fw_context *context, const fw_kernel *kernel, fw_mapping mapping);

// An expression for a constant of a register type.
const char *fw_cuda_literal(fw_context *context, fw_dtype dtype, fw_scalar scalar);

extern const char fw_prelude_source[];

#endif

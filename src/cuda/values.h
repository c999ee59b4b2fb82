// Prints the values and stores of a kernel as CUDA C, for whoever prints the loops around them. A value that
// varies with the vector loop is an array of WIDTH.
#ifndef FW_CUDA_VALUES_H
#define FW_CUDA_VALUES_H

#include "cuda/mapping.h"

typedef struct {
    fw_context *context;
    fw_text text;
    const fw_kernel *kernel;
    fw_mapping mapping;
    const bool *is_kept;
    const char **shuffles;
} fw_printer;

const fw_inst *fw_inst_of(const fw_printer *p, fw_ref ref);
bool fw_has_lanes(const fw_printer *p, const fw_inst *inst);
const char *fw_name_of(const fw_printer *p, fw_ref ref);

// The address of lane v's element, or of the first one of a pack.
const char *fw_place_of(const fw_printer *p, const fw_inst *access, bool is_packed);

const char *fw_joiner_of(const fw_printer *p, const fw_inst *inst);
void fw_print_store(fw_printer *p, const fw_inst *inst, fw_ref ref);

// Loads the pack `p<ref>`, if all the lanes of a load find their elements in one.
bool fw_print_pack(fw_printer *p, const fw_inst *load, fw_ref ref);

const char *fw_element_of_pack(fw_printer *p, const fw_inst *load, fw_ref ref);
void fw_print_declaration(fw_printer *p, fw_ref ref);
void fw_print_assignment(fw_printer *p, fw_ref ref, const char *computed);
void fw_print_value(fw_printer *p, fw_ref ref);
void fw_print_reduction_start(fw_printer *p, fw_ref ref);
void fw_print_accumulation(fw_printer *p, fw_ref ref);

// Which sibling's result an instruction loads, or FW_NONE. The routine is NULL but for an epilogue.
uint32_t fw_loaded_result(const fw_routine *routine, const fw_inst *inst);

// Prints the addresses and loads of block 0 that need no data and no result of the routine, and marks them.
bool *fw_print_early_loads(fw_printer *p, const fw_routine *routine);

// Sets the positions of the loops from `first` up to `end`, from the number of a point among theirs.
void fw_print_positions(fw_printer *p, const char *point, uint32_t first, uint32_t end);

void fw_print_extents(fw_printer *p);

// Only stores wait for this load. The kernels that could set the word have ended, so it may be cached.
void fw_print_failure(fw_printer *p);

// For code that has no printer. The first gives the name of a value, at lane `v` if it has lanes. The second
// declares and computes it, by the expression `form` unless that is NULL.
const char *fw_cuda_value_name(fw_context *context, const fw_kernel *kernel, fw_ref ref);
void fw_cuda_print_value(fw_text *text, const fw_kernel *kernel, int width, fw_ref ref, const char *form);

// An expression for a constant of a register type.
const char *fw_cuda_literal(fw_context *context, fw_dtype dtype, fw_scalar scalar);

#endif

// What a program is made of. Only this folder looks inside.
#ifndef FW_RUNTIME_COMPILED_H
#define FW_RUNTIME_COMPILED_H

#include "plan/plan.h"
#include "runtime/program.h"

typedef struct {
    fw_target *target;
    void *code;
    bool heeds_faults; // A kernel of it does, on a device that runs on while a check has failed.
} fw_loaded;

struct fw_program {
    const fw_plan *plan;
    fw_loaded *devices; // For each of the plan's.
    uint32_t symbol_count;
    fw_program_facts facts;
    const int64_t *hints;

    // It suits the symbols for which no condition is negative. Without conditions, it keeps no `source`.
    fw_ids conditions;
    const fw_graph *source; // Before the passes.
    const fw_settings *settings;
};

#endif

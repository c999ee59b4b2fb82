// What lasts between the runs of a model. instance.c does plain runs, and generate.c those of a generator.
#ifndef FW_ARTIFACT_INSTANCE_H
#define FW_ARTIFACT_INSTANCE_H

#include "artifact/model.h"

struct fw_instance {
    const fw_model *model;
    fw_own_host own;                           // It has an error just while a call is under way.
    int64_t symbols[FW_MOST_SYMBOLS];          // Of the last run, which have been checked.
    uint64_t streak;                           // How many runs have had them.
    const fw_program *program;                 // The one that suits them.
    fw_replays *replays[1 + FW_MOST_VARIANTS]; // For each program that has run on a GPU.

    fw_object *arguments;
    fw_own_block **blocks; // The inputs on a GPU, then the outputs, and then the outputs of the run before.
    void **copies;         // The outputs of a GPU, in the host's memory.

    struct {
        fw_own_block *inputs[FW_GENERATOR_POSITION]; // The later ones are empty.
        void *reports;                               // Pinned.
        fw_replays *replays[1 + FW_MOST_VARIANTS];
    } generator;
};

// Enters the device, and sets the host's error. The caller undoes both.
bool fw_begin_call(fw_instance *instance, const fw_pauser *pauser, fw_error *error);

// The program that suits the instance's symbols. The host gets its graphs, which are kept in `replays`.
const fw_program *fw_take_program(fw_instance *instance, fw_programs *programs, fw_replays **replays);

// Waits for the device and reports its faults, so that none is left for another run.
bool fw_finish_work(const fw_model *model, fw_error *error);

#endif

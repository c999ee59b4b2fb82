// Runs a program over and over on the same tensors, which it updates in place: a step of decoding, for one.
#ifndef FW_RUNTIME_LOOP_H
#define FW_RUNTIME_LOOP_H

#include "runtime/program.h"

typedef struct fw_repetition fw_repetition;

struct fw_repetition {
    uint32_t count; // The most iterations to run.

    // The first `width` inputs are integers. These are their values, in a row for each iteration.
    const int64_t *integers;
    uint32_t width;

    // An input of `report_length` int64s that each iteration writes, of which the first is not 0 if the loop
    // is to end. It is copied to that iteration's row of `reports`, which for a GPU should be pinned memory.
    uint32_t report, report_length;
    int64_t *reports;

    // Whether an iteration may start before the host has the report of the one before. A GPU then never waits
    // for the host, but there may be one iteration too many.
    bool runs_ahead;

    // If set, these are called before an iteration starts and when its report has come. Returning false ends
    // the loop with FW_ERROR_HOST.
    bool (*prepare)(fw_repetition *loop);
    bool (*tell)(fw_repetition *loop, uint32_t iteration);

    // Set even after a failure: how many iterations have run, and how many of those have given their reports.
    uint32_t started, reported;
};

// The host is given the outputs of each iteration that starts. The loop may also end early with no report
// that says so, as when another variant suits the next sizes. The caller then starts another.
bool fw_program_repeat(const fw_program *program, fw_host *host, const fw_object *inputs, fw_repetition *loop,
                       fw_error *error);

#endif

// Runs the steps of a program from CUDA graphs, for any host. docs/cuda.md says when it does.
#ifndef FW_RUNTIME_REPLAY_H
#define FW_RUNTIME_REPLAY_H

#include "runtime/program.h"

// Fewer steps than this are launched in less time than a graph takes.
enum { FW_FEWEST_STEPS_IN_A_GRAPH = 4 };

// The graphs of a program, which must outlast them. Any number of threads may share them through their hosts'
// `replays`. `calls` is NULL, or has a flag for each id of a call: whether the host can capture it, which
// needs it to launch the same work whenever its arguments lie alike. NULL when memory is out.
fw_replays *fw_replays_new(const fw_program *program, const bool *calls, uint32_t call_count,
                           uint32_t fewest_steps);

// Only the host's `give_back` and `release` are called.
void fw_replays_free(fw_replays *replays, fw_host *host);

#endif

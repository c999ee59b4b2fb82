// The parallel-for. Fatwood starts no pool of its own inside PyTorch, since two spinning pools would fight
// for the cores: whoever runs a plan lends one.
#ifndef FW_BASE_PARALLEL_H
#define FW_BASE_PARALLEL_H

#include "base/context.h"

// `worker` is below the pool's `threads`, and no two calls with the same one overlap.
typedef void fw_task(void *state, int64_t task, int worker);

// How some parallel loops were shared out. In a round, each worker does one task.
typedef struct {
    int64_t tasks, rounds;
    int workers; // The most that any of them had.
} fw_task_counts;

typedef struct fw_pool {
    int threads;
    // Calls `work(state, worker)` once for each of `workers` workers, and returns when all have ended.
    // The calls may run one after another, so they must not wait for each other.
    void (*fork)(const struct fw_pool *pool, int workers, void (*work)(void *state, int worker), void *state);
    void *handle;
    fw_task_counts *counts; // If set, each loop adds its own. Only one thread may then use the pool.
} fw_pool;

// Runs tasks 0 to `count` - 1. A null pool, or a single task, stays on the calling thread.
void fw_parallel_for(const fw_pool *pool, int64_t count, fw_task *task, void *state);

// With only so many of the pool's workers.
void fw_parallel_for_some(const fw_pool *pool, int workers, int64_t count, fw_task *task, void *state);

// A pool that starts plain threads at each use, for work as slow as compiling.
fw_pool fw_spawning_pool(int threads);

// A pool with threads of its own, for use outside PyTorch. They end with the context. While it is busy,
// another caller does all its own work. With 0, it has a thread for each CPU that the process can keep busy.
const fw_pool *fw_pool_new(fw_context *context, int threads);

#endif

// The tasks are cut into shares of neighbouring numbers, and workers claim them one at a time through an
// atomic counter in each share. The pool that starts plain threads is here too.
#include "base/parallel.h"

#include "base/context.h"
#include "base/os.h"

#include <stdatomic.h>

enum { MOST_SHARES = 16 }; // Every worker looks at each of them before it ends.

typedef struct {
    _Alignas(64) atomic_int_least64_t next; // On its own cache line, since workers write it.
    int64_t end;
} share;

typedef struct {
    fw_task *task;
    void *state;
    int workers, share_count;
    share *shares;
} task_list;

// A worker starts on its own share, so that from step to step the same data stays in one core's cache. Then
// it helps with the others, so one that starts late or is preempted delays nobody.
static void claim_tasks(void *state, int worker) {
    const task_list *list = state;
    int own = worker * list->share_count / list->workers;
    for (int n = 0; n < list->share_count; n++) {
        share *part = &list->shares[(own + n) % list->share_count];
        while (atomic_load_explicit(&part->next, memory_order_relaxed) < part->end) {
            int64_t task = atomic_fetch_add_explicit(&part->next, 1, memory_order_relaxed);
            if (task < part->end) {
                list->task(list->state, task, worker);
            }
        }
    }
}

void fw_parallel_for(const fw_pool *pool, int64_t count, fw_task *task, void *state) {
    fw_parallel_for_some(pool, pool ? pool->threads : 1, count, task, state);
}

void fw_parallel_for_some(const fw_pool *pool, int workers, int64_t count, fw_task *task, void *state) {
    workers = (int)FW_MAX(1, FW_MIN(count, workers));
    if (pool && pool->counts) {
        pool->counts->tasks += count;
        pool->counts->rounds += (count + workers - 1) / workers;
        pool->counts->workers = FW_MAX(pool->counts->workers, workers);
    }
    if (workers > 1) {
        share shares[MOST_SHARES];
        task_list list = {task, state, workers, FW_MIN(workers, MOST_SHARES), shares};
        for (int n = 0; n < list.share_count; n++) {
            atomic_init(&shares[n].next, count * n / list.share_count);
            shares[n].end = count * (n + 1) / list.share_count;
        }
        pool->fork(pool, workers, claim_tasks, &list);
        return;
    }
    for (int64_t number = 0; number < count; number++) {
        task(state, number, 0);
    }
}

typedef struct {
    void (*work)(void *state, int worker);
    void *state;
    int first, end;
} worker_range;

// Gives the upper half of the workers to a new thread, or runs them too if the system has none to give.
static void *run_workers(void *argument) {
    const worker_range *range = argument;
    if (range->end - range->first == 1) {
        range->work(range->state, range->first);
        return NULL;
    }
    worker_range lower = *range;
    worker_range upper = *range;
    lower.end = upper.first = (range->first + range->end) / 2;
    fw_thread thread;
    bool started = fw_thread_start(&thread, run_workers, &upper, NULL);
    run_workers(&lower);
    if (started) {
        fw_thread_join(thread);
    } else {
        run_workers(&upper);
    }
    return NULL;
}

static void spawn(const fw_pool *pool, int workers, void (*work)(void *state, int worker), void *state) {
    (void)pool;
    if (workers > 0) {
        run_workers(&(worker_range){work, state, 0, workers});
    }
}

fw_pool fw_spawning_pool(int threads) {
    return (fw_pool){.threads = FW_MAX(threads, 1), .fork = spawn};
}

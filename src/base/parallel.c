#include "base/parallel.h"

#include "base/context.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct {
    fw_task *task;
    void *state;
    int64_t count;
    _Alignas(64) atomic_int_least64_t next; // On its own cache line, since every worker writes it.
} task_list;

// Workers claim tasks as they go, so one that starts late or is preempted delays nobody.
static void claim_tasks(void *state, int worker) {
    task_list *list = state;
    for (;;) {
        int64_t task = atomic_fetch_add_explicit(&list->next, 1, memory_order_relaxed);
        if (task >= list->count) {
            return;
        }
        list->task(list->state, task, worker);
    }
}

void fw_parallel_for(const fw_pool *pool, int64_t count, fw_task *task, void *state) {
    fw_parallel_for_some(pool, pool ? pool->threads : 1, count, task, state);
}

void fw_parallel_for_some(const fw_pool *pool, int workers, int64_t count, fw_task *task, void *state) {
    if (workers > 1 && count > 1) {
        task_list list = {.task = task, .state = state, .count = count};
        pool->fork(pool, (int)FW_MIN(count, workers), claim_tasks, &list);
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
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, run_workers, &upper) == 0;
    run_workers(&lower);
    if (started) {
        pthread_join(thread, NULL);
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

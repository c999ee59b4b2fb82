#include "check.h"

#include "base/parallel.h"

#include <stdatomic.h>

typedef struct {
    atomic_int runs;
    int worker;
} record;

static void note_run(void *state, int64_t task, int worker) {
    record *records = state;
    if (atomic_fetch_add(&records[task].runs, 1) == 0) {
        records[task].worker = worker;
    }
}

static void check_each_task_runs_once(fw_context *context, const fw_pool *pool, int64_t count) {
    record *records = FW_NEW(context, record, (size_t)count + 1);
    fw_parallel_for(pool, count, note_run, records);
    for (int64_t task = 0; task <= count; task++) {
        CHECK_THAT(records[task].runs == (task < count), "task %d of %d ran %d times on %d threads",
                   (int)task, (int)count, (int)records[task].runs, pool->threads);
        CHECK(records[task].worker < pool->threads);
    }
}

static void random_threads_run_each_task_once(fw_context *context, uint64_t seed) {
    fw_pool pool = fw_spawning_pool((int)random_between(&seed, 1, 40));
    check_each_task_runs_once(context, &pool, random_between(&seed, 0, 200));
}

TEST(each_task_runs_once) {
    for_each_seed(100, random_threads_run_each_task_once);
}

static void run_last_worker_alone(const fw_pool *pool, int workers, void (*work)(void *state, int worker),
                                  void *state) {
    (void)pool;
    work(state, workers - 1);
}

TEST(a_worker_does_the_tasks_of_those_that_are_late) {
    for (int threads = 2; threads <= 70; threads++) {
        fw_pool pool = {.threads = threads, .fork = run_last_worker_alone};
        check_each_task_runs_once(context, &pool, 67);
    }
}

TEST(a_pool_with_threads_of_its_own_runs_each_task_once) {
    const fw_pool *pool = fw_pool_new(context, 4);
    for (int count = 0; count < 200; count++) {
        check_each_task_runs_once(context, pool, count);
    }
}

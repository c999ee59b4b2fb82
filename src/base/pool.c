// Threads that spin briefly between the steps of a run, and sleep between runs.
#include "base/os.h"
#include "base/parallel.h"

#include <stdatomic.h>

#define SPINNING_SECONDS 3e-4

enum { MOST_THREADS = 256, SPINS_PER_YIELD = 256 };

typedef struct {
    fw_pool pool;
    fw_thread *threads;
    int thread_count;
    int64_t owner; // A forked child has none of the threads.
    fw_mutex lock;
    fw_wakeup wakeup;
    atomic_int sleepers;
    atomic_bool is_busy, is_ending;

    // Whoever takes one from `unclaimed` is that worker. The work stays as it is until all have finished.
    void (*work)(void *state, int worker);
    void *state;
    _Alignas(64) atomic_int unclaimed;
    _Alignas(64) atomic_int unfinished;
} crew;

// Yielding lets the thread that is waited for run, if there are more threads than CPUs.
static void spin(unsigned iteration) {
    if (iteration % SPINS_PER_YIELD == 0) {
        fw_thread_yield();
    }
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static bool do_some_work(crew *team) {
    int left = team->unclaimed;
    if (left == 0 || !atomic_compare_exchange_strong(&team->unclaimed, &left, left - 1)) {
        return left;
    }
    team->work(team->state, left);
    team->unfinished--;
    return true;
}

static void *serve(void *argument) {
    crew *team = argument;
    double idle_since = 0;
    for (unsigned iteration = 1; !team->is_ending; iteration++) {
        if (do_some_work(team)) {
            idle_since = fw_seconds();
        } else if (iteration % SPINS_PER_YIELD || fw_seconds() - idle_since < SPINNING_SECONDS) {
            spin(iteration);
        } else {
            fw_mutex_lock(&team->lock);
            team->sleepers++;
            while (!team->unclaimed && !team->is_ending) {
                fw_wakeup_wait(&team->wakeup, &team->lock);
            }
            team->sleepers--;
            fw_mutex_unlock(&team->lock);
            idle_since = fw_seconds();
        }
    }
    return NULL;
}

static void wake(crew *team) {
    if (team->sleepers && team->owner == fw_process_id()) {
        fw_mutex_lock(&team->lock);
        fw_wakeup_broadcast(&team->wakeup);
        fw_mutex_unlock(&team->lock);
    }
}

static void fork_crew(const fw_pool *pool, int workers, void (*work)(void *state, int worker), void *state) {
    crew *team = pool->handle;
    if (atomic_exchange(&team->is_busy, true)) {
        for (int worker = 0; worker < workers; worker++) {
            work(state, worker);
        }
        return;
    }
    team->work = work;
    team->state = state;
    team->unfinished = workers - 1;
    team->unclaimed = workers - 1;
    wake(team);
    work(state, 0);
    for (unsigned iteration = 1; team->unfinished; iteration++) {
        if (!do_some_work(team)) {
            spin(iteration);
        }
    }
    team->is_busy = false;
}

static void end_crew(void *resource) {
    crew *team = resource;
    team->is_ending = true;
    wake(team);
    for (int n = 0; n < team->thread_count && team->owner == fw_process_id(); n++) {
        fw_thread_join(team->threads[n]);
    }
}

const fw_pool *fw_pool_new(fw_context *context, int threads) {
    if (threads <= 0) {
        threads = fw_usable_cpus();
    }
    threads = FW_MIN(threads, MOST_THREADS);
    char *memory = fw_allocate(context, 1, sizeof(crew) + _Alignof(crew));
    crew *team = (crew *)(memory + -(uintptr_t)memory % _Alignof(crew));
    *team = (crew){.pool = {threads, fork_crew, team, NULL},
                   .threads = FW_NEW(context, fw_thread, threads),
                   .owner = fw_process_id(),
                   .lock = FW_MUTEX_INITIALIZER,
                   .wakeup = FW_WAKEUP_INITIALIZER};
    fw_defer(context, end_crew, team);
    while (team->thread_count + 1 < threads &&
           fw_thread_start(&team->threads[team->thread_count], serve, team, FW_THREAD_NAME)) {
        team->thread_count++;
    }
    return &team->pool;
}

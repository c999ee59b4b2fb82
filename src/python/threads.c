// PyTorch's own threads as a pool, found at run time so that nothing links to it.
#include "python/extension.h"

#include <string.h>

typedef struct {
    void (*work)(void *state, int worker);
    void *state;
    int workers;
    atomic_int next;
} team;

static void run_range(int64_t begin, int64_t end, void *state) {
    const team *crew = state;
    for (int64_t worker = begin; worker < end; worker++) {
        crew->work(crew->state, (int)worker);
    }
}

static void fork_by_torch(const fw_pool *pool, int workers, void (*work)(void *state, int worker),
                          void *state) {
    int32_t (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void *), void *) = NULL;
    memcpy((void *)&parallel_for, (const void *)&pool->handle, sizeof parallel_for);
    parallel_for(0, workers, 1, run_range, &(team){work, state, workers, 0});
}

static void run_unclaimed(void *state) {
    team *crew = state;
    for (int worker = crew->next++; worker < crew->workers; worker = crew->next++) {
        crew->work(crew->state, worker);
    }
}

// Asks for the whole team, since OpenMP ends the threads that a smaller one leaves out.
static void fork_by_openmp(const fw_pool *pool, int workers, void (*work)(void *state, int worker),
                           void *state) {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned) = NULL;
    memcpy((void *)&parallel, (const void *)&pool->handle, sizeof parallel);
    parallel(run_unclaimed, &(team){work, state, workers, 0}, (unsigned)pool->threads, 0);
}

void fw_borrow_threads(fw_pool *pool, const char *library) {
    void *loaded = fw_loaded_library(library);
    void *by_torch = loaded ? fw_find_function(loaded, "torch_parallel_for") : NULL;
    void *by_openmp = loaded ? fw_find_function(loaded, "GOMP_parallel") : NULL;
    if (by_torch || by_openmp) {
        *pool = (fw_pool){.fork = by_torch ? fork_by_torch : fork_by_openmp,
                          .handle = by_torch ? by_torch : by_openmp};
    }
}

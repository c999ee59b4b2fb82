// Each candidate runs a few rounds between two waits for the stream, and its quickest round counts. The
// winner's number is stored in the cubin cache as an entry of one byte.
#include "cuda/tuning.h"

#include "base/os.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 3, RUNS = 10 };

// The first candidate is the heuristic's choice, and stays unless another is clearly quicker.
static const double NOISE = 0.03;

static double time_of(const fw_cuda_device *device, const fw_cuda_candidates *candidates, int candidate,
                      fw_queue *queue) {
    double least = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        bool is_sound = device->driver.cuStreamSynchronize(queue->stream) == 0;
        double start = fw_seconds();
        for (int run = 0; run < RUNS && is_sound; run++) {
            is_sound = candidates->run(candidates->state, candidate, queue);
        }
        if (!is_sound || device->driver.cuStreamSynchronize(queue->stream)) {
            return INFINITY;
        }
        least = fmin(least, fw_seconds() - start);
    }
    return least;
}

int fw_cuda_quickest(const fw_cuda_compiler *compiler, const fw_cuda_device *device,
                     const fw_cuda_candidates *candidates, fw_queue *queue) {
    const fw_disk_cache *cache = fw_cuda_cache_of(compiler);
    size_t key_bytes = strlen(candidates->name) + 64;
    char *key = queue->is_captured || queue->graph ? NULL : malloc(key_bytes);
    if (!key) {
        return -1;
    }
    (void)snprintf(key, key_bytes, "the quickest of %d with %d multiprocessors\n%s", candidates->count,
                   device->multiprocessors, candidates->name);
    fw_cubin kept = {0};
    char best = 0;
    if (cache->directory && fw_disk_cache_read(cache, key, &kept) && kept.count == 1 &&
        (unsigned)kept.at[0] < (unsigned)candidates->count) {
        best = kept.at[0];
    } else {
        fw_error *callers = queue->error; // A candidate that fails only loses.
        queue->error = &(fw_error){0};
        double least = time_of(device, candidates, 0, queue) * (1 - NOISE);
        for (int candidate = 1; candidate < candidates->count; candidate++) {
            double time = time_of(device, candidates, candidate, queue);
            best = (char)(time < least ? candidate : best);
            least = fmin(time, least);
        }
        queue->error = callers;
        if (cache->directory) {
            fw_disk_cache_write(cache, key, (fw_cubin){&best, 1});
        }
    }
    free(kept.at);
    free(key);
    return best;
}

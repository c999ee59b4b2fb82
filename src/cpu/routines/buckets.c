// A stable counting sort. Each worker counts a chunk of the keys, and later places that same chunk.
#include "cpu/routines/simd.h"

#include <string.h>

enum { FEWEST_KEYS = 1 << 13 }; // For one worker.

typedef struct {
    const int64_t *keys;
    int64_t length, key_count, chunks;
    int64_t *order;
    int64_t *places; // For each chunk and key: how many it has, and then where its next one goes.
} sorting;

static void count_chunk(void *state, int64_t task, int worker) {
    (void)worker;
    const sorting *s = state;
    int64_t *counts = memset(s->places + task * s->key_count, 0, (size_t)s->key_count * sizeof *counts);
    for (int64_t n = s->length * task / s->chunks, end = s->length * (task + 1) / s->chunks; n < end; n++) {
        counts[s->keys[n]]++;
    }
}

static void place_chunk(void *state, int64_t task, int worker) {
    (void)worker;
    const sorting *s = state;
    int64_t *places = s->places + task * s->key_count;
    for (int64_t n = s->length * task / s->chunks, end = s->length * (task + 1) / s->chunks; n < end; n++) {
        s->order[places[s->keys[n]]++] = n;
    }
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)simd;
    (void)routine;
    (void)hook;
    sorting s = {.keys = arrays[1].data, .length = arrays[1].sizes[0], .order = arrays[0].data};
    s.key_count = arrays[0].sizes[0] - s.length - 1;
    s.chunks = FW_MAX(1, FW_MIN(fw_workers(queue), s.length / FW_MAX(s.key_count, FEWEST_KEYS)));
    s.places = queue->scratch(queue, (size_t)(s.chunks * s.key_count) * sizeof *s.places);
    if (!s.places) {
        return false;
    }
    int64_t *starts = s.order + s.length;
    if (!s.key_count) { // Every key has failed its check.
        memset(s.order, 0, (size_t)(s.length + 1) * sizeof *s.order);
        return true;
    }
    fw_parallel_for(queue->pool, s.chunks, count_chunk, &s);
    int64_t total = 0;
    for (int64_t key = 0; key < s.key_count; key++) {
        starts[key] = total;
        for (int64_t *place = s.places + key; place < s.places + s.chunks * s.key_count;
             place += s.key_count) {
            int64_t count = *place;
            *place = total;
            total += count;
        }
    }
    starts[s.key_count] = total;
    fw_parallel_for(queue->pool, s.chunks, place_chunk, &s);
    return true;
}

const fw_cpu_implementation fw_buckets_on_cpu = {.perform = perform};

// A radix selection. Each element has a key, of its value and then its position, that compares as an unsigned
// integer. A round counts and weighs the candidates in bins of keys, and keeps those of the cutoff's bin.
#include "graph/routines/cutoff.h"
#include "cpu/routines/rows.h"

#include <math.h>
#include <string.h>

enum { BIN_BITS = 8, BINS = 1 << BIN_BITS };

typedef struct {
    uint64_t key, weight;
} candidate;

typedef struct {
    uint64_t count, weight;
} tally;

// An unsigned number in the same order, in which the two zeros tie and NaN is greatest.
static uint32_t key_of(float x) {
    uint32_t bits = 0;
    memcpy(&bits, &(float){x + 0.0F}, sizeof bits);
    return isnan(x) ? UINT32_MAX : bits ^ (-(bits >> 31) | 1U << 31);
}

static float value_of(uint32_t key) {
    float x = 0;
    memcpy(&x, &(uint32_t){key ^ (-(~key >> 31) | 1U << 31)}, sizeof x);
    return x;
}

// A key that `count` elements reach, and often few more: the least of the greatest keys of so many runs.
static uint32_t floor_of(const float *row, int64_t length, int64_t count) {
    uint32_t floor = UINT32_MAX;
    for (int64_t run = 0; run < count; run++) {
        uint32_t greatest = 0;
        for (int64_t n = run * length / count, end = (run + 1) * length / count; n < end; n++) {
            uint32_t key = key_of(row[n]);
            greatest = FW_MAX(greatest, key);
        }
        floor = FW_MIN(floor, greatest);
    }
    return floor;
}

static int64_t gather(candidate *candidates, const float *row, int64_t length, uint32_t floor) {
    float lowest = value_of(floor); // Most elements fail the quicker comparison.
    int64_t count = 0;
    for (int64_t n = 0; n < length; n++) {
        if (!(row[n] < lowest) && key_of(row[n]) >= floor) {
            candidates[count++] = (candidate){(uint64_t)key_of(row[n]) << 32 | (uint64_t)n, 0};
        }
    }
    return count;
}

// Gives each candidate its weight, and returns their sum. That is 0 if the softmax is NaN.
static uint64_t weigh(candidate *candidates, int64_t count, const float *row, float units) {
    uint64_t greatest = 0;
    for (int64_t n = 0; n < count; n++) {
        greatest = FW_MAX(greatest, candidates[n].key);
    }
    float peak = row[(uint32_t)greatest];
    uint64_t total = 0;
    for (int64_t n = 0; n < count && isfinite(peak); n++) {
        total += candidates[n].weight =
            (uint64_t)ceilf(expf(row[(uint32_t)candidates[n].key] - peak) * units);
    }
    return total;
}

// The key of the first candidate, from the greatest down, with which both the count and the weight are
// reached.
static uint64_t select_key(candidate *candidates, int64_t count, tally wanted) {
    tally above = {0};
    while (count > 1) {
        uint64_t differing = 0;
        for (int64_t n = 1; n < count; n++) {
            differing |= candidates[n].key ^ candidates[0].key;
        }
        int shift = FW_MAX(64 - __builtin_clzll(differing) - BIN_BITS, 0);
        tally bins[BINS] = {0};
        for (int64_t n = 0; n < count; n++) {
            tally *bin = &bins[(candidates[n].key >> shift) % BINS];
            *bin = (tally){bin->count + 1, bin->weight + candidates[n].weight};
        }
        uint64_t chosen = BINS - 1;
        for (; chosen > 0; chosen--) {
            tally with = {above.count + bins[chosen].count, above.weight + bins[chosen].weight};
            if (with.count >= wanted.count && with.weight >= wanted.weight) {
                break;
            }
            above = with;
        }
        int64_t kept = 0;
        for (int64_t n = 0; n < count; n++) {
            candidates[kept] = candidates[n];
            kept += (candidates[n].key >> shift) % BINS == chosen;
        }
        count = kept;
    }
    return candidates[0].key;
}

static void cut_row(const fw_row_work *work, int64_t number, int worker) {
    int64_t length = work->arrays[1].sizes[1];
    const float *row = (const float *)work->arrays[1].data + number * length;
    candidate *candidates = (candidate *)work->scratch + length * worker;
    fw_cutoff_bounds bounds = {work->routine->window[0], work->routine->scale};
    bounds = fw_bound_cutoff(bounds, work->routine->array_count > 2 ? work->arrays[2].data : NULL, length);
    double mass = bounds.mass;
    tally wanted = {(uint64_t)bounds.count, 0};
    int64_t count = gather(candidates, row, length,
                           mass > 0 ? key_of(-INFINITY) + 1 : floor_of(row, length, (int64_t)wanted.count));
    if (mass > 0) {
        uint64_t total = count ? weigh(candidates, count, row, fw_cutoff_units(length)) : 0;
        uint64_t spare = (uint64_t)((double)total * fw_cutoff_spare(mass));
        wanted = (tally){total ? wanted.count : (uint64_t)length, total - FW_MIN(spare, total)};
    }
    if ((uint64_t)count < wanted.count) { // The cutoff is then an infinity, below all that has any weight.
        count = gather(candidates, row, length, 0);
        wanted.weight = 0;
    }
    ((int64_t *)work->arrays[0].data)[number] = (uint32_t)select_key(candidates, count, wanted);
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)simd;
    (void)hook;
    int64_t length = arrays[1].sizes[1];
    if (length < 1 || length > FW_LONGEST_CUTOFF) {
        return fw_error_set(queue->error, FW_ERROR_LIMIT, "a cutoff needs rows of 1 to 2^30 elements");
    }
    int64_t workers = FW_MIN(fw_workers(queue), arrays[0].sizes[0]);
    candidate *scratch = queue->scratch(queue, (size_t)(workers * length) * sizeof(candidate));
    if (scratch) {
        fw_for_each_row(
            (fw_row_work){.routine = routine, .arrays = arrays, .run = cut_row, .scratch = scratch}, queue);
    }
    return scratch;
}

const fw_cpu_implementation fw_cutoff_on_cpu = {.perform = perform};

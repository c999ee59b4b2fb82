// Sorts each row by keys that compare as unsigned integers. A short row takes a merge sort. A long one takes
// a radix sort by the leading bits in which its keys differ, and a merge sort of each run that ties in those.
#include "graph/routines/argsort.h"
#include "cpu/routines/rows.h"

#include <math.h>

enum { SHORTEST_RADIX_SORT = 512, DIGIT_BITS = 11, DIGITS = 3, RADIX = 1 << DIGIT_BITS };
enum { POSITION_BITS = 64 - DIGITS * DIGIT_BITS, ROOM_PER_ELEMENT = 3 };

typedef struct {
    uint64_t key;
    int64_t position;
} ranked;

// An unsigned number in the same order, in which the two zeros tie and NaN is greatest.
static uint64_t sort_key(fw_dtype dtype, fw_scalar x) {
    if (fw_is_float(dtype)) {
        x.real = isnan(x.real) ? copysign(NAN, 1) : x.real + 0.0;
        x.integer ^= x.integer >> 63 & INT64_MAX;
    }
    return (uint64_t)x.integer ^ UINT64_C(1) << 63;
}

static void merge(ranked *to, const ranked *from, int64_t begin, int64_t middle, int64_t end) {
    for (int64_t n = begin, left = begin, right = middle; n < end; n++) {
        bool takes_right = left == middle || (right < end && from[right].key < from[left].key);
        to[n] = from[takes_right ? right : left];
        right += takes_right;
        left += !takes_right;
    }
}

// `from` has room for twice as many.
static void merge_sort(int64_t *positions, ranked *from, int64_t count) {
    ranked *to = from + count;
    for (int64_t width = 1; width < count; width *= 2) {
        for (int64_t begin = 0; begin < count; begin += 2 * width) {
            merge(to, from, begin, FW_MIN(begin + width, count), FW_MIN(begin + 2 * width, count));
        }
        ranked *merged = to;
        to = from;
        from = merged;
    }
    for (int64_t n = 0; n < count; n++) {
        positions[n] = from[n].position;
    }
}

static uint32_t digit_of(uint64_t word, int digit) {
    return word >> (POSITION_BITS + digit * DIGIT_BITS) & (RADIX - 1);
}

// By their digits, which lie above their positions. The passes go to and fro, and end in `sorted`.
static void sort_words(uint64_t *sorted, uint64_t *words, int64_t count) {
    _Static_assert(DIGITS % 2, "the last pass must write the result");
    uint32_t starts[DIGITS][RADIX] = {0};
    for (int64_t n = 0; n < count; n++) {
        _Pragma("GCC unroll 4") for (int digit = 0; digit < DIGITS; digit++) {
            starts[digit][digit_of(words[n], digit)]++;
        }
    }
    for (int digit = 0; digit < DIGITS; digit++) {
        for (uint32_t value = 0, total = 0; value < RADIX; value++) {
            uint32_t own = starts[digit][value];
            starts[digit][value] = total;
            total += own;
        }
        const uint64_t *from = digit % 2 ? sorted : words;
        uint64_t *to = digit % 2 ? words : sorted;
        for (int64_t n = 0; n < count; n++) {
            to[starts[digit][digit_of(from[n], digit)]++] = from[n];
        }
    }
}

static void radix_sort(int64_t *positions, const uint64_t *keys, int64_t count, ranked *scratch) {
    const uint64_t position_mask = (UINT64_C(1) << POSITION_BITS) - 1;
    uint64_t least = UINT64_MAX;
    uint64_t most = 0;
    for (int64_t n = 0; n < count; n++) {
        least = FW_MIN(least, keys[n]);
        most = FW_MAX(most, keys[n]);
    }
    int spare = __builtin_clzll((most - least) | 1);
    uint64_t *words = (uint64_t *)scratch;
    uint64_t *sorted = (uint64_t *)positions;
    for (int64_t n = 0; n < count; n++) {
        words[n] = ((keys[n] - least) << spare & ~position_mask) | (uint64_t)n;
    }
    sort_words(sorted, words, count);
    for (int64_t begin = 0, end = 0; begin < count; begin = end) {
        uint64_t digits = sorted[begin] & ~position_mask;
        bool is_in_order = true;
        for (; end < count && (sorted[end] & ~position_mask) == digits; end++) {
            sorted[end] &= position_mask;
            is_in_order = is_in_order && (end == begin || keys[sorted[end - 1]] <= keys[sorted[end]]);
        }
        for (int64_t n = begin; n < end && !is_in_order; n++) {
            scratch[n - begin] = (ranked){keys[positions[n]], positions[n]};
        }
        if (!is_in_order) {
            merge_sort(positions + begin, scratch, end - begin);
        }
    }
}

static void sort_row(const fw_row_work *work, int64_t row, int worker) {
    const fw_array *x = &work->arrays[1];
    int64_t count = x->sizes[1];
    int64_t *positions = (int64_t *)work->arrays[0].data + row * count;
    ranked *scratch = (ranked *)work->scratch + ROOM_PER_ELEMENT * count * worker;
    uint64_t *keys = (uint64_t *)(scratch + 2 * count);
    uint64_t flip = work->routine->flags & FW_ARGSORT_DESCENDING ? UINT64_MAX : 0;
    for (int64_t n = 0; n < count; n++) {
        keys[n] = sort_key(x->dtype, fw_scalar_load(x->dtype, x->data, row * count + n)) ^ flip;
    }
    if (count >= SHORTEST_RADIX_SORT && count >> POSITION_BITS == 0) {
        radix_sort(positions, keys, count, scratch);
        return;
    }
    for (int64_t n = 0; n < count; n++) {
        scratch[n] = (ranked){keys[n], n};
    }
    merge_sort(positions, scratch, count);
}

static bool perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    (void)simd;
    (void)hook;
    int64_t workers = FW_MIN(fw_workers(queue), arrays[0].sizes[0]);
    ranked *scratch =
        queue->scratch(queue, (size_t)(ROOM_PER_ELEMENT * workers * arrays[0].sizes[1]) * sizeof(ranked));
    if (scratch) {
        fw_for_each_row(
            (fw_row_work){.routine = routine, .arrays = arrays, .run = sort_row, .scratch = scratch}, queue);
    }
    return scratch;
}

const fw_cpu_implementation fw_argsort_on_cpu = {.perform = perform};

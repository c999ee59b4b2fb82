// One round of a merge sort, with a thread for each element, which counts those that go before it.
// T is the type in memory and R that in a register. DESCENDS is the direction.
INLINE bool precedes(const T *row, i64 a, i64 b) {
    R x = row[DESCENDS ? b : a], y = row[DESCENDS ? a : b];
    return x < y || (x == x && y != y) || (a < b && (x == y || (x != x && y != y)));
}

// Merges the sorted runs of `width` in `from` two by two. With a width of 0, it sorts runs of `run`, and
// an element has a `team` of 1 or 32 threads.
extern "C" __global__ void fw_argsort(i64 *to, const i64 *from, const T *values, i64 count, i64 length,
                                      i64 width, i64 run, int team) {
    i64 element = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / (team > 1 ? 32 : 1);
    if (element >= count) {
        return;
    }
    i64 place = element % length, first = element - place;
    const T *row = values + first;
    await_earlier();
    if (width == 0) {
        i64 start = place & -run;
        int rank = 0;
        for (i64 other = start + threadIdx.x % team; other < min(start + run, length); other += team) {
            rank += precedes(row, other, place);
        }
        to[first + start + (team > 1 ? join_along<32, int, fw_add>(rank) : rank)] = place;
        return;
    }
    i64 own = from[element], start = min((place / width ^ 1) * width, length);
    i64 low = start, high = min(start + width, length);
    while (low < high) {
        i64 middle = (low + high) / 2;
        if (precedes(row, from[first + middle], own)) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    to[first + place / (2 * width) * (2 * width) + place % width + low - start] = own;
}

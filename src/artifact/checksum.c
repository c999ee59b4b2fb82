// XXH64 of each piece, with its number as the seed.
#include "artifact/format.h"

#include <stdatomic.h>
#include <string.h>

static const uint64_t primes[] = {0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
                                  0x85ebca77c2b2ae63, 0x27d4eb2f165667c5};

static uint64_t rotated(uint64_t x, int count) {
    return x << count | x >> (64 - count);
}

static uint64_t word_at(const uint8_t *at, size_t bytes) {
    uint64_t word = 0;
    memcpy(&word, at, bytes);
    return word;
}

static uint64_t mixed(uint64_t lane, uint64_t word) {
    return rotated(lane + word * primes[1], 31) * primes[0];
}

uint64_t fw_piece_checksum(fw_bytes piece, uint64_t number) {
    size_t n = 0;
    uint64_t hash = number + primes[4];
    if (piece.count >= 32) {
        uint64_t lanes[] = {number + primes[0] + primes[1], number + primes[1], number, number - primes[0]};
        for (; n + 32 <= piece.count; n += 32) {
#pragma GCC unroll 4
            for (size_t k = 0; k < 4; k++) {
                lanes[k] = mixed(lanes[k], word_at(piece.at + n + 8 * k, 8));
            }
        }
        hash = rotated(lanes[0], 1) + rotated(lanes[1], 7) + rotated(lanes[2], 12) + rotated(lanes[3], 18);
        for (size_t k = 0; k < 4; k++) {
            hash = (hash ^ mixed(0, lanes[k])) * primes[0] + primes[3];
        }
    }
    for (hash += piece.count; n + 8 <= piece.count; n += 8) {
        hash = rotated(hash ^ mixed(0, word_at(piece.at + n, 8)), 27) * primes[0] + primes[3];
    }
    for (; n + 4 <= piece.count; n += 4) {
        hash = rotated(hash ^ word_at(piece.at + n, 4) * primes[0], 23) * primes[1] + primes[2];
    }
    for (; n < piece.count; n++) {
        hash = rotated(hash ^ piece.at[n] * primes[4], 11) * primes[0];
    }
    hash = (hash ^ hash >> 33) * primes[1];
    hash = (hash ^ hash >> 29) * primes[2];
    return hash ^ hash >> 32;
}

typedef struct {
    fw_bytes bytes;
    atomic_uint_least64_t sum;
} summing;

static void add_piece(void *state, int64_t number, int worker) {
    (void)worker;
    summing *total = state;
    size_t start = (size_t)number * FW_PIECE_BYTES;
    total->sum += fw_piece_checksum(
        (fw_bytes){total->bytes.at + start, FW_MIN(total->bytes.count - start, FW_PIECE_BYTES)},
        (uint64_t)number);
}

uint64_t fw_checksum(fw_bytes bytes, const fw_pool *pool) {
    summing total = {bytes, 0};
    fw_parallel_for(pool, (int64_t)((bytes.count + FW_PIECE_BYTES - 1) / FW_PIECE_BYTES), add_piece, &total);
    return total.sum;
}

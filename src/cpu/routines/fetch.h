// Asks for memory a line at a time, between the steps of a loop that is busy with something else.
#ifndef FW_CPU_ROUTINES_FETCH_H
#define FW_CPU_ROUTINES_FETCH_H

#include <stdint.h>

enum { FW_LINE_BYTES = 64 };

// A place in evenly spaced runs of memory.
typedef struct {
    const char *run;
    int64_t offset, run_bytes, stride;
    int64_t lines, share; // How many are left, and how many of them one tile asks for.
} fw_fetch;

// How many lines this tile must ask for.
static inline int64_t fw_take_share(fw_fetch *fetch) {
    int64_t lines = fetch->lines < fetch->share ? fetch->lines : fetch->share;
    fetch->lines -= lines;
    return lines;
}

static inline const char *fw_next_line(fw_fetch *fetch) {
    const char *line = fetch->run + fetch->offset;
    fetch->offset += FW_LINE_BYTES;
    if (fetch->offset == fetch->run_bytes) {
        fetch->offset = 0;
        fetch->run += fetch->stride;
    }
    return line;
}

static inline void fw_fetch_line(fw_fetch *fetch) {
    __builtin_prefetch(fw_next_line(fetch), 0, 2);
}

// Before a line can be written, other cores must give up their copies. Between cores that share no cache that
// takes longer than a read from memory.
static inline void fw_claim_share(fw_fetch *claim) {
    for (int64_t lines = fw_take_share(claim); lines > 0; lines--) {
#ifdef __x86_64__ // The builtin would only read, since Haswell lacks the instruction. It ignores it, though.
        __asm__("prefetchw (%0)" ::"r"(fw_next_line(claim)));
#else
        __builtin_prefetch(fw_next_line(claim), 1);
#endif
    }
}

#endif

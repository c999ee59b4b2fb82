// The facts about a device that shape a plan.
#ifndef FW_GRAPH_TRAITS_H
#define FW_GRAPH_TRAITS_H

#include "base/dtype.h"

typedef struct {
    // A long reduction with fewer results than this is cut in two, so that the whole device has work. It must
    // not depend on the number of threads, or results would.
    int64_t parallel_rows;

    int lanes; // How many points of the vector loop run as one, with the rest of a short loop wasted.

    int64_t kept_row_limit; // The longest row whose values a kernel may keep between passes.
    bool keeps_loads;       // Whether keeping a value beats loading it again.

    bool takes_epilogues;

    // Which attention the target's routine covers, if it has one. The rest is spelled out. Widths are -1 if
    // symbolic.
    bool (*has_attention)(fw_dtype dtype, int64_t queries, int64_t key_width, int64_t value_width);

    // Likewise for a quantized product with these flags. The rest expands its weight first. Counts are hints.
    bool (*has_quantized)(fw_dtype dtype, uint32_t flags, int64_t rows);
} fw_traits;

#endif

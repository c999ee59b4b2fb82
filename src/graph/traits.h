// The facts about a device that shape a plan.
#ifndef FW_GRAPH_TRAITS_H
#define FW_GRAPH_TRAITS_H

#include "graph/choice.h"
#include "graph/matmul_group.h"

// Which of a GPU's tensor cores Fatwood's own matmul can use: those that a warp runs, or a warpgroup.
typedef enum { FW_NO_TENSOR_CORES, FW_WARP_CORES, FW_WARPGROUP_CORES } fw_tensor_cores;

typedef struct fw_traits {
    // A long reduction with fewer results than this is cut in two, so that the whole device has work. It must
    // not depend on the number of threads, or results would.
    int64_t parallel_rows;
    int64_t parallel_elements; // One with fewer elements is not worth a second kernel.
    int64_t parallel_products; // If set, a deep matmul with fewer results than this is cut along its depth.
    int64_t many_partials;     // If set, a second stage with this many elements is cut in two again.

    int lanes;         // How many points of the vector loop run as one, with the rest of a short loop wasted.
    bool wastes_lanes; // A value that they all share costs as much as one that varies.

    int64_t kept_row_limit; // The longest row whose values a kernel may keep between passes.
    bool keeps_loads;       // Whether keeping a value beats loading it again.
    bool inlines_parts;     // Whether reductions of separate parts of a value each compute their own.
    bool repeats_work; // Whether computing a value twice in one kernel beats storing it for a second one.

    // A kernel with no more points than this takes less time than its launch, and is merged with other small
    // ones.
    int64_t small_kernel;

    // If set, a concatenation with no more elements is quicker as selects, which fuse with what reads it.
    int64_t selected_elements;

    // The form in which an operator is quickest. One that is not on offer stands for the first. A size that
    // may be symbolic is only compared by `fw_decide_le`.
    fw_form (*choose)(const struct fw_traits *traits, fw_algebra *algebra, const fw_choice *choice);
    // Whether it has only a slow path for a node. `orders` are the graph's natural ones. NULL if it never
    // has.
    bool (*is_slow)(const struct fw_traits *traits, const fw_graph *graph, const fw_node *node,
                    const fw_order *orders);
    uint32_t library_types; // For `choose`: a bit for each type that ATen multiplies quicker.

    bool loads_pairs; // For `choose`: generated code takes complex numbers of f32 apart with shuffles.

    uint32_t most_copies; // If set, no more plain copies share a kernel just because they read one buffer.

    int narrowest_loop; // A loop is not split into shorter runs, although its addresses then need a division.
    int tile_bytes[2];  // If set, a transposing kernel moves tiles that are this long across its vector loop,
                        // and along.

    // If set, the bytes of cache that scattered reads can count on. Long gathers are then arranged for it.
    int64_t gather_cache;

    bool overwrites_operands; // A pointwise kernel may store into memory that it loads under another name.
    bool stores_small_views; // Another kernel is quicker than copying a tensor so that a part can be written.
    bool decomposes_matvec;  // Its generated code is the quickest for a matmul with one row.
    bool has_skinny;         // It has the routine `skinny`, for the nodes that it `covers`.
    fw_tensor_cores tensor_cores;
    bool avoids_libraries; // Its own matmul runs wherever it can, although a library's may be quicker.
    bool has_fp8;
    bool sorts_scatters; // It has `buckets` and `segments`, which are quicker than atomics, and repeatable.

    bool joins_scalars; // It joins single elements where they lie sooner than it sorts them, and repeatably.

    // If set, segments are joined a whole row at a time, so their width must be a constant up to this.
    int64_t widest_segment;

    // Whether the target runs this group as one step. NULL if it runs each matmul alone, as it was lowered.
    bool (*accepts_group)(const struct fw_traits *traits, const fw_matmul_group *group);

    // Whether the target has a kernel for this node, which is a routine. If not, the node is decomposed.
    // It too compares sizes by `fw_decide_le`.
    // Every target must set it.
    bool (*covers)(const struct fw_traits *traits, const fw_graph *graph, const fw_node *node);
} fw_traits;

#endif

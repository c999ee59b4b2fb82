// The named parts of an epilogue are those that cuBLASLt can express. A generated kernel needs one of
// Fatwood's own matmuls, the tiled or the skinny one.
#include "cuda/routines/groups.h"

#include "graph/routines/matmul.h"
#include "graph/routines/skinny.h"

#include <math.h>

enum { LARGEST_SIBLING = 1 << 19 }; // In elements of the result. A larger matmul fills the device alone.

// A smaller matmul is not worth compiling a kernel for. One tiling serves all symbolic sizes, which is only
// good once they fill the device.
enum { SHORTEST_SIDE = 32, MOST_VARYING_ROWS = 1024 };

enum { WIDEST_TILE = 256 };

// Whether the library's kernel would gain more than an epilogue saves. That saving falls with the depth.
static bool is_outrun(const fw_traits *traits, const fw_matmul_hints *hints) {
    enum { DEEPEST_FOR_WARPS = 1024, FEWEST_FOR_WARPS = 1 << 20 };
    enum {
        DEEPEST_SMALL = 8192,
        DEEPEST_MIDDLING = 2048,
        FEWEST_MIDDLING = 1 << 18,
        MOST_MIDDLING = 5 << 19
    };
    double results = (double)hints->batches * (double)hints->rows * (double)hints->columns[0];
    if (traits->tensor_cores ==
        FW_WARP_CORES) { // This kernel hides no epilogue, and does not split the depth.
        return hints->depth > DEEPEST_FOR_WARPS || results < FEWEST_FOR_WARPS;
    }
    // A cluster splits the depth too little.
    if (hints->depth > DEEPEST_SMALL && results <= FEWEST_MIDDLING) {
        return true;
    }
    // These have too many results to split the depth, and too few for large tiles.
    return hints->depth > DEEPEST_MIDDLING && results > FEWEST_MIDDLING && results < MOST_MIDDLING;
}

bool fw_cuda_cuts_depth(const fw_epilogue *epilogue, const fw_matmul_hints *hints) {
    enum { MOST_RESULTS = 1 << 20, LEAST_DEPTH = 4096 };
    return hints->batches == 1 && !hints->columns[1] && hints->rows * hints->columns[0] <= MOST_RESULTS &&
           hints->depth >= LEAST_DEPTH && !epilogue->has_bias && !epilogue->has_kernel;
}

// Whether float32 is quicker in thirds, on tensor cores, than in the library. Batches are mostly attention,
// whose tiny probabilities would take the kernel's slow way.
static bool gains_by_thirds(const fw_epilogue *epilogue, const fw_matmul_hints *hints) {
    enum { FEWEST_RESULTS = 1 << 21, FEWEST_PRODUCTS = 1 << 28, HALF_A_TILE = 64 };
    enum { LEAST_DEPTH = 96 }; // With fewer terms, the library's error can be the smaller one.
    double results = (double)hints->rows * (double)hints->columns[0];
    return hints->batches == 1 && hints->rows > HALF_A_TILE && hints->depth >= LEAST_DEPTH &&
           results * (double)hints->depth >= FEWEST_PRODUCTS &&
           (results >= FEWEST_RESULTS || fw_cuda_cuts_depth(epilogue, hints));
}

bool fw_cuda_tiles(const fw_traits *traits, fw_dtype dtype, uint32_t flags, const fw_epilogue *epilogue,
                   const fw_matmul_hints *hints) {
    bool is_in_thirds = dtype == FW_F32 && !(flags & FW_MATMUL_TF32);
    bool has_type = is_in_thirds ? traits->tensor_cores == FW_WARPGROUP_CORES && !hints->columns[1] &&
                                       !(flags & FW_MATMUL_COMPARED)
                                 : fw_is_half(dtype) || dtype == FW_U8 || dtype == FW_F32;
    bool is_able = traits->tensor_cores && hints->depth > 0 && !epilogue->has_addend &&
                   !(epilogue->has_gelu && epilogue->has_kernel) && has_type;
    bool is_worthwhile =
        FW_MIN(FW_MIN(hints->rows, hints->columns[0]), hints->depth) >= SHORTEST_SIDE &&
        (is_in_thirds ? gains_by_thirds(epilogue, hints) : epilogue->low_rank || !is_outrun(traits, hints));
    return is_able && (is_worthwhile || traits->avoids_libraries);
}

static bool is_tiled(const fw_traits *traits, const fw_matmul_group *group) {
    const fw_node *first = group->matmuls[0];
    if (first->op == FW_OP_QUANTIZED || first->op == FW_OP_GROUPED) { // What has not been decomposed.
        return traits->tensor_cores && fw_is_half(first->dtype);
    }
    fw_algebra *algebra = group->graph->algebra;
    fw_matmul_hints hints = fw_matmul_hints_of(group);
    fw_expr rows = fw_expr_mul(algebra, first->shape.at[0], first->shape.at[1]);
    return first->op == FW_OP_MATMUL &&
           fw_cuda_tiles(traits, fw_dtype_of(group->graph, first->operands[0]), first->flags,
                         &group->epilogue, &hints) &&
           (traits->avoids_libraries || fw_expr_is_int(algebra, rows, NULL) ||
            !fw_decide_le(algebra, rows, MOST_VARYING_ROWS));
}

// Whether the first matmul would be tiled in thirds, if it had neither siblings nor an addend. It gains more
// by that.
static bool prefers_thirds(const fw_traits *traits, const fw_matmul_group *group) {
    const fw_node *first = group->matmuls[0];
    fw_matmul_group alone = {group->graph, 1, {first}, group->epilogue};
    alone.epilogue.has_addend = false;
    return first->op == FW_OP_MATMUL && fw_dtype_of(group->graph, first->operands[0]) == FW_F32 &&
           !(first->flags & FW_MATMUL_TF32) && is_tiled(traits, &alone);
}

// Two siblings share each tile, half and half.
static bool accepts_kernel(const fw_traits *traits, const fw_matmul_group *group) {
    return group->count <= 2 &&
           fw_dims_equal(group->matmuls[0]->shape, group->matmuls[group->count - 1]->shape) &&
           group->epilogue.span * group->count <= WIDEST_TILE && is_tiled(traits, group);
}

// cuBLASLt runs siblings as a batch, so they need equal sizes. Fatwood's own kernels take any widths.
static bool accepts_siblings(const fw_traits *traits, const fw_matmul_group *group) {
    const fw_node *first = group->matmuls[0];
    bool fits = first->shape.at[0] == FW_ONE && (first->op == FW_OP_MATMUL || first->op == FW_OP_QUANTIZED);
    for (uint32_t n = 0; fits && n < group->count; n++) {
        fw_dims shape = group->matmuls[n]->shape;
        fits = fw_dims_hint(group->graph->algebra, shape) <= LARGEST_SIBLING &&
               (first->op == FW_OP_QUANTIZED || fw_dims_equal(shape, first->shape) ||
                (fw_expr_is_int(group->graph->algebra, shape.at[1], NULL) && is_tiled(traits, group)));
    }
    return fits;
}

// Only Hopper's kernel takes a second product, as one step along the depth, whose lines must be aligned.
static bool accepts_low_rank(const fw_traits *traits, const fw_matmul_group *group) {
    enum { STEP = 64, ALIGNED_HALVES = 8 };
    const fw_node *matmul = group->matmuls[0];
    int64_t rank = group->epilogue.low_rank;
    fw_matmul_hints hints = fw_matmul_hints_of(group);
    return traits->tensor_cores == FW_WARPGROUP_CORES && fw_is_half(matmul->dtype) &&
           matmul->shape.at[0] == FW_ONE && rank > 0 && rank <= STEP &&
           (rank | hints.depth | hints.columns[0]) % ALIGNED_HALVES == 0 && is_tiled(traits, group);
}

// An extreme scale may be what keeps the sums in range, so it must stay where the program has it.
static bool is_moderate(double scale) {
    return fabs(scale) > 0x1p-20 && fabs(scale) < 0x1p20;
}

static bool accepts_epilogue(const fw_traits *traits, const fw_matmul_group *group) {
    const fw_node *matmul = group->matmuls[0];
    const fw_epilogue *epilogue = &group->epilogue;
    bool is_fp8 = fw_dtype_of(group->graph, matmul->operands[0]) != matmul->dtype;
    if (matmul->op != FW_OP_MATMUL || matmul->dtype == FW_F64 || is_fp8) {
        return false;
    }
    // The library's tanh is only good enough for the half types.
    if (epilogue->has_gelu && (!fw_is_half(matmul->dtype) || epilogue->has_addend)) {
        return false;
    }
    return epilogue->low_rank ? is_moderate(epilogue->low_rank_scale) && accepts_low_rank(traits, group)
                              : is_moderate(epilogue->scale);
}

// Siblings share their norm. With an epilogue one block takes both, and has room for one table of codes.
static bool accepts_skinny(const fw_matmul_group *group) {
    const fw_node *first = group->matmuls[0];
    uint32_t last = first->operand_count - 1;
    bool has_table = !fw_format_in(first->flags) &&
                     fw_skinny_product_operands(first->operand_count, first->flags) > FW_QUANTIZED_TABLE;
    bool fits = !group->epilogue.has_kernel || (group->count <= 2 && group->epilogue.span == 1);
    for (uint32_t n = 1; fits && n < group->count; n++) {
        const fw_node *other = group->matmuls[n];
        fits = !(first->flags & FW_SKINNY_NORMED) || other->operands[last] == first->operands[last];
        if (fits && group->epilogue.has_kernel) {
            fits = fw_dims_equal(other->shape, first->shape) &&
                   (!has_table || other->operands[FW_QUANTIZED_TABLE] == first->operands[FW_QUANTIZED_TABLE]);
        }
    }
    return fits;
}

// Each sibling has its epilogue already when it is proposed as one.
bool fw_cuda_accepts_group(const fw_traits *traits, const fw_matmul_group *group) {
    // Only Hopper's kernel has other warps to hide the sums down the columns.
    bool takes_runs = traits->tensor_cores == FW_WARPGROUP_CORES &&
                      (group->matmuls[0]->op == FW_OP_MATMUL || group->matmuls[0]->op == FW_OP_CONVOLVE);
    if (group->epilogue.has_runs && !takes_runs) {
        return false;
    }
    if (group->matmuls[0]->op == FW_OP_SKINNY) {
        return accepts_skinny(group);
    }
    if (group->matmuls[0]->op == FW_OP_CONVOLVE) {
        return group->count == 1 && group->epilogue.span == 1;
    }
    const fw_node *last = group->matmuls[group->count - 1];
    if (last->op == FW_OP_GROUPED && last->operands[2] != group->matmuls[0]->operands[2]) {
        return false; // Siblings share their tiles' rows, and so the ends of their groups.
    }
    if (group->epilogue.has_kernel) {
        return accepts_kernel(traits, group);
    }
    if ((group->count > 1 || group->epilogue.has_addend) && prefers_thirds(traits, group)) {
        return false;
    }
    return group->count > 1 ? accepts_siblings(traits, group) : accepts_epilogue(traits, group);
}

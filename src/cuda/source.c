// Prints a kernel as CUDA C: its loops, around the values of values.c.
//
// A thread past the last row repeats that row without storing, so that every thread meets every barrier.
#include "cuda/source.h"

#include "cuda/values.h"

#include <inttypes.h>

static uint32_t count_checks(const fw_kernel *kernel) {
    uint32_t count = 0;
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        count += kernel->insts.at[ref].op == FW_OP_CHECK;
    }
    return count;
}

static void print_block(fw_printer *p, uint32_t block) {
    // The compiler moves no load ahead of a check, so each of several would wait for memory in turn.
    const bool *is_printed = block == 0 && count_checks(p->kernel) > 1 ? fw_print_early_loads(p, NULL) : NULL;
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        const fw_inst *inst = fw_inst_of(p, ref);
        if (inst->block != block || (is_printed && is_printed[ref])) {
            continue;
        }
        if (inst->kind == FW_INST_STORE) {
            fw_print_store(p, inst, ref);
        } else if (inst->kind == FW_INST_REDUCE) {
            fw_print_accumulation(p, ref);
        } else {
            fw_print_value(p, ref);
        }
    }
}

// Bounds that vary with the vector loop have one lane.
static const char *bound(const fw_printer *p, fw_ref ref) {
    return fw_format(p->context, "(count)r%u%s", ref, fw_has_lanes(p, fw_inst_of(p, ref)) ? "[0]" : "");
}

// How many vectors a row has, or 0 if only a launch tells.
static int64_t known_columns(const fw_printer *p) {
    const fw_kernel *kernel = p->kernel;
    int64_t columns = !kernel->is_ragged;
    for (uint32_t n = kernel->outer_count; n < kernel->loop_count; n++) {
        columns *= FW_MAX(kernel->loops[n].extent, 0) / (n == kernel->vector_loop ? p->mapping.width : 1);
    }
    return columns <= INT32_MAX ? columns : 0;
}

static int64_t passes(const fw_printer *p) {
    return FW_MAX((known_columns(p) + p->mapping.team - 1) / p->mapping.team, 1);
}

// The compiler then has the loads of several passes under way at once, with no slow remainder.
static bool has_whole_passes(const fw_printer *p) {
    return passes(p) * p->mapping.team == known_columns(p);
}

static void print_pass(fw_printer *p, uint32_t block) {
    const fw_kernel *kernel = p->kernel;
    uint32_t length = 0;
    const char *range[] = {"member", kernel->is_ragged ? "0" : "columns"};
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = fw_inst_of(p, ref);
        length += inst->block == block;
        if (inst->block == block && p->is_kept[ref] && inst->kind != FW_INST_REDUCE) {
            fw_print_declaration(p, ref);
        }
        if (inst->block == block && inst->kind == FW_INST_REDUCE) {
            fw_print_reduction_start(p, ref);
            for (uint32_t i = 1; i < inst->operand_count; i++) {
                range[i - 1] = bound(p, inst->operands[i]);
            }
        }
    }
    int unrolling = length < 24 && !kernel->is_ragged ? 8 : length < 48 ? 4 : 1;
    if (kernel->keeps_rows || has_whole_passes(p)) {
        fw_print(
            &p->text,
            "_Pragma(\"unroll %" PRId64 "\") for (int pass = 0; pass < PASSES; pass++) {\n"
            "count column = pass * TEAM + member;\nif (columns %% TEAM && column >= columns) continue;\n",
            kernel->keeps_rows ? passes(p) : unrolling);
    } else {
        fw_print(&p->text, "_Pragma(\"unroll %d\") for (count column = %s; column < %s; column += TEAM) {\n",
                 unrolling, range[0], range[1]);
    }
    fw_print_positions(p, "column", kernel->outer_count, kernel->loop_count);
    print_block(p, block);
    fw_print(&p->text, "}\n");
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = fw_inst_of(p, ref);
        if (inst->block != block || inst->kind != FW_INST_REDUCE) {
            continue;
        }
        if (fw_has_lanes(p, inst)) {
            fw_print(&p->text, "join_across<TEAM, ROWS, %s>(r%u, partial, joined);\n", fw_joiner_of(p, inst),
                     ref);
        } else {
            fw_print(&p->text, "r%u = join_along<TEAM, %s>(r%u, partial);\n", ref, fw_joiner_of(p, inst),
                     ref);
        }
    }
}

static void print_heading(fw_printer *p) {
    const fw_kernel *kernel = p->kernel;
    const fw_mapping *m = &p->mapping;
    fw_print(&p->text, "%stypedef %s address;\ntypedef %s count;\n", fw_prelude_source,
             m->is_general ? "i64" : "i32", m->is_general ? "u64" : "u32");
    fw_print(&p->text, "enum { WIDTH = %d, TEAM = %d, ROWS = %d, ITERATIONS = %d, PASSES = %" PRId64 " };\n",
             m->width, m->team, m->rows, m->iterations, passes(p));
    fw_print(&p->text, "extern \"C\" __global__ void __launch_bounds__(TEAM * ROWS) %s(", kernel->name);
    for (uint32_t n = 0; n < kernel->buffers.count; n++) {
        // The compiler may move a restricted read ahead of the wait for the kernel that writes it.
        const fw_parameter *buffer = &kernel->buffers.at[n];
        fw_print(&p->text, "%s%s *%sb%u, ", buffer->is_written ? "" : "const ", fw_dtype_name(buffer->dtype),
                 buffer->is_written || !m->overlaps ? "__restrict__ " : "", n);
    }
    for (uint32_t n = 0; n < kernel->loop_count + kernel->size_count; n++) {
        fw_print(&p->text, "i64 %c%u, ", n < kernel->loop_count ? 'e' : 's',
                 n < kernel->loop_count ? n : n - kernel->loop_count);
    }
    fw_print(&p->text, "volatile u32 *failed, volatile u32 *faults) {\ncount rows = 1, columns = 1;\n");
    if (kernel->block_count > 1) {
        fw_shared_memory shared = fw_shared_memory_of(kernel, *m);
        fw_print(&p->text, "__shared__ u64 partial[%d], joined[%d];\n",
                 FW_MAX((shared.partial_bytes + 7) / 8, 1), FW_MAX((shared.joined_bytes + 7) / 8, 1));
    }
    fw_print_extents(p);
    bool is_across = kernel->vector_loop < kernel->outer_count;
    fw_print(&p->text, "const count member = threadIdx.x %s, team = threadIdx.x %s;\n",
             is_across ? "/ ROWS" : "% TEAM", is_across ? "% ROWS" : "/ TEAM");
}

static void print_row(fw_printer *p) {
    fw_print(
        &p->text,
        "UNROLLED for (int iteration = 0; iteration < ITERATIONS; iteration++) {\n"
        "count row = (((count)blockIdx.y * gridDim.x + blockIdx.x) * ITERATIONS + iteration) * ROWS + team;\n"
        "bool is_inside = row < rows;\n");
    fw_print_positions(p, "is_inside ? row : rows - 1", 0, p->kernel->outer_count);
}

// Walks the rows once more, for the loads whose addresses need no data.
static void print_prefetches(fw_printer *p) {
    const fw_kernel *kernel = p->kernel;
    bool *is_known = FW_NEW(p->context, bool, kernel->insts.count);
    print_row(p);
    for (uint32_t block = 0; block < kernel->block_count; block++) {
        if (block & 1) {
            fw_print(&p->text, "for (count column = member; column < columns; column += TEAM) {\n");
            fw_print_positions(p, "column", kernel->outer_count, kernel->loop_count);
        }
        for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
            const fw_inst *inst = fw_inst_of(p, ref);
            bool is_ready = inst->block == block;
            for (uint32_t i = 0; i < inst->operand_count; i++) {
                is_ready = is_ready && is_known[inst->operands[i]];
            }
            if (is_ready && inst->is_address) {
                fw_print_value(p, ref);
                is_known[ref] = true;
            } else if (is_ready && inst->kind == FW_INST_LOAD && inst->varies >> kernel->vector_loop & 1) {
                fw_print(&p->text, "{ const int v = 0; prefetch%s; }\n", fw_place_of(p, inst, false));
            }
        }
        fw_print(&p->text, "%s", block & 1 ? "}\n" : "");
    }
    fw_print(&p->text, "}\n");
}

const char *fw_cuda_source(fw_context *context, const fw_kernel *kernel, fw_mapping mapping) {
    fw_printer p = {context,
                    {.context = context},
                    kernel,
                    mapping,
                    fw_kernel_kept(context, kernel),
                    fw_find_shuffles(context, kernel, mapping.width)};
    print_heading(&p);
    if (mapping.prefetches) {
        print_prefetches(&p);
    }
    if (mapping.overlaps) {
        fw_print(&p.text, "await_earlier();\n");
    }
    fw_print_failure(&p);
    print_row(&p);
    print_block(&p, 0);
    for (uint32_t block = 1; block < kernel->block_count; block += 2) {
        print_pass(&p, block);
        // What follows the last pass is only stored, and by one thread of each team.
        fw_print(&p.text, "%s", block + 2 == kernel->block_count ? "if (member) continue;\n" : "");
        print_block(&p, block + 1);
    }
    fw_print(&p.text, "}\n}\n");
    return fw_text_string(&p.text);
}

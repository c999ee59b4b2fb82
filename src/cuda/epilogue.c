#include "cuda/epilogue.h"

#include "cuda/launch.h"
#include "cuda/logistic.h"
#include "cuda/values.h"

#include <inttypes.h>

uint32_t fw_cuda_epilogue_words(const fw_routine *routine) {
    const fw_kernel *kernel = routine->kernel;
    return 2 + (kernel ? kernel->buffers.count + kernel->loop_count + kernel->size_count : 0);
}

void fw_cuda_epilogue_arguments(const fw_routine *routine, const fw_launch *launch, const fw_queue *queue,
                                uint64_t *words) {
    const fw_kernel *kernel = routine->kernel;
    *words++ = (uintptr_t)queue->failed;
    *words++ = queue->target_state[FAULT_WORDS];
    for (uint32_t n = 0; kernel && n < kernel->buffers.count; n++) {
        *words++ = (uintptr_t)launch->buffers[n];
    }
    for (uint32_t n = 0; kernel && n < kernel->loop_count + kernel->size_count; n++) {
        *words++ =
            (uint64_t)(n < kernel->loop_count ? launch->extents[n] : launch->sizes[n - kernel->loop_count]);
    }
}

// Gives the words the names that a kernel's own arguments have.
static void print_epilogue_arguments(fw_printer *p) {
    const fw_kernel *kernel = p->kernel;
    uint32_t word = 2;
    fw_print(&p->text, "auto failed = (volatile u32 *)words.at[0], faults = (volatile u32 *)words.at[1];\n");
    for (uint32_t n = 0; n < kernel->buffers.count; n++) {
        fw_print(&p->text, "auto b%u = (%s *)words.at[%u];\n", n, fw_dtype_name(kernel->buffers.at[n].dtype),
                 word++);
    }
    for (uint32_t n = 0; n < kernel->loop_count + kernel->size_count; n++) {
        fw_print(&p->text, "i64 %c%u = words.at[%u];\n", n < kernel->loop_count ? 'e' : 's',
                 n < kernel->loop_count ? n : n - kernel->loop_count, word++);
    }
}

static void print_epilogue(fw_printer *p, const fw_routine *routine) {
    const fw_kernel *kernel = p->kernel;
    print_epilogue_arguments(p);
    fw_print(&p->text, "count rows = 1;\n");
    fw_print_extents(p);
    fw_print_failure(p);
    fw_print_positions(p, "point", 0, kernel->loop_count);
    const bool *is_early = fw_print_early_loads(p, routine);
    fw_print(&p->text, "return [=](const f32 *results) {\nconst int is_inside = 1, member = 0;\n");
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = fw_inst_of(p, ref);
        if (fw_loaded_result(routine, inst) != FW_NONE) {
            fw_print_declaration(p, ref);
            fw_print(&p->text, "EACH %s = results[%u];\n", fw_name_of(p, ref),
                     fw_loaded_result(routine, inst));
        } else if (inst->kind == FW_INST_STORE) {
            fw_print_store(p, inst, ref);
        } else if (!is_early[ref]) {
            fw_print_value(p, ref);
        }
    }
    fw_print(&p->text, "};\n");
}

const char *fw_cuda_epilogue_source(fw_context *context, const fw_routine *routine) {
    const fw_kernel *kernel = routine->kernel;
    fw_printer p = {context, {.context = context}, kernel, {.is_general = true, .width = 1}, NULL, NULL};
    fw_print(&p.text,
             "typedef i64 address;\ntypedef u64 count;\nenum { WIDTH = 1 };\n"
             "struct epilogue_arguments { u64 at[%u]; };\n"
             "INLINE auto begin_epilogue(const epilogue_arguments &words, count point) {\n",
             fw_cuda_epilogue_words(routine));
    if (kernel) {
        p.is_kept = fw_kernel_kept(context, kernel);
        p.shuffles = fw_find_shuffles(context, kernel, 1);
        print_epilogue(&p, routine);
    } else {
        fw_print(&p.text, "return [](const f32 *) {};\n");
    }
    fw_print(&p.text, "}\n");
    return fw_text_string(&p.text);
}

int64_t fw_cuda_row_length(const fw_kernel *kernel) {
    int64_t length = 1;
    for (uint32_t n = kernel->outer_count;
         n < kernel->loop_count && kernel->vector_loop >= kernel->outer_count; n++) {
        length *= kernel->loops[n].extent;
    }
    return length;
}

// When the epilogue of a tile computes a value: once for a column, some rows ahead, or at the point itself.
typedef enum { AT_POINT, FOR_COLUMN, AHEAD } timing;

typedef struct {
    uint32_t first_column_loop; // The loops from this one on follow from the column alone,
    int64_t period;             // and repeat after so many columns.
    timing *of;
    bool has_runs; // Then the outer loops stay fixed instead, while a thread goes down a run.
} timings;

// `of` has room for each instruction.
static timings time_values(const fw_routine *routine, timing *of) {
    const fw_kernel *kernel = routine->kernel;
    int64_t columns = routine->arrays[0].sizes[2];
    timings t = {kernel->loop_count, 1, of, routine->epilogue.has_runs};
    for (; !t.has_runs && t.first_column_loop > 1 && columns > 0; t.first_column_loop--) {
        int64_t extent = kernel->loops[t.first_column_loop - 1].extent;
        if (extent <= 0 || columns % (t.period * extent)) {
            break;
        }
        t.period *= extent;
    }
    uint32_t moving = t.has_runs ? fw_inner_loops(kernel) : (1U << t.first_column_loop) - 1;
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        bool reads_memory = inst->kind == FW_INST_LOAD && fw_loaded_result(routine, inst) == FW_NONE;
        bool is_fixed =
            !(inst->varies & moving) && inst->kind != FW_INST_STORE && inst->kind != FW_INST_REDUCE &&
            (inst->kind != FW_INST_LOAD || (reads_memory && !kernel->buffers.at[inst->number].is_written));
        bool needs_no_data = inst->is_address || reads_memory;
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            fw_ref x = inst->operands[i];
            is_fixed &= t.of[x] == FOR_COLUMN;
            needs_no_data &= t.of[x] == FOR_COLUMN || (t.of[x] == AHEAD && kernel->insts.at[x].is_address);
        }
        t.of[ref] = is_fixed ? FOR_COLUMN : needs_no_data ? AHEAD : AT_POINT;
    }
    return t;
}

static int cheap_cost(const fw_routine *routine, fw_ref ref) {
    return fw_is_half(routine->arrays[0].dtype) ? fw_logistic_cost(routine->kernel, ref) : 0;
}

fw_epilogue_cost fw_cuda_epilogue_cost(const fw_routine *routine, int width) {
    enum { SHUFFLE_COST = 12 };
    const fw_kernel *kernel = routine->kernel;
    timing of[kernel->insts.count];
    time_values(routine, of);
    fw_epilogue_cost cost = {0};
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        int lanes = inst->varies >> kernel->vector_loop & 1 && !inst->is_address ? width : 1;
        if (inst->kind == FW_INST_LOAD && of[ref] == AHEAD) {
            cost.fetched_registers += (lanes * fw_dtype_bytes(inst->dtype) + 3) / 4;
        } else if (inst->kind == FW_INST_LOAD && of[ref] == FOR_COLUMN) {
            cost.fixed_registers += lanes;
        }
        if (inst->kind == FW_INST_REDUCE) {
            cost.instructions +=
                width +
                SHUFFLE_COST * __builtin_ctzll((uint64_t)FW_MAX(fw_cuda_row_length(kernel) / width, 1));
            cost.fixed_registers += routine->epilogue.has_runs ? width : 0;
        } else if (of[ref] == AT_POINT && cheap_cost(routine, ref)) {
            cost.instructions += lanes * cheap_cost(routine, ref);
        } else if (of[ref] != FOR_COLUMN && (inst->block & 1 || !routine->epilogue.has_runs)) {
            cost.instructions +=
                lanes * FW_MAX(inst->kind == FW_INST_APPLY ? fw_op_describe(inst->op)->cost : 1, 1);
        }
    }
    return cost;
}

// Opens a function of a point, with its positions and the addresses that need no data.
static void print_point(fw_printer *p, timings t, const char *heading) {
    fw_print(&p->text, "%s {\n", heading);
    if (t.has_runs) {
        fw_print_positions(p, "point", p->kernel->outer_count, p->kernel->loop_count);
    } else {
        fw_print_positions(p, fw_format(p->context, "point / %" PRId64, FW_MAX(t.period, p->mapping.width)),
                           0, t.first_column_loop);
    }
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        if (t.of[ref] == AHEAD && fw_inst_of(p, ref)->is_address) {
            fw_print_value(p, ref);
        }
    }
}

static void print_fetches(fw_printer *p, timings t) {
    fw_text fields = {.context = p->context};
    fw_text names = {.context = p->context};
    fw_text prefetches = {.context = p->context};
    print_point(p, t, "auto fetch = [&](count point)");
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        const fw_inst *inst = fw_inst_of(p, ref);
        if (t.of[ref] == AHEAD && inst->kind == FW_INST_LOAD) {
            if (!fw_print_pack(p, inst, ref)) {
                bool has_lanes = fw_has_lanes(p, inst);
                fw_print(&p->text, "pack<%s, %s> p%u; EACH p%u.at[%s] = *%s;\n", fw_dtype_name(inst->dtype),
                         has_lanes ? "WIDTH" : "1", ref, ref, has_lanes ? "v" : "0",
                         fw_place_of(p, inst, false));
            }
            fw_print(&fields, "sealed<decltype(p%u)> q%u; ", ref, ref);
            fw_print(&names, "p%u, ", ref);
            fw_print(&prefetches, "{ const int v = 0; prefetch%s; }\n", fw_place_of(p, inst, false));
        }
    }
    fw_print(&p->text, "struct fetched { %s};\nreturn fetched{%s};\n};\n", fw_text_string(&fields),
             fw_text_string(&names));
    print_point(p, t, "auto fetch_to_cache = [&](count point)");
    fw_print(&p->text, "%s};\n", fw_text_string(&prefetches));
}

// Anything but a reduction.
static void print_at_point(fw_printer *p, timings t, const fw_routine *routine, fw_ref ref) {
    const fw_inst *inst = fw_inst_of(p, ref);
    if (inst->kind == FW_INST_STORE) {
        fw_print_store(p, inst, ref);
    } else if (t.of[ref] == AT_POINT && cheap_cost(routine, ref)) {
        fw_print_assignment(p, ref, fw_logistic_form(p, ref));
    } else if (t.of[ref] == AT_POINT && inst->kind == FW_INST_APPLY && inst->op == FW_OP_DIV &&
               inst->dtype == FW_F32 && fw_has_lanes(p, inst)) {
        fw_print_declaration(p, ref);
        fw_print(&p->text, "divide_lanes(r%u, [&](int v) { return %s; }, [&](int v) { return %s; });\n", ref,
                 fw_name_of(p, inst->operands[0]), fw_name_of(p, inst->operands[1]));
    } else if (t.of[ref] == AT_POINT) {
        fw_print_value(p, ref);
    } else if (t.of[ref] == AHEAD && inst->kind == FW_INST_LOAD) {
        fw_print(&p->text, "auto p%u = fetched.q%u.open();\n", ref, ref);
        fw_print_assignment(p, ref, fw_element_of_pack(p, inst, ref));
    }
}

// A thread has one pack of a row, so a pass over the row is no loop, and the blocks simply follow each other.
static void print_finish(fw_printer *p, timings t, const fw_routine *routine) {
    print_point(p, t, "auto finish = [&](count point, bool is_inside, const R *staged, auto fetched)");
    fw_print(&p->text, "const count member = column / WIDTH %% TEAM;\n");
    for (uint32_t n = 0; n < routine->siblings; n++) { // These hide the buffers in memory.
        if (routine->result_buffers[n] != FW_NONE) {
            fw_print(&p->text, "const R *b%u = staged + %u * distance - (address)point;\n",
                     routine->result_buffers[n], n);
        }
    }
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        const fw_inst *inst = fw_inst_of(p, ref);
        if (inst->kind == FW_INST_REDUCE) {
            fw_print_reduction_start(p, ref);
            fw_print_accumulation(p, ref);
            fw_print(&p->text, "r%u = join_along<TEAM, %s>(r%u);\n", ref, fw_joiner_of(p, inst), ref);
        } else {
            print_at_point(p, t, routine, ref);
        }
    }
    fw_print(&p->text, "};\n");
}

// `staged` is the first row of the run outside the pass, and the point's own row inside it.
static void print_block_of_run(fw_printer *p, timings t, const fw_routine *routine, uint32_t block) {
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        const fw_inst *inst = fw_inst_of(p, ref);
        uint32_t sibling = fw_loaded_result(routine, inst);
        if (inst->block != block) {
            continue;
        }
        if (sibling != FW_NONE) {
            fw_print(&p->text, "auto p%u = *(const pack<R, WIDTH> *)(staged + %u * distance);\n", ref,
                     sibling);
            fw_print_assignment(p, ref, fw_element_of_pack(p, inst, ref));
        } else if (inst->kind == FW_INST_REDUCE) {
            fw_print_accumulation(p, ref);
        } else {
            print_at_point(p, t, routine, ref);
        }
    }
}

static void print_finish_of_run(fw_printer *p, timings t, const fw_routine *routine) {
    fw_text joins = {.context = p->context};
    fw_print(&p->text,
             "auto finish = [&](bool is_inside, count member, const R *staged, auto for_rows, auto lanes) {\n"
             "enum { ACROSS = decltype(lanes)::ACROSS };\n");
    print_block_of_run(p, t, routine, 0);
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        if (fw_inst_of(p, ref)->kind == FW_INST_REDUCE) {
            fw_print_reduction_start(p, ref);
            fw_print(&joins, "join_across<32 / ACROSS, ACROSS, %s>(r%u, nullptr, nullptr);\n",
                     fw_joiner_of(p, fw_inst_of(p, ref)), ref);
        }
    }
    print_point(p, t, "for_rows([&](count point, const R *staged, auto fetched)");
    print_block_of_run(p, t, routine, 1);
    fw_print(&p->text, "});\n%s", fw_text_string(&joins));
    print_block_of_run(p, t, routine, 2);
    fw_print(&p->text, "};\n");
}

static void print_tile_epilogue(fw_printer *p, const fw_routine *routine) {
    timings t = time_values(routine, FW_NEW(p->context, timing, p->kernel->insts.count));
    print_epilogue_arguments(p);
    fw_print(&p->text, "count rows = 1, columns = 1;\n");
    fw_print_extents(p);
    fw_print_failure(p);
    if (t.has_runs) {
        fw_print_positions(p, "column / WIDTH", 0, p->kernel->outer_count);
    } else {
        fw_print_positions(p, fw_format(p->context, "column %% %" PRId64 " / WIDTH", t.period),
                           t.first_column_loop, p->kernel->loop_count);
    }
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        if (t.of[ref] == FOR_COLUMN) {
            fw_print_value(p, ref);
        }
    }
    print_fetches(p, t);
    (t.has_runs ? print_finish_of_run : print_finish)(p, t, routine);
    fw_print(&p->text, "walk(fetch, finish, fetch_to_cache);\n");
}

// Loads should be under way for several rows, as far as registers and the size of the code allow.
static int unrolling_of(fw_epilogue_cost cost, int registers, bool has_runs) {
    enum { WORKING_REGISTERS = 48, MOST_INSTRUCTIONS = 600, MOST_ROWS = 4 };
    int room = (registers - WORKING_REGISTERS - cost.fixed_registers) / FW_MAX(cost.fetched_registers, 1);
    int rows = FW_MIN(FW_MIN(room, MOST_INSTRUCTIONS / cost.instructions), MOST_ROWS);
    return cost.fetched_registers || has_runs ? FW_MAX(rows, 1) : 1;
}

const char *fw_cuda_tile_epilogue_source(fw_context *context, const fw_routine *routine, int width,
                                         int registers) {
    const fw_kernel *kernel = routine->kernel;
    fw_printer p = {context, {.context = context}, kernel, {.width = width}, NULL, NULL};
    fw_print(&p.text,
             "typedef i32 address;\ntypedef u32 count;\nenum { WIDTH = %d, TEAM = %d, UNROLLING = %d };\n"
             "struct epilogue_arguments { u64 at[%u]; };\n"
             "template <class Walk>\n"
             "INLINE void with_epilogue(const epilogue_arguments &words, count column, int distance, Walk "
             "walk) {\n",
             width, kernel ? (int)FW_MAX(fw_cuda_row_length(kernel) / width, 1) : 1,
             kernel
                 ? unrolling_of(fw_cuda_epilogue_cost(routine, width), registers, routine->epilogue.has_runs)
                 : 1,
             fw_cuda_epilogue_words(routine));
    if (kernel) {
        p.is_kept = FW_NEW(context, bool, kernel->insts.count);
        p.shuffles = fw_find_shuffles(context, kernel, width);
        print_tile_epilogue(&p, routine);
    }
    fw_print(&p.text, "}\n");
    return fw_text_string(&p.text);
}

// Prints a kernel as CUDA C. A value that varies with the vector loop is an array of WIDTH.
//
// A thread past the last row repeats that row without storing, so that every thread meets every barrier.
#include "cuda/source.h"

#include "cuda/launch.h"

#include <inttypes.h>

typedef struct {
    fw_context *context;
    fw_text text;
    const fw_kernel *kernel;
    fw_mapping mapping;
    const bool *is_kept;
    const char **shuffles;
} printer;

const char *fw_cuda_literal(fw_context *context, fw_dtype dtype, fw_scalar scalar) {
    uint64_t bits = 0;
    fw_scalar_store(dtype, &bits, 0, scalar);
    const char *name = fw_dtype_name(dtype);
    if (fw_is_float(dtype)) {
        return fw_format(context, "fw_bitcast<%s>(0x%" PRIx64 "%s)", name, bits,
                         dtype == FW_F32 ? "U" : "ULL");
    }
    return fw_format(context, "(%s)0x%" PRIx64 "ULL", name, bits);
}

static const fw_inst *inst_of(const printer *p, fw_ref ref) {
    return &p->kernel->insts.at[ref];
}

static bool is_array(const printer *p, const fw_inst *inst) {
    return inst->varies >> p->kernel->vector_loop & 1;
}

static const char *type_of(const fw_inst *inst) {
    return inst->is_address ? "address" : fw_dtype_name(fw_dtype_register(inst->dtype));
}

static const char *value(const printer *p, fw_ref ref) {
    const char *index = is_array(p, inst_of(p, ref)) ? "[v]" : "";
    const char *name = fw_format(p->context, "r%u%s", ref, p->is_kept[ref] ? "[pass]" : "");
    return fw_format(p->context, "%s%s", name, index);
}

static const char *cast_expression(const printer *p, const fw_inst *inst, const char *x) {
    const char *name = fw_dtype_name(inst->dtype);
    if (inst->is_address) {
        return x;
    }
    if (fw_is_half(inst->dtype)) {
        return fw_format(p->context, "rounded<%s>(%s)", name, x);
    }
    return fw_format(p->context, "(%s)%s%s", name, inst->dtype == FW_U8 ? "(i64)" : "", x);
}

static const char *applied(const printer *p, const fw_inst *inst) {
    static const char *const infix[FW_OP_COUNT] = {[FW_OP_ADD] = "+", [FW_OP_SUB] = "-", [FW_OP_MUL] = "*",
                                                   [FW_OP_DIV] = "/", [FW_OP_AND] = "&", [FW_OP_OR] = "|",
                                                   [FW_OP_XOR] = "^", [FW_OP_EQ] = "==", [FW_OP_NE] = "!=",
                                                   [FW_OP_LT] = "<",  [FW_OP_LE] = "<="};
    static const char *const renamed[FW_OP_COUNT] = {
        [FW_OP_ABS] = "fabs", [FW_OP_ROUND] = "rint", [FW_OP_REM] = "fmod"};
    const char *x[3] = {"", "", ""};
    fw_text list = {.context = p->context};
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        const fw_inst *operand = inst_of(p, inst->operands[i]);
        x[i] = fw_format(p->context, "%s%s", operand->is_address && !inst->is_address ? "(i64)" : "",
                         value(p, inst->operands[i]));
        fw_print(&list, "%s%s", i ? ", " : "", x[i]);
    }
    fw_op op = inst->op;
    bool is_float = fw_is_float(inst->dtype);
    switch (op) {
    case FW_OP_CAST: return cast_expression(p, inst, x[0]);
    case FW_OP_BITCAST: return fw_format(p->context, "fw_bitcast<%s>(%s)", type_of(inst), x[0]);
    case FW_OP_SELECT: return fw_format(p->context, "%s ? %s : %s", x[0], x[1], x[2]);
    case FW_OP_CHECK:
        return fw_format(p->context, "fw_check(%s, failed, faults + %d)", list.at,
                         __builtin_ctz(inst->number));
    default: break;
    }
    if (inst->is_address && op == FW_OP_REM) {
        return fw_format(p->context, "%s %% %s", x[0], x[1]);
    }
    // C leaves signed overflow and division by zero undefined, so integer arithmetic calls the prelude.
    bool is_arithmetic = op == FW_OP_ADD || op == FW_OP_SUB || op == FW_OP_MUL || op == FW_OP_DIV;
    if (infix[op] && (is_float || inst->is_address || !is_arithmetic)) {
        return fw_format(p->context, "%s %s %s", x[0], infix[op], x[1]);
    }
    if (!is_float || op == FW_OP_MIN || op == FW_OP_MAX) {
        return fw_format(p->context, "fw_%s(%s)", fw_op_describe(op)->name, list.at);
    }
    if (op == FW_OP_NEG) {
        return fw_format(p->context, "-%s", x[0]);
    }
    return fw_format(p->context, "%s%s(%s)", renamed[op] ? renamed[op] : fw_op_describe(op)->name,
                     inst->dtype == FW_F32 ? "f" : "", list.at);
}

// The address of lane v's element, or of the first one of a pack.
static const char *place_of(const printer *p, const fw_inst *access, bool is_packed) {
    const char *base = fw_format(p->context, "b%u + %s", access->number, value(p, access->operands[0]));
    if (fw_has_step(p->kernel, access, 0)) {
        return fw_format(p->context, "(%s)", base);
    }
    return fw_format(p->context, "(%s + %s * (l%u%s))", base, value(p, access->operands[1]),
                     p->kernel->vector_loop, is_packed ? "" : " + v");
}

static const char *joiner(const printer *p, const fw_inst *inst) {
    const char *type = fw_dtype_name(inst->dtype);
    return fw_format(p->context, "%s, fw_%s<%s>", type, fw_op_describe(inst->op)->name, type);
}

static void print_store(printer *p, const fw_inst *inst, fw_ref ref) {
    const char *type = fw_dtype_name(inst->dtype);
    const char *x = fw_format(p->context, "%s(%s)", type, value(p, inst->operands[2]));
    bool has_lanes = inst->block & 1 || p->kernel->vector_loop < p->kernel->outer_count;
    bool is_packed = fw_is_packed(p->kernel, inst, p->mapping.width) && (!inst->op || inst->op == FW_OP_ADD);
    const char *place = place_of(p, inst, is_packed);
    fw_print(&p->text, "if (is_inside%s%s) { ", inst->block & 1 ? "" : " && member == 0",
             p->kernel->buffers.at[inst->number].heeds_faults ? " && !has_failed" : "");
    if (is_packed) {
        fw_print(&p->text, "pack<%s, WIDTH> p%u; EACH p%u.at[v] = %s; ", type, ref, ref, x);
    } else if (has_lanes) {
        fw_print(&p->text, "EACH ");
    }
    if (is_packed && inst->op) {
        fw_print(&p->text, "add_pack_at(%s, p%u);", place, ref);
    } else if (is_packed) {
        fw_print(&p->text, "*(pack<%s, WIDTH> *)%s = p%u;", type, place, ref);
    } else if (inst->op == FW_OP_ADD) {
        fw_print(&p->text, "add_at(%s, %s);", place, x);
    } else if (inst->op) {
        fw_print(&p->text, "join_at<%s>(%s, %s);", joiner(p, inst), place, x);
    } else {
        fw_print(&p->text, "*%s = %s;", place, x);
    }
    fw_print(&p->text, " }\n");
}

// Loads the pack `p<ref>`, if all the lanes of a load find their elements in one.
static bool print_pack(printer *p, const fw_inst *load, fw_ref ref) {
    if (!p->shuffles[ref] && !fw_is_packed(p->kernel, load, p->mapping.width)) {
        return false;
    }
    fw_print(&p->text, "auto p%u = *(const pack<%s, WIDTH> *)%s;\n", ref, fw_dtype_name(load->dtype),
             p->shuffles[ref]
                 ? fw_format(p->context, "(b%u + (r%u[0] & -WIDTH))", load->number, load->operands[0])
                 : place_of(p, load, true));
    return true;
}

static const char *element_of_pack(printer *p, const fw_inst *load, fw_ref ref) {
    if (!p->shuffles[ref] && load->dtype == FW_BF16 && is_array(p, load) && p->mapping.width > 1) {
        return fw_format(p->context, "widened(p%u, v)", ref);
    }
    if (!p->shuffles[ref]) {
        return fw_format(p->context, "p%u.at[%s]", ref, is_array(p, load) ? "v" : "0");
    }
    fw_print(&p->text, "constexpr int at%u[] = {%s};\n", ref, p->shuffles[ref]);
    return fw_format(p->context, "p%u.at[at%u[v]]", ref, ref);
}

static const char *expression(printer *p, const fw_inst *inst, fw_ref ref) {
    switch (inst->kind) {
    case FW_INST_CONSTANT: return fw_cuda_literal(p->context, inst->dtype, inst->scalar);
    case FW_INST_SIZE: return fw_format(p->context, "s%u", inst->number);
    case FW_INST_LOOP: return fw_format(p->context, "l%u%s", inst->number, is_array(p, inst) ? " + v" : "");
    case FW_INST_APPLY: return applied(p, inst);
    default: break;
    }
    return print_pack(p, inst, ref) ? element_of_pack(p, inst, ref)
                                    : fw_format(p->context, "*%s", place_of(p, inst, false));
}

static void declare(printer *p, fw_ref ref) {
    const fw_inst *inst = inst_of(p, ref);
    fw_print(&p->text, "%s r%u%s%s; ", type_of(inst), ref, p->is_kept[ref] ? "[PASSES]" : "",
             is_array(p, inst) ? "[WIDTH]" : "");
}

static void assign(printer *p, fw_ref ref, const char *computed) {
    const fw_inst *inst = inst_of(p, ref);
    if (!p->is_kept[ref]) {
        declare(p, ref);
    }
    fw_print(&p->text, "%s%s = %s;\n", is_array(p, inst) ? "EACH " : "", value(p, ref), computed);
}

const char *fw_cuda_value_name(fw_context *context, const fw_kernel *kernel, fw_ref ref) {
    return fw_format(context, "r%u%s", ref,
                     kernel->insts.at[ref].varies >> kernel->vector_loop & 1 ? "[v]" : "");
}

void fw_cuda_print_value(fw_text *text, const fw_kernel *kernel, int width, fw_ref ref, const char *form) {
    fw_context *context = text->context;
    printer p = {context,
                 *text,
                 kernel,
                 {.width = width},
                 FW_NEW(context, bool, ref + 1),
                 FW_NEW(context, const char *, ref + 1)};
    assign(&p, ref, form ? form : expression(&p, inst_of(&p, ref), ref));
    *text = p.text;
}

static void print_value(printer *p, fw_ref ref) {
    assign(p, ref, expression(p, inst_of(p, ref), ref));
}

static void start_reduction(printer *p, fw_ref ref) {
    const fw_inst *inst = inst_of(p, ref);
    declare(p, ref);
    fw_print(&p->text, "EACH %s = %s;\n", value(p, ref),
             fw_cuda_literal(p->context, inst->dtype, fw_scalar_identity(inst->op, inst->dtype)));
}

static void print_accumulation(printer *p, fw_ref ref) {
    const fw_inst *inst = inst_of(p, ref);
    fw_print(&p->text, "EACH %s = fw_%s<%s>(%s, %s);\n", value(p, ref), fw_op_describe(inst->op)->name,
             type_of(inst), value(p, ref), value(p, inst->operands[0]));
}

// Which sibling's result an instruction loads, or FW_NONE. The routine is NULL but for an epilogue.
static uint32_t loaded_result(const fw_routine *routine, const fw_inst *inst) {
    for (uint32_t n = 0; routine && inst->kind == FW_INST_LOAD && n < routine->siblings; n++) {
        if (inst->number == routine->result_buffers[n]) {
            return n;
        }
    }
    return FW_NONE;
}

// Prints the addresses and loads of block 0 that need no data and no result of the routine, and marks them.
static bool *print_early_loads(printer *p, const fw_routine *routine) {
    bool *is_early = FW_NEW(p->context, bool, p->kernel->insts.count);
    for (fw_ref ref = 0; ref < p->kernel->insts.count && inst_of(p, ref)->block == 0; ref++) {
        const fw_inst *inst = inst_of(p, ref);
        is_early[ref] =
            inst->is_address || (inst->kind == FW_INST_LOAD && loaded_result(routine, inst) == FW_NONE);
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            is_early[ref] &= is_early[inst->operands[i]] && inst_of(p, inst->operands[i])->is_address;
        }
        if (is_early[ref]) {
            print_value(p, ref);
        }
    }
    return is_early;
}

static uint32_t count_checks(const fw_kernel *kernel) {
    uint32_t count = 0;
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        count += kernel->insts.at[ref].op == FW_OP_CHECK;
    }
    return count;
}

static void print_block(printer *p, uint32_t block) {
    // The compiler moves no load ahead of a check, so each of several would wait for memory in turn.
    const bool *is_printed = block == 0 && count_checks(p->kernel) > 1 ? print_early_loads(p, NULL) : NULL;
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        const fw_inst *inst = inst_of(p, ref);
        if (inst->block != block || (is_printed && is_printed[ref])) {
            continue;
        }
        if (inst->kind == FW_INST_STORE) {
            print_store(p, inst, ref);
        } else if (inst->kind == FW_INST_REDUCE) {
            print_accumulation(p, ref);
        } else {
            print_value(p, ref);
        }
    }
}

// Sets the positions of the loops from `first` up to `end`, from the number of a point among theirs.
static void print_positions(printer *p, const char *point, uint32_t first, uint32_t end) {
    fw_print(&p->text, "count rest = %s;\n", point);
    for (uint32_t loop = end; loop-- > first;) {
        const char *scale = loop == p->kernel->vector_loop ? " * WIDTH" : "";
        if (loop == first) {
            fw_print(&p->text, "address l%u = rest%s;\n", loop, scale);
        } else {
            fw_print(&p->text, "address l%u = rest %% n%u%s; rest /= n%u;\n", loop, loop, scale, loop);
        }
    }
}

// Bounds that vary with the vector loop have one lane.
static const char *bound(const printer *p, fw_ref ref) {
    return fw_format(p->context, "(count)r%u%s", ref, is_array(p, inst_of(p, ref)) ? "[0]" : "");
}

// How many vectors a row has, or 0 if only a launch tells.
static int64_t known_columns(const printer *p) {
    const fw_kernel *kernel = p->kernel;
    int64_t columns = !kernel->is_ragged;
    for (uint32_t n = kernel->outer_count; n < kernel->loop_count; n++) {
        columns *= FW_MAX(kernel->loops[n].extent, 0) / (n == kernel->vector_loop ? p->mapping.width : 1);
    }
    return columns <= INT32_MAX ? columns : 0;
}

static int64_t passes(const printer *p) {
    return FW_MAX((known_columns(p) + p->mapping.team - 1) / p->mapping.team, 1);
}

// The compiler then has the loads of several passes under way at once, with no slow remainder.
static bool has_whole_passes(const printer *p) {
    return passes(p) * p->mapping.team == known_columns(p);
}

static void print_pass(printer *p, uint32_t block) {
    const fw_kernel *kernel = p->kernel;
    uint32_t length = 0;
    const char *range[] = {"member", kernel->is_ragged ? "0" : "columns"};
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = inst_of(p, ref);
        length += inst->block == block;
        if (inst->block == block && p->is_kept[ref] && inst->kind != FW_INST_REDUCE) {
            declare(p, ref);
        }
        if (inst->block == block && inst->kind == FW_INST_REDUCE) {
            start_reduction(p, ref);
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
    print_positions(p, "column", kernel->outer_count, kernel->loop_count);
    print_block(p, block);
    fw_print(&p->text, "}\n");
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = inst_of(p, ref);
        if (inst->block != block || inst->kind != FW_INST_REDUCE) {
            continue;
        }
        if (is_array(p, inst)) {
            fw_print(&p->text, "join_across<TEAM, ROWS, %s>(r%u, partial, joined);\n", joiner(p, inst), ref);
        } else {
            fw_print(&p->text, "r%u = join_along<TEAM, %s>(r%u, partial);\n", ref, joiner(p, inst), ref);
        }
    }
}

static void print_extents(printer *p) {
    const fw_kernel *kernel = p->kernel;
    for (uint32_t n = 0; n < kernel->loop_count; n++) {
        int64_t extent = kernel->loops[n].extent;
        fw_print(&p->text, "const count n%u = %s%s; %s *= n%u;\n", n,
                 extent < 0 ? fw_format(p->context, "(count)e%u", n)
                            : fw_format(p->context, "%" PRId64, extent),
                 n == kernel->vector_loop ? " / WIDTH" : "", n < kernel->outer_count ? "rows" : "columns", n);
    }
}

static void print_heading(printer *p) {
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
    print_extents(p);
    bool is_across = kernel->vector_loop < kernel->outer_count;
    fw_print(&p->text, "const count member = threadIdx.x %s, team = threadIdx.x %s;\n",
             is_across ? "/ ROWS" : "% TEAM", is_across ? "% ROWS" : "/ TEAM");
}

// Only stores wait for this load. The kernels that could set the word have ended, so it may be cached.
static void print_failure(printer *p) {
    if (p->kernel->heeds_faults) {
        fw_print(&p->text, "const u32 has_failed = *(const u32 *)failed;\n");
    }
}

static void print_row(printer *p) {
    fw_print(
        &p->text,
        "UNROLLED for (int iteration = 0; iteration < ITERATIONS; iteration++) {\n"
        "count row = (((count)blockIdx.y * gridDim.x + blockIdx.x) * ITERATIONS + iteration) * ROWS + team;\n"
        "bool is_inside = row < rows;\n");
    print_positions(p, "is_inside ? row : rows - 1", 0, p->kernel->outer_count);
}

// Walks the rows once more, for the loads whose addresses need no data.
static void print_prefetches(printer *p) {
    const fw_kernel *kernel = p->kernel;
    bool *is_known = FW_NEW(p->context, bool, kernel->insts.count);
    print_row(p);
    for (uint32_t block = 0; block < kernel->block_count; block++) {
        if (block & 1) {
            fw_print(&p->text, "for (count column = member; column < columns; column += TEAM) {\n");
            print_positions(p, "column", kernel->outer_count, kernel->loop_count);
        }
        for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
            const fw_inst *inst = inst_of(p, ref);
            bool is_ready = inst->block == block;
            for (uint32_t i = 0; i < inst->operand_count; i++) {
                is_ready = is_ready && is_known[inst->operands[i]];
            }
            if (is_ready && inst->is_address) {
                print_value(p, ref);
                is_known[ref] = true;
            } else if (is_ready && inst->kind == FW_INST_LOAD && inst->varies >> kernel->vector_loop & 1) {
                fw_print(&p->text, "{ const int v = 0; prefetch%s; }\n", place_of(p, inst, false));
            }
        }
        fw_print(&p->text, "%s", block & 1 ? "}\n" : "");
    }
    fw_print(&p->text, "}\n");
}

const char *fw_cuda_source(fw_context *context, const fw_kernel *kernel, fw_mapping mapping) {
    printer p = {context,
                 {.context = context},
                 kernel,
                 mapping,
                 fw_kernel_kept(context, kernel),
                 fw_find_shuffles(context, kernel, mapping.width)};
    print_heading(&p);
    if (mapping.overlaps) {
        if (!kernel->is_ragged) {
            print_prefetches(&p);
        }
        fw_print(&p.text, "await_earlier();\n");
    }
    print_failure(&p);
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
static void print_epilogue_arguments(printer *p) {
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

static void print_epilogue(printer *p, const fw_routine *routine) {
    const fw_kernel *kernel = p->kernel;
    print_epilogue_arguments(p);
    fw_print(&p->text, "count rows = 1;\n");
    print_extents(p);
    print_failure(p);
    print_positions(p, "point", 0, kernel->loop_count);
    const bool *is_early = print_early_loads(p, routine);
    fw_print(&p->text, "return [=](const f32 *results) {\nconst int is_inside = 1, member = 0;\n");
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = inst_of(p, ref);
        if (loaded_result(routine, inst) != FW_NONE) {
            declare(p, ref);
            fw_print(&p->text, "EACH %s = results[%u];\n", value(p, ref), loaded_result(routine, inst));
        } else if (inst->kind == FW_INST_STORE) {
            print_store(p, inst, ref);
        } else if (!is_early[ref]) {
            print_value(p, ref);
        }
    }
    fw_print(&p->text, "};\n");
}

const char *fw_cuda_epilogue_source(fw_context *context, const fw_routine *routine) {
    const fw_kernel *kernel = routine->kernel;
    printer p = {context, {.context = context}, kernel, {.is_general = true, .width = 1}, NULL, NULL};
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
    for (uint32_t n = kernel->outer_count; n < kernel->loop_count; n++) {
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
} timings;

// `of` has room for each instruction.
static timings time_values(const fw_routine *routine, timing *of) {
    const fw_kernel *kernel = routine->kernel;
    int64_t columns = routine->arrays[0].sizes[2];
    timings t = {kernel->loop_count, 1, of};
    for (; t.first_column_loop > 1 && columns > 0; t.first_column_loop--) {
        int64_t extent = kernel->loops[t.first_column_loop - 1].extent;
        if (extent <= 0 || columns % (t.period * extent)) {
            break;
        }
        t.period *= extent;
    }
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        bool reads_memory = inst->kind == FW_INST_LOAD && loaded_result(routine, inst) == FW_NONE;
        bool is_fixed =
            !(inst->varies & ((1U << t.first_column_loop) - 1)) && inst->kind != FW_INST_STORE &&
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
        } else if (of[ref] != FOR_COLUMN) {
            cost.instructions +=
                lanes * FW_MAX(inst->kind == FW_INST_APPLY ? fw_op_describe(inst->op)->cost : 1, 1);
        }
    }
    return cost;
}

// Opens a function of a point, with its positions and the addresses that need no data.
static void print_point(printer *p, timings t, const char *heading) {
    fw_print(&p->text, "%s {\n", heading);
    print_positions(p, fw_format(p->context, "point / %" PRId64, FW_MAX(t.period, p->mapping.width)), 0,
                    t.first_column_loop);
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        if (t.of[ref] == AHEAD && inst_of(p, ref)->is_address) {
            print_value(p, ref);
        }
    }
}

static void print_fetches(printer *p, timings t) {
    fw_text fields = {.context = p->context};
    fw_text names = {.context = p->context};
    fw_text prefetches = {.context = p->context};
    print_point(p, t, "auto fetch = [&](count point)");
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        const fw_inst *inst = inst_of(p, ref);
        if (t.of[ref] == AHEAD && inst->kind == FW_INST_LOAD) {
            if (!print_pack(p, inst, ref)) {
                bool has_lanes = is_array(p, inst);
                fw_print(&p->text, "pack<%s, %s> p%u; EACH p%u.at[%s] = *%s;\n", fw_dtype_name(inst->dtype),
                         has_lanes ? "WIDTH" : "1", ref, ref, has_lanes ? "v" : "0",
                         place_of(p, inst, false));
            }
            fw_print(&fields, "sealed<decltype(p%u)> q%u; ", ref, ref);
            fw_print(&names, "p%u, ", ref);
            fw_print(&prefetches, "{ const int v = 0; prefetch%s; }\n", place_of(p, inst, false));
        }
    }
    fw_print(&p->text, "struct fetched { %s};\nreturn fetched{%s};\n};\n", fw_text_string(&fields),
             fw_text_string(&names));
    print_point(p, t, "auto fetch_to_cache = [&](count point)");
    fw_print(&p->text, "%s};\n", fw_text_string(&prefetches));
}

// A thread has one pack of a row, so a pass over the row is no loop, and the blocks simply follow each other.
static void print_finish(printer *p, timings t, const fw_routine *routine) {
    print_point(p, t, "auto finish = [&](count point, bool is_inside, const R *staged, auto fetched)");
    fw_print(&p->text, "const count member = column / WIDTH %% TEAM;\n");
    for (uint32_t n = 0; n < routine->siblings; n++) { // These hide the buffers in memory.
        if (routine->result_buffers[n] != FW_NONE) {
            fw_print(&p->text, "const R *b%u = staged + %u * distance - (address)point;\n",
                     routine->result_buffers[n], n);
        }
    }
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        const fw_inst *inst = inst_of(p, ref);
        if (inst->kind == FW_INST_STORE) {
            print_store(p, inst, ref);
        } else if (inst->kind == FW_INST_REDUCE) {
            start_reduction(p, ref);
            print_accumulation(p, ref);
            fw_print(&p->text, "r%u = join_along<TEAM, %s>(r%u);\n", ref, joiner(p, inst), ref);
        } else if (t.of[ref] == AT_POINT && inst->kind == FW_INST_APPLY && inst->op == FW_OP_DIV &&
                   inst->dtype == FW_F32 && is_array(p, inst)) {
            declare(p, ref);
            fw_print(&p->text, "divide_lanes(r%u, [&](int v) { return %s; }, [&](int v) { return %s; });\n",
                     ref, value(p, inst->operands[0]), value(p, inst->operands[1]));
        } else if (t.of[ref] == AT_POINT) {
            print_value(p, ref);
        } else if (t.of[ref] == AHEAD && inst->kind == FW_INST_LOAD) {
            fw_print(&p->text, "auto p%u = fetched.q%u.open();\n", ref, ref);
            assign(p, ref, element_of_pack(p, inst, ref));
        }
    }
    fw_print(&p->text, "};\n");
}

static void print_tile_epilogue(printer *p, const fw_routine *routine) {
    timings t = time_values(routine, FW_NEW(p->context, timing, p->kernel->insts.count));
    print_epilogue_arguments(p);
    fw_print(&p->text, "count rows = 1, columns = 1;\n");
    print_extents(p);
    print_failure(p);
    print_positions(p, fw_format(p->context, "column %% %" PRId64 " / WIDTH", t.period), t.first_column_loop,
                    p->kernel->loop_count);
    for (fw_ref ref = 0; ref < p->kernel->insts.count; ref++) {
        if (t.of[ref] == FOR_COLUMN) {
            print_value(p, ref);
        }
    }
    print_fetches(p, t);
    print_finish(p, t, routine);
    fw_print(&p->text, "walk(fetch, finish, fetch_to_cache);\n");
}

// Loads should be under way for several rows, as far as registers and the size of the code allow.
static int unrolling_of(fw_epilogue_cost cost, int registers) {
    enum { WORKING_REGISTERS = 48, MOST_INSTRUCTIONS = 600, MOST_ROWS = 4 };
    int room = (registers - WORKING_REGISTERS - cost.fixed_registers) / FW_MAX(cost.fetched_registers, 1);
    int rows = FW_MIN(FW_MIN(room, MOST_INSTRUCTIONS / cost.instructions), MOST_ROWS);
    return cost.fetched_registers ? FW_MAX(rows, 1) : 1;
}

const char *fw_cuda_tile_epilogue_source(fw_context *context, const fw_routine *routine, int width,
                                         int registers) {
    const fw_kernel *kernel = routine->kernel;
    printer p = {context, {.context = context}, kernel, {.width = width}, NULL, NULL};
    fw_print(&p.text,
             "typedef i32 address;\ntypedef u32 count;\nenum { WIDTH = %d, TEAM = %d, UNROLLING = %d };\n"
             "struct epilogue_arguments { u64 at[%u]; };\n"
             "template <class Walk>\n"
             "INLINE void with_epilogue(const epilogue_arguments &words, count column, int distance, Walk "
             "walk) {\n",
             width, kernel ? (int)FW_MAX(fw_cuda_row_length(kernel) / width, 1) : 1,
             kernel ? unrolling_of(fw_cuda_epilogue_cost(routine, width), registers) : 1,
             fw_cuda_epilogue_words(routine));
    if (kernel) {
        p.is_kept = FW_NEW(context, bool, kernel->insts.count);
        p.shuffles = fw_find_shuffles(context, kernel, width);
        print_tile_epilogue(&p, routine);
    }
    fw_print(&p.text, "}\n");
    return fw_text_string(&p.text);
}

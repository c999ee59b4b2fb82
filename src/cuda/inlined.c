// Prints the part of a kernel that one store needs, as a function of a position. It runs once for each score
// of attention, so it differs from a kernel's own code in three ways. Integers that fit are computed in 32
// bits. A failed check only sets a bit. And what follows from a product of halves may lose a few of its 24
// bits.
#include "cuda/inlined.h"

#include "cuda/epilogue.h"
#include "cuda/values.h"
#include "kernel/ranges.h"

static const char helpers[] =
    "template <class U> INLINE U fw_check(bool ok, U x, u32 &failed, int bit) {\n"
    "failed |= (u32)!ok << bit;\nreturn ok ? x : (U)0;\n}\n"
    "INLINE void report_faults(const inlined_arguments &words, u32 failed) {\n"
    "for (; failed; failed &= failed - 1) {\n"
    "fw_check(false, 0, (volatile u32 *)words.at[0], (volatile u32 *)words.at[1] + __ffs(failed) - "
    "1);\n}\n}\n"
    // The formula's absolute error is about 2^-22, which a wide soft cap would multiply. Near 0 a series is
    // used.
    "INLINE f32 quick_tanh(f32 given) {\nf32 x = given * 2.88539008f;\n"
    "asm(\"ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;\" : \"+f\"(x));\n"
    "return fabsf(given) < 0.0625f ? given * fmaf(given * given, -1.0f / 3, 1) : fmaf(x, -2, 1);\n}\n"
    "INLINE f32 quick_div(f32 x, f32 y) {\n"
    "asm(\"div.full.f32 %0, %0, %1;\" : \"+f\"(x) : \"f\"(y));\nreturn x;\n}\n";

void fw_cuda_print_inlined_heading(fw_text *text, const fw_routine *routine) {
    fw_print(text, "typedef i64 address;\nstruct inlined_arguments { u64 at[%u]; };\n%s",
             fw_cuda_epilogue_words(routine), helpers);
}

// Marks what the store to a buffer needs, and returns that store.
static const fw_inst *mark_needed(const fw_kernel *kernel, uint32_t buffer, bool *is_needed) {
    const fw_inst *store = NULL;
    for (fw_ref ref = kernel->insts.count; ref-- > 0;) {
        const fw_inst *inst = &kernel->insts.at[ref];
        if (inst->kind == FW_INST_STORE && inst->number == buffer) {
            store = inst;
            is_needed[inst->operands[2]] = true;
        }
        for (uint32_t i = 0; is_needed[ref] && i < inst->operand_count; i++) {
            is_needed[inst->operands[i]] = true;
        }
    }
    return store;
}

static void print_arguments(fw_text *text, const fw_kernel *kernel, int width) {
    uint32_t word = 2;
    fw_print(text, "enum { WIDTH = %d, faults = 0 };\n", width);
    for (uint32_t n = 0; n < kernel->buffers.count; n++) {
        fw_print(text, "auto b%u = (const %s *)words.at[%u];\n", n,
                 fw_dtype_name(kernel->buffers.at[n].dtype), word++);
    }
    for (uint32_t n = 0; n < kernel->loop_count; n++, word++) {
        fw_print(text, "address l%u = at[%u];\n", n, n);
    }
    for (uint32_t n = 0; n < kernel->size_count; n++) {
        fw_print(text, "i64 s%u = words.at[%u];\n", n, word++);
    }
}

typedef struct {
    fw_context *context;
    const fw_kernel *kernel;
    const fw_range *ranges;
    uint32_t given;
} function;

static const char *operand(const function *f, const fw_inst *inst, uint32_t position) {
    return fw_cuda_value_name(f->context, f->kernel, inst->operands[position]);
}

// The same value without what its range makes needless, or NULL. The compiler finds few of these by itself.
static const char *integer_form(const function *f, fw_ref ref) {
    static const char *const forms[FW_OP_COUNT] = {
        [FW_OP_ADD] = "+", [FW_OP_SUB] = "-", [FW_OP_MUL] = "*", [FW_OP_AND] = "&", [FW_OP_OR] = "|",
        [FW_OP_EQ] = "==", [FW_OP_NE] = "!=", [FW_OP_LT] = "<",  [FW_OP_LE] = "<="};
    const fw_inst *inst = &f->kernel->insts.at[ref];
    if (inst->kind != FW_INST_APPLY || inst->op == FW_OP_CHECK) {
        return NULL;
    }
    if (f->ranges[ref].low == f->ranges[ref].high) {
        return fw_format(f->context, "%.0fLL", f->ranges[ref].low);
    }
    bool fits = fw_fits_32_bits(f->ranges[ref]);
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        fits &= fw_fits_32_bits(f->ranges[inst->operands[i]]);
    }
    if (!fits || inst->op == FW_OP_CAST || inst->dtype == FW_I32) {
        return NULL;
    }
    if (inst->op == FW_OP_SELECT) {
        return fw_format(f->context, "%s ? (i32)%s : (i32)%s", operand(f, inst, 0), operand(f, inst, 1),
                         operand(f, inst, 2));
    }
    if (forms[inst->op]) {
        return fw_format(f->context, "(i32)%s %s (i32)%s", operand(f, inst, 0), forms[inst->op],
                         operand(f, inst, 1));
    }
    if (inst->dtype == FW_BOOL) {
        return NULL;
    }
    return fw_format(f->context, "fw_%s<i32>(%s%s%s)", fw_op_describe(inst->op)->name, operand(f, inst, 0),
                     inst->operand_count > 1 ? ", " : "", inst->operand_count > 1 ? operand(f, inst, 1) : "");
}

static bool is_given(const function *f, const fw_inst *inst) {
    return inst->kind == FW_INST_LOAD && inst->number == f->given;
}

// The two factors of a value, or NULL.
static const char *factors_of(const function *f, fw_ref ref) {
    const fw_inst *inst = &f->kernel->insts.at[ref];
    if (inst->kind == FW_INST_APPLY && inst->op == FW_OP_MUL) {
        return fw_format(f->context, "%s, %s", operand(f, inst, 0), operand(f, inst, 1));
    }
    return is_given(f, inst) ? "given[v], scale" : NULL;
}

static const char *rough_form(const function *f, const fw_inst *inst) {
    if (is_given(f, inst)) {
        return "given[v] * scale";
    }
    for (uint32_t side = 0; inst->dtype == FW_F32 && inst->op == FW_OP_ADD && side < 2; side++) {
        const char *factors = factors_of(f, inst->operands[side]);
        if (factors) {
            return fw_format(f->context, "fmaf(%s, %s)", factors, operand(f, inst, 1 - side));
        }
    }
    if (inst->dtype == FW_F32 && inst->op == FW_OP_TANH) {
        return fw_format(f->context, "quick_tanh(%s)", operand(f, inst, 0));
    }
    if (inst->dtype == FW_F32 && inst->op == FW_OP_DIV) {
        return fw_format(f->context, "quick_div(%s, %s)", operand(f, inst, 0), operand(f, inst, 1));
    }
    return NULL;
}

static void print_body(fw_text *text, const function *f, int width, uint32_t found) {
    const fw_kernel *kernel = f->kernel;
    bool *is_needed = FW_NEW(f->context, bool, kernel->insts.count);
    bool *is_rough = FW_NEW(f->context, bool, kernel->insts.count);
    const fw_inst *store = mark_needed(kernel, found, is_needed);
    print_arguments(text, kernel, width);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        is_rough[ref] = is_given(f, inst);
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            is_rough[ref] |= is_rough[inst->operands[i]];
        }
        if (is_needed[ref]) {
            fw_cuda_print_value(text, kernel, width, ref,
                                is_rough[ref] ? rough_form(f, inst) : integer_form(f, ref));
        }
    }
    fw_print(text, "EACH found[v] = %s;\n", operand(f, store, 2));
}

// Of the loads that run along a row, differ from row to row, and need no data for their addresses.
static void print_prefetches(fw_text *text, const function *f, uint32_t found) {
    const fw_kernel *kernel = f->kernel;
    bool *is_needed = FW_NEW(f->context, bool, kernel->insts.count);
    bool *is_known = FW_NEW(f->context, bool, kernel->insts.count);
    mark_needed(kernel, found, is_needed);
    print_arguments(text, kernel, 1);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        bool is_ready = is_needed[ref];
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            is_ready &= is_known[inst->operands[i]];
        }
        if (is_ready && inst->is_address) {
            fw_cuda_print_value(text, kernel, 1, ref, integer_form(f, ref));
            is_known[ref] = true;
        } else if (is_ready && inst->kind == FW_INST_LOAD && fw_has_step(kernel, inst, 1) &&
                   inst->varies >> (kernel->vector_loop - 1) & 1) {
            fw_print(text, "prefetch(b%u + %s + l%u);\n", inst->number, operand(f, inst, 0),
                     kernel->vector_loop);
        }
    }
}

void fw_cuda_print_inlined(fw_text *text, const fw_routine *routine, const char *name, int run,
                           fw_dtype dtype, uint32_t found, uint32_t given) {
    function f = {text->context, routine->kernel, NULL, given};
    if (found != FW_NONE) {
        f.ranges = fw_kernel_ranges(f.context, f.kernel, FW_LONGEST_INLINED_LOOP);
    }
    for (int width = 1; width <= run; width += run - 1) {
        fw_print(text,
                 "INLINE void %s(const inlined_arguments &words, const int *at, const f32 (&given)[%d], "
                 "f32 scale, %s (&found)[%d], u32 &failed) {\n",
                 name, width, fw_dtype_name(dtype), width);
        if (f.ranges) {
            print_body(text, &f, width, found);
        }
        fw_print(text, "}\n");
    }
    fw_print(text, "INLINE void %s_soon(const inlined_arguments &words, const int *at) {\n", name);
    if (f.ranges) {
        print_prefetches(text, &f, found);
    }
    fw_print(text, "}\n");
}

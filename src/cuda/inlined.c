// Prints the part of a kernel that one store needs, as a function of a position. It runs once for each score
// of attention, so it differs from a kernel's own code in three ways. Integers that fit are computed in 32
// bits. A failed check only sets a bit. And what follows from a product of halves may lose a few of its 24 bits.
#include "cuda/inlined.h"

#include "cuda/source.h"

#include <math.h>

static const char helpers[] =
    "template <class U> INLINE U fw_check(bool ok, U x, u32 &failed, int bit) {\n"
    "failed |= (u32)!ok << bit;\nreturn ok ? x : (U)0;\n}\n"
    "INLINE void report_faults(const inlined_arguments &words, u32 failed) {\n"
    "for (; failed; failed &= failed - 1) {\n"
    "fw_check(false, 0, (volatile u32 *)words.at[0], (volatile u32 *)words.at[1] + __ffs(failed) - 1);\n}\n}\n"
    // Its absolute error is about 2^-22.
    "INLINE f32 quick_tanh(f32 x) {\nx *= 2.88539008f;\n"
    "asm(\"ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;\" : \"+f\"(x));\n"
    "return fmaf(x, -2, 1);\n}\n"
    "INLINE f32 quick_div(f32 x, f32 y) {\n"
    "asm(\"div.full.f32 %0, %0, %1;\" : \"+f\"(x) : \"f\"(y));\nreturn x;\n}\n";

void fw_cuda_print_inlined_heading(fw_text *text, const fw_routine *routine) {
    fw_print(text, "typedef i64 address;\nstruct inlined_arguments { u64 at[%u]; };\n%s",
             fw_cuda_epilogue_words(routine), helpers);
}

// A bound on the absolute value of an integer, from those of its operands.
static double magnitude_of(const fw_inst *inst, const double *known) {
    double x[3] = {0};
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        x[i] = known[inst->operands[i]];
    }
    if (fw_is_float(inst->dtype)) {
        return INFINITY;
    }
    if (inst->kind == FW_INST_CONSTANT) {
        return fabs((double)inst->scalar.integer);
    }
    switch (inst->kind == FW_INST_APPLY ? inst->op : FW_OP_NONE) {
    case FW_OP_ADD:
    case FW_OP_SUB: return x[0] + x[1];
    case FW_OP_MUL: return x[0] * x[1];
    case FW_OP_NEG:
    case FW_OP_ABS:
    case FW_OP_DIV:
    case FW_OP_REM: return x[0];
    case FW_OP_SHR: return x[0] + 1;
    case FW_OP_CAST: return inst->dtype == FW_I64 ? x[0] : INFINITY;
    case FW_OP_MIN:
    case FW_OP_MAX: return fmax(x[0], x[1]);
    case FW_OP_CHECK:
    case FW_OP_SELECT: return fmax(x[1], x[2]);
    default: return inst->kind == FW_INST_LOOP ? FW_LONGEST_INLINED_LOOP : INFINITY;
    }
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

static void print_arguments(fw_text *text, const fw_kernel *kernel) {
    uint32_t word = 2;
    for (uint32_t n = 0; n < kernel->buffers.count; n++) {
        fw_print(text, "auto b%u = (const %s *)words.at[%u];\n", n, fw_dtype_name(kernel->buffers.at[n].dtype),
                 word++);
    }
    for (uint32_t n = 0; n < kernel->loop_count; n++, word++) {
        fw_print(text, "address l%u = at[%u];\n", n, n);
    }
    for (uint32_t n = 0; n < kernel->size_count; n++) {
        fw_print(text, "i64 s%u = words.at[%u];\n", n, word++);
    }
}

static void print_body(fw_text *text, const fw_kernel *kernel, int width, uint32_t found, uint32_t given) {
    fw_context *context = text->context;
    bool *is_needed = FW_NEW(context, bool, kernel->insts.count);
    bool *is_rough = FW_NEW(context, bool, kernel->insts.count);
    double *magnitudes = FW_NEW(context, double, kernel->insts.count);
    const fw_inst *store = mark_needed(kernel, found, is_needed);
    fw_print(text, "enum { WIDTH = %d, faults = 0 };\n", width);
    print_arguments(text, kernel);
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        const fw_inst *inst = &kernel->insts.at[ref];
        if (!is_needed[ref]) {
            continue;
        }
        const char *x[3] = {0};
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            is_rough[ref] |= is_rough[inst->operands[i]];
            x[i] = fw_cuda_value_name(context, kernel, inst->operands[i]);
        }
        magnitudes[ref] = magnitude_of(inst, magnitudes);
        const char *form = NULL;
        if (inst->kind == FW_INST_LOAD && inst->number == given) {
            is_rough[ref] = true;
            form = "given[v]";
        } else if (is_rough[ref] && inst->dtype == FW_F32 && inst->op == FW_OP_TANH) {
            form = fw_format(context, "quick_tanh(%s)", x[0]);
        } else if (is_rough[ref] && inst->dtype == FW_F32 && inst->op == FW_OP_DIV) {
            form = fw_format(context, "quick_div(%s, %s)", x[0], x[1]);
        }
        bool fits = inst->dtype == FW_I64 && !inst->is_address && magnitudes[ref] < INT32_MAX;
        fw_cuda_print_value(text, kernel, width, ref, form, fits ? "i32" : NULL);
    }
    fw_print(text, "EACH found[v] = %s;\n", fw_cuda_value_name(context, kernel, store->operands[2]));
}

void fw_cuda_print_inlined(fw_text *text, const fw_routine *routine, const char *name, fw_dtype dtype,
                           uint32_t found, uint32_t given) {
    for (int width = 1; width <= 2; width++) {
        fw_print(text,
                 "INLINE void %s(const inlined_arguments &words, const int *at, const f32 (&given)[%d], "
                 "%s (&found)[%d], u32 &failed) {\n",
                 name, width, fw_dtype_name(dtype), width);
        if (found != FW_NONE) {
            print_body(text, routine->kernel, width, found, given);
        }
        fw_print(text, "}\n");
    }
}

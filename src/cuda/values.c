#include "cuda/values.h"

#include <inttypes.h>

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

const fw_inst *fw_inst_of(const fw_printer *p, fw_ref ref) {
    return &p->kernel->insts.at[ref];
}

bool fw_has_lanes(const fw_printer *p, const fw_inst *inst) {
    return inst->varies >> p->kernel->vector_loop & 1;
}

static const char *type_of(const fw_inst *inst) {
    return inst->is_address ? "address" : fw_dtype_name(fw_dtype_register(inst->dtype));
}

const char *fw_name_of(const fw_printer *p, fw_ref ref) {
    const char *index = fw_has_lanes(p, fw_inst_of(p, ref)) ? "[v]" : "";
    const char *name = fw_format(p->context, "r%u%s", ref, p->is_kept[ref] ? "[pass]" : "");
    return fw_format(p->context, "%s%s", name, index);
}

static const char *cast_expression(const fw_printer *p, const fw_inst *inst, const char *x) {
    const char *name = fw_dtype_name(inst->dtype);
    if (inst->is_address) {
        return x;
    }
    if (fw_is_half(inst->dtype)) {
        return fw_format(p->context, "rounded<%s>(%s)", name, x);
    }
    return fw_format(p->context, "(%s)%s%s", name, inst->dtype == FW_U8 ? "(i64)" : "", x);
}

static const char *applied(const fw_printer *p, const fw_inst *inst) {
    static const char *const infix[FW_OP_COUNT] = {[FW_OP_ADD] = "+", [FW_OP_SUB] = "-", [FW_OP_MUL] = "*",
                                                   [FW_OP_DIV] = "/", [FW_OP_AND] = "&", [FW_OP_OR] = "|",
                                                   [FW_OP_XOR] = "^", [FW_OP_EQ] = "==", [FW_OP_NE] = "!=",
                                                   [FW_OP_LT] = "<",  [FW_OP_LE] = "<="};
    static const char *const renamed[FW_OP_COUNT] = {
        [FW_OP_ABS] = "fabs", [FW_OP_ROUND] = "rint", [FW_OP_REM] = "fmod"};
    const char *x[3] = {"", "", ""};
    fw_text list = {.context = p->context};
    for (uint32_t i = 0; i < inst->operand_count; i++) {
        const fw_inst *operand = fw_inst_of(p, inst->operands[i]);
        x[i] = fw_format(p->context, "%s%s", operand->is_address && !inst->is_address ? "(i64)" : "",
                         fw_name_of(p, inst->operands[i]));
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

const char *fw_place_of(const fw_printer *p, const fw_inst *access, bool is_packed) {
    const char *base = fw_format(p->context, "b%u + %s", access->number, fw_name_of(p, access->operands[0]));
    if (fw_has_step(p->kernel, access, 0)) {
        return fw_format(p->context, "(%s)", base);
    }
    return fw_format(p->context, "(%s + %s * (l%u%s))", base, fw_name_of(p, access->operands[1]),
                     p->kernel->vector_loop, is_packed ? "" : " + v");
}

const char *fw_joiner_of(const fw_printer *p, const fw_inst *inst) {
    const char *type = fw_dtype_name(inst->dtype);
    return fw_format(p->context, "%s, fw_%s<%s>", type, fw_op_describe(inst->op)->name, type);
}

void fw_print_store(fw_printer *p, const fw_inst *inst, fw_ref ref) {
    const char *type = fw_dtype_name(inst->dtype);
    const char *x = fw_format(p->context, "%s(%s)", type, fw_name_of(p, inst->operands[2]));
    bool has_lanes = inst->block & 1 || p->kernel->vector_loop < p->kernel->outer_count;
    bool is_packed = fw_is_packed(p->kernel, inst, p->mapping.width) && (!inst->op || inst->op == FW_OP_ADD);
    const char *place = fw_place_of(p, inst, is_packed);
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
        fw_print(&p->text, "join_at<%s>(%s, %s);", fw_joiner_of(p, inst), place, x);
    } else {
        fw_print(&p->text, "*%s = %s;", place, x);
    }
    fw_print(&p->text, " }\n");
}

bool fw_print_pack(fw_printer *p, const fw_inst *load, fw_ref ref) {
    if (!p->shuffles[ref] && !fw_is_packed(p->kernel, load, p->mapping.width)) {
        return false;
    }
    fw_print(&p->text, "auto p%u = *(const pack<%s, WIDTH> *)%s;\n", ref, fw_dtype_name(load->dtype),
             p->shuffles[ref]
                 ? fw_format(p->context, "(b%u + (r%u[0] & -WIDTH))", load->number, load->operands[0])
                 : fw_place_of(p, load, true));
    return true;
}

const char *fw_element_of_pack(fw_printer *p, const fw_inst *load, fw_ref ref) {
    if (!p->shuffles[ref] && load->dtype == FW_BF16 && fw_has_lanes(p, load) && p->mapping.width > 1) {
        return fw_format(p->context, "widened(p%u, v)", ref);
    }
    if (!p->shuffles[ref]) {
        return fw_format(p->context, "p%u.at[%s]", ref, fw_has_lanes(p, load) ? "v" : "0");
    }
    fw_print(&p->text, "constexpr int at%u[] = {%s};\n", ref, p->shuffles[ref]);
    return fw_format(p->context, "p%u.at[at%u[v]]", ref, ref);
}

static const char *expression(fw_printer *p, const fw_inst *inst, fw_ref ref) {
    switch (inst->kind) {
    case FW_INST_CONSTANT: return fw_cuda_literal(p->context, inst->dtype, inst->scalar);
    case FW_INST_SIZE: return fw_format(p->context, "s%u", inst->number);
    case FW_INST_LOOP:
        return fw_format(p->context, "l%u%s", inst->number, fw_has_lanes(p, inst) ? " + v" : "");
    case FW_INST_APPLY: return applied(p, inst);
    default: break;
    }
    return fw_print_pack(p, inst, ref) ? fw_element_of_pack(p, inst, ref)
                                       : fw_format(p->context, "*%s", fw_place_of(p, inst, false));
}

void fw_print_declaration(fw_printer *p, fw_ref ref) {
    const fw_inst *inst = fw_inst_of(p, ref);
    fw_print(&p->text, "%s r%u%s%s; ", type_of(inst), ref, p->is_kept[ref] ? "[PASSES]" : "",
             fw_has_lanes(p, inst) ? "[WIDTH]" : "");
}

void fw_print_assignment(fw_printer *p, fw_ref ref, const char *computed) {
    const fw_inst *inst = fw_inst_of(p, ref);
    if (!p->is_kept[ref]) {
        fw_print_declaration(p, ref);
    }
    fw_print(&p->text, "%s%s = %s;\n", fw_has_lanes(p, inst) ? "EACH " : "", fw_name_of(p, ref), computed);
}

const char *fw_cuda_value_name(fw_context *context, const fw_kernel *kernel, fw_ref ref) {
    return fw_format(context, "r%u%s", ref,
                     kernel->insts.at[ref].varies >> kernel->vector_loop & 1 ? "[v]" : "");
}

void fw_cuda_print_value(fw_text *text, const fw_kernel *kernel, int width, fw_ref ref, const char *form) {
    fw_context *context = text->context;
    fw_printer p = {context,
                    *text,
                    kernel,
                    {.width = width},
                    FW_NEW(context, bool, ref + 1),
                    FW_NEW(context, const char *, ref + 1)};
    fw_print_assignment(&p, ref, form ? form : expression(&p, fw_inst_of(&p, ref), ref));
    *text = p.text;
}

void fw_print_value(fw_printer *p, fw_ref ref) {
    fw_print_assignment(p, ref, expression(p, fw_inst_of(p, ref), ref));
}

void fw_print_reduction_start(fw_printer *p, fw_ref ref) {
    const fw_inst *inst = fw_inst_of(p, ref);
    fw_print_declaration(p, ref);
    fw_print(&p->text, "EACH %s = %s;\n", fw_name_of(p, ref),
             fw_cuda_literal(p->context, inst->dtype, fw_scalar_identity(inst->op, inst->dtype)));
}

void fw_print_accumulation(fw_printer *p, fw_ref ref) {
    const fw_inst *inst = fw_inst_of(p, ref);
    fw_print(&p->text, "EACH %s = fw_%s<%s>(%s, %s);\n", fw_name_of(p, ref), fw_op_describe(inst->op)->name,
             type_of(inst), fw_name_of(p, ref), fw_name_of(p, inst->operands[0]));
}

uint32_t fw_loaded_result(const fw_routine *routine, const fw_inst *inst) {
    for (uint32_t n = 0; routine && inst->kind == FW_INST_LOAD && n < routine->siblings; n++) {
        if (inst->number == routine->result_buffers[n]) {
            return n;
        }
    }
    return FW_NONE;
}

bool *fw_print_early_loads(fw_printer *p, const fw_routine *routine) {
    bool *is_early = FW_NEW(p->context, bool, p->kernel->insts.count);
    for (fw_ref ref = 0; ref < p->kernel->insts.count && fw_inst_of(p, ref)->block == 0; ref++) {
        const fw_inst *inst = fw_inst_of(p, ref);
        is_early[ref] =
            inst->is_address || (inst->kind == FW_INST_LOAD && fw_loaded_result(routine, inst) == FW_NONE);
        for (uint32_t i = 0; i < inst->operand_count; i++) {
            is_early[ref] &= is_early[inst->operands[i]] && fw_inst_of(p, inst->operands[i])->is_address;
        }
        if (is_early[ref]) {
            fw_print_value(p, ref);
        }
    }
    return is_early;
}

void fw_print_positions(fw_printer *p, const char *point, uint32_t first, uint32_t end) {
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

void fw_print_extents(fw_printer *p) {
    const fw_kernel *kernel = p->kernel;
    for (uint32_t n = 0; n < kernel->loop_count; n++) {
        int64_t extent = kernel->loops[n].extent;
        fw_print(&p->text, "const count n%u = %s%s; %s *= n%u;\n", n,
                 extent < 0 ? fw_format(p->context, "(count)e%u", n)
                            : fw_format(p->context, "%" PRId64, extent),
                 n == kernel->vector_loop ? " / WIDTH" : "", n < kernel->outer_count ? "rows" : "columns", n);
    }
}

void fw_print_failure(fw_printer *p) {
    if (p->kernel->heeds_faults) {
        fw_print(&p->text, "const u32 has_failed = *(const u32 *)failed;\n");
    }
}

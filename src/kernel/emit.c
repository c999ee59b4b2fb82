// Writes a group of jobs as a kernel in the loop IR of ir.h, in two steps. First the parts of all its jobs
// become one list of values without duplicates, in which a load of what the group itself has stored is just
// that value. Then each value is placed in the blocks that need it.
#include "kernel/stages.h"

#include <string.h>

enum { MAX_KEPT = 4, MAX_NAME_PARTS = 4 };

typedef struct {
    const fw_schedule *schedule;
    fw_context *context;
    fw_algebra *algebra;
    const fw_traits *traits;
    fw_nest nest;
    fw_fused fused;
    fw_kernel *kernel;
    FW_VECTOR(fw_inst) values; // Each `block` is the first in which it could run.
    fw_map known;
    fw_ids effects;        // The values that must run: stores and checks.
    fw_ids written, held;  // Each buffer that a member has written, and the value that it holds now.
    fw_ids indirect;       // The value of each of the current job's index operands.
    uint32_t after_ragged; // The block after the last pass that has bounds.
    fw_ref *placed;        // For each block and value, its instruction.
} emitter;

static uint32_t inner_loops(const emitter *emit) {
    return fw_inner_loops(emit->kernel);
}

static fw_ref add_value(emitter *emit, fw_inst inst) {
    for (uint32_t i = 0; i < inst.operand_count; i++) {
        const fw_inst *operand = &emit->values.at[inst.operands[i]];
        inst.varies |= operand->varies;
        inst.block = FW_MAX(inst.block, operand->block);
    }
    if (inst.kind == FW_INST_REDUCE) {
        inst.varies = (1U << emit->nest.outer_count) - 1;
        inst.block = (inst.block | 1) + 1;
        if (inst.operand_count > 1) { // A pass has one pair of bounds.
            inst.block = emit->after_ragged = FW_MAX(inst.block, emit->after_ragged + 2);
        }
    } else if (inst.varies & inner_loops(emit)) {
        inst.block |= 1;
    }
    uint32_t key[10] = {inst.kind,       inst.op,          inst.dtype,       inst.number,
                        inst.is_address, inst.operands[0], inst.operands[1], inst.operands[2]};
    memcpy(&key[8], &inst.scalar, sizeof inst.scalar);
    fw_ref *known = fw_map_slot(emit->context, &emit->known, key, sizeof key);
    if (*known == FW_NONE) {
        *known = emit->values.count;
        FW_PUSH(emit->context, emit->values, inst);
    }
    return *known;
}

static fw_ref address_constant(emitter *emit, int64_t value) {
    return add_value(
        emit,
        (fw_inst){.kind = FW_INST_CONSTANT, .dtype = FW_I64, .scalar.integer = value, .is_address = true});
}

static fw_ref arithmetic(emitter *emit, fw_op op, fw_ref a, fw_ref b, bool is_address) {
    return add_value(emit, (fw_inst){.kind = FW_INST_APPLY,
                                     .op = op,
                                     .dtype = FW_I64,
                                     .operand_count = 2,
                                     .operands = {a, b},
                                     .is_address = is_address});
}

static fw_ref index_value(emitter *emit, fw_expr expr, bool is_address);

static fw_ref atom_value(emitter *emit, const fw_atom *atom, bool is_address) {
    if (atom->kind == FW_ATOM_VARIABLE && atom->number >= FW_FIRST_INDIRECT) {
        fw_ref index = emit->indirect.at[atom->number - FW_FIRST_INDIRECT];
        return add_value(emit, (fw_inst){.kind = FW_INST_APPLY,
                                         .op = FW_OP_CAST,
                                         .dtype = FW_I64,
                                         .operand_count = 1,
                                         .operands = {index},
                                         .is_address = true});
    }
    if (atom->kind == FW_ATOM_VARIABLE) {
        return add_value(emit, (fw_inst){.kind = FW_INST_LOOP,
                                         .dtype = FW_I64,
                                         .number = atom->number,
                                         .varies = 1U << atom->number,
                                         .is_address = true});
    }
    fw_ref left = index_value(emit, atom->left, is_address);
    fw_ref right = index_value(emit, atom->right, is_address);
    if (atom->kind == FW_ATOM_MIN || atom->kind == FW_ATOM_MAX) {
        return arithmetic(emit, atom->kind == FW_ATOM_MIN ? FW_OP_MIN : FW_OP_MAX, left, right, is_address);
    }
    int64_t divisor = 0;
    if (fw_expr_is_int(emit->algebra, atom->right, &divisor) && !(divisor & (divisor - 1)) && divisor &&
        (!is_address ||
         emit->values.at[left].varies >> emit->nest.vector_loop & 1)) { // Vectors cannot divide.
        bool is_shift = atom->kind == FW_ATOM_DIV;
        fw_expr bits =
            fw_expr_int(emit->algebra, is_shift ? __builtin_ctzll((uint64_t)divisor) : divisor - 1);
        return arithmetic(emit, is_shift ? FW_OP_SHR : FW_OP_AND, left, index_value(emit, bits, is_address),
                          is_address);
    }
    if (!fw_expr_proves_le(emit->algebra, FW_ZERO, atom->left)) {
        // The IR's division truncates, so round a negative numerator down first.
        fw_ref rest = arithmetic(emit, FW_OP_REM, left, right, is_address);
        rest = arithmetic(emit, FW_OP_REM, arithmetic(emit, FW_OP_ADD, rest, right, is_address), right,
                          is_address);
        if (atom->kind == FW_ATOM_MOD) {
            return rest;
        }
        left = arithmetic(emit, FW_OP_SUB, left, rest, is_address);
    }
    return arithmetic(emit, atom->kind == FW_ATOM_DIV ? FW_OP_DIV : FW_OP_REM, left, right, is_address);
}

// Whatever holds no variable is worked out before the launch.
static fw_ref size_value(emitter *emit, fw_expr expr, bool is_address) {
    fw_inst inst = {.kind = FW_INST_CONSTANT, .dtype = FW_I64, .is_address = is_address};
    if (!fw_expr_is_int(emit->algebra, expr, &inst.scalar.integer)) {
        inst.kind = FW_INST_SIZE;
        inst.number = fw_ids_include(emit->context, &emit->fused.sizes, expr);
    }
    return add_value(emit, inst);
}

static fw_ref index_value(emitter *emit, fw_expr expr, bool is_address) {
    fw_algebra *algebra = emit->algebra;
    uint32_t count = fw_expr_term_count(algebra, expr);
    fw_ref *terms = FW_NEW(emit->context, fw_ref, count + 1);
    uint32_t varying = 0;
    fw_expr fixed = FW_ZERO;
    for (uint32_t i = 0; i < count; i++) {
        fw_term term = fw_expr_term(algebra, expr, i);
        fw_expr scale = fw_expr_int(algebra, term.coefficient);
        fw_ref product = FW_NONE;
        for (uint32_t k = 0; k < term.degree; k++) {
            if (fw_expr_variables(algebra, term.factors[k])) {
                fw_ref factor = atom_value(emit, fw_expr_atom(algebra, term.factors[k]), is_address);
                product =
                    product == FW_NONE ? factor : arithmetic(emit, FW_OP_MUL, product, factor, is_address);
            } else {
                scale = fw_expr_mul(algebra, scale, term.factors[k]);
            }
        }
        if (product == FW_NONE) {
            fixed = fw_expr_add(algebra, fixed, scale);
            continue;
        }
        product = scale == FW_ONE
                      ? product
                      : arithmetic(emit, FW_OP_MUL, product, size_value(emit, scale, is_address), is_address);
        // Outer loops come first, so that partial sums can leave the inner ones.
        uint32_t at = varying++;
        for (; at > 0 && emit->values.at[terms[at - 1]].varies > emit->values.at[product].varies; at--) {
            terms[at] = terms[at - 1];
        }
        terms[at] = product;
    }
    fw_ref sum = fixed == FW_ZERO && varying ? FW_NONE : size_value(emit, fixed, is_address);
    for (uint32_t i = 0; i < varying; i++) {
        sum = sum == FW_NONE ? terms[i] : arithmetic(emit, FW_OP_ADD, sum, terms[i], is_address);
    }
    return sum;
}

static int64_t alignment_of(const fw_algebra *algebra, fw_expr expr) {
    uint64_t bits = 16;
    for (uint32_t i = 0; i < fw_expr_term_count(algebra, expr); i++) {
        bits |= (uint64_t)fw_expr_term(algebra, expr, i).coefficient;
    }
    return (int64_t)(bits & -bits);
}

// A load, or a store that still lacks its value.
static fw_inst access(emitter *emit, fw_inst_kind kind, uint32_t buffer, fw_expr address) {
    uint32_t vector = 1U << emit->nest.vector_loop;
    fw_inst inst = {.kind = kind,
                    .dtype = emit->schedule->buffers.at[buffer].node->dtype,
                    .number = buffer,
                    .operand_count = 2};
    fw_expr step = FW_ZERO;
    fw_expr base = address;
    if (fw_expr_linear(emit->algebra, address, emit->nest.vector_loop, &step, &base) && step != FW_ZERO) {
        inst.operands[0] = index_value(emit, base, true);
        inst.operands[1] = index_value(emit, step, true);
        inst.varies = vector;
    }
    if (!inst.varies ||
        (emit->values.at[inst.operands[0]].varies | emit->values.at[inst.operands[1]].varies) & vector) {
        base = address;
        inst.operands[0] = index_value(emit, address, true);
        inst.operands[1] = address_constant(emit, 0);
    }
    inst.alignment = alignment_of(emit->algebra, base);
    return inst;
}

static fw_ref applied_value(emitter *emit, const fw_part *part, const fw_ref *refs) {
    fw_inst inst = {.kind = FW_INST_APPLY,
                    .op = part->op,
                    .dtype = part->dtype,
                    .number = part->number,
                    .operand_count = part->operand_count};
    for (uint32_t i = 0; i < part->operand_count; i++) {
        inst.operands[i] = refs[part->operands[i]];
    }
    if (part->op != FW_OP_CAST) {
        inst.dtype = fw_dtype_register(part->dtype);
    } else if (inst.dtype == fw_dtype_register(emit->values.at[inst.operands[0]].dtype)) {
        return inst.operands[0];
    }
    fw_ref ref = add_value(emit, inst);
    if (part->op == FW_OP_CHECK) {
        emit->fused.origin = part->origin;
        fw_ids_include(emit->context, &emit->effects, ref);
    }
    return ref;
}

static fw_ref part_value(emitter *emit, const fw_member *member, const fw_part *part, const fw_ref *refs) {
    switch (part->kind) {
    case FW_PART_CONSTANT:
        return add_value(emit, (fw_inst){.kind = FW_INST_CONSTANT,
                                         .dtype = fw_dtype_register(part->dtype),
                                         .scalar = part->scalar});
    case FW_PART_INDEX: return index_value(emit, fw_member_expr(emit->algebra, member, part->expr), false);
    case FW_PART_INDIRECT: FW_PUSH(emit->context, emit->indirect, refs[part->operands[0]]); return FW_NONE;
    case FW_PART_APPLY: return applied_value(emit, part, refs);
    default: break;
    }
    uint32_t writer = fw_ids_find(&emit->written, part->number);
    return writer != FW_NONE ? emit->held.at[writer]
                             : add_value(emit, access(emit, FW_INST_LOAD, part->number,
                                                      fw_member_expr(emit->algebra, member, part->expr)));
}

static void add_member(emitter *emit, const fw_member *member, uint32_t group) {
    const fw_job *job = member->job;
    fw_ref *refs = FW_NEW(emit->context, fw_ref, job->parts.count);
    emit->indirect.count = 0;
    for (uint32_t n = 0; n < job->parts.count; n++) {
        refs[n] = part_value(emit, member, &job->parts.at[n], refs);
    }
    fw_ref value = refs[job->value];
    if (job->kind == FW_JOB_REDUCE) {
        fw_inst reduction = {.kind = FW_INST_REDUCE,
                             .op = job->node->combine,
                             .dtype = job->node->dtype,
                             .operand_count = 1,
                             .operands = {value}};
        for (int n = 0; n < 2 && fw_is_ragged(job); n++) {
            reduction.operands[reduction.operand_count++] = refs[job->bounds[n]];
        }
        value = add_value(emit, reduction);
    }
    uint32_t buffer = job->writes.at[0];
    FW_PUSH(emit->context, emit->written, buffer);
    FW_PUSH(emit->context, emit->held, value);
    if (!fw_outlives(emit->schedule, buffer, group)) {
        return;
    }
    fw_inst store = access(emit, FW_INST_STORE, buffer, fw_member_expr(emit->algebra, member, job->address));
    store.op = job->kind == FW_JOB_SCATTER ? job->node->combine : FW_OP_NONE;
    store.operands[store.operand_count++] = value;
    emit->kernel->heeds_faults |= ((job->kind == FW_JOB_SCATTER && job->node->operand_count > 2) ||
                                   emit->schedule->has_sorted_scatter) &&
                                  emit->schedule->buffers.at[buffer].kind == FW_BUFFER_INPUT;
    store.varies |= (1U << emit->nest.outer_count) - 1;
    store.varies |=
        job->kind == FW_JOB_REDUCE ? 0 : (uint32_t)fw_dims_variables(emit->algebra, member->index);
    FW_PUSH(emit->context, emit->effects, add_value(emit, store));
}

// Gives the instruction that holds a value for a user in `block`. A value that varies along the row is
// computed again in each pass, unless the kernel keeps it.
static fw_ref place(emitter *emit, fw_ref value, uint32_t block) {
    fw_kernel *kernel = emit->kernel;
    fw_inst inst = emit->values.at[value];
    bool is_memory = inst.kind == FW_INST_LOAD || inst.kind == FW_INST_STORE;
    bool is_kept = kernel->keeps_rows && inst.dtype != FW_I64 &&
                   (inst.kind != FW_INST_LOAD || emit->traits->keeps_loads);
    fw_ref *placed = &emit->placed[value * kernel->block_count];
    for (uint32_t earlier = inst.block; is_kept && earlier < block; earlier++) {
        if (placed[earlier] != FW_NONE) {
            return placed[earlier];
        }
    }
    block = inst.block & 1 ? block : inst.block - (inst.kind == FW_INST_REDUCE);
    if (placed[block] == FW_NONE) {
        for (uint32_t i = 0; i < inst.operand_count; i++) {
            inst.operands[i] = place(emit, inst.operands[i], block);
        }
        if (is_memory) {
            bool is_input = emit->schedule->buffers.at[inst.number].kind == FW_BUFFER_INPUT;
            inst.number = fw_ids_include(emit->context, &emit->fused.buffers, inst.number);
            if (inst.number == kernel->buffers.count) {
                FW_PUSH(emit->context, kernel->buffers, (fw_parameter){.dtype = inst.dtype});
            }
            kernel->buffers.at[inst.number].is_written |= inst.kind == FW_INST_STORE;
            kernel->buffers.at[inst.number].heeds_faults |=
                inst.kind == FW_INST_STORE && is_input && kernel->heeds_faults;
        }
        inst.block = block;
        placed[block] = kernel->insts.count;
        FW_PUSH(emit->context, kernel->insts, inst);
    }
    return placed[block];
}

// Stores go last in their block, after every load of what they overwrite.
static void sort_instructions(fw_context *context, fw_kernel *kernel) {
    uint32_t count = kernel->insts.count;
    fw_inst *sorted = FW_NEW(context, fw_inst, count);
    fw_ref *moved = FW_NEW(context, fw_ref, count);
    uint32_t next = 0;
    for (uint32_t rank = 0; rank < 2 * kernel->block_count; rank++) {
        for (fw_ref ref = 0; ref < count; ref++) {
            fw_inst inst = kernel->insts.at[ref];
            if (2 * inst.block + (inst.kind == FW_INST_STORE) == rank) {
                for (uint32_t i = 0; i < inst.operand_count; i++) {
                    inst.operands[i] = moved[inst.operands[i]];
                }
                moved[ref] = next;
                sorted[next++] = inst;
            }
        }
    }
    kernel->insts.at = sorted;
    kernel->insts.capacity = count;
}

static void place_all(emitter *emit, bool keeps_rows) {
    fw_kernel *kernel = emit->kernel;
    kernel->keeps_rows = keeps_rows;
    kernel->insts.count = kernel->buffers.count = emit->fused.buffers.count = 0;
    emit->placed = fw_ids_none(emit->context, (size_t)emit->values.count * kernel->block_count);
    for (uint32_t block = 0; block < kernel->block_count; block++) {
        // Passes are filled in their order, or a later one would not find what it could keep.
        for (fw_ref value = 0; value < emit->values.count && block + 1 < kernel->block_count; value++) {
            if (emit->values.at[value].kind == FW_INST_REDUCE && emit->values.at[value].block == block + 1) {
                place(emit, value, block);
            }
        }
        for (uint32_t n = 0; n < emit->effects.count; n++) {
            if (emit->values.at[emit->effects.at[n]].block == block) {
                place(emit, emit->effects.at[n], block);
            }
        }
    }
    sort_instructions(emit->context, kernel);
}

static bool keeps_few(fw_context *context, const fw_kernel *kernel) {
    const bool *is_kept = fw_kernel_kept(context, kernel);
    uint32_t count = 0;
    for (fw_ref ref = 0; ref < kernel->insts.count; ref++) {
        count += is_kept[ref];
    }
    return count > 0 && count <= MAX_KEPT;
}

// Adds the letters of the operator's name, unless they are there.
static uint32_t add_word(fw_text *name, const char *word) {
    word = strchr(word, '.') ? strchr(word, '.') + 1 : word;
    word += strspn(word, "_");
    word += strncmp(word, "native_", strlen("native_")) ? 0 : strlen("native_");
    word =
        fw_format(name->context, "_%.*s", (int)strspn(word, "abcdefghijklmnopqrstuvwxyz0123456789_"), word);
    if (strstr(name->at, word)) {
        return 0;
    }
    fw_print(name, "%s", word);
    return 1;
}

// After the first few operators that the group comes from.
static const char *kernel_name(const fw_schedule *schedule, const fw_group *group) {
    fw_text name = {.context = schedule->context};
    fw_print(&name, "fw");
    for (uint32_t n = 0, words = 0; n < group->members.count; n++) {
        const fw_job *job = group->members.at[n].job;
        for (uint32_t i = 0; i <= job->parts.count && words < MAX_NAME_PARTS; i++) {
            bool is_part = i < job->parts.count;
            uint32_t origin = is_part ? job->parts.at[i].origin : job->node->origin;
            if (origin != FW_NONE && (!is_part || job->parts.at[i].kind == FW_PART_APPLY)) {
                words += add_word(&name, schedule->graph->origins.at[origin].name);
            } else if (!is_part) {
                words += add_word(&name, fw_op_describe(job->node->op)->name);
            }
        }
    }
    return fw_text_string(&name);
}

fw_fused fw_build_kernel(const fw_schedule *schedule, uint32_t group) {
    const fw_group *jobs = &schedule->groups.at[group];
    fw_kernel *kernel = FW_NEW(schedule->context, fw_kernel, 1);
    emitter emit = {.schedule = schedule,
                    .kernel = kernel,
                    .context = schedule->context,
                    .algebra = schedule->algebra,
                    .traits = schedule->settings->traits[jobs->members.at[0].job->node->device],
                    .nest = fw_choose_loops(schedule, jobs)};
    const fw_nest *nest = &emit.nest;
    emit.fused = (fw_fused){.kernel = kernel, .extents = nest->extents, .origin = FW_NONE};
    *kernel = (fw_kernel){.name = kernel_name(schedule, jobs),
                          .outer_count = nest->outer_count,
                          .loop_count = (uint32_t)nest->extents.rank,
                          .vector_loop = nest->vector_loop,
                          .block_count = 1,
                          .is_ragged = fw_is_ragged(jobs->members.at[0].job)};
    for (uint32_t n = 0; n < kernel->loop_count; n++) {
        kernel->loops[n] =
            (fw_loop){-1, fw_expr_hint(emit.algebra, nest->extents.at[n]),
                      alignment_of(emit.algebra, nest->extents.at[n]), nest->colliding >> n & 1};
        fw_expr_is_int(emit.algebra, nest->extents.at[n], &kernel->loops[n].extent);
    }
    for (uint32_t n = 0; n < jobs->members.count; n++) {
        add_member(&emit, &nest->members[n], group);
    }
    for (uint32_t n = 0; n < emit.effects.count; n++) {
        kernel->block_count = FW_MAX(kernel->block_count, (emit.values.at[emit.effects.at[n]].block + 1) | 1);
    }
    int64_t length = kernel->loops[kernel->vector_loop].extent;
    place_all(&emit, inner_loops(&emit) == 1U << kernel->vector_loop && length > 0 &&
                         length <= emit.traits->kept_row_limit);
    if (kernel->keeps_rows && !keeps_few(emit.context, kernel)) {
        place_all(&emit, false);
    }
    kernel->size_count = emit.fused.sizes.count;
    return emit.fused;
}

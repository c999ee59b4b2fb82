// The loop IR that every target compiles. A kernel stands alone: it refers to no graph and no algebra.
//
//     for each point of the outer loops, in parallel:
//         block 0
//         for each point of the inner loops: block 1      (a pass over the row)
//         block 2
//         for each point of the inner loops: block 3
//         ...
//
// A kernel with no inner loop has only block 0. An instruction reads values from its own block, from earlier
// even blocks, and the finished reductions of earlier passes. If `keeps_rows`, it may also read what an
// earlier pass computed at the same point, which the target must have kept.
#ifndef FW_KERNEL_IR_H
#define FW_KERNEL_IR_H

#include "base/text.h"
#include "base/vector.h"
#include "graph/ops.h"

enum { FW_MAX_LOOPS = 16 };

typedef uint32_t fw_ref;

// constant                    `scalar`.
// size                        The launch's size `number`.
// loop                        The position in loop `number`.
// apply(operands...)          The pointwise `op`, which is never `narrow`. A check's fault is `number`,
//                             which for a cast is whether it is loose (graph/build.h).
// load(base, step)            Element `base + step * v` of buffer `number`, at position v of the vector loop.
// store(base, step, value)    Writes that element, rounding to its type, or joins it with the value by `op`.
// reduce(value, bounds...)    Joins the value by `op` over the pass that it is in. In a ragged kernel
//                             the pass is its own, and goes from one bound up to the other.
//
// `step` never varies with the vector loop, and is the constant 0 if `base` does. In an even block of a
// kernel whose vector loop is inner, it is 0 too.
#define FW_INSTRUCTIONS(X)  \
    X(CONSTANT, "constant") \
    X(SIZE, "size")         \
    X(LOOP, "loop")         \
    X(APPLY, "apply")       \
    X(LOAD, "load")         \
    X(STORE, "store")       \
    X(REDUCE, "reduce")

typedef enum {
#define X(id, name) FW_INST_##id,
    FW_INSTRUCTIONS(X)
#undef X
} fw_inst_kind;

// A value is held in `fw_dtype_register(dtype)`, and operands agree in that type alone. Only a load, a store
// or a cast has a narrower `dtype`; such a cast rounds or wraps, and widens again.
typedef struct {
    fw_inst_kind kind;
    fw_op op;
    fw_dtype dtype;
    uint32_t number;
    fw_scalar scalar;
    uint32_t operand_count;
    fw_ref operands[3];
    uint32_t block;

    // Bit n is set if the value varies with loop n. It may be computed once outside all the others. A load
    // or store with a step counts the vector loop. A store runs at every point of its block.
    uint32_t varies;

    bool is_address;   // An i64 that fits in 32 bits whenever the launch is small.
    int64_t alignment; // Of a load or store: a power of two, up to 16, that divides `base`.
} fw_inst;

typedef struct {
    int64_t extent; // Or -1, if only the launch knows.
    int64_t hint;
    int64_t alignment; // A power of two, up to 16, that divides the extent.

    // Points that differ in this outer loop may store to the same element. The CPU runs them in order.
    bool collides;
} fw_loop;

// Two buffers may be the same memory. If one of them is written, the kernel has no inner loop, and each point
// loads an element before it stores it, and touches no other point's.
typedef struct {
    fw_dtype dtype;
    bool is_written;
    bool heeds_faults; // It is the caller's, and is not written once a check has failed.
} fw_parameter;

typedef struct {
    const char *name;                 // An identifier that tells people what it computes.
    uint32_t outer_count, loop_count; // There is at least one outer loop. Outer loops come first.
    fw_loop loops[FW_MAX_LOOPS];
    uint32_t vector_loop; // The last outer loop or the last inner loop: the one best for memory.
    uint32_t block_count; // Odd.
    bool keeps_rows;      // If so, the vector loop is the only inner one, and its extent is constant.
    bool is_ragged;       // If so, it has one inner loop, which is not the vector loop.
    bool heeds_faults;    // It scatters into a tensor of the caller's. Each that it writes then heeds them.
    uint32_t size_count;
    FW_VECTOR(fw_parameter) buffers;
    FW_VECTOR(fw_inst) insts; // Sorted by block, each after its operands.
} fw_kernel;

// Of a load or a store.
static inline bool fw_has_step(const fw_kernel *kernel, const fw_inst *access, int64_t step) {
    const fw_inst *inst = &kernel->insts.at[access->operands[1]];
    return inst->kind == FW_INST_CONSTANT && inst->scalar.integer == step;
}

static inline uint32_t fw_inner_loops(const fw_kernel *kernel) {
    return (1U << kernel->loop_count) - (1U << kernel->outer_count);
}

// Marks each value that a later pass reads, and that the target must therefore keep for the whole row.
bool *fw_kernel_kept(fw_context *context, const fw_kernel *kernel);

// For a target that rewrites a kernel. The copy has instructions and buffers of its own.
fw_kernel *fw_kernel_copy(fw_context *context, const fw_kernel *kernel);
fw_ref fw_add_address_constant(fw_context *context, fw_kernel *kernel, int64_t value);
fw_ref fw_add_address(fw_context *context, fw_kernel *kernel, fw_op op, fw_ref x, fw_ref y); // In block 0.

// Keeps the stores, the checks, the `wanted` values and all that they need. It renumbers `wanted` too.
void fw_kernel_drop_dead_code(fw_context *context, fw_kernel *kernel, fw_ref *wanted, uint32_t wanted_count);

// Everything that affects the code, and so not the name or the hints.
void fw_kernel_print(fw_text *text, const fw_kernel *kernel);

void fw_kernel_verify(fw_context *context, const fw_kernel *kernel);

#endif

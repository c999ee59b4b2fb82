// An operator that can be computed in several forms. Lowering builds them all, as the operands of a `choice`
// node, and passes/select.c keeps the one that the target asks for.
#ifndef FW_GRAPH_CHOICE_H
#define FW_GRAPH_CHOICE_H

#include "base/dtype.h"
#include "shape/expr.h"

typedef enum {
    FW_FORM_PLAIN = 0, // The usual lowering.
    FW_FORM_ROUTINE,   // With the routine `convolve` or `attention_gradient`.
    FW_FORM_PLANES,    // A convolution that is transposed or has three dimensions, rearranged for `convolve`.
    FW_FORM_MATMUL,    // A convolution whose windows do not overlap, as one matmul.
    FW_FORM_WINDOWS,   // A convolution of each channel by itself, as a reduction over its windows.
    FW_FORM_SELECT,    // A pointwise `select` in place of a scatter.
    FW_FORM_LIBRARY,   // A step of ATen.
    FW_FORM_COUNT,
} fw_form;

typedef enum {
    FW_CHOICE_MATMUL,
    FW_CHOICE_ATTENTION,
    FW_CHOICE_ATTENTION_GRADIENT,
    FW_CHOICE_CONVOLUTION,
    FW_CHOICE_CONVOLUTION_GRADIENT,
    FW_CHOICE_SCAN,
    FW_CHOICE_SORT,
    FW_CHOICE_GROUPED_MATMUL,
    FW_CHOICE_SLICE_GRADIENT,
    FW_CHOICE_COMPLEX,
    FW_CHOICE_FOURIER,
    FW_CHOICE_GUARD, // Of any operator: only `slow_elements` speaks for ATen.
} fw_choice_kind;

// What a target is told. All the results of one operator share it.
typedef struct {
    fw_choice_kind kind;
    fw_device device;
    fw_dtype dtype; // Of the operator's first result.

    // The form of each operand. The first needs no PyTorch, and is the one that an exported file holds.
    uint32_t form_count;
    fw_form forms[FW_FORM_COUNT];

    // Of all the work in the first form that the target has only a slow path for, if the choice
    // `is_guarded`. passes/select.c finds it, since it depends on layouts. A lowering may set it itself.
    bool is_guarded;
    fw_expr slow_elements;

    bool is_partial; // Of a sort: only some of the elements are wanted, which can be found without it.
    bool
        is_in_rows; // Of complex arithmetic: it is simple, and all its tensors have long dense rows of pairs.

    union {
        // Of a row that is scanned or sorted, of all the windows of a convolved channel, of the whole result
        // of complex arithmetic, or of all the sums that define a Fourier transform.
        fw_expr length;
        fw_expr rows; // Of a matmul's left operand.

        struct {
            fw_expr queries, keys;
            fw_expr rows;      // The queries of all heads together.
            fw_expr widths[2]; // Of a key and of a value.
            bool hides;        // It has a mask, or is causal.
            bool trains;       // A backward pass reads its log-sum-exp.
        } attention;

        // If the routine is on offer. Its sizes are in the order of graph/routines/convolve.c.
        struct {
            int64_t weights[4], window[6];
            fw_expr pixels; // Of the whole result.
            bool has_groups;
        } convolution;

        struct {
            fw_expr rows, groups, depth, columns;
        } grouped;
    };

    struct {
        fw_expr taps, channels;  // Of one window, in one group.
        fw_expr window_elements; // Of all the windows together.
        bool is_convolution;     // The routine computes it alone, and `convolution` describes that.
    } convolution_gradient;

    // If FW_FORM_PLANES is on offer.
    struct {
        int64_t channels, filters; // Of one group.
        bool has_groups, has_strides, is_three_by_three;
        fw_expr stacked; // The elements that a third dimension makes it copy.
    } planes;
} fw_choice;

// The operand that has a form, or FW_NONE.
static inline uint32_t fw_form_position(const fw_choice *choice, fw_form form) {
    for (uint32_t n = 0; n < choice->form_count; n++) {
        if (choice->forms[n] == form) {
            return n;
        }
    }
    return FW_NONE;
}

static inline bool fw_offers(const fw_choice *choice, fw_form form) {
    return fw_form_position(choice, form) != FW_NONE;
}

#endif

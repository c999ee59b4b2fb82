// What a lowering sees and uses. Each family of operators is one file with one table.
#ifndef FW_ATEN_LOWER_H
#define FW_ATEN_LOWER_H

#include "aten/eager.h"
#include "aten/trace.h"
#include "graph/routines/argsort.h"
#include "graph/routines/matmul.h"
#include "graph/routines/quantized.h"
#include "graph/routines/scan.h"

typedef struct fw_rule fw_rule;

typedef struct {
    fw_trace *trace;
    fw_graph *graph;
    fw_algebra *algebra;
    const fw_trace_options *options;
    const char *name; // Without "aten.", and without the underscore of an in-place form.
    const fw_arg *args;
    uint32_t arg_count;
    const fw_aten_result *expected; // What eager gives.
    uint32_t result_count;
    const fw_meta *out;    // The first result that is a tensor.
    fw_device device;      // Where the operator runs, and so where its new nodes go.
    const fw_eager *eager; // What eager does there.
    const fw_rule *rule;
    int detail;        // From the rule.
    fw_value *results; // For the results after the first, by their numbers.

    // For a rule that offers several forms: what it tells the target, and which of them to lower now.
    fw_choice choice;
    fw_form form;

    // A rule that offers the library may set these. That then gets its images channels last, and no bias.
    uint32_t image_args; // A bit for each, and for the filters.
    uint32_t bias_arg;   // Or 0.

    fw_generator_facts generator; // For `fw_lower_draw`.
} fw_lowering;

// Returns the first result. Each result is narrowed to eager's type, and is reshaped to eager's sizes if
// they have as many elements or else broadcast, so a lowering may return a register type and keep reduced
// dimensions. An in-place form uses the row of its pure form, and the result is written to `args[0]`.
typedef fw_value fw_lower(fw_lowering *l);

struct fw_rule {
    // Overloads, separated by spaces, as in "add.Tensor add.Scalar relu.default". A call with a complex
    // operand or result has rules of its own, as in "complex:add.Tensor".
    const char *names;
    fw_lower *lower;
    int detail;

    // If set, fills in the kind and the sizes of `choice`, and calls `fw_offer`. Then `lower` runs for each
    // form.
    void (*offer)(fw_lowering *l);
};

// Adds a form to the choice. The library's comes last, and is left out if no fallback is allowed.
void fw_offer(fw_lowering *l, fw_form form);

// The `offer` of a rule with one form, some of whose work a target may have only a slow path for.
void fw_offer_guarded(fw_lowering *l);

// Each family defines `const fw_rule fw_<family>_rules[]`, ended by a row of zeros.
#define FW_FAMILIES(X) \
    X(arithmetic)      \
    X(activation)      \
    X(reduction)       \
    X(normalization)   \
    X(loss)            \
    X(random)          \
    X(foreach)         \
    X(optimizer)       \
    X(creation)        \
    X(movement)        \
    X(indexing)        \
    X(ordering)        \
    X(matmul)          \
    X(quantized)       \
    X(attention)       \
    X(recurrent)       \
    X(complex)         \
    X(fourier)         \
    X(convolution)     \
    X(pooling)         \
    X(resizing)        \
    X(sampling)

#define X(family) extern const fw_rule fw_##family##_rules[];
FW_FAMILIES(X)
#undef X

// Gives this call to ATen, for the stated reason.
_Noreturn void fw_decline(fw_lowering *l, const char *reason);

// Lowers another operator, named as in "add.Tensor" or just "add", whose one result is `out`.
fw_value fw_lower_as(fw_lowering *l, const char *name, const fw_arg *args, uint32_t count,
                     const fw_meta *out);

// The value that a tensor holds now, on its own device; and a write to it.
fw_value fw_tensor_read(fw_trace *trace, fw_tensor tensor);
void fw_tensor_write(fw_trace *trace, fw_tensor tensor, fw_value value);

// A tensor with memory of its own, which holds `value`.
fw_tensor fw_new_tensor(fw_trace *trace, const fw_meta *meta, fw_value value);

// The flags that a matmul gets from the options, and from the half of the graph that it is in.
uint32_t fw_product_flags(const fw_lowering *l);

// Which values are quantized weights, decomposed. A matmul reads the codes in their place.
void fw_note_quantized(fw_lowering *l, fw_value matrix, const fw_quantized *weight);
const fw_quantized *fw_find_quantized(const fw_lowering *l, fw_value matrix); // NULL if it is none.

// Whether the right operand of a matmul, [1, K, N], is provably a weight in a format of graph/formats.h. If
// so, it gives the weight, and FW_QUANTIZED_UNTRANSPOSED or 0.
bool fw_recognize_weight(fw_lowering *l, fw_value operand, fw_quantized *weight, uint32_t *flags);

// A Philox key for this call alone: i64 with no dimensions, drawn anew at each run.
fw_value fw_random_key(fw_lowering *l);

// The results of FW_RESERVE_CALL, for this call alone.
fw_value fw_reserve_philox(fw_lowering *l, fw_expr words, fw_value *offset);
fw_value fw_reserve_bits(fw_lowering *l, fw_expr count);

// A random operator with ATen's numbers, or FW_NONE if only ATen can draw them.
fw_value fw_lower_draw(fw_lowering *l);

// Reading arguments. Each declines an argument of another kind. A position past the end is none.
const fw_arg *fw_arg_at(const fw_lowering *l, uint32_t position);
bool fw_arg_given(const fw_lowering *l, uint32_t position);
bool fw_arg_bool(fw_lowering *l, uint32_t position);
int64_t fw_arg_int(fw_lowering *l, uint32_t position);
double fw_arg_real(fw_lowering *l, uint32_t position); // Any constant number.
fw_expr fw_arg_size(fw_lowering *l, uint32_t position);
fw_dims fw_arg_sizes(fw_lowering *l, uint32_t position);
bool fw_arg_is_text(const fw_lowering *l, uint32_t position, const char *text);
int fw_arg_dim(fw_lowering *l, uint32_t position, int rank); // Made non-negative.

// One dimension or a list of them, as bits. None and the empty list mean all.
uint32_t fw_arg_dim_bits(fw_lowering *l, uint32_t position, int rank);

const fw_meta *fw_arg_meta(fw_lowering *l, uint32_t position);
fw_value fw_arg_tensor(fw_lowering *l, uint32_t position); // In its own type, on the operator's device.
fw_value fw_arg_wide(fw_lowering *l, uint32_t position);   // In its register type.

// A tensor or a number, converted to `dtype` as eager converts an operand, in the register type of `dtype`.
// Numbers do not round to a half type.
fw_value fw_arg_as(fw_lowering *l, uint32_t position, fw_dtype dtype);

// The same, for the items of a list.
int fw_item_dim(fw_lowering *l, const fw_arg *item, int rank);
fw_expr fw_item_size(fw_lowering *l, const fw_arg *item);
fw_value fw_item_tensor(fw_lowering *l, const fw_arg *item);
fw_value fw_item_as(fw_lowering *l, const fw_arg *item, fw_dtype dtype);

// PyTorch's type promotion: of two types, and of the first `count` arguments.
fw_dtype fw_promote(fw_dtype a, fw_dtype b);
fw_dtype fw_common_dtype(fw_lowering *l, uint32_t count);

#endif

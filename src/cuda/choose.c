// Which form of an operator is the quickest on a GPU. graph/choice.h describes the question.
#include "cuda/choose.h"

#include "cuda/routines/attention.h"
#include "cuda/routines/convolve.h"
#include "cuda/routines/grouped.h"

enum { LONGEST_SCAN = 4096, LONGEST_SORT = 2048, MOST_WINDOW_ELEMENTS = 64 };

// On an H100, PyTorch's kernels were only ahead where nothing is hidden, on narrow heads. They also keep a
// few rows with long keys, which the kernel for many queries cannot split. On other GPUs that kernel has not
// been timed.
static bool own_attention_is_quicker(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice) {
    enum { FEW_KEYS = 384, NARROW = 64, FEW_ROWS = 4096 };
    const fw_expr *widths = choice->attention.widths;
    if (choice->attention.trains) {
        return false;
    }
    if (fw_cuda_attends(algebra, choice->dtype, choice->attention.queries, widths)) {
        return true;
    }
    return traits->tensor_cores == FW_WARPGROUP_CORES &&
           fw_cuda_attends_in_tiles(traits, algebra, choice->dtype, widths) &&
           (choice->attention.hides || fw_decide_le(algebra, choice->attention.keys, FEW_KEYS) ||
            (!fw_decide_le(algebra, widths[0], NARROW) &&
             !fw_decide_le(algebra, choice->attention.rows, FEW_ROWS)));
}

static bool library_is_quicker(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice) {
    switch (choice->kind) {
    case FW_CHOICE_ATTENTION: return !own_attention_is_quicker(traits, algebra, choice);
    case FW_CHOICE_CONVOLUTION: // In f32, cuDNN may use TF32 where a matmul may not.
    case FW_CHOICE_CONVOLUTION_GRADIENT:
        return !fw_offers(choice, FW_FORM_MATMUL) || !fw_is_half(choice->dtype);
    case FW_CHOICE_ATTENTION_GRADIENT: return true;
    case FW_CHOICE_SCAN: return !fw_decide_le(algebra, choice->length, LONGEST_SCAN);
    case FW_CHOICE_SORT: return !fw_decide_le(algebra, choice->length, LONGEST_SORT);
    case FW_CHOICE_GROUPED_MATMUL:
        return !fw_cuda_tiles_groups(
                   traits, algebra, choice->dtype,
                   FW_DIMS(choice->grouped.groups, choice->grouped.depth, choice->grouped.columns)) &&
               !fw_cuda_gathers_groups(algebra, choice->grouped.rows, choice->grouped.groups);
    case FW_CHOICE_FOURIER: return true;
    case FW_CHOICE_MATMUL:
    case FW_CHOICE_COMPLEX:
    case FW_CHOICE_GUARD:
    case FW_CHOICE_SLICE_GRADIENT: break;
    }
    return false;
}

fw_form fw_cuda_choose(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice) {
    // So little work for each channel, as in a step of a recurrent model, takes less time than a launch. A
    // symbolic length, such as a prompt's, is seldom that short and is not worth a variant.
    if (fw_offers(choice, FW_FORM_WINDOWS) &&
        fw_expr_proves_le(algebra, choice->length, fw_expr_int(algebra, MOST_WINDOW_ELEMENTS))) {
        return FW_FORM_WINDOWS;
    }
    bool is_convolution = choice->kind == FW_CHOICE_CONVOLUTION ||
                          (choice->convolution_gradient.is_convolution && !fw_offers(choice, FW_FORM_MATMUL));
    if (is_convolution && fw_cuda_convolves(traits, algebra, choice)) {
        return FW_FORM_ROUTINE;
    }
    if (fw_offers(choice, FW_FORM_LIBRARY) && library_is_quicker(traits, algebra, choice)) {
        return FW_FORM_LIBRARY;
    }
    if (fw_offers(choice, FW_FORM_SELECT)) { // A gradient is added to others next, and this fuses with that.
        return FW_FORM_SELECT;
    }
    return fw_offers(choice, FW_FORM_MATMUL) ? FW_FORM_MATMUL : FW_FORM_PLAIN;
}

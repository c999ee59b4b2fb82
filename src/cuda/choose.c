// Which form of an operator is the quickest on a GPU. graph/choice.h describes the question.
#include "cuda/choose.h"

#include "cuda/routines/attention.h"
#include "cuda/routines/grouped.h"

enum { LONGEST_SCAN = 4096, LONGEST_SORT = 2048 };

static bool library_is_quicker(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice) {
    switch (choice->kind) {
    case FW_CHOICE_ATTENTION:
        return choice->attention.trains ||
               !fw_cuda_attends(algebra, choice->dtype, choice->attention.queries, choice->attention.widths);
    case FW_CHOICE_CONVOLUTION: // In f32, cuDNN may use TF32 where a matmul may not.
        return !fw_offers(choice, FW_FORM_MATMUL) || !fw_is_half(choice->dtype);
    case FW_CHOICE_ATTENTION_GRADIENT:
    case FW_CHOICE_CONVOLUTION_GRADIENT: return true;
    case FW_CHOICE_SCAN: return !fw_decide_le(algebra, choice->length, LONGEST_SCAN);
    case FW_CHOICE_SORT: return !fw_decide_le(algebra, choice->length, LONGEST_SORT);
    case FW_CHOICE_GROUPED_MATMUL:
        return !fw_cuda_tiles_groups(
                   traits, algebra, choice->dtype,
                   FW_DIMS(choice->grouped.groups, choice->grouped.depth, choice->grouped.columns)) &&
               !fw_cuda_gathers_groups(algebra, choice->grouped.rows, choice->grouped.groups);
    case FW_CHOICE_MATMUL:
    case FW_CHOICE_SLICE_GRADIENT: break;
    }
    return false;
}

fw_form fw_cuda_choose(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice) {
    if (fw_offers(choice, FW_FORM_LIBRARY) && library_is_quicker(traits, algebra, choice)) {
        return FW_FORM_LIBRARY;
    }
    if (fw_offers(choice, FW_FORM_SELECT)) { // A gradient is added to others next, and this fuses with that.
        return FW_FORM_SELECT;
    }
    return fw_offers(choice, FW_FORM_MATMUL) ? FW_FORM_MATMUL : FW_FORM_PLAIN;
}

// Which form of an operator is the quickest on the CPU. graph/choice.h describes the question.
#include "cpu/choose.h"

#include "cpu/routines/simd.h"

enum {
    LONGEST_SORT = 2048,
    MOST_SLOW_ELEMENTS = 1 << 15,  // Fewer take no longer than a step of ATen, which nothing fuses with.
    MOST_FOURIER_TERMS = 1 << 17,  // More take longer than ATen needs to plan an FFT and run it.
    FEWEST_GRADIENT_CHANNELS = 16, // Fewer make thin matmuls,
    MOST_WINDOW_ELEMENTS = 1 << 23 // and the windows of a large image would take much memory.
};

static bool suits_own_gradient(fw_algebra *algebra, const fw_choice *choice) {
    return choice->convolution_gradient.taps == FW_ONE ||
           (!fw_decide_le(algebra, choice->convolution_gradient.channels, FEWEST_GRADIENT_CHANNELS - 1) &&
            fw_decide_le(algebra, choice->convolution_gradient.window_elements, MOST_WINDOW_ELEMENTS));
}

// The rearranging is only paid for by Winograd's method, or by the loop for small groups.
static bool suits_planes(fw_algebra *algebra, const fw_choice *choice) {
    enum { FEWEST_CHANNELS = 32 };
    int64_t channels = choice->planes.channels;
    int64_t filters = choice->planes.filters;
    if (!fw_offers(choice, FW_FORM_PLANES) || choice->planes.has_strides) {
        return false;
    }
    if (choice->planes.has_groups) {
        return channels == filters && channels > 1 && channels <= FW_LARGEST_SMALL_GROUP &&
               !(channels & (channels - 1)) && choice->planes.stacked == FW_ZERO;
    }
    return choice->planes.is_three_by_three && channels % FEWEST_CHANNELS == 0 &&
           filters % FEWEST_CHANNELS == 0 &&
           fw_decide_le(algebra, choice->planes.stacked, MOST_WINDOW_ELEMENTS);
}

// A thin product waits for memory, so that instructions for half types gain nothing. For a taller one,
// Fatwood's micro-kernels for them have not been timed against oneDNN's, which are sure to be as quick as
// eager.
static bool keeps_product(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice,
                          fw_expr rows) {
    return choice->dtype != FW_F64 && (traits->avoids_libraries || fw_decide_le(algebra, rows, FW_THIN_ROWS));
}

static bool library_is_quicker(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice) {
    bool multiplies_quicker = traits->library_types >> choice->dtype & 1;
    bool has_routine = fw_offers(choice, FW_FORM_ROUTINE);
    if (!multiplies_quicker && suits_planes(algebra, choice)) {
        return false;
    }
    switch (choice->kind) {
    case FW_CHOICE_MATMUL: return multiplies_quicker && !keeps_product(traits, algebra, choice, choice->rows);
    case FW_CHOICE_ATTENTION:
        return multiplies_quicker && (choice->attention.trains ||
                                      !keeps_product(traits, algebra, choice, choice->attention.queries));
    case FW_CHOICE_ATTENTION_GRADIENT: return multiplies_quicker;
    case FW_CHOICE_CONVOLUTION:
        return multiplies_quicker || (!has_routine && fw_offers(choice, FW_FORM_PLAIN));
    case FW_CHOICE_CONVOLUTION_GRADIENT:
        return multiplies_quicker || !has_routine || !suits_own_gradient(algebra, choice);
    case FW_CHOICE_SORT: // ATen shares one long row of integers among its threads.
        return (choice->is_partial || !fw_is_float(choice->dtype)) &&
               !fw_decide_le(algebra, choice->length, LONGEST_SORT);
    case FW_CHOICE_GROUPED_MATMUL: // Fatwood reads a matrix for each row, and ATen one for each group.
        return !fw_decide_le(algebra, fw_expr_sub(algebra, choice->grouped.rows, choice->grouped.groups), 0);
    case FW_CHOICE_COMPLEX: // Other pairs are gathered an element at a time.
        return !(choice->is_in_rows && choice->dtype == FW_F32 && traits->loads_pairs) &&
               !fw_decide_le(algebra, choice->length, MOST_SLOW_ELEMENTS);
    case FW_CHOICE_FOURIER:
        return !fw_offers(choice, FW_FORM_PLAIN) ||
               !fw_decide_le(algebra, choice->length, MOST_FOURIER_TERMS);
    case FW_CHOICE_SCAN:
    case FW_CHOICE_GUARD:
    case FW_CHOICE_SLICE_GRADIENT: break;
    }
    return !fw_decide_le(algebra, choice->slow_elements, MOST_SLOW_ELEMENTS);
}

fw_form fw_cpu_choose(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice) {
    if (fw_offers(choice, FW_FORM_LIBRARY) && library_is_quicker(traits, algebra, choice)) {
        return FW_FORM_LIBRARY;
    }
    if (choice->forms[0] == FW_FORM_MATMUL) { // A window of one pixel.
        return FW_FORM_MATMUL;
    }
    if (fw_offers(choice, FW_FORM_PLANES)) {
        return FW_FORM_PLANES;
    }
    return fw_offers(choice, FW_FORM_ROUTINE) ? FW_FORM_ROUTINE : FW_FORM_PLAIN;
}

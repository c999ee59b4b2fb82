// Each shape that the CPU's loops can take, with every instruction set. They are small enough for an
// emulator.
#include "check.h"
#include "host.h"
#include "random_graph.h"
#include "system.h"

#include <string.h>

#ifdef __aarch64__
static const char *const sets[] = {"portable", "neon"};
#else
static const char *const sets[] = {"portable", "avx2", "avx512"};
#endif

static void check_with_each_set(fw_context *context, const char *text, trial how) {
    for (size_t set = 0; set < FW_COUNT(sets); set++) {
        set_variable("FATWOOD_CPU_ISA", sets[set]);
        check_graph_text(context, fw_format(context, "%s\n p = pin(y) number 1\n output p\n", text), how);
    }
}

// A row of 141 has turns of several vectors, turns of one, and a last partial vector.
TEST(elements_of_every_type_are_loaded_from_anywhere) {
    static const char *const places[] = {"i1", "140 - i1", "2*i1", "min(max(3*i1 - 9, 0), 281)",
                                         "mod(i1 + 7, 141)"};
    for (fw_dtype dtype = 0; dtype < FW_ELEMENT_TYPES; dtype++) {
        const char *type = fw_dtype_name(dtype);
        for (size_t n = 0; n < FW_COUNT(places); n++) {
            check_with_each_set(context,
                                fw_format(context,
                                          "x = input 0 : %s[2, 282]\n y = view(x) [i0, %s] : %s[2, 141]",
                                          type, places[n], type),
                                (trial){.tolerance = TOLERANCE_NONE});
        }
    }
}

// A row of 299 ends in every way, and the fill is known only when the kernel runs.
TEST(narrow_elements_move_in_whole_vectors) {
    static const char *const types[] = {"bool", "u8", "i16", "f16", "bf16"};
    for (size_t n = 0; n < FW_COUNT(types); n++) {
        const char *type = types[n];
        const char *x = fw_format(context, "x = input 0 : %s[2, 300]\n", type);
        trial exact = {.tolerance = TOLERANCE_NONE};
        check_with_each_set(context, fw_format(context, "%s y = view(x) [i0, i1 + 1] : %s[2, 299]", x, type),
                            exact);
        check_with_each_set(context, fw_format(context, "%s y = view(x) [i0, 7] : %s[2, 299]", x, type),
                            exact);
        if (strchr(type, 'f')) {
            check_with_each_set(context,
                                fw_format(context,
                                          "%s w = cast(x) : f32[2, 300]\n a = abs(w)\n k = neg(w)\n"
                                          "m = copysign(a, k)\n"
                                          "y = cast(m) : %s[2, 300]",
                                          x, type),
                                exact);
        }
    }
}

TEST(a_row_is_cut_where_its_position_decides) {
    static const char *const places[] = {"min(max(i1 - 3, 0), 60)", "2*min(max(i1 - 9, 0), 50) - i1 + 9",
                                         "mod(i1 + 5, 64)", "max(60 - i1 - i0, 0)", "min(i1 + 9*i0, 63)"};
    static const char *const comparisons[] = {"lt", "le", "eq", "ne"};
    for (size_t n = 0; n < FW_COUNT(places) + 2 * FW_COUNT(comparisons); n++) {
        const char *type = n % 3 ? "f32" : "bf16";
        const char *x = fw_format(context, "x = input 0 : %s[9, 64]\n", type);
        size_t k = n - FW_COUNT(places);
        check_with_each_set(
            context,
            n < FW_COUNT(places)
                ? fw_format(context, "%s y = view(x) [i0, %s] : %s[9, 64]", x, places[n], type)
                : fw_format(context,
                            "%s a = iota [%s] : i64[9, 64]\n b = iota [11*i0 - 12] : i64[9, 64]\n"
                            "c = %s(a, b) : bool[9, 64]\n z = constant 3 : %s[9, 64]\n y = select(c, x, z)",
                            x, k % 2 ? "i1" : "63 - i1", comparisons[k / 2], type),
            (trial){.tolerance = TOLERANCE_NONE});
    }
}

// The shapes have several tiles each way, sides shorter than a square, and a store that is transposed.
TEST(transposes_go_through_tiles) {
    static const char *const types[] = {"u8", "bf16", "f32", "f64"};
    static const int sides[][2] = {{131, 37}, {3, 150}, {150, 3}, {17, 135}};
    for (size_t n = 0; n < FW_COUNT(types) * FW_COUNT(sides); n++) {
        const char *type = types[n % FW_COUNT(types)];
        const int *side = sides[n / FW_COUNT(types)];
        check_with_each_set(
            context,
            fw_format(context, "x = input 0 : %s[2, %d, %d]\n y = view(x) [i0, i2, i1] : %s[2, %d, %d]", type,
                      side[0], side[1], type, side[1], side[0]),
            (trial){.tolerance = TOLERANCE_NONE});
    }
    check_with_each_set(context,
                        "x = input 0 : f32[40, 40]\n t = view(x) [i1, i0] : f32[40, 40]\n y = sub(x, t)",
                        (trial){0});
}

TEST(a_long_sum_widens_a_few_terms_at_a_time) {
    check_with_each_set(context, "x = input 0 : f32[1, 8237]\n y = reduce add(x) over [1] : f32[1, 1]",
                        (trial){.draw = draw_whole, .tolerance = TOLERANCE_NONE});
}

TEST(reductions_go_along_rows_and_down_columns) {
    static const char *const types[] = {"f32", "f64", "i64"};
    for (size_t n = 0; n < 2 * FW_COUNT(types); n++) {
        const char *type = types[n / 2];
        bool is_down = n % 2;
        check_with_each_set(
            context,
            fw_format(context,
                      "x = input 0 : %s[2, 9, 141]\n a = abs(x)\n s = reduce add(a) over [%d] : %s[2, %s]\n"
                      "v = view(s) [i0, %s] : %s[2, 9, 141]\n y = add(v, x)",
                      type, is_down ? 1 : 2, type, is_down ? "1, 141" : "9, 1", is_down ? "0, i2" : "i1, 0",
                      type),
            (trial){0});
    }
}

TEST(lanes_that_meet_the_same_element_are_joined_in_turn) {
    static const char *const types[] = {"f32", "f64", "i32", "i64"};
    for (size_t n = 0; n < FW_COUNT(types); n++) {
        check_with_each_set(
            context,
            fw_format(context,
                      "x = input 0 : %s[141]\n e = input 1 : i64[141]\n a = abs(e)\n z = input 2 : %s[10]\n"
                      "y = scatter add(z, x, a) [j0] within [10] : %s[10]",
                      types[n], types[n], types[n]),
            (trial){.tolerance = 1e-4});
    }
}

// Both elements of each pair are read, or only one, and the last pair ends the buffer.
TEST(pairs_of_any_narrow_type_are_taken_apart) {
    static const char *const types[] = {"f32", "bf16", "u8"};
    static const char *const seconds[] = {"2*div(i1, 2) + 2", "2*div(i1, 2) - mod(i1, 2) + 2", "i1"};
    for (size_t n = 0; n < FW_COUNT(types) * FW_COUNT(seconds); n++) {
        const char *type = types[n % FW_COUNT(types)];
        check_with_each_set(
            context,
            fw_format(context,
                      "x = input 0 : %s[3, 71]\n a = view(x) [i0, 2*div(i1, 2) + 1] : %s[3, 70]\n"
                      "b = view(x) [i0, %s] : %s[3, 70]\n k = iota [mod(i1, 2)] : i64[3, 70]\n"
                      "c = cast(k) : bool[3, 70]\n y = select(c, a, b)",
                      type, type, seconds[n / FW_COUNT(types)], type),
            (trial){.tolerance = TOLERANCE_NONE});
    }
}

// The epilogue stores over the matmul's result, so no point may run twice. Blocks of odd width start in the
// middle of a pair.
TEST(an_epilogue_reads_pairs_from_any_position) {
    check_with_each_set(
        context,
        "a = input 0 : f32[1, 6, 17]\n b = input 1 : f32[1, 17, 401]\n t = input 2 : f32[2406]\n"
        "m = matmul(a, b) : f32[1, 6, 401]\n f = view(m) [0, div(i0, 401), mod(i0, 401)] : f32[2406]\n"
        "u = view(t) [2*div(i0, 2) + 1] : f32[2406]\n s = add(f, u)\n"
        "r = view(s) [401*i1 + i2] : f32[1, 6, 401]\n w = view(b) [0, i2, i1] : f32[1, 401, 17]\n"
        "y = matmul(r, w) : f32[1, 6, 17]",
        (trial){.draw = draw_whole, .tolerance = 1e-6});
}

TEST(small_groups_of_channels_are_filtered_together) {
    for (int group = 2; group <= 16; group *= 2) {
        check_with_each_set(context,
                            fw_format(context,
                                      "x = input 0 : f32[1, 2, 3, 144]\n w = input 1 : f32[2, 3, %d, 144]\n "
                                      "b = input 2 : f32[144]\n"
                                      "y = convolve(x, w, b) window [1, 1, 1, 1, 1, 1] : f32[1, 3, 3, 144]",
                                      group),
                            (trial){.draw = draw_whole});
    }
}

// With so many threads, a block has only some of the filters.
TEST(winograds_blocks_are_cut_both_ways) {
    check_with_each_set(context,
                        "x = input 0 : f32[1, 10, 16, 32]\n w = input 1 : f32[3, 3, 32, 80]\n"
                        "y = convolve(x, w) window [1, 1, 1, 1, 1, 1] : f32[1, 10, 16, 80]",
                        (trial){.draw = draw_whole, .threads = 8});
}

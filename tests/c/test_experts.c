// The steps that a mixture of experts takes.
#include "check.h"
#include "cpu/cpu.h"
#include "gpu.h"
#include "graph/text.h"

static const char gated[] =
    "x = input 0 : f32[3, 1, 40]\n w = input 1 : f32[10, 40, 32] strides [1280, 1, 40]\n"
    "e = input 2 : i64[3, 1, 1]\n a = abs(e)\n i = view(a) [i0, 0, 0] : i64[3, 40, 32]\n"
    "g = view(w, i) [j0, i1, i2] within [10] : f32[3, 40, 32]\n"
    "m = matmul(x, g) : f32[3, 1, 32]\n n = neg(m)\n"
    "gate = view(n) [i0, 0, i1] : f32[3, 16]\n up = view(n) [i0, 0, i1 + 16] : f32[3, 16]\n"
    "y = max(gate, up)\n p = pin(y) number 1\n output p\n";

static const char counted[] = "e = input 0 : i32[700]\n l = cast(e) : i64[700]\n i = abs(l)\n"
                              "z = constant 0 : i32[10]\n"
                              "s = scatter add(z, e, i) [j0] within [10] : i32[10]\n"
                              "t = scatter min(z, e, i) [j0] within [10] : i32[10]\n"
                              "p = pin(s) number 1\n q = pin(t) number 2\n output p\n output q\n";

static uint32_t steps_of(fw_context *context, const char *text, trial how) {
    how.tolerance = 1e-5;
    return fw_program_describe(check_graph_text(context, text, how))->steps;
}

TEST(a_gated_product_with_gathered_weights_is_one_kernel) {
    CHECK(steps_of(context, gated, (trial){0}) == 1);
}

TEST(short_scatters_share_a_kernel_where_launches_are_slow) {
    fw_target *target = fw_cpu_target_new(&(fw_error){0});
    target->traits.small_kernel = 1 << 17;
    uint32_t steps =
        steps_of(context, counted, (trial){.target = target, .threads = 4, .disabled = "sort_scatters"});
    target->destroy(target);
    CHECK(steps == 2);
}

TEST(both_hold_on_the_gpu) {
    CHECK(steps_of(context, gated, gpu_trial()) == 1);
    CHECK(steps_of(context, counted, gpu_trial()) == 2);
}

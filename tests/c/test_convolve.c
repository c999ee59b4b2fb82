// The steps that a convolution in a half type takes on tensor cores, and that it is right in any tiling.
#include "check.h"
#include "cuda/routines/routines.h"
#include "gpu.h"
#include "graph/text.h"
#include "plan/plan.h"
#include "random_graph.h"

#include <string.h>

typedef struct {
    const char *dtype;
    int images, channels, filters;
    int sides[2], taps[2], strides[2], paddings[2], dilations[2];
    bool has_epilogue, is_doubled;
} layer;

static fw_graph *parse(fw_context *context, layer c) {
    int copies = 1 + c.is_doubled;
    int out[2];
    for (int dim = 0; dim < 2; dim++) {
        int reach = (c.taps[dim] - 1) * c.dilations[dim] + 1;
        out[dim] = (copies * c.sides[dim] + 2 * c.paddings[dim] - reach) / c.strides[dim] + 1;
    }
    const char *image = fw_format(context, "[%d, %d, %d, %d]", c.images, c.sides[0], c.sides[1], c.channels);
    const char *seen = fw_format(context, "[%d, %d, %d, %d]", c.images, copies * c.sides[0],
                                 copies * c.sides[1], c.channels);
    const char *weights = fw_format(context, "[%d, %d, %d, %d]", c.taps[0], c.taps[1], c.channels, c.filters);
    const char *result = fw_format(context, "[%d, %d, %d, %d]", c.images, out[0], out[1], c.filters);
    fw_text text = {.context = context};
    fw_print(&text, "x = input 0 : %s%s\n w = input 1 : %s%s\n", c.dtype, image, c.dtype, weights);
    fw_print(&text, "b = input 2 : %s[%d]\n r = input 3 : %s%s\n", c.dtype, c.filters, c.dtype, result);
    fw_print(&text, "u = view(x) [i0, div(i1, %d), div(i2, %d), i3] : %s%s\n", copies, copies, c.dtype, seen);
    fw_print(&text, "fx = cast(u) : f32%s\n fw = cast(w) : f32%s\n fb = cast(b) : f32[%d]\n", seen, weights,
             c.filters);
    fw_print(&text, "c = convolve(fx, fw, fb) window [%d, %d, %d, %d, %d, %d] %s : f32%s\n", c.strides[0],
             c.strides[1], c.paddings[0], c.paddings[1], c.dilations[0], c.dilations[1], c.dtype, result);
    fw_print(&text, "y = narrow(c) : %s%s\n fy = cast(y) : f32%s\n fr = cast(r) : f32%s\n", c.dtype, result,
             result, result);
    fw_print(&text, "s = add(fy, fr) : f32%s\n z = narrow(s) : %s%s\n", result, c.dtype, result);
    fw_print(&text, "p = pin(%s) number 1\n output p\n", c.has_epilogue ? "z" : "y");
    return fw_graph_parse(context, fw_text_string(&text));
}

// Such as "kernel, convolve+", for a kernel and then a convolution with an epilogue.
static const char *steps_of(const fw_plan *plan) {
    fw_text text = {.context = plan->schedule->context};
    for (const fw_step *step = plan->steps.at; step < plan->steps.at + plan->steps.count; step++) {
        const fw_group *group = step->group;
        fw_print(&text, "%s%s%s", text.count ? ", " : "",
                 group->routines.count ? fw_op_describe(step->job->node->op)->name : "kernel",
                 group->routines.count && group->members.count ? "+" : "");
    }
    return fw_text_string(&text);
}

static const layer PLAIN = {"bf16", 8, 64, 128, {40, 40}, {3, 3}, {1, 1}, {1, 1}, {1, 1}, true, false};
static const layer STEM = {"f16", 8, 3, 64, {99, 99}, {7, 7}, {2, 2}, {3, 3}, {1, 1}, true, false};
static const layer DOUBLED = {"bf16", 8, 64, 128, {40, 40}, {3, 3}, {1, 1}, {1, 1}, {1, 1}, false, true};

static fw_traits traits_of_a_gpu(void) {
    fw_traits traits = hopper_traits();
    traits.keeps_loads = true;
    traits.many_partials = 1 << 12;
    return traits;
}

TEST(only_the_weights_and_a_stems_image_are_copied) {
    fw_traits traits = traits_of_a_gpu();
    fw_settings settings = {.traits = {&traits}, .verify = true};
    const layer *layers[] = {&PLAIN, &STEM, &DOUBLED};
    const char *wanted[] = {"kernel, convolve+", "kernel, kernel, convolve+",
                            "kernel, convolve+, convolve+, convolve+, convolve+"};
    for (size_t n = 0; n < FW_COUNT(layers); n++) {
        const char *steps =
            steps_of(fw_plan_graph(fw_run_passes(parse(context, *layers[n]), &settings), &settings));
        CHECK_THAT(strcmp(steps, wanted[n]) == 0, "layer %zu has the steps \"%s\"", n, steps);
    }
}

// These keep each sum near 1 in size.
static fw_scalar draw_scaled(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    return (fw_scalar){.real = draw_ordinary(random, dtype, input, position).real / (input == 1 ? 32 : 1)};
}

static layer random_layer(uint64_t *seed) {
    static const int channels[] = {1, 3, 8, 12, 24, 64, 72};
    layer c = {.dtype = random_bits(seed) % 2 ? "bf16" : "f16"};
    c.images = (int)random_between(seed, 1, 3);
    c.channels = channels[random_bits(seed) % FW_COUNT(channels)];
    c.filters = (int)(random_bits(seed) % 2 ? random_between(seed, 1, 70) : 8 * random_between(seed, 1, 18));
    c.has_epilogue = random_bits(seed) % 2;
    for (int dim = 0; dim < 2; dim++) {
        c.taps[dim] = (int)random_between(seed, 1, 3);
        c.strides[dim] = (int)(random_bits(seed) % 2 ? 1 : random_between(seed, 1, 3));
        c.paddings[dim] = (int)random_between(seed, 0, 3);
        c.dilations[dim] = (int)(random_bits(seed) % 2 ? 1 : random_between(seed, 1, 3));
        c.sides[dim] = (c.taps[dim] - 1) * c.dilations[dim] + (int)random_between(seed, 1, 14);
    }
    return c;
}

// The interpreter must give the same before and after a GPU's passes.
static const fw_graph *check_passes(const fw_graph *graph, sample_draw *draw, double tolerance) {
    fw_traits traits = traits_of_a_gpu();
    const fw_graph *graphs[] = {graph,
                                fw_run_passes(graph, &(fw_settings){.traits = {&traits}, .verify = true})};
    sample inputs = sample_inputs(graph, NULL, 0, draw);
    fw_dense results[2];
    for (int n = 0; n < 2; n++) {
        results[n] = fw_graph_interpret(graphs[n], inputs.elements, inputs.symbols).outputs[0];
    }
    const char *difference = dense_difference(graph->context, &results[1], &results[0], tolerance);
    CHECK_THAT(!difference, "%s", difference);
    return graphs[1];
}

static void check_rearranged_case(fw_context *context, uint64_t seed) {
    layer c = random_layer(&seed);
    c.channels = c.channels % 13 + 1;
    c.filters = c.filters % 3 + 1;
    check_passes(parse(context, c), draw_scaled, TOLERANCE_OF_TYPE);
}

TEST(joined_taps_and_padded_channels_mean_the_same) {
    for_each_seed(12, check_rearranged_case);
}

TEST(phases_mean_the_same) {
    layer c = {"f16", 1, 8, 1, {91, 92}, {3, 3}, {1, 1}, {1, 2}, {1, 1}, false, true};
    const fw_graph *graph = check_passes(parse(context, c), draw_scaled, TOLERANCE_OF_TYPE);
    int convolutions = 0;
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        convolutions += fw_node_of(graph, value)->op == FW_OP_CONVOLVE;
    }
    CHECK(convolutions == 4);
}

static fw_scalar draw_drifting(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    return (fw_scalar){.real = 300 + (double)position * 1e-5 +
                               draw_ordinary(random, dtype, input, position).real};
}

// Its length is a prime, so the runs leave a rest.
TEST(a_variance_of_groups_means_the_same_in_three_stages) {
    static const char text[] =
        "x = input 0 : f32[65537, 2, 2]\n s = reduce add(x) over [0, 2] : f32[1, 2, 1]\n"
        "n = constant 131074 : f32[1, 2, 1]\n m = div(s, n) : f32[1, 2, 1]\n"
        "c = view(m) [0, i1, 0] : f32[65537, 2, 2]\n d = sub(x, c) : f32[65537, 2, 2]\n"
        "q = mul(d, d) : f32[65537, 2, 2]\n v = reduce add(q) over [0, 2] : f32[1, 2, 1]\n"
        "p = pin(v) number 1\n output p\n";
    fw_text printed = {.context = context};
    fw_graph_print(&printed, check_passes(fw_graph_parse(context, text), draw_drifting, 1e-5));
    CHECK(strstr(fw_text_string(&printed), "fma(") &&
          strstr(fw_text_string(&printed), "f32[16, 1, 1, 2, 2]"));
}

// A device that seems to have few multiprocessors takes large tiles for a small image, and several in turn.
static void check_random_case(fw_context *context, uint64_t seed) {
    static const int multiprocessors[] = {1, 2, 4, 132};
    layer c = random_layer(&seed);
    trial how = gpu_trial();
    fw_cuda_device *device = (fw_cuda_device *)fw_cuda_device_of(how.target);
    int own = device->multiprocessors;
    device->multiprocessors = multiprocessors[random_bits(&seed) % FW_COUNT(multiprocessors)];
    how.draw = draw_scaled;
    check_graph(parse(context, c), how);
    device->multiprocessors = own;
}

TEST(random_cases_are_right_on_the_gpu) {
    for_each_seed(10, check_random_case);
}

TEST(the_kernels_compile_for_each_architecture) {
    static const int architectures[] = {75, 80, 86, 89, 90, 100, 120};
    for (size_t n = 0; n < FW_COUNT(architectures); n++) {
        compile_offline(parse(context, n % 2 ? STEM : PLAIN), architectures[n]);
    }
}

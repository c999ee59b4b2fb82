// The variants of the tiled matmul, for quantized weights and for groups of rows: which steps they take, and
// that they are right in any tiling.
#include "check.h"
#include "cuda/device.h"
#include "gpu.h"
#include "graph/text.h"
#include "random_graph.h"
#include "runtime/compiled.h"

typedef enum { PLAIN_SCALES, NESTED_SCALES, BYTES, GROUPS, KIND_COUNT } kind;

typedef struct {
    kind kind;
    const char *dtype;
    int rows, depth, columns;
    bool is_flipped; // The weight does not run along the depth in memory.
    bool is_gated;   // The result is the product of two matmuls.
    int groups;
} product;

// Each sibling has a whole weight of its own, whose inputs are numbered from `first`.
static int print_quantized(fw_text *text, product p, char name, int first) {
    int count = p.depth * p.columns;
    int block = p.kind != BYTES ? 32 << p.rows % 4 : p.is_flipped ? p.columns : p.depth;
    int blocks = (count - 1) / block + 1;
    const struct {
        const char *dtype;
        int length;
    } parts[] = {{p.kind == BYTES ? "i8" : "u8", p.kind == BYTES ? count : count / 2},
                 {p.kind == NESTED_SCALES ? "u8" : "f32", blocks},
                 {"f32", 16},
                 {"f32", 256},
                 {"f32", (blocks - 1) / 256 + 1},
                 {"f32", 1}};
    int used = p.kind == BYTES ? 2 : p.kind == PLAIN_SCALES ? 3 : (int)FW_COUNT(parts);
    fw_text operands = {.context = text->context};
    for (int n = 0; n < used; n++) {
        fw_print(text, "%c%d = input %d : %s[%d]\n", name, n, first + n, parts[n].dtype, parts[n].length);
        fw_print(&operands, ", %c%d", name, n);
    }
    fw_print(text, "%c = quantized(x%s) block %d %s : %s[1, %d, %d]\n", name, fw_text_string(&operands),
             block, p.is_flipped ? "untransposed" : "", p.dtype, p.rows, p.columns);
    return first + used;
}

// The siblings are the halves of one matmul.
static void print_grouped(fw_text *text, product p) {
    int width = p.columns << p.is_gated;
    fw_print(text, "w = input 1 : %s[%d, %d, %d] strides [%d, %d, %d]\n ends = input 2 : i32[%d]\n", p.dtype,
             p.groups, p.depth, width, p.depth * width, p.is_flipped ? width : 1, p.is_flipped ? 1 : p.depth,
             p.groups);
    fw_print(text, "whole = grouped(x, w, ends) : %s[1, %d, %d]\n", p.dtype, p.rows, width);
    for (int n = 0; n <= p.is_gated; n++) {
        fw_print(text, "%c = view(whole) [0, i1, i2 + %d] : %s[1, %d, %d]\n", 'a' + n, n * p.columns, p.dtype,
                 p.rows, p.columns);
    }
}

static fw_graph *graph_of(fw_context *context, product p) {
    fw_text text = {.context = context};
    fw_print(&text, "x = input 0 : %s[1, %d, %d]\n", p.dtype, p.rows, p.depth);
    if (p.kind == GROUPS) {
        print_grouped(&text, p);
    }
    for (int n = 0, input = 1; p.kind != GROUPS && n <= p.is_gated; n++) {
        input = print_quantized(&text, p, (char)('a' + n), input);
    }
    if (p.is_gated) {
        const char *shape = fw_format(context, "[1, %d, %d]", p.rows, p.columns);
        fw_print(&text,
                 "u = cast(a) : f32%s\n v = cast(b) : f32%s\n uv = mul(u, v)\n y = narrow(uv) : %s%s\n",
                 shape, shape, p.dtype, shape);
    }
    fw_print(&text, "p = pin(%s) number 1\n output p\n", p.is_gated ? "y" : "a");
    return fw_graph_parse(context, fw_text_string(&text));
}

// The products are near 1 in size, or less. The ends of groups mostly rise, and some lie outside the rows.
static fw_scalar draw_scaled(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    if (dtype == FW_I32) {
        return random_bits(random) % 16
                   ? (fw_scalar){.integer = 12 * position + random_between(random, -20, 60)}
                   : draw_extreme(random, dtype, input, position);
    }
    if (!fw_is_float(dtype)) {
        return fw_scalar_cast(dtype, FW_I64, (fw_scalar){.integer = (int64_t)(random_bits(random) % 256)});
    }
    return (fw_scalar){.real = draw_ordinary(random, dtype, input, position).real / (input ? 1 : 32)};
}

static fw_scalar draw_for_bytes(uint64_t *random, fw_dtype dtype, uint32_t input, int64_t position) {
    fw_scalar drawn = draw_scaled(random, dtype, input, position);
    return dtype == FW_F32 ? (fw_scalar){.real = drawn.real / 128} : drawn;
}

// A device that seems to have few multiprocessors takes large tiles for a small matmul, and several in turn.
static void check_random_case(fw_context *context, uint64_t seed) {
    static const int multiprocessors[] = {1, 2, 4, 16, 132};
    product p = {.kind = (kind)(seed % KIND_COUNT)};
    p.dtype = random_bits(&seed) % 2 ? "bf16" : "f16";
    p.is_flipped = random_bits(&seed) % 2;
    p.is_gated = random_bits(&seed) % 2;
    p.groups = (int)random_between(&seed, 1, 40);
    p.rows = (int)random_between(&seed, 81, 512);
    int along = p.kind == GROUPS ? 8 : 32;
    along *= (int)random_between(&seed, 1, 400 / along);
    int across = p.kind == GROUPS || p.is_flipped ? 8 : 1;
    across *= (int)random_between(&seed, 1, 300 / across);
    p.depth = p.is_flipped ? across : along;
    p.columns = p.is_flipped ? along : across;
    trial how = gpu_trial();
    fw_cuda_device *device = (fw_cuda_device *)fw_cuda_device_of(how.target);
    int own = device->multiprocessors;
    device->multiprocessors = multiprocessors[random_bits(&seed) % FW_COUNT(multiprocessors)];
    how.disabled = "cublas";
    how.draw = p.kind == BYTES ? draw_for_bytes : draw_scaled;
    check_graph(graph_of(context, p), how);
    device->multiprocessors = own;
}

TEST(random_cases_are_right_on_the_gpu) {
    for_each_seed(12, check_random_case);
}

TEST(the_decomposition_agrees_on_ends_of_any_kind) {
    for (uint64_t seed = 0; seed < 4; seed++) {
        product p = {GROUPS, "f16", 90, 8, 8, seed % 2, seed / 2, 6};
        check_graph(graph_of(context, p), (trial){.seed = seed, .draw = draw_scaled});
    }
}

TEST(a_gated_pair_is_one_step_on_each_architecture_with_tensor_cores) {
    static const struct {
        int architecture;
        product product;
    } cases[] = {
        {80, {BYTES, "f16", 200, 512, 8192, false, true, 0}},
        {86, {PLAIN_SCALES, "bf16", 200, 512, 8192, true, true, 0}},
        {90, {NESTED_SCALES, "bf16", 200, 4096, 1024, false, true, 0}},
        {90, {GROUPS, "bf16", 4096, 512, 768, false, true, 64}},
        {120, {GROUPS, "f16", 100, 512, 768, true, true, 8}},
        {75, {GROUPS, "f16", 100, 512, 768, true, true, 8}},
        {75, {PLAIN_SCALES, "f16", 200, 512, 1024, false, true, 0}},
    };
    for (size_t n = 0; n < FW_COUNT(cases); n++) {
        const fw_program *program =
            compile_offline(graph_of(context, cases[n].product), cases[n].architecture);
        uint32_t steps = program->plan->steps.count;
        CHECK_THAT((steps == 1) == (cases[n].architecture >= 80), "case %zu has %u steps", n, steps);
    }
}

#define TALL " : bf16[1, 4096, 512]\n"

TEST(two_matmuls_of_one_weight_do_not_keep_it_expanded_between_them) {
    fw_graph *graph = fw_graph_parse(
        context,
        "x = input 0" TALL "codes = input 1 : u8[131072]\n scales = input 2 : f32[4096]\n"
        "table = input 3 : f32[16]\n w = input 4 : bf16[1, 512, 512]\n"
        "a = quantized(x, codes, scales, table) block 64" TALL "b = matmul(a, w)" TALL "c = matmul(b, w)" TALL
        "d = matmul(c, w)" TALL "z = quantized(d, codes, scales, table) block 64 untransposed backward" TALL
        "p = pin(z) number 1\n output p\n");
    const fw_plan *plan = compile_offline(graph, 90)->plan;
    const fw_step *expansion = &plan->steps.at[0];
    CHECK(!expansion->group->routines.count && expansion->writes.count == 1);
    CHECK(plan->last_steps[expansion->writes.at[0]] == 1);
}

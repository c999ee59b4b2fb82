// What fuses, what is written in place, and the routines at sizes that cross their blocks.
#include "check.h"
#include "cpu/cpu.h"
#include "gpu.h"
#include "graph/text.h"
#include "system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    uint32_t steps; // On the CPU.
    double tolerance;
    const char *text;
} plans[] = {
    {"a softmax with its neighbours", 1, 0,
     "x = input 0 : f32[37, 100]\n b = input 1 : f32[100]\n wide = view(b) [i1] : f32[37, 100]\n y = add(x, "
     "wide)\n"
     "m = reduce max(y) over [1] : f32[37, 1]\n mm = view(m) [i0, 0] : f32[37, 100]\n d = sub(y, mm)\n e = "
     "exp(d)\n"
     "s = reduce add(e) over [1] : f32[37, 1]\n ss = view(s) [i0, 0] : f32[37, 100]\n q = div(e, ss)\n r = "
     "tanh(q)\n"
     "p = pin(r) number 1\n output p\n"},
    {"a norm of a residual that is also a result, through a reshape", 1, 1e-5,
     "symbol s0 >= 2 hint 9\n x = input 0 : f32[s0, 3, 768]\n bind s0 = size(x, 0)\n y = input 1 : f32[s0, "
     "3, 768]\n z = add(x, y)\n"
     "f = view(z) [div(i0, 3), mod(i0, 3), i1] : f32[3*s0, 768]\n q = mul(f, f)\n s = reduce add(q) over [1] "
     ": f32[3*s0, 1]\n"
     "r = sqrt(s)\n rr = view(r) [i0, 0] : f32[3*s0, 768]\n n = div(f, rr)\n p = pin(n) number 1\n o = "
     "pin(z) number 2\n output p\n output o\n"},
    {"a gather that is scattered, after zeros", 4, 1e-5,
     "x = input 0 : f32[50, 36]\n e = input 1 : i64[700]\n a = abs(e)\n i = view(a) [i0] : i64[700, 36]\n"
     "g = view(x, i) [j0, i1] within [50] : f32[700, 36]\n z = constant 0 : f32[10, 36]\n"
     "s = scatter add(z, g, i) [j0, i1] within [10] : f32[10, 36]\n p = pin(s) number 1\n output p\n"},
    {"a scatter of pairs, with keys for several workers", 4, 0,
     "x = input 0 : f32[100003, 2]\n e = input 1 : i64[100003]\n a = abs(e)\n z = input 2 : f32[10, 2]\n"
     "i = view(a) [i0] : i64[100003, 2]\n"
     "s = scatter max(z, x, i) [j0, i1] within [10] : f32[10, 2]\n p = pin(s) number 1\n output p\n"},
    {"a scatter of single elements, which are not sorted", 4, 0,
     "x = input 0 : f32[100003]\n e = input 1 : i64[100003]\n a = abs(e)\n z = input 2 : f32[10]\n"
     "s = scatter max(z, x, a) [j0] within [10] : f32[10]\n p = pin(s) number 1\n output p\n"},
    {"a result that takes its operand's memory, and one that must not", 5, 1e-4,
     "a = input 0 : f32[1, 40, 40]\n m = matmul(a, a) : f32[1, 40, 40]\n r = tanh(m)\n"
     "n = matmul(r, a) : f32[1, 40, 40]\n t = view(n) [0, i2, i1] : f32[1, 40, 40]\n s = add(n, t)\n"
     "o = matmul(s, a) : f32[1, 40, 40]\n u = tanh(o)\n v = add(u, s)\n w = matmul(v, a) : f32[1, 40, 40]\n"
     "p = pin(w) number 1\n output p\n"},
    {"a cache that is updated in place", 1, 0,
     "c = input 0 : bf16[4, 64, 8]\n v = input 1 : bf16[4, 1, 8]\n s = scatter(c, v) [i0, 5, i2] : bf16[4, "
     "64, 8]\n update 0 = s\n"},
    {"a shift, which must not be in place", 3, 0,
     "c = input 0 : f32[64]\n v = view(c) [i0] : f32[63]\n s = scatter(c, v) [i0 + 1] : f32[64]\n update 0 = "
     "s\n"},
    {"two inputs that swap", 1, 0,
     "a = input 0 : f32[64]\n b = input 1 : f32[64]\n update 0 = b\n update 1 = a\n"},
    {"a matmul with an epilogue", 1, 2e-4,
     "a = input 0 : f32[1, 203, 401]\n b = input 1 : f32[1, 401, 451] strides [0, 1, 401]\n c = input 2 : "
     "f32[451]\n"
     "m = matmul(a, b, c) : f32[1, 203, 451]\n r = abs(m)\n p = pin(r) number 1\n output p\n"},
    {"a batch of matmuls from transposed rows", 1, 1e-4,
     "a = input 0 : f32[3, 19, 50] strides [950, 1, 19]\n b = input 1 : f32[3, 50, 70]\n m = matmul(a, b) : "
     "f32[3, 19, 70]\n p = pin(m) number 1\n output p\n"},
    {"a vector times matrices of both layouts", 2, 2e-4,
     "a = input 0 : f32[1, 1, 301]\n b = input 1 : f32[1, 301, 999]\n c = input 2 : f32[1, 301, 999] strides "
     "[0, 1, 301]\n"
     "m = matmul(a, b) : f32[1, 1, 999]\n n = matmul(a, c) : f32[1, 1, 999]\n p = pin(m) number 1\n q = "
     "pin(n) number 2\n output p\n output q\n"},
    {"a half matmul with odd rows", 1, 0,
     "a = input 0 : bf16[1, 260, 8]\n b = input 1 : bf16[1, 8, 257] strides [0, 1, 8]\n m = matmul(a, b) : "
     "bf16[1, 260, 257]\n "
     "p = pin(m) number 1\n output p\n"},
    {"causal attention of grouped heads", 1, 1e-5,
     "q = input 0 : f32[1, 4, 410, 12]\n k = input 1 : f32[1, 2, 410, 12]\n v = input 2 : f32[1, 2, 410, "
     "20]\n"
     "a = attention(q, k, v) scale 0.3 causal : f32[1, 4, 410, 20]\n p = pin(a) number 1\n output p\n"},
    {"masked attention of one query", 1, 1e-5,
     "q = input 0 : f32[9, 2, 1, 16]\n k = input 1 : f32[9, 2, 3, 16]\n m = input 2 : bool[9, 2, 1, 3]\n"
     "a = attention(q, k, k, m) scale 0.25 : f32[9, 2, 1, 16]\n p = pin(a) number 1\n output p\n"},
    {"a vector times half matrices of both layouts", 2, 0,
     "a = input 0 : f16[1, 1, 45]\n b = input 1 : f16[1, 45, 77]\n c = input 2 : bf16[1, 45, 77] strides [0, "
     "1, 45]\n d = input 3 : bf16[1, 2, 45]\n"
     "m = matmul(a, b) : f16[1, 1, 77]\n n = matmul(d, c) : bf16[1, 2, 77]\n p = pin(m) number 1\n q = "
     "pin(n) number 2\n output p\n output q\n"},
    {"a long sum with a remainder", 3, 1e-4,
     "x = input 0 : f32[300007]\n s = reduce add(x) over [0] : f32[1]\n p = pin(s) number 1\n output p\n"},
    {"sums down long columns", 2, 1e-4,
     "x = input 0 : f32[4096, 40]\n s = reduce add(x) over [0] : f32[1, 40]\n p = pin(s) number 1\n output "
     "p\n"},
    {"long rows that are sorted and scanned", 2, 0,
     "x = input 0 : i32[3, 1000]\n s = argsort(x) descending : i64[3, 1000]\n c = scan add(x)\n p = pin(s) "
     "number 1\n q = pin(c) number 2\n output p\n output q\n"},
    {"a failed check", 1, 0,
     "x = input 0 : i64[30]\n z = constant 0 : i64[30]\n ok = lt(x, z)\n c = check(ok, x) fault 1\n p = "
     "pin(c) number 1\n output p\n"},
};

static const fw_program *check_plan(fw_context *context, size_t n, trial how) {
    how.tolerance = plans[n].tolerance;
    return check_graph_text(context, plans[n].text, how);
}

#ifdef __aarch64__
static const char *const sets[] = {"portable", "neon", ""};
#else
static const char *const sets[] = {"portable", "avx2", "avx512"};
#endif

TEST(each_takes_its_steps_and_is_right_with_every_instruction_set) {
    for (size_t n = 0; n < FW_COUNT(plans); n++) {
        for (size_t set = 0; set < FW_COUNT(sets); set++) {
            set_variable("FATWOOD_CPU_ISA", sets[set]);
            uint32_t steps =
                fw_program_describe(check_plan(context, n, (trial){.threads = (int)set + 1}))->steps;
            CHECK_THAT(steps == plans[n].steps, "%s takes %u steps", plans[n].name, steps);
        }
    }
}

// Each row of 48 ends with a full vector, and the last with the last element before a page that traps.
TEST(near_elements_are_picked_without_reading_past_them) {
    static const struct {
        const char *index;
        int length;
    } views[] = {{"2*i1", 95},
                 {"2*i1 + 1", 96},
                 {"3*i1", 142},
                 {"4*i1", 189},
                 {"5*i1", 236},
                 {"div(i1, 2)", 24},
                 {"div(i1 + 1, 2)", 25},
                 {"div(i1 + i0, 3)", 17},
                 {"div(3*i1, 2)", 71},
                 {"2*div(i1 + 1, 2) + 1", 50},
                 {"7*div(i1 + 3, 4)", 85},
                 {"i1 + div(i1, 5)", 57},
                 {"min(max(i1 - 3, 0), 40)", 41},
                 {"min(3*i1, i1 + 20)", 68},
                 {"i1 - div(i1, 2)", 25},
                 {"47 - i1", 48},
                 {"2*div(i1, 2)", 47},
                 {"2*div(i1, 2) + 1", 48},
                 {"i1 + 1 - 2*mod(i1, 2)", 48},
                 {"2*div(i1, 2) + i0", 49},
                 {"mod(i1, 5)", 5}};
    for (size_t n = 0; n < FW_COUNT(views); n++) {
        char text[200];
        (void)snprintf(text, sizeof text,
                       "x = input 0 : f32[3, %d]\n v = view(x) [i0, %s] : f32[3, 48]\n y = neg(v)\n"
                       "p = pin(y) number 1\n output p\n",
                       views[n].length, views[n].index);
        for (size_t set = 0; set < FW_COUNT(sets); set++) {
            set_variable("FATWOOD_CPU_ISA", sets[set]);
            check_graph_text(context, text, (trial){.tolerance = TOLERANCE_NONE});
        }
    }
}

TEST(each_is_right_on_the_gpu) {
    for (size_t n = 0; n < FW_COUNT(plans); n++) {
        check_plan(context, n, gpu_trial());
    }
}

TEST(nvrtc_accepts_each) {
    for (size_t n = 0; n < FW_COUNT(plans); n++) {
        compile_offline(fw_graph_parse(context, plans[n].text), 90);
    }
}

TEST(a_split_saves_the_small_side_of_cheap_work) {
    const fw_graph *joint = fw_graph_parse(
        context,
        "x = input 0 : f32[1, 64, 8]\n w = input 1 : f32[1, 8, 8]\n g = input 2 tangent : f32[1, 64, 8]\n"
        "m = matmul(x, w) : f32[1, 64, 8]\n a = sin(m)\n b = cos(a)\n p = pin(b) number 1\n"
        "c = mul(a, m)\n d = mul(g, c)\n e = mul(d, b)\n q = pin(e) number 2\n output p\n output q\n");
    fw_partition halves = fw_partition_graph(joint, 1, 0);
    CHECK(halves.saved.count == 1 && fw_node_of(joint, halves.saved.at[0])->op == FW_OP_MATMUL);
}

static void verify(void *graph) {
    fw_graph_verify(graph);
}

TEST(the_verifier_names_the_node_that_breaks_a_rule) {
    fw_error error = {0};
    fw_graph *graph =
        fw_graph_parse(context, "x = input 0 : f32[4]\n y = input 1 : f32[5]\n z = add(x, y)\n");
    CHECK(!fw_attempt(context, verify, graph, FW_ERROR_INVALID, &error));
    CHECK_THAT(strstr(error.message, "v2 (add): found shape [4], expected [5]"), "%s", error.message);
}

static void compile_for_cpu(void *graph) {
    compile_graph(graph, (trial){0});
}

#define UNBOUND "symbol s0\n symbol s1\n x = input 0 : f32[1, s0, 8]\n bind s0 = size(x, 1)\n"
#define BINDER "c = call(x) id 0 results 1\n bind s1 = value(0) of c\n"
#define SLICE "v = view(x) [0, i0, 0] : f32[s1]\n p = pin(v) number 1\n"

TEST(a_plan_uses_no_symbol_before_it_is_bound) {
    static const struct {
        const char *text, *place; // Of the first use that is too early, if any.
    } graphs[] = {
        {UNBOUND BINDER SLICE "output p\n", NULL},
        {UNBOUND SLICE "output p\n", "step 0"},
        {UNBOUND SLICE BINDER "output p\n", "step 0"},
        {UNBOUND "v = view(x) [0, s1, i0] : f32[8]\n p = pin(v) number 1\n output p\n", "step 0"},
        {UNBOUND "w = input 1 : f32[1, 8, s1]\n m = matmul(x, w) : f32[1, s0, s1]\n"
                 "v = view(m) [0, 0, 0] : f32[]\n p = pin(v) number 1\n output p\n",
         "step 0"},
        {UNBOUND "c = call(x) id 0 sizes [s1] effects\n", "step 0"},
        {UNBOUND "c = call(x window [s1] [1] 0) id 0 effects\n", "step 0"},
        {UNBOUND "c = call(x) id 0 results 1\n r = result(c) : f32[s1]\n output r\n", "step 0"},
        {UNBOUND "y = input 1 saved : f32[s1]\n", "input 1"},
        {UNBOUND "output x window [2] [1] s1\n", "output 0"},
        {UNBOUND "output x\n output size s0 + s1\n", "output 1"},
    };
    for (size_t n = 0; n < FW_COUNT(graphs); n++) {
        fw_error error = {0};
        const char *place = graphs[n].place;
        bool is_planned = fw_attempt(context, compile_for_cpu, fw_graph_parse(context, graphs[n].text),
                                     FW_ERROR_UNSUPPORTED, &error);
        CHECK_THAT(place ? !is_planned && strstr(error.message, place) && strstr(error.message, "s1")
                         : is_planned,
                   "graph %zu: %s", n, is_planned ? "it was planned" : error.message);
    }
}

// The keys have a quarter of the queries' points.
TEST(a_small_scatter_repeats_itself_to_join_the_kernel_before_it) {
    static const char text[] =
        "cache = input 0 : f32[2, 9, 8]\n keys = input 1 : f32[2, 1, 8]\n queries = input 2 : f32[8, 1, 8]\n"
        "q = sin(queries)\n p = pin(q)\n k = cos(keys)\n"
        "new = scatter(cache, k) [i0, 4, i2]\n update 0 = new\n output p\n";
    for (int repeats = 0; repeats < 2; repeats++) {
        fw_target *target = fw_cpu_target_new(&(fw_error){0});
        target->traits.small_kernel = 1 << 17;
        target->traits.repeats_work = repeats;
        const fw_program *program = check_graph_text(context, text, (trial){.target = target});
        CHECK(fw_program_describe(program)->steps == (repeats ? 1 : 2));
        target->destroy(target);
    }
}

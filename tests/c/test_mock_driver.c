// The runtime on the stand-in driver: graphs, contexts, faults, loops, and kernels that cannot be compiled.
#include "artifact/model.h"
#include "check.h"
#include "cuda/routines/cublas.h"
#include "mock/host.h"
#include "runtime/loop.h"
#include "system.h"

#include <stdlib.h>
#include <string.h>

#define ROWS " : f32[1, s0, 16]@cuda0\n"
#define FIXED " : f32[1, 4, 16]@cuda0\n"
#define INPUTS \
    "symbol s0 >= 2 hint 8\n x = input 0" ROWS "bind s0 = size(x, 1)\n w = input 1 : f32[1, 16, 16]@cuda0\n"
#define LAYER(from, to, type) "m" to " = matmul(" from ", w)" type to " = sin(m" to ")\n"
#define CALL(from, to, id, type) \
    "p" to " = pin(" from ")\n c" to " = call(p" to ") id " id " results 1\n" to " = result(c" to ")" type
#define THREE(from, to, type) LAYER(from, to "1", type) LAYER(to "1", to "2", type) LAYER(to "2", to, type)
#define OUTPUT(value) "o" value " = pin(" value ") number 1\n output o" value "\n"

static const char LAYERS[] = INPUTS THREE("x", "a", ROWS) THREE("a", "b", ROWS) OUTPUT("b");
static const char WITH_CALL[] =
    INPUTS THREE("x", "a", ROWS) CALL("a", "r", "0", ROWS) THREE("r", "b", ROWS) OUTPUT("b");
static const char WITH_FALLBACK[] =
    INPUTS THREE("x", "a", ROWS) CALL("a", "r", "1", ROWS) THREE("r", "b", ROWS) OUTPUT("b");
static const char RETURNS_A_RESULT[] =
    INPUTS THREE("x", "a", ROWS) CALL("a", "r", "0", ROWS) THREE("r", "b", ROWS) OUTPUT("b") "output r\n";

// As in decoding: only a call and the kernels around it have the size that grows.
static const char GROWING[] =
    INPUTS "q = input 2" FIXED THREE("q", "a", FIXED) "v = view(a) [0, 0, i2]" ROWS "k = add(x, v)\n" CALL(
        "k", "r", "0", ROWS) "s = reduce add(r) over [1] : f32[1, 1, 16]@cuda0\n"
                             "t = view(s) [0, 0, i2]" FIXED "u = add(t, a)\n" THREE("u", "b", FIXED)
                                 OUTPUT("b");

static const char OWN_KERNELS[] =
    INPUTS "a = reduce add(x) over [1] : f32[1, 1, 16]@cuda0\n av = view(a) [0, 0, i2]" ROWS
           "b = mul(x, av)\n c = reduce add(b) over [2] : f32[1, s0, 1]@cuda0\n cv = view(c) [0, i1, 0]" ROWS
           "d = mul(x, cv)\n e = reduce max(d) over [1] : f32[1, 1, 16]@cuda0\n ev = view(e) [0, 0, i2]" ROWS
           "f = mul(x, ev)\n g = reduce max(f) over [2] : f32[1, s0, 1]@cuda0\n" OUTPUT("g");

#define THERE " : f32[1, s0, 16]@cuda1\n"
static const char TWO_GPUS[] = INPUTS "v = input 2 : f32[1, 16, 16]@cuda1\n" THREE(
    "x", "a", ROWS) "t = transfer(a)" THERE "m = matmul(t, v)" THERE "n = cos(m)\n i = matmul(n, v)" THERE
                    "j = cos(i)\n back = transfer(j)" ROWS THREE("back", "b", ROWS) OUTPUT("b") OUTPUT("n");

// It writes to its input 1 at the index that input 0 holds.
static const char WRITE[] =
    "i = input 0 : i64[1]@cuda0\n c = input 1 : f32[8]@cuda0\n v = input 2 : f32[1]@cuda0\n"
    "eight = constant 8 : i64[1]@cuda0\n a = abs(i)\n ok = lt(a, eight) : bool[1]@cuda0\n j = check(ok, a) "
    "fault 1\n"
    "s = scatter(c, v, j) [j0] within [8] : f32[8]@cuda0\n update 1 = s\n";

// One host that has graphs, and one that has none.
typedef struct {
    mock_host *replayed, *plain;
    int runs, replays;
} pair;

static pair new_pair(fw_context *context, const char *text) {
    const fw_program *program = compile_for_mock(context, text, 0);
    pair hosts = {.replayed = new_mock_host(context, program), .plain = new_mock_host(context, program)};
    new_replays(context, hosts.replayed);
    hosts.replayed->is_alone = mock()->forbids_capture = true;
    return hosts;
}

static void check_run(pair *hosts, int64_t size) {
    uint64_t values = 1000 * (uint64_t)++hosts->runs;
    hosts->plain->host.settings = hosts->replayed->host.settings;
    CHECK(run_on_mock(hosts->replayed, size, values) == FW_OK &&
          run_on_mock(hosts->plain, size, values) == FW_OK);
    CHECK_THAT(!*mock()->complaint, "%s", mock()->complaint);
    CHECK_THAT(hosts->replayed->result == hosts->plain->result, "run %d differs", hosts->runs);
    CHECK(!mock_current_context());
    hosts->replays += hosts->replayed->host.has_replayed;
}

static void check_runs(pair *hosts, int count) {
    while (count--) {
        check_run(hosts, 8);
    }
}

// How many launches of the next run are not in a graph.
static int direct_launches(pair *hosts, int64_t size) {
    int before = mock()->launches;
    CHECK(run_on_mock(hosts->replayed, size, 1) == FW_OK);
    return mock()->launches - before;
}

TEST(a_plan_becomes_one_graph_with_old_and_new_drivers) {
    for (int version = 12020; version <= 12030; version += 10) {
        reset_mock(90, version);
        mock()->library_workspace = 3 << 20;
        pair hosts = new_pair(context, WITH_CALL);
        check_runs(&hosts, 12);
        mock()->memsets = 0;
        CHECK(direct_launches(&hosts, 8) == 0 && mock()->builds == 1);
        CHECK((mock()->early_edges > 0) == (version == 12030));
        CHECK((mock()->memsets == 0) == (version == 12030));
    }
}

TEST(own_kernels_need_no_capture_and_follow_sizes_and_addresses_in_one_graph) {
    reset_mock(90, 13000);
    pair hosts = new_pair(context, OWN_KERNELS);
    hosts.replayed->scope = FW_CAPTURE_NOTHING;
    hosts.replayed->moves_inputs = true;
    for (int size = 64; size > 34; size--) {
        check_run(&hosts, size);
    }
    CHECK(hosts.replays == 28 && mock()->builds == 1 && mock()->updates >= 27 * 4);
}

TEST(a_product_whose_operand_keeps_moving_leaves_the_graph) {
    reset_mock(90, 13000);
    pair hosts = new_pair(context, LAYERS);
    hosts.replayed->moves_inputs = true;
    check_runs(&hosts, 12);
    CHECK(direct_launches(&hosts, 8) == 1 && mock()->builds == 1);
}

TEST(a_call_whose_size_keeps_growing_runs_between_two_graphs) {
    reset_mock(90, 13000);
    pair hosts = new_pair(context, GROWING);
    for (int size = 2; size < 60; size++) {
        check_run(&hosts, size);
    }
    CHECK(direct_launches(&hosts, 60) == 1 && hosts.replays > 40);
}

TEST(each_size_that_recurs_has_a_graph_and_their_number_is_bounded) {
    reset_mock(90, 13000);
    pair hosts = new_pair(context, WITH_CALL);
    uint64_t seed = 1;
    for (int n = 0; n < 300; n++) {
        check_run(&hosts, random_between(&seed, 2, 11));
    }
    CHECK(hosts.replays > 240);
    for (int n = 0; n < 600; n++) {
        check_run(&hosts, 20 + n / 4);
    }
    CHECK(mock()->graphs <= 2 * 64 && mock()->builds <= 64 + 900 / 16);
}

TEST(what_no_graph_can_hold_runs_between_graphs) {
    for (int n = 0; n < 2; n++) {
        reset_mock(90, 13000);
        pair hosts = new_pair(context, n ? WITH_FALLBACK : RETURNS_A_RESULT);
        check_runs(&hosts, 12);
        CHECK(direct_launches(&hosts, 8) == 1);
    }
}

TEST(nothing_is_captured_that_the_host_forbids) {
    static const int direct[] = {
        [FW_CAPTURE_LATER] = 13, [FW_CAPTURE_NOTHING] = 13, [FW_CAPTURE_LIBRARIES] = 1};
    const fw_capture_scope scopes[] = {FW_CAPTURE_LATER, FW_CAPTURE_NOTHING, FW_CAPTURE_LIBRARIES};
    for (size_t n = 0; n < FW_COUNT(scopes); n++) {
        fw_capture_scope scope = scopes[n];
        reset_mock(90, 13000);
        pair hosts = new_pair(context, WITH_CALL);
        hosts.replayed->scope = scope;
        check_runs(&hosts, 12);
        CHECK(direct_launches(&hosts, 8) == direct[scope]);
        hosts.replayed->scope = FW_CAPTURE_CALLS;
        check_runs(&hosts, 6);
        CHECK(scope != FW_CAPTURE_LATER || direct_launches(&hosts, 8) == 0);
    }
}

TEST(a_call_that_fails_in_a_capture_is_run_directly) {
    reset_mock(90, 13000);
    pair hosts = new_pair(context, WITH_CALL);
    hosts.replayed->fails_captured_calls = true;
    check_runs(&hosts, 12);
    CHECK(direct_launches(&hosts, 8) == 1 && hosts.replayed->pool_users == 0);
}

static void run_while_one_call_fails(void *context) {
    pair hosts = new_pair(context, WITH_CALL);
    hosts.replayed->moves_inputs = true;
    check_runs(&hosts, 10);
}

TEST(any_call_on_a_graph_may_fail_and_nothing_is_wrong_or_leaks) {
    for (int version = 12020; version <= 12030; version += 10) {
        bool has_failed = true;
        for (int call = 1; has_failed; call++) {
            reset_mock(90, version);
            mock()->failing_call = call;
            mock()->library_workspace = 1024;
            fw_context *own = fw_context_new();
            CHECK(fw_guard(own, run_while_one_call_fails, own));
            fw_context_free(own);
            has_failed = !mock()->failing_call;
            CHECK(mock()->graphs == 0 && mock()->allocations == 0 && (has_failed || call > 25));
        }
    }
}

TEST(graphs_follow_the_settings) {
    reset_mock(90, 13000);
    pair hosts = new_pair(context, INPUTS "m = matmul(x, w) tf32" ROWS "a = sin(m)\n" CALL(
                                       "a", "r", "0", ROWS) THREE("r", "b", ROWS) OUTPUT("b"));
    for (uint32_t settings = 0; settings < 8; settings++) {
        int before = mock()->tf32_products;
        hosts.replayed->host.settings = settings;
        check_runs(&hosts, 5);
        CHECK(direct_launches(&hosts, 8) == 0);
        CHECK((mock()->tf32_products == before) == (settings & FW_RUN_WITHOUT_TF32));
    }
}

TEST(a_matmul_group_is_one_call_of_the_library) {
    enum { BIAS = FW_CUBLASLT_EPILOGUE_BIAS, GELU = FW_CUBLASLT_EPILOGUE_GELU };
    static const struct {
        const char *text;
        float alpha, beta;
        uint32_t epilogue;
        int32_t batch;
    } cases[] = {
        {INPUTS "y = matmul(x, w)" ROWS OUTPUT("y"), 1, 0, 0, 1},
        {INPUTS "b = input 2 : f32[16]@cuda0\n y = matmul(x, w, b) gelu" ROWS OUTPUT("y"), 1, 0, BIAS | GELU,
         1},
        {INPUTS "y = matmul(x, w, x) times 0.5" ROWS OUTPUT("y"), 0.5F, 1, 0, 1},
        // The siblings' operands and results lie in the same order, whatever the allocator does.
        {INPUTS "v = input 2 : f32[2, 16, 16]@cuda0\n k = view(v) [0, i1, i2] : f32[1, 16, 16]@cuda0\n"
                "q = view(v) [1, i1, i2] : f32[1, 16, 16]@cuda0\n m = matmul(x, k)" ROWS
                "n = matmul(x, q)" ROWS "y = mul(m, n)\n" OUTPUT("y"),
         1, 0, 0, 2},
    };
    for (size_t n = 0; n < FW_COUNT(cases); n++) {
        reset_mock(90, 13000);
        CHECK(run_on_mock(new_mock_host(context, compile_for_mock(context, cases[n].text, 0)), 8, 1) ==
              FW_OK);
        CHECK(mock()->last_matmul.alpha == cases[n].alpha && mock()->last_matmul.beta == cases[n].beta);
        CHECK(mock()->last_matmul.epilogue == cases[n].epilogue &&
              mock()->last_matmul.batch == cases[n].batch);
    }
}

TEST(every_call_of_a_plan_over_two_gpus_has_its_context) {
    reset_mock(90, 13000);
    mock()->library_workspace = 1024;
    pair hosts = new_pair(context, TWO_GPUS);
    check_runs(&hosts, 12);
    int before = mock()->graph_launches;
    check_runs(&hosts, 1);
    CHECK(mock()->graph_launches == before + 3);
}

typedef struct {
    mock_host *replayed, *plain;
    int wrong, replays;
} worker;

static void *serve(void *state) {
    worker *w = state;
    for (uint64_t n = 0; n < 200; n++) {
        int64_t size = 2 + (int64_t)n % 3;
        w->wrong += run_on_mock(w->replayed, size, 1000 * n) || run_on_mock(w->plain, size, 1000 * n) ||
                    w->replayed->result != w->plain->result;
        w->replays += w->replayed->host.has_replayed;
    }
    return NULL;
}

TEST(threads_share_a_program_and_its_graphs) {
    enum { THREADS = 4 };
    reset_mock(90, 13000);
    const fw_program *program = compile_for_mock(context, LAYERS, 0);
    worker workers[THREADS];
    fw_thread threads[THREADS];
    for (int n = 0; n < THREADS; n++) {
        workers[n] =
            (worker){.replayed = new_mock_host(context, program), .plain = new_mock_host(context, program)};
        workers[n].replayed->stream = n;
    }
    fw_replays *replays = new_replays(context, workers[0].replayed);
    for (int n = 0; n < THREADS; n++) {
        workers[n].replayed->host.replays = replays;
        CHECK(fw_thread_start(&threads[n], serve, &workers[n], NULL));
    }
    for (int n = 0; n < THREADS; n++) {
        fw_thread_join(threads[n]);
    }
    for (int n = 0; n < THREADS; n++) {
        CHECK(workers[n].wrong == 0 && workers[n].replays > 150);
    }
    CHECK_THAT(!*mock()->complaint, "%s", mock()->complaint);
}

static bool writes(mock_host *host, uint64_t index, fw_status expected) {
    CHECK(run_on_mock(host, 0, index) == expected);
    return *mock_input(host, 1) != index + 1;
}

typedef struct {
    mock_host *host;
    fw_status status;
} other_run;

static void *run_elsewhere(void *state) {
    other_run *run = state;
    run->status = run_on_mock(run->host, 0, 1);
    return NULL;
}

TEST(a_fault_in_the_callers_graph_stops_only_its_own_write_and_goes_to_the_thread_that_captured) {
    reset_mock(90, 13000);
    mock_host *host = new_mock_host(context, compile_for_mock(context, WRITE, 0));
    new_replays(context, host);
    CHECK(writes(host, 1, FW_OK) && !writes(host, MOCK_BAD_INDEX, FW_ERROR_INDEX) && writes(host, 1, FW_OK));
    mock_begin_capture(mock_stream(0, 0));
    CHECK(!writes(host, 1, FW_OK));
    void *graph = mock_end_capture(mock_stream(0, 0));
    for (int n = 0; n < 3; n++) {
        *mock_input(host, 0) = n == 1 ? MOCK_BAD_INDEX : 1;
        *mock_input(host, 1) = 0;
        mock_run_graph(graph);
        CHECK((*mock_input(host, 1) == 0) == (n == 1));
    }
    mock_free_graph(graph);
    fw_thread other;
    other_run run = {host, FW_ERROR_INTERNAL};
    CHECK(fw_thread_start(&other, run_elsewhere, &run, NULL));
    fw_thread_join(other);
    CHECK(run.status == FW_OK);
    CHECK(!writes(host, 1, FW_ERROR_INDEX) && writes(host, 1, FW_OK));
    CHECK_THAT(!*mock()->complaint, "%s", mock()->complaint);
}

TEST(a_fault_that_comes_late_is_raised_only_on_its_own_stream) {
    reset_mock(90, 13000);
    const fw_program *program = compile_for_mock(context, WRITE, 0);
    mock_host *hosts[] = {new_mock_host(context, program), new_mock_host(context, program)};
    hosts[1]->stream = 1;
    mock_stall(mock_stream(0, 0));
    CHECK(!writes(hosts[0], MOCK_BAD_INDEX, FW_OK));
    void *waiting = mock_end_capture(mock_stream(0, 0));
    mock_run_graph(waiting);
    mock_free_graph(waiting);
    CHECK(writes(hosts[1], 1, FW_OK));
    CHECK(!writes(hosts[0], 1, FW_ERROR_INDEX) && writes(hosts[0], 1, FW_OK));
    CHECK_THAT(!*mock()->complaint, "%s", mock()->complaint);
}

static void compile_layers(void *context) {
    compile_for_mock(context, LAYERS, 0);
}

TEST(a_kernel_that_does_not_compile_is_replaced_by_its_plainest_form) {
    reset_mock(90, 13000);
    mock()->uncompilable = "typedef i32 address";
    pair hosts = new_pair(context, OWN_KERNELS);
    check_runs(&hosts, 5);
    CHECK(strstr(fw_program_describe(hosts.plain->program)->warning, "NVRTC could not compile"));

    fw_error reason = {0};
    mock()->uncompilable = "sinf";
    CHECK(!fw_attempt(context, compile_layers, context, FW_ERROR_UNAVAILABLE, &reason));
}

TEST(code_is_made_for_an_architecture_that_the_gpu_runs) {
    static const struct {
        int gpu, limit;
        const char *chosen;
    } cases[] = {{103, 0, "100"}, {101, 0, "101"}, {121, 0, "120"}, {90, 0, "90a"},
                 {90, 75, "75"},  {120, 90, "90"}, {80, 86, "80"}};
    for (size_t n = 0; n < FW_COUNT(cases); n++) {
        reset_mock(cases[n].gpu, 13000);
        compile_for_mock(context, LAYERS, cases[n].limit);
        CHECK(strcmp(strchr(mock()->architecture_option, '_') + 1, cases[n].chosen) == 0);
    }
}

static const char ATTENDS[] =
    "symbol s0 >= 1 hint 4\n argument 0\n bind s0 = value(0)\n x = input 1 : f32[1, 1, s0, 8]\n"
    "a = attention(x, x, x) scale 1 : f32[1, 1, s0, 8]\n p = pin(a) number 1\n output p\n";

static fw_model *load_on_mock(fw_context *context, const char *graph, const char *interface,
                              const char *device) {
    const char *path = fw_format(context, "%s/model.fw", temporary_folder(context));
    fw_artifact artifact = fw_artifact_parse(context, graph, interface, 0);
    fw_artifact_write(&artifact, &(fw_bytes){(uint8_t[16]){0}, 16}, 1, path);
    fw_load_options options = {.device = device, .nvrtc_path = MOCK_PATH, .cublaslt_path = MOCK_PATH};
    fw_model *model = fw_model_load(path, &options, NULL);
    CHECK(model);
    return model;
}

TEST(a_loaded_model_compiles_a_variant_for_sizes_that_its_program_does_not_suit) {
    reset_mock(90, 13000);
    fw_model *model = load_on_mock(context, ATTENDS, "input \"x\"\noutput \"y\"\n", "cuda");
    fw_instance *instance = fw_instance_new(model, NULL);
    float data[40 * 8] = {0};
    static const struct {
        int64_t queries;
        uint32_t programs;
        bool is_decomposed;
    } runs[] = {{16, 1, false}, {17, 2, true}, {3, 2, false}, {40, 2, true}};
    for (size_t n = 0; n < FW_COUNT(runs); n++) {
        fw_ndarray input = {fw_model_input(model, 0)->type, 4, {1, 1, runs[n].queries, 8}, data};
        fw_ndarray output;
        mock()->last_matmul.alpha = 0;
        CHECK(fw_instance_run(instance, &input, 1, &output, 1, NULL));
        CHECK(model->programs->count == runs[n].programs);
        CHECK((mock()->last_matmul.alpha != 0) == runs[n].is_decomposed);
    }
    fw_instance_free(instance);
    fw_model_free(model);
    CHECK(!*mock()->complaint && !mock()->allocations);
}

// A step of a loop reads a growing part of input 3, and carries input 2 on to the next. The stand-in cannot
// compute a report, so no kernel writes input 1, and the test does.
#define LOOP_INPUTS                                                                                 \
    "symbol s0 >= 2 hint 8\n argument 0\n bind s0 = value(0)\n report = input 1 : i64[2]@cuda0\n"   \
    "q = input 2" FIXED "c = input 3 : f32[1, 64, 16]@cuda0\n w = input 4 : f32[1, 16, 16]@cuda0\n" \
    "i = input 5 : i64[1]@cuda0\n"
#define LOOP_START                                                                      \
    THREE("q", "a", FIXED)                                                              \
    "v = view(c) [0, i1, i2]" ROWS "s = reduce add(v) over [1] : f32[1, 1, 16]@cuda0\n" \
    "t = view(s) [0, 0, i2]" FIXED "u = add(t, a)\n"
#define FAR " : f32[1, 4, 16]@cuda1\n"

static const char LOOP[] = LOOP_INPUTS LOOP_START THREE("u", "b", FIXED) "update 2 = b\n";
static const char LOOP_WITH_CHECK[] =
    LOOP_INPUTS LOOP_START THREE("u", "b", FIXED) "eight = constant 8 : i64[1]@cuda0\n ok = lt(i, eight) : "
                                                  "bool[1]@cuda0\n j = check(ok, i) fault 1\n"
                                                  "f = cast(j) : f32[1]@cuda0\n g = view(f) [0]" FIXED
                                                  "h = add(b, g)\n update 2 = h\n";
static const char LOOP_ON_TWO_GPUS[] =
    LOOP_INPUTS "z = input 6 : f32[1, 16, 16]@cuda1\n" LOOP_START "far = transfer(u)" FAR
                "m = matmul(far, z)" FAR "n = cos(m)\n k = matmul(n, z)" FAR "l = cos(k)\n"
                "back = transfer(l)" FIXED THREE("back", "b", FIXED) "update 2 = b\n";

enum { ITERATIONS = 24, REPORT = 1, CARRIED = 2, INDEX = 5, NEVER = 1000 };

typedef struct {
    fw_repetition loop;
    mock_host *host;
    fw_object inputs[7];
    int64_t lengths[ITERATIONS], reports[ITERATIONS][2];
    uint32_t last, faulty, refused; // The iterations that report the end, meet a bad index, and are refused.
    uint32_t told;
} mock_loop;

static bool prepare_iteration(fw_repetition *loop) {
    const mock_loop *l = (mock_loop *)loop;
    int64_t report[] = {loop->started >= l->last, loop->started};
    memcpy(l->inputs[REPORT].data, report, sizeof report);
    *(uint64_t *)l->inputs[INDEX].data = loop->started == l->faulty ? MOCK_BAD_INDEX : 1;
    return true;
}

static bool tell_iteration(fw_repetition *loop, uint32_t iteration) {
    mock_loop *l = (mock_loop *)loop;
    CHECK(iteration == l->told++ && l->reports[iteration][1] == iteration);
    return iteration != l->refused;
}

static mock_loop *new_loop(fw_context *context, const char *text, bool has_graphs) {
    const fw_program *program = compile_for_mock(context, text, 0);
    const fw_graph *graph = fw_program_describe(program)->graph;
    mock_loop *l = FW_NEW(context, mock_loop, 1);
    *l = (mock_loop){.loop = {.count = ITERATIONS,
                              .integers = l->lengths,
                              .width = 1,
                              .report = REPORT,
                              .report_length = 2,
                              .reports = l->reports[0],
                              .runs_ahead = true,
                              .prepare = prepare_iteration,
                              .tell = tell_iteration},
                     .host = new_mock_host(context, program),
                     .last = NEVER,
                     .faulty = NEVER,
                     .refused = NEVER};
    if (has_graphs) {
        new_replays(context, l->host);
    }
    for (uint32_t n = 0; n < graph->inputs.count; n++) { // The host measures an integer as a tensor's size.
        fw_device device = n ? fw_node_of(graph, graph->inputs.at[n].value)->device : 1;
        l->host->host.lease(&l->host->host, device, n ? 4096 : 2, &l->inputs[n]);
        *(uint64_t *)l->inputs[n].data = n;
    }
    for (int n = 0; n < ITERATIONS; n++) {
        l->lengths[n] = 2 + n;
    }
    return l;
}

static fw_status repeat(mock_loop *l) {
    fw_error error = {0};
    l->told = 0;
    bool is_done = fw_program_repeat(l->host->program, &l->host->host, l->inputs, &l->loop, &error);
    CHECK(is_done == (error.status == FW_OK) && l->told == l->loop.reported);
    CHECK_THAT(!*mock()->complaint, "%s", mock()->complaint);
    CHECK(!mock_current_context() && !mock()->events);
    return error.status;
}

static uint64_t carried(const mock_loop *l) {
    return *(const uint64_t *)l->inputs[CARRIED].data;
}

TEST(a_loop_of_graphs_does_what_single_runs_do_on_one_gpu_or_two) {
    const char *texts[] = {LOOP, LOOP_ON_TWO_GPUS};
    for (size_t n = 0; n < FW_COUNT(texts); n++) {
        reset_mock(90, 13000);
        mock_loop *whole = new_loop(context, texts[n], true);
        mock_loop *single = new_loop(context, texts[n], false);
        CHECK(repeat(whole) == FW_OK && whole->told == ITERATIONS &&
              mock()->graph_launches >= ITERATIONS - 2);
        single->loop.count = 1;
        for (int iteration = 0; iteration < ITERATIONS; iteration++) {
            CHECK(carried(single) != carried(whole));
            single->loop.integers = &single->lengths[iteration];
            CHECK(repeat(single) == FW_OK);
        }
        CHECK(carried(single) == carried(whole));
    }
}

TEST(a_loop_that_runs_ahead_leaves_the_gpu_idle_only_after_its_last_step) {
    reset_mock(90, 13000);
    mock_loop *l = new_loop(context, LOOP, true);
    CHECK(repeat(l) == FW_OK);
    for (int runs_ahead = 0; runs_ahead < 2; runs_ahead++) {
        l->loop.runs_ahead = runs_ahead;
        mock()->idle_waits = mock()->launches = mock()->graph_launches = 0;
        CHECK(repeat(l) == FW_OK && mock()->graph_launches == ITERATIONS && mock()->launches == 0);
        CHECK(mock()->idle_waits == (runs_ahead ? 1 : ITERATIONS) && mock()->builds == 1);
    }
}

TEST(a_loop_ends_at_a_report_or_a_refusal_with_at_most_one_step_too_many) {
    reset_mock(90, 13000);
    mock_loop *l = new_loop(context, LOOP, true);
    for (uint32_t runs_ahead = 0; runs_ahead < 2; runs_ahead++) {
        for (uint32_t last = 0; last < ITERATIONS; last++) {
            uint32_t started = FW_MIN(last + 1 + runs_ahead, ITERATIONS);
            l->loop.runs_ahead = runs_ahead;
            l->last = last, l->refused = NEVER;
            CHECK(repeat(l) == FW_OK && l->told == last + 1 && l->loop.started == started);
            l->last = NEVER, l->refused = last;
            CHECK(repeat(l) == FW_ERROR_HOST && l->told == last + 1 && l->loop.started == started);
        }
    }
}

TEST(a_fault_ends_a_loop_before_its_report_is_told_and_is_not_left_for_the_next) {
    reset_mock(90, 13000);
    mock_loop *l = new_loop(context, LOOP_WITH_CHECK, true);
    for (uint32_t faulty = 0; faulty < ITERATIONS; faulty++) {
        l->faulty = faulty;
        CHECK(repeat(l) == FW_ERROR_INDEX && l->told <= faulty && l->loop.started <= faulty + 2);
        l->faulty = NEVER;
        CHECK(repeat(l) == FW_OK && l->told == ITERATIONS);
    }
}

static void repeat_while_one_call_fails(void *context) {
    mock_loop *loops[] = {new_loop(context, LOOP, true), new_loop(context, LOOP, false)};
    for (size_t n = 0; n < FW_COUNT(loops); n++) {
        loops[n]->last = 6;
        CHECK(repeat(loops[n]) == FW_OK);
    }
    CHECK(carried(loops[0]) == carried(loops[1]));
}

TEST(any_call_on_the_graph_of_a_loop_may_fail_and_nothing_is_wrong_or_leaks) {
    bool has_failed = true;
    for (int call = 1; has_failed; call++) {
        reset_mock(90, 13000);
        mock()->failing_call = call;
        fw_context *own = fw_context_new();
        CHECK(fw_guard(own, repeat_while_one_call_fails, own));
        fw_context_free(own);
        has_failed = !mock()->failing_call;
        CHECK(mock()->graphs == 0 && mock()->allocations == 0 && (has_failed || call > 25));
    }
}

// Its report stays zero, so it always chooses token 0. It sums as many rows of its state as there are tokens.
#define SQUARE " : f32[1, 16, 16]\n"
// It has only kernels of Fatwood's own, since an emulator's thread would forbid capturing a library's.
#define MIXED(from, to, dim, index, sizes)                                                               \
    "m" to " = mul(" from ", w)\n r" to " = reduce add(m" to ") over [" dim "] : f32[1, " sizes "]\n" to \
    " = view(r" to ") " index SQUARE
static const char GENERATOR[] =
    "symbol s0 >= 1 hint 8\n symbol s1 >= 1 hint 4\n argument 0\n argument 1\n bind s0 = value(0)\n"
    "bind s1 = value(1)\n tokens = input 2 : i64[3000]\n report = input 3 : i64[2]\n seed = input 4 : "
    "i64[1]\n"
    "position = input 5 : bool[s0, 0]\n count = input 6 : bool[s1, 0]\n vocabulary = input 7 : bool[9, 0]\n"
    "w = input 8" SQUARE "c = input 9 : f32[3000, 16]\n"
    "v = view(c) [i1, i2] : f32[1, s0 + s1 - 1, 16]\n s = reduce add(v) over [1] : f32[1, 1, 16]\n"
    "t = view(s) [0, 0, i2]" SQUARE MIXED("t", "a", "2", "[0, i1, 0]", "16, 1")
        MIXED("a", "b", "1", "[0, 0, i2]", "1, 16") MIXED("b", "d", "2", "[0, i1, 0]", "16, 1")
            MIXED("d", "e", "1", "[0, 0, i2]", "1, 16") "update 8 = e\n";
#define GENERATOR_ROLES                                                                         \
    "input \"tokens\"\ninput \"report\"\ninput \"seed\"\ninput \"position\"\ninput \"count\"\n" \
    "input \"vocabulary\"\nstate \"w\"\nstate \"c\"\n"

typedef struct {
    int count, most;
    bool had_context;
} listener;

static bool count_token(void *state, int64_t token) {
    listener *heard = state;
    heard->had_context |= mock_current_context() != NULL;
    return token == 0 && ++heard->count != heard->most;
}

static int generate_on_mock(fw_instance *instance, size_t prompt_length, int most, fw_status expected) {
    static const int64_t prompt[3000] = {0};
    listener heard = {.most = most};
    fw_generation asked = {prompt, prompt_length, .on_token = count_token, .state = &heard};
    fw_error error;
    CHECK(fw_instance_generate(instance, &asked, &error) == (expected == FW_OK));
    CHECK_THAT(error.status == expected, "%s", error.message);
    CHECK_THAT(!*mock()->complaint, "%s", mock()->complaint);
    CHECK(!heard.had_context && !mock_current_context() && !mock()->events);
    return heard.count;
}

TEST(a_loaded_generator_runs_ahead_of_its_callback_on_either_gpu) {
    const char *devices[] = {"cuda:0", "cuda:1"};
    for (size_t n = 0; n < FW_COUNT(devices); n++) {
        reset_mock(90, 13000);
        fw_model *model = load_on_mock(context, GENERATOR, GENERATOR_ROLES, devices[n]);
        fw_instance *instance = fw_instance_new(model, NULL);
        CHECK(generate_on_mock(instance, 700, 0, FW_OK) == 2300);
        CHECK(generate_on_mock(instance, 5, 1, FW_OK) == 1 && generate_on_mock(instance, 5, 9, FW_OK) == 9);
        mock()->idle_waits = mock()->graph_launches = 0;
        CHECK(generate_on_mock(instance, 2900, 0, FW_OK) == 100);
        CHECK(mock()->idle_waits == 1 && mock()->graph_launches >= 99);
        fw_instance_free(instance);
        fw_model_free(model);
        CHECK(!mock()->allocations && !mock()->graphs);
    }
}

TEST(a_generator_is_held_to_its_conditions_at_every_step) {
    reset_mock(90, 13000);
    fw_model *model =
        load_on_mock(context, GENERATOR, GENERATOR_ROLES "require mod(s0, 20) - 1 \"luck\"\n", "cuda");
    fw_instance *instance = fw_instance_new(model, NULL);
    int count = generate_on_mock(instance, 5, 0, FW_ERROR_INVALID);
    CHECK(count == 14); // Position 20 is refused while the step at 19 is under way.
    CHECK(generate_on_mock(instance, 21, 5, FW_OK) == 5);
    fw_instance_free(instance);
    fw_model_free(model);
    CHECK(!mock()->allocations && !mock()->graphs);
}

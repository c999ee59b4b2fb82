// The runtime on the stand-in driver: graphs, contexts, faults, and kernels that cannot be compiled.
#include "artifact/model.h"
#include "check.h"
#include "cuda/routines/cublas.h"
#include "mock/host.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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
    pthread_t threads[THREADS];
    for (int n = 0; n < THREADS; n++) {
        workers[n] =
            (worker){.replayed = new_mock_host(context, program), .plain = new_mock_host(context, program)};
        workers[n].replayed->stream = n;
    }
    fw_replays *replays = new_replays(context, workers[0].replayed);
    for (int n = 0; n < THREADS; n++) {
        workers[n].replayed->host.replays = replays;
        CHECK(pthread_create(&threads[n], NULL, serve, &workers[n]) == 0);
    }
    for (int n = 0; n < THREADS; n++) {
        pthread_join(threads[n], NULL);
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

static void *run_elsewhere(void *host) {
    return run_on_mock(host, 0, 1) == FW_OK ? host : NULL;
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
    pthread_t other;
    void *outcome = NULL;
    CHECK(!pthread_create(&other, NULL, run_elsewhere, host) && !pthread_join(other, &outcome) && outcome);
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

TEST(a_loaded_model_compiles_a_variant_for_sizes_that_its_program_does_not_suit) {
    reset_mock(90, 13000);
    char path[] = "/tmp/fatwood-XXXXXX";
    CHECK(close(mkstemp(path)) == 0);
    fw_artifact artifact = fw_artifact_parse(context, ATTENDS, "input \"x\"\noutput \"y\"\n", 0);
    fw_artifact_write(&artifact, &(fw_bytes){(uint8_t[16]){0}, 16}, 1, path);
    fw_load_options options = {.device = "cuda", .nvrtc_path = MOCK_PATH, .cublaslt_path = MOCK_PATH};
    fw_model *model = fw_model_load(path, &options, NULL);
    unlink(path);
    CHECK(model);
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

// The dependencies between steps, and the verifier of plans, which must reject each kind of corrupted one.
#include "check.h"
#include "graph/text.h"
#include "host.h"
#include "random_graph.h"
#include "runtime/compiled.h"

#include <string.h>

#define SQUARE " : f32[1, 8, 8]\n"
static const char LAYERS[] = "x = input 0" SQUARE "state = input 1" SQUARE "m = matmul(x, x)" SQUARE
                             "a = tanh(m)\n b = matmul(a, x)" SQUARE "c = matmul(b, a)" SQUARE
                             "d = matmul(c, x)" SQUARE "g = call(state) id 0 effects guard\n"
                             "e = sin(d)\n p = pin(e) number 1\n output p\n u = cos(d)\n update 1 = u\n";

static const char STEPS[] =
    "step 0: matmul [1, 8, 8] with kernel 0 fw_tanh [64] on b5 b4, reads b0, writes b5 b4, stores b4 over "
    "b5\n"
    "step 1: matmul [1, 8, 8], reads b4 b0, writes b6, after 0\n"
    "step 2: matmul [1, 8, 8], reads b6 b4, writes b7, after 0 1\n"
    "step 3: matmul [1, 8, 8], reads b7 b0, writes b8, after 1 2\n"
    "step 4: call [], reads b1, after 3\n"
    "step 5: kernel 1 fw_sin_cos [64] on b8 b2 b1, reads b8, writes b2 b1, after 3 4\n";

enum { FUSED, SECOND, THIRD, FOURTH, GUARD, LAST }; // Steps.
enum { STATE = 1, OUTPUT = 2 };                     // Buffers.

static fw_plan *plan_of(fw_graph *graph, trial how) {
    return (fw_plan *)compile_graph(graph, how)->plan;
}

static fw_step *step(fw_plan *plan, int number) {
    return &plan->steps.at[number];
}

static uint32_t result_of(fw_plan *plan, int number) {
    return FW_LAST(step(plan, number)->writes);
}

static void take_out(fw_ids *ids, uint32_t id) {
    uint32_t position = fw_ids_find(ids, id);
    CHECK(position != FW_NONE);
    ids->at[position] = ids->at[--ids->count];
}

static void put_in(fw_plan *plan, fw_ids *ids, uint32_t id) {
    FW_PUSH(plan->schedule->context, *ids, id);
}

static void swap_steps(fw_plan *plan, int first, int second) {
    fw_step kept = *step(plan, first);
    *step(plan, first) = *step(plan, second);
    *step(plan, second) = kept;
}

static void run_a_reader_first(fw_plan *plan) {
    swap_steps(plan, SECOND, THIRD);
}

static void read_what_is_only_made(fw_plan *plan) {
    take_out(&step(plan, SECOND)->allocated, result_of(plan, SECOND));
    put_in(plan, &step(plan, THIRD)->allocated, result_of(plan, SECOND));
    swap_steps(plan, SECOND, THIRD);
}

static void release_too_early(fw_plan *plan) {
    put_in(plan, &step(plan, SECOND)->freed, result_of(plan, FUSED));
}

static void forget_to_make(fw_plan *plan) {
    step(plan, THIRD)->allocated.count = 0;
}

static void make_twice(fw_plan *plan) {
    put_in(plan, &step(plan, THIRD)->allocated, result_of(plan, SECOND));
}

static void share_a_live_slot(fw_plan *plan) {
    plan->buffer_slots[result_of(plan, SECOND)] = plan->buffer_slots[result_of(plan, FUSED)];
}

static void overwrite_undeclared(fw_plan *plan) {
    plan->overwritten[result_of(plan, FUSED)] = FW_NONE;
}

static void overwrite_what_is_needed(fw_plan *plan) {
    share_a_live_slot(plan);
    plan->overwritten[result_of(plan, SECOND)] = result_of(plan, FUSED);
}

static void overwrite_in_a_matmul(fw_plan *plan) {
    plan->buffer_slots[result_of(plan, THIRD)] = plan->buffer_slots[result_of(plan, SECOND)];
    plan->overwritten[result_of(plan, THIRD)] = result_of(plan, SECOND);
}

static void shrink_a_slot(fw_plan *plan) {
    plan->slots.at[plan->buffer_slots[result_of(plan, SECOND)]].bytes.count = 0;
}

static void put_an_output_in_a_slot(fw_plan *plan) {
    plan->buffer_slots[OUTPUT] = 0;
}

static void run_on_another_device(fw_plan *plan) {
    step(plan, THIRD)->device = fw_plan_device_of(plan, 1);
}

static void move_a_slot_to_another_device(fw_plan *plan) {
    plan->slots.at[plan->buffer_slots[result_of(plan, SECOND)]].device = fw_plan_device_of(plan, 1);
}

static void write_before_the_guard(fw_plan *plan) {
    step(plan, LAST)->after = step(plan, GUARD)->after;
    take_out(&step(plan, LAST)->freed, STATE);
    swap_steps(plan, GUARD, LAST);
    put_in(plan, &step(plan, LAST)->after, GUARD);
}

static void hide_a_read(fw_plan *plan) {
    take_out(&step(plan, THIRD)->reads, result_of(plan, SECOND));
}

static void hide_a_write(fw_plan *plan) {
    take_out(&step(plan, LAST)->writes, OUTPUT);
}

static void skip_the_writer(fw_plan *plan) {
    take_out(&step(plan, THIRD)->after, SECOND);
}

static void skip_the_last_reader(fw_plan *plan) {
    take_out(&step(plan, LAST)->after, GUARD);
}

static void wait_for_a_later_step(fw_plan *plan) {
    put_in(plan, &step(plan, SECOND)->after, THIRD);
}

static void drop_the_last_step(fw_plan *plan) {
    plan->steps.count--;
}

static void leave_an_output_unwritten(fw_plan *plan) {
    drop_the_last_step(plan);
    put_in(plan, &plan->unwritten, OUTPUT);
}

static void release_an_output(fw_plan *plan) {
    put_in(plan, &step(plan, LAST)->freed, OUTPUT);
}

static void verify(void *plan) {
    fw_plan_verify(plan);
}

TEST(each_corrupted_plan_is_rejected_with_its_reason) {
    static const struct {
        void (*corrupt)(fw_plan *plan);
        const char *message;
    } cases[] = {
        {run_a_reader_first, "step 1 of the plan reads b6 before it is made"},
        {read_what_is_only_made, "step 1 of the plan reads b6 before any step has written it"},
        {release_too_early, "step 2 of the plan reads b4 after it is released"},
        {forget_to_make, "step 2 of the plan writes b7 before it is made"},
        {make_twice, "step 2 of the plan makes b6, which was made before"},
        {share_a_live_slot, "step 1 of the plan puts b6 in slot 0 while b4 is live there"},
        {overwrite_undeclared, "step 0 of the plan puts b5 in slot 0 while b4 is live there"},
        {overwrite_what_is_needed, "step 1 of the plan stores b6 over b4, which is needed later"},
        {overwrite_in_a_matmul, "step 2 of the plan stores b7 over b6, but not in a pointwise kernel"},
        {shrink_a_slot, "step 1 of the plan puts b6 in slot 1, which may be too small for it"},
        {put_an_output_in_a_slot,
         "step 5 of the plan puts b2 in slot 0, although the host needs it as a tensor"},
        {run_on_another_device, "step 2 of the plan runs on device 1, but b7 is on device 0"},
        {move_a_slot_to_another_device, "step 1 of the plan puts b6 in slot 1, which is on another device"},
        {write_before_the_guard, "step 5 of the plan is a guard, but step 4 has written to an input by then"},
        {hide_a_read, "step 2 of the plan reads b6, but does not list it"},
        {hide_a_write, "step 5 of the plan writes b2, but does not list it"},
        {skip_the_writer,
         "step 2 of the plan does not wait for step 1, which uses the memory of b6 before it"},
        {skip_the_last_reader,
         "step 5 of the plan does not wait for step 4, which uses the memory of b1 before it"},
        {wait_for_a_later_step, "step 1 of the plan waits for step 2, which is not an earlier one"},
        {drop_the_last_step, "output 0 of the plan is b2, which no step makes"},
        {leave_an_output_unwritten, "output 0 of the plan is b2, which no step writes"},
        {release_an_output, "output 0 of the plan is b2, which a step has released"},
    };
    for (size_t n = 0; n < FW_COUNT(cases); n++) {
        fw_error error = {0};
        fw_plan *plan = plan_of(fw_graph_parse(context, LAYERS), (trial){0});
        cases[n].corrupt(plan);
        CHECK_THAT(!fw_attempt(context, verify, plan, FW_ERROR_INVALID, &error), "case %zu passed", n);
        CHECK_THAT(strstr(error.message, cases[n].message), "case %zu: %s", n, error.message);
    }
}

TEST(the_dump_shows_what_each_step_uses_and_waits_for) {
    fw_text text = {.context = context};
    fw_plan_print(&text, plan_of(fw_graph_parse(context, LAYERS), (trial){0}));
    const char *steps = strstr(fw_text_string(&text), "step 0");
    CHECK_THAT(strcmp(steps, STEPS) == 0, "%s", steps);
}

TEST(a_step_waits_for_a_call_that_may_raise_although_they_share_no_memory) {
    fw_error error = {0};
    fw_plan *plan = plan_of(
        fw_graph_parse(context, "x = input 0" SQUARE
                                "c = call(x) id 0 effects\n y = sin(x)\n p = pin(y) number 1\n output p\n"),
        (trial){0});
    take_out(&step(plan, 1)->after, 0);
    CHECK(!fw_attempt(context, verify, plan, FW_ERROR_INVALID, &error));
    CHECK_THAT(strstr(error.message, "step 1 of the plan does not wait for step 0, which may raise"), "%s",
               error.message);
}

static bool is_ready(const fw_step *waiting, const bool *has_run) {
    for (uint32_t n = 0; n < waiting->after.count; n++) {
        if (!has_run[waiting->after.at[n]]) {
            return false;
        }
    }
    return true;
}

// Runs the latest step that is ready each time, which strays furthest from the plan's own order. Buffers keep
// their slots, but are all made at the start and released at the end.
static void reorder(fw_context *context, fw_plan *plan) {
    uint32_t count = plan->steps.count;
    fw_step *steps = fw_duplicate(context, plan->steps.at, count, sizeof *steps);
    bool *has_run = FW_NEW(context, bool, count);
    fw_ids allocated = {0};
    for (uint32_t n = 0; n < count; n++) {
        uint32_t next = count - 1;
        while (has_run[next] || !is_ready(&steps[next], has_run)) {
            next--;
        }
        has_run[next] = true;
        for (uint32_t i = 0; i < steps[next].allocated.count; i++) {
            FW_PUSH(context, allocated, steps[next].allocated.at[i]);
        }
        plan->steps.at[n] = steps[next];
        plan->steps.at[n].allocated = plan->steps.at[n].freed = (fw_ids){0};
        plan->steps.at[0].allocated = allocated;
    }
}

static void survives_reordering(fw_context *context, uint64_t seed) {
    fw_graph *graph = random_graph(context, seed, true);
    trial how = {.draw = draw_whole, .seed = seed, .disabled = seed % 2 ? "fuse,inline" : NULL};
    const fw_program *program = compile_graph(graph, how);
    reorder(context, (fw_plan *)program->plan);
    check_program(graph, program, how);
}

TEST(any_order_that_respects_the_dependencies_gives_the_same_results) {
    for_each_seed(600, survives_reordering);
}

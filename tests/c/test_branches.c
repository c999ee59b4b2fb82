// The branches of a graph must keep every order that the plan needs, whatever else they let overlap.
#include "check.h"
#include "graph/text.h"
#include "host.h"
#include "random_graph.h"
#include "runtime/branches.h"
#include "runtime/compiled.h"

static const fw_plan *plan_of_a_half(fw_graph *graph, const char *disabled) {
    fw_plan *plan = fw_duplicate(graph->context, compile_graph(graph, (trial){.disabled = disabled})->plan, 1,
                                 sizeof *plan);
    fw_schedule *schedule = fw_duplicate(graph->context, plan->schedule, 1, sizeof *schedule);
    fw_settings *settings = fw_duplicate(graph->context, schedule->settings, 1, sizeof *settings);
    settings->is_split = true;
    schedule->settings = settings;
    plan->schedule = schedule;
    return plan;
}

// Row n says which steps have ended when step n starts.
static bool *find_order(fw_context *context, const fw_branching *places, size_t count) {
    bool *has_ended = FW_NEW(context, bool, count *count);
    for (size_t n = 0; n < count; n++) {
        for (const uint32_t *awaited = places[n].awaited; awaited < places[n].awaited + places[n].count;
             awaited++) {
            CHECK(*awaited < n);
            for (size_t i = 0; i < n; i++) {
                has_ended[n * count + i] |= i == *awaited || has_ended[*awaited * count + i];
            }
        }
    }
    return has_ended;
}

static void keeps_the_order(fw_context *context, uint64_t seed) {
    const fw_plan *plan =
        plan_of_a_half(random_graph(context, seed, true), seed % 2 ? "fuse,inline,reuse" : "fuse,inline");
    uint32_t first = (uint32_t)random_between(&seed, 0, plan->steps.count / 2);
    size_t count = plan->steps.count - first;
    bool *runs_alone = FW_NEW(context, bool, count);
    for (size_t n = 0; n < count; n++) {
        runs_alone[n] = random_between(&seed, 0, 15) == 0;
    }
    const fw_branching *places = fw_assign_branches(context, plan, first, plan->steps.count, runs_alone);
    const bool *has_ended = find_order(context, places, count);
    for (size_t n = 0; n < count; n++) {
        CHECK(places[n].branch < fw_branch_count(plan));
        for (uint32_t i = 0; i < n; i++) {
            bool must_wait = runs_alone[n] || runs_alone[i] || places[n].branch == places[i].branch ||
                             fw_ids_find(&plan->steps.at[first + n].after, first + i) != FW_NONE;
            CHECK_THAT(!must_wait || has_ended[n * count + i], "step %zu may overtake step %u", n, i);
        }
    }
}

TEST(no_step_overtakes_one_that_it_needs_or_whose_scratch_memory_it_shares) {
    for_each_seed(100, keeps_the_order);
}

#define SQUARE " : f32[1, 8, 8]\n"

TEST(independent_steps_overlap_and_no_wait_is_implied_by_another) {
    fw_graph *graph =
        fw_graph_parse(context, "x = input 0" SQUARE "a = matmul(x, x)" SQUARE "b = matmul(a, x)" SQUARE
                                "c = matmul(x, a)" SQUARE "d = matmul(b, c)" SQUARE "e = matmul(d, a)" SQUARE
                                "p = pin(e) number 1\n output p\n");
    const fw_plan *plan = plan_of_a_half(graph, "reuse");
    CHECK(plan->steps.count == 5);
    const fw_branching *places = fw_assign_branches(context, plan, 0, 5, (bool[5]){0});
    CHECK(places[1].branch != places[2].branch && places[2].count == 1 && places[2].awaited[0] == 0);
    CHECK(places[3].count == 2);
    CHECK(places[4].count == 1 && places[4].awaited[0] == 3);
}

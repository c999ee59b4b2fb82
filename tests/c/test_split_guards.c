// Which guards move to a graph of their own.
#include "check.h"
#include "graph/text.h"
#include "passes/passes.h"

#define ON(device)                                                                                    \
    "x = input 0 : f32[1, 4, 4]" device "\n s = reduce add(x) over [1, 2] : f32[1, 1, 1]" device "\n" \
    "p = pin(s)\n"
#define GUARD "g = call(p) id 0 effects guard\n"
#define MATMUL "m = matmul(x, x) : f32[1, 4, 4]@cuda0\n"
#define DRAW "d = call() id 1 results 1 effects\n"
#define ASSERTION "a = call(p) id 2 effects\n"
#define OUTPUT "y = sin(x)\n o = pin(y) number 1\n output o\n update 0 = y\n"

// A bit for the id of each call that runs.
static uint32_t calls_of(const fw_graph *graph) {
    const bool *live = fw_graph_live(graph);
    uint32_t calls = 0;
    for (fw_value value = 0; value < graph->nodes.count; value++) {
        const fw_node *node = fw_node_of(graph, value);
        calls |= live[value] && node->op == FW_OP_CALL ? 1U << graph->calls.at[node->call].id : 0;
    }
    return calls;
}

TEST(early_guards_move_and_each_effect_still_happens_once) {
    const fw_graph *graph = fw_graph_parse(context, ON("@cuda0") ASSERTION GUARD MATMUL DRAW OUTPUT);
    fw_guarded split = fw_split_guards(graph, false);
    CHECK(split.guards && calls_of(split.guards) == (1 << 0 | 1 << 2));
    CHECK(!split.guards->outputs.count && !split.guards->updates.count);
    CHECK(calls_of(split.rest) == 1 << 1 && split.rest->outputs.count == 1 && split.rest->updates.count == 1);
    CHECK(calls_of(graph) == 7);
}

TEST(guards_stay_on_the_cpu_and_after_a_matmul_or_a_draw) {
    static const char *const texts[] = {ON("") GUARD OUTPUT, ON("@cuda0") MATMUL GUARD OUTPUT,
                                        ON("@cuda0") DRAW GUARD OUTPUT, ON("@cuda0") ASSERTION OUTPUT};
    for (size_t n = 0; n < FW_COUNT(texts); n++) {
        const fw_graph *graph = fw_graph_parse(context, texts[n]);
        fw_guarded split = fw_split_guards(graph, false);
        CHECK(!split.guards && split.rest == graph);
    }
}

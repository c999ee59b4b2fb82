// Which sums accumulate in f64. CONTRIBUTING.md shows this as the way to test a pass.
#include "check.h"
#include "graph/text.h"
#include "host.h"
#include "passes/rewrite.h"

#include <string.h>

#define SUM_OF(length) \
    "x = input 0 : f32[32, " #length "]\n s = reduce add(x) over [1] : f32[32, 1]\n p = pin(s)\n output p\n"

static bool is_widened(fw_context *context, const char *source) {
    fw_settings settings = {.traits = {&(fw_traits){0}}};
    fw_text text = {.context = context};
    fw_graph_print(&text, fw_rewrite(fw_graph_parse(context, source), fw_widen_sum, &settings));
    return strstr(fw_text_string(&text), "over [1] : f64[32, 1]");
}

TEST(only_a_long_sum_is_widened) {
    CHECK(is_widened(context, SUM_OF(8193)) && !is_widened(context, SUM_OF(8192)));
    check_graph_text(context, SUM_OF(8193), (trial){0});
}

// Finds a routine's implementation, through the CPU's column of the op table.
#include "cpu/routines/routines.h"

static const fw_cpu_implementation *const implementations[FW_OP_COUNT] = {
#define X(id, name, properties, cpu, cuda) FW_IF_##cpu([FW_OP_##id] = &fw_##name##_on_cpu, )
    FW_ROUTINES(X)
#undef X
};

bool fw_cpu_covers(const fw_traits *traits, const fw_graph *graph, const fw_node *node) {
    (void)traits;
    const fw_cpu_implementation *own = implementations[node->op];
    return own && (!own->covers || own->covers(graph, node));
}

bool fw_cpu_perform(const fw_simd *simd, const fw_routine *routine, const fw_array *arrays,
                    const fw_tile_hook *hook, fw_queue *queue) {
    return implementations[routine->op]->perform(simd, routine, arrays, hook, queue);
}

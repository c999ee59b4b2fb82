// Recognises the work that generated code does an element at a time, where ATen's kernels have loops made for
// the purpose. It is the guard against cliffs: passes/select.c gives ATen a large operator that holds any.
#include "cpu/choose.h"

// Dividing a position only splits a loop. Any other division, or a clamp, is arithmetic in every lane.
static bool is_irregular(const fw_atom *atom, void *algebra) {
    bool divides = atom->kind == FW_ATOM_DIV || atom->kind == FW_ATOM_MOD;
    const fw_atom *divided = divides ? fw_expr_atom(algebra, atom->left) : NULL;
    return atom->kind == FW_ATOM_VARIABLE ? atom->number >= FW_FIRST_INDIRECT
                                          : !divided || divided->kind != FW_ATOM_VARIABLE;
}

// Whether some loop of a view or a scatter steps through neighbours in `place`, for a whole vector.
static bool has_runs(const fw_traits *traits, fw_algebra *algebra, fw_expr place, fw_dims domain) {
    for (int dim = 0; dim < domain.rank; dim++) {
        fw_expr step = FW_NONE;
        fw_expr rest = FW_NONE;
        if (fw_expr_linear(algebra, place, (uint32_t)dim, &step, &rest) && step == FW_ONE &&
            fw_expr_hint(algebra, domain.at[dim]) >= traits->lanes &&
            !(fw_expr_variables(algebra, rest) >> FW_FIRST_INDIRECT)) {
            return true;
        }
    }
    return false;
}

bool fw_cpu_is_slow(const fw_traits *traits, const fw_graph *graph, const fw_node *node,
                    const fw_order *orders) {
    if (node->op != FW_OP_VIEW && node->op != FW_OP_SCATTER) {
        return node->op == FW_OP_LGAMMA; // It has no formula in math/.
    }
    fw_dims base = fw_shape_of(graph, node->operands[0]);
    const fw_order *order = &orders[node->operands[0]];
    int inner = base.rank - 1;
    while (inner >= 0 && base.at[order->at[inner]] == FW_ONE) {
        inner--;
    }
    fw_expr place = inner < 0 ? FW_ZERO : node->map.at[order->at[inner]];
    fw_dims domain = node->op == FW_OP_VIEW ? node->shape : fw_shape_of(graph, node->operands[1]);
    return fw_expr_find(graph->algebra, place, is_irregular, graph->algebra) &&
           !has_runs(traits, graph->algebra, place, domain);
}

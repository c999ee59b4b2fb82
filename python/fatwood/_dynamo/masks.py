"""Masks of attention that say nothing, or only that it is causal.

Libraries leave such a mask out in eager, but build it under Dynamo, where they may not look at its values.
PyTorch then picks a slower kernel, or none.
"""

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from fatwood import _pytorch
from fatwood._pytorch import eager
from fatwood._pytorch.values import hinted

CALL_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
MASK_PARAMETERS = frozenset(["attn_mask", "attn_bias"])
HIDING_BIAS = -65504.0  # For cuDNN, PyTorch turns False into this.


def move_row_masks_to_results(module: GraphModule) -> None:
    """In Dynamo's graph. No kernel takes a mask that is repeated along the keys. It can only zero rows."""
    is_changed = False
    for node in list(module.graph.nodes):
        if node.target is not torch.nn.functional.scaled_dot_product_attention:
            continue
        given = dict(zip(CALL_PARAMETERS, node.args, strict=False)) | node.kwargs
        mask = given.pop("attn_mask", None)
        if mask is None or given.get("is_causal") or not _is_the_same_for_each_key(mask):
            continue
        if not node.meta["example_value"].is_contiguous():
            continue
        with module.graph.inserting_before(node):
            unmasked = module.graph.call_function(node.target, (), given)
            rows = module.graph.call_method("narrow", (mask, -1, 0, 1))
            zeroed = module.graph.call_function(torch.where, (rows, unmasked, 0.0))
        unmasked.meta = node.meta.copy()
        node.op, node.target, node.args, node.kwargs = "call_method", "contiguous", (zeroed,), {}
        is_changed = True
    if is_changed:
        module.recompile()


def _is_the_same_for_each_key(mask: Node) -> bool:
    example = mask.meta.get("example_value")
    if example is None or example.dtype is not torch.bool or not example.dim():
        return False
    length, stride = hinted(example.shape[-1]), example.stride(-1)
    return isinstance(stride, int) and stride == 0 and bool(length)


def drop_constant_masks(module: GraphModule) -> None:
    """In a graph of ATen calls, where PyTorch has picked its kernels."""
    constant = _constant_nodes(module.graph)

    @functools.cache
    def is_causal(mask: Node) -> bool | None:
        with eager.outside_modes():
            return _is_causal(_evaluate(module, mask, constant))

    for node in module.graph.nodes:
        if node.op != "call_function" or "._scaled_dot_product_" not in str(node.target):
            continue
        names = [name for name, _ in _pytorch.describe_operator(node.target).parameters or ()]
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        for name in MASK_PARAMETERS.intersection(given):
            if given[name] in constant and not given.get("is_causal") and is_causal(given[name]) is not None:
                given |= {name: None, "is_causal": is_causal(given[name])}
                node.args = tuple(given.pop(name) for name in names[: len(node.args)])
                node.kwargs = given


def _is_pure(node: Node) -> bool:
    if node.op == "get_attr":
        return all("lift_fresh" in str(user.target) for user in node.users)
    called = _pytorch.describe_operator(node.target)
    return node.target is operator.getitem or (called.name.startswith("aten.") and not called.has_effects)


def _constant_nodes(graph: Graph) -> dict[Node, None]:
    """In the graph's order."""
    found: dict[Node, None] = {}
    for node in graph.nodes:
        if _is_pure(node) and all(operand in found for operand in node.all_input_nodes):
            found[node] = None
    return found


def _evaluate(module: GraphModule, wanted: Node, constant: dict[Node, None]) -> Any:
    needed = {wanted}
    for node in reversed(constant):
        needed.update(node.all_input_nodes if node in needed else ())
    interpreter = Interpreter(module, garbage_collect_values=False)
    for node in filter(needed.__contains__, constant):
        interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env[wanted]


def _is_causal(bias: torch.Tensor) -> bool | None:
    """False if it hides nothing, and None if it is neither. Kernels agree on "causal" only for a square."""
    distinct = bias[tuple(slice(None if stride else 1) for stride in bias.stride()[:-2])]
    if not distinct.any():
        return False
    if bias.dim() < 2 or bias.shape[-1] != bias.shape[-2]:
        return None
    is_later = torch.ones(bias.shape[-2:], dtype=torch.bool, device=bias.device).triu(1)
    return True if bool(torch.where(is_later, distinct <= HIDING_BIAS, distinct == 0).all()) else None

"""Results that share memory with each other.

The compiler works on values, and may merge equal results or copy a view. A caller can tell either by writing
to a result or by asking for its gradient, so these functions keep what eager would share, and no more.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fatwood import _pytorch
from fatwood._pytorch.values import flatten


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    is_of_a_tensor = bool(node.all_input_nodes)  # The conjugate of a number is no view.
    return is_of_a_tensor and callable(node.target) and _pytorch.describe_operator(node.target).is_view


def require_shared_memory(graph: Graph, output_count: int) -> None:
    """A view that the compiler cannot describe becomes a copy, which must not part two results."""
    results = flatten(_pytorch.output_node(graph).args[0])
    by_base: dict[Node, list[list[Node]]] = {}
    for result in results if output_count < 0 else results[:output_count]:
        views, root = [], result
        while isinstance(root, Node) and is_view(root):
            views.append(root)
            root = root.args[0]
        if isinstance(root, Node) and root.op != "placeholder":  # Both front ends make those views again.
            by_base.setdefault(root, []).append(views)
    for chains in by_base.values():
        for view in flatten(chains) if len(chains) > 1 else ():
            view.meta["must_share_memory"] = True


def made_distinct(results: list[Any], count: int) -> list[Any]:
    """Equal results come as one object, to which autograd could give only one of their gradients."""
    seen = set()
    for n, result in enumerate(results[:count]):
        if id(result) in seen and isinstance(result, torch.Tensor):
            results[n] = result.detach()
        seen.add(id(result))
    return results

"""Replaces `flex_attention` in Dynamo's graph, where it is one operator that holds graphs of its own."""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from fatwood import _pytorch
from fatwood._bridge.flex import attend
from fatwood._pytorch import flex


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_graph: Callable[..., Any],
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    score_tensors: tuple[Any, ...] = (),
    mask_tensors: tuple[Any, ...] = (),
    *,
    has_sums: bool,
) -> tuple[Tensor | None, ...]:
    """The arguments and results are the operator's, whose sums are usually in units of log 2."""
    mask = flex.unpack_block_mask(block_mask, lambda *point: block_mask[-1](*point, *mask_tensors))
    out, *sums = attend(
        query, key, value, lambda *point: score_graph(*point, *score_tensors), mask, scale, has_sums=has_sums
    )
    unit = 1 if options.get("BACKEND") == "FLASH" else math.log(2)
    return out, *(None if x is None else x / unit for x in sums)


def replace_flex_attention(module: GraphModule) -> None:
    for part in _pytorch.graph_modules(module):
        calls = [node for node in part.graph.nodes if flex.is_operator(node.target)]
        for node in calls:
            has_sums = any(
                user.target is not operator.getitem or (user.args[1] != 0 and user.users)
                for user in node.users
            )
            node.target, node.kwargs = _attend, {**node.kwargs, "has_sums": has_sums}
        if calls:
            part.recompile()

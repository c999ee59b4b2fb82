"""What autograd's engine is doing, for code that it calls."""

import sys
from dataclasses import dataclass
from typing import Any

import torch

Edge = tuple[str, int, int]  # A node's name and number, and which of its results.

running_node = torch._C._current_autograd_node


@dataclass
class BackwardPass:
    roots: list[torch.Tensor]
    wanted: list[Edge]  # Its `inputs`, if it was given any.


def backward_passes() -> list[BackwardPass]:
    """Those under way. Every thread is searched, since the engine has its own for a GPU's nodes."""
    passes = []
    frame: Any
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
                roots, given = frame.f_locals["t_outputs"], frame.f_locals["args"]
                tensors = [root for root in roots if isinstance(root, torch.Tensor)]
                passes.append(BackwardPass(tensors, [edge for x in given[3] or () if (edge := edge_of(x))]))
            frame = frame.f_back  # noqa: PLW2901
    return passes


def edge(node: Any, result: int) -> Edge:
    """It keeps no node alive."""
    return node.name(), node._sequence_nr(), result


def edge_of(value: Any) -> Edge | None:
    """Of a tensor or a `GradientEdge`. A leaf has none."""
    node = value.grad_fn if isinstance(value, torch.Tensor) else value.node
    return None if node is None else edge(node, value.output_nr)


def hook_table(tensor: torch.Tensor) -> dict[int, Any]:
    """Of a tensor that has a hook. Later hooks go in it too, and stay there when the tensor is freed."""
    return tensor._backward_hooks  # type: ignore[return-value]


def has_tangent(value: Any) -> bool:
    """For forward-mode differentiation."""
    return (
        isinstance(value, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    )


def is_forward_mode_on() -> bool:
    return torch.autograd.forward_ad._current_level >= 0

"""Arguments and results of operators: tensors and numbers, nested in lists, tuples and dicts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

LARGEST_INT = 2**62  # A plan's ints have 64 bits, and this leaves room for a sum.


# By the identity of a `ShapeEnv`: the symbols whose hints are not their values in the traced call.
shown_values: dict[int, dict[Any, Any]] = {}

SEQUENCES = (list, tuple)
CONTAINERS = (list, tuple, dict)


# Each call of an operator passes through these several times, so they do not recurse into leaves.
def flatten(value: Any) -> list[Any]:
    if not isinstance(value, SEQUENCES):
        return [value]
    leaves = []
    for item in value:
        if isinstance(item, SEQUENCES):
            leaves += flatten(item)
        else:
            leaves.append(item)
    return leaves


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [value for value in flatten(values) if isinstance(value, torch.Tensor)]


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, SEQUENCES):
        items = [mapped(function, item) if isinstance(item, CONTAINERS) else function(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)


def hinted(value: Any) -> Any:
    """A number as it is in the traced call."""
    if not isinstance(value, SYMBOLIC):
        return value
    hint = value.node.hint
    if shown_values and hint is not None and (shown := shown_values.get(id(value.node.shape_env))):
        shapes: Any = value.node.shape_env
        hints = getattr(shapes, "backed_var_to_val", None) or shapes.var_to_val
        return type(hint)(value.node.expr.xreplace(shown).xreplace(hints))
    return hint


def hinted_sizes(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([size if type(size) is int else hinted(size) for size in sizes])


def span(sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    """How many elements of memory lie from a tensor's first to its last, if it has any."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def byte_range(tensor: Any, start: int, element_bytes: int) -> range:
    length = 0 if 0 in tensor.shape else span(tensor.shape, tensor.stride())
    return range(start, start + length * element_bytes)


def dense_strides(sizes: list[Any], like: Any) -> list[Any]:
    """Strides without gaps, with the dimensions in the order of the strides `like`, or else row-major."""
    strides, step = [1] * len(sizes), 1
    order = list(reversed(range(len(sizes))))
    for dim in sorted(order, key=lambda dim: hinted(like[dim])) if like else order:
        strides[dim], step = step, step * torch.sym_max(sizes[dim], 1)
    return strides

"""Gives each traced result the strides that eager gives it.

Tracing takes strides from meta functions and decompositions, many of which differ from the kernels when an
operand is permuted. The caller sees that in results, and it decides whether `reshape` and `contiguous` give a
view or a copy. So whenever an operator meets or makes a tensor that is not row-major, its real kernel is run
on small tensors of the same layouts, and the traced result is copied into the layout that comes back.
Values have no layout in the compiler, so such a copy costs nothing.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fatwood import _pytorch
from fatwood._bridge.encoding import is_plain
from fatwood._pytorch import aot
from fatwood._pytorch.values import SYMBOLIC, flatten, hinted, mapped, span, tensors_in

LARGEST_KEPT_SIZE = 8  # Larger ones are shrunk.
MOST_ELEMENTS = 2**24  # For an operator whose other arguments need the real sizes.

# PyTorch asks these kernels' own rules while it traces, and a first run may load a large library.
TRUSTED = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product_")


class _Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class _Operand(NamedTuple):
    layout: _Layout
    dtype: torch.dtype
    device: torch.device


def as_in_eager(target: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """The result of a traced call of an operator, in eager's layouts."""
    operands, results = tensors_in([*args, *kwargs.values()]), flatten(result)
    if not (operands and _may_be_asked(target) and all(map(_has_known_layout, operands))):
        return result
    tensors = operands + list(filter(_has_known_layout, results))
    if all(_layout_of(tensor).strides == _row_major(tensor) for tensor in tensors):
        return result
    for shrinks in (True, False):
        found = _ask_eager(target, args, kwargs, operands, shrinks=shrinks)
        if found and len(found) == len(results) and all(map(_is_alike, results, found)):
            laid_out = map(_laid_out, results, found)
            return mapped(lambda _: next(laid_out), result)  # noqa: B023
    return result


@functools.cache
def _may_be_asked(target: Any) -> bool:
    """Whether it gives new tensors, whatever its operands hold, and changes nothing but those."""
    described = _pytorch.describe_operator(target)
    namespace, _, name = described.name.partition(".")
    if namespace != "aten" or described.is_view or name.startswith(TRUSTED):
        return False
    if None not in described.returned or _pytorch.draws_numbers(target):
        return False
    return name == "index.Tensor" or torch.Tag.dynamic_output_shape not in target.tags


def _has_known_layout(tensor: Any) -> bool:
    """An empty tensor has no layout to speak of, and one whose sizes depend on data has no example."""
    return type(tensor) is aot.FunctionalTensor and is_plain(tensor) and all(map(hinted, tensor.shape))


def _layout_of(tensor: torch.Tensor) -> _Layout:
    return _Layout(tuple(map(hinted, tensor.shape)), tuple(map(hinted, tensor.stride())))


def _row_major(tensor: torch.Tensor) -> tuple[int, ...]:
    sizes = list(map(hinted, tensor.shape))
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


def _strides_like(layout: _Layout, sizes: Sequence[Any]) -> list[Any]:
    """For other sizes, with the same order of dimensions, and with gaps and repeats in the same places."""
    strides: dict[int, Any] = {0: 0, 1: 1}
    end: Any = 1
    for dim in sorted(range(len(sizes)), key=lambda dim: layout.strides[dim]):
        old = layout.strides[dim]
        new = strides.setdefault(old, 2 * end)
        if old:
            end = strides.setdefault(old * layout.sizes[dim], new * sizes[dim])
    return [strides[old] for old in layout.strides]


def _ask_eager(
    target: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: list[torch.Tensor], *, shrinks: bool
) -> list[_Layout | None] | None:
    large = sorted(
        {size for tensor in operands for size in map(hinted, tensor.shape) if size > LARGEST_KEPT_SIZE}
    )
    smaller = {size: LARGEST_KEPT_SIZE + 1 + n for n, size in enumerate(large)}

    # A GPU's kernel may end the process over an index that it dislikes. Their layouts are the CPU's.
    is_portable = torch.Tag.pointwise in target.tags or not all(t.is_floating_point() for t in operands)

    def describe(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return hinted(value)
        layout = _layout_of(value)
        if shrinks and large:
            sizes = tuple(smaller.get(size, size) for size in layout.sizes)
            layout = _Layout(sizes, tuple(_strides_like(layout, sizes)))
        return _Operand(layout, value.dtype, torch.device("cpu") if is_portable else value.device)

    given = [*args, *kwargs.values()]
    if any(isinstance(value, SYMBOLIC) and hinted(value) is None for value in flatten(given)):
        return None
    described = [
        tuple(map(describe, value)) if isinstance(value, list | tuple) else describe(value) for value in given
    ]
    return _run_kernel(target, tuple(kwargs), *described)


@functools.lru_cache(maxsize=4096, typed=True)
def _run_kernel(target: Any, names: tuple[str, ...], *described: Any) -> list[_Layout | None] | None:
    """The layouts of the results that have dense memory of their own, or None if the kernel refuses."""
    filling = int(torch.Tag.pointwise in target.tags)  # One may be a divisor, and zero an index.

    def make(value: Any) -> Any:
        if not isinstance(value, _Operand):
            return list(map(make, value)) if isinstance(value, tuple) else value
        if max(math.prod(value.layout.sizes), count := span(*value.layout)) > MOST_ELEMENTS:
            raise MemoryError
        return torch.full((count,), filling, dtype=value.dtype, device=value.device).as_strided(*value.layout)

    with aot.outside_tracing():
        try:
            given = list(map(make, described))
            count = len(given) - len(names)
            results = flatten(target(*given[:count], **dict(zip(names, given[count:], strict=True))))
        except (RuntimeError, IndexError, ValueError, TypeError, MemoryError):
            return None
        shared = set(map(_pytorch.storage_identity, tensors_in(given)))
        return [
            _layout_of(result)
            if _is_dense(result) and _pytorch.storage_identity(result) not in shared
            else None
            for result in results
        ]


def _is_dense(tensor: Any) -> bool:
    return is_plain(tensor) and 0 < tensor.numel() == span(tensor.shape, tensor.stride())


def _is_alike(traced: Any, found: _Layout | None) -> bool:
    """Shrinking may leave a result with a size of 1, whose stride then tells nothing."""
    if found is None or not _has_known_layout(traced):
        return True
    return [hinted(size) == 1 for size in traced.shape] == [size == 1 for size in found.sizes]


def _laid_out(traced: Any, found: _Layout | None) -> Any:
    if found is None or not _has_known_layout(traced):
        return traced
    strides = _strides_like(found, traced.shape)
    if tuple(map(hinted, strides)) == _layout_of(traced).strides:
        return traced
    return traced.new_empty_strided(traced.shape, strides).copy_(traced)

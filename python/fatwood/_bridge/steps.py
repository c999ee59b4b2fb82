"""The steps of a plan that call back into PyTorch.

A step keeps a call's arguments as a template, in which `Traced` stands for a tensor and `Symbolic` for a
size. At each run the plan passes those in order, and the step fills them in and calls the operator.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fatwood._bridge.encoding import Size
from fatwood._bridge.pairs import as_complex, as_reals
from fatwood._core import Route
from fatwood._pytorch import eager
from fatwood._pytorch.values import flatten


@dataclass(slots=True)
class Traced:
    """A tensor of the trace. It may stand for a Python number, or be opaque and so be anything."""

    number: int
    is_opaque: bool = False
    is_number: bool = False
    origin: Any = None
    is_complex: bool = False  # These two are as in pairs.py.
    is_conjugate: bool = False


@dataclass(slots=True)
class Symbolic:
    size: Size


@dataclass(frozen=True)
class Given:
    """An argument that is an object, such as a generator, and may be another at each run."""

    position: int  # In `given.objects`.


class Private(threading.local):
    """An argument that is a generator, of which each thread has its own."""

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device)


class _Given(threading.local):
    objects: Sequence[Any] = ()  # For the plan that this thread runs.


given = _Given()


@dataclass(frozen=True)
class Imposed:
    """Says that a node must be a step, which runs `call` in the place of the node's target, in program order.

    A guard may raise, and no input has been written by then.
    """

    route: Route
    call: Callable[..., Any]
    is_guard: bool = False


def number_at(table: torch.Tensor, position: int) -> float:
    """The target of a node that reads a Python float from a table. A plan reads it on the table's device."""
    return float(table.view(-1)[position])


def _varies(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return (
        any(map(_varies, value))
        if isinstance(value, list | tuple)
        else isinstance(value, Traced | Symbolic | Given | Private)
    )


def _fill(value: Any, tensors: Iterator[Any], sizes: Iterator[int]) -> Any:
    if isinstance(value, Traced) and value.is_complex:
        return as_complex(next(tensors), is_conjugate=value.is_conjugate)
    if isinstance(value, Traced):
        return next(tensors).item() if value.is_number else next(tensors)
    if isinstance(value, Symbolic):
        return next(sizes)
    if isinstance(value, Given):
        return given.objects[value.position]
    if isinstance(value, Private):
        return value.generator
    if isinstance(value, dict):
        return {key: _fill(item, tensors, sizes) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_fill(item, tensors, sizes) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


class HostStep:
    """One call. `slots` are its arguments, by position or by name, in the order of its schema.

    `traced` has what stands for each of its results.
    """

    writes_in_place = False  # Or else it writes to copies, which it gives after its results.
    is_of_the_library = False  # It is one of ATen's kernels, and gives no view of an operand.
    only_fills = False  # It reads nothing of what it writes to, so that need not be copied.

    def __init__(
        self,
        target: Callable[..., Any],
        slots: dict[int | str, Any],
        written: list[int | str],
        numbers: dict[int, torch.dtype],
        traced: list[Any],
    ) -> None:
        self.target = target
        self._args = [value for key, value in slots.items() if isinstance(key, int)]
        self._kwargs = {key: value for key, value in slots.items() if isinstance(key, str)}
        self._varying = [(key, value) for key, value in slots.items() if _varies(value)]
        self._written = written
        self._numbers = numbers
        self._result_count = len(traced)
        self._pairs = {
            n: x.is_conjugate for n, x in enumerate(traced) if isinstance(x, Traced) and x.is_complex
        }

    def __call__(self, tensors: list[Any], sizes: tuple[int, ...]) -> list[Any]:
        args, kwargs = self._args.copy(), self._kwargs.copy()
        given_tensors, given_sizes = iter(tensors), iter(sizes)
        copies: list[torch.Tensor | None] = []
        for key, template in self._varying:
            value = _fill(template, given_tensors, given_sizes)
            if key in self._written and self.writes_in_place:
                copies += [None] * len(flatten(value))
            elif key in self._written:
                value = _private_copy(template, value, copies, only_fills=self.only_fills)
            if isinstance(key, int):
                args[key] = value
            else:
                kwargs[key] = value
        if self.is_of_the_library:  # As in eager. A kernel may make thousands of views on the way.
            with eager.without_tracking_views():
                result = self.target(*args, **kwargs)
        else:
            result = self.target(*args, **kwargs)
        results: list[Any] = [result] * self._result_count if result is None else flatten(result)
        for position, dtype in self._numbers.items():
            results[position] = torch.tensor(results[position], dtype=dtype, device="cpu")
        for position, is_conjugate in self._pairs.items():
            if results[position] is not None:
                results[position] = as_reals(results[position], is_conjugate=is_conjugate)
        return results + copies


def _private_copy(
    template: Any, value: Any, copies: list[torch.Tensor | None], *, only_fills: bool = False
) -> Any:
    if isinstance(template, list | tuple):
        return [_private_copy(*pair, copies) for pair in zip(template, value, strict=True)]
    if not isinstance(template, Traced) or template.is_opaque:
        return value
    copy = torch.empty_like(value) if only_fills else value.clone()
    copies.append(torch.view_as_real(copy) if template.is_complex else copy)
    return copy

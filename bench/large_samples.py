"""Makes a large call of an operator from one of PyTorch's small samples (`op_db`).

A sample grows by multiplying its sizes, and its elements are drawn again from the values that it had.
Which sizes must grow together differs between operators, so a few rules are tried in turn, and eager is
the judge of each.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import BinaryUfuncInfo
from torch.utils._pytree import tree_leaves

ENTRIES = {".".join(filter(None, (entry.name, entry.variant_test_name))): entry for entry in database.op_db}

# The entries of random operators would set the seed at each call, which no plan can do.
database.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)

# A call is large once a tensor has about this many elements, or eager takes this long.
ELEMENTS, SECONDS = 1 << 20, 3e-3

# One that is still this brief grows on, so that the fixed cost of a compiled call does not decide its ratio.
BRIEF, MOST_ELEMENTS = 250e-6, 1 << 22
VIEW = 20e-6  # One that is briefer yet does nothing with its elements.
SAMPLES_SEEN, SAMPLES_TRIED = 40, 3


class Call(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))


class Rule(NamedTuple):
    dims: slice  # Of the first tensor, which grow.
    other_dims: slice  # Of the other tensors.
    grows_lists: bool = False  # Of integers, which may be shapes.
    grows_numbers: bool = False


ALL, NONE, FIRST, LAST = slice(None), slice(0), slice(1), slice(-1, None)
RULES = [
    Rule(ALL, ALL),
    Rule(ALL, ALL, grows_lists=True),
    Rule(ALL, ALL, grows_lists=True, grows_numbers=True),
    Rule(FIRST, FIRST),
    Rule(FIRST, NONE),
    Rule(ALL, NONE),
    Rule(LAST, LAST),
]
# A convolution's window keeps its size.
CONVOLUTION_RULES = [Rule(ALL, slice(2)), Rule(slice(2, None), NONE)]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def grown_tensor(small: torch.Tensor, dims: slice, factor: int, *, spreads: bool) -> torch.Tensor:
    """With `spreads`, integers are indices, and cover the grown tensor that they point into."""
    shape = list(small.shape)
    shape[dims] = [size * factor if size > 1 else size for size in shape[dims]]
    if shape == list(small.shape):
        return small
    if small.is_floating_point() and small.isfinite().all():
        return torch.empty(shape, dtype=small.dtype).uniform_(float(small.min()), float(small.max()))
    drawn = small.flatten()[torch.randint(small.numel(), shape)]
    is_index = spreads and small.dtype is torch.int64 and small.min() >= 0
    return drawn * factor + torch.randint(factor, shape) if is_index else drawn


def grown_call(entry: Any, sample: Any, rule: Rule, factor: int, *, spreads: bool) -> Call:
    tensors: list[torch.Tensor] = []

    def grow(value: Any, *, in_list: bool = False) -> Any:
        if isinstance(value, torch.Tensor):
            dims = rule.other_dims if tensors else rule.dims
            tensors.append(grown_tensor(value, dims, factor, spreads=spreads and bool(tensors)))
            return tensors[-1]
        if isinstance(value, dict):
            return {key: item if "dim" in key else grow(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(grow(item, in_list=True) for item in value)
        is_size = type(value) is int and value > 1 and (rule.grows_lists if in_list else rule.grows_numbers)
        return value * factor if is_size else value

    args, kwargs = [grow(value) for value in (sample.input, *sample.args)], grow(sample.kwargs)
    return Call(entry.op, args, kwargs)


def measure(call: Call) -> tuple[int, float]:
    """The elements of its largest operand or result, and eager's time."""
    sizes, times = [tensor.numel() for tensor in call.tensors], [SECONDS]
    # The first calls may prepare a kernel, or touch new memory.
    while len(times) < (3 if times[-1] >= SECONDS else 5):
        start = time.process_time()
        sizes += [tensor.numel() for tensor in tensors_in(call())]
        times.append(time.process_time() - start)
    return max(sizes), min(times[1:])


def goal_of(size: int, seconds: float) -> int:
    return MOST_ELEMENTS if size >= 0.8 * ELEMENTS and VIEW < seconds < BRIEF else ELEMENTS


def enlarge(grow: Callable[[int], Call]) -> Call | None:
    """It grows in steps, since a result or the time may grow much faster than the operands."""
    (before, _), (size, seconds) = measure(grow(1)), measure(call := grow(2))
    if size < 1.5 * before:
        return None
    degree, factor = math.log2(size / before), 2
    while size < 0.8 * (goal := goal_of(size, seconds)) and seconds < SECONDS:
        step = min(goal / size, max(math.sqrt(SECONDS / max(seconds, 1e-6)), 2))
        factor = max(round(factor * step ** (1 / degree)), factor + 1)
        size, seconds = measure(call := grow(factor))
    return call


def large_call(name: str, dtype: torch.dtype) -> Call | None:
    """From the largest samples that can grow. None if there are none."""
    entry = ENTRIES[name]
    torch.manual_seed(0)
    samples = list(itertools.islice(entry.sample_inputs("cpu", dtype), SAMPLES_SEEN))

    def size_of(sample: Any) -> int:
        leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
        if not (tensors := tensors_in(leaves)):
            return sum(leaf for leaf in leaves if type(leaf) is int and leaf < 100)
        return sum(x.numel() for x in tensors) if all(x.layout is torch.strided for x in tensors) else -1

    rules = CONVOLUTION_RULES if name.startswith("nn.functional.conv") else RULES
    spreadings = (False,) if isinstance(entry, BinaryUfuncInfo) else (True, False)
    largest = sorted(samples, key=size_of, reverse=True)[:SAMPLES_TRIED]
    for sample, rule, spreads in itertools.product(largest, rules, spreadings):
        try:
            if call := enlarge(lambda n: grown_call(entry, sample, rule, n, spreads=spreads)):  # noqa: B023
                return call
        except Exception:  # Eager refuses what this rule makes.
            continue
    return None

"""Runs a program whose weights are promised not to change, and notices when they do.

Each call compares the checksums of all the weights that were folded, as src/passes/checksums.c describes.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fatwood._bridge.overlaps import overlapping
from fatwood._pytorch import cuda
from fatwood._pytorch.values import byte_range

Run = Callable[[list[Any]], list[Any]]


class Programs(NamedTuple):
    once: Run  # Computes what depends on weights alone.
    rest: Run  # Takes those values after the inputs.
    checksums: Run  # Of the weights that `once` reads: one element for each device.
    positions: list[int]  # Of those weights among the inputs.


class _Folded(NamedTuple):
    """What depends on one set of weights alone. It keeps none of them alive."""

    values: list[Any]
    state: list[object]  # The weights' checksums, and the settings that change rounding.
    spans: list[range]  # The weights' memory.
    watchers: list[weakref.ref[torch.UntypedStorage]]


def _flushes_denormals() -> bool:
    """`torch.set_flush_denormal` has no getter."""
    return sys.float_info.min / 2 == 0


def _overlap(first: range, second: range) -> bool:
    return first == second or bool(overlapping({0: first, 1: second}))


class Frozen:
    """The weights are the parameters among the inputs. Modules that are alike may share one program."""

    def __init__(self, split: Callable[[bytes], Programs]) -> None:
        self._split = split
        self._programs: Programs | None = None
        self._folded: dict[tuple[int, ...], _Folded] = {}  # By the weights' addresses.

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if self._programs is None:
            self._programs = self._split(bytes(isinstance(given, torch.nn.Parameter) for given in inputs))
        inputs += self._values(self._programs, inputs)
        return self._programs.rest(inputs)

    def _values(self, programs: Programs, inputs: list[Any]) -> list[Any]:
        weights = [inputs[n] for n in programs.positions]
        gpus = {weight.device for weight in weights if weight.is_cuda}
        if gpus and torch.cuda.is_current_stream_capturing():
            return programs.once(inputs.copy())  # The user's graph cannot compare checksums.
        state: list[object] = [vector.tolist() for vector in programs.checksums(inputs.copy())]
        state += _flushes_denormals(), gpus and cuda.run_settings(with_libraries=False)
        key, known = tuple(map(torch.Tensor.data_ptr, weights)), self._folded
        if (folded := known.get(key)) and folded.state == state:
            return folded.values
        del folded  # The old values go before the new ones take memory.
        spans = [byte_range(weight, weight.data_ptr(), weight.element_size()) for weight in weights]
        self._forget_overlapping(spans)
        values = programs.once(inputs.copy())
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()  # The next call may be on another stream.
        # A weak reference to a tensor itself would make `swap_tensors` refuse it.
        watchers = [
            weakref.ref(weight.untyped_storage(), lambda _: known.pop(key, None)) for weight in weights
        ]
        known[key] = _Folded(values, state, spans, watchers)
        return values

    def _forget_overlapping(self, spans: list[range]) -> None:
        """Otherwise weights that slide along one buffer would leave values behind at each place."""
        for key, folded in self._folded.copy().items():
            if all(map(_overlap, spans, folded.spans)):
                self._folded.pop(key, None)

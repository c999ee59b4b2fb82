"""Runs a program whose weights are promised not to change, and notices when they do.

Each call compares the checksums of all the weights that were folded, as src/passes/checksums.c describes.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Run = Callable[[list[Any]], list[Any]]


class Programs(NamedTuple):
    once: Run  # Computes what depends on weights alone.
    rest: Run  # Takes those values after the inputs.
    checksums: Run  # Of the weights that `once` reads: a vector for each device.
    positions: list[int]  # Of those weights among the inputs.


class _Folded(NamedTuple):
    """What depends on one set of weights alone. It keeps none of them alive."""

    values: list[Any]
    checksums: list[list[int]]
    watchers: list[weakref.ref[torch.UntypedStorage]]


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
        checksums = [vector.tolist() for vector in programs.checksums(inputs.copy())]
        key, known = tuple(map(torch.Tensor.data_ptr, weights)), self._folded
        folded = known.get(key)
        if folded is None or folded.checksums != checksums:
            del folded  # The old values go before the new ones take memory.
            known.pop(key, None)
            values = programs.once(inputs.copy())
            for gpu in gpus:
                torch.cuda.current_stream(gpu).synchronize()  # The next call may be on another stream.
            # A weak reference to a tensor itself would make `swap_tensors` refuse it.
            watchers = [weakref.ref(w.untyped_storage(), lambda _: known.pop(key, None)) for w in weights]
            folded = known[key] = _Folded(values, checksums, watchers)
        return folded.values

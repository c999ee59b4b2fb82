"""Runs a program whose weights are promised not to change, and notices when they do.

A weight's version counts ordinary writes. It misses fused optimizers, inference mode, `.data` and NumPy's
views, so each call also reads a sample of the weights. Reading all of a large model would cost as much as
freezing saves.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fatwood import _core, _pytorch
from fatwood._pytorch.values import byte_range

Run = Callable[[list[Any]], list[Any]]

WHOLLY_READ_BYTES = 2**21  # The CPU reads all of the weights, if they have no more together,
SAMPLE_BYTES = 2**14  # and otherwise at least this much of each.
GPU_SAMPLE_BYTES = 2**12
GPU_PIECE_BYTES = 2**24
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _bytes_of(weight: torch.Tensor) -> range:
    return byte_range(weight, weight.data_ptr(), weight.element_size())


class HostSample:
    """Of weights in the host's memory. Each call reads other parts, as src/python/checksums.c describes."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        spans = list(map(_bytes_of, weights))
        total = sum(map(len, spans))
        self._checksums = b"".join(_core.checksums(span.start, len(span)) for span in spans)
        self._least_bytes = total if total <= WHOLLY_READ_BYTES else SAMPLE_BYTES
        self._calls = itertools.count()

    def has_changed(self) -> bool:
        return not _core.checksums_hold(self._checksums, next(self._calls), self._least_bytes)


def _checksum(words: torch.Tensor) -> torch.Tensor:
    """As bytes. The sum wraps around, so it needs no wider copy, and a change to one word always shows."""
    return words.sum(0, keepdim=True, dtype=words.dtype).view(torch.uint8)


class DeviceSample:
    """Of weights on one GPU: evenly spaced bytes of each, and the checksum of another piece at each call.

    Comparing them waits for the GPU.
    """

    def __init__(self, weights: list[torch.Tensor]) -> None:
        memories = [_pytorch.borrowed_bytes(_bytes_of(weight), weight.device) for weight in weights]
        # An odd step meets every byte of an element in turn.
        self._views = [memory[:: len(memory) // GPU_SAMPLE_BYTES | 1] for memory in memories]
        self._known = torch.cat(self._views)
        pieces = [
            piece.view(WORDS.get(weight.element_size(), torch.int64))
            for weight, memory in zip(weights, memories, strict=True)
            for piece in memory.split(GPU_PIECE_BYTES)
        ]
        self._pieces = itertools.cycle([(piece, _checksum(piece)) for piece in pieces])

    def has_changed(self) -> bool:
        if self._known.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        piece, checksum = next(self._pieces)
        found = torch.cat([*self._views, _checksum(piece)])
        return not torch.equal(found, torch.cat([self._known, checksum]))


class _Folded:
    """What depends on one set of weights alone. It keeps none of them alive."""

    def __init__(self, weights: list[torch.Tensor], forget: Callable[[object], object]) -> None:
        self.values: list[Any] = []
        self._versions = list(map(_pytorch.version_of, weights))
        # A weak reference to a tensor itself would make `swap_tensors` refuse it.
        self._watchers = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        self._samples = [
            (HostSample if device.type == "cpu" else DeviceSample)([w for w in weights if w.device == device])
            for device in {weight.device for weight in weights}
        ]

    def is_current(self, weights: list[torch.Tensor]) -> bool:
        return list(map(_pytorch.version_of, weights)) == self._versions and not any(
            sample.has_changed() for sample in self._samples
        )


class Frozen:
    """The weights are the parameters among the inputs. Modules that are alike may share one program.

    `split` gives the program that folds, the rest, and the positions of the weights that the first reads.
    """

    def __init__(self, split: Callable[[bytes], tuple[Run, Run, list[int]]]) -> None:
        self._split = split
        self._halves: tuple[Run, Run, list[int]] | None = None
        self._folded: dict[tuple[int, ...], _Folded] = {}  # By the weights' addresses.

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if self._halves is None:
            self._halves = self._split(bytes(isinstance(given, torch.nn.Parameter) for given in inputs))
        once, rest, positions = self._halves
        weights = [inputs[n] for n in positions]
        key, known = tuple(map(torch.Tensor.data_ptr, weights)), self._folded
        folded = known.get(key)
        if folded is None or not folded.is_current(weights):
            known.pop(key, None)
            folded = _Folded(weights, lambda _: known.pop(key, None))
            folded.values = once(inputs.copy())
            known[key] = folded
        inputs += folded.values
        return rest(inputs)

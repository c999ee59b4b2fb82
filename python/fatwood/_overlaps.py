"""Which inputs share memory. Dynamo has no guard on that, yet it decides what a write does."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fatwood import _pytorch
from fatwood._encoding import is_plain


def _bytes_of(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.element_size()
    return range(start, start + (last + 1) * tensor.element_size() if tensor.numel() else start)


class Overlaps:
    def __init__(self, examples: Sequence[Any]) -> None:
        kinds = (torch.Tensor, torch.nn.Parameter)
        self._positions = [n for n, value in enumerate(examples) if type(value) in kinds and is_plain(value)]
        self.traced = self.among(examples)

    def among(self, inputs: Sequence[Any]) -> list[tuple[int, int, int]]:
        """Each pair of inputs whose spans meet, and how many bytes apart they start."""
        storages = [_pytorch.storage_identity(inputs[n]) for n in self._positions]
        if len(set(storages)) == len(storages):
            return []
        sharers: dict[int, list[tuple[int, range]]] = {}
        for position, storage in zip(self._positions, storages, strict=True):
            sharers.setdefault(storage, []).append((position, _bytes_of(inputs[position])))
        return [
            (first, second, b.start - a.start)
            for spans in sharers.values()
            for (first, a), (second, b) in itertools.combinations(spans, 2)
            if max(a.start, b.start) < min(a.stop, b.stop)
        ]

"""Runs a program whose weights are promised not to change."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from fatwood import _pytorch

Run = Callable[[list[Any]], list[Any]]


class Frozen:
    """The weights are the parameters among the inputs. Modules that are alike may share one program."""

    def __init__(self, split: Callable[[bytes], tuple[Run, Run]]) -> None:
        self._split = split
        self._halves: tuple[Run, Run, list[int]] | None = None
        self._folded: dict[tuple[int, ...], tuple[list[int], list[Any], list[object]]] = {}

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if self._halves is None:
            marks = bytes(isinstance(given, torch.nn.Parameter) for given in inputs)
            self._halves = (*self._split(marks), [n for n, mark in enumerate(marks) if mark])
        once, rest, positions = self._halves
        weights = [inputs[n] for n in positions]
        key, versions = tuple(map(id, weights)), list(map(_pytorch.version_of, weights))
        known = self._folded.get(key)
        # A broken promise is forgiven wherever it shows.
        if known is None or known[0] != versions:
            folded = self._folded
            watchers: list[object] = [
                weakref.ref(weight, lambda _: folded.pop(key, None)) for weight in weights
            ]
            known = folded[key] = versions, once(inputs.copy()), watchers
        inputs += known[1]
        return rest(inputs)

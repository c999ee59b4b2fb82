"""Inputs for a run of a graph that must leave no trace."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from fatwood import _pytorch
from fatwood._bridge.encoding import is_plain


def _copies(values: Sequence[Any], written: set[int]) -> list[Any]:
    """Of those on the memories that are written to. What shares memory still does."""
    memories: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if not is_plain(value) or (memory := _pytorch.storage_identity(value)) not in written:
            return value
        if memory not in memories:
            memories[memory] = value.untyped_storage().clone()
        empty = torch.empty(0, dtype=value.dtype, device=value.device)
        return empty.set_(memories[memory], value.storage_offset(), value.shape, value.stride())

    return list(map(copy, values))


@contextlib.contextmanager
def scratch_inputs(
    inputs: Sequence[Any], written: Iterable[int], generators: Iterable[torch.Generator] = ()
) -> Iterator[list[Any]]:
    """Random numbers are drawn from the same state each time, and the user's own call gets that too."""
    drawn_from = {*generators, torch.default_generator, *torch.cuda.default_generators}
    states = {generator: generator.get_state() for generator in drawn_from}
    try:
        yield _copies(inputs, {_pytorch.storage_identity(inputs[n]) for n in written if is_plain(inputs[n])})
    finally:
        for generator, state in states.items():
            generator.set_state(state)

"""Runs of a graph in eager that leave no trace."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from fatwood import _pytorch
from fatwood._encoding import is_plain
from fatwood._pytorch import aot
from fatwood._values import tensors_in


def _copies(values: Sequence[Any], written: set[int]) -> list[Any]:
    """Of those on the memories that are written to. What shares memory still does."""
    memories: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if not is_plain(value) or (memory := _pytorch.storage_identity(value)) not in written:
            return value
        if memory not in memories:
            memories[memory] = value.untyped_storage().clone()
        blank = torch.empty(0, dtype=value.dtype, device=value.device)
        return blank.set_(memories[memory], value.storage_offset(), value.shape, value.stride())

    return list(map(copy, values))


@contextlib.contextmanager
def spare_inputs(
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


class _ViewFinder(Interpreter):
    def __init__(self, module: GraphModule, watched: Iterable[Node]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._watched = set(watched)
        self.is_view: dict[Node, bool] = {}

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if n in self._watched:
            source = self.env[n.all_input_nodes[0]]
            self.is_view[n] = _pytorch.storage_identity(result) == _pytorch.storage_identity(source)
        return result


class ViewCheck:
    """Asks eager, with the first real inputs, whether tracing told views from copies rightly."""

    def __init__(self, module: GraphModule, is_view: Mapping[Node, bool], written: Sequence[int]) -> None:
        self._module, self._unchecked, self._written = module, is_view, written
        self._fails = False

    def fails(self, inputs: Sequence[Any]) -> bool:
        if self._unchecked:
            tensors = tensors_in(inputs)
            if any(isinstance(tensor, aot.FakeTensor) for tensor in tensors):  # DDP's first call.
                return False
            if all(type(t) in (torch.Tensor, torch.nn.Parameter) and is_plain(t) for t in tensors):
                self._fails = not self._views_in_eager(inputs).items() <= self._unchecked.items()
            self._unchecked = {}
        return self._fails

    def _views_in_eager(self, inputs: Sequence[Any]) -> dict[Node, bool]:
        finder = _ViewFinder(self._module, self._unchecked)
        with torch.no_grad(), spare_inputs(inputs, self._written) as spares:
            finder.run(*(value.detach() if isinstance(value, torch.Tensor) else value for value in spares))
        return finder.is_view

"""What a call does to the tensors that it is given, beyond their values.

That is `requires_grad_`, `retain_grad`, and changes of view such as `unsqueeze_`. The first and the last come
before the plan, so that autograd saves each tensor at the version that it keeps.
"""

from collections.abc import Callable, Mapping
from typing import Any

from fatwood._capture.record.inputs import Inputs
from fatwood._capture.refusal import Miss
from fatwood._capture.watch.nodes import Node
from fatwood._pytorch import eager


def edited(inputs: Inputs) -> list[Node]:
    return [node for node, held in inputs.items() if held.is_thawed or held.retains_grad or held.view_changes]


class Edits:
    def __init__(self, inputs: Inputs, registers: Mapping[Node, int]) -> None:
        held = {registers[node]: inputs[node] for node in edited(inputs)}
        self._thawed = [n for n, tensor in held.items() if tensor.is_thawed]
        self._retaining = [n for n, tensor in held.items() if tensor.retains_grad]
        self._views = {n: tensor.view_changes for n, tensor in held.items() if tensor.view_changes}

    def around(self, run: Callable[[list[Any], list[Any]], Any], registers: list[Any]) -> Any:
        """`run` takes the registers, and the same with an alias for each tensor that has had another view."""
        given = registers.copy()
        with eager.without_subclasses():
            for n, changes in self._views.items():
                given[n] = registers[n].detach()
                for change in changes:
                    change(registers[n])
            for n in self._thawed:
                registers[n].requires_grad_()
        try:
            result = run(registers, given)
        except Miss:
            self._undo(registers, given)
            raise
        with eager.without_subclasses():
            for n in self._retaining:
                registers[n].retain_grad()
        return result

    def _undo(self, registers: list[Any], given: list[Any]) -> None:
        with eager.without_subclasses():
            for n in self._thawed:
                registers[n].requires_grad_(False)
            for n in self._views:
                registers[n].as_strided_(given[n].shape, given[n].stride())

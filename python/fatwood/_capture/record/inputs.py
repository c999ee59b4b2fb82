"""The tensors of the state that a call has looked at."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from fatwood._bridge.encoding import DEVICE_NUMBERS, Spec
from fatwood._capture.refusal import Refuse
from fatwood._capture.watch.nodes import Node
from fatwood._capture.watch.state import State
from fatwood._core import id
from fatwood._pytorch import eager
from fatwood._pytorch.values import byte_range


@dataclass
class Input:
    """A tensor as it was before the call."""

    spec: Spec
    requires_grad: bool
    element_bytes: int
    address: int
    needs_offset: bool = False  # Whether the call depends on where in its storage it starts.

    # What the call does to the object, and not to its values. replay/edits.py does it again.
    is_thawed: bool = False  # It is made to require a gradient before any operator uses it.
    retains_grad: bool = False
    view_changes: list[Callable[[torch.Tensor], object]] = field(default_factory=list)
    last_view: Spec | None = None  # What those have left.

    @property
    def span(self) -> range:
        """Its addresses, from the first to the last."""
        return byte_range(self.spec, self.address, self.element_bytes)


class Inputs(dict[Node, Input]):
    def __init__(self, state: State, refuse: Refuse) -> None:
        super().__init__()
        self._state, self._refuse = state, refuse
        self._wrappers: dict[Node, Any] = {}  # With what each looked like.

    def is_new(self, tensor: torch.Tensor) -> bool:
        """Whether it is part of the state, and no input so far."""
        node = self._state.by_identity.get(id(tensor))
        return node is not None and node not in self

    def look_at(self, tensor: torch.Tensor) -> Node | None:
        """As `touch`, but it may be a wrapper of other tensors. Only those can be inputs."""
        node = self._state.by_identity.get(id(tensor))
        if node is None or not eager.is_wrapper_class(type(tensor)):
            return self.touch(tensor)
        with eager.without_function_modes():
            if tensor.requires_grad or not _is_ordinary(tensor):
                return self.touch(tensor)
            self._wrappers.setdefault(node, looks_of(tensor))
            self._state.add_reading(node, looks_of)
        return node

    def touch(self, tensor: torch.Tensor) -> Node | None:
        """Its node, if it has one."""
        node = self._state.by_identity.get(id(tensor))
        if node is None or node in self:
            return node
        with eager.without_function_modes():
            if not eager.is_traceable_class(type(tensor)):
                self._refuse(
                    f"uses {node.path}, whose class {type(tensor).__name__} has operators of its own"
                )
            elif not _is_ordinary(tensor):
                self._refuse(
                    f"uses {node.path}, which is not an ordinary strided tensor on the CPU or CUDA",
                    is_transient=torch.nn.parameter.is_lazy(tensor),
                )
            else:
                self[node] = Input(
                    Spec(tensor), tensor.requires_grad, tensor.element_size(), tensor.data_ptr()
                )
        return node

    def altered(self) -> Node | None:
        """One whose view or whose part in autograd has changed, in a way that no replay repeats."""
        with eager.without_function_modes():
            for node, before in self.items():
                now = (node.value.shape, node.value.stride(), node.value.requires_grad, node.value.data_ptr())
                view, requires_grad = (
                    before.last_view or before.spec,
                    before.requires_grad or before.is_thawed,
                )
                if now != (view.shape, view.stride(), requires_grad, before.address):
                    return node
        return next((node for node, before in self._wrappers.items() if looks_of(node.value) != before), None)


def looks_of(wrapper: torch.Tensor) -> str:
    """All that Python may learn of it without an operator."""
    with eager.without_function_modes():
        layout = (wrapper.shape, wrapper.stride()) if _is_ordinary(wrapper) else None
        return repr((layout, wrapper.dtype, wrapper.device, wrapper.requires_grad))


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj()
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    return (
        not is_special and not is_lazy and tensor.layout == torch.strided and tensor.device in DEVICE_NUMBERS
    )

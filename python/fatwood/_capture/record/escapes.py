"""Sees what Python does with tensors, for the ways round the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fatwood._capture.record.inputs import Inputs
from fatwood._capture.record.recorder import Recorder
from fatwood._capture.refusal import Refuse
from fatwood._capture.watch.monitor import Monitor
from fatwood._pytorch import eager
from fatwood._values import flatten, hinted, mapped, tensors_in

MOST_LISTED = 1024

Tensor = torch.Tensor


def _members(names: str) -> list[Any]:
    """As the mode sees each one: an attribute is its getter."""
    found = [getattr(Tensor, name) for name in names.split() if hasattr(Tensor, name)]
    return [member if callable(member) else member.__get__ for member in found]


REFUSED: dict[Any, str] = {
    **dict.fromkeys(_members(eager.RAW_ACCESS), "takes the memory or the values of a tensor out of PyTorch"),
    **dict.fromkeys([Tensor.backward, torch.autograd.backward, torch.autograd.grad], "runs a backward pass"),
    **dict.fromkeys(
        [*_members("grad retain_grad"), vars(eager.C.TensorBase)["grad"].__set__], "uses `.grad`"
    ),
    vars(eager.C.TensorBase)["data"].__set__: "assigns to `.data`",
}
REFUSED_OF_INPUTS = frozenset(
    _members("_base grad_fn is_leaf register_hook register_post_accumulate_grad_hook")
)
CONVERSIONS = frozenset(_members("__bool__ __complex__ __float__ __index__ __int__ item"))
INDEXINGS = frozenset(_members("__getitem__ __setitem__"))
HIDDEN_READERS = frozenset(eager.HIDDEN_READERS.split())


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(map(hinted, value.shape)) if not value.is_nested else None
    value = hinted(value)
    return repr(value) if isinstance(value, int | float | str | tuple | None) else None


class Escapes(TorchFunctionMode):
    def __init__(
        self,
        recorder: Recorder,
        inputs: Inputs,
        monitor: Monitor,
        refuse: Refuse,
        expected: list[Any] | None = None,
    ) -> None:
        """A rehearsal expects the outline of the real call."""
        super().__init__()
        self._expected = expected
        self.outline: list[
            Any
        ] = []  # Each call that gave a tensor. Two runs that agree on it went the same way.
        self.uses_attention = False
        self._recorder, self._inputs, self._monitor, self._refuse = recorder, inputs, monitor, refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._recorder.is_on:
            return func(*args, **kwargs)
        operands = flatten([*args, *kwargs.values()])
        nodes = [self._inputs.touch(value) for value in operands if isinstance(value, Tensor)]
        if func in REFUSED:
            self._refuse(REFUSED[func], may_pass=func is Tensor.data_ptr)
        elif func in REFUSED_OF_INPUTS and nodes[0]:
            self._refuse(f"depends on the place of {nodes[0].path} in autograd's graph")
        elif func is Tensor.storage_offset:
            self._note_offset(args[0])
        elif func is Tensor.tolist:
            return self._list(args[0])
        name = getattr(func, "__name__", "")
        if name in HIDDEN_READERS and any(not tensor.is_floating_point() for tensor in tensors_in(args[1:])):
            self._refuse(f"calls {name}, which reads the values of a tensor unseen")
        self.uses_attention |= "attention" in name
        result = self._run(func, args, kwargs)
        if results := tensors_in(result):
            with eager.without_function_modes():
                self.outline.append((name, [_outline(value) for value in (*operands, *results)]))
            if (
                self._expected is not None
                and self._expected[len(self.outline) - 1 : len(self.outline)] != self.outline[-1:]
            ):
                self._refuse(f"goes another way when its tensors are fake, to {name}")
        return result

    def _run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        data = [*args, *kwargs.values()]
        if func in INDEXINGS:
            data = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
        recorder.lifts_tensors = bool(tensors_in([item for item in data if isinstance(item, list | tuple)]))
        reads = len(recorder.reads)
        with recorder.scope_of(func):
            result = func(*args, **kwargs)
        recorder.lifts_tensors = False
        if func in CONVERSIONS and recorder.is_on and len(recorder.reads) == reads:
            self._refuse("makes a tensor of a list that holds tensors")
        return result

    def _note_offset(self, tensor: Tensor) -> None:
        value = self._recorder.tape.value_of(tensor)
        source = self._recorder.tape.source_of(value) if value else self._inputs.touch(tensor)
        if source and source in self._inputs:
            self._inputs[source].needs_offset = True

    def _list(self, tensor: Tensor) -> Any:
        if hinted(tensor.numel()) > MOST_LISTED:
            self._refuse(f"makes a list of more than {MOST_LISTED} elements of a tensor")
            return tensor.tolist()
        self._monitor.blind_depth += 1
        try:
            return mapped(lambda item: item, self._recorder.read_value(Tensor.tolist, (tensor,), {}))
        finally:
            self._monitor.blind_depth -= 1

"""Follows a tensor as it gets another class, which PyTorch does without telling any mode.

A subclass with a `__torch_function__` gives each result its own class, and code such as that for GGUF's
weights takes it off again. To the tape that is a view. A fake tensor can have no other class, so a rehearsal
gives the code an empty tensor of that class, which stands for the fake as any real tensor does.
"""

from collections.abc import Callable
from typing import Any

import torch

from fatwood._capture.record.recorder import Recorder
from fatwood._capture.watch import natives
from fatwood._capture.watch.interception import Args, Call, Kwargs
from fatwood._capture.watch.monitor import Monitor
from fatwood._pytorch import eager


class NewClasses:
    def __init__(self, recorder: Recorder, monitor: Monitor) -> None:
        self._recorder, self._monitor = recorder, monitor
        # A rehearsal's. The first gives the fake of a tensor, and the second pairs a tensor with a fake.
        self.fake_of: Callable[[Any], Any] = lambda tensor: tensor
        self.pair: Callable[[Any, Any], None] | None = None
        monitor.calls.on_new_class = self._on_call

    def _on_call(self, native: Any, args: Args, kwargs: Kwargs) -> Call | None:
        """What it leaves alone gives a tensor that the tape does not know, and any use of that is refused."""
        keeps_history = native.__name__ == "as_subclass"
        owner = natives.owner_of(native)
        given: Args = (*([] if owner is None else [owner]), *args, None, None)
        kind, tensor, *flags = (given[1], given[0], *given[2:]) if keeps_history else given
        if not self._recorder.is_on or kwargs or any(flags) or not isinstance(tensor, torch.Tensor):
            return None
        is_a_subclass = isinstance(kind, type) and issubclass(kind, torch.Tensor)
        if not is_a_subclass or not eager.is_traceable_class(kind) or eager.is_wrapper_class(type(tensor)):
            return None
        view = torch.ops.aten.alias.default if keeps_history else torch.ops.aten.detach.default
        return self._recast, (kind, tensor, view, lambda: native(*args)), {}

    def _recast(self, kind: type, tensor: torch.Tensor, view: Any, make: Callable[[], Any]) -> Any:
        tape = self._recorder.tape
        self._monitor.look_away()
        try:
            with eager.without_function_modes():
                recorded = view(self.fake_of(tensor))
            if self.pair and kind is torch.Tensor:
                return recorded
            with eager.outside_modes():
                made = eager.recast(torch.empty(0, device="cpu"), kind) if self.pair else make()
            if self.pair:
                self.pair(made, recorded)
            elif value := tape.value_of(recorded):
                tape.bind(made, value)
            return made
        finally:
            self._monitor.look_again()

"""What this thread is inside: a recording, a function whose modules are compiled, or a checkpoint."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from fatwood._pytorch import eager

if TYPE_CHECKING:
    from fatwood._capture.recording import Recording

ModuleCaller = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]

plain_module_call = getattr(torch.nn.Module, eager.MODULE_CALL)


class _Thread(threading.local):
    call_module: ModuleCaller | None = None
    is_inlining = False  # Whether compiled functions are to run as the Python that they are.
    recording: "Recording | None" = None
    checkpoint: Any = None  # The one that was open when inlining began.
    choices: Iterator[Any] | None = None  # While a checkpoint recomputes, how each call ran the first time.

    @property
    def may_compile(self) -> bool:
        """A recording that has been given up need not hold back the rest of its call."""
        is_given_up = self.recording is not None and self.recording.refusal is not None
        return not self.is_inlining or (is_given_up and not eager.saved_tensor_hooks(True))


thread = _Thread()
_patching = threading.Lock()
_patchers: list[None] = []


@contextlib.contextmanager
def changed(**values: Any) -> Iterator[None]:
    before = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(before)


def inlining(recording: "Recording | None") -> contextlib.AbstractContextManager[None]:
    return changed(is_inlining=True, recording=recording, checkpoint=eager.open_checkpoint())


def _call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if thread.call_module and thread.may_compile:
        return thread.call_module(module, args, kwargs)
    return plain_module_call(module, *args, **kwargs)


@contextlib.contextmanager
def compiling_modules(call_module: ModuleCaller) -> Iterator[None]:
    """PyTorch is as it was whenever no thread is in here."""
    with _patching:
        if not _patchers:
            setattr(torch.nn.Module, eager.MODULE_CALL, _call_module)
        _patchers.append(None)
    try:
        with changed(call_module=call_module):
            yield
    finally:
        with _patching:
            _patchers.pop()
            if not _patchers:
                setattr(torch.nn.Module, eager.MODULE_CALL, plain_module_call)


class _Recomputation:
    """A checkpoint needs the same tensors saved when it recomputes, so each call must run as before."""

    def __init__(self, recompute: Callable[..., Any]) -> None:
        self.choices: list[Any] = []
        self._recompute = recompute
        self._call_module = None if thread.is_inlining else thread.call_module

    def __call__(self, *args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(changed(choices=iter(self.choices), call_module=None))
            if self._call_module:
                stack.enter_context(compiling_modules(self._call_module))
            return self._recompute(*args)


def choices_of(checkpoint: Any) -> list[Any]:
    if not isinstance(checkpoint.recompute_fn, _Recomputation):
        checkpoint.recompute_fn = _Recomputation(checkpoint.recompute_fn)
    choices: list[Any] = checkpoint.recompute_fn.choices
    return choices

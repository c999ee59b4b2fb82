"""TorchScript's interpreter reads attributes and tensors where no recording can see it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

C: Any = torch._C


def _python_of(script: Any) -> Callable[..., Any] | None:
    """Only what was scripted means what its Python means. What was traced does not."""
    python = getattr(script, "_torchdynamo_inline", None)
    scripted = python and torch.jit._state._try_get_jit_cached_function(python)
    return python if scripted and scripted.qualified_name == script.qualified_name else None


@contextlib.contextmanager
def as_python(is_watched: Callable[[], bool], on_opaque: Callable[[], None]) -> Iterator[None]:
    """Calls a scripted function's Python in its place, and tells of any other call of TorchScript."""
    plain = {kind: kind.__call__ for kind in (C.ScriptFunction, C.ScriptMethod)}

    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_watched():
            if python := _python_of(script):
                return python(*args, **kwargs)
            on_opaque()
        return plain[type(script)](script, *args, **kwargs)

    with contextlib.ExitStack() as undo:
        for kind in plain:
            undo.enter_context(mock.patch.object(kind, "__call__", call))
        yield

"""Keeps the recorder's two modes on PyTorch's stacks, and takes them off as soon as a call is refused.

PyTorch goes other ways while any mode is active: transformer layers leave their fast paths, and
`torch.compile` stops compiling. The rest of a refused call must be plain eager.
"""

import contextlib

from fatwood._capture.record.escapes import Escapes
from fatwood._capture.record.recorder import Recorder
from fatwood._capture.watch.monitor import as_profiler
from fatwood._pytorch import eager


class Modes:
    def __init__(self, recorder: Recorder, escapes: Escapes) -> None:
        self._recorder, self._escapes = recorder, escapes
        self._are_on = False
        self._waiting = contextlib.ExitStack()

    def __enter__(self) -> None:
        self._recorder.__enter__()  # type: ignore[no-untyped-call]
        self._escapes.__enter__()  # type: ignore[no-untyped-call]
        self._are_on = True

    def __exit__(self, *_: object) -> None:
        self._try_to_withdraw()
        self._waiting.close()

    def withdraw(self) -> None:
        """PyTorch takes a mode off while its handler runs, and then puts it back, so this may wait."""
        self._try_to_withdraw()
        if self._are_on:
            self._waiting.enter_context(as_profiler(self))

    def __call__(self, *_event: object) -> None:
        self._try_to_withdraw()

    def _try_to_withdraw(self) -> None:
        if self._are_on and self._recorder.is_idle and eager.remove_modes(self._recorder, self._escapes):
            self._are_on = False
            self._waiting.close()

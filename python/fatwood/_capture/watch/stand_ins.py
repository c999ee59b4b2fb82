"""Runs something else in the place of a Python function, for a watched call.

A call from Python to Python cannot be intercepted, and programs import functions by name. So while a call
that can reach such a function is watched, the function has other code, which only asks `StandIn` what to run.
For every other thread that is the function as it was.
"""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from fatwood._capture.watch.state import State

PLACEHOLDER = "the function to call"

_lock = threading.Lock()


class Watcher(Protocol):
    state: State

    def is_looking(self) -> bool: ...
    def look_away(self) -> None: ...
    def look_again(self) -> None: ...


# It takes the arguments of a call, unwatched, and gives what to run. None leaves the call to the function.
Answer = Callable[[Watcher, tuple[Any, ...], dict[str, Any]], Callable[[], Any] | None]


class _Thread(threading.local):
    watcher: Watcher | None = None
    answers: dict[types.FunctionType, Answer]


_thread = _Thread()


class StandIn:
    """It is in force from the first `hold` to the last `release`."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function, self._holders = function, 0
        self._original = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        self._original.__kwdefaults__ = function.__kwdefaults__

    def hold(self) -> None:
        if not self._holders:
            self._function.__code__ = _calling(self, len(self._original.__code__.co_freevars))
        self._holders += 1

    def release(self) -> bool:
        """Returns whether that was the last."""
        self._holders -= 1
        if not self._holders:
            self._function.__code__ = self._original.__code__
        return not self._holders

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (watcher := _thread.watcher) and watcher.is_looking() and self._function in _thread.answers:
            watcher.look_away()
            try:
                if call := _thread.answers[self._function](watcher, args, kwargs):
                    return call()
            finally:
                watcher.look_again()
        return self._original(*args, **kwargs)


_stand_ins: dict[types.FunctionType, StandIn] = {}


def _calling(stand_in: StandIn, cell_count: int) -> types.CodeType:
    """A function only takes code with as many free variables as it has."""
    cells = "".join(f"cell{n}, " for n in range(cell_count))
    source = f"lambda {cells}: lambda *args, **kwargs: ({cells}{PLACEHOLDER!r}.run(args, kwargs),)[-1]"
    code = compile(source, __file__, "eval")
    for _ in range(2):
        code = next(item for item in code.co_consts if isinstance(item, types.CodeType))
    return code.replace(co_consts=tuple(stand_in if item == PLACEHOLDER else item for item in code.co_consts))


def is_stand_in(code: types.CodeType) -> bool:
    return code.co_filename == __file__


class StandIns:
    """Those of one recording. They may be added at any time, and are in force inside `active`."""

    def __init__(self) -> None:
        self._answers: dict[types.FunctionType, Answer] = {}
        self._is_active = False

    def add(self, function: types.FunctionType, answer: Answer) -> None:
        self._answers[function] = answer
        if self._is_active:
            _hold(function)

    @contextlib.contextmanager
    def active(self, watcher: Watcher) -> Iterator[None]:
        outer = vars(_thread).copy()
        _thread.watcher, _thread.answers, self._is_active = watcher, self._answers, True
        for function in self._answers:
            _hold(function)
        try:
            yield
        finally:
            vars(_thread).clear()
            vars(_thread).update(outer)
            self._is_active = False
            with _lock:
                for function in self._answers:
                    if _stand_ins[function].release():
                        del _stand_ins[function]


def _hold(function: types.FunctionType) -> None:
    with _lock:
        if function not in _stand_ins:
            _stand_ins[function] = StandIn(function)
        _stand_ins[function].hold()

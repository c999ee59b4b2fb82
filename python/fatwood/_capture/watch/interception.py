"""Handlers for one thread's calls of native callables. src/python/intercept.c says how they get there."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from fatwood import _core
from fatwood._capture.watch import natives
from fatwood._core import id

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Call = tuple[Callable[..., Any], Args, Kwargs]

# It runs before the call, unwatched. It may give another call to make in its place.
Handler = Callable[[Any, Args, Kwargs], Call | None]


def caller() -> types.FrameType:
    """For a handler: the frame that is making the call."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame


def giving(value: Any) -> Call:
    """A call that only gives this value."""
    return (value,).__getitem__, (0,), {}


def is_possible(native: Any) -> bool:
    is_intercepted = _core.intercept(native)
    if is_intercepted:
        _core.stop_intercepting(native)
    return is_intercepted


class Interception:
    """Handlers may be added at any time, and are in force inside `active`."""

    def __init__(self, is_watched: Callable[[types.FrameType], bool]) -> None:
        """That function says whether the calls that a frame makes are of interest just now."""
        self._is_watched = is_watched
        self._natives: dict[int, Any] = {}
        self._handlers: dict[int, Any] = {}
        self._redirected: dict[int, Any] | None = None

    def add(self, native: Any, handler: Handler, kinds: tuple[type, ...] = ()) -> None:
        """With `kinds`, it is only for the calls whose first argument is of exactly one of those classes."""

        def if_watched(*call: Any) -> Call | None:
            return handler(*call) if self._is_watched(sys._getframe(1)) else None

        is_new = id(native) not in self._natives
        self._natives[id(native)] = native
        self._handlers[id(native)] = (if_watched, *kinds) if kinds else if_watched
        if is_new:
            self._redirect(native)

    def add_for_one_call(self, method: Any, handler: Handler) -> None:
        """For a call that a profiler has just been told of, with an object that may have been made for it."""
        descriptor = vars(natives.definer_of(method) or object).get(method.__name__)
        if isinstance(descriptor, types.MethodDescriptorType):  # From Python 3.12 on, that is what is called.
            self.add(
                descriptor, lambda _, args, kwargs: handler(descriptor.__get__(args[0]), args[1:], kwargs)
            )

        def once(*call: Any) -> Call | None:
            del self._natives[id(method)], self._handlers[id(method)]
            if self._redirected and self._redirected.pop(id(method), None):
                _core.stop_intercepting(method)
            return handler(*call)

        if id(method) not in self._natives:
            self.add(method, once)

    def _redirect(self, native: Any) -> None:
        if self._redirected is not None and _core.intercept(native):
            self._redirected[id(native)] = native

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        redirected = self._redirected = {}
        outer = _core.set_handlers(self._handlers)
        try:
            for native in self._natives.values():
                self._redirect(native)
            yield
        finally:
            _core.set_handlers(outer)
            self._redirected = None
            for native in redirected.values():
                _core.stop_intercepting(native)

    def clear(self) -> None:
        self._natives.clear()
        self._handlers.clear()

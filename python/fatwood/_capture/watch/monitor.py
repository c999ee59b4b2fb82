"""Watches the Python of a call, as this thread's profiler: it tells the state what code is about to run."""

import contextlib
import functools
import importlib.util
import inspect
import logging
import os
import random
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fatwood import _core
from fatwood._capture.refusal import Refuse
from fatwood._capture.watch import libraries
from fatwood._capture.watch.bytecode import Chain, reads_of
from fatwood._capture.watch.calls import Calls
from fatwood._capture.watch.kinds import Kind, structure_of
from fatwood._capture.watch.nodes import Node
from fatwood._capture.watch.origins import is_library, module_of, package_of
from fatwood._capture.watch.reach import expose_within_reach
from fatwood._capture.watch.stand_ins import is_stand_in
from fatwood._core import id
from fatwood._pytorch import distributed, eager
from fatwood._pytorch import natives as of_torch

Frame = types.FrameType
Action = Callable[[Frame], None]

# What these do happens once however often they are called, or is no part of the user's program.
UNWATCHED = (
    "importlib.",
    "_frozen_importlib.",
    "warnings.",
    "_py_warnings.",
    "sympy.",
    *eager.SYMBOLIC_MACHINERY,
)
COMPILE_PATTERN = vars(re)["_compile"].__code__


@contextlib.contextmanager
def as_profiler(function: Callable[[Frame, str, Any], None]) -> Iterator[None]:
    """The caller must keep `function` alive for a while afterwards.

    A finalizer that runs as Python prepares to report an event may end this. Python 3.11 then still calls the
    function, to which it holds no reference.
    """
    outer = sys.getprofile()
    address = 0 if outer is None else _core.profiler_function(outer)
    sys.setprofile(function)
    try:
        yield
    finally:
        _core.restore_profiler(address, outer)


def can_watch() -> bool:
    """Python tells a profiler nothing while a trace function runs, as at a debugger's prompt."""
    events = []
    with as_profiler(lambda _frame, event, _argument: events.append(event)):
        (lambda: None)()
    return "call" in events


def _generator_states() -> tuple[Any, ...]:
    legacy = sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None
    return random.getstate(), legacy and (legacy[1].tobytes(), *legacy[2:])


class Monitor:
    def __init__(self, refuse: Refuse) -> None:
        self.calls = Calls(refuse, self._is_watched)
        self.state = self.calls.state
        self.blind_depth = 1  # While it is positive, the code that runs is an operator's or Fatwood's.
        self.seen: dict[tuple[int, int], tuple[types.CodeType, Action | None]] = {}  # By code and globals.
        self.skipped: Frame | None = None  # Nothing is watched until it returns.
        # src/python/events.c drops an event that these rule out. Each is by the identity of some code.
        self.idle: dict[int, dict[str, Any]] = {}  # With these globals, nothing happens when it starts,
        self.own: dict[int, dict[str, Any]] = {}  # and with these, its native calls are Fatwood's.
        self.reflective: dict[int, types.CodeType] = {}  # It may read anything of what a call gives it.
        self._refuse, self._profiler = refuse, types.MethodType(_core.filter_event, self)
        self._is_filling_cache = False
        self._imports: set[Chain] = set()  # Those whose modules may yet be loaded.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        generators, on_event = _generator_states(), self._profiler
        self.blind_depth, self.skipped = 1, None
        self._forget_codes()
        with self.calls.interception.active(), self.calls.stand_ins.active(self), as_profiler(on_event):
            try:
                yield
            finally:
                self.idle.clear()  # The globals hold the user's objects.
            is_whole = sys.getprofile() is on_event  # Python drops a profiler that meets an exception.
        if not is_whole:
            self._refuse("could not be watched to its end", is_transient=True)
        pairs = zip(generators, _generator_states(), strict=True)
        is_hidden = self.state.has_native_code or self.calls.may_draw_unseen
        if is_hidden and any(before != after for before, after in pairs):
            self._refuse("draws random numbers outside PyTorch", is_transient=None in generators)

    def _forget_codes(self) -> None:
        for table in (self.seen, self.idle, self.own):
            table.clear()

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs the user's code, inside `watching`."""
        self.blind_depth -= 1
        try:
            return call_for_the_user(function, args, kwargs)
        finally:
            self.blind_depth += 1

    def bodies(self) -> set[tuple[int, Node]]:
        """The identity of each code that this run has entered, with its globals if the state has those."""
        nodes = self.state.by_identity
        found = {(code, nodes[namespace]) for code, namespace in self.seen if namespace in nodes}
        return found & self.state.entered.keys()

    def is_looking(self) -> bool:
        return not self.blind_depth and not self.skipped

    def look_away(self) -> None:
        """Until `look_again`. Even a profiler that returns at once makes Python several times slower."""
        self.blind_depth += 1
        _core.pause_watching(True)

    def look_again(self) -> None:
        _core.pause_watching(False)
        self.blind_depth -= 1

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        self.blind_depth += 1
        _core.pause_watching(True)
        try:
            return function(*args)
        finally:
            _core.pause_watching(False)
            self.blind_depth -= 1

    def _is_watched(self, frame: Frame) -> bool:
        return not self.blind_depth and not self.skipped and _calls_for_the_user(frame)

    def on_event(self, frame: Frame, event: str, argument: Any) -> None:
        self.blind_depth += 1
        try:
            if self.skipped:
                self._resume(frame, argument)
            elif event == "call":
                known = self.seen.get((id(code := frame.f_code), id(frame.f_globals)))
                if id(code) in self.state.special_methods:
                    self.state.add_special_methods(code, _first_argument(frame))
                if action := known[1] if known else self._meet(frame):
                    action(frame)
            elif event == "return":
                self._hand_back(frame, argument)
            elif _calls_for_the_user(frame):
                self.calls.on_call(argument)
        finally:
            self.blind_depth -= 1

    def _meet(self, frame: Frame) -> Action | None:
        """Returns what to do whenever this code starts."""
        action = None if _is_ours(frame) else self._special_action(frame) or self._enter(frame)
        self.seen[id(frame.f_code), id(frame.f_globals)] = frame.f_code, action
        if not action:
            self.idle[id(frame.f_code)] = frame.f_globals
        if not _calls_for_the_user(frame):
            self.own[id(frame.f_code)] = frame.f_globals
        return action

    def _enter(self, frame: Frame) -> Action | None:
        code, reads = frame.f_code, reads_of(frame.f_code)
        self.state.enter(code, frame.f_globals)
        for level, (name, *rest) in reads.imports:
            with contextlib.suppress(ImportError):  # Then the statement will raise it too.
                package = frame.f_globals.get("__package__")
                self._imports.add((importlib.util.resolve_name("." * level + name, package), *rest))
        self._add_imports()
        if (
            code is torch.nn.Module.__getattr__.__code__
        ):  # A search from each module would visit all below it.
            return self._expose_class_name
        is_named_by_caller = code is torch.nn.Module.__setattr__.__code__
        if not (reads.reflects or reads.parts_of_functions) or is_named_by_caller:
            return None
        self.reflective[id(code)] = code
        return self._reflect

    def _special_action(self, frame: Frame) -> Action | None:
        code, module = frame.f_code, module_of(frame.f_globals)
        if id(code) in self.state.memoized:
            return self._on_memoized
        if (module, code.co_name) in libraries.known_branches:
            return self._follow_branch
        if not is_library(frame.f_globals):
            return None
        if (
            f"{module}.".startswith(UNWATCHED)
            or code is COMPILE_PATTERN
            or (module, code.co_name) in of_torch.LOOKUPS
        ):
            return self._skip
        if f"{module}.".startswith(distributed.MACHINERY):
            return lambda _: self._refuse("calls into torch.distributed")
        if eager.enters_dynamo(frame):
            return lambda _: self._refuse("calls torch.compile")
        if code is logging.Logger.isEnabledFor.__code__:
            return functools.partial(self._probe, "isEnabledFor", "level")
        if code is type(os.environ).__getitem__.__code__:
            return functools.partial(self._probe, "get", "key")
        return self._on_log if code is logging.Logger._log.__code__ else None

    def _follow_branch(self, frame: Frame) -> None:
        if names := libraries.known_branches[module_of(frame.f_globals), frame.f_code.co_name](frame):
            self.state.learn(names)
        elif action := self._enter(frame):
            action(frame)

    def _skip(self, frame: Frame) -> None:
        self.skipped, self._is_filling_cache = frame, False

    def _resume(self, frame: Frame, result: Any) -> None:
        self.skipped = None
        is_imported = frame.f_code is importlib.import_module.__code__
        if is_imported or (self._is_filling_cache and not is_library(frame.f_globals)):
            self.state.add_constant(result, f"{frame.f_code.co_name}()")
        self._hand_back(frame, result)
        self._add_imports()

    def _hand_back(self, frame: Frame, result: Any) -> None:
        if frame.f_back and id(frame.f_back.f_code) in self.reflective:
            expose_within_reach(self.state, frame.f_back.f_code, [result])

    def _add_imports(self) -> None:
        if not self._imports and not self.calls.imports:
            return
        self._imports.update((name,) for name in self.calls.imports)
        self.calls.imports.clear()
        for chain in [chain for chain in self._imports if chain[0] in sys.modules]:
            self._imports.remove(chain)
            self.state.add_import(chain)

    def finish(self) -> None:
        """Comes after the call. A module that it could not import must stay missing."""
        self._add_imports()
        for chain in self._imports:
            self.state.add_import(chain[:1])
        self.state.settle_libraries()
        self.state.guard_caches()

    def _on_memoized(self, frame: Frame) -> None:
        """What a miss does happens only once, if the same arguments can come again."""
        wrapper = self.state.memoized[id(frame.f_code)]
        misses = wrapper.cache_info().misses
        if misses == self.state.misses[id(frame.f_code)]:  # The function is also called without its cache.
            if action := self._enter(frame):
                action(frame)
            return
        self.state.misses[id(frame.f_code)] = misses
        if not is_library(frame.f_globals):
            if self.calls.override:
                self._refuse(f"would put a fake value in the cache of {frame.f_code.co_name}")
            if any(self._is_a_new_key(value) for value in frame.f_locals.values()):
                self._refuse(f"adds to the cache of {frame.f_code.co_name} at every call", is_transient=True)
        self.skipped, self._is_filling_cache = frame, True

    def _is_a_new_key(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return any(map(self._is_a_new_key, value))
        is_by_identity = (
            isinstance(value, torch.Tensor) or inspect.getattr_static(value, "__hash__") is object.__hash__
        )
        is_atom = structure_of(type(value)).kind in (
            Kind.ATOM,
            Kind.CLASS,
            Kind.FIXED,
            Kind.FUNCTION,
            Kind.MODULE,
        )
        return is_by_identity and not is_atom and id(value) not in self.state.by_identity

    def _probe(self, method: str, parameter: str, frame: Frame) -> None:
        owner, argument = frame.f_locals["self"], frame.f_locals[parameter]
        self.calls.probes[id(owner), argument] = getattr(owner, method), (argument,)
        self._skip(frame)

    def _on_log(self, frame: Frame) -> None:
        self._refuse("logs a message", is_transient=True)
        self._skip(frame)

    def _expose_class_name(self, frame: Frame) -> None:
        self.state.expose_function(type(_first_argument(frame)), ["__name__"])

    def _reflect(self, frame: Frame) -> None:
        names = [chain[0] for chain in reads_of(frame.f_code).globals]
        named = [scope.get(name) for name in names for scope in (frame.f_globals, frame.f_builtins)]
        expose_within_reach(self.state, frame.f_code, [*frame.f_locals.values(), *named])


def _first_argument(frame: Frame) -> Any:
    code = frame.f_code
    if code.co_argcount:
        return frame.f_locals.get(code.co_varnames[0])
    has_rest = code.co_flags & inspect.CO_VARARGS
    rest = frame.f_locals.get(code.co_varnames[code.co_kwonlyargcount]) if has_rest else None
    return rest[0] if type(rest) is tuple and rest else None


def _is_ours(frame: Frame) -> bool:
    return package_of(frame.f_globals.get("__name__")) == "fatwood" or is_stand_in(frame.f_code)


def call_for_the_user(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Fatwood's other calls are not watched. This one is, since the function may be native."""
    return function(*args, **kwargs)


def _calls_for_the_user(frame: Frame) -> bool:
    return not _is_ours(frame) or frame.f_code is call_for_the_user.__code__

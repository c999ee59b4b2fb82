"""Watches the Python of a call: it tells the state what code runs, and looks for effects on the outside."""

import builtins
import contextlib
import dis
import functools
import importlib.util
import logging
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from fatwood import _core
from fatwood._capture.refusal import Refuse
from fatwood._capture.watch import stand_ins
from fatwood._capture.watch.origins import is_trusted, module_of, package_of, user_line
from fatwood._capture.watch.state import Node, State
from fatwood._pytorch import distributed, eager, torchscript

IMPORT = dis.opmap["IMPORT_NAME"]
REFLECTIVE_NAMES = frozenset({"__dict__", "__getstate__", "__reduce_ex__", "vars"})

# The modules written in C whose functions depend on their arguments alone. Any other is refused.
PURE_MODULES = """
    _abc _bisect _collections _contextvars _functools _heapq _json _operator _sre _string _struct _thread
    _typing _warnings _weakref builtins cmath collections itertools math numpy re sys torch types typing
    unicodedata weakref
""".split()
IMPURE_FUNCTIONS = frozenset(
    ["breakpoint", "exec", "globals", "input", "open", "print", "start_joinable_thread", "start_new_thread"]
)
UNWATCHED = (
    *("importlib.", "_frozen_importlib.", "warnings.", "_py_warnings.", "inspect.", "sympy."),
    *eager.SYMBOLIC_MACHINERY,
)
LIST_WRITERS = frozenset(["append", "clear", "extend", "insert", "pop", "remove"])


class _Tattler:
    """A stream that tells when it is written to, as native code may do unseen."""

    def __init__(self, stream: Any, tell: Callable[[], None]) -> None:
        self._stream, self._tell = stream, tell

    def write(self, text: str) -> Any:
        self._tell()
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _generator_states() -> tuple[Any, ...]:
    legacy = sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None
    return random.getstate(), legacy and (legacy[1].tobytes(), *legacy[2:])


class Monitor:
    def __init__(self, state: State, refuse: Refuse) -> None:
        self.probes: dict[tuple[int, Any], eager.Probe] = {}  # Calls that gave the code something to go by.
        self.namespaces: dict[int, dict[str, Any]] = {}  # The globals of the code that is not trusted.
        self.writing_lines: dict[Node, str] = {}  # For each list that was written to.
        self.blind_depth = 1  # While it is positive, the code that runs is an operator's or Fatwood's.
        self.is_rehearsal = False
        self._state, self._refuse = state, refuse
        self._thread = threading.get_ident()
        self._skipped: types.FrameType | None = None
        self._codes: dict[int, tuple[types.CodeType, Callable[[types.FrameType], None] | None]] = {}
        self._imported: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        replaced: stand_ins.StandIns = {
            (builtins, name): self._naming(getattr(builtins, name))
            for name in ("getattr", "hasattr", "setattr", "delattr")
        }
        for name in ("stdout", "stderr"):
            if stream := getattr(sys, name):
                replaced[sys, name] = _Tattler(stream, self._on_output)
        with stand_ins.in_place(replaced), contextlib.ExitStack() as undo:
            undo.enter_context(torchscript.as_python(self._sees, lambda: self._refuse("calls TorchScript")))
            generators, profiler = _generator_states(), sys.getprofile()
            undo.callback(getattr(profiler, "enable", None) or functools.partial(sys.setprofile, profiler))
            self.blind_depth, self._skipped = 1, None
            sys.setprofile(self._on_event)
            yield
        if any(a and a != b for a, b in zip(generators, _generator_states(), strict=True)):
            self._refuse("draws random numbers outside PyTorch", may_pass=True)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs the user's code, inside `watching`."""
        self.blind_depth -= 1
        try:
            return function(*args, **kwargs)
        finally:
            self.blind_depth += 1

    def look_away(self) -> None:
        """Until `look_again`. Even a profiler that returns at once makes Python several times slower."""
        self.blind_depth += 1
        _core.pause_profiling(True)

    def look_again(self) -> None:
        _core.pause_profiling(False)
        self.blind_depth -= 1

    def _sees(self) -> bool:
        return not self.blind_depth and not self._skipped and threading.get_ident() == self._thread

    def _naming(self, accessor: Callable[..., Any]) -> Callable[..., Any]:
        """The name of an attribute may be computed."""
        names = self._state.names

        def access(target: Any, name: Any, /, *rest: Any) -> Any:
            if type(name) is str and name not in names and self._sees():
                self.blind_depth += 1
                self._state.learn([name])
                self.blind_depth -= 1
            return accessor(target, name, *rest)

        return access

    def _on_output(self) -> None:
        frame: types.FrameType | None = sys._getframe()
        while frame and package_of(module_of(frame.f_globals)) not in ("warnings", "_py_warnings"):
            frame = frame.f_back
        if self._sees() and not frame:
            self._refuse("prints")

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self.blind_depth:
            return
        if self._skipped:
            if event == "return" and frame is self._skipped:
                self._resume(argument)
        elif event == "call":
            known = self._codes.get(id(frame.f_code))
            if known is None or known[1]:
                self.blind_depth += 1
                action = known[1] if known else self._meet(frame)
                if action:
                    action(frame)
                self.blind_depth -= 1
        elif event == "c_call" and package_of(module_of(frame.f_globals)) != "fatwood":
            self.blind_depth += 1
            self._on_native_call(argument)
            self.blind_depth -= 1

    def _meet(self, frame: types.FrameType) -> Callable[[types.FrameType], None] | None:
        """Returns what to do whenever this code starts."""
        code, module = frame.f_code, module_of(frame.f_globals)
        action = self._special_action(code, module)
        if not action and package_of(module) != "fatwood":
            self._state.enter(code, frame.f_globals)
            if not is_trusted(module):
                self.namespaces[id(frame.f_globals)] = frame.f_globals
                self._note_imports(code, frame.f_globals.get("__package__"))
            is_reflective = not REFLECTIVE_NAMES.isdisjoint((*code.co_names, *code.co_consts))
            if is_reflective and (module == "copy" or not is_trusted(module)):
                action = self._reflect
        self._codes[id(code)] = code, action
        return action

    def _special_action(
        self, code: types.CodeType, module: object
    ) -> Callable[[types.FrameType], None] | None:
        # What these do happens once however often they are called, or does not matter.
        if id(code) in self._state.memoized or f"{module}.".startswith(UNWATCHED):
            return self._skip
        if f"{module}.".startswith(distributed.MACHINERY):
            return lambda _: self._refuse("calls into torch.distributed")
        if code is logging.Logger.isEnabledFor.__code__:
            return lambda frame: self._probe(
                frame, frame.f_locals["self"].isEnabledFor, frame.f_locals["level"]
            )
        if code is type(os.environ).__getitem__.__code__:
            return lambda frame: self._probe(frame, frame.f_locals["self"].get, frame.f_locals["key"])
        if code is logging.Logger._log.__code__:
            return self._on_log
        return None

    def _skip(self, frame: types.FrameType) -> None:
        self._skipped = frame

    def _resume(self, result: Any) -> None:
        assert self._skipped
        frame, self._skipped = self._skipped, None
        self.blind_depth += 1
        if id(frame.f_code) in self._state.memoized and not is_trusted(type(result).__module__):
            self._state.add_constant(result, f"{frame.f_code.co_name}()")
        self._add_imported()
        self.blind_depth -= 1

    def _probe(self, frame: types.FrameType, method: Any, argument: Any) -> None:
        self.probes[id(method.__self__), argument] = method, (argument,)
        self._skip(frame)

    def _on_log(self, frame: types.FrameType) -> None:
        self._refuse("logs a message", may_pass=True)
        self._skip(frame)

    def _reflect(self, frame: types.FrameType) -> None:
        named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
        self._state.reflect(frame.f_code, [*frame.f_locals.values(), *named])

    def _note_imports(self, code: types.CodeType, package: str | None) -> None:
        if IMPORT not in code.co_code[::2]:
            return
        levels = (
            {level for level in code.co_consts if type(level) is int and 0 < level < 8} if package else set()
        )
        for name in {step.argval for step in dis.get_instructions(code) if step.opcode == IMPORT}:
            self._imported |= {name, name.partition(".")[0]}
            for level in levels:
                with contextlib.suppress(ImportError):
                    self._imported.add(importlib.util.resolve_name("." * level + name, package))
        self._add_imported()

    def _add_imported(self) -> None:
        for name in self._imported & sys.modules.keys():
            self._imported.remove(name)
            self._state.add_constant(sys.modules[name], name)

    def _on_native_call(self, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if isinstance(owner, list):
            if name in LIST_WRITERS and (node := self._state.by_identity.get(id(owner))):
                self.writing_lines[node] = user_line()
            return
        module = getattr(function, "__module__", None) or _defining_module(owner, name)
        package = package_of(module)
        is_effect = package == "torch" and name.startswith(eager.NATIVE_EFFECTS) and not self.is_rehearsal
        is_pure = package in PURE_MODULES and not str(module).startswith("numpy.random")
        if is_effect or not is_pure or name in IMPURE_FUNCTIONS:
            self._refuse("prints" if function is print else f"calls {module}.{name}")


def _defining_module(owner: Any, name: str) -> str:
    kind = owner if isinstance(owner, type) and hasattr(owner, name) else type(owner)
    definers = [base for base in (*kind.__mro__, *type(kind).__mro__) if name in vars(base)]
    written_in_c = [base for base in definers if not isinstance(vars(base)[name], types.FunctionType)]
    return written_in_c[0].__module__ if written_in_c else "builtins"

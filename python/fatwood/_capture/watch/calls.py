"""What each call of native code means to a recording.

It hears of a call in two ways. The profiler tells of those that bytecode makes. Any other is made by native
code, such as `map` or `partial`, with a callable that the call could reach or has handed over, and so each of
those is intercepted beforehand. Interception also shows the arguments, which is how a computed attribute gets
its guard.
"""

import abc
import builtins
import collections
import functools
import inspect
import itertools
import operator
import re
import sys
import time
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from fatwood._capture.refusal import Refuse, UnreplayableError
from fatwood._capture.watch import flex, interception, kinds, libraries, natives, repeatable
from fatwood._capture.watch.accidents import Accidents
from fatwood._capture.watch.bytecode import PARTS_OF_FUNCTIONS, reads_of
from fatwood._capture.watch.interception import Args, Call, Handler, Interception, Kwargs, caller, giving
from fatwood._capture.watch.natives import Behavior
from fatwood._capture.watch.nodes import Node
from fatwood._capture.watch.origins import is_library, module_of, package_of, user_line
from fatwood._capture.watch.reach import expose_within_reach
from fatwood._capture.watch.stand_ins import StandIns, Watcher
from fatwood._capture.watch.state import State, is_atomic, names_in_getter
from fatwood._pytorch import eager, torchscript
from fatwood._pytorch import natives as of_torch
from fatwood._pytorch.flex import is_function as is_flex_attention

# These call what they are given.
HIGHER_ORDER = (
    *(filter, iter, map, max, min, sorted, list.sort, functools.partial, functools.reduce),
    *(collections.defaultdict, itertools.accumulate, itertools.dropwhile, itertools.filterfalse),
    *(itertools.groupby, itertools.starmap, itertools.takewhile, getattr(operator, "call", map)),
)

# Natively compiled code is most likely to call these, and shows no names that would lead to them.
COMMON_EFFECTS = (print, input, open, time.monotonic, time.perf_counter, time.sleep, time.time, time.time_ns)

READERS_OF_ALL = frozenset(["__getstate__", "__reduce__", "__reduce_ex__"])
FORMATTERS = frozenset(["format", "format_map"])
LIST_WRITERS = frozenset(["append", "clear", "extend", "insert", "pop", "remove"])
NOTED_METHODS = READERS_OF_ALL | FORMATTERS | LIST_WRITERS


class Calls:
    def __init__(self, refuse: Refuse, is_watched: Callable[[types.FrameType], bool]) -> None:
        self.stand_ins = StandIns()
        self.state = State(refuse, self._meet, self._note_context, self._stand_in_for, self._meet_counter)
        self.interception = Interception(is_watched)
        self.accidents = Accidents(self.interception)
        self.probes: dict[Any, eager.Probe] = {}  # Calls that read a setting.
        self.warnings: list[Callable[[], None]] = []  # Each gives one again.
        self.writing_lines: dict[Node, str] = {}  # For each list that was written to.
        self.appends: collections.Counter[Node] = collections.Counter()  # How often to each, in this thread.
        self.imports: set[str] = set()
        self.passing_addresses: set[str] = set()  # What `id` has given for objects that the call made.
        self.may_draw_unseen = False
        # No more need be heard of these: functions by their identity, and methods by their class's and name.
        self.harmless: dict[Any, Any] = {}

        # A rehearsal's own handling of a method. It gives None to leave the method to the table.
        self.override: Callable[[Any], Handler | None] | None = None
        self.on_pass: Handler | None = None  # For a call of autograd's engine.
        self.on_new_class: Handler | None = None  # For one that gives a tensor another class.
        self.on_repeatable: Handler | None = None  # For those of repeatable.py. It gives None to decline.
        self._refuse = refuse
        self._switched: dict[eager.Probe, Any] = {}  # What each setting was before the call first set it.
        self._methods: list[Any] = []  # The native methods that the call can reach.
        self._behaviors: dict[Any, Behavior] = {}
        self._filters = warnings.filters
        for handler, natives_ in (
            (self._on_access, (getattr, hasattr, setattr, delattr)),
            (self._on_vars, [vars]),
            (self._on_getter, (operator.attrgetter, operator.methodcaller)),
            (self._on_format, (str.format, str.format_map)),
            (self._on_identity, (id, hash)),
            (self.on_higher_order, HIGHER_ORDER),
            (self._on_abstract_test, [vars(abc)["_abc_instancecheck"], vars(abc)["_abc_subclasscheck"]]),
            (self._on_warning, [warnings.warn]),
            (self._on_import, [builtins.__import__]),
            (self._on_script, torchscript.ENTRIES),
            (self._on_effect, COMMON_EFFECTS),
        ):
            for native in natives_:
                self.interception.add(native, handler)

    def release(self) -> None:
        """The user's objects must not wait for the collector."""
        self.interception.clear()
        self.on_pass = self.on_new_class = self.on_repeatable = None
        for holder in (self.probes, self.harmless, self._methods, self._behaviors):
            holder.clear()

    def start_rehearsal(self, override: Callable[[Any], Handler | None]) -> None:
        self.override = override
        self.harmless.clear()
        for method in self._methods:
            self._meet(method)

    def switched_settings(self) -> list[str]:
        """Those that the call has not put back."""
        return [call.__name__ for (call, args), before in self._switched.items() if call(*args) != before]

    def on_call(self, native: Any) -> None:
        """Bytecode is about to call it."""
        owner = natives.owner_of(native)
        self.accidents.note_native(native)
        if owner is None:
            self._meet(native)
            if not self._handler_of(native, None):
                self.harmless[id(native)] = native
            return
        self._note_method(native, owner)
        if handler := self._handler_of(native, owner):
            self.interception.add_for_one_call(native, handler)
        elif not isinstance(owner, type) and native.__name__ not in NOTED_METHODS:
            self.harmless[id(type(owner)), native.__name__] = type(owner)

    def _meet(self, native: Any) -> None:
        if isinstance(native, type) and issubclass(native, natives.WITH_CONTEXT):
            self.interception.add(native, lambda kind, *_: self._note_context(kind))
        owner = natives.owner_of(native)
        if owner is not None and not self.override:
            self._methods.append(native)
        if owner is not None:
            self._note_method(native, owner)
        if handler := self._handler_of(native, owner):
            self.interception.add(native, handler)
            if not isinstance(native, type) and not interception.is_possible(native):
                self._on_hidden(native)

    def _stand_in_for(self, function: types.FunctionType) -> bool:
        if is_flex_attention(function):
            self.stand_ins.add(function, flex.usual_call)
        elif repeatable.is_function(function):
            self.stand_ins.add(function, functools.partial(self._on_repeatable_function, function))
        else:
            return False
        return True

    def _on_repeatable_function(
        self, function: types.FunctionType, _watcher: Watcher, args: Args, kwargs: Kwargs
    ) -> Callable[[], Any] | None:
        call = self.on_repeatable and self.on_repeatable(function, args, kwargs)
        return functools.partial(call[0], *call[1], **call[2]) if call else None

    def _on_repeatable_method(self, method: Any, args: Args, kwargs: Kwargs) -> Call | None:
        owner = method.__self__
        function = getattr(type(owner), method.__name__)
        if not (call := self.on_repeatable and self.on_repeatable(function, (owner, *args), kwargs)):
            self._on_effect(method, args, kwargs)
        return call or None

    def _meet_counter(self, node: Node) -> None:
        if not repeatable.is_small(node.value):
            self._refuse(f"uses {node.path}, whose state cannot be seen (a count)")
        self.interception.add(next, self._on_next)

    def _on_next(self, native: Any, args: Args, _kwargs: Kwargs) -> Call | None:
        if not args or type(args[0]) is not itertools.count or id(args[0]) not in self.state.by_identity:
            return None
        if not (call := self.on_repeatable and self.on_repeatable(native, args[:1], {})):
            self._refuse("advances a count in a checkpoint or a backward pass")
        return call or None

    def _note_context(self, kind: type) -> None:
        for base, context in natives.CONTEXTS.items():
            if issubclass(kind, base):
                self.probes[context] = context, ()

    def _on_hidden(self, native: Any) -> None:
        """No call of it would be seen. But a draw from NumPy's own generator shows in its state."""
        module, name = natives.name_of(native)
        if module == "numpy.random" and name not in ("default_rng", "get_state", "seed", "set_state"):
            self.may_draw_unseen = True
        else:
            self._refuse(f"may call {module}.{name} unseen")

    def _note_method(self, method: Any, owner: Any) -> None:
        name = method.__name__
        if name in FORMATTERS and isinstance(owner, str):
            self._on_format(method, (owner,), {})
        elif name in READERS_OF_ALL:
            self.state.expose(owner)
        elif name in LIST_WRITERS and (node := self.state.by_identity.get(id(owner))):
            self.writing_lines[node] = user_line()
            self.appends[node] += name == "append"

    def _handler_of(self, native: Any, owner: Any) -> Handler | None:
        if self.override and owner is not None and (handler := self.override(native)):
            return handler
        if owner is sys.modules:
            return self._on_import
        if owner is not None and of_torch.runs_the_engine(native, owner):
            return lambda *call: self.on_pass and self.on_pass(*call)
        if repeatable.is_method(native, owner):
            return self._on_repeatable_method
        if of_torch.changes_the_class(native) and package_of(natives.name_of(native)[0]) == "torch":
            return lambda *call: self.on_new_class and self.on_new_class(*call)
        key = (
            native if owner is None else (owner if isinstance(owner, type) else type(owner), native.__name__)
        )
        behavior = self._behaviors.get(key) or self._behaviors.setdefault(key, natives.behavior_of(native))
        if behavior is Behavior.PURE:
            return None
        if behavior is Behavior.EFFECT:
            return self._on_effect
        return self._on_setting if behavior is Behavior.SETTING else self._on_switch

    def _on_effect(self, native: Any, args: Args, kwargs: Kwargs) -> None:
        module, name = natives.name_of(native)
        if package_of(module) == "torch" and of_torch.is_dispatching(caller()):
            return
        if of_torch.is_own_lock(owner := natives.owner_of(native)):
            return
        is_lock = module == "_thread" and owner is not None
        reason = "takes a lock" if is_lock else "prints" if native is print else f"calls {module}.{name}"
        try:
            # Code that sets itself up at its first call takes locks, registers classes and loads libraries.
            self._refuse(reason, is_transient=is_lock or module in ("_abc", "_ctypes"))
        except UnreplayableError:
            if name == "__exit__":  # A rehearsal stops here, but `with` has entered the block unseen.
                native(*args, **kwargs)
            raise

    def _on_setting(self, native: Any, args: Args, kwargs: Kwargs) -> None:
        if is_atomic(args) and is_atomic(
            tuple(kwargs.values())
        ):  # Otherwise it tells a fact of its argument.
            call = functools.partial(native, **kwargs) if kwargs else native
            self.probes[native, args, tuple(kwargs.items())] = call, args

    def _on_switch(self, native: Any, args: Args, _kwargs: Kwargs) -> None:
        getter = of_torch.getter_of(native)
        if (getter, args[:-1]) not in self._switched:
            self._switched[getter, args[:-1]] = getter(*args[:-1])
            self._on_setting(getter, args[:-1], {})

    def _on_access(self, native: Any, args: Args, _kwargs: Kwargs) -> None:
        if len(args) >= 2 and isinstance(name := args[1], str):
            if native in (setattr, delattr) and not is_library(caller().f_globals):
                self.state.stores.add(name)
            if isinstance(args[0], types.ModuleType):
                self.state.add_attribute_of(args[0], name)
            if name in PARTS_OF_FUNCTIONS:
                self.state.expose_function(args[0], [name])
            if name == "__dict__":
                self.state.expose(args[0])
            elif name not in self.state.computed_names:
                self.state.learn([str.__str__(name)])
            if native is getattr and reads_of(code := caller().f_code).reflects:
                expose_within_reach(self.state, code, [inspect.getattr_static(args[0], name, None)])

    def _on_vars(self, _native: Any, args: Args, _kwargs: Kwargs) -> None:
        for value in args:
            self.state.expose(value)

    def _on_getter(self, native: Any, args: Args, kwargs: Kwargs) -> Call:
        self.state.learn_unseen(names_in_getter(getter := native(*args, **kwargs)))
        return giving(getter)

    def _on_format(self, _native: Any, args: Args, _kwargs: Kwargs) -> None:
        if args and isinstance(args[0], str) and "." in args[0]:
            self.state.learn_unseen(re.findall(r"\.([^.\[!:}]+)", args[0]))

    def _on_identity(self, native: Any, args: Args, _kwargs: Kwargs) -> None:
        """A hash only finds a key, and a copy's memo is gone with it. Guards on aliasing cover both."""
        frame = caller()
        if frame.f_code is not torch.Tensor.__hash__.__code__ and module_of(frame.f_globals) != "copy":
            self.accidents.note_identity(native, args, frame)
            pending = list(args)
            while pending:
                if not self.state.identify(value := pending.pop()) and native is id:
                    self.passing_addresses.add(repr(id(value)))
                pending += value if isinstance(value, tuple | frozenset) else ()

    def on_higher_order(self, _native: Any, args: Args, kwargs: Kwargs) -> None:
        for value in (*args[:2], *kwargs.values()):
            if isinstance(value, natives.BUILTINS) or (type(value) is type and kinds.is_native_class(value)):
                self.accidents.note_native(value)
                self._meet(value)
            elif isinstance(value, types.MethodWrapperType):
                self.state.expose(value.__self__)

    def _on_abstract_test(self, native: Any, args: Args, _kwargs: Kwargs) -> None:
        """`register` can make a class one of the user's abstract ones at any time."""
        kind = args[1] if "subclass" in native.__name__ else type(args[1])
        if not self.override and not libraries.owns_class(args[0]):
            self.probes[id(kind), id(args[0])] = issubclass, (kind, args[0])

    def _on_import(self, _native: Any, args: Args, _kwargs: Kwargs) -> None:
        self.imports.update(name for name in args[:1] if type(name) is str)
        for name in self.imports & sys.modules.keys():
            self.state.add_import((name,))

    def _on_script(self, _native: Any, args: Args, kwargs: Kwargs) -> Call | None:
        if python := torchscript.python_of(args[0]):
            return python, args[1:], kwargs
        self._refuse("calls TorchScript")
        return None

    def _on_warning(self, _native: Any, args: Args, kwargs: Kwargs) -> Call | None:
        """A replay gives it again, unless the call has filters of its own around it."""
        if self.override:
            return giving(None)
        if warnings.filters is self._filters:
            self.warnings.append(_repeater(caller(), *args, **kwargs))
            self.probes["warnings"] = (
                _warning_filters,
                (),
            )  # One may make it an error, which the call may catch.
        return None


def _warning_filters() -> tuple[Any, ...]:
    return tuple(entry for entry in warnings.filters if entry[0] == "error")


def _repeater(
    frame: types.FrameType, message: Any, category: Any = None, stacklevel: int = 1, *_: Any, **__: Any
) -> Callable[[], None]:
    for _level in range(1, stacklevel):
        frame = frame.f_back or frame
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    place = frame.f_code.co_filename, frame.f_lineno, module_of(frame.f_globals), registry
    return functools.partial(warnings.warn_explicit, message, category or UserWarning, *place)

"""The state as it was before the call, for a rehearsal to run on.

Other threads may be using the model, so a rehearsal puts nothing into the user's objects. It gets copies of
the instances, containers and closures that the call reached. A copy of a function also has globals of its
own. Tensors are not copied: `substitution.py` puts their fakes in as they are handed to PyTorch.

Some objects must stay *shared*: those that cannot be copied, those whose identity matters, and whatever these
lead to. Classes are among them, and so are the globals that their methods read. If a symbol or a change lies
there, the rehearsal can only borrow the user's own objects, which it may if the process has no other thread.
"""

import collections
import contextlib
import functools
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fatwood._capture.watch.bytecode import reads_of
from fatwood._capture.watch.changes import (
    Change,
    find_changes,
    make_tuple,
    recorded_items,
    set_field,
    set_items,
)
from fatwood._capture.watch.kinds import Absent, Kind, structure_of
from fatwood._capture.watch.nodes import Node, attributes_of
from fatwood._capture.watch.origins import is_library
from fatwood._capture.watch.state import State, is_known_by_parts
from fatwood._core import Fetch, id

PLAINEST = (dict, collections.OrderedDict, list, str, int, bool)  # Most of a model's objects.

Body = tuple[int, Node]  # The identity of some code, and the globals that it runs with.


def is_only_thread() -> bool:
    return len(sys._current_frames()) == 1


class Loan:
    """The user's own objects, wound back for a while. It has the methods of an `Isolation`."""

    private_bodies: frozenset[Body] = frozenset()

    def __init__(self, state: State, changes: list[Change]) -> None:
        self._state, self._changes = state, changes

    @staticmethod
    def is_private(node: Node) -> bool:
        """Whether something else can be put in its place."""
        while node.parent and node.parent.kind is Kind.TUPLE:
            node = node.parent
        holder = node.parent
        is_named = isinstance(node.key, str) and holder is not None and _builder_of(holder.type) is None
        return holder is None or is_named or (holder.kind in (Kind.LIST, Kind.DICT) and type(node.key) is int)

    @staticmethod
    def allows(change: Change) -> bool:
        return change.setter is not None

    @contextlib.contextmanager
    def copied(self, numbers: Mapping[Node, Any]) -> Iterator[None]:
        originals: dict[Node, Any] = {}
        try:
            for number, value in numbers.items():
                originals[number], number.value = number.value, value
                holder = number.parent
                while holder and holder.kind is Kind.TUPLE:
                    originals.setdefault(holder, holder.value)
                    holder.value = make_tuple(
                        holder.type, *(item.value for item in holder.children(Fetch.INDEX))
                    )
                    holder = holder.parent
            self._wind_back()
            yield
        finally:
            for node, value in originals.items():
                node.value = value
            self._wind_back()
            for change in self._changes:
                assert change.setter
                change.setter(change.node.value, change.key, change.new)

    def _wind_back(self) -> None:
        """Makes each object hold the values of its node's children."""
        for change in find_changes(self._state):
            if change.setter:
                change.setter(change.node.value, change.key, change.old)


class Isolation:
    def __init__(self, state: State, pinned: Iterable[Body] = ()) -> None:
        """The `pinned` code has been seen to run with the real globals."""
        self._state = state
        functions = (node for node in state.nodes if node.type is types.FunctionType)
        self._bodies = {node: bodies for node in functions if (bodies := self._bodies_of(node))}
        self._shared: set[Node] = set()
        self._copies: dict[Node, Any] = {}
        self._globals = {node: None for node in state.nodes if node.owner is types.ModuleType}
        self._builders = {kind: _builder_of(kind) for kind in {node.type for node in state.nodes}}
        self._modules = {id(vars(node.value)) for node in state.nodes if node.kind is Kind.MODULE}
        self._share(node for node in state.nodes if not self._is_copyable(node))
        self._share([*state.constants, *state.identified])
        self._share(key for node in state.nodes if node.before for key in node.children(Fetch.ENTRY_KEY))
        count = -1
        while count < len(
            self._shared
        ):  # A function that is shared shares its globals, and those other functions.
            count = len(self._shared)
            self.private_bodies = self._find_private_bodies(pinned)
            self._private_globals = self._find_private_globals()
            self._share(
                child
                for node in self._globals
                for (_, name), child in node.edges.items()
                if (node, name) not in self._private_globals
            )

    def is_private(self, node: Node) -> bool:
        return node not in self._shared

    def allows(self, change: Change) -> bool:
        if _is_globals(change.node):
            return (change.node, change.key) in self._private_globals
        return self.is_private(change.node)

    def agrees_with(self, earlier: "Isolation") -> bool:
        """A backward pass may show that something is shared which an earlier rehearsal took for private."""
        return self._shared.isdisjoint(earlier._copies) and earlier._private_globals <= self._private_globals

    def _bodies_of(self, node: Node) -> list[Body]:
        """The code in a function that has run, with that of the functions that it defines."""
        namespace = self._state.by_identity.get(id(node.value.__globals__))
        if not namespace or (id(node.value.__code__), namespace) not in self._state.entered:
            return []
        return [(id(code), namespace) for code in codes_in(node.value.__code__)]

    def _is_copyable(self, node: Node) -> bool:
        if node.type in PLAINEST:
            return node.owner is None
        if node.kind is Kind.FUNCTION:  # PyTorch knows its own functions by their identity.
            return node in self._bodies and (
                is_known_by_parts(node) or not is_library(node.value.__globals__)
            )
        if node.kind is Kind.NAMESPACE:
            return node.owner is None
        if node.kind is Kind.TUPLE:
            return not node.type.__dictoffset__
        if node.type is weakref.ref:  # A scheduler reaches its optimizer through one.
            return (
                node.edges[Fetch.CALL, weakref.ref.__call__].value is not None and not node.value.__callback__
            )
        is_plain = structure_of(node.type).base is not None and not hasattr(node.type, "__del__")
        return (
            node.kind is Kind.ATOM
            or is_plain
            or self._builders[node.type] is not None
            or node.type is types.CellType
        )

    def _share(self, nodes: Iterable[Node]) -> None:
        pending = list(nodes)
        while pending:
            if (node := pending.pop()) not in self._shared and not _is_globals(node):
                self._shared.add(node)
                pending += node.edges.values()

    def _find_private_bodies(self, pinned: Iterable[Body]) -> set[Body]:
        bodies: dict[bool, set[Body]] = {True: set(), False: set(pinned)}
        for function, own in self._bodies.items():
            bodies[self.is_private(function)].update(own)
        return {
            (code, namespace)
            for code, namespace in bodies[True] - bodies[False]
            if _is_globals(namespace) and not is_library(namespace.before)
            if id(namespace.value) not in self._modules and not self._state.has_native_code
        }

    def _find_private_globals(self) -> set[tuple[Node, str]]:
        """Those that only copies of functions name."""
        names: dict[bool, set[tuple[Node, str]]] = {True: set(), False: set()}
        for body, code in self._state.entered.items():
            names[body in self.private_bodies].update((body[1], chain[0]) for chain in reads_of(code).globals)
        return names[True] - names[False]

    @contextlib.contextmanager
    def copied(self, numbers: Mapping[Node, Any]) -> Iterator[None]:
        """For a while the state's nodes stand for the copies, in which some numbers have been replaced."""
        state = self._state
        self._copies.update(numbers)
        left = self._shared | self._globals.keys()
        private = [node for node in state.nodes if node not in left and node.kind is not Kind.ATOM]
        namespaces = {namespace for _, namespace in self.private_bodies}
        self._copies |= {namespace: dict(namespace.value) for namespace in namespaces}
        for node in sorted(
            private, key=lambda node: node.kind is Kind.NAMESPACE
        ):  # An instance brings its own.
            self._copy_of(node)
        originals = {node: node.value for node in self._copies}
        aliases = {
            id(copy): node for node, copy in self._copies.items() if id(node.value) in state.by_identity
        }
        try:
            for node, copy in self._copies.items():
                node.value = copy
            state.by_identity |= aliases
            for node in sorted([*private, *namespaces], key=lambda node: node.kind is not Kind.NAMESPACE):
                self._fill(node)
            yield
        finally:
            for node, value in originals.items():
                node.value = value
            for identity, node in aliases.items():
                if identity != id(node.value):
                    del state.by_identity[identity]
            for namespace in namespaces:  # They and their functions hold each other.
                self._copies[namespace].clear()
            self._copies = dict.fromkeys(self._copies)

    def _copy_of(self, node: Node) -> Any:
        """What can change starts empty, so cycles do no harm."""
        if node not in self._copies:
            if not self.is_private(node) or node.kind is Kind.ATOM or _is_globals(node):
                return node.value
            self._copies[node] = copy = self._make(node)
            namespace = node.edges.get((Fetch.DICT, None))
            if namespace and namespace.kind is Kind.NAMESPACE and self.is_private(namespace):
                self._copies.setdefault(namespace, attributes_of(copy))
        return self._copies[node]

    def _make(self, node: Node) -> Any:
        def field(name: str) -> Any:
            return self._copy_of(node.edges[Fetch.ATTRIBUTE, name])

        if node.kind is Kind.NAMESPACE:
            return {}
        if node.kind is Kind.TUPLE:
            return make_tuple(node.type, *map(self._copy_of, node.children(Fetch.INDEX)))
        if node.kind is Kind.FUNCTION:
            function = node.value
            namespace = self._state.by_identity[id(function.__globals__)]
            copy = types.FunctionType(
                function.__code__,
                self._copy_of(namespace) if self._bodies[node][0] in self.private_bodies else namespace.value,
                closure=function.__closure__ and field("__closure__"),
            )
            for name in (*functools.WRAPPER_ASSIGNMENTS[:3], "__defaults__", "__kwdefaults__"):
                setattr(copy, name, getattr(function, name))
            return copy
        if node.type is weakref.ref:
            return weakref.ref(self._copy_of(node.edges[Fetch.CALL, weakref.ref.__call__]))
        if builder := self._builders[node.type]:
            return builder(*map(field, BUILDERS[builder]))
        base: Any = structure_of(node.type).base or types.CellType
        return base.__new__(node.type)

    def _fill(self, node: Node) -> None:
        """Each node's value is its copy by now."""
        if node.kind is Kind.NAMESPACE:
            node.value.update(node.before if node.owner is None else ())
        elif not node.edges and not node.before:
            return
        elif node.kind in (Kind.LIST, Kind.DICT):
            set_items(node.value, None, recorded_items(node))
        elif node.type is functools.partial:
            node.value.__setstate__(
                (*(child.value for child in node.children(Fetch.ATTRIBUTE)), vars(node.value))
            )
        if self._builders[node.type]:
            return
        for (fetch, key), child in node.edges.items():
            if fetch is Fetch.KEY and child.value is Absent:
                node.value.pop(key, None)
            elif fetch is Fetch.KEY:
                node.value[key] = child.value
            elif fetch is Fetch.DICT and attributes_of(node.value) is not child.value:
                set_field(node.value, "__dict__", child.value)
            elif fetch is Fetch.ATTRIBUTE and key not in READ_ONLY and child.value is not Absent:
                set_field(node.value, key, child.value)


# What a constructor is given, for the objects that cannot start empty.
BUILDERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    slice: ("start", "stop", "step"),
    functools.partial: ("func",),
}
READ_ONLY = ("__closure__", "__globals__")


def _builder_of(kind: type) -> type | None:
    """Nuitka has a class of its own for methods."""
    is_method = structure_of(kind).fields == BUILDERS[types.MethodType]
    return types.MethodType if is_method else next((known for known in BUILDERS if known is kind), None)


def _is_globals(node: Node) -> bool:
    return node.owner is types.ModuleType


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [code, *(nested for constant in inner for nested in codes_in(constant))]

"""The Python state that a call can reach, as it was before the call.

It grows while the call runs. Code can only touch an attribute or a global by its name, so each is taken in
when the first code that has its name is about to start, and that is before anything can have changed it.
"""

import collections
import enum
import gc
import inspect
import logging
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fatwood._capture.refusal import Refuse
from fatwood._capture.watch.kinds import MEMOIZED, Absent, Kind, anatomy_of, is_native_function
from fatwood._capture.watch.origins import is_guarded, is_trusted, module_of
from fatwood._pytorch import eager

MOST_NODES = 200_000
MOST_IN_A_SET = 1024  # Of a larger one, only the size is guarded.

# Python calls these without any code naming them.
IMPLICIT_NAMES = "__call__ __getattr__ __getattribute__ __getitem__ __setitem__ __setattr__ __iter__ __len__"

# A rehearsal gives modules an `isinstance` of their own.
MODULE_BOILERPLATE = frozenset(
    [*vars(types.ModuleType("")), "__builtins__", "__compiled__", "__path__", "isinstance"]
)


class Fetch(enum.IntEnum):
    """How a node is found from its parent, as in src/python/guards.h."""

    CONSTANT = 0
    INDEX = 1
    ENTRY = 2
    KEY = 3
    ATTRIBUTE = 4
    DICT = 5
    CALL = 6
    RESULT = 7


class Node:
    """An object. Only one that can change is the same node wherever it is met."""

    __slots__ = ("_path", "before", "edges", "is_argument", "key", "kind", "owner", "parent", "value")

    def __init__(self, value: Any, kind: Kind, parent: "Node | None", key: Any) -> None:
        self.value, self.kind, self.parent, self.key = value, kind, parent, key
        self.edges: dict[tuple[Fetch, Any], Node] = {}
        self.is_argument: bool = bool(parent and parent.is_argument)
        self.before: dict[Any, Any] = {}  # All that a namespace held.
        self.owner: Any = None  # The class or the Python module, if a namespace is one's.
        self._path: str | None = None if parent else key

    @property
    def path(self) -> str:
        """How the call reached it first."""
        if self._path is None:
            assert self.parent
            if self.parent.kind in (Kind.TUPLE, Kind.LIST, Kind.DICT) and self.kind is not Kind.NAMESPACE:
                step = "" if self.key in eager.MODULE_TABLES else f"[{self.key!r}]"
            else:
                step = f".{self.key}" if isinstance(self.key, str) else ""
            self._path = self.parent.path + step
        return self._path


class State:
    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], refuse: Refuse) -> None:
        self.nodes: list[Node] = []
        self.by_identity: dict[int, Node] = {}
        self.constants: list[Node] = []  # The roots that are the same objects at every call.
        self.memoized: set[int] = set()  # The code of the functions under `lru_cache`, by identity.
        self.names: set[str] = {*eager.MODULE_TABLES, *IMPLICIT_NAMES.split()}
        self.on_edge: Callable[[Node, Fetch, Any, Any], None] | None = None
        self._refuse = refuse
        self._unopened: collections.deque[Node] = collections.deque()
        # For a name, or for code to run.
        self._waiting: dict[Any, list[Node]] = collections.defaultdict(list)
        self._entered: set[int] = set()
        self._followed: set[Node] = set()
        self._classes: set[type] = set()
        self._is_blind = False
        self.args, self.kwargs = self._node(args, None, "args"), self._node(kwargs, None, "kwargs")
        self.args.is_argument = self.kwargs.is_argument = True
        self._drain()
        self.function = self._node(function, None, "function")
        self._drain()

    def release(self) -> None:
        """Nodes refer to each other. Neither they nor the user's tensors may wait for the collector."""
        for node in self.nodes:
            node.value = None
            node.before.clear()
            node.edges.clear()
        for holder in (self.nodes, self.by_identity, self.constants, self._waiting, self._followed):
            holder.clear()

    def learn(self, names: Iterable[str]) -> None:
        for name in set(names) - self.names:
            self.names.add(name)
            for namespace in self._waiting.pop(name, ()):
                self._take(namespace, name)
        self._drain()

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Takes in what some code can reach, before it first runs."""
        self._entered.add(id(code))
        names = _names_in(code)
        for function in self._waiting.pop(id(code), ()):
            self._open_body(function)
        if is_guarded(module_of(namespace)):
            self._take_globals(self._constant_namespace(namespace, str(module_of(namespace))), names, set())
        self.learn(names)

    def reflect(self, code: types.CodeType, variables: Iterable[Any]) -> None:
        """Some code is about to read whole objects, of those that it is given or can reach by its names."""
        names = _names_in(code)
        pending = [node for value in variables if (node := self.by_identity.get(id(value)))]
        seen = set(pending)
        while pending:
            if namespace := pending.pop().edges.get((Fetch.DICT, None)):
                self._take_all(namespace)
                found = {child for (_, name), child in namespace.edges.items() if name in names} - seen
                seen |= found
                pending += found
                self._drain()

    def add_constant(self, value: Any, name: str) -> None:
        self._constant(value, name)
        self._drain()

    def _constant(self, value: Any, name: str) -> None:
        if id(value) not in self.by_identity and anatomy_of(type(value)).kind is not Kind.ATOM:
            self.constants.append(self._node(value, None, name))

    def _node(self, value: Any, parent: Node | None, key: Any, kind: Kind | None = None) -> Node:
        if known := self.by_identity.get(id(value)):
            return known
        node = Node(value, kind or anatomy_of(type(value)).kind, parent, key)
        self.nodes.append(node)
        if node.kind is Kind.NAMESPACE:
            node.before = dict(value)
        elif node.kind is not Kind.ATOM:
            self._unopened.append(node)
        if node.kind not in (Kind.ATOM, Kind.TUPLE) and type(value) is not types.MethodType:
            self.by_identity[id(value)] = node
        return node

    def _link(self, parent: Node, fetch: Fetch, key: Any, value: Any, kind: Kind | None = None) -> Node:
        child = parent.edges[fetch, key] = self._node(value, parent, key, kind)
        if self.on_edge and child.value is not value:
            self.on_edge(parent, fetch, key, child.value)
        return child

    def _link_fields(self, node: Node, names: Iterable[str]) -> None:
        for name in names:
            self._link(node, Fetch.ATTRIBUTE, name, read_field(node.value, name))

    def _drain(self) -> None:
        while self._unopened:
            node = self._unopened.popleft()
            size = len(node.value) if node.kind in (Kind.TUPLE, Kind.LIST, Kind.DICT) else 0
            if len(self.nodes) + size > MOST_NODES:
                self._refuse(f"can reach more than {MOST_NODES} objects, through {node.path}")
                self._unopened.clear()
            else:
                self._open(node)

    def _open(self, node: Node) -> None:
        value, anatomy = node.value, anatomy_of(type(node.value))
        if node.kind is Kind.OPAQUE:
            self._refuse(f"uses {node.path}, whose state cannot be seen (a {type(value).__name__})")
        elif node.kind is Kind.FUNCTION:
            self._open_function(node)
        elif node.kind is Kind.CLASS:
            self._add_class(value)
        elif node.kind is Kind.MODULE and not is_trusted(value.__name__):
            self._follow_names(self._constant_namespace(vars(value), value.__name__))
        elif node.kind is Kind.FIXED:
            self._note_memoized(value)
        elif node.kind is not Kind.MODULE:
            self._open_items(node)
            self._link_fields(node, anatomy.fields)
            if reader := len if type(value) is set and len(value) > MOST_IN_A_SET else anatomy.reader:
                self._link(node, Fetch.CALL, reader, reader(value))
            if anatomy.has_dict and type(value) is not collections.OrderedDict:
                self._open_attributes(node)
            self._add_class(type(value))

    def _open_items(self, node: Node) -> None:
        if node.kind is Kind.DICT:
            for key, item in dict.items(node.value):
                self._link(node, Fetch.ENTRY, key, item)
            if isinstance(node.value, collections.OrderedDict) and len(node.value) > 1:
                self._link(node, Fetch.CALL, key_order, key_order(node.value))
        elif node.kind in (Kind.TUPLE, Kind.LIST):
            for position, item in enumerate(items_of(node.value)):
                self._link(node, Fetch.INDEX, position, item)

    def _open_attributes(self, node: Node) -> None:
        attributes = object.__getattribute__(node.value, "__dict__")
        namespace = self._link(node, Fetch.DICT, None, attributes, Kind.NAMESPACE)
        if namespace.kind is Kind.NAMESPACE:
            self._take_all(namespace) if self._is_blind else self._follow_names(namespace)

    def _open_function(self, node: Node) -> None:
        function = node.value
        if isinstance(function, types.BuiltinFunctionType):
            if _is_builtin_method(function):
                self._link_fields(node, ("__name__", "__self__"))
            return
        if is_native_function(type(function)):
            self._open_native(node)
            return
        code = function.__code__
        if (
            code.co_flags & inspect.CO_NESTED or code.co_name == "<lambda>"
        ):  # The next call may have a new one.
            self._link_fields(node, ["__code__"])
        if id(code) in self._entered:
            self._open_body(node)
        else:
            self._waiting[id(code)].append(node)
        if not vars(function).keys() <= {"__wrapped__", "__signature__"}:
            self._open_attributes(node)

    def _open_body(self, node: Node) -> None:
        function = node.value
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        is_fresh = (Fetch.ATTRIBUTE, "__code__") in node.edges
        if any(is_fresh or anatomy_of(type(value)).kind is not Kind.ATOM for value in defaults):
            self._link_fields(node, ("__defaults__", "__kwdefaults__"))
        if function.__closure__ and is_fresh:
            self._link_fields(node, ["__closure__"])

    def _open_native(self, node: Node) -> None:
        """Native code shows no names, so it may read anything of its module, and any attribute."""
        namespace = node.value.__globals__
        if is_trusted(module_of(namespace)):
            return
        if not self._is_blind:
            self._is_blind = True
            for known in [other for other in self._followed if other.owner is None]:
                self._take_all(known)
        self._link_fields(node, ("__code__", "__closure__", "__defaults__", "__kwdefaults__"))
        own = self._constant_namespace(namespace, str(module_of(namespace)))
        if not self._take_all(own):
            return
        for value in own.before.values():
            if isinstance(value, types.ModuleType) and not is_trusted(value.__name__):
                self._take_data(self._constant_namespace(vars(value), value.__name__))
            elif isinstance(value, type) and not is_trusted(value.__module__):
                self._take_data(self._class_namespace(value))

    def _note_memoized(self, value: Any) -> None:
        for wrapper in vars(type(value)).values() if isinstance(value, logging.Logger) else [value]:
            if isinstance(wrapper, MEMOIZED) and (code := getattr(wrapper.__wrapped__, "__code__", None)):
                self.memoized.add(id(code))
        if isinstance(value, MEMOIZED) and not is_trusted(value.__module__):
            for held in gc.get_referents(value):
                for result in held.values() if type(held) is dict and held is not vars(value) else [held]:
                    if isinstance(result, torch.Tensor) or not is_trusted(type(result).__module__):
                        self._constant(result, f"{value.__qualname__}()")

    def _add_class(self, kind: type) -> None:
        if kind in self._classes:
            return
        self._classes.add(kind)
        for owner in kind.__mro__:
            if is_guarded(owner.__module__) and owner is not torch.nn.Module:
                namespace = self._class_namespace(owner)
                is_native = any(is_native_function(type(value)) for value in namespace.before.values())
                self._take_all(namespace) if is_native else self._follow_names(namespace)

    def _class_namespace(self, owner: type) -> Node:
        return self._constant_namespace(gc.get_referents(vars(owner))[0], owner.__qualname__, owner)

    def _constant_namespace(self, namespace: dict[str, Any], name: str, owner: Any = sys) -> Node:
        if id(namespace) not in self.by_identity:
            self.constants.append(self._node(namespace, None, name, Kind.NAMESPACE))
            self.constants[-1].owner = owner
        return self.by_identity[id(namespace)]

    def _take(self, namespace: Node, name: Any) -> Node:
        return namespace.edges.get((Fetch.KEY, name)) or self._link(
            namespace, Fetch.KEY, name, namespace.before[name]
        )

    def _take_all(self, namespace: Node) -> bool:
        """Returns whether that was anything new."""
        count = len(namespace.edges)
        for name in namespace.before:
            if name not in MODULE_BOILERPLATE:
                self._take(namespace, name)
        return len(namespace.edges) > count

    def _take_data(self, namespace: Node) -> None:
        for name, value in namespace.before.items():
            is_code = isinstance(value, types.ModuleType | type | types.FunctionType)
            if not is_code and not name.startswith("_"):
                self._take(namespace, name)

    def _follow_names(self, namespace: Node) -> None:
        if namespace not in self._followed:
            self._followed.add(namespace)
            for name in namespace.before:
                if name in self.names and name not in MODULE_BOILERPLATE:
                    self._take(namespace, name)
                elif name not in MODULE_BOILERPLATE:
                    self._waiting[name].append(namespace)

    def _take_globals(self, namespace: Node, names: set[str], libraries: set[int]) -> None:
        """Of a trusted library, only the functions that the same code names."""
        for name in (names & namespace.before.keys()) - MODULE_BOILERPLATE:
            value = namespace.before[name]
            is_module = isinstance(value, types.ModuleType)
            if not libraries or is_module or anatomy_of(type(value)).kind is Kind.FUNCTION:
                self._take(namespace, name)
            if (
                type(value) is types.ModuleType
                and value.__name__.partition(".")[0] == "torch"
                and id(value) not in libraries
            ):
                inner = self._constant_namespace(vars(value), value.__name__)
                self._take_globals(inner, names, libraries | {id(value)})


def _names_in(code: types.CodeType) -> set[str]:
    texts = (
        item for constant in code.co_consts for item in (constant if type(constant) is tuple else [constant])
    )
    return {*code.co_names, *(text for text in texts if type(text) is str)}


def _is_builtin_method(function: Any) -> bool:
    """Whether it is bound to an object that may have state."""
    bound_to = function.__self__
    return (
        not isinstance(bound_to, types.ModuleType | type | None)
        and "pybind11" not in str(type(bound_to))
        and (type(bound_to).__name__ != "PyCapsule")
    )


def key_order(mapping: Any) -> tuple[Any, ...]:
    return tuple(collections.OrderedDict.keys(mapping))


def items_of(sequence: Any) -> list[Any]:
    return list((list if isinstance(sequence, list) else tuple).__iter__(sequence))


def read_field(value: Any, name: str) -> Any:
    try:
        return getattr(value, name)
    except (AttributeError, ValueError):  # An empty cell raises the latter.
        return Absent

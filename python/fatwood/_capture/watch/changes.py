"""What a call has done to the state, and how to do it again or take it back."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fatwood._capture.watch.kinds import Absent, Kind, anatomy_of
from fatwood._capture.watch.origins import is_trusted, module_of
from fatwood._capture.watch.state import (
    MODULE_BOILERPLATE,
    Fetch,
    Node,
    State,
    items_of,
    key_order,
    read_field,
)

Setter = Callable[[Any, Any, Any], None]


def set_key(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is Absent:
        del namespace[name]
    else:
        namespace[name] = value


def set_field(owner: Any, name: str, value: Any) -> None:
    base: Any = type if isinstance(owner, type) else object
    if value is Absent:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, value)


def _set_in_class(owner: type, _namespace: object, name: str, value: Any) -> None:
    set_field(owner, name, value)


def set_items(container: Any, _key: None, items: tuple[Any, ...]) -> None:
    """A dict's items are pairs."""
    if isinstance(container, list):
        list.__setitem__(container, slice(None), items)
        return
    base: Any = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
    base.clear(container)
    for key, value in items:
        base.__setitem__(container, key, value)


def make_tuple(kind: Any, *items: Any) -> Any:
    return tuple.__new__(kind, items) if hasattr(kind, "_make") or kind.__dictoffset__ else kind(items)


@dataclass
class Change:
    node: Node
    setter: Setter | None  # None if it can be neither made again nor taken back.
    key: Any
    old: Any
    new: Any

    @property
    def path(self) -> str:
        return f"{self.node.path}.{self.key}" if isinstance(self.key, str) else self.node.path


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    anatomy = anatomy_of(type(a))
    if anatomy.kind is Kind.TUPLE:
        return len(a) == len(b) and all(map(is_same, a, b))
    return anatomy.kind is Kind.ATOM and bool(a == b) and (type(a) is not float or repr(a) == repr(b))


def _setter_of(node: Node, fetch: Fetch) -> Setter:
    if fetch is Fetch.ATTRIBUTE:
        return set_field
    return functools.partial(_set_in_class, node.owner) if isinstance(node.owner, type) else set_key


def items_in(container: Any) -> tuple[Any, ...]:
    if isinstance(container, collections.OrderedDict):
        return tuple(collections.OrderedDict.items(container))
    return tuple(dict.items(container) if isinstance(container, dict) else items_of(container))


def _recorded_items(node: Node) -> tuple[Any, ...]:
    if node.kind is not Kind.DICT:
        return tuple(child.value for (fetch, _), child in node.edges.items() if fetch is Fetch.INDEX)
    items = {key: child.value for (fetch, key), child in node.edges.items() if fetch is Fetch.ENTRY}
    order = node.edges.get((Fetch.CALL, key_order))
    return tuple((key, items[key]) for key in (order.value if order else items))


def _candidates(state: State, node: Node) -> Iterator[Change]:
    if node.kind in (Kind.LIST, Kind.DICT):
        yield Change(node, set_items, None, _recorded_items(node), items_in(node.value))
    for (fetch, key), child in node.edges.items():
        if fetch in (Fetch.KEY, Fetch.ATTRIBUTE):
            new = node.value.get(key, Absent) if fetch is Fetch.KEY else read_field(node.value, key)
            if new is not child.value:
                yield Change(node, _setter_of(node, fetch), key, child.value, new)
        elif fetch is Fetch.CALL and key is not key_order:
            yield Change(node, None, None, child.value, key(node.value))
        elif fetch is Fetch.DICT and node.kind is not Kind.TENSOR:
            yield Change(node, None, None, child.value, object.__getattribute__(node.value, "__dict__"))
    may_gain = node.kind is Kind.NAMESPACE and not is_trusted(module_of(node.before))  # As by a late import.
    if may_gain and node.value.keys() != node.before.keys():
        for name in list(node.value):
            is_named = name in state.names and name not in MODULE_BOILERPLATE
            if name not in node.before and (is_named or node.owner is None):
                yield Change(node, _setter_of(node, Fetch.KEY), name, Absent, node.value[name])


def find_changes(state: State) -> list[Change]:
    containers = (node for node in state.nodes if node.kind not in (Kind.ATOM, Kind.FIXED, Kind.TUPLE))
    return [
        change
        for node in containers
        for change in _candidates(state, node)
        if not is_same(change.old, change.new)
    ]


def take_back(changes: list[Change]) -> None:
    for change in changes:
        if change.setter:
            change.setter(change.node.value, change.key, change.old)


def _rebuilt_tuples(state: State, replaced: Mapping[Node, Any]) -> dict[Node, Any]:
    rebuilt = dict(replaced)
    for node in reversed(state.nodes):  # A tuple comes before the tuples in it.
        if node.kind is Kind.TUPLE and not rebuilt.keys().isdisjoint(node.edges.values()):
            items = [
                rebuilt.get(child, child.value)
                for (fetch, _), child in node.edges.items()
                if fetch is Fetch.INDEX
            ]
            rebuilt[node] = make_tuple(type(node.value), *items)
    return rebuilt


def _put(node: Node, fetch: Fetch, key: Any, value: Any) -> None:
    if fetch in (Fetch.KEY, Fetch.ATTRIBUTE):
        _setter_of(node, fetch)(node.value, key, value)
    else:
        operator.setitem(node.value, key, value)


@contextlib.contextmanager
def rewound(state: State, changes: list[Change], replaced: Mapping[Node, Any]) -> Iterator[None]:
    """For a while, the state is as before the call that made `changes`, with other values for some nodes."""
    originals = {node: node.value for node in _rebuilt_tuples(state, replaced)}
    try:
        for node, value in _rebuilt_tuples(state, replaced).items():
            node.value = value
        state.on_edge = _put
        take_back(find_changes(state))
        yield
    finally:
        state.on_edge = None
        for node, value in originals.items():
            node.value = value
        take_back(find_changes(state))
        for change in changes:
            assert change.setter
            change.setter(change.node.value, change.key, change.new)

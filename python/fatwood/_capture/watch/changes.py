"""What a call has done to the state, and how to do it again."""

import collections
import functools
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fatwood._capture.watch.kinds import COMPARED_BY_REPR, Absent, Kind, is_mutable_class, structure_of
from fatwood._capture.watch.nodes import (
    Node,
    attributes_of,
    items_of,
    key_order,
    members_of,
    read_field,
)
from fatwood._capture.watch.origins import is_library
from fatwood._capture.watch.state import State
from fatwood._core import Fetch

Setter = Callable[[Any, Any, Any], None]

# Before Python 3.12 it is slow to look up a member of an enum, and `find_changes` visits every node and edge.
LIST, DICT, SET, TENSOR, NAMESPACE = Kind.LIST, Kind.DICT, Kind.SET, Kind.TENSOR, Kind.NAMESPACE
KEY, ATTRIBUTE, CALL, ATTRIBUTES = Fetch.KEY, Fetch.ATTRIBUTE, Fetch.CALL, Fetch.DICT
UNCHANGING = (Kind.ATOM, Kind.TABLE, Kind.MODULE)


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
    setter: Setter | None  # None if it cannot be made again.
    key: Any
    old: Any
    new: Any

    @property
    def path(self) -> str:
        return f"{self.node.path}.{self.key}" if isinstance(self.key, str) else self.node.path


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    structure = structure_of(type(a))
    if structure.kind is Kind.TUPLE:
        return len(a) == len(b) and all(map(is_same, a, b))
    if structure.kind is Kind.ATOM:
        return repr(a) == repr(b) if isinstance(a, (float, *COMPARED_BY_REPR)) else bool(a == b)
    is_method = isinstance(a, types.MethodType | types.BuiltinMethodType)  # Each lookup makes a new one.
    return is_method and bool(a == b)


def _setter_of(node: Node, fetch: Fetch) -> Setter:
    if fetch is Fetch.ATTRIBUTE:
        return set_field
    is_of_class = node.owner not in (None, types.ModuleType)
    return functools.partial(_set_in_class, node.owner) if is_of_class else set_key


def items_in(container: Any) -> tuple[Any, ...]:
    if isinstance(container, collections.OrderedDict):
        return tuple(collections.OrderedDict.items(container))
    return tuple(dict.items(container) if isinstance(container, dict) else items_of(container))


def present_value(owner: Any, key: Any) -> Any:
    """What is now where a change with this key puts something."""
    if key is None:
        return items_in(owner)
    return owner.get(key, Absent) if type(owner) is dict else read_field(owner, key)


def recorded_items(node: Node) -> tuple[Any, ...]:
    if node.kind is not Kind.DICT:
        return tuple(child.value for child in node.children(Fetch.INDEX))
    entries = [(key, child.value) for key, child in zip(node.before, node.children(Fetch.ENTRY), strict=True)]
    if order := node.edges.get((Fetch.CALL, key_order)):  # It may differ from the order in the dict itself.
        places = {id(key): n for n, key in enumerate(order.value)}
        entries.sort(key=lambda entry: places.get(id(entry[0]), 0))
    return tuple(entries)


def _gained_names(state: State, namespace: Node) -> list[str]:
    """A module also gains whatever is imported into it, and a class what Python works out about it."""
    gained = [name for name in list(namespace.value) if name not in namespace.before]
    if namespace.owner is None:
        return gained
    return [
        name
        for name in gained
        if namespace in state.followed
        and name in state.names
        and (Fetch.KEY, name) not in namespace.edges
        and not (namespace.owner is types.ModuleType and is_library(namespace.before))
        and not isinstance(namespace.value[name], types.ModuleType)
    ]


def _has_kept_its_items(node: Node) -> bool:
    """Whether a list or a dict is sure to hold the very objects that it held. It is quick to tell."""
    value = node.value
    if node.kind is Kind.LIST:
        return _are_identical(items_of(value), recorded_items(node))
    if not node.before:
        return not dict.__len__(value)
    keys = key_order(value) if isinstance(value, collections.OrderedDict) else node.before
    order = node.edges.get((Fetch.CALL, key_order))
    return (
        _are_identical(keys, order.value if order else node.before)
        and _are_identical(list(dict.keys(value)), node.before)
        and _are_identical(list(dict.values(value)), [child.value for child in node.children(Fetch.ENTRY)])
    )


def _are_identical(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _add_candidates(state: State, node: Node, found: list[Change]) -> None:
    value, kind = node.value, node.kind
    if type(value) is not node.type and is_mutable_class(node.type):
        found.append(Change(node, None, "__class__", node.type, type(value)))
    if kind is LIST or kind is DICT:
        if not _has_kept_its_items(node):
            found.append(Change(node, set_items, None, recorded_items(node), items_in(value)))
    elif kind is SET:
        found.append(Change(node, None, None, node.before, members_of(value)))
    elif kind is TENSOR:  # Its attributes have a node, and record/step.py looks at its `.grad`.
        return
    for (fetch, key), child in node.edges.items():
        if fetch is KEY or (fetch is ATTRIBUTE and key != "__globals__"):
            new = value.get(key, Absent) if fetch is KEY else read_field(value, key)
            if new is not child.value:
                found.append(Change(node, _setter_of(node, fetch), key, child.value, new))
        elif fetch is CALL and key is not key_order and key is not members_of:
            found.append(Change(node, None, None, child.value, key(value)))
        elif fetch is ATTRIBUTES and attributes_of(value) is not child.value:
            found.append(Change(node, None, None, child.value, attributes_of(value)))
    if kind is NAMESPACE and value.keys() != node.before.keys():
        setter = _setter_of(node, KEY)
        found += (Change(node, setter, name, Absent, value[name]) for name in _gained_names(state, node))


def find_changes(state: State) -> list[Change]:
    found: list[Change] = []
    for node in state.nodes:
        if node.kind not in UNCHANGING and node not in state.logs:
            _add_candidates(state, node, found)
    return [change for change in found if not is_same(change.old, change.new)]

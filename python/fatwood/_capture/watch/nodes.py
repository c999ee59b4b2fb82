"""The objects that a call can reach, as a graph whose edges say how each is found from another."""

import collections
from typing import Any

from fatwood._capture.watch.kinds import Absent, Kind
from fatwood._core import Fetch
from fatwood._pytorch import eager

CONTAINERS = (Kind.TUPLE, Kind.LIST, Kind.DICT, Kind.SET)


class Node:
    """An object. It is the same node wherever it is met, unless it is an atom.

    The key of an edge is a name, or for an item of a list, a tuple or a dict its position.
    """

    __slots__ = ("_path", "before", "edges", "is_argument", "key", "kind", "owner", "parent", "type", "value")

    def __init__(self, value: Any, kind: Kind, parent: "Node | None", key: Any) -> None:
        self.value, self.kind, self.parent, self.key = value, kind, parent, key
        self.type: Any = type(value)
        self.edges: dict[tuple[Fetch, Any], Node] = {}
        self.is_argument: bool = bool(parent and parent.is_argument)
        self.before: Any = {}  # All that a namespace or a log held, or the keys of a dict.
        self.owner: Any = None  # If a namespace is not an instance's: its class, or the type of modules.
        self._path: str | None = None if parent else key

    @property
    def path(self) -> str:
        """How the call reached it first."""
        if self._path is None:
            assert self.parent
            key, kind = self.key, self.parent.kind
            if type(key) is int and kind is Kind.DICT and self.parent.key in eager.MODULE_TABLES:
                self._path = f"{self.parent.path.rpartition('.')[0]}.{self.parent.before[key]}"
                return self._path
            if type(key) is int and kind is Kind.DICT:
                key = self.parent.before[key]
                step = f"[{key!r}]" if type(key) in (str, int) else f"[key {self.key}]"
            elif type(key) is int:
                step = f"[{key}]"
            else:
                step = f".{key}" if isinstance(key, str) else ""
            self._path = self.parent.path + step
        return self._path

    @property
    def is_module_table(self) -> bool:
        """Whether it is one of the containers that every `nn.Module` has, and shares with nothing."""
        return self.key in eager.MODULE_CONTAINERS and self.kind in (Kind.DICT, Kind.SET)

    def children(self, fetch: Fetch) -> list["Node"]:
        return [child for (kind, _), child in self.edges.items() if kind is fetch] if self.edges else []


def key_order(mapping: Any) -> tuple[Any, ...]:
    return tuple(collections.OrderedDict.keys(mapping))


def members_of(members: Any) -> tuple[Any, ...]:
    return tuple((set if isinstance(members, set) else frozenset).__iter__(members))


def items_of(sequence: Any) -> list[Any]:
    return list((list if isinstance(sequence, list) else tuple).__iter__(sequence))


def attributes_of(value: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return attributes


def read_field(value: Any, name: str) -> Any:
    try:
        return getattr(value, name)
    except (AttributeError, ValueError):  # An empty cell raises the latter.
        return Absent

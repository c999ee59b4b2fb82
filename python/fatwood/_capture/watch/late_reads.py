"""The state that the user's own backward functions and hooks read.

Eager reads it when the backward pass runs. A recording has it as it was at the call, so it must not change
between.
"""

import itertools
import operator
import types
from collections.abc import Iterable, Sequence
from typing import Any

from fatwood._capture.watch.bytecode import reads_of
from fatwood._capture.watch.changes import is_same, present_value
from fatwood._capture.watch.kinds import Absent, Kind
from fatwood._capture.watch.nodes import Node
from fatwood._capture.watch.origins import is_library
from fatwood._capture.watch.state import State
from fatwood._core import Fetch

DATA = (Kind.ATOM, Kind.TENSOR, Kind.TUPLE, Kind.LIST, Kind.DICT)

Place = tuple[Node, Any]  # An object and a key, as of a change.


def places_read(state: State, bodies: Iterable[tuple[int, Node]]) -> list[Place]:
    """Each body is the identity of some code and its globals."""
    codes = {body: state.entered[body] for body in bodies if not is_library(body[1].before)}
    names = {name for code in codes.values() for name in reads_of(code).names}
    places: list[Place] = [
        (namespace, chain[0]) for (_, namespace), code in codes.items() for chain in reads_of(code).globals
    ]
    variables = {name for code in codes.values() for name in code.co_freevars}
    for node in state.nodes if codes else ():
        if closure := node.edges.get((Fetch.ATTRIBUTE, "__closure__")):
            cells = zip(node.value.__code__.co_freevars, closure.children(Fetch.INDEX), strict=False)
            places += [(cell, "cell_contents") for name, cell in cells if name in variables]
        if node.kind is not Kind.TABLE and not (node.owner is types.ModuleType and is_library(node.before)):
            places += [(node, key) for _, key in node.edges if type(key) is str and key in names]
    children = {place: _child_at(*place) for place in places}
    found = [place for place, child in children.items() if child and child.kind in DATA]
    pending = [child for child in children.values() if child]
    met = set(pending)
    while pending:
        node = pending.pop()
        if node.kind in (Kind.LIST, Kind.DICT):
            found.append((node, None))
        inner = {*node.children(Fetch.INDEX), *node.children(Fetch.ENTRY)} - met
        met |= inner
        pending += inner
    return found


def _child_at(node: Node, key: Any) -> Node | None:
    return node.edges.get((Fetch.KEY, key)) or node.edges.get((Fetch.ATTRIBUTE, key))


class Places:
    """Each is the position of its node's object in a list, the node and a key. A step may read thousands."""

    def __init__(self, places: Sequence[tuple[int, Node, Any]]) -> None:
        in_dicts = [place for place in places if place[1].type is dict and place[2] is not None]
        ordered = in_dicts + [place for place in places if place[1].type is not dict or place[2] is None]
        self.positions = [position for position, _, _ in ordered]
        self.paths = [node.path for _, node, _ in ordered]
        self._keys, self._split = [key for _, _, key in ordered], len(in_dicts)

    def values_in(self, owners: list[Any]) -> list[Any]:
        split = self._split
        return [
            *map(dict.get, owners[:split], self._keys, itertools.repeat(Absent)),
            *map(present_value, owners[split:], self._keys[split:]),
        ]


class Snapshot:
    def __init__(self, places: Places, objects: Sequence[Any]) -> None:
        self._places, self._owners = places, [objects[position] for position in places.positions]
        self._seen = places.values_in(self._owners)

    def change(self) -> str | None:
        """The path of something that is not as it was."""
        now = self._places.values_in(self._owners)
        suspects = itertools.compress(itertools.count(), map(operator.is_not, now, self._seen))
        return next((self._places.paths[n] for n in suspects if not is_same(now[n], self._seen[n])), None)

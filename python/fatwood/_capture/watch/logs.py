"""Finds the lists that a call can only append to, such as that in which a hook collects activations.

Such a log is longer at every call, so no guard on its items would hold twice. It needs none if nothing can
have read them. The evidence is in the bytecode: the list is reached only by names, and wherever the code that
has run loads one of those names, it goes straight on to `.append(` or `.extend(`. The same evidence shows
that nothing has read an `itertools.count`, which only goes to `next(`.
"""

import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fatwood._capture.refusal import UnreplayableError
from fatwood._capture.watch.bytecode import reads_of
from fatwood._capture.watch.changes import Change, is_same
from fatwood._capture.watch.kinds import Kind
from fatwood._capture.watch.nodes import Node
from fatwood._capture.watch.state import State
from fatwood._core import Fetch

CONTENTS = "cell_contents"


def find(state: State, kind: type = list) -> set[Node]:
    if state.has_native_code or any("next" in namespace.before for _, namespace in state.entered):
        return set()
    reads = [reads_of(code) for code in state.entered.values()]
    names = set().union(*(each.appends_to for each in reads))
    found = {node for node in state.nodes if node.type is kind and node.key in (*names, CONTENTS)}
    if not found:
        return found
    names.difference_update(state.computed_names, *(each.uses for each in reads))
    cells = set() if CONTENTS in state.names else _cells_only_appended_to(state)
    for holder in state.nodes:
        is_by_name = holder.kind is Kind.NAMESPACE and holder not in state.exposed
        for (_, key), child in holder.edges.items():
            if child in found and holder not in cells and not (is_by_name and key in names):
                found.remove(child)
    return found.difference(state.constants)


def extend(log: list[Any], _key: None, items: tuple[Any, ...]) -> None:
    log.extend(items)


def changes(appended: Mapping[Node, Sequence[Any]]) -> list[Change]:
    """Each has only the new items."""
    return [Change(node, extend, None, (), tuple(items)) for node, items in appended.items() if items]


def appended_to(state: State) -> dict[Node, list[Any]]:
    """By the real call."""
    for log in state.logs:
        if not is_same(log.before, tuple(log.value[: len(log.before)])):
            raise UnreplayableError(f"meets another thread that changes {log.path}", is_transient=True)
    return {log: log.value[len(log.before) :] for log in state.logs}


def _cells_only_appended_to(state: State) -> set[Node]:
    cells: dict[bool, set[Node]] = {True: set(), False: set()}
    for code, name, cell in _variables(state):
        reads = reads_of(code)
        cells[name in reads.appends_to and name not in reads.uses_of_variables].add(cell)
    return cells[True] - cells[False]


def _variables(state: State) -> Iterator[tuple[types.CodeType, str, Node]]:
    """The cells of each function that has run."""
    for node in state.nodes:
        if closure := node.edges.get((Fetch.ATTRIBUTE, "__closure__")):
            code = node.value.__code__
            for name, cell in zip(code.co_freevars, closure.children(Fetch.INDEX), strict=False):
                yield code, name, cell

"""Which objects some code may get hold of, where it reads whole objects and nothing tells which."""

import collections
import types
from collections.abc import Iterable, Iterator
from typing import Any

from fatwood._capture.watch import libraries, memoized
from fatwood._capture.watch.bytecode import PARTS_OF_FUNCTIONS, Reads, reads_of
from fatwood._capture.watch.kinds import MEMOIZED, Kind, structure_of
from fatwood._capture.watch.nodes import attributes_of, read_field
from fatwood._capture.watch.origins import is_library
from fatwood._capture.watch.state import State

GETTERS = frozenset(["attrgetter", "methodcaller"])


def expose_within_reach(state: State, code: types.CodeType, values: Iterable[Any]) -> None:
    """Takes in whatever this code may read of the objects that these values lead to."""
    reads = reads_of(code)
    for value in _within_reach(reads, values) if reads.reflects or reads.opens_functions else ():
        if reads.opens_dicts or (reads.reflects and not isinstance(value, type)):
            state.expose(value)
        state.expose_function(value, reads.names & PARTS_OF_FUNCTIONS)


def _within_reach(reads: Reads, values: Iterable[Any]) -> Iterator[Any]:
    """All that it could get from these values, short of a call of Python or of `getattr`, which are seen."""
    takes_any_name = any(chain[-1] in GETTERS for chain in reads.globals)
    pending, met = list(values), {}
    while pending:
        value = pending.pop()
        if id(value) in met:
            continue
        met[id(value)] = value
        if isinstance(value, types.ModuleType) and is_library(vars(value)):  # Users keep objects there too.
            pending += [vars(value)[name] for name in vars(value).keys() & reads.names]
        elif not _is_a_dead_end(value):
            yield value
            pending += _contents_of(value)
            pending += [held for name, held in _members_of(value) if takes_any_name or name in reads.names]


def _is_a_dead_end(value: Any) -> bool:
    kind = structure_of(type(value)).kind
    return libraries.owns_class(value) if kind is Kind.CLASS else kind is Kind.ATOM


def _contents_of(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*dict.keys(value), *dict.values(value), type(value)]
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return [*value, type(value)]
    if isinstance(value, MEMOIZED):
        return memoized.results_in_cache(value)
    reader = structure_of(type(value)).reader
    return (
        [type(value), *value.__bases__]
        if isinstance(value, type)
        else [type(value), reader and reader(value)]
    )


def _members_of(value: Any) -> list[tuple[str, Any]]:
    structure = structure_of(type(value))
    members = [(name, read_field(value, name)) for name in structure.fields]
    if structure.kind is Kind.CLASS:
        return list(vars(value).items())
    return (
        members + list(attributes_of(value).items())
        if structure.has_dict or structure.kind is Kind.MODULE
        else members
    )

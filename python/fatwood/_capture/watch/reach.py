"""Which objects some code may get hold of, where it reads whole objects and nothing tells which."""

import collections
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fatwood._capture.watch import libraries, memoized
from fatwood._capture.watch.bytecode import Reads, reads_of
from fatwood._capture.watch.kinds import MEMOIZED, Kind, Structure, structure_of
from fatwood._capture.watch.nodes import attributes_of, read_field
from fatwood._capture.watch.origins import is_library
from fatwood._capture.watch.state import State
from fatwood._core import id


def expose_within_reach(state: State, code: types.CodeType, values: Iterable[Any]) -> None:
    """Takes in whatever this code may read of the objects that these values lead to."""
    reads = reads_of(code)
    for value in _within_reach(reads, values) if reads.reflects or reads.parts_of_functions else ():
        if reads.opens_dicts or (reads.reflects and not isinstance(value, type)):
            state.expose(value)
        if reads.parts_of_functions:
            state.expose_function(value, reads.parts_of_functions)


def _within_reach(reads: Reads, values: Iterable[Any]) -> Iterator[Any]:
    """All that it could get from these values, short of a call of Python or of `getattr`, which are seen."""
    pending, met = list(values), {}
    while pending:
        value = pending.pop()
        if id(value) in met or (structure := structure_of(type(value))).kind is Kind.ATOM:
            continue
        met[id(value)] = value
        if structure.kind is Kind.MODULE and is_library(vars(value)):  # Users keep objects there too.
            pending += [vars(value)[name] for name in vars(value).keys() & reads.names]
        elif structure.kind is not Kind.CLASS or not libraries.owns_class(value):
            yield value
            pending += _contents_of(value, structure)
            pending += _members_of(value, structure, None if reads.takes_any_name else reads.names)


def _contents_of(value: Any, structure: Structure) -> list[Any]:
    if isinstance(value, dict):
        return [*dict.keys(value), *dict.values(value), type(value)]
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        return [*value, type(value)]
    if isinstance(value, MEMOIZED):
        return memoized.results_in_cache(value)
    if isinstance(value, type):
        return [type(value), *value.__bases__]
    return [type(value), structure.reader and structure.reader(value)]


def _members_of(value: Any, structure: Structure, names: set[str] | None) -> list[Any]:
    """Those with these names, or else all."""
    members: Mapping[str, Any] = {}
    if structure.kind is Kind.CLASS:
        members = vars(value)
    elif structure.has_dict or structure.kind is Kind.MODULE:
        members = attributes_of(value)
    fields = [read_field(value, name) for name in structure.fields if names is None or name in names]
    return fields + [members[name] for name in (list(members) if names is None else members.keys() & names)]

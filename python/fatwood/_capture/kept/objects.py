"""Finds, in another process, the objects that guards know by their identity.

Within a process, the same function is sure to have the same code and globals, and the same class the same
bases. For another process those become explicit. Each object gets a route, which leads to it from the call or
from a module, and a description, which whatever lies there must fit. Its links are the objects that belong to
it, and each must be the one that has been found by its own route.
"""

import collections
import dataclasses
import enum
import hashlib
import itertools
import logging
import marshal
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fatwood._capture.guard.guards import Check
from fatwood._capture.guard.words import WORDS
from fatwood._capture.kept import NotKeptError
from fatwood._capture.kept.texts import holds_text
from fatwood._capture.watch import memoized
from fatwood._capture.watch.kinds import FIXED, INSTANCE_METHOD, MEMOIZED, Absent, Kind, structure_of
from fatwood._capture.watch.nodes import attributes_of, items_of, members_of
from fatwood._capture.watch.origins import is_library, package_of
from fatwood._capture.watch.state import is_atomic, members_of_class
from fatwood._core import Fetch, Test

CALL = object()  # Stands for the call's arguments, keywords and function.

DESCRIPTORS = (
    *(types.ClassMethodDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)
# Nothing that a recorded call may do with one depends on more than its class.
STATELESS = {object, *(kind for kind in FIXED if kind.__module__ in ("_abc", "_thread"))}
ADDRESS_OF_FUNCTION = re.compile(r"(<function \S+) at \w+")
WORD_NAMES = {(kind, word.offset): name for (kind, name), word in WORDS.items()}


def links_of(value: Any) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        return [value.__code__, value.__globals__, value.__closure__]
    if isinstance(value, type):
        return [kind, members_of_class(value), *value.__mro__[1:]]
    if isinstance(value, types.ModuleType):
        return [kind, vars(value)]
    if kind in DESCRIPTORS:
        return [value.__objclass__]
    if kind is MEMOIZED:
        return [memoized.cache_of(value), value.__wrapped__]
    if isinstance(value, property):
        return [kind, value.fget, value.fset, value.fdel]
    return [kind, value.__func__] if isinstance(value, (classmethod, staticmethod)) else [kind]


def description_of(value: Any) -> str:
    """What the guards take for granted of it, apart from its links."""
    kind = type(value)
    if kind is types.FunctionType:
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        annotations = None if is_library(value.__globals__) else value.__annotations__
        atoms = [x if is_atomic(x) else ... for x in defaults]
        return f"{value.__module__}.{value.__qualname__}{atoms}{annotations}"
    if kind is types.CodeType:
        return hashlib.blake2b(marshal.dumps(value, 2), digest_size=16).hexdigest()  # Later forms vary.
    if isinstance(value, type) or kind is types.BuiltinFunctionType:
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, types.ModuleType) or kind in DESCRIPTORS or kind is INSTANCE_METHOD:
        return f"{kind.__name__} {value.__name__}"
    if kind is dataclasses.Field:
        # No recording is kept that has run a function which only a field leads to.
        parts = (getattr(value, name) for name in kind.__slots__)
        return ADDRESS_OF_FUNCTION.sub(r"\1", repr([... if x is dataclasses.MISSING else x for x in parts]))
    if isinstance(value, logging.Logger):
        return value.name
    if kind is MEMOIZED:
        return repr(value.cache_parameters())
    if structure_of(kind).kind is Kind.OPAQUE:  # As an entry of an `lru_cache` with a limit.
        raise NotKeptError(f"relies on a {kind.__name__}, whose state cannot be seen")
    is_guarded = structure_of(kind).kind is not Kind.FIXED
    is_ours = package_of(kind.__module__) == "fatwood"
    return "" if is_guarded or is_ours or kind in STATELESS else repr(value)


def _nth(items: Iterable[Any], position: int) -> Any:
    return next(itertools.islice(items, position, None))


# Each takes an object and a key.
STEPS: dict[str, Callable[[Any, Any], Any]] = {
    "INDEX": lambda sequence, position: items_of(sequence)[position],
    "ENTRY": lambda table, position: _nth(dict.values(table), position),
    "ENTRY_KEY": lambda table, position: _nth(dict.keys(table), position),
    "KEY": dict.__getitem__,
    "ATTRIBUTE": getattr,
    "DICT": lambda value, _: attributes_of(value),
    "CALL": lambda value, _: structure_of(type(value)).reader(value),  # type: ignore[misc]
    "MEMBER": getattr,
    "WORD": lambda value, offset: getattr(
        value, WORD_NAMES[type if isinstance(value, type) else type(value), offset]
    ),
    "TYPE": lambda value, _: type(value),
    "LINK": lambda value, position: links_of(value)[position],
    "SAME": lambda value, _: value,
    "MODULE": lambda _, name: sys.modules[name],
    "MODULES": lambda *_: sys.modules,
    "GLOBALS": lambda _, name: vars(sys.modules[name]),
    "NAME": lambda _, name: _named(*name.split(":")),
}


class Route(NamedTuple):
    step: str
    start: Any  # An object, or a check, which stands for what it fetches.
    key: Any = None


def _named(module: str, name: str) -> Any:
    """It imports nothing, and runs no `__getattr__`."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part, Absent)
    return found


def _route_by_name(value: Any) -> Route | None:
    if value is sys.modules:
        return Route("MODULES", None)
    if isinstance(value, types.ModuleType):
        return Route("MODULE", None, value.__name__) if sys.modules.get(value.__name__) is value else None
    if type(value) is dict:
        name = value.get("__name__")
        is_named = type(name) is str and name in sys.modules and vars(sys.modules[name]) is value
        return Route("GLOBALS", None, name) if is_named else None
    if isinstance(value, (type, types.BuiltinFunctionType)):
        module, name = value.__module__, value.__qualname__ if isinstance(value, type) else value.__name__
        return Route("NAME", None, f"{module}:{name}") if _named(module, name) is value else None
    return None


class Routes:
    """A route for each check of a tree, and for each object that those lead to."""

    def __init__(self, root: Check) -> None:
        self._routes: dict[int, Route] = {}
        self._objects: list[Any] = []  # They must keep their identities.
        self._pending: collections.deque[Any] = collections.deque()
        checks = list(root.all())
        self._checks_of = {
            id(c.key): c.children for c in checks if c.fetch is Fetch.CONSTANT and c.key is not None
        }
        self._add_checks(CALL, root.children)
        for check in checks:
            for value in (check.key, check.expected):
                if route := _route_by_name(value):
                    self._add(value, route)
        self._follow()

    def has(self, check: Check) -> bool:
        return id(check) in self._routes

    def of(self, value: Any) -> Route:
        if id(value) not in self._routes and (route := _route_by_name(value)):
            self._add(value, route)
            self._follow()
        if id(value) not in self._routes:
            raise NotKeptError(f"uses a {type(value).__name__} that another process could not find")
        return self._routes[id(value)]

    def _add(self, value: Any, route: Route) -> None:
        if id(value) not in self._routes and not is_atomic(value):
            self._routes[id(value)] = route
            self._objects.append(value)
            self._pending.append(value)

    def _add_checks(self, start: Any, checks: list[Check]) -> None:
        for check in checks:
            is_read = check.fetch is not Fetch.CALL or check.key is _reader_of(start)
            if (
                check.fetch.name in STEPS
                and is_read
                and (check.children or check.test in NAMING or holds_text(check.expected))
            ):
                self._routes[id(check)] = Route(check.fetch.name, start, _key_of(check))
                self._pending.append(check)

    def _follow(self) -> None:
        while self._pending:
            if type(found := self._pending.popleft()) is Check:
                if found.test in NAMING:
                    self._add(found.expected, Route("SAME" if found.test is Test.IDENTITY else "TYPE", found))
                self._add_checks(found, found.children)
                continue
            for position, link in enumerate(links_of(found)):
                self._add(link, Route("LINK", found, position))
            self._add_checks(found, self._checks_of.get(id(found), []))


NAMING = (Test.IDENTITY, Test.TYPE, Test.TENSOR)


def _reader_of(start: Any) -> Any:
    return structure_of(
        start.expected if type(start) is Check and start.test is Test.TYPE else type(start)
    ).reader


def _key_of(check: Check) -> Any:
    if check.fetch is Fetch.MEMBER:
        return check.key.__name__
    return check.key if check.fetch in (Fetch.KEY, Fetch.ATTRIBUTE) else check.position


def without_accidents(check: Check) -> list[Check]:
    """Its children, less what they ask of addresses and of the order of a set."""
    kept = []
    for child in check.children:
        if (
            child.fetch is Fetch.CALL
            and child.key is members_of
            and all(map(_is_only_equal_to_itself, child.children))
        ):
            members = frozenset(member.expected for member in child.children)
            is_listed = child.test is Test.TYPE and child.kept < 0
            kept.append(
                Check(Fetch.CALL, frozenset, child.name, Test.EQUALITY, members) if is_listed else child
            )
        elif child.fetch is not Fetch.CALL or child.key is not id:
            kept.append(child)
    return kept


def _is_only_equal_to_itself(member: Check) -> bool:
    if member.children or member.kept >= 0:
        return False
    if member.test is Test.IDENTITY:
        return isinstance(member.expected, enum.Enum) or type(member.expected).__eq__ is object.__eq__  # type: ignore[comparison-overlap]
    return member.test is Test.EQUALITY and type(member.expected) is str

"""Describes to the extension what a call must be like for a recording to apply to it."""

import enum
import functools
import marshal
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fatwood import _core
from fatwood._capture.record.inputs import Inputs
from fatwood._capture.record.overlaps import Sharing
from fatwood._capture.record.trace import Trace
from fatwood._capture.watch.kinds import Absent, Kind
from fatwood._capture.watch.state import Fetch, Node, State
from fatwood._pytorch import eager

SIZED = (Kind.TUPLE, Kind.LIST, Kind.DICT)


class Test(enum.IntEnum):
    """As in src/python/guards.h."""

    NOTHING = 0
    IDENTITY = 1
    EQUALITY = 2
    TYPE = 3
    ALIAS = 4
    SYMBOL = 5
    TENSOR = 6


@dataclass(slots=True)
class Check:
    fetch: Fetch
    key: Any
    name: str
    test: Test = Test.NOTHING
    expected: Any = None
    position: int = 0
    number: int = -1
    kept: int = -1
    is_unique: bool = False
    tensor: Any = None
    children: list["Check"] = field(default_factory=list)

    def described(self) -> tuple[Any, ...]:
        facts = (self.test, self.expected, self.number, self.kept, self.is_unique, self.tensor)
        return (self.fetch, self.key, self.position, *facts, [child.described() for child in self.children])

    def all(self) -> Iterator["Check"]:
        yield self
        for child in self.children:
            yield from child.all()


@functools.cache
def _sample(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=device)


class Guards:
    """Their registers are the symbols, then the nodes that are asked for, and then others."""

    def __init__(self, root: Check, registers: dict[Node, int], count: int, *, has_overrides: bool) -> None:
        self.registers, self.register_count = registers, count
        checks = list(root.all())
        self.count = len(checks)
        # As thousands of strings they would pin the heap.
        self._names = marshal.dumps([check.name for check in checks])
        self._borrowed = list({id(x): x for check in checks for x in (check.key, check.expected)}.values())
        self._guards = _core.guards(root.described(), count, Absent)
        self.match = functools.partial(self._match_plainly if has_overrides else _core.match, self._guards)

    @staticmethod
    def _match_plainly(guards: "_core.Guards", call: object) -> list[Any] | None:
        with eager.without_subclasses():
            return _core.match(guards, call)

    def difference(self, call: object) -> str | None:
        """What is not as recorded."""
        found = _core.match(self._guards, call, True)
        return str(marshal.loads(self._names)[found]) if isinstance(found, int) else None


class GuardWriter:
    def __init__(self, inputs: Inputs, trace: Trace, sharing: Mapping[Node, Sharing]) -> None:
        changes = trace.changes
        self._inputs, self._symbols, self._sharing, self._changes = inputs, trace.symbols, sharing, changes
        self._idle = eager.HOOK_DETAILS + (() if trace.gradients else eager.BACKWARD_HOOKS)
        self._changed_types = {type(change.node.value) for change in changes if change.node.kind in SIZED}
        self._group_sizes = Counter(part.group for part in sharing.values())
        self._first: dict[Node, Check] = {}
        self._registers: dict[Node, int] = {}

    def write(self, state: State, probes: Sequence[eager.Probe], kept: Sequence[Node]) -> Guards:
        for node in kept:
            self._register(node)
        children = [self._probe(probe) for probe in probes]
        for position, node in enumerate((state.args, state.kwargs, state.function)):
            children.append(self._check(Fetch.INDEX, None, node))
            children[-1].position = position
        constants = [self._check(Fetch.CONSTANT, node.value, node) for node in state.constants]
        for change in self._changes:
            if change.old is Absent and change.node.owner is not None:
                self._first[change.node].children.append(
                    Check(Fetch.KEY, change.key, change.path, Test.IDENTITY, Absent)
                )
        for node, register in self._registers.items():
            self._first[node].kept = register
        children += [check for check in constants if check.children or max(check.kept, check.number) >= 0]
        return Guards(
            Check(Fetch.CONSTANT, None, "which tensors overlap", children=children),
            self._registers,
            len(self._symbols.hints) + len(self._registers),
            has_overrides=any(eager.has_function_override(type(node.value)) for node in self._inputs),
        )

    def _register(self, node: Node) -> int:
        return self._registers.setdefault(node, len(self._symbols.hints) + len(self._registers))

    def _probe(self, probe: eager.Probe) -> Check:
        name = getattr(probe[0], "__name__", "a setting")
        return Check(Fetch.RESULT, probe, f"{name}{probe[1]!r}", Test.EQUALITY, probe[0](*probe[1]))

    def _check(self, fetch: Fetch, key: Any, node: Node) -> Check:
        check = Check(fetch, key, node.path)
        if node.kind is Kind.ATOM:
            return self._check_atom(check, node)
        is_known_by_parts = (Fetch.ATTRIBUTE, "__code__") in node.edges or (
            Fetch.ATTRIBUTE,
            "__self__",
        ) in node.edges
        is_fixed = node.kind in (Kind.FIXED, Kind.MODULE, Kind.CLASS, Kind.FUNCTION) and not is_known_by_parts
        if is_fixed:
            check.test, check.expected = Test.IDENTITY, node.value
        if node in self._first:
            if not is_fixed:
                check.test, check.number = Test.ALIAS, self._register(node)
            return check
        self._first[node] = check
        if not is_fixed:
            check.test, check.expected = Test.TYPE, type(node.value)
            check.is_unique = self._is_unique(node)
        if node.kind is Kind.NAMESPACE:
            return self._check_namespace(check, node)
        if node.kind in SIZED:
            check.number = sum(fetch in (Fetch.INDEX, Fetch.ENTRY) for fetch, _ in node.edges)
        check.children = [self._check(*edge, child) for edge, child in node.edges.items()]
        for position, child in enumerate(check.children):
            child.position = position
        if node in self._inputs:
            self._check_tensor(check, node)
        return check

    def _is_unique(self, node: Node) -> bool:
        """Whether the call could tell it from another object that is like it."""
        is_instance = node.kind is Kind.OBJECT and (Fetch.DICT, None) in node.edges
        return is_instance or node in self._inputs or type(node.value) in self._changed_types

    def _check_atom(self, check: Check, node: Node) -> Check:
        symbol = self._symbols.numbers.get(node)
        if symbol is None:
            check.test, check.expected = Test.EQUALITY, node.value
        elif type(node.value) is float:
            check.test, check.expected, check.kept = Test.TYPE, float, symbol
        else:
            check.test, check.number = Test.SYMBOL, symbol
        return check

    def _check_namespace(self, check: Check, node: Node) -> Check:
        """Modules gain globals all the time. A new attribute of anything else may hide one that was read."""
        if node.owner is None or isinstance(node.owner, type):
            check.number = len(node.before)
        if node.owner is None:
            for position, name in enumerate(node.before):
                child = node.edges.get((Fetch.KEY, name))
                child = None if name in self._idle and child not in self._registers else child
                if child or position == len(node.before) - 1:  # Where one that replaces another would be.
                    found = (
                        self._check(Fetch.ENTRY, name, child)
                        if child
                        else Check(Fetch.ENTRY, name, node.path)
                    )
                    found.position = position
                    check.children.append(found)
        else:
            check.children = [self._check(*edge, child) for edge, child in node.edges.items()]
        return check

    def _check_tensor(self, check: Check, node: Node) -> None:
        held, sharing = self._inputs[node], self._sharing[node]
        check.test = Test.TENSOR
        check.tensor = (
            _sample(held.spec.dtype, held.spec.device),
            held.element_bytes,
            held.requires_grad,
            node.is_argument,
            sharing.is_written,
            self._group_sizes[sharing.group] > 1,
            sharing.group,
            sharing.place,
            self._symbols.rules_of(node, held.spec),
        )
        if held.needs_offset:
            offset = held.spec.storage_offset()
            check.children.append(
                Check(Fetch.CALL, torch.Tensor.storage_offset, node.path, Test.EQUALITY, offset)
            )

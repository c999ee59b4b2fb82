"""Describes to the extension what a call must be like for a recording to apply to it.

It turns the graph of objects that the call could reach into a tree of checks, each of which fetches an object
from its parent's and tests it. src/python/match.c runs the tree. A match gives a list of registers: the
values of the symbols, and the objects that the replay needs.
"""

import functools
import marshal
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fatwood import _core
from fatwood._bridge.overlaps import Sharing
from fatwood._capture.guard.words import WORDS, Word
from fatwood._capture.record.inputs import Inputs
from fatwood._capture.record.symbols import Rule
from fatwood._capture.record.trace import Trace
from fatwood._capture.watch.kinds import COMPARED_BY_REPR, Absent, Kind, is_mutable_class
from fatwood._capture.watch.nodes import CONTAINERS, Node
from fatwood._capture.watch.origins import is_library
from fatwood._capture.watch.state import State, is_known_by_parts
from fatwood._core import Fetch, Test
from fatwood._pytorch import autograd, eager

READ_ONLY = ("__closure__", "__func__", "fdel", "fget", "fset")
MEMBERS = (property, classmethod, staticmethod)
BY_IDENTITY = (Kind.FIXED, Kind.MODULE, Kind.CLASS, Kind.FUNCTION)


@dataclass(slots=True)
class TensorCheck:
    sample: torch.Tensor  # It has the type and the device.
    element_bytes: int
    requires_grad: bool | None
    may_be_negated: bool
    sharing: Sharing
    extents: list[Rule]  # The sizes, and then the strides.


@dataclass(slots=True)
class Check:
    """src/python/guards.h says what the fields mean."""

    fetch: Fetch
    key: Any
    name: str
    test: Test = Test.NOTHING
    expected: Any = None
    keys: tuple[Any, ...] | None = None
    position: int = 0
    number: int = -1
    kept: int = -1
    is_unique: bool = False
    tensor: TensorCheck | None = None
    children: list["Check"] = field(default_factory=list)

    def all(self) -> Iterator["Check"]:
        pending = [self]
        while pending:
            yield (check := pending.pop())
            pending += reversed(check.children)


@functools.cache
def _sample(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def _subject_of(check: Check) -> str:
    """What differs if it fails. A report's advice goes by the first words."""
    if check.test is Test.TENSOR:
        return f"the layout of the tensor {check.name}"
    if check.fetch is Fetch.RESULT:
        return f"the setting {check.name}"
    is_number = check.test is Test.SYMBOL or type(check.expected) in (int, float) or check.key is repr
    return f"the number {check.name}" if is_number and check.key is not id else check.name


class Guards:
    """Their registers are the symbols, then the nodes that are asked for, and then others."""

    def __init__(self, root: Check, registers: dict[Node, int], count: int, *, has_overrides: bool) -> None:
        self.registers, self.register_count = registers, count
        self.root: Check | None = root  # It is dropped as soon as nobody may want to keep it.
        self.has_overrides = has_overrides
        checks = list(root.all())
        self.count = len(checks)
        # As thousands of strings they would pin the heap.
        self._names = marshal.dumps(list(map(_subject_of, checks)))
        self._borrowed = list(
            {id(x): x for check in checks for x in (check.key, check.expected, check.keys)}.values()
        )
        self._guards = _core.guards(root, count, Absent)
        self.match = functools.partial(self._match_plainly if has_overrides else _core.match, self._guards)

    @staticmethod
    def _match_plainly(guards: "_core.Guards", call: object) -> list[Any] | None:
        with eager.without_subclasses():
            return _core.match(guards, call)

    def difference(self, call: object) -> str | None:
        """What is not as recorded."""
        found = _core.match(self._guards, call, True)
        return str(marshal.loads(self._names)[found]) if isinstance(found, int) else None


def _word_of(parent: Node, name: str) -> Word | None:
    is_made_in_python = parent.kind is not Kind.CLASS or is_mutable_class(parent.value)
    return (
        WORDS.get((type if parent.kind is Kind.CLASS else parent.type, name)) if is_made_in_python else None
    )


def _is_fixed(node: Node) -> bool:
    is_a_member = node.type in MEMBERS and bool(node.parent and node.parent.owner)
    return is_a_member or (node.kind in BY_IDENTITY and not is_known_by_parts(node))


class GuardWriter:
    """Two calls pass the same guards if their states are the same graph of objects, with equal atoms.

    So an object is checked where it is first met, and must be the same one wherever else it was met, and no
    other that was met. That covers `is`, `in` and lookups by identity, and keeps none of the user's objects
    alive.
    """

    def __init__(self, state: State, inputs: Inputs, trace: Trace, sharing: Mapping[Node, Sharing]) -> None:
        self._state, self._inputs, self._symbols, self._sharing = state, inputs, trace.symbols, sharing
        self._leaves = trace.step.leaves if trace.step else set()
        self._idle = eager.HOOK_DETAILS + (() if trace.gradients or self._leaves else eager.BACKWARD_HOOKS)
        self._changed = {change.node for change in trace.changes}
        # An alias must come after its target, and a script's globals are checked before the other roots.
        self._unchecked_roots = deque(sorted(state.constants, key=lambda node: node.path != "__main__"))
        self._roots = set(state.constants)
        self._first: dict[Node, Check] = {}
        self._registers: dict[Node, int] = {}

    def write(self, probes: Sequence[eager.Probe], kept: Sequence[Node]) -> Guards:
        state = self._state
        for node in kept:
            self._register(node)
        children = [check for probe in probes if (check := self._probe(probe))]
        for position, node in enumerate((state.args, state.kwargs, state.function)):
            children.append(self._check(Fetch.INDEX, None, node, position))
        constants = []
        while self._unchecked_roots:
            node = self._unchecked_roots.popleft()
            constants.append(self._check(Fetch.CONSTANT, node.value, node))
        for node, register in self._registers.items():
            self._first[node].kept = register
        constants = [
            c for c in constants if c.children or c.is_unique or c.keys or max(c.kept, c.number) >= 0
        ]
        # The globals of a script change all the time. The others seldom do, and are checked as one.
        children += [check for check in constants if check.name == "__main__"]
        lasting = [check for check in constants if check.name != "__main__"]
        children.append(Check(Fetch.CONSTANT, None, "a global", Test.IDENTITY, None, children=lasting))
        return Guards(
            Check(Fetch.CONSTANT, None, "which tensors overlap", children=children),
            self._registers,
            len(self._symbols.hints) + len(self._registers),
            has_overrides=any(eager.has_function_override(type(node.value)) for node in self._inputs),
        )

    def _register(self, node: Node) -> int:
        return self._registers.setdefault(node, len(self._symbols.hints) + len(self._registers))

    def _probe(self, probe: eager.Probe) -> Check | None:
        name = getattr(probe[0], "__name__", "a setting")
        try:
            return Check(Fetch.RESULT, probe, f"{name}{probe[1]!r}", Test.EQUALITY, probe[0](*probe[1]))
        except (RuntimeError, AssertionError):  # It asks about a kind of device that this machine lacks.
            return None

    def _check(self, fetch: Fetch, key: Any, node: Node, position: int = 0) -> Check:
        check = Check(fetch, key, node.path, position=position)
        if node.kind is Kind.ATOM:
            return self._check_atom(check, node)
        is_fixed = _is_fixed(node)
        if is_fixed or (node in self._roots and fetch is not Fetch.CONSTANT):
            check.test, check.expected = Test.IDENTITY, node.value
            if fetch is not Fetch.CONSTANT:
                self._add_root(node)
                return check
        elif node in self._first:
            check.test, check.number = Test.ALIAS, self._register(node)
            return check
        else:
            check.test, check.expected, check.is_unique = Test.TYPE, node.type, self._is_unique(node)
        self._first[node] = check
        if node.kind is Kind.NAMESPACE:
            return self._check_namespace(check, node)
        if node.kind in CONTAINERS and node not in self._state.logs:
            check.number = len(node.children(Fetch.INDEX) or node.before)
        for (fetch_of_child, name), child in node.edges.items():
            if is_fixed and name in READ_ONLY and child not in self._first:
                self._add_root(child)
            else:
                check.children.append(self._check_edge(node, fetch_of_child, name, child))
        if node in self._state.identified:
            check.children.insert(0, Check(Fetch.CALL, id, node.path, Test.EQUALITY, id(node.value)))
        if node in self._inputs:
            self._check_tensor(check, node)
        return check

    def _add_root(self, node: Node) -> None:
        """What is known by its identity is checked among the roots, where shortcuts skip the most."""
        if node not in self._roots and node.kind is not Kind.ATOM:
            self._roots.add(node)
            self._unchecked_roots.append(node)

    def _check_edge(self, parent: Node, fetch: Fetch, key: Any, child: Node) -> Check:
        if fetch is Fetch.ENTRY:  # A key that is an object has a check of its own.
            is_object = (Fetch.ENTRY_KEY, key) in parent.edges
            return self._check(fetch, Absent if is_object else parent.before[key], child, key)
        if fetch in (Fetch.INDEX, Fetch.ENTRY_KEY):
            return self._check(fetch, Absent, child, key)
        if fetch is Fetch.ATTRIBUTE and (word := _word_of(parent, key)):
            return self._check(Fetch.WORD, word.if_null, child, word.offset)
        is_builtin = (
            parent.kind is Kind.CLASS or parent.type is types.FunctionType or parent.type is types.CellType
        )
        if fetch is Fetch.ATTRIBUTE and is_builtin and child.value is not Absent:
            return self._check(
                Fetch.MEMBER, vars(type if parent.kind is Kind.CLASS else parent.type)[key], child
            )
        return self._check(fetch, key, child)

    def _is_unique(self, node: Node) -> bool:
        """Whether the call could tell it from another object that is like it.

        Most objects in a model are its modules' own tables, which belong to one owner as a namespace does.
        """
        is_owned = (
            node.is_module_table
            or node.key in ("__closure__", "__defaults__")
            or node.kind in (Kind.NAMESPACE, Kind.TABLE)
        )
        return node in self._changed or (id(node.value) in self._state.by_identity and not is_owned)

    def _check_atom(self, check: Check, node: Node) -> Check:
        symbol = self._symbols.numbers.get(node)
        if symbol is None and isinstance(node.value, COMPARED_BY_REPR):
            check.test, check.expected = Test.TYPE, node.type
            check.children = [Check(Fetch.CALL, repr, node.path, Test.EQUALITY, repr(node.value))]
        elif symbol is None:
            check.test, check.expected = Test.EQUALITY, node.value
        elif type(node.value) is float:
            check.test, check.expected, check.kept = Test.TYPE, float, symbol
        else:
            check.test, check.number = Test.SYMBOL, symbol
        return check

    def _check_namespace(self, check: Check, node: Node) -> Check:
        """A new attribute may hide one that was read, or be one that was looked for."""
        if node.owner is None:
            check.number, check.keys = len(node.before), tuple(node.before)
            for position, name in enumerate(node.before):
                child = node.edges.get((Fetch.KEY, name))
                if child and (name not in self._idle or child in self._registers):
                    check.children.append(self._check(Fetch.ENTRY, name, child, position))
            return check
        check.children = [self._check(*edge, child) for edge, child in node.edges.items()]
        is_module = node.owner is types.ModuleType
        if node in self._state.followed and not (is_module and is_library(node.before)):
            # What it has gained meanwhile without that being a change, as by an import, has come to stay.
            keys = tuple(node.before if node in self._changed else node.value)
            check.number, check.keys = len(keys), keys
        return check

    def _check_tensor(self, check: Check, node: Node) -> None:
        held = self._inputs[node]
        check.test = Test.TENSOR
        check.tensor = TensorCheck(
            sample=_sample(held.spec.dtype, held.spec.device),
            element_bytes=held.element_bytes,
            requires_grad=held.requires_grad,
            may_be_negated=node.type is not torch.nn.Parameter,
            sharing=self._sharing[node],
            extents=self._symbols.rules_of(node, held.spec),
        )
        if node in self._leaves:
            name = f"the place of {node.path} in autograd's graph"
            # It comes first, since any other tensor warns when it is asked for its `.grad`.
            check.children.insert(0, Check(Fetch.CALL, autograd.is_plain_leaf, name, Test.IDENTITY, True))
        if (symbol := self._symbols.items.get(node)) is not None:
            name = f"the value of {node.path}"
            check.children.append(Check(Fetch.CALL, torch.Tensor.item, name, Test.ITEM, number=symbol))
        if held.needs_offset:
            offset = held.spec.storage_offset()
            check.children.append(
                Check(Fetch.CALL, torch.Tensor.storage_offset, node.path, Test.EQUALITY, offset)
            )

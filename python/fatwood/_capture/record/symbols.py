"""Which sizes and numbers of a call are symbols: those that have been seen to change."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fatwood._bridge.encoding import Spec
from fatwood._capture.record.counts import Wishes
from fatwood._capture.record.inputs import Inputs
from fatwood._capture.refusal import Refusal
from fatwood._capture.watch.changes import Change
from fatwood._capture.watch.nodes import Node
from fatwood._capture.watch.state import State
from fatwood._core import Extent, Fetch
from fatwood._pytorch import varying_dims
from fatwood._pytorch.values import LARGEST_INT

MOST_FAILURES = 4

Rule = tuple[Extent, int]
Observed = tuple[Any, ...]  # The values that something has had, with the present one last.


@dataclass
class Symbols:
    hints: list[int | float] = field(default_factory=list)
    numbers: dict[Node, int] = field(default_factory=dict)
    rules: dict[Node, list[Rule]] = field(default_factory=dict)  # For each size of a tensor, and each stride.
    items: dict[Node, int] = field(default_factory=dict)  # For the tensors whose values scalars.py reads.
    counts: Wishes = field(default_factory=Wishes)
    _shared: dict[Observed, int] = field(default_factory=dict)

    def rules_of(self, node: Node, spec: Spec) -> list[Rule]:
        return self.rules.get(node) or self._rules(
            spec, [(value,) for value in (*spec.shape, *spec.stride())]
        )

    def restricted(self, may_be_replaced: Callable[[Node], bool]) -> "Symbols":
        """A copy without the numbers that must stay constants, or the symbols that only those had."""
        numbers = {node: n for node, n in self.numbers.items() if may_be_replaced(node)}
        in_rules = (n for rules in self.rules.values() for kind, n in rules if kind is Extent.SYMBOL)
        places = {n: place for place, n in enumerate(sorted({*numbers.values(), *in_rules}))}
        return Symbols(
            [self.hints[n] for n in places],
            {node: places[n] for node, n in numbers.items()},
            {
                node: [(kind, places[n] if kind is Extent.SYMBOL else n) for kind, n in rules]
                for node, rules in self.rules.items()
            },
            counts=self.counts,
        )

    def add_tensor(self, node: Node, spec: Spec, observations: list[Observed]) -> None:
        rules = self._rules(spec, observations)
        if any(kind is Extent.SYMBOL for kind, _ in rules):
            self.rules[node] = rules

    def add_number(self, node: Node, observed: Observed) -> None:
        if type(node.value) is float:
            if (len(set(observed)) > 1 or _is_learning_rate(node)) and math.isfinite(node.value):
                self.numbers[node] = len(self.hints)
                self.hints.append(node.value)
        elif (rule := self._rule(observed))[0] is Extent.SYMBOL:
            self.numbers[node] = rule[1]

    def _rule(self, observed: Observed) -> Rule:
        """Those that have always changed together are one symbol. Code treats 0 and 1 specially."""
        if len(set(observed)) == 1 or not 2 <= observed[-1] < LARGEST_INT:
            return Extent.CONSTANT, observed[-1]
        if observed not in self._shared:
            self._shared[observed] = len(self.hints)
            self.hints.append(observed[-1])
        return Extent.SYMBOL, self._shared[observed]

    def _rules(self, spec: Spec, observations: list[Observed]) -> list[Rule]:
        rank = len(spec.shape)
        sizes = [self._rule(observed) for observed in observations[:rank]]
        strides: list[Rule] = [(Extent.ANY, 0)] * rank
        ends: dict[int, int] = {}  # For the dimensions whose extent in memory is symbolic, that extent.
        for dim in sorted(range(rank), key=spec.stride().__getitem__):
            size, stride = spec.shape[dim], spec.stride()[dim]
            if size != 1:
                strides[dim] = (
                    (Extent.BEYOND, ends[stride]) if stride in ends else self._rule(observations[rank + dim])
                )
                if stride and size and (sizes[dim][0], strides[dim][0]) != (Extent.CONSTANT, Extent.CONSTANT):
                    ends[size * stride] = dim
        return sizes + strides


def _is_learning_rate(node: Node) -> bool:
    """A schedule may leave it alone for a long time, and then must cause no compilation."""
    return node.path.endswith("]['lr']") and ".param_groups[" in node.path


class History:
    """The sizes and numbers of a function's recordings. Only those with the same tensors are compared."""

    def __init__(self) -> None:
        self.failures: list[Refusal] = []  # Of the attempts to use symbols.
        self._seen: dict[Any, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))

    def choices(self, state: State, inputs: Inputs, recurring: list[Change]) -> list[Symbols]:
        """Adds a recording. Returns the sets of symbols to try, most first.

        The next call will meet what the `recurring` changes have left, so an int that they set varies
        already. So does a size that has been marked as dynamic.
        """
        if len(self.failures) >= MOST_FAILURES:
            return []
        seen = self._seen[frozenset((node.path, len(held.spec.shape)) for node, held in inputs.items())]
        numbers = [node for node in state.nodes if type(node.value) in (int, float)]
        now: dict[str, Any] = {node.path: node.value for node in numbers}
        now |= {node.path: (*held.spec.shape, *held.spec.stride()) for node, held in inputs.items()}
        for change in recurring:
            node = change.node.edges.get((Fetch.KEY, change.key))
            if node and type(change.old) is type(change.new) is int and not seen[node.path]:
                seen[node.path].append(change.new)
        for node in inputs:
            if not seen[node.path] and (dims := varying_dims(node.value)):
                rank = len(inputs[node].spec.shape)
                seen[node.path].append(
                    tuple(~n if dim in dims and dim < rank else n for dim, n in enumerate(now[node.path]))
                )
        for path, value in now.items():
            seen[path].append(value)
        everything, sizes = Symbols(), Symbols()
        for node, held in inputs.items():
            if len(set(seen[node.path])) > 1 and now[node.path] == (*held.spec.shape, *held.spec.stride()):
                for symbols in (everything, sizes):
                    symbols.add_tensor(node, held.spec, list(zip(*seen[node.path], strict=True)))
        for node in numbers:
            if (observed := seen[node.path])[-1] is node.value:
                everything.add_number(node, tuple(observed))
        return [everything] * bool(everything.numbers) + [sizes] * bool(sizes.hints)

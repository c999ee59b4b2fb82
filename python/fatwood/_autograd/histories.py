"""The shape of autograd's graph behind the results of a call.

Results are numbered: first the outputs of the plan, and then the views of them that other results depend on.
A set of results or of inputs is a mask, with a bit for each.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fatwood._pytorch import autograd
from fatwood._pytorch.autograd import Edge

Geometry = Callable[[Sequence[Any]], tuple[Any, Any, int]]  # From the symbols: sizes, strides and offset.


def members(mask: int) -> Iterator[int]:
    return (n for n in range(mask.bit_length()) if mask >> n & 1)


def mask_of(numbers: Iterable[int]) -> int:
    return sum(1 << n for n in set(numbers))


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


@dataclass
class Group:
    """The results of one node of eager's graph."""

    results: list[int]
    parents: int  # The results that it reaches without passing another,
    inputs: int  # and likewise the inputs.
    ancestors: int  # All the results that it reaches.
    geometry: Geometry | None = None  # If it is a view of its one parent or input.
    takes_zeros: bool = False  # Whether its formula is given zeros for the tangents that are absent.


@dataclass
class Histories:
    groups: list[Group]  # Each comes after its parents.
    users: dict[int, int]  # For each input that gets a gradient, the results whose gradients go to it.

    # For each node of eager's graph that saves tensors, the results that reach it. Once one of those has had
    # its backward pass, eager allows none for the others.
    sharers: set[int] = field(default_factory=set)
    reaches: set[int] = field(default_factory=set)  # For each such node, the inputs that it reaches.

    # A node with several outputs may have another formula for when some of them get no gradient. For each
    # node to which that can happen, and for each of its outputs, these are the results that reach it.
    forks: set[frozenset[int]] = field(default_factory=set)
    has_unknown_formula: bool = False  # Whether a custom backward function may be given None.

    # A term of a gradient that no tangent affects is there if its node runs, which the compiled pass cannot
    # tell. For each pair, a pass from any of the first results is right only with one of the second.
    needs: set[tuple[int, int]] = field(default_factory=set)


class Walk:
    """The nodes behind some results."""

    def __init__(self, results: Iterable[Edge], inputs: Mapping[int, Edge]) -> None:
        self._input_numbers = {edge: n for n, edge in inputs.items()}
        self.edges: dict[Any, list[Edge]] = {}  # For each node, which comes after those that it leads to.
        stack: list[tuple[Any, list[Edge] | None]] = [(node, None) for node, _ in reversed([*results])]
        while stack:
            node, edges = stack.pop()
            if edges is not None:
                self.edges[node] = edges
            elif node not in self.edges:
                edges = [edge for edge in autograd.edges_from(node) if edge]
                stack.append((node, edges))
                stack += [(edge[0], None) for edge in edges if self._is_inner(edge)]

    def _is_inner(self, edge: Edge) -> bool:
        return edge not in self._input_numbers and not isinstance(edge[0], int)

    def nearest(self, stops: Mapping[int, Edge]) -> dict[Any, tuple[int, int]]:
        """For each node, the stops and the inputs that it reaches without passing a stop."""
        numbers = {edge: n for n, edge in stops.items()}
        found: dict[Any, tuple[int, int]] = {}
        for node, edges in self.edges.items():
            results = inputs = 0
            for edge in edges:
                if edge in numbers:
                    results |= 1 << numbers[edge]
                elif edge in self._input_numbers:
                    inputs |= 1 << self._input_numbers[edge]
                elif edge[0] in found:
                    results, inputs = results | found[edge[0]][0], inputs | found[edge[0]][1]
            found[node] = results, inputs
        return found

    def output_users(self, stops: Mapping[int, Edge]) -> dict[Any, dict[int, int]]:
        """For each output of each node, the stops that reach it."""
        found: dict[Any, dict[int, int]] = {node: defaultdict(int) for node in self.edges}
        for n, (node, number) in stops.items():
            found[node][number] |= 1 << n
        for node, edges in reversed(self.edges.items()):
            users = union(found[node].values())
            for target, number in filter(self._is_inner, edges):
                found[target][number] |= users
        return found

    def histories(self, stops: Mapping[int, Edge], views: Mapping[int, Geometry]) -> Histories:
        """`stops` are the results. Those that are views have their geometry in `views`."""
        nearest = self.nearest(stops)
        results_of: dict[Any, list[int]] = {}
        for n, (node, _) in stops.items():
            results_of.setdefault(node, []).append(n)
        groups: list[Group] = []
        ancestors: dict[int, int] = {}
        for node in filter(results_of.__contains__, self.edges):
            parents, inputs = nearest[node]
            reached = parents
            for parent in members(parents):
                reached |= ancestors[parent]
            ancestors |= dict.fromkeys(results_of[node], reached)
            groups += [Group([n], parents, inputs, reached, views[n]) for n in results_of[node] if n in views]
            if outputs := [n for n in results_of[node] if n not in views]:
                groups.append(Group(outputs, parents, inputs, reached))

        histories, reached_inputs = Histories(groups, {}), self.nearest({})
        output_users = self.output_users({n: edge for n, edge in stops.items() if n not in views})
        for node, edges in reversed(self.edges.items()):
            users = union(output_users[node].values())
            if users and autograd.saves_tensors(node):
                histories.sharers.add(users)
                histories.reaches.add(reached_inputs[node][1])
            masks = frozenset(filter(None, output_users[node].values()))
            if len(masks) > 1 and not autograd.ignores_absence(node):
                is_custom = autograd.is_custom(node)
                histories.has_unknown_formula |= is_custom and not autograd.materializes_gradients(node)
                own = [n for n in results_of.get(node, ()) if n not in views]
                if is_custom and {stops[n][1] for n in own} == output_users[node].keys():
                    next(group for group in groups if group.results == own).takes_zeros = True
                else:
                    histories.forks.add(masks)
            for n in (self._input_numbers[edge] for edge in edges if edge in self._input_numbers):
                histories.users[n] = histories.users.get(n, 0) | users
        return histories

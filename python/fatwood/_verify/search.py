"""Compares a compiled graph with eager, and finds the first operator that differs.

A graph that differs is compiled again in ever shorter prefixes, by bisection, until one operator makes the
difference.
"""

import bisect
import contextlib
import dataclasses
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fatwood import _core, _pytorch
from fatwood._bridge.encoding import is_plain
from fatwood._bridge.tracer import source_of
from fatwood._diagnostics.stats import unchanged_totals
from fatwood._options import Options
from fatwood._pytorch.values import flatten
from fatwood._run.compiler import Compiled, compile_graph
from fatwood._run.frozen import Run
from fatwood._verify import reproduction
from fatwood._verify.compare import difference
from fatwood._verify.reference import JITTER_SEEDS, Reference, UnverifiableError
from fatwood._verify.scratch import scratch_inputs


def _written_by(node: Node) -> list[Node]:
    described = _pytorch.describe_operator(node.target)
    names = [name for name, _ in described.parameters or ()]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    written = [names[n] for n in described.written] + ["running_mean", "running_var"]  # No schema has these.
    return [value for value in flatten([given.get(name) for name in written]) if isinstance(value, Node)]


def _root_of(node: Node) -> Node:
    while node.op == "call_function" and node.all_input_nodes:
        described = _pytorch.describe_operator(node.target)
        if not (described.is_view or described.written or described.name == "getitem"):
            break
        node = node.all_input_nodes[0]
    return node


class Trial:
    def __init__(self, graph: Graph, owner: object, inputs: list[Any], options: Options) -> None:
        self._graph, self._owner = graph, owner
        self._options = dataclasses.replace(options, freeze=False, cuda_graphs=False)
        self._calls = [node for node in graph.nodes if node.op in ("call_function", "get_attr")]
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        self._tangents = [node for node in placeholders if _pytorch.is_tangent(node)]
        self._primals = [node for node in placeholders if not _pytorch.is_tangent(node)]
        self._inputs = inputs
        targets = {
            _root_of(target)
            for node in self._calls
            if node.op == "call_function"
            for target in _written_by(node)
        }
        self._written = [n for n, node in enumerate(self._primals) if node in targets]

    def find_fault(self, compiled: Compiled, run_forward: Run, forward_outputs: int) -> str | None:
        for node in self._calls:
            if node.op == "call_function" and _pytorch.has_outside_effects(node.target):
                raise UnverifiableError(f"{node.target} has effects, and must run only once")
        outputs = flatten(_pytorch.output_node(self._graph).args[0])
        nodes = [node for node in outputs if isinstance(node, Node)]
        with unchanged_totals():
            with self._fresh_inputs() as inputs:
                results = run_forward(inputs.copy())
            plain = self._plain(self._calls, nodes)
            if forward_outputs >= 0:
                end = forward_outputs + compiled.saved_tensor_count
                saved = results[end:] + results[forward_outputs:end]
                results[forward_outputs:] = compiled.backward()(
                    saved + list(map(plain.value_of, self._tangents))
                )
            pairs = [
                *zip(outputs, results, strict=True),
                *((self._primals[n], inputs[n]) for n in self._written),
            ]
            if not (found := self._first_difference(pairs, plain, self._calls, nodes)):
                return None
            del results, pairs, plain
            return self._locate(*found)

    def values(self, seed: int | None) -> tuple[list[Any], list[Any]]:
        """ATen's value of each output, and of each input afterwards. With a seed, they are jittered."""
        outputs = flatten(_pytorch.output_node(self._graph).args[0])
        calls = self._calls
        run = self._plain(calls, outputs) if seed is None else self._jittered(calls, outputs, seed)
        return list(map(run.value_of, outputs)), list(map(run.value_of, self._primals))

    def _fresh_inputs(self) -> contextlib.AbstractContextManager[list[Any]]:
        given = (node.kwargs.get("generator") for node in self._calls)
        generators = [generator for generator in given if isinstance(generator, torch.Generator)]
        generators += getattr(self._owner, "generators", ())  # A replay's steps may draw from others.
        return scratch_inputs(self._inputs, self._written, generators)

    def reference(self, calls: Sequence[Node], kept: Sequence[Node], seed: int | None = None) -> Reference:
        with self._fresh_inputs() as inputs:
            reference = Reference(self._owner, dict(zip(self._primals, inputs, strict=False)), seed)
            reference.run(calls, kept)
        return reference

    def _plain(self, calls: Sequence[Node], kept: Sequence[Node]) -> Reference:
        try:
            return self.reference(calls, kept)
        except (RuntimeError, TypeError) as error:
            raise UnverifiableError(f"eager fails on its graph ({error})") from error

    def _jittered(self, calls: Sequence[Node], kept: Sequence[Node], seed: int) -> Reference:
        try:
            return self.reference(calls, kept, seed)
        except BaseException as error:  # Jitter may fail a guard, or spoil an operand.
            if isinstance(error, KeyboardInterrupt):
                raise
            return self.reference(calls, kept)

    def _first_difference(
        self, pairs: list[tuple[Any, Any]], plain: Reference, calls: Sequence[Node], kept: Sequence[Node]
    ) -> tuple[Node, str] | None:
        """Each pair is a node and the compiled graph's value for it."""
        unexplained = [(node, actual, "") for node, actual in pairs if isinstance(node, Node)]
        for seed in (None, *JITTER_SEEDS):
            moved = plain if seed is None else self._jittered(calls, kept, seed)
            unexplained = [
                (node, actual, how)
                for node, actual, _ in unexplained
                if (how := difference(actual, plain.value_of(node), moved.value_of(node)))
            ]
            if not unexplained:
                return None
        node, _, how = unexplained[0]
        return node, how

    def _difference_after(self, count: int) -> tuple[Node, str] | None:
        """Compiles the first calls alone, and compares all that they leave for the later ones."""
        calls = self._calls[:count]
        inside = set(calls)
        live = [
            node for node in calls if is_plain(node.meta.get("val")) and not inside.issuperset(node.users)
        ]
        plain = self._plain(calls, live)
        tangents = [node for node in self._tangents if node in plain.values]
        graph, copies = Graph(), dict[Node, Node]()
        for node in [*self._primals, *tangents, *calls]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node in tangents:
                copies[node].target = "given"
        graph.output([copies[node] for node in live])
        module = types.SimpleNamespace(graph=graph)
        for name in {str(node.target).partition(".")[0] for node in calls if node.op == "get_attr"}:
            setattr(module, name, getattr(self._owner, name))
        with self._fresh_inputs() as inputs:
            given = inputs[: len(self._primals)] + list(map(plain.value_of, tangents))
            results = compile_graph(module, self._options).forward(given)
        pairs = [*zip(live, results, strict=True), *((self._primals[n], inputs[n]) for n in self._written)]
        return self._first_difference(pairs, plain, calls, live)

    def _locate(self, output: Node, how: str) -> str:
        counts = range(1, len(self._calls) + 1)
        try:
            position = bisect.bisect_left(counts, True, key=lambda count: bool(self._difference_after(count)))
            found = self._difference_after(position + 1) if position < len(counts) else None
        except (_core.UnsupportedError, UnverifiableError):
            found = None
        if not found:
            return f"No part does alone, but {output.target} at {source_of(output)} does: {how}."
        culprit = self._calls[position]
        blamed = (
            culprit.all_input_nodes[0]
            if _pytorch.describe_operator(culprit.target).name == "getitem"
            else culprit
        )
        script = reproduction.save(self._calls[: position + 1], self.reference, self._options)
        saved = f" To reproduce it, run {script}" if script else ""
        return f"The first operator that does is {blamed.target}, at {source_of(blamed)}: {found[1]}.{saved}"

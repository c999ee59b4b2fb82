"""The stages that AOTAutograd calls with its graphs of ATen calls.

AOTAutograd expects to split a joint graph and then have each half compiled. Fatwood compiles the joint graph
whole and splits it in C, so it answers with two stand-in graphs that only call the compiled programs.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fatwood import _core, _pytorch
from fatwood._diagnostics.stats import totals
from fatwood._dynamo import aliasing, masks
from fatwood._dynamo.halves import Halves
from fatwood._options import Options
from fatwood._pytorch import aot, mutations
from fatwood._pytorch.values import flatten
from fatwood._run.compiler import Compiled
from fatwood._verify.first_run import compile_verified


class Stages:
    def __init__(self, traced: GraphModule, options: Options, title: str) -> None:
        self._options, self._title = options, title
        # A backward function that ignores its tangents gives a whole gradient, or a term of one.
        self.has_constant_gradient = self.has_constant_term = False
        self._hides_writes = aot.may_hide_writes(traced)

    def compile_inference(self, module: GraphModule, _inputs: list[Any]) -> aot.Boxed:
        mutations.bring_back(module.graph)
        return aot.boxed(self._compile(module, -1).forward)

    def partition(
        self, joint: GraphModule, _inputs: Any, *, num_fwd_outputs: int, **_rest: Any
    ) -> tuple[GraphModule, GraphModule]:
        aot.mark_backward_calls(joint.graph, num_fwd_outputs)
        aot.mark_unversioned(joint.graph, hides_writes=self._hides_writes)
        compiled = self._compile(joint, num_fwd_outputs)
        self.has_constant_gradient, self.has_constant_term = _find_constants(joint.graph, num_fwd_outputs)
        halves = Halves(compiled, joint.graph, num_fwd_outputs)
        placeholders = [node for node in joint.graph.nodes if node.op == "placeholder"]
        primals = [(node.name, _facts(node)) for node in placeholders if not _pytorch.is_tangent(node)]
        tangents = [(node.name, _facts(node)) for node in placeholders if _pytorch.is_tangent(node)]
        outputs = [_facts(value) for value in flatten(_pytorch.output_node(joint.graph).args[0])]
        sizes = [{"val": size} for size in compiled.saved_sizes]
        tensors = [aot.facts_of_a_saved_tensor() for _ in range(compiled.saved_tensor_count)]
        saved = [(f"saved_{n}", {"val": None} | facts) for n, facts in enumerate(sizes + tensors)]
        return (
            _stand_in(halves.forward, primals, outputs[:num_fwd_outputs] + tensors + sizes),
            _stand_in(halves.backward, saved + tangents, outputs[num_fwd_outputs:]),
        )

    @staticmethod
    def compile_half(module: GraphModule, _inputs: list[Any]) -> aot.Boxed:
        program: aot.Boxed = module.meta["fatwood_program"]
        return program

    def _compile(self, module: GraphModule, forward_outputs: int) -> Compiled:
        aliasing.return_views_of_inputs_themselves(module.graph, forward_outputs)
        masks.drop_constant_masks(module)
        try:
            if mutations.hides_an_alias(module.graph):
                raise _core.UnsupportedError("a custom operator reads a view of a tensor that it writes")
            compiled = compile_verified(module, self._options, forward_outputs, self._title)
            if forward_outputs >= 0:
                compiled.backward()
        except (_core.UnavailableError, _core.UnsupportedError):
            if self._options.fallback:  # Every operator of the graph is then left to ATen.
                targets = (node.target for node in module.graph.nodes if node.op == "call_function")
                for called in map(_pytorch.describe_operator, targets):
                    if called.parameters:
                        totals.fallbacks[called.name] += 1
            raise
        return compiled


def _find_constants(joint: Graph, output_count: int) -> tuple[bool, bool]:
    varying: set[Node] = set()
    for node in joint.nodes:
        operands = () if _pytorch.reads_only_sizes(node.target) else node.all_input_nodes
        if _pytorch.is_tangent(node) or not varying.isdisjoint(operands):
            varying.add(node)
    gradients = flatten(_pytorch.output_node(joint).args[0])[output_count:]
    sums = (node for node in varying if node.target is torch.ops.aten.add.Tensor)
    return (
        any(isinstance(gradient, Node) and gradient not in varying for gradient in gradients),
        any(term not in varying for node in sums for term in node.args[:2]),
    )


def _stand_in(
    program: Callable[[list[Any]], list[Any]], inputs: list[tuple[str, Any]], outputs: list[Any]
) -> GraphModule:
    """A graph that only calls a program. AOTAutograd learns from its signature what is saved.

    An input is a name and the node's facts. An output is its node's facts, or None if it is always None.
    """

    def run_program(*args: Any) -> list[Any]:
        return program(list(args))

    @aot.boxed
    def run_boxed(args: list[Any]) -> list[Any]:  # A function, since AOTAutograd copies the module deeply.
        return program(args)

    def described(node: Node, facts: dict[str, Any]) -> Node:
        node.meta.update(facts)
        return node

    graph = Graph()
    call = graph.call_function(
        run_program, tuple(described(graph.placeholder(name), facts) for name, facts in inputs)
    )
    graph.output(
        tuple(
            None if facts is None else described(graph.call_function(operator.getitem, (call, n)), facts)
            for n, facts in enumerate(outputs)
        )
    )
    module = GraphModule({}, graph)
    module.meta["fatwood_program"] = run_boxed
    return module


def _facts(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Node):
        return {"val": value.meta.get("val")}
    return None if value is None else {"val": value}

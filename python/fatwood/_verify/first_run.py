"""Has a graph's first run compared with eager, on copies of its inputs."""

import warnings
from typing import Any

import torch

from fatwood import _pytorch
from fatwood._bridge.steps import Imposed
from fatwood._bridge.tracer import HasGraph
from fatwood._core import Route, VerificationError
from fatwood._options import Options
from fatwood._run.compiler import Compiled, compile_graph


def compile_verified(module: HasGraph, options: Options, forward_outputs: int, title: str) -> Compiled:
    """As `compile_graph`, if the options do not ask for more."""
    if not options.verify:
        return compile_graph(module, options, forward_outputs, title)
    from fatwood._verify.reference import UnverifiableError
    from fatwood._verify.search import Trial

    for node in module.graph.nodes:
        if node.op == "call_function" and _pytorch.call_draws(node.target, node.args, node.kwargs):
            node.meta.setdefault("imposed", Imposed(Route.LIBRARY, node.target))  # Both sides draw alike.
    compiled = compile_graph(module, options, forward_outputs, title)
    forward, graph = compiled.forward, module.graph
    usual = forward.substitute

    def run_first(inputs: list[Any]) -> list[Any]:
        try:
            with torch.no_grad():
                fault = Trial(graph, module, inputs, options).find_fault(
                    compiled, usual or forward.run, forward_outputs
                )
        except UnverifiableError as error:
            fault = None
            warnings.warn(f"Fatwood cannot verify {title}: {error}", RuntimeWarning, stacklevel=2)
        if fault:
            raise VerificationError(f"{title} differs from eager. {fault}")
        forward.substitute = usual
        return (usual or forward.run)(inputs)

    forward.substitute = run_first
    return compiled

"""From a graph of ATen calls to programs that can be run."""

import functools
import gc
import os
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from fatwood import _core, _host, _pytorch
from fatwood._encoding import Route
from fatwood._options import Options
from fatwood._sizes import UnknownSizeError
from fatwood._stats import totals
from fatwood._tracer import Tracer

MAX_OPERATORS = 200_000

_host.connect()


@functools.cache
def decompositions() -> dict[Any, Any]:
    return _pytorch.decompositions(frozenset(_core.operators().split()))


class Program:
    """Takes a list of inputs, which it empties, and returns a list of outputs."""

    def __init__(self, tracer: Tracer, *, is_backward: bool) -> None:
        self._session = tracer.session
        self._steps = tracer.steps
        self._constants = [] if is_backward else tracer.constants
        self._is_backward = is_backward

    def __deepcopy__(self, _memo: object) -> "Program":
        return self  # AOTAutograd copies the module that holds it.

    def __call__(self, inputs: list[Any]) -> list[Any]:
        totals.runs += 1
        inputs += self._constants
        return _core.run(self._session, self._is_backward, self._steps, inputs)


@dataclass
class Compiled:
    """The forward program gives its own outputs, the saved tensors, and then the saved sizes.

    The backward program takes the saved sizes, the saved tensors, and then the tangents.
    """

    forward: Program
    backward: Program
    saved_tensor_count: int
    saved_sizes: list[torch.SymInt]


def _count(tracer: Tracer, facts: "_core.Facts") -> None:
    kernels, cache_hits, steps = facts
    totals.graphs += 1
    totals.kernels += kernels
    totals.cache_hits += cache_hits
    counters = {Route.FALLBACK: totals.fallbacks, Route.LIBRARY: totals.library_calls}
    for route, name in (tracer.routes[step] for step in steps if step < len(tracer.routes)):
        if route in counters:
            counters[route][name] += 1


def compile_graph(module: GraphModule, options: Options, forward_outputs: int = -1) -> Compiled:
    """With `forward_outputs`, the graph is a joint one, whose other outputs are the gradients."""
    if (count := len(module.graph.nodes)) > MAX_OPERATORS:
        raise RuntimeError(f"the graph has {count} nodes, and Fatwood compiles at most {MAX_OPERATORS}")
    start = time.perf_counter()
    collects = gc.isenabled()
    gc.disable()  # Tracing makes many small objects and no cycles, and one full collection outlasts it.
    try:
        tracer = Tracer(module, options)
        forward, backward, saved_tensors, saved_sizes, log = _core.compile(
            tracer.session,
            tracer.outputs,
            forward_outputs,
            os.environ.get("FATWOOD_DISABLE", ""),
            bool(os.environ.get("FATWOOD_VERIFY_IR")),
            bool(os.environ.get("FATWOOD_DUMP")),
        )
    except UnknownSizeError as error:
        raise _core.UnsupportedError(f"the size {error} is given by no input and no operator") from error
    finally:
        if collects:
            gc.enable()
        totals.compile_seconds += time.perf_counter() - start
    if log:
        print(log, file=sys.stderr)
    for facts in filter(None, (forward, backward)):
        _count(tracer, facts)
    programs = Program(tracer, is_backward=False), Program(tracer, is_backward=True)
    return Compiled(*programs, saved_tensors, tracer.sizes.examples[:saved_sizes])

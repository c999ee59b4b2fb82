"""From a graph of ATen calls to programs that can be run."""

import contextlib
import functools
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fatwood import _core, _host, _pytorch
from fatwood._cuda_graphs import Graphs, Traits
from fatwood._encoding import DEVICES, Route
from fatwood._frozen import Frozen, Run
from fatwood._options import Options
from fatwood._sizes import UnknownSizeError
from fatwood._stats import totals
from fatwood._tracer import HasGraph, Tracer

MAX_OPERATORS = 200_000
FEWEST_STEPS_IN_A_GRAPH = 8  # Fewer are launched in less time than a replay takes.

_host.connect()


@functools.cache
def lowered_operators() -> frozenset[str]:
    return frozenset(_core.operators().split())


@functools.cache
def decompositions() -> dict[Any, Any]:
    return _pytorch.decompositions(lowered_operators())


class Program:
    """Takes a list of inputs, which it empties, and returns a list of outputs."""

    def __init__(
        self, tracer: Tracer, facts: "_core.Facts", constants: list[torch.Tensor], first_saved: int
    ) -> None:
        number, step_count, kernels, cache_hits, quantized, gpu, steps, written, settled, log = facts
        self._run: Callable[..., list[Any]] = functools.partial(
            _core.run, tracer.session, number, tracer.steps
        )
        self._constants = constants
        self.calls_host = bool(steps)
        if gpu and step_count >= FEWEST_STEPS_IN_A_GRAPH and tracer.may_be_captured(steps):
            check_faults = functools.partial(_core.check_faults, tracer.session, number)
            self._run = Graphs(
                Traits(self._run, check_faults, DEVICES[gpu], frozenset(written), settled, first_saved)
            ).run
        if log:
            print(log, file=sys.stderr)
        totals.graphs += 1
        totals.kernels += kernels
        totals.cache_hits += cache_hits
        totals.quantized_products += quantized
        counters = {Route.FALLBACK: totals.fallbacks, Route.LIBRARY: totals.library_calls}
        for route, name, reason in (tracer.routes[step] for step in steps if step < len(tracer.routes)):
            if route in counters:
                counters[route][name] += 1
            if route is Route.FALLBACK:
                totals.fallback_reasons.setdefault(name, reason)

    def freeze(self, tracer: Tracer) -> None:
        """Only a call shows which inputs are weights."""

        def split(marks: bytes) -> tuple[Run, Run]:
            with _compiling():
                once, rest = (
                    Program(tracer, facts, [], sys.maxsize) for facts in _core.freeze(tracer.session, marks)
                )
            return once._run, rest._run

        self._run = Frozen(split)

    def __deepcopy__(self, _memo: object) -> "Program":
        return self  # AOTAutograd copies the module that holds it.

    def __call__(self, inputs: list[Any]) -> list[Any]:
        totals.runs += 1
        inputs += self._constants
        return self._run(inputs)


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    start = time.perf_counter()
    collects = gc.isenabled()
    gc.disable()  # Tracing makes many small objects and no cycles, and one full collection outlasts it.
    try:
        yield
    except UnknownSizeError as error:
        raise _core.UnsupportedError(f"the size {error} is given by no input and no operator") from error
    finally:
        if collects:
            gc.enable()
        totals.compile_seconds += time.perf_counter() - start


class Compiled:
    """The forward program gives its own outputs, the saved tensors, and then the saved sizes.

    A backward program takes the saved sizes, the saved tensors, and then the tangents.
    """

    def __init__(self, tracer: Tracer, forward_outputs: int) -> None:
        self._tracer = tracer
        self._backwards: dict[bytes, Program] = {}
        facts, self.saved_tensor_count, saved_size_count = _core.compile(
            tracer.session,
            tracer.outputs,
            forward_outputs,
            os.environ.get("FATWOOD_DISABLE", ""),
            bool(os.environ.get("FATWOOD_VERIFY_IR")),
            bool(os.environ.get("FATWOOD_DUMP")),
            tracer.options.precision == "fp8",
            tracer.options.tunes,
        )
        self.forward = Program(
            tracer, facts, tracer.constants, forward_outputs if forward_outputs >= 0 else sys.maxsize
        )
        if tracer.options.freeze and forward_outputs < 0:
            self.forward.freeze(tracer)
        self.saved_sizes = tracer.sizes.examples[:saved_size_count]

    def backward(self, present: bytes = b"") -> Program:
        """`present` has a 1 for each tangent that will be given and a 0 for each that is None."""
        if present not in self._backwards:
            with _compiling():
                facts = _core.compile_backward(self._tracer.session, present)
            self._backwards[present] = Program(self._tracer, facts, [], sys.maxsize)
        return self._backwards[present]


def compile_graph(module: HasGraph, options: Options, forward_outputs: int = -1) -> Compiled:
    """With `forward_outputs`, the graph is a joint one, whose other outputs are the gradients."""
    if (count := len(module.graph.nodes)) > MAX_OPERATORS:
        raise RuntimeError(f"the graph has {count} nodes, and Fatwood compiles at most {MAX_OPERATORS}")
    with _compiling():
        return Compiled(Tracer(module, options), forward_outputs)

"""From a graph of ATen calls to programs that can be run.

Both front ends come through `compile_graph`. It compiles the forward program at once. A backward program
depends on which gradients are given and wanted, so each is compiled when it is first asked for.
"""

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from fatwood import _core, _pytorch
from fatwood._bridge.results import require_shared_memory
from fatwood._bridge.sizes import UnknownSizeError
from fatwood._bridge.tracer import HasGraph, Tracer
from fatwood._diagnostics import progress
from fatwood._diagnostics.stats import totals
from fatwood._options import Options
from fatwood._run import host
from fatwood._run.frozen import Frozen, Programs
from fatwood._run.program import Program
from fatwood._system import collector

MAX_OPERATORS = 200_000

host.connect()


@functools.cache
def lowered_operators() -> frozenset[str]:
    return frozenset(_core.operators().split())


@functools.cache
def decompositions() -> dict[Any, Any]:
    return _pytorch.decompositions(lowered_operators())


@contextlib.contextmanager
def _compiling(title: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        with progress.shown(title), collector.paused():
            yield
    except UnknownSizeError as error:
        raise _core.UnsupportedError(f"the size {error} is given by no input and no operator") from error
    finally:
        totals.compile_seconds += time.perf_counter() - start


class _Variants:
    """The programs of a graph in which a target has chosen kernels by symbolic sizes.

    Any of them is correct for any sizes. Each is compiled at the first run that the earlier ones do not suit.
    """

    def __init__(self, tracer: Tracer, first: Program) -> None:
        self._tracer, self._title = tracer, first.title
        self._first_saved, self._complex_outputs = first.first_saved, first.complex_outputs
        self._numbers = [first.number]
        self._programs: list[Program | None] = [None]
        self._has_failed = False

    def __call__(self, inputs: list[Any]) -> Program | None:
        found = _core.find_variant(self._tracer.session, self._numbers, inputs)
        return self._programs[found] if isinstance(found, int) else self._compile(inputs)

    def _compile(self, inputs: list[Any]) -> Program | None:
        if len(self._numbers) > _core.MOST_VARIANTS or self._has_failed:
            return None
        session, title = self._tracer.session, f"{self._title}, for other sizes"
        with self._tracer.lock:
            found = _core.find_variant(session, self._numbers, inputs)  # Another thread may have been first.
            if isinstance(found, int):
                return self._programs[found]
            try:
                with _compiling(title):
                    facts = _core.compile_variant(session, self._numbers[0], found)
            except (_core.UnavailableError, _core.UnsupportedError) as error:
                self._has_failed = True
                message = f"Fatwood uses slower kernels in {title}, since {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                return None
            variant = Program(self._tracer, facts, title, [])
            variant.first_saved, variant.complex_outputs = self._first_saved, self._complex_outputs
            self._programs.append(variant)
            self._numbers.append(variant.number)
            return self._programs[-1]


def _program(
    tracer: Tracer, facts: "_core.Facts", title: str, constants: list[torch.Tensor], first_saved: int = -1
) -> Program:
    program = Program(tracer, facts, title, constants)
    program.first_saved = first_saved
    if facts.has_variants:
        program.find_variant = _Variants(tracer, program)
    return program


class Compiled:
    """The forward program gives its own outputs, the saved tensors, and then the saved sizes.

    A backward program takes the saved sizes, the saved tensors, and then the tangents.
    If there is a program of `guards`, it takes the forward one's inputs and must run before it.
    """

    def __init__(self, tracer: Tracer, forward_outputs: int, title: str) -> None:
        self._tracer, self._title = tracer, title
        self._backwards: dict[tuple[bytes, bytes, bool], Program] = {}
        freezes = tracer.options.freeze and forward_outputs < 0
        made = _core.compile(
            tracer.session,
            outputs=tracer.outputs,
            forward_outputs=forward_outputs,
            disabled=os.environ.get("FATWOOD_DISABLE", ""),
            verifies=bool(os.environ.get("FATWOOD_VERIFY_IR")),
            logs=bool(os.environ.get("FATWOOD_DUMP")),
            allows_fp8=tracer.options.precision == "fp8",
            tunes=tracer.options.tunes,
            freezes=freezes,
            repeats=tracer.options.repeats,
            is_training_step=tracer.options.is_training_step,
            keeps_journal=tracer.options.keeps_journal,
            memory_budget=tracer.options.memory_budget,
        )
        self.saved_tensor_count = len(made.saved_inputs)
        self.forward = _program(tracer, made.forward, title, tracer.constants, forward_outputs)
        self.forward.complex_outputs += tracer.complex_outputs  # Its variants share the list.
        self.guards = made.guards and _program(tracer, made.guards, f"{title}, guards", tracer.constants)
        self.forward.aliases = [
            (n, n if alias.output is None else alias.output, alias.make)
            for n, source in enumerate(made.saved_inputs, forward_outputs)
            if source is not None and (alias := tracer.aliases.get(source))
        ]
        if freezes:
            self.forward.substitute = Frozen(functools.partial(_split_off_weights, tracer, title))
        self.saved_sizes = tracer.sizes.examples[: made.saved_size_count]

    def backward(self, present: bytes = b"", wanted: bytes = b"") -> Program:
        """`present` has a 1 for each tangent that will be given and a 0 for each that is None.

        `wanted`, unless it is empty, has a 0 for each gradient that may be left out.
        """
        key = present, wanted, host.is_deterministic()  # It may have changed since the forward half ran.
        if key not in self._backwards:
            title = f"{self._title}, backward"
            with self._tracer.lock, _compiling(title):
                facts = _core.compile_backward(self._tracer.session, present, wanted)
            self._backwards[key] = _program(self._tracer, facts, title, [])
        return self._backwards[key]

    def saved_tensors_read(self, present: bytes, wanted: bytes = b"") -> bytes:
        """A 1 for each saved tensor that this backward program reads. It takes None for the others."""
        with self._tracer.lock:
            inputs = _core.backward_reads(self._tracer.session, present, wanted)
        return inputs[len(self.saved_sizes) :][: self.saved_tensor_count]


def _split_off_weights(tracer: Tracer, title: str, marks: bytes) -> Programs:
    with tracer.lock, _compiling(title):
        halves = _core.freeze(tracer.session, marks)
    positions = [n for n, mark in enumerate(halves.is_read_once) if mark]
    once = Program(tracer, halves.once, f"{title}, weights", [])
    checksums = Program(tracer, halves.checksums, f"{title}, checksums", [])
    rest = _program(tracer, halves.rest, title, [])
    rest.complex_outputs += tracer.complex_outputs
    return Programs(once.run, rest.run, checksums.run, positions)


def compile_graph(
    module: HasGraph, options: Options, forward_outputs: int = -1, title: str = "a graph"
) -> Compiled:
    """With `forward_outputs`, the graph is a joint one, whose other outputs are the gradients."""
    if (count := len(module.graph.nodes)) > MAX_OPERATORS:
        raise RuntimeError(f"the graph has {count} nodes, and Fatwood compiles at most {MAX_OPERATORS}")
    with _compiling(title):
        require_shared_memory(module.graph, forward_outputs)
        return Compiled(Tracer(module, options, forward_outputs), forward_outputs, title)

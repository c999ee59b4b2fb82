"""One compiled program, and the ways in which it is run.

A run is usually one call of the extension. While a report is being made or PyTorch's profiler is on, it goes
step by step through `observers.py`.
"""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from fatwood import _core, _pytorch
from fatwood._bridge.encoding import DEVICES
from fatwood._bridge.pairs import as_complex
from fatwood._bridge.steps import HostStep
from fatwood._bridge.tracer import Tracer
from fatwood._core import Route
from fatwood._diagnostics import journal
from fatwood._diagnostics.stats import totals
from fatwood._pytorch import cuda, eager
from fatwood._run import observers
from fatwood._run.frozen import Run
from fatwood._run.plans import Plan, read_plan
from fatwood._run.saved_block import SavedBlocks
from fatwood._system import platforms

FEWEST_STEPS_IN_A_GRAPH = _core.FEWEST_STEPS_IN_A_GRAPH
TIMED_RUNS = 4


def below_autograd(run: Callable[..., list[Any]], *args: Any) -> list[Any]:
    """Steps of ATen were recorded below autograd, autocast and the subclasses of tensors."""
    with eager.below_autograd(), eager.without_autocast(), eager.without_subclasses():
        return run(*args)


@dataclass
class Repetition:
    """As in src/runtime/loop.h. The tables are int64, with a row for each iteration."""

    integers: torch.Tensor
    report: int
    reports: torch.Tensor
    runs_ahead: bool
    prepare: Callable[[], object] | None
    tell: Callable[[int, int], object] | None  # It takes an iteration, and how many have started.
    outputs: list[Any] = field(default_factory=list)  # Those of one iteration after those of another.
    progress: tuple[int, int] = (0, 0)  # How many have started, and how many have reported.


class Program:
    """Takes a list of inputs, which it empties, and returns a list of outputs."""

    def __init__(
        self,
        tracer: Tracer,
        facts: "_core.Facts",
        title: str,
        constants: list[torch.Tensor],
    ) -> None:
        number, self._uses_gpu = facts.number, facts.uses_gpu
        self.number, self.title = number, title
        self.calls_host = bool(facts.host_steps)
        steps = [step for step in facts.host_steps if step < len(tracer.routes)]
        self.front_end_calls = [
            cast(HostStep, tracer.steps[n]).target for n in steps if tracer.routes[n].route is Route.HOST
        ]
        self._constants = constants
        self._describe = functools.partial(_core.describe, tracer.session, number)
        self._check_faults = functools.partial(_core.check_faults, tracer.session, number)
        self._run = functools.partial(_core.run, tracer.session, number, tracer.steps)
        self._repeat = functools.partial(_core.repeat, tracer.session, number)
        self._steps = tracer.steps
        self._replays = None
        self.first_saved = -1  # In a forward half, the first output that is saved for the backward one.
        self._saved_blocks = SavedBlocks()
        if self._uses_gpu and tracer.options.cuda_graphs:
            capturable = bytes(step not in tracer.uncapturable for step in range(len(tracer.steps)))
            self._replays = _core.replays(tracer.session, number, capturable, FEWEST_STEPS_IN_A_GRAPH)
        if facts.warning:
            warnings.warn(
                f"Fatwood uses a slower kernel in {title}, since {facts.warning}",
                RuntimeWarning,
                stacklevel=1,
            )
        self.substitute: Run | None = None  # What runs in its place.
        # Gives what runs in its place for the sizes of these inputs, or None if it suits them itself.
        self.find_variant: Callable[[list[Any]], Program | None] | None = None
        # An output that is to be an alias, of which output, and how it is made.
        self.aliases: list[tuple[int, int, Callable[[torch.Tensor], torch.Tensor]]] = []
        self.complex_outputs: list[tuple[int, bool]] = []  # As in the tracer.
        self._waits = tracer.options.verify
        if facts.log:
            print(facts.log, file=sys.stderr)
        if os.environ.get("FATWOOD_PERF_MAP") and platforms.HAS_PERF:
            observers.name_code_for_perf(self._plan)
        journal.log.info("compiled %s: %d steps, %d generated kernels", title, facts.steps, facts.kernels)
        totals.graphs += 1
        totals.kernels += facts.kernels
        totals.cache_hits += facts.cache_hits
        totals.quantized_products += facts.quantized_products
        for route, name, reason, source in (tracer.routes[step] for step in steps):
            if route is Route.LIBRARY:
                totals.library_calls[name] += 1
            elif route is Route.FALLBACK:
                journal.note(
                    journal.Event(journal.Kind.FALLBACK, name, reason, source),
                    is_new=name not in totals.fallbacks,
                )
                totals.fallbacks[name] += 1
                totals.fallback_reasons.setdefault(name, f"{reason}, at {source}")

    def __deepcopy__(self, _memo: object) -> "Program":
        return self  # AOTAutograd copies the module that holds it.

    def __call__(self, inputs: list[Any]) -> list[Any]:
        inputs += self._constants
        outputs = (self.substitute or self.run)(inputs)
        if self.aliases:
            with eager.without_subclasses():
                for n, source, make in self.aliases:
                    outputs[n] = make(outputs[source])
        totals.runs += 1
        return outputs

    def run(self, inputs: list[Any]) -> list[Any]:
        """These inputs include the constants."""
        if self.find_variant and (variant := self.find_variant(inputs)):
            # A caller saves itself this if the program that it knows has no step of ATen.
            is_unprepared = variant.calls_host and not self.calls_host
            return below_autograd(variant.run, inputs) if is_unprepared else variant.run(inputs)
        if not (journal.kept or self._waits or _pytorch.is_profiling()):
            return self._launch(inputs)
        if self._gpu and torch.cuda.is_current_stream_capturing():
            return self._launch(inputs)
        outputs = self._run_observed(inputs)
        if self._waits and self._gpu:
            for device in {step.device for step in self._plan.steps if step.device}:
                stream = torch.cuda.current_stream(DEVICES[device])
                stream.synchronize()
                self._check_faults(device, stream.cuda_stream)
        return outputs

    def repeat(self, inputs: list[Any], repetition: Repetition) -> None:
        inputs += self._constants
        program = (self.find_variant and self.find_variant(inputs)) or self
        settings = cuda.run_settings(with_libraries=program.calls_host) if self._uses_gpu else 0
        # The callbacks of a loop may run the user's code, which must have the user's settings.
        steps: list[Any] = (
            [functools.partial(below_autograd, step) for step in self._steps] if program.calls_host else []
        )
        try:
            has_replayed = program._repeat(steps, inputs, settings, program._replays, repetition)
            totals.cuda_graph_runs += has_replayed * repetition.progress[0]
        finally:
            totals.runs += repetition.progress[0]
            totals.loop_runs += repetition.progress[0]

    def is_observed(self, earlier_runs: int) -> bool:
        """Whether a report or the profiler wants to see the next run's steps, which a loop would hide."""
        is_timed = bool(journal.kept) and earlier_runs < TIMED_RUNS
        return is_timed or (not self._uses_gpu and _pytorch.is_profiling())

    def _launch(self, inputs: list[Any], *observe: observers.Observer) -> list[Any]:
        settings = cuda.run_settings(with_libraries=self.calls_host) if self._uses_gpu else 0
        if self._replays is None or self.first_saved < 0:
            outputs, has_replayed = self._run(inputs, settings, self._replays, None, 0, [], *observe)
        else:
            outputs, has_replayed = self._saved_blocks.serve(
                lambda allocate, ready: self._run(
                    inputs, settings, self._replays, allocate, self.first_saved, ready, *observe
                )
            )
        totals.cuda_graph_runs += has_replayed
        for n, is_conjugate in self.complex_outputs:
            outputs[n] = as_complex(outputs[n], is_conjugate=is_conjugate).data  # Eager's result is no view.
        return outputs

    def _run_observed(self, inputs: list[Any]) -> list[Any]:
        if journal.kept:
            timing = journal.kept[-1].timings.setdefault(self, journal.Timing())
            timing.runs += 1
            if timing.runs <= TIMED_RUNS:
                return observers.run_timed(self._launch, inputs, timing, self._gpu)
        if not _pytorch.is_profiling():
            return self._launch(inputs)
        with torch.profiler.record_function(f"fatwood: {self.title}"):
            # The profiler has the names of a GPU's kernels from the driver.
            return (
                self._launch(inputs)
                if self._gpu
                else observers.run_profiled(self._launch, inputs, self._plan)
            )

    def describe(self, symbols: bytes = b"") -> Plan:
        """For the symbols of a run, or else for the sizes that were traced."""
        return read_plan(self.title, self._describe(symbols))

    @functools.cached_property
    def _plan(self) -> Plan:
        return self.describe()

    @functools.cached_property
    def _gpu(self) -> torch.device | None:
        return next((DEVICES[step.device] for step in self._plan.steps if step.device), None)

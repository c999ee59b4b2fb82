"""A recording, ready to run again.

Its graph is compiled at the first use. A run takes its inputs from the registers that the guards have
gathered, runs the plan, through autograd if it trains, and makes the call's result and changes from the
outputs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fatwood._autograd.bridge import SECOND_DERIVATIVE, Bridge
from fatwood._bridge import steps
from fatwood._capture.guard.guards import Guards
from fatwood._capture.record.checks import Derived, running
from fatwood._capture.record.overlaps import Layout
from fatwood._capture.record.trace import Trace
from fatwood._capture.refusal import Miss
from fatwood._capture.replay import heap
from fatwood._capture.replay.edits import Edits
from fatwood._capture.replay.faults import Fault
from fatwood._capture.watch.late_reads import Places, Snapshot
from fatwood._capture.watch.nodes import Node
from fatwood._core import VerificationError
from fatwood._diagnostics import uncompiled
from fatwood._options import Options
from fatwood._pytorch import eager
from fatwood._run import host
from fatwood._run.compiler import Compiled
from fatwood._run.program import Repetition, below_autograd
from fatwood._run.saved_block import SMALL_BYTES
from fatwood._verify.first_run import compile_verified

CHANGED_LATE = "has a backward function that reads state which is changed after the forward pass"


class Replay:
    """It holds none of the user's tensors and modules, so that it keeps none alive."""

    def __init__(
        self,
        trace: Trace,
        layout: Layout,
        guards: Guards,
        edits: Edits | None,
        options: Options,
        title: str,
        *,
        uses_cuda: bool,
    ) -> None:
        tape = trace.tape
        self.graph = tape.graph
        self.guards = guards
        self.match = guards.match if trace.holds is None else self._match_sizes
        self.has_guards = tape.has_guards
        self.keep: Callable[[Replay, Any], None] | None = None  # It takes the first call that this matches.
        self.unfit: str | None = None  # Why a backward pass has shown that it must not be used again.
        self._line = next(
            (v.meta["source"] for v in tape.graph.nodes if "source" in v.meta), "an unknown line"
        )
        step = None if trace.gradients else trace.step  # A derivative on the way to a result makes no step.
        if step:
            options = dataclasses.replace(options, is_training_step=True, freeze=False)
        has_writes = any(map(tape.is_input, tape.written))
        if has_writes and not (step or tape.has_effects or options.repeats):
            options = dataclasses.replace(options, keeps_journal=True)
        self._options, self._title, self._edits = options, title, edits
        self._holds, self._uses_cuda = trace.holds, uses_cuda
        self._unrolling, self._obstacle = trace.unrolling, trace.obstacle
        self._has_varying_guards = trace.has_varying_guards
        self._early = len(trace.symbols.hints)
        self._late = [None] * (trace.symbol_count - self._early)
        self._input_count = self._early + len(tape.inputs)
        self._late_reads = Places([(guards.registers[node], node, key) for node, key in trace.late_reads])
        self._gather, self._warnings = layout.gather, trace.warnings
        self._constants = list(tape.constants.values())
        # Old gradients need not wait for the plan to make the new ones, unless another may run in its place.
        cleared = step.cleared if step and not tape.has_guards else ()
        weights = [node for node in trace.results.kept if node in cleared]
        self._cleared = [guards.registers[node] for node in weights]
        # The memory of small ones is of no use to a workspace, so they are freed while the device is busy.
        self._freed_late = [guards.registers[node] for node in weights if _is_small_on_a_gpu(node.value)]
        self._tables = trace.tables
        self.generators = tape.generators
        # A GPU's state cannot be read while a CUDA graph is captured, which only a guard rules out.
        self._put_back = tape.generators + [
            eager.generator_of(device)
            for device in tape.custom_devices
            if device.type == "cpu" or (device.type == "cuda" and tape.has_guards)
        ]
        self._given = [guards.registers[node] for node in trace.generators]
        written = {layout.sharing[node].group for node in tape.versioned}  # Views share a version.
        self._versioned = [
            guards.registers[node] for node in tape.inputs if layout.sharing[node].group in written
        ]
        self.output_count = len(trace.results.outputs)
        gradients = trace.gradients
        self._training = gradients and (
            gradients.histories,
            gradients.operators,
            self.output_count,
            [n for n, node in enumerate(tape.inputs, self._early) if _is_activation(node)],
            gradients.leaves,
        )
        self._make = trace.results.build(guards.registers, guards.register_count)

        # For the oracle, which cannot run a plan with outside effects beside its Python.
        is_verified = options.verify and not tape.has_effects and not edits
        self.preview = (
            trace.results.build_preview(guards.registers, guards.register_count) if is_verified else None
        )
        self.written = [guards.registers[node] for node in tape.inputs if layout.sharing[node].is_written]
        self.differentiable = list(gradients.histories.users) if gradients else []

        # An index that is bad on CUDA is reported late, and would end the process if eager met it.
        faults = torch.linalg.LinAlgError if uses_cuda else Exception  # type: ignore[attr-defined]
        self._faults: Any = () if tape.has_effects or has_writes else faults
        if step and not tape.has_effects:  # Its plan meets these before it writes anything.
            self._faults = (*eager.SHORTAGES, faults)
        self._undone_faults = faults
        tape.finish(layout.values, [*trace.results.outputs, *(gradients.values if gradients else ())])
        guards.registers = {}

    def parts(self) -> dict[str, Any]:
        """Before it is compiled: all that `from_parts` needs beside the guards."""
        assert not self._late_reads.positions
        return {
            name: x
            for name, x in vars(self).items()
            if name not in ("guards", "keep", "match", "_late_reads")
        }

    @classmethod
    def from_parts(cls, parts: dict[str, Any], guards: Guards) -> "Replay":
        """For one with symbols."""
        replay = cls.__new__(cls)
        vars(replay).update(
            parts, guards=guards, keep=None, match=replay._match_sizes, _late_reads=Places([])
        )
        return replay

    @functools.cached_property
    def compiled(self) -> Compiled:
        compiled = compile_verified(
            self, self._options, self.output_count if self._training else -1, self._title
        )
        if not self._options.verify:
            _take_apart(self.graph)
            del self.graph
        if not self._uses_cuda:
            heap.release_unused()
        return compiled

    @functools.cached_property
    def _bridge(self) -> Bridge:
        assert self._training
        return Bridge(self.compiled, *self._training)

    def note_backward(self, snapshot: Snapshot, _gradients: Any) -> None:
        """A hook on the results of the recorded call, which may show what its replays would be asked for."""
        if snapshot.change():
            self.unfit = CHANGED_LATE
        if self._training and torch.is_grad_enabled():
            operators = self._training[1]
            if obstacle := operators.obstacle or operators.obstacle_to_second_derivative:
                self.unfit = f"{SECOND_DERIVATIVE}, and {obstacle}"

    def _match_sizes(self, call: object) -> list[Any] | None:
        registers = self.guards.match(call)
        return registers if registers is not None and self._holds and self._holds(registers) else None

    def run(self, registers: list[Any]) -> Any:
        if self._training and not torch.is_grad_enabled():  # The function turns it on for itself.
            with torch.enable_grad():
                return self.run(registers)
        return self._edits.around(self._run, registers) if self._edits else self._run(registers, registers)

    def _run(self, registers: list[Any], given: list[Any]) -> Any:
        inputs, symbols = self.split(given)
        watcher = _Watcher(self) if self._late_reads.positions else None
        try:
            if self._cleared:
                self._clear_gradients(registers)
            if self._given:
                outputs = self._draw_from([registers[n] for n in self._given], inputs, symbols)
            elif watcher:
                outputs = self._bridge.apply(watcher, inputs, symbols)
            else:
                outputs = self.outputs(inputs, symbols)
        finally:
            if self._freed_late:
                host.garbage.clear()
        for warn in self._warnings:
            warn()
        result = self._make(registers, outputs, symbols)
        if watcher:
            watcher.snapshot = Snapshot(self._late_reads, registers)
        return result

    def _clear_gradients(self, registers: list[Any]) -> None:
        host.garbage.extend([registers[n].grad for n in self._freed_late])
        for n in self._cleared:
            registers[n].grad = None

    def _draw_from(
        self, generators: list[torch.Generator], inputs: list[Any], symbols: list[Any]
    ) -> list[Any]:
        outer, steps.given.objects = steps.given.objects, generators
        try:
            return self.forward(inputs, symbols, generators)
        finally:
            steps.given.objects = outer

    def obstacle_to_repeating(self) -> str | None:
        """It follows the word "it"."""
        if self._options.verify:
            return "is verified"
        if self._training or self._gather or self._warnings:
            return "has gradients, overlapping inputs or warnings"
        if self._edits:
            return "changes what an input is"
        if not self._unrolling:
            return self._obstacle
        derives = any(type(call) is Derived for call in self.compiled.forward.front_end_calls)
        return "needs Python to work out a number" if derives else None

    @property
    def waits_in_each_step(self) -> bool:
        """Whether a repetition has a check that may fail, or a draw that cannot be taken back."""
        has_late_guards = self.has_guards and not self.compiled.guards
        return self._has_varying_guards or has_late_guards or bool(self.compiled.forward.front_end_calls)

    def unroll(self, registers: list[Any], count: int) -> torch.Tensor:
        """The symbols of up to `count` calls in a row, starting with the one that has matched."""
        assert self._unrolling
        table = self._unrolling(registers[: self._early], count)
        return torch.tensor(table, dtype=torch.int64, device="cpu").view(-1, self._early)

    def repeat(self, registers: list[Any], repetition: Repetition) -> None:
        """The state ends as after the last iteration that has reported, even if a guard raises `Miss`."""
        inputs = self._inputs_of(registers[: self._input_count])
        rows, prepare, tensors = repetition.integers, repetition.prepare, inputs[self._early :]
        states: list[Any] = []  # Of the generators, before the latest iteration.
        checks = 0

        def check() -> None:
            nonlocal checks
            if prepare:
                prepare()
            symbols = rows[checks].tolist()
            running.symbols = symbols + self._late
            states[:], checks = [generator.get_state() for generator in self._put_back], checks + 1
            if self.compiled.guards:
                below_autograd(self.compiled.guards, symbols + tensors)

        if self.waits_in_each_step:
            repetition.prepare = check
        elif self.compiled.guards:
            below_autograd(self.compiled.guards, inputs.copy())
        try:
            self.compiled.forward.repeat(inputs, repetition)
        except Miss:
            if checks > repetition.progress[0]:  # That iteration has not run to its end, and will run again.
                for generator, state in zip(self._put_back, states, strict=True):
                    generator.set_state(state)
            raise
        finally:
            eager.mark_written([registers[n] for n in self._versioned])
            if reported := repetition.progress[1]:
                outputs = repetition.outputs[(reported - 1) * self.output_count :][: self.output_count]
                self._make(registers, outputs, repetition.integers[reported - 1].tolist())

    def note_python_loop(self, obstacle: str) -> None:
        uncompiled.count(self._title, f"is repeated from Python, since it {obstacle}", self._line)

    def split(self, registers: list[Any]) -> tuple[list[Any], list[Any]]:
        """The inputs of the plan, and a list for the values of all the symbols."""
        return registers[: self._input_count], registers[: self._early] + self._late

    def outputs(self, inputs: list[Any], symbols: list[Any]) -> list[Any]:
        return self._bridge.apply(self, inputs, symbols) if self._training else self.forward(inputs, symbols)

    def reference(
        self, given: list[Any], symbols: list[Any], seed: int | None
    ) -> tuple[list[Any], list[Any]]:
        """What ATen makes of the graph's outputs and of the inputs. With a seed, they are jittered."""
        from fatwood._verify.search import Trial

        running.symbols = symbols
        with eager.below_autograd(), eager.without_autocast():
            outputs, inputs = Trial(self.graph, self, self._inputs_of(given), self._options).values(seed)
        return outputs, [None] * len(given) if self._gather else inputs[: len(given)]

    def _inputs_of(self, given: list[Any]) -> list[Any]:
        inputs = (self._gather(given) if self._gather else given) + self._constants
        return inputs + self._tables(given[: self._early]) if self._tables else inputs

    def forward(
        self, given: list[Any], symbols: list[Any], others: Sequence[torch.Generator] = ()
    ) -> list[Any]:
        """`others` are the generators that the call has brought."""
        inputs = self._inputs_of(given)
        program = self.compiled.forward
        generators = [*self._put_back, *others] if others else self._put_back
        states = [generator.get_state() for generator in generators] if generators else ()
        try:
            if self.compiled.guards:
                running.symbols = symbols
                below_autograd(self.compiled.guards, inputs.copy())
            if program.calls_host or self._options.verify:
                running.symbols = symbols
                outputs = below_autograd(program, inputs)
            else:
                outputs = program(inputs)
        except BaseException as error:
            faults = self._undone_faults if vars(error).pop("_fatwood_is_undone", False) else self._faults
            if isinstance(error, VerificationError) or not isinstance(error, (Miss, faults)):
                raise
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            raise (Miss() if isinstance(error, Miss) else Fault(error)) from None
        if self._versioned:
            eager.mark_written([given[n] for n in self._versioned])
        return outputs

    def forward_again(self, inputs: list[Any], symbols: list[Any]) -> list[Any] | None:
        try:
            return self.forward(inputs, symbols)
        except Miss:
            return None

    def backward(self, present: bytes, wanted: bytes, inputs: list[Any]) -> list[Any]:
        return below_autograd(self.compiled.backward(present, wanted), inputs)

    def note_rerun(self, need: str) -> None:
        uncompiled.count(self._title, f"{need}, so its backward pass runs in eager", self._line)

    def rerun_error(self, need: str, obstacle: str) -> Exception:
        self.unfit = f"{need}, and {obstacle}"
        return RuntimeError(
            f"fatwood.compile has replayed {self._title}, and it {need}. That needs its forward pass again,"
            f" but it {obstacle}. Later calls like this one run as Python."
        )


class _Watcher:
    """Stands for a replay in one call, and lets no backward pass use state that has changed since."""

    snapshot: Snapshot

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self.forward, self.forward_again = replay.forward, replay.forward_again
        self.rerun_error = replay.rerun_error

    def backward(self, present: bytes, wanted: bytes, inputs: list[Any]) -> list[Any]:
        self._check()
        return self._replay.backward(present, wanted, inputs)

    def note_rerun(self, need: str) -> None:
        self._check()
        self._replay.note_rerun(need)

    def _check(self) -> None:
        if path := self.snapshot.change():
            self._replay.unfit = CHANGED_LATE
            raise RuntimeError(
                f"fatwood.compile has replayed a call that {CHANGED_LATE}, in {path}."
                " Later calls like this one run as Python."
            )


def _is_small_on_a_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.nbytes <= SMALL_BYTES


def _is_activation(node: Node) -> bool:
    """Whether an input is neither a parameter nor a buffer."""
    return not isinstance(node.value, torch.nn.Parameter) and (node.is_argument or node.value.requires_grad)


def _take_apart(graph: torch.fx.Graph) -> None:
    """It and its nodes refer to each other, and a full collection may never come."""
    for node in reversed(graph.nodes):
        graph.erase_node(node)
    vars(graph).clear()

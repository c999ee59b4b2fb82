"""A recording, ready to run again."""

import functools
import types
from typing import Any

import torch

from fatwood._capture.guard.guards import Guards
from fatwood._capture.record.checks import running
from fatwood._capture.record.overlaps import Layout
from fatwood._capture.record.trace import Trace
from fatwood._capture.refusal import Miss
from fatwood._capture.replay import heap
from fatwood._capture.replay.faults import Fault
from fatwood._compiler import Compiled, compile_graph
from fatwood._core import VerificationError
from fatwood._options import Options
from fatwood._program import Program
from fatwood._pytorch import eager
from fatwood._results import made_distinct
from fatwood._verify import compile_verified

SECOND_DERIVATIVE = (
    "a call that fatwood.compile replayed has no second derivative. Use create_graph=True from the function's"
    " first call on, or call the function uncompiled"
)


class Replay:
    """It holds none of the user's tensors and modules, so that it keeps none alive."""

    def __init__(
        self, trace: Trace, layout: Layout, guards: Guards, options: Options, title: str, *, uses_cuda: bool
    ) -> None:
        tape = trace.tape
        self.graph = tape.graph
        self.guards = guards
        self.match = guards.match if trace.holds is None else self._match_sizes
        self.has_guards = tape.has_guards
        self.is_differentiated_twice = False
        self.differentiable = trace.differentiable
        self._options, self._title = options, title
        self._holds, self._uses_cuda = trace.holds, uses_cuda
        self._early = len(trace.symbols.hints)
        self._late = [None] * (trace.symbol_count - self._early)
        self._input_count = self._early + len(tape.inputs)
        self._gather = layout.gather
        self._constants = list(tape.constants.values())
        self._generators = tape.generators
        self._written = [
            guards.registers[node] for node, sharing in layout.sharing.items() if sharing.is_written
        ]
        self._learners = [guards.registers[node] for node in trace.gradients]
        self._output_count = len(trace.results.outputs)
        self._make = trace.results.build(guards.registers, guards.register_count)

        # An index that is bad on CUDA is reported late, and would end the process if eager met it.
        faults = torch.linalg.LinAlgError if uses_cuda else Exception  # type: ignore[attr-defined]
        self._faults: Any = () if self._written or tape.has_effects else faults
        tape.finish(layout.values, [*trace.results.outputs, *trace.gradients.values()])
        self._guard_graph = tape.split_off_guards() if uses_cuda else None
        self._guard_program: Program | None = None
        guards.registers = {}

    @functools.cached_property
    def compiled(self) -> Compiled:
        compiled = compile_verified(
            self, self._options, self._output_count if self._learners else -1, self._title
        )
        if self._guard_graph:
            self._guard_program = compile_graph(
                types.SimpleNamespace(graph=self._guard_graph), self._options, title=f"{self._title}, guards"
            ).forward
        if not self._options.verify:
            _take_apart(self.graph)
        del self.graph, self._guard_graph
        if not self._uses_cuda:
            heap.release_unused()
        return compiled

    def note_backward(self, _gradients: Any) -> None:
        self.is_differentiated_twice |= torch.is_grad_enabled()

    def _match_sizes(self, call: object) -> list[Any] | None:
        registers = self.guards.match(call)
        return registers if registers is not None and self._holds and self._holds(registers) else None

    def run(self, registers: list[Any]) -> Any:
        symbols = registers[: self._early] + self._late
        if self._learners:
            outputs = _Replayed.apply(self, (registers, symbols), *[registers[n] for n in self._learners])
        else:
            outputs = self.forward(registers, symbols)
        return self._make(registers, outputs, symbols)

    def forward(self, registers: list[Any], symbols: list[Any]) -> list[Any]:
        inputs = registers[: self._input_count]
        if self._gather:
            inputs = self._gather(inputs)
        inputs += self._constants
        program = self.compiled.forward
        states = [generator.get_state() for generator in self._generators] if self._generators else ()
        try:
            if self._guard_program:
                run_steps_as_recorded(self._guard_program, inputs.copy())
            if program.calls_host or self._options.verify:
                running.symbols = symbols
                outputs = run_steps_as_recorded(program, inputs)
            else:
                outputs = program(inputs)
        except BaseException as error:
            if isinstance(error, VerificationError) or not isinstance(error, (Miss, self._faults)):
                raise
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
            raise (Miss() if isinstance(error, Miss) else Fault(error)) from None
        if self._written:
            eager.mark_written([registers[n] for n in self._written])
        return outputs


def _take_apart(graph: torch.fx.Graph) -> None:
    """It and its nodes refer to each other, and a full collection may never come."""
    for node in reversed(graph.nodes):
        graph.erase_node(node)
    vars(graph).clear()


def run_steps_as_recorded(program: Program, inputs: list[Any]) -> list[Any]:
    """They were recorded below autograd, autocast and the subclasses of tensors."""
    with eager.below_autograd(), eager.without_autocast(), eager.without_subclasses():
        return program(inputs)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, replay: Replay, given: tuple[list[Any], list[Any]], *_learners: torch.Tensor
    ) -> Any:
        count = len(replay.differentiable)
        results = made_distinct(replay.forward(*given), count)
        end = count + replay.compiled.saved_tensor_count
        ctx.replay, ctx.sizes = replay, results[end:]
        ctx.save_for_backward(*results[count:end])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[n] for n in range(count) if not replay.differentiable[n]])
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        replay: Replay = ctx.replay
        if torch.is_grad_enabled():
            replay.is_differentiated_twice = True
            raise RuntimeError(SECOND_DERIVATIVE)
        tangents = [
            gradient for gradient, is_used in zip(gradients, replay.differentiable, strict=True) if is_used
        ]
        program = replay.compiled.backward(bytes(tangent is not None for tangent in tangents))
        inputs = [*ctx.sizes, *ctx.saved_tensors, *tangents]
        del gradients, tangents
        eager.release_saved_tensors(ctx)
        return None, None, *run_steps_as_recorded(program, inputs)

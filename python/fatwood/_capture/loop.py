"""Calls one function over and over on the same state, from C wherever its recording allows that.

The first calls are ordinary ones, and are recorded. Once a replay matches and `recurrence.py` has found that
it can be repeated, src/runtime/loop.c does the rest. If a relation among the symbols stops holding, as when a
window starts to slide, or a value that the step reads is another, the loop comes back here for another
recording.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fatwood._capture import scope
from fatwood._capture.cache import Cache
from fatwood._capture.refusal import Miss
from fatwood._capture.replay.replay import Replay
from fatwood._pytorch import eager, version_of
from fatwood._run.program import Repetition
from fatwood._system.threads import other_threads

ASYNCHRONOUS = ("cuda",)  # The devices that gain by starting a step early.

Step = Callable[[Any], tuple[torch.Tensor, ...]]  # It takes the state, and returns only new tensors.


class Loop:
    """`report` is a vector of int64 that each step writes. The loop is over when its first element is not 0.

    `prepare` is called before each step, and draws its noise from the default generator of the report's
    device. `tell` is given a copy of each report on the CPU, and whether the next step has started. It
    returns whether the caller must make the state anew. If it `may_meddle`, the recording's guards are
    checked again after it.
    """

    def __init__(
        self,
        report: torch.Tensor,
        prepare: Callable[[], object] | None,
        tell: Callable[[torch.Tensor, bool], bool] | None,
        *,
        may_meddle: bool,
    ) -> None:
        self.steps = self.status = 0
        self.has_overrun = False  # Whether one more step has run than has been counted.
        self._report, self._prepare, self._tell, self._may_meddle = report, prepare, tell, may_meddle
        self._is_stale = False
        self._is_prepared = False  # Whether the next step is, since a guard has stopped a first try at it.
        self._preparations = 0
        self._generator = eager.generator_of(report.device)
        self._unprepared: torch.Tensor | None = None  # Its state before the latest preparation.
        self._is_deferring = False

    def _prepare_step(self) -> None:
        if self._prepare and not self._is_prepared:
            self._unprepared = self._generator.get_state()
            self._prepare()
        self._is_prepared = False
        self._preparations += 1

    def has_step_drawn(self) -> bool:
        """Whether the step has taken the numbers of its noise for itself, and so must draw that again."""
        if not self._is_deferring or self._unprepared is None:
            return False
        with eager.without_function_modes(), eager.without_dispatch_modes():
            return not torch.equal(self._generator.get_state(), self._unprepared)

    @contextlib.contextmanager
    def _deferring_noise(self) -> Iterator[None]:
        """In eager the step's own draws come first. Another thread's could not be told from those."""
        if self._unprepared is None or other_threads():
            yield
            return
        prepared = self._generator.get_state()
        self._generator.set_state(self._unprepared)
        self._is_deferring = True
        try:
            yield
        finally:
            if not self.has_step_drawn():
                self._generator.set_state(prepared)
            self._is_deferring = False

    def run_once(self, cache: Cache | None, step: Step, state: Any) -> tuple[torch.Tensor, ...]:
        """With no cache, the step is not worth a plan."""
        self._prepare_step()
        with scope.changed(loop=self), self._deferring_noise():
            outputs: tuple[torch.Tensor, ...] = cache.call(step, (state,), {}) if cache else step(state)
        report = self._report.to("cpu", copy=True)
        self.steps, self.status = self.steps + 1, int(report[0])
        self._is_stale = bool(self._tell and self._tell(report, False))
        return outputs

    def run(
        self, cache: Cache, step: Step, state: Any, count: int, expendable: Iterable[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Up to `count` steps. It returns the outputs of one after those of another.

        A GPU may run one step too many if all that the step writes to is `expendable`.
        """
        outputs: list[torch.Tensor] = []
        start, spared, earlier = self.steps, set(map(id, expendable)), None
        self._is_stale = False
        while (left := start + count - self.steps) and not self.status and not self._is_stale:
            replay, registers = cache.find_replay(step, (state,))
            obstacle = replay and replay.obstacle_to_repeating()
            before = self.steps
            if replay and not obstacle and not replay.compiled.forward.is_observed(self.steps - start):
                runs_ahead = (
                    self._report.device.type in ASYNCHRONOUS
                    and not replay.waits_in_each_step
                    and all(id(registers[n]) in spared for n in replay.written)
                )
                call: Any = (state,), {}, step
                outputs += self._repeat(cache, replay, call, registers, left, runs_ahead=runs_ahead)
            elif replay and obstacle and replay is earlier:
                replay.note_python_loop(obstacle)
            if self.steps == before:
                outputs += self.run_once(cache, step, state)
            earlier = replay
        return outputs

    def _repeat(
        self, cache: Cache, replay: Replay, call: Any, registers: list[Any], count: int, *, runs_ahead: bool
    ) -> list[Any]:
        reports = torch.empty(
            count, len(self._report), dtype=torch.int64, device="cpu", pin_memory=self._report.is_cuda
        )
        prepared = getattr(self._prepare, "__self__", None)  # It is written before every step.
        inputs = _inputs_in(registers, prepared) if self._may_meddle else None

        def tell(iteration: int, started: int) -> None:
            assert self._tell
            self._is_stale = self._tell(reports[iteration].clone(), started > iteration + 1)
            if self._is_stale or (inputs and inputs != _inputs_in(replay.match(call) or [], prepared)):
                self._is_stale = True
                raise Miss

        # Counting the preparations takes a call of Python, and matters only for a step that is tried twice.
        must_count = self._is_prepared or replay.waits_in_each_step
        repetition = Repetition(
            integers=replay.unroll(registers, count),
            report=next(n for n in replay.written if registers[n] is self._report),
            reports=reports,
            runs_ahead=runs_ahead,
            prepare=self._prepare_step if must_count else self._prepare,
            tell=tell if self._tell else None,
        )
        self._preparations = 0
        try:
            replay.repeat(registers, repetition)
        except Miss:
            if not self._is_stale:
                cache.try_last(replay)
        finally:
            started, reported = repetition.progress
            self._is_prepared |= self._preparations > started
            self.steps += reported
            self.status = int(reports[reported - 1, 0]) if reported else 0
            self.has_overrun = started > reported
        return repetition.outputs[: reported * replay.output_count]


def _inputs_in(registers: list[Any], ignored: object) -> list[tuple[int, int]]:
    """A step that has started already would have missed a write, which raises a tensor's version."""
    return [
        (x.data_ptr(), version_of(x)) for x in registers if isinstance(x, torch.Tensor) and x is not ignored
    ]

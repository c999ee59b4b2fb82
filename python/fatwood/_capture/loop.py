"""Calls one function over and over on the same state, from C wherever its recording allows that.

The first calls are ordinary ones, and are recorded. Once a replay matches and `recurrence.py` has found that
it can be repeated, src/runtime/loop.c does the rest. If a relation among the symbols stops holding, as when a
window starts to slide, the loop comes back here for another recording.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from fatwood._capture import scope
from fatwood._capture.cache import Cache
from fatwood._capture.refusal import Miss
from fatwood._capture.replay.replay import Replay
from fatwood._run.program import Repetition

Step = Callable[[Any], tuple[torch.Tensor, ...]]  # It takes the state, and returns only new tensors.


class Loop:
    """`report` is a vector of int64 that each step writes. The loop is over when its first element is not 0.

    `prepare` is called before each step, and `tell` is given a copy of each report on the CPU.
    """

    def __init__(
        self,
        report: torch.Tensor,
        prepare: Callable[[], object] | None,
        tell: Callable[[torch.Tensor], object] | None,
    ) -> None:
        self.steps = self.status = 0
        self.has_overrun = False  # Whether one more step has run than has been counted.
        self._report, self._prepare, self._tell = report, prepare, tell

    def run_once(self, cache: Cache, step: Step, state: Any) -> tuple[torch.Tensor, ...]:
        if self._prepare:
            self._prepare()
        with scope.changed(is_in_a_step=True):
            outputs: tuple[torch.Tensor, ...] = cache.call(step, (state,), {})
        report = self._report.to("cpu", copy=True)
        self.steps, self.status = self.steps + 1, int(report[0])
        if self._tell:
            self._tell(report)
        return outputs

    def run(
        self, cache: Cache, step: Step, state: Any, count: int, expendable: Iterable[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Up to `count` steps. It returns the outputs of one after those of another.

        A GPU may run one step too many if all that the step writes to is `expendable`.
        """
        outputs: list[torch.Tensor] = []
        start, end, spared, earlier = self.steps, self.steps + count, set(map(id, expendable)), None
        while self.steps < end and not self.status:
            replay, registers = cache.find_replay(step, (state,))
            obstacle = replay and replay.obstacle_to_repeating()
            before = self.steps
            if replay and not obstacle and not replay.compiled.forward.is_observed(self.steps - start):
                runs_ahead = all(id(registers[n]) in spared for n in replay.written)
                outputs += self._repeat(replay, registers, end - self.steps, runs_ahead=runs_ahead)
            elif replay and obstacle and replay is earlier:
                replay.note_python_loop(obstacle)
            if self.steps == before:
                outputs += self.run_once(cache, step, state)
            earlier = replay
        return outputs

    def _repeat(self, replay: Replay, registers: list[Any], count: int, *, runs_ahead: bool) -> list[Any]:
        reports = torch.empty(
            count, len(self._report), dtype=torch.int64, device="cpu", pin_memory=self._report.is_cuda
        )
        tell = self._tell
        repetition = Repetition(
            integers=replay.unroll(registers, count),
            report=next(n for n in replay.written if registers[n] is self._report),
            reports=reports,
            runs_ahead=runs_ahead,
            prepare=self._prepare,
            tell=tell and (lambda iteration: tell(reports[iteration].clone())),
        )
        try:
            replay.repeat(registers, repetition)
        except Miss:
            pass  # No step has started.
        finally:
            started, reported = repetition.progress
            self.steps += reported
            self.status = int(reports[reported - 1, 0]) if reported else 0
            self.has_overrun = started > reported
        return repetition.outputs[: reported * replay.output_count]

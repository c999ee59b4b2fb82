"""Runs a program step by step, for a report or for a profiler."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from fatwood import _pytorch
from fatwood._diagnostics.journal import Timing
from fatwood._run.plans import Plan

# The GPU is held back this often and this long, or a step's time would be that of launching it.
STEPS_PER_STALL = 128
STALL_CYCLES = 20_000_000

Observer = Callable[[int, bytes, tuple[int, int, int]], None]
Launch = Callable[..., list[Any]]


def run_timed(launch: Launch, inputs: list[Any], timing: Timing, gpu: torch.device | None) -> list[Any]:
    marks: list[Any] = []
    splits: list[tuple[int, int, int]] = []
    stalls: dict[int, Any] = {}

    def mark_gpu() -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(gpu))
        return event

    def observe(step: int, symbols: bytes, counts: tuple[int, int, int]) -> None:
        timing.symbols = symbols
        splits.append(counts)
        if gpu and step % STEPS_PER_STALL == 0:
            stalls[step] = mark_gpu()
            _pytorch.stall(gpu, STALL_CYCLES)
        marks.append(mark_gpu() if gpu else time.perf_counter())

    outputs = launch(inputs, observe)
    if gpu:
        marks[-1].synchronize()
        seconds = [
            marks[n].elapsed_time(stalls.get(n + 1, marks[n + 1])) / 1e3 for n in range(len(marks) - 1)
        ]
    else:
        seconds = [end - start for start, end in itertools.pairwise(marks)]
    timing.seconds, timing.splits = seconds, splits[1:]
    return outputs


def run_profiled(launch: Launch, inputs: list[Any], plan: Plan) -> list[Any]:
    """Each step is a range of `torch.profiler`."""
    with contextlib.ExitStack() as current:

        def observe(step: int, _symbols: bytes, _counts: object) -> None:
            current.close()
            if step < len(plan.steps):
                current.enter_context(torch.profiler.record_function(plan.steps[step].name))

        return launch(inputs, observe)


def name_code_for_perf(plan: Plan) -> None:
    """`perf` looks for this very path."""
    lines = [
        f"{kernel.address:x} {kernel.bytes:x} {kernel.name}\n" for kernel in plan.kernels if kernel.address
    ]
    path = f"/tmp/perf-{os.getpid()}.map"
    with open(path, "a", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o600)) as file:
        file.writelines(lines)

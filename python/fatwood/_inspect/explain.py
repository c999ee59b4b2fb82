"""Keeps a journal while some code runs, and makes a report of it."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from fatwood import _core, _pytorch
from fatwood._bridge.encoding import DEVICES
from fatwood._capture.wrappers import is_compiled, wrap
from fatwood._diagnostics import journal
from fatwood._diagnostics.stats import totals
from fatwood._inspect import limits
from fatwood._inspect.figures import Graph, Row
from fatwood._inspect.report import Report
from fatwood._options import read_options
from fatwood._run.plans import Plan, Split

CALLS = 4  # A first call may do what no later one does, the next is recorded, and the third warms up.


def _rows(plan: Plan) -> list[Row]:
    rows: dict[Any, Row] = {}
    for step in plan.steps:
        row = rows.setdefault((step.name, step.sizes, step.operations, step.origins), Row(step))
        floor, row.limit = limits.floor_of(step) if plan.seconds else (0.0, "")
        row.count += 1
        row.seconds += step.seconds
        row.floor += floor
    return sorted(rows.values(), key=lambda row: -row.seconds)


def observed_plan(program: Any, timing: journal.Timing) -> Plan:
    plan: Plan = program.describe(timing.symbols)
    plan.runs = timing.runs
    for step, seconds, split in zip(plan.steps, timing.seconds, timing.splits, strict=False):
        step.seconds, step.split = seconds, Split(*split)
    return plan


def _graph(program: Any, timing: journal.Timing) -> Graph:
    plan = observed_plan(program, timing)
    return Graph(plan, _rows(plan))


def _machine(graphs: list[Graph]) -> str:
    parts = [f"PyTorch {torch.__version__}"]
    rows = [row for graph in graphs for row in graph.rows if row.limit]
    for number in sorted({row.step.device for row in rows}):
        device = DEVICES[number]
        name = (
            torch.cuda.get_device_name(device)
            if number
            else f"{torch.get_num_threads()} threads with {_core.instruction_set()}"
        )
        types = sorted({row.step.dtype for row in rows if row.step.device == number and row.step.operations})
        rates = [
            f"{limits.operations_per_second(device, dtype) / 1e9:.0f} GFLOP/s in {dtype}" for dtype in types
        ]
        parts.append(", ".join([name, *rates, f"{limits.bytes_per_second(device) / 1e9:.0f} GB/s"]))
    return "; ".join(parts) + "."


def report_on(title: str, work: Callable[[], object]) -> Report:
    kept, before = journal.Journal(), totals.compile_seconds
    journal.kept.append(kept)
    try:
        work()
    finally:
        journal.kept.remove(kept)
    if "fatwood.backend" in sys.modules:
        from fatwood._pytorch import dynamo

        kept.events.update(dynamo.events_of_dynamo())
    with torch.no_grad():
        graphs = [_graph(*entry) for entry in kept.timings.items()]
        return Report(
            title, graphs, dict(kept.events), max(totals.compile_seconds - before, 0), _machine(graphs)
        )


def explain_call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    is_wrapped = is_compiled(target) or _pytorch.is_wrapped_by_dynamo(target)
    compiled = target if is_wrapped else wrap(target, options=read_options(None, None), strict=False)
    original = _pytorch.unwrapped_module(target)

    def call_repeatedly() -> None:
        for _ in range(CALLS):
            compiled(*args, **kwargs)

    return report_on(getattr(original, "__qualname__", type(original).__name__), call_repeatedly)

"""The result of `fatwood.explain`."""

import linecache
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from fatwood._diagnostics.journal import Event
from fatwood._inspect.remedies import remedy_for
from fatwood._run.plans import Plan, Step

MOST_GRAPHS_IN_SUMMARY = 8
MOST_ROWS_IN_SUMMARY = 5
LINE = re.compile(r"(.*?):(\d+)(?:: (.*))?")


@dataclass
class Row:
    """Steps that are alike, as in each layer of a model."""

    step: Step
    count: int = 0
    seconds: float = 0.0
    floor: float = 0.0
    limit: str = ""

    @property
    def share_of_limit(self) -> str:
        return f"{self.floor / self.seconds:.0%} of {self.limit}" if self.seconds and self.limit else ""

    @property
    def sizes(self) -> str:
        return " \N{MULTIPLICATION SIGN} ".join(map(str, self.step.sizes))


@dataclass
class Graph:
    plan: Plan
    rows: list[Row]  # The slowest first.

    @property
    def outline(self) -> str:
        plan = self.plan
        parts = [counted(len(plan.steps), "step"), counted(len(plan.kernels), "generated kernel")]
        parts += [f"workspace {in_bytes(sum(plan.slots.values()))}", counted(plan.runs, "run")]
        return ", ".join([in_seconds(plan.seconds), *parts] if plan.seconds else parts)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def in_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} \N{MICRO SIGN}s"


def in_bytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def split_line(line: str) -> tuple[str, str]:
    """Where it is, briefly, and its text if the source is there."""
    if not (found := LINE.fullmatch(line)):
        return line, ""
    path, number, text = found.groups()
    return f"{os.path.basename(path)}:{number}", (text or linecache.getline(path, int(number))).strip()


@dataclass(repr=False)
class Report:
    """`str` gives a summary, and `save` writes a page with everything."""

    title: str
    graphs: list[Graph]
    events: dict[Event, int]  # How often each has happened.
    compile_seconds: float
    machine: str

    @property
    def headline(self) -> str:
        kinds = [event.kind.value for event in self.events]
        counts = (counted(kinds.count(kind), kind) for kind in ("fallback", "break", "recompile"))
        graphs = counted(len(self.graphs), "graph")
        return f"{graphs} compiled in {self.compile_seconds:.2f} s; {', '.join(counts)}"

    def __repr__(self) -> str:
        lines = [f"{self.title}: {self.headline}"]
        ranked = sorted(self.graphs, key=lambda graph: -graph.plan.seconds * graph.plan.runs)
        for graph in ranked[:MOST_GRAPHS_IN_SUMMARY]:
            lines += ["", f"{graph.plan.title}: {graph.outline}"]
            for row in (row for row in graph.rows[:MOST_ROWS_IN_SUMMARY] if row.seconds):
                where = split_line(row.step.origins[0][1])[0] if row.step.origins else ""
                figures = f"{in_seconds(row.seconds):>10} {row.count:>4}x  {row.share_of_limit:<19}"
                lines.append(f"  {figures} {row.step.name}  {where}")
        for event in self.events:
            lines += [
                "",
                f"{event.kind.value} in {event.subject}: {event.cause}",
                f"  at {event.line}",
                f"  {remedy_for(event)}",
            ]
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page that needs no other file."""
        from fatwood._inspect.page import page_of

        with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
            draft = Path(folder, "page")
            draft.write_text(page_of(self), encoding="utf-8", errors="replace")
            draft.replace(path)

"""The result of `fatwood.explain`."""

import os
from dataclasses import dataclass
from pathlib import Path

from fatwood._diagnostics.journal import Event
from fatwood._inspect.figures import Graph, counted, in_seconds, split_line
from fatwood._inspect.remedies import remedy_for
from fatwood._system.drafts import draft_in

MOST_GRAPHS_IN_SUMMARY = 8
MOST_ROWS_IN_SUMMARY = 5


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
            lines += ["", f"{graph.plan.title}: {graph.summary}"]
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

        with draft_in(Path(path).parent) as draft:
            page = page_of(self.title, self.headline, self.machine, self.events, self.graphs)
            draft.write_text(page, encoding="utf-8", errors="replace")
            draft.replace(path)

"""A report as one HTML page. It is built as a tree, so that no name can become markup."""

import itertools
from importlib import resources
from xml.etree.ElementTree import Element, SubElement, tostring

from fatwood._diagnostics.journal import Event
from fatwood._inspect.figures import Graph, Row, in_bytes, in_seconds, split_line
from fatwood._inspect.remedies import remedy_for
from fatwood._run.plans import Buffer, Plan

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
WIDTH, HEIGHT = 1000, 160
LIMITS = (
    "A step's limit is the time that its arithmetic or its traffic with memory would take at this machine's"
    " peak. A step whose data is in cache can pass 100%."
)


def _add(parent: Element, tag: str, text: str = "", kind: str = "", **attributes: object) -> Element:
    child = SubElement(parent, tag, {name: str(value) for name, value in attributes.items()})
    child.text = text
    if kind:
        child.set("class", kind)
    return child


def _table(parent: Element, kind: str, *headings: str) -> Element:
    table = _add(parent, "table", kind=kind)
    row = _add(table, "tr")
    for heading in headings:
        _add(row, "th", heading)
    return table


def _add_line(cell: Element, line: str, note: str = "") -> None:
    where, text = split_line(line)
    holder = _add(cell, "div", kind="line", title=line)
    _add(holder, "span", where, "where")
    _add(holder, "code", text)
    _add(holder, "span", note, "faint")


def _add_events(body: Element, events: dict[Event, int]) -> None:
    _add(body, "h2", "Fallbacks, breaks and recompiles")
    table = _table(body, "events", "What", "In", "Cause and line", "Remedy")
    for event, count in events.items():
        row = _add(table, "tr")
        _add(
            _add(row, "td"), "span", event.kind.value + f" ({count})" * (count > 1), f"tag {event.kind.value}"
        )
        _add(_add(row, "td"), "code", event.subject)
        _add_line(_add(row, "td", event.cause), event.line)
        _add(row, "td", remedy_for(event))


def _add_row(table: Element, row: Row, total: float) -> None:
    cells = _add(table, "tr")
    time = _add(cells, "td", in_seconds(row.seconds) if total else "", "number")
    _add(time, "div", kind="bar", style=f"width:{row.seconds / (total or 1):.1%}")
    _add(cells, "td", str(row.count), "number")
    _add(cells, "td", row.share_of_limit, "number")
    name = _add(cells, "td")
    _add(name, "code", row.step.name)
    _add(name, "div", f"{row.step.dtype} {row.sizes}", "faint")
    operators: dict[str, list[str]] = {}
    for operator, line in row.step.origins:
        operators.setdefault(line, []).append(operator.removeprefix("aten.").partition(".")[0])
    lines = _add(cells, "td")
    for line, names in operators.items():
        _add_line(lines, line, ", ".join(dict.fromkeys(names)))


def _stacked(plan: Plan) -> list[tuple[Buffer, int]]:
    """Each buffer's height above the floor. Those with memory of their own lie above the workspace."""
    slots = plan.slots
    starts = dict(zip(slots, itertools.accumulate(slots.values(), initial=0), strict=False))
    placed = [(buffer, starts[buffer.slot]) for buffer in plan.buffers if buffer.slot >= 0]
    alive: list[tuple[int, Buffer]] = []
    for buffer in sorted(
        (buffer for buffer in plan.buffers if buffer.slot < 0), key=lambda buffer: buffer.first
    ):
        alive = sorted(entry for entry in alive if entry[1].last >= buffer.first)
        start = sum(slots.values())
        for other_start, other in alive:
            if other_start - start >= buffer.bytes:
                break
            start = other_start + other.bytes
        alive.append((start, buffer))
        placed.append((buffer, start))
    return placed


def _add_memory(section: Element, plan: Plan) -> None:
    placed = _stacked(plan)
    if not (top := max((start + buffer.bytes for buffer, start in placed), default=0)):
        return
    figure = _add(section, "figure")
    picture = _add(figure, "svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img")
    across, up = WIDTH / len(plan.steps), HEIGHT / top
    for buffer, start in placed:
        box = {"x": buffer.first * across, "y": HEIGHT - (start + buffer.bytes) * up}
        box |= {"width": (buffer.last - buffer.first + 1) * across, "height": buffer.bytes * up}
        shape = _add(
            picture,
            "rect",
            "",
            "own" if buffer.slot < 0 else "shared",
            **{k: f"{v:.2f}" for k, v in box.items()},
        )
        _add(shape, "title", f"{in_bytes(buffer.bytes)} from {plan.steps[buffer.first].name}")
    caption = _add(figure, "figcaption", f"Memory, up to {in_bytes(top)}, from the first step to the last: ")
    _add(caption, "span", "temporaries that share the workspace", "key shared")
    _add(caption, "span", "results and other tensors of their own", "key own")


def _add_graph(body: Element, graph: Graph) -> None:
    section = _add(body, "section")
    _add(section, "h2", graph.plan.title)
    _add(section, "p", graph.summary, "faint")
    _add_memory(section, graph.plan)
    table = _table(
        section, "steps", "Time", "Steps", "Share of limit", "Kernel", "Source lines fused into it"
    )
    total = graph.plan.seconds
    for row in graph.rows:
        _add_row(table, row, total)
    for kernel in graph.plan.kernels:
        details = _add(section, "details")
        language = f"loop IR of {kernel.bytes} bytes of machine code" if kernel.address else "CUDA C"
        summary = _add(details, "summary")
        _add(summary, "code", kernel.name)
        _add(summary, "span", f" {language}", "faint")
        _add(details, "pre", kernel.code)


def page_of(title: str, headline: str, machine: str, events: dict[Event, int], graphs: list[Graph]) -> str:
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", content=POLICY).set("http-equiv", "Content-Security-Policy")
    _add(head, "meta", name="viewport", content="width=device-width")
    _add(head, "title", f"Fatwood: {title}")
    _add(head, "style", resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    _add(body, "h1", title)
    _add(body, "p", headline, "headline")
    _add(body, "p", f"{machine} {LIMITS}", "faint")
    if events:
        _add_events(body, events)
    for graph in graphs:
        _add_graph(body, graph)
    return "<!doctype html>\n" + tostring(page, encoding="unicode", method="html")

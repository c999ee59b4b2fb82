"""Turns the rows that `race.py --json` or `turns.py --json` wrote into a table, and draws a chart of them."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot

PEERS = ("eager", "inductor", "inductor-graphs")
FRONT_ENDS = ("fatwood", "fatwood.compile", "fatwood.whole")
COLOURS = ("#b8b8b8", "#8aa4c8", "#4f74ab", "#eaa55c", "#c4561d", "#8c3510")


def read_figures(path: Path, figure: str) -> dict[str, dict[str, float]]:
    """The median of the runs of each workload and engine."""
    runs: dict[str, dict[str, list[float]]] = {}
    for row in map(json.loads, path.read_text().splitlines()):
        if figure in row:
            runs.setdefault(row["workload"], {}).setdefault(row["engine"], []).append(row[figure])
    return {
        name: {engine: statistics.median(times) for engine, times in of.items()} for name, of in runs.items()
    }


def speed_up(steps: dict[str, float], engine: str) -> float:
    return min(steps[peer] for peer in PEERS if peer in steps) / steps[engine]


def print_table(table: dict[str, dict[str, float]], floors: dict[str, dict[str, float]]) -> None:
    engines = list(dict.fromkeys(engine for steps in table.values() for engine in steps))
    ours = [engine for engine in FRONT_ENDS if engine in engines]
    header = ["Workload", *engines, "Speed-up", *(["Share of the limit"] if floors else [])]
    print("|", " | ".join(header), "|\n|" + "---|" * len(header))
    for name, steps in table.items():
        cells = [name, *(f"{steps[engine]:.4g}" if engine in steps else "" for engine in engines)]
        cells.append(", ".join(f"{speed_up(steps, engine):.2f}" for engine in ours if engine in steps))
        if name in floors:
            shares = (floors[name][engine] / steps[engine] for engine in ours if engine in steps)
            cells.append(", ".join(f"{share:.0%}" for share in shares))
        print("|", " | ".join(cells), "|")
    for engine in ours:
        mean = statistics.geometric_mean(
            speed_up(steps, engine) for steps in table.values() if engine in steps
        )
        print(f"Geometric mean of {engine}: {mean:.2f}")


def draw(table: dict[str, dict[str, float]], path: Path) -> None:
    figure, axes = pyplot.subplots(figsize=(10, 3.6), layout="constrained")
    shown = [
        (e, c)
        for e, c in zip(PEERS + FRONT_ENDS, COLOURS, strict=True)
        if any(e in s for s in table.values())
    ]
    width = 0.84 / len(shown)
    for n, (engine, colour) in enumerate(shown):
        places = {
            x + (n - (len(shown) - 1) / 2) * width: s for x, s in enumerate(table.values()) if engine in s
        }
        heights = [speed_up(steps, engine) for steps in places.values()]
        bars = axes.bar(list(places), heights, width, label=engine, color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set_xticks(range(len(table)), list(table), fontsize=9)
    axes.set_ylabel("speed, against the quickest peer")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", ncols=len(shown), fontsize=9)
    axes.margins(y=0.15)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    table = read_figures(args.rows, "step_ms")
    print_table(table, read_figures(args.rows, "floor_ms"))
    if args.chart:
        draw(table, args.chart)


if __name__ == "__main__":
    main()

"""Turns the rows that `race.py --json` wrote into a table, and draws a chart of them."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot

PEERS = ("eager", "inductor", "inductor-graphs")
FRONT_ENDS = ("fatwood", "fatwood.compile")
COLOURS = ("#b8b8b8", "#8aa4c8", "#4f74ab", "#eaa55c", "#c4561d")

# What a step must do at the CPU's sizes: GFLOP of products, and GB of weights to read.
WORK = {
    "bert": (22.4, 0),
    "gpt2_prefill": (32.2, 0),
    "resnet50": (8.2, 0),
    "flux": (60.3, 0),
    "gpt2_generate": (0, 15.8),
    "sage_train": (10.2, 0),
    "qlora_train": (45.3, 0),
    "nf4_generate": (0, 2.3),
}


def read_steps(path: Path) -> dict[str, dict[str, float]]:
    """The median of the runs of each workload and engine."""
    runs: dict[str, dict[str, list[float]]] = {}
    for row in map(json.loads, path.read_text().splitlines()):
        if "step_ms" in row:
            runs.setdefault(row["workload"], {}).setdefault(row["engine"], []).append(row["step_ms"])
    return {
        name: {engine: statistics.median(times) for engine, times in of.items()} for name, of in runs.items()
    }


def read_limits(path: Path) -> list[float]:
    """The best of each, since a busy neighbour lowers a limit and would flatter the share."""
    numbers = [float(word) for word in path.read_text().split()]
    return [max(numbers[0::2]), max(numbers[1::2])]


def speed_up(steps: dict[str, float], engine: str) -> float:
    return min(steps[peer] for peer in PEERS if peer in steps) / steps[engine]


def print_table(table: dict[str, dict[str, float]], limits: list[float] | None) -> None:
    engines = list(dict.fromkeys(engine for steps in table.values() for engine in steps))
    ours = [engine for engine in FRONT_ENDS if engine in engines]
    header = ["Workload", *engines, "Speed-up", *(["Share of the limit"] if limits else [])]
    print("|", " | ".join(header), "|\n|" + "---|" * len(header))
    for name, steps in table.items():
        cells = [name, *(f"{steps[engine]:.4g}" if engine in steps else "" for engine in engines)]
        cells.append(", ".join(f"{speed_up(steps, engine):.2f}" for engine in ours if engine in steps))
        if limits and name in WORK:
            floor = max(1e3 * work / limit for work, limit in zip(WORK[name], limits, strict=True))
            cells.append(f"{floor / min(steps[engine] for engine in ours if engine in steps):.0%}")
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
    parser.add_argument("--limits", type=Path, help="what runs of limits.c printed")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    table = read_steps(args.rows)
    limits = args.limits and read_limits(args.limits)
    if limits:
        print("The limits are {:.0f} GFLOP/s and {:.0f} GB/s.".format(*limits))
    print_table(table, limits)
    if args.chart:
        draw(table, args.chart)


if __name__ == "__main__":
    main()

"""The rows of a report and the wording of its figures, which its summary and its page share."""

import linecache
import os
import re
from dataclasses import dataclass

from fatwood._run.plans import Plan, Step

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
    def summary(self) -> str:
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

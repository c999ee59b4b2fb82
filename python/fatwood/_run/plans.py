"""A compiled program as src/runtime/describe.c gives it."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Kernel:
    name: str
    code: str
    address: int  # Of machine code, or 0.
    bytes: int


class Split(NamedTuple):
    """How a step on the CPU was shared among the threads. In a round, each worker does one task."""

    tasks: int = 0
    rounds: int = 0
    workers: int = 0


@dataclass
class Step:
    name: str
    kernel: Kernel | None
    device: int
    dtype: str
    sizes: tuple[int, ...]
    operations: int
    bytes: int
    origins: tuple[tuple[str, str], ...]  # Each operator, and its source line.
    seconds: float = 0.0
    split: Split = field(default_factory=Split)


class Buffer(NamedTuple):
    slot: int  # Of the workspace, or -1 for memory of its own.
    bytes: int
    first: int
    last: int


@dataclass
class Plan:
    title: str
    steps: list[Step] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    runs: int = 0

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def slots(self) -> dict[int, int]:
        """The bytes of each slot of the workspace."""
        shared = sorted(buffer for buffer in self.buffers if buffer.slot >= 0)
        return {buffer.slot: buffer.bytes for buffer in shared}


def read_plan(title: str, text: str) -> Plan:
    given = json.loads(text, strict=False)
    kernels = {(k.pop("device"), k.pop("number")): Kernel(**k) for k in given["kernels"]}
    plan = Plan(title, [], list(kernels.values()), [Buffer(**fields) for fields in given["buffers"]])
    for step in given["steps"]:
        kernel, routine = kernels.get((step["device"], step.pop("kernel"))), step.pop("routine")
        step |= {"sizes": tuple(step["sizes"]), "origins": tuple(dict.fromkeys(map(tuple, step["origins"])))}
        if routine == "call":
            name = step["origins"][0][0] if step["origins"] else "seed"
        else:
            name = " + ".join(filter(None, (routine and f"fw_{routine}", kernel.name if kernel else "")))
        plan.steps.append(Step(name, kernel, **step))
    return plan

"""Finds the text that is only made to be the message of `torch._assert`.

Text makes a symbol a constant. But torchvision's detectors put sizes in such a message whether or not the
assertion fails, and would have a recording for each size of image.

    torch._assert(len(size) == 2, f"got {size}")       FORMAT_VALUE, BUILD_STRING, CALL
"""

import dis
import functools
import itertools
import types
from collections.abc import Iterator, Sequence

import torch

from fatwood._capture.watch.bytecode import PADDING

Instructions = Sequence[dis.Instruction]


def is_making_one(frame: types.FrameType) -> bool:
    return frame.f_globals.get("torch") is torch and frame.f_lasti in _offsets_in(frame.f_code)


@functools.lru_cache(maxsize=256)
def _offsets_in(code: types.CodeType) -> frozenset[int]:
    """A call starts where its function does in the source. Python tells that from 3.11 on."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in PADDING - {"PRECALL"}]
    starts = {
        _start_of(first)
        for first, second in itertools.pairwise(steps)
        if (first.opname, first.argval, second.argval) == ("LOAD_GLOBAL", "torch", "_assert")
    }
    calls = (
        n for n, step in enumerate(steps) if step.opname == "CALL" and _start_of(step) in starts - {None}
    )
    return frozenset(offset for n in calls for offset in _pieces_before(steps[:n]))


def _start_of(step: dis.Instruction) -> tuple[int, int] | None:
    place = getattr(step, "positions", None)
    return (place.lineno, place.col_offset) if place and place.col_offset is not None else None


def _pieces_before(steps: Instructions) -> Iterator[int]:
    """Going backwards, the first instruction to leave the stack at a piece's height has made that piece."""
    *steps, join = steps[:-1] if steps[-1].opname == "PRECALL" else steps
    if join.opname != "BUILD_STRING":
        return
    height = piece = join.argval
    for step in reversed(steps):
        if not piece or step.opcode in dis.hasjrel:
            return
        if height == piece:
            piece -= 1
            if step.opname.startswith("FORMAT_"):
                yield step.offset
        height -= dis.stack_effect(step.opcode, step.arg)

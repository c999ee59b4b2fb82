"""Reserves random numbers from PyTorch's generators, for the kernels of src/aten/families/draws.c.

How ATen turns a generator's words into a tensor is no promise of PyTorch's. So it is checked once for each
device, with a private generator, and where it is not as expected, ATen keeps drawing.
"""

import functools
import threading

import torch

from fatwood import _core
from fatwood._pytorch import eager

LONG_DRAW = 4096  # For fewer numbers, a generator's state takes longer to move than they take to draw.
SEED = 0x1234_5678_9ABC_DEF0

# How many threads ATen's kernels have at most, and how many neighbouring halves each takes in dropout.
Facts = tuple[int, int]
UNKNOWN: Facts = (0, 0)


def facts_of(device: torch.device) -> Facts:
    with eager.outside_modes(), torch.no_grad():
        return _check_cpu() if device.type == "cpu" else UNKNOWN


def _bits(count: int, generator: torch.Generator, *, in_bulk: bool) -> torch.Tensor:
    bits = torch.empty(count, dtype=torch.int64, device="cpu")
    if in_bulk and _core.twist(state := generator.get_state(), bits):
        generator.set_state(state)
        return bits
    return bits.random_(-(2**63), None, generator=generator)


@functools.cache
def _check_cpu() -> Facts:
    """Some builds leave `bernoulli_` to MKL, which has a generator of its own."""
    theirs, ours = torch.Generator().manual_seed(SEED), torch.Generator().manual_seed(SEED)
    expected = torch.empty(3000, dtype=torch.bool, device="cpu").bernoulli_(0.5, generator=theirs)
    bits = torch.cat([_bits(1000, ours, in_bulk=in_bulk) for in_bulk in (True, False, True)])
    is_alike = torch.equal(bits % 2**53 < 2**52, expected) and torch.equal(
        ours.get_state(), theirs.get_state()
    )
    return (1, 0) if is_alike else UNKNOWN


def reserve(device: torch.device, count: int) -> list[torch.Tensor]:
    """The results of the call `FW_RESERVE_CALL`."""
    # Another thread could draw between the reading and the writing of the state.
    return [
        _bits(count, torch.default_generator, in_bulk=count >= LONG_DRAW and threading.active_count() == 1)
    ]

"""Reserves random numbers from PyTorch's generators, for the kernels of src/aten/families/draws.c.

How ATen turns a generator's words into a tensor is no promise of PyTorch's. So it is checked once for each
device, with a private generator, and where it is not as expected, ATen keeps drawing.
"""

import functools
from typing import NamedTuple

import torch

from fatwood import _core
from fatwood._pytorch import eager
from fatwood._system.threads import other_threads

BLOCK = 256  # The threads in a block of ATen's kernels.
LONG_DRAW = 4096  # For fewer numbers, a generator's state takes longer to move than they take to draw.
SEED = 0x1234_5678_9ABC_DEF0


class Facts(NamedTuple):
    threads: int  # The most that one of ATen's kernels has.
    half_run: int  # How many neighbouring halves each takes in dropout.


UNKNOWN = Facts(0, 0)


def facts_of(device: torch.device) -> Facts:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return UNKNOWN  # The check waits for the device.
    with eager.outside_modes(), torch.no_grad():
        return (
            _check_cpu() if device.type == "cpu" else _check_gpu(device) if device.type == "cuda" else UNKNOWN
        )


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
    return Facts(1, 0) if is_alike else UNKNOWN


def _philox_is_low(places: range, threads: int, run: int) -> list[bool]:
    """Whether the word for each of these elements is in the lower half of the range."""
    return [
        _core.philox_word(SEED, place // run % threads, place // run // threads * run + place % run) < 2**31
        for place in places
    ]


@functools.cache
def _check_gpu(device: torch.device) -> Facts:
    gpu = torch.cuda.get_device_properties(device)
    threads = gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // BLOCK) * BLOCK
    count, generator = 8 * threads + 8, torch.Generator(device)
    step = count // 128 | 1
    places = range(0, count, step)

    def run_of(dtype: torch.dtype, *, is_dropout: bool) -> int:
        generator.manual_seed(SEED)
        x = torch.ones(count, dtype=dtype, device=device)
        is_low = (
            torch._fused_dropout(x, 0.5, generator)[1]
            if is_dropout
            else x.uniform_(generator=generator) < 0.5
        )
        found = is_low[::step].bool().tolist() if generator.get_offset() == 12 else None
        return next((run for run in (1, 4, 8) if _philox_is_low(places, threads, run) == found), 0)

    half_run = run_of(torch.float16, is_dropout=True)
    is_alike = run_of(torch.float32, is_dropout=False) == 1 and run_of(torch.float32, is_dropout=True) == 4
    return Facts(threads, half_run) if is_alike and half_run >= 4 else UNKNOWN


def _philox_state(device: torch.device, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Its key and offset, and moves it on in the same step, which no other thread can come between.

    They are on the CPU, or during the caller's capture on the GPU, where each of its replays changes them.
    """
    generator = torch.cuda.default_generators[device.index]
    if hasattr(generator, "philox_state"):
        key, offset, within_graph = generator.philox_state(count)
        return key, offset + int(within_graph)
    # Without that method, only attention tells what it has reserved: a word for each pair of query and key.
    keys = torch.empty(1, 1, count, 8, dtype=torch.float32, device=device)
    attend = torch.ops.aten._scaled_dot_product_efficient_attention.default
    _, _, key, offset = attend(keys[:, :, :1], keys, keys, None, False, 0.5)
    return key, offset


def reserve(device: torch.device, count: int) -> list[torch.Tensor]:
    """The results of the call `FW_RESERVE_CALL`."""
    if device.type == "cpu":  # Another thread could draw between the reading and the writing of the state.
        return [_bits(count, torch.default_generator, in_bulk=count >= LONG_DRAW and not other_threads())]
    return [
        number.reshape(()).clone()
        if number.is_cuda
        else torch.full((), int(number), dtype=torch.int64, device=device)
        for number in (_philox_state(device, count) if count else torch.zeros(2, device="cpu"))
    ]

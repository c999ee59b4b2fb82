"""How fast a device can multiply and move memory, measured when a report first asks."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fatwood import _core
from fatwood._bridge.encoding import DEVICES, DTYPES
from fatwood._run.plans import Step

TRIES = 4
COPIED_BYTES = 1 << 28
GPU_MATRIX_SIZE = 4096
FLOATS = {
    name: dtype
    for name, dtype in zip(_core.SHORT_DTYPE_NAMES, DTYPES, strict=True)
    if dtype.is_floating_point
}


def _best_rate(amount: float, work: Callable[[], Any], device: torch.device) -> float:
    repeats, least = (8 if device.type == "cuda" else 1), float("inf")
    for _ in range(TRIES):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        least = min(least, time.perf_counter() - start)
    return amount * repeats / least


@functools.cache
def bytes_per_second(device: torch.device) -> float:
    source, copy = torch.ones(2, COPIED_BYTES // 4, dtype=torch.float32, device=device)
    return max(
        _best_rate(2 * COPIED_BYTES, lambda: copy.copy_(source), device),
        _best_rate(COPIED_BYTES, source.sum, device),
    )


@functools.cache
def operations_per_second(device: torch.device, dtype: str) -> float:
    if device.type == "cuda":
        matrix = torch.ones(GPU_MATRIX_SIZE, GPU_MATRIX_SIZE, dtype=FLOATS.get(dtype), device=device)
        return _best_rate(2 * GPU_MATRIX_SIZE**3, lambda: matrix @ matrix, device)
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        return max(sum(pool.map(lambda _: _core.multiply_rate(), range(threads))) for _ in range(TRIES))


def floor_of(step: Step) -> tuple[float, str]:
    """The least seconds that it could take, and which limit says so. Nothing is known of a call of ATen."""
    device = DEVICES[step.device]
    floors = [(step.bytes / bytes_per_second(device), "memory")] if step.bytes else [(0.0, "")]
    if step.operations:
        floors.append((step.operations / operations_per_second(device, step.dtype), "arithmetic"))
    return max(floors)

"""Gives the system back the memory that a recorded call has used, since its replays need none of it."""

import ctypes
import functools
import os
from collections.abc import Callable


@functools.cache
def _releases() -> list[Callable[[int], object]]:
    """Not every PyTorch has MKL, and not every C library can trim."""
    library = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
    return [
        getattr(library, name) for name in ("mkl_serv_free_buffers", "malloc_trim") if hasattr(library, name)
    ]


def release_unused() -> None:
    for release in _releases():
        release(0)

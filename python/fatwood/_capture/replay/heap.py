"""Gives the system back the memory that a recorded call has used, since its replays need none of it."""

import functools
from collections.abc import Callable

from fatwood._run import host
from fatwood._system import platforms


@functools.cache
def _releases() -> list[Callable[[int], object]]:
    """Not every PyTorch has MKL, and not every C library can trim."""
    library = platforms.loaded_library(host.torch_library())
    return [
        getattr(library, name) for name in ("mkl_serv_free_buffers", "malloc_trim") if hasattr(library, name)
    ]


def release_unused() -> None:
    for release in _releases():
        release(0)

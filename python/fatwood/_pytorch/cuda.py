"""What runs on a GPU need of PyTorch: its settings for numerics, and memory for captured operators."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _C

from fatwood._core import RUN_DETERMINISTIC, RUN_FIRST_HOST_BIT, RUN_WITHOUT_TF32
from fatwood._pytorch import current_stream_address

LIBRARY_SETTINGS = """
    cudnn_enabled cudnn_benchmark cudnn_deterministic cudnn_depthwise_kernel
    cublas_allow_fp16_reduced_precision_reduction cublas_allow_bf16_reduced_precision_reduction
    cublas_allow_fp16_accumulation deterministic_algorithms_warn_only
"""


def _tf32_getter(operator: str, older: Callable[[], bool]) -> Callable[[], Any]:
    """The older getters raise once the newer settings have been used."""
    getter = getattr(_C, "_get_fp32_precision_getter", None)
    return functools.partial(getter, "cuda", operator) if getter else lambda: "tf32" if older() else "ieee"


_matmul_precision = _tf32_getter("matmul", _C._get_cublas_allow_tf32)
_library_getters = [
    _tf32_getter("conv", _C._get_cudnn_allow_tf32),
    *filter(None, (getattr(_C, f"_get_{name}", None) for name in LIBRARY_SETTINGS.split())),
]
_library_states: dict[tuple[Any, ...], int] = {}


def run_settings(*, with_libraries: bool) -> int:
    """As `fw_queue` has them. The upper bits number the states of the settings that ATen's kernels read."""
    settings: int = (
        RUN_WITHOUT_TF32 * (_matmul_precision() != "tf32")
        | RUN_DETERMINISTIC * _C._get_deterministic_algorithms()
    )
    if with_libraries:
        state = tuple([getter() for getter in _library_getters])
        settings |= _library_states.setdefault(state, len(_library_states)) << RUN_FIRST_HOST_BIT
    return settings


class GraphPool:
    """Memory that PyTorch's allocator keeps for the graphs of one stream, while this object lives."""

    def __init__(self, index: int) -> None:
        self._where = index, torch.cuda.graph_pool_handle()
        self._exists = False

    @contextlib.contextmanager
    def serving(self, stream: int) -> Iterator[None]:
        """Operators run on that stream, and allocate here."""
        end = getattr(_C, "_cuda_endAllocateToPool", None) or vars(_C)["_cuda_endAllocateCurrentStreamToPool"]
        if not self._exists:  # The runs before the first graph have left as much in the ordinary cache.
            torch.cuda.empty_cache()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream, self._where[0])):
            _C._cuda_beginAllocateCurrentStreamToPool(*self._where)  # Each adds a reference to the pool.
            if self._exists:
                _C._cuda_releasePool(*self._where)
            else:
                self._exists = True
                weakref.finalize(self, _C._cuda_releasePool, *self._where).atexit = False
            try:
                yield
            finally:
                end(*self._where)


_pools: "weakref.WeakValueDictionary[tuple[int, int], GraphPool]" = weakref.WeakValueDictionary()


def graph_pool(index: int) -> GraphPool | None:
    """That of the current stream. Only PyTorch's own caching allocator keeps freed memory where it is."""
    caches = getattr(_C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)()
    if (
        not caches
        or "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ
        or torch.cuda.get_allocator_backend() != "native"
    ):
        return None
    return _pools.setdefault((index, current_stream_address(index)), GraphPool(index))

"""What a run asks of PyTorch. The extension calls these functions by name."""

import contextlib
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from fatwood import _core, _pytorch
from fatwood._bridge.encoding import DEVICES, DTYPES
from fatwood._pytorch import cuda, eager, generators
from fatwood._system import cache, nvidia, platforms

Dims = tuple[int, ...]

stream = _pytorch.current_stream_address
threads = torch.get_num_threads
is_deterministic = torch.are_deterministic_algorithms_enabled
allocate = torch.empty_strided
placements = tuple(tuple({"dtype": dtype, "device": device} for dtype in DTYPES) for device in DEVICES)

# Tensors that a run frees once it has launched a graph, so that the device need not wait for that.
garbage: list[torch.Tensor] = []


def new_tensor(sizes: Dims, strides: Dims, dtype: int, device: int) -> torch.Tensor:
    return allocate(sizes, strides, dtype=DTYPES[dtype], device=DEVICES[device])


def window(base: torch.Tensor, sizes: Dims, strides: Dims, offset: int, is_output: int) -> torch.Tensor:
    view = base.as_strided(sizes, strides, base.storage_offset() + offset)
    # Autograd forbids writing to a view that was made inside one of its functions.
    return view.data if is_output else view


def adopt(tensor: torch.Tensor | None, sizes: Dims, strides: Dims, dtype: int, device: int) -> torch.Tensor:
    """The tensor with the layout that it was traced with. A kernel may choose other strides than its meta."""
    if tensor is None:  # To autograd, that is a gradient of zeros.
        return new_tensor(sizes, strides, dtype, device).zero_()
    if tensor.shape != sizes:
        raise RuntimeError(f"a tensor was traced with the sizes {list(sizes)}, and has {list(tensor.shape)}")
    if tensor.dtype is torch.float8_e4m3fn and DTYPES[dtype] is torch.uint8:  # As in _bridge/unpacking.py.
        tensor = tensor.view(torch.uint8)
    is_alike = tensor.dtype is DTYPES[dtype] and tensor.device == DEVICES[device]
    if is_alike and tensor.stride() == strides and tensor.data_ptr() and not tensor.is_neg():
        return tensor
    return new_tensor(sizes, strides, dtype, device).copy_(tensor)


def reserve(device: int, count: int) -> list[torch.Tensor]:
    return generators.reserve(DEVICES[device], count)


def divert(index: int, capture_stream: int) -> tuple[cuda.GraphPool, contextlib.ExitStack] | None:
    """Operators are captured until the stack is closed, and their memory stays while the pool does."""
    if not (pool := cuda.graph_pool(index)):
        return None
    undo = contextlib.ExitStack()
    undo.enter_context(pool.serving(capture_stream))
    return pool, undo


def _shipped_library(stem: str) -> str | None:
    """The path of a CUDA library that was installed with PyTorch, if one was."""
    return nvidia.library(
        stem, (torch.version.cuda or "").partition(".")[0], [Path(torch.__file__).parents[1]]
    )


def nvrtc_path() -> str | None:
    return os.environ.get("FATWOOD_NVRTC") or _shipped_library("nvrtc")


def _architecture(variable: str) -> int:
    text = os.environ.get(variable) or "0"
    if not text.isdecimal():
        raise ValueError(f"{variable} must be an architecture such as 86, not {text!r}")
    return int(text)


class CudaOptions(NamedTuple):
    """The fields of `fw_cuda_options`."""

    cache_directory: str
    nvrtc_path: str | None
    cublaslt_path: str | None
    offline: int
    architecture_limit: int


def cuda_options() -> CudaOptions:
    if torch.version.hip:  # Such a build calls its devices "cuda" too.
        raise _core.UnavailableError(
            "this PyTorch is built for ROCm, and Fatwood compiles only for NVIDIA's GPUs"
        )
    offline, limit = _architecture("FATWOOD_CUDA_OFFLINE"), _architecture(_core.CUDA_LIMIT_VARIABLE)
    if problem := cache.problem():
        warnings.warn(f"Fatwood: {problem}. {cache.REMEDY}", RuntimeWarning, stacklevel=1)
    return CudaOptions(str(cache.directory()), nvrtc_path(), _shipped_library("cublasLt"), offline, limit)


def torch_library() -> str:
    return platforms.torch_library_path(os.path.dirname(torch.__file__))


def connect() -> None:
    with eager.outside_modes():
        sample = torch.empty(0, device="cpu")
    _core.connect(sys.modules[__name__], torch_library(), sample, _pytorch.implementation_address(sample))

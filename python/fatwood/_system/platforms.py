"""All that differs between operating systems on Python's side, as src/base/os.h has it for C."""

import ctypes
import os
import sys

# The files of CUDA's libraries, for each major version, and where the wheels of NVIDIA or PyTorch put them.
if sys.platform == "win32":
    TORCH_LIBRARY = "torch_cpu.dll"
    CUDA_DRIVER = "nvcuda.dll"
    CUDA_LIBRARIES = {"nvrtc": "nvrtc64_{}0_0.dll", "cublasLt": "cublasLt64_{}.dll"}
    CUDA_FOLDERS = ["torch/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64"]
else:
    TORCH_LIBRARY = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    CUDA_DRIVER = "libcuda.so.1"
    CUDA_LIBRARIES = {"nvrtc": "libnvrtc.so.{}", "cublasLt": "libcublasLt.so.{}"}
    CUDA_FOLDERS = ["nvidia/*/lib"]

HAS_PERF = sys.platform == "linux"


def torch_library_path(package_folder: str) -> str:
    """What names it once it is loaded. The loader of macOS knows a library only by its path."""
    return os.path.join(package_folder, "lib", TORCH_LIBRARY) if sys.platform == "darwin" else TORCH_LIBRARY


def loaded_library(path: str) -> ctypes.CDLL:
    return ctypes.CDLL(path, getattr(os, "RTLD_NOLOAD", 0))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def most_pinned_bytes() -> int:
    """Half of the machine's memory, since the system cannot page that out. Windows sets this limit itself."""
    if sys.platform == "win32":
        return sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2

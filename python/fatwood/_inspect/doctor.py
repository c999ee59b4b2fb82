"""Finds out whether Fatwood can work on this machine, and what to do if it cannot."""

import ctypes
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fatwood import _core
from fatwood._options import Options
from fatwood._system import cache, nvidia, platforms
from fatwood._system.supported import require_torch

LIBRARIES = ("numpy", "transformers", "diffusers", "peft", "bitsandbytes", "torch-geometric", "accelerate")
NO_DRIVER = "To use a GPU, install NVIDIA's driver, or start the container with --gpus. The CPU needs none."
NO_NVRTC = (
    "Reinstall a CUDA build of PyTorch, which brings NVRTC, or set FATWOOD_NVRTC to the library's path."
)
REMEDIES = {
    "executable memory": (
        "Allow it: see systemd's MemoryDenyWriteExecute, SELinux's execmem, or seccomp on Linux, "
        "Arbitrary Code Guard on Windows, and the entitlement allow-jit on macOS."
    ),
    "FATWOOD_CPU_ISA": "Unset FATWOOD_CPU_ISA.",
    "no encoder": "Unset FATWOOD_CPU_ISA, or use a processor with AVX2 or NEON.",
    "NVRTC": NO_NVRTC,
    "could not be opened": NO_NVRTC,
    "": "If PyTorch itself works on this device, report this output as a fault of Fatwood's.",
}


@dataclass(frozen=True)
class Finding:
    name: str
    value: str
    status: Literal["ok", "warning", "error"] = "ok"
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.status:<8}{self.name:<17}{self.value}" + f"\n{'':<25}{self.remedy}" * bool(self.remedy)


def _versions() -> Iterator[Finding]:
    installed = {
        given.name.lower().replace("_", "-"): given.version for given in importlib.metadata.distributions()
    }
    yield Finding("fatwood", installed.get("fatwood", "not installed as a package"))
    yield Finding("python", f"{platform.python_version()} on {platform.platform()}")
    yield Finding(
        "libraries", ", ".join(f"{name} {installed[name]}" for name in LIBRARIES if name in installed)
    )
    if settings := [f"{name}={value}" for name, value in os.environ.items() if name.startswith("FATWOOD_")]:
        yield Finding("environment", " ".join(settings))


def _trial(device: str) -> Finding:
    import torch

    from fatwood._capture.wrappers import wrap

    def function(x: torch.Tensor) -> torch.Tensor:
        return (x @ x.T).tanh().sum(1)

    try:
        x = torch.linspace(-1, 1, 64 * 64, device=device, dtype=torch.float32).view(64, 64) / 4
        compiled = wrap(function, options=Options(fallback=False), strict=True)
        compiled(x)
        torch.testing.assert_close(compiled(x), function(x), rtol=1e-2, atol=1e-2)
    except Exception as error:
        remedy = next(remedy for words, remedy in REMEDIES.items() if words in str(error))
        return Finding(f"kernel on {device}", str(error), "error", remedy)
    return Finding(f"kernel on {device}", "compiles, and matches eager")


def _driver() -> Finding:
    version = ctypes.c_int()
    try:
        ctypes.CDLL(platforms.CUDA_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        return Finding("driver", str(error), "warning", NO_DRIVER)
    return Finding("driver", f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}")


def _nvrtc(path: str) -> Finding:
    major, minor = ctypes.c_int(), ctypes.c_int()
    try:
        ctypes.CDLL(path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    except (OSError, AttributeError) as error:
        return Finding("nvrtc", str(error), "warning", NO_NVRTC)
    return Finding("nvrtc", f"{major.value}.{minor.value}, {path}")


def _cuda() -> Iterator[Finding]:
    import torch

    from fatwood._run import host

    if torch.version.hip:
        yield Finding("gpu", "this build of PyTorch is for ROCm", "warning", "Its GPUs run without Fatwood.")
        return
    if not torch.version.cuda:
        yield Finding("gpu", "this build of PyTorch has no CUDA")
        return
    yield (driver := _driver())
    yield _nvrtc(host.nvrtc_path() or nvidia.file_name("nvrtc", torch.version.cuda.partition(".")[0]))
    if driver.status == "ok" and not torch.cuda.is_available():
        remedy = (
            f"Check CUDA_VISIBLE_DEVICES, and that the driver is new enough for CUDA {torch.version.cuda}."
        )
        yield Finding("gpu", "PyTorch finds none", "warning", remedy)
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        yield Finding(f"gpu {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB")
        yield _trial(f"cuda:{index}")


def examine() -> Iterator[Finding]:
    yield from _versions()
    if problem := cache.problem():
        yield Finding("cache", problem, "warning", cache.REMEDY)
    else:
        yield Finding("cache", f"{cache.directory()}, {len(cache.entries())} files")
    yield Finding("instruction set", f"{_core.instruction_set()} on {platform.machine()}")
    try:
        require_torch()
    except (ImportError, OSError, _core.UnavailableError) as error:
        yield Finding(
            "torch", str(error), "error", "Install a recent PyTorch. Only fatwood.load works without it."
        )
        return
    import torch

    yield Finding("torch", torch.__version__)
    threads, cores = torch.get_num_threads(), platforms.usable_cores()
    if threads > cores:
        yield Finding(
            "threads", f"{threads} on only {cores} cores", "warning", f"Set OMP_NUM_THREADS={cores}."
        )
    else:
        yield Finding("threads", f"{threads} on {cores} cores")
    yield _trial("cpu")
    yield from _cuda()

"""Kernels that are bound by memory, as a share of a plain copy's bandwidth on the same GPU."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import fatwood

# Each reads x once and writes as much, and some read y too.
KERNELS: dict[str, tuple[Callable[..., torch.Tensor], int]] = {
    "add": (lambda x, y, w: x + y, 3),
    "gelu": (lambda x, y, w: functional.gelu(x + w), 2),
    "swiglu": (lambda x, y, w: functional.silu(x) * y, 3),
    "layer_norm": (lambda x, y, w: functional.layer_norm(x, w.shape, w, w), 2),
    "rms_norm": (
        lambda x, y, w: x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6).to(x) * w,
        2,
    ),
    "softmax": (lambda x, y, w: x.softmax(-1), 2),
    "transpose": (lambda x, y, w: x.t().contiguous(), 2),
}


def seconds(function: Callable[..., Any], *inputs: torch.Tensor) -> float:
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        function(*inputs)
        start.record()
        for _ in range(5):
            function(*inputs)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 5e3)
    return statistics.median(times)


def main() -> None:
    for dtype in (torch.bfloat16, torch.float32):
        x, y = torch.randn(2, 1 << 16, 4096, device="cuda", dtype=dtype).unbind()
        limit = 2 * x.nbytes / seconds(torch.clone, x)
        shares = (
            f"{name} {passes * x.nbytes / seconds(fatwood.compile(kernel), x, y, x[0].clone()) / limit:.0%}"
            for name, (kernel, passes) in KERNELS.items()
        )
        print(f"{dtype}: copy {limit / 1e12:.2f} TB/s;", ", ".join(shares))


if __name__ == "__main__":
    main()

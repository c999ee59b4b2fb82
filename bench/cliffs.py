#!/usr/bin/env python3
"""Looks for cliffs on the CPU: single operators and small programs that Fatwood runs slower than eager.

It times each entry of PyTorch's `op_db` that needs no fallback, at a large size and in four types, and some
programs that were once slow. The engines take turns, and the least time of each counts. Rows are merged into
a file, so naming entries, or `--slow`, times only those again.
"""

from __future__ import annotations

import argparse
import collections
import copy
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import fatwood
from large_samples import ENTRIES, Call, large_call, tensors_in

LIMIT = 1.25
DTYPES = ("float32", "float64", "bfloat16", "int64")
ROUNDS, SECONDS_OF_DOUBT = 4, 0.05

# A call that eager ends sooner than this, such as a view, touches few of its elements. Its ratio would only
# show the cost of a call, which bench/overhead.py measures.
SHORTEST = 50e-6


def given(function: Callable[..., Any], *tensors: torch.Tensor) -> Call:
    return Call(function, list(tensors), {})


def floats(dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(1 << 19, dtype=dtype)


def indices() -> torch.Tensor:
    return torch.randint(0, 1000, (1 << 19,))


def convolution(function: Callable[..., Any], image: list[int], weights: list[int], **options: Any) -> Call:
    return given(lambda x, w: function(x, w, **options), torch.randn(image), torch.randn(weights))


def convolution_gradients(image: list[int], weights: list[int], *, stride: int = 1, **options: Any) -> Call:
    rank, is_transposed, groups = len(image) - 2, options.get("transposed", False), options.get("groups", 1)
    window = ([stride] * rank, [1] * rank, [1] * rank, is_transposed, [0] * rank, groups)
    x, w = torch.randn(image), torch.randn(weights)
    gradient = torch.randn_like(torch.convolution(x, w, None, *window))
    backward = torch.ops.aten.convolution_backward
    return given(lambda *tensors: backward(*tensors, None, *window, [True, True, False])[:2], gradient, x, w)


def tanh_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))


def rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(torch.view_as_complex(x) * torch.view_as_complex(angles))


r = torch.randn
PROGRAMS: dict[str, Callable[[], Call]] = {
    "float64 tanh MLP": lambda: given(tanh_mlp().double(), r(4096, 2).double()),
    "float64 exp": lambda: given(torch.exp, floats(torch.float64)),
    "float64 softmax": lambda: given(lambda a: a.softmax(-1), floats(torch.float64).view(512, -1)),
    "float32 atan2": lambda: given(lambda a: torch.atan2(a, a + 1), floats()),
    "float32 x % 0.37": lambda: given(lambda a: a % 0.37, floats()),
    "float32 x ** 2.4": lambda: given(lambda a: a**2.4, floats().abs()),
    "int64 // 7": lambda: given(lambda a: a // 7, indices()),
    "int64 cumsum": lambda: given(lambda a: a.cumsum(0), indices()),
    "1-D index_add": lambda: given(lambda a, i: torch.zeros(1000).index_add(0, i, a), floats(), indices()),
    "diagonal().add_ of an input": lambda: given(lambda a: a.diagonal().add_(1).sum(), r(2048, 2048)),
    "5000 x (4x4 @ 4x1)": lambda: given(torch.matmul, r(5000, 4, 4), r(5000, 4, 1)),
    "200000x3 @ 3x3": lambda: given(torch.matmul, r(200000, 3), r(3, 3)),
    "2048x2048 @ vector": lambda: given(torch.matmul, r(2048, 2048), r(2048)),
    "embedding_bag": lambda: given(functional.embedding_bag, indices()[:100000].view(1000, 100), r(1000, 64)),
    "11x11 blur": lambda: convolution(functional.conv2d, [1, 1, 256, 256], [1, 1, 11, 11], padding=5),
    "ResNeXt conv": lambda: convolution(
        functional.conv2d, [2, 128, 28, 28], [128, 4, 3, 3], padding=1, groups=32
    ),
    "transposed conv": lambda: convolution(
        functional.conv_transpose2d, [2, 64, 28, 28], [64, 32, 4, 4], stride=2, padding=1
    ),
    "3-D conv": lambda: convolution(functional.conv3d, [1, 32, 8, 24, 24], [32, 32, 3, 3, 3], padding=1),
    "ResNeXt conv's gradients": lambda: convolution_gradients([2, 128, 28, 28], [128, 4, 3, 3], groups=32),
    "transposed conv's gradients": lambda: convolution_gradients(
        [2, 64, 28, 28], [64, 32, 4, 4], stride=2, transposed=True
    ),
    "3-D conv's gradients": lambda: convolution_gradients([1, 32, 8, 24, 24], [32, 32, 3, 3, 3]),
    "complex product": lambda: given(rotate, r(16, 256, 64, 2), r(256, 64, 2)),
}


def least_times(engines: list[Callable[[], Any]]) -> list[float]:
    """More rounds follow while the ratio is past the limit, since noise only ever adds time."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    least, rounds, end = [float("inf")] * len(engines), 0, clock() + SECONDS_OF_DOUBT
    while rounds < ROUNDS or (least[1] > LIMIT * least[0] and clock() < end):
        for n, engine in enumerate(engines):
            start = clock()
            engine()
            least[n] = min(least[n], max(clock() - start, 1e-9))
        rounds += 1
    return least


def on_copies(call: Call) -> Any:
    """It may write to its operands, or draw random numbers."""
    torch.manual_seed(0)
    return Call(call.function, *copy.deepcopy((call.args, call.kwargs)))()


def largest_error(ours: Any, theirs: Any) -> float:
    """Of the norm of any result, relative to eager's."""
    errors = [0.0]
    for pair in zip(tensors_in(ours), tensors_in(theirs), strict=True):
        if pair[0].layout is torch.strided and not torch.equal(*pair):
            a, b = (x.to(torch.promote_types(x.dtype, torch.float32)).nan_to_num(0, 0, 0) for x in pair)
            errors.append(float((a - b).norm() / b.norm().clamp(min=1e-30)))
    return max(errors)


def are_views(results: Any, operands: list[torch.Tensor]) -> bool:
    storages = {x.untyped_storage().data_ptr() for x in operands}
    return all(x.untyped_storage().data_ptr() in storages for x in tensors_in(results))


def race(call: Call | None, *, fallback: bool) -> dict[str, Any]:
    if call is None:
        return {"outcome": "has no sample that can grow"}
    fatwood.reset()
    function = call.function
    # A function that takes no tensor would not be compiled.
    wrapped = fatwood.compile(lambda _tensor, *args, **kwargs: function(*args, **kwargs), fallback=fallback)
    compiled = Call(wrapped, [torch.zeros(()), *call.args], call.kwargs)
    try:
        compiled()
        ours = on_copies(compiled)
    except fatwood.UnsupportedError:
        return {"outcome": "falls back"}
    stats = fatwood.stats()
    if stats.fallbacks or stats.uncompiled or not stats.runs:
        return {"outcome": "falls back" if stats.fallbacks else "runs as Python", "why": [*stats.uncompiled]}
    error = largest_error(ours, on_copies(call))
    del ours
    eager, own = least_times([call, compiled])
    has_steps = stats.kernels or stats.library_calls or not are_views(call(), call.tensors)
    has_work = has_steps and max(eager, own) >= SHORTEST
    return {
        "outcome": "timed" if has_work else "takes only the time of a call",
        "eager": eager,
        "fatwood": own,
        "error": error,
        "shapes": [list(tensor.shape) for tensor in call.tensors],
        "library": sorted(stats.library_calls),
    }


def ratio_of(row: dict[str, Any]) -> float:
    return row["fatwood"] / row["eager"] if row["outcome"] == "timed" else 0


def print_row(key: str, row: dict[str, Any]) -> None:
    if "eager" not in row:
        print(f"{key}: {row['outcome']}", *row.get("why", ()))
        return
    times = f"{row['fatwood'] / row['eager']:6.2f} {1e3 * row['eager']:7.3f} {1e3 * row['fatwood']:7.3f}"
    print(times, key, row["shapes"], f"error {row['error']:.0e}", *row["library"], flush=True)


def summarize(rows: dict[str, dict[str, Any]]) -> None:
    for kind in (*DTYPES, "program"):
        some = [row for key, row in rows.items() if key.endswith(f":{kind}")]
        if ratios := [ratio_of(row) for row in some if ratio_of(row)]:
            with_aten = sum(bool(row["library"]) for row in some if ratio_of(row))
            print(
                f"{kind}: {len(ratios)} timed, {with_aten} with ATen's kernels,",
                f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f},",
                f"{sum(ratio > LIMIT for ratio in ratios)} over {LIMIT}. Others:",
                dict(collections.Counter(row["outcome"] for row in some if not ratio_of(row))),
            )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of entries or programs, or `programs`; by default all")
    parser.add_argument("--dtypes", default=",".join(DTYPES))
    parser.add_argument(
        "--slow", action="store_true", help="only the rows that are past the limit, or missing"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--no-fallback", action="store_true", help="with Fatwood's kernels alone, as in an export"
    )
    parser.add_argument("--json", type=Path, default=Path("build/cliffs.json"))
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    rows = json.loads(args.json.read_text()) if args.json.exists() else {}
    names = [*PROGRAMS] if args.names == ["programs"] else args.names or [*PROGRAMS, *ENTRIES]
    print(" ratio   eager fatwood, in ms")
    for name in names:
        for kind in ["program"] if name in PROGRAMS else args.dtypes.split(","):
            key, dtype = f"{name}:{kind}", getattr(torch, kind, None)
            if dtype and dtype not in ENTRIES[name].supported_dtypes("cpu"):
                continue
            if args.slow and key in rows and ratio_of(rows[key]) <= LIMIT:
                continue
            call = large_call(name, dtype) if dtype else PROGRAMS[name]()
            rows[key] = race(call, fallback=not args.no_fallback)
            if args.names or ratio_of(rows[key]) > LIMIT:
                print_row(key, rows[key])
        args.json.write_text(json.dumps(rows))
    summarize(rows)
    return any(ratio_of(row) > LIMIT for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())

"""The time of one matmul by a weight in each of GGUF's formats, as diffusers decodes it, and by a dense one.

    formats.py --device cuda --rows 1,16,128,512 Q4_K Q8_0

Several weights take turns, so that none stays in a cache. On a GPU their launches are one CUDA graph.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import fatwood
from weights import FACTORS, with_gguf_weights

ROUNDS = 9


def unrounded(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """With llama.cpp's values, which are not rounded to float16 on the way."""
    from transformers.integrations.gguf.dequant import dequantize

    weight = dequantize(layer.weight.as_tensor(), int(layer.weight.quant_type))
    return x @ weight.view(layer.out_features, -1).to(x.dtype).T


def prepared(
    name: str, rows: int, device: str, apply: Callable[..., Any], precision: str | None
) -> tuple[Callable[[], object], int]:
    """A call, and how many matmuls it has."""
    columns, depth, count = (14336, 4096, 5) if device == "cuda" else (4096, 2048, 8)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    place = device if name == "dense" else "meta"
    layers = torch.nn.ModuleList(torch.nn.Linear(depth, columns, False, place, dtype) for _ in range(count))
    if name != "dense":
        with_gguf_weights(layers, name, dtype, device)
    inputs = [torch.randn(rows, depth, device=device, dtype=dtype) for _ in layers]
    run = fatwood.compile(
        lambda xs: [apply(layer, x) for layer, x in zip(layers, xs, strict=True)],
        strict=True,
        precision=precision,
    )
    for _ in range(3):
        run(inputs)
    return lambda: run(inputs), count


def microseconds(run: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    repeats, times = 10 if device == "cuda" else 1, []
    for _ in range(ROUNDS):
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        wait()
        times.append((time.perf_counter() - start) / repeats)
    return 1e6 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["dense", *FACTORS])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", default="1,16,128")
    parser.add_argument("--unrounded", action="store_true", help=unrounded.__doc__)
    parser.add_argument("--precision", choices=["int8"])
    args = parser.parse_args()
    apply = unrounded if args.unrounded else lambda layer, x: layer(x)
    torch.set_grad_enabled(False)
    for name in args.formats:
        calls = (
            prepared(name, int(rows), args.device, apply, args.precision) for rows in args.rows.split(",")
        )
        print(f"{name:7}", *(f"{microseconds(run, args.device) / count:9.1f}" for run, count in calls), "µs")


if __name__ == "__main__":
    main()

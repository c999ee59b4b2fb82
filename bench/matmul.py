"""Fatwood's own matmul against cuBLASLt, with no epilogue, at the shapes of the race's models.

Both run from a CUDA graph, on weights that rotate so that they come from memory, and take turns.
`FATWOOD_CUDA_LIMIT=80` times the kernel for `mma.sync` on a newer GPU.
"""

from __future__ import annotations

import os
import statistics
from unittest import mock

import torch

import fatwood

# Rows, columns and depth.
SHAPES = {
    "prefill": [(8192, 2048, 2048), (8192, 512, 2048), (8192, 8192, 2048), (8192, 2048, 8192)],
    "flux": [
        *[(rows, *sides) for rows in (4096, 512) for sides in ((3072, 3072), (12288, 3072), (3072, 12288))],
        *[(4608, *sides) for sides in ((3072, 3072), (12288, 3072), (3072, 15360))],
    ],
    "gpt2_prefill": [(4096, n, 768) for n in (2304, 768, 3072, 50257)] + [(4096, 768, 3072)],
    "bert": [(128, 768, 768), (128, 3072, 768), (128, 768, 3072)],
    "resnet50": [
        (32 * side**2, *sides)
        for side, width in ((56, 64), (28, 128), (14, 256), (7, 512))
        for sides in ((4 * width, width), (width, 4 * width))
    ],
}
BY_ROWS = {"gpt2_prefill"}  # Its layers keep their weights the other way round.
ROTATED_BYTES, ROUNDS = 200 << 20, 5


def graph_of(disabled: str, x: torch.Tensor, weights: list[torch.Tensor]) -> torch.cuda.CUDAGraph:
    fatwood.reset()
    multiply = fatwood.compile(lambda a, b: a @ b, strict=True)
    with mock.patch.dict(os.environ, FATWOOD_DISABLE=disabled):
        for _ in range(3):
            multiply(x, weights[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for weight in weights:
            multiply(x, weight)
    return graph


def milliseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def measure(model: str, rows: int, columns: int, depth: int) -> float:
    x = torch.randn(rows, depth, device="cuda").bfloat16()
    count = min(max(ROTATED_BYTES // (2 * columns * depth), 2), 64)
    weights = list((torch.randn(count, columns, depth, device="cuda") * 0.02).bfloat16().mT)
    if model in BY_ROWS and columns % 8 == 0:
        weights = [weight.contiguous() for weight in weights]
    graphs = [graph_of(disabled, x, weights) for disabled in ("tiled", "cublas")]
    rounds = [[milliseconds(graph) / count for graph in graphs] for _ in range(ROUNDS)]
    library, own = map(statistics.median, zip(*rounds, strict=True))
    rate = 2 * rows * columns * depth / own / 1e9
    print(
        f"{model:13} {rows:6} {columns:5} {depth:5}  cuBLASLt {library * 1e3:7.1f} µs, "
        f"Fatwood {own * 1e3:7.1f} µs, {rate:3.0f} TFLOP/s, {library / own:4.0%}",
        flush=True,
    )
    return library / own


def main() -> None:
    shares = [measure(model, *shape) for model, shapes in SHAPES.items() for shape in shapes]
    print(f"Geometric mean: {statistics.geometric_mean(shares):.1%} of cuBLASLt's speed")


if __name__ == "__main__":
    main()

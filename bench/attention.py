"""Attention with many queries on a GPU, in bfloat16.

`flex` times `flex_attention` against Inductor, and `kernels` Fatwood's kernel against the one that PyTorch
picks. Name either, or some of their cases, to run only those.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import fatwood

HALF = {"device": "cuda", "dtype": torch.bfloat16}
HEADS, LENGTH = 16, 4096  # Of `flex`, which has a batch of two.

# The batch, heads, groups, length and width, and whether it is causal.
SHAPES = {
    "bert": (1, 12, 12, 128, 64, False),
    "gpt2_prefill": (8, 12, 12, 512, 64, True),
    "prefill": (4, 32, 8, 2048, 64, True),
    "llama_8b": (2, 32, 8, 4096, 128, True),
    "flux": (1, 24, 24, 4608, 128, False),
}


def operands(batch: int, heads: int, groups: int, length: int, width: int) -> list[torch.Tensor]:
    return [
        torch.randn(batch, length, count, width, **HALF).transpose(1, 2) for count in (heads, groups, groups)
    ]


def race(steps: dict[str, Callable[[], Any]], calls: int = 10) -> dict[str, float]:
    """The median seconds of each, in turns. They must agree."""
    results = [[step() for _ in range(8)][-1].float() for step in steps.values()]
    assert (results[0] - results[1]).norm() < 0.03 * results[0].norm()
    times: dict[str, list[float]] = {engine: [] for engine in steps}
    for _ in range(5):
        for engine, step in steps.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            torch.cuda.synchronize()
            times[engine].append((time.perf_counter() - start) / calls)
    return {engine: statistics.median(taken) for engine, taken in times.items()}


@functools.cache
def functions() -> dict[str, tuple[Any, Any]]:
    """Score functions and masks."""
    documents = torch.arange(LENGTH, device="cuda", dtype=torch.int32) // 700
    slopes = 2 ** -torch.linspace(1, 8, HEADS, device="cuda")
    table, dense = torch.randn(HEADS, 257, device="cuda"), torch.randn(HEADS, LENGTH, LENGTH, **HALF)

    def causal(_b: Any, _h: Any, q: Any, k: Any) -> Any:
        return q >= k

    return {
        "causal": (None, causal),
        "window": (None, lambda _b, _h, q, k: (q >= k) & (q - k < 1024)),
        "document": (None, lambda _b, _h, q, k: (q >= k) & (documents[q] == documents[k])),
        "alibi": (lambda score, _b, h, q, k: score + slopes[h] * (k - q), causal),
        "relative": (lambda score, _b, h, q, k: score + table[h, (k - q).clamp(-128, 128) + 128], None),
        "dense_bias": (lambda score, _b, h, q, k: score + dense[h, q, k], None),
        "soft_cap": (lambda score, *_: 30 * torch.tanh(score / 30), causal),
    }


def flex(name: str, width: int) -> dict[str, float]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()
    score, mask = functions()[name]
    blocks = mask and create_block_mask(mask, None, None, LENGTH, LENGTH)
    inputs = *operands(2, HEADS, HEADS, LENGTH, width), score, blocks
    engines = {
        "inductor": torch.compile(flex_attention, dynamic=False),
        "fatwood": fatwood.compile(flex_attention, strict=True, fallback=False),
    }
    return race({engine: functools.partial(run, *inputs) for engine, run in engines.items()})


def kernels(name: str) -> dict[str, float]:
    """Each is a chain of launches in a CUDA graph, as it is in a model."""
    *sizes, is_causal = SHAPES[name]
    inputs, links = operands(*sizes), 100 if sizes[3] < 1024 else 4

    def chain(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        for _ in range(links):
            query = scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=True)
        return query

    chain(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(*inputs)
    own = fatwood.compile(chain, strict=True, fallback=False)
    times = race({"pytorch": lambda: graph.replay() or result, "fatwood": lambda: own(*inputs)}, calls=4)
    return {engine: seconds / links for engine, seconds in times.items()}


FUNCTIONS = ["causal", "window", "document", "alibi", "relative", "dense_bias", "soft_cap"]
CASES = {
    **{
        f"flex {name} {width}": functools.partial(flex, name, width)
        for width in (128, 64)
        for name in FUNCTIONS
    },
    **{f"kernels {name}": functools.partial(kernels, name) for name in SHAPES},
}


def main() -> None:
    for title, measure in CASES.items():
        if not sys.argv[1:] or any(map(title.startswith, sys.argv[1:])):
            with torch.no_grad():
                cells = (f"{engine} {seconds * 1e6:.1f} µs" for engine, seconds in measure().items())
            print(f"{title}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()

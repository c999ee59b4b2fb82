"""Exported models on a GPU, against `fatwood.compile`, in turns within one process.

An exported model's inputs and results lie in the host's memory, and in float32. So the compiled one is timed
with the same copies, and both also by their kernels alone.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import fatwood

ROUNDS, STEPS = 4, 5


class First(torch.nn.Module):
    """One result of a model that takes its inputs by name."""

    def __init__(self, model: Any, names: list[str], result: int = 0) -> None:
        super().__init__()
        self.model, self.names, self.result = model, names, result

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), return_dict=False)[self.result]


def bert() -> tuple[First, list[torch.Tensor]]:
    return First(hf.BertModel(hf.BertConfig(use_cache=False)), ["input_ids"]), [
        torch.randint(30000, (1, 128))
    ]


def resnet50() -> tuple[First, list[torch.Tensor]]:
    return First(hf.ResNetModel(hf.ResNetConfig()), ["pixel_values"], 1), [torch.randn(32, 3, 224, 224)]


def flux_block() -> tuple[First, list[torch.Tensor]]:
    """Flux at 1024 by 1024 pixels, with one block of each kind."""
    from diffusers import FluxTransformer2DModel

    side = torch.arange(64.0)
    inputs = {
        "hidden_states": torch.randn(1, 4096, 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.nn.functional.pad(torch.cartesian_prod(side, side), (1, 0)),
        "txt_ids": torch.zeros(512, 3),
    }
    return First(FluxTransformer2DModel(num_layers=1, num_single_layers=1), list(inputs)), list(
        inputs.values()
    )


def seconds(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def seconds_of_kernels(step: Callable[[], Any]) -> float:
    """Kernels overlap, so this is from the start of the first to the end of the last."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    spans = [event.time_range for event in events if event.name.startswith("fw_")]
    return (max(span.end for span in spans) - min(span.start for span in spans)) / 1e6


def race(build: Callable[[], tuple[First, list[torch.Tensor]]], path: Path) -> None:
    with torch.device("cuda"):
        model, inputs = build()
    model, inputs = model.bfloat16().eval(), [x.cpu() for x in inputs]

    def on_gpu() -> list[torch.Tensor]:
        return [x.cuda().bfloat16() if x.is_floating_point() else x.cuda() for x in inputs]

    fatwood.export(model, tuple(on_gpu()), path)
    loaded, compiled = fatwood.load(path, "cuda"), fatwood.compile(model)
    steps = {"compiled": lambda: compiled(*on_gpu()).float().cpu(), "exported": lambda: loaded(*inputs)}
    expected = model(*on_gpu()).float().cpu()
    for step in [*steps.values()] * STEPS:
        assert (torch.as_tensor(step()) - expected).norm() < 3e-2 * expected.norm()
    for title, measure, count in (("call", seconds, STEPS), ("kernels", seconds_of_kernels, 1)):
        times: dict[str, list[float]] = {name: [] for name in steps}
        for name, step in [*steps.items()] * ROUNDS:
            times[name] += [measure(step) for _ in range(count)]
        cells = (f"{name} {statistics.median(taken) * 1e3:.3f} ms" for name, taken in times.items())
        print(f"{build.__name__:10} {title:7}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for each in (bert, resnet50, flux_block):
            if each.__name__ in sys.argv[1:] or not sys.argv[1:]:
                race(each, Path(folder, f"{each.__name__}.fw"))

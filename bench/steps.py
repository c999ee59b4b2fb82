"""Makes a workload of a model and its inputs, for the suites of further models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from workloads import Workload


def placed(value: Any, device: str) -> Any:
    is_narrowed = device == "cuda" and (isinstance(value, torch.nn.Module) or value.is_floating_point())
    return value.to(device, torch.bfloat16) if is_narrowed else value.to(device)


def batch(device: str, on_cuda: int, on_cpu: int = 1) -> int:
    return on_cuda if device == "cuda" else on_cpu


def inference(model: Any, device: str, **inputs: torch.Tensor) -> Workload:
    model, given = placed(model, device).eval(), {name: placed(x, device) for name, x in inputs.items()}
    return Workload(model, lambda: model(**given)[0])


def training(
    model: Any, loss_of: Callable[[], torch.Tensor], device: str, *, autocast: bool = True
) -> Workload:
    optimizer = torch.optim.SGD(model.to(device).train().parameters(), lr=1e-4)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast and device == "cuda"):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Workload(model, step, training=True)


def graph_training(model: Any, device: str) -> Workload:
    nodes = batch(device, 50_000, 5_000)
    features, edges = (
        torch.randn(nodes, 64, device=device),
        torch.randint(0, nodes, (2, 12 * nodes), device=device),
    )
    labels = torch.randint(0, 16, (nodes,), device=device)
    return training(
        model,
        lambda: torch.nn.functional.cross_entropy(model(features, edges), labels),
        device,
        autocast=False,
    )

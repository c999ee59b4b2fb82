"""A result of a training step that has run its own backward pass, such as its loss.

In eager it still requires a gradient, and another pass raises, since the graph is freed. So it does here.
"""

from typing import Any

import torch


class Spent(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, _leaf: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(_ctx: Any, *_gradients: Any) -> Any:
        raise RuntimeError(
            "Trying to backward through the graph a second time. The function that fatwood.compile has"
            " replayed has freed it, in a backward pass of its own. Pass retain_graph=True there."
        )


def spent(result: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        given: torch.Tensor = Spent.apply(torch.empty(0, device="cpu", requires_grad=True), result)
    return given

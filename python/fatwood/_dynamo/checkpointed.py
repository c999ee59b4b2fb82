"""Notices when Dynamo leaves a model's checkpointed 4-bit layers out of every graph."""

import sys
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fatwood._diagnostics.stats import totals
from fatwood._pytorch import eager

REMEDY = (
    "Dynamo has not captured the 4-bit layers inside this model's gradient checkpoints, so they run through"
    " bitsandbytes. Use fatwood.compile(model), or set"
    " torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True"
)

_watched: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


def _outermost_module() -> torch.nn.Module | None:
    frame: types.FrameType | None = sys._getframe()
    found = None
    while frame:
        found = (
            frame.f_locals["self"]
            if frame.f_code.co_name == eager.MODULE_CALL and frame.f_globals is vars(torch.nn.modules.module)
            else found
        )
        frame = frame.f_back
    return found


def watched(graph: Callable[..., Any], products_before: int) -> Callable[..., Any]:
    """For a model's first graph: by its second run, a whole step has been compiled."""
    model = _outermost_module() if "bitsandbytes" in sys.modules else None
    if model is None or model in _watched:
        return graph
    parts = list(model.modules())
    checkpoints = any(part.training and getattr(part, "gradient_checkpointing", False) for part in parts)
    if not checkpoints or not any(
        isinstance(part, sys.modules["bitsandbytes"].nn.Linear4bit) for part in parts
    ):
        return graph
    _watched.add(model)
    runs = 0

    def run(*inputs: Any) -> Any:
        nonlocal runs
        runs += 1
        if runs == 2 and totals.quantized_products == products_before:
            warnings.warn(REMEDY, RuntimeWarning, stacklevel=2)
        return graph(*inputs)

    return run

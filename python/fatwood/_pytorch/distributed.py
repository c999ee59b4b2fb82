"""Where DDP and FSDP2 start collectives. No graph may span those places, or nothing would overlap them."""

import sys
from typing import Any

import torch

# Python that talks to other ranks, or prepares to.
MACHINERY = ("torch.distributed.fsdp.", "torch.distributed._composable.", "torch.nn.parallel.")
PARTS_UNDER_DDP = 4


def is_sharded(module: object) -> bool:
    """Whether its hooks gather its weights."""
    modules = (
        sys.modules.get(name) for name in ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
    )
    return any(isinstance(module, getattr(each, "FSDPModule", ())) for each in modules)


def _trained_bytes(module: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters() if weight.requires_grad)


def spans_collectives(module: object) -> bool:
    """Whether collectives should start during its `forward`, or during that call's backward pass."""
    if not (
        isinstance(module, torch.nn.Module)
        and torch.distributed.is_available()
        and torch.distributed.is_initialized()
    ):
        return False
    replicated: Any = torch.nn.parallel.DistributedDataParallel
    parts = list(module.modules())
    if any(isinstance(part, replicated) for part in parts) or any(map(is_sharded, parts[1:])):
        return True
    active = replicated._get_active_ddp_module()
    if active is None or len(parts) == 1 or not torch.is_grad_enabled():
        return False
    return _trained_bytes(module) > max(active.bucket_bytes_cap, _trained_bytes(active) // PARTS_UNDER_DDP)

"""Where DDP and FSDP2 start collectives, and the shards of DTensors.

No graph may span the start of a collective, or nothing would overlap it.
"""

import sys
from collections.abc import Sequence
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


def is_distributed(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def are_sharded_alike(tensors: Sequence[Any]) -> bool:
    """Whether all are DTensors that are cut up in one way, and none waits to be summed over the ranks."""
    if not tensors or not all(map(is_distributed, tensors)):
        return False
    mesh, placements = tensors[0].device_mesh, tensors[0].placements
    is_alike = all(tensor.placements == placements and tensor.device_mesh == mesh for tensor in tensors)
    return is_alike and not any(placement.is_partial() for placement in placements)


def local_part(value: Any) -> Any:
    return value._local_tensor if is_distributed(value) else value


def sharded_like(model: Any, shard: torch.Tensor) -> Any:
    return type(model).from_local(
        shard, model.device_mesh, model.placements, run_check=False, shape=model.shape, stride=model.stride()
    )


def one_for_each_shard(own: torch.Tensor, model: Any) -> Any:
    """A vector with a number for each distinct shard of the model, of which this rank has that one."""
    shard = sys.modules["torch.distributed.tensor"].Shard(0)
    placements = [placement if placement.is_replicate() else shard for placement in model.placements]
    return type(model).from_local(own.reshape(1), model.device_mesh, placements, run_check=False)

"""Compiles the clipping and the optimizer's update of a training step that runs in parts.

Under FSDP2 the weights are DTensors, which a recording cannot see into. But most optimizers treat each
element by itself, so they are given this rank's shards as plain tensors. Clipping is two plans, with
PyTorch's own collective for the norm between them.
"""

import collections
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fatwood._pytorch import distributed, eager

Function = Callable[..., Any]
Kwargs = dict[str, Any]
Call = Callable[[Function, tuple[Any, ...], Kwargs], Any]  # As `Cache.call`.

POINTWISE_NAMES = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()
POINTWISE = tuple(getattr(torch.optim, name) for name in POINTWISE_NAMES)


class Updates:
    def __init__(self, new_cache: Callable[[], Call]) -> None:
        self._new_cache = new_cache
        self._caches = WeakIdKeyDictionary()  # For an optimizer or for clipping: one for each function.

    def _call(self, owner: object, function: Function, *args: Any, **kwargs: Any) -> Any:
        """The first call is not recorded. It makes state, and the next step may be compiled as a whole."""
        caches = self._caches.setdefault(owner, {})
        if call := caches.get(key := getattr(function, "__func__", function)):
            return call(function, args, kwargs)
        caches[key] = self._new_cache()
        return function(*args, **kwargs)

    def step(self, step: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """That `step` lies inside the optimizer's hooks."""
        if any(value is not None for value in (*args, *kwargs.values())):  # A closure runs the whole model.
            return step(optimizer, *args, **kwargs)
        if not _can_step_on_shards(optimizer):
            return self._call(optimizer, types.MethodType(step, optimizer), *args, **kwargs)
        shards = {weight: _shard_of(weight) for weight in _weights_of(optimizer)}
        local = _on_shards(optimizer, shards)
        self._call(optimizer, types.MethodType(step, local))
        for weight, shard in shards.items():
            _adopt_state(optimizer, weight, local.state.get(shard, {}))
        eager.mark_written([weight for weight in shards if weight.grad is not None])
        return None

    def clip(self, clip: Function, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """For `clip_grad_norm_`. A generator of weights is no state that a guard could check."""
        weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if not weights:  # It warns of a generator that is spent.
            return clip(parameters, *args, **kwargs)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if not distributed.are_sharded_alike(gradients):
            return self._call(clip, clip, weights, *args, **kwargs)
        return self._clip_shards(clip, weights, *args, **kwargs)

    def _clip_shards(
        self,
        clip: Function,
        weights: list[Any],
        max_norm: float,
        norm_type: Any = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        utils, weights = torch.nn.utils, [weight for weight in weights if weight.grad is not None]
        if error_if_nonfinite or float(norm_type) <= 0 or not hasattr(utils, "get_total_norm"):
            return clip(weights, max_norm, norm_type, error_if_nonfinite, foreach)
        shards: list[Any] = [shard for shard in map(_shard_of, weights) if shard.numel()]
        gradients, model = [shard.grad for shard in shards], weights[0].grad
        own = self._call(clip, utils.get_total_norm, gradients, norm_type, foreach=foreach)
        norms = distributed.one_for_each_shard(own if shards else own.to(model.device, model.dtype), model)
        total = torch.linalg.vector_norm(norms, float(norm_type))
        self._call(clip, utils.clip_grads_with_norm_, shards, max_norm, total.full_tensor(), foreach)
        eager.mark_written([weight.grad for weight in weights])
        return total


def _weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _can_step_on_shards(optimizer: Any) -> bool:
    """A `GradScaler` leaves tensors among its attributes."""
    if type(optimizer) not in POINTWISE or optimizer.defaults.get("differentiable"):
        return False
    weights = [weight for weight in _weights_of(optimizer) if weight.grad is not None]
    settings = [*vars(optimizer).values(), *(x for group in optimizer.param_groups for x in group.values())]
    if not any(map(distributed.is_distributed, weights)) or any(map(distributed.is_distributed, settings)):
        return False
    for weight in filter(distributed.is_distributed, weights):
        state = [value for value in optimizer.state.get(weight, {}).values() if _has_dimensions(value)]
        if not weight.dim() or not distributed.are_sharded_alike([weight, weight.grad, *state]):
            return False
    return True


def _has_dimensions(value: Any) -> bool:
    """Such state has an element for each of its weight's. The rest counts steps and the like."""
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _shard_of(weight: Any) -> Any:
    """It has the shard of the gradient as its own."""
    shard = distributed.local_part(weight).detach()
    shard.grad = distributed.local_part(weight.grad)
    return shard


def _on_shards(optimizer: Any, shards: dict[Any, Any]) -> Any:
    """An optimizer like it, whose tensors share the memory of its own."""
    local = object.__new__(type(optimizer))
    vars(local).update(vars(optimizer))
    local.param_groups = [
        group | {"params": [shards[weight] for weight in group["params"]]} for group in optimizer.param_groups
    ]
    local.state = collections.defaultdict(dict)
    for weight, shard in shards.items():
        if state := optimizer.state.get(weight):
            local.state[shard] = {name: distributed.local_part(value) for name, value in state.items()}
    return local


def _adopt_state(optimizer: Any, weight: Any, state: dict[str, Any]) -> None:
    """Whatever of it is new."""
    for name, value in state.items():
        if distributed.local_part(optimizer.state[weight].get(name)) is not value:
            is_a_shard = distributed.is_distributed(weight) and _has_dimensions(value)
            optimizer.state[weight][name] = distributed.sharded_like(weight, value) if is_a_shard else value

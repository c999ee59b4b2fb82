"""The hooks with which Accelerate and diffusers fit a model into a small GPU."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from fatwood._capture import offloading, scope
from fatwood._capture.offloading import Call, Function
from fatwood._integrations import casting
from fatwood._pytorch import eager

nn = torch.nn

GROUPS, CASTS = "diffusers.hooks.group_offloading", "diffusers.hooks.layerwise_casting"

# These read their weights once, by name, and change nothing.
PLAIN_LAYERS = {nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d}
PLAIN_LAYERS |= {nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d}


class Accelerate:
    """`_capture/wrappers.py` compiles what its hook calls. One that only moves arguments can be recorded."""

    def moves_weights(self, module: nn.Module) -> bool:
        hook = vars(module).get("_hf_hook") if scope.has_moving_hook(module) else None
        return any(
            getattr(each, "offload", None) is True or type(each).__name__ == "CpuOffload"
            for each in getattr(hook, "hooks", [hook])
        )

    def stand_in_for(self, _module: nn.Module, /) -> None:
        return None

    def around(self, _forward: Function, _call: Call, /) -> None:
        return None


def _link_of(forward: Any) -> Any:
    """If it is a hook of diffusers', the object that has what runs before, inside and after it."""
    function: Any = forward.func if type(forward) is functools.partial else None
    if not inspect.isfunction(function) or function.__globals__.get("__name__") != "diffusers.hooks.hooks":
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells["function_reference"].cell_contents if "function_reference" in cells else None


def _plain(forward: Any) -> Any:
    """A hook that was put on a compiled model holds a compiled `forward`."""
    return forward.__wrapped__ if hasattr(forward, "_fatwood_cache") else forward


def _links_of(forward: Any) -> Iterator[Any]:
    """From the outermost hook inwards."""
    while link := _link_of(_plain(forward)):
        yield link
        forward = link.original_forward or link.forward


def _changes_weights(link: Any) -> bool:
    """The other hook of casting only changes a flag of PEFT's."""
    home = type(getattr(link.pre_forward, "__self__", None)).__module__
    return home == GROUPS or (home == CASTS and link.original_forward is None)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether a cast there and back gives each value again."""
    if not (wide.is_floating_point and narrow.is_floating_point):
        return False
    outer, inner = torch.finfo(wide), torch.finfo(narrow)
    return outer.eps <= inner.eps and outer.max >= inner.max and outer.tiny <= inner.tiny


def _only_casts(layer: nn.Module) -> bool:
    """Whether its hook leaves the weights as they were, and nothing sees them meanwhile but its operator."""
    link = _link_of(vars(layer).get("forward"))
    if not link or type(layer) not in PLAIN_LAYERS or getattr(layer, "max_norm", None) is not None:
        return False
    hook: Any = getattr(link.pre_forward, "__self__", None)
    inner = getattr(link.forward, "__func__", None)
    if type(hook).__module__ != CASTS or inner is not type(layer).forward or eager.has_hooks(layer):
        return False
    with eager.without_function_modes():
        return _holds(hook.compute_dtype, hook.storage_dtype) and all(
            weight.dtype is hook.storage_dtype and not (weight.requires_grad and torch.is_grad_enabled())
            for weight in layer.parameters()
        )


class Diffusers:
    def moves_weights(self, module: nn.Module) -> bool:
        return any(map(_changes_weights, _links_of(vars(module)["forward"]))) and not _only_casts(module)

    def stand_in_for(self, module: nn.Module) -> Function | None:
        return casting.call_with_casts if _only_casts(module) else None

    def around(self, forward: Any, call: Call) -> Function | None:
        """A hook that replaces the `forward` inside it calls that by itself."""
        link = _link_of(forward)
        if not link or link.original_forward or not any(map(_changes_weights, _links_of(forward))):
            return None

        def hooked(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = link.pre_forward(*forward.args, *args, **kwargs)
            return link.post_forward(*forward.args, call(_plain(link.forward), tuple(args), kwargs))

        return hooked


def register() -> None:
    offloading.libraries.update(accelerate=Accelerate(), diffusers=Diffusers())

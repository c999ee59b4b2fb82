"""One step of decoding, as it is recorded: transformers' own calls, on tensors that grow in place."""

from dataclasses import dataclass
from typing import Any

import torch

from fatwood._capture import scope
from fatwood._generation.choice import Choice
from fatwood._generation.growing import Growing
from fatwood._integrations.transformers.caches import GrowingLayer
from fatwood._integrations.transformers.states import State


@dataclass
class FirstStep:
    """The model has read the prompt already."""

    choice: Choice
    logits: torch.Tensor
    wanted: tuple[str, ...]


@dataclass
class LaterStep:
    choice: Choice
    model: Any
    kwargs: dict[str, Any]  # The model's. Those that gain a column at each step are `Growing`.
    layers: list[GrowingLayer]
    states: list[State]
    wanted: tuple[str, ...]  # The outputs: "logits", "scores", or the model's tuples of tensors.
    only_appends: bool  # Whether the model is known to leave the earlier columns of `kwargs` alone.


def choose_first(step: FirstStep) -> tuple[torch.Tensor, ...]:
    logits, scores = step.choice.choose(step.logits)
    return _copies({"logits": [logits], "scores": [scores]}, step.wanted)


def decode(step: LaterStep) -> tuple[torch.Tensor, ...]:
    model = step.model
    for part in (*step.layers, *step.states):
        part.begin_step()
    kwargs = {name: held.view() if isinstance(held, Growing) else held for name, held in step.kwargs.items()}
    # A GPU's step after the last must meet no bad index, and a model may lack its end and padding tokens.
    tokens = step.choice.tokens.view() * (step.choice.report[0] == 0)
    count = 1 if kwargs["use_cache"] else None
    inputs = model.prepare_inputs_for_generation(tokens, next_sequence_length=count, **kwargs)
    outputs = _forward(step, inputs)
    kwargs = model._update_model_kwargs_for_generation(
        outputs, kwargs, is_encoder_decoder=model.config.is_encoder_decoder
    )
    for part in (*step.layers, *step.states):
        part.end_step()
    for name in [*step.kwargs, *(name for name in kwargs if name not in step.kwargs)]:
        _keep(step, name, kwargs)
    has_drawn = bool(scope.thread.loop and scope.thread.loop.has_step_drawn())
    logits, scores = step.choice.choose(outputs.logits[:, -1], is_noise_spent=has_drawn)
    return _copies({**outputs, "logits": [logits], "scores": [scores]}, step.wanted)


def _forward(step: LaterStep, inputs: dict[str, Any]) -> Any:
    """With a dynamic cache, transformers reads the padding mask at each step, to see if it hides nothing.

    It does not for a cache that says it can be compiled.
    """
    for growing in step.layers:
        growing.layer.is_compileable = True
    try:
        return step.model(**inputs, return_dict=True)
    finally:
        for growing in step.layers:
            del growing.layer.is_compileable


def gains_a_column(old: Any, new: Any) -> bool:
    return (
        isinstance(old, torch.Tensor)
        and isinstance(new, torch.Tensor)
        and (new.dtype, new.device, new.dim()) == (old.dtype, old.device, old.dim())
        and old.dim() > 0
        and new.shape == (*old.shape[:-1], old.shape[-1] + 1)
    )


def _keep(step: LaterStep, name: str, kwargs: dict[str, Any]) -> None:
    held = step.kwargs.get(name)
    if name not in kwargs:
        del step.kwargs[name]
    elif isinstance(held, Growing) and gains_a_column(held.view(), kwargs[name]):
        if not step.only_appends:
            held.view().copy_(kwargs[name][..., :-1])
        held.append(kwargs[name][..., -1:])
    else:
        step.kwargs[name] = kwargs[name]


def _copies(outputs: dict[str, Any], wanted: tuple[str, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.clone() for name in wanted for tensor in outputs[name] if tensor is not None)

"""Exports a causal language model as a generator.

`generate` prepares its cache and processors as usual, and hands over to a loop that writes the file instead.
"""

import copy
import functools
import os
from typing import Any

import torch
from transformers import cache_utils
from transformers.generation import utils

from fatwood._generation.exported import SHORTEST, Step, refusal, write_step
from fatwood._generation.growing import Growing
from fatwood._integrations.transformers import caches
from fatwood._integrations.transformers.processors import NoRepeats, UnsuitableError
from fatwood._integrations.transformers.request import Request
from fatwood._options import Options
from fatwood._pytorch import unwrapped_module

# These act at a position that they learn when `generate` is called, which for a file is too early.
POSITIONAL_SETTINGS = (
    "min_new_tokens",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
)
KNOWN_ARGUMENTS = {"attention_mask", "position_ids", "logits_to_keep", "use_cache", *utils.ALL_CACHE_NAMES}


class _Layer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """Its keys and values are the file's state. It compares no lengths, since they are symbols."""

    def __init__(self, keys: Growing, values: Growing, window: int | None) -> None:
        super().__init__()
        self._parts, self._window = (keys, values), window
        self.is_initialized, self.is_sliding = True, window is not None

    def get_seq_length(self) -> int:
        return self._parts[0].length

    def get_mask_sizes(self, query_length: int) -> tuple[Any, Any]:
        """How many keys the queries may see, and the position of the first."""
        end = self.get_seq_length() + query_length
        visible = end if self._window is None else torch.sym_min(end, self._window - 1 + query_length)
        return visible, end - visible

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        length, first = self.get_mask_sizes(key_states.shape[2])
        if self._window is not None:  # This changes no valid position, and proves that it is in range.
            first = torch.sym_min(torch.sym_max(first, 0), self._parts[0].buffer.shape[2] - length)
        for part, piece in zip(self._parts, (key_states, value_states), strict=True):
            part.append(piece)
        return tuple(part.buffer.narrow(2, first, length) for part in self._parts)


def _cache_name(request: Request) -> str:
    for name in utils.ALL_CACHE_NAMES:
        if type(request.model_kwargs.get(name)) is cache_utils.DynamicCache:
            return str(name)
    raise UnsuitableError("has a kind of cache of its own")


def _predict(request: Request, tokens: torch.Tensor, count: int, state: list[Growing]) -> torch.Tensor:
    kwargs, name = dict(request.model_kwargs), _cache_name(request)
    cache = kwargs[name] = copy.copy(kwargs[name])
    cache.layers = [
        _Layer(keys, values, layer.sliding_window if layer.is_sliding else None)
        for layer, keys, values in zip(cache.layers, state[::2], state[1::2], strict=True)
    ]
    length = tokens.shape[1]
    kwargs.pop("attention_mask", None)  # Nothing is padded.
    if kwargs.get("position_ids") is not None:
        kwargs["position_ids"] = torch.arange(length - count, length, device=tokens.device)[None]
    inputs = request.model.prepare_inputs_for_generation(tokens.narrow(1, length - count, count), **kwargs)
    logits: torch.Tensor = request.model(**inputs, return_dict=True).logits[:, -1]
    return logits


def _empty_state(request: Request) -> list[torch.Tensor]:
    """The model reads the prompt, to show what each layer keeps."""
    model, kwargs = request.model, request.model_kwargs
    cache = kwargs[_cache_name(request)]
    if "attention_mask" in kwargs:  # Or the model may warn that the prompt looks like padding.
        kwargs = kwargs | {"attention_mask": torch.ones_like(request.prompt)}
    model(**model.prepare_inputs_for_generation(request.prompt, **kwargs))
    state = []
    for layer in cache.layers:
        plain = type(layer) in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
        if not (plain and caches.may_grow(layer)):
            raise UnsuitableError(f"has a {type(layer).__name__}, which is not full or sliding attention")
        if layer.get_seq_length() != request.prompt.shape[1]:
            raise UnsuitableError("caches more than its tokens")
        for part in (layer.keys, layer.values):
            state.append(part.new_zeros(*part.shape[:2], request.most_length, part.shape[3]))
    return state


def _require_plain(request: Request) -> None:
    config, kwargs = request.config, request.model_kwargs
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise UnsuitableError(f"uses {mode.replace('_', ' ')}")
    if len(request.prompt) > 1:
        raise UnsuitableError("returns several sequences")
    if not kwargs.get("use_cache"):
        raise UnsuitableError("has no cache")
    if any(isinstance(processor, NoRepeats) for processor in request.processors):
        raise UnsuitableError("bans repeated n-grams")
    for name in POSITIONAL_SETTINGS:
        if getattr(config, name, None) is not None:
            raise UnsuitableError(f"sets {name}")
    for name, value in kwargs.items():
        if isinstance(value, torch.Tensor) and (name not in KNOWN_ARGUMENTS or value.dim() != 2):
            raise UnsuitableError(f"takes {name} of shape {list(value.shape)} beside its tokens")


def _write(path: str | os.PathLike[str], options: Options, model: Any, /, *args: Any, **kwargs: Any) -> None:
    request = Request(model, *args, **kwargs)
    _require_plain(request)
    step = Step(
        model,
        functools.partial(_predict, request),
        _empty_state(request),
        request.processors,
        request.end_tokens,
        samples=bool(request.config.do_sample),
    )
    vocabulary = model.get_input_embeddings().weight.shape[0]
    write_step(step, path, request.most_length, vocabulary, request.prompt.device, options)


def write_generator(
    model: Any, path: str | os.PathLike[str], length: int, settings: dict[str, Any], options: Options
) -> None:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
        raise TypeError(
            f"a generator is made of a language model with `generate`, not {type(model).__name__}"
        )
    model = unwrapped_module(model)
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    if length < SHORTEST or (limit and length > limit):
        bounds = f"from {SHORTEST} to this model's {limit}" if limit else f"at least {SHORTEST}"
        raise ValueError(f"max_length must be {bounds}, and is {length}")
    if "max_new_tokens" in settings:
        raise TypeError("max_new_tokens is an argument of the loaded model's `generate`")
    if model.training:
        raise ValueError("the model is in training mode: call its `eval` first")
    prompt = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    fixed = {"max_length": length, "max_new_tokens": None, "use_cache": True, "cache_implementation": None}
    try:
        if model.config.is_encoder_decoder:
            raise UnsuitableError("has an encoder")
        model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            custom_generate=functools.partial(_write, path, options),
            **settings | fixed,
        )
    except UnsuitableError as error:
        raise refusal(error) from None

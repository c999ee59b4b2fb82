"""Greedy search and sampling: what `GenerationMixin._sample` does, around a loop that runs in C."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.generation import utils

from fatwood._capture.cache import CacheGroup
from fatwood._capture.loop import Loop
from fatwood._diagnostics.stats import totals
from fatwood._generation.choice import INVALID, Choice, Ending
from fatwood._generation.growing import Growing
from fatwood._generation.noise import Noise
from fatwood._integrations.transformers import caches, steps
from fatwood._integrations.transformers.request import Request

# The buffers get room for this many tokens at a time, or for a quarter of those that they hold.
LEAST_ROOM = 1024

OF_THE_CHOICE = ("logits", "scores")


def sample(group: CacheGroup, request: Request) -> Any:
    generation = _Generation(group, request)
    with getattr(request.model, "_optimize_model_for_decode", contextlib.nullcontext)():
        generation.decode()
    if request.streamer is not None:
        request.streamer.end()
    return generation.result()


class _Generation:
    """Making one reads the prompt and chooses the first token."""

    def __init__(self, group: CacheGroup, request: Request) -> None:
        self._group, self._request = group, request
        model, kwargs = request.model, request.model_kwargs
        self._has_encoder = bool(model.config.is_encoder_decoder)
        outputs = model._prefill(
            request.prompt, request.config, kwargs, is_first_iteration=not request.config.is_assistant
        )
        before = dict(kwargs)
        self._kwargs = model._update_model_kwargs_for_generation(
            outputs, kwargs, is_encoder_decoder=self._has_encoder
        )
        self._growing = [
            name for name, new in self._kwargs.items() if steps.gains_a_column(before.get(name), new)
        ]

        # Each output's entry for each step. Those of the model are tuples, which are as long as the prompt's.
        self._outputs: dict[str, list[Any]] = {name: [] for name in OF_THE_CHOICE if request.wants(name)}
        self._choose_first(outputs.logits[:, -1])
        for name in self._wanted_of_the_model():
            self._outputs[name] = [outputs.get(name)]

    def _wanted_of_the_model(self) -> list[str]:
        names = {"attentions": ["attentions"], "hidden_states": ["hidden_states"]}
        if self._has_encoder:
            names = {
                "attentions": ["decoder_attentions", "cross_attentions"],
                "hidden_states": ["decoder_hidden_states"],
            }
        return [name for output, fields in names.items() if self._request.wants(output) for name in fields]

    def _choose_first(self, logits: torch.Tensor) -> None:
        request, prompt = self._request, self._request.prompt
        self._noise = noise = None
        if request.config.do_sample:
            self._noise = Noise(logits.shape, prompt.device)
            noise = self._noise.tensor
            totals.library_calls["aten.exponential_.default"] = 1
        ending = None
        if request.end_tokens is not None:
            is_open = torch.ones(len(prompt), dtype=torch.bool, device=prompt.device)
            ending = Ending(request.end_tokens, request.padding.to(prompt.device, copy=True), is_open)
        report = torch.empty(1 + len(prompt), dtype=torch.int64, device=prompt.device)
        self._choice = Choice(Growing(prompt.long(), 1, 1), report, request.processors, noise, ending)
        self._loop = Loop(
            report,
            None if noise is None else noise.exponential_,
            None if request.streamer is None else self._stream,
        )
        first = steps.FirstStep(self._choice, logits, tuple(self._outputs))
        cache = self._group.loop_cache(request.model, ("first", request.kind))
        self._collect(list(self._loop.run_once(cache, steps.choose_first, first)))

    def _stream(self, report: torch.Tensor) -> None:
        if not int(report[0]) & INVALID:
            self._request.streamer.put(report[1:])

    def _widths(self) -> dict[str, int]:
        """How many tensors a step gives for each output."""
        return {
            name: 1 if name in OF_THE_CHOICE else len(entries[0] or ())
            for name, entries in self._outputs.items()
        }

    def _collect(self, tensors: list[torch.Tensor]) -> None:
        widths = self._widths()
        stride, start = sum(widths.values()), 0
        for name, width in widths.items():
            columns = [tensors[start + n :: stride] for n in range(width)]
            self._outputs[name] += columns[0] if name in OF_THE_CHOICE else zip(*columns, strict=True)
            start += width

    @property
    def _cache(self) -> Any:
        return next((self._kwargs[name] for name in utils.ALL_CACHE_NAMES if name in self._kwargs), None)

    def decode(self) -> None:
        loop, request = self._loop, self._request
        while not loop.status and (left := request.most_length - self._choice.tokens.length) > 0:
            room = min(left, max(LEAST_ROOM, self._choice.tokens.length // 4))
            with self._growing_state(room) as step:
                layers = frozenset(map(type, caches.layers_of(self._cache)))
                cache = self._group.loop_cache(request.model, (request.kind, layers, *self._growing))
                self._collect(loop.run(cache, steps.decode, step, room, self._expendable(step, room)))
        if loop.status & INVALID:
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")

    @property
    def _shows_cache(self) -> bool:
        return bool(
            self._request.config.return_dict_in_generate or getattr(self._cache, "_is_user_defined", False)
        )

    @contextlib.contextmanager
    def _growing_state(self, room: int) -> Iterator[steps.LaterStep]:
        model, cache = self._request.model, self._cache
        self._choice.tokens = Growing(self._choice.tokens.view(), 1, room)
        step = steps.LaterStep(
            self._choice,
            model,
            self._kwargs | {name: Growing(self._kwargs[name], -1, room) for name in self._growing},
            [],
            tuple(name for name, width in self._widths().items() if width),
            only_appends=type(model)._update_model_kwargs_for_generation
            is GenerationMixin._update_model_kwargs_for_generation,
        )
        try:
            if not getattr(cache, "offloading", False):
                step.layers += (
                    caches.GrowingLayer(x, room) for x in caches.layers_of(cache) if caches.may_grow(x)
                )
            yield step
        finally:
            self._growing = [name for name, held in step.kwargs.items() if isinstance(held, Growing)]
            self._kwargs = step.kwargs | {name: step.kwargs[name].view() for name in self._growing}
            for layer in step.layers:
                layer.release(copies=self._shows_cache)
            if self._loop.has_overrun:
                self._take_back_overrun()

    def _expendable(self, step: steps.LaterStep, room: int) -> list[torch.Tensor]:
        """What one step too many may write to, since that is never seen or can be taken back."""
        layers = caches.layers_of(self._cache)
        limits = [layer.max_cache_len for layer in layers if caches.is_static(layer)]
        limits.append(
            getattr(self._request.model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        )
        if any(self._choice.tokens.length + room - 1 > limit for limit in limits if limit):
            return []  # That step could meet a bad index.
        held = [
            *step.kwargs.values(),
            *(part for layer in step.layers for part in (layer.keys, layer.values)),
        ]
        tensors = self._choice.written() + [part.buffer for part in held if isinstance(part, Growing)]
        for layer in layers:
            tensors += caches.tensors_of(layer) if caches.is_static(layer) or not self._shows_cache else []
        return tensors

    def _take_back_overrun(self) -> None:
        self._loop.has_overrun = False
        for layer in filter(caches.is_static, caches.layers_of(self._cache)):
            caches.take_back_last_token(layer)
        if self._noise and self._noise.tensor.is_cuda:
            self._noise.take_back_last(self._loop.steps + 1)

    def result(self) -> Any:
        request = self._request
        sequences = self._choice.tokens.view().clone(memory_format=torch.contiguous_format)
        if not request.config.return_dict_in_generate:
            return sequences
        fields: dict[str, Any] = {"sequences": sequences}
        for name, entries in self._outputs.items():  # An output that the model lacks is alike at each step.
            fields[name] = tuple(entries) if self._widths()[name] else (entries[0],) * self._loop.steps
        kind = utils.GenerateEncoderDecoderOutput if self._has_encoder else utils.GenerateDecoderOnlyOutput
        for output in ("attentions", "hidden_states") if self._has_encoder else ():
            if request.wants(output):
                fields[f"encoder_{output}"] = self._kwargs["encoder_outputs"].get(output)
        name = next(field.name for field in dataclasses.fields(kind) if field.name in utils.ALL_CACHE_NAMES)
        return kind(**fields, **{name: self._cache})

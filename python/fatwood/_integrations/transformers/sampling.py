"""Greedy search and sampling: what `GenerationMixin._sample` does, around a loop that runs in C."""

import contextlib
import dataclasses
import itertools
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
from fatwood._generation.noise import Noise, position_of
from fatwood._integrations.transformers import caches, states, steps
from fatwood._integrations.transformers.request import Request
from fatwood._pytorch import eager, mark_varying
from fatwood._system.threads import other_threads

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


def _last_size(value: Any) -> int | None:
    return value.shape[-1] if type(value) is torch.Tensor and value.dim() == 2 else None


class _Generation:
    """Making one reads the prompt and chooses the first token."""

    def __init__(self, group: CacheGroup, request: Request) -> None:
        self._group, self._request = group, request
        self._streamed, self._streamer_draws = 0, False
        model, kwargs = request.model, request.model_kwargs
        self._has_encoder = bool(model.config.is_encoder_decoder)
        position = position_of(request.prompt.device)
        outputs = model._prefill(
            request.prompt, request.config, kwargs, is_first_iteration=not request.config.is_assistant
        )
        # With other threads about, a generator that has moved on tells nothing by itself.
        model_draws = position != position_of(request.prompt.device) and (
            model.training or not other_threads()
        )
        before = dict(kwargs)
        self._kwargs = model._update_model_kwargs_for_generation(
            outputs, kwargs, is_encoder_decoder=self._has_encoder
        )
        self._growing = [
            name for name, new in self._kwargs.items() if steps.gains_a_column(before.get(name), new)
        ]
        for name, value in self._kwargs.items():
            if name not in self._growing and _last_size(value) == request.most_length:
                # It has a column for each position to come, so the next request will change its size.
                self._kwargs[name] = value.view_as(value)
                mark_varying(self._kwargs[name], -1)

        # Each output's entry for each step. Those of the model are tuples, which are as long as the prompt's.
        self._outputs: dict[str, list[Any]] = {name: [] for name in OF_THE_CHOICE if request.wants(name)}
        self._choose_first(outputs.logits[:, -1], model_draws=model_draws)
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

    def _choose_first(self, logits: torch.Tensor, *, model_draws: bool) -> None:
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
        self._choice = Choice(
            Growing(prompt.long(), 1, 1), report, request.processors, noise, ending, model_draws
        )
        self._loop = Loop(
            report,
            None if noise is None or model_draws else noise.exponential_,
            None if request.streamer is None else self._stream,
            may_meddle=request.may_meddle,
        )
        first = steps.FirstStep(self._choice, logits, tuple(self._outputs))
        # A greedy choice is a few small operators, once for a prompt, and would never repay its recordings.
        # Sampling needs its plan, since without one each filter sorts the vocabulary.
        cache = self._group.loop_cache(request.model, ("first", request.kind)) if self._noise else None
        self._collect(list(self._loop.run_once(cache, steps.choose_first, first)), 1)

    def _stream(self, report: torch.Tensor, is_ahead: bool) -> bool:
        request, drew = self._request, self._streamer_draws
        if int(report[0]) & INVALID:
            return False
        if not request.may_meddle:
            request.streamer.put(report[1:])
            return False
        # The next step may have drawn already, but in eager the streamer's numbers come before its noise.
        self._streamed += 1
        noise = self._noise if is_ahead else None
        with noise.before_last(self._streamed + 1) if noise else contextlib.nullcontext():
            position = position_of(request.prompt.device)
            try:
                request.streamer.put(report[1:])
            finally:
                self._streamer_draws |= position != position_of(request.prompt.device)
        return self._streamer_draws != drew or request.has_changed()

    def _patterns(self) -> dict[str, list[bool]]:
        """For each output, which parts of a step's entry are tensors. The others are None."""
        return {
            name: [True] if name in OF_THE_CHOICE else [part is not None for part in entries[0] or ()]
            for name, entries in self._outputs.items()
        }

    def _collect(self, tensors: list[torch.Tensor], count: int) -> None:
        """Those of `count` steps."""
        patterns = self._patterns()
        stride, starts = sum(map(sum, patterns.values())), itertools.count()
        for name, pattern in patterns.items():
            columns = [
                tensors[next(starts) :: stride] if is_tensor else [None] * count for is_tensor in pattern
            ]
            entries = self._outputs[name]
            if name in OF_THE_CHOICE:
                entries += columns[0]
            else:  # An output that the model lacks is alike at each step.
                entries += zip(*columns, strict=True) if columns else entries[:1] * count

    @property
    def _cache(self) -> Any:
        return caches.among(self._kwargs)

    def _tokens_left(self) -> int:
        request = self._request
        if request.may_meddle and request.has_changed():
            request.translate()
            self._choice.processors = request.processors
            if self._choice.ending and request.end_tokens is not None:
                self._choice.ending.tokens = request.end_tokens
        return request.most_length - self._choice.tokens.length

    def decode(self) -> None:
        try:
            self._decode()
        except Exception:
            if self._noise:
                with contextlib.suppress(RuntimeError):  # The device may be out of memory, or unusable.
                    self._noise.take_back_unused(self._loop.steps - bool(self._loop.status & INVALID))
            raise

    def _decode(self) -> None:
        loop, request = self._loop, self._request
        while not loop.status and (left := self._tokens_left()) > 0:
            room = min(left, max(LEAST_ROOM, self._choice.tokens.length // 4))
            with self._growing_state(room) as step:
                layers = frozenset(map(type, caches.layers_of(self._cache)))
                hooks = eager.count_forward_hooks(request.model)  # One may rule out a recording.
                cache = self._group.loop_cache(request.model, (request.kind, layers, hooks, *self._growing))
                before = loop.steps
                outputs = loop.run(cache, steps.decode, step, room, self._expendable(step, room))
                self._collect(outputs, loop.steps - before)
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
            [],
            tuple(name for name, pattern in self._patterns().items() if any(pattern)),
            only_appends=type(model)._update_model_kwargs_for_generation
            is GenerationMixin._update_model_kwargs_for_generation,
        )
        try:
            if not getattr(cache, "offloading", False):
                step.layers += (
                    # The last token has no keys yet, and the buffers should all have one length.
                    caches.GrowingLayer(x, room + 1)
                    for x in caches.layers_of(cache)
                    if caches.may_grow(x)
                )
                step.states += states.of_cache(cache, room, is_watched=self._request.may_meddle)
            yield step
        finally:
            self._growing = [name for name, held in step.kwargs.items() if isinstance(held, Growing)]
            self._kwargs = step.kwargs | {name: step.kwargs[name].view() for name in self._growing}
            for part in (*step.layers, *step.states):
                part.release(copies=self._shows_cache)
            if self._loop.has_overrun:
                self._take_back_overrun()

    def _expendable(self, step: steps.LaterStep, room: int) -> list[torch.Tensor]:
        """What one step too many may write to, since that is never seen or can be taken back."""
        if self._streamer_draws and self._noise:
            return []  # Its numbers must come before the next step's.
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
        is_needed_later = self._shows_cache or self._request.may_meddle
        for layer in layers:
            tensors += caches.tensors_of(layer) if caches.is_static(layer) or not is_needed_later else []
        return tensors + [x for state in step.states for x in state.written() if not is_needed_later]

    def _take_back_overrun(self) -> None:
        self._loop.has_overrun = False
        self._choice.report.zero_()  # The next step reads it.
        for layer in filter(caches.is_static, caches.layers_of(self._cache)):
            caches.take_back_last_token(layer)
        if (ending := self._choice.ending) and not self._loop.status:
            reply = self._choice.tokens.view()[:, self._request.prompt.shape[1] :]
            ending.is_open.copy_(~torch.isin(reply, ending.tokens).any(1))
        if self._noise and not self._streamer_draws:  # Or else that has been done for the streamer.
            self._noise.take_back_last(self._loop.steps + 1)

    def result(self) -> Any:
        request = self._request
        sequences = self._choice.tokens.view().clone(memory_format=torch.contiguous_format)
        if not request.config.return_dict_in_generate:
            return sequences
        fields: dict[str, Any] = {name: tuple(entries) for name, entries in self._outputs.items()}
        kind = utils.GenerateEncoderDecoderOutput if self._has_encoder else utils.GenerateDecoderOnlyOutput
        for output in ("attentions", "hidden_states") if self._has_encoder else ():
            if request.wants(output):
                fields[f"encoder_{output}"] = self._kwargs["encoder_outputs"].get(output)
        name = next(field.name for field in dataclasses.fields(kind) if field.name in utils.ALL_CACHE_NAMES)
        return kind(sequences=sequences, **fields, **{name: self._cache})

"""What `generate` asks of its loop, put in a form that one recording can serve for many calls."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.generation import utils

from fatwood._generation import filters, noise
from fatwood._generation.choice import Processor

# The loop follows the private methods of `GenerationMixin` as they have been since it could defer its stop
# check.
IS_RECENT = hasattr(utils, "DeferredStopCheck")

# These are recorded as they are. They keep no state, and read no value from a tensor.
PLAIN_PROCESSORS = frozenset(
    """
    ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor LogitNormalization
    SuppressTokensAtBeginLogitsProcessor SuppressTokensLogitsProcessor
    """.split()
)

# So are these, but with that attribute in a tensor, so that a new value needs no new plan.
SCALING_PROCESSORS = {"TemperatureLogitsWarper": "temperature", "RepetitionPenaltyLogitsProcessor": "penalty"}

# These would sort. Each has a filter, which takes those attributes, the first in a tensor.
FILTERS = {
    "TopKLogitsWarper": (filters.keep_top_k, ("top_k", "filter_value")),
    "TopPLogitsWarper": (filters.keep_top_p, ("top_p", "min_tokens_to_keep", "filter_value")),
    "MinPLogitsWarper": (filters.keep_min_p, ("min_p", "min_tokens_to_keep", "filter_value")),
}


class UnsuitableError(Exception):
    """Why transformers' own loop must run. The text follows the word "it"."""


@dataclass(frozen=True)
class _Filter:
    function: Any
    limit: torch.Tensor = field(compare=False)
    settings: tuple[Any, ...]

    def __call__(self, _tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        filtered: torch.Tensor = self.function(scores, self.limit, *self.settings)
        return filtered


@dataclass
class _LeastLength:
    """transformers compares the lengths in Python, which would take a recording for each outcome."""

    ends: torch.Tensor
    length: torch.Tensor

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        is_end = (torch.arange(scores.shape[1], device=scores.device)[:, None] == self.ends).any(1)
        return scores.masked_fill(is_end & (self.length > tokens.shape[1]), -math.inf)


def _name_in_transformers(value: object, method: str = "__call__") -> str | None:
    """A subclass may do anything, and so may a class whose method has been replaced."""
    kind = type(value)
    home = getattr(getattr(kind, method, None), "__globals__", {}).get("__name__")
    return kind.__name__ if home == kind.__module__ and home.startswith("transformers.generation.") else None


def _translated(processor: Any, device: torch.device) -> Processor:
    name = _name_in_transformers(processor)
    if name in FILTERS:
        function, attributes = FILTERS[name]
        limit, *settings = (getattr(processor, attribute) for attribute in attributes)
        return _Filter(function, torch.full((), limit, dtype=torch.float64, device=device), tuple(settings))
    if name in ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"):
        lengths = ("min_length", "prompt_length_to_skip", "min_new_tokens")
        least = sum(getattr(processor, attribute, 0) for attribute in lengths)
        return _LeastLength(processor.eos_token_id.to(device).flatten(), torch.full((), least, device=device))
    if name not in PLAIN_PROCESSORS and name not in SCALING_PROCESSORS:
        raise UnsuitableError(f"uses the processor {type(processor).__name__}")
    own = copy.copy(processor)
    if attribute := SCALING_PROCESSORS.get(name):
        setattr(own, attribute, torch.full((), getattr(own, attribute), dtype=torch.float32, device=device))
    return own  # type: ignore[no-any-return]


class Request:
    """It takes the arguments of `GenerationMixin._sample`, and may raise `UnsuitableError`."""

    def __init__(
        self,
        model: Any,
        /,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> None:
        self.model, self.prompt, self.config = model, input_ids, generation_config
        self.streamer, self.model_kwargs = streamer, model_kwargs
        device = input_ids.device
        if not IS_RECENT:
            raise UnsuitableError(f"is that of transformers {transformers.__version__}, which is too old")
        if synced_gpus:
            raise UnsuitableError("keeps in step with other processes")
        if not model_kwargs.get("use_cache"):
            raise UnsuitableError("has no cache")
        if input_ids.dim() != 2 or device.type not in ("cpu", "cuda"):
            raise UnsuitableError(f"has tokens of {input_ids.dim()} dimensions on {device.type}")
        if generation_config.do_sample and not noise.follows_multinomial(device, torch.multinomial):
            raise UnsuitableError("samples with a `torch.multinomial` that Fatwood does not know")
        self._given = logits_processor, stopping_criteria
        for given in self._given:
            if not _name_in_transformers(given):
                raise UnsuitableError(f"uses a {type(given).__name__}")
        self.translate()

    @property
    def may_meddle(self) -> bool:
        """Whether there is a streamer that could change the model or the processors."""
        return self.streamer is not None and not _name_in_transformers(self.streamer, "put")

    def _attributes(self) -> list[Any]:
        return [value for given in self._given for item in given for value in vars(item).values()]

    def has_changed(self) -> bool:
        """Since it was last translated."""
        return list(map(id, self._attributes())) != list(map(id, self._translated_from))

    def translate(self) -> None:
        processors, criteria = self._given
        self.processors = [_translated(processor, self.prompt.device) for processor in processors]
        self._read_criteria(criteria, self.prompt.device)
        self._translated_from = self._attributes()

    def _read_criteria(self, criteria: Any, device: torch.device) -> None:
        lengths, ends = [], []
        for criterion in criteria:
            if _name_in_transformers(criterion) == "MaxLengthCriteria":
                lengths.append(criterion.max_length)
            elif _name_in_transformers(criterion) == "EosTokenCriteria":
                ends.append(criterion.eos_token_id.to(device).flatten())
            else:
                raise UnsuitableError(f"uses the stopping criterion {type(criterion).__name__}")
        self.padding = self.config._pad_token_tensor
        if not lengths or (ends and self.padding is None):
            raise UnsuitableError("has no greatest length, or no padding token")
        self.most_length: int = min(lengths)
        self.end_tokens = torch.cat(ends) if ends else None

    def wants(self, output: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{output}"))

    @property
    def kind(self) -> tuple[Any, ...]:
        """Requests of different kinds can never share a recording."""
        return (
            *(
                processor if isinstance(processor, _Filter) else type(processor)
                for processor in self.processors
            ),
            *map(self.wants, ("scores", "logits", "attentions", "hidden_states")),
            bool(self.config.do_sample),
            self.end_tokens is None,
            len(self.prompt) == 1,
        )

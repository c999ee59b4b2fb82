"""transformers' processors of scores, in forms for which one recording serves every step and value."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from fatwood._generation import filters
from fatwood._generation.choice import Processor
from fatwood._pytorch import mark_varying

# These are recorded as they are. They keep no state, and read no value from a tensor.
PLAIN_PROCESSORS = ("InfNanRemoveLogitsProcessor", "LogitNormalization", "SuppressTokensLogitsProcessor")

# So are these, but with that attribute in a tensor, so that a new value needs no new plan.
SCALING_PROCESSORS = {"TemperatureLogitsWarper": "temperature", "RepetitionPenaltyLogitsProcessor": "penalty"}

# These would sort. Each has a filter, which takes those attributes, the first in a tensor.
FILTERS = {
    "TopKLogitsWarper": (filters.keep_top_k, ("top_k", "filter_value")),
    "TopPLogitsWarper": (filters.keep_top_p, ("top_p", "min_tokens_to_keep", "filter_value")),
    "MinPLogitsWarper": (filters.keep_min_p, ("min_p", "min_tokens_to_keep", "filter_value")),
}

# These act at one length of the text. Each has its tokens, that length, and whether it forces or bans them.
AT_ONE_LENGTH: dict[str, Callable[[Any], tuple[Any, int, bool]]] = {
    "ForcedBOSTokenLogitsProcessor": lambda given: (given.bos_token_id, 1, True),
    "ForcedEOSTokenLogitsProcessor": lambda given: (given.eos_token_id, given.max_length - 1, True),
    "SuppressTokensAtBeginLogitsProcessor": lambda given: (
        given.begin_suppress_tokens,
        given.begin_index,
        False,
    ),
}

NO_TOKEN, NO_NGRAM = -(2**40), -(2**41)  # What pads a text at its start, and a table of n-grams at its end.


class UnsuitableError(Exception):
    """Why transformers' own loop must run. The text follows the word "it"."""


@dataclass(frozen=True)
class Filter:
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
        return scores.masked_fill(_is_among(self.ends, scores) & (self.length > tokens.shape[1]), -math.inf)


@dataclass
class _AtOneLength:
    """Likewise."""

    listed: torch.Tensor
    length: torch.Tensor
    forces: bool

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        is_due = self.length == tokens.shape[1]
        if not self.forces:
            return scores.masked_fill(is_due & _is_among(self.listed, scores), -math.inf)
        # A token that the vocabulary lacks is an error only when it is due.
        forced = scores.new_full(scores.shape[1:], -math.inf).index_fill(0, self.listed * is_due, 0)
        return forced.where(is_due, scores)


@dataclass
class NoRepeats:
    """Bans each token that would complete one of some n-grams. By default those are the text's own."""

    size: int
    ngrams: torch.Tensor | None = None  # [prompts, count, size]

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        (rows, length), vocabulary = tokens.shape, scores.shape[1]
        padded = torch.nn.functional.pad(tokens, (self.size - 1, 0), value=NO_TOKEN)
        if self.ngrams is None:
            ngrams = padded.unfold(1, self.size, 1)
        else:
            ngrams = self.ngrams.repeat_interleave(rows // self.ngrams.shape[0], 0)
        last = ngrams[..., -1]
        is_banned = (ngrams[..., :-1] == padded[:, None, length:]).all(-1) & (last != NO_NGRAM)
        places = last.clamp(max=vocabulary).where(is_banned, vocabulary)
        banned = scores.new_zeros(rows, vocabulary + 1, dtype=torch.bool).scatter(1, places, True)
        return scores.masked_fill(banned[:, :vocabulary], -math.inf)


def _is_among(listed: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """For each token of the vocabulary."""
    return (torch.arange(scores.shape[1], device=scores.device)[:, None] == listed).any(1)


def _table_of(
    ngrams: list[dict[tuple[int, ...], list[int]]], size: int, device: torch.device
) -> torch.Tensor:
    """To a recording its length is a symbol, which must be at least 2."""
    rows = [[(*start, last) for start, lasts in row.items() for last in lasts] for row in ngrams]
    count = max(2, *map(len, rows))
    table = torch.tensor([row + [(NO_NGRAM,) * size] * (count - len(row)) for row in rows], device=device)
    mark_varying(table, 1)
    return table


def name_in_transformers(value: object, method: str = "__call__") -> str | None:
    """A subclass may do anything, and so may a class whose method has been replaced."""
    kind = type(value)
    home = getattr(getattr(kind, method, None), "__globals__", {}).get("__name__")
    return kind.__name__ if home == kind.__module__ and home.startswith("transformers.generation.") else None


def translated(processor: Any, device: torch.device) -> Processor:
    name = name_in_transformers(processor)
    if name in FILTERS:
        function, attributes = FILTERS[name]
        limit, *settings = (getattr(processor, attribute) for attribute in attributes)
        return Filter(function, torch.full((), limit, dtype=torch.float64, device=device), tuple(settings))
    if name in ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"):
        lengths = ("min_length", "prompt_length_to_skip", "min_new_tokens")
        least = sum(getattr(processor, attribute, 0) for attribute in lengths)
        return _LeastLength(processor.eos_token_id.to(device).flatten(), torch.full((), least, device=device))
    if name in AT_ONE_LENGTH:
        listed, length, forces = AT_ONE_LENGTH[name](processor)
        listed = torch.as_tensor(listed, device=device).flatten()
        return _AtOneLength(listed, torch.full((), length, device=device), forces)
    if name == "NoRepeatNGramLogitsProcessor":
        return NoRepeats(processor.ngram_size)
    if name == "EncoderNoRepeatNGramLogitsProcessor":
        return NoRepeats(
            processor.ngram_size, _table_of(processor.generated_ngrams, processor.ngram_size, device)
        )
    if name not in PLAIN_PROCESSORS and name not in SCALING_PROCESSORS:
        raise UnsuitableError(f"uses the processor {type(processor).__name__}")
    own = copy.copy(processor)
    if attribute := SCALING_PROCESSORS.get(name):
        setattr(own, attribute, torch.full((), getattr(own, attribute), dtype=torch.float32, device=device))
    return own  # type: ignore[no-any-return]

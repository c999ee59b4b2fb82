"""A step of decoding as a module to export, with the inputs that docs/format.md asks of a generator.

One graph reads any number of new tokens and chooses the next, so it serves for the prompt and for each later
token. src/artifact/generate.c runs it.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fatwood import _core, _pytorch
from fatwood._export.write import flat_program, write_program
from fatwood._generation.choice import Choice, Ending, Processor
from fatwood._generation.growing import Growing
from fatwood._options import Options
from fatwood._pytorch import exported

EXAMPLE_COUNT = 5
SHORTEST = 16  # Of the longest sequence. Tracing needs room for sizes that are not special.


class Resumed(Growing):
    """It goes on in a buffer that has `length` already."""

    def __init__(self, buffer: torch.Tensor, dim: int, length: int) -> None:
        self.buffer, self.dim, self.length = buffer, dim, length


# From all tokens so far, how many of them are new, and the cache, to the logits of the next: [1, vocabulary].
Predictor = Callable[[torch.Tensor, int, list[Growing]], torch.Tensor]


def _mixed(x: torch.Tensor) -> torch.Tensor:
    """The finalizer of SplitMix64. PyTorch has only signed integers, so each shift is masked."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ ((x >> shift) & ((1 << 64 - shift) - 1))) * (factor - (1 << 64))
    return x


def exponential_noise(seed: torch.Tensor, position: int, width: int) -> torch.Tensor:
    """A function of the seed and the position, so that a step needs nothing from the host."""
    counters = torch.arange(width, device=seed.device) + position * width
    bits = _mixed(_mixed(seed) + counters * (0x9E3779B97F4A7C15 - (1 << 64)))
    uniform = (((bits >> 41) & ((1 << 23) - 1)).float() + 0.5) * 2.0**-23  # Never 0 or 1.
    return -uniform.log()[None]


class Step(torch.nn.Module):
    """`model` holds the weights that `predict` uses. Each tensor of `cache` grows along its dimension 2."""

    def __init__(
        self,
        model: torch.nn.Module,
        predict: Predictor,
        cache: list[torch.Tensor],
        processors: list[Processor],
        end_tokens: torch.Tensor | None,
        *,
        samples: bool,
    ) -> None:
        super().__init__()
        self.model, self.predict, self.processors = model, predict, processors
        self.end_tokens, self.samples = end_tokens, samples
        self.cache_names = [f"cache{n}" for n in range(len(cache))]
        for name, tensor in zip(self.cache_names, cache, strict=True):
            self.register_buffer(name, tensor)

    def forward(
        self,
        tokens: torch.Tensor,
        report: torch.Tensor,
        seed: torch.Tensor,
        position: torch.Tensor,
        count: torch.Tensor,
        vocabulary: torch.Tensor,  # Its size is for the loader.
    ) -> tuple[()]:
        new = count.shape[0]
        # The bound changes no valid length. It proves to the loader that views of the cache are in range,
        # or they would be clamped, and so copied at each step.
        end: Any = torch.sym_min(position.shape[0] - 1 + new, tokens.shape[0] - 1)
        sequence = Resumed(tokens[None], 1, end)
        cache: list[Growing] = [Resumed(getattr(self, name), 2, end - new) for name in self.cache_names]
        logits = self.predict(sequence.view(), new, cache)
        noise = exponential_noise(seed, sequence.length, logits.shape[1]) if self.samples else None
        ending = None
        if self.end_tokens is not None:  # The loop ends with its only row, so that is never padded.
            ending = Ending(self.end_tokens, seed.new_zeros(()), seed.new_ones(1, dtype=torch.bool))
        Choice(sequence, report, self.processors, noise, ending).choose(logits)
        return ()


def refusal(reason: object) -> _core.UnsupportedError:
    return _core.UnsupportedError(f"the model cannot be exported as a generator, since it {reason}")


def _require_any_lengths(program: exported.FlatProgram, length: int) -> None:
    """Tracing follows only one side of a branch on a length. Such a model is refused now, and not midway."""
    symbols = [_pytorch.expression(symbol) for symbol in program.symbols]
    if len(symbols) != 2:
        raise refusal("fixes the number of its tokens")
    # PyTorch never traces a size of 1 apart, though it may note that the strides it compared would then tie.
    lone = dict.fromkeys(symbols, 1)
    program.relations = [
        relation if relation.subs(lone) else relation | (sum(symbols) <= 2) for relation in program.relations
    ]
    for position, count in ((1, 2), (1, length - 1), (2, 1), (length // 2, 2), (length - 1, 1)):
        values = dict(zip(symbols, (position, count), strict=True))
        if not all(relation.subs(values) for relation in program.relations):
            raise refusal(
                f"takes another path for {count} tokens at position {position}, "
                "which a smaller max_length may avoid"
            )


def write_step(
    step: Step,
    path: str | os.PathLike[str],
    length: int,
    vocabulary: int,
    device: torch.device,
    options: Options,
) -> None:
    """`length` is the most tokens in a sequence, and the cache has room for as many."""
    numbers = [torch.zeros(size, dtype=torch.int64, device=device) for size in (length, 2, 1)]
    sizes = [
        torch.zeros(size, 0, dtype=torch.bool, device=device)
        for size in (length // 2, EXAMPLE_COUNT, vocabulary)
    ]
    varies = {0: torch.export.Dim.AUTO}
    shapes = (None, None, None, varies, varies, None)
    try:
        program = flat_program(step, (*numbers, *sizes), None, shapes)
    except GuardOnDataDependentSymNode as error:
        raise refusal("branches on the value of a tensor") from error
    _require_any_lengths(program, length)
    write_program(program, path, options)

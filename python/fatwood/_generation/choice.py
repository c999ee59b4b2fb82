"""The part of a decoding step that follows the model: it chooses each row's token, and checks for the end."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fatwood._generation.growing import Growing

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # Of the tokens so far, and the scores.

FINISHED, INVALID = 1, 2  # In the first element of a report. The others are the new tokens.


@dataclass
class Ending:
    tokens: torch.Tensor  # Any of them ends a row.
    padding: torch.Tensor  # What a row gets after that.
    is_open: torch.Tensor  # For each row.


@dataclass
class Choice:
    tokens: Growing
    report: torch.Tensor
    processors: list[Processor]
    noise: torch.Tensor | None  # Only for sampling.
    ending: Ending | None
    draws: bool = False  # Whether it fills the noise itself, since that must follow the model's own draws.

    def choose(
        self, logits: torch.Tensor, *, is_noise_spent: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the logits in float32, and the scores that the processors have made of them."""
        scores = logits = logits.to(self.report.device, torch.float32)
        for processor in self.processors:
            scores = processor(self.tokens.view(), scores)
        status = self.report.new_zeros(1)
        if self.noise is None:
            tokens = scores.argmax(1)
        else:
            chances = scores.softmax(1)
            noise = self.noise.exponential_() if self.draws or is_noise_spent else self.noise
            tokens = (chances / noise).argmax(1)
            status = (
                status + INVALID * chances[:, 0].isnan().any()
            )  # A softmax is NaN throughout, or nowhere.
        if ending := self.ending:
            tokens = torch.where(ending.is_open, tokens, ending.padding)
            ending.is_open &= (tokens[:, None] != ending.tokens).all(1)
            status = status + FINISHED * ~ending.is_open.any()
        self.tokens.append(tokens[:, None])
        self.report.copy_(torch.cat([status, tokens]))
        return logits, scores

    def written(self) -> list[torch.Tensor]:
        return [self.tokens.buffer, self.report, *([self.ending.is_open] if self.ending else [])]

"""The filters of sampling, on float32 scores of [rows, vocabulary]. Each puts `fill` for the tokens it drops.

They give what transformers' processors of the same names do. Those sort each row, where these only find its
cutoff: the last token that is kept, going from the best one down. Of two that tie, the later one comes first,
as in the reverse of a stable sort. ATen's sort is stable on CUDA. On the CPU it is not, so there top-p keeps
as many of the tokens that tie at the cutoff as transformers does, but perhaps other ones.

Each takes its `k` or `p` as a float64 tensor with no dimensions, so that a new value needs no new plan.
"""

from __future__ import annotations

import torch


# Compiled, it is the routine of src/graph/routines/cutoff.c, which says what it means. The schema's `int`,
# unlike an inferred one, is never symbolic.
@torch.library.custom_op(
    "fatwood::cutoff",
    mutates_args=(),
    schema="(Tensor scores, int count, float mass, Tensor? limit) -> Tensor",
)
def _cutoff(scores: torch.Tensor, count: int, mass: float, limit: torch.Tensor | None) -> torch.Tensor:
    ordered, order = scores.sort(stable=True)
    kept = count if mass or limit is None else limit.clamp(1, scores.shape[1]).long()
    dropped = (torch.full_like(order[:, :1], scores.shape[1]) - kept).clamp(min=0)
    if mass:
        spare = 1 - (mass if limit is None else limit.clamp(0, 1))
        tails = ordered.double().softmax(1).cumsum(1).float()
        dropped = dropped.minimum((tails <= spare).sum(1, keepdim=True))
    return order.gather(1, dropped)


@_cutoff.register_fake
def _(scores: torch.Tensor, count: int, mass: float, limit: torch.Tensor | None) -> torch.Tensor:
    return scores.new_empty(scores.shape[0], 1, dtype=torch.int64)


def _is_past_cutoff(scores: torch.Tensor, count: int, mass: torch.Tensor | None) -> torch.Tensor:
    last = torch.ops.fatwood.cutoff.default(scores, count, float(mass is not None), mass)
    least = scores.gather(1, last)
    tokens = torch.arange(scores.shape[1], device=scores.device)
    past: torch.Tensor = (scores < least) | ((scores == least) & (tokens < last))
    return past


def keep_top_k(scores: torch.Tensor, k: torch.Tensor, fill: float) -> torch.Tensor:
    """Keeps the `k` best tokens, and all that tie with the last of them."""
    last = torch.ops.fatwood.cutoff.default(scores, 1, 0.0, k)
    return scores.masked_fill(scores < scores.gather(1, last), fill)


def keep_top_p(scores: torch.Tensor, p: torch.Tensor, fewest: int, fill: float) -> torch.Tensor:
    """Keeps the best tokens whose probabilities reach `p` together, and at least `fewest`."""
    return scores.masked_fill(_is_past_cutoff(scores, fewest, p), fill)


def keep_min_p(scores: torch.Tensor, p: torch.Tensor, fewest: int, fill: float) -> torch.Tensor:
    """Keeps the tokens that are at least `p` times as likely as the best, and at least `fewest`."""
    best = scores.amax(1, keepdim=True)
    drops = ((scores - best).exp() < p) & best.isfinite()
    if fewest > 1:
        drops &= _is_past_cutoff(scores, fewest, None)
    return scores.masked_fill(drops, fill)

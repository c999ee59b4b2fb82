"""The filters of sampling, on float32 scores of [rows, vocabulary]. Each puts `fill` for the tokens it drops.

They give what transformers' processors of the same names do. Those sort each row, where these only find its
cutoff: the last token that is kept, going from the best one down. Of two that tie, the later one comes first,
as in the reverse of a stable sort. ATen's sort is stable on CUDA. On the CPU it is not, so there top-p keeps
as many of the tokens that tie at the cutoff as transformers does, but perhaps other ones.
"""

from __future__ import annotations

import torch


# Compiled, it is the routine of src/graph/routines/cutoff.c, which says what it means. The schema's `int`,
# unlike an inferred one, is never symbolic.
@torch.library.custom_op(
    "fatwood::cutoff", mutates_args=(), schema="(Tensor scores, int count, float mass) -> Tensor"
)
def _cutoff(scores: torch.Tensor, count: int, mass: float) -> torch.Tensor:
    ordered, order = scores.sort(stable=True)
    dropped = torch.full_like(order[:, :1], max(scores.shape[1] - count, 0))
    if mass:
        tails = ordered.double().softmax(1).cumsum(1).float()
        dropped = dropped.minimum((tails <= 1 - mass).sum(1, keepdim=True))
    return order.gather(1, dropped)


@_cutoff.register_fake
def _(scores: torch.Tensor, count: int, mass: float) -> torch.Tensor:
    return scores.new_empty(scores.shape[0], 1, dtype=torch.int64)


def _is_past_cutoff(scores: torch.Tensor, count: int, mass: float) -> torch.Tensor:
    last = torch.ops.fatwood.cutoff.default(scores, count, mass)
    least = scores.gather(1, last)
    tokens = torch.arange(scores.shape[1], device=scores.device)
    past: torch.Tensor = (scores < least) | ((scores == least) & (tokens < last))
    return past


def keep_top_k(scores: torch.Tensor, k: int, fill: float) -> torch.Tensor:
    """Keeps the `k` best tokens, and all that tie with the last of them."""
    last = torch.ops.fatwood.cutoff.default(scores, k, 0.0)
    return scores.masked_fill(scores < scores.gather(1, last), fill)


def keep_top_p(scores: torch.Tensor, p: float, fewest: int, fill: float) -> torch.Tensor:
    """Keeps the best tokens whose probabilities reach `p` together, and at least `fewest`."""
    # A mass of 0 stands for none, which would differ in a row whose softmax is NaN.
    return scores.masked_fill(_is_past_cutoff(scores, fewest, max(p, 1e-30)), fill)


def keep_min_p(scores: torch.Tensor, p: float, fewest: int, fill: float) -> torch.Tensor:
    """Keeps the tokens that are at least `p` times as likely as the best, and at least `fewest`."""
    best = scores.amax(1, keepdim=True)
    drops = ((scores - best).exp() < p) & best.isfinite()
    if fewest > 1:
        drops &= _is_past_cutoff(scores, fewest, 0.0)
    return scores.masked_fill(drops, fill)

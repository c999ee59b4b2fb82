"""The filters of sampling, on float32 scores of [rows, vocabulary]. Each puts `fill` for the tokens it drops."""

from __future__ import annotations

import torch


def keep_top_k(scores: torch.Tensor, k: int, fill: float) -> torch.Tensor:
    """Keeps the `k` best tokens, and all that tie with the last of them."""
    least = scores.sort(stable=True).values[:, -min(k, scores.shape[1]), None]
    return scores.masked_fill(scores < least, fill)


def keep_top_p(scores: torch.Tensor, p: float, fewest: int, fill: float) -> torch.Tensor:
    """Keeps the best tokens whose probabilities reach `p` together, and at least `fewest`."""
    ordered, order = scores.sort(stable=True)
    drops = ordered.softmax(1).cumsum(1) <= 1 - p
    drops[:, -fewest:] = False
    return scores.masked_fill(drops.scatter(1, order, drops), fill)


def keep_min_p(scores: torch.Tensor, p: float, fewest: int, fill: float) -> torch.Tensor:
    """Keeps the tokens that are at least `p` times as likely as the best, and at least `fewest`."""
    chances = scores.softmax(1)
    drops = chances < p * chances.amax(1, keepdim=True)
    if fewest > 1:
        drops = drops.scatter(1, scores.sort(stable=True).indices[:, -fewest:], False)
    return scores.masked_fill(drops, fill)

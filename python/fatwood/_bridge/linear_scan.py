"""An associative scan whose function composes linear maps, as one operator that takes any length.

State-space models write `state = factor * state + term` in this way.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch


# Compiled, it is the routine of src/graph/routines/linear_scan.c.
@torch.library.custom_op(
    "fatwood::linear_scan", mutates_args=(), schema="(Tensor factors, Tensor terms, int dim) -> Tensor"
)
def _linear_scan(factors: torch.Tensor, terms: torch.Tensor, dim: int) -> torch.Tensor:
    states = terms.clone(memory_format=torch.contiguous_format)
    for t, (before, state) in enumerate(itertools.pairwise(states.unbind(dim)), 1):
        state.addcmul_(factors.select(dim, t), before)
    return states


@_linear_scan.register_fake
def _(factors: torch.Tensor, terms: torch.Tensor, dim: int) -> torch.Tensor:
    return terms.new_empty(terms.shape)


class _Polynomial:
    """A sum of products of letters. Anything but adding and multiplying two of them raises."""

    __slots__ = ("products",)

    def __init__(self, *products: str) -> None:
        self.products = sorted("".join(sorted(product)) for product in products)

    def __add__(self, other: _Polynomial) -> _Polynomial:
        return _Polynomial(*self.products, *other.products)

    def __mul__(self, other: _Polynomial) -> _Polynomial:
        return _Polynomial(*(a + b for a in self.products for b in other.products))


def _composes_linear_maps(combine: Callable[..., Any]) -> bool:
    """Whether `a * x + b` followed by `c * x + d` gives `a * c * x + (b * c + d)`."""
    a, b, c, d = map(_Polynomial, "abcd")
    try:
        return [part.products for part in combine((a, b), (c, d))] == [["ac"], ["bc", "d"]]
    except (AttributeError, TypeError):
        return False


def scan(combine: Callable[..., Any], tensors: Any, dim: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    """None for a scan of another kind, and for one with gradients."""
    if type(tensors) is not tuple or len(tensors) != 2 or not all(map(torch.is_tensor, tensors)):
        return None
    factors, terms = tensors
    if torch.is_grad_enabled() or factors.shape != terms.shape or not _composes_linear_maps(combine):
        return None
    dtype = torch.promote_types(factors.dtype, terms.dtype)
    states = torch.ops.fatwood.linear_scan.default(factors.to(dtype), terms.to(dtype), dim)
    return factors.cumprod(dim), states

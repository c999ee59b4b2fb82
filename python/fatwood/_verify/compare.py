"""Whether a result differs from eager's by more than rounding explains."""

from typing import Any

import torch

from fatwood._bridge.encoding import is_plain
from fatwood._verify.reference import JITTERS

SLACK = 4  # Times the distance by which jitter has moved the result.


def _norm(tensor: torch.Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).norm())


def _kinds(tensor: torch.Tensor) -> torch.Tensor:
    """0 for a finite element, and a number of its own for NaN and each infinity."""
    return torch.where(tensor.isfinite(), 0, tensor.nan_to_num(1, 2, 3))


def difference(actual: Any, expected: Any, jittered: Any) -> str | None:
    if not is_plain(expected) or not is_plain(actual):
        return f"it is {actual}, not {expected}" if type(expected) is int and actual != expected else None
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"it is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
    jittered = jittered if is_plain(jittered) and jittered.shape == expected.shape else expected
    is_float = expected.is_floating_point()
    ours, theirs, moved = (_kinds(x) if is_float else x for x in (actual, expected, jittered))
    if (count := int((ours != theirs).sum())) > SLACK * int((moved != theirs).sum()):
        return f"{count} of its {expected.numel()} elements differ{' in being NaN or infinite' * is_float}"
    if not is_float:
        return None
    exact = expected.double()
    error, size = _norm(actual - exact), _norm(exact)
    allowed = SLACK * max(
        _norm(jittered - exact), size * JITTERS[expected.dtype] * torch.finfo(expected.dtype).eps / 2
    )
    return (
        f"its error has the norm {error:.3g}, of {size:.3g}, and rounding explains {allowed:.3g}"
        if error > allowed
        else None
    )

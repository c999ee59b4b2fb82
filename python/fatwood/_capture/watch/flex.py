"""Has a watched call of `flex_attention` run as Fatwood's operators. Its own code would start Dynamo."""

import functools
import math
from collections.abc import Callable
from typing import Any

from fatwood._bridge.encoding import is_plain
from fatwood._bridge.flex import attend
from fatwood._capture.watch.stand_ins import Watcher
from fatwood._pytorch import flex


def usual_call(watcher: Watcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """None for arguments that PyTorch may refuse, or that a later version has added."""
    try:
        call = _Call(*args, **kwargs)
    except TypeError:
        return None
    watcher.state.learn(flex.ATTRIBUTES)
    mask = call.block_mask() if call.has_usual_operands() else None
    return mask and functools.partial(call.run, watcher, mask)


def _watched(watcher: Watcher, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        watcher.look_again()
        try:
            return function(*args)
        finally:
            watcher.look_away()

    return call


class _Call:
    """It has the parameters of `flex_attention`. The options only tune Inductor's kernels."""

    def __init__(
        self,
        query: Any,
        key: Any,
        value: Any,
        score_mod: Any = None,
        block_mask: Any = None,
        scale: Any = None,
        enable_gqa: Any = False,
        return_lse: Any = False,
        kernel_options: Any = None,
        *,
        return_aux: Any = None,
    ) -> None:
        self._operands = query, key, value
        self._score_function, self._block_mask, self._scale = score_mod, block_mask, scale
        self._has_groups, self._returns_sum, self._request = enable_gqa, return_lse, return_aux

    def has_usual_operands(self) -> bool:
        query, key, value = operands = self._operands
        if not all(
            is_plain(x) and x.dim() == 4 and x.is_floating_point() and 0 not in x.shape for x in operands
        ):
            return False
        wants_peak = self._request and self._request.max_scores
        return (
            all((x.dtype, x.device) == (query.dtype, query.device) for x in (key, value))
            and (key.shape[:3], key.shape[3]) == (value.shape[:3], query.shape[3])
            and (query.shape[1] % key.shape[1] == 0 if self._has_groups else query.shape[1] == key.shape[1])
            and not (self._returns_sum and self._request is not None)
            and not (query.is_cpu and (wants_peak or any(x.requires_grad for x in operands)))
        )

    def block_mask(self) -> flex.BlockMask | None:
        query, key, _ = self._operands
        mask = flex.read_block_mask(self._block_mask, (query.shape[2], key.shape[2]))
        counts = mask and mask.partial and mask.partial[0]
        if counts is not None and counts.device != query.device:
            return None
        shares_keys = key.shape[0] == 1 and counts is not None and counts.shape[0] == query.shape[0]
        return mask if shares_keys or key.shape[0] == query.shape[0] else None

    def run(self, watcher: Watcher, mask: flex.BlockMask) -> Any:
        request, width = self._request, self._operands[0].shape[3]
        out, log_sum, peak = attend(
            *self._operands,
            _watched(watcher, self._score_function) if self._score_function else lambda score, *_: score,
            mask._replace(function=mask.function and _watched(watcher, mask.function)),
            1 / math.sqrt(int(width)) if self._scale is None else self._scale,
            has_sums=bool(self._returns_sum or (request and (request.lse or request.max_scores))),
        )
        if request is None:
            return (out, log_sum) if self._returns_sum else out
        return out, flex.auxiliary_result(
            log_sum if request.lse else None, peak if request.max_scores else None
        )

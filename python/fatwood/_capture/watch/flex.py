"""Has a watched call of `flex_attention` run as Fatwood's operators. PyTorch's own code would start Dynamo.

A call from Python to Python cannot be intercepted, and programs import the function by name. So while a call
that can reach it is watched, the function has other code, which only asks `StandIn` what to run. For every
other thread that is the function as it was.
"""

import contextlib
import functools
import math
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from fatwood._bridge.encoding import is_plain
from fatwood._bridge.flex import attend
from fatwood._capture.watch.state import State
from fatwood._pytorch import flex

PLACEHOLDER = "the function to call"

_lock = threading.Lock()


class Watcher(Protocol):
    state: State

    def is_looking(self) -> bool: ...
    def look_away(self) -> None: ...
    def look_again(self) -> None: ...


class _Thread(threading.local):
    watcher: Watcher | None = None


_thread = _Thread()


class StandIn:
    """It is in force from the first `hold` to the last `release`."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function, self._holders = function, 0
        self._original = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        self._original.__kwdefaults__ = function.__kwdefaults__

    def hold(self) -> None:
        if not self._holders:
            self._function.__code__ = _calling(self, len(self._original.__code__.co_freevars))
        self._holders += 1

    def release(self) -> bool:
        """Returns whether that was the last."""
        self._holders -= 1
        if not self._holders:
            self._function.__code__ = self._original.__code__
        return not self._holders

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (watcher := _thread.watcher) and watcher.is_looking():
            watcher.look_away()
            try:
                if call := _usual_call(watcher, args, kwargs):
                    return call()
            finally:
                watcher.look_again()
        return self._original(*args, **kwargs)


_stand_ins: dict[types.FunctionType, StandIn] = {}


def _calling(stand_in: StandIn, cell_count: int) -> types.CodeType:
    """A function only takes code with as many free variables as it has."""
    cells = "".join(f"cell{n}, " for n in range(cell_count))
    source = f"lambda {cells}: lambda *args, **kwargs: ({cells}{PLACEHOLDER!r}.run(args, kwargs),)[-1]"
    code = compile(source, __file__, "eval")
    for _ in range(2):
        code = next(item for item in code.co_consts if isinstance(item, types.CodeType))
    return code.replace(co_consts=tuple(stand_in if item == PLACEHOLDER else item for item in code.co_consts))


def is_stand_in(code: types.CodeType) -> bool:
    return code.co_filename == __file__


class StandIns:
    """Those of one recording. They may be added at any time, and are in force inside `active`."""

    def __init__(self) -> None:
        self._functions: list[types.FunctionType] = []
        self._is_active = False

    def add(self, function: types.FunctionType) -> None:
        self._functions.append(function)
        if self._is_active:
            _hold(function)

    @contextlib.contextmanager
    def active(self, watcher: Watcher) -> Iterator[None]:
        outer, _thread.watcher, self._is_active = _thread.watcher, watcher, True
        for function in self._functions:
            _hold(function)
        try:
            yield
        finally:
            _thread.watcher, self._is_active = outer, False
            with _lock:
                for function in self._functions:
                    if _stand_ins[function].release():
                        del _stand_ins[function]


def _hold(function: types.FunctionType) -> None:
    with _lock:
        if function not in _stand_ins:
            _stand_ins[function] = StandIn(function)
        _stand_ins[function].hold()


def _usual_call(watcher: Watcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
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

"""Refuses to show a wrong gradient of a result that another result was computed from.

All results of a graph hang on one autograd node, so no gradient flows from one of them to another. Those of
the inputs are right all the same. Only a hook, `retain_grad` or `torch.autograd.grad` on the earlier result
could show what is missing, and a backward pass that would do so raises.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from fatwood._dynamo.halves import REMEDY
from fatwood._pytorch import eager, engine

INNER_GRADIENT = (
    'One result of a graph of torch.compile(backend="fatwood") was computed from another, whose gradient is'
    f" wanted by a hook, retain_grad or torch.autograd.grad. The graph does not compute it. {REMEDY}"
)


class Dependents:
    """Which results of a graph others were computed from. Their gradients lack what comes through those."""

    def __init__(self) -> None:
        self._later: dict[int, list[int]] = {}  # For such a result's position, those of the others.

    def __bool__(self) -> bool:
        return bool(self._later)

    def find(self, results: Sequence[Any]) -> None:
        """From the results of tracing, which have eager's history."""
        tracked = [n for n, result in enumerate(results) if getattr(result, "grad_fn", None)]
        self._later = {}
        for later in tracked if len(tracked) > 1 else ():
            history = _history([results[later]])
            for earlier in tracked:
                # AOTAutograd makes a view of a result outside its node, with the edge that eager has.
                is_view = eager.base_of(results[later]) is results[earlier]
                if engine.edge_of(results[earlier]) in history and not is_view:
                    self._later.setdefault(earlier, []).append(later)

    def watch(self, results: Sequence[Any]) -> None:
        """Has a backward pass raise if it would show one of those gradients to anybody."""
        for earlier, later in self._later.items():
            if results[earlier].grad_fn:
                _Watcher(results[earlier], [results[n] for n in later])


def _history(tensors: Sequence[torch.Tensor]) -> set[engine.Edge]:
    """The edges that gradients flow along, behind the tensors' own."""
    edges, seen = set(), {tensor.grad_fn for tensor in tensors} - {None}
    waiting: list[Any] = list(seen)
    while waiting:
        for node, result in waiting.pop().next_functions:
            if node is not None:
                edges.add(engine.edge(node, result))
                if node not in seen:
                    seen.add(node)
                    waiting.append(node)
    return edges


class _Watcher:
    """It lives in the hooks of the results, and holds neither them nor their nodes."""

    def __init__(self, result: torch.Tensor, later: list[torch.Tensor]) -> None:
        self._result, self._edge = weakref.ref(result), engine.edge_of(result)
        self._later = set(map(engine.edge_of, later))
        result.register_hook(unserializable_hook(functools.partial(self._check)))
        self._hooks = weakref.ref(hooks := engine.hook_table(result))
        # A view has a node of its own, which the later results neither lead to nor keep alive.
        for node in {tensor.grad_fn for tensor in later} - {result.grad_fn}:
            if node is not None:
                node.register_prehook(functools.partial(self._check, _kept=hooks))

    def _check(self, _gradient: Any, _kept: object = None) -> None:
        result = self._result()
        is_seen = any(map(_may_read_gradient, (self._hooks() or {}).values())) or (
            result is not None and result.retains_grad and engine.edge_of(result) == self._edge
        )
        for running in engine.backward_passes():
            if is_seen or self._edge in running.wanted:
                reached = _history(running.roots).union(map(engine.edge_of, running.roots))
                if not self._later.isdisjoint(reached):
                    raise RuntimeError(INNER_GRADIENT)


def _may_read_gradient(hook: Callable[..., Any]) -> bool:
    """FSDP hooks every result of a module, only to learn that its backward pass has begun."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return not module.startswith((__name__, "torch.distributed."))

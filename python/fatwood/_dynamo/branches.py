"""Keeps a backward pass away from the inputs that only unused results were computed from.

AOTAutograd's node has an edge to every input, so the engine would run the hooks and nodes behind them all.
Where that could show, the node is taken out of the caller's graph, and two layers of nodes stand for it:

    result node ──> input node ──> inputs       One for each set of inputs, and for each set of results.
                        ┊ runs
    _Exit ──> AOTAutograd's node ──> _Entry     A graph of its own.

A result node only puts its tangents aside. The engine runs later nodes first, so the first input node to run
finds them all there. If one comes late, another pass adds its part.

The same layers serve a custom function whose outputs go to different results. Autograd gives it zeros for the
unused ones, where the compiled pass would leave out whatever it computes from them.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fatwood._autograd.histories import Walk, mask_of, members, union
from fatwood._pytorch import autograd, engine

Tensor = torch.Tensor


class Branches:
    """Which inputs each result was computed from."""

    def __init__(self) -> None:
        self._results: dict[int, list[int]] = {}  # For a mask of inputs, the results that reach just those.
        self._inputs: dict[int, list[int]] = {}  # For a mask of results, the inputs that just those reach.
        self._unshared: list[int] = []  # The inputs that some result does not reach.
        self.forks: list[int] = []  # For each such custom function, the results that reach it.
        self.customs: list[int] = []  # Likewise for every custom function.
        self.everything = 0  # The mask of the results.

    def find(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        """From the tensors of tracing, which have eager's history."""
        self._results, self._inputs, self._unshared, self.forks, self.customs = {}, {}, [], [], []
        ends = {n: autograd.edge_of(x) for n, x in enumerate(results) if getattr(x, "grad_fn", None)}
        starts = {n: autograd.edge_of(x) for n, x in enumerate(inputs) if getattr(x, "requires_grad", False)}
        if len(ends) < 2:
            return
        walk = Walk(ends.values(), starts)
        self.everything = mask_of(ends)
        for node, outputs in walk.output_users(ends).items():
            if autograd.is_custom(node):
                self.customs.append(union(outputs.values()))
                self.forks += self.customs[-1:] if len(set(outputs.values())) > 1 else []
        if len(set(starts.values())) < len(starts):
            return
        nearest = walk.nearest({})
        reached = {n: nearest[node][1] for n, (node, _) in ends.items()}
        if not all(reached.values()):
            return
        for n, mask in reached.items():
            self._results.setdefault(mask, []).append(n)
        for n in starts:
            users = mask_of(result for result, mask in reached.items() if mask >> n & 1)
            self._inputs.setdefault(users, []).append(n)
            if users and users != mask_of(ends):
                self._unshared.append(n)

    def can_separate(self, inputs: Sequence[Any]) -> bool:
        differentiable = (inputs[n] for share in self._inputs.values() for n in share)
        return bool(self._inputs) and all(type(x) in (Tensor, torch.nn.Parameter) for x in differentiable)

    def separated(
        self, graph: Callable[..., Any], *, has_constant_gradient: bool, has_constant_term: bool
    ) -> Callable[..., Any]:
        """With neither, only calls in which something lies behind an unshared input pay for it."""
        # The gradient of `round` is zeros. The compiled pass gives None if the other terms are absent.
        fills_zeros = has_constant_term and not self.customs
        always = bool(self.forks) or fills_zeros

        def run(*inputs: Any) -> Any:
            is_needed = (
                always or has_constant_gradient or any(_has_followers(inputs[n]) for n in self._unshared)
            )
            if is_needed and self.can_separate(inputs):
                return self._run(graph, list(inputs), differentiable, fills_zeros)
            return graph(*inputs)

        differentiable = [n for share in self._inputs.values() for n in share]
        return run if self._unshared or always else graph

    def _run(
        self, graph: Callable[..., Any], inputs: list[Any], differentiable: list[int], fills_zeros: bool
    ) -> list[Any]:
        exchange, given = _Exchange(), {n: inputs[n] for n in differentiable}
        source = torch.empty(0, device=inputs[differentiable[0]].device, requires_grad=True)
        for n, alias in zip(given, _Entry.apply((exchange, given), source), strict=True):
            inputs[n] = alias
        results = list(graph(*inputs))
        inner = {n: results[n] for group in self._results.values() for n in group}
        call = _Call(exchange, source, _Exit.apply((exchange, list(inner)), *inner.values()))
        call.zeros = {n: _zeros_maker(x) for n, x in given.items()} if fills_zeros else {}
        call.forks = [{n: _zeros_maker(inner[n]) for n in members(fork)} for fork in self.forks]
        tokens = {
            users: _Inputs.apply((call, users, share), *[given[n] for n in share])
            for users, share in self._inputs.items()
            if users
        }
        for group in self._results.values():
            edges = [token for users, token in tokens.items() if users >> group[0] & 1]
            made = _Results.apply((call, {n: inner[n] for n in group}), *edges)
            for n, result in zip(group, made, strict=True):
                results[n] = result
        return results


def _zeros_maker(like: Tensor) -> Callable[[], Tensor]:
    return functools.partial(torch.zeros, like.shape, dtype=like.dtype, device=like.device)


def _has_followers(tensor: Tensor) -> bool:
    """Whether a gradient of None would run anything."""
    return tensor.grad_fn is not None or autograd.has_hooks_of_a_leaf(tensor)


@dataclass
class _Exchange:
    """What goes into the inner graph and comes out of it."""

    tangents: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)
    results: int = 0  # Those that have had a tangent.


class _Call:
    def __init__(self, exchange: _Exchange, source: Tensor, root: Tensor) -> None:
        self._inner, self._source, self._root = exchange, source, root
        self._passes: dict[int, _Exchange] = {}
        self.awaited: dict[int, set[int]] = {}  # In each pass, the result nodes that have yet to run.
        self.result_nodes: list[Callable[[], Any]] = []
        self.zeros: dict[int, Callable[[], Tensor]] = {}  # For the inputs that are never to get None.
        self.forks: list[dict[int, Callable[[], Tensor]]] = []
        self.lock = threading.RLock()  # The engine has a thread for each device.

    def current_pass(self) -> tuple[_Exchange, set[int]]:
        number = engine.current_pass()
        if number not in self._passes:
            nodes = filter(None, (held() for held in self.result_nodes))
            self._passes[number] = _Exchange()
            self.awaited[number] = {node.results[0] for node in nodes if engine.will_run(node)}
            for table in (self._passes, self.awaited):
                engine.after_pass(functools.partial(table.pop, number, None))
        return self._passes[number], self.awaited[number]

    def run_inner(self, state: _Exchange, *, retains: bool) -> None:
        state.results |= mask_of(state.tangents)
        for fork in [fork for fork in self.forks if not fork.keys().isdisjoint(state.tangents)]:
            state.tangents |= {n: zeros() for n, zeros in fork.items() if n not in state.tangents}
        self._inner.tangents, self._inner.gradients, state.tangents = state.tangents, state.gradients, {}
        try:
            torch.autograd.grad(
                self._root,
                self._source,
                self._root.detach(),
                retains,
                torch.is_grad_enabled(),
                allow_unused=True,
            )
        finally:
            self._inner.tangents, self._inner.gradients = {}, {}


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[_Exchange, dict[int, Tensor]], _source: Tensor) -> Any:
        ctx.exchange, ctx.inputs = given[0], list(given[1])
        ctx.set_materialize_grads(False)
        return tuple([tensor.detach() for tensor in given[1].values()])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        found = ctx.exchange.gradients
        for n, gradient in zip(ctx.inputs, gradients, strict=True):
            if gradient is not None:
                found[n] = found[n] + gradient if n in found else gradient
        return None, None


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[_Exchange, list[int]], *results: Tensor) -> Any:
        ctx.exchange, ctx.results = given
        return torch.empty(0, device=results[0].device)

    @staticmethod
    def backward(ctx: Any, _token: Tensor) -> Any:
        return None, *[ctx.exchange.tangents.pop(n, None) for n in ctx.results]


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, int, list[int]], *inputs: Tensor) -> Any:
        ctx.call, ctx.users, ctx.inputs = given
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, _token: None) -> Any:
        call: _Call = ctx.call
        with call.lock:
            state, awaited = call.current_pass()
            if any(n in state.tangents for n in members(ctx.users)):
                call.run_inner(state, retains=bool(awaited) or not engine.release_saved_tensors(ctx))
            for n in ctx.inputs if state.results & ctx.users and call.zeros else ():
                if n not in state.gradients:
                    state.gradients[n] = call.zeros[n]()
            return None, *[state.gradients.pop(n, None) for n in ctx.inputs]


class _Results(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, dict[int, Tensor]], *_tokens: Tensor) -> Any:
        ctx.call, ctx.results = given[0], list(given[1])
        ctx.call.result_nodes.append(weakref.ref(ctx))
        ctx.set_materialize_grads(False)
        return tuple([result.detach() for result in given[1].values()])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        with ctx.call.lock:
            state, awaited = ctx.call.current_pass()
            awaited.discard(ctx.results[0])
            state.tangents |= {n: x for n, x in zip(ctx.results, gradients, strict=True) if x is not None}
        return (None,) * len(ctx.needs_input_grad)

"""Makes the one autograd node that AOTAutograd builds for a graph act like eager's many, or else raise.

That node fills absent gradients with zeros, and may give gradients that pass for constants under
`create_graph=True`. Hooks on the node deal with both.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph

from fatwood import _pytorch
from fatwood._bridge.results import made_distinct
from fatwood._pytorch import aot, engine
from fatwood._pytorch.values import flatten, hinted
from fatwood._run.compiler import Compiled

REMEDY = "Use fatwood.compile, or call the function uncompiled."
SECOND_DERIVATIVE = f'A graph of torch.compile(backend="fatwood") has no second derivative. {REMEDY}'


class Halves:
    """The two programs of a joint graph, as AOTAutograd's node calls them."""

    def __init__(self, compiled: Compiled, joint: Graph, output_count: int) -> None:
        self._compiled, self._output_count = compiled, output_count
        tangents = [node for node in joint.nodes if node.op == "placeholder" and _pytorch.is_tangent(node)]
        self._tangent_count = len(tangents)
        self._has_only_tensors = not any(
            isinstance(node.meta.get("val"), torch.SymInt | int) for node in tangents
        )
        gradients = flatten(_pytorch.output_node(joint).args[0])[output_count:]
        self._gradients = [getattr(gradient, "meta", {}).get("val") for gradient in gradients]
        self._sources: list[int] | None = None

    def forward(self, inputs: list[Any]) -> list[Any]:
        node = aot.node_being_built()
        if self._sources is None:
            aot.allow_retained_graphs(node)
            self._sources = aot.tangent_sources(node) if self._has_only_tensors else []
        node.register_prehook(self._before_backward)
        return made_distinct(self._compiled.forward(inputs), self._output_count)

    def _before_backward(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """Only here are absent gradients still None."""
        node: Any = engine.running_node()
        if node is None:  # Compiled autograd calls hooks outside the engine.
            return
        present = bytes(gradients[n] is not None for n in self._sources or ())
        node.fatwood_present = b"" if all(present) else present.ljust(self._tangent_count, b"\1")
        if torch.is_grad_enabled():
            _change_gradients_once(node, _without_derivative)

    def backward(self, inputs: list[Any]) -> list[Any]:
        node: Any = engine.running_node()
        present = getattr(node, "fatwood_present", b"")
        gradients = self._compiled.backward(present)(inputs)
        if present:
            self._fill_subclasses(node, gradients)
        return gradients

    def _fill_subclasses(self, node: Any, gradients: list[Any]) -> None:
        """AOTAutograd cannot wrap None in a subclass. It gets zeros, and their wrappers are dropped."""
        fillers = []
        for n in aot.parts_of_subclass_gradients(node):
            if gradients[n] is None and isinstance(like := self._gradients[n], torch.Tensor):
                filler = torch.zeros((), dtype=like.dtype, device=like.device)
                gradients[n] = filler.expand([hinted(size) or 0 for size in like.shape])
                fillers.append(gradients[n])

        def unless_filler(gradient: Any) -> Any:
            return None if any(aot.innermost(gradient) is filler for filler in fillers) else gradient

        if fillers:
            _change_gradients_once(node, lambda found: tuple(map(unless_filler, found)))


def _change_gradients_once(node: Any, change: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> None:
    def hook(gradients: tuple[Any, ...], _tangents: Any) -> tuple[Any, ...]:
        handle.remove()
        return change(gradients)

    handle = node.register_hook(hook)


def _without_derivative(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    """They are tied to the roots of the pass, so a derivative by anything behind those meets the error."""
    roots = [root for running in engine.backward_passes() for root in running.roots]
    return tuple(None if gradient is None else _Underivable.apply(gradient, *roots) for gradient in gradients)


class _Underivable(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, gradient: torch.Tensor, *_roots: torch.Tensor) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(_ctx: Any, *_gradients: Any) -> None:
        raise RuntimeError(SECOND_DERIVATIVE)

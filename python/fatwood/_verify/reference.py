"""Runs a graph through ATen, one operator at a time."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fatwood import _pytorch
from fatwood._bridge.encoding import Spec, is_plain
from fatwood._pytorch.values import flatten

# How far each result is jittered, in units of its type's precision.
JITTERS = {torch.float64: 64, torch.float32: 16, torch.float16: 2, torch.bfloat16: 2}
TF32_PRECISION = 2.0**-10
MAY_USE_TF32 = ("convolution", "mm")


class UnverifiableError(Exception):
    pass


def jittered(tensor: torch.Tensor, precision: float, generator: torch.Generator) -> torch.Tensor:
    """As if it had been rounded another way. Whole numbers are taken to be exact."""
    noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device) * 2 - 1
    moved = tensor.double() * (1 + noise.double() * precision)
    return torch.where(tensor == tensor.round(), tensor, moved.to(tensor.dtype))


class Reference:
    """With `jitters`, it shows how far results may move by rounding alone."""

    def __init__(self, owner: object, given: dict[Node, Any], *, jitters: bool = False) -> None:
        self.values = dict(given)
        self._owner = owner
        self._noise = torch.Generator("cpu").manual_seed(1) if jitters else None
        self._symbols: dict[Any, int] = {}
        for node, value in given.items():
            self._learn_sizes(node, value)

    def run(self, nodes: Sequence[Node], kept: Sequence[Node]) -> None:
        last_users = {operand: node for node in nodes for operand in node.all_input_nodes}
        needed = set(kept)
        for node in nodes:
            self.values[node] = self._evaluate(node)
            self._learn_sizes(node, self.values[node])
            for operand in node.all_input_nodes:
                if last_users[operand] is node and operand.op != "placeholder" and operand not in needed:
                    del self.values[operand]

    def value_of(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self._tangent(node)
        return self.values[node]

    def _learn_sizes(self, node: Node, value: Any) -> None:
        for example, real in zip(flatten(node.meta.get("val")), flatten(value), strict=False):
            pairs = [(example, real)]
            if is_plain(example) and is_plain(real):
                pairs = list(
                    zip((*example.shape, *example.stride()), (*real.shape, *real.stride()), strict=False)
                )
            for size, number in pairs:
                if isinstance(size, torch.SymInt) and isinstance(number, int):
                    self._symbols.setdefault(_pytorch.expression(size), number)

    def _numbers(self, sizes: Sequence[Any]) -> list[int]:
        return [
            n if isinstance(n, int) else int(_pytorch.expression(n).xreplace(self._symbols)) for n in sizes
        ]

    def _tangent(self, node: Node) -> torch.Tensor:
        example = node.meta.get("val")
        if not isinstance(example, Spec | torch.Tensor):
            raise UnverifiableError("its backward pass has effects")
        sizes, strides = self._numbers(example.shape), self._numbers(example.stride())
        values = torch.randn(sizes, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
        return torch.empty_strided(sizes, strides, dtype=example.dtype, device=example.device).copy_(values)

    def _evaluate(self, node: Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._owner)
        given: Any = map_arg((node.args, node.kwargs), self.value_of)
        args, kwargs = given
        if node.meta.get("is_window"):
            example = node.meta["val"]
            offset = (
                args[0].storage_offset()
                + self._numbers(
                    [example.storage_offset() - node.all_input_nodes[0].meta["val"].storage_offset()]
                )[0]
            )
            return args[0].as_strided(self._numbers(example.shape), self._numbers(example.stride()), offset)
        result = call_of(node)(*args, **kwargs)
        described = _pytorch.describe_operator(node.target)
        if self._noise and described.parameters and not described.is_view:
            for tensor in flatten(result):
                if is_plain(tensor) and tensor.dtype in JITTERS and all(tensor.stride()):
                    precision = JITTERS[tensor.dtype] * torch.finfo(tensor.dtype).eps
                    if tensor.is_cuda and any(word in described.name for word in MAY_USE_TF32):
                        precision = max(precision, TF32_PRECISION)
                    tensor.copy_(jittered(tensor, precision, self._noise))
        return result


def call_of(node: Node) -> Any:
    return node.meta["imposed"].call if "imposed" in node.meta else node.target

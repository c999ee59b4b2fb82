"""Runs a graph through ATen, one operator at a time."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fatwood import _pytorch
from fatwood._bridge.encoding import Spec, is_plain
from fatwood._bridge.pairs import Pairs, as_complex, as_reals
from fatwood._pytorch.values import flatten

# How far each result is jittered, in units of its type's precision.
JITTERS = {torch.float64: 64, torch.float32: 16, torch.float16: 2, torch.bfloat16: 2}
TF32_PRECISION = 2.0**-10
SUMS_OF_PRODUCTS = ("convolution", "mm")

# Rounding may tip a single element over a step, such as that in the gradient of ReLU. A run with jitter does
# the same only about every second time, so a difference is a fault if none of these runs explains it.
JITTER_SEEDS = range(1, 17)


class UnverifiableError(Exception):
    pass


def _precision(dtype: torch.dtype) -> float:
    return JITTERS[dtype] * torch.finfo(dtype).eps


def jittered(tensor: torch.Tensor, generator: torch.Generator, *, is_sum: bool) -> torch.Tensor:
    """As if it had been rounded another way. Whole numbers are taken to be exact."""
    noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device) * 2 - 1
    size, is_exact = tensor.double().abs().nan_to_num(0, 0), tensor == tensor.round()
    reach = size * max(_precision(tensor.dtype), TF32_PRECISION if is_sum and tensor.is_cuda else 0)
    if is_sum:  # Where its terms cancel, a sum is no more exact than its neighbours, and may change its sign.
        accumulator = torch.promote_types(tensor.dtype, torch.float32)
        reach = reach.maximum(size.mean(-1, keepdim=True) * _precision(accumulator))
        is_exact = is_exact.all(-1, keepdim=True)
    return torch.where(is_exact, tensor, (tensor + noise * reach).to(tensor.dtype))


class Reference:
    """With a `seed` for jitter, it shows how far results may move by rounding alone."""

    def __init__(self, owner: object, given: dict[Node, Any], seed: int | None = None) -> None:
        self.values = dict(given)
        self._owner = owner
        self._noise = None if seed is None else torch.Generator("cpu").manual_seed(seed)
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

    def _window(self, base: torch.Tensor, whole: Any, example: Any) -> torch.Tensor:
        if isinstance(example, Pairs):
            reals = self._window(as_reals(base, is_conjugate=whole.is_conjugate), whole.reals, example.reals)
            return as_complex(reals, is_conjugate=example.is_conjugate)
        (offset,) = self._numbers([example.storage_offset() - whole.storage_offset()])
        sizes, strides = self._numbers(example.shape), self._numbers(example.stride())
        return base.as_strided(sizes, strides, base.storage_offset() + offset)

    def _evaluate(self, node: Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._owner)
        given: Any = map_arg((node.args, node.kwargs), self.value_of)
        args, kwargs = given
        if node.meta.get("is_window"):
            return self._window(args[0], node.all_input_nodes[0].meta["val"], node.meta["val"])
        result = call_of(node)(*args, **kwargs)
        described = _pytorch.describe_operator(node.target)
        if self._noise and described.parameters and not described.is_view:
            is_sum = any(word in described.name for word in SUMS_OF_PRODUCTS)
            for tensor in flatten(result):
                if is_plain(tensor) and tensor.dtype in JITTERS and all(tensor.stride()):
                    tensor.copy_(jittered(tensor, self._noise, is_sum=is_sum))
        return result


def call_of(node: Node) -> Any:
    return node.meta["imposed"].call if "imposed" in node.meta else node.target

"""Complex tensors, as the compiler sees them: real ones with a last dimension of two.

A view of one is then an ordinary window, `view_as_real` is nothing at all, and src/aten/families/complex.c
has the arithmetic. A step of ATen gets and gives complex tensors as usual. The program's own complex inputs
are opaque, and a step copies each to its pairs. An output is a view of its pairs, or in training a copy.
"""

import math
from collections import Counter
from typing import Any

import torch
from torch.fx import Graph, Node

from fatwood import _core, _pytorch
from fatwood._bridge.encoding import DEVICE_NUMBERS, Spec
from fatwood._bridge.results import is_view
from fatwood._pytorch.values import flatten

PART_DTYPES = {torch.complex64: torch.float32, torch.complex128: torch.float64}


class Pairs:
    """A complex tensor without its memory. If it `is_conjugate`, that holds the negated imaginary parts."""

    __slots__ = ("is_conjugate", "reals")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.reals, self.is_conjugate = Spec(tensor).split(PART_DTYPES[tensor.dtype], 2), tensor.is_conj()

    @property
    def shape(self) -> Any:
        return self.reals.shape[:-1]


def pairs_of(example: Any) -> Pairs | None:
    if not isinstance(example, torch.Tensor):
        return example if isinstance(example, Pairs) else None
    is_usual = (
        example.dtype in PART_DTYPES and example.device in DEVICE_NUMBERS and example.layout == torch.strided
    )
    is_special = example.is_nested or example.is_neg() or example.dim() >= _core.MAX_RANK
    return Pairs(example) if is_usual and not is_special else None


def may_be_pairs(graph: Graph, output_count: int) -> bool:
    """False if a copy at the program's edge could be noticed. All its complex tensors are then opaque.

    That is if it writes to a complex input, or gives a complex result that shares memory with an input or
    with another result. Nor can a write go through a conjugate.
    """
    found = {node: pairs for node in graph.nodes if (pairs := pairs_of(node.meta.get("val")))}
    roots: dict[Node, Node] = {}
    for node in graph.nodes if found else ():
        written = _written(node)
        if any(x in found and found[x].is_conjugate for x in written):
            return False
        if any(roots[x] in found and roots[x].op != "call_function" for x in written):
            return False
        bases = node.all_input_nodes[:1] if node.op == "call_function" and is_view(node) else written
        roots[node] = roots[bases[0]] if bases else node
    results = flatten(_pytorch.output_node(graph).args[0])[: None if output_count < 0 else output_count]
    shown = Counter(roots.get(result) for result in results if isinstance(result, Node))
    return all(shown[roots[x]] == 1 and roots[x].op == "call_function" for x in results if x in found)


def _written(node: Node) -> list[Node]:
    described = _pytorch.describe_operator(node.target) if callable(node.target) else None
    if not described or not described.parameters:
        return []
    names = [described.parameters[n][0] for n in described.written]
    given = [_pytorch.argument(node.target, node.args, dict(node.kwargs), name) for name in names]
    return [x for x in flatten(given) if isinstance(x, Node)]


def as_complex(reals: torch.Tensor, *, is_conjugate: bool) -> torch.Tensor:
    strides = reals.stride()
    if strides[-1] != 1 or math.gcd(reals.storage_offset(), *strides[:-1]) % 2:
        reals = reals.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(reals).conj() if is_conjugate else torch.view_as_complex(reals)


def as_reals(tensor: torch.Tensor, *, is_conjugate: bool) -> torch.Tensor:
    if is_conjugate or tensor.is_conj():
        tensor = (tensor.conj() if is_conjugate else tensor).resolve_conj()
    return torch.view_as_real(tensor)

"""What the compiler must see of the code that unpacks a quantized weight, to recognize its format.

That is the values of the short vectors that such code spells out, as in `torch.tensor([0, 4])`, and the bytes
of float8 tensors, which is no type of the compiler's.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from fatwood._bridge.encoding import DEVICE_NUMBERS, Spec, is_plain
from fatwood._bridge.results import is_view
from fatwood._pytorch.eager import CONVERSION, outside_modes

LONGEST_LITERAL = 16
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)

# Only the tracer calls these, and they always have a lowering.
_library = torch.library.Library("fatwood", "FRAGMENT")
_library.define("literal(int[] values) -> Tensor")
_library.define("from_e4m3(Tensor bytes) -> Tensor")
LITERAL, FROM_E4M3 = torch.ops.fatwood.literal.default, torch.ops.fatwood.from_e4m3.default


def literal_of(constant: torch.Tensor | None) -> list[int] | None:
    """The elements of a constant that is worth spelling out. One of int64 is mostly an index, and is not."""
    if constant is None or type(constant) is not torch.Tensor or not is_plain(constant):
        return None
    is_short = constant.dim() == 1 and 0 < len(constant) <= LONGEST_LITERAL and constant.is_contiguous()
    if not is_short or constant.dtype not in INTEGERS:
        return None
    with outside_modes():  # A mode of fake tensors would take the copy from a GPU.
        return constant.tolist()


class Float8:
    """A tensor of `float8_e4m3fn` without its memory."""

    __slots__ = ("bytes",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.bytes = Spec(tensor)
        self.bytes.dtype = torch.uint8


def float8_of(example: Any) -> Float8 | None:
    if not isinstance(example, torch.Tensor):
        return example if isinstance(example, Float8) else None
    is_usual = example.device in DEVICE_NUMBERS and example.layout == torch.strided and not example.is_nested
    return Float8(example) if example.dtype is torch.float8_e4m3fn and is_usual else None


def _with_views(node: Node) -> dict[Node, Spec] | None:
    """None unless all that reads it is views, and conversions to other floats on its device."""
    if not (own := float8_of(node.meta.get("val"))):
        return None
    found = {node: own.bytes}
    for user in node.users:
        result: Any = user.meta.get("val")
        if user.target is CONVERSION and is_plain(result):
            if not result.dtype.is_floating_point or result.device != own.bytes.device:
                return None
        elif user.op == "call_function" and is_view(user) and (views := _with_views(user)):
            found |= views
        elif not str(user.target).startswith("aten._assert_tensor_metadata"):
            return None
    return found


def read_as_bytes(graph: Graph) -> dict[Node, Spec]:
    """The float8 inputs that no step of ATen needs, and their views, each as a tensor of bytes."""
    inputs = (node for node in graph.nodes if node.op == "placeholder")
    return {view: spec for node in inputs for view, spec in (_with_views(node) or {}).items()}

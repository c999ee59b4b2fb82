"""What recording must know of an operator, beyond its schema."""

import enum
import functools
from typing import Any

import torch

from fatwood import _pytorch
from fatwood._pytorch import eager
from fatwood._run.compiler import decompositions, lowered_operators

aten = torch.ops.aten

# These give Python values that follow from types and sizes alone.
DESCRIBING = """
    _fused_sdp_choice _has_compatible_shallow_copy_type _has_same_storage_numel _use_cudnn_ctc_loss dim
    is_contiguous is_non_overlapping_and_dense is_same_size is_strides_like_format numel size
    stride sym_is_contiguous sym_numel sym_size sym_storage_offset sym_stride
""".split()
ALIASING_IN_PLACE = frozenset(["as_strided_", "detach_", "squeeze_", "t_", "transpose_", "unsqueeze_"])
# These need no sizes, so a replay can do them to an input of any size.
REARRANGING_IN_PLACE = frozenset(
    [
        aten.squeeze_.default,
        aten.squeeze_.dim,
        aten.t_.default,
        aten.transpose_.default,
        aten.unsqueeze_.default,
    ]
)


class Role(enum.Enum):
    PLAIN = enum.auto()
    IGNORED = enum.auto()
    READS_VALUE = enum.auto()
    LIFTS = enum.auto()  # It brings in a tensor that was made of Python data.
    CHANGES_VIEW = enum.auto()  # It changes a tensor's view, and leaves the memory alone.
    REFUSED = enum.auto()


@functools.cache
def role_of(target: Any) -> Role:
    if not eager.is_operator(target) or "c10d" in target.namespace:
        return Role.REFUSED
    name = target.overloadpacket.__name__
    if target.namespace in ("prim", "profiler") or (target.namespace == "aten" and name in DESCRIBING):
        return Role.IGNORED
    if target is aten.lift_fresh.default:
        return Role.LIFTS
    if torch.Tag.inplace_view in target.tags:
        return Role.CHANGES_VIEW if name in ALIASING_IN_PLACE else Role.REFUSED
    return Role.READS_VALUE if eager.gives_no_tensor(target) else Role.PLAIN


@functools.cache
def is_lowered(target: Any) -> bool:
    name, _, overload = str(target).removeprefix("aten.").rpartition(".")
    pure = name.removesuffix("_") if not name.endswith("__") else name
    return f"{pure}.{overload}" in lowered_operators()


@functools.cache
def only_writes(target: Any) -> bool:
    """Whether it gives nothing, as those of optimizers on lists."""
    described = _pytorch.describe_operator(target)
    return target.namespace == "aten" and bool(described.written) and not described.returned


@functools.cache
def decomposition_of(target: Any) -> Any:
    is_native = is_lowered(target) or _pytorch.describe_operator(target).is_view
    return None if is_native or not _pytorch.may_decompose(target) else decompositions().get(target)


def written_arguments(target: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    described = _pytorch.describe_operator(target)
    names = [described.parameters[n][0] for n in described.written] if described.parameters else []
    if target is aten.native_batch_norm.default and args[5]:  # Its schema does not say so.
        names = ["running_mean", "running_var"]
    return [_pytorch.argument(target, args, kwargs, name) for name in names]


def may_size_by_data(target: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Nothing obliges a custom operator to say so."""
    if target is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if target.namespace not in ("aten", "prims"):
        return not is_lowered(target)
    return (
        torch.Tag.dynamic_output_shape in target.tags
        and _pytorch.argument(target, args, kwargs, "output_size") is None
    )

"""Finds the counts for which a rehearsal's tape also holds at 0 and at 1.

PyTorch traces a symbolic size as if it were at least 2. For most operators that makes no difference, and
eight experts that may each get no token, one or several must not need 6,561 recordings. But `squeeze` drops a
size of 1, `x[:2]` has two rows only if there are that many, and `max` raises for none. So this goes by lists.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node as Value

from fatwood import _pytorch
from fatwood._bridge.encoding import Spec
from fatwood._bridge.pairs import Pairs
from fatwood._capture.record.tape import Tape
from fatwood._pytorch.symbols import is_sum_of_products
from fatwood._pytorch.values import LARGEST_INT, flatten

# Beside the pointwise operators, these mean the same for any sizes,
FOR_ANY_SIZES = frozenset(
    """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data _to_copy _unsafe_view addmm alias
    all any arange argsort baddbmm bmm cat clone copy cumsum detach embedding embedding_dense_backward empty
    empty_like empty_strided expand fill flip floor_divide full full_like gather gelu gelu_backward index
    index_add index_copy index_fill index_put _index_put_impl index_select masked_fill masked_scatter mean mm
    mse_loss mse_loss_backward new_empty new_empty_strided new_full new_ones new_zeros nll_loss_backward
    nll_loss_forward ones ones_like permute repeat scalar_tensor scatter scatter_add scatter_reduce
    silu_backward smooth_l1_loss smooth_l1_loss_backward sort stack sum t transpose unsqueeze view zero zeros
    zeros_like
    """.split()
)
# and these wherever each size with a count passes from the first operand to each result.
ALONG_OTHER_DIMS = frozenset(
    """
    amax amin argmax argmin linalg_vector_norm logsumexp max min native_layer_norm select select_backward
    slice slice_backward split split_with_sizes topk unbind var var_mean
    """.split()
)
INDEXING = ("_index", "embedding", "gather", "index", "nll_loss", "scatter")  # How their names start.


def _sizes_in(example: Any) -> Iterator[Any]:
    for item in flatten(example):
        for size in item.shape if isinstance(item, Spec | Pairs) else [item]:
            if isinstance(size, torch.SymInt):
                yield _pytorch.expression(size)


def needing_two(tape: Tape, counts: set[Any]) -> set[Any]:
    """Those of these symbols that must stay at least 2."""
    found: set[Any] = set()
    for value in tape.graph.nodes if counts else ():
        examples = [each.meta.get("val") for each in (value, *value.all_input_nodes)]
        sizes = [size for size in _sizes_in(examples) if size.free_symbols & counts]
        if sizes and value.op == "call_function" and not _allows_any(tape, value, counts):
            found.update(*(size.free_symbols for size in sizes))
        found.update(*(size.free_symbols for size in sizes if not is_sum_of_products(size)))
    return found & counts


def is_indexing(value: Value) -> bool:
    return _name_of(value).startswith(INDEXING)


def indexings(tape: Tape, counts: set[Any]) -> Iterator[tuple[Any, Any]]:
    """Pairs of sizes, of which the first must not exceed the second for an index to stay within its tensor.

    Generated code reads the first element in the place of a bad index, so there must be one. And PyTorch has
    taken it for granted that a count is no less than the other sizes of a gather's index, if they are small.
    """
    for value in tape.graph.nodes if counts else ():
        if not is_indexing(value):
            continue
        name = _name_of(value)
        given: Any = value.args
        indices = _argument(value, "indices")
        if name.startswith("nll_loss"):
            pairs = [(-1, _argument(value, "target"))]
        elif isinstance(indices, list | tuple):
            pairs = [(dim, index) for dim, index in enumerate(indices) if index]
        else:
            pairs = [(_argument(value, "dim") or 0, indices or _argument(value, "index"))]
        indexed = (value if name.endswith("backward") else given[0]).meta["val"]
        for dim, index in pairs if isinstance(indexed, Spec | Pairs) and indexed.shape else ():
            size, example = _expression(indexed.shape[dim]), index.meta["val"]
            if _has_any(size, counts) and isinstance(example, Spec) and example.dtype is not torch.bool:
                yield math.prod(map(_expression, example.shape)), size * LARGEST_INT
        if name.startswith(("gather", "scatter")):
            yield from (pair for pair in _other_sizes(value) if _has_any(pair[1], counts))


def _other_sizes(value: Value) -> Iterator[tuple[Any, Any]]:
    index = _argument(value, "index").meta["val"].shape
    for name in ("self", "src"):
        shape = tensor.meta["val"].shape if isinstance(tensor := _argument(value, name), Value) else ()
        for dim, sizes in enumerate(zip(index, shape, strict=False)):
            if name == "src" or dim != _argument(value, "dim") % len(shape):
                yield _expression(sizes[0]), _expression(sizes[1])


def _name_of(value: Value) -> str:
    target: Any = value.target
    return (
        target.overloadpacket.__name__.removesuffix("_") if getattr(target, "namespace", "") == "aten" else ""
    )


def _argument(value: Value, name: str) -> Any:
    return _pytorch.argument(value.target, value.args, value.kwargs, name)


def _expression(number: Any) -> Any:
    number = number.meta["val"] if isinstance(number, Value) else number
    return _pytorch.expression(number) if isinstance(number, torch.SymInt) else number


def _has_any(size: Any, counts: set[Any]) -> bool:
    return not isinstance(size, int) and bool(size.free_symbols & counts)


def _needs_no_clamping(value: Value, counts: set[Any]) -> bool:
    """Whether its bounds are in order for any counts. An end within a fixed size is an assumption."""
    sizes = _argument(value, "input_sizes") or _argument(value, "self").meta["val"].shape
    size = _expression(sizes[_argument(value, "dim")])
    start, end, step = (_expression(_argument(value, name)) for name in ("start", "end", "step"))
    end = size if end is None or (isinstance(end, int) and end >= LARGEST_INT) else end
    gaps = [start or 0, end - (start or 0)] + [size - end] * _has_any(size, counts)
    return step == 1 and all(map(is_sum_of_products, gaps))


def _allows_any(tape: Tape, value: Value, counts: set[Any]) -> bool:
    def counted(example: Any) -> list[Any]:
        return sorted((size for size in _sizes_in(example) if size.free_symbols & counts), key=str)

    target: Any = value.target
    if "imposed" in value.meta or not hasattr(target, "tags"):  # It checks for itself, or only takes a part.
        return True
    name = _name_of(value)
    given: Any = value.args
    if name == "view" and any(
        size == -1 for size in flatten(given[1:])
    ):  # Of nothing, that may be ambiguous.
        return not any(counted(size.meta["val"]) for size in flatten(given[1:]) if isinstance(size, Value))
    if name == "clone" and value.kwargs.get("memory_format") is torch.contiguous_format:
        # One row would not have been copied, which only a backward pass cannot tell.
        return _pytorch.is_backward(value) and tape.written.isdisjoint([value, tape.root_of(given[0])])
    if name == "expand" and tape.root_of(value) in tape.written:  # Eager raises if the rows overlap.
        return False
    if name == "squeeze":
        shape = given[0].meta["val"].shape
        return len(given) > 1 and not counted([shape[dim] for dim in flatten(given[1])])
    if name in ("slice", "slice_backward") and _needs_no_clamping(value, counts):
        return True
    if name in ALONG_OTHER_DIMS:
        sizes = counted(given[0].meta["val"])
        return bool(sizes) and all(counted(result) == sizes for result in flatten(value.meta["val"]))
    if name == "native_layer_norm_backward":
        return not counted([size.meta["val"] for size in given[2] if isinstance(size, Value)])
    return name in FOR_ANY_SIZES or (bool(name) and torch.Tag.pointwise in target.tags)

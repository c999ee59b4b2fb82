"""What the bridge to autograd asks of PyTorch: the nodes of its graph, and the histories of tensors."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

C: Any = torch._C

Edge = tuple[Any, int]  # A node, and the number of the output of its forward call.

# The usual names under which a formula saves an operand. Any other may be that of a result.
OPERAND_NAMES = frozenset("bias input mat1 mat2 other self weight".split())

# The methods of a node that attach a hook to it, or to a tensor that it made.
HOOK_REGISTRARS = ("_register_hook_dict", "register_hook", "register_prehook")

# Parts of the names of nodes.
LINEAR_IN_EACH_OUTPUT = ("Split", "Unbind", "Rnn", "Lstm", "Gru", "Foreach")

set_grad_enabled = C._set_grad_enabled


def edge_of(tensor: torch.Tensor) -> Edge:
    """Where its gradient goes. A leaf stands for its own node, which only exists while a graph uses it."""
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (id(tensor), 0)


def edges_from(node: Any) -> list[Edge | None]:
    """One for each tensor that its forward call took, and None if that needs no gradient."""
    return [
        after and (id(after.variable) if isinstance(after, C._functions.AccumulateGrad) else after, number)
        for after, number in node.next_functions
    ]


def nodes_behind(first: Iterable[Any], last: Container[Any] = ()) -> Iterator[Any]:
    """These, and all that their gradients pass through, up to the `last` ones."""
    pending, met = list(first), {None}
    while pending:
        if (node := pending.pop()) not in met:
            met.add(node)
            yield node
            pending += [following for following, _ in node.next_functions if node not in last]


def nodes_before(nodes: Iterable[Any], tensors: Iterable[torch.Tensor]) -> set[Any]:
    """Those of the nodes through which a gradient passes on its way to these tensors."""
    users: dict[Any, list[Any]] = collections.defaultdict(list)
    for node in nodes:
        for edge in filter(None, edges_from(node)):
            users[edge[0]].append(node)
    found, pending = set[Any](), [edge_of(tensor)[0] for tensor in tensors]
    while pending:
        found.update(new := users.pop(pending.pop(), ()))
        pending += new
    return found


def leaf_of(node: Any) -> torch.Tensor | None:
    """The tensor whose gradient it accumulates, if it does that."""
    return node.variable if isinstance(node, C._functions.AccumulateGrad) else None


def is_plain_leaf(tensor: Any) -> bool:
    """Whether its gradient only goes to its `.grad`, in its own type."""
    is_hooked = tensor._backward_hooks or tensor._post_accumulate_grad_hooks
    return tensor.is_leaf and not is_hooked and getattr(tensor, "grad_dtype", tensor.dtype) is tensor.dtype


def has_python_hooks(node: Any) -> bool:
    """Only a handle leads to the table of a node's hooks."""
    counts = []
    for register in (node.register_hook, node.register_prehook):
        with register(print) as handle:
            counts.append(len(handle.hooks_dict_ref()))
    return max(counts) > 1


def is_custom(node: Any) -> bool:
    """Whether its formula is not that of an ATen operator."""
    return isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saves_tensors(node: Any) -> bool:
    """Whether it can run only once, unless the graph is retained."""
    return bool(
        node._raw_saved_tensors if hasattr(type(node), "saved_tensors") else _saved_names(node.__class__)
    )


def unpack_each(node: Any) -> Sequence[torch.Tensor | None]:
    """What a custom function has saved, with None for each that is overwritten. Empty if all are lost."""

    def unpack(saved: Any) -> Any:
        with contextlib.suppress(RuntimeError, AttributeError):  # Only later releases have the method.
            return saved.unpack()

    try:
        return list(map(unpack, node._raw_saved_tensors))
    except RuntimeError:
        return ()


def peek_at_saved(node: Any) -> list[torch.Tensor] | None:
    """What a custom function has saved. None if that cannot be seen without running hooks."""
    saved = getattr(node, "_raw_saved_tensors", None)
    if saved is None or any(getattr(each, "unpack_hook", True) for each in saved):
        return None
    return [tensor for each in saved if (tensor := each.data) is not None]


def may_save_its_result(node: Any) -> bool:
    names = {name.removeprefix("_raw_saved_") for name in _saved_names(node.__class__)}
    return saves_tensors(node) and not names <= OPERAND_NAMES


def asks_for_grad_mode(node: Any) -> bool:
    """Whether a custom backward function may have another formula for when it is differentiated."""
    backward = inspect.unwrap(node._forward_cls.backward) if hasattr(node, "_forward_cls") else None
    return "is_grad_enabled" in getattr(getattr(backward, "__code__", None), "co_names", ())


def materializes_gradients(node: Any) -> bool:
    """Whether a custom backward function gets zeros in the place of None. The flag itself cannot be read."""
    if not (function := getattr(node, "_forward_cls", None)):
        return False
    codes = (getattr(inspect.unwrap(f), "__code__", None) for f in (function.forward, function.setup_context))
    return all(code and not any("materialize_grads" in name for name in code.co_names) for code in codes)


def ignores_absence(node: Any) -> bool:
    """Whether its formula is known to be linear, and to take a missing gradient of an output for zeros."""
    return not is_custom(node) and any(word in node.name() for word in LINEAR_IN_EACH_OUTPUT)


def node_class(function: type[torch.autograd.Function]) -> Any:
    return function._backward_cls


def direct_apply(function: Any) -> Any:
    """Its `apply`, without the Python that looks at each argument for the sake of `torch.func`."""
    return vars(C._FunctionBase)["apply"].__get__(None, function)


def has_hooks(tensor: torch.Tensor) -> bool:
    return tensor.retains_grad or bool(tensor._backward_hooks)


def has_hooks_of_a_leaf(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_inside_custom_function() -> bool:
    """Nothing else turns forward-mode differentiation off while it leaves inference mode off."""
    return not C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory and history. Autograd does not take it for a view, so it ignores later writes."""
    with C.DisableTorchFunctionSubclass():
        result: torch.Tensor = _unsafe_view(tensor, tensor.shape)
    return result


_unsafe_view = torch.ops.aten._unsafe_view.default


def is_ordinary_tangent(tangent: torch.Tensor) -> bool:
    """Whether a plan can read it. One that is batched or sparse has no memory of its own."""
    kind: Any = type(tangent)
    return C._has_storage(tangent) and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__

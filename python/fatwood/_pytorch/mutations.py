"""Brings back the custom operators that mutate, which AOTAutograd hides in a pure one that clones.

With the clone and the write as calls of their own, the compiler can drop each clone that nothing needs.
"""

import operator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops import auto_functionalize
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from fatwood._pytorch import describe_operator, storage_identity
from fatwood._pytorch.values import flatten

PURE = getattr(auto_functionalize, "auto_functionalized_v2", None)  # Older versions have one without views.


def bring_back(graph: Graph) -> None:
    for node in [node for node in graph.nodes if node.op == "call_function" and node.target is PURE]:
        bases: Any = node.kwargs["_all_bases"]
        is_usual = isinstance(node.args[0], torch._ops.OpOverload) and not node.meta.get("unbacked_bindings")
        is_taken_apart = all(user.target is operator.getitem for user in node.users)
        has_plain_bases = bases and all(map(_is_like_its_clone, bases)) and _aliases(node) <= set(bases)
        if is_usual and is_taken_apart and has_plain_bases:
            _replace(graph, node)


def hides_an_alias(graph: Graph) -> bool:
    """Whether an operator that is still hidden reads memory that it writes. It would miss its own writes."""
    hiding = (PURE, auto_functionalize.auto_functionalized)
    return any(_aliases(node) for node in graph.nodes if node.op == "call_function" and node.target in hiding)


def _aliases(node: Node) -> set[Node]:
    """The operands that are only read, and share a storage with one that is written."""
    target: Any = node.args[0]
    called = describe_operator(target)
    names = [
        "_all_bases",
        *(name for n, (name, _) in enumerate(called.parameters or ()) if n in called.written),
    ]

    def storages(*, are_written: bool) -> dict[Node, int]:
        operands = flatten([x for name, x in node.kwargs.items() if (name in names) == are_written])
        examples = {x: x.meta.get("val") for x in operands if isinstance(x, Node)}
        return {
            x: storage_identity(value) for x, value in examples.items() if isinstance(value, torch.Tensor)
        }

    written = storages(are_written=True).values()
    return {x for x, storage in storages(are_written=False).items() if storage in written}


def _is_like_its_clone(base: Node | None) -> bool:
    """The operands are described as views of their bases, by strides and offsets."""
    example: Any = base and base.meta["val"]
    if example is None or type(offset := example.storage_offset()) is not int:
        return False
    return not offset and example.is_contiguous()


def _replace(graph: Graph, node: Node) -> None:
    target: Any = node.args[0]
    operands = node.all_input_nodes
    examples: list[Any] = [operand.meta["val"] for operand in operands]

    def call(*values: Any) -> Any:
        given = dict(zip(operands, values, strict=True))
        # Where the operator also reads such a tensor, it must see its own writes, as in eager.
        given |= {base: given[base].clone() for base in flatten(node.kwargs["_all_bases"])}
        kwargs: Any = dict(map_arg(node.kwargs, given.__getitem__))
        return auto_functionalize.auto_functionalized_v2_dense(target, (), **kwargs)

    mode = next(example.fake_mode for example in examples if hasattr(example, "fake_mode"))
    with mode, enable_python_dispatcher():
        parts = make_fx(call)(*examples).graph
    copies = dict(zip((part for part in parts.nodes if part.op == "placeholder"), operands, strict=True))
    with graph.inserting_before(node):
        results = flatten(graph.graph_copy(parts, copies))
    for copy in set(copies.values()).difference(operands):
        copy.meta["stack_trace"] = node.meta.get("stack_trace")
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
        graph.erase_node(user)
    graph.erase_node(node)

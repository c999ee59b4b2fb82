"""Every use of PyTorch's private modules and attributes, and every difference between its versions.

This file and `values` have what both front ends need. `dynamo` and `aot` serve `torch.compile`, `eager` and
`fakes` serve `fatwood.compile`, and `exported` serves `fatwood.export`. They are apart because Dynamo and
SymPy take seconds to import.
"""

import functools
import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._library import simple_registry
from torch._ops import OpOverload

from fatwood._pytorch.values import LARGEST_INT
from fatwood._system.supported import require_torch

require_torch()

# These share memory with their first argument, although their schemas do not say so.
UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}

# Operators outside Core ATen's table whose decompositions are sound, and end in lowered operators.
RARE_OPERATORS = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _euclidean_dist
    _weight_norm_interface aminmax batch_norm_backward col2im cudnn_batch_norm cudnn_batch_norm_backward dist
    glu im2col log_sigmoid_forward multi_margin_loss multilabel_margin_loss_forward narrow_copy norm
    permute_copy renorm unbind_copy view_copy xlogy
"""

VARYING = ("_dynamo_weak_dynamic_indices", "_dynamo_dynamic_indices")  # Attributes of a tensor.


def current_stream_address(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


@dataclass(frozen=True)
class Operator:
    """What the schema of a call's target says. Anything but an ATen-style operator has only a name."""

    name: str
    parameters: tuple[tuple[str, Any], ...] | None = None  # Each one's name and default.
    written: frozenset[int] = frozenset()
    returned: tuple[int | None, ...] = ()  # For each result, the written argument that it is.
    is_view: bool = False
    has_effects: bool = True


@functools.cache
def describe_operator(target: Callable[..., Any]) -> Operator:
    if not isinstance(target, OpOverload):
        return Operator(getattr(target, "__name__", str(target)))
    schema = target._schema
    aliases = {
        position: argument.alias_info.before_set
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    }
    returned = tuple(
        next(
            (
                n
                for n, names in aliases.items()
                if result.alias_info and result.alias_info.before_set == names
            ),
            None,
        )
        for result in schema.returns
    )
    shares_memory = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    return Operator(
        name=str(target),
        parameters=tuple((argument.name, argument.default_value) for argument in schema.arguments),
        written=frozenset(aliases),
        returned=returned,
        is_view=target.namespace == "aten"
        and (shares_memory or target.overloadpacket.__name__ in UNDECLARED_VIEWS),
        has_effects=not schema.returns or bool(aliases) or torch.Tag.nondeterministic_seeded in target.tags,
    )


@functools.cache
def scalar_parameters(target: Any) -> list[str]:
    """The names of those whose numbers are converted to the type of the tensors."""
    return [parameter.name for parameter in target._schema.arguments if "number" in str(parameter.type)]


def decompositions(lowered: frozenset[str]) -> dict[Any, Any]:
    """PyTorch's decompositions, for the operators that Fatwood does not lower itself."""
    table = {**_rare_decompositions(), **dict(core_aten_decompositions().items())}
    return {
        target: function
        for target, function in table.items()
        if isinstance(target, OpOverload)
        and str(target).removeprefix("aten.") not in lowered
        and not describe_operator(target).is_view
    }


@functools.cache
def _own_decompositions() -> dict[Any, Any]:
    """Without those of composite operators, for which PyTorch would look at all its operators."""
    core = getattr(torch._decomp, "_core_aten_decompositions_post_autograd", core_aten_decompositions)
    return {**_rare_decompositions(), **core()}


def _rare_decompositions() -> dict[Any, Any]:
    return get_decompositions(
        [getattr(torch.ops.aten, name) for name in RARE_OPERATORS.split() if hasattr(torch.ops.aten, name)]
    )


@functools.cache
def may_decompose(target: OpOverload) -> bool:
    """Unless it is true, `decompositions` does not have the operator. It is much quicker to tell."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return target in _own_decompositions() or (
        target.namespace == "aten" and target.has_kernel_for_dispatch_key(composite)
    )


def expression(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """Its SymPy expression."""
    return value.node.expr


def example_and_bound(value: Any) -> tuple[int | None, int | None]:
    """Its value when traced, and the least that guards allow. A data-dependent size has neither."""
    if value.node.hint is None:
        return None, None
    if not hasattr(value.node, "shape_env"):  # It is one of `kept_sizes`.
        return value.node.hint, value.node.lower
    lower = value.node.shape_env.bound_sympy(value.node.expr).lower
    return int(value.node.hint), int(lower) if lower.is_Integer and abs(lower) < LARGEST_INT else None


def simpler_sizes(value: Any) -> dict[Any, Any] | None:
    """For a size of a rehearsal, the divisions and the like that its guards equate with something simpler.

    PyTorch replaces only symbols. So after it has assumed that `(s + 7) // 8` is 1, that and 1 are one size
    to it, and two to any other algebra. Dynamo may yet add guards that do not hold, so its sizes have None.
    """
    if not (table := getattr(value.node, "table", None)):
        return None
    found: dict[Any, Any] = {}
    for relation in table.assumptions():
        if type(relation).__name__ == "Equality" and not table.stage_of(relation):
            difference = relation.lhs - relation.rhs
            # Only the longest term is replaced, so that replacing comes to an end.
            terms = difference.as_coefficients_dict()
            term = max(terms, key=lambda term: (not term.is_Atom, len(str(term)), str(term)))
            if abs(terms[term]) == 1 and not (term.is_Atom or term.is_Mul):
                rest = term - terms[term] * difference
                found[term] = rest if rest.is_Integer else found.get(term, rest)
    return found


def home_of_scans() -> Any:
    """The Python module that defines `associative_scan`, if this PyTorch has one."""
    name = "torch._higher_order_ops.associative_scan"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def append_node(
    graph: Any, op: str, name: str, target: Any, args: Any, kwargs: dict[str, Any]
) -> torch.fx.Node:
    """As `create_node`, without its slow searches through the arguments and for a free name."""
    node = torch.fx.Node(graph, name, op, target, args, kwargs)
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def mark_varying(tensor: torch.Tensor, dim: int) -> None:
    """As `torch._dynamo.maybe_mark_dynamic` does."""
    vars(tensor)[VARYING[0]] = {dim % tensor.dim()}


def varying_dims(tensor: torch.Tensor) -> set[int]:
    """Those that have been marked as dynamic."""
    return {dim for name in VARYING for dim in vars(tensor).get(name, ())}


def output_node(graph: torch.fx.Graph) -> Any:
    return next(iter(reversed(graph.nodes)))


def graph_modules(traced: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    """The module itself, and the bodies of its checkpoints, conditions and custom functions."""
    return [part for part in traced.modules() if isinstance(part, torch.fx.GraphModule)]


def is_tangent(placeholder: torch.fx.Node) -> bool:
    is_backward_state = type(placeholder.meta.get("val")).__name__ == "BackwardState"
    return "tangents" in str(placeholder.target) or is_backward_state


def inputs_overwritten_afterwards(graph: torch.fx.Graph) -> set[torch.fx.Node]:
    """The inputs whose new values the graph returns, for AOTAutograd to copy in."""
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    if not (outputs := output_node(graph).meta.get("desc")):
        # Older versions do not say, but clone such an input before anything else.
        return {
            node for node in inputs if [user.target for user in node.users] == [torch.ops.aten.clone.default]
        }
    written = [output.mutated_input for output in outputs if hasattr(output, "mutated_input")]
    return {node for node in inputs if node.meta.get("desc") in written}


def is_backward(node: torch.fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def mark_backward(node: torch.fx.Node) -> None:
    node.meta["partitioner_tag"] = "is_backward"


def is_in_a_pass(node: torch.fx.Node) -> bool:
    """Whether it is part of a backward pass, be that the half of a joint graph or inside a training step."""
    return is_backward(node) or "is_in_a_pass" in node.meta


def checkpoint_of(node: torch.fx.Node) -> int:
    """A number for the checkpoint that is to recompute it, or 0. A policy may exempt some operators."""
    if "RECOMPUTE" in getattr(node.meta.get("recompute"), "name", "") and not is_backward(node):
        return 1 + int(node.meta.get("ac_graph_id", 0))
    return int(node.meta.get("checkpoint", 0))


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32) if precision is None else bool(precision == "tf32")


storage_identity: Callable[[torch.Tensor], int] = vars(torch._C)["_storage_address"]


def implementation_address(tensor: torch.Tensor) -> int:
    return int(tensor._cdata)


def version_of(tensor: torch.Tensor) -> int:
    """It counts writes, but for those through `.data` and in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def stall(gpu: torch.device, cycles: int) -> None:
    with torch.cuda.device(gpu):
        torch.cuda._sleep(cycles)


def is_wrapped_by_dynamo(target: object) -> bool:
    return hasattr(target, "_torchdynamo_orig_callable") or hasattr(target, "_orig_mod")


def unwrapped_module(module: Any) -> Any:
    """What either front end was given."""
    return getattr(module, "_fatwood_original", getattr(module, "_orig_mod", module))


def reads_only_sizes(target: object) -> bool:
    """As `zeros_like` does of its operand."""
    return isinstance(target, OpOverload) and bool(
        re.fullmatch(r"aten::(new_\w+|\w+_like)", target._schema.name)
    )


def draws_numbers(target: object) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def argument(target: Any, args: Any, kwargs: dict[str, Any], name: str) -> Any:
    """None also if the operator has no such parameter."""
    for position, (parameter, default) in enumerate(describe_operator(target).parameters or ()):
        if parameter == name:
            return args[position] if position < len(args) else kwargs.get(name, default)
    return None


def call_draws(target: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """ATen's attention, dropout and recurrent layers are tagged as random, whatever their arguments."""
    if not draws_numbers(target):
        return False
    switches = (argument(target, args, kwargs, name) for name in ("dropout_p", "dropout", "train"))
    return target.namespace != "aten" or 0 not in switches


def has_outside_effects(target: Any) -> bool:
    """Whether it may do more than give results and write to its arguments."""
    if not isinstance(target, OpOverload):
        return getattr(target, "__name__", "") == "with_effects"
    if target.namespace in ("aten", "profiler"):
        return False
    is_silent = not target._schema.returns and not describe_operator(target).written
    declared = getattr(
        simple_registry.singleton.find(target.name()), "effect", None
    )  # Old versions have none.
    return "c10d" in target.namespace or is_silent or bool(declared and declared.effect)

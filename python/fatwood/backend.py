"""The backend that `torch.compile` finds under the name "fatwood"."""

import functools
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Graph, GraphModule, Node

from fatwood import _aliasing, _checkpointed, _core, _masks, _progress, _pytorch
from fatwood._compiler import decompositions
from fatwood._dry_run import ViewCheck
from fatwood._inspect.journal import Event, Kind, note
from fatwood._options import Options, read_options
from fatwood._pytorch import aot
from fatwood._results import made_distinct
from fatwood._stats import totals
from fatwood._tracer import source_of
from fatwood._values import flatten
from fatwood._verify import compile_verified

Boxed = Callable[[list[Any]], Any]


def backend(
    module: GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    title = name or aot.traced_function()
    chosen = read_options(mode, options)
    overlaps = _aliasing.Overlaps(example_inputs)
    doubtful = _aliasing.doubtful_views(module.graph)
    _masks.move_row_masks_to_results(module)
    products = totals.quantized_products
    try:
        with _progress.shown(title):
            compiled, written = aot.capture(
                module,
                example_inputs,
                compile_inference=functools.partial(_compile_inference, chosen, title),
                partition=functools.partial(_partition, chosen, title),
                compile_half=_compile_half,
                table=decompositions(),
                inputs_overlap=bool(overlaps.traced),
            )
    except (TypeError, AssertionError) as error:
        if not (overlaps.traced and chosen.fallback):
            raise
        reason = f"this PyTorch cannot trace its inputs, which overlap ({error})"
        _report_uncompiled(module, title, reason, ["overlapping inputs"])
        return module
    compiled = _checkpointed.watched(compiled, products)
    held = aot.held_tensors(module)
    if not (written or held or doubtful):
        return compiled

    is_sound = not (overlaps.traced and _aliasing.returns_a_symbolic_view_of_an_input(module.graph))
    loses_a_copy = written and _aliasing.takes_a_copy_for_a_view(module.graph)
    views = ViewCheck(module, {} if held and written else doubtful, written)  # Held buffers have no spares.

    def run_if_as_traced(*inputs: Any) -> Any:
        if any(table.get(name) is not tensor for table, name, tensor in held):
            kind, reason = "replaced weights", "a weight has been replaced, and this PyTorch misses that"
        elif loses_a_copy:
            kind, reason = "copied inputs", "tracing took a copy of a written input for a view of it"
        elif written and not (is_sound and overlaps.among(inputs) == overlaps.traced):
            kind = "overlapping inputs"
            reason = "it writes to an input, and its inputs overlap in a way that tracing did not capture"
        elif views.fails(inputs):
            kind, reason = "mistaken views", "tracing took a copy for a view, or a view for a copy"
        else:
            return compiled(*inputs)
        if not chosen.fallback:
            raise _core.UnsupportedError(f"the graph would fall back to ATen, since {reason}")
        _report_uncompiled(module, title, reason, [kind])
        return module(*inputs)

    return run_if_as_traced


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Fatwood runs this graph through ATen, uncompiled: {reason}", RuntimeWarning, stacklevel=2)


def _report_uncompiled(module: GraphModule, title: str, reason: str, fallbacks: list[str]) -> None:
    _warn_once(reason)
    for name in fallbacks:
        totals.fallbacks[name] += 1
    lines = (source_of(node) for node in module.graph.nodes if node.op != "placeholder")
    note(Event(Kind.FALLBACK, title, reason, next(lines)), is_new=False)


def _leave_to_aten(module: GraphModule, options: Options, title: str, error: Exception) -> None:
    if not options.fallback:
        raise error
    calls = [
        _pytorch.describe_operator(node.target) for node in module.graph.nodes if node.op == "call_function"
    ]
    _report_uncompiled(module, title, str(error), [called.name for called in calls if called.parameters])


def _uncompiled(module: GraphModule) -> Boxed:
    return aot.boxed(lambda inputs: module.forward(*inputs))


def _compile_inference(options: Options, title: str, module: GraphModule, _inputs: list[Any]) -> Boxed:
    _aliasing.return_views_of_inputs_themselves(module.graph, -1)
    _masks.drop_constant_masks(module)
    try:
        return aot.boxed(compile_verified(module, options, -1, title).forward)
    except (_core.UnavailableError, _core.UnsupportedError) as error:
        _leave_to_aten(module, options, title, error)
        return _uncompiled(module)


def _compile_half(module: GraphModule, _inputs: list[Any]) -> Boxed:
    program = module.meta.get("fatwood_program")
    return _uncompiled(module) if program is None else aot.boxed(program)


def _stand_in(
    program: Callable[[list[Any]], list[Any]], inputs: list[tuple[str, Any]], outputs: list[Any]
) -> GraphModule:
    """A graph that only calls a program. AOTAutograd learns from its signature what is saved.

    An input is a name and the node's facts. An output is its node's facts, or None if it is always None.
    """

    def run_program(*args: Any) -> list[Any]:
        return program(list(args))

    def described(node: Node, facts: dict[str, Any]) -> Node:
        node.meta.update(facts)
        return node

    graph = Graph()
    call = graph.call_function(
        run_program, tuple(described(graph.placeholder(name), facts) for name, facts in inputs)
    )
    graph.output(
        tuple(
            None if facts is None else described(graph.call_function(operator.getitem, (call, n)), facts)
            for n, facts in enumerate(outputs)
        )
    )
    module = GraphModule({}, graph)
    module.meta["fatwood_program"] = program
    return module


def _facts(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Node):
        return {"val": value.meta.get("val")}
    return None if value is None else {"val": value}


def _partition(
    options: Options, title: str, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **rest: Any
) -> tuple[GraphModule, GraphModule]:
    _aliasing.return_views_of_inputs_themselves(joint.graph, num_fwd_outputs)
    _masks.drop_constant_masks(joint)
    try:
        compiled = compile_verified(joint, options, num_fwd_outputs, title)
        program, backward = compiled.forward, compiled.backward()
    except (_core.UnavailableError, _core.UnsupportedError) as error:
        _leave_to_aten(joint, options, title, error)
        return aot.default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **rest)

    placeholders = [node for node in joint.graph.nodes if node.op == "placeholder"]
    primals = [(node.name, _facts(node)) for node in placeholders if not _pytorch.is_tangent(node)]
    tangents = [(node.name, _facts(node)) for node in placeholders if _pytorch.is_tangent(node)]
    outputs = [_facts(value) for value in flatten(_pytorch.output_node(joint.graph).args[0])]
    sizes = [{"val": size} for size in compiled.saved_sizes]
    tensors = [aot.facts_of_a_saved_tensor() for _ in range(compiled.saved_tensor_count)]
    saved = [(f"saved_{n}", {"val": None} | facts) for n, facts in enumerate(sizes + tensors)]

    def forward(given: list[Any]) -> list[Any]:
        return made_distinct(program(given), num_fwd_outputs)

    return (
        _stand_in(forward, primals, outputs[:num_fwd_outputs] + tensors + sizes),
        _stand_in(backward, saved + tangents, outputs[num_fwd_outputs:]),
    )

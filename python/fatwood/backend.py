"""The backend that `torch.compile` finds under the name "fatwood"."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fatwood import _core
from fatwood._diagnostics import progress, uncompiled
from fatwood._diagnostics.stats import totals
from fatwood._dynamo import aliasing, checkpointed, flex, masks, numbers, tracing
from fatwood._dynamo.branches import Branches
from fatwood._dynamo.dependents import Dependents
from fatwood._dynamo.fallback import Fallback
from fatwood._dynamo.stages import Stages
from fatwood._options import read_options
from fatwood._pytorch import aot, dynamo, engine
from fatwood._run.compiler import decompositions


def backend(
    module: GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    title = name or dynamo.traced_function()
    chosen = read_options(mode, options)
    fallback = Fallback(module, chosen, title)
    _require_faithful_trace(module, example_inputs, fallback)
    if aliasing.replaces_memory(module):
        return fallback.always("gives a tensor other memory, as an assignment to .data does")
    overlaps = aliasing.Overlaps(example_inputs)
    flex.replace_flex_attention(module)
    masks.move_row_masks_to_results(module)
    products, dependents, branches = totals.quantized_products, Dependents(), Branches()
    stages = Stages(module, chosen, title)

    def see(inputs: Sequence[Any], results: Sequence[Any]) -> None:
        dependents.find(results)
        branches.find(inputs, results)

    try:
        with progress.shown(title), tracing.corrected(module, see):
            compiled, written = aot.capture(
                module,
                example_inputs,
                stages,
                table=decompositions(),
                inputs_overlap=bool(overlaps),
            )
    except (_core.UnavailableError, _core.UnsupportedError) as error:
        if not chosen.fallback:
            raise
        return fallback.always(uncompiled.failure_of(error))
    except (TypeError, AssertionError) as error:
        if not (overlaps and chosen.fallback):
            raise
        return fallback.always(f"has inputs that overlap, which this PyTorch cannot trace ({error})")
    if branches.forks and not (aot.has_only_own_results() and branches.can_separate(example_inputs)):
        return fallback.always("has a custom autograd.Function whose outputs go to different results")
    if stages.has_constant_term and any(users != branches.everything for users in branches.customs):
        return fallback.always("has a gradient with a term that only some results bring, and none affects")
    if aot.has_only_own_results():
        compiled = branches.separated(
            compiled,
            has_constant_gradient=stages.has_constant_gradient,
            has_constant_term=stages.has_constant_term,
        )
    compiled = checkpointed.watched(compiled, products)
    find_obstacle = _obstacle_finder(module, overlaps, written)

    def run(*inputs: Any) -> Any:
        if reason := find_obstacle(inputs):
            return fallback.run(reason, *inputs)
        results = compiled(*inputs)
        dependents.watch(results)
        return results

    return run


def _require_faithful_trace(module: GraphModule, inputs: list[Any], fallback: Fallback) -> None:
    """Adds the guards that Dynamo leaves out, and rejects a graph that is not what the Python does."""
    dynamo.guard_hooks()
    if dynamo.has_drawn_in_python():
        fallback.skip_frame("draws from Python's random numbers in a way that Dynamo would repeat")
    if dynamo.has_lost_a_subclass(module.graph, inputs):
        fallback.skip_frame(
            "has a tensor whose __torch_function__ computes on its result, which Dynamo mistraces"
        )
    if symbols := numbers.unfaithful_symbols(module.graph):
        dynamo.retrace_with_constants(symbols)
        fallback.skip_frame("does arithmetic on a symbolic number that tracing rounds otherwise than Python")


def _obstacle_finder(
    module: GraphModule, overlaps: aliasing.Overlaps, written: list[int]
) -> Callable[[tuple[Any, ...]], str | None]:
    """A function that tells why the compiled graph would be wrong for these inputs, if it would."""
    held = dynamo.held_tensors(module)
    is_sound = not (overlaps and aliasing.returns_a_symbolic_view_of_an_input(module.graph))
    overlaps_hold = overlaps.guard(written)
    loses_a_copy = written and aliasing.takes_a_copy_for_a_view(module.graph)

    def find(inputs: tuple[Any, ...]) -> str | None:
        if engine.is_forward_mode_on() and any(map(engine.has_tangent, inputs)):
            return "is called under forward-mode differentiation"
        if held and any(table.get(name) is not tensor for table, name, tensor in held):
            return "has a weight that has been replaced, which this PyTorch misses"
        if loses_a_copy:
            return "returns a copy of a written input, which tracing took for a view"
        if written and not (is_sound and overlaps_hold(inputs)):
            return "writes to an input, and its inputs overlap in a way that tracing did not capture"
        return None

    return find

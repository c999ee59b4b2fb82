"""Records the backward pass of a rehearsed call, by running autograd's engine on fake tangents."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node as Value

from fatwood import _pytorch
from fatwood._autograd.histories import Histories, Walk, mask_of, members, union
from fatwood._capture.record.recorder import Recorder
from fatwood._capture.record.results import Results
from fatwood._capture.record.tape import Tape
from fatwood._capture.record.trace import Gradients, Trace
from fatwood._capture.refusal import UnreplayableError
from fatwood._capture.watch.nodes import Node
from fatwood._pytorch import autograd, eager, engine, fakes
from fatwood._pytorch.values import dense_strides


def record_backward(
    recorder: Recorder,
    world: fakes.World,
    trace: Trace,
    leaves: Mapping[Node, torch.Tensor],
    watched: Callable[..., Any],
) -> None:
    """`leaves` are the fakes of the inputs. `watched` makes a call that may run the user's code."""
    tape, log = recorder.tape, recorder.log
    numbers = {node: n for n, node in enumerate(tape.inputs, len(tape.symbols))}
    inputs = {numbers[node]: fake for node, fake in leaves.items() if fake.requires_grad and node in numbers}
    outputs = {n: tensor for n, tensor in enumerate(trace.results.tensors) if tensor.requires_grad}
    made_leaves = [n for n, tensor in outputs.items() if tensor.is_leaf]
    inputs |= dict(enumerate(map(outputs.pop, made_leaves), len(tape.symbols) + len(tape.inputs)))
    if not outputs:
        raise UnreplayableError("makes a tensor that collects gradients", is_transient=True)
    if made_leaves:
        log.operators.obstacle = "makes a tensor that collects gradients"
    for value in tape.graph.nodes:  # A derivative that the call takes itself is part of its forward half.
        value.meta.pop("is_in_a_pass", None)
    walk, results, histories = _survey(trace.results, outputs, inputs)
    log.end_forward(results, walk.edges)

    tangents = [world.tensor(o, o.shape, dense_strides(list(o.shape), o.stride())) for o in outputs.values()]
    for tangent in tangents:
        tape.add_tangent(tangent)
    used_in_forward = {value for value in tape.inputs.values() if value.users}
    tape.is_backward = True
    with recorder, eager.without_autocast(), log.watching_backward():
        watched(engine.run_engine, list(outputs.values()), tangents)
    if not tape.written.isdisjoint(tape.tangents):
        raise UnreplayableError("changes a gradient in place in its backward pass")
    found = {n: tape.value_of(fake.grad) for n, fake in inputs.items() if fake.grad is not None}
    values = {n: value for n, value in found.items() if value}
    if not values or len(values) < len(found):
        raise UnreplayableError("gives a result whose gradient goes to no tensor that it was given")

    sources = _tangent_sources(tape, list(outputs))
    reach = walk.output_users({n: autograd.edge_of(output) for n, output in outputs.items()})
    for node, value in log.custom_gradients:
        if node in reach and not sources[tape.root_of(value)]:
            histories.needs.add((mask_of(outputs) & ~(users := union(reach[node].values())), users))
    for n, value in values.items():
        if source := sources[tape.root_of(value)]:
            histories.needs.add((histories.users.get(n, 0) & ~source, source))
    histories.needs = {(others, needed) for others, needed in histories.needs if others}
    log.custom_gradients.clear()
    # A reentrant checkpoint gives gradients to weights that autograd's graph does not lead to.
    histories.users = {n: histories.users.get(n, 0) | sources[tape.root_of(v)] for n, v in values.items()}
    if not log.operators.obstacle and any(sources[tape.root_of(value)] for value in log.hook_operands):
        log.operators.obstacle = "has a hook on the gradient of a tensor that it makes"
    if tape.has_effects:
        log.operators.obstacle = "calls a custom operator that has effects"
    if histories.has_unknown_formula or ((histories.forks or histories.needs) and log.operators.obstacle):
        raise UnreplayableError("has a backward formula that depends on which results get a gradient")
    if log.draws_in_backward and len(outputs) > 1:
        raise UnreplayableError("has several results, and draws random numbers in its backward pass")
    for n, (node, value) in enumerate(tape.inputs.items(), len(tape.symbols)):
        if value in log.read_unsaved and value not in used_in_forward:
            log.operators.unchecked.add(n)
        elif value in log.read_unsaved and n in inputs and not isinstance(node.value, torch.nn.Parameter):
            # Eager lets it change meanwhile, and the backward program may compute activations again from it.
            # Weights, such as the codes and scales of a quantized one, seldom do, and their versions are
            # checked.
            raise UnreplayableError("has a custom backward that reads an input without save_for_backward")
    trace.gradients = Gradients(list(values.values()), histories, log.operators, made_leaves)


def _survey(
    made: Results, outputs: dict[int, torch.Tensor], inputs: dict[int, torch.Tensor]
) -> tuple[Walk, dict[int, torch.Tensor], Histories]:
    """The graph, the results that need a place in it, and their histories.

    A view that nothing is computed from needs none: it is made after the bridge has done its work.
    """
    first = len(made.tensors)
    candidates = outputs | {first + n: view.tensor for n, view in enumerate(made.views)}
    edges = {n: autograd.edge_of(tensor) for n, tensor in candidates.items()}
    walk = Walk(edges.values(), {n: autograd.edge_of(fake) for n, fake in inputs.items()})
    nearest = walk.nearest(edges)
    parents = {n: list(members(nearest[node][0])) for n, (node, _) in edges.items()}
    needed = {n for n in edges if n >= first and any(parent >= first for parent in parents[n])}
    needed |= {parent for found in parents.values() for parent in found if parent >= first}
    results, geometries = dict(outputs), {}
    for number, n in enumerate(sorted(needed), first):
        base = next((made.views[parent - first] for parent in parents[n] if parent >= first), None)
        results[number], geometries[number] = candidates[n], made.take_view(made.views[n - first], base)
    stops = {n: autograd.edge_of(tensor) for n, tensor in results.items()}
    return walk, results, walk.histories(stops, geometries)


def _tangent_sources(tape: Tape, outputs: list[int]) -> Mapping[Value, int]:
    """For each root, a mask of the outputs whose tangents it depends on."""
    sources = defaultdict(int, {tangent: 1 << n for tangent, n in zip(tape.tangents, outputs, strict=True)})
    for value in tape.graph.nodes:
        mask = 0
        for operand in () if _pytorch.reads_only_sizes(value.target) else value.all_input_nodes:
            mask |= sources[tape.root_of(operand)]
        for root in (tape.root_of(value), *tape.writes.get(value, ())):
            sources[root] |= mask
    return sources

"""Records the backward pass of a rehearsed call, by running autograd's engine on fake tangents."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fatwood._capture.record.recorder import Recorder
from fatwood._capture.record.trace import Trace
from fatwood._capture.refusal import UnreplayableError
from fatwood._capture.watch.state import Node
from fatwood._pytorch import eager, fakes
from fatwood._values import dense_strides


def record_backward(
    recorder: Recorder,
    world: fakes.World,
    trace: Trace,
    leaves: Mapping[Node, torch.Tensor],
    watched: Callable[..., Any],
) -> None:
    """`leaves` are the fakes of the inputs. `watched` makes a call that may run the user's code."""
    tape = recorder.tape
    trace.differentiable = [tensor.requires_grad for tensor in trace.results.tensors]
    outputs = [tensor for tensor in trace.results.tensors if tensor.requires_grad]
    tangents = [world.tensor(o, o.shape, dense_strides(list(o.shape), o.stride())) for o in outputs]
    for tangent in tangents:
        tape.add_tangent(tangent)
    tape.is_backward = True
    with recorder, eager.without_autocast():
        watched(eager.run_engine, outputs, tangents)
    if not tape.written.isdisjoint(tape.tangents):
        raise UnreplayableError("changes a gradient in place in its backward pass")
    for node, fake in leaves.items():
        if fake.requires_grad and fake.grad is not None:
            trace.gradients[node] = tape.value_of(fake.grad)
    if not trace.gradients or None in trace.gradients.values():
        raise UnreplayableError("gives a result whose gradient goes to no tensor that it was given")

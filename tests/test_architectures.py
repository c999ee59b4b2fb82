"""Outputs and gradients of real models. `make test` runs a few, and `make sweep-models` all."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fatwood
from architectures import ARCHITECTURES
from fatwood._bridge import tracer
from support import compiled, on_each_device, on_each_front_end, relative_error

# Dynamo never passes these on: it breaks the graph at a mask as an index, and Mixtral does without it.
# The second falls back only for the gradient of the weights.
LEFT_TO_ATEN = {"aten.index.Tensor", "aten._grouped_mm.default"}
QUICK = {"llama", "t5", "resnet", "gat"}


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def outputs_and_gradients(model, run, inputs):
    model.zero_grad()
    result = run(**inputs)
    leaves = tree_leaves(result.to_tuple() if hasattr(result, "to_tuple") else result)
    outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    weights = [
        torch.arange(output.numel(), device=output.device).view(output.shape).cos() for output in outputs
    ]
    torch.autograd.backward(outputs, weights)
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return [output.detach() for output in outputs], gradients


@on_each_front_end
@on_each_device
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.sweep) for n in ARCHITECTURES]
)
def test_outputs_and_gradients_match_eager(name, device, compile, monkeypatch):
    calls, trace_call = [], tracer.Tracer._trace_call_function
    monkeypatch.setattr(
        tracer.Tracer, "_trace_call_function", lambda *args: calls.append(1) or trace_call(*args)
    )
    model, inputs = ARCHITECTURES[name]()
    model = model.to(device).eval()
    for module in model.modules():
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    inputs = {key: value.to(device) for key, value in inputs.items()}
    twin = copy.deepcopy(model)

    run = compile(model)
    before = []
    for _ in range(3):  # Some models set themselves up in their first call.
        before.append(fatwood.stats())
        outputs, gradients = outputs_and_gradients(model, run, inputs)
        expected_outputs, expected_gradients = outputs_and_gradients(twin, twin, inputs)

    assert outputs
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert relative_error(actual, expected) < 1e-4
    largest = max(float(gradient.norm()) for gradient in expected_gradients)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() <= 1e-3 * expected.norm() + 1e-5 * largest
    torch.testing.assert_close(list(model.buffers()), list(twin.buffers()), rtol=1e-4, atol=1e-5)
    stats = fatwood.stats()
    print(f"{name}: {len(calls)} nodes, fallbacks {stats.fallbacks}")
    assert stats.runs >= before[-1].runs + 2
    assert stats.uncompiled == before[1].uncompiled
    of_aten = {name for name in stats.fallbacks if name.startswith("aten.")}  # Custom operators stay.
    assert of_aten <= (set() if compile is compiled else LEFT_TO_ATEN)

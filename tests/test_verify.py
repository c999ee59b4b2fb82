"""`verify=True` finds a fault that is planted in the compiler, and none where there is none."""

import copy
import re
import runpy
import warnings

import pytest
import torch
import transformers

import fatwood
from fatwood._bridge import tracer
from fatwood._capture.watch import libraries
from support import on_each_device, on_each_front_end


@pytest.fixture
def mistake(monkeypatch):
    """A function that makes the compiler take one operator for another."""

    def plant(right, wrong):
        original = tracer.Tracer.__init__

        def trace(self, module, *arguments, **options):
            nodes = [node for node in module.graph.nodes if node.target is right]
            for node in nodes:
                node.target = wrong
            original(self, module, *arguments, **options)
            for node in nodes:
                node.target = right

        monkeypatch.setattr(tracer.Tracer, "__init__", trace)

    return plant


def layer(x, weight):
    hidden = (x @ weight).relu()
    wave = hidden.sin()
    return (wave * x).sum(1)


def fault_of(run, *inputs):
    with pytest.raises(fatwood.VerificationError) as caught:
        for _ in range(2):
            run(*inputs)
    return str(caught.value)


@on_each_device
@on_each_front_end
def test_the_first_wrong_operator_is_named_and_reproduced(compile, device, mistake, monkeypatch):
    mistake(torch.ops.aten.sin.default, torch.ops.aten.cos.default)
    message = fault_of(compile(layer, verify=True), *torch.randn(2, 8, 8, device=device))
    assert re.search(
        rf"is aten.sin.default, at \S*test_verify.py:{layer.__code__.co_firstlineno + 2}", message
    )
    script = re.search(r"run (\S+reproduce.py)", message)[1]
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(script)
    monkeypatch.undo()
    assert runpy.run_path(script)["function"].__code__.co_argcount == 1


@on_each_device
@on_each_front_end
def test_attention_without_dropout_is_not_left_to_aten(compile, device):
    run, x = compile(torch.nn.functional.scaled_dot_product_attention, verify=True), torch.randn(1, 2, 8, 16)
    for _ in range(2):
        run(*[x.to(device)] * 3)
    assert fatwood.stats().runs
    assert not fatwood.stats().library_calls


@on_each_front_end
def test_a_fault_in_the_backward_pass_is_found(compile, mistake):
    mistake(torch.ops.aten.cos.default, torch.ops.aten.sin.default)
    message = fault_of(compile(layer, verify=True), torch.randn(8, 8), torch.randn(8, 8, requires_grad=True))
    assert "is aten.cos.default" in message


@on_each_device
@on_each_front_end
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_no_fault(compile, device, dtype):
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=100, use_cache=False)
    run = compile(transformers.GPT2LMHeadModel(config).to(device, dtype), verify=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Fatwood")
        for length in (8, 8, 12, 14):
            tokens = torch.randint(100, (2, length), device=device)
            run(tokens, labels=tokens).loss.backward()
    assert fatwood.stats().runs >= 4


@on_each_front_end
def test_a_sum_that_rounding_tips_over_a_step_is_no_fault(compile):
    """Two rows are at right angles to a column, so rounding decides the signs of their products."""
    for seed in range(8):
        torch.manual_seed(seed)
        fatwood.reset()
        run = compile(lambda x, weight: (x @ weight).relu(), verify=True)
        x, weight = torch.randn(32, 300), torch.randn(300, 40)
        column = weight[:, 0]
        x[:2] -= (x[:2] @ column / (column @ column)).outer(column)
        for _ in range(3):
            run(x, weight.requires_grad_()).sum().backward()
        assert fatwood.stats().runs


@on_each_front_end
def test_verifying_changes_state_and_draws_numbers_only_once(compile):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout())
    other, x = copy.deepcopy(model), torch.randn(4, 8)

    def outcome(run, owner):
        torch.manual_seed(1)
        return [run(x) for _ in range(3)], owner.state_dict(), torch.rand(1)

    torch.testing.assert_close(outcome(compile(model, verify=True), model), outcome(other, other))


class Hidden:
    """State that a test keeps from the guards, to stand for a hole that nobody has thought of."""

    gain, prints, label = 2.0, False, "one"


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x):
        return x.clone()

    @staticmethod
    def backward(_ctx, gradient):
        return gradient * Hidden.gain


def _noting(x, notes):
    if Hidden.gain > 2:
        notes["seen"] = True
    return x * 2


HOLES = {
    "for the result, its error": lambda x, _notes: x * Hidden.gain,
    r"the result\[1\] is 'one', not 'two'": lambda x, _notes: (x * 2, Hidden.label),
    "this time it prints": lambda x, _notes: (Hidden.prints and print("hello"), x * 2)[1],
    r"it would not change args\[1\]": _noting,
    r"for args\[1\]\[0\]\[1\], its error": lambda x, notes: notes.update(last=x * Hidden.gain),
    "a tensor that it writes to": lambda x, _notes: (x.detach().mul_(Hidden.gain), None)[1],
    "for the gradient": lambda x, _notes: Scaled.apply(x).sin(),
}


@pytest.mark.parametrize("message", HOLES)
def test_a_hole_in_the_guards_is_found(message, monkeypatch):
    monkeypatch.setattr(libraries, "is_bookkeeping", lambda namespace, _name: namespace.owner is Hidden)
    run = fatwood.compile(HOLES[message], verify=True, strict=True)
    for _ in range(3):
        run(torch.randn(4, requires_grad="writes" not in message), {})
    assert fatwood.stats().runs >= 2
    for name, value in {"gain": 3.0, "prints": True, "label": "two"}.items():
        monkeypatch.setattr(Hidden, name, value)
    with pytest.raises(fatwood.VerificationError, match=message):
        run(torch.randn(4, requires_grad="writes" not in message), {})

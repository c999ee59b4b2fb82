"""Through the backend, gradients are eager's, or a clear error is raised."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import fatwood
from support import compiled, needs_torch, on_each_device


def gradients(module):
    return [parameter.grad for parameter in module.parameters()]


@pytest.mark.filterwarnings("ignore:Fatwood runs", "ignore:.*torch.jit.script")
def test_a_warm_function_keeps_forward_mode_tangents():
    def field(x, y):
        return (x * y.cos()).cumsum(0)

    run, (x, y, tangent) = compiled(field), torch.randn(3, 6)
    run(x, y)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(y, tangent)
        torch.testing.assert_close(*[tuple(forward_ad.unpack_dual(f(x, dual))) for f in (run, field)])
        runs = fatwood.stats().runs
        torch.testing.assert_close(run(x, y), field(x, y))
    assert fatwood.stats().runs == runs + 1
    [(reason, count)] = fatwood.stats().uncompiled.items()
    assert "forward-mode" in reason
    assert count == 1


class Heads(nn.Module):
    """The gradient of the square root is infinite, so zeros in place of None would give NaN."""

    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.body(x).tanh()
        first = self.first(hidden)
        return first, first.T, x.sum(), (self.second(hidden) * 0).sqrt(), None


@on_each_device
def test_an_unused_head_gets_no_gradient(device):
    model = Heads().to(device)
    twin, run = copy.deepcopy(model), compiled(model, fallback=False)
    for used in ([0], [1], [0, 1], [3], [0, 3]):
        x = torch.randn(3, 4, device=device)
        for module, call in ((model, run), (twin, twin)):
            module.zero_grad()
            results = call(x)
            sum(results[n].sum() for n in used).backward()
        torch.testing.assert_close(gradients(model), gradients(twin), equal_nan=True)
    assert fatwood.stats().runs == 10


def test_an_unused_result_beside_a_written_input_gets_no_gradient():
    def program(state, a, b):
        state.mul_(a)
        return b.exp()

    run = compiled(program)
    for uses_state in (True, False):
        found = []
        for call in (run, program):
            a, b, start = (torch.full((3,), 2.0, requires_grad=True) for _ in range(3))
            result = call(state := start.clone(), a, b)
            (state if uses_state else result).sum().backward()
            found.append([a.grad, b.grad, start.grad])
        torch.testing.assert_close(*found)


@needs_torch("2.5", "cannot trace this subclass")
def test_an_unused_weight_of_a_subclass_gets_no_gradient():
    paired, plain = (
        TwoTensor(torch.ones(3), torch.ones(3)).requires_grad_(),
        torch.ones(3, requires_grad=True),
    )
    compiled(lambda paired, plain: (paired.sum().sigmoid().detach(), plain * 2))(paired, plain)[
        1
    ].sum().backward()
    assert paired.grad is None
    assert plain.grad.tolist() == [2, 2, 2]


HOOKS = {
    "forward": lambda layer: layer.register_forward_hook(lambda _, _given, result: result * 0.5),
    "forward_pre": lambda layer: layer.register_forward_pre_hook(lambda _, given: given[0] + 1),
    "backward": lambda layer: layer.register_full_backward_hook(lambda _, found, _given: (found[0] * 3,)),
    "backward_pre": lambda layer: layer.register_full_backward_pre_hook(lambda _, given: (given[0] * 3,)),
    "global": lambda layer: nn.modules.module.register_module_forward_hook(
        lambda module, _given, result: result * 0.5 if isinstance(module, nn.Linear) else None
    ),
}


@pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks")
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_may_be_added_to_a_warm_model_and_removed(kind):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, 2)))
    run, x = compiled(lambda x: model(x)), torch.randn(3, 4)

    def compare():
        steps = [
            (y := call(x), torch.autograd.grad(y.square().sum(), model.parameters())) for call in (run, model)
        ]
        torch.testing.assert_close(*steps)

    compare()
    with HOOKS[kind](model[1][1]):
        compare()
    before = fatwood.stats()
    compare()
    if "backward" not in kind:  # Dynamo leaves a function with such a hook to Python for good.
        assert (fatwood.stats().runs, fatwood.stats().graphs) == (before.runs + 2, before.graphs)


def test_a_graph_may_be_retained_after_steps_that_did_not():
    run, x = compiled(lambda x: (x @ x).sin()), torch.randn(3, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(run(x).sum(), x)
    loss = run(x).sum()
    for options in ({"retain_graph": True}, {"create_graph": True}, {}):
        torch.testing.assert_close(torch.autograd.grad(loss, x, **options)[0], expected)


@pytest.mark.parametrize("by", ["everything", "the weight", "an activation"])
def test_a_second_derivative_raises_though_the_loss_has_other_terms(by):
    weight = torch.randn(3, 3, requires_grad=True)
    hidden = weight.exp()
    y = compiled(lambda x: (x + 1).cumsum(0).logsumexp(0))(hidden * 2)
    (slope,) = torch.autograd.grad(y.sum(), weight if by == "everything" else hidden, create_graph=True)
    loss = slope.square().sum() + hidden.sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        loss.backward(inputs={"the weight": weight, "an activation": hidden}.get(by))


def with_a_feature(x):
    feature = x.exp()
    return feature, feature.tanh().sum()


def with_a_view_of_a_feature(x):
    whole = x.exp()
    feature = whole[1:]
    return feature, feature.tanh().sum(), whole


def with_a_feature_that_was_assigned(x):
    feature, table = x.exp(), x.new_zeros(2, 3)
    table[0] = feature
    return feature, table.tanh().sum()


def retain(results):
    results[0].retain_grad()
    results[1].backward()


def hook_and_drop(results):
    results.pop(0).register_hook(lambda gradient: gradient)
    results[0].backward()


def ask(results):
    torch.autograd.grad(results[1] + results[0].sum(), results[0])


@pytest.mark.parametrize(
    "program", [with_a_feature, with_a_view_of_a_feature, with_a_feature_that_was_assigned]
)
def test_the_gradient_of_one_result_by_another_raises(program):
    run, x = compiled(program), torch.randn(3, requires_grad=True)
    for use in (retain, hook_and_drop, ask):
        with pytest.raises(RuntimeError, match="computed from another"):
            use(list(run(x)))

    def other_uses(call):
        feature, total, *_ = call(x)
        whole = torch.autograd.grad(total + feature.sum(), x, retain_graph=True)
        feature.retain_grad()
        feature.square().sum().backward()
        return whole, feature.grad

    torch.testing.assert_close(other_uses(run), other_uses(program))


class Noted(torch.autograd.Function):
    """Autograd gives it zeros for None, and its second gradient does not depend on the first."""

    @staticmethod
    def forward(_ctx, x, _loss):
        return x * 1

    @staticmethod
    def backward(_ctx, gradient):
        return gradient, torch.ones(())


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x, y):
        return x * 2, y * 3

    @staticmethod
    def backward(_ctx, first, second):
        return first * 2 + second.cos(), second * 3


FORKS = {
    "returned": lambda x, y, _: Pair.apply(x, y),
    "with heads": lambda x, y, weight: ((pair := Pair.apply(x, y))[0].sin(), pair[1] * weight),
    "with a view": lambda x, y, weight: (*Pair.apply(x, y), weight[1:]),
}


@pytest.mark.filterwarnings("ignore:Fatwood runs")
@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("name", FORKS)
def test_a_custom_function_gets_zeros_for_an_output_that_only_unused_results_have(name, used):
    def gradients_of(function):
        inputs = [torch.full((3,), n / 2, requires_grad=True) for n in range(3)]
        results = function(*inputs)
        sum(results[n].sum() for n in used).backward()
        return [x.grad for x in inputs]

    torch.testing.assert_close(gradients_of(compiled(FORKS[name])), gradients_of(FORKS[name]))
    assert fatwood.stats().runs == (0 if name == "with a view" else 2)


def two_heads(x, y, weight):
    return (x @ weight).sin(), x.shape[0], (y @ weight).exp(), y.detach() + 1


@pytest.mark.parametrize("used", [[0], [2], [0, 2]])
def test_nothing_runs_behind_an_input_that_only_unused_results_have(used):
    def observe(call):
        torch.manual_seed(0)
        x, y, weight = (torch.randn(3, 3, requires_grad=True) for _ in range(3))
        loss, seen = torch.ones((), requires_grad=True), []
        x.register_hook(lambda gradient: gradient * 2)
        x.register_post_accumulate_grad_hook(lambda _: seen.append(1))
        results = call(x, Noted.apply(y.cos(), loss), weight)
        total = sum(results[n].square().sum() for n in used)
        asked = torch.autograd.grad(total, weight, retain_graph=True)
        total.backward()
        with pytest.raises(RuntimeError, match="second time"):
            sum(results[n].sum() for n in used).backward()
        return results, asked, x.grad, y.grad, weight.grad, loss.grad, seen

    torch.testing.assert_close(observe(compiled(two_heads, fallback=False)), observe(two_heads))
    assert fatwood.stats().runs == 3


def test_an_unused_input_may_have_had_its_backward_pass():
    x, y, weight = (torch.randn(3, 3, requires_grad=True) for _ in range(3))
    (spent := y.sin()).sum().backward()
    found = [
        torch.autograd.grad(call(x, spent, weight)[0].sum(), x) for call in (compiled(two_heads), two_heads)
    ]
    torch.testing.assert_close(*found)
    compiled(two_heads)(x, spent, weight)[0].sum().backward()
    torch.testing.assert_close(y.grad, y.cos())


def test_a_constant_gradient_needs_a_result_that_is_used():
    run = compiled(lambda x, weight: (Noted.apply(x.sin(), weight.square().sum()), x.cos()))
    x, weight = torch.randn(3, requires_grad=True), torch.randn(2, requires_grad=True)
    run(x, weight)[1].sum().backward()
    assert weight.grad is None
    run(x, weight)[0].sum().backward()
    torch.testing.assert_close(weight.grad, weight * 2)


def test_separate_branches_still_refuse_a_second_derivative():
    x, y, weight = (torch.randn(3, 3, requires_grad=True) for _ in range(3))
    total = compiled(two_heads)(x * 2, y * 2, weight)[0].sum()
    (slope,) = torch.autograd.grad(total, x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(slope.square().sum() + weight.sum(), weight)

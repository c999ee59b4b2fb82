"""A replay in autograd's graph: what it keeps, how its results relate, and what eager must do."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fatwood
import gradients
from support import compiled, on_each_device

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
STEPS = 3


def strictly(function):
    return fatwood.compile(function, strict=True)


def assert_like_eager(program, *, in_eager=0, compile=strictly):
    """`program` takes the compiler and yields what it sees. `in_eager` counts the passes that are rerun."""
    seen = []
    for wrap in (compile, lambda function: function):
        torch.manual_seed(0)
        seen.append([*program(wrap), torch.rand(1)])
    assert_close(*seen, **CLOSE)
    stats = fatwood.stats()
    assert stats.runs >= STEPS - 1
    assert sum(stats.uncompiled.values()) == in_eager, stats.uncompiled
    assert all("its backward pass runs in eager" in reason for reason in stats.uncompiled)


def taken(*modules):
    """Their gradients, which start afresh."""
    found = [parameter.grad for module in modules for parameter in module.parameters()]
    for module in modules:
        module.zero_grad()
    return found


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 4))


@pytest.mark.parametrize("seed", [*range(30), 331, 421, 483, 641, 891, 1243])
def test_random_graphs_and_questions(seed):
    gradients.check_seed(seed)


WRITES = {
    "in_place": lambda tensor: tensor.add_(1),
    "through_data": lambda tensor: tensor.data.mul_(-2),
    "assigning_data": lambda tensor: setattr(tensor, "data", torch.randn(4)),
}
on_each_compiler = pytest.mark.parametrize("compile", [strictly, compiled], ids=["capture", "backend"])


@on_each_compiler
@pytest.mark.parametrize("write", WRITES)
def test_an_input_that_eager_does_not_keep_may_change_before_the_backward_pass(write, compile):
    def program(wrap):
        weight, center = nn.Parameter(torch.randn(4)), torch.randn(4)
        loss_of = wrap(lambda x, t: ((t - center).softmax(-1) * (x * weight).log_softmax(-1)).sum())
        for _ in range(STEPS):
            loss = loss_of(torch.randn(5, 4), torch.randn(5, 4))
            WRITES[write](center)
            yield grad(loss, weight)

    assert_like_eager(program, compile=compile)


@on_each_compiler
def test_a_residual_is_added_in_place(compile):
    def program(wrap):
        stem, block = nn.Linear(4, 4), wrap(nn.Sequential(nn.ReLU(), nn.Linear(4, 4)))
        for _ in range(STEPS):
            hidden = stem(torch.randn(3, 4))
            hidden += block(hidden)
            hidden.square().sum().backward()
            yield taken(stem, block)

    assert_like_eager(program, compile=compile)


def test_a_target_that_was_made_in_inference_mode():
    def program(wrap):
        student, teacher = mlp(), mlp()
        loss_of = wrap(lambda x, target: (student(x) - target).square().mean())
        for _ in range(STEPS):
            with torch.inference_mode():
                target = teacher(torch.randn(3, 4))
            loss_of(torch.randn(3, 4), target).backward()
            yield taken(student)

    assert_like_eager(program)


def test_a_write_to_an_input_that_eager_keeps_is_an_error():
    run, weight = strictly(lambda x, weight: (x * weight).sum()), torch.ones(3, requires_grad=True)
    for _ in range(STEPS):
        loss = run(x := torch.ones(3), weight)
        x.add_(1)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


@on_each_device
def test_batch_norm_runs_twice_before_one_backward_pass(device):
    def program(wrap):
        model = wrap(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).to(device))
        for _ in range(STEPS):
            real, fake = torch.randn(2, 4, 3, 6, 6, device=device)
            (model(fake).mean() - model(real).square().mean()).backward()
            yield taken(model), [buffer.clone() for buffer in model.buffers()]

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_like_eager(program)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_only_the_writes_that_raise_a_version_in_eager_do(has_gradients):
    def update(x, seen, unseen):
        seen.add_(1)
        unseen.data.add_(1)
        return x * 2

    def program(wrap):
        run, seen, unseen = wrap(update), torch.zeros(3), torch.zeros(3)
        for _ in range(STEPS):
            before = seen._version
            run(torch.ones(3, requires_grad=has_gradients), seen, unseen)
            yield seen.clone(), unseen.clone(), seen._version > before, unseen._version

    assert_like_eager(program)


@on_each_device
def test_separate_results_have_separate_backward_passes_and_optimizers(device):
    def program(wrap):
        models = [mlp().to(device), mlp().to(device)]
        stems = [nn.Linear(4, 4).to(device), nn.Linear(4, 4).to(device)]
        losses = wrap(lambda x, a, b: (models[0](x.sin() * a).sum(), models[1](x.sin() * b).sum()))
        for _ in range(STEPS):
            x = torch.randn(3, 4, device=device)
            for model, stem, loss in zip(
                models, stems, losses(x, *[s(x).tanh() for s in stems]), strict=True
            ):
                loss.backward()
                torch.optim.SGD(model.parameters(), lr=0.1).step()
                yield taken(*models, stem)

    assert_like_eager(program)


def test_the_terms_of_a_returned_sum_have_separate_backward_passes():
    def program(wrap):
        first, second = mlp(), mlp()
        run = wrap(lambda x: (a := first(x).sum(), b := second(x).sum(), a + b))
        for _ in range(STEPS):
            for term in run(torch.randn(3, 4))[:2]:
                term.backward()
                yield taken(first, second)

    assert_like_eager(program)


def test_hooks_behind_an_unused_result_are_not_called():
    first, second, calls = mlp(), mlp(), []
    second[0].weight.register_hook(calls.append)
    run = strictly(lambda x: (first(x), second(x)))
    for _ in range(STEPS):
        used, unused = run(torch.randn(3, 4))
        unused.register_hook(calls.append)
        used.sum().backward()
    assert not calls


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = mlp(nn.Dropout(0.2)), mlp(nn.Dropout(0.2))

    def forward(self, x):
        features = self.trunk(x).tanh()
        logits = self.head(features)
        return logits.logsumexp(-1).mean(), logits, features


@on_each_device
@pytest.mark.parametrize("way", ["backward", "grad"])
def test_results_that_depend_on_each_other_share_one_compiled_backward_pass(way, device):
    def program(wrap):
        model = wrap(Classifier().to(device))
        for _ in range(STEPS):
            loss, _, features = model(torch.randn(3, 4, device=device))
            total = loss + features.square().sum()
            yield grad(total, list(model.parameters())) if way == "grad" else (total.backward(), taken(model))

    assert_like_eager(program)
    assert fatwood.stats().runs == 2 * (STEPS - 1)


def _retain(loss, feature):
    feature.retain_grad()
    loss.backward()
    return feature.grad


def _hook(loss, feature):
    feature.register_hook(lambda gradient: gradient * 3)
    loss.backward()


def _node_hook(loss, feature):
    feature.grad_fn.register_prehook(lambda given: (given[0] * 3,))
    loss.backward()


def _inputs(loss, feature):
    loss.backward(inputs=[feature])
    return feature.grad


OBSERVERS = {
    "retain_grad": _retain,
    "hook": _hook,
    "node_hook": _node_hook,
    "inputs": _inputs,
    "grad": lambda loss, feature: grad(loss + feature.square().sum(), feature),
    "hessian": lambda loss, feature: grad(grad(loss, feature, create_graph=True)[0].square().sum(), feature),
}


@on_each_device
@pytest.mark.parametrize("observer", OBSERVERS)
def test_the_gradient_of_one_result_with_respect_to_another(observer, device):
    def program(wrap):
        model = wrap(Classifier().to(device))
        for step in range(STEPS + 1):
            loss, _, features = model(torch.randn(3, 4, device=device))
            yield OBSERVERS[observer](loss, features) if step == 2 else loss.backward(), taken(model)

    assert_like_eager(program, in_eager=2 if observer == "hessian" else 1)


def test_a_hook_on_a_result_that_has_been_dropped():
    def program(wrap):
        model = wrap(Classifier())
        for _ in range(STEPS):
            loss, *others = model(torch.randn(3, 4))
            others[1].register_hook(torch.neg)
            del others
            loss.backward()
            yield taken(model)

    assert_like_eager(program, in_eager=STEPS - 1)


def test_grad_cam_with_a_hook_on_every_layer():
    def program(wrap):
        layers = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(True), nn.Flatten(), nn.Linear(8, 3)]
        model, kept = nn.Sequential(*layers).eval(), {}
        for n, layer in enumerate(layers):
            layer.register_forward_hook(lambda _module, _inputs, output, n=n: kept.__setitem__(n, output))
        run = wrap(model)
        for _ in range(STEPS + 1):  # The first call adds keys to the dict, and so the second is recorded too.
            yield grad(run(torch.randn(1, 1, 4, 4))[0, 1], list(kept.values()))

    assert_like_eager(program, in_eager=STEPS - 1, compile=fatwood.compile)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class Apply(nn.Module):
    def __init__(self, function, *children):
        super().__init__()
        self.function, self.inner = function, nn.ModuleList(children)

    def forward(self, x):
        return self.function(*self.inner, x)


def _gated(x):
    with torch.no_grad():
        gate = x.sigmoid()
    return x * gate * x.data.cos() + x.detach().square() * x + torch.tensor([0.5] * 8)


def _assembled(x):
    whole = torch.zeros(x.shape)
    whole[:, :4] = x[:, 4:].sin()
    return whole.mul_(x)


CRITICS = {
    "plain": mlp,
    "dropout": lambda: mlp(nn.Dropout(0.5)),
    "batch_norm": lambda: mlp(nn.BatchNorm1d(8)),
    "decomposed": lambda: mlp(nn.GroupNorm(2, 8), nn.Mish(), nn.LayerNorm(8), nn.Softplus()),
    "spectral_norm": lambda: mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
    "custom_function": lambda: mlp(Apply(lambda x: StraightThrough.apply(x * 3))),
    "detached": lambda: mlp(Apply(_gated)),
    "written": lambda: mlp(Apply(_assembled)),
    "mask": lambda: mlp(Apply(lambda x: x * x[x > 0].square().mean())),
    "checkpoint": lambda: mlp(
        Apply(
            lambda inner, x: checkpoint(inner, x, use_reentrant=False), nn.Sequential(nn.Dropout(), nn.SiLU())
        )
    ),
}


def _penalty(model, x):
    (slope,) = grad(model(x).square().sum(), x, create_graph=True)
    return slope.square().sum()


@pytest.mark.parametrize("critic", CRITICS)
def test_a_gradient_penalty_among_plain_steps(critic):
    def program(wrap):
        model = wrap(CRITICS[critic]())
        for step, rows in enumerate([5, 6, 7, 8]):
            x = torch.randn(rows, 4, requires_grad=True)
            (_penalty(model, x) if step == 2 else model(x).sum()).backward()
            yield taken(model), x.grad, [buffer.clone() for buffer in model.buffers()]

    assert_like_eager(program, in_eager=1)


@pytest.mark.parametrize("around", ["nothing", "checkpoint", "offloading"])
def test_a_second_derivative_through_an_input_that_the_caller_has_dropped(around):
    def program(wrap):
        stem, block = nn.Linear(4, 4), wrap(nn.Sequential(nn.ReLU(), mlp()))

        def model(x):
            if around == "checkpoint":
                return checkpoint(lambda x: block(stem(x)), x, use_reentrant=False)
            with torch.autograd.graph.save_on_cpu() if around == "offloading" else contextlib.nullcontext():
                return block(stem(x))

        for _ in range(STEPS):
            _penalty(model, torch.randn(3, 4, requires_grad=True)).backward()
            yield taken(stem, block)

    assert_like_eager(program, in_eager=STEPS - 1)


def test_a_third_derivative():
    def program(wrap):
        run = wrap(lambda x: (x * x.sin()).tanh())
        for _ in range(STEPS):
            x = torch.randn(4, requires_grad=True)
            y = run(x)
            for _ in range(3):
                (y,) = grad(y.sum(), x, create_graph=True)
            yield y

    assert_like_eager(program, in_eager=2 * STEPS)


def _dual_tangent(model, x):
    y = model(x.requires_grad_())
    with forward_ad.dual_level():
        return tuple(
            forward_ad.unpack_dual(grad(y, x, forward_ad.make_dual(y.detach(), y.detach().cos()))[0])
        )


def _mapped_rows(model, x):
    y = model(x.requires_grad_())
    return torch.vmap(lambda row: grad(y, x, row, retain_graph=True))(torch.eye(4, device=x.device))


UNUSUAL_TANGENTS = {
    "jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "vmap": _mapped_rows,
    "dual": _dual_tangent,
}


@on_each_device
@pytest.mark.parametrize("name", UNUSUAL_TANGENTS)
def test_tangents_that_no_plan_can_read(name, device):
    def program(wrap):
        # On a GPU, eager itself has no forward-mode formula for dropout's gradient.
        model = wrap(mlp(nn.Dropout(0 if (name, device) == ("dual", "cuda") else 0.3)).to(device))
        for _ in range(STEPS):
            yield UNUSUAL_TANGENTS[name](model, torch.randn(4, device=device))

    assert_like_eager(program, in_eager=STEPS - 1)


def test_a_function_that_turns_grad_mode_on_for_itself():
    def program(wrap):
        model = mlp()
        run = wrap(torch.enable_grad()(lambda x: model(x).sum()))
        for _ in range(STEPS):
            with torch.no_grad():
                loss = run(torch.randn(3, 4))
            yield grad(loss, list(model.parameters()))

    assert_like_eager(program)


class Once(StraightThrough):
    backward = staticmethod(torch.autograd.function.once_differentiable(StraightThrough.backward))


class Nested(StraightThrough):
    @staticmethod
    def backward(ctx, gradient):
        return StraightThrough.apply(gradient)


class Branching(StraightThrough):
    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * (x if torch.is_grad_enabled() else x.detach())


def _hooked(x):
    hidden = x * 2
    hidden.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return hidden.sin()


UNREPEATABLE = {
    "not differentiable": lambda x: Once.apply(x) + x.sin(),
    "depends on grad mode": Branching.apply,
    "inside another": Nested.apply,
    "a hook on the gradient": _hooked,
}


@pytest.mark.parametrize("reason", UNREPEATABLE)
def test_what_cannot_be_repeated_raises_once_and_then_runs_as_python(reason):
    function, x = UNREPEATABLE[reason], torch.randn(5, requires_grad=True)
    run = fatwood.compile(function)
    run(x)
    with pytest.raises(RuntimeError, match=reason):
        grad(run(x).sum(), x, create_graph=True)
    assert_close(*[grad(each(x).sum(), x, create_graph=True) for each in (run, function)])


def test_a_reentrant_checkpoint_reaches_its_weights_from_the_right_result():
    def program(wrap):
        first, second = mlp(), mlp()
        run = wrap(lambda x: (checkpoint(first, x, use_reentrant=True).sum(), second(x).sum()))
        for _ in range(STEPS):
            for loss in run(torch.randn(3, 4, requires_grad=True)):
                loss.backward()
                yield taken(first, second)

    assert_like_eager(program)


@pytest.mark.parametrize("write", WRITES)
def test_a_second_derivative_never_uses_a_changed_input(write):
    center, x = torch.randn(4), torch.randn(4, requires_grad=True)
    run = fatwood.compile(lambda x: (x - center).sin().sum())
    run(x)
    loss = run(x)
    WRITES[write](center)
    with pytest.raises(RuntimeError, match="input changed"):
        grad(loss, x, create_graph=True)


def test_a_view_with_a_custom_gradient_keeps_it():
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda _ctx, x: x.view_as(x))
        backward = staticmethod(lambda _ctx, gradient: -gradient)

    run, x = fatwood.compile(lambda x: (y := x * 2, Reversal.apply(y))), torch.ones(2, requires_grad=True)
    for _ in range(STEPS):
        assert_close(grad(run(x)[1].sum(), x)[0], torch.full((2,), -2.0))


@pytest.mark.parametrize("runs_backward", [False, True])
@pytest.mark.parametrize("build", [mlp, Classifier])
def test_nothing_outlives_the_graph_even_with_no_collection(build, runs_backward):
    model = strictly(nn.Sequential(nn.ReLU(), build()))
    for _ in range(2):
        model(torch.randn(3, 4, requires_grad=True).exp())
    gc.disable()
    try:
        hidden = torch.randn(3, 4, requires_grad=True) + 1
        results = model(hidden)
        memory = weakref.ref(hidden.untyped_storage())
        if runs_backward:
            results[0].sum().backward()
            del hidden
        else:
            hidden += results[0].sum()
            del hidden, results
        assert memory() is None
    finally:
        gc.enable()


def test_a_result_that_is_kept_for_a_log_keeps_only_its_own_activations():
    trunk, heads, packed = mlp(), [mlp(), mlp()], []

    def pack(tensor):
        packed.append(weakref.ref(box := tensor.detach()))
        return box

    def alive_after_a_step(run):
        packed.clear()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box):
            loss, _other = run(torch.randn(3, 4))
        loss.backward()
        return sum(box() is not None for box in packed)

    def function(x):
        hidden = trunk(x)
        return [F.silu(head(hidden)).sum() for head in heads]

    run = strictly(function)
    run(torch.randn(3, 4))
    assert 0 < alive_after_a_step(run) <= alive_after_a_step(function)
    assert fatwood.stats().runs == 2


@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
@pytest.mark.parametrize("at_the_call", [True, False])
def test_weights_are_frozen_or_thawed_before_a_second_derivative(at_the_call, kind):
    def program(wrap):
        matrix, scale = weights = [kind(torch.randn(4, 4)), kind(torch.randn(4))]
        run = wrap(lambda x: (F.linear(x, matrix).tanh() * scale).sum())
        for _ in range(STEPS):
            x = torch.randn(3, 4, requires_grad=True)
            scale.requires_grad_(at_the_call)
            loss = run(x)
            for weight in weights:
                weight.requires_grad_(not at_the_call)
            (slope,) = grad(loss, x, create_graph=True)
            for weight in weights:
                weight.requires_grad_()
            yield grad(slope.square().sum(), [x, *weights], allow_unused=True)

    assert_like_eager(program, in_eager=STEPS - 1)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda _ctx, x: x * 1)
    backward = staticmethod(lambda _ctx, gradient: gradient.clamp(-0.5, 0.5))


def test_a_rerun_gives_a_shared_formula_the_sum_of_its_gradients():
    def function(x):
        feature = (first := Clipped.apply(x)).sin()
        second = Clipped.apply(feature)
        return feature, (second * first).sum(), second.exp().sum(), first.cos().sum()

    def program(wrap):
        run = wrap(function)
        for _ in range(STEPS):
            feature, *losses = run(x := torch.randn(16, requires_grad=True))
            feature.retain_grad()
            sum(losses).backward()
            yield x.grad, feature.grad

    assert_like_eager(program, in_eager=STEPS - 1)


class Biased(torch.autograd.Function):
    forward = staticmethod(lambda _ctx, x, y: (x * 2, y * 3))
    backward = staticmethod(lambda _ctx, first, second: (first * 2 + 1, second * 3 + 1))


def _eigenvalues_and_more(x, y):
    values, vectors = torch.linalg.eigh(x)
    return values.exp(), vectors * y


ONE_OUTPUT_USED = {  # Each has the number of passes that are rerun.
    "custom": (Biased.apply, 0),
    "custom_beside_another": (lambda x, y: (*Biased.apply(x, y), x.sin()), 0),
    "custom_further_in": (lambda x, y: [part.exp() for part in Biased.apply(x, y)], STEPS - 1),
    "eigh": (lambda x, _y: torch.linalg.eigh(x), STEPS - 1),
    "eigh_further_in": (_eigenvalues_and_more, STEPS - 1),
    "chunk": (lambda x, y: [part.exp() for part in (x * y).chunk(2)], 0),
}


@pytest.mark.parametrize("name", ONE_OUTPUT_USED)
def test_only_one_output_of_an_operator_gets_a_gradient(name):
    function, in_eager = ONE_OUTPUT_USED[name]

    def program(wrap):
        run = wrap(lambda x, y: function(x, y))
        for _ in range(STEPS):
            inputs = [torch.eye(4).requires_grad_() for _ in range(2)]  # Its eigenvectors have no derivative.
            yield grad(run(*inputs)[0].sum(), inputs, allow_unused=True)

    assert_like_eager(program, in_eager=in_eager)


class Choosing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(_ctx, first, second):
        return first * 2 if second is None else (first + second) / 2


class Noisy(Clipped):
    backward = staticmethod(lambda _ctx, gradient: gradient + torch.randn_like(gradient))


def assert_refused(program, reason):
    seen = []
    for wrap in (fatwood.compile, lambda function: function):
        torch.manual_seed(0)
        seen.append([*program(wrap), torch.rand(1)])
    assert_close(*seen)
    assert any(reason in found for found in fatwood.stats().uncompiled)


DEPENDS_ON_RESULTS_USED = {
    "which results get a gradient": lambda x: Choosing.apply(x),
    "random numbers in its backward pass": lambda x: (Noisy.apply(x), Noisy.apply(x)),
}


@pytest.mark.parametrize("reason", DEPENDS_ON_RESULTS_USED)
def test_a_backward_pass_that_depends_on_the_results_used_runs_as_python(reason):
    def program(wrap):
        run = wrap(DEPENDS_ON_RESULTS_USED[reason])
        for _ in range(STEPS):
            yield grad(run(x := torch.randn(4, requires_grad=True))[0].sum(), x)

    assert_refused(program, reason)


def test_hooks_that_return_one_buffer_for_two_results():
    def program(wrap):
        run, buffer = wrap(lambda x: (x.sin(), x.cos())), torch.empty(4)
        for _ in range(STEPS):
            first, second = run(x := torch.randn(4, requires_grad=True))
            first.register_hook(lambda gradient: buffer.copy_(gradient))
            second.register_hook(lambda gradient: buffer.copy_(gradient))
            yield grad((first * 2 + second * 5).sum(), x)

    assert_like_eager(program)


def test_a_formula_reads_a_buffer_as_it_is_in_the_backward_pass():
    def program(wrap):
        class Scaled(StraightThrough):
            backward = staticmethod(lambda ctx, gradient: gradient * ctx.saved_tensors[0] * gain.exp())

        run, gain = wrap(lambda x: Scaled.apply(x).cos()), torch.zeros(())
        for _ in range(STEPS):
            y = run(x := torch.randn(4, requires_grad=True))
            gain.add_(1)
            yield grad(y.sum(), x)

    assert_like_eager(program)


def test_a_formula_that_reads_an_input_it_has_not_saved_runs_as_python():
    class Stashing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach()
            return x.sign()

        backward = staticmethod(lambda ctx, gradient: gradient * ctx.x)

    def program(wrap):
        run = wrap(lambda x: Stashing.apply(x))
        for _ in range(STEPS):
            hidden = (x := torch.randn(4, requires_grad=True)) * 1
            hidden += run(hidden)
            yield grad(hidden.sum(), x)

    assert_refused(program, "without save_for_backward")


@pytest.mark.parametrize("result_count", [1, 2])
def test_a_pass_for_some_weights_ignores_a_step_of_the_others(result_count):
    def program(wrap):
        maker, critic = mlp(), mlp()
        run = wrap(lambda x: [(y := critic(maker(x))).mean(), y.square().mean()][:result_count])
        for _ in range(STEPS):
            losses = run(torch.randn(3, 4))
            losses[0].backward(inputs=list(maker.parameters()), retain_graph=True)
            torch.optim.SGD(maker.parameters(), lr=0.1).step()
            with pytest.raises(RuntimeError, match="inplace"):
                grad(losses[-1], maker[0].weight, retain_graph=True)
            losses[-1].backward(inputs=list(critic.parameters()))
            yield taken(maker, critic)

    assert_like_eager(program)


@pytest.mark.parametrize("result_count", [1, 2])
def test_a_pass_for_one_branch_frees_only_that_branch(result_count):
    def program(wrap):
        other, *branches = (mlp() for _ in range(4))
        run = wrap(lambda x: [sum(each(x).sum() for each in branches), other(x)][:result_count])
        for _ in range(STEPS):
            loss = run(torch.randn(3, 4))[0]
            for branch in branches:
                yield grad(loss, branch[0].weight)
                with pytest.raises(RuntimeError, match="second time"):
                    grad(loss, branch[0].weight)

    assert_like_eager(program)


def _masked(gradient, x):
    gradient = gradient.clone()
    gradient[x.abs() > 1] = 0
    return gradient


FORMULAS = {  # Each says whether it is linear.
    "masked": (_masked, True),
    "where": (lambda gradient, x: torch.where(x > 0, gradient, 0), True),
    "centered": (lambda gradient, x: (gradient - gradient.mean()) / (1 + x.square()), True),
    "product": (lambda gradient, x: (gradient.t() @ x).masked_fill(x < 0, 0), True),
    "clipped": (lambda gradient, _x: gradient.clamp(-0.5, 0.5), False),
    "normalized": (lambda gradient, _x: gradient / gradient.sum(), False),
    "decayed": (lambda gradient, x: gradient + x, False),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_penalty_beside_its_loss_goes_through_a_custom_formula_once(name):
    formula, is_linear = FORMULAS[name]

    class Custom(StraightThrough):
        backward = staticmethod(lambda ctx, gradient: formula(gradient, *ctx.saved_tensors))

    def program(wrap):
        run = wrap(lambda x: Custom.apply(x).sin().sum())
        for _ in range(STEPS):
            loss = run(x := torch.randn(4, 4, requires_grad=True))
            yield grad(loss + grad(loss, x, create_graph=True)[0].square().sum(), x)

    if is_linear:
        assert_like_eager(program, in_eager=STEPS - 1)
    else:
        assert_refused(program, "may not be linear")

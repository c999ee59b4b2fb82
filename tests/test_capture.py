"""`fatwood.compile` as its users meet it."""

import copy
import gc
import inspect
import os
import pickle
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fatwood
from support import on_each_device


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))


def replayed(function, *args, **kwargs):
    function(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    runs = fatwood.stats().runs
    result = function(*args, **kwargs)
    assert fatwood.stats().runs == runs + 1
    return result


@fatwood.compile
def scaled(x, factor=2, *, shift=0.0):
    """Scales."""
    return x * factor + shift


def test_a_decorated_function_keeps_its_looks():
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Scales.")
    assert str(inspect.signature(scaled)) == "(x, factor=2, *, shift=0.0)"
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    x = torch.randn(3)
    assert_close(replayed(scaled, x, shift=1.0), x * 2 + 1)


def test_a_decorated_method_binds():
    class Shifter(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.register_buffer("shift", torch.tensor(shift))

        @fatwood.compile(strict=True)
        def forward(self, x):
            return x + self.shift

    x = torch.randn(3)
    assert_close([replayed(Shifter(shift), x) for shift in (1.0, 2.0)], [x + 1, x + 2])
    assert fatwood.stats().graphs == 1


def test_a_compiled_module_is_the_module():
    model, x = network(), torch.randn(3, 4)
    twin = fatwood.compile(model)
    assert isinstance(twin, nn.Sequential)
    assert list(twin.state_dict()) == list(model.state_dict())
    assert inspect.signature(twin.forward) == inspect.signature(model.forward)
    twin.eval().label = "shared"
    assert (model.training, model.label, twin[0]) == (False, "shared", model[0])
    calls = []
    twin.register_forward_hook(lambda *_: calls.append(1))
    assert_close(replayed(twin, x), model(x))
    assert len(calls) == 3


def test_a_compiled_module_can_be_copied_and_rewrapped():
    twin, x = fatwood.compile(network()), torch.randn(3, 4)
    expected = twin(x)
    copies = [copy.deepcopy(twin), pickle.loads(pickle.dumps(twin))]
    forward = twin.forward
    twin.forward = lambda x: forward(x) + 1
    assert_close(replayed(twin, x), expected + 1)
    twin[0].weight.data.zero_()
    for other in copies:
        assert_close(replayed(other, x), expected)


@pytest.mark.parametrize(
    ("target", "options", "error"),
    [(3, {}, TypeError), (nn.Linear, {}, TypeError), (abs, {"fast": True}, ValueError)],
)
def test_bad_arguments_are_named(target, options, error):
    with pytest.raises(error, match=r"3|Linear|fast"):
        fatwood.compile(target, **options)


def _chatty(x):
    print("hello")
    return x + 1


def test_the_reason_for_running_as_python_is_kept():
    chatty = fatwood.compile(_chatty)
    for _ in range(3):
        chatty(torch.ones(2))
    line = _chatty.__code__.co_firstlineno + 1
    assert fatwood.stats().uncompiled == {f"_chatty: it prints, at {__file__}:{line}": 3}


def test_strict_raises_and_names_the_line():
    with pytest.raises(fatwood.UnsupportedError, match=rf"prints.*:{_chatty.__code__.co_firstlineno + 1}"):
        fatwood.compile(_chatty, strict=True)(torch.ones(2))


def test_without_fallback_an_unknown_operator_is_an_error():
    with pytest.raises(fatwood.UnsupportedError, match=r"linalg_qr.*test_capture\.py"):
        fatwood.compile(lambda x: torch.linalg.qr(x).R, fallback=False)(torch.randn(3, 3))


def test_the_limit_on_recordings_warns_once():
    label = fatwood.compile(lambda x, text: x * len(text))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [int(label(torch.ones(()), "a" * n)) for n in range(40)] == list(range(40))
    (warning,) = caught
    assert "args[1]" in str(warning.message)
    assert_close(replayed(label, torch.ones(()), "aaa"), torch.tensor(3.0))


@on_each_device
def test_a_size_becomes_symbolic_once_it_has_changed(device):
    model = network().to(device)
    run = fatwood.compile(model, strict=True)
    for rows in range(2, 40):
        x = torch.randn(rows, 4, device=device)
        assert_close(run(x), model(x))
    assert (fatwood.stats().graphs, fatwood.stats().runs) == (1, 36)


F = nn.functional
LAYERS = {
    "linear": lambda x, w: F.linear(x, w) + F.linear(x.transpose(0, 1), w, w[0]).transpose(0, 1),
    "matmul": lambda x, w: (x @ w).matmul(x.mT) @ torch.matmul(x, w),
    "einsum": lambda x, w: torch.einsum("bid,bjd,de->bije", x, x, w),
    "attention": lambda x, w: F.scaled_dot_product_attention(*[(x * w[0])[None]] * 3, is_causal=True),
    "attention of three dimensions": lambda x, w: F.scaled_dot_product_attention(
        x * w[0], x, x, dropout_p=0.3
    ),
    "heads": lambda x, w: F.multi_head_attention_forward(
        x, x, x, 8, 2, w.repeat(3, 1), None, None, None, False, 0, w, None
    )[0],
    "layer norm": lambda x, w: F.layer_norm(x, [8], w[0], w[1]),
    "group norm": lambda x, w: F.group_norm(x.mT, 2, w[0], w[1]),
    "batch norm": lambda x, w: F.batch_norm(x.mT, None, None, w[0], w[1], training=True),
    "convolution": lambda x, w: F.conv1d(x.mT, w.view(4, 8, 2)),
    "pooling": lambda x, w: F.max_pool2d(x * w[0], 2) + F.avg_pool2d(x, 2),
    "padding": lambda x, w: F.pad(x * w[0], (0, 0, 1, 2)),
    "embedding": lambda x, w: F.embedding(x.argmax(-1), w),
    "loss": lambda x, w: F.cross_entropy((x * w[0]).flatten(0, 1), x.argmin(-1).flatten()),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_common_layers_keep_their_sizes_symbolic(name, trains):
    run, weight = fatwood.compile(LAYERS[name], strict=True), torch.randn(8, 8, requires_grad=trains)
    for length in (5, 7, 8, 11, 14):
        x = torch.randn(3, length, 8)
        results = []
        for function in (run, LAYERS[name]):
            torch.manual_seed(length)
            results.append(function(x, weight))
        if trains:
            results = [(y, *torch.autograd.grad(y.square().mean(), weight)) for y in results]
        assert_close(*results, rtol=1e-4, atol=1e-4)
    assert fatwood.stats().runs == 3 * (1 + trains)


class Factor(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = 1.0

    def forward(self, x):
        return x * self.factor


def scaled_by_first(x):
    values: list[float] = x.tolist()
    return x * values[0]


def scaled_by_size(x):
    return x / torch.tensor(x.size(0), dtype=torch.float).sqrt()


def by_length(x):
    return x + 1 if len(x) == 1 else x - 1


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_hides_nothing():
    module, traced = torch.jit.script(Factor()), torch.jit.trace(by_length, torch.ones(1))
    for script in (module, traced, torch.jit.script(scaled_by_first), torch.jit.script(scaled_by_size)):
        fatwood.reset()
        run = fatwood.compile(lambda x, script=script: script(x) * 2)
        for step, x in enumerate(torch.randn(4, 3)):
            module.factor = float(step)
            assert_close(run(x), script(x) * 2)
    assert (fatwood.stats().runs, fatwood.stats().uncompiled) == (3, {})


def test_results_share_memory_as_in_eager():
    def views(x):
        y = x * 2
        return x, x[1:], y, y.t(), y.detach()

    x = torch.randn(3, 4)
    same, tail, y, transposed, detached = replayed(fatwood.compile(views), x)
    assert same is x
    assert detached is not y
    tail.zero_()
    transposed.fill_(7)
    assert (x[1:] == 0).all()
    assert (y == 7).all()
    assert (detached == 7).all()


def test_a_write_to_an_input_is_known_to_autograd():
    double, x, weight = fatwood.compile(lambda x: x.mul_(2)), torch.ones(3), torch.ones(3, requires_grad=True)
    double(x)
    loss = (x * weight).sum()
    double(x)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@on_each_device
def test_inference_mode_compiles_whole(device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=device).eval()
    with torch.inference_mode():
        x = torch.randn(2, 5, 8, device=device)
        assert_close(replayed(fatwood.compile(layer, strict=True), x), layer(x), rtol=1e-4, atol=1e-4)
    assert fatwood.stats().fallbacks == {}


def test_a_rare_operator_is_decomposed():
    x = torch.randn(4, 6)
    assert_close(replayed(fatwood.compile(nn.GLU(), fallback=False), x), nn.GLU()(x))


@pytest.mark.parametrize("trains", [False, True])
def test_nothing_of_the_users_is_kept_alive(trains):
    run, model, x = fatwood.compile(lambda model, x: model(x)), network(), torch.randn(3, 4)
    gc.disable()
    try:
        with torch.set_grad_enabled(trains):
            watched = [
                weakref.ref(item) for item in (run(model, x), run(model, x), x, model, model[0].weight)
            ]
        del model, x
        assert [ref() for ref in watched] == [None] * 5
    finally:
        gc.enable()
    assert fatwood.stats().runs == 1


def test_a_compiled_recording_leaves_no_graph_for_the_collector():
    def nodes():
        return sum(type(item) is torch.fx.Node and item.op != "root" for item in gc.get_objects())

    model, x = network(), torch.randn(3, 4)
    run = fatwood.compile(lambda x: {"result": [model(x)]})
    gc.collect()
    gc.disable()
    try:
        before = nodes()
        with torch.no_grad():
            replayed(run, x)
        assert nodes() == before
    finally:
        gc.enable()


def test_threads_may_race_for_the_first_call():
    model = network()
    run, batches = fatwood.compile(model), [torch.randn(2 + n % 3, 4) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, batches))
    assert_close(results, [model(x) for x in batches])
    assert fatwood.stats().runs >= 20


def test_python_is_left_as_it_was():
    def facts():
        return sys.getprofile(), sys.stdout, getattr, dict(vars(nn.Module)), "isinstance" in globals()

    before, model = facts(), network()
    for function in (_chatty, lambda x: model(x) / x.no_such_thing, lambda x: model(x)):
        try:
            fatwood.compile(function)(torch.randn(3, 4))
        except AttributeError as error:
            assert "no_such_thing" in str(error)
    assert facts() == before
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())


@pytest.mark.parametrize("line", ["pass", "torch.ones(1).numpy()"], ids=["recorded", "given_up"])
def test_a_module_that_a_recorded_call_imports_meets_plain_python(line, tmp_path, monkeypatch):
    (tmp_path / "latecomer.py").write_text(f"import sys, torch\nKEPT = getattr, sys.stdout\n{line}\n")
    monkeypatch.syspath_prepend(tmp_path)
    before = getattr, sys.stdout
    fatwood.compile(lambda x: x + len(__import__("latecomer").KEPT))(torch.ones(2))
    assert sys.modules.pop("latecomer").KEPT == before == (getattr, sys.stdout)


def test_it_works_inside_and_around_torch_compile():
    x = torch.randn(3)
    assert_close(torch.compile(lambda x: scaled(x) + 1, backend="fatwood", fullgraph=True)(x), x * 2 + 1)
    inner = torch.compile(lambda x: x.sin(), backend="fatwood")
    outer = fatwood.compile(lambda x: inner(x) * 2)
    for _ in range(3):
        x = torch.randn(3)
        assert_close(outer(x), x.sin() * 2)


NATIVE_MODEL = """
import random
import torch

GAIN = 2.0

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift, self.jitters = torch.nn.Linear(4, 4), 1.0, False

    def forward(self, x):
        noise = random.random() if self.jitters else 0
        return torch.relu(self.layer(x)) * GAIN / x.shape[0] + self.shift + noise
"""
NATIVE_USER = """
import random, torch, fatwood, native

model = native.Model()
assert type(model.forward).__name__ == "compiled_method"
run = fatwood.compile(model)

def check(replays):
    runs = fatwood.stats().runs
    for rows in (3, 3, 5, 7, 9, 11):
        x, results = torch.randn(rows, 4), []
        for function in (run, model):
            random.seed(rows + len(x.tolist()) + int(x.sum() * 100))
            y = function(x)
            results.append([y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))])
        torch.testing.assert_close(*results)
    assert bool(fatwood.stats().uncompiled) != replays, fatwood.stats()
    assert fatwood.stats().runs > runs

check(True)
native.GAIN = 3.0
check(True)
model.shift = 5.0
check(True)
model.jitters = True
check(False)
"""


def test_a_module_compiled_to_native_code_needs_no_source(tmp_path):
    source = tmp_path / "native.py"
    source.write_text(NATIVE_MODEL)
    build = [
        sys.executable,
        "-m",
        "nuitka",
        "--module",
        "--quiet",
        "--no-pyi-file",
        "--remove-output",
        source,
    ]
    subprocess.run(build, cwd=tmp_path, check=True, env=os.environ | {"CFLAGS": "-O0"})
    source.unlink()
    subprocess.run([sys.executable, "-c", NATIVE_USER], cwd=tmp_path, check=True)


class Holder:
    pass


def replace_attributes(layer):
    layer.__dict__ = vars(layer) | {"factor": 3.0}


def replace_class(layer):
    layer.__class__ = type("Doubling", (type(layer),), {"forward": lambda _, x: 2 * x})


class Scaling(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.factor, self.terms, self.names, self.holder = 1.0, [0.5], set(), Holder()
        self.holder.pair = (0, {"shift": 0.25})

    def forward(self, x):
        y = super().forward(x) * self.factor + self.terms[0] + len(self.names)
        return (y + self.holder.pair[1]["shift"]).tanh()


DEEP_CHANGES = {
    "attribute": lambda layer: setattr(layer, "factor", 2.0),
    "list": lambda layer: layer.terms.__setitem__(0, 2.0),
    "set": lambda layer: layer.names.add("one"),
    "dict_in_a_tuple": lambda layer: layer.holder.pair[1].update(shift=1.0),
    "holder": lambda layer: setattr(layer.holder, "pair", (0, {"shift": -1.0})),
    "hook": lambda layer: layer.register_forward_hook(lambda _, __, y: -y),
    "weight": lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.eye(4))),
    "strides": lambda layer: setattr(layer.weight, "data", layer.weight.data.t()),
    "all_attributes": replace_attributes,
    "class": replace_class,
}


@pytest.mark.parametrize("change", DEEP_CHANGES)
def test_a_change_deep_in_a_large_model_is_seen_after_many_replays(change):
    model, x = torch.nn.Sequential(*[Scaling() for _ in range(30)]), torch.randn(2, 4)
    run = fatwood.compile(model, strict=True)
    with torch.no_grad():
        for _ in range(6):
            before = run(x)
        DEEP_CHANGES[change](model[-1])
        assert not torch.allclose(model(x), before)
        for _ in range(6):
            torch.testing.assert_close(run(x), model(x))

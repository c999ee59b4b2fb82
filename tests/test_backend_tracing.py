"""Where Dynamo's or AOTAutograd's account of a program is not the program, the backend still is."""

import gc
import math
import os
import random
import threading

import pytest
import torch
import torch.nn.functional as F

import fatwood
from fatwood._run import compiler
from support import assert_matches_eager, compiled, needs_torch, on_each_device

ONE = torch.ones(1, dtype=torch.float64)
FLOATS = [(ONE, value) for value in (0.25, 0.35, 0.5, 1.0, 2.5, math.inf)]
SIZES = [(ONE.repeat(size),) for size in (4, 6, 9, 10, 15, 25)]
INTS = [(ONE, value) for value in (4, 6, 9, -7, 2**40)]

# Whether one graph serves all finite values, the function, and its arguments.
NUMBERS = {
    "infinity": (True, lambda x, cap: x if cap == math.inf else cap * torch.tanh(x / cap), FLOATS),
    "a_chain": (True, lambda x, t: x * (t * 0.07 * 100) + (1 + t), FLOATS),
    "a_chain_of_a_size": (True, lambda x: x[0] * (x.shape[0] * 0.07 * 100), SIZES),
    "ceil": (True, lambda x: x.sum() * math.ceil(x.shape[0] * 0.07 * 100), SIZES),
    "half_to_even": (True, lambda x: x.sum() * round(x.shape[0] / 10), SIZES),
    "floor_division": (False, lambda x, t: x * (t // 0.1) + t % 0.1, FLOATS[:-1]),
    "absorption": (False, lambda x, t: x * (t + 1e17 - 1e17), FLOATS[:-1]),
    "a_branch": (False, lambda x: x * 2 if x.shape[0] * 0.07 * 100 > x.shape[0] * 7 else -x, SIZES),
    "overflow": (False, lambda x, n: x * (n * n * n % 1000003), INTS),
}


@pytest.mark.filterwarnings("ignore:Fatwood runs")
@pytest.mark.parametrize("name", NUMBERS)
def test_symbolic_numbers_follow_pythons_arithmetic(name):
    is_general, function, calls = NUMBERS[name]
    run = compiled(function)
    for arguments in calls:
        torch.testing.assert_close(run(*arguments), function(*arguments), rtol=1e-16, atol=0)
    if torch.__version__ >= "2.7":  # Until then a float is a constant, and no frame can be traced again.
        assert fatwood.stats().runs >= len(calls) - 1
        assert not is_general or fatwood.stats().graphs <= 3
        assert fatwood.stats().fallbacks == {}


@pytest.mark.filterwarnings("ignore:Fatwood runs")
def test_sizes_that_must_stay_symbolic_run_as_python_if_a_branch_would_go_wrong():
    _, function, calls = NUMBERS["a_branch"]
    run = compiled(function, dynamic=True)
    for arguments in calls:
        torch.testing.assert_close(run(*arguments), function(*arguments))
    [reason] = fatwood.stats().uncompiled
    assert "arithmetic" in reason


LAYOUTS = [
    lambda a, b, _: (b + a, torch.copysign(a, b), torch.xlogy(a, b), torch.lerp(a, b, 0.3), a[:1] * b),
    lambda a, b, _: (a.masked_fill(b > 0, 1), F.huber_loss(a, b, reduction="none"), torch.where(a > 0, b, a)),
    lambda a, _, index: (a[index], a[:, index], a.roll(1, 1), a.tril(), a.softmax(1), a.sum(1)),
    lambda a, _b, _index: (F.pad(a, (1, 1, 1, 1), mode="reflect"), F.group_norm(a, 1), F.avg_pool2d(a, 2)),
]


@on_each_device
@pytest.mark.parametrize(
    ("first", "second", "dynamic"),
    [((0, 2, 3, 1), (0, 1, 2, 3), False), ((3, 2, 1, 0), (0, 2, 3, 1), True)],
    ids=["channels_last", "reversed"],
)
def test_results_have_eagers_strides(first, second, dynamic, device):
    def program(*inputs):
        return [part(*inputs) for part in LAYOUTS]

    def stored(order, sizes):
        return torch.rand([sizes[dim] for dim in order], device=device).permute([*map(order.index, range(4))])

    run = compiled(program, dynamic=dynamic)
    for sizes in [(2, 3, 14, 20), (4, 6, 30, 10)][: 1 + dynamic]:
        inputs = stored(first, sizes), stored(second, sizes), torch.tensor([1, 0], device=device)
        torch.testing.assert_close(run(*inputs), program(*inputs), check_stride=True, rtol=1e-4, atol=1e-4)
    assert fatwood.stats().uncompiled == {}


def test_finding_a_layout_takes_none_of_eagers_memory():
    def program(x):
        return (x.T.expand(2**20, -1, -1).sin() * 2)[:2]

    x = torch.randn(1024, 1024)
    torch.testing.assert_close(compiled(lambda x: program(x).sum(0))(x), x.T.sin() * 4)


def test_a_failed_factorization_raises():
    run = compiled(lambda x: torch.linalg.cholesky(x) * 2)
    torch.testing.assert_close(run(torch.eye(3)), torch.eye(3) * 2)
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        run(-torch.eye(3))


@pytest.mark.filterwarnings("ignore:Fatwood runs", "ignore:.*Dynamo does not know")
def test_pythons_shuffle_draws_anew():
    def mix(x):
        order = list(range(5))
        random.shuffle(order)
        return x[order] * 2

    def draws(call):
        random.seed(3)
        return [call(torch.arange(5.0)).tolist() for _ in range(4)], random.random()

    assert draws(compiled(mix)) == draws(mix)


class Saturating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result.clamp(-1, 1) if func is torch.sub else result


@pytest.mark.filterwarnings("ignore:Fatwood runs")
@needs_torch("2.8", "traces no such subclass")
def test_an_override_that_computes_on_its_result_keeps_its_class():
    a, b = (torch.randn(9).as_subclass(Saturating) for _ in range(2))
    found = compiled(lambda a, b: torch.sub(a, b) * 3)(a, b)
    assert type(found) is Saturating
    assert found.tolist() == (torch.sub(a, b) * 3).tolist()
    assert type(compiled(lambda a, b: torch.add(a, b).sin())(a, b)) is Saturating
    assert fatwood.stats().runs


def assigns_double(weight, x):
    weight.data = weight * 2
    return weight.sin() * x


def assigns_another_shape(weight, x):
    weight.data = weight.data.reshape(2, 2) * 2
    return weight.sum() * x


def assigns_and_writes(weight, x):
    weight.data = x
    x.add_(1)
    return weight * 2


@pytest.mark.filterwarnings("ignore:Fatwood runs")
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("function", [assigns_double, assigns_another_shape, assigns_and_writes])
def test_an_assignment_to_data_leaves_the_old_memory_alone(function, trains):
    def outcome(run):
        old, x = torch.arange(4.0), torch.ones(4)
        weight = torch.nn.Parameter(old[:])
        with torch.set_grad_enabled(trains):
            return run(weight, x), old, weight, x, weight.data_ptr() == x.data_ptr()

    run = compiled(function)
    for _ in range(3):
        torch.testing.assert_close(outcome(run), outcome(function))


def test_compiling_changes_nothing_that_another_thread_sees(monkeypatch):
    seen = []

    def look():
        kernels = dict(torch.ops.aten.upsample_nearest2d.vec.py_kernels)
        seen.append((dict(os.environ), gc.isenabled(), kernels))

    def look_and_write():
        look()
        monkeypatch.setenv("SET_MEANWHILE", "1")

    def compile_meanwhile(*arguments):
        thread = threading.Thread(target=look_and_write)
        thread.start()
        thread.join()
        return compile_now(*arguments)

    compile_now, run = compiler.Compiled, compiled(lambda x, s: (x * s).sin())
    run(torch.ones(2), torch.tensor(2.0))  # PyTorch sets variables of its own, the first time.
    monkeypatch.setattr(compiler, "Compiled", compile_meanwhile)
    look()
    run(torch.ones(3), torch.tensor(2.0, dtype=torch.float64))
    assert seen[0] == seen[1]
    assert os.environ["SET_MEANWHILE"] == "1"


def caught(x, y):
    try:
        return x // y
    except RuntimeError:
        return -x


def test_what_the_manual_says_no_backend_can_mend():
    def before_any_backend(function):
        return torch.compile(function, backend="eager")

    def scaled_by_a_stride(x):
        return x * torch.copysign(torch.ones(2, 1, 4), x).stride(0)

    x = torch.randn(4, 3, 2).permute(2, 1, 0)
    assert not torch.equal(before_any_backend(scaled_by_a_stride)(x), scaled_by_a_stride(x))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        before_any_backend(caught)(torch.tensor(1), torch.tensor(0))
    graphs = []
    assert torch.compile(lambda n: n + 1, backend=lambda graph, _: graphs.append(graph))(1) == 2
    assert graphs == []


@pytest.mark.filterwarnings("ignore:Fatwood runs")
def test_inputs_may_overlap_without_sharing_a_storage():
    def program(written, read):
        written.add_(1)
        return read * 2

    run, array = compiled(program), torch.zeros(5).numpy()
    assert run(torch.zeros(4), torch.zeros(4)).tolist() == [0] * 4
    assert run(torch.from_numpy(array[1:]), torch.from_numpy(array[:4])).tolist() == [0, 2, 2, 2]
    assert (fatwood.stats().runs, sum(fatwood.stats().uncompiled.values())) == (1, 1)


def test_a_view_may_follow_a_test_of_strides_that_dynamo_answers_wrongly():
    def program(x):
        y = torch.copysign(torch.ones(2, 1, 4), x)
        z = F.pad(x, (1, 1), mode="reflect")
        return [
            (t if t.is_contiguous() else t.contiguous()).view(-1) for t in (y, z, x.flatten()[x.long() * 0])
        ]

    assert_matches_eager(program, torch.randn(4, 3, 2).permute(2, 1, 0))

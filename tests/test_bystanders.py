"""A recording disturbs no other thread, no debugger and no profiler, and keeps nothing alive."""

import collections
import cProfile
import gc
import io
import logging
import pdb
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fatwood
from fatwood._capture.record.rehearsal import Rehearsal
from support import run_python

SECONDS = 60  # After this long, a thread is taken to hang.
X = torch.ones(4)
WEIGHT = nn.Parameter(torch.full((4,), 2.0))


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x):
        return x * 1

    @staticmethod
    def backward(_ctx, gradient):
        return gradient


def seen_during_a_rehearsal(monkeypatch, run, look):
    """What another thread sees while this call is being rehearsed."""
    from fatwood._capture.record import rehearsal

    seen, record = [], rehearsal.record_backward

    def look_and_record(*args):
        record(*args)
        with ThreadPoolExecutor(1) as other:
            seen.append(other.submit(look).result(SECONDS))

    monkeypatch.setattr(rehearsal, "record_backward", look_and_record)
    run()
    (found,) = seen
    return found


class Counting(nn.Linear):
    calls, last = 0, None

    def forward(self, x):
        self.calls += 1
        self.last = super().forward(x * WEIGHT)
        return checkpoint(nn.functional.dropout, self.last, use_reentrant=False)


def test_another_thread_sees_no_fake_and_no_stand_in(monkeypatch, caplog):
    model = Counting(4, 4)
    run = fatwood.compile(model, strict=True)
    plain = getattr, isinstance, sys.stdout, gc.get_threshold()

    def look():
        logging.getLogger("server").error("a request")
        tensors = [model.last, WEIGHT, *model.parameters()]
        is_plain = (getattr, isinstance, sys.stdout, gc.get_threshold()) == plain and pickle.dumps(getattr)
        return model.calls, set(map(type, tensors)), bool(is_plain), torch.rand(1)

    *facts, drawn = seen_during_a_rehearsal(monkeypatch, lambda: run(X), look)
    assert facts == [1, {torch.Tensor, nn.Parameter}, True]
    assert "a request" in caplog.text
    assert torch.rand(1) != drawn  # The generator has not been set back.
    run(X).sum().backward()
    assert (model.calls, WEIGHT.grad is not None) == (2, True)


def test_a_global_weight_that_a_method_reads_is_trained_by_replays():
    class Scaling(nn.Module):
        def forward(self, x):
            return Identity.apply(WEIGHT).sin() * x

    run = fatwood.compile(Scaling(), strict=True)
    for rows in (2, 3, 4, 5):
        x = torch.randn(rows, 4)
        assert_close(*(torch.autograd.grad(f(x).sum(), WEIGHT) for f in (run, Scaling())))
    assert fatwood.stats().runs == 4


def test_a_change_that_another_thread_makes_meanwhile_is_not_replayed():
    settings, entered, changed = {"gain": 2.0}, threading.Event(), threading.Event()

    @torch.library.custom_op("bystanders::wait", mutates_args=())
    def wait(x: torch.Tensor) -> torch.Tensor:
        entered.set()
        assert changed.wait(SECONDS)
        return x.clone()

    def change():
        assert entered.wait(SECONDS)
        settings["gain"] = 3.0
        changed.set()

    wait.register_fake(torch.empty_like)
    run = fatwood.compile(lambda x: wait(x * settings["gain"]))
    with ThreadPoolExecutor(1) as other:
        other.submit(change)
        run(X)
    for _ in range(3):
        settings["gain"] = 2.0
        assert_close(run(X), X * 2)
        assert settings["gain"] == 2.0
    assert fatwood.stats().runs == 2


def test_no_update_under_a_lock_is_lost():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.calls, self.lock = nn.Linear(4, 4), 0, threading.Lock()

        def forward(self, x):
            with self.lock:
                self.calls += 1
            return self.layer(x)

    model = fatwood.compile(Model().requires_grad_(False))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model, [X] * 400))
    assert model.calls == 400
    assert any("takes a lock" in reason for reason in fatwood.stats().uncompiled)
    assert fatwood.stats().runs


def test_a_recording_that_waits_for_a_lock_holds_up_nobody():
    lock, started, weight = threading.RLock(), threading.Event(), torch.ones(4)

    @fatwood.compile
    def serve(x):
        with lock:
            return x * weight

    with ThreadPoolExecutor(1) as other:
        with lock:
            waiting = other.submit(lambda: started.set() or serve(X))
            assert started.wait(SECONDS)
            while not serve._fatwood_cache._is_in_a_call:
                pass
            assert_close(serve(X), X)
            weight.fill_(2)
        assert_close(waiting.result(SECONDS), X * 2)


def train_with_a_lock_in_the_backward_pass(lock, inside=lambda: None):
    def doubled(gradient):
        with lock:
            inside()
            return gradient * 2

    @fatwood.compile
    def function(x):
        y = x.sin()
        y.register_hook(doubled)
        return y.sum()

    for _ in range(4):
        x = torch.ones(4, requires_grad=True)
        loss = function(x)
        with ThreadPoolExecutor(1) as other:
            assert other.submit(lambda: lock.acquire(blocking=False) and not lock.release()).result()
        assert_close(torch.autograd.grad(loss, x)[0], 2 * X.cos())


@pytest.mark.parametrize("inside", [lambda: None, lambda: print()], ids=["pure", "printing"])
@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock, threading.Condition])
def test_a_rehearsal_that_is_given_up_leaves_no_lock_held(kind, inside):
    train_with_a_lock_in_the_backward_pass(kind(), inside)
    assert fatwood.stats().uncompiled


def test_the_lock_that_pytorch_takes_to_set_a_gpus_generator_is_no_effect():
    train_with_a_lock_in_the_backward_pass(torch.cuda._initialization_lock)
    assert fatwood.stats().runs
    assert not fatwood.stats().uncompiled


@pytest.mark.parametrize("has_company", [False, True])
def test_a_rehearsal_pauses_the_collector_only_where_no_thread_can_tell(has_company):
    seen, rehearse = [], Rehearsal.run
    with (
        mock.patch("fatwood._system.collector.other_threads", lambda: [1] * has_company),
        mock.patch.object(Rehearsal, "run", lambda *given: seen.append(gc.isenabled()) or rehearse(*given)),
    ):
        fatwood.compile(lambda x: x * WEIGHT, strict=True)(X)
    assert (seen, gc.isenabled()) == ([has_company], True)


REFUSED_BY_THE_COLLECTOR = """
import gc, time, torch, fatwood

def count(x):
    gc.callbacks.append(lambda *_: time.process_time())
    for _ in range(50):
        x = x + 1
    return x

for allocations in range(1, 40):
    gc.set_threshold(allocations)
    assert fatwood.compile(count)(torch.zeros(1)).item() == 50
    gc.callbacks.clear()
    assert fatwood.stats().uncompiled
    fatwood.reset()
"""


def test_a_call_may_be_refused_at_any_allocation():
    """The debugging allocator spoils what has been freed, such as a profiler that is yet to be called."""
    done = run_python("-c", REFUSED_BY_THE_COLLECTOR, PYTHONMALLOC="debug")
    assert done.returncode == 0, done.stderr


def test_a_call_at_a_debuggers_prompt_is_not_recorded():
    model = fatwood.compile(nn.LeakyReLU(0.5))
    commands, output = io.StringIO("p model(-X)\n" * 3 + "c\n"), io.StringIO()
    pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False).set_trace()
    model.negative_slope = 0.25
    assert output.getvalue().count("tensor([-0.5") == 3
    assert_close([model(-X), model(-X)], [-X / 4] * 2)
    assert fatwood.stats().runs == 1


def afterwards():
    pass


def test_pytorchs_profiler_goes_on_after_a_recording():
    run = fatwood.compile(nn.Linear(4, 4), strict=True)
    with torch.profiler.profile(with_stack=True, activities=[torch.profiler.ProfilerActivity.CPU]):
        profiler = sys.getprofile()
        run(X), run(X)
        assert sys.getprofile() is profiler
    assert fatwood.stats().runs == 1


def test_pythons_profiler_goes_on_after_a_recording():
    with cProfile.Profile() as profile:
        fatwood.compile(nn.Linear(4, 4), strict=True)(X)
        afterwards()
    assert collections.Counter(entry.code for entry in profile.getstats())[afterwards.__code__] == 1


LATE_MODELS = {
    "a lazy part": lambda: fatwood.compile(nn.Sequential(nn.LazyLinear(3))),
    "a lazy whole": lambda: fatwood.compile(nn.LazyLinear(3)),
    "parametrized later": lambda: nn.utils.parametrizations.weight_norm(fatwood.compile(nn.Linear(4, 3))),
}


@pytest.mark.parametrize("name", LATE_MODELS)
def test_a_module_may_change_its_class(name):
    model = LATE_MODELS[name]()
    results = [model(X) for _ in range(4)]
    (layer,) = [part for part in model.modules() if isinstance(part, nn.Linear)]
    assert not isinstance(layer, nn.LazyLinear)
    assert_close(results, [nn.functional.linear(X, layer.weight, layer.bias)] * 4)
    assert fatwood.stats().runs >= 2


def test_a_parametrization_can_be_removed_through_either_module():
    for is_twin in (False, True):
        original = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
        twin = fatwood.compile(original)
        before = twin(X)
        nn.utils.parametrize.remove_parametrizations(twin if is_twin else original, "weight")
        assert_close([twin(X), twin(X)], [before] * 2)
        assert type(original) is twin.__class__ is nn.Linear


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_parametrized_model_is_freed(is_whole):
    def use():
        layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        run = fatwood.compile(layer if is_whole else nn.Sequential(layer))
        for _ in range(3):
            run(X)
        assert fatwood.stats().runs
        return weakref.ref(layer.bias)

    held = use()
    gc.collect(), gc.collect()  # A class goes first.
    assert held() is None


AFTER_TESTING_TOOLS = """
import torch.testing._internal.common_utils
import fatwood

def scaling(scale):
    layer = torch.nn.Linear(2, 2)
    return lambda x: layer(x) * scale

function, x = scaling(2), torch.ones(2)
run = fatwood.compile(function, strict=True)
for scale in (2, 2, 2, 3):
    function.__closure__[1].cell_contents = scale
    torch.testing.assert_close(run(x), function(x))
assert fatwood.stats().runs >= 2
"""


def test_closures_are_guarded_after_pytorchs_testing_tools_have_wrapped_its_native_methods():
    done = run_python("-c", AFTER_TESTING_TOOLS)
    assert done.returncode == 0, done.stderr

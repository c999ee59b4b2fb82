"""However a function reads a value, and whatever it hands to native code, a replay is right or absent."""

import builtins
import collections
import copy
import dataclasses
import decimal
import enum
import functools
import logging
import operator
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import fatwood
from support import assert_alike, observed, run_python

X = torch.ones(2)


@dataclasses.dataclass
class Settings:
    gain: float


class Plain:
    __match_args__ = ("gain",)

    def __init__(self, gain):
        self.gain = gain


def _matched(holder):
    match holder:
        case Plain(found) | Settings(found) | SimpleNamespace(gain=found):
            return found


def _computed():
    return "".join(reversed("niag"))


READERS = {
    "vars": lambda holder: sum(vars(holder).values()),
    "its dict": lambda holder: sum(holder.__dict__.values()),
    "the dict of a call's result": lambda holder: sum(_first([holder]).__dict__.values()),
    "a computed name": lambda holder: getattr(holder, _computed()),
    "a raw lookup": lambda holder: object.__getattribute__(holder, _computed()),
    "getattr under map": lambda holder: next(map(getattr, [holder], [_computed()])),
    "attrgetter": lambda holder: operator.attrgetter(_computed())(holder),
    "match": _matched,
    "format": lambda holder: float(("{0." + _computed() + "}").format(holder)),
    "format under map": lambda holder: float(next(map(("{0." + _computed() + "}").format, [holder]))),
    "a copy": lambda holder: sum(vars(copy.copy(holder)).values()),
}


def _first(items):
    return items[0]


def replays_of(run, calls):
    """Makes each call three times, and holds the last of them to be a replay."""
    results = []
    for args in calls:
        run(*args), run(*args)
        runs = fatwood.stats().runs
        results.append(run(*args))
        assert fatwood.stats().runs == runs + 1
    return results


@pytest.mark.parametrize("kind", [Plain, Settings, SimpleNamespace])
@pytest.mark.parametrize("reader", READERS)
def test_an_attribute_is_guarded_however_it_is_read(reader, kind):
    read = READERS[reader]
    run = fatwood.compile(lambda x, holders: x * read(holders[0]), strict=True)
    gains = [1.0, 2.0, 3.0, 1.0]
    assert_alike(replays_of(run, [(X, [kind(gain=gain)]) for gain in gains]), [X * gain for gain in gains])


@pytest.mark.parametrize("kind", [Settings, SimpleNamespace])
def test_comparison_and_text_see_every_attribute(kind):
    usual = kind(gain=1.0)

    def scaled(x, holder):
        return x * (holder == usual) + len(f"{holder}")

    calls = [(X, kind(gain=gain)) for gain in (1.0, 22.5, 1.0)]
    assert_alike(replays_of(fatwood.compile(scaled), calls), [scaled(*args) for args in calls])


def test_an_attribute_that_nothing_can_read_may_change_freely():
    model = nn.Linear(2, 2)
    model.epoch, model.log = 0, iter([])
    run = fatwood.compile(model, strict=True)
    for model.epoch in range(4):
        torch.testing.assert_close(run(X), model(X))
    assert fatwood.stats().runs == 3


KEYS = {"tensor": lambda: torch.ones(2), "module": nn.ReLU, "list": list, "tuple": lambda: tuple([1, 2])}  # noqa: C409
LOOKUPS = {
    "dict": lambda keys: dict(zip(keys, (1, 2, 3), strict=True)).__getitem__,
    "set": lambda keys: lambda key, some=frozenset(keys[1:2]): 1 + (key in some),
    "id": lambda keys: functools.partial(
        lambda table, key: table[id(key)], {id(k): n for n, k in enumerate(keys)}
    ),
    "is": lambda keys: lambda key: 1 + (key is keys[1]),
    "cache": lambda keys: functools.lru_cache(lambda key: [key is k for k in keys].index(True)),
}


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_objects_that_are_alike_are_told_apart_by_identity(lookup, key):
    if key in ("list", "tuple") and lookup not in ("id", "is"):
        lookup = "is"  # The others go by the value of these, if they take them at all.
    keys = [KEYS[key]() for _ in range(3)]
    find = LOOKUPS[lookup](keys)
    run = fatwood.compile(lambda x, key: x * find(key), strict=True)
    calls = [(X, key) for key in keys * 2]
    assert_alike(replays_of(run, calls), [X * find(key) for _, key in calls])


def test_an_optimizers_state_belongs_to_its_parameter():
    def program(compile):
        weights = [torch.zeros(1) for _ in range(3)]
        momenta = {weight: torch.zeros(1) for weight in weights}
        update = compile(lambda weight, gradient: weight.sub_(momenta[weight].mul_(0.5).add_(gradient)))
        for n, weight in enumerate(weights * 3):
            update(weight, torch.full((1,), float(n)))
        return weights

    assert_alike(program(fatwood.compile), program(lambda f: f))
    assert fatwood.stats().runs == 6


PROGRAMS = {}


def changing(program):
    """It gives a function of a tensor, and a change after which the function gives something else."""
    PROGRAMS[program.__name__] = program
    return program


@changing
def module_that_gains_an_attribute(_patch):
    config = types.ModuleType("config")
    return lambda x: x / getattr(config, "HEAT", 1.0), lambda: setattr(config, "HEAT", 2.0)


@changing
def module_with_a_standard_name(_patch):
    own = types.ModuleType("code.model")
    exec("GAIN = 1.0\ndef scaled(x): return x * GAIN", vars(own))
    return own.scaled, lambda: setattr(own, "GAIN", 2.0)


@changing
def attribute_put_on_a_library(patch):
    return lambda x: x * getattr(torch, "SOME_GAIN", 1), lambda: patch.setattr(
        torch, "SOME_GAIN", 2, raising=False
    )


@changing
def builtin_hidden_by_a_global(_patch):
    names = {}
    exec("def scaled(x): return x * abs(-2)", names)
    return names["scaled"], lambda: names.update(abs=float)


@changing
def module_looked_up_by_name(patch):
    def scaled(x):
        return x * ("some_plugin" in sys.modules) + getattr(
            sys.modules.get("some_" + "plugin"[:6]), "SHIFT", 0
        )

    plugin = SimpleNamespace(SHIFT=3)
    return scaled, lambda: patch.setitem(sys.modules, "some_plugin", plugin)


@changing
def value_of_an_enum(_patch):
    task = enum.Enum("Task", {"A": {"weight": 1.0}})
    return lambda x: x * task.A.value["weight"], lambda: task.A.value.update(weight=2.0)


@changing
def member_of_a_large_set(_patch):
    allowed = set(range(2000))
    return lambda x: x * (5 in allowed), lambda: (allowed.remove(5), allowed.add(-5))


@changing
def type_of_a_key(_patch):
    table = {(1,): None}
    return lambda x: x.long() * next(iter(table))[0], lambda: (table.clear(), table.update({(1.0,): None}))


@changing
def factory_of_a_defaultdict(_patch):
    table = collections.defaultdict(int)
    return lambda x: x * table.copy()["missing"], lambda: setattr(table, "default_factory", lambda: 5)


@changing
def code_of_a_function(_patch):
    def scaled(x):
        return x * 2

    return lambda x: scaled(x), lambda: setattr(scaled, "__code__", (lambda x: x * 3).__code__)


@changing
def default_of_a_function(_patch):
    def scaled(x, *, gain=2):
        return x * gain

    return scaled, lambda: scaled.__kwdefaults__.update(gain=3)


@changing
def special_method_of_a_class(_patch):
    class Gain:
        def __float__(self):
            return 2.0

    gain = Gain()
    return lambda x: x * float(gain), lambda: setattr(Gain, "__float__", lambda _: 3.0)


@changing
def cache_that_is_cleared(_patch):
    settings = Settings(1.0)
    gain = functools.cache(lambda: settings.gain)
    return lambda x: x * gain(), lambda: (setattr(settings, "gain", 2.0), gain.cache_clear())


@changing
def sign_of_a_numpy_zero(_patch):
    zeros = [np.float32(0.0)]
    return lambda x: 1 / (x * zeros[0]), lambda: zeros.__setitem__(0, np.float32(-0.0))


@changing
def precision_of_decimals(patch):
    return lambda x: x * float(decimal.Decimal(1) / 3), lambda: patch.setattr(decimal.getcontext(), "prec", 2)


@changing
def setting_of_pytorch(patch):
    # An import of PyTorch's own tests, as the sweeps make, forbids setting its flags.
    patch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True)

    def change():
        patch.setattr(torch.backends.cudnn, "benchmark", not torch.backends.cudnn.benchmark)

    return lambda x: x * (2 if torch.backends.cudnn.benchmark else 3), change


@changing
def setting_in_pytorchs_python(patch):
    def scaled(x):
        return x * (2 if torch.backends.mha.get_fastpath_enabled() else 3)

    return scaled, lambda: patch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)


@changing
def seed(_patch):
    return lambda x: x * torch.initial_seed(), lambda: torch.manual_seed(7)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_change_is_seen_and_replays_go_on(name, monkeypatch):
    function, change = PROGRAMS[name](monkeypatch)
    run = fatwood.compile(function, strict=True)
    (before,) = replays_of(run, [(X,)])
    assert_alike(before, function(X))
    change()
    after = run(X)
    assert after.dtype != before.dtype or not torch.equal(after, before)
    assert_alike([after, *replays_of(run, [(X,)])], [function(X)] * 2)


def test_the_identity_of_the_thread_is_a_setting():
    table, found = {threading.get_ident(): 2.0}, []
    run = fatwood.compile(lambda x: x * table.get(threading.get_ident(), 5.0), strict=True)
    found += replays_of(run, [(X,)])
    (thread := threading.Thread(target=lambda: found.append(run(X)))).start()
    thread.join()
    assert_alike(found, [X * 2, X * 5])


def test_a_decorated_function_may_count_on_itself():
    @fatwood.compile
    def counted(x):
        counted.calls += 1
        return x * counted.calls

    counted.calls = 0
    assert_alike([counted(X) for _ in range(6)], [X * n for n in range(1, 7)])
    assert (counted.calls, fatwood.stats().runs) == (6, 3)


def _drawn(function):
    def program(compile):
        generator = random.Random(1)
        run = compile(lambda x: x * function(generator))
        yield [run(X) for _ in range(4)]

    return program


def _with_a_new_generator(compile):
    run = compile(lambda x: x + torch.randn(2, generator=torch.Generator()))
    yield [run(X) for _ in range(3)]


def _with_a_setting_changed(compile):
    run = compile(lambda x: torch.use_deterministic_algorithms(True) or x + 1)
    for _ in range(3):
        torch.use_deterministic_algorithms(False)
        yield run(X), torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)


def _with_a_switch_left_on(compile):
    run = compile(lambda x: torch.backends.cuda.enable_math_sdp(False) or x + 1)
    for _ in range(3):
        yield run(X), torch.backends.cuda.math_sdp_enabled()
        torch.backends.cuda.enable_math_sdp(True)


def _with_a_hidden_clock(compile):
    clock = functools.partial(time.monotonic_ns)
    run = compile(lambda x: (x + 1, clock()))
    yield len({run(X)[1] for _ in range(4)})


def _with_the_environment_set(compile):
    run = compile(lambda x: os.environ.update(SOME_FLAG="1") or x + 1)
    for _ in range(3):
        with mock.patch.dict(os.environ):
            yield run(X), os.environ.get("SOME_FLAG")


EFFECTS = {
    "a method under partial": _drawn(lambda generator: functools.partial(generator.getrandbits, 8)()),
    "a method under map": _drawn(lambda generator: next(map(generator.getrandbits, [8]))),
    "a method under iter": _drawn(lambda generator: next(iter(generator.random, None))),
    "a new generator": _with_a_new_generator,
    "a setting": _with_a_setting_changed,
    "a switch": _with_a_switch_left_on,
    "a clock under partial": _with_a_hidden_clock,
    "the environment": _with_the_environment_set,
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_call_with_an_effect_runs_as_python(name, capsys):
    assert_alike(
        observed(EFFECTS[name], fatwood.compile, capsys), observed(EFFECTS[name], lambda f: f, capsys)
    )
    assert fatwood.stats().uncompiled


def test_an_effect_in_a_branch_that_is_not_taken_costs_nothing():
    def noisy(x, is_training):
        return x * (time.time() * random.random() * np.random.rand() if is_training else 2)

    assert_alike(replays_of(fatwood.compile(noisy, strict=True), [(X, False)]), [X * 2])


def test_a_replay_warns_as_its_python_does():
    run = fatwood.compile(lambda x: warnings.warn("old", FutureWarning, stacklevel=1) or x * 2, strict=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        replays_of(run, [(X,)])
        assert [(str(warning.message), warning.filename) for warning in caught] == [("old", __file__)] * 3
        warnings.simplefilter("error")
        with pytest.raises(FutureWarning):
            run(X)


def _reversal():
    """Its gradient is scaled by an attribute of a class, a variable and an entry of a dict."""
    factor, table = 1.0, {"factor": 1.0}

    class Reversed(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(_ctx, x):
            return x * 1

        @staticmethod
        def backward(_ctx, gradient):
            return -gradient * Reversed.strength * factor * table["factor"]

    def set_variable(value):
        nonlocal factor
        factor = value

    changes = (
        functools.partial(setattr, Reversed, "strength"),
        set_variable,
        functools.partial(table.__setitem__, "factor"),
    )
    return fatwood.compile(lambda x: Reversed.apply(x).sum()), changes


@pytest.mark.parametrize("place", range(3))
def test_a_backward_function_reads_the_state_of_its_own_time(place):
    run, changes = _reversal()
    x = torch.ones(1, requires_grad=True)
    for value in (2.0, 3.0, 2.0, 2.0):
        loss = run(x)
        changes[place](value)
        assert torch.autograd.grad(loss, x)[0] == -value
    assert any("backward function" in reason for reason in fatwood.stats().uncompiled)


@pytest.mark.parametrize("place", range(3))
def test_such_a_change_after_a_replay_is_an_error_once(place):
    run, changes = _reversal()
    x = torch.ones(1, requires_grad=True)
    for _ in range(3):
        assert torch.autograd.grad(run(x), x)[0] == -1
    assert fatwood.stats().runs == 4
    loss = run(x)
    changes[place](2.0)
    with pytest.raises(RuntimeError, match="changed after the forward pass"):
        loss.backward()
    assert torch.autograd.grad(run(x), x)[0] == -2


class Config:
    heat = 1.0


def _through_a_class(holder):
    owner = type("Owner", (), {"holder": holder})()
    return lambda: owner.holder


REACHES = {
    "a class": _through_a_class,
    "a cache": lambda holder: functools.cache(lambda: holder),
    "a weak reference": weakref.ref,
    "a computed name": lambda holder: functools.partial(getattr, Plain(holder), _computed()),
}


@pytest.mark.parametrize("is_class", [False, True])
@pytest.mark.parametrize("name", REACHES)
def test_a_whole_dict_is_guarded_however_its_object_was_reached(name, is_class):
    holder = type("Holder", (), {"unnamed_1": 1.0}) if is_class else Plain(0.0)
    holder.unnamed_1 = 1.0
    reach = REACHES[name](holder)
    run = fatwood.compile(
        lambda x: x * sum(v for v in reach().__dict__.values() if type(v) is float), strict=True
    )
    for holder.unnamed_1 in (1.0, 3.0):
        assert_alike(replays_of(run, [(X,)]), [X * holder.unnamed_1])


@pytest.mark.parametrize("holder", [logging.Logger("some"), functools.partial(abs), functools.cache(abs)])
def test_any_object_may_carry_attributes(holder):
    run = fatwood.compile(lambda x: x * holder.gain, strict=True)
    for holder.gain in (1.0, 3.0):
        assert_alike(replays_of(run, [(X,)]), [X * holder.gain])


ACTIVATIONS = {}


class Keeper:
    def __call__(self, _module, _inputs, output):
        ACTIVATIONS["last"] = output.detach() * Config.heat


IDLE = {"sin": lambda x: x.sin(), "cos": lambda x: x.cos()}
STEPS = {
    "a penalty summed from a generator": lambda m, x: (
        m(x).sum() + sum(p.square().sum() for p in m.parameters())
    ),
    "one of several functions": lambda m, x: IDLE["sin"](m(x)).sum(),
    "a hook that changes a global, with a number of a class": lambda m, x: m(x).sum(),
}


@pytest.mark.parametrize("name", STEPS)
def test_usual_steps_of_training_stay_compiled(name, monkeypatch):
    monkeypatch.setattr(
        "fatwood._capture.record.rehearsal.is_only_thread", lambda: True
    )  # pytest may have threads.
    model, step = nn.Linear(2, 2), STEPS[name]
    if "hook" in name:
        model.register_forward_hook(Keeper())
    run = fatwood.compile(step, strict=True)
    for rows in range(2, 10):
        monkeypatch.setattr(Config, "heat", 1 / rows)
        x = torch.randn(rows, 2)
        runs = fatwood.stats().runs
        seen = [(*torch.autograd.grad(f(model, x), model.weight), dict(ACTIVATIONS)) for f in (run, step)]
        assert_alike(*seen)
    assert fatwood.stats().runs == runs + 2


@pytest.mark.parametrize("library", [builtins, torch])
def test_whole_objects_are_read_where_a_library_holds_them(library, monkeypatch):
    holder = Plain(0.0)
    monkeypatch.setattr(library, "kept_here", holder, raising=False)
    run = fatwood.compile(lambda x: x * sum(library.kept_here.__dict__.values()), strict=True)
    for value in (1.0, 3.0):
        holder.unnamed_2 = value
        assert_alike(replays_of(run, [(X,)]), [X * value])


def test_guards_read_the_parts_of_functions_without_raising_audit_events():
    program = """
import sys, torch, fatwood
def scaled(x, by=2, *, plus=1):
    return x * by + plus
run, x, events = fatwood.compile(scaled), torch.ones(2), []
run(x), run(x)
sys.addaudithook(lambda event, _: events.append(event))
assert run(x)[0] == 3 and "object.__getattr__" not in events
scaled.__defaults__ = (5,)
assert run(x)[0] == 6 and run(x)[0] == 6
scaled.__kwdefaults__ = {"plus": 2}
assert run(x)[0] == 7 and fatwood.stats().runs == 3
"""
    done = run_python("-c", program)
    assert done.returncode == 0, done.stderr

"""Programs in which something escapes the trace.

Each takes `compile`, and yields what can be seen of it over repeated calls. `replayed` says that some call
must still be a replay, of the function or of a module in it.
"""

import collections
import contextvars
import copy
import ctypes
import dataclasses
import functools
import io
import itertools
import logging
import math
import os
import random
import sys
import tempfile
import threading
import time
import types
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

PROGRAMS = {}
REPLAYED = set()
SCALE = 2.0
SETTINGS = {"shift": [1.0]}
CALLS = 0


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def replayed(function):
    REPLAYED.add(function.__name__)
    return program(function)


def batches(count=6, *sizes):
    return [torch.randn(sizes or (3, 4)) for _ in range(count)]


def over_batches(function, count=6):
    return [function(x) for x in batches(count)]


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))


def around(change, function):
    """Calls before and after a change."""
    yield over_batches(function, 3)
    change()
    yield over_batches(function, 3)


def gradients(model):
    found = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
    model.zero_grad()
    return found


# Values that leave tensors.


@program
def item_as_a_factor(compile):
    yield over_batches(compile(lambda x: x * x.sum().item()))


@replayed
def item_as_a_size(compile):
    head = compile(lambda x, count: x[: count.item()] * 2)
    yield [head(x, torch.tensor(count)) for x, count in zip(batches(), [2, 2, 1, 2, 1, 3], strict=True)]


@replayed
def branch_on_a_value(compile):
    yield over_batches(compile(lambda x: x.sin() if x.sum() > 0 else x.cos()), 12)


@replayed
def loop_until_small(compile):
    def shrink(x):
        while x.abs().max() > 0.5:
            x = x / 2
        return x

    yield over_batches(compile(shrink), 12)


@replayed
def write_and_then_branch(compile):
    def step(total, x):
        total.add_(x)
        return total * 2 if x.sum() > 0 else total.mul_(0.5) + 1

    step, total = compile(step), torch.zeros(3, 4)
    yield [(step(total, x), total.clone()) for x in batches(12)]


@replayed
def draw_and_then_branch(compile):
    yield over_batches(compile(lambda x: x + torch.rand(4) if torch.rand(()) > 0.5 else x), 12)


@replayed
def index_only_if_valid(compile):
    pick = compile(lambda x, i: x[i] * 2 if (i < 3).all() else x[:2] * 0)
    yield [pick(torch.randn(3, 4), torch.tensor(i)) for i in ([0, 1], [1, 2], [1, 7], [2, 0], [9, 9])]


@replayed
def tolist_as_split_sizes(compile):
    split = compile(lambda x, sizes: [part.sum(0) for part in x.split(sizes.tolist())])
    yield [split(torch.randn(3, 4), torch.tensor(sizes)) for sizes in ([1, 2], [1, 2], [2, 1], [1, 2])]


@replayed
def equal_as_a_condition(compile):
    same = compile(lambda x, y: x + 1 if torch.equal(x, y) else x - y)
    yield [same(x, x.clone() if n % 3 else -x) for n, x in enumerate(batches())]


@replayed
def size_that_depends_on_data(compile):
    def summarize(x):
        kept = x[x > 0]
        return kept * kept.shape[0], kept.numel() > 5, len(kept.unique()) if kept.numel() < 3 else 0

    yield over_batches(compile(summarize), 20)


@program
def through_numpy(compile):
    yield over_batches(compile(lambda x: torch.from_numpy(np.sort(x.numpy())) + x))


@program
def through_an_array_function(compile):
    yield over_batches(compile(lambda x: x * float(np.median(x))))


@program
def through_dlpack(compile):
    yield over_batches(compile(lambda x: x * float(np.from_dlpack(x + 1).max())))


@program
def through_a_pointer(compile):
    yield over_batches(compile(lambda x: x * ctypes.c_float.from_address(x.data_ptr()).value))


@program
def into_a_string(compile):
    yield over_batches(compile(lambda x: (x + 1, f"{x[0, 0]:.3f}", str(x))))


@program
def tensor_of_a_list_of_tensors(compile):
    yield over_batches(compile(lambda x: torch.tensor([x.sum(), x.max()])))
    yield over_batches(compile(lambda x: torch.Tensor([x.sum(), x.max()])))
    yield over_batches(compile(lambda x: x[[[x.argmax() % 3, x.argmin() % 3]],]))


@program
def split_at_the_values_of_a_tensor(compile):
    split = compile(lambda x, at: [part.sum() for part in torch.tensor_split(x, at)])
    yield [split(torch.randn(9), torch.tensor([n, 7])) for n in range(1, 6)]


@program
def packed_sequences(compile):
    rnn = nn.GRU(4, 3)
    run = compile(lambda x, lengths: rnn(nn.utils.rnn.pack_padded_sequence(x, lengths))[1])
    yield [run(torch.randn(5, 2, 4), torch.tensor(n)) for n in ([5, 1], [5, 1], [4, 2], [3, 3])]


# State that changes between calls.


@replayed
def global_number(compile):
    with mock.patch.dict(globals()):
        yield from around(lambda: globals().update(SCALE=3.0), compile(lambda x: x * SCALE))


def _shifted(x):
    return x + SETTINGS["shift"][0]


@replayed
def item_of_a_helpers_global(compile):
    with mock.patch.dict(SETTINGS, shift=[1.0]):
        yield from around(lambda: SETTINGS["shift"].insert(0, 5.0), compile(lambda x: _shifted(x) * 2))


@replayed
def global_function_replaced(compile):
    with mock.patch.dict(globals()):
        yield from around(lambda: globals().update(_shifted=torch.cos), compile(lambda x: _shifted(x) * 2))


@replayed
def library_function_replaced(compile):
    model = compile(nn.Sequential(nn.Linear(4, 4), nn.GELU()))
    yield over_batches(model, 3)
    with mock.patch.object(F, "gelu", lambda x, approximate: x * 3):
        yield over_batches(model, 3)


@replayed
def name_of_a_module_that_is_not_imported(compile):
    stranger = types.ModuleType("tanh")
    stranger.tanh = iter([])

    def squashed(x):
        import math

        return x.tanh() * math.pi

    with mock.patch.dict(sys.modules, tanh=stranger):
        yield from around(lambda: None, compile(squashed))


@replayed
def attribute_of_an_imported_module(compile):
    settings = types.ModuleType("some_settings")
    settings.power = 2

    def raised(x):
        import some_settings

        return x**some_settings.power

    with mock.patch.dict(sys.modules, some_settings=settings):
        yield from around(lambda: setattr(settings, "power", 3), compile(raised))


@replayed
def closure_number(compile):
    factor = 1.5

    def change():
        nonlocal factor
        factor = -0.0

    yield from around(change, compile(lambda x: 1 / (x * factor)))


@replayed
def closure_tensor_rebound(compile):
    bias = torch.ones(4)

    def change():
        nonlocal bias
        bias = torch.arange(12).view(3, 4)

    yield from around(change, compile(lambda x: x + bias))


@replayed
def function_as_an_argument(compile):
    apply = compile(lambda x, function: function(x) + 1)
    yield [apply(x, lambda y, k=n // 3: y * k) for n, x in enumerate(batches())]


@replayed
def float_that_changes_at_every_call(compile):
    descend = compile(lambda x, rate: x - rate * x.sin() / math.sqrt(2) * (2 if rate > 0.2 else 1))
    yield [descend(x, 1 / (n + 1)) for n, x in enumerate(batches(30))]


@replayed
def attribute_of_a_module(compile):
    model = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1))
    yield from around(lambda: setattr(model[1], "negative_slope", 0.7), compile(model))


@replayed
def attribute_with_a_computed_name(compile):
    holder = types.SimpleNamespace(gain_0=1.0, gain_1=2.0)
    scaled = compile(lambda x: x * sum(getattr(holder, f"gain_{n}", 0) for n in range(3)))
    yield from around(lambda: setattr(holder, "gain_1", 7.0), scaled)
    yield from around(lambda: setattr(holder, "gain_2", 1.0), scaled)


@replayed
def all_attributes_at_once(compile):
    holder = types.SimpleNamespace(**{"first" + "!": 1.0})
    scaled = compile(lambda x: x * sum(vars(holder).values()))
    yield from around(lambda: setattr(holder, "first" + "!"[:1], 4.0), scaled)


@replayed
def attribute_of_a_class(compile):
    class Base:
        gain = 2.0

    class Scaler(Base):
        def scale(self, x):
            return x * self.gain

    scaler = Scaler()
    scale = compile(scaler.scale)
    for owner, gain in ((Base, 3.0), (Scaler, 4.0), (scaler, 5.0)):
        yield from around(functools.partial(setattr, owner, "gain", gain), scale)


@replayed
def field_with_a_slot(compile):
    @dataclasses.dataclass(slots=True)
    class Point:
        offset: float

    point = Point(1.0)
    yield from around(lambda: setattr(point, "offset", 2.0), compile(lambda x: x + point.offset))


@replayed
def members_of_a_set_and_a_deque(compile):
    flags, window = {"double"}, collections.deque([1.0], 2)
    run = compile(lambda x: x * (2 if "double" in flags else 1) + sum(window))
    yield from around(flags.clear, run)
    yield from around(lambda: window.append(3.0), run)


@replayed
def element_of_an_array(compile):
    table = np.ones(3)
    yield from around(lambda: table.fill(4), compile(lambda x: x * table[1]))


@replayed
def environment_variable(compile):
    with mock.patch.dict(os.environ):
        run = compile(lambda x: x * float(os.environ.get("SOME_GAIN", "1")))
        yield from around(lambda: os.environ.update(SOME_GAIN="5"), run)


@replayed
def context_variable_and_thread_local(compile):
    gain, local = contextvars.ContextVar("gain", default=1.0), threading.local()
    local.shift = 0.0
    run = compile(lambda x: x * gain.get() + local.shift)
    yield from around(lambda: gain.set(3.0), run)
    yield from around(lambda: setattr(local, "shift", 2.0), run)


@replayed
def object_from_a_memoized_function(compile):
    @dataclasses.dataclass
    class Settings:
        gain: float = 1.0

    settings = functools.cache(lambda: Settings())
    yield from around(lambda: setattr(settings(), "gain", 4.0), compile(lambda x: x * settings().gain))


@replayed
def training_flag(compile):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    yield from around(model.eval, compile(model))
    yield list(model.buffers())


@replayed
def hook_added_later(compile):
    model = network()
    run, handles = compile(model), []
    yield from around(lambda: handles.append(model[0].register_forward_hook(lambda m, x, y: y * 2)), run)
    yield from around(lambda: model.register_forward_pre_hook(lambda m, x: (x[0] + 1,)), run)
    yield from around(handles[0].remove, run)


@replayed
def global_hook_added_later(compile):
    run = compile(network())
    yield over_batches(run, 3)
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: y + 1):
        yield over_batches(run, 3)


@replayed
def hook_that_keeps_activations(compile):
    model, kept = network(), []
    yield from around(lambda: model[1].register_forward_hook(lambda m, x, y: kept.append(y)), compile(model))
    yield kept


@replayed
def submodule_swapped(compile):
    model = network()
    run = compile(model)
    yield from around(lambda: model.__setitem__(1, nn.Sigmoid()), run)
    yield from around(lambda: model.__setitem__(0, nn.Linear(4, 5, bias=False)), run)
    yield from around(lambda: model.append(nn.ReLU()), run)


@replayed
def forward_replaced_on_an_instance(compile):
    model = network()
    yield from around(lambda: setattr(model[1], "forward", torch.abs), compile(model))


@replayed
def weights_converted_and_frozen(compile):
    model = network()
    run = compile(model)
    for change, dtype in ((model.float, torch.float32), (model.double, torch.float64)):
        change()
        yield [run(x.to(dtype)) for x in batches(3)]
    model.requires_grad_(False)
    yield [run(x.double()).requires_grad for x in batches(3)]


@replayed
def arguments_that_are_one_object(compile):
    def combine(a, b):
        a.add_(1)
        return a * 2 if a is b else a - b

    combine = compile(combine)
    for x, y in zip(batches(8), batches(8), strict=True):
        yield combine(x, y), combine(x, x), combine(x[1:], x[:-1]), x


@replayed
def type_of_a_size(compile):
    run = compile(lambda x: x * (2 if isinstance(x.shape[0], int) else 3) + (type(x.shape[0]) is int))
    yield [run(torch.randn(n, 2)) for n in (2, 3, 4, 5, 5)]


@replayed
def branch_on_a_size(compile):
    run = compile(lambda x: (x.sin() if x.shape[0] % 3 or x.shape[0] > 8 else x.cos(), x.shape[0] // 2))
    yield [run(torch.randn(n, 2)) for n in range(14)]


@replayed
def offset_in_storage(compile):
    run, base = compile(lambda x: x.as_strided((2,), (1,), 4) + x.storage_offset()), torch.randn(12)
    yield [run(base[n : n + 6]) for n in (0, 0, 1, 2, 1)]


# Effects.


@replayed
def pythons_random(compile):
    yield over_batches(compile(lambda x: x * random.random()))
    generator = random.Random(1)
    yield over_batches(compile(lambda x: x * generator.random()))


@program
def numpys_random(compile):
    yield over_batches(compile(lambda x: x * np.random.rand()))
    generator = np.random.default_rng(1)
    yield over_batches(compile(lambda x: x * generator.random()))


@replayed
def generator_of_its_own(compile):
    generator = torch.Generator().manual_seed(3)
    yield over_batches(compile(lambda x: x + torch.randn(4, generator=generator) * torch.rand(4)))


@replayed
def seeding_inside(compile):
    yield over_batches(compile(lambda x: x + torch.rand(4, generator=torch.manual_seed(5))))


@program
def reading_the_clock(compile):
    stamp = compile(lambda x: (x + 1, time.perf_counter_ns()))
    yield len({stamp(x)[1] for x in batches()})


@replayed
def counting_in_a_global(compile):
    def count(x):
        global CALLS  # noqa: PLW0603
        CALLS += 1
        return x * CALLS if CALLS % 4 else -x

    with mock.patch.dict(globals()):
        yield over_batches(compile(count), 30), CALLS


@replayed
def counting_with_an_iterator(compile):
    counter = itertools.count()
    yield over_batches(compile(lambda x: x + next(counter))), next(counter)


@replayed
def appending_to_an_outer_list(compile):
    model, log = network(), []

    def step(x):
        log.append(x.mean())
        return model(x)

    yield over_batches(compile(step)), log


@replayed
def appending_to_an_argument(compile):
    extend = compile(lambda x, parts: parts.append(x * len(parts)) or parts)
    for x in batches():
        parts = [x]
        yield extend(x, parts) is parts, parts


@replayed
def keeping_a_tensor_in_an_attribute(compile):
    class Smoother(nn.Module):
        last = None

        def forward(self, x):
            self.last = x if self.last is None else (self.last + x) / 2
            return self.last * 2

    model = Smoother()
    run = compile(model)
    yield [(run(x), model.last) for x in batches()]


@replayed
def loss_kept_in_an_attribute(compile):
    class Penalized(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            self.penalty = y.square().mean()
            return y

    model = Penalized(4, 2)
    run = compile(model)
    for x in batches():
        (run(x).sum() + model.penalty).backward()
        yield gradients(model)


@replayed
def printing(compile):
    model = network()

    def step(x):
        print("a batch of", len(x))
        return model(x)

    yield over_batches(compile(step))


@replayed
def printing_only_when_asked(compile):
    run = compile(lambda x, verbose: (verbose and sys.stderr.write("hello\n"), x * 2))
    yield [run(x, n % 3 == 2) for n, x in enumerate(batches(9))]


@replayed
def logging_turned_on_later(compile):
    logger, text = logging.Logger("some.logger", logging.INFO), io.StringIO()
    logger.addHandler(logging.StreamHandler(text))
    logger.manager = types.SimpleNamespace(disable=0, _clear_cache=logger._cache.clear)
    yield from around(lambda: logger.setLevel(logging.DEBUG), compile(lambda x: logger.debug("hi") or x * 2))
    yield text.getvalue()


@program
def writing_a_file(compile):
    with tempfile.NamedTemporaryFile("r") as file:
        name = file.name

        def save(x):
            with open(name, "a") as out:
                out.write("a line\n")
            return x * 2

        yield over_batches(compile(save)), file.read()


@replayed
def raising_for_some_values(compile):
    def root(x):
        if x.sum() < 0:
            raise ValueError("a negative sum")
        return x.sum().sqrt()

    root = compile(root)
    for x in batches(12):
        try:
            yield root(x)
        except ValueError as error:
            yield str(error)


@replayed
def catching_an_operators_error(compile):
    def factor(x):
        try:
            return torch.linalg.cholesky(x)
        except torch.linalg.LinAlgError:
            return -x

    factor = compile(factor)
    yield [factor(torch.eye(3) * scale) for scale in (1, 2, -1, 3, -2)]


@program
def changing_what_an_argument_is(compile):
    for change in (lambda x: x.t_(), lambda x: x.resize_(2), lambda x: x.requires_grad_()):
        run = compile(lambda x, change=change: change(x) * 2)
        yield [(run(x), x, x.requires_grad) for x in batches(3)]


@replayed
def writing_through_a_view_of_another_type(compile):
    def clear_signs(x):
        y = x * 2
        y.view(torch.int32).bitwise_and_(0x7FFFFFFF)
        return y

    yield over_batches(compile(clear_signs))
    yield over_batches(compile(lambda x: (x * 2).view(torch.int32) & 0x7F800000))


@replayed
def copy_of_an_argument_returned(compile):
    def moved(x, state):
        twin = copy.copy(state)
        twin.position = state.position + x
        return twin

    moved = compile(moved)
    for n, x in enumerate(batches()):
        yield vars(moved(x, types.SimpleNamespace(position=x, **{"la" + "bel"[:3]: n // 3})))


# Training.


@replayed
def whole_training_step(compile):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    yield over_batches(compile(step)), list(model.parameters())


def _dropping():
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Tanh(), nn.Linear(16, 4))


@replayed
def dropout_inside_an_outer_checkpoint(compile):
    for is_reentrant in (False, True):
        model = _dropping()
        block = compile(model)
        for x in batches(3):
            y = x.requires_grad_()
            for _ in range(2):
                y = checkpoint(block, y, use_reentrant=is_reentrant)
            y.square().sum().backward()
            yield y, x.grad, gradients(model)


@replayed
def checkpoint_in_a_function_that_prints(compile):
    model = _dropping()

    def step(x):
        print("a step")
        return checkpoint(model, checkpoint(model, x, use_reentrant=False), use_reentrant=False)

    step = compile(step)
    for x in batches(4):
        step(x).square().sum().backward()
        yield gradients(model)


@program
def custom_gradient_with_effects(compile):
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            seen.append(gradient.clone())
            print("in backward")
            return gradient * 3

    run = compile(lambda x: Noting.apply(x).sin())
    yield [torch.autograd.grad(run(x.requires_grad_()).sum(), x) for x in batches()], seen


@program
def gradient_reversed_on_a_view(compile):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    run = compile(lambda x: Reverse.apply(x))
    yield [torch.autograd.grad(run(x.requires_grad_()).sin().sum(), x) for x in batches()]


@program
def hook_on_a_gradient_inside(compile):
    norms = []

    def run(x):
        y = x.sin()
        y.register_hook(lambda gradient: norms.append(gradient.norm()))
        return y.square().sum()

    run = compile(run)
    yield [torch.autograd.grad(run(x.requires_grad_()), x) for x in batches()], norms


@program
def gradient_penalty(compile):
    model = network()
    run = compile(model)
    for x in batches(4):
        (slope,) = torch.autograd.grad(run(x.requires_grad_()).sum(), x, create_graph=True)
        slope.square().sum().backward()
        yield gradients(model)


@replayed
def under_vmap(compile):
    run = compile(lambda x: x.sin().sum())
    yield over_batches(run, 2), [torch.vmap(run)(x) for x in batches(2, 2, 3, 4)]
    yield [torch.func.grad(run)(x) for x in batches(2)]

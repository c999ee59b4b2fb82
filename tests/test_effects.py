"""Effects that a replay repeats: seeds, Python's random numbers, counts, logs, and edits of the inputs."""

import functools
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fatwood
from support import assert_alike, on_each_device

CALLS = 8


def assert_like_eager(program, *, reason=None, **options):
    """The program takes `compile`. With no reason, the last calls of what it compiles must be replays."""
    seen = []
    for compile in (lambda function: function, lambda function: fatwood.compile(function, **options)):
        torch.manual_seed(0)
        random.seed(0)
        seen.append((program(compile), torch.rand(2), random.random()))
    assert_alike(*reversed(seen))
    stats = fatwood.stats()
    if reason:
        assert any(reason in each for each in stats.uncompiled), stats.uncompiled
    else:
        assert (stats.uncompiled, stats.runs >= CALLS // 2) == ({}, True)


def over_batches(function, device="cpu"):
    def program(compile):
        run = compile(function)
        return [run(torch.randn(6, 4, device=device)) for _ in range(CALLS)]

    return program


def shuffled(x):
    order = list(range(6))
    random.shuffle(order)
    return x[order], x[:, random.sample(range(4), 2)], x[[0, random.randrange(6)]], order


def reseeded(x):
    first = torch.rand_like(x)
    torch.manual_seed(3)
    second = torch.rand_like(x)
    torch.manual_seed(3)
    return first, second, torch.rand_like(x), torch.rand_like(x)


def seeded_in_python(x):
    random.seed(4)
    return x * random.random()


DRAWS = {
    "factors": lambda x: (x * random.random(), random.uniform(1, 2) / x.exp(), random.gauss(0, 1) - x),
    "arithmetic": lambda x: x * (share := random.betavariate(2, 2)) + x.flip(0) * (1 - share),
    "ints": lambda x: (
        x.long() + random.randint(0, 9),
        x * (random.choice([1, 5]) - 2),
        random.randint(0, 9),
    ),
    "types": lambda x: (
        x.sum() * random.random(),
        x.bfloat16() * random.random(),
        x.double() / random.random(),
    ),
    "beyond_half": lambda x: (x / 8).half() * random.choices([7e4, 8e4, 9e4], k=2)[1],
    "indices": shuffled,
    "branch": lambda x: x.sin() if random.random() < 0.5 else x * torch.rand_like(x),
    "seeds": reseeded,
    "seed_of_python": seeded_in_python,
    "made_generator": lambda x: x + torch.rand(4, generator=torch.Generator().manual_seed(2)).to(x),
}


@on_each_device
@pytest.mark.parametrize("name", DRAWS)
def test_a_replay_draws_what_eager_does(name, device):
    assert_like_eager(over_batches(DRAWS[name], device))


@pytest.mark.parametrize("name", ["factors", "branch", "seeds", "made_generator"])
def test_draws_can_be_verified(name):
    assert_like_eager(over_batches(DRAWS[name]), verify=True)


def seed_that_is_read(x):
    torch.manual_seed(5)
    return x * torch.initial_seed()


REFUSED_DRAWS = {
    "changes from call to call": lambda x: x[random.randrange(6)],
    "getrandbits": lambda x: random.choice([torch.sin, torch.cos])(x),
    "asks for a seed": seed_that_is_read,
    "not seeded": lambda x: x + torch.rand(4, generator=torch.Generator()),
}


@pytest.mark.parametrize("reason", REFUSED_DRAWS)
def test_a_draw_that_no_plan_can_hold_runs_as_python(reason):
    assert_like_eager(over_batches(REFUSED_DRAWS[reason]), reason=reason)


def test_a_drawn_factor_reaches_the_gradients():
    def program(compile):
        layer, generator = nn.Linear(4, 4), random.Random(1)
        run = compile(lambda x: (layer(x) * generator.random()).tanh().sum())
        return [torch.autograd.grad(run(torch.randn(6, 4)), layer.weight) for _ in range(CALLS)]

    assert_like_eager(program)


def test_each_thread_seeds_a_generator_of_its_own():
    def noise(x, seed):
        return x + torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))

    run, x = fatwood.compile(noise, strict=True), torch.zeros(5000)
    for seed in (2, 3, 4):
        run(x, seed)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run, [x] * 40, range(2, 42))), [noise(x, seed) for seed in range(2, 42)])
    assert fatwood.stats().recordings == 2


COUNTS = {
    "taken": (lambda x, holder: (x + next(holder.ticks), next(holder.ticks) + 1), None),
    "looped_over": (
        lambda x, holder: [x + n for _, n in zip("ab", holder.ticks, strict=False)],
        "another way",
    ),
    "formatted": (lambda x, holder: (x + next(holder.ticks), f"{holder.ticks}"), "another way"),
    "compared": (lambda x, holder: x if x.dim() and next(holder.ticks) % 2 else -x, "has had an effect"),
}


@pytest.mark.parametrize("name", COUNTS)
def test_a_count_moves_on_as_in_eager(name):
    function, reason = COUNTS[name]

    def program(compile):
        holder = nn.Module()
        holder.ticks = itertools.count(0, 3)
        return over_batches(lambda x: function(x, holder))(compile), next(holder.ticks)

    assert_like_eager(program, reason=reason)


def test_a_count_is_not_taken_after_an_error():
    ticks = itertools.count()
    run, x = fatwood.compile(lambda x, divisor: x // divisor + next(ticks)), torch.arange(3)
    assert_close([run(x, torch.tensor(1)) for _ in range(2)], [x, x + 1])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(x, torch.tensor(0))
    assert (fatwood.stats().runs, next(ticks)) == (1, 2)


LOG = []


class Logger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.history = nn.Linear(4, 4), []

    def forward(self, x):
        self.history.append((x.shape[0], y := self.layer(x)))
        if x.shape[0] > 3:
            LOG.extend([x, y.sum()])
        return y


@pytest.mark.parametrize("verify", [False, True])
def test_a_log_grows_without_a_new_recording(verify):
    def program(compile):
        LOG.clear()
        model, seen = Logger(), []
        model.layer.register_forward_hook(lambda _module, _inputs, y: seen.append(y.detach()))
        run = compile(model)
        for rows in (2, 5, 6, 7, 2, 2, 9, 8):
            run(torch.randn(rows, 4))
        sum(y.sum() for _, y in model.history).backward()
        return model.history, LOG.copy(), seen, model.layer.weight.grad

    assert_like_eager(program, verify=verify)
    assert fatwood.stats().recordings == 2


def append_and(read):
    def function(x, holder):
        holder.history.append(x.sum())
        return x * len(read(holder))

    return function


NAME = "history"

READERS_OF_LOGS = {
    "by_name": lambda holder: holder.history,
    "by_a_computed_name": lambda holder: getattr(holder, NAME),
    "by_its_dict": lambda holder: [x for x in vars(holder).values() if type(x) is list].pop(),
    "by_another_name": lambda holder: holder.alias,
    "in_a_container": lambda holder: holder.lists[0],
}


@pytest.mark.parametrize("name", READERS_OF_LOGS)
def test_a_log_that_may_be_read_keeps_its_guards(name):
    def program(compile):
        holder = Logger()
        holder.alias, holder.lists = holder.history, (holder.history,)
        return over_batches(lambda x: append_and(READERS_OF_LOGS[name])(x, holder))(compile), holder.history

    assert_like_eager(program, reason="changes the length of the list")


def test_a_log_in_a_variable_that_another_function_reads_keeps_its_guards():
    def program(compile):
        seen = []

        def count():
            return len(seen)

        return over_batches(lambda x: seen.append(1) or x * count())(compile)

    assert_like_eager(program, reason="changes the length of the list")


def test_changes_of_an_inputs_view_are_repeated():
    def program(compile):
        layer = nn.Linear(4, 4)

        def function(x):
            if x.t_().unsqueeze_(0).sum() > 0:
                x.mul_(2)
            return layer(x), x

        run, seen = compile(function), []
        for n in range(CALLS):
            x = torch.rand(4, 3 + n // 2) * (-1) ** n
            y, same = run(x)
            seen += [x, x.stride(), same is x, y, torch.autograd.grad(y.sum(), layer.weight)]
        return seen

    assert_like_eager(program)


def test_an_argument_that_is_made_to_require_a_gradient_gets_one():
    def program(compile):
        layer = nn.Linear(4, 4)

        def attack(x):
            x.requires_grad = True
            layer(x).square().sum().backward()
            return x.grad.sign()

        run, batches = compile(attack), [torch.randn(3, 4) for _ in range(CALLS)]
        return [(run(x), x, x.grad) for x in batches]

    assert_like_eager(program)


def test_a_leaf_that_is_made_inside_collects_from_every_use():
    def program(compile):
        layer = nn.Linear(4, 4)

        def perturbed(x):
            delta, unused = torch.randn(x.shape, requires_grad=True), torch.ones(2, requires_grad=True)
            return (y := layer(x + delta)), delta, unused, y.square().sum()

        run, seen = compile(perturbed), []
        for rows in range(2, 2 + CALLS):
            y, delta, unused, loss = run(torch.randn(rows, 4))
            (loss + y.sum() + delta.sin().sum()).backward()
            seen += [delta, delta.is_leaf, delta.grad, unused, unused.grad, layer.weight.grad.clone()]
        return seen

    assert_like_eager(program)


def test_draws_from_a_given_generator_need_no_recording_for_a_new_size():
    def draws(x, generator):
        makers = (
            torch.rand,
            torch.randn,
            functools.partial(torch.randint, 5),
            functools.partial(torch.randint, 1, 5),
        )
        return [make(x.shape, generator=generator) for make in makers], torch.randperm(
            len(x), generator=generator
        )

    def program(compile):
        run, generator = compile(draws), torch.Generator()
        return [run(torch.ones(rows), generator) for rows in range(2, 2 + CALLS)]

    assert_like_eager(program)

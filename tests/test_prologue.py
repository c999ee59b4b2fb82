"""A function that starts with `next(batches)` takes its item in Python, and the rest of it is a plan."""

import itertools
import types

import pytest
import torch
from torch.nn.functional import cross_entropy

import fatwood
from training import assert_trains_alike, batches, network, state_of, strictly

stream = iter(())


def test_a_step_that_takes_its_own_batches_is_one_plan():
    def program(compile):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        own = itertools.cycle([(x[:n], labels[:n]) for n, (x, labels) in enumerate(batches(4), 5)])

        @compile
        def step():
            x, labels = next(own)
            optimizer.zero_grad()
            loss = cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        yield [step() for _ in range(8)], state_of(optimizer)

    assert_trains_alike(program, lambda step: fatwood.compile(step, strict=True), runs=5, graphs=1)
    assert fatwood.stats().runs == 5


def of_a_global(x):
    return next(stream) + x


def of_an_argument(x, items):
    return next(items) + x


class Trainer:
    def of_an_attribute(self, x):
        item = next(self.data.items)
        return item * self.sign + x


@pytest.mark.parametrize("where", ["global", "argument", "attribute"])
def test_the_iterator_runs_once_at_each_call_and_its_end_is_raised(where, monkeypatch):
    trainer, taken = Trainer(), []

    def items():
        for n in range(4):
            taken.append(n)
            yield torch.full((3,), float(n))

    trainer.sign, trainer.data = 1, types.new_class("Data")()
    trainer.data.items = source = items()
    monkeypatch.setitem(globals(), "stream", source)
    function = {"global": of_a_global, "argument": of_an_argument, "attribute": trainer.of_an_attribute}
    run, args = strictly(function[where]), (torch.ones(3), *[source] * (where == "argument"))
    assert [run(*args)[0].item() for _ in range(4)] == [1, 2, 3, 4] and taken == [0, 1, 2, 3]
    with pytest.raises(StopIteration):
        run(*args)
    assert fatwood.stats().runs == 3


def test_a_method_may_use_its_object_only_through_super():
    class Base:
        def step(self, x):
            return x * self.sign

    class Derived(Base):
        def step(self, x):
            item = next(self.items)
            return super().step(item + x)

    trainer = Derived()
    trainer.sign, trainer.items = -1, iter([torch.full((2,), float(n)) for n in range(3)])
    run = strictly(trainer.step)
    assert [run(torch.ones(2))[0].item() for _ in range(3)] == [-1, -2, -3]
    assert fatwood.stats().runs == 2


def test_guards_see_what_the_iterator_has_changed():
    settings = {"scale": 1}

    def items():
        for n in itertools.count():
            settings["scale"] = 1 if n < 2 else -1
            yield torch.ones(2)

    source = items()
    run = strictly(lambda x: next(source) * settings["scale"] + x)
    assert [run(torch.zeros(2))[0].item() for _ in range(4)] == [1, 1, -1, -1]
    assert fatwood.stats().runs == 2


def twice(items):
    return lambda x: next(items) - 2 * next(items) + x


def through_another_function(items):
    def skip():
        return 0 * len([*itertools.islice(items, 1)])

    return lambda x: next(items) + skip() + x


def in_a_loop(items):
    def function(x):
        while True:
            item = next(items)
            if x is not None:
                x = None
            else:
                return item

    return function


def catching_the_end(items):
    def function(x):
        try:
            return next(items) + next(iter([x]))
        except StopIteration:
            return x

    return function


def after_another_action(items):
    return lambda x: x.add_(1) * next(items)


@pytest.mark.parametrize(
    "make", [twice, through_another_function, in_a_loop, catching_the_end, after_another_action]
)
def test_any_other_use_of_the_iterator_runs_as_python(make):
    def results(compile):
        count = 2 if make is catching_the_end else 8
        run = compile(make(torch.tensor(float(n * n)) for n in range(count)))
        return [run(torch.ones(())) for _ in range(4)]

    assert results(fatwood.compile) == results(lambda function: function)
    assert not fatwood.stats().runs

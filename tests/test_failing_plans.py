"""What `fatwood.compile` does when a plan raises."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import fatwood
from support import on_each_device

calls = []
failing_calls = set()


@torch.library.custom_op("failing_plans::flaky", mutates_args=())
def flaky(x: torch.Tensor) -> torch.Tensor:
    calls.append("flaky")
    if calls.count("flaky") in failing_calls:
        raise OSError("the disk is gone")
    return x + 1


@torch.library.custom_op("failing_plans::send", mutates_args=())
def send(x: torch.Tensor) -> None:
    calls.append("send")


@torch.library.custom_op("failing_plans::receive", mutates_args=())
def receive(x: torch.Tensor) -> torch.Tensor:
    calls.append("receive")
    return x.clone()


@pytest.fixture(autouse=True)
def _second_call_fails():
    failing_calls.clear()
    flaky(torch.ones(2))  # PyTorch may set itself up in the first call of a custom operator.
    calls.clear()
    failing_calls.add(2)


def test_strict_raises_for_a_plan_that_fails_where_eager_does_not(failed_plans):
    run = fatwood.compile(lambda x: flaky(x) * 2, strict=True)
    run(torch.ones(2))
    with pytest.raises(fatwood.UnsupportedError, match="the disk is gone") as raised:
        run(torch.ones(2))
    assert isinstance(raised.value.__cause__, OSError)
    assert fatwood.stats().runs == 0
    failed_plans.reset_mock()


def test_such_a_plan_warns_once_and_is_never_run_again(failed_plans):
    run = fatwood.compile(lambda x: flaky(x) * 2)
    with pytest.warns(RuntimeWarning, match="the disk is gone") as warned:
        for _ in range(5):
            assert_close(run(torch.ones(2)), torch.full((2,), 4.0))
    stats = fatwood.stats()
    ((reason, count),) = stats.uncompiled.items()
    assert (len(warned), stats.runs, count, len(calls)) == (1, 0, 4, 6)
    assert "OSError" in reason
    failed_plans.reset_mock()


def test_an_error_that_eager_gives_too_is_counted_and_leaves_the_plan_in_use():
    run = fatwood.compile(lambda x, index: x[index] * 2, strict=True)
    x = torch.arange(3.0)
    run(x, torch.tensor([0, 1]))
    with pytest.raises(IndexError, match="out of bounds"):
        run(x, torch.tensor([0, 7]))
    assert (fatwood.stats().runs, sum(fatwood.stats().uncompiled.values())) == (0, 1)
    assert_close(run(x, torch.tensor([2, 1])), torch.tensor([4.0, 2.0]))
    assert fatwood.stats().runs == 1


def test_an_error_that_the_function_catches_is_no_fault_of_the_plan():
    def share(total, people):
        try:
            return total // people
        except RuntimeError:
            return -total

    run = fatwood.compile(share, strict=True)
    for divisor in (2, 3, 0, 4):
        given = torch.tensor([12, 24]), torch.tensor([1, divisor])
        assert_close(run(*given), share(*given))
    assert (fatwood.stats().runs, sum(fatwood.stats().uncompiled.values())) == (2, 1)


def test_an_operator_with_effects_never_runs_twice():
    def relay(x):
        y = flaky(x)
        send(y)
        return y.int() // x.int()

    failing_calls.clear()
    run = fatwood.compile(relay, strict=True)
    run(torch.ones(2))
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        run(torch.zeros(2))
    assert calls.count("send") == 2


@pytest.mark.skipif(not hasattr(receive, "register_effect"), reason="this PyTorch cannot declare effects")
def test_an_operator_that_declares_its_effects_runs_once_a_call():
    receive.register_effect(torch.library.EffectType.ORDERED)
    run = fatwood.compile(lambda x: flaky([receive(x), receive(x), receive(x)][0]))
    failing_calls.clear()
    for _ in range(3):
        run(torch.ones(2))
    assert calls.count("receive") == 9


@torch.library.custom_op("failing_plans::raise_or_add", mutates_args=["x"])
def raise_or_add(x: torch.Tensor) -> None:
    if x.max() > 1:
        raise ValueError("too large")
    x.add_(1)


@pytest.mark.parametrize("kind", ["label", "operator", "count", "large"])
def test_an_error_after_a_write_leaves_what_eager_does(kind):
    def history(compile):
        norms, log, count = [torch.nn.BatchNorm1d(3) for _ in range(2)], [], itertools.count()
        seen = torch.zeros(1 << 19 if kind == "large" else 1)

        def function(x, labels):
            seen.add_(next(count) if kind == "count" else 1)
            log.append(x.sum())
            try:
                if kind == "operator":
                    raise_or_add(labels)
                loss = torch.nn.functional.cross_entropy(norms[0](x), labels)
            except (IndexError, ValueError):
                return -x.sum()
            return loss + norms[1](x).mean()

        run, x = compile(function), torch.arange(12.0).view(4, 3)
        results = [run(x, torch.full((4,), label)).detach() for label in (0, 0, 0, 7, 0)]
        return results, log, seen, [norm.state_dict() for norm in norms]

    assert_close(history(fatwood.compile), history(lambda function: function))
    is_refused = any("could not be undone" in reason for reason in fatwood.stats().uncompiled)
    assert is_refused == (kind == "count")
    assert fatwood.stats().runs >= 3


def write_all(state, rows, x):
    state.mul_(0.5).add_(x[0])


def write_slice(state, rows, x):
    state[3:7] = x


def write_rows_twice(state, rows, x):
    state.index_copy_(0, rows[1:], x[1:] + state[rows[:3]])
    state[rows // 2, 1] = 1


def add_to_repeated_rows(state, rows, x):
    state.index_add_(0, rows % 2, x)


def write_rows_and_then_all(state, rows, x):
    state[rows] = x
    state.mul_(state[:2].sum().cos())


def write_a_product(state, rows, x):
    torch.mm(x.new_ones(len(state), 4), x, out=state)


def write_what_is_looked_up(state, rows, x):
    state.add_(x[rows % 4].sum(0) + x[:, 0][rows[:1]])


@pytest.mark.parametrize(
    "write",
    [
        write_all,
        write_slice,
        write_rows_twice,
        add_to_repeated_rows,
        write_rows_and_then_all,
        write_a_product,
        write_what_is_looked_up,
    ],
)
def test_a_large_input_is_put_back_before_the_python_runs(write):
    """The error comes before the write, or between it and a later one."""

    def history(compile):
        state, calls = torch.ones(40_000, 8), torch.zeros(2)

        def function(x, rows, picks):
            try:
                write(state, rows, x)
                picked = (state @ x.T)[picks]
                calls.add_(1)
                state[-1] += 1
            except (IndexError, RuntimeError):
                return -x
            return picked

        run, x = compile(function), torch.arange(32.0).view(4, 8) / 32
        good, bad = torch.tensor([1, 5, 2, 3]), torch.tensor([1 << 20, 5, 1 << 20, 3])
        given = [(good, good), (good, good), (good, bad), (bad, good), (good, good)]
        return [(run(x, *indices), state.clone(), calls.clone()) for indices in given]

    assert_close(history(fatwood.compile), history(lambda function: function))
    assert fatwood.stats().runs >= 2


@torch.library.custom_op("failing_plans::add_noise", mutates_args=())
def add_noise(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


add_noise.register_fake(torch.empty_like)


@on_each_device
def test_a_failed_guard_takes_back_what_a_custom_operator_drew_without_saying(device):
    def function(x):
        y = add_noise(x)
        return 2 * y if y.sum() > 1.5 else y

    def history(run):
        torch.manual_seed(0)
        return [run(torch.zeros(3, device=device)) for _ in range(12)]

    assert_close(history(fatwood.compile(function)), history(function))
    assert fatwood.stats().runs >= 2

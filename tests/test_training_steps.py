"""`fatwood.compile` on a function that runs its own backward pass and its optimizer."""

import copy
import io
import itertools
import math
import threading
from unittest import mock

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, AdamW, lr_scheduler, swa_utils

import fatwood
from fatwood._run import host
from support import gpu_limited_to, mostly_swept, needs_gpu, on_each_device
from training import assert_trains_alike, batches, network, state_of, strictly


def usual_step(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), labels)
        loss.backward()
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    return step


def lazily(function):
    """Only what is replayed is compiled."""
    return fatwood.compile(function, strict=True)


@on_each_device
@pytest.mark.parametrize("form", mostly_swept(["fused", "foreach", "plain"], "fused"))
def test_200_steps_follow_eager_and_a_checkpoint_resumes_without_fatwood(form, device):
    def start():
        model = network(device, dropout=0.1)
        optimizer = AdamW(model.parameters(), 3e-3, fused=form == "fused", foreach=form == "foreach")
        return model, optimizer, lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 20, (220 - n) / 200))

    def program(compile):
        parts, checkpoint = start(), io.BytesIO()
        step = compile(usual_step(*parts[:2]))
        for n, batch in enumerate(batches(210, device)):
            if n == 200:
                yield state_of(parts[1])
                torch.save([part.state_dict() for part in parts], checkpoint)
                checkpoint.seek(0)
                parts = start()
                for part, state in zip(parts, torch.load(checkpoint, weights_only=True), strict=True):
                    part.load_state_dict(state)
                step = usual_step(*parts[:2])
            yield step(*batch)
            parts[2].step()
        yield state_of(parts[1])

    assert_trains_alike(program, lazily, runs=198, graphs=1, rtol=1e-3, atol=1e-4)
    assert not fatwood.stats().fallbacks


@on_each_device
def test_a_step_that_takes_no_tensor_and_has_its_schedule_inside(device):
    def program(compile):
        model, (batch,) = network(device), batches(1, device)
        optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=100)
        inner = usual_step(model, optimizer)

        @compile
        def step():
            loss = inner(*batch)
            schedule.step()
            return loss.item()

        for n in range(16):
            graphs, runs = fatwood.stats().graphs, fatwood.stats().runs
            yield step()
            assert n < 8 or (fatwood.stats().graphs == graphs and fatwood.stats().runs <= runs + 1)
        yield state_of(optimizer), schedule.last_epoch

    assert_trains_alike(program, lazily, runs=10)


@on_each_device
@pytest.mark.parametrize("fused", [False, True])
def test_accumulation_a_scaler_and_a_moving_average(fused, device):
    def program(compile):
        model = network(device)
        optimizer = AdamW(model.parameters(), 0.01, fused=fused)
        scaler = torch.amp.GradScaler(device, growth_interval=3)
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))

        @compile
        def step(x, labels, weight, is_last):
            scaler.scale(weight * cross_entropy(model(x), labels)).backward()
            if is_last:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                average.update_parameters(model)

        for n, batch in enumerate(batches(32, device)):
            graphs = fatwood.stats().graphs
            step(*batch, torch.tensor(torch.inf if n in (10, 16, 25) else 0.5, device=device), n % 2 == 1)
            assert n < 18 or fatwood.stats().graphs == graphs
        yield state_of(optimizer), average.state_dict(), scaler.state_dict()

    assert_trains_alike(program, lazily, runs=24)
    assert not fatwood.stats().fallbacks


def test_a_bad_label_leaves_everything_as_eager_does():
    def program(compile):
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), network())
        optimizer = AdamW(model.parameters())
        step = compile(usual_step(model, optimizer))
        for n, (x, labels) in enumerate(batches(7)):
            if n == 4:
                with pytest.raises(IndexError, match="Target 9 is out of bounds"):
                    step(x, labels.clamp(min=9))
                yield state_of(optimizer), copy.deepcopy(model.state_dict())
            step(x, labels)
        yield state_of(optimizer)

    assert_trains_alike(program, fatwood.compile, runs=4)


def test_a_step_catches_an_error_of_any_kind_after_its_batch_norm_has_counted():
    def program(compile):
        model = torch.nn.BatchNorm1d(8)
        optimizer = SGD(model.parameters(), 0.1)

        def step(x, places):
            optimizer.zero_grad()
            try:
                model(x).gather(1, places[:, None]).sum().backward()
            except RuntimeError:
                return -x
            optimizer.step()
            return x

        run = compile(step)
        for n, (x, labels) in enumerate(batches(6)):
            yield run(x, labels + 99 * (n == 4)), copy.deepcopy(model.state_dict())

    assert_trains_alike(program, fatwood.compile, runs=2)


@needs_gpu
@pytest.mark.parametrize("fused", [False, True])
def test_a_bad_label_on_a_gpu_changes_nothing_there(fused):
    model = network("cuda")
    optimizer = AdamW(model.parameters(), fused=fused)
    step = lazily(usual_step(model, optimizer))
    for x, labels in batches(8, "cuda"):
        step(x, labels)
    before = state_of(optimizer)
    for own in before["own"]:
        own["step"] += own["step"].is_cpu  # As in eager, where the host goes on before the GPU fails.
    with pytest.raises(IndexError):
        step(x, labels.clamp(min=9))
        torch.cuda.synchronize()
        step(x, labels)
    after = state_of(optimizer)
    torch.testing.assert_close(
        [after["weights"], after["own"]], [before["weights"], before["own"]], rtol=0, atol=0
    )


@needs_gpu
@pytest.mark.parametrize("fused", [False, True])
def test_a_gpu_that_runs_out_of_memory_leaves_everything_as_eager_does(fused):
    def program(compile):
        model = network("cuda", dropout=0.1)
        optimizer = AdamW(model.parameters(), fused=fused)
        step = compile(usual_step(model, optimizer))
        ((x, labels),) = batches(1, "cuda")
        x, labels = x.repeat(1 << 16, 1), labels.repeat(1 << 16)
        for n in range(7):
            if n == 4:
                with gpu_limited_to(1 << 20), pytest.raises(torch.cuda.OutOfMemoryError):
                    step(x, labels)
                yield state_of(optimizer)
            step(x, labels)
        yield state_of(optimizer)

    assert_trains_alike(program, fatwood.compile, runs=4, rtol=1e-3, atol=1e-4)


@on_each_device
def test_a_want_of_memory_at_any_allocation_changes_no_weight(device):
    class Shortage(BaseException):
        """After an ordinary error the Python would run, and hide what the plan has left."""

    model = network(device)
    optimizer = AdamW(model.parameters())
    step = lazily(usual_step(model, optimizer))
    for batch in batches(3, device):
        step(*batch)
    for allowed in itertools.count():
        for _ in range(2):  # A step that has failed leaves no gradients.
            step(*batch)
        before, calls = state_of(optimizer), itertools.count()

        def allocate(*args, calls=calls, allowed=allowed, **kwargs):
            if next(calls) == allowed:
                raise Shortage
            return torch.empty_strided(*args, **kwargs)

        try:
            with mock.patch.object(host, "allocate", allocate):
                host.connect()
                step(*batch)
            break
        except Shortage:
            after = state_of(optimizer)
            for part in ("weights", "own"):
                torch.testing.assert_close(after[part], before[part], rtol=0, atol=0)
        finally:
            host.connect()
    assert allowed > len(list(model.parameters()))


def test_a_loss_whose_graph_is_freed_has_no_second_backward_pass():
    model = network()
    step = strictly(usual_step(model, SGD(model.parameters(), 0.1)))
    for batch in batches(4):
        loss = step(*batch)
        assert loss.requires_grad
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
    assert fatwood.stats().runs == 2


@pytest.mark.parametrize("foreach", [False, True])
def test_a_graph_from_before_a_step_knows_that_its_weights_have_changed(foreach):
    model = network()
    step = lazily(usual_step(model, SGD(model.parameters(), 0.1, foreach=foreach)))
    for x, labels in batches(4):
        earlier = model(x).sum()
        step(x, labels)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            earlier.backward()
    assert fatwood.stats().runs == 2


def test_a_schedule_compiles_nothing_new_beside_another_thread():
    def program(compile):
        model = network()
        optimizer = AdamW(model.parameters())
        schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = compile(usual_step(model, optimizer))
        for batch in batches(8):
            yield step(*batch)
            schedule.step()
        yield state_of(optimizer)

    is_done = threading.Event()
    other = threading.Thread(target=is_done.wait)
    other.start()
    try:
        assert_trains_alike(program, lazily, runs=5, graphs=1)
    finally:
        is_done.set()
        other.join()


def test_verify_holds_a_step_to_its_python():
    def program(compile):
        model = network(dropout=0.1)
        optimizer = AdamW(model.parameters())
        step = compile(usual_step(model, optimizer))
        yield [step(*batch) for batch in batches(4)], state_of(optimizer)

    assert_trains_alike(program, lambda step: fatwood.compile(step, strict=True, verify=True), runs=2)


# Each of these happens between two steps, when a plan has run already. Most must make its guards fail.


def load_an_earlier_state(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    for n, own in state["state"].items():
        own["step"] += n  # The counts no longer agree.
        own["exp_avg"] *= 2
    optimizer.load_state_dict(state)


def add_a_group(model, optimizer):
    optimizer.add_param_group({"params": [model[4].bias], "lr": 0.3})


def hook_the_accumulator(model, optimizer):
    model[0].weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.neg_() is None or None)


def tie_two_weights(model, optimizer):
    model[1].bias = model[0].bias


def share_memory_between_two_weights(model, optimizer):
    model[1].bias.data = model[0].bias.data


def share_a_count_of_steps(model, optimizer):
    optimizer.state[model[0].bias]["step"] = optimizer.state[model[0].weight]["step"]


def share_a_gradient(model, optimizer):
    model[1].bias.grad = model[0].bias.grad = torch.ones(16)


def transpose_a_gradient(model, optimizer):
    model[0].weight.grad = torch.ones(8, 16).t()


EVENTS = {
    "hook on a weight": lambda model, _: model[0].weight.register_hook(torch.neg),
    "hook on a module": lambda model, _: model[2].register_full_backward_hook(lambda _, g, __: (-g[0],)),
    "hook on the step": lambda model, optimizer: optimizer.register_step_pre_hook(
        lambda *_: model[0].weight.grad.mul_(3) is None or None
    ),
    "frozen weight": lambda model, _: model[0].weight.requires_grad_(False),
    "rate of zero": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.0),
    "rate as an int": lambda _, optimizer: optimizer.param_groups[0].update(lr=1),
    "rate as a tensor": lambda _, optimizer: optimizer.param_groups[0].update(lr=torch.tensor(0.2)),
    "other settings": lambda _, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.6), maximize=True),
    "dropped weight": lambda _, optimizer: optimizer.param_groups[0]["params"].pop(),
    "cleared state": lambda _, optimizer: optimizer.state.clear(),
    "cleared gradients": lambda model, _: model.zero_grad(),
    "evaluation": lambda model, _: model.eval(),
    "another type": lambda model, optimizer: (model.double(), optimizer.state.clear()),
    **{
        event.__name__.replace("_", " "): event
        for event in (
            *(load_an_earlier_state, add_a_group, hook_the_accumulator, tie_two_weights),
            *(
                share_memory_between_two_weights,
                share_a_count_of_steps,
                share_a_gradient,
                transpose_a_gradient,
            ),
        )
    },
}


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:grad and param do not obey")
@pytest.mark.parametrize("clears", mostly_swept(["first", "in place", "never"], "first"))
@pytest.mark.parametrize(
    "event", mostly_swept(EVENTS, "hook on a weight", "load an earlier state", "frozen weight")
)
def test_a_change_between_steps(event, clears):
    def program(compile):
        model = network(dropout=0.1)
        optimizer = AdamW(list(model.parameters())[:-1], 0.01)

        @compile
        def step(x, labels):
            if clears != "never":
                optimizer.zero_grad(set_to_none=clears == "first")
            cross_entropy(model(x), labels).backward()
            optimizer.step()

        kept = []
        for n, (x, labels) in enumerate(batches(7)):
            if n == 3:
                EVENTS[event](model, optimizer)
            step(x.to(model[0].weight.dtype), labels)
            kept.append(model[1].weight.grad)  # A later step must write to it only if eager's does.
            yield state_of(optimizer), model[4].bias.grad.clone()
        yield kept, list(model.parameters())

    assert_trains_alike(program, fatwood.compile)


# Each of these is given a model and its optimizer, and makes a step that is out of the ordinary.


def with_a_closure(model, optimizer):
    def step(x, labels):
        def closure():
            optimizer.zero_grad()
            loss = cross_entropy(model(x), labels)
            loss.backward()
            return loss

        return optimizer.step(closure)

    return step


def with_a_gradient_penalty(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        x = x.clone().requires_grad_()
        loss = cross_entropy(model(x), labels)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
        optimizer.step()
        return x.grad

    return step


def with_two_passes_and_two_updates(model, optimizer):
    inner = usual_step(model, optimizer)
    return lambda x, labels: inner(x, labels).item() - inner(-x, labels).item()


def with_a_hook_on_an_activation(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        logits, seen = model(x), []
        logits.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-0.01, 0.01))
        cross_entropy(logits, labels).backward()
        optimizer.step()
        return seen

    return step


def with_a_custom_backward_that_reads_state(model, optimizer):
    class Reverse(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(_ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(_ctx, gradient):
            return -Reverse.strength * gradient

    def step(x, labels):
        Reverse.strength *= 0.5
        optimizer.zero_grad()
        cross_entropy(model[4](Reverse.apply(model[0](x))), labels).backward()
        optimizer.step()

    return step


def with_an_update_by_hand(model, optimizer):
    def step(x, labels):
        cross_entropy(model(x), labels).backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad / max(1.0, weight.grad.norm().item())
            weight.grad = None

    return step


def with_a_step_skipped_for_a_large_norm(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        cross_entropy(model(x), labels).backward()
        if math.isfinite(norm := clip_grad_norm_(model.parameters(), 1.0).item()) and norm < 1.6:
            optimizer.step()
        return norm

    return step


def with_a_running_total(model, optimizer):
    inner, totals = usual_step(model, optimizer), {"loss": 0.5, "best": 9.0}

    def step(x, labels):
        loss = inner(x, labels).item()
        totals["loss"] += loss / 3
        totals["best"] = min(totals["best"], loss)
        return dict(totals)

    return step


def with_weights_frozen_for_a_while(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        model[4].requires_grad_(False)
        cross_entropy(model(x), labels).backward()
        model[4].requires_grad_(True)
        optimizer.step()

    return step


def with_a_pass_for_some_inputs(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), labels)
        loss.backward(inputs=[model[0].weight], retain_graph=True)
        loss.backward(torch.tensor(2.0))
        optimizer.step()

    return step


def with_a_look_at_the_last_gradient(model, optimizer):
    def step(x, labels):
        last = model[0].weight.grad
        optimizer.zero_grad()
        cross_entropy(model(x), labels).backward()
        optimizer.step()
        return None if last is None else (last * model[0].weight.grad).sum()

    return step


def with_an_error_that_it_catches(model, optimizer):
    def step(x, labels):
        hidden = model[0](x).exp()
        loss = cross_entropy(model[4](hidden), labels)
        hidden += 1
        with pytest.raises(RuntimeError):
            loss.backward()

    return step


def with_a_retained_graph(model, optimizer):
    def step(x, labels):
        loss = cross_entropy(model(x), labels)
        loss.backward(retain_graph=True)
        return loss

    return step


def with_a_checkpoint(model, optimizer, *, reentrant=False):
    def step(x, labels):
        optimizer.zero_grad()
        logits = torch.utils.checkpoint.checkpoint(model[1:], model[0](x), use_reentrant=reentrant)
        cross_entropy(logits, labels).backward()
        optimizer.step()

    return step


def with_a_reentrant_checkpoint(model, optimizer):
    return with_a_checkpoint(model, optimizer, reentrant=True)


def with_a_print_inside_the_pass(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        hidden = model[0](x)
        hidden.register_hook(lambda _: print(end=""))
        cross_entropy(model[1:](hidden), labels).backward()
        optimizer.step()
        assert not torch._C._len_torch_dispatch_stack()

    return step


def with_a_value_read_as_text(model, optimizer):
    inner = usual_step(model, optimizer)
    return lambda x, labels: float(f"{inner(x, labels).item():.2f}")


WHOLE = (
    *(with_a_closure, with_a_gradient_penalty, with_two_passes_and_two_updates, with_a_hook_on_an_activation),
    *(with_a_custom_backward_that_reads_state, with_a_step_skipped_for_a_large_norm, with_a_running_total),
    *(with_weights_frozen_for_a_while, with_a_pass_for_some_inputs, with_a_look_at_the_last_gradient),
)
IN_PARTS = (
    *(with_an_update_by_hand, with_a_retained_graph, with_a_checkpoint, with_a_reentrant_checkpoint),
    *(with_a_print_inside_the_pass, with_a_value_read_as_text, with_an_error_that_it_catches),
)


@pytest.mark.parametrize(
    "make",
    mostly_swept(
        [*WHOLE, *IN_PARTS], with_a_gradient_penalty, with_a_running_total, with_a_print_inside_the_pass
    ),
)
def test_an_unusual_step(make):
    def program(compile):
        model = network(dropout=0.1)
        optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
        step = compile(make(model, optimizer))
        for batch in batches(10):
            result = step(*batch)
            if make is with_a_retained_graph:
                result.backward()
            yield result, state_of(optimizer)

    assert_trains_alike(program, strictly if make in WHOLE else fatwood.compile, runs=4)


def test_a_step_in_parts_has_plans_for_clipping_and_for_the_update():
    def program(compile):
        model, seen = network(), []
        optimizer = AdamW(model.parameters(), 0.01)
        optimizer.register_step_post_hook(lambda *_: seen.append(fatwood.stats().runs))
        schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)

        @compile
        def step(x, labels):
            print(end="")
            optimizer.zero_grad()
            cross_entropy(model(x), labels).backward()
            seen.append(fatwood.stats().runs)
            norm = clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return norm

        for batch in batches(6):
            yield step(*batch), state_of(optimizer)
            schedule.step()
        assert len(seen) == 12 and seen[-1] - seen[-2] == 2 * (compile is fatwood.compile)

    assert_trains_alike(program, fatwood.compile, graphs=4)
    assert clip_grad_norm_.__closure__[0].cell_contents is clip_grad_norm_.__wrapped__


def test_a_pass_that_leaves_the_call_reaches_what_came_before():
    def program(compile):
        model = network()

        @compile
        def rest(hidden, labels):
            cross_entropy(model[4](hidden), labels).backward()

        for n, (x, labels) in enumerate(batches(7)):
            hidden = model[0](x)
            rest(hidden.detach().requires_grad_() if n < 4 else hidden, labels)
        yield [weight.grad for weight in model.parameters()]

    assert_trains_alike(program, fatwood.compile)


def test_batches_of_changing_sizes_share_a_plan():
    def program(compile):
        model = network(dropout=0.1)
        optimizer = AdamW(model.parameters())
        step = compile(usual_step(model, optimizer))
        for n, (x, labels) in enumerate(batches(9), 3):
            yield step(x[:n], labels[:n])
        yield state_of(optimizer)

    assert_trains_alike(program, lazily, runs=6, graphs=1)


SHARING_LISTS = {
    "twice": lambda x, y: torch._foreach_mul_([x, y, x], [2.0, 3.0, 4.0]),
    "crossed": lambda x, y: torch._foreach_add_([x, y], [y, x]),
    "overlapping": lambda x, y: torch._foreach_lerp_([x[:3], x[1:]], [y[1:], y[:3]], 0.25),
    "factor": lambda x, y: torch._foreach_mul_([x[0], y], x[0]),
}


@pytest.mark.parametrize("name", SHARING_LISTS)
def test_the_items_of_a_list_are_written_in_turn(name):
    """So they are if a tied weight is given twice to an optimizer, or to clipping."""
    run = fatwood.compile(SHARING_LISTS[name], strict=True, fallback=False)
    for _ in range(2):
        actual = [torch.randn(4), torch.randn(4)]
        expected = [x.clone() for x in actual]
        run(*actual)
        SHARING_LISTS[name](*expected)
        torch.testing.assert_close(actual, expected)
    assert fatwood.stats().runs == 1

"""`fatwood.compile(optimizer.step)`, for every optimizer and every setting in PyTorch's own `optim_db`."""

import copy

import pytest
import torch

import fatwood
from support import mostly_swept, on_each_device
from training import assert_trains_alike, state_of, strictly

NAMES = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam RMSprop Rprop SGD".split()
FORMS = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
STEPS = 9


def stepping(kind, settings, device, dtype=torch.float32, *, shapes=((5, 3), (5, 3), (7,), ())):
    """A program with a schedule, whose gradients are new tensors at each step."""

    def program(compile):
        noise = torch.Generator().manual_seed(0)

        def draw(shape):
            return torch.randn(shape, generator=noise).to(device, dtype)

        weights = [torch.nn.Parameter(draw(s)) for s in shapes if len(s) == 2 or kind.__name__ != "Muon"]
        optimizer = kind(weights, **copy.deepcopy(settings))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = compile(optimizer.step)
        for _ in range(STEPS):
            for weight in weights:
                weight.grad = draw(weight.shape)
            step()
            schedule.step()
            yield state_of(optimizer)

    return program


def closeness(name):
    return {"rtol": 0.02, "atol": 0.02} if name == "Muon" else {}  # It works in bfloat16.


@on_each_device
@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_optim_db(name, device):
    from torch.testing._internal.common_optimizers import optim_db

    entries = [entry for entry in optim_db if entry.optim_cls.__name__ == name]
    if not entries:
        pytest.skip("this PyTorch has no such optimizer")
    (entry,) = entries
    forms = [FORMS[form] for form in ("foreach", "fused") if form in entry.supported_impls]
    for given in entry.optim_inputs_func(device=device, dtype=torch.float32):
        for form in [FORMS["plain"], *forms] if forms else [{}]:
            program = stepping(entry.optim_cls, given.kwargs | form, device)
            try:
                list(program(lambda step: step))
            except (AssertionError, RuntimeError, ValueError):  # Some settings are only for some forms.
                continue
            print(given.desc, form)
            assert_trains_alike(program, runs=STEPS - 4, **closeness(name))


QUICK = {
    "Adafactor-foreach": {"weight_decay": 0.1},
    "Adagrad-fused": {"lr_decay": 0.1, "weight_decay": 0.1, "maximize": True},
    "Adam-plain": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW-fused": {"amsgrad": True},
    "ASGD-plain": {"t0": 100},
    "NAdam-foreach": {},
    "SGD-fused": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
}


@on_each_device
@pytest.mark.parametrize("case", QUICK)
def test_a_schedule_and_the_count_of_steps_compile_nothing_new(case, device):
    name, form = case.split("-")
    if not hasattr(torch.optim, name) or (case, device) == ("Adagrad-fused", "cuda"):
        pytest.skip("not every release of PyTorch has it")
    program = stepping(getattr(torch.optim, name), {"lr": 0.01} | QUICK[case] | FORMS[form], device)
    fallbacks = fatwood.stats().fallbacks
    assert_trains_alike(program, lambda step: fatwood.compile(step, strict=True), runs=STEPS - 2, graphs=1)
    assert fatwood.stats().fallbacks == fallbacks


@on_each_device
@pytest.mark.parametrize("dtype", mostly_swept([torch.bfloat16, torch.float64], torch.bfloat16))
def test_a_fused_optimizer_in_another_type(dtype, device):
    tolerance = 0.02 if dtype is torch.bfloat16 else 1e-9
    program = stepping(torch.optim.AdamW, {"lr": 0.1, "fused": True}, device, dtype)
    assert_trains_alike(program, strictly, runs=STEPS - 2, rtol=tolerance, atol=tolerance)


def test_the_backend_fuses_an_optimizer():
    def compile(step):
        return torch.compile(step, backend="fatwood", options={"fallback": False})

    def program(compile):
        weight = torch.nn.Parameter(torch.randn(5, 3))
        optimizer = torch.optim.Adam([weight], foreach=False)
        step = compile(optimizer.step)
        for _ in range(3):
            weight.grad = torch.randn(5, 3)
            step()
        yield state_of(optimizer)

    assert_trains_alike(program, compile, runs=3)

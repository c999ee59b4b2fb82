"""A slice of each long sweep. The Makefile runs them whole."""

import itertools
import re
from pathlib import Path

import pytest
import torch

import modules
from fuzz.engines import check_seed
from operators import ENTRIES, check_entry
from support import on_each_device, run_python
from zoo import CASES, trial

SLICES = {
    "float32": (torch.float32, False, 3),
    "gradients": (torch.float32, True, 8),
    "bfloat16": (torch.bfloat16, False, 8),
    "int64": (torch.int64, False, 8),
    "bool": (torch.bool, False, 8),
}


@pytest.mark.parametrize("kind", SLICES)
def test_operator_samples_match_eager(kind):
    dtype, gradients, step = SLICES[kind]
    outcomes = [
        check_entry(name, "cpu", dtype, gradients=gradients, samples=3) for name in list(ENTRIES)[::step]
    ]
    assert outcomes.count("native") > outcomes.count("fallback") + outcomes.count("untraceable")


@on_each_device
@pytest.mark.parametrize(
    ("engine", "count"), [("direct", 1000), ("frozen", 300), ("compile", 15), ("capture", 100)]
)
def test_random_programs_match_eager(engine, count, device):
    count = count if device == "cpu" else count // 10 + 1
    assert list(filter(None, (check_seed(seed, engine, device) for seed in range(count)))) == []


@pytest.mark.parametrize("name", [*list(modules.ENTRIES)[::8], "nn.CTCLoss", "nn.TransformerEncoder"])
def test_module_samples_match_eager(name):
    assert [details for _, way, details in modules.check_entry(name, samples=2) if way == modules.WRONG] == []


def test_python_programs_match_eager():
    """It has a process of its own, since autograd refuses to work in a fork of this one."""
    sweep = run_python("-m", "fuzz_python", "--count", "200", cwd=Path(__file__).parent)
    assert sweep.returncode == 0, sweep.stdout + sweep.stderr
    replayed = dict(re.findall(r"^In (\w+), (\d+)% of", sweep.stdout, re.MULTILINE))
    assert min(int(replayed["inference"]), int(replayed["training"])) >= 30, "too much ran as Python"


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "DDPMPipeline", "MPNetModel"])
def test_whole_models_match_eager_and_settle(name):
    outcome = trial.try_case(CASES[name], "cpu")
    assert (outcome.verdict, outcome.fallbacks) == (trial.SETTLED, []), outcome


def test_the_sweep_of_models_notices_a_wrong_result():
    calls = itertools.count()
    case = trial.Case(torch.nn.Tanh, lambda model, *_: model(torch.ones(3)) + 1e-3 * (next(calls) == 11))
    assert trial.try_case(case, "cpu").verdict == trial.WRONG

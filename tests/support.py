"""What the tests share."""

import contextlib
import copy
import gc
import os
import random
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fatwood
from fatwood._diagnostics import journal
from fatwood._inspect.explain import observed_plan
from fatwood._options import Options
from fatwood._run.compiler import compile_graph, decompositions

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def needs_torch(version, reason):
    """For what PyTorch itself, with no Fatwood, cannot do before that version."""
    return pytest.mark.skipif(torch.__version__ < version, reason=f"before {version}, PyTorch {reason}")


def compiled(function, *, dynamic=None, **options):
    return torch.compile(function, backend="fatwood", dynamic=dynamic, options=options)


on_each_front_end = pytest.mark.parametrize(
    "compile", [compiled, fatwood.compile], ids=["backend", "capture"]
)


CALLS_BEFORE_A_GRAPH = 6


def gpu_architecture():
    """As in 86: what Fatwood compiles for."""
    major, minor = torch.cuda.get_device_capability()
    return min(10 * major + minor, int(os.environ.get("FATWOOD_CUDA_LIMIT") or 1000))


def needs_hopper(reason):
    return pytest.mark.skipif(torch.cuda.is_available() and gpu_architecture() != 90, reason=reason)


@contextlib.contextmanager
def gpu_limited_to(length):
    """The process may reserve only that many bytes."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(length / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def layers(width=64):
    """A model on the GPU that is long enough for a graph."""
    blocks = [(torch.nn.Linear(width, width), torch.nn.LayerNorm(width), torch.nn.Tanh()) for _ in range(5)]
    return torch.nn.Sequential(*[module for block in blocks for module in block]).cuda()


def graphs_for_short_plans():
    """Within it, a plan of any length may be replayed from a CUDA graph."""
    return mock.patch("fatwood._run.program.FEWEST_STEPS_IN_A_GRAPH", 1)


def replay(function, *inputs):
    """The result of the second call, with Fatwood's own kernels."""
    run = fatwood.compile(function, strict=True, fallback=False)
    run(*inputs)
    return run(*inputs)


def observed_steps(call):
    """The steps of the plans that a call runs."""
    journal.kept.append(kept := journal.Journal())
    try:
        call()
    finally:
        journal.kept.remove(kept)
    return [step for entry in kept.timings.items() for step in observed_plan(*entry).steps]


def steps_of(function, *inputs, **options):
    run = fatwood.compile(function, strict=True, **options)
    run(*inputs)
    return observed_steps(lambda: run(*inputs))


def trace(function, inputs):
    """The ATen calls of a function of tensors, without Dynamo."""
    return make_fx(function, decompositions(), tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


def run_graph(module, inputs, *, library=False):
    """Without `library`, ATen's quicker kernels are used only in a graph that needs some fallback anyway."""
    try:
        program = compile_graph(module, Options(fallback=library))
    except fatwood.UnsupportedError:
        program = compile_graph(module, Options())
    return program.forward(list(inputs))


def assert_matches_eager(function, *inputs, dynamic=None, fallback=False, **closeness):
    """Compares results, their strides, and what the call did to its inputs."""
    theirs, ours = copy.deepcopy(inputs), copy.deepcopy(inputs)
    runs = fatwood.stats().runs
    actual = compiled(function, dynamic=dynamic, fallback=fallback)(*ours)
    assert fatwood.stats().runs > runs
    closeness = {"equal_nan": True, "check_stride": True} | closeness
    torch.testing.assert_close(actual, function(*theirs), **closeness)
    torch.testing.assert_close(ours, theirs, **closeness)


def relative_error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def run_python(*arguments, cwd=None, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False
    )


def run_command(*arguments, **how):
    """The command `fatwood`."""
    return run_python("-m", "fatwood", *arguments, **how)


def observed(program, compile, capsys):
    """What a program yields and prints, and where it leaves the generators."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    seen = list(program(compile))
    return seen, tuple(capsys.readouterr()), torch.rand(2), random.random(), np.random.rand()


def assert_alike(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert actual.requires_grad == expected.requires_grad
        torch.testing.assert_close(actual, expected, equal_nan=True)
    elif isinstance(expected, dict):
        assert_alike(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    else:
        assert actual == expected


def mostly_swept(values, *quick):
    """Parameters of which `make test` runs only the quick ones. `make sweep-models` runs the others."""
    return [value if value in quick else pytest.param(value, marks=pytest.mark.sweep) for value in values]

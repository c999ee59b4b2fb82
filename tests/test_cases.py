"""The programs of tests/cases, each of which stands for a kind of fault that compilers have had."""

import contextlib
import functools

import pytest
import torch

import fatwood
from cases import cases
from cases.run import rehearsed
from support import (
    CALLS_BEFORE_A_GRAPH,
    graphs_for_short_plans,
    needs_gpu,
    needs_torch,
    on_each_device,
    on_each_front_end,
)

CASES = {name.removeprefix("case_"): case for name, case in vars(cases).items() if name.startswith("case_")}
MARKS = {"fully_masked_attention_rows_are_zero": needs_torch("2.5", "gives NaN for such rows")}
on_each_case = pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in CASES])
compile_with_fatwood = functools.partial(torch.compile, backend="fatwood")


def run_case(name, device, compile):
    if (name, device) == ("embedding_rejects_ids_outside_the_table", "cuda"):
        pytest.skip("eager itself fails it, and spoils the GPU: test_numerics.py has the form for CUDA")
    with torch.device(device) if device == "cuda" else contextlib.nullcontext():
        CASES[name](compile)


@pytest.mark.parametrize("is_replay", [False, True], ids=["first_call", "replay"])
@on_each_case
@on_each_device
def test_compiled_program_behaves_like_eager(name, device, is_replay):
    torch.compiler.reset()
    runs = fatwood.stats().runs
    run_case(
        name,
        device,
        functools.partial(rehearsed, compile_with_fatwood) if is_replay else compile_with_fatwood,
    )
    assert fatwood.stats().runs > runs


@on_each_case
@on_each_device
def test_replayed_program_behaves_like_eager(name, device):
    run_case(name, device, functools.partial(rehearsed, functools.partial(fatwood.compile, strict=True)))
    assert fatwood.stats().runs


@needs_gpu
@on_each_case
@on_each_front_end
def test_program_in_a_cuda_graph_behaves_like_eager(name, compile):
    with graphs_for_short_plans():
        run_case(name, "cuda", functools.partial(rehearsed, compile, times=CALLS_BEFORE_A_GRAPH))
    assert fatwood.stats().runs

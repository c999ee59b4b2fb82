"""The programs of tests/cases, each of which stands for a kind of fault that compilers have had."""

import functools

import pytest
import torch

import fatwood
from cases import cases
from cases.run import rehearsed
from support import needs_torch

CASES = {name.removeprefix("case_"): case for name, case in vars(cases).items() if name.startswith("case_")}
MARKS = {"fully_masked_attention_rows_are_zero": needs_torch("2.5", "gives NaN for such rows")}
on_each_case = pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in CASES])
compile_with_fatwood = functools.partial(torch.compile, backend="fatwood")


@pytest.mark.parametrize("is_replay", [False, True], ids=["first_call", "replay"])
@on_each_case
def test_compiled_program_behaves_like_eager(name, is_replay):
    torch.compiler.reset()
    runs = fatwood.stats().runs
    CASES[name](functools.partial(rehearsed, compile_with_fatwood) if is_replay else compile_with_fatwood)
    assert fatwood.stats().runs > runs


@on_each_case
def test_replayed_program_behaves_like_eager(name):
    CASES[name](functools.partial(rehearsed, functools.partial(fatwood.compile, strict=True)))
    assert fatwood.stats().runs

"""Whatever escapes the trace, a compiled program does what the plain one does."""

import random

import numpy as np
import pytest
import torch

import fatwood
from escapes import PROGRAMS, REPLAYED


def observed(program, compile, capsys):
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


@pytest.mark.filterwarnings("error:Fatwood")
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_behaves_like_eager(name, capsys):
    expected = observed(PROGRAMS[name], lambda target: target, capsys)
    assert_alike(observed(PROGRAMS[name], fatwood.compile, capsys), expected)
    stats = fatwood.stats()
    assert stats.runs if name in REPLAYED else stats.uncompiled

"""Whatever escapes the trace, a compiled program does what the plain one does."""

import pytest

import fatwood
from escapes import PROGRAMS, REPLAYED
from support import assert_alike, observed


@pytest.mark.filterwarnings("error:Fatwood")
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_behaves_like_eager(name, capsys):
    expected = observed(PROGRAMS[name], lambda target: target, capsys)
    assert_alike(observed(PROGRAMS[name], fatwood.compile, capsys), expected)
    stats = fatwood.stats()
    assert stats.runs if name in REPLAYED else stats.uncompiled

"""Each example checks itself against eager. `make sweep-models` runs those that download a model."""

import re
from pathlib import Path

import pytest

from support import run_python

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(script):
    done = run_python(EXAMPLES / script)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    return done.stdout


def test_flux_compiles_once_more_for_other_resolutions_and_not_for_other_adapters():
    assert re.findall(r"(\d+) graphs", output_of("flux/generate.py")) == ["2", "2", "0", "0", "0"]


def test_graphsage_compiles_nothing_after_its_third_batch():
    assert len(re.findall(r"(\d) graphs by the third batch, \1 by", output_of("graphsage/train.py"))) == 2


@pytest.mark.sweep
def test_qlora_follows_eager():
    assert output_of("qlora/train.py").count("the saved adapter") == 3


@pytest.mark.sweep
def test_the_demo_streams_the_same_reply_from_the_loop():
    output = output_of("demo.py")
    assert re.findall(r"(\w+) +[\d.]+ tokens a second, and \d+ ms to the first", output) == [
        "Eager",
        "Fatwood",
    ]
    assert int(re.search(r"The same text. (\d+) steps", output)[1]) > 200

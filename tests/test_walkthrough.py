"""The listings of docs/architecture.md are what the compiler gives. `make docs` renews them."""

import json
import platform

import pytest

import walkthrough
from fatwood._run import host
from support import run_python

SHOWN = {stage: text for _, stage, text in walkthrough.BLOCK.findall(walkthrough.PAGE.read_text())}


@pytest.fixture(scope="module")
def dumps():
    done = run_python(walkthrough.__file__, "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_page_shows_every_stage():
    assert tuple(SHOWN) == walkthrough.STAGES


@pytest.mark.parametrize("stage", ["aten", "graph", "loops", "plan"])
def test_the_stages_for_the_cpu(stage, dumps):
    assert SHOWN[stage] == dumps[stage]


@pytest.mark.skipif(not host.nvrtc_path(), reason="this build of PyTorch comes without CUDA's libraries")
@pytest.mark.parametrize("stage", ["passes", "cuda"])
def test_the_stages_for_a_gpu(stage, dumps):
    assert SHOWN[stage] == dumps[stage]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 generates AVX2")
@pytest.mark.needs_program(walkthrough.OBJDUMP)
def test_the_machine_code(dumps):
    assert SHOWN["machine"] == dumps["machine"]

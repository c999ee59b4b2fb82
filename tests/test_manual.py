"""The README and the manual: their code runs and gives eager's results, and their links lead somewhere."""

import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch

import fatwood

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))
}


def results_of(script):
    torch.manual_seed(0)
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
    results = {}
    for name, value in runpy.run_path(str(script), run_name="__main__").items():
        if isinstance(value, torch.nn.Module):
            results[name] = list(value.parameters())
        elif isinstance(value, torch.Tensor | numpy.ndarray | float):
            results[name] = value
        elif isinstance(value, str):
            results[name] = list(value.encode())
    return results


def uncompiled(target=None, *_, **__):
    return uncompiled if target is None else target


@pytest.mark.parametrize("name", BLOCKS)
@mock.patch.dict(os.environ)  # Libraries pass settings through it.
def test_code_runs_and_gives_the_results_of_eager(name, tmp_path, monkeypatch):
    # On a GPU the Trainer would turn TF32 on for every later test.
    monkeypatch.setattr("transformers.training_args.is_torch_tf32_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "block.py"
    script.write_text(BLOCKS[name])
    ours = results_of(script)
    if not re.search(r'fatwood.compile|backend="fatwood"', BLOCKS[name]):
        return
    assert fatwood.stats().runs
    monkeypatch.setattr(fatwood, "compile", uncompiled)
    monkeypatch.setattr(torch, "compile", uncompiled)
    torch.testing.assert_close(ours, results_of(script), rtol=1e-4, atol=1e-5)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"]\(([^):#]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_example_of_a_routine_is_the_real_code():
    section = (ROOT / "CONTRIBUTING.md").read_text().split("## Adding a routine")[1].split("\n## ")[0]
    paths = [
        ROOT / "src/graph/ops.h",
        ROOT / "tests/c/test_definitions.c",
        *ROOT.glob("src/*/routines/scan.c"),
    ]
    code = " ".join(word for path in paths for word in path.read_text().split())
    blocks = re.findall(r"```c\n(.*?)```", section, re.S)
    assert blocks
    assert [block for block in blocks if " ".join(block.split()) not in code] == []

"""The README and the manual: their code runs and gives eager's results, and their links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch

import fatwood

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


def texts_of(commit):
    """The pages by their paths, as they were at that commit, or else as they are."""
    if not commit:
        return {page: page.read_text() for page in PAGES}
    paths = git("ls-tree", "--name-only", commit, ".", "docs/").splitlines()
    return {Path(path): git("show", f"{commit}:{path}") for path in paths if path.endswith(".md")}


def pytest_generate_tests(metafunc):
    if "code" in metafunc.fixturenames:
        blocks = {
            f"{page.stem}-{number}": code
            for page, text in texts_of(metafunc.config.getoption("--manual")).items()
            for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M))
        }
        assert blocks
        metafunc.parametrize("code", blocks.values(), ids=list(blocks))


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


@mock.patch.dict(os.environ)  # Libraries pass settings through it.
def test_code_runs_and_gives_the_results_of_eager(code, tmp_path, monkeypatch):
    # On a GPU the Trainer would turn TF32 on for every later test.
    monkeypatch.setattr("transformers.training_args.is_torch_tf32_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "block.py"
    script.write_text(code)
    ours = results_of(script)
    if not re.search(r'fatwood.compile|backend="fatwood"', code):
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


EXAMPLES = {
    "an operator": ["src/aten/families/activation.c"],
    "a pass": ["src/passes/widen_sums.c", "src/passes/passes.c", "tests/c/test_widen_sums.c"],
    "a routine": ["src/graph/ops.h", "src/*/routines/scan.c", "tests/c/test_definitions.c"],
}


@pytest.mark.parametrize("subject", EXAMPLES)
def test_the_examples_for_contributors_are_the_real_code(subject):
    section = (ROOT / "CONTRIBUTING.md").read_text().split(f"## Adding {subject}")[1].split("\n## ")[0]
    paths = [path for pattern in EXAMPLES[subject] for path in ROOT.glob(pattern)]
    code = " ".join(word for path in paths for word in path.read_text().split())
    blocks = re.findall(r"```c\n(.*?)```", section, re.S)
    assert blocks
    assert [block for block in blocks if " ".join(block.split()) not in code] == []

"""What a user installs: the wheel, its links, and what it needs at run time."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from fatwood import _core

ROOT = Path(__file__).parents[1]
C_LIBRARY = ("libc.so", "libm.so", "libdl.so", "libpthread.so", "ld-linux")

# The copy that is being tested has had pip's optimized build, which takes three times as long.
UNOPTIMIZED = {"SKBUILD_CMAKE_BUILD_TYPE": "Debug"}

pytestmark = pytest.mark.needs_program("git")

TRAIN_WITHOUT_TOOLS = """
import sys

sys.modules["triton"] = None  # Makes importing it fail.
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU())
x = torch.randn(5, 8)

def step(run):
    loss = run(x).square().mean()
    return loss, torch.autograd.grad(loss, list(model.parameters()))

assert "fatwood" not in sys.modules
torch.testing.assert_close(step(torch.compile(model, backend="fatwood")), step(model))

import fatwood

assert fatwood.__file__.startswith(sys.prefix), fatwood.__file__
stats = fatwood.stats()
assert stats.runs == 2 and stats.kernels and not stats.fallbacks, stats
"""

RUN_WITHOUT_TORCH = """
import sys, fatwood, numpy
sample = numpy.load(sys.argv[2])
found = fatwood.load(sys.argv[1])(sample["x"], sample["ids"])
numpy.testing.assert_allclose(found[0], sample["output0"], rtol=1e-4, atol=1e-5)
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository that holds the files of the working tree, committed or not, even with no checkout."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", cwd=folder)
    listing = [
        "git",
        f"--git-dir={folder}/.git",
        "--work-tree=.",
        "ls-files",
        "--others",
        "--exclude-standard",
    ]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "add", ".", cwd=folder)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Test", cwd=folder
    )
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, which must therefore be complete."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, cwd=repository, **UNOPTIMIZED)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_serves_every_python_from_3_10(wheel, tmp_path):
    assert "-cp310-abi3-" in wheel.name
    run(sys.executable, "-m", "abi3audit", "--strict", wheel, cwd=tmp_path)


def test_the_extension_links_to_the_c_library_alone():
    with open(_core.__file__, "rb") as file:
        elf = ELFFile(file)
        needed = [tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
        symbols = list(elf.get_section_by_name(".dynsym").iter_symbols())
    assert needed and all(name.startswith(C_LIBRARY) for name in needed), needed
    assert [symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"] == ["PyInit__core"]


@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_a_new_environment_compiles_with_no_tools_and_no_triton(source, request, tmp_path):
    path = request.getfixturevalue(source)
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    requirement = path if source == "wheel" else f"git+{path.as_uri()}"
    install = sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"
    run(*install, requirement, cwd=tmp_path, **UNOPTIMIZED)
    model = ROOT / "tests/formats/version-1.fw"
    run(python, "-c", RUN_WITHOUT_TORCH, model, model.with_suffix(".npz"), cwd=tmp_path)
    run(home / "bin/fatwood-run", model, "--info", cwd=tmp_path)

    # PyTorch is borrowed from this environment, to save gigabytes. The new one's own packages come first.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-c", "import sys, fatwood; assert 'torch' not in sys.modules", cwd=tmp_path)
    run(python, "-c", TRAIN_WITHOUT_TOOLS, cwd=tmp_path, PATH="")

"""Runs the tests that need only PyTorch on one wheel, under several versions. It prints a table.

Each Python must be on the PATH, as in `python3.10`. The environments are kept, and take 6 GB each.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
ROWS = ["3.10:2.4.0", "3.11:2.5.*", "3.12:2.8.*", "3.13:2.11.*", "3.15:*"]
TOOLS = ["nuitka", "numpy", "pytest", "setuptools"]
TESTS = """
    attention autograd backend_autograd backend_tracing bystanders capture capture_training cases convolution
    derived_sizes distributed escapes failing_plans freeze numbers numerics products programs robustness state
    unseen
"""


def output_of(*command):
    return subprocess.check_output(command, text=True).strip()


def passes(row, wheel, folder):
    python, torch = row.split(":")
    home = folder / f"{python}-{torch.replace('*', 'x')}"
    run, log = home / "bin/python", home / "tests.log"
    if not home.exists():
        output_of(f"python{python}", "-m", "venv", home)
    install = [run, "-m", "pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check"]
    output_of(*install, "--upgrade", "torch" + f"=={torch}" * (torch != "*"), *TOOLS)
    output_of(*install, "--force-reinstall", "--no-deps", wheel)
    files = [f"tests/test_{name}.py" for name in TESTS.split()]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with log.open("w") as file:
        command = [run, "-m", "pytest", "--quiet", "--tb=short", "-k", "not cuda", *files]
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=file, check=False)
    version = output_of(run, "-c", "import importlib.metadata as m; print(m.version('torch'))")
    print(f"| {version} | {python} | {log.read_text().splitlines()[-1]} |", flush=True)
    return not done.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="PYTHON:TORCH")
    given = parser.parse_args()
    print("| PyTorch | Python | Tests |\n|---|---|---|")
    results = [passes(row, given.wheel, ROOT / "build/matrix") for row in given.rows]
    sys.exit(None if all(results) else "Some tests fail: see build/matrix/*/tests.log")


if __name__ == "__main__":
    main()
